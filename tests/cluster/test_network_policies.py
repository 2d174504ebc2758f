"""Who may reach whom. Nothing here enforces policies, so this reads them by Kubernetes's documented rules."""

from ipaddress import ip_address, ip_network
from typing import NamedTuple

import pytest

from tests.cluster.manifests import NAMESPACE, Manifests


class End(NamedTuple):
    labels: dict
    namespace: str | None = NAMESPACE  # None is outside the cluster
    namespace_labels: dict = {}  # noqa: RUF012
    address: str = "192.0.2.1"


def _selects(selector, labels):
    assert set(selector) <= {"matchLabels"}
    return selector.get("matchLabels", {}).items() <= labels.items()


def _is_peer(peer, end):
    if "ipBlock" in peer:
        return ip_address(end.address) in ip_network(peer["ipBlock"]["cidr"])
    if "namespaceSelector" in peer:
        there = end.namespace and _selects(peer["namespaceSelector"], end.namespace_labels)
    else:
        there = end.namespace == NAMESPACE
    return there and _selects(peer["podSelector"], end.labels)


def _lets(policies, own, direction, other, port):
    rules, peers = direction.lower(), {"Ingress": "from", "Egress": "to"}[direction]
    mine = [
        each
        for each in policies
        if direction in each["policyTypes"] and _selects(each["podSelector"], own.labels)
    ]
    return (own.namespace != NAMESPACE or not mine) or any(
        port in [each["port"] for each in rule.get("ports", [{"port": port}])]
        and (peers not in rule or any(_is_peer(peer, other) for peer in rule[peers]))
        for policy in mine
        for rule in policy.get(rules, ())
    )


@pytest.mark.parametrize("overlay", ["cpu", "cpu-minio", "gpu"])
def test_only_what_is_needed_gets_through(overlay):
    manifests = Manifests(overlay)
    policies = [item["spec"] for item in manifests.of_kind("NetworkPolicy")]
    (own,) = (item["metadata"]["labels"] for item in manifests.of_kind("Namespace"))
    pods = {name: pod for name, pod in manifests.pods().items() if not name.startswith("job-")}
    ends = {name: End(pod["metadata"]["labels"], NAMESPACE, own) for name, pod in pods.items()} | {
        "operator": End({"app.kubernetes.io/component": "kuberay-operator"}, "kuberay"),
        "step": End({"dp-sweeps/client": "true"}, "kubeflow", {"dp-sweeps/clients": "true"}),
        "uninvited": End({"dp-sweeps/client": "true"}, "another"),
        "outside": End({}, None),
        "pod-identity": End({}, None, address="169.254.170.23"),
        "pod-identity-ipv6": End({}, None, address="fd00:ec2::23"),
        "instance-metadata": End({}, None, address="169.254.169.254"),
    }

    def callers(target, port):
        return {
            name
            for name, end in ends.items()
            if end.namespace == NAMESPACE or ends[target].namespace == NAMESPACE
            if _lets(policies, end, "Egress", ends[target], port)
            and _lets(policies, ends[target], "Ingress", end, port)
        }

    assert callers("head", 8265) == {"head", "worker", "submitter", "operator", "step"}
    assert callers("head", 6379) == callers("worker", 29500) == {"head", "worker"}
    assert callers("mlflow", 5000) == {"head", "submitter", "step"}
    assert callers("postgres", 5432) == {"mlflow"}
    assert callers("outside", 53) == set(pods)
    assert callers("outside", 80) == callers("instance-metadata", 80) == set()
    if overlay == "gpu":
        assert callers("outside", 443) == {"head", "worker", "mlflow"}
        assert callers("pod-identity", 80) == callers("pod-identity-ipv6", 80) == {"head", "worker", "mlflow"}
    else:
        (server,) = {"seaweedfs", "minio"} & set(pods)
        assert callers(server, 9000) == {"head", "worker", "mlflow"}
        assert callers(server, 8333) == set()  # behind the gateway
        assert callers("outside", 443) == {"head"}
