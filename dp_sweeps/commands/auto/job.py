"""What `auto` was asked, and what it has decided: the record from which a repeated command goes on.

`train` finds an earlier run by its settings. A timing or a new fit could change those, and the text would pay
twice. So the compute is stored before the sweep, and the plan before the run.
"""

from typing import Any, Self

from pydantic import Field, model_validator

from dp_sweeps.planning.plan import parse_plan
from dp_sweeps.privacy import limits
from dp_sweeps.spec.errors import InputError, flag
from dp_sweeps.spec.settings import Count, Positive, Settings, as_input_error
from dp_sweeps.spec.shape import NameOrWeights, Variant, WeightsRef
from dp_sweeps.store.files import Format, Location

AUTO = Format("auto", 1)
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
    wants_head: bool = False  # A head on a frozen encoder takes one pass over the text, and needs no budget.

    @property
    def encoder(self) -> str | None:
        """The address of the first pretrained model."""
        return next((model.pretrained for model in self.models if isinstance(model, WeightsRef)), None)

    @model_validator(mode="after")
    def _is_one_budget(self) -> Self:
        limits.check_budget(self.epsilon, self.delta or 1e-9, 1)
        if (self.flops is None) == (self.hours is None) and not self.wants_head:
            raise InputError(
                f"give one of {flag('flops')}, for the private run, and {flag('hours')}, for all the work."
            )
        return self


class Job(Settings):
    question: Question
    seq_len: int  # with `vocab_size`, as chosen where the question leaves them out
    vocab_size: int | None
    # Like the sensitive dataset beside it, its fingerprint is for the operator alone.
    fingerprints: dict[str, str] = Field(default={})
    flops: float | None = None
    results: dict[str, dict[str, Any]] = Field(default={})  # of each finished stage before `train`

    @classmethod
    def read(cls, folder: Location) -> Self | None:
        if not (path := folder / _FILE).is_file():
            return None
        with as_input_error(f"{path} is damaged"):
            job = cls.model_validate(AUTO.read(path))
        if planned := job.results.get("plan"):  # An older plan leaves out the keys that have their defaults.
            planned |= parse_plan(planned, str(path)).as_json()
        return job

    def write(self, folder: Location) -> None:
        AUTO.write(folder / _FILE, self.model_dump(mode="json"))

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
