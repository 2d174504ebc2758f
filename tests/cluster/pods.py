"""Running a pod without a kubelet or an image.

Its container is a bubblewrap sandbox with the pod's own address, host name, user, processes and volumes. For
an image it has this machine's programs, read-only. It sees no other file, so pods share no disk.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from tests.cluster.manifests import ROOT, expand

HOME = "/home/dp-sweeps"  # as in the Dockerfile
_SYSTEM = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", "/sys"]
# A sandbox dies with the thread that started it, so one thread that lasts starts them all.
_starter = ThreadPoolExecutor(1)


def wait_for(condition, what, seconds=240):
    """The first true value of `condition()`. The limit is for a hang, and measures no speed."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.2)
    return value


def descendants(parents):
    """{id: command line} of the processes under these, parents before their children."""
    listing = subprocess.check_output(["ps", "-eww", "-o", "pid=,ppid=,args="], text=True, errors="replace")
    rows = [line.split(maxsplit=2) for line in listing.splitlines()]
    found = {}
    while parents := {int(pid): command for pid, parent, command in rows if int(parent) in parents}:
        found |= parents
    return found


class Pod:
    def __init__(self, manifest, manifests, network, folder):
        self.manifest, self.name = manifest, manifest["metadata"]["name"]
        self.container = manifest["spec"]["containers"][0]
        self.address, self._on_network = network.attach(self.name)
        self._manifests, self._folder = manifests, folder / self.name
        self._processes = []  # of its containers, the main one first
        self._account = {}
        self._folder.mkdir()
        self.environment = self._environment(self.container)

    def start(self, wait=True):
        """Start it, or start it again on the same address and volumes."""
        assert not self.running, f"{self.name} is running"
        self.kill()  # a sidecar may have outlived the main container
        for container in self.manifest["spec"].get("initContainers", ()):
            assert self._launch(container).wait() == 0, self.log
        # The autoscaler needs an API server, so a test that has one starts it.
        containers = [each for each in self.manifest["spec"]["containers"] if each["name"] != "autoscaler"]
        self._processes = [self._launch(container) for container in containers]
        if wait:
            self.wait_until_ready()

    def give_account(self, folder):
        """A service account's files, and the API server's address, for each container that starts later."""
        self._account = {"/var/run/secrets/kubernetes.io/serviceaccount": folder}

    def start_sidecar(self, name):
        (container,) = (each for each in self.manifest["spec"]["containers"] if each["name"] == name)
        self._processes.append(self._launch(container))

    def wait_until_ready(self):
        """As Kubernetes would, start it again if it ends first: a raylet gives its agents only 15 seconds."""
        restarts = iter(range(3))

        def ready():
            if not self.running:
                assert next(restarts, None) is not None, f"{self.name} ended:\n{self.log[-3000:]}"
                self.start(wait=False)
            # Ray's client server can time out after the probes have passed, and take the head with it.
            if self.manifest["metadata"]["labels"].get("ray.io/node-type") == "head" and not self._listens(
                10001
            ):
                return False
            return all(self.passes(probe) for probe in self.container if probe.endswith("Probe"))

        wait_for(ready, f"the probes of {self.name}")

    def passes(self, probe):
        match self.container[probe]:
            case {"exec": {"command": command}}:
                return self.run(*command).returncode == 0
            case {"httpGet": {"path": path, "port": port}}:
                url = f"http://{self.address}:{self.port(port)}{path}"
                with suppress(OSError), urllib.request.urlopen(url, timeout=10):
                    return True
            case {"tcpSocket": {"port": port}}:
                return self._listens(self.port(port))
        return False

    def _listens(self, port):
        with suppress(OSError), socket.create_connection((self.address, port), 10):
            return True
        return False

    def port(self, name_or_number):
        containers = self.manifest["spec"]["containers"]
        ports = {port["name"]: port["containerPort"] for each in containers for port in each.get("ports", ())}
        return ports[name_or_number] if isinstance(name_or_number, str) else name_or_number

    @property
    def running(self):
        return bool(self._processes) and self._processes[0].poll() is None

    def wait(self):
        """Its exit code, once it has ended by itself."""
        return self._processes[0].wait(900)

    def processes(self):
        """Every process in the pod, as {its id outside the pod: its command line}."""
        return descendants([each.pid for each in self._processes if each.poll() is None])

    def kill(self):
        """End all its processes at once, as when a machine is lost."""
        self._signal(signal.SIGKILL)
        for process in self._processes:
            process.wait()

    def pause(self):
        """Freeze it: connections open, and get no answer."""
        self._signal(signal.SIGSTOP)

    def resume(self):
        self._signal(signal.SIGCONT)

    def _signal(self, number):
        for pid in self.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def popen(self, *command, env=None, **options):
        """Start a command inside the pod, as `kubectl exec` does. It starts in HOME."""
        first = next(iter(descendants([self._processes[0].pid])))
        enter = ["nsenter", f"--target={first}", "--mount", "--uts", "--net", "--pid", "--user"]
        inside = ["--preserve-credentials", "--root", "--wd", *map(str, command)]
        return subprocess.Popen(enter + inside, env=self.environment | (env or {}), text=True, **options)

    def run(self, *command, env=None):
        with self.popen(*command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            output = process.communicate()
        return subprocess.CompletedProcess(command, process.returncode, *output)

    def volume(self, name):
        """The folder, outside the pod, that holds one of its volumes."""
        (path := self._folder / "volumes" / name).mkdir(parents=True, exist_ok=True)
        return path

    def wipe(self):
        """Empty its volumes, so that its next start is a new machine's."""
        assert not self.running
        shutil.rmtree(self._folder / "volumes")

    @property
    def log(self):
        return (self._folder / "log").read_text(errors="replace")

    def _environment(self, container):
        image = {"PATH": os.environ["PATH"], "HOME": HOME, "LANG": "C.UTF-8", "PYTHONPATH": str(ROOT)}
        shared_cores = {name: os.environ[name] for name in ("OMP_NUM_THREADS", "RAY_worker_niceness")}
        given = self._manifests.environment(self.manifest, container)
        return image | shared_cores | {"HOSTNAME": self.name} | given

    def _launch(self, container):
        spec = self.manifest["spec"]
        user, group = spec["securityContext"]["runAsUser"], spec["securityContext"]["runAsGroup"]
        (passwd := self._folder / "passwd").write_text(f"user:x:{user}:{group}::{HOME}:/bin/bash\n")
        sandbox = ["bwrap", "--die-with-parent", "--unshare-user", "--unshare-pid", "--unshare-uts"]
        sandbox += ["--uid", user, "--gid", group, "--hostname", self.name]
        sandbox += ["--proc", "/proc", "--dev", "/dev"]
        sandbox += [word for path in _SYSTEM for word in ("--ro-bind-try", path, path)]
        sandbox += ["--ro-bind", passwd, "/etc/passwd", "--dir", HOME, "--chdir", HOME]
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        for mount in container["volumeMounts"]:
            volume, folder = volumes[mount["name"]], self.volume(mount["name"])
            if "configMap" in volume:
                for name, content in self._manifests.values("ConfigMap", volume["configMap"]).items():
                    (folder / name).write_text(content)
            if volume.get("emptyDir", {}).get("medium") == "Memory":
                sandbox += ["--tmpfs", mount["mountPath"]]
            else:
                sandbox += ["--ro-bind" if mount.get("readOnly") else "--bind", folder, mount["mountPath"]]
        servers = Path(shutil.which("postgres")).parents[1]
        programs = {path: path for path in (sys.base_prefix, sys.prefix, servers, ROOT / "dp_sweeps")}
        for inside, outside in (programs | self._account).items():
            sandbox += ["--ro-bind", outside, inside]
        if container["securityContext"]["readOnlyRootFilesystem"]:
            sandbox += ["--remount-ro", "/"]
        environment = self._environment(container) | (
            {"KUBERNETES_SERVICE_HOST": "kubernetes.default"} if self._account else {}
        )
        command = [expand(word, environment) for word in container["command"] + container.get("args", [])]
        with (self._folder / "log").open("a") as log:
            options = {"env": environment, "stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            whole = list(map(str, [*self._on_network, *sandbox, "--", *command]))
            return _starter.submit(subprocess.Popen, whole, start_new_session=True, **options).result()
