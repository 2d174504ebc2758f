"""`sweep --replay`."""

import numpy as np
import pandas as pd
import pytest

from dp_sweeps import api
from dp_sweeps.sweep.replay import ReplayGrid
from tests.command import DATA, cli_error, cli_json
from tests.law import known, real


def test_a_quarter_of_the_compute_gives_a_law_within_one_percent():
    result = cli_json("sweep", "--replay", DATA / "decoder-cpu.csv", "--compute-fraction", 0.25, "--seeds", 1)
    random = result["random"]
    assert 0.24 < random["compute_fraction"] <= result["compute_fraction"] <= 0.25
    assert result["grid"]["mean_error"] < result["mean_error"] < min(0.01, random["mean_error"])
    assert 0 <= result["regret"] <= result["worst_regret"] < 0.02
    assert result["inside_interval"] > 0.9
    assert result["seeds_won"] == 1


def test_the_truth_is_the_best_rates_smoothed_loss_after_the_warm_up():
    (params, steps, ratio), loss = ReplayGrid(known.curves_of(real.decoder())).truth()
    assert (len(loss), steps.min()) == (4 * 7 * 39, 100)
    truth = pd.DataFrame({"params": params, "steps": steps, "noise_batch_ratio": ratio, "smooth": loss})
    both = real.measured(real.decoder()).merge(truth)
    assert both["smooth"].tolist() == pytest.approx(both["loss"].tolist(), rel=0.007)


def replayed(table, tmp_path, **settings):
    table.to_csv(tmp_path / "curves.csv", index=False)
    return api.replay(tmp_path / "curves.csv", **{"compute_fraction": 0.4, "seeds": 1} | settings)


def test_one_model_one_rate_and_no_noise(tmp_path):
    result = replayed(known.small(rates=[2**-8], ratios=[0]).query("model == 'BertTiny'"), tmp_path)
    assert (result["runs"], result["regret"]) == (1, None)
    assert result["mean_error"] < 0.05
    assert any("no regret" in warning for warning in result["warnings"])


def test_holes_short_runs_and_diverged_runs(tmp_path):
    table = known.small().query("not (model == 'BertMini' and noise_batch_ratio == 2.0 ** -13)")
    table = table.query("not (model == 'BertTiny' and noise_batch_ratio == 0 and step > 40_000)")
    blown = table.eval("learning_rate == 2.0 ** -7 and step > 30_000 * (model == 'BertTiny')")
    result = replayed(table.assign(loss=table["loss"].mask(blown, np.nan)), tmp_path)
    assert result["compute_fraction"] <= 0.4
    assert result["mean_error"] < 0.01


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"compute_fraction": 25}, "write 0.25"),
        ({"compute_fraction": 0}, "greater than 0"),
        ({"compute_fraction": 1e-9}, "pays for no run"),
        ({"compute_fraction": None}, "say when the sweep ends"),
        ({"budget": 1e15}, "not both"),
        ({"epsilon": 1}, "also give `individuals` and `flops`"),
        ({"seeds": 0}, "`seeds`: .* 1"),
    ],
)
def test_bad_settings_are_refused(settings, message, tmp_path):
    with pytest.raises(api.InputError, match=message):
        replayed(known.small(), tmp_path, **settings)


def test_a_sweep_takes_a_spec_or_curves():
    assert "SPEC" in cli_error("sweep")
    assert "SPEC" in cli_error("sweep", "demo", "--replay", DATA / "decoder-cpu.csv", "--budget", "1e12")
