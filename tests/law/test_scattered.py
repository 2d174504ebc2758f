"""Runs of different lengths, with most cells and rates missing, still give a law that knows its error."""

import numpy as np
import pandas as pd
import pytest

from dp_sweeps.law.backtest import backtest
from dp_sweeps.law.forms import FORMS
from dp_sweeps.law.pooling import Pooled, is_scattered
from dp_sweeps.law.tidy import tidy
from tests.command import DATA
from tests.law import known, real

RUN = ["params", "noise_batch_ratio", "learning_rate"]


def scatter(table, share, seed=0):
    """A `share` of the runs, each cut at a random step."""
    random, run = np.random.default_rng(seed), table.groupby(RUN).ngroup()
    count = run.max() + 1
    length = random.choice([0.2, 0.5, 1], count) * table["step"].max() * (random.random(count) < share)
    return table[table["step"] <= length[run]]


def runs_of(table):
    return tidy(known.curves_of(table)).runs


def test_a_fifth_of_real_curves_predicts_the_rest_within_its_intervals(decoder_law):
    table, truth = scatter(real.decoder(), 0.35), real.measured(real.decoder())
    assert len(table) < 0.2 * len(real.decoder())
    law = known.law_of(table)
    point = truth["params"], truth["steps"], truth["noise_batch_ratio"]
    error = abs(law.loss(*point) / truth["loss"] - 1).mean()
    unpooled = abs(FORMS["kriged"].fit(runs_of(table)).loss(*point) / truth["loss"] - 1).mean()
    assert error < min(0.01, unpooled / 2)
    assert truth["loss"].between(*law.interval(*point)).mean() >= 0.9
    assert law.backtest[law.form.name]["all"].mean_error > error
    assert np.median(abs(np.log2(law.learning_rate(*point) / decoder_law.learning_rate(*point)))) < 0.5
    assert {finding.kind for finding in law.evidence.findings} == {"scattered"}


def test_grids_are_fitted_as_they_are_even_with_holes_or_one_rate():
    one_rate = real.decoder().query("learning_rate == 2.0 ** -6")
    for table in (real.decoder(), one_rate, pd.read_csv(DATA / "encoder-cpu.csv")):
        assert not is_scattered(runs_of(table))
    assert is_scattered(runs_of(scatter(one_rate, 1).query("step < 500 or params < 50000")))


def test_a_held_out_size_has_no_influence_on_its_pooled_predictions():
    table = scatter(known.small(), 0.8)
    changed = table.assign(loss=table["loss"].mask(table["model"] == "BertMini", table["loss"] * 0.95))
    before, after = (backtest(runs, Pooled.of(runs)) for runs in map(runs_of, (table, changed)))
    fold = f"held_out == 'model sizes' and params == {known.PAPER_MODELS['BertMini']}"
    both = before.query(fold).merge(after.query(fold), on=["noise_batch_ratio", "steps"])
    assert len(both) > 5
    assert both["kriged_x"].tolist() == both["kriged_y"].tolist()
    assert (both["measured_y"] / both["measured_x"]).median() == pytest.approx(0.95, abs=0.005)


@pytest.mark.parametrize("after", [500, 0])
def test_a_diverged_rate_and_those_above_it_are_not_completed(after):
    table = real.decoder().query("params == 33904 and learning_rate < 0.03 or params == 81760")
    blown = table.eval(
        f"params == 33904 and noise_batch_ratio == 0 and learning_rate > 0.01 and step > {after}"
    )
    tidied = tidy(known.curves_of(table.assign(loss=table["loss"].mask(blown, np.inf))))
    cell = [
        run
        for run in Pooled.of(tidied.runs, tidied.diverged_early).runs()
        if (run.params, run.ratio) == (33904, 0)
    ]
    assert {run.learning_rate for run in cell if run.steps[-1] > after} == {2**-8, 2**-7}
