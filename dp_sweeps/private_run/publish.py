"""The last stage of a private run: registering its model, and the result that `train` returns."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from dp_sweeps.privacy.statement import JSON_FILE, TEXT_FILE
from dp_sweeps.privacy.summary import Headline, Summary
from dp_sweeps.privacy.verification import read_statement
from dp_sweeps.private_run import model_folder
from dp_sweeps.private_run.record import PrivateRun
from dp_sweeps.private_run.registering import log_progress, register_model
from dp_sweeps.private_run.resolve import Resolved
from dp_sweeps.spec.errors import InputError, RunError, flag, setting
from dp_sweeps.store.files import Location, locate

_TRAINED = "These settings were already trained on this data"
_MEASURED = ("device", "workers", "microbatch", "memory_bytes", "device_memory_bytes", "seconds_per_step")


def find_finished(job: Resolved, out: Location | None) -> PrivateRun:
    """A run that was exported earlier, with the place where its model is now."""
    run = job.run
    again = (
        f"Training its plan with {flag('again', True)} makes another, and spends more of the privacy budget."
    )
    if folder := model_folder.find(run, job.workspace, out):
        remark = again if str(folder) == run.exported else f"It is now in {folder}."
        job.warnings.append(f"{_TRAINED}, so this is the earlier model. {remark}")
        if job.request.spec.merge:
            job.warnings.append(
                "It is exported as it was. PEFT's merge_and_unload() merges an adapter at no cost in ε."
            )
        return run.model_copy(update={"exported": str(folder)})
    if run.exported:
        raise InputError(
            f"{_TRAINED}, as {run.name}, but its model is not at {run.exported}. If it was moved, give its "
            f"folder as {flag('out')}. Only if it is gone: {again}"
        )
    raise InputError(f"{_TRAINED}, as {run.name}, but its model was lost. {again}")


def publish(job: Resolved, run: PrivateRun, registered_as: tuple[str, str] | None) -> dict[str, Any]:
    """Register an exported run's model. The result takes its guarantee from the exported statement."""
    folder = locate(str(run.exported))
    last = run.points[-1]
    warnings = job.warnings
    if run.diverged:
        with suppress(RunError):
            log_progress(job.workspace, run, job.epsilon, job.predict)
        loss = "" if last.eval_loss is None else f", with a loss of {last.eval_loss:.3g} on public text"
        raise RunError(
            f"{run.name} had diverged at step {last.step:,}{loss}, so its model is of no use and is not "
            f"registered. Its cost stays in the ledger, and its statement is {folder / JSON_FILE}. Find a "
            f"lower learning rate on public text. Training its plan with {setting('learning_rate')} spends "
            "more."
        )
    statement = read_statement(folder / JSON_FILE)
    if lost := run.mechanism.steps - last.updates:
        warnings.append(
            f"The run stopped {lost:,} steps early: it had been charged for steps that a kill lost."
        )
    try:
        model_uri, said = register_model(job.workspace, run, job.epsilon, job.predict, registered_as)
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
        "predicted_loss": job.predict(last.updates),
        "eval_loss": last.eval_loss,
        "warnings": [*warnings, *statement.notices],
    }


def foreseen(job: Resolved, summary: Summary, measured: Mapping[str, Any]) -> dict[str, Any]:
    """What a dry run reports. Nothing in it depends on the sensitive text, but for N.

    `summary` is the ledger as it would be with the run. A run that is over has nothing `measured`.
    """
    run = job.run
    if run.exported is None:
        status = "unfinished" if job.is_reserved else "new"
        steps_left = run.mechanism.steps - sum(each.recorded for each in summary.runs if each.run == run.name)
    else:
        status = "diverged" if run.diverged else "finished"
        steps_left = 0
    return {
        "dry_run": True,
        "status": status,
        "epsilon": job.epsilon,
        "delta": run.delta,
        "headline": Headline.of(summary).model_dump(),
        "unit": summary.unit,
        **run.mechanism.reported,
        "params": run.learner.trained.params,
        "predicted_loss": job.predict(run.mechanism.steps),
        "ledger": summary.model_dump(mode="json", exclude={"notices"}),
        **{key: measured.get(key) for key in _MEASURED},
        "steps_left": steps_left,
        "seconds": steps_left * measured.get("seconds_per_step", 0.0),
        "warnings": [*job.warnings, *summary.notices],
    }
