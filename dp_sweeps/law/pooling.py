"""Complete the scattered runs of an adaptive sweep, so that the forms can be fitted as to a full grid.

If a cell tried only one rate, or its best rate was paused, its lowest measured loss is too high. So a
Bayesian linear regression over all runs predicts the missing losses. For run r, the vector of log losses is

    y_r = m_r + Φ_r w + s_r ε_r,    w ~ N(0, I),    ε_r ~ N(0, K).

Φ holds the Jacobian of a parametric mean (the trend plus the cost of a mistuned rate) at its MAP constants,
and the leading eigenfunctions of a Gaussian process over size, noise, rate and steps. s_r ε_r is the run's
own drift. There are only a few hundred weights, so a fit costs time linear in the number of runs.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import product
from operator import itemgetter
from typing import Self

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.special import expit

from dp_sweeps.law import numerics
from dp_sweeps.law.forms import PRIOR, trend
from dp_sweeps.law.numerics import Curve, Floats, Mask, from_z_scores, ratio_axis, robust_map

MAX_RUNS = 4000
ENOUGH_RATES = 3  # to find a cell's best one: it, and one on either side
# The trend's prior, then that of the best log learning rate and of the cost of missing it.
_PRIOR = PRIOR | {
    "best": (0.0, 1.0),
    "best_by_size": (-0.3, 0.4),
    "best_by_steps": (-0.1, 0.2),
    "best_by_noise": (0.0, 0.7),
    "log_curvature": (np.log(0.02), 1.0),
    "curvature_by_noise": (0.0, 0.7),
    "skew": (0.2, 0.3),
}
_CENTRE = list(PRIOR).index("centre")
_EIGENFUNCTIONS = 160
_PROCESS_SCALES = (0.003, 0.006, 0.012, 0.025, 0.05, 0.1)  # candidate standard deviations, in log loss
_DRIFT_SCALES = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.064)
_MOST_POINTS = 600  # The trend is fitted to at most this many losses.
_MOST_RATES = 9  # At most this many rates are filled in for a cell, beside those that it tried.
_NEARLY_BEST = 0.98  # A rate is nearly the best if the best rate's loss is above this share of its own.
_OVERHANG = 1.12  # A curve is extrapolated by this factor, which is half the way between two shared steps.

RunKey = tuple[float, float, float]  # parameters, noise-batch ratio and learning rate


@dataclass(frozen=True)
class Grid:
    """One entry for each run, measured or not, and the steps at which all are compared."""

    params: Floats
    ratio: Floats
    rate: Floats
    steps: Floats

    @cached_property
    def log_axes(self) -> tuple[Floats, Floats, Floats, Floats]:
        """The centred logarithms of size, steps, noise and rate. Each broadcasts to runs × steps."""
        size = np.log(self.params) - np.log(np.unique(self.params)).mean()
        level = np.log(np.maximum(self.ratio / (self.ratio.max() or 1.0), 1e-300))
        rate = np.log(self.rate) - np.median(np.log(np.unique(self.rate)))
        return size[:, None], np.log(self.steps / self.steps[-1]), level[:, None], rate[:, None]

    @cached_property
    def basis(self) -> Floats:
        """The leading scaled eigenfunctions of a product of Matérn kernels, as runs × steps × functions."""
        size, time, _, rate = self.log_axes
        axes = [
            _spectrum(size[:, 0], length=1.5, common=0.4),
            _spectrum(ratio_axis(self.ratio, np.unique(self.ratio)), length=2.5, common=0.3),
            _spectrum(rate[:, 0], length=1.5, common=0.4),
            _spectrum(time, length=2.0, common=0.2),
        ]
        power = reduce(np.multiply.outer, [variance for variance, _ in axes])
        strongest = np.argsort(-power, axis=None, kind="stable")[:_EIGENFUNCTIONS]
        leading = np.unravel_index(strongest, power.shape)
        *by_run, by_step = (values[:, kept] for (_, values), kept in zip(axes, leading, strict=True))
        return np.prod(by_run, axis=0)[:, None] * by_step

    @cached_property
    def drift(self) -> Floats:
        """K: an exponential correlation in log T, plus a little independent noise at each step."""
        time = self.log_axes[1]
        return 0.95 * np.exp(-abs(time[:, None] - time) / 2) + 0.05 * np.eye(len(time))


@dataclass(frozen=True)
class Surface:
    """The fitted regression. `mean` is the posterior's; `features` and `scale` describe the prior."""

    grid: Grid
    mean: Floats  # runs × steps; equal to the measured log loss wherever there is one
    features: Floats  # Φ, as runs × steps × weights
    scale: Floats  # s, for each run
    constants: Floats  # of the parametric mean, as z-scores under their prior

    @classmethod
    def fit(cls, grid: Grid, log_loss: Floats, start: Floats | None = None) -> Self:
        """`log_loss` is runs × steps, with NaN where unknown. `start` is an earlier fit's `constants`."""
        known = np.isfinite(log_loss)
        unit = np.quantile(log_loss[known], 0.1)
        log_loss = log_loss - unit
        constants = _fit_constants(grid, log_loss, start)
        nudged = constants[:, None] + 1e-6 * np.eye(len(constants), len(constants) + 1)
        *at_nudged, expected = _expected(nudged[..., None, None], *grid.log_axes)
        jacobian = np.moveaxis(at_nudged - expected, 0, -1) / 1e-6
        prior_mean = expected - jacobian @ constants
        features = np.concatenate([jacobian, grid.basis], axis=-1)

        # A run far from its best rate is erratic, so it is given a larger drift.
        scale = 1 + _mistuning(constants[:, None, None], *grid.log_axes).mean(axis=1) / 0.03
        rows = known.any(axis=1)
        whiten, predict = _conditioning(grid.drift, known[rows])
        residuals = np.where(known, log_loss - prior_mean, 0)[rows, :, None]
        design = whiten @ features[rows]
        target = (whiten @ residuals)[..., 0]
        for _ in range(2):  # The second pass weighs outliers down, as Student's t with 4 degrees would.
            drift, deviations, weights = _regress(
                design / scale[rows, None, None], target / scale[rows, None]
            )
            used = scale.copy()
            chi_squared = ((target - design @ weights) ** 2).sum(axis=1) / (drift * scale[rows]) ** 2
            scale[rows] *= np.sqrt(np.maximum((4 + chi_squared) / (4 + known[rows].sum(axis=1)), 1))
        mean = prior_mean + features @ weights
        mean[rows] += (predict @ (residuals - (features[rows] @ weights)[..., None]))[..., 0]
        return cls(grid, mean + unit, features * deviations, drift * used, constants)

    def per_model(self, log_loss: Floats) -> "Surface":
        """Refit each measured size alone, as for pretrained models. The others keep the joint fit."""
        grid = self.grid
        mean, scale = self.mean.copy(), self.scale.copy()
        blocks = []
        for size in np.unique(grid.params):
            rows = grid.params == size
            features = self.features[rows]
            if np.isfinite(log_loss[rows]).any():
                alone = Grid(grid.params[rows], grid.ratio[rows], grid.rate[rows], grid.steps)
                own = self.fit(alone, log_loss[rows])
                mean[rows], scale[rows], features = own.mean, own.scale, own.features
            blocks.append(np.zeros((*mean.shape, features.shape[-1])))
            blocks[-1][rows] = features
        return Surface(grid, mean, np.concatenate(blocks, axis=-1), scale, self.constants)


def _spectrum(values: Floats, length: float, common: float) -> tuple[Floats, Floats]:
    """One axis's kernel: its eigenvalues, and its eigenfunctions at `values`, scaled by their roots."""
    nodes, index = np.unique(values, return_inverse=True)
    variance, functions = np.linalg.eigh(numerics.matern(nodes, nodes, length, common))
    variance, functions = np.maximum(variance[-24:], 0), functions[:, -24:]
    return variance, (functions * np.sqrt(variance))[index]


def _mistuning(z: Floats, size: Floats, time: Floats, level: Floats, rate: Floats) -> Floats:
    """The log loss that a rate costs: a parabola near the best rate, steeper above it, and bounded by 1."""
    constants = from_z_scores(_PRIOR, z)
    best, by_size, by_time, by_noise, curvature, curvature_by_noise, skew = constants[len(PRIOR) :]
    noisy = expit((level - constants[_CENTRE]) / 1.5) - 0.3
    off = rate - best - by_size * size - by_time * (time + 1) - by_noise * noisy
    cost = np.exp(curvature + curvature_by_noise * noisy + 2 * skew * np.tanh(off / 2)) * off**2
    return cost / (1 + cost)


def _expected(z: Floats, size: Floats, time: Floats, level: Floats, rate: Floats) -> Floats:
    tuned = trend(from_z_scores(_PRIOR, z)[: len(PRIOR)], size, time, level)
    return np.log(tuned) + _mistuning(z, size, time, level, rate)


def _fit_constants(grid: Grid, log_loss: Floats, start: Floats | None) -> Floats:
    found = np.argwhere(np.isfinite(log_loss))
    runs = len(np.unique(found[:, 0]))
    weight = np.maximum(grid.steps / grid.steps[-1], 1 / 64)[found[:, 1]] ** 0.25
    if len(found) > _MOST_POINTS:  # Favour the points of large, long runs, because they are rare.
        cost = (grid.params[found[:, 0]] * grid.steps[found[:, 1]]) ** 0.3
        kept = np.argsort(np.random.default_rng(0).exponential(size=len(found)) / cost)[:_MOST_POINTS]
        found, weight = found[kept], weight[kept]
    run, knot = found.T
    log_axes = [np.broadcast_to(axis, log_loss.shape)[run, knot] for axis in grid.log_axes]
    weight *= np.sqrt(min(2 * runs, len(found)) / (weight**2).sum())  # a curve is worth about two points

    def errors(z: Floats) -> Floats:
        return _expected(z, *log_axes) - log_loss[run, knot]

    centre = np.arange(len(_PRIOR)) == _CENTRE
    starts = [0.0 * centre, -0.5 * centre] if start is None else [start, -0.25 * centre]
    z = robust_map(errors, weight, starts, first_scale=0.01, least_scale=0.004, max_nfev=25, cutoff=2)
    return np.clip(z, -5.9, 5.9)


def _conditioning(drift: Floats, known: Mask) -> tuple[Floats, Floats]:
    """For each run: L⁻¹ and K·(LLᵀ)⁻¹, where LLᵀ is K at its known steps. The second gives E[ε | known]."""
    patterns, pattern_of = np.unique(known, axis=0, return_inverse=True)
    whiten, predict = np.zeros((2, len(patterns), *drift.shape))
    for number, seen in enumerate(patterns):
        whiten[number][np.ix_(seen, seen)] = np.linalg.inv(np.linalg.cholesky(drift[np.ix_(seen, seen)]))
        predict[number] = drift @ whiten[number].T @ whiten[number]
    return whiten[pattern_of], predict[pattern_of]


def _regress(design: Floats, target: Floats) -> tuple[float, Floats, Floats]:
    """Empirical Bayes: the drift's scale, each weight's prior deviation, and the weights' posterior mean."""
    runs = len(design)
    measured = design.any(axis=-1)
    design, target = design[measured], target[measured]
    gram, moment = design.T @ design, design.T @ target
    # One run's steps are smoothed from shared rows, so the likelihood is tempered to 4 points a run.
    temper = min(1.0, 4 * runs / len(target))

    def solved(process: float, drift: float) -> tuple[float, float, Floats, Floats]:
        deviations = np.where(np.arange(len(gram)) < len(_PRIOR), 1.0, process)
        cholesky = cho_factor(gram + np.diag((drift / deviations) ** 2), check_finite=False)
        weights = cho_solve(cholesky, moment, check_finite=False)
        misfit = (target @ target - moment @ weights) / drift**2 / 2
        log_determinant = np.log(np.diag(cholesky[0]) * deviations / drift).sum()
        log_determinant += len(target) * np.log(drift)
        hyperprior = (np.log(process / 0.015) ** 2 + np.log(drift / 0.005) ** 2) / 2 / 0.7**2
        return temper * (misfit + log_determinant) + hyperprior, drift, deviations, weights

    return min((solved(*scales) for scales in product(_PROCESS_SCALES, _DRIFT_SCALES)), key=itemgetter(0))[1:]


def rates_compared(runs: Sequence[Curve]) -> dict[tuple[float, float], set[float]]:
    """For each measured cell, the rates that reached half of the last step, or diverged before it."""
    last = max(run.steps[-1] for run in runs)
    compared: dict[tuple[float, float], set[float]] = {(run.params, run.ratio): set() for run in runs}
    for run in runs:
        if run.diverged or run.steps[-1] >= last / 2:
            compared[run.params, run.ratio].add(run.learning_rate)
    return compared


def is_scattered(runs: Sequence[Curve]) -> bool:
    """Whether over a quarter of the measured cells compared too few rates."""
    enough = {size: min(ENOUGH_RATES, len(rates)) for size, rates in _rates_by_size(runs).items()}
    thin = [len(rates) < enough[size] for (size, _), rates in rates_compared(runs).items()]
    return bool(np.mean(thin) > 0.25) and len(_settings(runs)) <= MAX_RUNS


@dataclass(frozen=True)
class Pooled:
    """The completed grid: each cell at each learning rate, up to the last step of any run."""

    settings: list[RunKey]
    steps: Floats
    loss: Floats  # settings × steps; NaN after a run has diverged, or is expected to have
    diverged_early: Sequence[Curve]  # runs that diverged before their first row

    @classmethod
    def of(cls, runs: Sequence[Curve], diverged_early: Sequence[Curve] = ()) -> Self:
        lost = {run.setting for run in diverged_early}
        settings = _settings(runs)
        steps = numerics.shared_steps(runs, 3)
        params, ratio, rate = np.array(settings).T
        grid = Grid(params, ratio, rate, steps)
        seeds = defaultdict(list)
        for run in runs:
            seeds[run.setting].append(run)
        measured = np.full((len(settings), len(steps)), np.nan)
        ends = np.full(len(settings), np.inf)
        for row, setting in enumerate(settings):
            if setting in seeds:
                measured[row] = numerics.mean([log_curve(run, steps) for run in seeds[setting]])
                if all(run.diverged for run in seeds[setting]):
                    ends[row] = max(run.steps[-1] for run in seeds[setting])
            elif setting in lost:
                ends[row] = 0
        loss = np.exp(Surface.fit(grid, measured).mean)
        loss[~not_diverged(grid, np.isfinite(measured), ends)] = np.nan
        return cls(settings, steps, loss, diverged_early)

    def runs(self) -> list[Curve]:
        return self._curves(dict(zip(self.settings, self.loss, strict=True)))

    def best_runs(self) -> list[Curve]:
        """One curve for each cell, with the loss of whichever rate is best at each step."""
        return self._curves({(*cell, 1.0): loss for cell, loss in self._best().items()})

    def _curves(self, losses: dict[RunKey, Floats]) -> list[Curve]:
        curves = []
        for setting, loss in losses.items():
            known = np.isfinite(loss)
            if known.any():
                curves.append(Curve(*setting, "0", self.steps[known], loss[known], diverged=not known[-1]))
        return curves

    def tuned(self, runs: Sequence[Curve]) -> list[Curve]:
        """The raw rows of `runs` whose rate is nearly the best, scaled to the estimated loss at the best."""
        best = self._best()
        own = dict(zip(self.settings, self.loss, strict=True))

        def tuned(run: Curve) -> Curve:
            gain = best[run.params, run.ratio] / own[run.setting]
            known = np.isfinite(gain)
            share = np.interp(np.log(run.steps), np.log(self.steps[known]), gain[known])
            near = share > _NEARLY_BEST
            return replace(run, steps=run.steps[near], loss=(run.loss * share)[near])

        return [run for run in map(tuned, runs) if len(run.steps)]

    def _best(self) -> dict[tuple[float, float], Floats]:
        best: dict[tuple[float, float], Floats] = {}
        for (params, ratio, _), loss in zip(self.settings, self.loss, strict=True):
            best[params, ratio] = np.fmin(best.get((params, ratio), loss), loss)
        return best


def log_curve(run: Curve, steps: Floats) -> Floats:
    """The smoothed log loss at each of `steps` that the run covers, and NaN at the others."""
    sloped = not run.diverged and (run.steps > run.steps[-1] / _OVERHANG**1.5).sum() > 1
    last = run.steps[-1] * (_OVERHANG if sloped else 1)
    covered = (steps >= run.steps[0]) & (steps <= last)
    curve = np.full(len(steps), np.nan)
    curve[covered] = np.log(numerics.local_line(run, steps[covered]))
    return curve


def not_diverged(grid: Grid, known: Mask, ends: Floats) -> Mask:
    """Where divergence is neither seen nor expected, as runs × steps.

    `ends` is the step at which each run diverged, or ∞. If a run diverged, those of its cell with a higher
    rate are expected to diverge no later, unless they were seen to go on.
    """
    until = ends.copy()
    for row in np.flatnonzero(np.isfinite(ends)):
        cell = (grid.params == grid.params[row]) & (grid.ratio == grid.ratio[row])
        doomed = cell & (grid.rate > grid.rate[row]) & ~known[:, grid.steps > ends[row]].any(axis=1)
        until[doomed] = np.minimum(until[doomed], ends[row])
    return known | (grid.steps <= until[:, None])


def _rates_by_size(runs: Sequence[Curve]) -> dict[float, set[float]]:
    """The rates worth filling in: a size's own, and any that some size has compared with another."""
    tried = defaultdict(set)
    for run in runs:
        tried[run.params].add(run.learning_rate)
    compared = set().union(*(rates for rates in tried.values() if len(rates) > 1))
    return {size: rates | compared for size, rates in tried.items()}


def _settings(runs: Sequence[Curve]) -> list[RunKey]:
    settings = {run.setting for run in runs}
    ratios = {run.ratio for run in runs}
    for size, rates in _rates_by_size(runs).items():
        some = np.quantile(list(rates), np.linspace(0, 1, min(len(rates), _MOST_RATES)), method="nearest")
        settings |= {(size, ratio, float(rate)) for ratio in ratios for rate in some}
    return sorted(settings)
