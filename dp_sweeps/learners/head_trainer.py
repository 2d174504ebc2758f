"""Training a head. In tensors' names, B counts people, R their records, D features and C classes.

The first step releases the mean of the features. All later steps see each text's features with that centre
taken away and scaled to length 1, so that no clipped gradient is wasted on what all texts share.

Given several encoders, it first trains a head on each for a few steps, and releases that head's accuracy in
one more. Every step is the same Gaussian mechanism whatever is summed in it, so ε covers the choice too.
"""

import math
import shutil
from collections.abc import Callable, Iterator
from functools import cache
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from dp_sweeps.clipping.summing import full_precision
from dp_sweeps.data.dataset import Dataset, Manifest
from dp_sweeps.data.split import NO_LABEL, Split
from dp_sweeps.data.tokenizer import BYTES, load_tokenizer
from dp_sweeps.learners.head import TRIAL_STEPS, FrozenEncoder, HeadLearner, trial_steps
from dp_sweeps.models.pretrained import reload
from dp_sweeps.privacy.randomness import Key
from dp_sweeps.privacy.score import Accuracy
from dp_sweeps.spec import InputError
from dp_sweeps.store.files import cache_folder
from dp_sweeps.tasks import head_of, task_of
from dp_sweeps.tasks.base import MULTI_LABEL
from dp_sweeps.tasks.labelled import Classifier
from dp_sweeps.tasks.objectives import OwnTargets, mean_losses
from dp_sweeps.training.placement import Placement
from dp_sweeps.training.steps import BaseTrainer, Members, Rows, StepRows, TrainingJob

CONSTANT = 0.25  # the last input of the head, whose weights are the classes' biases
_NAMES_WEIGHT = 6.0  # The head starts as this multiple of the features of the labels' names.
_MOST_RATE = 600.0  # With little noise, a higher learning rate makes the weights oscillate.
_MARGIN = 1 + 1e-4  # Clipped gradients are this much shorter than 1, which covers float32's rounding.
_RECORDS_AT_ONCE = 16_384
_MOST_EVALUATED = 2048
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


# What a step sums. From features, targets and the clip norm, it gives errors [B, R, C] and inputs [B, R, D].
Query = Callable[[Tensor, Tensor, float], tuple[Tensor, Tensor]]


def head_inputs(features_D: Tensor, centre_D: Tensor) -> Tensor:
    """The centre is as wide as the widest encoder, and so is the result, before its last constant."""
    width = features_D.shape[-1]
    inputs_D = math.sqrt(1 - CONSTANT**2) * standardised(features_D - centre_D[:width])
    return F.pad(F.pad(inputs_D, (0, len(centre_D) - width)), (0, 1), value=CONSTANT)


class HeadTrainer(BaseTrainer):
    """A member's rows are those that `Features` gives for R records."""

    def __init__(self, learner: HeadLearner, manifest: Manifest, placement: Placement) -> None:
        head = head_of(learner.shape)
        assert isinstance(head, Classifier)
        self._head = head
        self._learner = learner
        self._classes = len(learner.shape.labels)
        self._encoders = [Features(each, manifest, placement.device) for each in learner.encoders]
        self._split: Split | None = None
        self._query: Query = self._gradients
        self._weights_CD = torch.zeros(self._classes, learner.width + 1, device=placement.device)
        super().__init__(self._weights_CD.view(-1), learner.optimizer, placement)
        self._centre_D = self.state["centre"] = self._weights_CD.new_zeros(learner.width)
        self._accuracies = self.state["accuracies"] = self._weights_CD.new_zeros(len(self._encoders))
        self._chosen = self.state["chosen"] = self._weights_CD.new_zeros(1)
        record_bytes = 4 * sum(each.width + each.targets for each in self._encoders)
        if record_bytes * manifest.train.sequences > shutil.disk_usage(cache_folder()).free:
            raise InputError(
                f"The disk of {cache_folder()} lacks room for the features, {record_bytes:,} bytes for each "
                "record. Make room there, or set DP_SWEEPS_CACHE to another folder."
            )

    @property
    def chosen(self) -> int:
        return int(self._chosen)

    def initialise(self, seed: int) -> None:
        self._start_on(0)

    def _start_on(self, encoder: int) -> None:
        """The labels' names are public, and an encoder often knows what they mean."""
        self._chosen.fill_(encoder)
        names = [name.replace("_", " ") for name in self._learner.shape.labels]
        names_CD = self._encoders[encoder].of_texts(names)
        self._weights_CD.zero_()
        self._weights_CD[:, : names_CD.shape[1]] = _NAMES_WEIGHT * standardised(names_CD - names_CD.mean(0))
        self._centre_D.zero_()
        self.optimizer.reset()

    def step(self, job: TrainingJob, step: int, update: int | None = None) -> None:
        mechanism = job.mechanism
        done = (update or step) - 1
        trials = trial_steps(len(self._encoders))
        if done < trials:
            encoder, place = divmod(done, TRIAL_STEPS)
            steps = TRIAL_STEPS
        else:
            encoder, place = int(self._accuracies.argmax()), done - trials
            steps = mechanism.steps - trials

        if place == 0:
            self._start_on(encoder)
            taking_part = 1 - len(() if job.held_out is None else job.held_out) / mechanism.individuals
            self._centre_D.copy_(self._released(self._means, job, step)[: len(self._centre_D)] / taking_part)
        elif done < trials and place == steps - 1:
            self._accuracies[encoder] = self._released(self._hits, job, step)[0]
        else:
            rate = self._learner.learning_rate / (math.sqrt(steps) * mechanism.noise_batch_ratio)
            self.optimizer.step(self.gradient(job, step), min(rate, _MOST_RATE), place)

    def _released(self, query: Query, job: TrainingJob, step: int) -> Tensor:
        """A step that sums something else than gradients, through the same clipping and noise."""
        self._query = query
        released = self.gradient(job, step)
        self._query = self._gradients
        return released

    @torch.enable_grad()
    def _gradients(self, features_BRD: Tensor, targets_BRK: Tensor, _: float) -> tuple[Tensor, Tensor]:
        inputs_BRD = head_inputs(features_BRD, self._centre_D)
        logits_BRC = (inputs_BRD @ self._weights_CD.T).requires_grad_()
        losses_N = mean_losses(logits_BRC.flatten(0, 1)[:, None], targets_BRK.flatten(0, 1), self._head)
        return torch.autograd.grad(losses_N.sum(), logits_BRC)[0], inputs_BRD

    def _means(self, values_BRD: Tensor, targets_BRK: Tensor, clip_norm: float) -> tuple[Tensor, Tensor]:
        """Each person's mean of some values of length at most 1, at the start of the first class's row."""
        errors_BRC = F.pad(clip_norm * _shares(targets_BRK)[..., None], (0, self._classes - 1))
        return errors_BRC, F.pad(values_BRD, (0, self._weights_CD.shape[1] - values_BRD.shape[2]))

    def _hits(self, features_BRD: Tensor, targets_BRK: Tensor, clip_norm: float) -> tuple[Tensor, Tensor]:
        """Each person's share of records whose likeliest label is a right one."""
        logits_BRC = self._logits(features_BRD)
        wanted_NC = self._head.marks(*_by_record(logits_BRC, targets_BRK))[1]
        wanted_BRC = torch.from_numpy(wanted_NC).view_as(logits_BRC)
        right_BR1 = wanted_BRC.to(logits_BRC).gather(2, logits_BRC.argmax(2, keepdim=True))
        return self._means(right_BR1, targets_BRK, clip_norm)

    def accumulate(self, members: Members, rows: Rows, seed: int, clip_norm: float) -> None:
        """A person's gradient sums error × input over their records. Its norm needs only dot products."""
        total_CD = self.total.zero_().view_as(self._weights_CD)
        for _, features_BRD, targets_BRK in self._parts(members, rows):
            with full_precision(self.placement.device):
                errors_BRC, inputs_BRD = self._query(features_BRD, targets_BRK, clip_norm)
                norms_B = (_products(errors_BRC) * _products(inputs_BRD)).sum((1, 2)).clamp(min=0).sqrt()
                errors_BRC /= (_MARGIN * norms_B.clamp(min=clip_norm)).float()[:, None, None]
                total_CD.addmm_(errors_BRC.flatten(0, 1).T, inputs_BRD.flatten(0, 1))

    def _parts(self, members: Members, rows: Rows) -> Iterator[tuple[NDArray, Tensor, Tensor]]:
        """Some members' places, features and targets. Those with about as many records are taken together."""
        sizes = np.ones_like(members) if self._split is None else self._padded_counts(self._split, members)
        for size in np.unique(sizes):
            places = np.flatnonzero(sizes == size)
            for part in np.array_split(places, math.ceil(len(places) * size / _RECORDS_AT_ONCE)):
                yield part, *self._features_and_targets(rows(members[part]))

    def _features_and_targets(self, rows: NDArray) -> tuple[Tensor, Tensor]:
        encoder = self._encoders[self.chosen]
        on_device = torch.as_tensor(rows, device=self.placement.device)
        return on_device[..., : encoder.width], on_device[..., -encoder.targets :].long()

    def _padded_counts(self, split: Split, members: Members) -> NDArray[np.int64]:
        counts = split.counts(members).clip(1, self._learner.records_per_step)
        return np.minimum(2 ** np.ceil(np.log2(counts)).astype(np.int64), self._learner.records_per_step)

    def rows_of(self, dataset: Dataset, key: Key) -> StepRows:
        split = self._split = dataset.train
        cached = [each.cached(split) for each in self._encoders]

        def rows(step: int, members: Members) -> NDArray:
            count = int(self._padded_counts(split, members).max())
            chosen_BR = split.sequences_of(members, key.draws("sequences", step, members), count)
            return cached[self.chosen](chosen_BR)

        return rows

    def made_up_rows(self, count: int, hostile: bool = False) -> NDArray:
        """Each person has two records. A hostile person's are the same, so that their gradients add up."""
        generator = torch.Generator().manual_seed(int(hostile))
        features_BRD = standardised(torch.randn(count, 2, self._learner.width, generator=generator))
        targets_BRK = torch.randint(2, (count, 2, self._encoders[0].targets), generator=generator)
        rows_BRD = torch.cat([features_BRD, targets_BRK], 2)
        return (rows_BRD[:, [0, 0]] if hostile else rows_BRD).numpy()

    def _logits(self, features_D: Tensor) -> Tensor:
        return head_inputs(features_D, self._centre_D) @ self._weights_CD.T

    def evaluate(self, rows: Rows, members: Members) -> float:
        features_ND, targets_NK = (each.flatten(0, -2) for each in self._features_and_targets(rows(members)))
        return float(mean_losses(self._logits(features_ND)[:, None], targets_NK, self._head).mean())

    def evaluation(self, split: Split, trained_on: int) -> Callable[[], float]:
        count = min(len(split), _MOST_EVALUATED)
        rows = cache(lambda encoder: encoder.rows(split, np.arange(count) * len(split) // count))
        return lambda: self.evaluate(rows(self._encoders[self.chosen]).__getitem__, np.arange(count))

    def measure(self, rows: Rows) -> Accuracy:
        def measured(people: Members) -> tuple[NDArray, NDArray]:
            means_BC = np.zeros((len(people), self._classes + 2))
            for places, features_BRD, targets_BRK in self._parts(people, rows):
                figures_NC = self._head.figures(*_by_record(self._logits(features_BRD), targets_BRK))
                shares_BR1 = _shares(targets_BRK)[..., None].cpu().numpy()
                means_BC[places] = (shares_BR1 * figures_NC.reshape(*shares_BR1.shape[:2], -1)).sum(1)
            return means_BC[:, 0], means_BC[:, 1:]

        return Accuracy(measured, self._head.scored_by)


def _by_record(*tensors_BRC: Tensor) -> list[NDArray]:
    return [each.flatten(0, 1).cpu().numpy() for each in tensors_BRC]


def _shares(targets_BRK: Tensor) -> Tensor:
    """Each record's weight in its owner's mean."""
    present_BR = targets_BRK[..., 0] != NO_LABEL
    return present_BR / present_BR.sum(1, keepdim=True).clamp(min=1)


def _products(x_BRD: Tensor) -> Tensor:
    """In float64, since the records of one person may almost cancel."""
    return x_BRD.double() @ x_BRD.double().mT
