"""What has been spent on a dataset, and the headline guarantee that follows from it.

A summary holds no hash of the data, no time and no count but N, so it is safe to publish.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Self

from dp_sweeps.privacy import limits
from dp_sweeps.privacy.budget import LifetimeBudget, Odometer, Spend, odometer, spend
from dp_sweeps.privacy.counts import Counts, counts_epsilon, with_counts
from dp_sweeps.privacy.limits import Method
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.spec import Settings, Whole
from dp_sweeps.store.files import checksum

UNSEEN = (
    "The ledger sees only what dp-sweeps did, in one workspace or on one machine. It cannot see other tools "
    "or machines, the same people under other ids and with other text, or entries that were deleted."
)


class Reservation(Settings):
    """A run as it is entered in a ledger before it starts. All its steps are charged at once."""

    run: str
    mechanism: Mechanism
    delta: float


class RunCost(Reservation):
    recorded: Whole  # steps released so far
    passes: float  # how many epochs its reserved steps come to
    epsilon: float  # of this run alone, over all its reserved steps


class Total(Settings):
    """The composition of all reserved steps. It holds only if the runs were fixed in advance."""

    epsilon: float | None  # None is infinite
    delta: float
    method: Method | None
    discretization: float | None
    valid_for: str = "runs that were all fixed in advance"


class Summary(Settings):
    unit: str
    runs: tuple[RunCost, ...]
    sweeps: tuple[str, ...]  # the names of sweeps and of other uses without privacy
    budgets: tuple[Spend, ...]  # There are several only if ledgers that each had one were joined.
    total: Total
    odometer: Odometer | None = None  # from the second run on
    counts: tuple[Counts, ...] = ()  # The budgets, the total and the odometer include their ε.
    notices: tuple[str, ...]

    def counts_for(self, run: str | None) -> list[Counts]:
        """The counts that came before `run`, or before the next one, and that no earlier run has used.

        A run uses them by taking the rest of their budget. Another run, such as a score, may come between.
        """
        unused: list[Counts] = []
        for place, cost in enumerate([*self.runs, None]):
            unused += [each for each in self.counts if each.earlier_runs == place]
            if cost is None or cost.run == run:
                break
            if unused and with_counts(cost.epsilon, unused) == unused[-1].within:
                unused = []
        return unused


def summarise(
    unit: str,
    runs: Sequence[tuple[Reservation, int]],
    counts: Sequence[Counts],
    sweeps: Sequence[str],
    budgets: Sequence[LifetimeBudget],
    delta: float,
    known: dict[str, Any],
) -> Summary:
    """Compute a dataset's summary. `runs` pairs each reservation with the steps that it has released.

    `known` is a cache of the accountant's results, which this call adds to. If it has them all, dp-accounting
    is not imported, which saves over a second.
    """
    limits.check_delta(delta)

    def cached(compute: Callable[..., Any], setting: Any, *mechanisms: Mechanism) -> dict[str, Any]:
        key = checksum({"setting": setting, "mechanisms": [run.model_dump() for run in mechanisms]})
        if key not in known:
            known[key] = compute(setting, mechanisms)
        return dict(known[key])

    costs = tuple(
        RunCost(
            **run.fields_of(Reservation),
            recorded=recorded,
            epsilon=cached(_certified, run.delta, run.mechanism)["epsilon"],
            passes=run.mechanism.passes,
        )
        for run, recorded in runs
    )
    mechanisms = tuple(run.mechanism for run in costs)
    counted = counts_epsilon(counts)

    def and_counts(figures: dict[str, Any]) -> dict[str, Any]:
        return figures | {"epsilon": with_counts(figures["epsilon"], counts)}

    if sweeps or not mechanisms:
        total = Total(epsilon=None if sweeps else counted, delta=delta, method=None, discretization=None)
    else:
        total = Total(**and_counts(cached(_certified, delta, *mechanisms)))
    spends = tuple(
        Spend(**cached(_spent, [each.fields_of(LifetimeBudget), counted], *mechanisms)) for each in budgets
    )
    reading = None
    if len(costs) > 1 and not sweeps:
        reading = Odometer(**and_counts(cached(_odometer, [costs[0].delta, delta], *mechanisms)))
    return Summary(
        unit=unit,
        runs=costs,
        sweeps=tuple(sweeps),
        budgets=spends,
        total=total,
        odometer=reading,
        counts=tuple(counts),
        notices=_notices(mechanisms, bool(sweeps), spends),
    )


@lru_cache(maxsize=1024)
def _certified(delta: float, runs: tuple[Mechanism, ...]) -> dict[str, Any]:
    from dp_sweeps.privacy.accountant import certify_together

    return certify_together(runs, delta).model_dump(include=set(Total.model_fields))


def _spent(setting: list[Any], runs: tuple[Mechanism, ...]) -> dict[str, Any]:
    budget, counted = setting
    return spend(LifetimeBudget(**budget), runs, counted).model_dump()


def _odometer(deltas: list[float], runs: tuple[Mechanism, ...]) -> dict[str, Any]:
    return odometer(runs, *deltas).model_dump()


def _notices(runs: Sequence[Mechanism], swept: bool, spends: Sequence[Spend]) -> tuple[str, ...]:
    """Stored statements are checked against this wording, so changing it needs a new version of them."""
    notices = []
    if swept:
        notices.append(
            "This data was used without privacy, by a sweep or an exact evaluation, so its total ε is "
            "infinite. Nothing protects those results, or any law, plan or setting chosen from them."
        )
    if spends and (swept or not all(budget.holds for budget in spends)):
        notices.append(
            "The lifetime budget does not hold: this data joins datasets that together have passed it."
        )
    if any(budget.earlier_runs for budget in spends):
        notices.append(
            "The lifetime budget was set after the first run. Earlier runs count against it, and it holds "
            "provided that it was not chosen in the light of their results."
        )
    if len({run.individuals for run in runs}) > 1:
        notices.append(
            "N differs between runs. Each is charged at its own N, and the totals are for someone who is one "
            "individual in every run. Each N is public, and so is the number who joined or left, on balance."
        )
    return tuple(notices)


class Headline(Settings):
    """The guarantee to quote for a model. It counts every run on the data, since any may affect it."""

    epsilon: float | None  # None is infinite
    delta: float
    basis: str  # a sentence that says where the figure comes from

    @classmethod
    def of(cls, ledger: Summary) -> Self:
        """The lowest lifetime budget that holds. Without one, it is the odometer or the only run's ε."""
        if ledger.sweeps:
            basis = "This data was used without privacy, by a sweep or an exact evaluation."
            return cls(epsilon=None, delta=ledger.total.delta, basis=basis)
        holding = [(budget.epsilon, budget.delta) for budget in ledger.budgets if budget.holds]
        if holding:
            epsilon, delta = min(holding)
            basis = "That is the data's lifetime budget, which holds however its runs are chosen."
            if any(budget.earlier_runs for budget in ledger.budgets):
                basis += " It was set after the first run, and must not have depended on earlier results."
            return cls(epsilon=epsilon, delta=delta, basis=basis)
        if ledger.odometer:
            basis = (
                f"That covers all {len(ledger.runs):,} runs in this ledger so far, even if one was chosen "
                "after seeing another."
            )
            return cls(epsilon=ledger.odometer.epsilon, delta=ledger.odometer.delta, basis=basis)
        basis = "It is the only run in this ledger so far."
        if ledger.counts:
            basis = "That covers the noisy counts, and the only run in this ledger so far."
        return cls(epsilon=ledger.total.epsilon, delta=ledger.total.delta, basis=basis)

    @property
    def figures(self) -> str:
        return f"ε = {'∞' if self.epsilon is None else format(self.epsilon, 'g')}, δ = {self.delta}"
