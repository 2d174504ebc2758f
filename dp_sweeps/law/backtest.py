"""How wrong a law is. Each form is fitted without some runs, and its errors on them give the intervals."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from dp_sweeps.law.forms import FORMS, loss_at_depth
from dp_sweeps.law.numerics import Array, Curve, Floats, broadcast, doublings, spread_over
from dp_sweeps.law.pooling import Pooled
from dp_sweeps.spec import Settings

LEVEL = 0.9  # The share of losses that an interval should hold.
UNTESTED = 0.1  # The half-width in log loss that is assumed where nothing could be held out.
DIRECTIONS = ("between sizes", "larger", "smaller", "more noise", "less noise", "later", "earlier")
_NARROWEST = 0.002
# A few sizes can line up by luck, so an interval grows with size by at least this, divided by their number.
_SIZE_QUIRK = 0.06
_MOST_FOLDS = 8  # along one axis, so that a larger grid costs no more fits
_COLUMNS = ["held_out", "params", "noise_batch_ratio", "steps", "measured", *DIRECTIONS, *FORMS]
_ROUNDING = 1e-9


class Coverage(Settings):
    """The part of (M, T, σ̄) that the runs cover."""

    params: Array
    ratios: Array
    first_step: float
    last_step: Array  # params × ratios; 0 at a hole

    @classmethod
    def of(cls, runs: Sequence[Curve]) -> Self:
        params, model = np.unique([run.params for run in runs], return_inverse=True)
        ratios, level = np.unique([run.ratio for run in runs], return_inverse=True)
        last_step = np.zeros((len(params), len(ratios)))
        np.maximum.at(last_step, (model, level), [run.steps[-1] for run in runs])
        first_step = min(run.steps[0] for run in runs)
        return cls(params=params, ratios=ratios, first_step=first_step, last_step=last_step)

    def distances(self, params: ArrayLike, steps: ArrayLike, ratio: ArrayLike) -> dict[str, Floats]:
        """How many doublings each point lies from the measurements, in each of `DIRECTIONS`.

        A point between two sizes or noise levels is covered only as far as both of them are.
        """
        params, steps, ratio = broadcast(params, steps, ratio)
        measured = self.last_step > 0
        # The sizes of two pretrained models can differ by less than `_ROUNDING`, so match them exactly.
        exact = np.isin(params, self.params)
        below, above = np.where(exact, np.searchsorted(self.params, params), _neighbours(self.params, params))
        lowest = self.ratios[measured.argmax(axis=1)]
        lowest = np.maximum(lowest[below], lowest[above])
        highest = self.ratios[::-1][measured[:, ::-1].argmax(axis=1)]
        highest = np.minimum(highest[below], highest[above])
        places = np.arange(len(self.ratios))
        reach = np.array([np.interp(places, places[row > 0], row[row > 0]) for row in self.last_step])
        levels = _neighbours(self.ratios, ratio)
        last = np.min([reach[model, level] for model in (below, above) for level in levels], axis=0)
        size = np.log2(params)
        to_nearest = np.minimum(size - np.log2(self.params[below]), np.log2(self.params[above]) - size)
        # With no noisy run to count from, any noise at all is far away.
        noisier = np.log2(np.maximum(ratio, 1e-300) / np.where(highest > 0, highest, 1e-300))
        distances = {
            "between sizes": to_nearest,
            "larger": size - np.log2(self.params[-1]),
            "smaller": np.log2(self.params[0]) - size,
            "more noise": np.minimum(noisier, 10),
            "less noise": 2 * (lowest - ratio) / np.maximum(lowest, 1e-300),  # loss is flat towards σ̄ = 0
            "later": np.log2(steps / last),
            "earlier": np.log2(self.first_step / steps),
        }
        return {name: np.where(distance > _ROUNDING, distance, 0) for name, distance in distances.items()}


def _neighbours(nodes: Floats, value: Floats) -> tuple[np.ndarray, np.ndarray]:
    """The nodes on either side of each value: the same one twice where it is on a node or past the end."""
    below = np.searchsorted(nodes, value * (1 + _ROUNDING), side="right") - 1
    above = np.searchsorted(nodes, value * (1 - _ROUNDING))
    return np.clip(below, 0, len(nodes) - 1), np.clip(above, 0, len(nodes) - 1)


def backtest(runs: Sequence[Curve], pooled: Pooled | None = None) -> pd.DataFrame:
    """A row for each held-out measurement: how far it lay from the rest, and what each form predicted.

    Each fold starts again from the remaining raw rows, so that not even smoothing sees the held-out ones.
    Pass `pooled` if the runs are scattered. Each fold then completes its own runs.
    """
    frames = []
    for held_out, kept, truth in _folds(runs, pooled.tuned(runs) if pooled else runs):
        if kept and len(truth):
            point = [truth[axis].to_numpy() for axis in ("params", "steps", "noise_batch_ratio")]
            fitted = Pooled.of(kept, pooled.diverged_early).best_runs() if pooled else kept
            layers = truth["params"].map({run.params: run.layers for run in runs}).to_numpy()
            predictions = {
                name: loss_at_depth(form.fit(fitted), layers, *point) for name, form in FORMS.items()
            }
            distances = Coverage.of(kept).distances(*point)
            frames.append(truth.assign(held_out=held_out, **distances, **predictions))
    return (pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=_COLUMNS))[_COLUMNS]


def _folds(
    runs: Sequence[Curve], measured: Sequence[Curve]
) -> Iterator[tuple[str, list[Curve], pd.DataFrame]]:
    """For each fold: what kind of thing is held out, the runs that are kept, and the held-out rows."""
    first = min(run.steps[0] for run in runs)
    last = max(run.steps[-1] for run in runs)
    truth = _measured(measured, doublings(first, last, 1.5, 12))
    for size in spread_over(sorted({run.params for run in runs}), _MOST_FOLDS):
        yield "model sizes", [run for run in runs if run.params != size], truth[truth["params"] == size]
    # A noiseless run is never held out, because a law that has one never extrapolates to less noise.
    for level in spread_over(sorted({run.ratio for run in runs if run.ratio}), _MOST_FOLDS):
        kept = [run for run in runs if run.ratio != level]
        if any(run.ratio for run in kept):
            yield "noise levels", kept, truth[truth["noise_batch_ratio"] == level]
    for cut in (last / 2, last / 4):
        kept = [run.until(cut) for run in runs if run.steps[0] <= cut]
        if any(len(run.steps) >= 3 for run in kept):
            late = _measured(measured, np.geomspace(cut, last, 4)[1:])
            yield "late steps", kept, late[late["first_row"] > cut]


def _measured(runs: Sequence[Curve], steps: Floats) -> pd.DataFrame:
    """Near each of `steps`, the plain mean of up to 5 raw rows, for each seed of the best learning rate."""
    found: dict[tuple[float, float, float], dict[float, list[tuple[float, float, float]]]] = defaultdict(dict)
    for run in runs:
        for step in steps[(steps >= run.steps[0]) & (steps <= run.steps[-1] * 1.001)]:
            place = min(np.searchsorted(run.steps, step), len(run.steps) - 1)
            rows = slice(max(place - 2, 0), place + 3)
            near = abs(np.log(run.steps[rows] / run.steps[place])) < 0.11
            at, loss = run.steps[rows][near], run.loss[rows][near]
            seeds = found[run.params, run.ratio, step].setdefault(run.learning_rate, [])
            seeds.append((loss.sum() / len(loss), at.sum() / len(at), at[0]))
    table = [
        (params, ratio, *seed)
        for (params, ratio, _), rates in found.items()
        for seed in min(rates.values(), key=lambda seeds: sum(seed[0] for seed in seeds) / len(seeds))
    ]
    columns = ["params", "noise_batch_ratio", "measured", "steps", "first_row"]
    return pd.DataFrame(table, columns=columns, dtype=float).drop_duplicates()


class Score(Settings):
    """Errors as shares of the measured loss."""

    points: int
    mean_error: float
    worst_error: float

    @classmethod
    def of(cls, tested: pd.DataFrame, form: str) -> Self:
        error = abs(tested[form] / tested["measured"] - 1)
        return cls(points=len(error), mean_error=error.mean(), worst_error=error.max())


def scores(tested: pd.DataFrame, of_largest: bool = False) -> dict[str, dict[str, Score]]:
    """For each form, its score on all that was held out, on each kind and, if asked, on the largest size."""
    kinds = {"all": tested, **dict(iter(tested.groupby("held_out", sort=False)))}
    if of_largest and len(largest := tested[tested["larger"] > 0]):
        kinds["largest size"] = largest
    return {
        form: {str(kind): Score.of(rows, form) for kind, rows in kinds.items()}
        for form in FORMS
        if len(tested)
    }


class IntervalModel(Settings):
    """The half-width of an interval in log loss, which is √(inside² + Σ (growth × distance)²).

    Distance is in doublings. Below one doubling its square root is used, as for a random walk.
    """

    inside: float
    growth: dict[str, float]
    untested: tuple[str, ...]  # the directions, or "inside", whose width is assumed

    @classmethod
    def of(cls, tested: pd.DataFrame, form: str, at_least: float = _NARROWEST) -> Self:
        distances = tested[list(DIRECTIONS)].to_numpy(dtype=float)
        furthest = distances.max(axis=1)
        direction = np.where(furthest > 0, np.array(DIRECTIONS)[distances.argmax(axis=1)], "inside")
        error = abs(np.log((tested[form] / tested["measured"]).to_numpy(dtype=float)))
        steps = tested["steps"].to_numpy(dtype=float)

        def bound(values: Floats, *directions: str) -> float:
            """The value that 90% stay under, both over all steps and over the later half of them."""
            if not (rows := np.isin(direction, directions)).any():
                return 0.0
            late = rows & (steps >= np.median(steps[rows]))
            return max(float(np.quantile(values[part], LEVEL, method="higher")) for part in (rows, late))

        seen = set(direction)
        inside = bound(error, "inside") if "inside" in seen else bound(error, *seen) if seen else UNTESTED
        inside = max(inside, at_least)
        needed = np.sqrt(np.maximum(error**2 - inside**2, 0)) / _stretch(np.maximum(furthest, 1e-9))
        growth = {name: bound(needed, name) for name in DIRECTIONS}
        # Only one size can be held out at each edge, and it may be lucky. So the inner sizes count too.
        for edge in ("larger", "smaller"):
            growth[edge] = max(growth[edge], bound(needed, edge, "between sizes"))
        for name in ("between sizes", "larger", "smaller"):
            growth[name] = max(growth[name], _SIZE_QUIRK / max(tested["params"].nunique(), 1))
        if "between sizes" not in seen and "larger" in seen:
            growth["between sizes"] = max(growth["between sizes"], bound(needed, "larger", "smaller"))
            seen.add("between sizes")
        untested = tuple(name for name in DIRECTIONS if name not in seen)
        growth = {
            name: max(growth[name], inside / 2, UNTESTED if name in untested else 0) for name in DIRECTIONS
        }
        return cls(inside=inside, growth=growth, untested=untested if seen else ("inside", *untested))

    def half_width(self, distances: dict[str, Floats]) -> Floats:
        added = sum((self.growth[name] * _stretch(distances[name])) ** 2 for name in DIRECTIONS)
        return np.minimum(np.sqrt(self.inside**2 + added), 3.0)


def _stretch(doublings: Floats) -> Floats:
    return np.maximum(doublings, np.sqrt(doublings))
