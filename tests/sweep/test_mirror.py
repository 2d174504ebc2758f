"""The loss that MLflow shows, and requests that a hung MLflow carries out late, or twice."""

import json

import pytest

from dp_sweeps.law.table import curves_from
from dp_sweeps.spec.files import read_sweep
from dp_sweeps.store.curves import _rows
from dp_sweeps.store.workspace import Workspace
from dp_sweeps.tracking.client import connect
from dp_sweeps.tracking.mirror import Mirror
from tests.stored.test_version_1 import V1


def test_its_loss_is_the_one_that_the_terminal_shows_and_a_law_is_fitted_to(tmp_path):
    record, home = Workspace(V1 / "workspace").read_run("7c9a9dc771c9119d"), Workspace(tmp_path)
    record = record.changed(points=tuple(point.changed(averaging_gain=0.1) for point in record.points))
    mirror = Mirror(home, read_sweep("demo", {}))
    mirror.update([record])
    client = connect(home)
    experiment = client.get_experiment_by_name("demo")
    (run,) = client.search_runs([experiment.experiment_id], "metrics.loss > 0")
    fitted = curves_from(_rows(record).to_pandas(), "curves", "demo").table["loss"]
    logged = [metric.value for metric in client.get_metric_history(run.info.run_id, "loss")]
    assert logged == pytest.approx(list(fitted))
    assert run.data.metrics["loss"] == record.loss
    assert run.data.metrics["loss_before_averaging"] == pytest.approx(record.loss + 0.1)
    view = json.loads(experiment.tags[f"mlflow.sharedViewState.{mirror.page.rpartition('=')[2]}"])
    assert view["orderByKey"] == "metrics.`loss`"


def test_late_requests_leave_no_duplicate_run_or_step(tmp_path):
    record, home = Workspace(V1 / "workspace").read_run("7c9a9dc771c9119d"), Workspace(tmp_path)
    begun = record.model_copy(update={"status": "running", "points": record.points[:1]})
    late, prompt = (Mirror(home, read_sweep("demo", {})) for _ in range(2))
    late.update([begun])
    client = connect(home)
    experiment = client.get_experiment_by_name("demo").experiment_id
    real = client.search_runs([experiment])
    for run in real:
        client.create_run(experiment, tags=run.data.tags)
    theirs = client.create_run(experiment, run_name="a user's own, empty run")

    prompt.update([record])
    late.update([record])
    assert late.warnings == prompt.warnings == []
    assert {run.info.run_id for run in client.search_runs([experiment])} == {
        run.info.run_id for run in [*real, theirs]
    }
    (child,) = (run.info.run_id for run in real if run.data.params)
    steps = [metric.step for metric in client.get_metric_history(child, "loss")]
    assert steps == [point.step for point in record.points]
    assert len(steps) > 1
