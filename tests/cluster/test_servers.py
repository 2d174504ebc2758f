"""The servers are what the manifests make them: closed to strangers, apart, and able to start again."""

import pytest
import requests

EXPERIMENTS = "api/2.0/mlflow/experiments"


def _admin(cluster):
    return cluster.env["MLFLOW_TRACKING_USERNAME"], cluster.env["MLFLOW_TRACKING_PASSWORD"]


def test_ray_takes_jobs_only_with_its_token(cluster):
    assert cluster.client("ray", "job", "list").returncode == 0
    address = f"{cluster.env['RAY_API_SERVER_ADDRESS']}/api/jobs/"
    assert requests.get(address).status_code == 401
    assert requests.get(address, headers={"Authorization": "Bearer mistyped"}).status_code == 403


@pytest.mark.parametrize(
    ("host", "signed_in", "status"),
    [
        ("mlflow:5000", True, 200),
        ("mlflow.dp-sweeps.svc.cluster.local:5000", True, 200),
        ("localhost:5001", True, 200),  # as through `kubectl port-forward`
        ("mlflow:5000", False, 401),
        ("unlisted:5000", True, 403),
    ],
)
def test_mlflow_needs_a_password_and_a_listed_name(cluster, host, signed_in, status):
    address = f"{cluster.env['MLFLOW_TRACKING_URI']}/{EXPERIMENTS}/get?experiment_id=0"
    answer = requests.get(address, headers={"Host": host}, auth=_admin(cluster) if signed_in else None)
    assert answer.status_code == status


def test_nodes_share_no_disk_and_run_unprivileged(cluster, tmp_path):
    nodes = [cluster.head, *cluster.workers]
    for node in nodes:
        done = node.run("sh", "-ec", "for to in ~ /tmp /dev/shm; do hostname >>$to/mark; done; id -u")
        assert done.stdout == "1000\n", done.stderr
    for node in nodes:
        assert node.run("cat", "mark", "/tmp/mark", "/dev/shm/mark").stdout.split() == [node.name] * 3
        assert node.run("test", "-e", tmp_path).returncode == 1
        assert "Read-only" in node.run("touch", "/mark").stderr


def test_nodes_can_keep_private_state(cluster):
    keep = 'state=${XDG_STATE_HOME:-~/.local/state}/dp-sweeps; mkdir -p -m 700 "$state"; test -w "$state"'
    for node in (cluster.head, *cluster.workers):
        done = node.run("sh", "-ec", keep)
        assert done.returncode == 0, done.stderr


def test_no_secret_is_on_a_command_line(cluster):
    lines = [line for pod in cluster.pods.values() for line in pod.processes().values()]
    assert any("--backend-store-uri" in line for line in lines)
    secrets = [value for secret in cluster.manifests.secrets for value in secret["stringData"].values()]
    assert not [line for line in lines for secret in secrets if secret in line]


def test_accounts_runs_and_objects_outlive_their_servers(cluster):
    server, account = (
        cluster.env["MLFLOW_TRACKING_URI"],
        {"username": "ada", "password": "only-for-this-test"},
    )
    for path, body in [("api/2.0/mlflow/users", account), (EXPERIMENTS, {"name": "kept"})]:
        requests.post(f"{server}/{path}/create", json=body, auth=_admin(cluster)).raise_for_status()
    cluster.bucket().put_object(Key="kept", Body=b"this")

    for pod in (cluster.mlflow, cluster.postgres, cluster.s3):
        pod.kill()
        assert not pod.passes("livenessProbe")
    cluster.mlflow.wipe()
    cluster.start()

    address = f"{server}/{EXPERIMENTS}/get-by-name?experiment_name=kept"
    assert requests.get(address, auth=tuple(account.values())).json()["experiment"]["name"] == "kept"
    assert cluster.bucket().Object("kept").get()["Body"].read() == b"this"
