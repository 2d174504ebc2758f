"""What each kind of sampling means: its sampler, noise, accounting event, estimate and wording.

The trainer and the accountant read the same scheme, so what runs is what is accounted. Training needs neither
SciPy nor dp-accounting, so the methods that use them import them late.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, assert_never

from dp_sweeps.privacy.bands import optimised
from dp_sweeps.privacy.randomness import Key
from dp_sweeps.privacy.sampling import CyclicSampler, GroupSampler, PoissonSampler, Sampler
from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.run import SamplerSettings, Sampling

if TYPE_CHECKING:
    from dp_sweeps.privacy.mechanism import Mechanism

_CAP_RULE = "truncated-poisson sampling needs a max_batch_size, and no other takes one."


@dataclass(frozen=True)
class Event:
    """What is accounted: `count` Gaussian releases, each of which an individual joins with chance `rate`."""

    rate: float
    count: int
    noise_multiplier: float
    truncation: tuple[int, int] | None = None  # the individuals that a sample is drawn from, and its cap


@dataclass(frozen=True)
class BandedNoise:
    """Each coordinate of step t's sum gets noise_multiplier · (C⁻¹Z)ₜ, for its own standard normal Z.

    C is the lower-triangular Toeplitz matrix whose first column starts with `coefficients`, and is zero
    below them. With one coefficient, the steps' noises are independent.
    """

    noise_multiplier: float
    coefficients: tuple[float, ...] = (1.0,)


@dataclass(frozen=True)
class Scheme(ABC):
    mechanism: "Mechanism"
    title: ClassVar[str]
    amplifies: ClassVar[bool]  # whether ε relies on each step's sample being random and secret

    @staticmethod
    @abstractmethod
    def releases(individuals: Any, batch_size: Any, steps: Any, bands: Any = 1) -> tuple[Any, Any]:
        """The event's rate and count. The sizes may be arrays, so that a planner can rank many at once."""

    @abstractmethod
    def sampler(self, key: Key, groups_key: Key) -> Sampler:
        """`key` may be new at each start of a run. `groups_key` must be the same at all of them."""

    @abstractmethod
    def describe(self) -> str:
        """The sampler, in the words of the privacy statement."""

    @staticmethod
    def defaults(sizes: "Mechanism", given: SamplerSettings, delta: float) -> dict[str, Any]:
        """Values for the settings that this scheme needs and `given` lacks."""
        return {}

    def check(self) -> None:
        if self.mechanism.max_batch_size is not None:
            raise InputError(_CAP_RULE)

    @property
    def noise(self) -> BandedNoise:
        return BandedNoise(self.mechanism.noise_multiplier, self.mechanism.coefficients)

    @property
    def event(self) -> Event:
        run = self.mechanism
        rate, count = self.releases(run.individuals, run.batch_size, run.steps, run.bands)
        return Event(rate, count, run.noise_multiplier)

    def estimate(self, epsilon: float, delta: float) -> float:
        """About the noise multiplier that this budget needs. It is no guarantee."""
        from dp_sweeps.privacy.estimate import event_multiplier

        return float(event_multiplier(self.event.rate, self.event.count, epsilon, delta))

    @property
    def large_batch_size(self) -> int:
        """A size that few batches exceed: three standard deviations above the mean."""
        size = self.mechanism.batch_size
        return size + 3 * math.isqrt(size) if self.amplifies else size


class Poisson(Scheme):
    """Each individual joins each step independently, with probability B/N."""

    title = "Poisson sampling"
    amplifies = True

    @staticmethod
    def releases(individuals: Any, batch_size: Any, steps: Any, bands: Any = 1) -> tuple[Any, Any]:
        return batch_size / individuals, steps

    def sampler(self, key: Key, groups_key: Key) -> Sampler:
        return PoissonSampler(self.mechanism.individuals, self.event.rate, key)

    def describe(self) -> str:
        return f"Poisson. {self._joining()}"

    def _joining(self) -> str:
        return f"Each individual joins each step independently, with probability B/N = {self.event.rate:.4g}."


class TruncatedPoisson(Poisson):
    """A Poisson sample of more than `max_batch_size` is cut to a uniformly random subset of that size.

    The subset is chosen afresh and without looking at the data. A large sample is never redrawn, and a small
    one is never filled up with anyone.
    """

    title = "truncated Poisson sampling"

    def sampler(self, key: Key, groups_key: Key) -> Sampler:
        return PoissonSampler(self.mechanism.individuals, self.event.rate, key, self._cap)

    def describe(self) -> str:
        return (
            f"truncated Poisson. {self._joining()} A sample of more than {self._cap:,} is cut to a random "
            "subset of that size, which ε accounts for."
        )

    @staticmethod
    def defaults(sizes: "Mechanism", given: SamplerSettings, delta: float) -> dict[str, Any]:
        from dp_sweeps.privacy.truncation import default_max_batch_size

        return {"max_batch_size": given.max_batch_size or default_max_batch_size(sizes, delta)}

    def check(self) -> None:
        if self._cap < (batch_size := self.mechanism.batch_size):
            raise InputError(f"max_batch_size, {self._cap:,}, is below the batch size, {batch_size:,}.")

    @property
    def event(self) -> Event:
        return replace(super().event, truncation=(self.mechanism.individuals, self._cap))

    @property
    def _cap(self) -> int:
        if self.mechanism.max_batch_size is None:
            raise InputError(_CAP_RULE)
        return self.mechanism.max_batch_size


class CyclicPoisson(Scheme):
    """The steps cycle through K fixed, disjoint groups of ⌊N/K⌋, and take a Poisson sample of each.

    An individual's steps are at least K apart, so their columns of the K-banded C share no row, and none is
    longer than 1. That gives the guarantee of ⌈T/K⌉ Poisson-sampled Gaussians (Choquette-Choo et al.,
    arXiv 2306.08153, Theorem 4).
    """

    title = "cyclic Poisson sampling"
    amplifies = True

    @staticmethod
    def releases(individuals: Any, batch_size: Any, steps: Any, bands: Any = 1) -> tuple[Any, Any]:
        """The rate is above 1 where a group is smaller than the batch. No such mechanism can be made."""
        return batch_size / (individuals // bands), -(-steps // bands)

    def sampler(self, key: Key, groups_key: Key) -> Sampler:
        run = self.mechanism
        return CyclicSampler(run.individuals, run.bands, self.event.rate, key, groups_key)

    def describe(self) -> str:
        run, event = self.mechanism, self.event
        return (
            f"cyclic Poisson. The steps cycle through K = {run.bands} fixed, disjoint groups of "
            f"{run.individuals // run.bands:,}. Each individual in a step's group joins it independently, "
            f"with probability B/⌊N/K⌋ = {event.rate:.4g}, and so can join at most {event.count:,} steps."
        )

    @staticmethod
    def defaults(sizes: "Mechanism", given: SamplerSettings, delta: float) -> dict[str, Any]:
        from dp_sweeps.privacy.limits import check_sizes

        check_sizes(sizes)
        return {"coefficients": optimised(given.bands, sizes.steps)}

    def check(self) -> None:
        super().check()
        run = self.mechanism
        if run.batch_size > (group := run.individuals // run.bands):
            raise InputError(
                f"with {run.bands} bands a batch is drawn from {group:,} of the {run.individuals:,} "
                f"individuals, too few for {run.batch_size:,}. Set bands to at most "
                f"{run.individuals // run.batch_size}, or lower the batch size."
            )


class Deterministic(Scheme):
    """The steps cycle through ⌊N/B⌋ fixed, disjoint groups, so an individual joins ⌈T/⌊N/B⌋⌉ at most."""

    title = "deterministic batches"
    amplifies = False

    @staticmethod
    def releases(individuals: Any, batch_size: Any, steps: Any, bands: Any = 1) -> tuple[Any, Any]:
        return 1.0, -(-steps // (individuals // batch_size))

    def sampler(self, key: Key, groups_key: Key) -> Sampler:
        return GroupSampler(self.mechanism.individuals, self.mechanism.batch_size, groups_key)

    def describe(self) -> str:
        groups = self.mechanism.individuals // self.mechanism.batch_size
        return (
            f"deterministic. The steps cycle through {groups:,} fixed, disjoint groups, so an individual "
            f"joins at most {self.event.count:,}. No amplification is claimed."
        )


def scheme_type(sampling: Sampling) -> type[Scheme]:
    match sampling:
        case "poisson":
            return Poisson
        case "truncated-poisson":
            return TruncatedPoisson
        case "deterministic":
            return Deterministic
        case "cyclic-poisson":
            return CyclicPoisson
        case _:
            assert_never(sampling)
