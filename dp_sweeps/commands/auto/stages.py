"""`auto` from top to bottom: prepare, design, ask, and then sweep, fit, plan, report and train."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, cast

from dp_sweeps.commands.auto import AutoCommand, AutoDesign, AutoResult
from dp_sweeps.commands.auto.adapter import design_of_both, plan_of_adapter, train_head
from dp_sweeps.commands.auto.design import Calls, design, exceeds, first_flops, law_plan, with_plan
from dp_sweeps.commands.auto.job import Job, Question
from dp_sweeps.commands.auto.texts import CHANGED, KEPT, adopt, new_job, prepare_both, texts_of
from dp_sweeps.commands.prepare import name_of
from dp_sweeps.ledger.pointer import ledger_of
from dp_sweeps.spec.errors import InputError, flag
from dp_sweeps.store.files import refuse_job_tempdir, remove_folder
from dp_sweeps.store.workspace import exclusive_lock


def run_auto(asked: AutoCommand) -> AutoResult | AutoDesign:
    sensitive_text, public_text = texts_of(asked)
    question = Question.of(asked, sensitive_text.is_labelled)
    name = name_of(asked.sensitive[0], asked.name)
    folder = refuse_job_tempdir(asked.home.root, "The workspace") / "auto" / name

    with exclusive_lock(folder, f"auto for {name}"), ExitStack() as afterwards:
        afterwards.callback(remove_folder, folder / CHANGED)
        asked.progress({"stage": "prepare"})
        earlier = Job.read(folder)
        if earlier and earlier.question == question.model_copy(update={"wants_head": False}):
            question = earlier.question  # A job that was stored with a plan goes on with that plan.
        for encoder in question.pretrained if question.wants_head else ():
            asked.progress({"stage": "prepare", "update": {"encoder": encoder}})
        job = new_job(question, sensitive_text, public_text, first_flops(question))
        if earlier and earlier.question == question and question.hours:  # The guess depends on the machine.
            job = job.model_copy(update={"seq_len": earlier.seq_len, "vocab_size": earlier.vocab_size})
        sensitive, public, prepared = prepare_both(job, sensitive_text, public_text, asked, folder)
        warnings = prepared["warnings"] if prepared else []
        if prepared:
            asked.progress({"stage": "prepare", "result": prepared})
        calls = Calls(asked, question, folder, sensitive, public)
        job = _earlier_job_or(job, earlier, calls)

        asked.progress({"stage": "design"})
        designed = design_of_both(calls, job) or design(calls, job)
        designed["warnings"] = warnings + designed["warnings"]
        asked.progress({"stage": "design", "result": designed})
        if asked.dry_run:
            return designed
        if designed["provisional"] or designed["train"]["status"] == "new":
            _agree(asked, job, designed)

        calls = replace(calls, sensitive=adopt(sensitive, folder))
        job = job.model_copy(update={"flops": designed["flops"]})
        job.write(folder)
        result = _stages(calls, job, designed)
    result["warnings"] = list(dict.fromkeys(warnings + result["warnings"]))
    return result


def _earlier_job_or(job: Job, earlier: Job | None, calls: Calls) -> Job:
    """The stored job, if it had the same question and texts. Once ε is spent, another needs `again`."""
    datasets = {"sensitive": calls.sensitive, "public": calls.public}
    fingerprints = {kind: dataset.manifest.fingerprint for kind, dataset in datasets.items() if dataset}
    job = job.model_copy(update={"fingerprints": fingerprints})
    differences = job.differences(earlier) if earlier else []
    if not differences:
        return earlier or job
    spent = ledger_of(calls.asked.home, calls.sensitive.path).runs()
    if spent and not calls.asked.again:
        raise InputError(
            f"{calls.folder.name} has already spent privacy, on {spent[-1]}, and this differs in: "
            f"{', '.join(differences)}. Repeat the earlier settings and text to resume it; text that it "
            f"prepared is in {calls.folder / KEPT}. {flag('again', True)} trains another model, and spends "
            f"more. Unrelated text needs a {flag('name')} of its own."
        )
    return job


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
    flops = agreed["flops"]
    law, plan, page = (calls.folder / file for file in ("law.json", "plan.json", "report.html"))
    warnings: list[str] = []

    def stage(name: str, work: Callable[[], Any]) -> Any:
        progress({"stage": name})
        result = job.results.get(name)
        if not result:
            result = work()
            if name != "train":
                job.results[name] = result
                job.write(calls.folder)
        progress({"stage": name, "result": result})
        warnings.extend(result["warnings"])
        return result

    def updates(name: str) -> Callable[[Any], None]:
        return lambda update: progress({"stage": name, "update": update})

    files = {"law": None, "plan": str(calls.head_spec), "report": None}
    fitted = planned = None
    if calls.public:
        swept = stage("sweep", lambda: calls.sweep(flops, progress=updates("sweep")))
        fitted = stage("fit", lambda: calls.fit(swept, law))
        planned = stage("plan", lambda: law_plan(calls, job, agreed, law, plan))
    elif agreed["head"]:
        head = stage("head", lambda: train_head(calls, progress=updates("head")))
        planned = stage("plan", lambda: plan_of_adapter(calls, head, head["model"], flops, out=plan))
    elif agreed["plan"]:
        planned = stage("plan", lambda: calls.plan_by_rule(flops, calls.question.models[0], out=plan))
    if planned:
        stage("report", lambda: calls.report(planned, fitted, page))
        files = {"law": str(law) if fitted else None, "plan": str(plan), "report": str(page)}

    real = with_plan(calls, job, planned) if planned and agreed["provisional"] else agreed
    is_new = real["train"]["status"] == "new"
    if is_new and exceeds(real, agreed):
        progress({"stage": "design", "result": real})
        _agree(calls.asked, job, real)
    # The operator has agreed to the runs that the design showed, and to no run that came since.
    again = is_new and len(agreed["train"]["ledger"]["runs"]) == len(real["train"]["ledger"]["runs"]) > 1
    trained = stage("train", lambda: calls.train(planned, again=again, progress=updates("train")))
    return cast(AutoResult, trained | files | {"warnings": warnings})
