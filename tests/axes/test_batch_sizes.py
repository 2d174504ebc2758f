"""Curves at several batch sizes: what the batch size explains, and when a plan must doubt its own."""

import numpy as np
import pandas as pd
import pytest

from dp_sweeps.law.diagnostics import losses_by_batch_size, summary
from dp_sweeps.law.fitting import fit_law
from dp_sweeps.law.table import curves_from
from dp_sweeps.planning.advice import unmeasured_batch
from dp_sweeps.planning.analyses import BudgetGrid
from dp_sweeps.planning.candidates import candidate_models
from dp_sweeps.planning.planner import make_plan
from dp_sweeps.planning.request import Request
from dp_sweeps.report import sections
from dp_sweeps.report.page import write_page
from dp_sweeps.spec.shape import WeightsInfo, shape_named
from tests.planning.known_law import PROVENANCE

PARAMS, QUIET, NOISY = 100_000, 2**-14, 2**-8


def law_of(ends, seeds=(1.0,)):
    """`ends` gives the level of the loss for each batch size and ratio. A worse rate runs beside each."""
    rows = [
        (size, ratio, rate, seed, step, level * factor * worse * (step / 400) ** -0.01)
        for (size, ratio), level in ends.items()
        for rate, worse in ((0.01, 1), (0.02, 1 + 8 / size))
        for seed, factor in enumerate(seeds)
        for step in range(20, 401, 20)
    ]
    table = pd.DataFrame(
        rows, columns=["batch_size", "noise_batch_ratio", "learning_rate", "seed", "step", "loss"]
    )
    curves = curves_from(table.assign(model="m", params=PARAMS, seq_len=16), "made", "made")
    return fit_law(curves, "semi-parametric").model_copy(update={"flat": False})


@pytest.fixture(scope="module")
def ablation():
    return law_of({(16, QUIET): 4.4, (64, QUIET): 4, (16, NOISY): 6, (64, NOISY): 6}, seeds=(0.99, 1.01))


def test_the_share_of_the_batch_size_is_that_of_an_analysis_of_variance(ablation, tmp_path):
    table = losses_by_batch_size(ablation)
    assert table["excess"].tolist() == pytest.approx([0.1, 0, 0, 0], abs=1e-4)
    assert set(table["learning_rate"]) == {0.01}
    found, logs = summary(table), np.log([4.4, 4, 6, 6])
    assert found["explained"] == pytest.approx(2 * logs[:2].var() / (4 * logs.var()), rel=1e-2)
    spreads = [found[f"{kind}_spread"] for kind in ("mean", "worst", "seed")]
    assert spreads == pytest.approx([0.05, 0.1, 1.01 / 0.99 - 1], abs=1e-4)
    section = sections._analysis("batch_effect", ablation, BudgetGrid(ablation))
    write_page(tmp_path / "page.html", [section], ablation, BudgetGrid(ablation), ["law.json"])
    assert f"explains <strong>{found['explained']:.1%}" in (tmp_path / "page.html").read_text()


def test_one_ratio_gives_a_spread_and_no_share():
    found = summary(losses_by_batch_size(law_of({(16, QUIET): 4.4, (64, QUIET): 4})))
    assert (found["explained"], found["seed_spread"], found["batch_sizes"]) == (None, None, [16, 64])


def is_doubted(law, batch_size, ratio):
    (model,) = candidate_models(law)
    return any(unmeasured_batch(law, model, batch_size, ratio))


def test_a_law_of_one_batch_size_doubts_a_large_one_only_under_little_noise():
    law = law_of({(64, QUIET): 4, (64, NOISY): 6})
    assert summary(losses_by_batch_size(law)) is None
    assert not is_doubted(law, 999, NOISY)
    assert not is_doubted(law, 256, QUIET)
    plan = make_plan(law, Request(epsilon=8, delta=1e-8, individuals=10**6, flops=1e14))
    assert plan.batch_size > 10_000
    assert any("far above the sweep's 64, whose own sampling noise" in text for text in plan.warnings)


@pytest.mark.parametrize(("frozen", "doubted"), [(0, False), (0.99 * PARAMS, True)])
def test_frozen_weights_get_no_noise_and_so_drown_nothing(frozen, doubted):
    weights = WeightsInfo.model_construct(params=PARAMS, frozen_params=frozen)
    shapes = {"m": shape_named("1x16").model_copy(update={"pretrained": weights})}
    provenance = PROVENANCE.model_copy(update={"shapes": shapes})
    law = law_of({(64, QUIET): 4, (64, NOISY): 6}).model_copy(update={"provenance": provenance})
    assert is_doubted(law, 999, NOISY) == doubted
