"""The last stage of a private run: registering its model, and the result that `train` returns.

MLflow gets only what the guarantee covers.
"""

import re
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from dp_sweeps import tracking
from dp_sweeps.privacy.statement import JSON_FILE, TEXT_FILE, Statement
from dp_sweeps.privacy.statement_text import code_span
from dp_sweeps.privacy.summary import Headline, Summary
from dp_sweeps.privacy.verification import ADAPTER_FILE, read_statement
from dp_sweeps.private_run.exporting import find_model
from dp_sweeps.private_run.record import PrivateRun
from dp_sweeps.private_run.resolve import Resolved
from dp_sweeps.spec import InputError, RunError, flag, setting
from dp_sweeps.store.files import Location, local_copy, locate
from dp_sweeps.store.workspace import Workspace
from dp_sweeps.tracking import registry
from dp_sweeps.tracking.client import artifact_link, experiment_id, log_metrics, log_params

if TYPE_CHECKING:
    from mlflow import MlflowClient

_ABOUT = "Private models trained by dp-sweeps."
_EXPERIMENT = "private runs"
_TAG = "dp_sweeps.private_run"
_STEPS_TAG = "dp_sweeps.steps_released"
_TRAINED = "These settings were already trained on this data"
_MEASURED = ("device", "workers", "microbatch", "memory_bytes", "device_memory_bytes", "seconds_per_step")


def find_finished(job: Resolved, out: Location | None) -> PrivateRun:
    """A run that was exported earlier, with the place where its model is now."""
    run = job.run
    again = f"Training with {flag('again', True)} makes another, and spends more of the privacy budget."
    folder = find_model(run, job.workspace, out)
    if folder is None:
        lost = f"is not at {run.exported}" if run.exported else "was lost"
        raise InputError(
            f"{_TRAINED}, as {run.name}, but its model {lost}. If it was moved, give its folder as "
            f"{flag('out')}. Only if it is gone: {again}"
        )
    remark = again if str(folder) == run.exported else f"It is now in {folder}."
    job.warnings.append(f"{_TRAINED}, so this is the earlier model. {remark}")
    if job.request.spec.merge:
        job.warnings.append("It is exported as it was. PEFT's merge_and_unload() merges it at no cost in ε.")
    return run.changed(exported=str(folder))


def publish(job: Resolved, run: PrivateRun, registered_as: tuple[str, str]) -> dict[str, Any]:
    """Register an exported run's model. The result takes its guarantee from the exported statement."""
    folder = locate(str(run.exported))
    last = run.points[-1]
    warnings = job.warnings
    if run.diverged:
        with suppress(RunError):
            log_progress(job, run)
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
        model_uri, said = register_model(job, run, statement, registered_as)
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
        "starting_weights": statement.starting_weights and statement.starting_weights.name,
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
        **run.learner.trained.model_dump(include={"task", "params", "trained_params"}),
        "predicted_loss": job.predict(run.mechanism.steps),
        "ledger": summary.model_dump(mode="json", exclude={"notices"}),
        **{key: measured.get(key) for key in _MEASURED},
        "steps_left": steps_left,
        "seconds": steps_left * measured.get("seconds_per_step", 0.0),
        "warnings": [*job.warnings, *summary.notices],
    }


def log_progress(job: Resolved, run: PrivateRun) -> None:
    with registry.reaching_mlflow(job.workspace, f"log {run.name}") as client:
        logged = _logged(client, job, run)
        if run.exported and run.diverged:
            client.set_terminated(logged.run_id, "FAILED", end_time=logged.start_time)


def register_model(
    job: Resolved, run: PrivateRun, statement: Statement, registered_as: tuple[str, str]
) -> tuple[str, list[str]]:
    """Log the exported folder in a pyfunc model, and register it, once. Returns its address and warnings.

    `registered_as` is a name and an alias. An empty name stands for the dataset's. An empty alias stands for
    the usual one, which is then never taken from an unrelated model.
    """
    default_name = re.sub(r"[^\w.-]+", "-", statement.dataset).strip("-.") or "private-model"
    name = registered_as[0] or default_name
    alias = registered_as[1] or registry.ALIAS
    with registry.reaching_mlflow(job.workspace, f"register {name}") as client:
        logged = _logged(client, job, run)
        if versions := client.search_model_versions(f"name = '{name}' and run_id = '{logged.run_id}'"):
            number = int(versions[0].version)
        else:
            _log_model(client, logged.run_id, run)
            about = (
                f"A {run.learner.trained.task} trained by dp-sweeps on {code_span(statement.dataset)} at "
                f"{statement.headline.figures}. {statement.headline.basis}\n\n"
                + (f"{statement.score.sentence}\n\n" if statement.score else "")
                + f"[The privacy statement]({artifact_link(logged, TEXT_FILE)}) says what that covers."
            )
            tags = {"dataset": statement.dataset, "model": run.learner.outcomes[run.points[-1].chosen].title}
            number = registry.register_version(client, logged, name, _ABOUT, about, tags)
        client.set_terminated(logged.run_id, end_time=logged.start_time)
        if statement.score and statement.score.is_useless:
            return f"models:/{name}/{number}", [f"{statement.score.sentence} It gets no alias in MLflow."]
        model = client.get_registered_model(name)
        holder = client.get_model_version_by_alias(name, alias) if alias in model.aliases else None
        held_by = client.get_run(holder.run_id).data.tags.get(_TAG) if holder and holder.run_id else None
        is_unrelated = holder is not None and held_by not in [each.run for each in statement.ledger.runs]
        if is_unrelated and not registered_as[1]:
            return f"models:/{name}/{number}", [
                f"models:/{name}@{alias} names another model, and still does. To give this one an alias, "
                f"repeat the command with {flag('register', 'NAME')}, which spends no privacy."
            ]
        client.set_registered_model_alias(name, alias, number)
    address = f"models:/{name}@{alias}"
    moved = f"{address} now names this model, and no longer models:/{name}/{holder and holder.version}."
    return address, [moved] if is_unrelated else []


def _log_model(client: "MlflowClient", run_id: str, run: PrivateRun) -> None:
    """The statement is also at the top of the run's artifacts, since the model's folder lies three deep."""
    start = run.learner.starting_weights
    adapters = [f"peft=={version('peft')}"] if run.learner.trained.lora else []
    with TemporaryDirectory() as scratch, local_copy(locate(str(run.exported))) as exported:
        artifacts = {"folder": str(exported)}
        if start and not start.revision and (exported / ADAPTER_FILE).is_file():
            # An adapter does not say where its base's folder is, so the model carries those weights.
            base = Path(scratch, registry.BASE_FOLDER)
            base.mkdir()
            with local_copy(locate(start.address)) as weights:
                for pattern in ("*config.json", "*.safetensors*", "pytorch_model*"):
                    for file in weights.glob(pattern):
                        shutil.copyfile(file, base / file.name)
            artifacts["base"] = str(base)
        registry.save_pyfunc(
            Path(scratch, "model"),
            Path(tracking.__file__).with_name("private_model_code.py"),
            artifacts,
            [f"transformers=={version('transformers')}", "torch", *adapters],
        )
        client.log_artifacts(run_id, str(Path(scratch, "model")), "model")
        client.log_artifact(run_id, str(exported / TEXT_FILE))


def logged_steps(workspace: Workspace, run: PrivateRun) -> int:
    """How many of the run's steps MLflow has seen released. A server outlives a restore of the workspace."""
    if not registry.has_mlflow_store(workspace):
        return 0
    with registry.reaching_mlflow(workspace, f"look up {run.name}") as client:
        return _steps_of(_found(client, run))


def log_steps(workspace: Workspace, run: PrivateRun, released: int) -> None:
    """Tell MLflow of a side release, which is numbered after the run's steps."""
    with registry.reaching_mlflow(workspace, f"log {run.name}") as client:
        for each in _found(client, run):
            client.set_tag(each.info.run_id, _STEPS_TAG, released)


def _found(client: "MlflowClient", run: PrivateRun) -> Any:
    experiment = client.get_experiment_by_name(_EXPERIMENT)
    return (
        client.search_runs([experiment.experiment_id], f"tags.`{_TAG}` = '{run.name}'") if experiment else []
    )


def _steps_of(found: Any) -> int:
    return int(found[0].data.tags.get(_STEPS_TAG, 0)) if found else 0


def _logged(client: "MlflowClient", job: Resolved, run: PrivateRun) -> Any:
    """The run in MLflow, brought up to date. Its times are all midnight, since speed depends on the data."""
    experiment = experiment_id(client, job.workspace, _EXPERIMENT)
    midnight = int(time.time()) // 86_400 * 86_400_000
    found = _found(client, run)
    logged = (found[0] if found else client.create_run(experiment, midnight, {_TAG: run.name}, run.name)).info
    settings = {
        "epsilon": job.epsilon,
        "delta": run.delta,
        "model": " or ".join(each.title for each in run.learner.outcomes),
        "params": run.learner.trained.params,
        **run.mechanism.model_dump(exclude_none=True),
        **run.learner.model_dump(exclude={"shape", "schedule", "encoders"}),
    }
    if not (found and found[0].data.params):
        log_params(client, logged.run_id, settings)
    if run.points and run.points[-1].step > _steps_of(found):  # An old copy of the run must not lower it.
        client.set_tag(logged.run_id, _STEPS_TAG, run.points[-1].step)
    # MLflow stores a value once if its step and time repeat too.
    losses = [("public_eval_loss", point.eval_loss, point.step) for point in run.points]
    losses += [("predicted_loss", job.predict(point.updates), point.step) for point in run.points]
    for point in run.points:
        figures = point.score.model_dump(exclude={"metric"}) if point.score else {}
        losses += [(f"score_{name}", figure, point.step) for name, figure in figures.items()]
    log_metrics(client, logged.run_id, [(key, loss, logged.start_time, step) for key, loss, step in losses])
    return logged
