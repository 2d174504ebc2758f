"""What `auto` was asked, and what it has decided: the record from which a repeated command goes on.

`train` finds an earlier run by its settings. A timing or a new fit could change those, and the text would pay
twice. So the compute is stored before the sweep, and the plan before the run.
"""

from typing import Any, Self

from pydantic import Field, model_validator

from dp_sweeps.commands.auto import AutoCommand
from dp_sweeps.learners.head import ENCODER, takes_a_head
from dp_sweeps.planning.plan import parse_plan
from dp_sweeps.privacy import limits
from dp_sweeps.spec import Count, InputError, Positive, Settings, as_input_error, flag
from dp_sweeps.spec.files import overridden
from dp_sweeps.spec.shape import NameOrWeights, Variant, WeightsRef
from dp_sweeps.store.files import Format, Location
from dp_sweeps.synthesis.table import Table

AUTO = Format("auto", 3)
_FILE = "auto.json"


class Question(Settings):
    """All that decides the plan, apart from the two texts."""

    epsilon: Positive
    delta: Positive | None
    flops: Positive | None
    hours: Positive | None
    models: tuple[NameOrWeights, ...]
    variant: Variant | None
    seq_len: Count | None
    vocab_size: Count | None
    sweep_overrides: dict[str, str]
    tuning: dict[str, Any] = Field(default={})  # `lora` and `freeze`, for a model that `auto` chooses
    synthetic: Table | None = None
    wants_head: bool = False  # A head on a frozen encoder takes one pass over the text, and needs no budget.

    @classmethod
    def of(cls, asked: AutoCommand, is_labelled: bool, has_default: bool, table: Table | None) -> Self:
        """`has_default` says whether `auto` may choose a pretrained model, if none is given."""
        models = [asked.tuned(model) for model in asked.models]
        wants_head = is_labelled and _is_for_a_head(asked, models)
        if wants_head and not models:
            models = [WeightsRef(pretrained=ENCODER)]
        if not (asked.public_text or wants_head) and (len(models) or has_default) != 1:
            raise InputError(
                "Without public text, nothing can choose a model for these settings. Give one model as "
                f"{asked.spelled('models')}, or {flag('public_text')} to sweep on."
            )
        if not (models or has_default or asked.flops or asked.hours):
            raise InputError(f"To compare sizes from scratch, give {flag('flops')} or {flag('hours')}.")
        if not (models or has_default) and (asked.lora or asked.freeze is not None):
            raise InputError(
                f"{flag('lora')} and {flag('freeze')} need pretrained weights as {asked.spelled('models')}."
            )
        if others := sorted(overridden({}, asked.overrides).keys() - {"execution", "log_every"}):
            raise InputError(
                f"`auto` plans the run itself, so it cannot set {others[0]}. Set only execution and "
                "log_every, or use `dp-sweeps train` on its plan."
            )
        given = asked.model_dump(include=set(cls.model_fields) - {"models", "sweep_overrides", "synthetic"})
        given["sweep_overrides"] = {  # How a sweep is executed does not change the plan.
            key: str(value)
            for key, value in asked.sweep_overrides.items()
            if key.strip().casefold().partition(".")[0] != "execution"
        }
        if not models:
            given["tuning"] = asked.model_dump(mode="json", include={"lora", "freeze"}, exclude_none=True)
        with as_input_error("auto"):
            return cls(**given, models=tuple(models), wants_head=wants_head, synthetic=table)

    @property
    def pretrained(self) -> list[str]:
        """The addresses of the pretrained models."""
        return [model.pretrained for model in self.models if isinstance(model, WeightsRef)]

    @model_validator(mode="after")
    def _is_one_budget(self) -> Self:
        limits.check_budget(self.epsilon, self.delta or 1e-9, 1)
        if self.flops and self.hours and not self.wants_head:
            raise InputError(
                f"give one of {flag('flops')}, for the private run, and {flag('hours')}, for all the work."
            )
        return self


def _is_for_a_head(asked: AutoCommand, models: list[str | WeightsRef]) -> bool:
    """Labelled text gets a head unless something asks for a sweep, or for other weights to be trained."""
    addresses = [each.pretrained for each in models if isinstance(each, WeightsRef)]
    if asked.public_text or models != [WeightsRef(pretrained=each) for each in addresses]:
        return False
    if asked.lora or asked.variant or asked.freeze is not None:
        return False
    return not (asked.flops or asked.hours) or all(map(takes_a_head, addresses))


class Job(Settings):
    question: Question
    seq_len: int  # with `vocab_size`, as chosen where the question leaves them out
    vocab_size: int | None
    default_model: WeightsRef | None = None
    histograms: tuple[str, ...] = ()  # what its noisy counts are to count
    run_epsilon: float | None = None  # what the counts leave of ε
    pack: bool = False  # with `sequences_per_step`, as chosen from the counts
    sequences_per_step: int = 1
    fill: float = 1.0  # a step's time, as a share of that on rows of full length
    # Like the sensitive dataset beside it, its fingerprint is for the operator alone.
    fingerprints: dict[str, str] = Field(default={})
    flops: float | None = None
    results: dict[str, dict[str, Any]] = Field(default={})  # of each finished stage before `train`

    @classmethod
    def read(cls, folder: Location) -> Self | None:
        if not (path := folder / _FILE).is_file():
            return None
        job = cls.checked(AUTO.read(path), f"{path} is damaged")
        if planned := job.results.get("plan"):  # An older plan leaves out the keys that have their defaults.
            planned |= parse_plan(planned, str(path)).as_json()
        return job

    def write(self, folder: Location) -> None:
        AUTO.write(folder / _FILE, self.model_dump(mode="json"))

    @property
    def decided(self) -> Question:
        """The question with what has been decided so far, as the other commands are to be asked it."""
        models = (self.default_model,) if self.default_model else self.question.models
        epsilon = self.run_epsilon or self.question.epsilon
        return self.question.changed(models=models, epsilon=epsilon)

    def differences(self, other: "Job") -> list[str]:
        """In words, where the two were asked for different things."""
        settings = [
            name.replace("_", " ") for name, value in self.question if value != getattr(other.question, name)
        ]
        texts = [
            f"{kind} text or its preparation"
            for kind in ("sensitive", "public")
            if self.fingerprints.get(kind) != other.fingerprints.get(kind)
        ]
        return settings + texts
