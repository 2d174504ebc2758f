"""Ray: joining or starting a cluster, finding what fits on it, and sending work to it."""

import json
import logging
import math
import os
import secrets
import signal
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar, cast
from unittest.mock import patch

import yaml

from dp_sweeps.preparation.prepare import encode_here
from dp_sweeps.spec.errors import COMMAND_LINE_VARIABLE, InputError, RunError
from dp_sweeps.spec.run import Execution
from dp_sweeps.store.outages import PATIENCE_VARIABLE, is_outage, waiting_out_outages
from dp_sweeps.tasks.encoding import Encoded, Encoder

RETRIES = 3  # A run is restarted this often after crashes with no new checkpoint between them.
MLFLOW_SECONDS = 10.0  # between updates of MLflow
LOCAL_BATCHES = 128  # The driver encodes this many batches sooner than a node can start.
_IN_FLIGHT = 32  # This many batches bound the memory, and are more than one driver can keep busy.
# Ray reads these when it is imported. Import any module that imports Ray only after `connected`.
_DRIVER_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_COLOR_PREFIX": "0",  # Ray would colour a log that has no terminal.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # The workspace has the curves.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Ctrl-C must reach our own clean-up.
}
_EMBEDDED_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # It listens on the loopback interface alone.
    "RAY_worker_niceness": "0",  # At Ray's 15, any other work on this machine would starve training.
}
# Ray trains outside a worker's main thread. There, glibc's extra arenas refault memory at every step.
_WORKER_ENVIRONMENT = {"MALLOC_ARENA_MAX": "1"}
_LAUNCHER_FILE = "~/ray_bootstrap_config.yaml"  # `ray up` leaves it on the head node.
_MOST_PATIENCE = 1e6  # seconds. A collective counts its timeout in 32 bits of milliseconds.
_MOST_NODES = 1000  # A group of workers that has no limit counts as this many.
_log = logging.getLogger(__name__)
_loaded: dict[str, Encoder] = {}  # the encoders that this worker has fetched, by their references
Node = dict[str, float]  # a node's resources
T = TypeVar("T")


@contextmanager
def connected() -> Iterator[None]:
    """Use the Ray that this process has, or that `RAY_ADDRESS` names, or else start one for the block."""
    embedded = not joins()
    for name, value in (_DRIVER_ENVIRONMENT | (_EMBEDDED_ENVIRONMENT if embedded else {})).items():
        os.environ.setdefault(name, value)
    import ray

    if ray.is_initialized():
        yield
        return
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    with TemporaryDirectory(prefix="dp-sweeps-") as home:
        try:
            if embedded:
                # Even with usage reports off, Ray asks cloud metadata addresses who the provider is,
                # unless this file is in its HOME. The workers get the real one back.
                Path(home, "ray_bootstrap_config.yaml").write_text("{}")
                # Embedded workers need no name server, and torch's rendezvous would ask one about 127.0.0.1.
                offline = {"HOME": str(Path.home()), "RES_OPTIONS": "attempts:0"}
                workers = {"env_vars": _WORKER_ENVIRONMENT | offline}
                os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
                with patch.dict(os.environ, HOME=home):
                    ray.init(address="local", include_dashboard=False, runtime_env=workers, **quiet)
            else:
                try:
                    ray.init(runtime_env={"env_vars": _for_joined_workers()}, **quiet)
                except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
                    raise InputError(f"Cannot join the Ray cluster that RAY_ADDRESS names: {error}") from None
            yield
        finally:
            ray.shutdown()


def joins() -> bool:
    """Whether `RAY_ADDRESS` names a cluster to join."""
    return os.environ.get("RAY_ADDRESS", "") not in ("", "local")


def _for_joined_workers() -> dict[str, str]:
    """The workers' variables, less the job's own, which Ray refuses. Ray stores them, so none is secret."""
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    taken = (job.get("runtime_env") or {}).get("env_vars") or {}
    ours = {name: os.environ[name] for name in os.environ.keys() & {PATIENCE_VARIABLE, COMMAND_LINE_VARIABLE}}
    return {name: value for name, value in (_WORKER_ENVIRONMENT | ours).items() if name not in taken}


def nodes(device: str = "auto") -> list[Node]:
    """The resources of each node that there is or, under an autoscaler, that there may be."""
    import ray

    if joins() and (possible := possible_nodes()):
        return possible
    found = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if len(found) == 1 and found[0].get("GPU") and not os.environ.get("RAY_ADDRESS"):
        from dp_sweeps.training.placement import has_gpu

        if device == "cpu" or not has_gpu():  # as with torch's CPU build
            return [found[0] | {"GPU": 0}]
    return found


def possible_nodes() -> list[Node]:
    """The nodes of an autoscaling cluster at its largest, or none if the cluster does not scale.

    Ray has no public call for this, so the autoscaler's settings are read. That works only on the head node.
    """
    file = Path(_LAUNCHER_FILE).expanduser()
    config = _kuberay_config() or (yaml.safe_load(file.read_text()) if file.is_file() else {})
    kinds = config.get("available_node_types")
    if not kinds:
        return []
    most = min(config["max_workers"], _MOST_NODES)
    groups = [(kind.get("resources", {}), kind.get("max_workers", most)) for kind in kinds.values()]
    workers = [node for node, count in groups for _ in range(min(count, most))]
    workers.sort(key=lambda node: (node.get("GPU", 0), node.get("CPU", 0)), reverse=True)
    return [kinds[config["head_node_type"]].get("resources", {}), *workers[:most]]


def _kuberay_config() -> dict[str, Any]:
    """This pod's RayCluster in `ray up`'s terms. KubeRay lets the head of one that scales read it."""
    name = os.environ.get("RAY_CLUSTER_NAME")
    namespace = os.environ.get("RAY_CLUSTER_NAMESPACE")
    if not (name and namespace):
        return {}
    try:
        from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
        from ray.autoscaler._private.kuberay.node_provider import KubernetesHttpApiClient

        cluster = KubernetesHttpApiClient(namespace).get(f"rayclusters/{name}")
    except (ImportError, OSError) as error:
        _log.warning("The autoscaler's limits cannot be read, so only the nodes present count. %s", error)
        return {}
    scales = cluster["spec"].get("enableInTreeAutoscaling")
    return _derive_autoscaling_config_from_ray_cr(cluster) if scales else {}


def place(execution: Execution, cluster: list[Node]) -> Execution:
    """Choose the device and the number of concurrent runs.

    A run that cannot fit the cluster is refused, because Ray would wait for its resources forever.
    """
    gpus = sum(node.get("GPU", 0) for node in cluster)
    cuda = execution.device == "cuda" or (execution.device == "auto" and gpus > 0)
    if cuda and execution.workers > 1 and execution.gpus_per_worker < 1:
        raise InputError("The workers of one run cannot share a GPU. Set gpus_per_worker to 1.")

    def room(node: Node) -> float:
        by_gpu = node.get("GPU", 0) * math.floor(1 / execution.gpus_per_worker + 1e-9) if cuda else math.inf
        return min(node.get("CPU", 0) // execution.cpus_per_worker, by_gpu)

    runs = int(sum(map(room, cluster))) // execution.workers
    if not runs:
        gpu = f" and {execution.gpus_per_worker:g} GPU" if cuda else ""
        need = f"{execution.cpus_per_worker} CPU{gpu}"
        cpus = sum(node.get("CPU", 0) for node in cluster)
        raise InputError(
            f"This cannot fit the cluster. One run needs {execution.workers} worker(s) with {need} "
            f"each, and its {len(cluster)} node(s) have {cpus:g} CPU and {gpus:g} usable GPU in all. "
            "Change the `execution` settings, or add nodes."
        )
    runs = min(runs, execution.max_concurrent_runs or runs)
    return execution.changed(device="cuda" if cuda else "cpu", max_concurrent_runs=runs)


def worker_resources(execution: Execution) -> dict[str, float]:
    gpu = {"GPU": execution.gpus_per_worker} if execution.device == "cuda" else {}
    return {"CPU": execution.cpus_per_worker, **gpu}


@contextmanager
def ray_storage() -> Iterator[dict[str, str]]:
    """A temporary folder for the state of Ray Tune or Ray Train, as arguments of their `RunConfig`.

    It can be local, because our checkpoints bypass Ray. An outage of the workspace then cannot stop Ray.
    """
    with TemporaryDirectory(prefix="dp-sweeps-", ignore_cleanup_errors=True) as scratch:
        yield {"name": os.path.basename(scratch), "storage_path": scratch}


def run_together(
    work: Callable[[], T], execution: Execution, checkpoints: Callable[[], int] | None = None
) -> T:
    """Call `work` on every worker of a placed `execution`, in one torch group. Returns the first's result.

    Given a count of its `checkpoints`, work that crashes is started again, `RETRIES` times for each count.
    Ray's own limit is a total, which a long run on spot machines would use up.
    """
    from ray.train import WorkerGroupError

    crashes: Counter[int] = Counter()
    with waiting_out_outages() as patience:
        while True:
            try:
                return _run_once(work, execution, patience)
            except WorkerGroupError as error:
                # If one worker names a cause, report that. The others failed only because it left.
                for cause in error.worker_failures.values():
                    if isinstance(cause, InputError | RunError) or is_outage(cause):
                        raise cause from None
                reached = checkpoints() if checkpoints else 0
                crashes[reached] += 1
                if not checkpoints or crashes[reached] > RETRIES:
                    raise


def _run_once(work: Callable[[], T], execution: Execution, patience: float) -> T:
    from ray import train
    from ray.train.torch import TorchConfig, TorchTrainer

    with ray_storage() as storage, _usual_ctrl_c():
        trainer = TorchTrainer(
            lambda: work(),
            # While the first worker waits out an outage, the others wait for it in a collective.
            torch_config=TorchConfig(timeout_s=TorchConfig.timeout_s + int(min(patience, _MOST_PATIENCE))),
            scaling_config=train.ScalingConfig(
                num_workers=execution.workers,
                use_gpu=execution.device == "cuda",  # which also chooses NCCL over gloo
                resources_per_worker=worker_resources(execution),
            ),
            run_config=train.RunConfig(**storage),
        )
        return cast(T, trainer.fit().return_value)


@contextmanager
def _usual_ctrl_c() -> Iterator[None]:
    """In the main thread, Ray Train takes over Ctrl-C for good. It stops the workers, and exits with 1."""
    own = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit:
        if signal.getsignal(signal.SIGINT) is own:
            raise
        raise KeyboardInterrupt from None
    finally:
        if signal.getsignal(signal.SIGINT) is not own:
            signal.signal(signal.SIGINT, own)


def encode_on_cluster(encoder: Encoder, batches: Iterator[list[Any]]) -> Generator[Encoded, None, None]:
    """Encode batches in order. The driver encodes the first ones, and any that a worker fails to encode."""
    yield from encode_here(encoder, islice(batches, LOCAL_BATCHES))
    following = next(batches, None)
    if following is None:
        return
    batches = chain([following], batches)
    with connected():
        import ray

        if not any(node.get("CPU") for node in nodes()):  # Ray would wait for one forever.
            yield from encode_here(encoder, batches)
            return
        task = ray.remote(num_cpus=1, max_retries=0)(_encode)
        shared = [ray.put(encoder)]
        waiting: deque[tuple[list[Any], Any]] = deque()

        def oldest() -> Encoded:
            texts, result = waiting.popleft()
            try:
                encoded = ray.get(result)
            except ray.exceptions.RayError:
                encoded = None
            return encoded or encoder.encode(texts)

        for texts in batches:
            waiting.append((texts, task.remote(shared, texts)))
            if len(waiting) == _IN_FLIGHT:
                yield oldest()
        while waiting:
            yield oldest()


def _encode(shared: list[Any], texts: list[Any]) -> Encoded | None:
    """`shared` wraps a reference, which Ray would otherwise load anew for each batch."""
    import ray

    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the task holds one core
    key = shared[0].hex()
    if key not in _loaded:
        _loaded[key] = ray.get(shared[0])
    try:
        return _loaded[key].encode(texts)
    except BaseException:  # Ray would log the message, which may quote the text. The driver raises it again.
        return None
