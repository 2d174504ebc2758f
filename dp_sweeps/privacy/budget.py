"""A lifetime budget, how much of it is spent, and the total of runs without one. See `renyi_filter`."""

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
