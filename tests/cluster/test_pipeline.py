"""The compiled Kubeflow pipeline, run by kfp's local runner against the cluster."""

import json
import subprocess
import sys

import pytest
import yaml

from dp_sweeps import api
from tests.cluster.grid import RUNS, SPEC
from tests.cluster.pods import wait_for

pytest.importorskip("kfp.kubernetes", reason="needs the `kubeflow` extra")

LOCAL_RUNNER = """
import json, sys
from kfp import components, local
local.init(local.SubprocessRunner(use_venv=False), pipeline_root="outputs")
print(components.load_component_from_file("pipeline.yaml")(**json.loads(sys.argv[1])).output)
"""
STEP = "import os, sys; from dp_sweeps.kubeflow.jobs import run_job; run_job(sys.argv[1], sys.argv[2:])"


def output_of(cluster, tmp_path, parameters, **options):
    api.pipeline(tmp_path / "pipeline.yaml", **options)
    _, platform = yaml.safe_load_all((tmp_path / "pipeline.yaml").read_text())
    # The local runner ignores Kubernetes's part, so this gives the steps only the secrets that it names.
    environment = {name: cluster.env[name] for name in ("PATH", "PYTHONPATH", "HOME", "OMP_NUM_THREADS")}
    for pod in platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"].values():
        assert pod["podMetadata"]["labels"] == cluster.manifests.pods()["submitter"]["metadata"]["labels"]
        for secret in pod["secretAsEnv"]:
            values = cluster.manifests.values("Secret", {"name": secret["secretName"]})
            environment |= {each["envVar"]: values[each["secretKey"]] for each in secret["keyToEnv"]}
    command = [sys.executable, "-c", LOCAL_RUNNER, json.dumps(parameters)]
    done = subprocess.run(
        command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=1500
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.split()[-1]


def outcomes(cluster):
    """Each job's command and status."""
    return [(job["entrypoint"].removeprefix("exec ").split()[1], job["status"]) for job in cluster.jobs()]


def test_it_goes_from_text_to_a_registered_law_and_its_report(cluster, corpus, tmp_path):
    parameters = {
        "spec": f"{SPEC}note: it's $(not run); `nor this`\n",
        "name": "from-kubeflow",
        "corpus": corpus,
        "data": f"{cluster.workspace}/data/from kubeflow",
        "prepare_options": "--seq-len 16 --vocab-size 256",
    }
    assert output_of(cluster, tmp_path, parameters) == "models:/from-kubeflow/1"
    assert outcomes(cluster)[-3:] == [(name, "SUCCEEDED") for name in ("prepare", "sweep", "fit")]

    def shown(step, name):
        (file,) = tmp_path.glob(f"outputs/*/{step}/executor_output.json")
        return json.loads(file.read_text())["artifacts"][name]["artifacts"][0]

    assert shown("sweep", "summary")["metadata"]["runs"] == RUNS
    (version,) = cluster.ask_mlflow("GET", "model-versions/get", name="from-kubeflow", version=1).values()
    metrics = cluster.ask_mlflow("GET", "runs/get", run_id=version["run_id"])["run"]["data"]["metrics"]
    (error,) = (each["value"] for each in metrics if each["key"] == "backtest/all/mean_error")
    assert shown("fit", "backtest")["metadata"]["mean_error_percent"] == pytest.approx(100 * error, abs=1e-3)
    page = (tmp_path / shown("report", "page")["uri"]).read_text()
    assert "models:/from-kubeflow/1" in page
    assert "$(not run); `nor this`" in page


def test_auto_goes_from_two_texts_to_a_private_model(cluster, corpus, secrets_file, tmp_path):
    parameters = {
        "sensitive": secrets_file,
        "public_text": f"{corpus}part-0.txt",
        "epsilon": 8.0,
        "options": "--flops 1e9 --model 1x16 --vocab-size 256 --name notes --one-record-each",
        "yes": True,
    }
    model = output_of(cluster, tmp_path, parameters, auto=True)
    assert model.startswith(f"{cluster.workspace}/models/private-")
    assert outcomes(cluster)[-1] == ("auto", "SUCCEEDED")
    key = model.removeprefix(f"s3://{cluster.bucket().name}/") + "/privacy-statement.json"
    statement = json.load(cluster.bucket().Object(key).get()["Body"])
    assert (statement["dataset"], statement["epsilon"]) == ("notes", pytest.approx(8, abs=0.05))
    assert cluster.ask_mlflow("GET", "model-versions/get", name="auto-notes", version=1)


def test_a_restarted_step_follows_its_job_and_an_ended_one_stops_it(cluster, public_data):
    endless = [f"--set=data={public_data}", "--set=name=endless", "--set=steps=1M", "--set=log_every=1k"]
    address = cluster.env["RAY_API_SERVER_ADDRESS"]

    def step():
        command = [sys.executable, "-c", STEP, address, "sweep", "demo", *endless]
        process = subprocess.Popen(command, env=cluster.env, stdout=subprocess.PIPE, text=True)
        return process, process.stdout.readline().split()[-1]

    lost, job = step()
    lost.kill()
    again, followed = step()
    again.terminate()
    assert (lost.wait(), again.wait(), followed) == (-9, 143, job)
    assert cluster.jobs()[-1]["submission_id"] == job
    wait_for(lambda: cluster.jobs()[-1]["status"] == "STOPPED", "the job to stop")
    assert not [command for command in cluster.head.processes().values() if "name=endless" in command]
