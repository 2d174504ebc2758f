"""A private run from top to bottom. Each stage is in the module of its name.

1. `resolve` finds which run the settings and the data stand for: a new, an unfinished or a finished one.
2. `admit` raises every reason not to start or resume it.
3. `execute` starts the workers. They reserve the run's cost in the ledger, and then train (`worker.py`).
4. `publish` registers the exported model, and returns the result.
"""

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
        if dry_run:
            return foreseen(job, job.ledger.summary(keep=False), {})
        return publish(job, run, registered_as)

    out = out or job.workspace.root / "models" / job.run.name
    admitted = admit(job, out, again, dry_run)
    job.warnings.extend(admitted.warnings)
    if dry_run:
        return foreseen(job, admitted.summary, measured(job))

    from dp_sweeps.private_run.exporting import export  # It loads torch.

    with executed(job, admitted, progress):
        run = export(job, out)
    return publish(job, run, registered_as)
