"""The kinds of sampling and their settings. `privacy/schemes.py` says what each one means."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.settings import AnyCase, Count, Settings

Sampling = Literal["poisson", "deterministic", "truncated-poisson", "cyclic-poisson"]
PlannedSampling = Literal["poisson", "deterministic", "cyclic-poisson"]  # what the planner chooses from
# With one band. Deterministic batches are tried first, since they are quick to certify. They also win a tie.
PLANNED_SAMPLINGS: tuple[PlannedSampling, ...] = ("deterministic", "poisson")
GeneratorName = Literal["standard", "cryptographic"]  # of a private run's samples and noise
MAX_BANDS = 256
Bands = Annotated[Count, Field(le=MAX_BANDS)]


class SamplerSettings(Settings):
    sampling: Annotated[Sampling, AnyCase] = "poisson"
    max_batch_size: Count | None = None
    bands: Bands = 1  # of the noise's correlation; 1 is independent noise

    @model_validator(mode="after")
    def _bands_are_accounted(self) -> Self:
        if self.bands > 1 and self.sampling != "cyclic-poisson":
            raise InputError(
                f"{self.bands} bands cannot be accounted under {self.sampling} sampling, which does not keep "
                "an individual's steps apart. Set sampling to cyclic-poisson, or bands to 1."
            )
        return self
