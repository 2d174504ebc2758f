"""Fit a law: tidy the curves, backtest every form, keep the best, and warn of what cannot be trusted."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from dp_sweeps.law.backtest import UNTESTED, Coverage, IntervalModel, backtest, scores
from dp_sweeps.law.effects import Effects
from dp_sweeps.law.evidence import Evidence, all_flat, inspect, measured_throughput, raw_curves
from dp_sweeps.law.forms import FORMS, PerModelForms
from dp_sweeps.law.law import Law
from dp_sweeps.law.numerics import Curve
from dp_sweeps.law.pooling import Pooled, is_scattered
from dp_sweeps.law.rates import PerModelRates, Rates
from dp_sweeps.law.table import Curves
from dp_sweeps.law.tidy import FindingList, Variation, lengths_by_coverage, tidy
from dp_sweeps.spec.errors import InputError, suggestion
from dp_sweeps.spec.numbers import show_power

_ROUGH = 0.02  # a mean backtest error above this hides most differences between plans
_HELD_OUT_KEPT = 3000
MAX_LENGTHS = 16
_ON_TRAINING_LOSS = (
    "The curves have no eval_loss at every length, so lengths are compared by training loss, which is not "
    "measured on the same tokens. A small difference between lengths may be one between their texts."
)
_ON_UNKNOWN_TOKENS = (
    "Lengths are compared by eval_loss. That is fair only if it was measured on the same tokens at every "
    "length, which these curves do not say."
)


def fit_laws(curves: Curves, form: str | None = None) -> Law:
    """Fit a law to each sequence length. Return the best covered one, from which `at` gives the others."""
    lengths = lengths_by_coverage(curves.table)
    if len(lengths) == 1:
        return fit_law(curves, form)
    if len(lengths) > MAX_LENGTHS:
        raise InputError(f"The curves hold {len(lengths):,} sequence lengths; the limit is {MAX_LENGTHS}.")
    held_out = _with_eval_loss(curves.table)
    if held_out is None:
        measure = "loss"
        caveats = [_ON_TRAINING_LOSS]
    else:
        measure = "eval_loss"
        caveats = [] if curves.provenance else [_ON_UNKNOWN_TOKENS]
        curves = replace(curves, table=held_out)
    laws, errors = [], {}
    for length in lengths:
        try:
            laws.append(fit_law(_of_length(curves, length), form))
        except InputError as error:  # The sweep may have been interrupted in its first run of this length.
            errors[length] = error
    if not laws:
        raise next(iter(errors.values()))
    caveats += [f"There is no law for {length:,} tokens. {error}" for length, error in errors.items()]
    first, *others = (
        law.model_copy(update={"measure": measure, "warnings": (*law.warnings, *caveats)}) for law in laws
    )
    return first.model_copy(update={"other_lengths": tuple(others)})


def _with_eval_loss(table: pd.DataFrame) -> pd.DataFrame | None:
    """The table with `eval_loss` as its loss, if every length has that. Rows that show divergence stay."""
    if "eval_loss" not in table or not (table["eval_loss"] > 0).groupby(table["seq_len"]).any().all():
        return None
    rows = table[table["eval_loss"].notna() | ~np.isfinite(table["loss"])]
    return rows.assign(loss=rows["eval_loss"])


def _of_length(curves: Curves, length: int) -> Curves:
    provenance = curves.provenance
    if provenance:
        shapes = {
            name: shape.model_copy(update={"seq_len": length}) for name, shape in provenance.shapes.items()
        }
        provenance = provenance.model_copy(update={"shapes": shapes})
    return replace(curves, table=curves.table[curves.table["seq_len"] == length], provenance=provenance)


def fit_law(curves: Curves, form: str | None = None) -> Law:
    """The law of one sequence length, in the `form` given or else in the one that backtests best."""
    form = form and form.strip().lower()
    if form is not None and form not in FORMS:
        hint = suggestion(form, FORMS)
        raise InputError(f"Unknown form {form!r}.{hint} Choose from {', '.join(FORMS)}.", field="form")
    tidied = tidy(curves)
    runs = tidied.runs
    sizes = np.unique([run.params for run in runs])
    # Each pretrained model is fitted alone. Models that are trained from scratch are fitted together.
    groups = [[run for run in runs if run.params == size] for size in sizes] if curves.pretrained else [runs]
    pools = [(own, Pooled.of(own, tidied.diverged_early) if is_scattered(own) else None) for own in groups]
    tests = [backtest(own, pooled) for own, pooled in pools]
    tested = pd.concat([test for test in tests if len(test)] or tests, ignore_index=True)
    scored = scores(tested)
    form = form or min(scored, key=lambda name: scored[name]["all"].mean_error, default="kriged")
    flat = all_flat(runs, curves.provenance.plateau if curves.provenance else None)
    findings = [found for own, pooled in pools for found in inspect(own, tidied, pooled, curves.provenance)]
    forms = tuple(FORMS[form].fit(pooled.best_runs() if pooled else own) for own, pooled in pools)
    rates = tuple(Rates.fit(pooled.runs() if pooled else own) for own, pooled in pools)
    law = Law(
        name=curves.name,
        models={name: int(size) for size, name in tidied.names.items()},
        seq_len=tidied.seq_len,
        **tidied.main._asdict(),
        clip_norm=tidied.clip_norm,
        provenance=curves.provenance,
        throughput=measured_throughput(curves.table, tidied),
        flat=flat,
        warnings=(),
        backtest=scored,
        # Flat lines predict each other perfectly, and say nothing of a run that does learn.
        spread=IntervalModel.of(tested, form, UNTESTED) if flat else IntervalModel.of(tested, form),
        form=PerModelForms(params=sizes, forms=forms) if curves.pretrained else forms[0],
        coverage=Coverage.of(runs),
        rates=PerModelRates(params=sizes, rates=rates) if curves.pretrained else rates[0],
        evidence=Evidence(
            rows=len(curves.table),
            curves=raw_curves(tidied),
            findings=(*tidied.findings, *findings),
            held_out=_thinned(tested),
        ),
    )
    probes = _comparable_probes(tidied.probes, law)
    effects = Effects.fit(tidied.main, probes, law.form.loss, law.rates.best, law.trained) if probes else None
    return law.model_copy(update={"effects": effects, "warnings": tuple(_law_warnings(law))})


def _comparable_probes(probes: dict[Variation, list[Curve]], law: Law) -> dict[Variation, list[Curve]]:
    """A probe is compared with the main grid, so keep only the sizes and steps that the grid measured."""
    last = law.steps_range[1]
    kept = {
        variation: [
            run.until(last) for run in runs if run.params in law.coverage.params and run.steps[0] <= last
        ]
        for variation, runs in probes.items()
    }
    return {variation: runs for variation, runs in kept.items() if runs}


def all_warnings(law: Law) -> list[str]:
    """The law's own warnings, which go wherever it is used, then those about its curves."""
    implied = ("plateau", "chance") if law.flat else ()
    hidden = FindingList(found for found in law.evidence.findings if found.kind not in implied)
    return [*law.warnings, *rate_warnings(law), *hidden.warnings()]


def _thinned(tested: pd.DataFrame) -> dict[str, list]:
    columns = ["held_out", "params", "noise_batch_ratio", "steps", "measured", *FORMS]
    rows = tested.iloc[:: 1 + len(tested) // _HELD_OUT_KEPT]
    return rows[columns].round(dict.fromkeys(columns[3:], 4)).to_dict("list")


def _law_warnings(law: Law) -> Iterator[str]:
    if law.flat:
        frequencies = law.provenance.frequencies if law.provenance else "word frequencies"
        yield (
            f"The curves are flat: no run learns more than a model that knows only {frequencies}. This law "
            "cannot rank settings, so do not plan with it. Sweep with more steps, less noise or other "
            "learning rates."
        )
    if law.provenance and law.provenance.note:
        yield law.provenance.note
    if not law.backtest:
        yield f"There are too few runs to hold any out. The intervals assume an error of {UNTESTED:.0%}."
    elif (error := law.backtest[law.form.name]["all"].mean_error) > _ROUGH:
        yield (
            f"The law is rough: it missed held-out runs by {error:.1%} on average. Settings whose losses "
            "differ by less than that cannot be told apart."
        )
    if len(law.models) < 3 and not law.per_model:
        yield f"The curves cover {_counted(len(law.models), 'model size')}. A trend in size needs 3 or more."
    levels = int(np.count_nonzero(law.coverage.ratios))
    if levels < 3:
        yield f"The curves cover {_counted(levels, 'noise level')} above 0. A trend in noise needs 3 or more."
    if law.steps_range[0] == law.steps_range[1]:
        yield "The curves hold the loss at one step only, so they show no trend in steps."
    if law.rates.tested[0] == law.rates.tested[1]:
        yield (
            f"Only one learning rate was tried ({show_power(law.rates.tested[0])}). The best rate changes "
            "with size and noise, so the law may favour the settings that this one suits."
        )


def rate_warnings(law: Law) -> Iterator[str]:
    low, high = law.rates.tested
    model, level = np.nonzero(law.coverage.last_step)
    cells = law.coverage.params[model], law.coverage.last_step[model, level], law.coverage.ratios[level]
    at_edge = int(law.rates.at_edge(*cells).sum())
    if low < high and at_edge:
        yield (
            f"In {at_edge} of {_counted(len(model), 'setting')} the best learning rate lies at the edge of "
            f"those tried ({show_power(low)} to {show_power(high)}). A wider range might reach a lower loss."
        )


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
