"""Bounds that hold when each run is chosen after seeing the earlier ones.

The runs' Rényi divergences add up at one order, which must not depend on any run's result (Feldman and Zrnic,
arXiv 2008.11193; Haney et al., arXiv 2309.05901). The first run's settings depend on none, so they fix it.
A lifetime budget admits runs while that sum is within a capacity. An odometer turns the sum into an ε.
Both set a share of δ aside for the runs' chances of truncation.
"""

import math
from collections.abc import Sequence

from dp_sweeps.privacy import limits
from dp_sweeps.privacy.limits import ORDERS
from dp_sweeps.privacy.mechanism import Mechanism, truncation_chance
from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.settings import Settings, Whole


class LifetimeBudget(Settings):
    epsilon: float
    delta: float
    order: float | None  # None until the first run has fixed it
    earlier_runs: Whole  # reserved before it was set


class Spend(LifetimeBudget):
    """`capacity`, `spent` and `left` are Rényi divergences at `order`, not values of ε."""

    order: float
    capacity: float
    spent: float
    left: float
    truncation_allowed: float
    truncation_spent: float
    only_run: bool = False  # whether the first run passes the filter's capacity, and fits by its own ε

    @property
    def holds(self) -> bool:
        return self.only_run or (
            self.spent <= self.capacity and self.truncation_spent <= self.truncation_allowed
        )


class Odometer(Settings):
    """A bound on several runs that holds even if each was chosen after seeing the earlier ones."""

    epsilon: float
    delta: float
    order: float


_TRUNCATION_SHARE = 0.01  # of δ
# A lower order is safer, since a later run's divergence explodes above an order that depends on its noise.
# So the lowest order that is nearly as good as the best is chosen.
_NEARLY_AS_MANY_RUNS = 0.95
_NEARLY_AS_LOW = 1.02


def check_budget(budget: LifetimeBudget) -> None:
    limits.check_within("ε", budget.epsilon, limits.EPSILON)
    limits.check_delta(budget.delta)
    order = budget_order(budget, None)
    limits.check_within("The budget's order", order, (ORDERS[0], ORDERS[-1]))
    if _capacity(budget, order) <= 0:
        raise InputError(
            f"With --order {order:g}, no run fits ε = {budget.epsilon:g} and δ = {budget.delta:g}. Raise one "
            "of them."
        )


def budget_order(budget: LifetimeBudget, first: Mechanism | None) -> float:
    """The budget's own order, or else the one that admits the most runs like the first.

    Before there is a first run, an unsampled Gaussian release stands for it.
    """
    if budget.order is not None:
        return budget.order
    from dp_sweeps.privacy.accountant import renyi_divergences

    costs = ORDERS if first is None else renyi_divergences(first, ORDERS).tolist()
    runs = {order: _capacity(budget, order) / each for order, each in zip(ORDERS, costs, strict=True)}
    most = max(runs.values())
    enough = _NEARLY_AS_MANY_RUNS * most
    if first is not None and most >= 1:
        enough = max(enough, 1)
    return next((order for order in ORDERS if runs[order] >= enough > 0), ORDERS[-1])


def spend(budget: LifetimeBudget, runs: Sequence[Mechanism]) -> Spend:
    """The first run may also fit by its own ε, which is tighter. It is then the only run that ever fits.

    That is sound because which of the two cases applies is settled before anything is released.
    """
    from dp_sweeps.privacy.accountant import certify

    check_budget(budget)
    order = budget_order(budget, None)
    capacity = _capacity(budget, order)
    spent = _spent(runs, order)
    filtered = Spend(
        epsilon=budget.epsilon,
        delta=budget.delta,
        order=order,
        earlier_runs=budget.earlier_runs,
        capacity=capacity,
        spent=spent,
        left=limits.round_down(max(0.0, round(capacity - spent, 12))),
        truncation_allowed=limits.round_down(_TRUNCATION_SHARE * budget.delta),
        truncation_spent=_truncation(runs),
    )
    if not filtered.holds and len(runs) == 1 and certify(runs[0], budget.delta).epsilon <= budget.epsilon:
        return filtered.model_copy(update={"only_run": True, "left": 0.0})
    return filtered


def odometer(runs: Sequence[Mechanism], first_delta: float, delta: float) -> Odometer:
    """Its order suits two runs like the first. Statements are checked by this rule, so it must not change."""
    from dp_sweeps.privacy.accountant import renyi_divergences

    twice = 2 * renyi_divergences(runs[0], ORDERS)
    epsilons = [each + _conversion(order, first_delta) for order, each in zip(ORDERS, twice, strict=True)]
    nearly_least = _NEARLY_AS_LOW * abs(min(epsilons))
    order = next(order for order, epsilon in zip(ORDERS, epsilons, strict=True) if epsilon <= nearly_least)
    epsilon = limits.round_up(max(_spent(runs, order) + _conversion(order, delta), 0))
    if (truncation := _truncation(runs)) > _TRUNCATION_SHARE * delta:
        delta = min(limits.round_up(delta + truncation), 1)
    return Odometer(epsilon=epsilon, delta=delta, order=order)


def cost(run: Mechanism, order: float) -> float:
    """The series for a fractional order can fail, and the next whole order bounds it."""
    from dp_sweeps.privacy.accountant import renyi_divergences

    return float(renyi_divergences(run, [order, math.ceil(order)]).min())


def _spent(runs: Sequence[Mechanism], order: float) -> float:
    return limits.round_up(math.fsum(cost(run, order) for run in runs))


def _truncation(runs: Sequence[Mechanism]) -> float:
    return limits.round_up(math.fsum(map(truncation_chance, runs)))


def _capacity(budget: LifetimeBudget, order: float) -> float:
    return limits.round_down(budget.epsilon - _conversion(order, budget.delta))


def _conversion(order: float, delta: float) -> float:
    """What dp-accounting's `compute_epsilon` adds to a divergence to make it an ε."""
    return math.log1p(-1 / order) - math.log((1 - _TRUNCATION_SHARE) * delta * order) / (order - 1)
