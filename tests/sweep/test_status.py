"""`status`, on what a driver left in the workspace."""

import time

import pytest

from dp_sweeps import api
from dp_sweeps.store.workspace import SweepStatus, Underway, Workspace
from tests.command import cli


def leave(home, name, seconds_ago):
    run = Underway(run="[red]1x16 noise=0", step=300, steps=1200, loss=5.25, nodes=("a", "a", "b"))
    counts = {"runs": 12, "ended": {"finished": 3, "diverged": 1}, "fraction": 0.4, "seconds_left": 600}
    failures = {"1x8 noise=0": "Traceback\n  ...\nOutOfMemoryError: too large\n"}
    said = {"state": "running", "updated": time.time() - seconds_ago, "underway": [run], "failures": failures}
    SweepStatus(**counts, **said).write(Workspace(home), name)


def test_a_running_sweep_as_a_person_reads_it(tmp_path):
    leave(tmp_path, "grid", 0)
    shown = cli("status", "--workspace", tmp_path).stdout
    assert "4 of 12 runs have ended (3 finished, 1 diverged); 40% of its compute" in shown
    assert "[red]1x16 noise=0  300/1,200  5.250  a, b" in shown
    assert "Failed: 1x8 noise=0: OutOfMemoryError: too large" in shown


def test_a_driver_that_has_gone_quiet_is_not_called_running(tmp_path):
    leave(tmp_path, "alive", 1)
    leave(tmp_path, "dead", 3600)
    states = [(each["state"], each["seconds_left"]) for each in api.status(workspace=tmp_path)["sweeps"]]
    assert states == [("running", 600), ("silent", None)]
    assert [each["name"] for each in api.status("dead", workspace=tmp_path)["sweeps"]] == ["dead"]


def test_an_unknown_sweep_and_an_empty_workspace(tmp_path):
    with pytest.raises(api.InputError, match="no sweep in"):
        api.status(workspace=tmp_path)
    leave(tmp_path, "grid", 0)
    with pytest.raises(api.InputError, match=r"no sweep 'gird'.*grid"):
        api.status("gird", workspace=tmp_path)
