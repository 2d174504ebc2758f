"""A model, its optimizer and its engine, which run after run of one shape can reuse."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from time import perf_counter

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dp_sweeps.data.dataset import Dataset
from dp_sweeps.data.manifest import Special
from dp_sweeps.data.split import Split
from dp_sweeps.privacy.mechanism import BandedNoise, Mechanism
from dp_sweeps.privacy.randomness import Key, Sampler
from dp_sweeps.spec.run import Recipe
from dp_sweeps.store.workspace import CurvePoint
from dp_sweeps.tasks.objectives import objective_for, sequences_for
from dp_sweeps.training.engines import engine_for, model_of
from dp_sweeps.training.microbatches import TALLIES, Members, Microbatches, Tokens
from dp_sweeps.training.noise import NoisyMean, WorkerGroup
from dp_sweeps.training.optimizers import optimizer_for
from dp_sweeps.training.placement import Placement, keep_freed_memory

_MOST_EVAL_SEQUENCES = 2048


@dataclass(frozen=True)
class TrainingJob:
    """What to train: the recipe, the mechanism that is accounted, and the text."""

    recipe: Recipe
    mechanism: Mechanism
    key: Key
    tokens: Callable[[int, Members], NDArray[np.int32]]  # a step's sequences for some of its members
    groups_key: Key | None = None  # of the scheme's fixed groups, if not `key`
    noise: BandedNoise | None = None  # a public run's, in place of the scheme's

    @cached_property
    def sampler(self) -> Sampler:
        return self.mechanism.scheme.sampler(self.key, self.groups_key or self.key)

    @cached_property
    def noisy_mean(self) -> NoisyMean:
        return NoisyMean(self.mechanism, self.key, self.noise)


def individuals_tokens(
    recipe: Recipe, dataset: Dataset, key: Key
) -> Callable[[int, Members], NDArray[np.int32]]:
    """`TrainingJob.tokens` for individuals: `sequences_per_step` each, with blanks if they own too few."""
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


class Trainer:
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

        `tallies` of the loss and the clip rate get no noise, so they are for public text alone.
        Microbatches leave room for the history of noise in `bands`.
        """
        keep_freed_memory()
        self.workers, shape = WorkerGroup(), recipe.shape
        self.placement = placement = placement.suiting(shape)
        self.model = model_of(shape, placement.device, placement.bf16)
        values = self.model.values
        self._buffer = values.new_zeros(len(values) + (TALLIES if tallies else 0))
        self.total, self._tallies = self._buffer[: len(values)], self._buffer[len(values) :]
        engine = engine_for(placement.engine, self.model, self.total)
        self.optimizer = optimizer_for(values, recipe.optimizer)
        self.state = {"values": values, **self.optimizer.state}
        objective = objective_for(shape, special, recipe.mask_rate, placement.device, placement.compiled)
        size = placement.microbatch_for(
            recipe, math.ceil(batch_size / self.workers.size), self.optimizer.bytes_per_param, bands
        )
        self.microbatches = Microbatches(
            self.model, engine, self._buffer, objective, placement, size, recipe.sequences_per_step
        )

    def reset(self, seed: int) -> None:
        self.model.initialise(seed)
        self.optimizer.reset()

    def gradient(self, job: TrainingJob, step: int, then: Callable[[slice], None] = lambda _: None) -> Tensor:
        """The step's noisy mean gradient, the same on every worker. The next call overwrites it."""
        job.noisy_mean.begin(self.total, step, self.workers)
        members = job.sampler.members(step)
        mine = members[self.workers.share(len(members))]
        mask_seed = job.key.bits("masks", step, 63)
        self.microbatches.accumulate(mine, partial(job.tokens, step), mask_seed, job.recipe.clip_norm)
        job.noisy_mean.release(self._buffer, len(self.model.values), step, self.workers, then)
        return self.total

    def step(self, job: TrainingJob, step: int, update: int | None = None) -> None:
        """Take one step, counted from 1. Nothing here waits for the device to compute it.

        `update` is the optimizer's own count, where that has fallen behind the mechanism's.
        """
        update = update or step
        rate = job.recipe.learning_rate_at(update)
        self.gradient(job, step, partial(self.optimizer.step, self.total, rate, update))

    def evaluate(self, tokens: Tokens, members: Members) -> float:
        """The mean loss for each label, under masks that are the same at every step and in every run."""
        sums = self.microbatches.evaluate(members[self.workers.share(len(members))], tokens, mask_seed=0)
        self.workers.sum(sums)
        return float(sums[0] / sums[1])

    def evaluation(self, split: Split, trained_on: int) -> Callable[[], float]:
        """For evenly spaced sequences: a tenth as many as are trained on between calls, so 3% of the time."""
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
            started, last = perf_counter(), min((done // log_every + 1) * log_every, job.mechanism.steps)
            tallies = self._buffer.new_zeros(TALLIES, dtype=torch.float64)
            for step in range(done + 1, last + 1):
                self.step(job, step)
                tallies += self._tallies
            loss, clip_rate = (tallies[::2] / tallies[1::2]).tolist()
            eval_loss = gain = math.nan
            if evaluate:
                with self.optimizer.averaged():
                    eval_loss = evaluate()
                if job.recipe.optimizer.average:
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


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
