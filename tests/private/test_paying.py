"""Privacy is paid for once, only when the operator means to, and as far as a budget allows."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import dp_accounting as dp
import pytest

from dp_sweeps import api
from tests.privacy.test_ledger_command import invoke
from tests.privacy.test_odometer import stock_epsilon
from tests.private.people import here, killed, notes, prepared, runs, train  # noqa: F401

pytestmark = pytest.mark.usefixtures("here")

# The first report comes after every check and before the reservation, so there each waits for the other.
RACER = """
import os, pathlib, sys, time
from dp_sweeps import api

def meet(_):
    pathlib.Path(f"{os.getpid()}.ready").touch()
    deadline = time.monotonic() + 120
    while len(list(pathlib.Path().glob("*.ready"))) < 2 and time.monotonic() < deadline:
        time.sleep(0.01)

try:
    api.train("spec.yaml", "people", out="model", progress=meet)
except api.InputError:
    sys.exit(2)
"""


def test_a_second_run_needs_again_and_its_headline_is_the_odometer():
    first = train(prepared("people"))
    command = ["train", "spec.yaml", "--data", "people", "--set", "epsilon=3"]
    assert (invoke(*command).exit_code, invoke(*command, "--dry-run").exit_code) == (2, 0)
    assert list(runs("people")) == os.listdir("workspace/private") == [first["run"]]

    assert invoke(*command, "--again", "--out", "second").exit_code == 0
    second = api.account(statement="second")
    events = [dp.GaussianDpEvent(each["noise_multiplier"]) for each in (first, second)]
    stock = stock_epsilon(second["ledger"]["odometer"]["order"], events, 1e-5)
    assert second["composed_epsilon"] < stock <= second["headline"]["epsilon"] <= 1.0002 * stock
    assert f"**ε = {second['headline']['epsilon']:g}," in Path("second/README.md").read_text()


@pytest.mark.parametrize(
    "repeat",
    ["--set epsilon=1 --set epsilon=80", "--workers 1 --set execution.workers=2", "--out one --out other"],
)
def test_a_conflicting_repeat_is_refused(repeat):
    prepared("people")
    assert invoke("train", "spec.yaml", "--data", "people", *repeat.split()).exit_code == 2
    assert runs("people") == {}


def test_a_budget_that_is_given_twice_is_not_set():
    prepared("people")
    assert invoke("ledger", "people", "--epsilon=1", "--epsilon=80", "--delta=1e-5", "--yes").exit_code == 2
    assert api.ledger("people")["budgets"] == []


def test_warnings_come_before_anything_is_reserved():
    def stop(update):
        assert update["warnings"]  # There is no public text to measure progress on.
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(prepared("people"), progress=stop)
    assert runs("people") == {}
    assert train("people")["headline"]["epsilon"] <= 2


def test_of_two_commands_that_start_together_one_pays():
    prepared("people")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    racers = [subprocess.Popen([sys.executable, "-c", RACER], env=environment) for _ in range(2)]
    try:
        assert sorted(racer.wait(300) for racer in racers) == [0, 2]
    finally:
        for racer in racers:
            racer.kill()
    assert len(list(Path().glob("*.ready"))) == 2
    checked = api.account(statement="model")
    assert runs("people") == {checked["run"]: 4}
    assert os.listdir("workspace/private") == [checked["run"]]
    assert checked["headline"]["epsilon"] == checked["epsilon"] <= 2


def test_reordered_rows_name_the_unfinished_run_and_start_no_other():
    with killed():
        train(prepared("people"))
    (unfinished,) = runs("people")
    prepared("people", texts=notes("people")[::-1])
    with pytest.raises(api.InputError, match=f"{unfinished}.* unfinished"):
        train("people")
    assert runs("people") == {unfinished: 2}
    train(prepared("people"))
    assert runs("people") == {unfinished: 4}


@pytest.mark.parametrize("place", ["workspace", "out"])
def test_a_small_disk_is_refused_before_a_run_is_reserved_or_resumed(place, tmp_path, monkeypatch):
    (disk := tmp_path / "disk").mkdir()
    prepared("people")

    def usage(path, real=shutil.disk_usage):
        return real(path)._replace(free=300_000) if Path(path).is_relative_to(disk) else real(path)

    def exit_code():
        with monkeypatch.context() as patch:
            patch.setattr(shutil, "disk_usage", usage)
            done = invoke("train", "spec.yaml", "--data", "people", f"--{place}", disk / place)
        assert str(disk) in done.stderr
        return done.exit_code

    assert (exit_code(), runs("people"), os.listdir(disk)) == (2, {}, [])
    with killed():
        train("people", **{place: disk / place})
    assert (exit_code(), list(runs("people").values())) == (2, [2])
    assert train("people", **{place: disk / place})["updates"] == 4


def planned(epsilon, flops=3e7, **options):
    return api.plan(**{"data": "people"} | options, model="1x8", epsilon=epsilon, delta=1e-5, flops=flops)


def test_a_first_run_may_use_a_whole_budget_and_then_nothing_fits():
    api.ledger(prepared("people", texts=notes("people", 2000)), epsilon=4, delta=1e-5)
    with pytest.raises(api.InputError, match="lifetime budget"):
        train("people", {"epsilon": 4.05})
    first = api.train(planned(4), "people", {"execution.device": "cpu"})
    assert 0.85 * 4 <= first["epsilon"] <= first["headline"]["epsilon"] == 4
    assert api.account(statement=first["model"])["headline"] == first["headline"]
    (budget,) = api.ledger("people")["budgets"]
    assert (budget["only_run"], budget["left"]) == (True, 0)
    with pytest.raises(api.InputError, match="lifetime budget"):
        train("people", {"epsilon": 0.01}, again=True)
    assert list(runs("people")) == [first["run"]]


@pytest.mark.parametrize("budget", [None, 3])
def test_a_second_run_is_planned_to_suit_the_ledger(budget):
    prepared("people", texts=notes("people", 2000))
    if budget:
        api.ledger("people", epsilon=budget, delta=1e-5)
    unsuited = planned(2)
    train("people", {"epsilon": 1})
    if budget:
        with pytest.raises(api.InputError, match="lifetime budget"):
            api.train(unsuited, "people", dry_run=True)
    else:
        assert api.train(unsuited, "people", dry_run=True)["headline"]["epsilon"] > 1 + 2
    second = api.train(planned(2), "people", dry_run=True)
    assert second["epsilon"] > 1.99
    assert second["headline"]["epsilon"] <= 1 + 2
