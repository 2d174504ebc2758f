"""Sweeps and evaluations as MLflow runs, and reading curves back from such runs."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from dp_sweeps.law.table import Curves, curves_from, read_curves
from dp_sweeps.spec import InputError, show_power
from dp_sweeps.spec.run import RunSpec
from dp_sweeps.spec.sweep import SweepSpec
from dp_sweeps.store.curves import REQUIRED_COLUMNS
from dp_sweeps.store.files import local_copy
from dp_sweeps.store.workspace import RunRecord, Workspace
from dp_sweeps.tracking.client import connect, experiment_id, log_metrics, log_params, runs_of, sweep_page
from dp_sweeps.tracking.registry import reaching_mlflow

_SWEEP = "dp_sweeps.sweep"  # This tag marks a sweep's parent run, and the next two are on its children.
_RUN_ID = "dp_sweeps.run_id"
_STATUS = "dp_sweeps.status"
# The field of a curve's point behind each metric. `loss` is what the terminal shows and a law is fitted to.
_METRICS = {
    "loss": "model_loss",
    "loss_before_averaging": "loss",
    "eval_loss": "eval_loss",
    "clip_rate": "clip_rate",
    "examples_per_s": "examples_per_s",
    "scheduled_learning_rate": "learning_rate",
}
_RUN_STATES = {
    "running": "RUNNING",
    "finished": "FINISHED",
    "diverged": "FAILED",
    "pruned": "KILLED",
    "paused": "SCHEDULED",
}
_CURVES_FILE = "curves.parquet"
_NEEDED = tuple(column for column in REQUIRED_COLUMNS if column not in ("seed", "step", "loss"))
_EVALUATION_PARAMETERS = (
    "model", "objective", "params", "data", "seq_len", "mask_rate", "sequences", "tokens",
    "examples", "classes",
)  # fmt: skip


@dataclass
class _Child:
    run: Any  # as MLflow had it when it was found or made
    status: str | None = None
    step: int = 0  # the last that this mirror has logged


class Mirror:
    """Copies a sweep's records to MLflow. A failure becomes a warning, and the next call tries again."""

    def __init__(self, workspace: Workspace, spec: SweepSpec) -> None:
        self.warnings: list[str] = []
        self.page: str | None = None  # in the UI, once MLflow has been reached
        self._workspace = workspace
        self._spec = spec
        self._client: Any = None
        self._started = _now()

    def update(self, records: Sequence[RunRecord], final_state: str | None = None) -> None:
        """With a `final_state`, it reads again what the server has, and ends the sweep's own run."""
        try:
            if self._client is None or final_state:
                self._open()
            for record in records:
                self._mirror(record)
            if final_state:
                self._finish(final_state)
            self.warnings = []
        except Exception as error:  # No error of a server, database or artifact store may stop the sweep.
            self._client = None
            self.warnings = [
                f"MLflow is not up to date ({str(error)[:200]}). The workspace has every run: "
                "repeat this command to fill MLflow in."
            ]

    def _open(self) -> None:
        client = self._client = connect(self._workspace)
        name = self._spec.name
        self._experiment = experiment_id(client, self._workspace, name)
        runs = _without_twins(client, runs_of(client, self._experiment))
        parent = runs.pop(_SWEEP, None)
        parent = parent or client.create_run(self._experiment, self._started, {_SWEEP: name}, f"sweep {name}")
        self._parent = parent.info.run_id
        client.update_run(self._parent, "RUNNING")
        loss = "eval_loss" if len(self._spec.seq_lens or ()) > 1 else "loss"  # as its law will use
        self.page = sweep_page(client, self._experiment, loss)
        self._children = {run_id: _Child(run, run.data.tags.get(_STATUS)) for run_id, run in runs.items()}

    def _mirror(self, record: RunRecord) -> None:
        client = self._client
        run_id = record.spec.id
        elapsed = _elapsed(record)
        duration = elapsed.get(record.step, 0)
        if run_id not in self._children:
            tags = {"mlflow.parentRunId": self._parent, _RUN_ID: run_id, "dp_sweeps.device": record.device}
            name = f"{len(self._children) + 1} {self._short_label(record.spec)}"
            made = client.create_run(self._experiment, _now() - duration, tags, name)
            self._children[run_id] = _Child(made)
        child = self._children[run_id]
        may_have_grown = record.status in ("running", "paused") and record.step > child.step
        if child.status == record.status and not may_have_grown:
            return
        info = child.run.info
        if not (child.step or child.run.data.params):  # MLflow refuses to change a parameter.
            log_params(client, info.run_id, _parameters(record))
        rows = (
            (key, getattr(point, field), info.start_time + elapsed[point.step], point.step)
            for point in record.points
            if point.step > child.step
            for key, field in _METRICS.items()
        )
        log_metrics(client, info.run_id, rows)
        client.set_terminated(info.run_id, _RUN_STATES[record.status], info.start_time + duration)
        client.set_tag(info.run_id, _STATUS, record.status)  # Set last, it marks the child as complete.
        child.status = record.status
        child.step = record.step

    def _short_label(self, run: RunSpec) -> str:
        """The table shows only a name's start, so drop a model's owner and the bands that all runs share."""
        label = self._spec.label(run).replace(" noise=", " ").rpartition("/")[2]
        return label.replace(f" bands={run.bands}", "") if self._spec.bands == [run.bands] else label

    def _finish(self, state: str) -> None:
        for child in self._children.values():
            if child.status in ("running", None):
                self._client.update_run(child.run.info.run_id, "KILLED")
        self._client.log_dict(self._parent, self._spec.model_dump(exclude_none=True), "sweep.yaml")
        with local_copy(self._workspace.curves(self._spec.name)) as curves:
            self._client.log_artifact(self._parent, str(curves))
        self._client.set_terminated(self._parent, state)


def _without_twins(client: Any, runs: list[Any]) -> dict[str, Any]:
    """Our runs by id, and the parent as `_SWEEP`. It deletes the empty twins that retried requests leave."""
    parents = {run.data.tags.get("mlflow.parentRunId") for run in runs}

    def is_used(run: Any) -> bool:
        return bool(run.data.params or run.data.metrics) or run.info.run_id in parents

    kept: dict[str, Any] = {}
    for run in sorted(runs, key=is_used, reverse=True):
        key = _SWEEP if _SWEEP in run.data.tags else run.data.tags.get(_RUN_ID)
        if key and kept.setdefault(key, run) is not run and not is_used(run):
            client.delete_run(run.info.run_id)
    return kept


def _now() -> int:
    return round(1000 * time.time())


def _elapsed(record: RunRecord) -> dict[int, int]:
    """The milliseconds of work up to each step. MLflow drops a repeated row only if its time is the same."""
    steps = [point.step for point in record.points]
    examples = np.diff(steps, prepend=0) * record.spec.batch_size
    seconds = np.cumsum(examples / [point.examples_per_s for point in record.points])
    return {step: round(1000 * elapsed) for step, elapsed in zip(steps, seconds, strict=True)}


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
    """The table that the experiment's latest sweep logged, or else its runs' losses; `None` if unknown."""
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


def _curve(client: Any, run: Any) -> pd.DataFrame:
    given = run.data.params
    run_name = run.info.run_name
    if missing := [key for key in _NEEDED if key not in given]:
        raise InputError(f"The MLflow run {run_name!r} has a loss, but no parameter {', '.join(missing)}.")
    # A resumed run logs some steps again. The later value is the one that the run went on from.
    history = sorted(client.get_metric_history(run.info.run_id, "loss"), key=lambda point: point.timestamp)
    loss = {point.step: point.value for point in history}
    settings = {"seed": 0, "bands": 1, "optimizer": ""}
    settings |= {key: given[key] for key in (*_NEEDED, *settings, "clip_norm") if key in given}
    settings["status"] = run.data.tags.get(_STATUS, "")
    index = pd.Index([run_name] * len(loss), name="run")
    return pd.DataFrame({**settings, "step": list(loss), "loss": list(loss.values())}, index)


def log_evaluation(workspace: Workspace, result: Mapping[str, Any], started: float) -> str:
    """`started` is a Unix time. Returns the run's id."""
    params = {key: result[key] for key in _EVALUATION_PARAMETERS if result[key] is not None}
    figures = [key for key in result if isinstance(result[key], float) and key not in params]
    with reaching_mlflow(workspace, "log the evaluation") as client:
        experiment = experiment_id(client, workspace, "evaluations")
        run = client.create_run(experiment, int(1000 * started), run_name=result["model"][-200:]).info
        log_params(client, run.run_id, params)
        log_metrics(client, run.run_id, [(key, result[key], _now(), 0) for key in figures])
        client.set_terminated(run.run_id)
    return str(run.run_id)
