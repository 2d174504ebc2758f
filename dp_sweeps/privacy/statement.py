"""The privacy statement that is published with a model: its fields, and its text in Markdown.

A statement holds some given facts, and figures that are derived from them. `verification` derives the figures
and the text again, and compares them with the files. So all wording here is part of the stored format, and
changing any of it needs a new version.
"""

import math
import re
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any, Self

from pydantic import field_validator

from dp_sweeps.privacy import accountant
from dp_sweeps.privacy.accountant import AttackRate, Guarantee, certify, certify_together, guarantee_warnings
from dp_sweeps.privacy.mechanism import Mechanism, truncation_chance
from dp_sweeps.privacy.score import Score, summed_noise
from dp_sweeps.privacy.summary import UNSEEN, Headline, Summary
from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.run import Declarations, GeneratorName, Recipe
from dp_sweeps.spec.settings import Settings, Whole
from dp_sweeps.spec.shape import Lora, WeightsInfo, show_frozen
from dp_sweeps.store.files import Format, Location, checksum, write_bytes

STATEMENT = Format("privacy-statement", 3)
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
_METHODS = {"gaussian": "Gaussian formula", "pld": "privacy-loss distribution", "renyi": "Rényi bound"}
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
    """`epsilon` is for this run alone, and covers all the reserved steps. Quote `headline` for the model."""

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

    def text(self) -> str:
        return _markdown(self)

    def write(self, json_path: Location) -> None:
        """Write the JSON, and the text beside it."""
        body = self.model_dump(mode="json")
        write_bytes(json_path.with_suffix(".md"), self.text().encode())
        STATEMENT.write(json_path, body | {"checksum": checksum(body)})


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
        replace_one_epsilon=accountant.replace_one_epsilon(mechanism, guarantee),
        true_positive_rates=accountant.true_positive_rates(mechanism, guarantee),
    )


def rederive(stated: Statement, ledger: Summary) -> Statement:
    return derive(ledger=ledger, **{name: getattr(stated, name) for name in GIVEN})


def _composed(ledger: Summary, delta: float) -> float | None:
    if ledger.sweeps or not ledger.runs or ledger.total.delta == delta:
        return ledger.total.epsilon
    return certify_together(tuple(run.mechanism for run in ledger.runs), delta).epsilon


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


def _markdown(s: Statement) -> str:
    blocks = [
        "# Privacy statement",
        f"The guarantee of the model from the run {code_span(s.run)} is **{s.headline.figures}** for each of "
        f"the {s.mechanism.individuals:,} {protected(s.unit)} in the dataset {code_span(s.dataset)}. "
        f"{_prose(s.headline.basis)}",
        *(f"> **Notice.** {notice}" for notice in s.notices),
        "## The guarantee",
        _list(
            f"Unit: {_unit(s.unit)}.",
            "Adjacency: zero-out. Two datasets are neighbours if all of one individual's contributions are "
            "zero in one of them.",
            f"Membership inference: advantage at most {s.membership_advantage}. No attack on this run has a "
            "true-positive rate that exceeds its false-positive rate by more.",
            *_other_measures(s),
        ),
        "## The mechanism",
        "Each step adds Gaussian noise to a sum of gradients, one from each sampled individual, each clipped "
        "and scaled to norm at most 1.",
        _list(
            *_training(s),
            f"Sampler: {s.mechanism.scheme.describe()}",
            f"Individuals, N: {s.mechanism.individuals:,}",
            f"Batch size, B: {s.mechanism.batch_size:,}",
            f"Steps accounted, T: {s.mechanism.steps:,}",
            f"Noise multiplier, σ: {s.mechanism.noise_multiplier} "
            f"(noise-batch ratio {s.noise_batch_ratio:.3g})",
            *_correlation(s.mechanism),
            f"Updates in the model: {s.updates:,}, of {s.steps_charged:,} steps charged. A step that was "
            "released and then lost to a restart stays charged. ε covers all T.",
        ),
        "## What was released",
        _list(*map(_prose, s.released), f"SHA-256 of the weights: {code_span(s.weights_sha256)}"),
        *_files(s),
        *_score(s),
        "## This dataset's ledger, when the statement was made",
        _list(*_ledger(s.ledger, s.run)),
        *(["## What rests on the operator's word", _list(*s.sentences)] if s.sentences else []),
        "## What the guarantee leaves out",
        _list(*s.not_covered),
        "## Checking it",
        _list(
            f"Accountant: {code_span(s.accountant)}, by the {_METHODS[s.method]}"
            + (f" on a grid of spacing {s.discretization:g}." if s.discretization else "."),
            "Software: "
            + ", ".join(code_span(f"{name} {number}") for name, number in s.software.items())
            + ".",
            "`dp-sweeps account --statement` recomputes every figure, given the model's folder or this "
            "statement's JSON file. It checks the arithmetic, and cannot show that the training was as "
            "described.",
        ),
    ]
    return "\n\n".join(blocks) + "\n"


def _other_measures(s: Statement) -> list[str]:
    composed = "∞" if s.composed_epsilon is None else s.composed_epsilon
    swapped = "no bound is stated" if s.replace_one_epsilon is None else f"ε = {s.replace_one_epsilon}"
    rates = " and ".join(
        f"{100 * rate.true_positive_rate:g}% at {100 * rate.false_positive_rate:g}%"
        for rate in s.true_positive_rates
    )
    return [
        f"The highest true-positive rate of any attack on this run alone: {rates} false positives.",
        f"This run alone: ε = {s.epsilon}, δ = {s.delta}.",
        f"This run alone, if one individual's text is replaced by another's (replace-one): {swapped}.",
        f"All the runs in this ledger, if they were fixed in advance: ε = {composed}.",
    ]


def protected(unit: str) -> str:
    """The word for what N counts. Without a user column, records are not known to be different people."""
    return "individuals" if unit.startswith("column:") else "records"


def _training(s: Statement) -> list[str]:
    lines = []
    if start := s.starting_weights:
        revision = f" at revision {code_span(start.revision)}" if start.revision else ""
        name = code_span(start.name)
        lines.append(f"Starting weights: {name}{revision}; content hash {code_span(start.sha256)}.")
    if trained := s.trained:
        part = f", in a LoRA adapter of rank {trained.lora.rank}" if trained.lora else ""
        part += f", with {_prose(', '.join(trained.frozen))} frozen" if trained.frozen else ""
        lines += [
            f"Trained: {trained.trained_params:,} of the {trained.params:,} parameters of a "
            f"{_prose(trained.task)} ({code_span(trained.model)}){part}, by {_prose(trained.optimizer)}.",
            f"Sequences in one individual's gradient: at most {trained.sequences_per_step:,}",
        ]
    if s.clip_norm:
        lines.append(f"Clip norm: {s.clip_norm:g}. A gradient g counts as g / max({s.clip_norm:g}, ‖g‖).")
    if s.generator:
        lines.append(f"Generator of samples and noise: {s.generator}, under a secret that was never stored.")
    return lines


def _score(s: Statement) -> list[str]:
    if not s.held_out:
        return []
    return [
        "## The score",
        s.score.sentence if s.score else "The score was lost to a restart.",
        f"A secret uniform draw held {s.held_out:,} of the N individuals out of every training step. For the "
        "score, they alone went through the mechanism above, with fresh samples and noise. Each gave a "
        "vector of norm at most 1, and only the sum over all T steps was released, with Gaussian noise of "
        f"standard deviation {summed_noise(s.mechanism):.5g}. No individual is in both releases, so ε covers "
        "both (parallel composition).",
    ]


def _files(s: Statement) -> list[str]:
    if not s.files:
        return []
    hashes = (f"{code_span(name)}: {code_span(sha256)}" for name, sha256 in s.files.items())
    return ["The SHA-256 of every other file in the model's folder:", _list(*hashes)]


def _correlation(run: Mechanism) -> list[str]:
    if run.bands == 1:
        return []
    return [
        f"Correlated noise, in K = {run.bands} bands: step t gets σ(C⁻¹Z)ₜ, for standard normal Z and the "
        "lower-triangular Toeplitz matrix C with the coefficients below. A restart begins a new block of C. "
        "No column of C is longer than 1, and an individual's steps are at least K apart, so the guarantee "
        f"is that of ⌈T/K⌉ = {run.scheme.event.count:,} Poisson-sampled Gaussian mechanisms "
        "(Choquette-Choo et al., arXiv 2306.08153).",
        f"Coefficients, of column norm {math.hypot(*run.coefficients):.6f}: "
        + ", ".join(map(str, run.coefficients)),
    ]


def _unit(unit: str) -> str:
    if unit.startswith("column:"):
        return f"all the records that share a value of the column {code_span(unit.removeprefix('column:'))}"
    record = f"one input record ({code_span(unit)})"
    return f"{record}. A person with several records counts as several individuals"


def _ledger(ledger: Summary, own: str) -> list[str]:
    lines = [
        f"Run {code_span(run.run)}{' (this one)' if run.run == own else ''}: "
        f"ε = {run.epsilon}, δ = {run.delta}; {_sizes(run.mechanism)}; {run.recorded:,} steps released."
        for run in ledger.runs
    ]
    lines += [f"Used without privacy, by {code_span(sweep)}: ε is infinite." for sweep in ledger.sweeps]
    for budget in ledger.budgets:
        verdict = "It holds however the runs were chosen."
        how = (
            f"Its Rényi filter, of order {budget.order:g}, has spent {budget.spent:g} of "
            f"{budget.capacity:g}, which leaves {budget.left:g}."
        )
        if budget.only_run:
            how = "The first run fits it by that run's own ε, and no other run is admitted."
        lines.append(
            f"Lifetime budget: ε = {budget.epsilon}, δ = {budget.delta}. "
            f"{verdict if budget.holds and not ledger.sweeps else 'It has been passed.'} {how}"
        )
    if not ledger.budgets:
        lines.append("Lifetime budget: none.")
    if odometer := ledger.odometer:
        lines.append(
            f"Total, however the runs were chosen: ε = {odometer.epsilon}, δ = {odometer.delta}. It is a "
            f"Rényi odometer, whose order of {odometer.order:g} was fixed by the first run."
        )
    total = ledger.total
    if total.epsilon is None:
        return [*lines, "Total: ε is infinite."]
    return [
        *lines,
        f"Total of all reserved steps: ε = {total.epsilon}, δ = {total.delta}. It is valid only for "
        f"{total.valid_for}.",
    ]


def _sizes(run: Mechanism) -> str:
    cap = f" (at most {run.max_batch_size:,})" if run.max_batch_size else ""
    bands = f" in {run.bands} bands" if run.bands > 1 else ""
    return (
        f"{run.sampling}{bands}, N = {run.individuals:,}, B = {run.batch_size:,}{cap}, T = {run.steps:,}, "
        f"σ = {run.noise_multiplier}"
    )


def _list(*items: str) -> str:
    return "\n".join(f"- {item}" for item in items)


def code_span(text: str) -> str:
    """Quote `text` as Markdown code, with a fence that nothing in it can close."""
    text = _one_line(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " if "`" in text or not text else ""
    return f"{fence}{pad}{text}{pad}{fence}"


def _prose(text: str) -> str:
    """Escape anything in `text` that Markdown would read as a link, a tag, emphasis or a new block."""
    text = re.sub(r"[\\`*\[\]<>&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(text).strip())
    return re.sub(r"^(\d+(?=[.)])|(?=[#+-]))", r"\1\\", text)


def _one_line(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
