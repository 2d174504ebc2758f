"""The explorer's plans against `plan`'s, and the budgets that it ranges over."""

import re

import pytest

from dp_sweeps import api
from dp_sweeps.planning.analyses import ANALYSES, BudgetGrid
from dp_sweeps.planning.planner import make_plan
from dp_sweeps.planning.request import Request
from dp_sweeps.report.page import Explorer
from dp_sweeps.spec.sweep import Aim

LAW = "starter-v1"
FLOPS = [5e10, 2e11, 1e12, 5e12, 1e14]


@pytest.mark.parametrize(
    ("epsilon", "delta", "flops", "warning"),
    [
        (64, 1e-8, 1e10, "word frequencies, which alone give a loss of 6.06"),
        (0.5, 1e-8, 5e13, "Compute has saturated"),
        (4, 1e-14, 1e12, "Rényi"),
        (4, 1e-4, 1e12, "is not below 1/N"),
    ],
)
def test_it_gives_the_loss_and_the_warnings_of_plan(epsilon, delta, flops, warning):
    budget = {"delta": delta, "individuals": 10**5, "flops": flops}
    law = api.load_law(LAW)
    (row,) = api.analysis("explorer", law, epsilons=epsilon, **budget).itertuples()
    exact = make_plan(law, Request(epsilon=epsilon, **budget))
    assert row.loss == pytest.approx(exact.loss, rel=0.003)
    assert warning in row.warnings

    def without_numbers(warnings):
        return [re.sub(r"\d[\d.,e+]*", "", each) for each in warnings]

    assert without_numbers([*row.warnings.splitlines(), *law.warnings]) == without_numbers(exact.warnings)


@pytest.mark.parametrize(
    ("name", "delta", "count"), [("starter", 1e-7, 24), ("starter-v1", 1e-7, 12), ("starter-v1", 1e-14, 4)]
)
def test_every_budget_shows_the_plan_that_its_command_gives(name, delta, count):
    law = api.load_law(name)
    grid = BudgetGrid(law, epsilons=[1, 4, 32], delta=delta, individuals=[20_000, 10**6], flops=FLOPS)
    table = ANALYSES["explorer"](grid).query("possible")
    for row in table.sample(count, random_state=0).itertuples():
        words = row.arguments.split()
        plan = api.plan(law, **{key[2:]: value for key, value in zip(words[::2], words[1::2], strict=True)})
        for key in ("model", "batch_size", "steps", "sampling", "bands"):
            assert getattr(row, key) == plan[key], row.arguments
        assert [*row.warnings.splitlines(), *law.warnings] == plan["warnings"]
        assert row.learning_rate == pytest.approx(plan["learning_rate"], rel=0.02)


def test_the_command_gives_a_plan_that_a_ledger_called_for():
    law, budget = api.load_law(LAW), {"epsilon": 4, "delta": 1e-6, "individuals": 10**5, "flops": 1e12}
    larger = make_plan(law, Request(**budget, min_batch_size=3000))
    grid = BudgetGrid(law, epsilons=[4], individuals=[10**5], flops=[1e12], aim=Aim(**budget))
    words = Explorer.of(ANALYSES["explorer"](grid), grid, larger).first["arguments"].split()
    options = {key[2:].replace("-", "_"): value for key, value in zip(words[::2], words[1::2], strict=True)}
    assert make_plan(law, Request(**options)).mechanism == larger.mechanism


def test_the_default_ranges_hold_the_sweeps_budget_and_every_saturation():
    law, aim = api.load_law(LAW), Aim(epsilon=3, delta=1e-6, individuals=41_234, flops=7.654321e11)
    grid = BudgetGrid(law.model_copy(update={"provenance": law.provenance.model_copy(update={"aim": aim})}))
    table = ANALYSES["explorer"](grid)
    assert (table["delta"] * table["individuals"] < 1).all()
    richest = table.query("possible and flops == flops.max()")
    assert richest["warnings"].str.contains("Compute has saturated").all()
    first = Explorer.of(table, grid, None).first
    assert first["arguments"] == "--epsilon 3 --delta 1e-06 --individuals 41234 --flops 765432100000.0"
    assert first["fields"]["guarantee"][1].startswith("Differential privacy for each of 41,234")
    assert re.match(r"A decoder of \d layers?, \d+ wide", first["fields"]["model"][1])


@pytest.mark.parametrize("given", [{}, {"delta": 1e-5}, {"individuals": ["1M", "3B"]}])
def test_no_default_brings_delta_up_to_one_in_n(given):
    grid = BudgetGrid(api.load_law(LAW), epsilons=[4], **given)
    assert max(grid.individuals) * grid.delta < 1
    assert len(grid.individuals) > 1
    assert ANALYSES["doubling"](grid).eval("individuals * delta").max() < 1
