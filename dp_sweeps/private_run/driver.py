"""A private run from top to bottom, with the starting and watching of its workers, here or on Ray."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from dp_sweeps import cluster
from dp_sweeps.cluster import MLFLOW_SECONDS, run_together
from dp_sweeps.ledger.ledger import Past
from dp_sweeps.privacy.summary import Summary
from dp_sweeps.private_run import exporting
from dp_sweeps.private_run.admit import admit
from dp_sweeps.private_run.publish import find_finished, foreseen, log_progress, publish
from dp_sweeps.private_run.record import PrivateAssignment, PrivateRun
from dp_sweeps.private_run.resolve import Resolved
from dp_sweeps.private_run.stopwatch import Stopwatch
from dp_sweeps.spec import InputError, RunError
from dp_sweeps.spec.run import Execution
from dp_sweeps.store.files import Location, remove_folder
from dp_sweeps.store.outages import every, waiting_out_outages
from dp_sweeps.store.workspace import exclusive_lock, machine_id

Progress = Callable[[Any], None]


def train_privately(
    job: Resolved,
    *,
    out: Location | None,
    registered_as: tuple[str, str],
    again: bool,
    dry_run: bool,
    progress: Progress,
    stopwatch: Stopwatch | None = None,
) -> dict[str, Any]:
    """Start, resume or find the run that `resolve` gave. Every check comes before the reservation.

    A dry run with a `stopwatch` is a quick one, which leaves the rehearsals to the real run.
    """
    if job.run.exported is not None:
        run = find_finished(job, out)
        if dry_run:
            return foreseen(job, job.ledger.summary(keep=False), {})
        return publish(job, run, registered_as)

    out = out or job.workspace.root / "models" / job.run.name
    past, summary = admit(job, out, again, dry_run)
    if dry_run and stopwatch:
        return foreseen(job, summary, stopwatch.read(job, partial(_measure, job, rehearse=False)))
    exporting.rehearse(job, summary)
    if dry_run:
        return foreseen(job, summary, _measure(job, rehearse=True))
    with _placed(job.request.spec.execution) as execution, _locked(job):
        run = _execute(job, execution, past, summary, out, progress)
    return publish(job, run, registered_as)


def _execute(
    job: Resolved, execution: Execution, past: Past, summary: Summary, out: Location, progress: Progress
) -> PrivateRun:
    """Train the run to its last step, and export it."""
    from dp_sweeps.private_run.worker import execute_private

    run = job.run
    workspace = job.workspace
    ledger = job.ledger
    about = {"run": run.name, "resumed": job.is_reserved, "epsilon": job.epsilon, "delta": run.delta}
    about |= run.mechanism.reported | {"warnings": [*job.warnings, *summary.notices]}

    def report() -> None:
        points = PrivateRun.read(workspace, run.name).points
        rows = [point.model_dump() | {"predicted_loss": job.predict(point.updates)} for point in points]
        progress(about | {"points": rows})

    def mirror() -> None:
        with suppress(RunError):  # Registering tries again, and warns.
            if ledger.holds(run.name):
                log_progress(job, PrivateRun.read(workspace, run.name))

    report()  # The warnings come before anything is reserved.
    ledger.enter(past)
    assignment = PrivateAssignment(
        run=run.name,
        data=job.dataset.path,
        eval_data=job.eval_data,
        workspace=workspace.root,
        charged_in=ledger.workspace.root,
        earlier_runs=(*job.earlier_runs, *past.runs),
        machine=machine_id(),
        log_every=job.request.spec.steps_per_point,
        execution=execution,
    )
    with every(workspace.refresh_seconds, report), every(MLFLOW_SECONDS, mirror):
        failed = f"{run.name} failed. The same command resumes it."
        _on_workers(
            partial(execute_private, assignment),
            execution,
            failed,
            lambda: len(PrivateRun.read(workspace, run.name).points),
        )
    with waiting_out_outages():
        ledger.update_pointers()
        report()
        return exporting.export(job, out)


def _measure(job: Resolved, rehearse: bool) -> dict[str, Any]:
    from dp_sweeps.private_run.worker import measure

    with _placed(job.request.spec.execution) as execution:
        work = partial(measure, job.run.learner, job.run.mechanism, job.dataset, execution, rehearse)
        return _on_workers(work, execution, "The dry run failed.")


@contextmanager
def _locked(job: Resolved) -> Iterator[None]:
    """Write the run's record and lock it. Its first worker reserves its cost, once all have taken a step."""
    run = job.run
    workspace = job.workspace
    ledger = job.ledger
    folder = workspace.private(run.name)
    is_new = not folder.exists()
    ledger.update_pointers()  # Workers may only be able to read the dataset's folder.
    if is_new:
        run.write(workspace)
    with exclusive_lock(folder, f"The run {run.name}"):
        stored = PrivateRun.read(workspace, run.name)
        if stored.exported is not None:
            raise InputError(f"Another command has just finished {run.name}. Repeat this one for its result.")
        stored.changed(learner=run.learner, declared=run.declared).write(workspace)
        try:
            yield
        except (InputError, RunError) as error:
            if is_new and not ledger.holds(run.name):
                remove_folder(folder)
                error.args = (f"{error} No privacy budget was spent.",)
            raise


@contextmanager
def _placed(execution: Execution) -> Iterator[Execution]:
    """Check that the run fits, before anything is reserved. One worker on this machine needs no Ray."""
    if _on_ray(execution):
        with cluster.connected():
            yield cluster.place(execution, cluster.nodes(execution.device))
    else:
        yield execution


def _on_workers(
    work: Callable[[], Any], execution: Execution, failed: str, checkpoints: Callable[[], int] | None = None
) -> Any:
    if not _on_ray(execution):
        return work()
    from ray.train import TrainingFailedError

    try:
        return run_together(work, execution, checkpoints)
    except TrainingFailedError as error:
        raise RunError(f"{failed} {error}") from None


def _on_ray(execution: Execution) -> bool:
    return execution.workers > 1 or bool(os.environ.get("RAY_ADDRESS"))
