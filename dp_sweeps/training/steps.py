"""A step of DP-SGD for any kind of model: sample, sum the clipped gradients, add noise, update.

A subclass of `BaseTrainer` supplies the sum of clipped gradients. The sampling and the noise, on which ε
rests, are done here for all of them.
"""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import median
from time import perf_counter
from types import SimpleNamespace
from typing import Any, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dp_sweeps.data.dataset import Dataset, Manifest
from dp_sweeps.data.split import Split
from dp_sweeps.privacy.mechanism import BandedNoise, Mechanism
from dp_sweeps.privacy.randomness import Key, Sampler
from dp_sweeps.privacy.score import Measure
from dp_sweeps.spec.run import OptimizerSpec
from dp_sweeps.training.noise import NoisyMean, WorkerGroup
from dp_sweeps.training.optimizers import optimizer_for
from dp_sweeps.training.placement import Placement

_MADE_UP_ROWS = 64  # A larger batch repeats them.
_MOST_TIMED_STEPS = 20
Members = NDArray[np.int64]  # the numbers of some individuals
Rows = Callable[[Members], NDArray]  # gives each member's rows, one member after another
StepRows = Callable[[int, Members], NDArray]  # the same for a given step


class StepSettings(Protocol):
    """What a step needs to know. A sweep's `Recipe` has it, and so does every `Learner`."""

    @property
    def clip_norm(self) -> float: ...
    @property
    def sequences_per_step(self) -> int: ...
    def learning_rate_at(self, update: int) -> float: ...
    def changed(self, **values: Any) -> Self: ...


@dataclass(frozen=True)
class TrainingJob:
    """One start of a run: its settings, the mechanism that is accounted, its random key and its data."""

    recipe: StepSettings
    mechanism: Mechanism
    key: Key
    tokens: StepRows
    groups_key: Key | None = None  # draws the scheme's fixed groups, where `key` must not
    noise: BandedNoise | None = None  # replaces the scheme's noise in a public run
    held_out: Members | None = None  # They add nothing to a step, even when they are sampled.

    @cached_property
    def sampler(self) -> Sampler:
        return self.mechanism.scheme.sampler(self.key, self.groups_key or self.key)

    @cached_property
    def noisy_mean(self) -> NoisyMean:
        return NoisyMean(self.mechanism, self.key, self.noise)


class BaseTrainer(ABC):
    """One worker's copy of a model in training. Every worker of a run makes the same calls on its own."""

    microbatch: int | None = None  # how many individuals it takes at a time, if it splits a batch

    def __init__(
        self, values: Tensor, optimizer: OptimizerSpec, placement: Placement, tallies: int = 0
    ) -> None:
        """`values` holds the trained weights as one float32 vector, which each step updates in place.

        `tallies` is a number of extra values after `total`, which are summed over workers without noise.
        """
        self.workers = WorkerGroup()
        self.placement = placement
        self.optimizer = optimizer_for(values, optimizer)
        self.state = {"values": values, **self.optimizer.state}  # all that a checkpoint holds
        self._buffer = values.new_zeros(len(values) + tallies)
        self.total = self._buffer[: len(values)]

    @abstractmethod
    def initialise(self, seed: int) -> None:
        """Set the weights to those that a run starts from."""

    @abstractmethod
    def accumulate(self, members: Members, rows: Rows, seed: int, clip_norm: float) -> None:
        """Set `total` to the sum over `members` of gradient / max(norm, `clip_norm`).

        Each member's gradient must depend on that member's rows alone. `members` may be empty.
        """

    @abstractmethod
    def evaluate(self, rows: Rows, members: Members) -> float:
        """The mean loss on one row for each of `members`."""

    @abstractmethod
    def rows_of(self, dataset: Dataset, key: Key) -> StepRows:
        """The function that reads individuals' training rows. Its random choices come from `key`."""

    @abstractmethod
    def made_up_rows(self, count: int, hostile: bool = False) -> NDArray:
        """Rows that come from no data. Hostile ones are chosen to make the gradient as long as it can be."""

    @abstractmethod
    def evaluation(self, split: Split, trained_on: int) -> Callable[[], float]:
        """The function that measures the loss on public text, once for every `trained_on` examples."""

    def measure(self, rows: Rows) -> Measure | None:
        """What a private score measures, if this model can have one. It runs on the first worker alone."""
        return None

    def has_diverged(self, public_loss: float | None, manifest: Manifest) -> bool:
        """Whether the model is of no use, judged by its weights and by `public_loss` if that was measured."""
        return False

    @property
    def chosen(self) -> int:
        """Which of its learner's `outcomes` it is training."""
        return 0

    def named(self, gradient: Tensor) -> dict[str, Tensor]:
        """The parts of a gradient. The direct checks test each part's noise separately."""
        return {"the weights": gradient}

    def reset(self, seed: int) -> None:
        self.initialise(seed)
        self.optimizer.reset()

    def gradient(self, job: TrainingJob, step: int, then: Callable[[slice], None] = lambda _: None) -> Tensor:
        """The step's noisy mean gradient, the same on every worker. The next call overwrites it."""
        job.noisy_mean.begin(self.total, step, self.workers)
        members = job.sampler.members(step)
        if job.held_out is not None and len(job.held_out):
            members = members[~np.isin(members, job.held_out)]
        mine = members[self.workers.share(len(members))]
        mask_seed = job.key.bits("masks", step, 63)
        self.accumulate(mine, partial(job.tokens, step), mask_seed, job.recipe.clip_norm)
        job.noisy_mean.release(self._buffer, len(self.total), step, self.workers, then)
        return self.total

    def step(self, job: TrainingJob, step: int, update: int | None = None) -> None:
        """Take one step, counted from 1. Nothing here waits for the device to compute it.

        `update` is the optimizer's own count, where that has fallen behind the mechanism's.
        """
        update = update or step
        rate = job.recipe.learning_rate_at(update)
        self.gradient(job, step, partial(self.optimizer.step, self.total, rate, update))

    def step_seconds(self, job: TrainingJob, size: int, budget: float) -> float:
        """The time of a step on `size` made-up individuals.

        The first step allocates memory, and may compile, so it does not count.
        """
        made_up = scripted(job, self.made_up_rows(_MADE_UP_ROWS), [size])
        return median(self.timings(partial(self.step, made_up), budget, _MOST_TIMED_STEPS, least=2)[1:])

    def timings(self, work: Callable[[int], object], budget: float, most: int, least: int = 1) -> list[float]:
        """The seconds that `work(1)`, `work(2)` and so on take, until they add up to `budget` seconds."""
        seconds: list[float] = []
        while len(seconds) < least or (sum(seconds) < budget and len(seconds) < most):
            elapsed = torch.tensor([timed(partial(work, len(seconds) + 1))], device=self.placement.device)
            self.workers.broadcast(elapsed)  # All workers must stop after the same call.
            seconds.append(elapsed.item())
        return seconds


def timed(work: Callable[[], object]) -> float:
    """The seconds that `work` takes, including all that it queues on a GPU."""

    def now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return perf_counter()

    started = now()
    work()
    return now() - started


def throwaway_job(recipe: StepSettings, mechanism: Mechanism) -> TrainingJob:
    """A job under a secret key of its own, for checks and timings. It has no rows until it is `scripted`."""
    key = Key(secrets.token_bytes(32))
    return TrainingJob(recipe, mechanism, key, lambda step, members: np.empty(0, np.int32))


def scripted(job: TrainingJob, rows: NDArray, sizes: Sequence[int]) -> TrainingJob:
    """`with_batches`, where step t takes the first `sizes[t − 1]` individuals."""
    return with_batches(job, rows, [np.arange(size) for size in sizes])


def with_batches(job: TrainingJob, rows: NDArray, batches: Sequence[Members]) -> TrainingJob:
    """A copy of `job` that trains on made-up individuals, among whom `rows` are dealt out in turn.

    Step t takes `batches[t − 1]`, and later steps take the last batch again. The noise starts afresh.
    """
    each = np.arange(job.recipe.sequences_per_step)

    def tokens(step: int, members: Members) -> NDArray:
        return rows[(members[:, None] * len(each) + each).flatten() % len(rows)]

    made_up = replace(job, tokens=tokens)
    script = SimpleNamespace(members=lambda step: batches[min(step, len(batches)) - 1])
    vars(made_up)["sampler"] = script  # This fills the cached property.
    return made_up
