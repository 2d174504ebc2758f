"""Turn a table of curves into runs that can be fitted, and list what was wrong with them as findings."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.ndimage import median_filter

from dp_sweeps.law.numerics import Curve, Floats
from dp_sweeps.law.table import Curves
from dp_sweeps.spec import InputError, Settings, show_power
from dp_sweeps.spec.run import PAPER_OPTIMIZER, OptimizerSpec

MAX_CELLS = 3000  # Kriging takes time that is cubic in the number of cells.
RUN_COLUMNS = ["params", "noise_batch_ratio", "learning_rate", "seed"]
LEAST_LOSS = 1e-3  # Where a loss can reach 0, a lower one counts as this, so that it has a logarithm.
_SPIKE = 1.15  # A loss this many times the median of its neighbours is a spike.
_DIVERGED = 1.1  # A run that ends at this many times its lowest loss has diverged.
_EXAMPLES = 2  # The number of findings that a warning quotes.
# The heading for each kind of finding. It also says what the fit does about it.
_KINDS = {
    "other settings": "Runs left out of the fit, for their clip norm, length or optimizer",
    "same size": "Models with another's parameter count",
    "diverged": "Runs that diverged, used only up to that point",
    "too short": "Runs left out, with no loss after the warm-up",
    "no loss": "Runs with a missing or impossible loss in some rows, which are skipped",
    "repeated steps": "Runs that repeat steps, which are averaged",
    "spikes": "Runs with spikes in the loss, which are skipped",
    "plateau": "Runs that never leave the plateau of a model that knows only word frequencies",
    "chance": "Runs that never leave the plateau of a classifier that knows only label frequencies",
    "rising": "Runs whose loss rises again, which the law does not follow",
    "seeds disagree": "Settings whose seeds end more than 2% apart, and are averaged",
    "scattered": "Settings that compared fewer than 3 learning rates, so their neighbours stand in for more",
    "holes": "Holes in the grid, filled from their neighbours",
    "ended early": "Settings whose runs all ended early, and are extrapolated",
    "fewer rates": "Settings that tried fewer learning rates than the rest, so their loss may be too high",
    "noise helped": "Settings that did better than with less noise, which the law does not follow",
    "size hurt": "Models that did worse than a smaller one at the lowest noise, perhaps for want of tuning",
}


class Finding(Settings):
    """An oddity of the curves, which a smooth law would hide."""

    kind: str
    subject: str
    detail: str

    def __str__(self) -> str:
        return f"{self.subject} ({self.detail})" if self.detail else self.subject


class FindingList(list[Finding]):
    def add(self, kind: str, subject: str, detail: str = "") -> None:
        self.append(Finding(kind=kind, subject=subject, detail=detail))

    def by_kind(self) -> dict[str, list[Finding]]:
        """The findings under a heading for each kind."""
        groups = {title: [found for found in self if found.kind == kind] for kind, title in _KINDS.items()}
        return {title: group for title, group in groups.items() if group}

    def warnings(self) -> list[str]:
        return [f"{title}: {some_of(group)}." for title, group in self.by_kind().items()]


def some_of(examples: Sequence[object]) -> str:
    more = f"; and {len(examples) - _EXAMPLES:,} more" if len(examples) > _EXAMPLES else ""
    return "; ".join(map(str, examples[:_EXAMPLES])) + more


class Variation(NamedTuple):
    """The settings that all runs of the main grid share, and that a probe changes."""

    batch_size: int
    bands: int
    optimizer: OptimizerSpec


@dataclass(frozen=True)
class Tidy:
    runs: list[Curve]
    names: dict[float, str]  # of the models that have runs, by size, smallest first
    seq_len: int
    main: Variation
    clip_norm: float | None
    probes: dict[Variation, list[Curve]]  # the runs of every other variation
    findings: FindingList
    diverged_early: list[Curve]  # runs that diverged before their first usable row, and so have no rows
    loss_slack: float
    table: pd.DataFrame  # the main grid's rows

    def exceeds(self, loss: float, other: float, factor: float) -> bool:
        """Whether `loss` is over `factor` times `other`. The slack keeps tiny losses from differing."""
        return loss + self.loss_slack > factor * (other + self.loss_slack)


def tidy(curves: Curves) -> Tidy:
    findings = FindingList()
    seq_len, *other_lengths = lengths_by_coverage(curves.table)
    for length in sorted(other_lengths):
        findings.add("other settings", f"seq_len {length}", f"the law uses {seq_len}")
    table = curves.table[curves.table["seq_len"] == seq_len] if other_lengths else curves.table
    table, clip_norm = _best_clip_norm(table, findings)
    (variation, main), *others = _variations(table, curves, findings)
    sizes, levels = main[["params", "noise_batch_ratio"]].nunique()
    if sizes * levels > MAX_CELLS:
        raise InputError(
            f"The curves hold {sizes:,} model sizes and {levels:,} noise-batch ratios; "
            f"the limit is {MAX_CELLS:,} pairs of them."
        )
    names = _names(table, findings)
    warmup = warmup_end(main["step"].to_numpy(), curves.warmup_steps)
    runs, diverged_early = _runs(main, warmup, names, findings, curves.loss_slack)
    if not runs:
        raise InputError("No run has a finite, positive loss after its warm-up, so there is nothing to fit.")
    probes = {}
    for other, rows in others:
        probe_runs, _ = _runs(rows, warmup, names, FindingList(), curves.loss_slack)
        if probe_runs:
            probes[other] = probe_runs
    names = {params: names[params] for params in sorted({run.params for run in runs})}
    layers = {params: curves.layers_of(name) for params, name in names.items()}
    if None not in layers.values():
        runs = [replace(run, layers=layers[run.params]) for run in runs]
    return Tidy(
        runs, names, seq_len, variation, clip_norm, probes, findings, diverged_early, curves.loss_slack, main
    )


def run_label(model: str, ratio: float, learning_rate: float, seed: str = "0") -> str:
    label = f"{model} noise={show_power(ratio)} lr={show_power(learning_rate)}"
    return label if seed == "0" else f"{label} seed={seed}"


def lengths_by_coverage(table: pd.DataFrame) -> list[int]:
    """The sequence lengths, starting with the one that has the most cells. In a tie, the longer is first."""
    cells = table[["seq_len", "params", "noise_batch_ratio"]].drop_duplicates()["seq_len"].value_counts()
    return sorted(map(int, cells.index), key=lambda length: (cells[length], length), reverse=True)


def _variations(
    table: pd.DataFrame, curves: Curves, findings: FindingList
) -> list[tuple[Variation, pd.DataFrame]]:
    """Each variation with its rows, sorted by most cells, then largest batch, then fewest bands."""
    columns = [column for column in Variation._fields if column in table]
    groups = []
    for (batch_size, bands, *named), rows in table.groupby(columns, observed=True, dropna=False):
        label = "".join(name for name in named if isinstance(name, str))
        cells = len(rows[["params", "noise_batch_ratio"]].drop_duplicates())
        groups.append((cells, int(batch_size), int(bands), label, rows))
    groups.sort(key=lambda group: (-group[0], -group[1], *group[2:4]))
    main_label = groups[0][3]
    found = []
    for _, batch_size, bands, label, rows in groups:
        # If the main grid's optimizer is unknown, assume that it is the paper's.
        optimizer = curves.optimizer_of(label) or (PAPER_OPTIMIZER if label == main_label else None)
        if optimizer:
            found.append((Variation(batch_size, bands, optimizer), rows))
        else:
            findings.add("other settings", f"optimizer {label}", "the curves do not give its settings")
    return found


def _best_clip_norm(table: pd.DataFrame, findings: FindingList) -> tuple[pd.DataFrame, float | None]:
    """Keep the rows of the clip norm that has the most cells. In a tie, the lower losses win."""
    known = table["clip_norm"].dropna().unique() if "clip_norm" in table else []
    if len(known) < 2:
        return table, float(known[0]) if len(known) else None
    lowest = table[table["loss"] > 0].groupby(["clip_norm", "params", "noise_batch_ratio"])["loss"].min()
    kept = max(known, key=lambda clip: (len(lowest.get(clip, ())), -np.sum(lowest.get(clip, ()))))
    for clip in sorted(set(known) - {kept}):
        findings.add("other settings", f"clip_norm {clip:g}", f"the law uses {kept:g}")
    return table[table["clip_norm"] == kept], float(kept)


def _names(table: pd.DataFrame, findings: FindingList) -> dict[float, str]:
    """One distinct name for each parameter count."""
    names: dict[float, str] = {}
    pairs = table[["params", "model"]].drop_duplicates().astype({"model": object}).fillna("")
    for params, name in sorted((params, str(name)) for params, name in pairs.itertuples(index=False)):
        if params not in names:
            names[params] = name if name and name not in names.values() else f"{name} ({params:,.0f})".strip()
        elif name.casefold() != names[params].casefold():
            findings.add("same size", name, f"averaged with {names[params]}")
    return names


def warmup_end(steps: Floats, known: int | None) -> float:
    """The last step to drop as warm-up. If it is not `known`, drop the first row or the first 1% of steps."""
    distinct = np.unique(steps[steps > 0]) if steps.any() else np.zeros(1)
    warmup = max(distinct[0], distinct[-1] / 100) if known is None else known
    return float(warmup) if (distinct > warmup).sum() >= min(3, len(distinct)) else 0.0


def _runs(
    table: pd.DataFrame, warmup: float, names: dict[float, str], findings: FindingList, slack: float
) -> tuple[list[Curve], list[Curve]]:
    """The runs that have rows after the warm-up, and those that diverged before it ended."""
    steps, losses = table[["step", "loss"]].to_numpy().T
    marked = np.zeros(len(table), dtype=bool)
    if "status" in table:
        marked = table["status"].isin(["diverged", "Diverged", "DIVERGED"]).to_numpy()
    rows_of = defaultdict(list)
    grouped = table.groupby(RUN_COLUMNS, observed=True, dropna=False)
    for (params, ratio, rate, seed), rows in grouped.indices.items():
        spelled = "0" if pd.isna(seed) or seed == "" else str(seed).removesuffix(".0")
        rows_of[params, ratio, rate, spelled].append(rows)
    runs = []
    for (params, ratio, rate, seed), parts in sorted(rows_of.items()):
        rows = np.concatenate(parts)
        label = run_label(names[params], ratio, rate, seed)
        is_marked = marked[rows].any()
        kept, loss, diverged = usable_rows(steps[rows], losses[rows], is_marked, label, findings, slack)
        late = kept > warmup
        if late.any() or diverged:
            runs.append(Curve(params, ratio, rate, seed, kept[late], loss[late], diverged))
        else:
            findings.add("too short", label)
    return [run for run in runs if len(run.steps)], [run for run in runs if not len(run.steps)]


def usable_rows(
    steps: Floats, loss: Floats, diverged: bool, label: str, findings: FindingList, slack: float
) -> tuple[Floats, Floats, bool]:
    """One run's usable rows, in order, and whether it diverged. `slack` is a `DataForm.loss_slack`."""
    if slack:
        loss = np.where((loss >= 0) & (loss < LEAST_LOSS), LEAST_LOSS, loss)
    usable = (loss > 0) & (loss < 1e6)
    distinct, place = np.unique(steps[usable], return_inverse=True)
    # One missing loss at the end may be a truncated file. Two of them, or an overflow, mean divergence.
    after = loss[steps > distinct[-1]] if distinct.size else loss
    diverged = diverged or len(after) > 1 or bool((after >= 1e6).any())
    if missing := int((~usable).sum()) - (len(after) if diverged else 0):
        findings.add("no loss", label, f"{missing:,} of {len(loss):,} rows")
    if repeats := len(place) - len(distinct):
        findings.add("repeated steps", label, f"{repeats:,} of {len(loss):,} rows")
    steps = distinct
    loss = np.bincount(place, loss[usable]) / np.bincount(place)
    if len(loss) >= 5:
        typical = median_filter(loss + slack, 5, mode="nearest")
        diverged = diverged or bool(typical[-2] > _DIVERGED * typical.min())
        if diverged:
            end = np.flatnonzero(typical <= 1.02 * typical.min())[-1] + 1
            steps, loss, typical = steps[:end], loss[:end], typical[:end]
        else:
            typical[-1] = typical[-2]
        spikes = (loss + slack > _SPIKE * typical) | (loss + slack < typical / _SPIKE**2)
        if spikes.any():
            findings.add("spikes", label, f"first at step {steps[spikes][0]:,.0f}")
            steps, loss = steps[~spikes], loss[~spikes]
    elif diverged and len(loss):
        steps, loss = steps[: loss.argmin() + 1], loss[: loss.argmin() + 1]
    if diverged:
        findings.add("diverged", label, f"after step {steps[-1]:,.0f}" if len(steps) else "at once")
    return steps, loss, diverged
