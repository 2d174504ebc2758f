"""`auto`: from two texts and a budget to a private model, by calling the other commands."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from dp_sweeps.api.boundary import Data, checked, entry_point, listed, path_of
from dp_sweeps.api.laws import fit
from dp_sweeps.api.reports import report_on_plan
from dp_sweeps.api.results import AutoDesign, AutoProgress, AutoResult, TrainResult
from dp_sweeps.api.shapes import AnyModel, named_model
from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.files import overridden
from dp_sweeps.spec.numbers import Number
from dp_sweeps.spec.run import Execution
from dp_sweeps.spec.settings import as_input_error
from dp_sweeps.store.files import Location, StrPath, locate, refuse_job_tempdir, remove_folder
from dp_sweeps.store.workspace import Workspace, exclusive_lock

if TYPE_CHECKING:
    from dp_sweeps.api.auto_design import Calls
    from dp_sweeps.api.auto_job import Job

_FORM = ("text_column", "messages_column", "prompt_column", "completion_column", "label_column", "labels")
_OF_SENSITIVE = ("user_column", "format", "one_record_each", "accept_doubts", "public_tokenizer")
_OF_TRAINING = ("workers", "other_people", "one_record_each", "public_tokenizer", "out")


@entry_point
def auto(
    sensitive: Data | Sequence[StrPath],
    *,
    epsilon: Number,
    flops: Number | None = None,
    hours: Number | None = None,
    delta: Number | None = None,
    public_text: Data | Sequence[StrPath] = (),
    models: AnyModel | Sequence[AnyModel] = (),
    lora: Number | None = None,
    freeze: str | Sequence[str] | None = None,
    variant: str | None = None,
    name: str | None = None,
    text_column: str | None = None,
    public_text_column: str | None = None,
    user_column: str | None = None,
    one_record_each: bool = False,
    accept_doubts: bool = False,
    public_tokenizer: bool = False,
    messages_column: str | None = None,
    prompt_column: str | None = None,
    completion_column: str | None = None,
    label_column: str | None = None,
    labels: StrPath | Sequence[str | int] | None = None,
    pack: bool = False,
    record: str | None = None,
    format: str | None = None,
    seq_len: Number | None = None,
    tokenizer: Data | None = None,
    vocab_size: Number | None = None,
    max_tokens: Number | None = None,
    sequences_per_individual: Number = 1,
    memory: Number | None = None,
    sweep_overrides: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    workers: Number | None = None,
    eval_data: Data | None = None,
    other_people: bool = False,
    out: StrPath | None = None,
    register: str | None = None,
    yes: bool = False,
    again: bool = False,
    dry_run: bool = False,
    workspace: StrPath | None = None,
    confirm: Callable[[AutoDesign], bool] | None = None,
    progress: Callable[[AutoProgress], None] = lambda update: None,
) -> AutoResult | AutoDesign:
    """Prepare, sweep, fit, plan and train. It returns `train`'s result, with the law, plan and report.

    Each text is files, or a prepared dataset. Give `flops` for the private run, or `hours` for all the work.
    Without `public_text` there is no sweep, and the one model is planned by rules of thumb. The options from
    `text_column` to `max_tokens` are `prepare`'s. Those from `overrides` to `register` are `train`'s, but
    `overrides` takes only `execution` and `log_every`.

    Privacy is spent only with `yes`, or if `confirm` accepts the design. A `dry_run` returns that design.
    The same call resumes, and for finished work spends nothing. Once `name` has spent privacy, other settings
    or text need `again`. `progress` is called as each stage begins, goes on and ends.
    """
    from dp_sweeps.api.auto_design import Calls, design, first_flops
    from dp_sweeps.api.auto_job import Job, Question
    from dp_sweeps.api.auto_texts import CHANGED, KEPT, Text, adopt, new_job, prepare_both
    from dp_sweeps.ledger.pointer import ledger_of

    given = locals()
    sweep_overrides, overrides = dict(sweep_overrides or {}), dict(overrides or {})
    asked = {
        "models": [named_model(model, lora, freeze) for model in listed(models)],
        "sweep_overrides": {key: str(value) for key, value in sweep_overrides.items() if not _of_speed(key)},
    }
    question = checked(Question, "auto", given | asked)
    form = {key: given[key] for key in (*_FORM, "pack", "record")}
    own = Text(listed(sensitive), form | {key: given[key] for key in _OF_SENSITIVE}, public=False)
    of_public = {"text_column": public_text_column or text_column, "max_tokens": max_tokens}
    stand_in = Text(listed(public_text), form | of_public, public=True)
    if not own.inputs:
        raise InputError("Give the sensitive text: files, folders, or a dataset prepared as sensitive.")
    if not stand_in.inputs and len(question.models) != 1:
        raise InputError(
            "Without public text, nothing can choose a model. Give one --model, or --public-text to sweep on."
        )
    if not question.models and (lora is not None or freeze is not None):
        raise InputError("--lora and --freeze need pretrained weights as --model.")
    name, planning = _name(name, own.inputs[0]), {"sequences_per_individual": sequences_per_individual}
    planning["memory"] = _memory(memory, overrides)
    home = refuse_job_tempdir(Workspace.at(workspace).root, "The workspace")
    folder = home / "auto" / name

    with exclusive_lock(folder, f"auto for {name}"), ExitStack() as afterwards:
        afterwards.callback(remove_folder, folder / CHANGED)
        progress({"stage": "prepare"})
        earlier = Job.read(folder)
        job = new_job(question, own, stand_in, first_flops(question))
        if earlier and earlier.question == question and question.hours:  # The guess depends on the machine.
            job = job.model_copy(update={"seq_len": earlier.seq_len, "vocab_size": earlier.vocab_size})
        data, public, said = prepare_both(job, own, stand_in, tokenizer, folder, name, other_people)
        if said:
            progress({"stage": "prepare", "result": said})
        datasets = {"sensitive": data} | ({"public": public} if public else {})
        fingerprints = {kind: dataset.manifest.fingerprint for kind, dataset in datasets.items()}
        job = job.model_copy(update={"fingerprints": fingerprints})
        changed = job.differences(earlier) if earlier else []
        if earlier and not changed:
            job = earlier
        spent = ledger_of(Workspace.at(home), data.path).runs()
        if changed and spent and not again:
            raise InputError(
                f"{name} has already spent privacy, on {spent[-1]}, and this differs in: "
                f"{', '.join(changed)}. Repeat the earlier settings and text to resume it; text that it "
                f"prepared is in {folder / KEPT}. --again trains another model, and spends more. Unrelated "
                "text needs a --name of its own."
            )

        training = {key: given[key] for key in _OF_TRAINING} | {"overrides": overrides}
        training["eval_data"] = eval_data or (public and public.path)
        training["register"] = register or f"{name}-model"
        calls = Calls(name, question, data, public, home, sweep_overrides, planning, training)
        progress({"stage": "design"})
        designed = design(calls, job)
        designed["warnings"] = [*(said["warnings"] if said else ()), *designed["warnings"]]
        progress({"stage": "design", "result": designed})
        if dry_run:
            return designed

        def agree(shown: AutoDesign) -> None:
            if len(shown["train"]["ledger"]["runs"]) > 1 and not again:
                raise InputError(
                    f"This data has already spent privacy, on {shown['train']['ledger']['runs'][-2]['run']}. "
                    "A new run adds to the total ε. To pay for one, give --again."
                )
            if not (yes or (confirm and confirm(shown))):
                raise InputError("Stopped, and no privacy was spent. To go ahead unasked, give --yes.")

        def agree_again(shown: AutoDesign) -> None:
            progress({"stage": "design", "result": shown})
            agree(shown)

        if designed["provisional"] or designed["train"]["status"] == "new":
            agree(designed)
        calls = replace(calls, sensitive=adopt(data, folder))
        job = job.model_copy(update={"flops": designed["flops"]})
        job.write(folder)
        result = _run(calls, job, designed, agree_again, folder, progress)
    result["warnings"] = list(dict.fromkeys([*(said["warnings"] if said else ()), *result["warnings"]]))
    return result


def _run(
    calls: "Calls",
    job: "Job",
    agreed: AutoDesign,
    agree: Callable[[AutoDesign], None],
    folder: Location,
    progress: Callable[[AutoProgress], None],
) -> AutoResult:
    """Each stage that the job's record lacks, then `train`, which keeps its own."""
    from dp_sweeps.api.auto_design import exceeds, law_plan, with_plan

    flops, warnings = job.flops or 0, []
    law, plan, page = (folder / file for file in ("law.json", "plan.json", "report.html"))

    def stage(name: str, work: Callable[[], Any]) -> Any:
        progress({"stage": name})
        if not (result := job.results.get(name)):
            result = work()
            if name != "train":
                job.results[name] = result
                job.write(folder)
        progress({"stage": name, "result": result})
        warnings.extend(result["warnings"])
        return result

    def updates(name: str) -> Callable[[Any], None]:
        return lambda update: progress({"stage": name, "update": update})

    fitted = None
    if calls.public:
        swept = stage("sweep", lambda: calls.sweep(flops, progress=updates("sweep")))
        fitted = stage("fit", lambda: fit(swept, law, register=swept["name"], workspace=calls.workspace))
        planned = stage("plan", lambda: law_plan(calls, job, agreed, law, plan))
    else:
        planned = stage("plan", lambda: calls.plan_by_rule(flops, calls.question.models[0], out=plan))
    stage("report", lambda: report_on_plan(planned, fitted, page, calls.planning, calls.workspace))
    real = with_plan(calls, job, planned) if agreed["provisional"] else agreed
    is_new = real["train"]["status"] == "new"
    if is_new and exceeds(real, agreed):
        agree(real)
    # The operator has agreed to the runs that the design showed, and to no run that came since.
    again = is_new and len(agreed["train"]["ledger"]["runs"]) == len(real["train"]["ledger"]["runs"]) > 1
    trained: TrainResult = stage(
        "train", lambda: calls.train(planned, again=again, progress=updates("train"))
    )
    files = {"law": str(law) if calls.public else None, "plan": str(plan), "report": str(page)}
    return cast(AutoResult, trained | files | {"warnings": warnings})


def _name(given: str | None, first_input: Any) -> str:
    if given is None:
        stem = locate(path_of(first_input)).name.partition(".")[0]
        return re.sub(r"[^\w-]+", "-", stem, flags=re.ASCII).strip("-")[:80] or "sensitive"
    if not re.fullmatch(r"\w[\w.-]{0,79}", given):
        raise InputError(f"{given!r} cannot be the --name. Use up to 80 letters, digits, '-', '_' and '.'.")
    return given


def _of_speed(key: str) -> bool:
    return key.strip().casefold().partition(".")[0] == "execution"


def _memory(given: Number | None, overrides: Mapping[str, Any]) -> Any:
    """In GB, for the planner's limit on bands. On a cluster this machine's says nothing of the workers'."""
    from dp_sweeps.cluster import joins
    from dp_sweeps.training.placement import Placement

    settings = overridden({}, overrides)
    if others := sorted(settings.keys() - {"execution", "log_every"}):
        raise InputError(
            f"`auto` plans the run itself, so it cannot set {others[0]}. Set only execution and log_every, "
            "or use `dp-sweeps train` on its plan."
        )
    with as_input_error("execution"):
        execution = Execution.model_validate(settings.get("execution", {}))
    return given or (None if joins() else Placement.of(execution).memory_bytes / 1e9)
