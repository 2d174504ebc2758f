"""Made-up rows, on which a transformer can be tried and timed without reading any text."""

import numpy as np
import torch
from numpy.typing import NDArray

from dp_sweeps.data.manifest import Special
from dp_sweeps.data.split import NO_LABEL
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.tasks.objectives import Batch

_PREDICTIONS = 32


def _rows_of(ids_BS: NDArray, shape: ModelSpec, special: Special) -> NDArray[np.int32]:
    """Sequences of full length as the model's objective takes them, with as many labels as can be."""
    ids_BS = ids_BS.astype(np.int32)
    if shape.labels:
        labels_BS = np.full_like(ids_BS, NO_LABEL)
        labels_BS[:, -1] = ids_BS[:, -1] % len(shape.labels)
        return np.stack([ids_BS, labels_BS], 1)
    if shape.ends:
        return np.stack([ids_BS, np.roll(ids_BS, -1, 1)], 1)
    ids_BS[:, 0], ids_BS[:, -1] = special.cls, special.sep
    return ids_BS


def random_rows(count: int, shape: ModelSpec, special: Special) -> NDArray[np.int32]:
    return _rows_of(_tokens((count, shape.seq_len), shape, special), shape, special)


def hostile_rows(count: int, shape: ModelSpec, special: Special) -> NDArray[np.int32]:
    """One token throughout, so that the gradients of all positions, rows and tied weights line up."""
    return _rows_of(np.full((count, shape.seq_len), _tokens((1, 1), shape, special)), shape, special)


def single_predictions(shape: ModelSpec, special: Special) -> Batch:
    """Short rows with one label each, so that an example's loss is one log-probability."""
    ids_BS = torch.from_numpy(_tokens((_PREDICTIONS, min(shape.positions, 8)), shape, special))
    where_B1 = torch.arange(_PREDICTIONS)[:, None] % ids_BS.shape[1]
    labels_B1 = ids_BS[:, :1].flip(0) % (len(shape.labels) or shape.vocab_size)
    return Batch(ids_BS, torch.ones_like(ids_BS, dtype=torch.bool), where_B1, labels_B1)


def _tokens(size: tuple[int, int], shape: ModelSpec, special: Special) -> NDArray:
    ordinary = np.setdiff1d(np.arange(shape.vocab_size), special.all, assume_unique=True)
    return np.random.default_rng(0).choice(ordinary, size)
