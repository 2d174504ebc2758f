"""The Ray cluster: the user's, or one embedded in this process; and what fits on it."""

import json
import logging
import math
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from dp_sweeps.cluster.autoscaling import possible_nodes
from dp_sweeps.spec.errors import COMMAND_LINE_VARIABLE, InputError
from dp_sweeps.spec.run import Execution
from dp_sweeps.store.outages import PATIENCE_VARIABLE

# Ray reads these as it is imported, so modules that import it at their top come after `connected`.
_DRIVER_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_COLOR_PREFIX": "0",  # it would colour a log that has no terminal
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # the workspace has the curves
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Ctrl-C reaches our own clean-up
}
# Ray trains outside a worker's main thread. There, glibc's extra arenas refault memory at every step.
_WORKER_ENVIRONMENT = {"MALLOC_ARENA_MAX": "1"}


@contextmanager
def connected() -> Iterator[None]:
    """Use the Ray that this process has, or that `RAY_ADDRESS` names, or else start one for the block."""
    embedded = not joins()
    loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"} if embedded else {}
    for name, value in (_DRIVER_ENVIRONMENT | loopback).items():
        os.environ.setdefault(name, value)
    import ray

    if ray.is_initialized():
        yield
        return
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    with tempfile.TemporaryDirectory(prefix="dp-sweeps-") as home:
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
    return os.environ.get("RAY_ADDRESS", "") not in ("", "local")


def _for_joined_workers() -> dict[str, str]:
    """The workers' variables, less any that the job has set, which Ray refuses.

    Ray stores them, so they hold no credential.
    """
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    taken = (job.get("runtime_env") or {}).get("env_vars") or {}
    passed_on = {
        name: os.environ[name] for name in (PATIENCE_VARIABLE, COMMAND_LINE_VARIABLE) if name in os.environ
    }
    return {name: value for name, value in (_WORKER_ENVIRONMENT | passed_on).items() if name not in taken}


def nodes(device: str = "auto") -> list[dict[str, float]]:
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


def place(execution: Execution, cluster: list[dict[str, float]]) -> Execution:
    """Settle the device and the concurrency. Ray itself would wait forever for what is not there."""
    gpus = sum(node.get("GPU", 0) for node in cluster)
    cuda = execution.device == "cuda" or (execution.device == "auto" and gpus > 0)
    if cuda and execution.workers > 1 and execution.gpus_per_worker < 1:
        raise InputError("The workers of one run cannot share a GPU. Set gpus_per_worker to 1.")

    def room(node: dict[str, float]) -> float:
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
    return execution.model_copy(update={"device": "cuda" if cuda else "cpu", "max_concurrent_runs": runs})
