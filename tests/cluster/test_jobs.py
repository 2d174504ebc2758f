"""From text to a law and a private model, each command as a Ray job."""

import io
import json
import re
import sys

import pandas as pd
import pytest

from tests.cluster.grid import RUNS, SPEC

LAW = "models:/on-cluster@current"
TRAINING = """\
model: 1x16
variant: rotary
epsilon: 4
delta: 1e-5
batch_size: 100
steps: 10
log_every: 5
learning_rate: 2^-7
"""
AS_A_CLIENT = f"""
import json, mlflow, pandas
from dp_sweeps import api
point = dict(params=12_000, steps=60, noise_batch_ratio=2**-9)
served = mlflow.pyfunc.load_model({LAW!r}).predict(pandas.DataFrame([point]))["loss"][0]
print(json.dumps([served, api.predict({LAW!r}, **point)["loss"], api.predict("law.json", **point)["loss"]]))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("working-dir")
    (path / "grid.yaml").write_text(SPEC)
    (path / "training.yaml").write_text(TRAINING)
    return path


def _log_of(cluster, *arguments, folder):
    """The log of a job that succeeds. It must read as plain lines."""
    done = cluster.submit(*arguments, folder=folder)
    assert done.returncode == 0, done.stdout + done.stderr
    log = cluster.log_of(cluster.jobs()[-1])
    print(log)
    assert log.splitlines()[-1] in done.stdout
    assert not re.search(r"[\x00-\x08\x0b-\x1f━█]|Traceback|\(\w+ pid=", log)
    return log


@pytest.fixture(scope="module")
def swept(deployment, public_data, folder):
    deployment.start()
    return _log_of(deployment, "sweep", "grid.yaml", "--set", f"data={public_data}", folder=folder)


def test_a_sweep_spans_both_nodes_and_is_mirrored(cluster, swept):
    assert len(re.findall(rf"^ +\d+/{RUNS} .* loss \d", swept, re.M)) == RUNS
    curves = pd.read_parquet(io.BytesIO(cluster.read(re.search(r"Curves: (\S+)", swept)[1])))
    steps = curves.groupby("run_id")["step"].apply(list)
    assert list(steps) == [list(range(10, 81, 10))] * RUNS
    records = [json.loads(cluster.read(f"{cluster.workspace}/runs/{run}/run.json")) for run in steps.index]
    assert {node for record in records for node in record["nodes"]} == {"worker-1", "worker-2"}

    experiment = cluster.ask_mlflow("GET", "experiments/get-by-name", experiment_name="grid")["experiment"]
    runs = cluster.ask_mlflow("POST", "runs/search", experiment_ids=[experiment["experiment_id"]])["runs"]
    assert [run["info"]["status"] for run in runs] == ["FINISHED"] * (RUNS + 1)
    assert [file for file in cluster.bucket().objects.all() if re.search("mlflow-art.*/curves", file.key)]


def test_a_job_fits_it_and_a_client_loads_the_law(cluster, swept, folder, tmp_path):
    out = f"{cluster.workspace}/laws/law.json"
    log = _log_of(cluster, "fit", "grid", "--out", out, "--register", "on-cluster", folder=folder)
    assert f"Registered as {LAW}" in log

    (tmp_path / "law.json").write_bytes(cluster.read(out))
    # MLflow serves the files itself, so its client needs nothing of the bucket.
    no_bucket = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "DP_SWEEPS_WORKSPACE"], "")
    done = cluster.client(sys.executable, "-c", AS_A_CLIENT, cwd=tmp_path, env=no_bucket)
    assert done.returncode == 0, done.stderr
    served, registered, from_file = json.loads(done.stdout.splitlines()[-1])
    assert served == registered == from_file
    assert 3 < served < 5.6  # a blind guess among 256 tokens costs 5.55


def test_a_private_run_trains_across_both_nodes(cluster, public_data, secrets_file, folder):
    data, model = (f"{cluster.workspace}/{name}" for name in ("data/messages", "models/on-cluster"))
    options = ["--sensitive", "--one-record-each", "--seq-len", 16, "--tokenizer", public_data]
    _log_of(cluster, "prepare", secrets_file, *options, "--out", data, folder=folder)
    options = ["--data", data, "--eval-data", public_data, "--workers", 2, "--out", model]
    log = _log_of(cluster, "train", "training.yaml", *options, folder=folder)  # a node has room for one
    assert re.search(r"step 10/10 +loss on public text", log)
    assert "models:/messages@current" in log

    statement = f"{model}/privacy-statement.json"
    assert 3.9 < json.loads(cluster.read(statement))["epsilon"] <= 4
    checked = cluster.client("dp-sweeps", "account", "--statement", statement)
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_a_refused_command_fails_its_job_with_its_own_exit_code(cluster, public_data, folder):
    settings = ["--set", f"data={public_data}", "--set", "execution.device=cuda", "--set", "seeds=[7]"]
    done = cluster.submit("sweep", "grid.yaml", *settings, "--set", "name=too-large", folder=folder)
    assert done.returncode == 1  # Ray's code for any failed job
    assert "Error: This cannot fit the cluster" in done.stdout
    assert "Traceback" not in done.stdout
    job = cluster.jobs()[-1]
    assert (job["status"], job["driver_exit_code"]) == ("FAILED", 2)
