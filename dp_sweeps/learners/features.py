"""A frozen encoder's features of a dataset's records. They are as sensitive as the text."""

import math
from collections.abc import Callable
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from dp_sweeps.data.dataset import Manifest
from dp_sweeps.data.split import NO_LABEL, Split
from dp_sweeps.data.tokenizer import BYTES, load_tokenizer
from dp_sweeps.learners.head import FrozenEncoder
from dp_sweeps.models.pretrained import reload
from dp_sweeps.store.files import cache_folder
from dp_sweeps.tasks import head_of, task_of
from dp_sweeps.tasks.base import MULTI_LABEL
from dp_sweeps.tasks.objectives import OwnTargets

_TOKENS_AT_ONCE = {"cpu": 1024, "cuda": 32_768}
_READ_AT_ONCE = 2**21  # tokens


def standardised(x_D: Tensor) -> Tensor:
    """With a mean of 0 and a length of 1. It is a layer norm, which an exported model can compute too."""
    return F.layer_norm(x_D, x_D.shape[-1:], eps=1e-12) / math.sqrt(x_D.shape[-1])


@torch.inference_mode()
def encoded(encoder: Any, pooling: str, ids_BS: Tensor) -> Tensor:
    """The features of texts that all have the same length."""
    states_BSD = encoder(input_ids=ids_BS.to(encoder.device).long()).last_hidden_state
    return standardised(states_BSD.mean(1) if pooling == "mean" else states_BSD[:, 0])


class Features:
    """A record's row is its features, and then its `targets`, which are `NO_LABEL` if it has no text."""

    def __init__(self, encoder: FrozenEncoder, manifest: Manifest, device: torch.device) -> None:
        shape = self._shape = encoder.shape
        assert shape.pretrained
        self.width = shape.width
        self.targets = len(shape.labels) if head_of(shape).problem_type == MULTI_LABEL else 1
        self._pooling = encoder.pooling
        self._model = reload(shape).base_model.to(device)
        self._tokenizer = load_tokenizer(shape.pretrained.address)
        self._bytes = load_tokenizer(BYTES) if manifest.tokenizer == BYTES else None
        self._objective = OwnTargets(head_of(shape), manifest.special, len(shape.labels))

    def of_texts(self, texts: list[str]) -> Tensor:
        before, after = self._tokenizer.added_around()
        room = self._shape.seq_len - len(before) - len(after)
        tokens, lengths = self._tokenizer.encode(texts)
        each = np.split(tokens, np.cumsum(lengths)[:-1])
        return self._of_ids([[*before, *ids[:room].tolist(), *after] for ids in each])

    def _of_ids(self, texts: list[list[int]]) -> Tensor:
        """Only texts of one length share a batch, so none is padded for another's sake."""
        lengths_B = np.array([len(ids) for ids in texts])
        features_BD = torch.zeros(len(texts), self.width)
        for length in np.unique(lengths_B[lengths_B > 0]):
            places = np.flatnonzero(lengths_B == length)
            at_once = max(1, _TOKENS_AT_ONCE[self._model.device.type] // length)
            for part in np.split(places, range(at_once, len(places), at_once)):
                ids_BS = torch.tensor([texts[place] for place in part])
                features_BD[part] = encoded(self._model, self._pooling, ids_BS).nan_to_num().cpu()
        return features_BD

    def rows(self, split: Split, indices: NDArray) -> NDArray:
        parts = []
        for part in np.array_split(indices, math.ceil(len(indices) * split.seq_len / _READ_AT_ONCE)):
            stored = task_of(split.layout).rows(split, part, split.seq_len)
            batch = self._objective(torch.from_numpy(stored), torch.zeros(len(part)))
            lengths = batch.attend_BS.sum(1).tolist()
            texts = [ids[:length].tolist() for ids, length in zip(stored[:, 0], lengths, strict=True)]
            if self._bytes:
                features_BD = self.of_texts([self._bytes.decode(ids) for ids in texts])
            else:
                features_BD = self._of_ids(texts)
            parts.append(torch.cat([features_BD, batch.labels_BK], 1).numpy())
        return np.concatenate(parts)

    def cached(self, split: Split) -> Callable[[NDArray], NDArray]:
        """Like `rows`, and the index −1 gives a row without text.

        A record is encoded when it is first needed, so each worker encodes only its own share. The file that
        keeps the rows has no name, and goes when the process ends.
        """
        with TemporaryFile(dir=cache_folder()) as file:
            cache_ND = np.memmap(file, np.float32, "w+", shape=(len(split) + 1, self.width + self.targets))
        cached_N = np.zeros(len(split) + 1, bool)
        cache_ND[-1, self.width :] = NO_LABEL
        cached_N[-1] = True

        def rows(indices: NDArray) -> NDArray:
            new = indices[~cached_N[indices]]
            if len(new):
                cache_ND[new] = self.rows(split, new)
                cached_N[new] = True
            return np.asarray(cache_ND[indices])

        return rows
