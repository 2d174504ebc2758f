"""A private run from top to bottom: resolve, admit, execute, publish."""

from collections.abc import Callable
from typing import Any

from dp_sweeps.private_run.admit import admit
from dp_sweeps.private_run.execute import executed, measured
from dp_sweeps.private_run.publish import find_finished, foreseen, publish
from dp_sweeps.private_run.resolve import Resolved
from dp_sweeps.store.files import Location


def train_privately(
    job: Resolved,
    *,
    out: Location | None,
    registered_as: tuple[str, str] | None,
    again: bool,
    dry_run: bool,
    progress: Callable[[Any], None],
) -> dict[str, Any]:
    """Start, resume or find the run that `resolve` gave. Every check comes before the reservation."""
    if job.run.exported is not None:
        run = find_finished(job, out)
        return (
            foreseen(job, job.ledger.summary(keep=False), {}) if dry_run else publish(job, run, registered_as)
        )

    out = out or job.workspace.root / "models" / job.run.name
    admitted = admit(job, out, again, dry_run)
    job.warnings.extend(admitted.warnings)
    if dry_run:
        return foreseen(job, admitted.summary, measured(job))

    from dp_sweeps.private_run.export import export

    with executed(job, admitted, progress):
        run = export(job.run, job.dataset, job.workspace, job.ledger.summary(), out, job.request.spec.merge)
    return publish(job, run, registered_as)
