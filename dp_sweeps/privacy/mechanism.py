"""What each kind of sampling means: its sampler, noise, accounting event, estimate and wording.

The trainer and the accountant read the same scheme, so what runs is what is accounted. Training needs neither
SciPy nor dp-accounting, so the methods that use them import them late.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, ClassVar, Self, assert_never

from pydantic import FiniteFloat, model_validator

from dp_sweeps.privacy import limits
from dp_sweeps.privacy.bands import optimised
from dp_sweeps.privacy.randomness import CyclicSampler, GroupSampler, Key, PoissonSampler, Sampler
from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.run import SamplerSettings, Sampling
from dp_sweeps.spec.settings import Count, NonNegative


class ColumnNormError(InputError):
    """Coefficients with which one individual could move the release by more than was accounted."""


class Mechanism(SamplerSettings):
    """`steps` releases of a sum of contributions of norm at most 1, plus Gaussian noise.

    `scheme` says who contributes to a step. The sum is divided by `batch_size`, however many did.
    Neighbouring datasets differ in one individual's contribution being zero; `individuals` is public.
    """

    individuals: Count
    batch_size: Count
    steps: Count
    noise_multiplier: NonNegative
    coefficients: tuple[FiniteFloat, ...] = (1.0,)  # one for each band, as in `BandedNoise`

    @classmethod
    def with_defaults(cls, delta: float, **given: Any) -> Self:
        """The scheme chooses its settings that are not given. Without a noise multiplier, it is 0."""
        sampler = {name: given.pop(name) for name in SamplerSettings.model_fields if name in given}
        sizes = cls.model_validate({"noise_multiplier": 0} | given)
        settings = SamplerSettings.model_validate(sampler)
        defaults = scheme_type(settings.sampling).defaults(sizes, settings, delta)
        return cls.model_validate(dict(sizes) | dict(settings) | defaults)

    @model_validator(mode="after")
    def _can_be_drawn(self) -> Self:
        if self.batch_size > self.individuals:
            raise InputError(
                f"a batch of {self.batch_size:,} cannot be drawn from {self.individuals:,} individuals."
            )
        self.scheme.check()
        return self

    @model_validator(mode="after")
    def _has_sensitivity_one(self) -> Self:
        if len(self.coefficients) != self.bands or self.coefficients[0] <= 0:
            raise InputError(
                f"coefficients must be one number for each of the {self.bands} bands, and start above 0. "
                "Use them as dp-sweeps wrote them, and change the bands with --set bands=..."
            )
        if sum(Fraction(value) ** 2 for value in self.coefficients) > 1:
            raise ColumnNormError(
                f"the coefficients have a column norm of {math.hypot(*self.coefficients):.9g}, and ε holds "
                "only up to 1. Use them as dp-sweeps wrote them."
            )
        return self

    def check_sizes(self) -> None:
        """Refuse sizes that are too large for the accountant."""
        limits.check_within("The number of individuals", self.individuals, limits.INDIVIDUALS)
        limits.check_within("The number of steps", self.steps, limits.STEPS)

    @property
    def scheme(self) -> "Scheme":
        return scheme_type(self.sampling)(self)

    @property
    def identity(self) -> dict[str, Any]:
        """What tells one run from another. The coefficients' last digits depend on the machine."""
        return self.model_dump(exclude={"coefficients"})

    @property
    def reported(self) -> dict[str, Any]:
        """As commands return it."""
        return self.model_dump(mode="json")

    @property
    def noise_batch_ratio(self) -> float:
        return self.noise_multiplier / self.batch_size

    @property
    def sampling_rate(self) -> float:
        """An individual's chance of joining a step that they can join."""
        return self.batch_size / (self.individuals // self.bands)

    @property
    def passes(self) -> float:
        return self.batch_size * self.steps / self.individuals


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
    mechanism: Mechanism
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
    def defaults(sizes: Mechanism, given: SamplerSettings, delta: float) -> dict[str, Any]:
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
    def defaults(sizes: Mechanism, given: SamplerSettings, delta: float) -> dict[str, Any]:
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
    def defaults(sizes: Mechanism, given: SamplerSettings, delta: float) -> dict[str, Any]:
        sizes.check_sizes()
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


_DEFAULT_SHARE = 1e-6  # of δ
_NEVER = 1e-250  # far below the round-off set aside from δ; dp-accounting's ratio of tails fails near 1e-308


def truncation_chance(mechanism: Mechanism) -> float:
    """An upper bound on the chance that, in some step, the other N − 1 individuals alone fill the cap.

    That event depends neither on the data nor on whether the individual was drawn. Outside it, the
    individual joins each step independently at the sampling rate, exactly as under Poisson sampling.
    """
    event = mechanism.scheme.event
    return _chance(event.rate, event.count, *event.truncation) if event.truncation else 0.0


def is_truncated(mechanism: Mechanism) -> bool:
    return truncation_chance(mechanism) > 0


def default_max_batch_size(run: Mechanism, delta: float) -> int:
    """The least cap whose chance of mattering in the whole run is at most a millionth of `delta`."""
    limits.check_delta(delta)
    run.check_sizes()

    def is_enough(cap: int) -> bool:
        return _chance(run.sampling_rate, run.steps, run.individuals, cap) <= _DEFAULT_SHARE * delta

    return run.batch_size + bisect_left(range(run.batch_size, run.individuals + 1), True, key=is_enough)


def truncation_warnings(mechanism: Mechanism, delta: float) -> list[str]:
    if truncation_chance(mechanism) < delta:
        return []
    cap = default_max_batch_size(mechanism, delta)
    return [
        f"The chance that a batch is cut to {mechanism.max_batch_size:,} is above δ. This ε accounts for it, "
        f"but a lifetime budget may refuse the run. A maximum batch size of {cap:,} costs almost nothing."
    ]


def _chance(rate: float, steps: int, individuals: int, cap: int) -> float:
    if cap >= individuals:
        return 0.0
    from scipy import stats

    one_step = float(stats.binom.sf(cap - 1, individuals - 1, rate))
    return limits.round_up(steps * one_step * (1 + 1e-6), 3) if one_step > _NEVER else 0.0
