"""The settings of one run: its optimizer, recipe and sampling, and apart from those, how it is executed."""

import hashlib
import json
import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from dp_sweeps.spec import AnyCase, Count, InputError, NonNegative, Positive, Settings, Whole, show_power
from dp_sweeps.spec.shape import ModelSpec, NameOrWeights, Variant, shape_named, training_flops

OptimizerName = Literal["adam", "adamw", "momentum"]
_TITLES = {"adam": "Adam", "adamw": "AdamW", "momentum": "SGD with momentum"}
Share = Annotated[NonNegative, Field(lt=1)]
# Each optimizer's defaults, where they differ from the paper's Adam. Stored runs spell these values out.
_TUNED: dict[str, dict[str, Any]] = {"adamw": {"betas": (0.8, 0.999), "weight_decay": 0.03, "average": 0.1}}


class OptimizerSpec(Settings):
    """Written as a name, or as a mapping with `name` and the settings to change.

    `training/optimizers.py` implements each one.
    """

    name: Annotated[OptimizerName, AnyCase]
    betas: tuple[Share, Share] = (0.9, 0.999)
    weight_decay: NonNegative = 0.0  # decoupled, and multiplied by the learning rate
    average: Share = 0.0  # The model averages the weights of about this share of the steps so far.

    @model_validator(mode="before")
    @classmethod
    def _from_its_name(cls, given: Any) -> Any:
        given = {"name": given} if isinstance(given, str) else given
        if not isinstance(given, dict):
            return given
        return _TUNED.get(str(given.get("name")).strip().lower(), {}) | given

    @model_validator(mode="after")
    def _decays_only_as_adamw(self) -> Self:
        if self.weight_decay and self.name != "adamw":
            raise InputError(f"{self.name} has no weight decay. Use adamw.")
        return self

    @property
    def bytes_per_param(self) -> int:
        """The size of its state for each trained weight: one or two moments, and perhaps an average."""
        moments = 1 if self.name == "momentum" else 2
        return 4 * (moments + bool(self.average))

    @property
    def result_name(self) -> str:
        """Which tensor of a checkpoint holds the weights that are evaluated and exported."""
        return "average" if self.average else "values"

    @property
    def label(self) -> str:
        """The name, and each setting that differs from that optimizer's defaults."""
        usual = OptimizerSpec.model_validate(self.name)
        changed = (f"{key}={value}" for key, value in self if value != getattr(usual, key))
        return " ".join([self.name, *(text.replace(" ", "") for text in changed)])

    @property
    def title(self) -> str:
        """The name for display, with all that differs from the paper's Adam."""
        details = []
        if self.name == "momentum":
            details.append(f"β {self.betas[0]:g}")
        elif self.betas != PAPER_OPTIMIZER.betas:
            details.append("β₁ {:g}, β₂ {:g}".format(*self.betas))
        if self.weight_decay:
            details.append(f"weight decay {self.weight_decay:g}")
        if self.average:
            details.append(f"weights averaged, mostly over the last {100 * self.average:g}% of steps")
        return _TITLES[self.name] + (f" ({', '.join(details)})" if details else "")


PAPER_OPTIMIZER = OptimizerSpec(name="adam")


def state_bytes(
    params: int, trained: int, optimizer: OptimizerSpec, bands: int, each: int = 6, each_frozen: int = 2
) -> int:
    """The memory that a run holds apart from activations.

    `each` is the size of a trained weight, and `each_frozen` that of a frozen one. The defaults are for a
    GPU, which has a trained weight in both float32 and bf16.
    """
    # A trained weight also has a float32 sum of gradients, and a float32 value of noise for each band.
    return each_frozen * (params - trained) + (each + 4 + 4 * bands + optimizer.bytes_per_param) * trained


# How a private run draws its batches. `privacy/mechanism.py` defines each way.
Sampling = Literal["poisson", "deterministic", "truncated-poisson", "cyclic-poisson"]
PlannedSampling = Literal["poisson", "deterministic", "cyclic-poisson"]  # what the planner chooses from
# The choices for independent noise. Deterministic batches are quick to certify, so they win a tie.
PLANNED_SAMPLINGS: tuple[PlannedSampling, ...] = ("deterministic", "poisson")
GeneratorName = Literal["standard", "cryptographic"]  # It draws a private run's batches and noise.
MAX_BANDS = 256
Bands = Annotated[Count, Field(le=MAX_BANDS)]


class SamplerSettings(Settings):
    sampling: Annotated[Sampling, AnyCase] = "poisson"
    max_batch_size: Count | None = None
    bands: Bands = 1  # The noise is correlated across this many steps. With 1 it is independent.

    @model_validator(mode="after")
    def _bands_are_accounted(self) -> Self:
        if self.bands > 1 and self.sampling != "cyclic-poisson":
            raise InputError(
                f"{self.bands} bands cannot be accounted under {self.sampling} sampling, which does not keep "
                "an individual's steps apart. Set sampling to cyclic-poisson, or bands to 1."
            )
        return self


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
        """The paper's schedule for a run of 128,000 steps, scaled down for shorter ones."""
        return cls(warmup_steps=min(1000, steps // 10), decay_steps=steps)

    def factor(self, step: int) -> float:
        """The share of the peak learning rate at `step`, counted from 1."""
        if step < self.warmup_steps:
            return step / self.warmup_steps
        return float(0.1 ** ((step - self.warmup_steps) / self.decay_steps))


class SweepOptimization(Settings):
    """The settings that all runs of a sweep share. They are stored in its curves' Parquet metadata."""

    optimizer: OptimizerSpec = PAPER_OPTIMIZER
    schedule: Schedule | None = None
    mask_rate: MaskRate | None = 0.15
    sequences_per_step: Annotated[Count, Field(le=1024)] = 1  # per individual, clipped as one gradient

    def example_flops(self, shape: ModelSpec) -> float:
        """The FLOPs that one member of a batch costs in one step."""
        tokens = self.sequences_per_step * shape.seq_len
        return training_flops(shape.params, tokens, shape.params - shape.trained_params)

    def schedule_for(self, steps: int) -> Schedule:
        return self.schedule or Schedule.for_run_of(steps)

    def batch_members(self, sequences: int, individuals: int) -> tuple[int, str]:
        """A sweep's batches hold sequences, or else individuals. Returns how many exist, and their name."""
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

    fingerprint: str  # of the dataset
    recipe: Recipe
    batch_size: Count
    steps: Count
    noise_batch_ratio: NonNegative
    seed: Whole
    log_every: Count
    evaluated_as: Count | None = None  # If set, it uses the held-out sequences of a run at this batch size.
    bands: Count = 1  # The coefficients of correlated noise are optimised for `steps`.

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


class SideRelease(Settings):
    """A noisy sum that a run pays for beside its steps. Each individual gives a vector of norm at most 1."""

    name: str
    noise_multiplier: Positive  # the standard deviation of each coordinate's Gaussian noise


class PrivateSpec(SamplerSettings):
    """The settings that a user asks of any private run. Each learner's spec adds its own."""

    learner: str | None = None  # a name in `dp_sweeps.learners`. The default is the transformer.
    epsilon: Positive
    delta: Positive
    batch_size: Count | None = None  # Without it, every individual is in every step.
    steps: Count
    log_every: Count | None = None
    score: bool = False  # whether a new run holds out a few people, and releases a noisy score on them
    side_releases: tuple[SideRelease, ...] = ()  # for synthetic data. They take their part of `epsilon`.
    merge: bool = False  # whether an adapter is exported inside its base model
    generator: Annotated[Literal["cryptographic"], AnyCase] = "cryptographic"  # There is no other.
    execution: Execution = Execution()

    @property
    def steps_per_point(self) -> int:
        return self.log_every or min(200, math.ceil(self.steps / 20))


class TrainSpec(Optimization, PrivateSpec):
    """The settings of a transformer's private run. They come from a plan, or from a training spec."""

    model: NameOrWeights
    batch_size: Count
    learning_rate: Positive
    seq_len: Annotated[Count, Field(ge=3)] | None = None  # the data's own, unless it is shorter
    variant: Variant = "bert"
    tied: bool = True

    def recipe(self, vocab_size: int, seq_len: int, ends: bool) -> Recipe:
        shape = shape_named(self.model, self.variant, vocab_size, seq_len, self.tied).for_data(ends)
        settings = self.fields_of(Optimization)
        settings["schedule"] = self.schedule_for(self.steps)
        return Recipe(shape=shape, learning_rate=self.learning_rate, **settings)


class Declarations(Settings):
    """What the operator vouches for, where dp-sweeps cannot check it. Each field is named after its flag."""

    one_record_each: bool = False
    accept_doubts: bool = False
    public_tokenizer: bool = False
    other_people: bool = False
    public_prompts: bool = False

    def __or__(self, other: "Declarations") -> "Declarations":
        return Declarations(**{name: made or getattr(other, name) for name, made in self})

    @property
    def sentences(self) -> list[str]:
        made = [name for name in Declarations.model_fields if getattr(self, name)]
        return [f"The operator declared that {_MEANINGS[name]}" for name in made]


_MEANINGS = {
    "one_record_each": "no person has more than one record. Someone with several has a weaker guarantee.",
    "accept_doubts": "the ids and rows are right, and overrode the checks on who wrote which text.",
    "public_tokenizer": "the tokenizer, which is no published model's, was learned from public text alone.",
    "other_people": "no one in this dataset is in another one, or in the text that the settings or the "
    "starting weights came from, unless this ledger counts it.",
    "public_prompts": "the prompts are public. The generated records repeat them, and nothing protects them.",
}
