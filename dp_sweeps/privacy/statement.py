"""The privacy statement of one run. Every figure in it follows from the rest of it."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any, Self

from pydantic import field_validator

from dp_sweeps.privacy.accountant import (
    AttackRate,
    Guarantee,
    certify,
    certify_together,
    guarantee_warnings,
    replace_one_epsilon,
    true_positive_rates,
)
from dp_sweeps.privacy.headline import Headline
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.privacy.statement_text import render
from dp_sweeps.privacy.summary import UNSEEN, Summary
from dp_sweeps.privacy.truncation import truncation_chance
from dp_sweeps.spec.declarations import Declarations
from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.run import GeneratorName, Recipe
from dp_sweeps.spec.settings import Settings, Whole
from dp_sweeps.spec.shape import Lora, WeightsInfo, show_frozen
from dp_sweeps.store.files import Format, Location, checksum, write_bytes

# The wording of the text, `notices`, `not_covered` and the headline's `basis` is part of the format.
STATEMENT = Format("privacy-statement", 3)
JSON_FILE, TEXT_FILE = "privacy-statement.json", "privacy-statement.md"
NOT_COVERED = (
    "N, the number of individuals, is taken as public. The guarantee hides what an individual "
    "contributed, and not how many there are.",
    "The proof is for ideal Gaussian noise and sampling. The run used floating-point arithmetic and a "
    "pseudorandom generator.",
    "Any tuning on this data: settings, or a choice among models, that came from looking at it or at other "
    "runs on it.",
    "A person who counts as several individuals, or who is written about in other people's text, is "
    "protected less.",
    "The raw and prepared data, and whatever can be seen on the machines that trained: memory, timing and "
    "crashes.",
    UNSEEN,
)
# Every other field of a statement is derived from these and from the ledger.
GIVEN = (
    "run", "dataset", "unit", "mechanism", "delta", "updates", "released", "software", "weights_sha256",
    "starting_weights", "clip_norm", "trained", "generator", "files", *Declarations.model_fields,
)  # fmt: skip
_PRETRAINING = (
    "Whatever the starting weights were trained on. The guarantee is for the fine-tuning alone: text that "
    "was also in their training data is not protected."
)


class StartingWeights(Settings):
    name: str  # on the hub if there is a revision. A folder's path is not published
    revision: str | None
    sha256: str

    @classmethod
    def of(cls, start: WeightsInfo) -> Self:
        return cls(
            name=start.address if start.revision else start.name, revision=start.revision, sha256=start.sha256
        )


class Trained(Settings):
    model: str
    task: str
    params: int
    trained_params: int
    frozen: tuple[str, ...]
    lora: Lora | None
    optimizer: str
    sequences_per_step: int

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        shape, start = recipe.shape, recipe.shape.pretrained
        return cls(
            model=start.architecture if start else f"{shape.name} {shape.variant}",
            task=shape.task,
            params=shape.params,
            trained_params=shape.trained_params,
            frozen=tuple(show_frozen(start.frozen)) if start else (),
            lora=start.lora if start else None,
            optimizer=recipe.optimizer.title,
            sequences_per_step=recipe.sequences_per_step,
        )


class Statement(Declarations, Guarantee):
    """`epsilon` is this run's alone, for all of `mechanism.steps`, however many were made."""

    run: str
    dataset: str
    unit: str
    mechanism: Mechanism
    sampling_rate: float
    noise_batch_ratio: float
    most_steps_joined: int
    truncation_chance: float
    steps_charged: Whole
    updates: Whole
    software: dict[str, str]
    released: tuple[str, ...]
    weights_sha256: str
    starting_weights: StartingWeights | None = None  # None for a model trained from scratch
    notices: tuple[str, ...]
    not_covered: tuple[str, ...]
    ledger: Summary
    headline: Headline
    composed_epsilon: float | None = None  # of all the ledger's runs, at `delta`; None is infinite
    replace_one_epsilon: float | None = None  # None where there is no bound
    true_positive_rates: tuple[AttackRate, ...] = ()
    # A file of version 1 has none of the following.
    clip_norm: float | None = None
    trained: Trained | None = None
    generator: GeneratorName | None = None
    files: dict[str, str] = {}  # noqa: RUF012  The SHA-256 of each other file in the model's folder.

    @field_validator("files")
    @classmethod
    def _within_the_folder(cls, files: dict[str, str]) -> dict[str, str]:
        for name in files:
            if {"", ".."} & set(name.split("/")) or not name.isprintable():
                raise InputError(f"{name!r} is not the name of a file in a model's folder.")
        return files

    @property
    def reported(self) -> dict[str, Any]:
        """The guarantee, as `train` and `generate` return it."""
        return self.model_dump(include={"epsilon", "delta", "composed_epsilon", "headline"})

    def text(self) -> str:
        return render(self)

    def write(self, json_path: Location) -> None:
        """Write the JSON, and the text beside it."""
        body = self.model_dump(mode="json")
        write_bytes(json_path.with_suffix(".md"), self.text().encode())
        STATEMENT.write(json_path, body | {"checksum": checksum(body)})


def make_statement(*, software: Mapping[str, str], **given: Any) -> Statement:
    """`given` has the rest of `GIVEN`, and a `ledger` with this run, its mechanism and all its updates."""
    versions = {name: version(name) for name in ("dp-sweeps", "numpy", "scipy")}
    statement = derive(**given, software=versions | dict(software))
    if problems := contradictions(statement):
        raise InputError(
            "Cannot make a statement that disagrees with the ledger:\n  " + "\n  ".join(problems)
        )
    return statement


def derive(*, run: str, mechanism: Mechanism, delta: float, ledger: Summary, **given: Any) -> Statement:
    """What is given, and all that follows from it."""
    guarantee = certify(mechanism, delta)
    return Statement(
        **given,
        **guarantee.model_dump(),
        run=run,
        mechanism=mechanism,
        sampling_rate=mechanism.sampling_rate,
        noise_batch_ratio=mechanism.noise_batch_ratio,
        most_steps_joined=mechanism.scheme.event.count,
        truncation_chance=truncation_chance(mechanism),
        steps_charged=sum(cost.recorded for cost in ledger.runs if cost.run == run),
        notices=(*ledger.notices, *guarantee_warnings(guarantee, mechanism.individuals)),
        not_covered=(_PRETRAINING, *NOT_COVERED) if given.get("starting_weights") else NOT_COVERED,
        ledger=ledger,
        headline=Headline.of(ledger),
        composed_epsilon=_composed(ledger, delta),
        replace_one_epsilon=replace_one_epsilon(mechanism, guarantee),
        true_positive_rates=true_positive_rates(mechanism, guarantee),
    )


def _composed(ledger: Summary, delta: float) -> float | None:
    if ledger.sweeps or not ledger.runs or ledger.total.delta == delta:
        return ledger.total.epsilon
    return certify_together(tuple(run.mechanism for run in ledger.runs), delta).epsilon


def contradictions(statement: Statement) -> list[str]:
    ledger = statement.ledger
    problems = []
    own = [cost for cost in ledger.runs if cost.run == statement.run]
    if len(own) != 1:
        problems.append(f"run: the ledger must list {statement.run!r} once")
    else:
        for name, stated in statement.mechanism:
            if stated != (reserved := getattr(own[0].mechanism, name)):
                problems.append(f"mechanism.{name}: {stated}, but the ledger reserved {reserved}")
    if statement.unit != ledger.unit:
        problems.append(f"unit: {statement.unit!r}, but the ledger has {ledger.unit!r}")
    if statement.updates > statement.steps_charged:
        problems.append(f"updates: {statement.updates}, but {statement.steps_charged} steps were charged")
    if statement.files and statement.weights_sha256 not in statement.files.values():
        problems.append("weights_sha256: it is the hash of none of the listed files")
    for place, cost in enumerate(ledger.runs):
        if cost.recorded > cost.mechanism.steps:
            problems.append(f"ledger.runs.{place}.recorded: more than the {cost.mechanism.steps} reserved")
    return problems
