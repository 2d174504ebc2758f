"""What an adaptive sweep would learn from more steps of each run, and where in the grid that matters.

This is greedy integrated-variance design: a step's worth is how far it lowers Σ weight × Var(log loss).
`law.pooling` models run r as y = m + Φw + sε, with w ~ N(0, I) and ε ~ N(0, LLᵀ). Its whitened innovations
z = (sL)⁻¹(y − m) = Aw + N(0, I), with A = (sL)⁻¹Φ, are independent given w, and the first k of them tell as
much as the first k steps. So the weights' posterior covariance is Σ = (I + AᵀA)⁻¹ over A's measured rows,
and the variance of the remaining losses depends on where runs are measured, but not on what is found there.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dp_sweeps.law.numerics import Floats, Indices, Mask, doublings, ratio_axis
from dp_sweeps.law.pooling import Surface
from dp_sweeps.privacy import limits
from dp_sweeps.privacy.calibration import least_multiplier
from dp_sweeps.spec import InputError, flag, show_power
from dp_sweeps.spec.sweep import Adaptive

_DRAWS = 200
_STOPS_PER_DOUBLING = 1.3
_MOST_STOPS = 9
Focus = Callable[[Floats], Floats]  # from cells × stops of expected log loss, to how much each matters
_NEAR = 0.03  # in log loss: a plan this far behind the best matters 1/e as much
_ELSEWHERE = 0.1  # the share left to the rest of the grid, in case the best plan is not where it seems


@dataclass(frozen=True)
class Candidates:
    """The runs that a sweep chooses among, an entry for each. It holds nothing about their losses."""

    params: Floats
    ratio: Floats
    rate: Floats
    step_flops: Floats
    rows: Floats  # the steps after the warm-up at which a loss is recorded
    batch_size: int
    per_model: bool  # the models are pretrained, so one tells nothing of another
    loss_slack: float = 0.0  # of the data's form

    @cached_property
    def stops(self) -> Floats:
        """The rows at which a run may be paused."""
        wanted = doublings(self.rows[0], self.rows[-1], _STOPS_PER_DOUBLING, _MOST_STOPS)
        return np.unique(self.rows[abs(np.log(self.rows / wanted[:, None])).argmin(axis=1)])

    @cached_property
    def cells(self) -> tuple[Floats, Indices]:
        """Each pair of size and noise-batch ratio, in order, and the place of each run's among them."""
        return np.unique(np.column_stack([self.params, self.ratio]), axis=0, return_inverse=True)


class Posterior:
    """A surface's uncertainty. Rows of A and columns of sL are zero at the steps that are measured."""

    def __init__(self, surface: Surface, known: Mask) -> None:
        cholesky = np.linalg.cholesky(surface.grid.drift)
        scale = surface.scale[:, None, None]
        innovations = np.linalg.inv(cholesky) @ surface.features / scale
        measured = innovations[known]
        self._covariance = np.linalg.inv(measured.T @ measured + np.eye(measured.shape[1]))  # Σ
        self._innovations = innovations * ~known[..., None]  # A, as runs × steps × weights
        self._cholesky = cholesky * scale * ~known[:, None]  # sL, as runs × steps × steps

    def draws(self, seed: int) -> Floats:
        """Posterior samples of log loss less its mean, as runs × steps × draws."""
        random = np.random.default_rng(seed)
        runs, steps, weights = self._innovations.shape
        w = np.linalg.cholesky(self._covariance) @ random.standard_normal((weights, _DRAWS))
        z = (self._innovations.reshape(-1, weights) @ w).reshape(runs, steps, -1)
        return self._cholesky @ (z + random.standard_normal(z.shape))

    def weigh(self, weight: Floats) -> None:
        """The weighted variance is tr(HΣ) plus the drifts, where H sums (sLA)ᵀ diag(weight) (sLA)."""
        self._weight = weight
        self._gram = self._gram_of(slice(None))  # H

    def condition_on(self, run: int, steps: int) -> None:
        """Count a run's first `steps` steps of the grid as measured: a Kalman update of Σ."""
        a = self._innovations[run, :steps]
        cross = a @ self._covariance
        self._covariance -= cross.T @ np.linalg.solve(cross @ a.T + np.eye(steps), cross)
        self._gram -= self._gram_of(run)
        self._innovations[run, :steps] = self._cholesky[run, :, :steps] = 0
        self._gram += self._gram_of(run)

    def gains(self, runs: Indices) -> Floats:
        """Runs × steps: the fall in weighted variance from taking each run up to each step.

        It is tr(Cov(z)⁻¹ Cov(z, y) diag(weight) Cov(y, z)) for the new z, summed step by step once whitened.
        """
        a, cholesky, weight = self._innovations[runs], self._cholesky[runs], self._weight[runs, :, None]
        flat = a.reshape(-1, a.shape[-1]) @ self._covariance
        cross, weighted = flat.reshape(a.shape), (flat @ self._gram).reshape(a.shape)  # AΣ and AΣH
        shared = cross @ a.mT
        z_covariance = shared + np.eye(a.shape[1])
        # H counts the run's own losses as it does any other's, but z also reveals their drift.
        as_other, as_own = cholesky @ shared, cholesky @ z_covariance
        explained = weighted @ cross.mT - as_other.mT @ (weight * as_other) + as_own.mT @ (weight * as_own)
        whiten = np.linalg.inv(np.linalg.cholesky(z_covariance))
        return ((whiten @ explained) * whiten).sum(axis=-1).cumsum(axis=-1)

    def _gram_of(self, runs: int | slice) -> Floats:
        root = np.sqrt(self._weight[runs])[..., None] * self._cholesky[runs] @ self._innovations[runs]
        root = root.reshape(-1, len(self._covariance))
        return root.T @ root


def focus_of(candidates: Candidates, settings: Adaptive) -> Focus:
    """Where the law's error matters: everywhere, or near the best plans for the budget in `settings`."""
    # All cells weigh alike, and each stop in proportion to the steps that lie nearest to it.
    stops = candidates.stops
    edges = np.concatenate([stops[:1] / 1.3, np.sqrt(stops[1:] * stops[:-1]), stops[-1:]])
    everywhere = np.tile(np.diff(edges), (len(candidates.cells[0]), 1))
    everywhere /= everywhere.sum()
    if not settings.epsilon:
        return lambda _: everywhere
    shares = _plans(candidates, settings)

    def near_the_best(log_loss: Floats) -> Floats:
        planned = (shares * np.where(shares > 0, log_loss, 0)).sum(axis=1)
        planned[~shares.any(axis=1)] = np.inf
        if np.isinf(planned.min()):  # every run near a plan has diverged
            return everywhere
        near = (shares * np.exp((planned.min() - planned) / _NEAR)[:, None]).sum(axis=0)
        return _ELSEWHERE * everywhere + (1 - _ELSEWHERE) * near / near.sum()

    return near_the_best


def _plans(candidates: Candidates, settings: Adaptive) -> Floats:
    """Sizes × cells × stops: the share of each cell in the loss of a plan with that size and those steps."""
    epsilon, delta, individuals = settings.epsilon or 0, settings.delta, settings.individuals or 0
    limits.check_budget(epsilon, delta, individuals)
    sizes, first = np.unique(candidates.params, return_index=True)
    examples = (settings.flops or 0) * candidates.batch_size / candidates.step_flops[first]
    affordable = np.minimum(examples[:, None] // candidates.stops, individuals)
    batch, steps = np.broadcast_arrays(np.maximum(affordable, 1), candidates.stops)
    ratio = least_multiplier((individuals, batch, steps), epsilon, delta) / batch
    heaviest = candidates.ratio.max()
    if not affordable.any():
        message = f"{settings.flops:g} FLOPs pay for no private run of even the smallest model."
        raise InputError(f"{message} Raise {flag('flops')}.", field="flops")
    possible = (affordable >= 1) & (ratio <= heaviest)
    if not possible.any():
        raise InputError(
            f"With ε = {epsilon:g}, {individuals:,} individuals and {settings.flops:g} FLOPs, a plan needs a "
            f"noise-batch ratio of {show_power(ratio.min())} or more, and the grid ends at "
            f"{show_power(heaviest)}. Add noise levels or smaller models, or raise those budgets."
        )
    cells = candidates.cells[0]
    shares = np.zeros((len(sizes), len(cells), len(candidates.stops)))
    for model, size in enumerate(sizes):
        own = np.flatnonzero(cells[:, 0] == size)
        levels = cells[own, 1]
        at, nodes = ratio_axis(ratio[model], levels), ratio_axis(levels, levels)
        shares[model, own] = [np.interp(at, nodes, level) * possible[model] for level in np.eye(len(own))]
    return shares
