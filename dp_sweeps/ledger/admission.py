"""What a ledger's entries add up to, and whether its lifetime budgets admit one more."""

from collections.abc import Sequence

from dp_sweeps.ledger.store import Entry
from dp_sweeps.privacy.budget import LifetimeBudget, Spend
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.privacy.summary import Reservation
from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.settings import as_input_error


def runs_in(history: Sequence[Entry]) -> list[Reservation]:
    stored = (entry.details for entry in history if entry.kind == "run")
    with as_input_error("The ledger is damaged"):
        return [Reservation(**{key: details[key] for key in details if key != "order"}) for details in stored]


def budgets_in(history: Sequence[Entry]) -> list[LifetimeBudget]:
    """A budget that was set without an order takes the one that the next run's entry fixed."""
    budgets = []
    for place, entry in enumerate(history):
        if entry.kind == "budget":
            order = next(
                filter(None, (later.details.get("order") for later in _fixing(history, place))), None
            )
            with as_input_error("The ledger is damaged"):
                budgets.append(LifetimeBudget.model_validate(entry.details | {"order": order}))
    return budgets


def _fixing(history: Sequence[Entry], place: int) -> list[Entry]:
    return [history[place], *(entry for entry in history[place:] if entry.kind == "run")]


def sweeps_in(history: Sequence[Entry]) -> list[str]:
    return list(dict.fromkeys(entry.details["sweep"] for entry in history if entry.kind == "sweep"))


def order_to_fix(history: Sequence[Entry], new: Mechanism) -> float | None:
    """The order that a new run's entry must fix, if a budget has none yet. It suits the very first run."""
    if not (open_budgets := [budget for budget in budgets_in(history) if budget.order is None]):
        return None
    from dp_sweeps.privacy.renyi_filter import budget_order

    return budget_order(open_budgets[0], [*_mechanisms(history), new][0])


def named(budget: LifetimeBudget) -> str:
    return f"a lifetime budget of ε = {budget.epsilon:g}, δ = {budget.delta:g}"


def check_admitted(history: list[Entry], entry: Entry) -> None:
    """Refuse `entry` unless every budget holds with it."""
    after = [*history, entry]
    for budget in budgets_in(after):
        from dp_sweeps.privacy.renyi_filter import spend

        if sweeps := sweeps_in(after):
            raise InputError(
                f"{sweeps[0]!r} uses the data without privacy. Its ε is infinite, so it and {named(budget)} "
                f"cannot both apply to {entry.name!r}. Sweeps and exact evaluations are for public text."
            )
        if not (before := spend(budget, _mechanisms(history))).holds:
            raise InputError(
                f"The runs already made on {entry.name!r}, or on data of the same name or text, pass "
                f"{named(budget)}. {_excess(before)}"
            )
        if not (total := spend(budget, _mechanisms(after))).holds:
            raise InputError(
                f"This run would take {entry.name!r} past {named(budget)}. {_remedy(after, total)}"
            )


def admits(history: Sequence[Entry], run: Mechanism) -> bool:
    """Whether every budget would hold with one more run."""
    from dp_sweeps.privacy.renyi_filter import spend

    order = order_to_fix(history, run)
    budgets = (budget.model_copy(update={"order": budget.order or order}) for budget in budgets_in(history))
    return all(spend(budget, [*_mechanisms(history), run]).holds for budget in budgets)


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
    """What would let the last run of `history` fit every budget."""
    from dp_sweeps.privacy.calibration import largest_epsilon

    *earlier, run = runs_in(history)
    if total.spent <= total.capacity:
        return f"{_excess(total)} Raise the maximum batch size, or use Poisson sampling."
    epsilon = largest_epsilon(run.mechanism, run.delta, lambda mechanism: admits(history[:-1], mechanism))
    if epsilon is None:
        return "The budget is used up."
    remedy = (
        f"The largest ε that still fits is {epsilon:g}, with --set epsilon={epsilon:g} and the other "
        "settings as they are."
    )
    if earlier:
        remedy += " `dp-sweeps plan --data` chooses settings that suit the budget, and may allow more."
    return remedy
