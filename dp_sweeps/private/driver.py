"""A private run seen from outside: finding or reserving it, running it, and registering its model."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from dp_sweeps.cluster import connect
from dp_sweeps.cluster.workers import MLFLOW_SECONDS, RETRIES, every, run_together
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.data.manifest import Manifest
from dp_sweeps.ledger.ledger import Ledger
from dp_sweeps.ledger.pointer import ledger_of
from dp_sweeps.ledger.store import Entry
from dp_sweeps.planning.plan import Plan
from dp_sweeps.privacy.accountant import certify
from dp_sweeps.privacy.statement import JSON_FILE, TEXT_FILE
from dp_sweeps.privacy.verification import read_statement
from dp_sweeps.private import evidence, forecast, model_folder
from dp_sweeps.private.dry_run import foreseen
from dp_sweeps.private.request import ResolvedTraining, resolve_training
from dp_sweeps.spec.errors import InputError, RunError
from dp_sweeps.spec.run import Execution, Recipe
from dp_sweeps.store.files import Location, StrPath, locate, refuse_job_tempdir, remove_folder
from dp_sweeps.store.locks import exclusive_lock
from dp_sweeps.store.outages import waiting_out_outages
from dp_sweeps.store.s3 import S3Path
from dp_sweeps.store.workspace import Workspace
from dp_sweeps.tracking.private_models import Prediction, log_progress, register_model
from dp_sweeps.tracking.registry import name_and_alias
from dp_sweeps.training.private_record import PrivateAssignment, PrivateRun
from dp_sweeps.training.weights import resolve_weights

_TRAINED = "These settings were already trained on this data"
T = TypeVar("T")
_AGAIN = "Training its plan with --again makes another, and spends more of the privacy budget."


def train_privately(
    plan: Location | Plan,
    dataset: Dataset,
    overrides: Mapping[str, Any],
    workspace: Workspace,
    *,
    eval_data: StrPath | None,
    out: StrPath | None,
    register: str,
    again: bool,
    other_people: bool,
    dry_run: bool,
    progress: Callable[[Any], None],
) -> dict[str, Any]:
    """Start, resume or find the run of these settings. Every check comes before the reservation."""
    manifest = dataset.manifest
    if manifest.public:
        raise InputError(
            f"{dataset.path} was prepared as public. `train` is for text prepared with --sensitive; "
            "to try a plan on public text, use `dp-sweeps validate`."
        )
    request = resolve_training(
        plan, overrides, manifest, lambda ref, said: resolve_weights(ref, dataset, said, check=False)
    )
    registered_as = name_and_alias(register)
    warnings = list(request.warnings)
    ledger = ledger_of(workspace, dataset.path)
    if ledger.folder.parent != workspace.root:
        warnings.append(f"This dataset's ledger is in {ledger.folder}, and the run is charged there.")
    law = forecast.law_of(request, workspace, warnings)
    public = forecast.public_text(eval_data, law, manifest, request.recipe.shape, warnings, dataset.path)
    predict = forecast.prediction(law, request, manifest, warnings)
    epsilon = certify(request.mechanism, request.spec.delta).epsilon

    earlier = _earlier_run(workspace, ledger, manifest, request, again)
    run = earlier or PrivateRun.new(
        manifest, request.recipe, request.mechanism, request.spec.delta, request.spec.generator
    )
    if run.generator != request.spec.generator:
        warnings.append(f"{run.name} began with the {run.generator} generator, and keeps it.")

    resumed = earlier is not None and ledger.holds(run.name)  # A kill may have come before the reservation.

    def report() -> None:
        points = PrivateRun.read(workspace, run.name).points
        rows = [point.model_dump() | {"predicted_loss": predict(point.updates)} for point in points]
        about = {"run": run.name, "resumed": resumed, "epsilon": epsilon, "delta": run.delta}
        progress(about | run.mechanism.reported | {"points": rows, "warnings": list(warnings)})

    def mirror() -> None:
        with suppress(RunError):  # Registering tries again, and warns.
            if ledger.holds(run.name):
                log_progress(workspace, PrivateRun.read(workspace, run.name), epsilon, predict)

    def dry_result(history: list[Entry], measured: Mapping[str, Any]) -> dict[str, Any]:
        summary = ledger.summary(preview=history, keep=False)
        return foreseen(run, ledger.holds(run.name), summary, measured) | {
            "epsilon": epsilon,
            "predicted_loss": predict(run.mechanism.steps),
            "warnings": warnings + list(summary.notices),
        }

    if run.exported is None:
        from dp_sweeps.private.export import export

        refuse_job_tempdir(workspace.root, "The workspace")
        target = workspace.root / "models" / run.name if out is None else locate(out)
        evidence.refuse_rollback(run, ledger, workspace, target)
        model_folder.check(refuse_job_tempdir(target, "The model"), run.name, workspace)
        check_reach(ledger, workspace)
        run = run.model_copy(update={"other_people": run.other_people or other_people})
        warnings += ledger.check_overlap(run.name, run.other_people)
        if not (resumed or run.other_people):
            warnings += evidence.check_swept_text(law, dataset, workspace)
        swept = (request.plan and request.plan.swept) or (law and law.provenance)
        past = evidence.unentered(run, manifest, ledger, workspace)
        # Such a sweep ran on a copy of this text, prepared as public.
        sweep = swept.sweep if swept and swept.text_hash == manifest.text_hash else past.sweep
        warnings += past.warnings
        history = ledger.preview(run.name, run.mechanism, run.delta, sweep, past.runs.values())
        if dry_run:
            with _placed(request.spec.execution) as execution:
                work = partial(_measure, run.recipe, run.mechanism, dataset, execution)
                return dry_result(history, _on_workers(work, execution, 0, "The dry run failed."))
        for each in past.runs.values():
            ledger.enter_past(each)
        if sweep:
            ledger.note_sweep(sweep)
        with _placed(request.spec.execution) as execution, _locked(run, workspace, ledger):
            ledger.summary(preview=history)  # Export needs its figures, and `ledger` shows them meanwhile.
            assignment = PrivateAssignment(
                run=run.name,
                data=dataset.path,
                eval_data=public,
                workspace=workspace.root,
                log_every=request.spec.steps_per_point,
                execution=execution,
            )
            with every(workspace.refresh_seconds, report), every(MLFLOW_SECONDS, mirror):
                failed = f"{run.name} failed. The same command resumes it."
                _on_workers(partial(_execute, assignment), execution, RETRIES, failed)
            with waiting_out_outages():
                ledger.tie()
                report()
                run = export(run, dataset, workspace, target, request.spec.merge)
    elif folder := model_folder.find(run, workspace, None if out is None else locate(out)):
        remark = _AGAIN if str(folder) == run.exported else f"It is now in {folder}."
        warnings.append(f"{_TRAINED}, so this is the earlier model. {remark}")
        run = run.model_copy(update={"exported": str(folder)})
        if request.spec.merge:
            warnings.append(
                "It is exported as it was. PEFT's merge_and_unload() merges an adapter at no cost in ε."
            )
    elif run.exported:
        raise InputError(
            f"{_TRAINED}, as {run.name}, but its model is not at {run.exported}. If it was moved, give its "
            f"folder as --out. Only if it is gone: {_AGAIN}"
        )
    else:
        raise InputError(f"{_TRAINED}, as {run.name}, but its model was lost. {_AGAIN}")
    if dry_run:
        return dry_result(ledger.history(), {})
    return _register(run, workspace, epsilon, predict, registered_as, warnings)


def _register(
    run: PrivateRun,
    workspace: Workspace,
    epsilon: float,
    predict: Prediction,
    registered_as: tuple[str, str],
    warnings: list[str],
) -> dict[str, Any]:
    """Register a finished run's model. The result takes its guarantee from the exported statement."""
    folder, last = locate(str(run.exported)), run.points[-1]
    if run.diverged:
        with suppress(RunError):
            log_progress(workspace, run, epsilon, predict)
        loss = "" if last.eval_loss is None else f", with a loss of {last.eval_loss:.3g} on public text"
        raise RunError(
            f"{run.name} had diverged at step {last.step:,}{loss}, so its model is of no use and is not "
            f"registered. Its cost stays in the ledger, and its statement is {folder / JSON_FILE}. Find a "
            "lower learning rate on public text. Training its plan with --set learning_rate=... spends more."
        )
    statement = read_statement(folder / JSON_FILE)
    if lost := run.mechanism.steps - last.updates:
        warnings.append(
            f"The run stopped {lost:,} steps early: it had been charged for steps that a kill lost."
        )
    try:
        model_uri, said = register_model(workspace, run, epsilon, predict, *registered_as)
        warnings += said
    except RunError as error:
        model_uri = None
        warnings.append(f"The model is saved, but not registered; the same command tries again. {error}")
    return {
        "run": run.name,
        "model": str(folder),
        "statement": str(folder / JSON_FILE),
        "statement_text": str(folder / TEXT_FILE),
        "model_uri": model_uri,
        **statement.reported,
        **statement.model_dump(include={"membership_advantage", "unit", "updates"}),
        **run.mechanism.reported,
        "predicted_loss": predict(last.updates),
        "eval_loss": last.eval_loss,
        "warnings": [*warnings, *statement.notices],
    }


def _earlier_run(
    workspace: Workspace, ledger: Ledger, manifest: Manifest, request: ResolvedTraining, again: bool
) -> PrivateRun | None:
    """An unfinished run of these settings on this data; else, unless `again`, the last finished one."""
    order = {name: place for place, name in enumerate(ledger.run_names())}  # A copy has other file times.
    names = sorted(workspace.private_names(), key=lambda name: order.get(name, -1))
    runs = [PrivateRun.read(workspace, name) for name in names]

    def asked(run: PrivateRun) -> Recipe:
        """A run that began on version 1 data keeps its framing, also once that text is prepared again."""
        shape = request.recipe.shape.model_copy(update={"ends": run.recipe.shape.ends and manifest.ends})
        return request.recipe.model_copy(update={"shape": shape})

    wanted = (request.mechanism.identity, request.spec.delta)  # An earlier run keeps its own coefficients.
    same = [run for run in runs if run.recipe == asked(run) and (run.mechanism.identity, run.delta) == wanted]
    same = [run for run in same if run.is_on(manifest)]
    unfinished = [run for run in same if run.exported is None]
    candidates = unfinished if unfinished or again else same
    # An equal recipe may give a new address for the same starting weights.
    return candidates[-1].model_copy(update={"recipe": asked(candidates[-1])}) if candidates else None


def check_reach(ledger: Ledger, workspace: Workspace) -> None:
    """The first worker writes to the ledger."""
    on_s3 = isinstance(workspace.root, S3Path)
    if connect.joins() and on_s3 and not isinstance(ledger.folder, S3Path):
        raise InputError(
            f"This dataset's ledger is on a disk, in {ledger.folder}, which the cluster's workers may not "
            "see. If all nodes share that disk, use its workspace. If not, move that workspace to S3."
        )


@contextmanager
def _locked(run: PrivateRun, workspace: Workspace, ledger: Ledger) -> Iterator[None]:
    """Write the run's record and lock it. Its first worker reserves its cost, once all have taken a step."""
    new = not workspace.private(run.name).exists()
    ledger.tie()  # Workers may only be able to read the dataset's folder.
    if new:
        run.write(workspace)
    with exclusive_lock(workspace.private(run.name), f"The run {run.name}"):
        if (stored := PrivateRun.read(workspace, run.name)).exported is not None:
            raise InputError(f"Another command has just finished {run.name}. Repeat this one for its result.")
        if run.recipe.shape.pretrained or run.other_people != stored.other_people:
            stored.model_copy(update={"recipe": run.recipe, "other_people": run.other_people}).write(
                workspace
            )
        try:
            yield
        except (InputError, RunError) as error:
            if new and not ledger.holds(run.name):
                remove_folder(workspace.private(run.name))
                error.args = (f"{error} No privacy budget was spent.",)
            raise


@contextmanager
def _placed(execution: Execution) -> Iterator[Execution]:
    """Check that the run fits, before anything is reserved. One worker on this machine needs no Ray."""
    if _on_ray(execution):
        with connect.connected():
            yield connect.place(execution, connect.nodes(execution.device))
    else:
        from dp_sweeps.training.placement import Placement

        Placement.of(execution)
        yield execution


def _on_workers(work: Callable[[], T], execution: Execution, retries: int, failed: str) -> T:
    if not _on_ray(execution):
        return work()
    from ray.train import TrainingFailedError

    try:
        return run_together(work, execution, retries)
    except TrainingFailedError as error:
        raise RunError(f"{failed} {error}") from None


def _on_ray(execution: Execution) -> bool:
    return execution.workers > 1 or bool(os.environ.get("RAY_ADDRESS"))


def _execute(assignment: PrivateAssignment) -> None:
    from dp_sweeps.private.worker import execute_private

    with waiting_out_outages():
        execute_private(assignment)


def _measure(*arguments: Any) -> dict[str, Any]:
    from dp_sweeps.private.preflight import measure

    return measure(*arguments)
