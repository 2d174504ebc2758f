"""A head, and then an adapter under it: what `auto` does with labelled text and compute to spare.

They are two runs in the ledger. The head takes half of ε, and the adapter as much as keeps the total of both
within ε. Whether to do so is decided from N, the number of labels and the budgets, and never from the text.
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from dp_sweeps.cluster import joins
from dp_sweeps.commands.auto import AutoDesign
from dp_sweeps.commands.auto.design import Calls, design, summary_in, with_plan, with_summary
from dp_sweeps.commands.auto.job import Job
from dp_sweeps.commands.plan import PlanResult
from dp_sweeps.commands.train import TrainDryRun
from dp_sweeps.privacy.budget import odometer
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.privacy.summary import Reservation, summarise
from dp_sweeps.spec import InputError
from dp_sweeps.spec.shape import WeightsRef

_RANK = 8
# The least value of ε × N / labels. With half of it, an adapter's noise costs more than the adapter gains.
_LEAST_ROOM = 6000
_LEAST_EXAMPLES = 30_000  # An adapter that sees far fewer ends below the head that it started from.
_SEARCH_STEPS = 7
_LEAST_SHARE = 1 / 64  # of ε, for the adapter


def train_head(calls: Calls, **options: Any) -> Any:
    return _with_half(calls).train(None, out=calls.folder / "head", **options)


def design_of_both(calls: Calls, job: Job) -> AutoDesign | None:
    """None if the head alone is the better choice, or if the job has its adapter's plan already."""
    question, manifest = calls.question, calls.sensitive.manifest
    if not question.wants_head or not (question.flops or question.hours) or "plan" in job.results:
        return None
    # Only a job of both stores its compute. Once its head is paid for, the choice stands.
    if job.flops and (head := train_head(calls, dry_run=True))["status"] != "new":
        return _after(head, calls, job)
    room = question.epsilon * manifest.train.individuals / len(manifest.labels)
    is_local = isinstance(calls.folder, Path) and not joins()  # The adapter reads the head from a folder.
    if room < _LEAST_ROOM or len(question.models) > 1 or not is_local:
        return None
    try:
        head = train_head(calls, dry_run=True)
        if len(head["ledger"]["runs"]) > 1 or head["ledger"]["budgets"] or head["ledger"]["counts"]:
            return None  # Such a ledger would not add up the two runs as `plan_of_adapter` does.
        found = _after(head, calls, job)
    except InputError:  # The two do not fit. If the head alone does not either, its own design says why.
        return None
    return found if found["train"]["batch_size"] * found["train"]["steps"] >= _LEAST_EXAMPLES else None


def _after(head: TrainDryRun, calls: Calls, job: Job) -> AutoDesign:
    """The adapter's design, with a ledger that holds both runs. The bare encoder stands in for the head."""
    encoder = calls.question.pretrained[0]
    stand_in = _for_the_adapter(calls, encoder)
    flops = job.flops or calls.question.flops or design(_with_half(stand_in), job)["flops"]
    planned = plan_of_adapter(calls, head, encoder, flops)
    found = with_plan(stand_in, job, planned)
    ledger = summary_in(head)
    adapter = Reservation(run="the adapter", mechanism=_mechanism(planned), delta=head["delta"])
    runs = [*((each, each.recorded) for each in ledger.runs), (adapter, 0)]
    both = summarise(ledger.unit, runs, ledger.counts, ledger.sweeps, ledger.budgets, head["delta"], {})
    found["train"] = with_summary(found["train"], both)
    return found | {"head": head, "provisional": True, "warnings": head["warnings"]}


def plan_of_adapter(calls: Calls, head: Any, start: str, flops: float, **options: Any) -> PlanResult:
    """The plan with about the highest ε of its own that leaves the total with `head`'s run within budget."""
    allowed, delta = calls.question.epsilon, head["delta"]
    calls = _for_the_adapter(calls, start)

    def plan(epsilon: float, **options: Any) -> PlanResult:
        return _asking(calls, epsilon=epsilon).plan_by_rule(flops, calls.question.models[0], **options)

    low, high, fitting = _LEAST_SHARE * allowed, allowed, None
    for _ in range(_SEARCH_STEPS):
        middle = float(f"{math.sqrt(low * high):.3g}")
        total = odometer([_mechanism(head), _mechanism(plan(middle))], delta, delta)
        if total.epsilon <= allowed and total.delta <= delta:
            low = fitting = middle
        else:
            high = middle
    if fitting is None:
        raise InputError(f"No adapter fits in what the head leaves of ε = {allowed:g}.")
    return plan(fitting, **options)


def _with_half(calls: Calls) -> Calls:
    return _asking(calls, epsilon=calls.question.epsilon / 2)


def _for_the_adapter(calls: Calls, start: str) -> Calls:
    model = WeightsRef.model_validate({"pretrained": start, "lora": _RANK})
    return _asking(calls, wants_head=False, models=(model,))


def _asking(calls: Calls, **changes: Any) -> Calls:
    return replace(calls, question=calls.question.changed(**changes))


def _mechanism(result: Any) -> Mechanism:
    return Mechanism.model_validate({name: result[name] for name in Mechanism.model_fields if name in result})
