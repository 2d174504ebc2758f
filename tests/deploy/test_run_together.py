"""A group of workers under Ray Train: restarts, Ctrl-C, the collectives' timeout and the priority."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest
from ray.train import WorkerGroupError

from dp_sweeps import cluster
from dp_sweeps.spec import InputError
from dp_sweeps.spec.run import Execution

ON_A_CPU = Execution(device="cpu")
LOST = WorkerGroupError("A node was lost.", {0: RuntimeError()})


@pytest.fixture
def starts(monkeypatch):
    """The work is called in this process. The list has an entry for each start."""
    starts = []
    monkeypatch.setattr(cluster, "_run_once", lambda work, *_: starts.append(work) or work())
    return starts


def raising(error):
    def work():
        raise error

    return work


def test_work_that_makes_progress_survives_any_number_of_lost_workers(starts):
    def work():
        if len(starts) <= 20:
            raise LOST
        return "done"

    assert cluster.run_together(work, ON_A_CPU, lambda: len(starts) // cluster.RETRIES) == "done"


@pytest.mark.parametrize(("checkpoints", "expected"), [(lambda: 7, 1 + cluster.RETRIES), (None, 1)])
def test_work_that_makes_none_is_given_up(starts, checkpoints, expected):
    with pytest.raises(WorkerGroupError):
        cluster.run_together(raising(LOST), ON_A_CPU, checkpoints)
    assert len(starts) == expected


def test_a_refusal_is_not_tried_again(starts):
    refused = WorkerGroupError("Both failed.", {0: RuntimeError("Its peer left."), 1: InputError("No.")})
    with pytest.raises(InputError, match="No"):
        cluster.run_together(raising(refused), ON_A_CPU, lambda: 0)
    assert len(starts) == 1


@pytest.fixture(scope="module")
def ray_cluster():
    with cluster.connected():
        yield


def test_a_killed_worker_is_replaced_by_a_patient_one_at_our_priority(ray_cluster, tmp_path, monkeypatch):
    mark = tmp_path / "killed"

    def work():
        import torch

        if not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        backend = torch.distributed.group.WORLD._get_backend(torch.device("cpu"))
        return backend.options._timeout.total_seconds(), os.nice(0)

    monkeypatch.setenv("DP_SWEEPS_PATIENCE", "7200")
    handler = signal.getsignal(signal.SIGINT)
    timeout, niceness = cluster.run_together(work, ON_A_CPU, lambda: 0)
    assert timeout > 7200
    assert niceness == os.nice(0)
    assert signal.getsignal(signal.SIGINT) is handler


def test_ctrl_c_stops_the_workers_and_is_a_keyboard_interrupt(ray_cluster, tmp_path):
    driver = os.getpid()

    def work():
        Path(tmp_path, "pid").write_text(str(os.getpid()))
        os.kill(driver, signal.SIGINT)
        time.sleep(300)

    with pytest.raises(KeyboardInterrupt):
        cluster.run_together(work, ON_A_CPU)
    deadline = time.monotonic() + 60
    while psutil.pid_exists(int((tmp_path / "pid").read_text())):
        assert time.monotonic() < deadline
        time.sleep(0.2)
