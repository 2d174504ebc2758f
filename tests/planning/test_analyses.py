"""The analyses, on a paper-sized grid drawn from a known law."""

import shlex

import numpy as np
import pandas as pd
import pytest

from dp_sweeps import api
from dp_sweeps.law.fitting import fit_law
from dp_sweeps.law.table import curves_from
from dp_sweeps.planning.analyses import ANALYSES, BudgetGrid, Unavailable
from dp_sweeps.privacy.calibration import poisson_multiplier
from tests.command import DATA
from tests.planning.known_law import true_loss


@pytest.fixture(scope="module")
def grid(known):
    return BudgetGrid(known, epsilons=[1, 16], individuals=[10**6, 10**7])


def true_optimum(epsilon, individuals, flops):
    params, steps = np.meshgrid(np.geomspace(4.42e6, 7.3e8, 30), np.geomspace(1100, 128_000, 30))
    batch_size = np.minimum(flops / (6 * params * 512 * steps), individuals)
    ratio = poisson_multiplier(batch_size / individuals, steps, epsilon, 1e-8) / batch_size
    loss = true_loss(params, steps, ratio)
    place = loss.argmin()
    return loss.min(), {
        "params": params.flat[place],
        "batch_size": batch_size.flat[place],
        "steps": steps.flat[place],
    }


def test_allocation_finds_the_true_optimum_inside_its_bands(grid):
    table = ANALYSES["allocation"](grid)
    assert (6.0 * table.params * table.batch_size * 512 * table.steps <= table.flops).all()
    rows = table[table.flops.isin([1e18, 1e20])].to_dict("records")
    assert len(rows) == 8
    for row in rows:
        loss, best = true_optimum(row["epsilon"], row["individuals"], row["flops"])
        assert true_loss(row["params"], row["steps"], row["noise_batch_ratio"]) < 1.003 * loss
        assert row["loss"] == pytest.approx(loss, rel=0.005)
        assert all(row[f"{name}_low"] <= value <= row[f"{name}_high"] for name, value in best.items())


def test_loss_falls_with_each_budget(grid):
    table = ANALYSES["best_loss"](grid)
    assert ((table.low < table.loss) & (table.loss < table.high)).all()
    budgets = ["individuals", "epsilon", "flops"]
    for budget in budgets:
        others = [name for name in budgets if name != budget]
        assert table.sort_values(budget).groupby(others).loss.diff().max() <= 1e-9


def test_saturation_is_one_percent_above_the_true_floor(grid):
    table = ANALYSES["saturation"](grid)
    assert len(table) == 4
    for row in table.itertuples():
        floor, _ = true_optimum(row.epsilon, row.individuals, 1e40)
        assert true_optimum(row.epsilon, row.individuals, row.flops)[0] / floor == pytest.approx(
            1.01, abs=0.003
        )


def test_privacy_asks_for_more_tokens_per_parameter(grid):
    private = ANALYSES["tokens_per_param"](grid).set_index("flops").loc[1e19]
    noiseless = ANALYSES["noiseless"](grid).set_index("flops").loc[1e19]
    assert list(private.tokens_per_param) == pytest.approx(list(1e19 / 6 / private.params**2), rel=0.01)
    assert private.tokens_per_param.min() > 5 * noiseless.tokens_per_param


def test_without_noise_size_and_tokens_grow_alike(grid):
    table = ANALYSES["noiseless"](grid).query("not at_edge")
    assert len(table) >= 8
    for column in ("params", "tokens"):
        assert np.polyfit(np.log(table.flops), np.log(table[column]), 1)[0] == pytest.approx(0.5, abs=0.05)


def test_the_matching_compute_truly_matches_the_papers_baselines(grid):
    table = ANALYSES["baselines"](grid)
    first = table[table.epsilon == 1]
    assert list(first.baseline) == ["BertLarge", "BertMedium", "BertTiny"]
    assert list(first.batch_size) == pytest.approx([1295, 15_879, 283_061], rel=0.05)
    for row in table.itertuples():
        assert true_optimum(row.epsilon, 10**7, 1e19 / row.saving)[0] == pytest.approx(row.loss, rel=0.01)


def test_the_explorers_arguments_give_nearly_its_plan(known, known_file):
    table = ANALYSES["explorer"](BudgetGrid(known, individuals=[10**5, 10**6]))
    assert len(table) == table.epsilon.nunique() * 2 * table.flops.nunique()

    def plan(row):
        words = shlex.split(row.arguments)
        return api.plan(
            known_file, **{key[2:]: value for key, value in zip(words[::2], words[1::2], strict=True)}
        )

    for row in table[table.possible].sample(5, random_state=0).itertuples():
        assert plan(row)["loss"] == pytest.approx(row.loss, rel=0.005)
    with pytest.raises(api.InputError, match="No plan fits"):
        plan(table[~table.possible].iloc[0])


def test_doubling_agrees_with_the_accountant():
    table = api.analysis("doubling")
    row = table.query("epsilon == 4 and individuals == 2**22 and batch_size == 2**14").iloc[0]

    def ratio(epsilon=4, individuals=2**22, batch_size=2**14):
        sizes = {"individuals": individuals, "batch_size": batch_size, "steps": 16_000}
        return api.account(**sizes, epsilon=epsilon, delta=1e-8)["noise_batch_ratio"]

    doubled = [ratio(epsilon=8), ratio(batch_size=2**15), ratio(individuals=2**23), ratio(8, 2**23, 2**15)]
    gains = row[["gain_epsilon", "gain_batch_size", "gain_individuals", "gain_together"]]
    assert list(gains) == pytest.approx(list(ratio() / np.array(doubled)), rel=0.005)
    assert table.gain_batch_size.min() < 1.01  # alone it saturates
    assert table.gain_together.min() > 2


def test_equal_epsilon_is_unequal_risk():
    table = api.analysis("membership", epsilons=16, individuals=["100k"])
    assert table.certified_epsilon.between(15.8, 16).all()
    assert table.membership_advantage.is_monotonic_increasing
    assert table.membership_advantage.max() > 4 * table.membership_advantage.min()


def test_every_analysis_of_real_curves_gives_a_table_or_a_reason(measured):
    grid = BudgetGrid(measured, epsilons=[4])
    for name in set(ANALYSES) - {"batch_sizes", "batch_effect", "lengths", "membership"}:
        table = ANALYSES[name](grid)
        assert len(table) >= 3, name
        assert name == "explorer" or not table.isna().any(axis=None), name
    with pytest.raises(Unavailable, match="only at 32"):
        ANALYSES["batch_sizes"](grid)
    with pytest.raises(Unavailable, match="None of these budgets"):
        ANALYSES["allocation"](BudgetGrid(measured, individuals=[3], flops=[1e12]))
    with pytest.raises(api.InputError, match="needs a law"):
        api.analysis("allocation")
    with pytest.raises(api.InputError, match="Did you mean 'saturation'"):
        api.analysis("saturating")


def test_the_curves_decide_which_analyses_are_allowed():
    curves = pd.read_csv(DATA / "decoder-cpu.csv").query("learning_rate == 2**-7")
    noisy = curves.query("noise_batch_ratio > 0")
    larger = noisy.query("noise_batch_ratio == 2**-10").assign(
        batch_size=128, loss=lambda rows: rows.loss - 0.1
    )
    grid = BudgetGrid(fit_law(curves_from(pd.concat([noisy, larger], ignore_index=True), "noisy", "noisy")))
    by_batch_size = ANALYSES["batch_sizes"](grid).groupby("batch_size").loss.mean()
    assert by_batch_size[32] - by_batch_size[128] == pytest.approx(0.1, abs=0.001)
    with pytest.raises(Unavailable, match="ratio of 0"):
        ANALYSES["noiseless"](grid)
    clean = curves.query("noise_batch_ratio == 0").reset_index(drop=True)
    with pytest.raises(Unavailable, match="runs with noise"):
        ANALYSES["allocation"](BudgetGrid(fit_law(curves_from(clean, "clean", "clean"))))
