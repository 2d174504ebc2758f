"""Each overlay's S3 server keeps what it has answered through a power cut, and opens one port."""

import subprocess
from contextlib import suppress
from ipaddress import ip_address

import pytest

from dp_sweeps.ledger.store import Log
from dp_sweeps.store.files import Format
from dp_sweeps.store.s3 import S3Path
from tests.cluster.manifests import Manifests, named
from tests.cluster.pods import Pod, wait_for

pytestmark = pytest.mark.deployed

LOG = Log(S3Path("dp-sweeps", "workspace/ledger"), Format("entry", 1))


class Disk:
    """An ext4 file system in a file. That file has only what was synced: the rest is still in memory."""

    def __init__(self, image, folder):
        self._image, self._folder = image, folder
        self.mounted = False

    def make(self):
        with self._image.open("wb") as file:
            file.truncate(20 << 30)  # sparse, with room for SeaweedFS's volumes
        with suppress(FileNotFoundError, subprocess.CalledProcessError):
            subprocess.run(["mkfs.ext4", "-q", "-J", "size=16", self._image], check=True)
            self._mount()

    def lose_power(self):
        left = self._image.with_suffix(".left")
        subprocess.run(["cp", "--sparse=always", self._image, left], check=True)
        self.remove()
        left.rename(self._image)
        self._mount()

    def remove(self):
        if self.mounted:
            subprocess.run(["umount", self._folder], check=True)
        self.mounted = False
        self._image.unlink()

    def _mount(self):
        options = "loop,commit=600,noinit_itable"  # so that no timer of ext4's saves the test
        subprocess.run(["mount", "-o", options, self._image, self._folder], check=True)
        self.mounted = True


@pytest.fixture(
    scope="module", params=[("cpu", "seaweedfs"), ("cpu-minio", "minio")], ids=lambda pair: pair[1]
)
def store(request, network, tmp_path_factory):
    """The server's pod, at which this process's S3 client points, and its disk."""
    overlay, name = request.param
    manifests, folder = Manifests(overlay), tmp_path_factory.mktemp(name)
    server = Pod(named(manifests.pods()[name], f"lone-{name}"), manifests, network, folder)
    disk = Disk(folder / "disk", server.volume("data"))
    settings = manifests.values("Secret", {"name": "dp-sweeps-s3"}) | {
        "AWS_ENDPOINT_URL": f"http://{server.address}:{server.port('s3')}",
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for variable, value in settings.items():
            patch.setenv(variable, value)
        try:
            disk.make()
            server.start()
            wait_for(lambda: succeeds((LOG.folder.parent / "first").write_bytes, b"1"), "the bucket")
            yield server, disk
        finally:
            server.kill()
            disk.remove()


def succeeds(call, *arguments):
    with suppress(OSError):
        call(*arguments)
        return True
    return False


def test_only_the_s3_port_listens_outside_loopback(store):
    server, _ = store
    listing = server.run("ss", "--listening", "--numeric", "--tcp", "--udp", "--no-header").stdout
    sockets = [line.split()[4].rpartition(":") for line in listing.splitlines()]
    outside = {
        int(port) for host, _, port in sockets if host == "*" or not ip_address(host.strip("[]")).is_loopback
    }
    assert outside == {server.port("s3")}


def test_ledger_entries_outlast_a_power_cut_right_after_the_answer(store):
    server, disk = store
    if not disk.mounted:
        pytest.skip("needs mkfs.ext4, and the right to mount a loop device")
    entries = [{"step": step} for step in range(1, 6)]
    for number, entry in enumerate(entries, 1):
        assert LOG.create(number, entry)
    server.kill()
    disk.lose_power()
    server.start()

    assert LOG.length() == len(entries)
    wait_for(lambda: succeeds(LOG.read, 1), "the server to load its volumes")
    assert [LOG.read(number) for number in range(1, 6)] == entries
    assert not LOG.create(5, {"step": "again"})


def test_nothing_is_answered_once_a_sync_has_failed(store):
    server, _ = store
    assert server.passes("readinessProbe")
    volume = server.volume("data")
    volume.chmod(0o300)  # The server can still write there, and the gateway cannot open it.
    assert not server.passes("readinessProbe")
    volume.chmod(0o700)
    with pytest.raises(ConnectionError):
        LOG.create(6, {"step": 6})
