"""A plan that suits what its data's ledger already holds.

Later runs are added up by their Rényi divergence at an order that the first run fixed. With little noise that
can be far above a run's own ε. Larger batches need more noise for the same ε, and so cost less there.
"""

from collections.abc import Callable, Sequence

from dp_sweeps.ledger.ledger import admits, budgets_in, runs_in
from dp_sweeps.ledger.store import Entry
from dp_sweeps.planning.plan import Plan
from dp_sweeps.planning.request import Request
from dp_sweeps.privacy.budget import odometer
from dp_sweeps.spec.errors import InputError

_MOST_TRIES = 6


def suited(plan_for: Callable[[Request], Plan], request: Request, history: Sequence[Entry]) -> Plan:
    """The best plan if it suits the ledger, or else the first that does as the batch is made larger."""
    best = plan = plan_for(request)
    for _ in range(_MOST_TRIES):
        if _suits(plan, history):
            said = (
                []
                if plan is best
                else ["The batch was made larger, so that the run costs less in this data's ledger."]
            )
            return plan.model_copy(update={"warnings": [*plan.warnings, *said]})
        try:
            plan = plan_for(request.model_copy(update={"min_batch_size": 2 * plan.batch_size}))
        except InputError:
            break
    # Batches without sampling cost the same at every order, so they never blow up.
    if request.sampling is None and request.bands is None:
        try:
            plan = plan_for(request.model_copy(update={"sampling": "deterministic"}))
        except InputError:
            return best
        if _suits(plan, history):
            said = ["It takes fixed batches, so that the run costs less in this data's ledger."]
            return plan.model_copy(update={"warnings": [*plan.warnings, *said]})
    return best


def _suits(plan: Plan, history: Sequence[Entry]) -> bool:
    """A budget must admit it. Without one, the total must be no more than the sum of the runs' own ε."""
    if budgets_in(history) or not (earlier := runs_in(history)):
        return admits(history, plan.mechanism)
    mechanisms = [run.mechanism for run in earlier]
    before = odometer(mechanisms, earlier[0].delta, plan.delta).epsilon
    return (
        odometer([*mechanisms, plan.mechanism], earlier[0].delta, plan.delta).epsilon <= before + plan.epsilon
    )
