"""The best learning rate. A parabola in log rate finds it in each cell, and it is then smoothed."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from dp_sweeps.law import numerics
from dp_sweeps.law.numerics import Array, Curve, Floats, Mask, Mesh, Samples, by_model, ratio_axis
from dp_sweeps.spec import Settings

AT_EDGE = "The best learning rate here lies at the edge of those tried, so a better one may lie beyond."
_BANDWIDTHS = (0.4, 0.7, 0.5)  # in log M, log σ̄ and log T
_MARGIN = 0.05  # A log rate this close to an end of the tested range is at its edge.


class Rates(Settings):
    params: Array
    ratios: Array
    steps: Array
    log_rate: Array  # params × ratios × steps
    edge_share: Array  # 1 where the lowest loss is at an end of the rates tried; at a hole, a mean nearby
    size_slope: float  # the slope of log rate against log M, for extrapolating past the measured sizes
    tested: tuple[float, float]

    @classmethod
    def fit(cls, runs: Sequence[Curve], begun: Sequence[Curve] = (), completed: bool = False) -> Self:
        """`begun` are all the real runs, however soon they were pruned or diverged. By default, `runs`.

        If `runs` were `completed` by regression, a rate that a model tried counts at all its noise levels.
        """
        samples = numerics.sample(runs, numerics.shared_steps(runs, 1.5))
        *where, best, lowest, weight = np.array(list(vertices(samples, runs))).T
        index = tuple(place.astype(int) for place in where)

        tried = pd.DataFrame([run.setting for run in begun or runs], columns=["params", "ratio", "rate"])
        cells = pd.DataFrame({"params": samples.params[index[0]], "ratio": samples.ratios[index[1]]})
        keys = ["params"] if completed else ["params", "ratio"]
        ends = cells.join(np.log(tried.set_index(keys)["rate"]).groupby(keys).agg(["min", "max"]), on=keys)
        at_edge = ((lowest < ends["min"] + _MARGIN) | (lowest > ends["max"] - _MARGIN)).to_numpy()

        # A ridge regression on the three logarithms, plus a Gaussian kernel smoother of its residuals.
        axes = np.log(samples.params), ratio_axis(samples.ratios, samples.ratios), np.log(samples.steps)
        nodes = np.stack(np.meshgrid(*(axis - axis.mean() for axis in axes), indexing="ij"), axis=-1)
        weight /= weight.mean()
        design = np.column_stack([np.ones(len(best)), nodes[index]])
        ridge = np.diag([0, 0.5, 0.5, 0.5])
        plane = np.linalg.solve(design.T * weight @ design + ridge, design.T * weight @ best)
        blurs = [np.exp(-(((a[:, None] - a) / w) ** 2) / 2) for a, w in zip(axes, _BANDWIDTHS, strict=True)]

        def nearby(values: Floats, far_away: float) -> Floats:
            sums = np.zeros((2, *nodes.shape[:3]))
            sums[:, *index] = weight * values, weight
            total, mass = np.einsum("ai,bj,ck,sijk->sabc", *blurs, sums, optimize=True)
            return (total + 0.02 * far_away) / (mass + 0.02)

        tested = samples.learning_rate.min(), samples.learning_rate.max()
        log_rate = plane[0] + nodes @ plane[1:] + nearby(best - design @ plane, 0)
        edge_share = nearby(at_edge, np.average(at_edge, weights=weight)).round(3)
        edge_share[index] = at_edge
        return cls(
            params=samples.params,
            ratios=samples.ratios,
            steps=samples.steps,
            log_rate=np.clip(log_rate, *np.log(tested)),
            edge_share=edge_share,
            size_slope=np.clip(plane[1], -1, 0),
            tested=tested,
        )

    def best(self, params: ArrayLike, steps: ArrayLike, ratio: ArrayLike) -> Floats:
        beyond = np.log(params) - np.log(np.clip(params, self.params[0], self.params[-1]))
        return np.exp(self._mesh(self.log_rate).at(params, steps, ratio) + self.size_slope * beyond)

    def at_edge(self, params: ArrayLike, steps: ArrayLike, ratio: ArrayLike) -> Mask:
        """Where a rate beyond those that were tried might do better."""
        best = np.log(self.best(params, steps, ratio))
        low, high = np.log(self.tested)
        outside = (best < low + _MARGIN) | (best > high - _MARGIN)
        unmeasured = np.clip(params, self.params[0], self.params[-1]) != params
        return (outside & unmeasured) | (self._mesh(self.edge_share).at(params, steps, ratio) > 0.5)

    def _mesh(self, values: Floats) -> Mesh:
        return Mesh(self.params, self.ratios, self.steps, values)


class PerModelRates(Settings):
    """The rates of pretrained models, grouped as in `PerModelForms`."""

    params: Array
    rates: tuple[Rates, ...]
    family: int | None = None

    @property
    def tested(self) -> tuple[float, float]:
        return min(rates.tested[0] for rates in self.rates), max(rates.tested[1] for rates in self.rates)

    def best(self, params: ArrayLike, steps: ArrayLike, ratio: ArrayLike) -> Floats:
        return by_model(self.params, [rates.best for rates in self.rates], self.family, params, steps, ratio)

    def at_edge(self, params: ArrayLike, steps: ArrayLike, ratio: ArrayLike) -> Mask:
        return by_model(
            self.params, [rates.at_edge for rates in self.rates], self.family, params, steps, ratio
        )


def vertices(samples: Samples, runs: Sequence[Curve]) -> Iterator[tuple[int, int, int, float, float, float]]:
    """For each measured cell and step, its three indices in `Samples.best`, then the result of `vertex`."""
    diverged = {run.setting for run in runs if run.diverged}
    for model, level in sorted(set(zip(samples.model, samples.level, strict=True))):
        rows = (samples.model == model) & (samples.level == level)
        rates = samples.learning_rate[rows]
        cell = samples.params[model], samples.ratios[level]
        blew_up = np.array([(*cell, rate) in diverged for rate in rates])
        for knot, loss in enumerate(samples.loss[rows].T):
            if np.isfinite(loss).any():
                tried = np.isfinite(loss) | blew_up
                yield model, level, knot, *vertex(np.log(rates[tried]), np.log(loss[tried]))


def vertex(log_rate: Floats, log_loss: Floats) -> tuple[float, float, float]:
    """The best log rate, the tried one with the lowest loss, and how much the rate matters.

    The parabola goes through the lowest point and its neighbours, since loss rises much faster past the best
    rate than before it. NaN is a run that diverged.
    """
    lowest = int(np.nanargmin(log_loss))
    last = len(log_rate) - 1
    best = log_rate[lowest]
    weight = np.clip(np.nanmax(log_loss) - log_loss[lowest], 0.001, 0.05)
    middle = min(max(lowest, 1), last - 1)
    near = (abs(np.arange(last + 1) - middle) <= 1) | (abs(log_rate - best) < 0.75)
    near &= np.isfinite(log_loss)
    if near.sum() >= 3:
        x = log_rate[near] - best
        curvature, slope, _ = np.linalg.lstsq(np.vander(x, 3), log_loss[near])[0]
        if curvature > 0:
            best += np.clip(-slope / (2 * curvature), x[0], x[-1])
    return float(best), float(log_rate[lowest]), float(weight)
