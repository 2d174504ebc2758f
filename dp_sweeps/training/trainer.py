"""The trainer of a transformer. A sweep reuses one trainer for all runs of the same shape."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dp_sweeps.data.dataset import Dataset, Manifest
from dp_sweeps.data.split import NO_LABEL, Special, Split
from dp_sweeps.privacy.randomness import Key
from dp_sweeps.privacy.score import Loss
from dp_sweeps.spec.run import Recipe
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.store.workspace import CurvePoint
from dp_sweeps.tasks import head_of, sequences_for
from dp_sweeps.tasks.objectives import Batch, objective_for
from dp_sweeps.training.engines import engine_for, model_of
from dp_sweeps.training.microbatches import TALLIES, Microbatches
from dp_sweeps.training.placement import Placement, keep_freed_memory
from dp_sweeps.training.steps import BaseTrainer, Members, Rows, StepRows, TrainingJob

_MOST_EVAL_SEQUENCES = 2048
_MOST_MADE_UP_LOSS = 50.0  # in nats. Above it, each label is less likely than 1e-21.
_MADE_UP_ROWS = 4
_PREDICTIONS = 32


def individuals_tokens(recipe: Recipe, dataset: Dataset, key: Key) -> StepRows:
    """Each individual gives `sequences_per_step` rows to a step. One who owns too few adds blank rows."""
    shape, split, count = recipe.shape, dataset.train, recipe.sequences_per_step
    blank = objective_for(shape, dataset.manifest.special, recipe.mask_rate, torch.device("cpu")).blank(
        shape.seq_len
    )

    def tokens(step: int, members: Members) -> NDArray[np.int32]:
        chosen = split.sequences_of(members, key.draws("sequences", step, members), count).flatten()
        draws = key.draws("windows", step, (members[:, None] * count + np.arange(count)).flatten())
        rows = np.repeat(blank.int().numpy()[None], len(chosen), 0)
        rows[chosen >= 0] = sequences_for(shape, split, chosen[chosen >= 0], draws[chosen >= 0])
        return rows

    return tokens


class Trainer(BaseTrainer):
    def __init__(
        self,
        recipe: Recipe,
        special: Special,
        batch_size: int,
        placement: Placement,
        tallies: bool = False,
        bands: int = 1,
    ) -> None:
        """It serves any recipe that differs from this one in learning rate, schedule and clip norm alone.

        `tallies` counts the loss and the clip rate. They get no noise, so they are for public text alone.
        Microbatches leave room for the history of noise in `bands`.
        """
        keep_freed_memory()
        shape = recipe.shape
        placement = placement.suiting(shape)
        self._recipe = recipe
        self._special = special
        self.model = model_of(shape, placement.device, placement.bf16)
        super().__init__(self.model.values, recipe.optimizer, placement, TALLIES if tallies else 0)
        self._tallies = self._buffer[len(self.total) :]
        engine = engine_for(placement.engine, self.model, self.total)
        objective = objective_for(shape, special, recipe.mask_rate, placement.device, placement.compiled)
        size = placement.microbatch_for(recipe, math.ceil(batch_size / self.workers.size), bands)
        self.microbatches = Microbatches(
            self.model, engine, self._buffer, objective, placement, size, recipe.sequences_per_step
        )

    @property
    def microbatch(self) -> int:
        return self.microbatches.size

    def initialise(self, seed: int) -> None:
        self.model.initialise(seed)

    def accumulate(self, members: Members, rows: Rows, seed: int, clip_norm: float) -> None:
        self.microbatches.accumulate(members, rows, seed, clip_norm)

    def rows_of(self, dataset: Dataset, key: Key) -> StepRows:
        return individuals_tokens(self._recipe, dataset, key)

    def made_up_rows(self, count: int, hostile: bool = False) -> NDArray[np.int32]:
        return (hostile_rows if hostile else random_rows)(count, self.model.shape, self._special)

    def named(self, gradient: Tensor) -> dict[str, Tensor]:
        return self.model.named(gradient)

    def has_diverged(self, public_loss: float | None, manifest: Manifest) -> bool:
        made_up_loss = self.evaluate(self.made_up_rows(_MADE_UP_ROWS).__getitem__, np.arange(_MADE_UP_ROWS))
        shape = self.model.shape
        if not made_up_loss <= max(_MOST_MADE_UP_LOSS, 2 * head_of(shape).blind_loss(shape)):
            return True
        slack = manifest.form.loss_slack
        return public_loss is not None and loss_has_diverged(public_loss, shape, slack)

    def evaluate(self, rows: Rows, members: Members) -> float:
        """The mean loss for each label, under masks that are the same at every step and in every run."""
        sums = self.microbatches.evaluate(members[self.workers.share(len(members))], rows, mask_seed=0)
        self.workers.sum(sums)
        return float(sums[0] / sums[1])

    def measure(self, rows: Rows) -> Loss:
        def loss_of(person: int) -> float:
            own = rows(np.array([person]))
            total, labels = self.microbatches.evaluate(np.arange(len(own)), own.__getitem__, mask_seed=person)
            return float(total / labels.clamp(min=1))

        def losses(people: Members) -> NDArray:
            tuned = [loss_of(person) for person in people.tolist()]
            trained = self.model.values.clone()
            self.initialise(0)
            untuned = [loss_of(person) for person in people.tolist()]
            self.model.values.copy_(trained)
            return np.column_stack([tuned, untuned])

        return Loss(losses, most=1 + head_of(self.model.shape).blind_loss(self.model.shape))

    def evaluation(self, split: Split, trained_on: int) -> Callable[[], float]:
        """It takes a tenth as many sequences as are trained on between calls, which adds 3% to the time."""
        count = min(len(split), _MOST_EVAL_SEQUENCES, max(64, trained_on // 10))
        return partial(
            self.evaluate,
            partial(sequences_for, self.model.shape, split),
            np.arange(count) * len(split) // count,
        )

    def curve(
        self, job: TrainingJob, done: int, log_every: int, evaluate: Callable[[], float] | None = None
    ) -> Iterator[CurvePoint]:
        """Train on from step `done`, with a point every `log_every` steps and at the end.

        A point's loss and clip rate come from the `tallies`: no guarantee covers them.
        """
        while done < job.mechanism.steps:
            started = perf_counter()
            last = min((done // log_every + 1) * log_every, job.mechanism.steps)
            tallies = self._buffer.new_zeros(TALLIES, dtype=torch.float64)
            for step in range(done + 1, last + 1):
                self.step(job, step)
                tallies += self._tallies
            loss, clip_rate = (tallies[::2] / tallies[1::2]).tolist()
            eval_loss = gain = math.nan
            if evaluate:
                with self.optimizer.averaged():
                    eval_loss = evaluate()
                if self.optimizer.settings.average:
                    gain = evaluate() - eval_loss
            yield CurvePoint(
                step=last,
                loss=_finite(loss),
                eval_loss=_finite(eval_loss),
                averaging_gain=_finite(gain),
                clip_rate=_finite(clip_rate) or 0.0,
                learning_rate=job.recipe.learning_rate_at(last),
                examples_per_s=(last - done) * job.mechanism.batch_size / (perf_counter() - started),
            )
            done = last


def loss_has_diverged(loss: float | None, shape: ModelSpec, slack: float) -> bool:
    """Whether a loss is not finite, or is more than twice that of a blind guess."""
    return loss is None or not loss <= 2 * (head_of(shape).blind_loss(shape) + slack)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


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
