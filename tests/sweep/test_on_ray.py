"""Whole sweeps on a real embedded Ray, mirrored to a real MLflow store."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import pandas as pd
import pytest

from dp_sweeps import api, cluster
from dp_sweeps.store.curves import REQUIRED_COLUMNS, read_provenance
from dp_sweeps.store.workspace import Workspace
from dp_sweeps.tracking.client import connect

two_cores = pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="two workers need two cores")


@pytest.fixture(scope="module")
def ray_cluster():
    with cluster.connected():
        yield


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("workspace")


@pytest.fixture(scope="module")
def first(ray_cluster, spec, home):
    result = api.sweep(spec, {"learning_rates": [2**-6, 1e30]}, workspace=home)
    return result, pd.read_parquet(result["curves"])


def mirrored(home, name):
    """The parent run, and each child with its loss history, by our run id."""
    client = connect(Workspace(home))
    runs = client.search_runs([client.get_experiment_by_name(name).experiment_id])
    (parent,) = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    children = {
        run.data.tags["dp_sweeps.run_id"]: (run, client.get_metric_history(run.info.run_id, "loss"))
        for run in runs
        if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id
    }
    assert len(children) == len(runs) - 1
    return parent, children


def test_a_grid_goes_on_past_diverged_runs(first, spec, home):
    result, curves = first
    assert (result["runs"], result["finished"], result["diverged"], result["warnings"]) == (4, 2, 2, [])
    assert set(REQUIRED_COLUMNS) <= set(curves.columns)
    finished = curves[curves.status == "finished"]
    assert finished.groupby("noise_batch_ratio").step.apply(list).tolist() == [list(range(5, 41, 5))] * 2
    assert finished.eval_loss.notna().all()
    assert read_provenance(home / "sweeps/grid/curves.parquet").shapes["1x16"].params == curves.params[0]
    assert result["flops"] == api.sweep(spec, dry_run=True)["flops"] * (1 + 5 / 40)


def test_mlflow_has_a_parent_and_a_readable_child_for_each_run(first, home):
    parent, children = mirrored(home, "grid")
    assert parent.info.status == "FINISHED"
    for run_id, rows in first[1].groupby("run_id"):
        run, history = children[run_id]
        assert run.info.status == {"finished": "FINISHED", "diverged": "FAILED"}[rows.status.iloc[0]]
        assert [(m.step, m.value) for m in history] == list(
            rows[["step", "loss"]].dropna().itertuples(False, None)
        )
        assert float(run.data.params["noise_batch_ratio"]) == rows.noise_batch_ratio.iloc[0]
        assert {"clip_rate", "examples_per_s"} <= run.data.metrics.keys()
        seconds = (rows.step.diff().fillna(rows.step) * rows.batch_size / rows.examples_per_s).sum()
        assert run.info.end_time - run.info.start_time == pytest.approx(1000 * seconds, abs=1)
        assert parent.info.start_time <= run.info.start_time <= parent.info.end_time
    numbers, names = zip(*(run.info.run_name.split(" ", 1) for run, _ in children.values()), strict=True)
    assert sorted(numbers) == ["1", "2", "3", "4"]
    assert "1x16 2^-8 lr=2^-6" in names


def test_the_curves_keep_the_budget_that_a_sweep_was_aimed_at(first, spec, home):
    budget = {"epsilon": 8, "delta": 1e-7, "individuals": 10**6, "flops": 1e11}
    result = api.sweep(spec, {"name": "aimed"}, **budget, workspace=home)
    assert result["reused"] == 2
    assert read_provenance(home / "sweeps/aimed/curves.parquet").aim.model_dump() == budget


def test_a_wider_grid_runs_only_its_new_points(first, spec, home):
    written = {path: path.stat().st_mtime_ns for path in home.glob("runs/*/run.json")}
    result = api.sweep(spec, {"name": "wider", "noise_batch_ratios": "0, 2^-8, 2^-6"}, workspace=home)
    assert (result["runs"], result["reused"]) == (3, 2)
    assert {path: path.stat().st_mtime_ns for path in written} == written
    again = api.sweep(spec, {"name": "wider", "noise_batch_ratios": "0, 2^-8, 2^-6"}, workspace=home)
    assert again["reused"] == 3
    assert [len(history) for _, history in mirrored(home, "wider")[1].values()] == [8] * 3


def test_a_search_leaves_a_whole_curve_in_every_cell(first, spec, home):
    rates = {"low": "2^-14", "high": "2^-2", "trials": 3}
    result = api.sweep(spec, {"name": "search", "learning_rates": rates}, workspace=home)
    assert result["runs"] == 6
    assert result["pruned"] > 0
    assert [cell["learning_rate"] for cell in result["cells"]] == [2**-7, 2**-7]


@two_cores
@pytest.mark.long
def test_two_workers_through_ray_train_give_one_workers_curve(first, spec, tmp_path, home, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{home}/mlflow.db")
    overrides = {"name": "pair", "noise_batch_ratios": "2^-8", "execution.workers": 2}
    together = pd.read_parquet(api.sweep(spec, overrides, workspace=tmp_path)["curves"])
    alone = first[1][first[1].run_id == together.run_id[0]]
    assert set(together.devices) == {2}
    assert together.loss.tolist() == pytest.approx(alone.loss.tolist(), rel=1e-5)


@pytest.mark.usefixtures("ray_cluster")
def test_a_sweep_that_cannot_fit_says_so(spec, tmp_path):
    with pytest.raises(api.InputError, match="cannot fit the cluster"):
        api.sweep(spec, {"execution.workers": 10_000}, workspace=tmp_path)


def test_a_failed_run_is_reported_and_the_others_are_kept(first, spec, tmp_path, home, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{home}/mlflow.db")
    blocked = Workspace(tmp_path).checkpoints(first[1].run_id[0])
    blocked.parent.mkdir(parents=True)
    blocked.touch()
    with pytest.raises(api.RunError, match=r"(?s)1 run\(s\) failed and 1 ended.*noise=0.*FileExistsError"):
        api.sweep(spec, {"name": "failing", "execution.checkpoint_seconds": 0}, workspace=tmp_path)
    assert set(pd.read_parquet(Workspace(tmp_path).curves("failing")).noise_batch_ratio) == {2**-8}
    (status,) = api.status(workspace=tmp_path)["sweeps"]
    assert (status["state"], status["ended"], len(status["failures"])) == ("failed", {"finished": 1}, 1)


def test_an_absent_mlflow_stops_no_run_and_is_filled_in_later(first, spec, home, monkeypatch):
    overrides = {"name": "outage", "seeds": 7}
    with socket.socket() as closed, monkeypatch.context() as patch:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{closed.getsockname()[1]}")
        patch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        result = api.sweep(spec, overrides, workspace=home)
    assert result["finished"] == 2
    assert "MLflow is not up to date" in result["warnings"][0]
    assert api.sweep(spec, overrides, workspace=home)["reused"] == 2
    assert [len(history) for _, history in mirrored(home, "outage")[1].values()] == [8, 8]


@pytest.mark.long
def test_a_killed_sweep_resumes_from_its_checkpoint(first, spec, home):
    overrides = {"name": "killed", "noise_batch_ratios": "2^-8", "steps": 1500, "log_every": 50}
    settings = [
        f"--set={key}={value}" for key, value in (overrides | {"execution.checkpoint_seconds": 0}).items()
    ]
    command = [sys.executable, "-m", "dp_sweeps", "sweep", spec, "--workspace", home, *settings]
    with subprocess.Popen(command, start_new_session=True) as driver:
        try:
            while not (running := [p for p in home.glob("runs/*/run.json") if '"running"' in p.read_text()]):
                assert driver.poll() is None
                time.sleep(0.05)
            with pytest.raises(api.InputError, match="already running"):
                api.sweep(spec, overrides, workspace=home)
        finally:
            os.killpg(driver.pid, signal.SIGKILL)
    before = json.loads(running[0].read_text())
    assert before["status"] == "running"

    curves = pd.read_parquet(api.sweep(spec, overrides, workspace=home)["curves"])
    assert curves.step.tolist() == list(range(50, 1501, 50))
    # A step that was done again would have another speed.
    assert curves.examples_per_s[0] == before["points"][0]["examples_per_s"]
    ((_, history),) = mirrored(home, "killed")[1].values()
    assert [metric.step for metric in history] == curves.step.tolist()


@pytest.mark.long
def test_an_adaptive_sweep_survives_a_kill_keeps_its_budget_and_goes_on_with_more(
    first, spec, home, tmp_path
):
    grid = {"name": "adaptive", "models": "1x8, 1x16", "learning_rates": "2^-7, 2^-5", "steps": 60}
    earlier = set(home.glob("runs/*/run.json"))
    settings = ["--compute-fraction=0.3", *(f"--set={key}={value}" for key, value in grid.items())]
    command = [sys.executable, "-m", "dp_sweeps", "sweep", spec, "--workspace", home, *settings]
    with subprocess.Popen(command, start_new_session=True) as driver:
        try:
            while len(written := set(home.glob("runs/*/run.json")) - earlier) < 2:
                assert driver.poll() is None
                time.sleep(0.05)
        finally:
            os.killpg(driver.pid, signal.SIGKILL)
    speeds = {json.loads(path.read_text())["points"][0]["examples_per_s"] for path in written}

    for share in (0.3, 0.5):
        result = api.sweep(spec, grid | {"adaptive.compute_fraction": share}, workspace=home)
        curves = pd.read_parquet(result["curves"])
        assert share - 0.05 < result["compute_fraction"] <= share
        assert 6 * 16 * 12 * 5 * curves.params.sum() == pytest.approx(result["flops"])
        assert (result["ended_by"], result["paused"] > 0, result["warnings"]) == ("budget", True, [])
        assert speeds <= set(curves.examples_per_s)  # a step that was done again would have another speed
        children = mirrored(home, "adaptive")[1]
        for run_id, rows in curves.groupby("run_id"):
            run, history = children[run_id]
            assert run.info.status == {"finished": "FINISHED", "paused": "SCHEDULED"}[rows.status.iloc[0]]
            assert [m.step for m in history] == rows.step.tolist() == list(range(5, rows.step.max() + 1, 5))
    again = api.sweep(spec, grid | {"adaptive.compute_fraction": 0.5}, workspace=home)
    assert again == result | {"reused": result["runs"]}
    assert len(api.fit("adaptive", tmp_path / "law.json", workspace=home)["models"]) == 2


def test_data_that_a_sweep_must_not_use(spec, text, data, tmp_path):
    (tmp_path / "secret.txt").write_text(text.read_text()[:999][::-1])
    options = {"public": False, "one_record_each": True, "seq_len": 12, "tokenizer": data}
    secret = api.prepare(tmp_path / "secret.txt", tmp_path / "secret", **options)["path"]
    for overrides, message in [
        ({"data": secret}, "prepared as sensitive"),
        ({"data": str(tmp_path / "absent")}, "no prepared dataset"),
        ({"batch_size": "1M"}, "cannot be drawn"),
    ]:
        with pytest.raises(api.InputError, match=message):
            api.sweep(spec, overrides, workspace=tmp_path / "workspace")
    assert not (tmp_path / "workspace").exists()
