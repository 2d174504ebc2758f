"""A privacy statement as Markdown, for people to read.

`verification` writes the text again and compares it with the file. So all wording here is part of the stored
format, and changing any of it needs a new version.
"""

import math
import re

from dp_sweeps.privacy.counts import Counts, counts_epsilon
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.privacy.score import summed_noise
from dp_sweeps.privacy.statement import STATEMENT, Statement
from dp_sweeps.privacy.summary import Summary
from dp_sweeps.store.files import Location, checksum, write_bytes

_METHODS = {"gaussian": "Gaussian formula", "pld": "privacy-loss distribution", "renyi": "Rényi bound"}


def write_statement(statement: Statement, json_path: Location) -> None:
    """Write the JSON, and the text beside it."""
    body = statement.model_dump(mode="json")
    write_bytes(json_path.with_suffix(".md"), markdown(statement).encode())
    STATEMENT.write(json_path, body | {"checksum": checksum(body)})


def markdown(s: Statement) -> str:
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
        *_counts(s),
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


def _counts(s: Statement) -> list[str]:
    if not s.counts:
        return []
    epsilon = counts_epsilon(s.counts)
    return [
        "## The noisy counts",
        "Histograms of the individuals were released before the run, and its settings were chosen from them.",
        _list(*map(_histograms, s.counts)),
        f"This run's ε is the sum of the counts' ε = {epsilon} and that of the mechanism above (basic "
        f"composition). The sum was to stay within ε = {s.counts[-1].within}, which was fixed before both. "
        "The figures above for attacks and for replace-one include the counts too.",
    ]


def _histograms(counts: Counts) -> str:
    return (
        f"{_prose(' and '.join(counts.histograms).capitalize())}: ε = {counts.epsilon}, δ = 0. An individual "
        "adds 1 to at most one bin of each histogram, and each bin gets discrete Laplace noise of scale "
        f"{counts.noise_scale:.5g}."
    )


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
    lines += [f"Noisy counts, which every total includes: ε = {each.epsilon}." for each in ledger.counts]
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
