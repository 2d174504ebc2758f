"""Real servers, started from the manifests in k8s/. Run these tests with scripts/test-cluster."""

import os
import pydoc_data.topics
import random
import re
import shutil
import signal

import pytest

from tests.cluster.api_server import ApiServer, kuberay_crds
from tests.cluster.deployment import Deployment
from tests.cluster.manifests import Manifests
from tests.cluster.network import Network


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"deployment", "kubernetes"} & set(item.fixturenames):
            item.add_marker("deployed")


@pytest.fixture(scope="session")
def network(tmp_path_factory):
    programs = ["bwrap", "etcd", "ip", "kube-apiserver", "kubectl", "nsenter", "ps"]
    programs += ["mc", "minio", "postgres", "weed"]
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.fail(f"These are not on the PATH: {', '.join(missing)}. See docs/reference/development.md.")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  The servers share their cores with the workers.
    # A shell's background job ignores Ctrl-C, and every command that these tests start would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return Network(tmp_path_factory.mktemp("network"))


@pytest.fixture(scope="session")
def deployment(network, tmp_path_factory):
    """The servers, for fixtures that outlast a test. Each pod's log and volumes are in pytest's folder."""
    servers = Deployment(network, tmp_path_factory.mktemp("pods"))
    try:
        servers.start()
        yield servers
    finally:
        servers.kill()


@pytest.fixture
def cluster(deployment):
    """The servers, all running, whatever an earlier test did to them."""
    deployment.start()
    return deployment


@pytest.fixture(scope="session")
def kubernetes(network, tmp_path_factory):
    """An API server with the namespace and its accounts, which even a dry run needs to find."""
    if not (crds := kuberay_crds()):
        pytest.skip("needs KubeRay's CRDs, in the folder that KUBERAY_CRDS names")
    server = ApiServer(network, tmp_path_factory.mktemp("kubernetes"))
    try:
        server.start(crds)
        done = server.apply(Manifests("cpu").of_kind("Namespace", "ServiceAccount"))
        assert done.returncode == 0, done.stderr
        server.check("create", "serviceaccount", "default")  # a controller's job
        yield server
    finally:
        server.kill()


@pytest.fixture(scope="session")
def corpus(deployment):
    """Real English on S3, in several files: the language reference that ships with Python."""
    deployment.start()
    text = "\n".join(pydoc_data.topics.topics.values())
    for part in range(3):
        body = text[part * 70_000 :][:70_000].encode()
        deployment.bucket().put_object(Key=f"corpus/part-{part}.txt", Body=body)
    return f"s3://{deployment.bucket().name}/corpus/"


@pytest.fixture
def secrets_file(deployment, request):
    """The address of made-up lines of English words, which no other test and no public text has."""
    words = sorted(set(re.findall("[a-z]{3,}", pydoc_data.topics.topics["specialnames"])))
    draws = random.Random(request.node.name)
    lines = (" ".join(draws.choices(words, k=8)) for _ in range(8000))
    deployment.bucket().put_object(Key=f"{request.node.name}.txt", Body="\n".join(lines))
    return f"s3://{deployment.bucket().name}/{request.node.name}.txt"


@pytest.fixture(scope="session")
def public_data(deployment, corpus, tmp_path_factory):
    """The address of that text, as a Ray job prepared it."""
    deployment.start()
    options = [
        "--public",
        "--seq-len",
        16,
        "--vocab-size",
        256,
        "--out",
        f"{deployment.workspace}/data/public",
    ]
    return deployment.submit_json("prepare", corpus, *options, folder=tmp_path_factory.mktemp("job"))["path"]
