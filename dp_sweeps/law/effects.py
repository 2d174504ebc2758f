"""How the batch size, the bands and the optimizer move a law's loss and best rate, from a few probe runs.

The main grid gives L₀ at one batch size B₀, number of bands K₀ and optimizer. Elsewhere,

    log L = log L₀(M, T, σ̄ · (f_K / f_K₀)^γ · e^s) + a · ((u + B₀/B)^p − (u + 1)^p)
            + b · log(B/B₀) + d · n · log(K/K₀) + c.

f_K is the error of the noise's running sums under K bands, as a share of that under one. u is the energy of
the added noise over that of the sampling noise at B₀, so the batch size stops mattering under heavy noise.
n is the added noise's share of one step's noise. s and c belong to the optimizer. a, u and c also follow
log M and log T, and γ follows log T, since an optimizer forgets old noise where a running sum does not.

The planner would pick any setting that this formula overrates, so the formula does not extrapolate. A batch
larger than any probe's gains nothing more, and the slopes in M and T stop where the probes do.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import ndtri

from dp_sweeps.law import numerics
from dp_sweeps.law.backtest import LEVEL, UNTESTED, Score
from dp_sweeps.law.numerics import Array, Curve, Floats, from_z_scores, robust_map, sample, shared_steps
from dp_sweeps.law.rates import vertices
from dp_sweeps.law.tidy import Variation
from dp_sweeps.privacy.bands import best_error_factor
from dp_sweeps.spec import Settings
from dp_sweeps.spec.run import OptimizerSpec

# The mean and standard deviation of each constant's normal prior.
_PRIOR = {
    "log_gamma": (0.0, 0.3),
    "a": (0.0, 0.2),
    "log_a_by_size": (0.0, 0.3),
    "log_a_by_steps": (0.0, 0.4),
    "log_u": (0.7, 1.5),
    "log_u_by_size": (0.0, 0.5),
    "log_u_by_steps": (0.0, 0.5),
    "log_p": (np.log(0.4), 0.5),
    "b": (0.0, 0.003),
    "d": (0.0, 0.01),
    "gamma_by_steps": (0.0, 0.3),
    "log_a_curvature": (0.0, 0.15),
}
_OPTIMIZER_PRIOR = {"s": (0.0, 0.4), "c": (0.0, 0.05), "c_by_size": (0.0, 0.01), "c_by_steps": (0.0, 0.02)}
# The same for the slopes of the best log rate. Adam divides by each step's whole noise, which bands do not
# lower, so the rate should rise about as far as they lower the error.
_RATE_PRIOR = [(1.0, 0.7), (0.0, 1.0), (0.0, 0.3), (0.0, 0.1)]
_OPTIMIZER_RATE_PRIOR = [(0.0, 1.0), (0.0, 0.5)]
_RATE_ERROR = 0.4  # of one cell's best log rate
_MOST_FOLDS = 16
_LEAST_ERROR = 0.002  # of one cell's log loss

MainGrid = Callable[[Floats, Floats, Floats], Floats]  # The main grid's loss or best rate at (M, T, σ̄).


class RunPoint(NamedTuple):
    """The settings of the runs to predict. All the arrays have the same shape."""

    params: Floats
    steps: Floats
    ratio: Floats
    batch_size: Floats
    bands: Floats
    optimizer: Floats  # its place in `Effects.optimizers`
    trained: Floats  # the parameters that get noise


class Effects(Settings):
    batch_size: int  # the main grid's, as are `bands` and the first of `optimizers`
    bands: int
    optimizers: tuple[OptimizerSpec, ...]
    batch_sizes: tuple[int, int]  # the range that was measured
    bands_ranges: tuple[tuple[int, int], ...]  # the range that was measured with each optimizer
    trained: tuple[float, float]  # the range of the probes' trained parameters
    steps: tuple[float, float]  # the range of the probes' steps
    constants: Array
    deviations: Array  # each row is one standard deviation of the constants' posterior, in its own direction
    rate_slopes: Array
    spread: float  # 90% of the held-out probes had an error in log loss below this.
    score: Score | None  # on held-out probes

    @classmethod
    def fit(
        cls,
        main: Variation,
        probes: Mapping[Variation, Sequence[Curve]],
        loss: MainGrid,
        rate: MainGrid,
        trained: Callable[[Floats], Floats],
    ) -> Self:
        variations = [main, *probes]
        optimizers = tuple(dict.fromkeys(each.optimizer for each in variations))
        table = pd.concat(
            _cells(each, runs, optimizers.index(each.optimizer)) for each, runs in probes.items()
        )
        table = table.assign(trained=trained(table["params"].to_numpy())).reset_index(drop=True)
        bands = [[each.bands for each in variations if each.optimizer == one] for one in optimizers]
        sizes = [each.batch_size for each in variations]
        blank = cls(
            batch_size=main.batch_size,
            bands=main.bands,
            optimizers=optimizers,
            batch_sizes=(min(sizes), max(sizes)),
            bands_ranges=tuple((min(own), max(own)) for own in bands),
            trained=(table["trained"].min(), table["trained"].max()),
            steps=(table["steps"].min(), table["steps"].max()),
            constants=np.zeros(1),
            deviations=np.zeros(1),
            rate_slopes=np.zeros(1),
            spread=UNTESTED,
            score=None,
        )
        fitted = blank._with_constants(table, loss)._with_rate_slopes(table, rate)
        cell = table.groupby(["params", "ratio", "batch_size", "bands", "optimizer"]).ngroup()
        if cell.nunique() < 2:
            return fitted
        folds = []
        for number in numerics.spread_over(range(cell.nunique()), _MOST_FOLDS):
            kept, held_out = table[cell != number], table[cell == number]
            predicted = blank._with_constants(kept, loss).loss(_point(held_out), loss)
            folds.append(held_out.assign(predicted=predicted))
        tested = pd.concat(folds)
        spread = np.quantile(abs(np.log(tested["predicted"] / tested["measured"])), LEVEL, method="higher")
        return fitted.changed(spread=float(spread), score=Score.of(tested, "predicted"))

    def equivalent_ratio(self, point: RunPoint) -> Floats:
        """The noise-batch ratio that does as much harm with the main grid's bands and optimizer."""
        constant = self._named
        shift = self._of_optimizer(point)[0]
        gamma = np.exp(constant["log_gamma"] + constant["gamma_by_steps"] * self._slopes(point)[1])
        main_error = _error_factor(np.full_like(point.steps, self.bands), point.steps)
        bands_gain = np.log(main_error / _error_factor(point.bands, point.steps))
        return point.ratio * np.exp(shift - gamma * bands_gain)

    def loss(self, point: RunPoint, main: MainGrid) -> Floats:
        point = self._capped(point)
        size, time = self._slopes(point)
        _, c, by_size, by_steps = self._of_optimizer(point)
        terms = self._batch_term(point) + c + by_size * size + by_steps * time
        terms = terms + self._named["d"] * _rate_boost(point)[0] * np.log(point.bands / self.bands)
        return main(point.params, point.steps, self.equivalent_ratio(point)) * np.exp(terms)

    def learning_rate(self, point: RunPoint, main: MainGrid) -> Floats:
        rate = main(point.params, point.steps, self.equivalent_ratio(point))
        return rate * np.exp(self._rate_features(point) @ self.rate_slopes)

    def half_width(self, point: RunPoint, main: MainGrid) -> Floats:
        """How much the interval widens in log loss, for the probes' errors and the constants' variance."""
        loss = self.loss(point, main)
        nudged = (self.changed(constants=self.constants + row) for row in self.deviations)
        variance = sum(np.log(each.loss(point, main) / loss) ** 2 for each in nudged)
        doublings = abs(np.log2(point.batch_size / self.batch_size)) + abs(np.log2(point.bands / self.bands))
        share = np.minimum(doublings + point.optimizer, 1)
        # A batch above the probes' is predicted to gain nothing, but it may gain what the formula gives.
        ungained = self._batch_term(point) - self._batch_term(self._capped(point))
        return np.sqrt((self.spread * share) ** 2 + ndtri((1 + LEVEL) / 2) ** 2 * variance + ungained**2)

    @property
    def reason(self) -> str:
        """Why `half_width` widens an interval."""
        varied = "varied the batch size, bands or optimizer"
        if self.score is None:
            return f"It assumes ±{UNTESTED:.0%}, since too few runs {varied} to test the law there."
        return f"It is wider because only a few runs {varied}."

    @property
    def _named(self) -> dict[str, Any]:
        return dict(zip(_PRIOR, self.constants, strict=False))

    def _batch_term(self, point: RunPoint) -> Floats:
        constant = self._named
        size, time = self._slopes(point)
        u = self._noise_energy(point)
        p = np.exp(constant["log_p"])
        rise = (u + self.batch_size / point.batch_size) ** p - (u + 1) ** p
        by_steps = constant["log_a_by_steps"] * time + constant["log_a_curvature"] * time**2
        a = constant["a"] * np.exp(constant["log_a_by_size"] * size + by_steps)
        return a * rise + constant["b"] * self._log_batch(point)

    def _noise_energy(self, point: RunPoint) -> Floats:
        """The formula's u. A mean of B clipped gradients has sampling noise of squared norm up to 1/B."""
        constant = self._named
        size, time = self._slopes(point)
        energy = (point.ratio * _error_factor(point.bands, point.steps)) ** 2 * point.trained
        log_scale = constant["log_u"] + constant["log_u_by_size"] * size + constant["log_u_by_steps"] * time
        return energy * self.batch_size * np.exp(log_scale)

    def _capped(self, point: RunPoint) -> RunPoint:
        return point._replace(batch_size=np.minimum(point.batch_size, self.batch_sizes[1]))

    def _log_batch(self, point: RunPoint) -> Floats:
        return np.log(np.clip(point.batch_size, *self.batch_sizes) / self.batch_size)

    def _slopes(self, point: RunPoint) -> tuple[Floats, Floats]:
        """The centred log M and log T that the slopes multiply, clipped to the range of the probes."""
        size = np.log(np.clip(point.trained, *self.trained)) - np.log(self.trained).mean()
        return size, np.log(np.clip(point.steps, *self.steps) / self.steps[1])

    def _of_optimizer(self, point: RunPoint) -> list[Any]:
        """Each of `_OPTIMIZER_PRIOR`'s constants at each point. The main grid's optimizer has zeros."""
        own = self.constants[len(_PRIOR) :]
        count = len(_OPTIMIZER_PRIOR)
        return [
            sum(value * (point.optimizer == place) for place, value in enumerate(own[kind::count], 1))
            for kind in range(count)
        ]

    def _rate_features(self, point: RunPoint) -> Floats:
        point = self._capped(point)
        same = np.ones_like(point.steps)
        main = point._replace(
            ratio=self.equivalent_ratio(point), batch_size=self.batch_size * same, bands=self.bands * same
        )
        noisy, boost = _rate_boost(point)
        batch = self._log_batch(point)
        quiet = 1 / (1 + self._noise_energy(point))
        features = [*(boost - _rate_boost(main)[1]), quiet * batch, batch]
        for place in range(1, len(self.optimizers)):
            features += [point.optimizer == place, (point.optimizer == place) * (noisy - 0.5)]
        return np.stack(features, axis=-1)

    def _with_constants(self, table: pd.DataFrame, main: MainGrid) -> Self:
        others = range(1, len(self.optimizers))
        prior = _PRIOR | {f"{name} {place}": of for place in others for name, of in _OPTIMIZER_PRIOR.items()}
        point = _point(table)
        measured, weight = table[["measured", "weight"]].to_numpy().T

        def errors(z: Floats) -> Floats:
            return np.log(self.changed(constants=from_z_scores(prior, z)).loss(point, main) / measured)

        starts = [np.zeros(len(prior))]
        z = robust_map(errors, weight, starts, first_scale=0.005, least_scale=_LEAST_ERROR, max_nfev=30)
        # By Laplace's approximation, z has covariance (JᵀJ + I)⁻¹, where J is the scaled errors' Jacobian.
        error = errors(z[:, None])
        scale = max(np.sqrt(np.average(error**2, weights=weight**2)), _LEAST_ERROR)
        slopes = (errors((z[:, None] + 1e-4 * np.eye(len(z)))[..., None]) - error) / 1e-4 * weight / scale
        root = np.linalg.inv(np.linalg.cholesky(slopes @ slopes.T + np.eye(len(z))))
        deviations = root * [deviation for _, deviation in prior.values()]
        return self.changed(constants=from_z_scores(prior, z), deviations=deviations)

    def _with_rate_slopes(self, table: pd.DataFrame, main: MainGrid) -> Self:
        """A Bayesian linear regression, on the cells that compared several rates."""
        mean, deviation = np.array(_RATE_PRIOR + _OPTIMIZER_RATE_PRIOR * (len(self.optimizers) - 1)).T
        table = table[table["log_rate"].notna()]
        point = _point(table)
        weight = table["weight"].to_numpy() / _RATE_ERROR
        shift = table["log_rate"].to_numpy() - np.log(main(*point[:2], self.equivalent_ratio(point)))
        features = self._rate_features(point)
        design = features * deviation * weight[:, None]
        target = (shift - features @ mean) * weight
        z = np.linalg.solve(design.T @ design + np.eye(len(mean)), design.T @ target)
        return self.changed(rate_slopes=mean + deviation * z)


def _cells(variation: Variation, runs: Sequence[Curve], optimizer: int) -> pd.DataFrame:
    """The lowest loss and the best log rate of each model and noise level, at a few steps."""
    longest = {run.setting[:2]: run.steps[-1] for run in sorted(runs, key=lambda run: run.steps[-1])}
    samples = sample(runs, np.union1d(shared_steps(runs, 2), list(longest.values())))
    best = samples.best()
    rows = []
    for model, level, knot, log_rate, *_ in vertices(samples, runs):
        compared = ((samples.model == model) & (samples.level == level)).sum() > 1
        place = samples.params[model], samples.steps[knot], samples.ratios[level]
        rows.append((*place, best[model, level, knot], log_rate if compared else np.nan))
    table = pd.DataFrame(rows, columns=["params", "steps", "ratio", "measured", "log_rate"])
    # The errors along one curve are correlated, so it weighs as much as two independent points. Late steps
    # count for more, because they average more rows and most plans end there.
    share = table["steps"] / table.groupby(["params", "ratio"])["steps"].transform("sum")
    weight = np.sqrt(np.minimum(2 * share, 1))
    return table.assign(
        batch_size=variation.batch_size, bands=variation.bands, optimizer=optimizer, weight=weight
    )


def _rate_boost(point: RunPoint) -> tuple[Floats, Floats]:
    """The formula's n, and two features by which the best log rate may rise with the bands."""
    energy = point.ratio**2 * point.trained * point.batch_size
    noisy = energy / (1 + energy)
    return noisy, noisy * np.stack([-np.log(_error_factor(point.bands, point.steps)), 1 - 1 / point.bands])


def _point(table: pd.DataFrame) -> RunPoint:
    return RunPoint(*(table[name].to_numpy(dtype=float) for name in RunPoint._fields))


def _error_factor(bands: Floats, steps: Floats) -> Floats:
    factor = np.ones(np.shape(bands))
    for count in np.unique(bands[bands > 1]):
        factor[bands == count] = best_error_factor(int(count), steps[bands == count])
    return factor
