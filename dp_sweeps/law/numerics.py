"""The numerical tools that every part of a law uses: interpolation, smoothing and least squares."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import PlainSerializer, PlainValidator
from scipy.ndimage import map_coordinates
from scipy.optimize import least_squares

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]
_LINE_REACH = 1.35  # `local_line` uses the rows within this factor of a step.
_MOST_POINTS = 1200  # A parametric form is fitted to a random sample of at most this many.
_NUDGE = 1e-7  # The step of a finite difference.


def _finite_array(given: Any) -> Floats:
    try:
        array = np.asarray(given, dtype=float)
    except TypeError:
        raise ValueError("expected numbers") from None
    if not array.size or not np.isfinite(array).all():
        raise ValueError("expected finite numbers")
    return array


Array = Annotated[Floats, PlainValidator(_finite_array), PlainSerializer(lambda array: array.tolist())]


def broadcast(*values: ArrayLike) -> tuple[Floats, ...]:
    return tuple(np.broadcast_arrays(*(np.asarray(value, dtype=float) for value in values)))


def ratio_axis(ratio: ArrayLike, levels: Floats) -> Floats:
    """An axis for σ̄ that can hold 0. It is logarithmic above the lowest positive level, and linear below."""
    positive = levels[levels > 0]
    scaled = np.asarray(ratio, dtype=float) / (positive[0] if positive.size else 1.0)
    return np.log(np.maximum(scaled, 1)) + np.minimum(scaled, 1) - 1


def doublings(low: float, high: float, per_doubling: float, most: int = 10_000) -> Floats:
    """A geometric series from `low` to `high`, both included."""
    return np.geomspace(low, high, min(most, 1 + int(np.ceil(per_doubling * np.log2(high / low)))))


def spread_over(values: Sequence[Any], most: int) -> list[Any]:
    """Up to `most` of `values`, evenly spaced, with the first and the last among them."""
    places = np.linspace(0, len(values) - 1, min(len(values), most)).round().astype(int)
    return [values[place] for place in places]


def matern(a: Floats, b: Floats, length: float, common: float) -> Floats:
    """The Matérn-3/2 kernel between each of `a` and each of `b`, plus a constant share `common`."""
    distance = np.sqrt(3) * abs(a[:, None] - b) / length
    return common + (1 - common) * (1 + distance) * np.exp(-distance)


@dataclass(frozen=True)
class Mesh:
    """A table that is interpolated linearly in (log M, log σ̄, log T), and is constant past its edges."""

    params: Floats
    ratios: Floats
    steps: Floats
    values: Floats  # params × ratios × steps

    def __post_init__(self) -> None:
        if self.values.shape != (len(self.params), len(self.ratios), len(self.steps)):
            raise ValueError("a table does not match its axes")

    def at(self, params: ArrayLike, steps: ArrayLike, ratio: ArrayLike) -> Floats:
        places = broadcast(
            _place(np.log(params), np.log(self.params)),
            _place(ratio_axis(ratio, self.ratios), ratio_axis(self.ratios, self.ratios)),
            _place(np.log(steps), np.log(self.steps)),
        )
        found = map_coordinates(self.values, [place.ravel() for place in places], order=1, mode="nearest")
        return np.asarray(found).reshape(places[0].shape)


def _place(value: Floats, nodes: Floats) -> Floats:
    return np.interp(value, nodes, np.arange(len(nodes), dtype=float))


def by_model(sizes: Floats, methods: Sequence[Callable], family: int | None, *point: ArrayLike) -> NDArray:
    """Answer each (M, T, σ̄) with the method of the model of that size.

    Any other size gets the method at the place `family`, or without one the nearest model's answer.
    """
    params, steps, ratio = broadcast(*point)
    nearest = abs(np.log(params[..., None] / sizes)).argmin(-1)
    answers = [method(size, steps, ratio) for size, method in zip(sizes, methods, strict=True)]
    measured = np.take_along_axis(np.stack(answers), np.asarray(nearest)[None], 0)[0]
    if family is None or (is_measured := np.isin(params, sizes)).all():
        return measured
    return np.where(is_measured, measured, methods[family](params, steps, ratio))


@dataclass(frozen=True)
class Curve:
    """One curve as it was measured: finite losses at rising steps."""

    params: float
    ratio: float
    learning_rate: float
    seed: str
    steps: Floats
    loss: Floats
    diverged: bool = False  # the curve stops where it began to diverge
    layers: int | None = None

    @property
    def setting(self) -> tuple[float, float, float]:
        return self.params, self.ratio, self.learning_rate

    def until(self, step: float) -> "Curve":
        end = np.searchsorted(self.steps, step, side="right")
        return replace(self, steps=self.steps[:end], loss=self.loss[:end])


def local_line(run: Curve, steps: Floats) -> Floats:
    """The smoothed loss at `steps`, by local linear regression of log loss on log T.

    Unlike a rolling mean it has no lag at the end of a curve, which is where most plans read it.
    """
    x = np.log(run.steps / run.steps[-1])
    y = np.log(run.loss)
    at = np.log(steps / run.steps[-1])
    reach = np.log(_LINE_REACH)
    # The rows on either side always count, so a sparse curve is interpolated.
    low = np.minimum(np.searchsorted(x, at - reach), np.searchsorted(x, at, side="right") - 1)
    high = np.maximum(np.searchsorted(x, at + reach, side="right"), np.searchsorted(x, at) + 1)
    high = np.minimum(high, len(x))
    sums = np.zeros((4, len(x) + 1))
    np.cumsum([x, y, x * x, x * y], axis=1, out=sums[:, 1:])
    mean_x, mean_y, mean_xx, mean_xy = (sums[:, high] - sums[:, low]) / (high - low)
    slope = (mean_xy - mean_x * mean_y) / (mean_xx - mean_x**2 + 1e-9)
    return np.exp(mean_y + slope * (at - mean_x))


@dataclass(frozen=True)
class Samples:
    """Smoothed losses at shared steps, averaged over seeds. There is a row for each cell and rate."""

    params: Floats
    ratios: Floats
    steps: Floats
    model: Indices  # each row's place in `params`
    level: Indices  # each row's place in `ratios`
    learning_rate: Floats
    loss: Floats  # rows × steps; NaN at a step that the row's runs do not cover

    def best(self) -> Floats:
        """The loss at the best learning rate, as params × ratios × steps. NaN marks a hole."""
        best = np.full((len(self.params), len(self.ratios), len(self.steps)), np.nan)
        np.fmin.at(best, (self.model, self.level), self.loss)
        return best


def shared_steps(runs: Sequence[Curve], per_doubling: float) -> Floats:
    """Steps spaced evenly in log T. A run so short that it would hold none of them adds its last step."""
    steps = doublings(min(run.steps[0] for run in runs), max(run.steps[-1] for run in runs), per_doubling, 64)
    for run in runs:
        if not ((steps >= run.steps[0]) & (steps <= run.steps[-1])).any():
            steps = np.union1d(steps, run.steps[-1:])
    return steps


def sample(runs: Sequence[Curve], steps: Floats, smoother: Callable = local_line) -> Samples:
    seeds = defaultdict(list)
    for run in runs:
        covered = (steps >= run.steps[0]) & (steps <= run.steps[-1])
        loss = np.full(len(steps), np.nan)
        loss[covered] = smoother(run, steps[covered])
        seeds[run.setting].append(loss)
    keys = sorted(seeds)
    sizes, ratios, rates = np.array(keys).T
    params, model = np.unique(sizes, return_inverse=True)
    levels, level = np.unique(ratios, return_inverse=True)
    return Samples(params, levels, steps, model, level, rates, np.array([mean(seeds[key]) for key in keys]))


def mean(rows: Sequence[Floats]) -> Floats:
    """The mean of the rows that have a value, column by column."""
    with np.errstate(invalid="ignore"):
        return np.nansum(rows, axis=0) / np.isfinite(rows).sum(axis=0)


@dataclass(frozen=True)
class Points:
    """The measured entries of `Samples.best` as flat arrays, to which a parametric form is fitted."""

    params: Floats
    ratio: Floats
    steps: Floats
    loss: Floats
    weight: Floats  # Late steps count for more, because they average more rows and most plans end there.

    @classmethod
    def of(cls, samples: Samples) -> "Points":
        best = samples.best()
        found = np.argwhere(np.isfinite(best))
        if len(found) > _MOST_POINTS:
            found = found[np.random.default_rng(0).choice(len(found), _MOST_POINTS, replace=False)]
        model, level, knot = found.T
        steps = samples.steps[knot]
        weight = np.maximum(steps / steps.max(), 1 / 64) ** 0.25
        return cls(samples.params[model], samples.ratios[level], steps, best[model, level, knot], weight)


def solve(residuals: Callable[[Floats], Floats], start: Floats, **options: Any) -> tuple[float, Floats]:
    """Solve a non-linear least-squares problem from `start`. Return the cost and the constants.

    `residuals` maps constants × trials × 1 to trials × points, so one call gives the whole Jacobian by
    finite differences. A backtest solves hundreds of small problems, where calls cost more than arithmetic.
    """
    nudges = _NUDGE * np.eye(len(start), len(start) + 1)

    def jacobian(constants: Floats) -> Floats:
        trials = residuals((constants[:, None] + nudges)[..., None])
        return (trials[:-1] - trials[-1]).T / _NUDGE

    with np.errstate(all="ignore"):  # a thin sweep leaves some constants without effect
        fit = least_squares(lambda x: residuals(x[:, None, None])[0], start, jacobian, ftol=1e-5, **options)
    return fit.cost, fit.x


def from_z_scores(prior: Mapping[str, tuple[float, float]], z: Floats) -> Floats:
    """The constants that lie `z` standard deviations from their prior means, or 6 at most."""
    mean, deviation = np.array(list(prior.values())).T
    return (mean + deviation * np.clip(z.T, -6, 6)).T


def robust_map(
    errors: Callable[[Floats], Floats],
    weight: Floats,
    starts: Iterable[Floats],
    *,
    first_scale: float,
    least_scale: float,
    max_nfev: int,
    cutoff: float = 3,
    rounds: int = 1,
) -> Floats:
    """A robust MAP estimate, as z-scores under the prior. It minimises ‖weight · errors(z) / s‖² + ‖z‖².

    The scale s begins at `first_scale`. Each round sets it to the errors' root mean square, so that an
    erratic sweep leans more on the prior, and gives Cauchy weights to errors beyond `cutoff` × s.
    """

    def solved(start: Floats, by: Floats) -> tuple[float, Floats]:
        return solve(
            lambda z: np.hstack([by * errors(z), z[..., 0].T]), start, method="lm", max_nfev=max_nfev
        )

    z = min((solved(start, weight / first_scale) for start in starts), key=itemgetter(0))[1]
    for _ in range(rounds):
        error = errors(z[:, None])
        scale = max(np.sqrt(np.average(error**2, weights=weight**2)), least_scale)
        z = solved(z, weight / scale / np.sqrt(1 + (error / (cutoff * scale)) ** 2))[1]
    return z
