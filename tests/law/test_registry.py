"""Laws in a real MLflow on SQLite."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from dp_sweeps import api
from dp_sweeps.api import load_law
from dp_sweeps.law.law import Law
from dp_sweeps.report import sections
from dp_sweeps.store.workspace import Workspace
from dp_sweeps.tracking.client import connect, experiment_id, tracking_uri
from dp_sweeps.tracking.mirror import read_experiment
from dp_sweeps.tracking.registry import register_law
from tests.law import known

ANOTHER_PROCESS = """
import mlflow, pandas
rows = pandas.DataFrame({"params": [8_000_000, 10**8], "steps": [5e4, 5e4], "noise_batch_ratio": [0, 0]})
print(mlflow.pyfunc.load_model("models:/text@current").predict(rows).to_json(orient="records"))
"""


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return Workspace.at(tmp_path_factory.mktemp("workspace"))


@pytest.fixture(scope="module")
def registered(workspace):
    known.write_sweep(workspace)
    return api.fit("known", workspace.root / "law.json", register="text", workspace=workspace.root)


def test_mlflow_alone_predicts_from_another_process(workspace, registered, tmp_path):
    environment = os.environ | {"MLFLOW_TRACKING_URI": tracking_uri(workspace)}
    command = [sys.executable, "-c", ANOTHER_PROCESS]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    inside, outside = json.loads(done.stdout)
    ours = api.predict(registered["law"], params="8M", steps="5e4", noise_batch_ratio=0)
    assert [inside[key] for key in ("loss", "low", "high")] == pytest.approx(
        [ours["loss"], ours["low"], ours["high"]]
    )
    assert (inside["extrapolated"], outside["extrapolated"]) == ("", "params")


def test_the_run_holds_the_law_its_figures_and_its_report_and_no_pickle(workspace, registered, tmp_path):
    client = connect(workspace)
    run = client.get_run(client.get_model_version_by_alias("text", "current").run_id)
    folder = Path(client.download_artifacts(run.info.run_id, "", str(tmp_path)))
    files = {str(path.relative_to(folder)) for path in folder.rglob("*.*") if "__pycache__" not in path.parts}
    assert {"law.json", "law.html", "figures/curves.png", "tables/allocation.csv"} <= files
    assert {Path(name).suffix for name in files} == {".json", ".html", ".png", ".csv", ".py", ".txt", ".yaml"}
    assert (folder / "law.html").read_bytes() == Path(registered["report"]).read_bytes()
    assert run.data.metrics["backtest/all/mean_error"] == registered["backtest"]["mean_error"]
    assert client.get_experiment(run.info.experiment_id).name == "laws"
    assert run.data.params["sweep"] == "known"
    for page in (client.get_registered_model("text"), client.get_model_version("text", 1)):
        assert f"/runs/{run.info.run_id}/artifacts/law.html" in page.description
    assert registered["model_uri"] == "models:/text@current"


def test_the_reports_commands_name_the_version_that_a_refit_leaves_alone(
    workspace, registered, tmp_path, monkeypatch
):
    monkeypatch.setattr(sections, "_OF_THE_FIT", ())
    monkeypatch.setattr(sections, "ANALYSES", {"explorer": sections.ANALYSES["explorer"]})
    budget = {"epsilons": 8, "individuals": "10M", "flops": 1e18, "workspace": workspace.root}
    pages = [registered["report"]]
    for place, law in enumerate([registered, "models:/text@current"]):
        pages.append(api.report(law, tmp_path / f"{place}.html", **budget)["report"])
    for page in pages:
        assert f"dp-sweeps plan models:/text/1 --workspace {workspace.root} " in Path(page).read_text()


def test_an_alias_moves_to_the_new_version_and_the_old_one_stays(workspace, decoder_law, encoder_law):
    versions = [register_law(workspace, law, "moved", "best", {})[1] for law in (decoder_law, encoder_law)]
    assert versions == [1, 2]
    assert load_law("models:/moved@best", workspace.root).name == "encoder-cpu"
    assert load_law("models:/moved/1", workspace.root).name == "decoder-cpu"
    for unknown in ("models:/moved@worst", "models:/moved/3", "models:/gone@best"):
        with pytest.raises(api.InputError, match=r"It has .*models:/moved@best"):
            load_law(unknown, workspace.root)


def test_an_outage_loses_neither_the_law_nor_its_report(tmp_path, monkeypatch):
    known.small().query("noise_batch_ratio == 0").to_csv(tmp_path / "curves.csv")
    with socket.socket() as down:  # bound, so the port is ours, but not listening
        down.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{down.getsockname()[1]}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        result = api.fit(tmp_path / "curves.csv", tmp_path / "law.json", register="text", workspace=tmp_path)
        with pytest.raises(api.RunError, match="MLflow failed to fetch"):
            load_law("models:/text@current", tmp_path)
    assert result["model_uri"] is None
    assert "saved, but not registered" in result["warnings"][-1]
    assert len(Law.load(Path(result["law"])).models) == 3
    assert Path(result["report"]).exists()


def test_curves_come_from_an_experiments_metrics(workspace, tmp_path):
    from mlflow.entities import Metric, Param

    client, table = connect(workspace), known.small().query("learning_rate == 2.0 ** -8")
    experiment = experiment_id(client, workspace, "by hand")
    settings = ["model", "params", "seq_len", "batch_size", "seed", "learning_rate", "noise_batch_ratio"]
    for values, rows in table.groupby(settings):
        abandoned = Metric("loss", 9.0, 1, 64_000)  # logged before a resume, and then again
        points = [Metric("loss", row.loss, 2, row.step) for row in rows.itertuples()]
        parameters = [Param(key, str(value)) for key, value in zip(settings, values, strict=True)]
        client.log_batch(client.create_run(experiment).info.run_id, [abandoned, *points], parameters)
    result = api.fit("by hand", tmp_path / "law.json", workspace=workspace.root)
    point = 8e6, 64_000, 2**-12
    assert Law.load(Path(result["law"])).loss(*point) == known.law_of(table).loss(*point)

    client.log_metric(client.create_run(experiment, run_name="stray").info.run_id, "loss", 1.0)
    with pytest.raises(api.InputError, match="'stray' has a loss, but no parameter model"):
        api.fit("mlflow:by hand", tmp_path / "law.json", workspace=workspace.root)


def test_a_sweeps_experiment_gives_its_table_and_provenance(workspace, tmp_path):
    client, provenance = connect(workspace), known.write_sweep(elsewhere := Workspace.at(tmp_path))
    parent = client.create_run(experiment_id(client, workspace, "remote"), tags={"dp_sweeps.sweep": "remote"})
    client.log_artifact(parent.info.run_id, str(elsewhere.curves("known")))
    curves = read_experiment(workspace, "remote")
    assert curves.provenance == provenance
    assert sorted(curves.table["loss"]) == sorted(known.small()["loss"])
    assert read_experiment(workspace, "no such experiment") is None
