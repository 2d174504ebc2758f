"""A private run on Ray that keeps losing its workers. Each start runs in this process."""

from contextlib import nullcontext

import pytest
from ray.train import WorkerGroupError

from dp_sweeps import api, cluster
from dp_sweeps.private_run import driver
from dp_sweeps.private_run.record import PrivateRun


def test_a_run_that_is_lost_after_each_checkpoint_ends_within_its_budget(train, monkeypatch):
    starts = []

    def run_once(work, *_):
        def write_and_die(run, workspace, write=PrivateRun.write):
            write(run, workspace)
            raise WorkerGroupError("A node was lost.", {0: RuntimeError()})

        starts.append(work)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(PrivateRun, "write", write_and_die)
            work()

    monkeypatch.setattr(driver, "_on_ray", lambda execution: True)
    monkeypatch.setattr(driver, "_placed", nullcontext)
    monkeypatch.setattr(cluster, "_run_once", run_once)
    statement = api.account(statement=train({"log_every": 3})["statement"])
    assert len(starts) == 11
    assert statement["steps_charged"] == statement["updates"] == 30
    assert statement["epsilon"] <= 4
