"""Training a head. In tensors' names, B counts people, R their records, D features and C classes.

The first step releases the mean of the features. All later steps see each text's features with that centre
taken away and scaled to length 1, so that no clipped gradient is wasted on what all texts share.
"""

import math
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from dp_sweeps.data.dataset import Dataset, Manifest
from dp_sweeps.data.split import NO_LABEL, Split
from dp_sweeps.data.tokenizer import load_tokenizer
from dp_sweeps.learners.head import HeadLearner
from dp_sweeps.models.pretrained import reload
from dp_sweeps.privacy.randomness import Key
from dp_sweeps.privacy.score import Accuracy
from dp_sweeps.spec.errors import InputError
from dp_sweeps.store.files import cache_folder
from dp_sweeps.tasks import sequences_for
from dp_sweeps.training.placement import Placement
from dp_sweeps.training.steps import BaseTrainer, Members, Rows, StepRows, TrainingJob

CONSTANT = 0.25  # the last input of the head, whose weights are the classes' biases
_NAMES_WEIGHT = 6.0  # The head starts as this multiple of the features of the labels' names.
_MOST_RATE = 600.0  # With little noise, a higher learning rate makes the weights oscillate.
_MARGIN = 1 + 1e-4  # Clipped gradients are this much shorter than 1, which covers float32's rounding.
_RECORDS_AT_ONCE = 16_384
_TOKENS_AT_ONCE = {"cpu": 1024, "cuda": 32_768}
_MOST_EVALUATED = 2048


def standardised(x_D: Tensor) -> Tensor:
    """With a mean of 0 and a length of 1. It is a layer norm, which an exported model can compute too."""
    return F.layer_norm(x_D, x_D.shape[-1:], eps=1e-12) / math.sqrt(x_D.shape[-1])


def head_inputs(features_D: Tensor, centre_D: Tensor) -> Tensor:
    return F.pad(math.sqrt(1 - CONSTANT**2) * standardised(features_D - centre_D), (0, 1), value=CONSTANT)


@torch.inference_mode()
def encoded(encoder: Any, pooling: str, ids_BS: Tensor) -> Tensor:
    """The features of texts that all have the same length."""
    states_BSD = encoder(input_ids=ids_BS.to(encoder.device).long()).last_hidden_state
    return standardised(states_BSD.mean(1) if pooling == "mean" else states_BSD[:, 0])


class HeadTrainer(BaseTrainer):
    """A member's row is [R, D + 1]: for each record its features, and then its label or `NO_LABEL`."""

    def __init__(self, learner: HeadLearner, manifest: Manifest, placement: Placement) -> None:
        self._learner = learner
        self._classes = len(learner.shape.labels)
        self._width = learner.shape.width
        self._encoder = reload(learner.shape).base_model.to(placement.device)
        self._split: Split | None = None
        self._centring = False
        self._weights_CD = torch.zeros(self._classes, self._width + 1, device=placement.device)
        super().__init__(self._weights_CD.view(-1), learner.optimizer, placement)
        self._centre_D = self.state["centre"] = self._weights_CD.new_zeros(self._width)
        self._start_CD = self._from_names(manifest)
        if 4 * (self._width + 1) * manifest.train.sequences > shutil.disk_usage(cache_folder()).free:
            raise InputError(
                f"The disk of {cache_folder()} lacks room for the features, {4 * self._width:,} bytes for "
                "each record. Make room there, or set DP_SWEEPS_CACHE to another folder."
            )

    def _from_names(self, manifest: Manifest) -> Tensor:
        """The names are public, and an encoder often knows what they mean."""
        shape = self._learner.shape
        assert shape.pretrained
        framing = manifest.framing
        features = []
        tokenizer = load_tokenizer(shape.pretrained.address)
        for name in shape.labels:
            ids = tokenizer.encode([name.replace("_", " ")])[0].tolist()
            framed = [*framing.added_before, *ids, *framing.added_after][: shape.seq_len]
            features.append(encoded(self._encoder, self._learner.pooling, torch.tensor([framed])))
        names_CD = torch.cat(features)
        return F.pad(_NAMES_WEIGHT * standardised(names_CD - names_CD.mean(0)), (0, 1))

    def initialise(self, seed: int) -> None:
        self._weights_CD.copy_(self._start_CD)
        self._centre_D.zero_()

    def step(self, job: TrainingJob, step: int, update: int | None = None) -> None:
        update = update or step
        self._centring = update == 1
        gradient = self.gradient(job, step)
        self._centring = False
        mechanism = job.mechanism
        if update == 1:
            taking_part = 1 - len(() if job.held_out is None else job.held_out) / mechanism.individuals
            self._centre_D.copy_(gradient[: self._width] / taking_part)
            return
        rate = self._learner.learning_rate / (math.sqrt(mechanism.steps) * mechanism.noise_batch_ratio)
        self.optimizer.step(gradient, min(rate, _MOST_RATE), update - 1)

    def accumulate(self, members: Members, rows: Rows, seed: int, clip_norm: float) -> None:
        """A person's gradient sums error × input over their records. Its norm needs only dot products."""
        total_CD = self.total.zero_().view_as(self._weights_CD)
        for _, features_BRD, labels_BR in self._parts(members, rows):
            present_BR1 = (labels_BR != NO_LABEL)[..., None]
            if (
                self._centring
            ):  # Each person's mean features go into the first row, through the same clipping.
                inputs_BRD = F.pad(features_BRD, (0, 1))
                errors_BRC = F.pad(
                    clip_norm * present_BR1 / present_BR1.sum(1, True).clamp(min=1), (0, self._classes - 1)
                )
            else:
                inputs_BRD = head_inputs(features_BRD, self._centre_D)
                wanted_BRC = F.one_hot(labels_BR.clamp(min=0), self._classes)
                errors_BRC = ((inputs_BRD @ self._weights_CD.T).softmax(2) - wanted_BRC) * present_BR1
            norms_B = (_products(errors_BRC) * _products(inputs_BRD)).sum((1, 2)).clamp(min=0).sqrt()
            errors_BRC /= (_MARGIN * norms_B.clamp(min=clip_norm)).float()[:, None, None]
            total_CD.addmm_(errors_BRC.flatten(0, 1).T, inputs_BRD.flatten(0, 1))

    def _parts(self, members: Members, rows: Rows) -> Iterator[tuple[NDArray, Tensor, Tensor]]:
        """Some members' places, features and labels. Those with about as many records are taken together."""
        sizes = (
            np.ones(len(members), int) if self._split is None else self._padded_counts(self._split, members)
        )
        for size in np.unique(sizes):
            places = np.flatnonzero(sizes == size)
            for part in np.array_split(places, math.ceil(len(places) * size / _RECORDS_AT_ONCE)):
                rows_BRD = torch.as_tensor(rows(members[part]), device=self.placement.device)
                yield part, rows_BRD[..., :-1], rows_BRD[..., -1].long()

    def _padded_counts(self, split: Split, members: Members) -> NDArray[np.int64]:
        counts = split.counts(members).clip(1, self._learner.records_per_step)
        return np.minimum(2 ** np.ceil(np.log2(counts)).astype(np.int64), self._learner.records_per_step)

    def rows_of(self, dataset: Dataset, key: Key) -> StepRows:
        """A record is encoded when it is first needed, so each worker encodes only its own share."""
        split = self._split = dataset.train
        # The features are as sensitive as the text. Their file has no name, and goes when the process ends.
        with TemporaryFile(dir=cache_folder()) as file:
            cache_ND = np.memmap(file, np.float32, "w+", shape=(len(split) + 1, self._width + 1))
        cached_N = np.zeros(len(split) + 1, bool)
        cache_ND[-1, -1] = NO_LABEL  # The last row is for the place of a record that someone lacks.
        cached_N[-1] = True

        def rows(step: int, members: Members) -> NDArray:
            count = int(self._padded_counts(split, members).max())
            chosen_BR = split.sequences_of(members, key.draws("sequences", step, members), count)
            new = chosen_BR[~cached_N[chosen_BR]]
            if len(new):
                cache_ND[new] = self._encoded_rows(split, new)
                cached_N[new] = True
            return np.asarray(cache_ND[chosen_BR])

        return rows

    def _encoded_rows(self, split: Split, indices: NDArray) -> NDArray:
        """Only texts of one length share a batch, so none is padded for another's sake."""
        ids_BS, targets_BS = sequences_for(self._learner.shape, split, indices).transpose(1, 0, 2)
        lengths_B = targets_BS.argmax(1) + 1  # A text's label stands at its last token.
        rows_BD = np.zeros((len(indices), self._width + 1), np.float32)
        rows_BD[:, -1] = targets_BS.max(1)
        for length in np.unique(lengths_B):
            places = np.flatnonzero(lengths_B == length)
            at_once = max(1, _TOKENS_AT_ONCE[self.placement.device.type] // length)
            for part in np.split(places, range(at_once, len(places), at_once)):
                features_BD = encoded(
                    self._encoder, self._learner.pooling, torch.from_numpy(ids_BS[part, :length])
                )
                rows_BD[part, :-1] = features_BD.nan_to_num().cpu()
        return rows_BD

    def made_up_rows(self, count: int, hostile: bool = False) -> NDArray:
        """Each person has two records. A hostile person's are the same, so that their gradients add up."""
        generator = torch.Generator().manual_seed(int(hostile))
        features_BRD = standardised(torch.randn(count, 2, self._width, generator=generator))
        rows_BRD = torch.cat(
            [features_BRD, torch.randint(self._classes, (count, 2, 1), generator=generator)], 2
        )
        return (rows_BRD[:, [0, 0]] if hostile else rows_BRD).numpy()

    def _logits(self, features_D: Tensor) -> Tensor:
        return head_inputs(features_D, self._centre_D) @ self._weights_CD.T

    def evaluate(self, rows: Rows, members: Members) -> float:
        rows_ND = torch.as_tensor(rows(members), device=self.placement.device).flatten(0, -2)
        return float(
            F.cross_entropy(self._logits(rows_ND[:, :-1]), rows_ND[:, -1].long(), ignore_index=NO_LABEL)
        )

    def evaluation(self, split: Split, trained_on: int) -> Callable[[], float]:
        count = min(len(split), _MOST_EVALUATED)
        rows_ND = self._encoded_rows(split, np.arange(count) * len(split) // count)
        return partial(self.evaluate, rows_ND.__getitem__, np.arange(count))

    def measure(self, rows: Rows) -> Accuracy:
        def measured(people: Members) -> tuple[NDArray, NDArray]:
            accuracy_B = np.zeros(len(people))
            shares_BC = np.zeros((len(people), self._classes))
            for places, features_BRD, labels_BR in self._parts(people, rows):
                present_BR = labels_BR != NO_LABEL
                weights_BR = present_BR / present_BR.sum(1, True).clamp(min=1)
                right_BR = self._logits(features_BRD).argmax(2) == labels_BR
                classes_BRC = F.one_hot(labels_BR.clamp(min=0), self._classes)
                accuracy_B[places] = (weights_BR * right_BR).sum(1).cpu()
                shares_BC[places] = (weights_BR[..., None] * classes_BRC).sum(1).cpu()
            return accuracy_B, shares_BC

        return Accuracy(measured)


def _products(x_BRD: Tensor) -> Tensor:
    """In float64, since the records of one person may almost cancel."""
    return x_BRD.double() @ x_BRD.double().mT
