"""A plan, as printed and as stored: all that a private run needs apart from its data."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field

from dp_sweeps.planning.request import Request
from dp_sweeps.privacy.accountant import Guarantee
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.spec import InputError, Settings, flag
from dp_sweeps.spec.run import Optimization, Recipe
from dp_sweeps.spec.shape import DataForm, ModelSpec
from dp_sweeps.store.files import Format, Location

PLAN = Format("plan", 3)
_DERIVED = ("passes", "noise_batch_ratio")  # written only for people and scripts to read


class Asked(Settings):
    """The budget that was planned for. One of `flops` and `gpu_hours` is set."""

    epsilon: float
    delta: float
    individuals: int
    flops: float | None = None
    gpu_hours: float | None = None
    target_loss: float | None
    solved_for: Literal["epsilon", "individuals", "flops", "gpu_hours"] | None

    @classmethod
    def of(cls, request: Request, **answer: float) -> Self:
        """`answer` holds the amount that the planner found, if the request left one out."""
        given = request.model_dump(include=set(cls.model_fields))
        return cls.model_validate(given | answer | {"solved_for": next(iter(answer), None)})


class _Summary(Settings):
    model: str
    params: int
    batch_size: int
    steps: int
    loss: float


class Alternative(_Summary):
    """The best setting for one model. Its noise is estimated, so it has no ε."""

    measured: bool


class PaperRecipe(_Summary):
    """The best setting with the paper's Adam and independent noise. Its noise is estimated."""

    matching_compute: float | None  # at which it reaches the plan's loss, in the budget's unit, if it can


class AtLength(_Summary):
    """The best plan at one sequence length."""

    seq_len: int
    low: float
    high: float
    needs: float | None


class Swept(Settings):
    """Where the law came from, so that `train` can tell if it was the text that it is now given."""

    sweep: str
    text_hash: str  # of public text
    data: str | None = None  # that text's dataset. A plan of version 2 does not name it.


class Plan(Guarantee, Optimization, Mechanism):
    """A mechanism, its guarantee, the model to train with it, and what the law expects of that.

    `None` marks what the law's curves did not say. A plan with no law has `rules` in place of a loss.
    """

    model: str
    params: int
    shape: ModelSpec | None
    seq_len: int
    tokenizer: str | None
    learning_rate: float
    clip_norm: float | None  # that of the law's curves, although `train` may refuse it

    loss: float | None = None
    low: float | None = None  # with `high`, the law's 90% interval
    high: float | None = None
    extrapolated: list[str] = Field(default=[])
    rules: tuple[str, ...] = ()  # the rules of thumb that were followed, in words

    law: str | None = None  # its file or registered address
    swept: Swept | None = None
    measured_on: DataForm | None = DataForm()
    budget: Asked
    flops: float
    gpu_hours: float | None
    device: str | None
    assumed_share: float | None = None  # of the device's published peak, if its speed was not measured
    cost: float | None
    tokens_per_param: float
    memory_bytes: float | None = None  # estimated, without activations

    gain: float | None = None  # over the paper's recipe, as a share of its loss, if the law knows that
    paper_recipe: PaperRecipe | None = None

    settings_ranked: int = 0
    near_optimal: dict[str, tuple[int, int]] = Field(default={})
    smallest_near_optimal: str
    alternatives: list[Alternative] = Field(default=[])
    lengths: tuple[AtLength, ...] = ()  # where the length was chosen; the other advice is for that length
    loss_if_doubled: dict[str, float] = Field(default={})  # estimated, for compute, epsilon and individuals
    worth_doubling: str | None = None
    saturating_compute: float | None = None  # in the budget's unit
    warnings: list[str]

    @property
    def mechanism(self) -> Mechanism:
        return Mechanism(**self.model_dump(include=set(Mechanism.model_fields)))

    @property
    def recipe(self) -> Recipe:
        if missing := self.unknown("shape", *Optimization.model_fields):
            raise InputError(f"The plan has no {', '.join(missing)}, since its law's curves did not say.")
        return Recipe(**self.fields_of(Recipe))

    @property
    def needs(self) -> float | None:
        """For a target loss, the least of the budget that was left out."""
        return getattr(self.budget, self.budget.solved_for) if self.budget.solved_for else None

    def unknown(self, *names: str) -> list[str]:
        return [name for name in names if getattr(self, name) is None]

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json") | {name: getattr(self, name) for name in _DERIVED}


def check_plan_path(path: Location) -> Location:
    """A plan may replace only an earlier plan, so that a mistyped path cannot destroy a law."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file for the plan, such as {path / 'plan.json'}.")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            start = file.read(1_000_000)
        if f'"dp-sweeps/{PLAN.name}"'.encode() not in start:
            raise InputError(f"{path} exists and is not a plan. Choose another {flag('out')}.", field="out")
    return path


def write_plan(path: Location, plan: Plan) -> None:
    PLAN.write(path, plan.as_json())


def read_plan(path: Location) -> Plan:
    return parse_plan(PLAN.read(path), str(path))


def parse_plan(body: Mapping[str, Any], source: str) -> Plan:
    """A plan as stored or returned. It can be edited, so whoever runs it must certify its mechanism again."""
    fields = {key: value for key, value in body.items() if key not in (*_DERIVED, "plan")}
    return Plan.checked(fields, source)
