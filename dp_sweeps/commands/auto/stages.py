"""`auto` from top to bottom: prepare, design, ask, and then count, sweep, fit, plan, report and train."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, cast

from dp_sweeps.commands.auto import AutoCommand, AutoDesign, AutoResult
from dp_sweeps.commands.auto.adapter import design_of_both, plan_of_adapter, train_head
from dp_sweeps.commands.auto.choices import refuse_hopeless
from dp_sweeps.commands.auto.design import Calls, design, exceeds, law_plan, with_plan
from dp_sweeps.commands.auto.job import Job
from dp_sweeps.commands.auto.setup import Setup
from dp_sweeps.commands.auto.synthesizing import judge_for, synthesized
from dp_sweeps.commands.auto.texts import CHANGED, COUNTED, adopt
from dp_sweeps.generation.output import check_out, file_of_records
from dp_sweeps.ledger.ledger import Ledger, Past
from dp_sweeps.privacy.counts import Counts, counts_epsilon
from dp_sweeps.spec import InputError, RunError, flag
from dp_sweeps.store.files import remove_folder
from dp_sweeps.store.workspace import exclusive_lock


def run_auto(asked: AutoCommand) -> AutoResult | AutoDesign:
    setup = Setup.of(asked)
    folder = setup.folder

    with exclusive_lock(folder, f"auto for {folder.name}"), ExitStack() as afterwards:
        for scratch in (CHANGED, COUNTED):
            afterwards.callback(remove_folder, folder / scratch)
        asked.progress({"stage": "prepare"})
        job, calls = setup.begin()
        afterwards.enter_context(_owning_up_to_counts(calls.ledger))

        asked.progress({"stage": "design"})
        designed = design_of_both(calls, job) or design(calls, job)
        is_new = designed["provisional"] or designed["train"]["status"] == "new"
        if is_new and designed["plan"] and not designed["head"] and not job.flops:
            refuse_hopeless(designed["plan"])
        designed["warnings"] = setup.warnings + designed["warnings"]
        asked.progress({"stage": "design", "result": designed})
        if asked.synthetic:
            paid = [
                each["run"]
                for each in designed["train"]["ledger"]["runs"]
                if "side_releases" in each["mechanism"]
            ]
            check_out(file_of_records(asked.out), () if is_new else paid[-1:])
        if asked.dry_run:
            return designed
        if is_new:
            _agree(asked, job, designed)

        calls = replace(calls, sensitive=adopt(calls.sensitive, folder))
        judge = judge_for(calls) if asked.synthetic else None
        job = job.changed(flops=designed["flops"])
        job.write(folder)
        if calls.counts:
            asked.progress({"stage": "counts"})
            job, calls = setup.count(job, calls, designed)
            asked.progress({"stage": "counts", "result": job.results["counts"]})
        if counted := job.results.get("counts"):  # A ledger that was begun anew would lack them.
            calls.ledger.enter(Past(counts=[Counts.model_validate(counted["entry"])]))
            setup.warnings += counted["warnings"]
        result = _stages(calls, job, designed)
        if judge:
            result = synthesized(calls, judge, result)
    result["warnings"] = list(dict.fromkeys(setup.warnings + result["warnings"]))
    return result


@contextmanager
def _owning_up_to_counts(ledger: Ledger) -> Iterator[None]:
    """Other commands say that nothing was spent if they stop before their run. Add what the counts cost."""
    try:
        yield
    except (InputError, RunError) as error:
        if counts := ledger.counts_for(None):
            error.args = (
                f"{error} Noisy counts came earlier, and have cost ε = {counts_epsilon(counts):g}.",
            )
        raise


def _agree(asked: AutoCommand, job: Job, design: AutoDesign) -> None:
    runs = [each["run"] for each in design["train"]["ledger"]["runs"][:-1]]
    if design["head"] or (design["plan"] and "head" in job.results):
        runs = runs[1:]  # The head came first, and is part of this job.
    if runs and not asked.again:
        raise InputError(
            f"This data has already spent privacy, on {runs[-1]}. A new run adds to the total ε. To "
            f"pay for one, give {flag('again', True)}."
        )
    if not (asked.yes or (asked.confirm and asked.confirm(design))):
        spent = "no more privacy" if job.question.wants_head and job.flops else "no privacy"
        raise InputError(f"Stopped, and {spent} was spent. To go ahead unasked, give {flag('yes', True)}.")


def _stages(calls: Calls, job: Job, agreed: AutoDesign) -> AutoResult:
    """Do each stage that the job's record lacks, and then `train`, which keeps its own record."""
    progress = calls.asked.progress
    flops = job.flops or 0.0
    law, plan, page = (calls.folder / file for file in ("law.json", "plan.json", "report.html"))
    warnings: list[str] = []

    def stage(name: str, work: Callable[[], Any]) -> Any:
        # A plan's noise and guarantee leave out the side releases, so the design stands for it.
        is_shown = name != "plan" or not calls.question.synthetic
        if is_shown:
            progress({"stage": name})
        result = job.results.get(name)
        if not result:
            result = work()
            if name != "train":
                job.results[name] = result
                job.write(calls.folder)
        if is_shown:
            progress({"stage": name, "result": result})
            warnings.extend(result["warnings"])
        return result

    def updates(name: str) -> Callable[[Any], None]:
        return lambda update: progress({"stage": name, "update": update})

    files = {"law": None, "plan": str(calls.head_spec), "report": None}
    fitted = planned = None
    if calls.public:
        swept = stage("sweep", lambda: calls.sweep(flops, progress=updates("sweep")))
        calls.stopwatch.forget()  # Hours may have passed, and the cluster may have changed.
        fitted = stage("fit", lambda: calls.fit(swept, law))
        planned = stage("plan", lambda: law_plan(calls, job, agreed, law, plan))
    elif agreed["head"]:
        head = stage("head", lambda: train_head(calls, progress=updates("head")))
        planned = stage("plan", lambda: plan_of_adapter(calls, head, head["model"], flops, out=plan))
    elif agreed["plan"]:
        planned = stage("plan", lambda: calls.plan_by_rule(flops, calls.question.models[0], out=plan))
    if planned and "counts" in job.results:
        note = f"With the noisy counts that came before this run, the model has ε = {job.question.epsilon:g}."
        planned = planned | {"warnings": [note, *planned["warnings"]]}
    if planned:
        files |= {"law": str(law) if fitted else None, "plan": str(plan)}
    if planned and not calls.question.synthetic:
        stage("report", lambda: calls.report(planned, fitted, page))
        files["report"] = str(page)

    real = with_plan(calls, job, planned) if planned and agreed["provisional"] else agreed
    is_new = real["train"]["status"] == "new"
    if is_new and planned and "counts" in job.results:
        refuse_hopeless(planned)
    if is_new and (agreed["counts_epsilon"] or exceeds(real, agreed)):
        progress({"stage": "design", "result": real})
    if is_new and exceeds(real, agreed):
        _agree(calls.asked, job, real)
    # The operator has agreed to the runs that the design showed, and to no run that came since.
    again = is_new and len(agreed["train"]["ledger"]["runs"]) == len(real["train"]["ledger"]["runs"]) > 1
    again |= bool(agreed["counts_epsilon"]) and calls.asked.again  # New counts are for a new run.
    trained = stage("train", lambda: calls.train(planned, again=again, progress=updates("train")))
    return cast(AutoResult, trained | files | {"warnings": warnings})
