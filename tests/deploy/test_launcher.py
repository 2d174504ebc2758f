"""ray_cluster.yaml, as far as Ray and AWS's client can check it offline. None of its commands is run."""

import json
import shlex
from pathlib import Path

import botocore.session
import jsonschema
import pytest
import yaml
from botocore.validate import ParamValidator
from ray.autoscaler._private.util import prepare_config, validate_config

from dp_sweeps.cluster import place, possible_nodes
from dp_sweeps.spec.run import Execution


@pytest.fixture
def config():
    return prepare_config(yaml.safe_load((Path(__file__).parents[2] / "ray_cluster.yaml").read_text()))


def test_ray_accepts_it_and_would_not_accept_a_misspelling(config):
    validate_config(config)
    with pytest.raises(jsonschema.ValidationError):
        validate_config(config | {"idle_timeout_minute": 5})


def test_ec2_knows_every_setting_of_each_node(config):
    """Ray passes `node_config` on unchecked."""
    request = botocore.session.get_session().get_service_model("ec2").operation_model("RunInstances")
    for node in config["available_node_types"].values():
        settings = node["node_config"] | {"MinCount": 1, "MaxCount": 1}
        assert ParamValidator().validate(settings, request.input_shape).generate_report() == ""
        assert settings["InstanceType"] in request.input_shape.members["InstanceType"].enum


def test_only_the_workers_are_spot_and_they_scale_to_zero(config):
    nodes = config["available_node_types"]
    head, (worker,) = nodes.pop(config["head_node_type"]), nodes.values()
    assert "InstanceMarketOptions" not in head["node_config"]
    assert worker["node_config"]["InstanceMarketOptions"] == {"MarketType": "spot"}
    assert worker["min_workers"] == 0
    assert min(worker["max_workers"], config["max_workers"]) * worker["resources"]["GPU"] == 100
    assert config["auth_mode"] == "token"
    assert config["head_setup_commands"] == config["worker_setup_commands"] == []


def test_a_sweep_on_its_head_is_sized_for_workers_that_are_not_there_yet(config, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert possible_nodes() == []
    for most, runs in [(config["max_workers"], 100), (3, 12)]:
        (tmp_path / "ray_bootstrap_config.yaml").write_text(json.dumps(config | {"max_workers": most}))
        placed = place(Execution(), possible_nodes())
        assert (placed.device, placed.max_concurrent_runs) == ("cuda", runs)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_ray_start_takes_the_flags(config):
    from ray.scripts.scripts import start

    head, worker = (
        start.make_context("start", shlex.split(config[f"{role}_start_ray_commands"][-1])[2:]).params
        for role in ("head", "worker")
    )
    assert head["autoscaling_config"] == "~/ray_bootstrap_config.yaml"
    assert head["disable_usage_stats"]
    assert worker["address"] == f"$RAY_HEAD_IP:{head['port']}"
