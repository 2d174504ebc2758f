import json

import numpy as np
import pytest
from typer.testing import CliRunner

from dp_sweeps import api
from dp_sweeps.cli.main import app
from dp_sweeps.privacy.calibration import event_multiplier
from dp_sweeps.spec.files import read_sweep, sweep_settings
from dp_sweeps.sweep.design import resolve

TOY = {"epsilon": 4, "delta": 1e-6, "individuals": 100_000, "flops": 5e11}
LARGE = {"epsilon": 4, "delta": 1e-8, "individuals": 2_000_000, "flops": 1e18}
BERTS = {"data": "absent", "models": ["BertTiny", "BertMini", "BertSmall"], "seq_lens": 128}


def designed(settings, budget):
    resolved = resolve(settings, budget, "spec", dry_run=True)
    return resolved, sum(cell.most_flops for cell in resolved.spec.cells(resolved.shapes)) / budget["flops"]


def test_the_cost_falls_against_the_runs_as_budgets_grow(data):
    assert 3 < designed({"data": str(data)}, TOY)[1] <= 4
    assert 0.2 < designed(BERTS, LARGE)[1] <= 0.25
    assert 0.7 < designed({"data": str(data), "cost": "1"}, TOY)[1] <= 1


@pytest.mark.parametrize("budget", [LARGE, LARGE | {"epsilon": 0.5}, LARGE | {"individuals": 20_000}])
def test_no_setting_needs_less_noise_than_is_swept_and_each_model_has_long_runs_within_it(budget):
    (spec, _, shapes, _, warnings), cost = designed(BERTS, budget)
    assert cost <= 0.25
    assert warnings[1:] == []
    steps, bands = np.arange(2 * spec.log_every, spec.steps + 1, spec.log_every), spec.bands[0]
    group = budget["individuals"] // bands
    for shape in shapes:
        batch = np.minimum(budget["flops"] // (6 * shape.params * 128 * steps), group)
        ratio = (
            event_multiplier(batch / group, -(-steps // bands), budget["epsilon"], budget["delta"]) / batch
        )
        assert ratio.min() >= min(spec.noise_batch_ratios)
        assert ratio[len(steps) // 2] <= max(spec.noise_batch_ratios)


def test_what_a_spec_gives_is_kept_and_rates_by_hand_keep_their_recipe():
    spec = designed(BERTS | {"steps": 2000, "batch_size": "64", "learning_rates": [1e-3]}, LARGE)[0].spec
    assert (spec.steps, spec.batch_sizes, spec.learning_rates, spec.probes) == (2000, [64], [1e-3], [])
    assert (spec.optimizer.label, spec.bands, spec.schedule) == ("adam", [1], None)
    assert designed(sweep_settings("one-gpu", {}), LARGE)[0].spec == read_sweep("one-gpu", {})


def test_a_spec_that_cannot_cover_the_budget_says_so_before_it_runs(data, tmp_path):
    settings = {"data": data, "models": "1x16", "noise_batch_ratios": [0, 2**-16], "batch_size": 8}
    settings |= {"name": "short", "learning_rates": 0.01, "steps": 20}
    with pytest.raises(api.InputError, match=r"stop at 2\^-16, and this budget needs up to 2\^-1\d"):
        api.sweep(None, settings, **TOY, workspace=tmp_path)
    assert not list(tmp_path.iterdir())
    noisy = designed(settings | {"data": str(data), "noise_batch_ratios": 1}, TOY)[0].warnings
    assert [warning.split(",")[0] for warning in noisy] == [
        "The spec's noise-batch ratios start at 1",
        "The spec's runs end at step 20",
    ]


@pytest.mark.parametrize(
    ("settings", "budget", "message"),
    [
        ({}, {"epsilon": 4}, "also give `individuals` and `flops`"),
        ({"cost": "1e-9"}, LARGE, "Give fewer models"),
        ({}, LARGE | {"flops": 1e6}, "does not pay for 10 steps of BertTiny"),
    ],
)
def test_a_budget_that_makes_no_sweep_is_refused(settings, budget, message):
    with pytest.raises(api.InputError, match=message):
        resolve(BERTS | settings, budget, "spec", dry_run=True)


def test_a_dry_run_shows_the_design_and_its_time(data):
    command = ["sweep", "--set", f"data={data}", "--dry-run", *(f"--{key}={TOY[key]}" for key in TOY)]
    result = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    assert result["seconds"] > 0
    assert result["design"]["probes"][0]["batch_sizes"] > result["design"]["batch_sizes"]
    shown = CliRunner().invoke(app, command).stdout
    assert f"{result['design']['steps']:,} steps at a batch size of" in shown
    assert "on this machine" in shown


def test_no_plan_fits_names_the_sweep_to_run():
    with pytest.raises(api.InputError, match=r"sweep SPEC --epsilon 0.1 --delta 1e-06 --individuals 500 "):
        api.plan("starter", **TOY | {"epsilon": 0.1, "individuals": 500})
