"""Fit a law: tidy the curves, backtest every form, keep the best, and warn of what cannot be trusted."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, product
from typing import Any

import numpy as np
import pandas as pd

from dp_sweeps.law.backtest import UNTESTED, Coverage, IntervalModel, backtest, scores
from dp_sweeps.law.effects import Effects
from dp_sweeps.law.forms import FORMS, PerModelForms
from dp_sweeps.law.law import Evidence, Law, RawCurve, Throughput
from dp_sweeps.law.numerics import Curve, Samples, local_line, sample, shared_steps
from dp_sweeps.law.pooling import ENOUGH_RATES, Pooled, is_scattered, rates_compared
from dp_sweeps.law.rates import PerModelRates, Rates
from dp_sweeps.law.table import Curves
from dp_sweeps.law.tidy import FindingList, Tidy, Variation, lengths_by_coverage, run_label, some_of, tidy
from dp_sweeps.spec import InputError, flag, show_power, suggestion
from dp_sweeps.store.curves import Provenance

_ROUGH = 0.02  # a mean backtest error above this hides most differences between plans
_HELD_OUT_KEPT = 3000
_ROWS_KEPT = 20_000  # in all, although each run keeps between 8 and 48
_NOTICEABLE = 1.015  # Two losses differ noticeably if their ratio is above this.
_SIZE_STEP = 1.2  # the least ratio between two sizes of a family
MAX_LENGTHS = 16
_UNLIKE_TOKENS = (
    "Lengths compare fairly only by an eval_loss on the same tokens, and these curves do not show that they "
    "have one. A small difference between lengths may be one between their texts."
)


def fit_laws(curves: Curves, form: str | None = None, of_eval_loss: bool = False) -> Law:
    """Fit a law to each sequence length. Return the best covered one, from which `at` gives the others."""
    lengths = lengths_by_coverage(curves.table)
    if len(lengths) == 1 and not of_eval_loss:
        return fit_law(curves, form)
    if len(lengths) > MAX_LENGTHS:
        raise InputError(f"The curves hold {len(lengths):,} sequence lengths; the limit is {MAX_LENGTHS}.")
    held_out = _with_eval_loss(curves.table)
    if of_eval_loss and held_out is None:
        raise InputError(f"These curves have no eval_loss. Leave out {flag('eval_loss', True)}.")
    measure = "loss" if held_out is None else "eval_loss"
    caveats = [] if (held_out is not None and curves.provenance) or len(lengths) == 1 else [_UNLIKE_TOKENS]
    if held_out is not None:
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
    first, *others = (law.changed(measure=measure, warnings=(*law.warnings, *caveats)) for law in laws)
    return first.changed(other_lengths=tuple(others))


def _with_eval_loss(table: pd.DataFrame) -> pd.DataFrame | None:
    """The table with `eval_loss` as its loss, if every length has that. Rows that show divergence stay."""
    if "eval_loss" not in table or not (table["eval_loss"] > 0).groupby(table["seq_len"]).any().all():
        return None
    rows = table[table["eval_loss"].notna() | ~np.isfinite(table["loss"])]
    return rows.assign(loss=rows["eval_loss"])


def _of_length(curves: Curves, length: int) -> Curves:
    if made := curves.provenance:
        shapes = {name: shape.changed(seq_len=length) for name, shape in made.shapes.items()}
        made = made.changed(shapes=shapes)
    return replace(curves, table=curves.table[curves.table["seq_len"] == length], provenance=made)


def fit_law(curves: Curves, form: str | None = None) -> Law:
    """The law of one sequence length, in the `form` given or else in the one that backtests best."""
    form = form and form.strip().lower()
    if form is not None and form not in FORMS:
        hint = suggestion(form, FORMS)
        raise InputError(f"Unknown form {form!r}.{hint} Choose from {', '.join(FORMS)}.", field="form")
    tidied = tidy(curves)
    runs = tidied.runs
    sizes = np.unique([run.params for run in runs])
    families = _families(curves, tidied.names) if curves.pretrained else [list(sizes)]
    groups = [[run for run in runs if run.params in family] for family in families]
    pools = [(own, Pooled.of(own, tidied.diverged_early) if is_scattered(own) else None) for own in groups]
    tests = [backtest(own, pooled) for own, pooled in pools]
    tested = pd.concat([test for test in tests if len(test)] or tests, ignore_index=True)
    scored = scores(tested, of_largest=curves.pretrained)
    form = form or min(scored, key=lambda name: scored[name]["all"].mean_error, default="kriged")
    flat = _all_flat(runs, curves.provenance.plateau if curves.provenance else None)
    findings = [found for own, pooled in pools for found in _inspect(own, tidied, pooled, curves.provenance)]
    forms = tuple(FORMS[form].fit(pooled.best_runs() if pooled else own) for own, pooled in pools)
    begun = [*runs, *tidied.diverged_early]
    rates = tuple(Rates.fit(pooled.runs() if pooled else own, begun, bool(pooled)) for own, pooled in pools)
    places = [next(place for place, family in enumerate(families) if size in family) for size in sizes]
    spanning = [places.index(place) for place, family in enumerate(families) if len(family) > 1]
    grouped: dict[str, Any] = {"params": sizes, "family": spanning[0] if len(spanning) == 1 else None}
    law = Law(
        name=curves.name,
        models={name: int(size) for size, name in tidied.names.items()},
        seq_len=tidied.seq_len,
        **tidied.main._asdict(),
        clip_norm=tidied.clip_norm,
        provenance=curves.provenance,
        throughput=_measured_throughput(curves.table, tidied),
        flat=flat,
        warnings=(),
        backtest=scored,
        # Flat lines predict each other perfectly, and say nothing of a run that does learn.
        spread=IntervalModel.of(tested, form, UNTESTED) if flat else IntervalModel.of(tested, form),
        form=PerModelForms(**grouped, forms=tuple(forms[place] for place in places))
        if curves.pretrained
        else forms[0],
        coverage=Coverage.of(runs),
        rates=PerModelRates(**grouped, rates=tuple(rates[place] for place in places))
        if curves.pretrained
        else rates[0],
        evidence=Evidence(
            rows=len(curves.table),
            curves=_raw_curves(tidied),
            findings=(*tidied.findings, *findings),
            held_out=_some_held_out(tested),
        ),
    )
    probes = _comparable_probes(tidied.probes, law)
    effects = Effects.fit(tidied.main, probes, law.form.loss, law.rates.best, law.trained) if probes else None
    return law.changed(effects=effects, warnings=tuple(_law_warnings(law)))


def _families(curves: Curves, names: dict[float, str]) -> list[list[float]]:
    """The sizes that share a form. A family needs three clearly different ones, or each is fitted alone."""
    kin = defaultdict(list)
    for size, name in names.items():
        kin[curves.kinship(name)].append(size)
    families = []
    for sizes in kin.values():
        is_ladder = len(sizes) >= 3 and all(larger > _SIZE_STEP * size for size, larger in pairwise(sizes))
        families += [sizes] if is_ladder else [[size] for size in sizes]
    return families


def _comparable_probes(probes: dict[Variation, list[Curve]], law: Law) -> dict[Variation, list[Curve]]:
    """A probe is compared with the main grid, so keep only the sizes and steps that the grid measured."""
    last = law.steps_range[1]
    kept = defaultdict(list)
    for variation, runs in probes.items():
        for run in runs:
            if run.params in law.coverage.params and run.steps[0] <= last:
                kept[variation].append(run.until(last))
    return kept


def all_warnings(law: Law) -> list[str]:
    """The law's own warnings, which go wherever it is used, then those about its curves."""
    implied = ("plateau", "chance") if law.flat else ()
    hidden = FindingList(found for found in law.evidence.findings if found.kind not in implied)
    return [*law.warnings, *rate_warnings(law), *hidden.warnings()]


def _some_held_out(tested: pd.DataFrame) -> dict[str, list]:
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
    names = {size: name for name, size in law.sizes.items()}
    params, _, ratios = (column[law.rates.at_edge(*cells)] for column in cells)
    at_edge = [f"{names[size]} noise={show_power(ratio)}" for size, ratio in zip(params, ratios, strict=True)]
    if low < high and at_edge:
        yield (
            f"In {len(at_edge)} of {_counted(len(model), 'setting')} the best learning rate lies at the edge "
            f"of those tried there: {some_of(at_edge)}. A rate beyond that edge might reach a lower loss."
        )


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _raw_curves(tidied: Tidy) -> tuple[RawCurve, ...]:
    """The curves of the main grid, and of the probes that change only its batch size."""
    every = {tidied.main: tidied.runs} | tidied.probes
    by_batch_size = {each.batch_size: runs for each, runs in every.items() if each[1:] == tidied.main[1:]}
    most = min(max(_ROWS_KEPT // sum(map(len, by_batch_size.values())), 8), 48)
    return tuple(_thinned(run, size, most) for size, runs in by_batch_size.items() for run in runs)


def _thinned(run: Curve, batch_size: int, most: int) -> RawCurve:
    rows = np.arange(len(run.steps))
    if len(rows) > most:
        rows = np.unique(np.geomspace(10, len(rows) + 9, most).round().astype(int)) - 10
    return RawCurve(
        params=run.params,
        batch_size=batch_size,
        noise_batch_ratio=run.ratio,
        learning_rate=run.learning_rate,
        seed=run.seed,
        steps=run.steps[rows],
        loss=run.loss[rows].round(4),
        smoothed=local_line(run, run.steps[rows]).round(4),
    )


def _measured_throughput(table: pd.DataFrame, tidied: Tidy) -> tuple[Throughput, ...]:
    if not {"examples_per_s", "device"} <= set(table.columns):
        return ()
    timed = (table["examples_per_s"] > 0) & np.isfinite(table["examples_per_s"])
    fitted = (table["seq_len"] == tidied.seq_len) & table["params"].isin(list(tidied.names))
    rows = table.loc[timed & fitted].reindex(columns=["params", "device", "devices", "examples_per_s"])
    rows["devices"] = rows["devices"].where((rows["devices"] > 0) & np.isfinite(rows["devices"]), 1.0)
    grouped = rows.groupby(["params", "device", "devices"], observed=True)
    speeds = grouped["examples_per_s"].agg(["median", "size"])
    # If a model ran on several numbers of devices, keep the speed of the commonest.
    commonest = speeds.reset_index().sort_values("size").drop_duplicates(["params", "device"], keep="last")
    return tuple(
        Throughput(
            model=tidied.names[row.params],
            params=int(row.params),
            seq_len=tidied.seq_len,
            device=str(row.device),
            devices=row.devices,
            examples_per_s=row.median,
        )
        for row in commonest.sort_values("params").itertuples()
    )


def _inspect(runs: list[Curve], tidied: Tidy, pooled: Pooled | None, made: Provenance | None) -> FindingList:
    """Find what smoothing would hide in these runs."""
    findings = FindingList()
    last = max(run.steps[-1] for run in runs)
    seeds = defaultdict(list)
    for run in runs:
        label = run_label(tidied.names[run.params], run.ratio, run.learning_rate, run.seed)
        smooth = local_line(run, np.geomspace(run.steps[0], run.steps[-1], 24).clip(*run.steps[[0, -1]]))
        brief = pooled is not None and run.steps[-1] < last / 2
        if not run.diverged and not brief and _is_flat(run, made.plateau if made else None):
            kind = "chance" if made and made.classifies else "plateau"
            findings.add(kind, label, f"ends at {smooth[-1]:.2f}")
        elif not run.diverged and tidied.exceeds(smooth[-1], smooth.min(), _NOTICEABLE):
            findings.add("rising", label, f"from {smooth.min():.2f} to {smooth[-1]:.2f}")
        seeds[run.params, run.ratio, run.learning_rate, run.steps[-1]].append(smooth[-1])
    for (params, ratio, rate, _), ends in seeds.items():
        if tidied.exceeds(max(ends), min(ends), 1.02):
            label = run_label(tidied.names[params], ratio, rate)
            findings.add("seeds disagree", label, f"{min(ends):.2f} to {max(ends):.2f}")
    completed = pooled.best_runs() if pooled else runs
    if pooled:
        for (params, ratio), rates in rates_compared(runs).items():
            if len(rates) < ENOUGH_RATES:
                label = f"{tidied.names[params]} noise={show_power(ratio)}"
                findings.add("scattered", label, _counted(len(rates), "rate"))
    _inspect_grid(tidied, sample(completed, shared_steps(completed, 6)), findings)
    return findings


def _all_flat(runs: Sequence[Curve], plateau: float | None) -> bool:
    """Whether no run gets clearly below the plateau. If it is unknown, the flat runs' median is used."""
    ends = [_end(run) for run in runs if _is_flat(run, plateau)]
    if plateau is None and not ends:
        return False
    plateau = plateau or float(np.median(ends))
    return len(ends) == len(runs) or min(map(_end, runs)) * _NOTICEABLE > plateau


def _end(run: Curve) -> float:
    return float(local_line(run, run.steps[-1:])[0])


def _is_flat(run: Curve, plateau: float | None) -> bool:
    """Whether a run ends at the plateau. If that is unknown, whether it hardly falls after its first 1/8."""
    if plateau is not None:
        return _end(run) * _NOTICEABLE > plateau
    early = local_line(run, np.maximum(run.steps[:1], run.steps[-1] / 8))[0]
    return bool(run.steps[-1] >= 2 * run.steps[0] and _end(run) * _NOTICEABLE > early)


def _inspect_grid(tidied: Tidy, samples: Samples, findings: FindingList) -> None:
    best = samples.best()
    rates = np.zeros(best.shape[:2], dtype=int)
    np.add.at(rates, (samples.model, samples.level), 1)
    usual = np.median(rates[rates > 0])
    for model, level in product(*map(range, rates.shape)):
        name = tidied.names[samples.params[model]]
        known = np.flatnonzero(np.isfinite(best[model, level]))
        label = f"{name} noise={show_power(samples.ratios[level])}"
        if not known.size:
            findings.add("holes", label)
            continue
        knot = known[-1]
        loss = best[model, level, knot]
        if samples.steps[knot] < 0.7 * samples.steps[-1]:
            findings.add("ended early", label, f"near step {samples.steps[knot]:,.0f}")
        if rates[model, level] < usual:
            findings.add("fewer rates", label, f"{rates[model, level]} of {usual:.0f}")
        quieter = np.fmax.reduce(best[model, :level, knot], initial=0)
        if tidied.exceeds(quieter, loss, _NOTICEABLE):
            findings.add("noise helped", label, f"{loss:.2f} against {quieter:.2f}")
        smaller = np.fmin.reduce(best[:model, level, knot], initial=np.inf)
        if level == 0 and tidied.exceeds(loss, smaller, _NOTICEABLE):
            findings.add("size hurt", name, f"{loss:.2f} against {smaller:.2f}")
