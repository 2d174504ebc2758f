"""A RayCluster's largest size, against what Ray's own autoscaler makes of the same spec."""

from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

from dp_sweeps.cluster import possible_nodes

MANIFEST = Path(__file__).parents[2] / "k8s/base/ray-cluster.yaml"
GPUS = {"limits": {"cpu": "16", "nvidia.com/gpu": "4"}, "requests": {"cpu": "8"}}


@pytest.mark.parametrize(
    ("group", "container"),
    [
        ({}, {}),
        ({"numOfHosts": 2}, {"resources": GPUS}),
        ({}, {"resources": {"requests": {"cpu": "2500m"}, "limits": {"nvidia.com/gpu": 0}}}),
        ({"rayStartParams": {"num-cpus": "3", "num-gpus": "0"}}, {"resources": GPUS}),
        ({"resources": {"CPU": "5", "GPU": "1"}, "rayStartParams": {"num-cpus": "3"}}, {"resources": GPUS}),
    ],
)
def test_the_nodes_are_those_that_rays_autoscaler_would_add(group, container, monkeypatch):
    cluster = yaml.safe_load(MANIFEST.read_text())
    cluster["metadata"]["namespace"] = "dp-sweeps"
    (workers,) = cluster["spec"]["workerGroupSpecs"]
    workers.update(group)
    workers["template"]["spec"]["containers"][0].update(container)
    head, worker = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"].values()
    expected = [head["resources"], *[worker["resources"]] * worker["max_workers"]]

    monkeypatch.setattr("dp_sweeps.cluster._ray_cluster", lambda: cluster["spec"])
    found = possible_nodes()
    for resource in ("CPU", "GPU"):
        assert [node.get(resource, 0) for node in found] == [node.get(resource, 0) for node in expected]
