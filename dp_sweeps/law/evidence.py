"""What a law keeps of its curves: some raw rows, their speeds and their oddities.

With these, the law's file alone is enough for a plan or a report.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product

import numpy as np
import pandas as pd

from dp_sweeps.law.numerics import Array, Curve, Samples, local_line, sample, shared_steps
from dp_sweeps.law.pooling import Pooled
from dp_sweeps.law.tidy import Finding, FindingList, Tidy, run_label
from dp_sweeps.spec.numbers import show_power
from dp_sweeps.spec.settings import Settings
from dp_sweeps.store.curves import Provenance

_ROWS_KEPT = 20_000  # in all, although each run keeps between 8 and 48
_NOTICEABLE = 1.015  # Two losses differ noticeably if their ratio is above this.


class Throughput(Settings):
    """The median speed of one model's runs on one kind of device."""

    model: str
    params: int
    seq_len: int
    device: str  # "cpu", or the GPU's name
    devices: float  # cores or GPUs that a run held, shares of a GPU included
    examples_per_s: float  # of such a run, on all its devices together


class RawCurve(Settings):
    """Some of one run's rows, as measured, beside the smoothed curve at the same steps."""

    params: float  # a pretrained model's is its size key
    batch_size: int
    noise_batch_ratio: float
    learning_rate: float
    seed: str
    steps: Array
    loss: Array
    smoothed: Array


class Evidence(Settings):
    rows: int
    curves: tuple[RawCurve, ...]
    findings: tuple[Finding, ...]
    held_out: dict[str, list[float] | list[str]]  # the backtest's table, column by column


def raw_curves(tidy: Tidy) -> tuple[RawCurve, ...]:
    """The curves of the main grid, and of the probes that change only its batch size."""
    every = {tidy.main: tidy.runs} | tidy.probes
    by_batch_size = {each.batch_size: runs for each, runs in every.items() if each[1:] == tidy.main[1:]}
    most = min(max(_ROWS_KEPT // sum(map(len, by_batch_size.values())), 8), 48)
    return tuple(
        _thinned(run, batch_size, most) for batch_size, runs in by_batch_size.items() for run in runs
    )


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


def measured_throughput(table: pd.DataFrame, tidy: Tidy) -> tuple[Throughput, ...]:
    if not {"examples_per_s", "device"} <= set(table.columns):
        return ()
    timed = (table["examples_per_s"] > 0) & np.isfinite(table["examples_per_s"])
    fitted = (table["seq_len"] == tidy.seq_len) & table["params"].isin(list(tidy.names))
    rows = table.loc[timed & fitted].reindex(columns=["params", "device", "devices", "examples_per_s"])
    rows["devices"] = rows["devices"].where((rows["devices"] > 0) & np.isfinite(rows["devices"]), 1.0)
    grouped = rows.groupby(["params", "device", "devices"], observed=True)
    speeds = grouped["examples_per_s"].agg(["median", "size"])
    # If a model ran on several numbers of devices, keep the speed of the commonest.
    commonest = speeds.reset_index().sort_values("size").drop_duplicates(["params", "device"], keep="last")
    return tuple(
        Throughput(
            model=tidy.names[row.params],
            params=int(row.params),
            seq_len=tidy.seq_len,
            device=str(row.device),
            devices=row.devices,
            examples_per_s=row.median,
        )
        for row in commonest.sort_values("params").itertuples()
    )


def inspect(runs: Sequence[Curve], tidy: Tidy, pooled: Pooled | None, made: Provenance | None) -> FindingList:
    """Find what smoothing would hide in these runs. The gaps of `pooled` runs are reported only once."""
    findings = FindingList()
    last = max(run.steps[-1] for run in runs)
    seeds = defaultdict(list)
    for run in runs:
        label = run_label(tidy.names[run.params], run.ratio, run.learning_rate, run.seed)
        smooth = local_line(run, np.geomspace(run.steps[0], run.steps[-1], 24).clip(*run.steps[[0, -1]]))
        brief = pooled is not None and run.steps[-1] < last / 2
        if not run.diverged and not brief and _is_flat(run, made.plateau if made else None):
            kind = "chance" if made and made.classifies else "plateau"
            findings.add(kind, label, f"ends at {smooth[-1]:.2f}")
        elif not run.diverged and tidy.exceeds(smooth[-1], smooth.min(), _NOTICEABLE):
            findings.add("rising", label, f"from {smooth.min():.2f} to {smooth[-1]:.2f}")
        seeds[run.params, run.ratio, run.learning_rate, run.steps[-1]].append(smooth[-1])
    for (params, ratio, rate, _), ends in seeds.items():
        if tidy.exceeds(max(ends), min(ends), 1.02):
            label = run_label(tidy.names[params], ratio, rate)
            findings.add("seeds disagree", label, f"{min(ends):.2f} to {max(ends):.2f}")
    completed = pooled.best_runs() if pooled else runs
    if pooled:
        whole = len({(run.params, run.ratio) for run in runs if run.steps[-1] == last})
        reach = f"{whole} of {len(completed)} pairs of size and noise level reach step {last:,.0f}"
        findings.add("scattered", f"{len(runs):,} runs", reach)
    _inspect_grid(tidy, sample(completed, shared_steps(completed, 6)), findings)
    return findings


def all_flat(runs: Sequence[Curve], plateau: float | None) -> bool:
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


def _inspect_grid(tidy: Tidy, samples: Samples, findings: FindingList) -> None:
    best = samples.best()
    rates = np.zeros(best.shape[:2], dtype=int)
    np.add.at(rates, (samples.model, samples.level), 1)
    usual = np.median(rates[rates > 0])
    for model, level in product(*map(range, rates.shape)):
        name = tidy.names[samples.params[model]]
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
        if tidy.exceeds(quieter, loss, _NOTICEABLE):
            findings.add("noise helped", label, f"{loss:.2f} against {quieter:.2f}")
        smaller = np.fmin.reduce(best[:model, level, knot], initial=np.inf)
        if level == 0 and tidy.exceeds(loss, smaller, _NOTICEABLE):
            findings.add("size hurt", name, f"{loss:.2f} against {smaller:.2f}")
