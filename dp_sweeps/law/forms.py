"""The three forms of the loss that can be fitted to a sweep's main grid: ours, and the paper's two."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from operator import itemgetter
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field
from scipy.optimize import isotonic_regression, nnls
from scipy.special import expit, log_expit

from dp_sweeps.law import numerics
from dp_sweeps.law.numerics import Array, Curve, Floats, Mesh, Points, Samples, by_model, robust_map
from dp_sweeps.spec import Settings

# The mean and standard deviation of the normal prior of each constant of `trend`. A sweep has too few sizes
# to settle α, so its prior is narrow. Otherwise the fit would mistake each size's quirks for curvature.
PRIOR = {
    "log_floor": (-0.3, 1.0),
    "log_size_scale": (-2.0, 2.0),
    "log_alpha": (np.log(0.25), 0.15),
    "log_steps_scale": (-2.0, 2.0),
    "log_beta": (np.log(0.28), 0.7),
    "steps_scale_by_size": (0.0, 0.5),
    "log_ceiling": (0.5, 1.0),
    "ceiling_by_size": (0.0, 0.02),
    "ceiling_by_steps": (0.0, 0.05),
    "centre": (0.0, 6.0),
    "centre_by_size": (0.0, 0.3),
    "centre_by_steps": (0.0, 0.5),
    "log_width": (0.0, 0.7),
    "log_gamma": (0.0, 0.7),
}

# The same for `depth_cost`, which is fitted only if the models differ in depth.
DEPTH_PRIOR = {
    "depth_cost": (0.0, 0.03),
    "depth_cost_by_steps": (0.0, 0.01),
    "depth_cost_by_noise": (0.0, 0.02),
}


def depth_cost(constants: Floats, time: Floats, level: Floats) -> Floats:
    """The slope of log loss against log depth. The constants are `PRIOR`'s, then `DEPTH_PRIOR`'s."""
    cost, by_time, by_noise = constants[len(PRIOR) :]
    return cost + by_time * time + by_noise * expit(level - constants[list(PRIOR).index("centre")])


def trend(constants: Floats, size: Floats, time: Floats, level: Floats) -> Floats:
    """A power law without noise, which a sigmoid blends into a ceiling under heavy noise.

    `size`, `time` and `level` are log M, log T and log σ̄, from the middle size, last step and heaviest noise.
    """
    floor, size_scale, alpha, steps_scale, beta, kappa, top, top_size, top_time, *sigmoid = constants
    centre, centre_size, centre_time, width, gamma = sigmoid
    small = np.exp(-np.exp(alpha) * size)
    short = np.exp(steps_scale - np.exp(beta) * time)
    noiseless = np.exp(floor) + np.exp(size_scale) * small + short * np.maximum(1 + kappa * (1 - small), 0)
    ceiling = np.exp(top + top_size * size + top_time * time)
    past_centre = (level - centre - centre_size * size - centre_time * time) / np.exp(width)
    return noiseless + (ceiling - noiseless) * np.exp(np.exp(gamma) * log_expit(past_centre))


_BEYOND = 64  # Predictions stop changing at this factor past the measured range.


class Kriged(Settings):
    """Our own form: L = trend × exp(correction).

    The trend blends a noiseless loss E + A/M^α + (B − K/M^α)/T^β with a ceiling, the loss of a model that
    learns nothing, by a sigmoid in log σ̄ whose centre moves with M and T. Where the models differ in depth,
    it also has a power of the depth. The correction is a Gaussian process over (log M, log σ̄) at each step,
    fitted to the trend's residuals.
    """

    name: Literal["kriged"] = "kriged"
    params: Array
    ratios: Array
    steps: Array
    loss_unit: float
    constants: dict[str, float]
    kernel: Array  # the length in log M, the length in log σ̄, and the share of variance common to all sizes
    weights: Array  # params × ratios × steps
    layers: Array | None = None  # of each size, if they differ

    @classmethod
    def fit(cls, runs: Sequence[Curve]) -> Self:
        samples = numerics.sample(runs, numerics.shared_steps(runs, 3))
        depths = {run.params: run.layers for run in runs}
        layers = np.array([depths[size] for size in samples.params]) if len({*depths.values()}) > 1 else None
        prior = PRIOR if layers is None else PRIOR | DEPTH_PRIOR
        unit, constants = _fit_trend(samples, layers, prior)
        axes = samples.params[:, None, None], samples.steps, samples.ratios[:, None]
        residuals = np.log(samples.best() / unit / _trend(constants, samples, layers, *axes))
        kernel, weights = _krige(samples, residuals)
        return cls(
            params=samples.params,
            ratios=samples.ratios,
            steps=samples.steps,
            loss_unit=unit,
            constants=dict(zip(prior, constants, strict=True)),
            kernel=kernel,
            weights=weights,
            layers=layers,
        )

    def loss(self, params: ArrayLike, steps: ArrayLike, ratio: ArrayLike) -> Floats:
        """The loss of a model that is as deep as the measured models of about its size."""
        return np.exp(self._mesh.at(params, steps, ratio))

    def depth_factor(self, layers: ArrayLike, params: Floats, steps: Floats, ratio: Floats) -> Floats:
        """The factor by which `loss` changes if the model has that many layers instead."""
        assert self.layers is not None
        deeper = np.log(layers) - _log_depth(self, self.layers, params)
        return np.exp(deeper * depth_cost(self._constants, *_place(self, params, steps, ratio)[1:]))

    @property
    def _constants(self) -> Floats:
        return np.array([self.constants[name] for name in PRIOR | DEPTH_PRIOR if name in self.constants])

    @cached_property
    def _mesh(self) -> Mesh:
        """The form tabulated finely, so that it can be made to fall in T and rise in σ̄ everywhere."""
        positive = self.ratios[self.ratios > 0] if self.ratios.any() else np.ones(1)
        params, steps = _finer(self.params), _finer(self.steps)
        if self.layers is not None:  # The depth has a corner at each measured size.
            params = np.union1d(params, self.params)
        ratios = np.concatenate([[0], _finer(positive)])
        by_size, by_level = _kernels(self, self.kernel, params, ratios)
        at_knots = np.einsum("mi,rj,ijk->mrk", by_size, by_level, self.weights, optimize=True)
        spread = [np.interp(np.log(steps), np.log(self.steps), knot) for knot in np.eye(len(self.steps))]
        smooth = _trend(self._constants, self, self.layers, params[:, None, None], steps, ratios[:, None])
        table = np.log(self.loss_unit * smooth) + at_knots @ np.array(spread)
        table = _rising(-_rising(-table, 2, steps, self.steps), 1, ratios, self.ratios)
        return Mesh(params, ratios, steps, table)


def _finer(nodes: Floats) -> Floats:
    return numerics.doublings(nodes[0] / _BEYOND, nodes[-1] * _BEYOND, per_doubling=4, most=160)


def _rising(table: Floats, axis: int, nodes: Floats, measured: Floats) -> Floats:
    """Make `table` non-decreasing along an axis whose coordinates are `nodes`.

    Within the `measured` range, average its upper and lower monotone envelopes. Outside it, clamp the
    extrapolated values, so that they never move a measured one.
    """
    lines = np.moveaxis(table, axis, 0).copy()
    first, last = np.searchsorted(nodes, measured[[0, -1]])
    inside = lines[first : last + 1]
    inside[:] = (np.maximum.accumulate(inside) + np.minimum.accumulate(inside[::-1])[::-1]) / 2
    lines[last:] = np.maximum.accumulate(lines[last:])
    lines[first::-1] = np.minimum.accumulate(lines[first::-1])
    return np.moveaxis(lines, 0, axis)


def _place(grid: Samples | Kriged, params: Floats, steps: Floats, ratio: Floats) -> tuple[Floats, ...]:
    """The `size`, `time` and `level` that `trend` takes."""
    size = np.log(params) - np.log(grid.params).mean()
    return size, np.log(steps / grid.steps[-1]), np.log(np.maximum(ratio / (grid.ratios[-1] or 1.0), 1e-300))


def _log_depth(grid: Samples | Kriged, layers: Floats, params: Floats) -> Floats:
    return np.interp(np.log(params), np.log(grid.params), np.log(layers))


def _trend(constants: Floats, grid: Samples | Kriged, layers: Floats | None, *point: Floats) -> Floats:
    size, time, level = _place(grid, *point)
    smooth = trend(constants[: len(PRIOR)], size, time, level)
    if layers is None:
        return smooth
    depth = _log_depth(grid, layers, point[0]) - np.log(layers).mean()
    return smooth * np.exp(depth * depth_cost(constants, time, level))


def _fit_trend(
    samples: Samples, layers: Floats | None, prior: dict[str, tuple[float, float]]
) -> tuple[float, Floats]:
    """The unit of loss, and the trend's constants."""
    points = Points.of(samples)
    place = samples, layers, points.params, points.steps, points.ratio
    unit = float(np.quantile(points.loss, 0.1))
    # The errors along one curve are correlated, so a curve weighs as much as two independent points.
    cells = len(set(zip(samples.model, samples.level, strict=True)))
    weight = points.weight * np.sqrt(2 * cells / (points.weight**2).sum())

    def errors(z: Floats) -> Floats:
        return np.log(_trend(numerics.from_z_scores(prior, z), *place) * unit / points.loss)

    starts = [shift * np.array([name == "centre" for name in prior]) for shift in (0, -0.5)]
    z = robust_map(errors, weight, starts, first_scale=0.005, least_scale=0.001, max_nfev=60, rounds=2)
    return unit, numerics.from_z_scores(prior, z)


def _kernels(grid: Samples | Kriged, kernel: Floats, params: Floats, ratios: Floats) -> tuple[Floats, Floats]:
    """Covariances with the measured sizes, and with the measured noise levels."""
    size_length, level_length, common = kernel
    sizes = np.log(grid.params)
    levels = numerics.ratio_axis(grid.ratios, grid.ratios)
    # A model outside the measured sizes keeps the nearest one's correction, which beats the bare trend.
    by_size = numerics.matern(np.clip(np.log(params), sizes[0], sizes[-1]), sizes, size_length, common)
    return by_size, numerics.matern(numerics.ratio_axis(ratios, grid.ratios), levels, level_length, 0.2)


def _krige(samples: Samples, residuals: Floats) -> tuple[Floats, Floats]:
    """Choose the kernel K from a small family by marginal likelihood. Return it, and K⁻¹ · residuals."""
    residuals = residuals.reshape(-1, len(samples.steps))
    patterns, pattern_of = np.unique(np.isfinite(residuals), axis=1, return_inverse=True)
    groups = [(known, pattern_of == number) for number, known in enumerate(patterns.T) if known.any()]

    def covariance(kernel: Floats, known: Floats) -> Floats:
        model, level = np.unravel_index(np.flatnonzero(known), (len(samples.params), len(samples.ratios)))
        by_size, by_level = _kernels(samples, kernel[:3], samples.params, samples.ratios)
        return by_size[np.ix_(model, model)] * by_level[np.ix_(level, level)] + kernel[3] * np.eye(len(model))

    known, knots = max(groups, key=lambda group: group[0].sum() * group[1].sum())
    known = known & (np.cumsum(known) <= 300)  # These cells are enough to choose by, and cost is cubic.

    def negative_log_likelihood(kernel: Floats) -> float:
        cholesky = np.linalg.cholesky(covariance(kernel, known))
        whitened = np.linalg.solve(cholesky, residuals[np.ix_(known, knots)])
        return float(np.log((whitened**2).mean(axis=0) + 1e-12).mean() + 2 * np.log(np.diag(cholesky)).mean())

    family = product((0.4, 1.0, 2.5), (1.5, 4.0), (0.2, 0.6), (0.01, 0.05, 0.25, 1.0))
    kernel = min(map(np.array, family), key=negative_log_likelihood)
    weights = np.zeros_like(residuals)
    for known, knots in groups:
        block = np.ix_(known, knots)
        weights[block] = np.linalg.solve(covariance(kernel, known), residuals[block])
    return kernel[:3], weights.reshape(len(samples.params), len(samples.ratios), -1)


_SHAPE = ("alpha", "beta", "gamma", "alpha2", "centre", "width")
_SCALES = ("E", "A", "B", "C")
_STARTS = 96  # The parametric fit tries this many random starting points,
_REFINED = 2  # and refines this many of the best.
_HUBER = 0.01  # in log loss


class Parametric(Settings):
    """The parametric form of arXiv 2501.18914, with the sigmoid's two constants fitted as well.

    L = E + A/m^α + B/t^β + C·s^γ/m^α₂, with s = sigmoid((ln σ̄ − centre) / width).
    m and t are parameters and steps in units of the largest measured. The paper counts examples in place
    of steps, which at one batch size only rescales B.
    """

    name: Literal["parametric"] = "parametric"
    params_unit: float
    steps_unit: float
    E: float
    A: float
    B: float
    C: float
    alpha: float
    beta: float
    gamma: float
    alpha2: float
    centre: float
    width: float

    @classmethod
    def fit(cls, runs: Sequence[Curve]) -> Self:
        points = Points.of(numerics.sample(runs, numerics.shared_steps(runs, 2)))
        units = {"params_unit": points.params.max(), "steps_unit": points.steps.max()}
        place = points.params / points.params.max(), points.steps / points.steps.max(), points.ratio
        noisy = np.log(points.ratio[points.ratio > 0]) if points.ratio.any() else np.zeros(1)
        low = np.array([0.02, 0.02, 0.2, -0.5, noisy.min() - 2, 0.2, 0, 0, 0, 0])
        high = np.array([1.5, 1.5, 5, 0.5, noisy.max() + 4, 5, *[np.inf] * 4])

        def residuals(constants: Floats) -> Floats:
            loss = (constants[6:] * _terms(constants[:6], *place)).sum(axis=0)
            return points.weight * np.log(np.maximum(loss, 1e-12) / points.loss)

        def with_best_scales(shape: Floats) -> tuple[float, Floats]:
            """The scales enter linearly. The small ridge is for terms that a thin sweep cannot tell apart."""
            terms = np.vstack([(_terms(shape, *place) * points.weight / points.loss).T, 1e-5 * np.eye(4)])
            scales, error = nnls(terms, np.concatenate([points.weight, np.zeros(4)]))
            return error, np.concatenate([shape, scales + 1e-3])

        likely = [0.05, 0.05, 0.5, -0.15, noisy.min(), 0.4], [0.8, 0.8, 2, 0.15, noisy.max() + 1, 2.5]
        shapes = np.random.default_rng(0).uniform(*likely, (_STARTS, len(_SHAPE)))
        starts = sorted(map(with_best_scales, shapes), key=itemgetter(0))[:_REFINED]
        options = {"bounds": (low, high), "loss": "huber", "f_scale": _HUBER, "max_nfev": 60}
        best = min((numerics.solve(residuals, start, **options) for _, start in starts), key=itemgetter(0))[1]
        return cls(**units, **dict(zip(_SHAPE + _SCALES, best, strict=True)))

    def loss(self, params: ArrayLike, steps: ArrayLike, ratio: ArrayLike) -> Floats:
        params, steps, ratio = numerics.broadcast(params, steps, ratio)
        place = params / self.params_unit, steps / self.steps_unit, ratio
        terms = _terms(np.array([getattr(self, name) for name in _SHAPE]), *place)
        return np.tensordot([getattr(self, name) for name in _SCALES], terms, 1)


def _terms(shape: Floats, params: Floats, steps: Floats, ratio: Floats) -> Floats:
    alpha, beta, gamma, alpha2, centre, width = shape
    size = np.log(params)
    penalty = gamma * log_expit((np.log(np.maximum(ratio, 1e-300)) - centre) / width) - alpha2 * size
    return np.exp([np.zeros_like(penalty), -alpha * size, -beta * np.log(steps), penalty])


_ROLLING_ROWS = 10
_TAIL_EXPONENTS = np.geomspace(0.02, 2, 100)
_STEPS_BEYOND = 256


class SemiParametric(Settings):
    """The semi-parametric form of arXiv 2501.18914: smooth, make monotone, interpolate, and extend in T.

    The paper gives no answer outside the measured M and σ̄. Here the outermost segment goes on for a
    factor of 8, so that the backtest can compare all forms on the same points.
    """

    name: Literal["semi-parametric"] = "semi-parametric"
    params: Array
    ratios: Array
    steps: Array
    log_loss: Array

    @classmethod
    def fit(cls, runs: Sequence[Curve]) -> Self:
        samples = numerics.sample(runs, numerics.shared_steps(runs, 6), _falling_mean)
        loss = samples.loss.copy()
        for key in set(zip(samples.model, samples.learning_rate, strict=True)):
            rows = (samples.model == key[0]) & (samples.learning_rate == key[1])
            loss[rows] = _monotone(loss[rows], axis=0, increasing=True)
        best = replace(samples, loss=loss).best()

        first, last = samples.steps[[0, -1]]
        later = numerics.doublings(last, last * _STEPS_BEYOND, 3)[1:]
        steps = np.concatenate([[first / 8], samples.steps, later])
        table = np.log([[_extended(samples.steps, curve, steps) for curve in model] for model in best])
        table = _filled(table, np.log(samples.params), numerics.ratio_axis(samples.ratios, samples.ratios))
        # Tails and filled holes were made one by one, and may cross.
        table = _monotone(_monotone(table, axis=2, increasing=False), axis=1, increasing=True)
        params, ratios = samples.params, samples.ratios
        if len(params) > 1:
            below = _continued(table[1], table[0], params[1] / params[0])
            above = _continued(table[-2], table[-1], params[-1] / params[-2])
            table = np.concatenate([[below], table, [above]])
            params = np.concatenate([params[:1] / 8, params, params[-1:] * 8])
        if np.count_nonzero(ratios) > 1:
            above = _continued(table[:, -2], table[:, -1], ratios[-1] / ratios[-2])
            table = np.concatenate([table, above[:, None]], 1)
            ratios = np.append(ratios, ratios[-1] * 8)
        table = np.maximum.accumulate(np.minimum.accumulate(table, axis=2), axis=1)
        return cls(params=params, ratios=ratios, steps=steps, log_loss=table.round(6))

    def loss(self, params: ArrayLike, steps: ArrayLike, ratio: ArrayLike) -> Floats:
        return np.exp(Mesh(self.params, self.ratios, self.steps, self.log_loss).at(params, steps, ratio))


def _falling_mean(run: Curve, steps: Floats) -> Floats:
    """A centred rolling mean, then isotonic regression in T.

    The window spans 10 rows, as in the paper, but no more than a tenth of the rows so far on either side:
    a curve of 40 rows bends too much within 10 of them.
    """
    rows = np.arange(len(run.loss))
    width = np.minimum(_ROLLING_ROWS, 2 * (rows // 10) + 1)
    low = np.minimum(rows - width // 2, len(rows) - width)
    sums = np.concatenate([[0], np.cumsum(run.loss)])
    mean = (sums[low + width] - sums[low]) / width
    if width[-1] > 1:  # The last rows all share one window, so they follow a line through it.
        last = rows[low[-1] :]
        shared = low + width == len(rows)
        mean[shared] = np.polyval(np.polyfit(last - last[0], run.loss[last], 1), rows[shared] - last[0])
    falling = isotonic_regression(mean.clip(run.loss.min()), increasing=False).x
    return np.interp(np.log(steps), np.log(run.steps), falling)


def _monotone(values: Floats, axis: int, increasing: bool) -> Floats:
    """Isotonic regression along one axis, around any NaN."""
    result = values.copy()
    lines = np.moveaxis(result, axis, -1)
    in_order = (np.diff(lines) * (1 if increasing else -1) >= 0).all(axis=-1)
    for index in np.argwhere(~in_order):
        line = lines[tuple(index)]
        known = np.isfinite(line)
        if known.any():
            line[known] = isotonic_regression(line[known], increasing=increasing).x
    return result


def _extended(measured: Floats, loss: Floats, steps: Floats) -> Floats:
    """One curve at `steps`. Past its end it follows L = E + A/T^α, fitted to its last seven eighths."""
    known = np.isfinite(loss)
    if not known.any():
        return np.full(len(steps), np.nan)
    measured, loss = measured[known], loss[known]
    curve = np.interp(np.log(steps), np.log(measured), loss)
    if len(loss) > 1:
        slope = min(0, np.log(loss[1] / loss[0]) / np.log(measured[1] / measured[0]))
        curve *= np.minimum(steps / measured[0], 1) ** max(slope, -0.3)
    tail = measured >= measured[-1] / 8
    if tail.sum() >= 3:
        # These steps are evenly spaced in log T. The weights imitate the paper, whose rows are even in T.
        weight = measured[tail] / measured[tail].sum()
        powers = (measured[tail] / measured[-1]) ** -_TAIL_EXPONENTS[:, None]
        x = powers - (powers @ weight)[:, None]
        y = loss[tail] - loss[tail] @ weight
        scale = np.clip((x * y) @ weight / ((x * x) @ weight), 0, 0.99 * loss[-1])  # keeps E above 0
        best = np.argmin((y - scale[:, None] * x) ** 2 @ weight)
        curve += scale[best] * (np.maximum(steps / measured[-1], 1) ** -_TAIL_EXPONENTS[best] - 1)
    return curve


def _filled(table: Floats, log_params: Floats, levels: Floats) -> Floats:
    """Fill each hole from the nearest model that has that level, shifted by how the two differ nearby."""
    known = np.isfinite(table[:, :, 0])
    filled = table.copy()
    for model, level in np.argwhere(~known):
        donors = np.flatnonzero(known[:, level])
        donor = donors[np.argmin(abs(log_params[donors] - log_params[model]))]
        shared = known[model] & known[donor]
        base = table[donor] if shared.any() else np.zeros_like(table[donor])
        used = shared if shared.any() else known[model]
        gaps = (table[model] - base)[used].T
        filled[model, level] = base[level] + [np.interp(levels[level], levels[used], gap) for gap in gaps]
    return filled


def _continued(inner: Floats, edge: Floats, factor_between: float) -> Floats:
    """Extrapolate a factor of 8 past `edge`. Neighbours count as at least 1.5 apart, to damp chance."""
    return edge + (edge - inner) * np.log(8) / np.log(max(factor_between, 1.5))


Form = Kriged | SemiParametric | Parametric
FORMS: dict[str, type[Form]] = {"kriged": Kriged, "semi-parametric": SemiParametric, "parametric": Parametric}


class PerModelForms(Settings):
    """The form of each pretrained model. The sizes of one family share a form, and other models do not."""

    params: Array
    forms: tuple[Annotated[Form, Field(discriminator="name")], ...]
    family: int | None = None  # the place of a form that spans sizes, if there is just one such family

    @property
    def name(self) -> str:
        return self.forms[0].name

    def loss(self, params: ArrayLike, steps: ArrayLike, ratio: ArrayLike) -> Floats:
        return by_model(self.params, [form.loss for form in self.forms], self.family, params, steps, ratio)


def loss_at_depth(form: Form | PerModelForms, layers: ArrayLike | None, *point: Floats) -> Floats:
    """The loss of a model with that many layers. A form that knows nothing of depth ignores `layers`."""
    loss = form.loss(*point)
    if layers is None or not isinstance(form, Kriged) or form.layers is None:
        return loss
    return loss * form.depth_factor(layers, *point)
