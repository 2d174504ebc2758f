"""A real S3 server on the loopback interface, and the fixtures that point this process at it."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
import uuid
from pathlib import Path

import boto3
import pytest

from dp_sweeps.store.files import cache_folder
from dp_sweeps.store.s3 import S3Path

MINIO = shutil.which("minio", path=f"{os.environ['PATH']}:{Path(sys.prefix) / 'servers/bin'}")
KEY = "only-for-tests"


class Minio:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        self.folder = folder
        self.environment = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": f"http://{self.address}",
        }

    def start(self):
        settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": KEY, "UPDATE": "off", "BROWSER": "off"}
        options = ["--quiet", "--address", self.address, "--certs-dir", self.folder / "certs"]
        self.process = subprocess.Popen(
            [MINIO, "server", *options, self.folder / "data"],
            env=os.environ | {f"MINIO_{name}": value for name, value in settings.items()},
        )
        while not self._ready():
            assert self.process.poll() is None
            time.sleep(0.1)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _ready(self):
        try:
            with urllib.request.urlopen(f"http://{self.address}/minio/health/cluster", timeout=2) as answer:
                return answer.status == 200
        except OSError:
            return False


def allowed_only(monkeypatch, *actions):
    """From now on, credentials that the server limits to these actions."""
    rule = {"Effect": "Allow", "Action": list(actions), "Resource": ["arn:aws:s3:::*"]}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    role = {"RoleArn": "arn:minio:iam:::role/any", "RoleSessionName": "limited", "Policy": policy}
    given = boto3.Session().client("sts").assume_role(**role)["Credentials"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", given["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", given["SecretAccessKey"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", given["SessionToken"])


def copies_held(process="self"):
    """The descriptors that a process has of files in the cache. Every memory map keeps one."""
    if not (descriptors := Path(f"/proc/{process}/fd")).is_dir():
        pytest.skip("needs Linux's /proc")
    return [each for each in descriptors.iterdir() if each.resolve().is_relative_to(cache_folder())]


def data_in_cache():
    """The cache's files with anything in them, other than tokenizers."""
    files = filter(Path.is_file, Path(os.environ["DP_SWEEPS_CACHE"], "s3").rglob("*"))
    return [file for file in files if file.stat().st_size and file.parent.name != "tokenizer"]


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    if not MINIO:
        pytest.skip("needs MinIO's server, `minio`, which `scripts/setup-servers` installs")
    server = Minio(tmp_path_factory.mktemp("minio"))
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in server.environment.items():
            patch.setenv(name, value)
        try:
            server.start()
            server.client = boto3.Session().client("s3")
            yield server
        finally:
            server.kill()


@pytest.fixture
def bucket(minio, tmp_path, monkeypatch):
    """A new bucket, and an empty cache."""
    monkeypatch.setenv("DP_SWEEPS_CACHE", str(tmp_path / "cache"))
    minio.client.create_bucket(Bucket=(name := f"test-{uuid.uuid4().hex[:8]}"))
    return S3Path(name, "")
