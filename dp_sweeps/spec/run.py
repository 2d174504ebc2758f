"""What defines a run, and apart from it, how a run is executed."""

import hashlib
import json
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from dp_sweeps.spec.numbers import show_power
from dp_sweeps.spec.optimizer import PAPER_OPTIMIZER, OptimizerSpec
from dp_sweeps.spec.settings import AnyCase, Count, NonNegative, Positive, Settings, Whole
from dp_sweeps.spec.shape import ModelSpec, training_flops

MaskRate = Annotated[Positive, Field(le=1)]
ClipNorm = Annotated[Positive, Field(ge=1e-6, le=1e6)]  # far from where float32 squares underflow or overflow


class Schedule(Settings):
    """Linear warm-up, then exponential decay by 10× every `decay_steps`.

    It does not depend on a run's length, so a curve's point at step T stands for a run of T steps.
    """

    warmup_steps: Whole
    decay_steps: Count

    @classmethod
    def for_run_of(cls, steps: int) -> "Schedule":
        """The paper's at its 128,000 steps, and scaled down for shorter runs."""
        return cls(warmup_steps=min(1000, steps // 10), decay_steps=steps)

    def factor(self, step: int) -> float:
        """The share of the peak learning rate at `step`, counted from 1."""
        if step < self.warmup_steps:
            return step / self.warmup_steps
        return float(0.1 ** ((step - self.warmup_steps) / self.decay_steps))


class SweepOptimization(Settings):
    """The part of an `Optimization` that a sweep's curves record apart from their table."""

    optimizer: OptimizerSpec = PAPER_OPTIMIZER
    schedule: Schedule | None = None
    mask_rate: MaskRate | None = 0.15
    sequences_per_step: Annotated[Count, Field(le=1024)] = 1  # of each individual, clipped as one gradient

    def example_flops(self, shape: ModelSpec) -> float:
        """The cost of one member of a batch, in one step."""
        frozen_params = shape.params - shape.trained_params
        return training_flops(shape.params, self.sequences_per_step, shape.seq_len, 1, frozen_params)

    def batch_members(self, sequences: int, individuals: int) -> tuple[int, str]:
        """How many there are of what a public run draws its batches from, and what they are called."""
        if self.sequences_per_step > 1:
            return individuals, "training individuals"
        return sequences, "training sequences"


class Optimization(SweepOptimization):
    """How a model is optimised. Specs, curves, plans and recipes extend it, so their files stay flat.

    `None` marks a setting that is not known yet. A `Recipe` has them all.
    """

    clip_norm: ClipNorm | None = 1.0


class Recipe(Optimization):
    """All that a run trains with, apart from its batches and their noise."""

    shape: ModelSpec
    learning_rate: Positive  # at its peak
    schedule: Schedule
    clip_norm: ClipNorm
    mask_rate: MaskRate

    @model_validator(mode="after")
    def _decoders_predict_every_token(self) -> Self:
        """A decoder has no use for a mask rate, so that setting must not rename its runs."""
        if self.shape.causal:
            object.__setattr__(self, "mask_rate", 1.0)
        return self

    def learning_rate_at(self, update: int) -> float:
        return self.learning_rate * self.schedule.factor(update)

    def flops(self, batch_size: int, steps: int) -> float:
        return self.example_flops(self.shape) * batch_size * steps


class RunSpec(Settings):
    """One run of a sweep. On one kind of device, equal specs give equal curves up to rounding."""

    fingerprint: str
    recipe: Recipe
    batch_size: Count
    steps: Count
    noise_batch_ratio: NonNegative
    seed: Whole
    log_every: Count
    evaluated_as: Count | None = None  # the batch size whose held-out sequences it uses, if not its own
    bands: Count = 1  # of its noise, whose coefficients are optimised for `steps`

    @property
    def id(self) -> str:
        # Defaults are left out so that a new optional field does not rename stored runs.
        incidental: Any = {"recipe": {"shape": {"pretrained": {"address", "revision", "frozen_params"}}}}
        text = json.dumps(self.model_dump(exclude_defaults=True, exclude=incidental), sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @property
    def label(self) -> str:
        recipe = self.recipe
        label = f"{recipe.shape.name} noise={show_power(self.noise_batch_ratio)}"
        label += f" lr={show_power(recipe.learning_rate)}"
        label += f" clip={recipe.clip_norm:g}" if recipe.clip_norm != 1 else ""
        label += f" bands={self.bands}" if self.bands > 1 else ""
        return label + (f" seed={self.seed}" if self.seed else "")

    @property
    def flops(self) -> float:
        return self.recipe.flops(self.batch_size, self.steps)


class Execution(Settings):
    """Speed and placement. None of it changes a result beyond rounding. `None` means automatic."""

    engine: Annotated[Literal["one-pass", "opacus"], AnyCase] = "one-pass"
    device: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = "auto"
    workers: Count = 1
    cpus_per_worker: Count = 1
    gpus_per_worker: Annotated[Positive, Field(le=1)] = 1.0
    max_concurrent_runs: Count | None = None
    microbatch: Count | None = None
    precision: Annotated[Literal["float32", "bf16"], AnyCase] | None = None
    compile: bool | None = None
    cuda_graphs: bool = True
    checkpoint_seconds: NonNegative = 120.0
