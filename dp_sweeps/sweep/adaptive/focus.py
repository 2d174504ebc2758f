"""Where the law's error matters: everywhere, or near the best plans for one ε, N and compute."""

from collections.abc import Callable

import numpy as np

from dp_sweeps.law.numerics import Floats, ratio_axis
from dp_sweeps.privacy import limits
from dp_sweeps.privacy.estimate import least_multiplier
from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.numbers import show_power
from dp_sweeps.spec.sweep import Adaptive
from dp_sweeps.sweep.adaptive.acquisition import Candidates

Focus = Callable[[Floats], Floats]  # from cells × stops of expected log loss, to how much each matters
_NEAR = 0.03  # in log loss: a plan this far behind the best matters 1/e as much
_ELSEWHERE = 0.1  # the share left to the rest of the grid, in case the best plan is not where it seems


def focus_of(candidates: Candidates, settings: Adaptive) -> Focus:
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
    ratio = least_multiplier((individuals, batch, steps), epsilon, delta)[0] / batch
    heaviest = candidates.ratio.max()
    if not (possible := (affordable >= 1) & (ratio <= heaviest)).any():
        raise InputError(
            f"With ε = {epsilon:g}, {individuals:,} individuals and {settings.flops:g} FLOPs, a plan needs a "
            f"noise-batch ratio of {show_power(ratio.min())} or more, and the grid ends at "
            f"{show_power(heaviest)}. Add noise levels or smaller models, or raise those budgets."
            if affordable.any()
            else f"{settings.flops:g} FLOPs pay for no private run of even the smallest model. Raise --flops."
        )
    cells = candidates.cells[0]
    shares = np.zeros((len(sizes), len(cells), len(candidates.stops)))
    for model, size in enumerate(sizes):
        levels = cells[own := np.flatnonzero(cells[:, 0] == size), 1]
        at, nodes = ratio_axis(ratio[model], levels), ratio_axis(levels, levels)
        shares[model, own] = [np.interp(at, nodes, level) * possible[model] for level in np.eye(len(own))]
    return shares
