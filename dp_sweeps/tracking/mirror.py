"""Sweeps and evaluations as MLflow runs, and reading curves back from such runs."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from dp_sweeps.law.table import Curves, curves_from, read_curves
from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.numbers import parse_number, show_power
from dp_sweeps.spec.sweep import SweepSpec
from dp_sweeps.store.curves import REQUIRED_COLUMNS
from dp_sweeps.store.files import local_copy
from dp_sweeps.store.workspace import RunRecord, Workspace
from dp_sweeps.tracking.client import connect, experiment_id, log_metrics, log_params, runs_of, sweep_page
from dp_sweeps.tracking.registry import reaching_mlflow

if TYPE_CHECKING:
    from mlflow import MlflowClient

_SWEEP = "dp_sweeps.sweep"  # This tag marks a sweep's parent run, and the next two are on its children.
_RUN_ID = "dp_sweeps.run_id"
_STATUS = "dp_sweeps.status"
_METRICS = {
    "loss": "loss",
    "eval_loss": "eval_loss",
    "clip_rate": "clip_rate",
    "examples_per_s": "examples_per_s",
    "scheduled_learning_rate": "learning_rate",
}
_POINTS_AT_ONCE = 180  # MLflow takes 1,000 values in one call
_RUN_STATES = {
    "running": "RUNNING",
    "finished": "FINISHED",
    "diverged": "FAILED",
    "pruned": "KILLED",
    "paused": "SCHEDULED",
}
_CURVES_FILE = "curves.parquet"
_NEEDED = tuple(column for column in REQUIRED_COLUMNS if column not in ("seed", "step", "loss"))
_EVALUATIONS = "evaluations"
_EVALUATION_PARAMETERS = (
    "model", "objective", "params", "data", "seq_len", "mask_rate", "sequences", "tokens",
    "examples", "classes",
)  # fmt: skip


@dataclass
class _Child:
    id: str
    started: int  # Unix time, in milliseconds
    status: str | None  # None until this mirror has set it
    step: int | None  # the last that MLflow has; None until looked up
    has_params: bool = False  # They are logged once, because MLflow refuses to change one.
    ended: int | None = None  # the time of the last step


class Mirror:
    """Copies a sweep's records to MLflow. A failure becomes a warning, and the next call tries again."""

    def __init__(self, workspace: Workspace, spec: SweepSpec) -> None:
        self.warnings: list[str] = []
        self.page: str | None = None  # in the UI, once MLflow has been reached
        self._workspace = workspace
        self._spec = spec
        self._client: Any = None
        self._children: dict[str, _Child] = {}
        self._experiment = self._parent = ""
        self._started = _now()

    def update(self, records: Sequence[RunRecord]) -> None:
        self._attempt(records, parent_state=None)

    def close(self, records: Sequence[RunRecord], complete: bool) -> None:
        self._client = None  # This makes it read again what the server has.
        self._attempt(records, parent_state="FINISHED" if complete else "KILLED")

    def _attempt(self, records: Sequence[RunRecord], parent_state: str | None) -> None:
        try:
            if self._client is None:
                self._open()
            for record in records:
                self._mirror(record)
            if parent_state:
                self._finish(parent_state)
            self.warnings = []
        except Exception as error:  # No error of a server, database or artifact store may stop the sweep.
            self._client = None
            self.warnings = [
                f"MLflow is not up to date ({str(error)[:200]}). The workspace has every run: "
                "repeat this command to fill MLflow in."
            ]

    def _open(self) -> None:
        client = connect(self._workspace)
        self._experiment = experiment_id(client, self._workspace, self._spec.name)
        name = self._spec.name
        runs = _without_twins(client, runs_of(client, self._experiment))
        parent = next((run for run in runs if _SWEEP in run.data.tags), None)
        parent = parent or client.create_run(self._experiment, self._started, {_SWEEP: name}, f"sweep {name}")
        client.update_run(parent.info.run_id, "RUNNING")
        self.page = sweep_page(self._experiment)
        self._children = {}
        for run in runs:
            tags = run.data.tags
            if _RUN_ID in tags:
                status = None if tags.get(_STATUS) == "running" else tags.get(_STATUS)
                child = _Child(run.info.run_id, run.info.start_time, status, None, bool(run.data.params))
                self._children[tags[_RUN_ID]] = child
        self._client = client
        self._parent = parent.info.run_id

    def _mirror(self, record: RunRecord) -> None:
        client = self._client
        run_id = record.spec.id
        elapsed = _elapsed(record)
        duration = elapsed.get(record.step, 0)
        if run_id not in self._children:
            tags = {"mlflow.parentRunId": self._parent, _RUN_ID: run_id, "dp_sweeps.device": record.device}
            # The table shows about 20 characters of a name, and the number tells runs apart within those.
            name = f"{len(self._children) + 1} {self._spec.label(record.spec).replace(' noise=', ' ')}"
            made = client.create_run(self._experiment, _now() - duration, tags, name).info
            self._children[run_id] = _Child(made.run_id, made.start_time, None, 0)
        child = self._children[run_id]
        if child.status == record.status and record.status not in ("running", "paused"):
            return
        if child.step is None:
            history = client.get_metric_history(child.id, "clip_rate")
            child.step = max((metric.step for metric in history), default=0)
        if not child.has_params:
            log_params(client, child.id, _parameters(record))
            child.has_params = True
        points = [point for point in record.points if point.step > child.step]
        for start in range(0, len(points), _POINTS_AT_ONCE):
            part = points[start : start + _POINTS_AT_ONCE]
            rows = (
                (key, getattr(point, field), child.started + elapsed[point.step], point.step)
                for point in part
                for key, field in _METRICS.items()
            )
            log_metrics(client, child.id, rows)
            child.step = part[-1].step
        child.ended = child.started + duration
        if child.status != record.status or (points and record.status == "paused"):
            if record.status == "running":
                client.update_run(child.id, "RUNNING")
            else:
                client.set_terminated(child.id, _RUN_STATES[record.status], child.ended)
            client.set_tag(child.id, _STATUS, record.status)  # Set last, it marks the child as complete.
            child.status = record.status

    def _finish(self, state: str) -> None:
        for child in self._children.values():
            if child.status in ("running", None):
                self._client.set_terminated(child.id, "KILLED", child.ended)
        self._client.log_dict(self._parent, self._spec.model_dump(exclude_none=True), "sweep.yaml")
        with local_copy(self._workspace.curves(self._spec.name)) as curves:
            self._client.log_artifact(self._parent, str(curves))
        self._client.set_terminated(self._parent, state)


def _without_twins(client: Any, runs: list[Any]) -> list[Any]:
    """Delete the empty duplicates of our runs, which MLflow makes when it retries a request."""
    parents = {run.data.tags.get("mlflow.parentRunId") for run in runs}

    def is_used(run: Any) -> bool:
        return bool(run.data.params or run.data.metrics) or run.info.run_id in parents

    kept: dict[tuple[str | None, str | None], Any] = {}
    for run in sorted(runs, key=is_used, reverse=True):
        key = run.data.tags.get(_SWEEP), run.data.tags.get(_RUN_ID)
        if any(key) and kept.setdefault(key, run) is not run and not is_used(run):
            client.delete_run(run.info.run_id)
    return list(kept.values())


def _now() -> int:
    return round(1000 * time.time())


def _elapsed(record: RunRecord) -> dict[int, int]:
    """The milliseconds of work up to each step. MLflow drops a repeated row only if its time is the same."""
    times = {}
    before = 0
    seconds = 0.0
    for point in record.points:
        seconds += (point.step - before) * record.spec.batch_size / point.examples_per_s
        times[point.step] = round(1000 * seconds)
        before = point.step
    return times


def _parameters(record: RunRecord) -> dict[str, Any]:
    run, recipe = record.spec, record.spec.recipe
    return {
        "model": recipe.shape.name,
        "params": recipe.shape.params,
        **recipe.shape.model_dump(),
        **recipe.schedule.model_dump(),
        **recipe.model_dump(exclude={"shape", "schedule"}),
        "optimizer": recipe.optimizer.label,
        **run.model_dump(exclude={"recipe"}),
        # A filter compares text, so these two are also spelled as in specs and names.
        "noise_batch_ratio_short": show_power(run.noise_batch_ratio),
        "learning_rate_short": show_power(recipe.learning_rate),
    }


def read_experiment(workspace: Workspace, name: str) -> Curves | None:
    """The table that the experiment's latest sweep logged, or else its runs' `loss` metrics.

    `None` if there is no such experiment.
    """
    with reaching_mlflow(workspace, f"read the experiment {name!r}") as client:
        experiment = client.get_experiment_by_name(name)
        if experiment is None or experiment.lifecycle_stage == "deleted":
            return None
        runs = runs_of(client, experiment.experiment_id)
        sweep = next((run.info.run_id for run in runs if _SWEEP in run.data.tags), None)
        if sweep and any(file.path == _CURVES_FILE for file in client.list_artifacts(sweep)):
            with TemporaryDirectory() as scratch:
                curves = read_curves(Path(client.download_artifacts(sweep, _CURVES_FILE, scratch)))
            return replace(curves, name=name)
        tables = [_curve(client, run) for run in runs if "loss" in run.data.metrics]
    if not tables:
        raise InputError(f"The MLflow experiment {name!r} has no run with a `loss` metric.")
    return curves_from(pd.concat(tables), f"The MLflow experiment {name!r}", name)


def _curve(client: "MlflowClient", run: Any) -> pd.DataFrame:
    given = run.data.params
    run_name = run.info.run_name
    if missing := [key for key in _NEEDED if key not in given]:
        raise InputError(f"The MLflow run {run_name!r} has a loss, but no parameter {', '.join(missing)}.")
    try:
        numbers = {
            key: parse_number(given[key]) for key in (*_NEEDED[1:], "clip_norm", "bands") if key in given
        }
    except InputError as error:
        raise InputError(f"The MLflow run {run_name!r}: {error}") from None
    # A resumed run logs some steps again. The later value is the one that the run went on from.
    history = sorted(client.get_metric_history(run.info.run_id, "loss"), key=lambda point: point.timestamp)
    loss = {point.step: point.value for point in history}
    settings = {"model": given["model"], "seed": given.get("seed", "0"), "bands": 1, **numbers}
    settings["optimizer"] = given.get("optimizer", "")
    status = run.data.tags.get(_STATUS, "")
    return pd.DataFrame(
        {**settings, "status": status, "step": list(loss), "loss": list(loss.values())},
        index=pd.Index(np.full(len(loss), run_name), name="run"),
    )


def log_evaluation(workspace: Workspace, result: Mapping[str, Any], started: float) -> str:
    """`started` is a Unix time. Returns the run's id."""
    with reaching_mlflow(workspace, "log the evaluation") as client:
        experiment = experiment_id(client, workspace, _EVALUATIONS)
        run_id = client.create_run(
            experiment, int(1000 * started), run_name=result["model"][-200:]
        ).info.run_id
        log_params(
            client, run_id, {key: result[key] for key in _EVALUATION_PARAMETERS if result[key] is not None}
        )
        figures = [
            key for key in result if isinstance(result[key], float) and key not in _EVALUATION_PARAMETERS
        ]
        log_metrics(client, run_id, [(key, result[key], int(time.time() * 1000), 0) for key in figures])
        client.set_terminated(run_id)
    return str(run_id)
