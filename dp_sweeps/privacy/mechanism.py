"""The one value that drives both the trainer and the accountant."""

import math
from fractions import Fraction
from typing import Any, Self

from pydantic import FiniteFloat, model_validator

from dp_sweeps.privacy.schemes import Scheme, scheme_type
from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.run import SamplerSettings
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

    @property
    def scheme(self) -> Scheme:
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
