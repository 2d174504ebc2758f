"""Inverse questions, hours and prices, warnings, impossible budgets, and the command line."""

import json
import re
import subprocess
import sys

import pytest

from dp_sweeps import api
from dp_sweeps.planning.plan import read_plan
from dp_sweeps.planning.planner import make_plan
from dp_sweeps.planning.request import Request
from tests.command import cli, cli_error

LARGE = {"epsilon": 4, "delta": 1e-8, "individuals": 10**6, "flops": 1e19}
SMALL = {"epsilon": 8, "delta": 1e-7, "individuals": 10**5, "flops": 1e13}


def without(budget, key):
    return {name: amount for name, amount in budget.items() if name != key}


def refusal(law, **question):
    with pytest.raises(api.InputError) as error:
        api.plan(law, **question)
    return str(error.value)


def suggested(message):
    options = re.findall(r"`(\w+)=([\d.e+-]+)`", message.partition("nearest possible")[2])
    return {name: float(amount) for name, amount in options}


@pytest.mark.parametrize("key", ["flops", "epsilon", "individuals"])
def test_the_least_budget_reaches_the_loss_and_less_does_not(measured_file, key):
    plan = api.plan(measured_file, **without(SMALL, key), target_loss=4.75)
    least = plan["budget"][key]
    assert plan["budget"]["solved_for"] == key
    assert plan["loss"] <= 4.75
    assert api.plan(measured_file, **SMALL | {key: least})["loss"] == plan["loss"]
    less = int(0.96 * least) if key == "individuals" else 0.96 * least
    assert api.plan(measured_file, **SMALL | {key: less})["loss"] > 4.75


def test_a_loss_out_of_reach_names_the_nearest_in_reach(measured_file):
    question = without(SMALL, "flops")
    nearest = suggested(refusal(measured_file, **question, target_loss=2))["target_loss"]
    assert api.plan(measured_file, **question, target_loss=nearest)["loss"] <= nearest
    assert "No compute reaches" in refusal(measured_file, **question, target_loss=0.99 * nearest)


@pytest.mark.parametrize(
    ("change", "reason", "ways"),
    [
        ({"flops": 1e6}, "does not pay for 100 steps", {"flops"}),
        ({"individuals": 300}, "noise-batch ratio above", {"epsilon", "individuals"}),
        ({"max_params": 1000}, "smallest model", {"max_params"}),
        ({"min_batch_size": 200_000, "flops": 1e16}, "cannot be drawn", {"individuals"}),
    ],
)
def test_an_impossible_budget_gets_a_reason_and_the_nearest_possible(measured_file, change, reason, ways):
    message = refusal(measured_file, **SMALL | change)
    assert reason in message
    assert set(suggested(message)) == ways
    for key, amount in suggested(message).items():
        assert not api.plan(measured_file, **SMALL | change | {key: amount})["extrapolated"]
        refusal(measured_file, **SMALL | change | {key: int(0.95 * amount)})


def test_two_budgets_too_small_are_raised_together(measured_file):
    poor = SMALL | {"individuals": 5, "flops": 1e5}
    nearest = suggested(refusal(measured_file, **poor))
    assert set(nearest) == {"flops", "individuals"}
    assert api.plan(measured_file, **poor | nearest)["epsilon"] <= 8


def test_gpu_hours_come_from_the_sweeps_speed_for_one_device(known_file):
    by_flops = api.plan(known_file, **LARGE, price=3)
    hours = 1e19 / 1e14 / 3600
    by_hours = api.plan(known_file, **without(LARGE, "flops"), gpu_hours=hours, price=3)
    for plan in (by_flops, by_hours):
        assert plan["gpu_hours"] == pytest.approx(hours, rel=0.001)
        assert (plan["cost"], plan["device"]) == (3 * plan["gpu_hours"], "Test GPU")
    assert by_hours["gpu_hours"] <= hours
    assert by_hours["loss"] == pytest.approx(by_flops["loss"], rel=1e-4)
    cheapest = api.plan(known_file, **without(LARGE, "flops"), target_loss=by_flops["loss"], price=3)
    assert cheapest["budget"]["gpu_hours"] == pytest.approx(hours, rel=0.05)


def bench_file(folder, law, device="H100", examples_per_s=5000):
    rows = [
        {"model": name, "params": params, "seq_len": 16, "engine": engine, "examples_per_s": speed}
        for name, params in law.models.items()
        for engine, speed in (("one-pass", examples_per_s), ("opacus", 1), ("non-private", 1e9))
    ]
    (folder / "bench.json").write_text(
        json.dumps({"device": device, "threads": 4, "results": rows}), "utf-8-sig"
    )
    return folder / "bench.json"


def test_hours_from_bench_favour_a_large_model_that_is_no_slower(measured, measured_file, tmp_path):
    question = without(SMALL, "flops") | {"individuals": 10**6, "gpu_hours": 0.1}
    assert "bench --json" in refusal(measured_file, **question)
    plan = api.plan(measured_file, **question, throughput=bench_file(tmp_path, measured))
    assert plan["batch_size"] * plan["steps"] == pytest.approx(0.1 * 3600 * 5000, rel=0.002)
    assert plan["params"] > api.plan(measured_file, **SMALL | {"individuals": 10**6})["params"]
    assert "H100" in refusal(measured_file, **question, throughput=tmp_path / "bench.json", device="A100")
    on_cpu = api.plan(measured_file, **question, throughput=bench_file(tmp_path, measured, "cpu"))
    assert any("hours of one core" in warning for warning in on_cpu["warnings"])
    assert on_cpu["batch_size"] * on_cpu["steps"] == pytest.approx(0.1 * 3600 * 5000 / 4, rel=0.005)
    stalled = bench_file(tmp_path, measured, "x", 0)
    assert "examples_per_s" in refusal(measured_file, **question, throughput=stalled)
    assert "not the output" in refusal(measured_file, **question, throughput=measured_file)


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("saturated", {"flops": 1e21}),
        ("not below 1/N", {"delta": 1e-6}),
        ("is reused", {"sequences_per_individual": 10}),
        ("far below the sweep's", {"flops": 2e15}),
        ("the smallest model", {"flops": 1e16}),
        ("the largest model and the most steps", {"flops": 1e25, "individuals": 10**9, "delta": 1e-10}),
        ("the most noise", {"flops": 1e15, "individuals": 10**5, "epsilon": 1}),
        ("extrapolates in number of steps", {"flops": 1e25, "individuals": 10**9, "max_steps": 500_000}),
        ("Rényi", {"delta": 1e-14}),
    ],
)
def test_each_warning_comes_with_its_cause_and_not_without(known, words, change):
    quiet = LARGE | {"sequences_per_individual": 1000}
    assert make_plan(known, Request(**quiet)).warnings == []
    assert words in " ".join(make_plan(known, Request(**quiet | change)).warnings)


def test_the_saturating_compute_is_within_one_percent_of_any(known_file):
    rich = api.plan(known_file, **LARGE | {"flops": 1e30})
    enough = api.plan(known_file, **LARGE | {"flops": rich["saturating_compute"]})
    assert enough["loss"] / rich["loss"] == pytest.approx(1.01, abs=0.001)


def test_the_laws_own_warnings_reach_the_plan(known):
    doubtful = known.model_copy(update={"warnings": ("This law is a demonstration.",)})
    assert "This law is a demonstration." in make_plan(doubtful, Request(**LARGE)).warnings


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"flops": None}, "give `flops`"),
        ({"gpu_hours": 1}, "not both"),
        ({"target_loss": 5}, "leave out exactly one"),
        ({"epsilon": -1}, "epsilon"),
        ({"epsilon": float("inf")}, "finite"),
        ({"delta": 0}, "δ must be"),
        ({"individuals": 10**13}, "individuals must lie"),
        ({"max_steps": 10**8}, "`max_steps` must lie"),
        ({"sampling": "shuffled"}, "'deterministic' or 'cyclic-poisson'"),
    ],
)
def test_bad_input_names_its_cause(measured_file, change, cause):
    assert cause in refusal(measured_file, **SMALL | change)


def test_a_plan_replaces_only_a_plan(measured_file, tmp_path):
    law = measured_file.read_bytes()
    assert "is not a plan" in refusal(measured_file, **SMALL, out=measured_file)
    assert measured_file.read_bytes() == law
    for epsilon in (8, 4):
        api.plan(measured_file, **SMALL | {"epsilon": epsilon}, out=tmp_path / "plan.json")
    assert read_plan(tmp_path / "plan.json").budget.epsilon == 4


def test_the_command_prints_what_it_saves(known_file, tmp_path):
    flags = ["plan", known_file, "--epsilon", "4", "--delta", "1e-8", "--individuals", "1M"]
    text = cli(*flags, "--gpu-hours", "24", "--price", "2", "--out", tmp_path / "plan.json").stdout
    plan = read_plan(tmp_path / "plan.json")
    shown = [plan.model, f"{plan.batch_size:,}, by Poisson", f"{plan.steps:,}", f"ε = {plan.epsilon},"]
    for part in [*shown, f"{plan.noise_multiplier} ", f"costing {plan.cost:.2f}", "Within 1%", "Warning:"]:
        assert part in text
    assert "nearest possible" in cli_error(*flags, "--flops", "1e9")


def test_planning_imports_no_heavy_library(known_file):
    call = f"api.plan({str(known_file)!r}, **{LARGE})"
    code = f"import sys; from dp_sweeps import api; {call}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "dp_accounting" in loaded.split()
    assert not {"torch", "ray", "mlflow", "matplotlib"} & set(loaded.split())
