"""The rules of a ledger: which runs, budgets and uses without privacy may be entered."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from dp_sweeps.ledger.store import Entry, LedgerStore, kept_figures
from dp_sweeps.privacy import limits
from dp_sweeps.privacy.budget import LifetimeBudget, Spend, budget_order, check_budget, spend
from dp_sweeps.privacy.counts import Counts, counts_epsilon
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.privacy.summary import Reservation, Summary, summarise
from dp_sweeps.spec import InputError, as_input_error, flag, setting

# A decision looks at the history, and returns the entry to add, or None. It raises to refuse.
Decision = Callable[[list[Entry]], Entry | None]


@dataclass
class Past:
    """Spending that other records, such as privacy statements, show and that the ledger lacks."""

    runs: dict[str, Reservation] = field(default_factory=dict)
    counts: list[Counts] = field(default_factory=list)
    sweeps: list[str] = field(default_factory=list)
    budgets: list[LifetimeBudget] = field(default_factory=list)

    def add(self, spent: Summary, known: Collection[str]) -> None:
        """Take in all that a summary shows, except the `known` runs."""
        lacking = (each for each in spent.runs if each.run not in known)
        self.runs |= {each.run: Reservation(**each.fields_of(Reservation)) for each in lacking}
        self.counts += spent.counts
        self.sweeps += spent.sweeps
        self.budgets += [LifetimeBudget(**each.fields_of(LifetimeBudget)) for each in spent.budgets]


class Ledger(LedgerStore):
    """One dataset's ledger. A call that is refused writes nothing."""

    def runs(self) -> list[str]:
        """In order, the names of the runs on this data."""
        return [each.run for each in runs_in(self.history())]

    def holds(self, run: str) -> bool:
        return run in self.runs()

    def counts_for(self, run: str | None) -> list[Counts]:
        return self.summary(keep=False).counts_for(run) if counts_in(self.history()) else []

    def set_budget(
        self,
        epsilon: float,
        delta: float,
        order: float | None = None,
        confirm: Callable[[], None] = lambda: None,
    ) -> None:
        """Set the lifetime budget, which can never be changed. Existing runs count against it.

        Setting the same budget again does nothing. `confirm` is called just before a new budget is written,
        and may raise to stop that.
        """

        def decide(history: list[Entry]) -> Entry | None:
            runs = runs_in(history)
            earlier = len(runs) or len(counts_in(history))
            budget = LifetimeBudget(epsilon=epsilon, delta=delta, order=order, earlier_runs=earlier)
            check_budget(budget)
            if existing := budgets_in(history):
                if any((b.epsilon, b.delta, b.order) == (epsilon, delta, order or b.order) for b in existing):
                    return self._link(history)
                raise InputError(
                    f"{self.name!r} already has {_named(existing[0])}. It cannot be changed, nor can its "
                    f"{flag('order')}: its guarantee rests on its being fixed."
                )
            if runs:
                budget = budget.changed(order=budget_order(budget, runs[0].mechanism))
            return _admitted(history, self.entry("budget", **budget.model_dump()))

        entry = decide(self.history())
        if entry and entry.kind == "budget":
            confirm()
        self._append(decide)

    def reserve(
        self, run: str, mechanism: Mechanism, delta: float, after: Collection[str] | None = None
    ) -> None:
        """Charge all of a run's steps, before it reads any data. Nothing is ever refunded.

        `after` names the runs that the caller knows of. If there is another one, this run is refused, so that
        two commands that race do not both spend.
        """
        reserving = self._reserving(run, mechanism, delta)

        def decide(history: list[Entry]) -> Entry | None:
            names = [each.run for each in runs_in(history)]
            unknown = [name for name in names if after is not None and name not in after]
            if unknown and run not in names:
                raise InputError(f"Another command has just begun the run {unknown[0]} on this data.")
            return reserving(history)

        self._append(decide)

    def note_sweep(self, name: str) -> None:
        """Enter a use without privacy, before it reads any data. The total ε is infinite from then on."""
        self._append(self._noting(name))

    def link(self) -> None:
        """Enter that this name and this text belong to the same dataset."""
        self._append(self._link)

    def enter(self, past: Past) -> None:
        """Enter spending that happened elsewhere. Its runs count as finished, so they cannot be resumed."""
        for decide in self._entering(past):
            self._append(decide)
        for each in past.runs.values():
            reserved = each.mechanism.steps + len(each.mechanism.side_releases)
            self.record(each.run, after=self.recorded(each.run), upto=reserved)

    def preview(
        self, past: Past, run: Reservation | None = None, counts: Counts | None = None
    ) -> list[Entry]:
        """The history that `enter` and `reserve` would leave. It raises as they would, but writes nothing."""
        history = self.history()
        counting = [self._counting(counts)] if counts else []
        reserving = [self._reserving(run.run, run.mechanism, run.delta)] if run else []
        for decide in [*self._entering(past), *counting, *reserving]:
            if entry := decide(history):
                history.append(entry)
        return history

    def check_join(self, other: "Ledger") -> None:
        """Refuse to take in `other`'s history if a lifetime budget would not hold. It writes nothing."""
        history = self.history()
        history += [entry for entry in other.history() if entry not in history]
        _admitted(history, self.entry("link"))

    def copy_from(self, other: "Ledger") -> None:
        """Copy a history from another workspace, with its released steps. What is here already is skipped."""

        def unless_copied(entry: Entry, _: list[Entry]) -> Entry | None:
            return None if entry in self.everything() else entry

        for entry in other.history():
            self._append(partial(unless_copied, entry))
        for run in other.runs():
            recorded = self.recorded(run)
            self.record(run, after=recorded, upto=max(recorded, other.recorded(run)))

    def summary(
        self, delta: float | None = None, preview: Sequence[Entry] | None = None, keep: bool = True
    ) -> Summary:
        """What has been spent, according to the ledger or to a `preview`.

        The total is at `delta`. That defaults to the budget's δ, then to the lowest of the runs', then to
        1e-8. With `keep`, the accountant's results are cached for the next call.
        """
        history = preview or self.history()
        entered = set(self.run_names())
        runs = runs_in(history)
        budgets = budgets_in(history)
        if delta is None:
            delta = min([budget.delta for budget in budgets] or [run.delta for run in runs] or [1e-8])
        recorded = {run.run: self.recorded(run.run) for run in runs if run.run in entered}
        released = [(run, min(recorded.get(run.run, 0), run.mechanism.steps)) for run in runs]
        with kept_figures(self.folder, keep) as known:
            return summarise(
                self.unit, released, counts_in(history), sweeps_in(history), budgets, delta, known
            )

    def update_pointers(self) -> None:
        """Bring the pointers to this ledger up to date. Only a `TextLedger` has any."""

    def _entering(self, past: Past) -> list[Decision]:
        runs = [self._reserving(each.run, each.mechanism, each.delta) for each in past.runs.values()]
        counts = map(self._counting, past.counts)
        return [*counts, *runs, *map(self._noting, past.sweeps), *map(self._importing, past.budgets)]

    def _reserving(self, run: str, mechanism: Mechanism, delta: float) -> Decision:
        limits.check_delta(delta)
        mechanism.check_sizes()
        limits.check_within("The noise multiplier", mechanism.noise_multiplier, limits.NOISE_MULTIPLIER)
        # Validate again, because `model_copy` skips validation and a bad entry could never be removed.
        with as_input_error("Cannot reserve"):
            described = Mechanism.model_validate(dict(mechanism)).model_dump()

        def decide(history: list[Entry]) -> Entry | None:
            earlier = self.reservation(run)
            if earlier is None:
                details: dict[str, Any] = {"run": run, "mechanism": described, "delta": float(delta)}
                if order := order_to_fix(history, mechanism):
                    details["order"] = order
                return _admitted(history, self.entry("run", **details))
            if earlier.text_hash != self.text_hash:
                raise InputError(f"The run {run!r} was reserved on other text. Start a new run.")
            if runs_in([earlier])[0].mechanism.model_dump() != described:
                raise InputError(f"The run {run!r} was reserved with another mechanism. Start a new run.")
            return self._link(history)

        return decide

    def _counting(self, counts: Counts) -> Decision:
        def decide(history: list[Entry]) -> Entry | None:
            if counts.name in (each.name for each in counts_in(history)):
                return None
            return _admitted(history, self.entry("counts", **counts.model_dump(mode="json")))

        return decide

    def _noting(self, sweep: str) -> Decision:
        def decide(history: list[Entry]) -> Entry | None:
            if sweep in sweeps_in(history):
                return self._link(history)
            return _admitted(history, self.entry("sweep", sweep=sweep))

        return decide

    def _importing(self, budget: LifetimeBudget) -> Decision:
        def decide(history: list[Entry]) -> Entry | None:
            if budget in budgets_in(history):
                return None
            return _admitted(history, self.entry("budget", **budget.model_dump()))

        return decide

    def _link(self, history: list[Entry]) -> Entry | None:
        """An entry that ties this name to this text, unless the history already has one."""
        link = self.entry("link")
        return None if any(entry.keys == link.keys for entry in history) else _admitted(history, link)

    def _append(self, decide: Decision) -> None:
        """Add the entry that `decide` returns. If someone else wrote first, ask it again."""
        while True:
            history = self.history()
            number = len(self._entries) + 1  # Fix it now, since `decide` may read newer entries.
            entry = decide(history)
            self.update_pointers()  # This comes first, so that two commands cannot begin two ledgers.
            if entry is None or self.log.create(number, entry.model_dump()):
                break
        self.update_pointers()


def runs_in(history: Sequence[Entry]) -> list[Reservation]:
    stored = (entry.details for entry in history if entry.kind == "run")
    with as_input_error("The ledger is damaged"):
        return [Reservation(**{key: details[key] for key in details if key != "order"}) for details in stored]


def counts_in(history: Sequence[Entry]) -> list[Counts]:
    """Each with the number of runs before it in this history, which a join of two ledgers can raise."""
    with as_input_error("The ledger is damaged"):
        return [
            Counts.model_validate(entry.details | {"earlier_runs": len(runs_in(history[:place]))})
            for place, entry in enumerate(history)
            if entry.kind == "counts"
        ]


def budgets_in(history: Sequence[Entry]) -> list[LifetimeBudget]:
    """The lifetime budgets. One that was set without an order takes the order that a later run fixed."""
    budgets = []
    for place, entry in enumerate(history):
        if entry.kind == "budget":
            later_runs = [later for later in history[place:] if later.kind == "run"]
            orders = (each.details.get("order") for each in [entry, *later_runs])
            order = next(filter(None, orders), None)
            with as_input_error("The ledger is damaged"):
                budgets.append(LifetimeBudget.model_validate(entry.details | {"order": order}))
    return budgets


def sweeps_in(history: Sequence[Entry]) -> list[str]:
    return list(dict.fromkeys(entry.details["sweep"] for entry in history if entry.kind == "sweep"))


def order_to_fix(history: Sequence[Entry], new: Mechanism) -> float | None:
    """The Rényi order that a new run's entry must record, if a budget has none yet."""
    open_budgets = [budget for budget in budgets_in(history) if budget.order is None]
    if not open_budgets:
        return None
    first_run = [*_mechanisms(history), new][0]
    return budget_order(open_budgets[0], first_run)


def _named(budget: LifetimeBudget) -> str:
    return f"a lifetime budget of ε = {budget.epsilon:g}, δ = {budget.delta:g}"


def _admitted(history: list[Entry], entry: Entry) -> Entry:
    """Return `entry`, or refuse it unless every lifetime budget still holds with it."""
    after = [*history, entry]
    for budget in budgets_in(after):
        if sweeps := sweeps_in(after):
            raise InputError(
                f"{sweeps[0]!r} uses the data without privacy. Its ε is infinite, so it and {_named(budget)} "
                f"cannot both apply to {entry.name!r}. Sweeps and exact evaluations are for public text."
            )
        before = _spend(budget, history)
        if not before.holds:
            raise InputError(
                f"The runs already made on {entry.name!r}, or on data of the same name or text, pass "
                f"{_named(budget)}. {_excess(before)}"
            )
        total = _spend(budget, after)
        # A run that fits only by its own ε must be the last release, since that case is settled beforehand.
        if entry.kind == "counts" and (total.only_run or not total.holds):
            raise InputError(f"Noisy counts would take {entry.name!r} past {_named(budget)}. It is used up.")
        if not total.holds:
            raise InputError(
                f"This run would take {entry.name!r} past {_named(budget)}. {_remedy(after, total)}"
            )
    return entry


def admits(history: Sequence[Entry], run: Mechanism) -> bool:
    """Whether every budget would hold with one more run."""
    order = order_to_fix(history, run)
    budgets = (budget.changed(order=budget.order or order) for budget in budgets_in(history))
    return all(_spend(budget, history, run).holds for budget in budgets)


def _spend(budget: LifetimeBudget, history: Sequence[Entry], *more: Mechanism) -> Spend:
    return spend(budget, [*_mechanisms(history), *more], counts_epsilon(counts_in(history)))


def _mechanisms(history: Sequence[Entry]) -> list[Mechanism]:
    return [run.mechanism for run in runs_in(history)]


def _excess(total: Spend) -> str:
    if total.spent > total.capacity:
        return f"All the runs together come to {total.spent / total.capacity:.1%} of that budget."
    return (
        f"The chance of a truncated batch is {total.truncation_spent:g} in all, and the budget allows "
        f"{total.truncation_allowed:g}."
    )


def _remedy(history: list[Entry], total: Spend) -> str:
    """Say which change would let the last run of `history` fit every budget."""
    from dp_sweeps.privacy.calibration import largest_epsilon  # It loads dp-accounting, which is slow.

    *earlier, run = runs_in(history)
    if total.spent <= total.capacity:
        return f"{_excess(total)} Raise the maximum batch size, or use Poisson sampling."
    epsilon = largest_epsilon(run.mechanism, run.delta, lambda mechanism: admits(history[:-1], mechanism))
    if epsilon is None:
        return "The budget is used up."
    remedy = (
        f"The largest ε that still fits is {epsilon:g}, with {setting('epsilon', epsilon)} and the "
        "other settings as they are."
    )
    if earlier:
        remedy += " `dp-sweeps plan --data` chooses settings that suit the budget, and may allow more."
    return remedy
