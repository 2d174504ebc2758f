"""A RayCluster's largest size, as Ray's own autoscaler reads it from the spec."""

from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.kuberay.node_provider import KubernetesHttpApiClient

from dp_sweeps.cluster import possible_nodes

MANIFEST = Path(__file__).parents[2] / "k8s/base/ray-cluster.yaml"
GPUS = {"limits": {"cpu": "16", "nvidia.com/gpu": "4"}, "requests": {"cpu": "8"}}


@pytest.fixture
def spec(monkeypatch):
    """The spec of the shipped RayCluster, which a stand-in for the API server gives out."""
    cluster = yaml.safe_load(MANIFEST.read_text())
    cluster["metadata"]["namespace"] = "dp-sweeps"
    monkeypatch.setenv("RAY_CLUSTER_NAME", "ours")
    monkeypatch.setenv("RAY_CLUSTER_NAMESPACE", "dp-sweeps")
    monkeypatch.setattr(KubernetesHttpApiClient, "get", lambda _, path: {"rayclusters/ours": cluster}[path])
    return cluster["spec"]


@pytest.mark.parametrize(
    ("group", "container", "expected"),
    [
        ({}, {}, [(1, 0)] * 8),
        ({"numOfHosts": 2}, {"resources": GPUS}, [(16, 4)] * 16),
        ({}, {"resources": {"requests": {"cpu": "2500m"}, "limits": {"nvidia.com/gpu": 0}}}, [(3, 0)] * 8),
        ({"rayStartParams": {"num-cpus": "3", "num-gpus": "0"}}, {"resources": GPUS}, [(3, 0)] * 8),
        (
            {"resources": {"CPU": "5", "GPU": "1"}, "rayStartParams": {"num-cpus": "3"}},
            {"resources": GPUS},
            [(5, 1)] * 8,
        ),
        ({"maxReplicas": 2**31 - 1}, {}, [(1, 0)] * 1000),
    ],
)
def test_the_nodes_are_those_that_rays_autoscaler_would_add(spec, group, container, expected):
    (workers,) = spec["workerGroupSpecs"]
    workers.update(group)
    workers["template"]["spec"]["containers"][0].update(container)
    assert [(node["CPU"], node.get("GPU", 0)) for node in possible_nodes()] == [(0, 0), *expected]


def test_a_cluster_that_does_not_scale_has_only_the_nodes_present(spec):
    spec["enableInTreeAutoscaling"] = False
    assert possible_nodes() == []


def test_limits_that_cannot_be_read_are_a_warning(spec, monkeypatch, caplog):
    def refuse(*_):
        raise PermissionError("forbidden")

    monkeypatch.setattr(KubernetesHttpApiClient, "get", refuse)
    assert possible_nodes() == []
    assert "only the nodes present count" in caplog.text
