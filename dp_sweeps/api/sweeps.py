"""`sweep`, from a spec and a dataset to loss curves; its `replay` on recorded curves; and its `status`."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from dp_sweeps.api.boundary import checked, entry_point, path_of, seed_count, with_paths
from dp_sweeps.api.laws import load_curves
from dp_sweeps.api.results import ReplayResult, Row, StatusResult, SweepResult
from dp_sweeps.spec.errors import InputError, suggestion
from dp_sweeps.spec.files import overridden, sweep_settings
from dp_sweeps.spec.numbers import Number
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.spec.sweep import Adaptive, RateSearch
from dp_sweeps.store.files import StrPath, locate, names_in
from dp_sweeps.store.s3 import is_s3
from dp_sweeps.store.workspace import STATUS_SECONDS, RunRecord, SweepStatus, Workspace

if TYPE_CHECKING:
    from dp_sweeps.sweep.search import Progress

_SILENT_SECONDS = 12 * STATUS_SECONDS
_DESIGN = {
    "noise_batch_ratios", "learning_rates", "batch_sizes", "steps", "log_every", "schedule", "optimizer",
    "bands", "probes",
}  # fmt: skip


@entry_point
def sweep(
    spec: StrPath | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    epsilon: Number | None = None,
    delta: Number | None = None,
    individuals: Number | None = None,
    flops: Number | None = None,
    dry_run: bool = False,
    allow_sensitive: bool = False,
    other_people: bool = False,
    workspace: StrPath | None = None,
    progress: Callable[["Progress"], None] = lambda update: None,
) -> SweepResult:
    """Train the runs of a spec that the workspace lacks, and write all their curves as one table.

    `spec` is a YAML file or a shipped spec's name. `overrides` replaces its keys, as in
    `{"data": "my-text", "execution.workers": 2}`. The private run's budget, `epsilon` to `flops`, fills in
    all that they leave out but `data`. With `dry_run`, only count the runs and their FLOPs;
    for a learning-rate search those are upper bounds. A sweep gives no privacy, so it takes sensitive
    data only with `allow_sensitive`, which makes the total in that data's ledger infinite for good.
    `{"adaptive.budget": 1e15}` spends only that many FLOPs, on the runs that teach the most.
    `progress` is called about once a second, also from another thread.
    """
    from dp_sweeps.sweep.design import resolve
    from dp_sweeps.sweep.driver import check_data, ledgers_of_sweep, run_sweep
    from dp_sweeps.sweep.search import choices

    changes, home = with_paths(overrides or {}), Workspace.at(workspace)
    if spec is None:
        given = overridden({}, changes)
    else:
        given = sweep_settings(locate(spec) if is_s3(spec) else str(spec), changes)
    budget = {"epsilon": epsilon, "delta": delta, "individuals": individuals, "flops": flops}
    settings, dataset, shapes, aim, warnings = resolve(given, budget, str(spec or "sweep"), dry_run)
    ledgers = []
    if dataset:
        warnings += check_data(settings, dataset, allow_sensitive)
        ledgers = ledgers_of_sweep(settings.name, dataset, home, allow_sensitive, other_people)
    of_shape: dict[ModelSpec, Row] = {
        shape: {
            "model": shape.name,
            "params": shape.params,
            "seq_len": shape.seq_len,
            "runs": 0,
            "flops": 0.0,
        }
        for shape in shapes
    }
    for cell in settings.cells(shapes):
        of_shape[cell.shape]["runs"] += cell.most_runs
        of_shape[cell.shape]["flops"] += cell.most_flops
    models = list(of_shape.values())
    grid_flops = sum(model["flops"] for model in models)
    result: SweepResult = {
        "name": settings.name,
        "dry_run": dry_run,
        "search": any(isinstance(grid.learning_rates, RateSearch) for grid in settings.grids),
        "runs": sum(model["runs"] for model in models),
        "flops": grid_flops,
        "curves": str(home.curves(settings.name)),
        "warnings": warnings,
    }
    if adaptive := settings.adaptive:
        offered, policy = choices(settings, adaptive, "", shapes)
        result |= {
            "runs": len(offered),
            "flops": min(policy.budget, sum(run.flops for run in offered)),
            "grid_flops": grid_flops,
            "budget": policy.budget,
            "pauses": [int(step) for step in policy.candidates.stops[:-1]],
        }
    if aim:
        result["design"] = settings.model_dump(mode="json", include=_DESIGN, exclude_none=True)
    if dry_run or dataset is None:
        if aim:
            from dp_sweeps.sweep.timing import sweep_seconds

            whole = sweep_seconds(settings, shapes, dataset.manifest.special) if dataset else None
            result["seconds"] = whole and whole * result["flops"] / grid_flops
        return result | {"models": models}

    outcome = run_sweep(settings, aim, dataset, home, ledgers, progress)
    records, statuses = outcome.records, Counter(record.status for record in outcome.records)
    if final := outcome.policy:
        result |= {
            "compute_fraction": final.spent / grid_flops,
            "ended_by": final.ending,
            "expected_error": final.expected_error,
            "hopeless": final.hopeless_runs,
        }
    return result | {
        "runs": len(records),
        "flops": sum(record.flops for record in records),
        "reused": outcome.reused,
        "finished": statuses["finished"],
        "diverged": statuses["diverged"],
        "pruned": statuses["pruned"],
        "paused": statuses["paused"],
        "devices": sorted({record.device for record in records}),
        "unigram_loss": outcome.provenance.unigram_loss,
        "label_entropy": outcome.provenance.label_entropy,
        "mlflow_page": outcome.mlflow_page,
        "cells": _best_in_each_cell(records),
        "warnings": warnings + outcome.warnings,
    }


def _best_in_each_cell(records: Sequence[RunRecord]) -> list[Row]:
    """For each cell, the finished run with the lowest last loss, if any."""
    cells: dict[tuple, Row] = {}
    for record in records:
        shape, ratio = record.spec.recipe.shape, record.spec.noise_batch_ratio
        place = {"model": shape.name, "params": shape.params, "seq_len": shape.seq_len}
        place |= {"batch_size": record.spec.batch_size, "noise_batch_ratio": ratio}
        place |= {"bands": record.spec.bands, "optimizer": record.spec.recipe.optimizer.label}
        empty = place | {"loss": None, "learning_rate": None, "step": 0}
        cell = cells.setdefault(tuple(place.values()), empty)
        cell["step"] = max(cell["step"], record.step)
        if record.status == "finished" and (cell["loss"] is None or record.loss < cell["loss"]):
            cell |= {"loss": record.loss, "learning_rate": record.spec.recipe.learning_rate}
    return list(cells.values())


@entry_point
def replay(
    curves: StrPath | SweepResult,
    *,
    compute_fraction: Number | None = None,
    budget: Number | None = None,
    target_error: Number | None = None,
    epsilon: Number | None = None,
    delta: Number | None = None,
    individuals: Number | None = None,
    flops: Number | None = None,
    seeds: Number = 10,
    workspace: StrPath | None = None,
    progress: Callable[[Row], None] = lambda scores: None,
) -> ReplayResult:
    """Run an adaptive sweep on recorded curves, and score its law beside that of a random design.

    `curves` is any source that `fit` takes. The other settings are those of a spec's `adaptive`.
    `progress` is called with each seed's row of `by_seed`.
    """
    from dp_sweeps.sweep.replay import replay as replayed

    settings = checked(
        Adaptive, "replay", {key: value for key, value in locals().items() if value is not None}
    )
    count = seed_count(seeds)
    recorded = load_curves(str(path_of(curves)), Workspace.at(workspace))
    return cast(ReplayResult, replayed(recorded, settings, count, progress))


@entry_point
def status(name: str | SweepResult | None = None, *, workspace: StrPath | None = None) -> StatusResult:
    """The progress of one sweep, or of all in the workspace. It needs neither Ray nor MLflow.

    A sweep's `state` is `running`, `finished`, `interrupted` or `failed`; or `silent`, if its driver was
    running and has written nothing for a minute.
    """
    name = name["name"] if isinstance(name, Mapping) else name
    home = Workspace.at(workspace)
    names = [each for each in names_in(home.root / "sweeps") if home.status(each).is_file()]
    if name is not None and name not in names:
        raise InputError(f"There is no sweep {name!r} in {home.root}.{suggestion(name, names)}")
    if not names:
        raise InputError(f"There is no sweep in {home.root}.")
    return {
        "workspace": str(home.root),
        "sweeps": [_status_of(home, each) for each in ([name] if name else names)],
    }


def _status_of(home: Workspace, name: str) -> Row:
    stored = SweepStatus.read(home, name)
    age = max(0.0, time.time() - stored.updated)
    state = "silent" if stored.state == "running" and age > _SILENT_SECONDS else stored.state
    return {
        "name": name,
        **stored.model_dump(mode="json"),
        "state": state,
        "seconds_ago": age,
        "seconds_left": stored.seconds_left if state == "running" else None,
    }
