"""What a private run is asked to be: a plan's settings, or an explicit spec with a target ε."""

import math
from typing import Annotated, Literal

from pydantic import Field

from dp_sweeps.spec.pretrained import NameOrWeights
from dp_sweeps.spec.run import Execution, Optimization, Recipe, Schedule
from dp_sweeps.spec.sampling import SamplerSettings
from dp_sweeps.spec.settings import AnyCase, Count, Positive
from dp_sweeps.spec.shape import Variant, shape_named


class TrainSpec(Optimization, SamplerSettings):
    model: NameOrWeights
    epsilon: Positive
    delta: Positive
    batch_size: Count
    steps: Count
    learning_rate: Positive
    seq_len: Annotated[Count, Field(ge=3)] | None = None  # the data's own, unless it is shorter
    variant: Variant = "bert"
    tied: bool = True
    log_every: Count | None = None
    merge: bool = False  # whether an adapter is exported inside its base model
    generator: Annotated[Literal["cryptographic"], AnyCase] = "cryptographic"  # There is no other.
    execution: Execution = Execution()

    @property
    def steps_per_point(self) -> int:
        return self.log_every or min(200, math.ceil(self.steps / 20))

    def recipe(self, vocab_size: int, seq_len: int, ends: bool) -> Recipe:
        shape = shape_named(self.model, self.variant, vocab_size, seq_len, self.tied).for_data(ends)
        settings = self.fields_of(Optimization)
        settings["schedule"] = self.schedule or Schedule.for_run_of(self.steps)
        return Recipe(shape=shape, learning_rate=self.learning_rate, **settings)
