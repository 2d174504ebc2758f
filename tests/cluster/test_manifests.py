"""Each overlay before a real API server, and what that server does not check."""

import copy
import functools
import re

import pytest

from tests.cluster.manifests import ROOT, Manifests

OVERLAYS = sorted(path.name for path in (ROOT / "k8s/overlays").iterdir())
rendered = functools.cache(Manifests)
each_overlay = pytest.mark.parametrize("overlay", OVERLAYS)


def _containers(pod):
    return pod["spec"].get("initContainers", []) + pod["spec"]["containers"]


@each_overlay
def test_the_api_server_accepts_the_overlay_and_its_pods(kubernetes, overlay):
    """The namespace enforces the `restricted` Pod Security Standard, and any warning is an error."""
    manifests = rendered(overlay)
    strictly = ["--dry-run=server", "--warnings-as-errors", "--force-conflicts"]
    applied = kubernetes.check("apply", "--server-side", *strictly, "-k", ROOT / "k8s/overlays" / overlay)
    assert len(applied.splitlines()) == len(manifests.resources)
    assert "rayjob.ray.io/sweep" in applied

    done = kubernetes.apply([*manifests.secrets, *manifests.pods().values()], "--dry-run=server")
    assert done.returncode == 0, done.stderr
    assert {"head", "worker", "job-head", "job-worker", "submitter"} < set(
        re.findall(r"pod/(\S+)", done.stdout)
    )


def test_the_api_server_would_refuse_mistakes(kubernetes):
    (cluster,) = copy.deepcopy(rendered("gpu").of_kind("RayCluster"))
    cluster["spec"]["workerGroupSpecs"][0]["maxReplica"] = 2
    misnamed, root = (copy.deepcopy(rendered("gpu").pods()["worker"]) for _ in range(2))
    misnamed["spec"]["containers"][0]["name"] = "Ray_Worker"
    root["spec"]["securityContext"]["runAsUser"] = 0
    for mistake, cause in [(cluster, "maxReplica"), (misnamed, "Ray_Worker"), (root, "runAsUser=0")]:
        done = kubernetes.apply([mistake], "--dry-run=server")
        assert done.returncode == 1
        assert cause in done.stderr


@each_overlay
def test_every_pod_is_pinned_limited_and_probed_and_finds_its_settings(overlay):
    manifests = rendered(overlay)
    assert not [item for item in manifests.resources if item["kind"] == "Secret"]
    for name, pod in manifests.pods().items():
        if name != "submitter":  # it serves nothing
            assert {"livenessProbe", "readinessProbe"} < set(pod["spec"]["containers"][0]), name
        for container in _containers(pod):
            assert re.search(r":(RELEASE\.\d{4}|\d+\.\d+)[^:/]*$", container["image"]), name
            assert {"cpu", "memory"} <= set(container["resources"]["limits"]), name
            variables = manifests.environment(pod, container)
            assert set(re.findall(r"\$\((\w+)\)", str(container.get("command")))) <= set(variables), name


@each_overlay
def test_mlflow_has_neither_the_keys_nor_the_account_of_ray(overlay):
    pods = rendered(overlay).pods()
    mlflow = pods.pop("mlflow")["spec"]
    assert mlflow["serviceAccountName"] not in [
        pod["spec"].get("serviceAccountName") for pod in pods.values()
    ]
    sources = mlflow["containers"][0]["envFrom"]
    assert [each["secretRef"]["name"] for each in sources if "secretRef" in each] == ["dp-sweeps-mlflow-s3"]


@each_overlay
def test_a_hub_token_reaches_rays_pods_alone(overlay):
    manifests = Manifests(overlay)
    token = {"HF_TOKEN": "made-up"}
    manifests.secrets.append({"kind": "Secret", "metadata": {"name": "dp-sweeps-hub"}, "stringData": token})
    given = {
        name
        for name, pod in manifests.pods().items()
        if "HF_TOKEN" in manifests.environment(pod, pod["spec"]["containers"][0])
    }
    assert given == {"head", "worker", "job-head", "job-worker"}


@each_overlay
def test_ray_scales_to_zero_with_room_for_nccl(overlay):
    (cluster,), (job,) = map(rendered(overlay).of_kind, ["RayCluster", "RayJob"])
    assert job["spec"]["rayClusterSpec"] == cluster["spec"]
    assert f"ray=={cluster['spec']['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()
    (workers,) = cluster["spec"]["workerGroupSpecs"]
    assert 0 == workers["minReplicas"] < workers["maxReplicas"]

    pod = workers["template"]["spec"]
    (container,) = pod["containers"]
    (mount,) = (each for each in container["volumeMounts"] if each["mountPath"] == "/dev/shm")
    (memory,) = (each["emptyDir"] for each in pod["volumes"] if each["name"] == mount["name"])
    assert memory["medium"] == "Memory"
    spare = (int(memory["sizeLimit"].removesuffix("Gi")) << 30) - int(
        workers["rayStartParams"]["object-store-memory"]
    )
    assert spare > int(container["resources"]["limits"].get("nvidia.com/gpu", 0)) << 30
    assert ("nvidia.com/gpu" in container["resources"]["limits"]) == (overlay == "gpu")


def test_the_image_is_the_one_that_the_pods_expect():
    dockerfile, sent = (ROOT / "Dockerfile").read_text(), (ROOT / ".dockerignore").read_text()
    copied = {name for line in re.findall(r"^COPY (.*) \S+$", dockerfile, re.M) for name in line.split()}
    assert copied == set(re.findall(r"^!(.*)", sent, re.M))
    assert all((ROOT / name).exists() for name in copied)
    (user,), (home,) = re.findall(r"^USER (.*)", dockerfile, re.M), re.findall(r" HOME=(\S+)", dockerfile)
    for name in ("head", "worker", "mlflow"):
        pod = rendered("cpu").pods()[name]["spec"]
        assert user == "{runAsUser}:{runAsGroup}".format(**pod["securityContext"])
        assert home in [mount["mountPath"] for mount in pod["containers"][0]["volumeMounts"]]
