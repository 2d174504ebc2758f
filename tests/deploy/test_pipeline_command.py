"""Compiling the Kubeflow pipeline, and what it refuses before it submits anything."""

import sys

import pytest
import yaml

from dp_sweeps import api
from dp_sweeps.kubeflow.jobs import check
from dp_sweeps.spec import InputError
from dp_sweeps.spec.files import EXAMPLES
from tests.command import cli_json

IMAGE = "registry.example.com/dp-sweeps:7"


def retried(task):
    """Which failures are retried, by a policy that outlasts a run of months."""
    policy = task["retryPolicy"]
    assert policy["maxRetryCount"] == 3
    assert int(policy["backoffMaxDuration"].removesuffix("s")) > 100 * 86_400
    return policy["policy"]


def test_it_compiles_to_four_steps_in_order(tmp_path):
    pytest.importorskip("kfp.kubernetes", reason="needs the `kubeflow` extra")
    result = cli_json("pipeline", "--out", tmp_path / "new/Pipeline.YAML", "--image", IMAGE)
    (file,) = (tmp_path / "new").iterdir()
    assert result == {"pipeline": str(file), "image": IMAGE, "warnings": []}
    compiled, _ = yaml.safe_load_all(file.read_text())

    tasks = compiled["root"]["dag"]["tasks"]
    after = {name: task.get("dependentTasks") for name, task in tasks.items()}
    assert after == {"prepare": None, "sweep": ["prepare"], "fit": ["sweep"], "report": ["fit"]}
    assert not any(task["cachingOptions"].get("enableCache") for task in tasks.values())
    assert (retried(tasks["prepare"]), retried(tasks["sweep"])) == ("POLICY_ON_ERROR", "POLICY_ALWAYS")
    parameters = compiled["root"]["inputDefinitions"]["parameters"]
    assert {name for name, each in parameters.items() if "defaultValue" not in each} == {
        "spec",
        "name",
        "data",
    }
    for step in compiled["deploymentSpec"]["executors"].values():
        assert step["container"]["image"] == IMAGE
        assert "pip install" not in str(step["container"]["command"])

    def shown(step, output):
        artifacts = compiled["components"][f"comp-{step}"]["outputDefinitions"]["artifacts"]
        return artifacts[output]["artifactType"]["schemaTitle"]

    assert (shown("fit", "backtest"), shown("report", "page")) == ("system.Metrics", "system.HTML")


def test_the_auto_pipeline_spends_privacy_only_if_told_to(tmp_path):
    pytest.importorskip("kfp.kubernetes", reason="needs the `kubeflow` extra")
    api.pipeline(tmp_path / "auto.yaml", image=IMAGE, auto=True)
    compiled, _ = yaml.safe_load_all((tmp_path / "auto.yaml").read_text())
    assert compiled["root"]["inputDefinitions"]["parameters"]["yes"]["defaultValue"] is False
    (task,) = compiled["root"]["dag"]["tasks"].values()
    assert retried(task) == "POLICY_ALWAYS"
    assert not task["cachingOptions"].get("enableCache")


def test_without_kfp_it_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "kfp.compiler", None)
    with pytest.raises(InputError, match="`kubeflow` extra"):
        api.pipeline(tmp_path / "pipeline.yaml")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("out", "image", "cause"), [("law.json", IMAGE, ".yaml"), ("p.yaml", "", "image")])
def test_bad_options_are_refused(tmp_path, out, image, cause):
    with pytest.raises(InputError, match=cause):
        api.pipeline(tmp_path / out, image=image)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"spec": "one-gpus"}, "one-gpu"),
        ({"spec": ""}, "not a sweep spec"),
        ({"spec": (EXAMPLES / "demo.yaml").read_text().replace("steps: 600", "stepz: 600")}, "stepz"),
        ({"name": "law; reboot"}, "letters"),
        ({"name": "law@best"}, "alias"),
        ({"data": "data/public"}, "s3://"),
    ],
)
def test_the_first_step_refuses_what_a_later_one_would(change, cause):
    good = {"spec": " demo\n", "name": "null", "data": "s3://bucket/data"}
    check(**good)
    with pytest.raises(InputError, match=cause):
        check(**good | change)
