"""Bounds on several runs that hold even if each run was chosen after seeing the earlier ones.

Ordinary composition needs all runs to be fixed in advance. Rényi divergences, another measure of privacy
loss, can be added up without that. Their parameter, the *order*, must not depend on any run's result, so it
is chosen from the first run's settings (Feldman and Zrnic, arXiv 2008.11193; Haney et al., arXiv 2309.05901).
The sum is used in two ways:

- A lifetime budget, also called a *filter*, admits runs while the sum stays within a capacity.
- An *odometer* has no limit, and converts the sum so far into an ε.

Both set aside a share of δ for the chance of truncated batches. The accountant is imported inside the
functions, because it takes over a second to load and reading a ledger does not need it.
"""

import math
from collections.abc import Sequence

from dp_sweeps.privacy import limits
from dp_sweeps.privacy.limits import ORDERS
from dp_sweeps.privacy.mechanism import Mechanism, truncation_chance
from dp_sweeps.spec import InputError, Settings, Whole, flag

_TRUNCATION_SHARE = 0.01  # This share of δ is set aside for truncated batches.
# A lower order is safer, because a later run's divergence explodes above an order that depends on its noise.
# So we choose the lowest order that comes within these factors of the best.
_NEARLY_AS_MANY_RUNS = 0.95
_NEARLY_AS_LOW = 1.02
_ORDER_AFTER_A_SCORE = 8.0  # It suits a total ε of about 3.


class LifetimeBudget(Settings):
    """A limit on the total (ε, δ) of all the runs on a dataset."""

    epsilon: float
    delta: float
    order: float | None  # None until the first run has fixed it
    earlier_runs: Whole  # how many runs, or else noisy counts, came before the budget was set


class Spend(LifetimeBudget):
    """How much of a budget is used. `capacity`, `spent` and `left` are Rényi divergences, not values of ε."""

    order: float
    capacity: float
    spent: float
    left: float
    truncation_allowed: float
    truncation_spent: float
    only_run: bool = False  # whether the first run exceeds the capacity, but fits by its own ε

    @property
    def holds(self) -> bool:
        return self.only_run or (
            self.spent <= self.capacity and self.truncation_spent <= self.truncation_allowed
        )


class Odometer(Settings):
    """The total (ε, δ) of the runs so far, however they were chosen."""

    epsilon: float
    delta: float
    order: float


def check_budget(budget: LifetimeBudget) -> None:
    limits.check_within("ε", budget.epsilon, limits.EPSILON)
    limits.check_delta(budget.delta)
    order = budget_order(budget, None)
    limits.check_within("The budget's order", order, (ORDERS[0], ORDERS[-1]))
    if _capacity(budget, order) <= 0:
        raise InputError(
            f"With {flag('order', float(order))}, no run fits ε = {budget.epsilon:g} and "
            f"δ = {budget.delta:g}. Raise one of them."
        )


def budget_order(budget: LifetimeBudget, first: Mechanism | None) -> float:
    """The budget's order if it has one, or else an order that admits the most runs like the first.

    If there is no first run yet, a Gaussian release without sampling stands in for it.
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


def spend(budget: LifetimeBudget, runs: Sequence[Mechanism], counted: float = 0.0) -> Spend:
    """How much of `budget` the runs use, and whether it still holds.

    `counted` is the ε of the noisy counts. It is charged in full, as if the budget were that much smaller.

    A first run that is too large for the filter may still fit by its own ε, which is a tighter bound. No
    other run is then ever admitted. This is sound because the case is decided before any run is released.
    """
    from dp_sweeps.privacy.accountant import certify

    check_budget(budget)
    order = budget_order(budget, None)
    capacity = _capacity(budget, order)
    spent = _spent(runs, order, counted)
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
    left = round(budget.epsilon - counted, 12) if counted else budget.epsilon
    if not filtered.holds and len(runs) == 1 and certify(runs[0], budget.delta).epsilon <= left:
        return filtered.changed(only_run=True, left=0.0)
    return filtered


def odometer(runs: Sequence[Mechanism], first_delta: float, delta: float) -> Odometer:
    """The total of `runs` at `delta`, at an order that is nearly the best for two runs like the first.

    Stored statements are verified by this rule, so it must never change.
    """
    from dp_sweeps.privacy.accountant import renyi_divergences

    twice = 2 * renyi_divergences(runs[0], ORDERS)
    epsilons = [each + _conversion(order, first_delta) for order, each in zip(ORDERS, twice, strict=True)]
    nearly_least = _NEARLY_AS_LOW * abs(min(epsilons))
    order = next(order for order, epsilon in zip(ORDERS, epsilons, strict=True) if epsilon <= nearly_least)
    if runs[0].steps == 1:  # It is a score, whose small ε says nothing about the training that may follow.
        order = min(order, _ORDER_AFTER_A_SCORE)
    epsilon = limits.round_up(max(_spent(runs, order) + _conversion(order, delta), 0))
    truncation = _truncation(runs)
    if truncation > _TRUNCATION_SHARE * delta:
        delta = min(limits.round_up(delta + truncation), 1)
    return Odometer(epsilon=epsilon, delta=delta, order=order)


def cost(run: Mechanism, order: float) -> float:
    """A run's Rényi divergence. Computing a fractional order can fail, but the next whole order bounds it."""
    from dp_sweeps.privacy.accountant import renyi_divergences

    return float(renyi_divergences(run, [order, math.ceil(order)]).min())


def _spent(runs: Sequence[Mechanism], order: float, counted: float = 0.0) -> float:
    return limits.round_up(counted + math.fsum(cost(run, order) for run in runs))


def _truncation(runs: Sequence[Mechanism]) -> float:
    return limits.round_up(math.fsum(map(truncation_chance, runs)))


def _capacity(budget: LifetimeBudget, order: float) -> float:
    return limits.round_down(budget.epsilon - _conversion(order, budget.delta))


def _conversion(order: float, delta: float) -> float:
    """What dp-accounting's `compute_epsilon` adds to a divergence to make it an ε."""
    return math.log1p(-1 / order) - math.log((1 - _TRUNCATION_SHARE) * delta * order) / (order - 1)
