"""A `Mechanism` holds the settings that determine ε, and a `Scheme` defines each kind of sampling.

The trainer takes its sampler and noise from the same scheme that gives the accountant its `Event`. So what
runs is always what was accounted. Training must not need SciPy or dp-accounting, so neither is imported at
the top of this module.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, ClassVar, Self

from pydantic import FiniteFloat, SerializerFunctionWrapHandler, model_serializer, model_validator

from dp_sweeps.privacy import limits
from dp_sweeps.privacy.bands import optimised
from dp_sweeps.privacy.randomness import CyclicSampler, GroupSampler, Key, PoissonSampler, Sampler
from dp_sweeps.spec import Count, InputError, NonNegative, setting
from dp_sweeps.spec.run import SamplerSettings, Sampling, SideRelease

_CAP_RULE = "truncated-poisson sampling needs a max_batch_size, and no other takes one."
_DEFAULT_SHARE = 1e-6  # The default cap on a batch may use up this share of δ.
# A chance below this counts as zero. It is far below the part of δ that is set aside for round-off, and
# dp-accounting fails near 1e-308.
_NEVER = 1e-250


class ColumnNormError(InputError):
    """The noise coefficients have a norm above 1, so the accounted ε would not hold."""


class Mechanism(SamplerSettings):
    """A training run as the accountant sees it: `steps` noisy sums of gradients that have norm at most 1.

    `scheme` decides who is in each step. The sum is always divided by `batch_size`, because the number who
    were really sampled is secret. `individuals` is public.
    """

    individuals: Count
    batch_size: Count
    steps: Count
    noise_multiplier: NonNegative
    coefficients: tuple[FiniteFloat, ...] = (1.0,)  # one for each band, as in `BandedNoise`
    side_releases: tuple[SideRelease, ...] = ()  # They follow the steps, in this order.

    @model_serializer(mode="wrap")
    def _dumped(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Few runs have side releases, and the others do not mention them."""
        return {name: value for name, value in dump(self).items() if name != "side_releases" or value}

    @classmethod
    def with_defaults(cls, delta: float, **given: Any) -> Self:
        """Build a mechanism, and let its scheme fill in missing settings. The noise defaults to 0."""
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
                f"Use them as dp-sweeps wrote them, and change the bands with {setting('bands')}"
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
    def parts(self) -> tuple["Mechanism", ...]:
        """The steps alone, and each side release as one step of everyone. ε is their composition."""
        once: Any = {"individuals": self.individuals, "batch_size": self.individuals, "steps": 1}
        sides = (Mechanism(**once, noise_multiplier=each.noise_multiplier) for each in self.side_releases)
        return (self.changed(side_releases=()), *sides)

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that identify a run. The coefficients are left out, since they vary by machine."""
        return self.model_dump(exclude={"coefficients"})

    @property
    def reported(self) -> dict[str, Any]:
        """The settings as they appear in a command's result."""
        return self.model_dump(mode="json")

    @property
    def noise_batch_ratio(self) -> float:
        return self.noise_multiplier / self.batch_size

    @property
    def sampling_rate(self) -> float:
        """The chance that an individual is in a step, among the steps that they are eligible for."""
        return self.batch_size / (self.individuals // self.bands)

    @property
    def passes(self) -> float:
        return self.batch_size * self.steps / self.individuals


@dataclass(frozen=True)
class Event:
    """The accountant's input: `count` Gaussian releases, each joined with probability `rate`."""

    rate: float
    count: int
    noise_multiplier: float
    truncation: tuple[int, int] | None = None  # the number of individuals, and the cap on a batch


@dataclass(frozen=True)
class BandedNoise:
    """The noise to add: each coordinate of step t's sum gets noise_multiplier · (C⁻¹Z)ₜ.

    Z is standard normal, and `bands.py` explains how the coefficients define C. With a single coefficient,
    the noise of each step is independent.
    """

    noise_multiplier: float
    coefficients: tuple[float, ...] = (1.0,)


@dataclass(frozen=True)
class Scheme(ABC):
    """One kind of sampling. Each has a name in `spec/run.py` and a line in `scheme_type`."""

    mechanism: Mechanism
    title: ClassVar[str]
    amplifies: ClassVar[bool]  # whether ε relies on each step's sample being random and secret

    @staticmethod
    @abstractmethod
    def releases(individuals: Any, batch_size: Any, steps: Any, bands: Any = 1) -> tuple[Any, Any]:
        """The event's rate and count. The sizes may be arrays, so that a planner can rank many at once."""

    @abstractmethod
    def sampler(self, key: Key, groups_key: Key) -> Sampler:
        """`key` may change whenever the run restarts. `groups_key` must stay the same for the whole run."""

    @abstractmethod
    def describe(self) -> str:
        """Describe the sampler for the privacy statement. Stored statements depend on the wording."""

    @staticmethod
    def defaults(sizes: Mechanism, given: SamplerSettings, delta: float) -> dict[str, Any]:
        """Default values for the settings that this scheme needs."""
        return {}

    def check(self) -> None:
        """Refuse settings that do not fit this scheme."""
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
    """Poisson sampling with a cap: a sample above `max_batch_size` is cut to a random subset of that size.

    The cut does not look at the data. A large sample is never redrawn, and a small one is never filled up.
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
        batch_size = self.mechanism.batch_size
        if self._cap < batch_size:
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

    This is the sampling for noise that is correlated in K bands. An individual's steps are at least K apart,
    so their columns of C share no row, and no column has a norm above 1. The guarantee is therefore that of
    ⌈T/K⌉ Poisson-sampled Gaussians (Choquette-Choo et al., arXiv 2306.08153, Theorem 4).
    """

    title = "cyclic Poisson sampling"
    amplifies = True

    @staticmethod
    def releases(individuals: Any, batch_size: Any, steps: Any, bands: Any = 1) -> tuple[Any, Any]:
        """The rate exceeds 1 if a group is smaller than the batch. `check` refuses such sizes."""
        return batch_size / (individuals // bands), -(-steps // bands)

    def sampler(self, key: Key, groups_key: Key) -> Sampler:
        run = self.mechanism
        return CyclicSampler(run.individuals, run.bands, self.event.rate, key, groups_key)

    def describe(self) -> str:
        run = self.mechanism
        event = self.event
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
        group = run.individuals // run.bands
        if run.batch_size > group:
            raise InputError(
                f"with {run.bands} bands a batch is drawn from {group:,} of the {run.individuals:,} "
                f"individuals, too few for {run.batch_size:,}. Set bands to at most "
                f"{run.individuals // run.batch_size}, or lower the batch size."
            )


class Deterministic(Scheme):
    """The steps cycle through ⌊N/B⌋ fixed, disjoint groups, so no one joins more than ⌈T/⌊N/B⌋⌉ steps."""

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
    return {
        "poisson": Poisson,
        "truncated-poisson": TruncatedPoisson,
        "deterministic": Deterministic,
        "cyclic-poisson": CyclicPoisson,
    }[sampling]


def truncation_chance(mechanism: Mechanism) -> float:
    """An upper bound on the chance that the cap on the batch size ever affects a given individual.

    That happens if the other N − 1 individuals fill the cap in some step, which depends neither on the data
    nor on this individual's draw. Otherwise the individual is sampled exactly as without a cap.
    """
    event = mechanism.scheme.event
    return _chance(event.rate, event.count, *event.truncation) if event.truncation else 0.0


def is_truncated(mechanism: Mechanism) -> bool:
    return truncation_chance(mechanism) > 0


def default_max_batch_size(run: Mechanism, delta: float) -> int:
    """The smallest cap whose `truncation_chance` is at most a millionth of `delta`."""
    limits.check_delta(delta)
    run.check_sizes()

    def is_enough(cap: int) -> bool:
        return _chance(run.sampling_rate, run.steps, run.individuals, cap) <= _DEFAULT_SHARE * delta

    caps = range(run.batch_size, run.individuals + 1)
    return run.batch_size + bisect_left(caps, True, key=is_enough)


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
