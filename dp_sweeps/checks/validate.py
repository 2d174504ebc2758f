"""Training the runs that put plans to the test, or reusing them from the workspace."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from dp_sweeps.data.dataset import Dataset
from dp_sweeps.planning.validation import Validation
from dp_sweeps.spec.run import Execution
from dp_sweeps.spec.settings import as_input_error
from dp_sweeps.store.workspace import Assignment, Workspace
from dp_sweeps.training.public_run import execute


def run_validations(
    checks: Sequence[tuple[str, Validation]],
    seeds: int,
    dataset: Dataset,
    workspace: Workspace,
    device: str,
    progress: Callable[[str], None],
) -> dict[str, Any]:
    """`checks` pairs each plan's name with its validation. A run that several share is trained once."""
    with as_input_error("Cannot validate"):
        execution = Execution.model_validate({"device": device, "cpus_per_worker": torch.get_num_threads()})
    roles = {
        run: each.role for _, check in checks for each in check.settings for run in check.runs(each, seeds)
    }
    stored = {run: workspace.read_run(run.id) for run in roles}
    records = {run: kept for run, kept in stored.items() if kept and kept.status in ("finished", "diverged")}
    missing = [run for run in roles if run not in records]
    for number, run in enumerate(missing, 1):
        progress(
            f"Run {number} of {len(missing)}: the {roles[run]} model, {run.recipe.shape.name}, "
            f"for {run.steps:,} steps of {run.batch_size:,} ({run.flops:.2g} FLOPs)"
        )
        assignment = Assignment(spec=run, data=dataset.path, workspace=workspace.root, execution=execution)
        records[run] = execute(assignment)
    verdicts, warnings = [], []
    for name, check in checks:
        verdict = check.verdict(
            [[records[run] for run in check.runs(each, seeds)] for each in check.settings]
        )
        verdicts.append({"plan": name} | verdict)
        warnings += [f"{name}: {warning}" if len(checks) > 1 else warning for warning in verdict["warnings"]]
    return {
        "plans": verdicts,
        "seeds": seeds,
        "runs": len(roles),
        "reused": len(roles) - len(missing),
        "devices": sorted({record.device for record in records.values()}),
        "warnings": warnings,
    }
