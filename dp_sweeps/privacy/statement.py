"""The privacy statement that is published with a model: its fields, and how they are derived.

A statement holds some given facts, and figures that are derived from them. `verification` derives the figures
and the text again, and compares them with the files. So all wording here is part of the stored format, and
changing any of it needs a new version.
"""

import math
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any, Self

from pydantic import field_validator

from dp_sweeps.privacy import accountant, limits
from dp_sweeps.privacy.accountant import AttackRate, Guarantee, certify, certify_together, guarantee_warnings
from dp_sweeps.privacy.counts import Counts, counts_epsilon, with_counts
from dp_sweeps.privacy.mechanism import Mechanism, truncation_chance
from dp_sweeps.privacy.score import Score
from dp_sweeps.privacy.summary import UNSEEN, Headline, Summary
from dp_sweeps.spec import InputError, Settings, Whole
from dp_sweeps.spec.run import Declarations, GeneratorName, Recipe
from dp_sweeps.spec.shape import Lora, WeightsInfo, show_frozen
from dp_sweeps.store.files import Format

STATEMENT = Format("privacy-statement", 5)
JSON_FILE = "privacy-statement.json"
TEXT_FILE = "privacy-statement.md"
PRIVATE_MARK = "has_privacy_statement"  # a key of config.json, which is copied wherever the weights are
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
    "starting_weights", "clip_norm", "trained", "generator", "files", "held_out", "score",
    *Declarations.model_fields,
)  # fmt: skip
_PRETRAINING = (
    "Whatever the starting weights were trained on. The guarantee is for the fine-tuning alone: text that "
    "was also in their training data is not protected."
)


class StartingWeights(Settings):
    name: str  # the hub's name, or a folder's name without its path
    revision: str | None
    sha256: str

    @classmethod
    def of(cls, start: WeightsInfo) -> Self:
        name = start.address if start.revision else start.name
        return cls(name=name, revision=start.revision, sha256=start.sha256)


class Trained(Settings):
    """What was trained, and with which optimizer."""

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
        shape = recipe.shape
        start = shape.pretrained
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
    """`epsilon` is for this run alone: its `counts`, and all its reserved steps. Quote `headline` instead."""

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
    composed_epsilon: float | None = None  # for all the ledger's runs at `delta`; None is infinite
    replace_one_epsilon: float | None = None  # None where there is no bound
    true_positive_rates: tuple[AttackRate, ...] = ()
    # The following are unknown for a model whose statement was first written in version 1.
    clip_norm: float | None = None
    trained: Trained | None = None
    generator: GeneratorName | None = None
    held_out: Whole = 0  # individuals who were kept out of training
    score: Score | None = None  # on them, unless a kill lost the last step
    counts: tuple[Counts, ...] = ()  # those in the ledger that were released for this run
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
        return self.model_dump(include={"epsilon", "delta", "composed_epsilon", "headline", "score"})


def make_statement(*, software: Mapping[str, str], **given: Any) -> Statement:
    """Make a run's statement, and refuse one that contradicts the ledger.

    `given` holds the other fields in `GIVEN`, and a `ledger` summary that already counts this run's steps.
    """
    versions = {name: version(name) for name in ("dp-sweeps", "numpy", "scipy")}
    statement = derive(**given, software=versions | dict(software))
    if problems := contradictions(statement):
        raise InputError(
            "Cannot make a statement that disagrees with the ledger:\n  " + "\n  ".join(problems)
        )
    return statement


def derive(*, run: str, mechanism: Mechanism, delta: float, ledger: Summary, **given: Any) -> Statement:
    """Compute every derived field of a statement from the given ones."""
    guarantee = certify(mechanism, delta)
    statement = Statement(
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
        replace_one_epsilon=accountant.replace_one_epsilon(mechanism, guarantee),
        true_positive_rates=accountant.true_positive_rates(mechanism, guarantee),
    )
    counts = ledger.counts_for(run)
    return _and_counts(statement, counts) if counts else statement


def _and_counts(training: Statement, counts: list[Counts]) -> Statement:
    """Widen every figure of the training alone, so that it covers the noisy counts too.

    Replacing an individual moves two bins of a histogram. The counts can raise an attack's true-positive rate
    by e^ε, and lower its false-positive rate by as much.
    """
    epsilon = counts_epsilon(counts)
    swapped = training.replace_one_epsilon
    unseen = (1 - training.membership_advantage) * (1 - math.tanh(epsilon / 2))

    def widened(rate: AttackRate) -> AttackRate:
        most = limits.round_up(rate.true_positive_rate * math.exp(min(2 * epsilon, 100)), 3)
        return rate.changed(true_positive_rate=min(most, 1.0))

    return training.changed(
        counts=tuple(counts),
        epsilon=with_counts(training.epsilon, counts),
        membership_advantage=limits.round_up(1 - unseen),
        replace_one_epsilon=swapped and limits.round_up(swapped + 2 * epsilon),
        true_positive_rates=tuple(map(widened, training.true_positive_rates)),
    )


def rederive(stated: Statement, ledger: Summary) -> Statement:
    return derive(ledger=ledger, **{name: getattr(stated, name) for name in GIVEN})


def _composed(ledger: Summary, delta: float) -> float | None:
    if ledger.sweeps or not ledger.runs or ledger.total.delta == delta:
        return ledger.total.epsilon
    runs = tuple(run.mechanism for run in ledger.runs)
    return with_counts(certify_together(runs, delta).epsilon, ledger.counts)


def contradictions(statement: Statement) -> list[str]:
    """The ways in which a statement disagrees with itself or with its own copy of the ledger."""
    ledger = statement.ledger
    problems = []
    own = [cost for cost in ledger.runs if cost.run == statement.run]
    if len(own) != 1:
        problems.append(f"run: the ledger must list {statement.run!r} once")
    else:
        for name, stated in statement.mechanism:
            reserved = getattr(own[0].mechanism, name)
            if stated != reserved:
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
