import numpy as np
import pytest

from dp_sweeps import api
from dp_sweeps.law.fitting import rate_warnings
from dp_sweeps.law.rates import Rates, vertex
from dp_sweeps.law.table import read_curves
from dp_sweeps.law.tidy import tidy
from tests.command import DATA
from tests.law import known


def rates_of(**grid):
    table = known.drawn(ratios=(0.0, 2.0**-14, 2.0**-10), rows=20, detuning=0.03, **grid)
    return Rates.fit(tidy(known.curves_of(table)).runs)


def test_the_vertex_lies_between_the_rates_tried():
    tried = np.log([1, 2, 4, 8])
    assert vertex(tried, (tried - np.log(2.7)) ** 2)[:2] == pytest.approx(np.log([2.7, 2]))


@pytest.mark.parametrize("ending", ["pruned", "diverged", "diverged at once", "never tried"])
def test_a_rate_that_was_tried_closes_the_range_however_its_run_ended(ending):
    table = known.drawn(ratios=(0.0, 2.0**-14, 2.0**-10), rows=20, detuning=0.03, rates=[2**-8, 2**-7, 2**-6])
    table = table[table["params"] == table["params"].min()]
    table = table.assign(loss=table["loss"] * np.where(table["learning_rate"] == 2**-7, 1, 1.2))
    highest = table.eval("learning_rate == 2.0 ** -6 and noise_batch_ratio == 0")
    late = highest & (table["step"] > table["step"].max() * 0.6)
    table = {
        "pruned": table[~late],
        "diverged": table.assign(loss=table["loss"].mask(late, np.inf)),
        "diverged at once": table.assign(loss=table["loss"].mask(highest, np.inf)),
        "never tried": table[~highest],
    }[ending]
    tidied = tidy(known.curves_of(table))
    rates = Rates.fit(tidied.runs, [*tidied.runs, *tidied.diverged_early])
    at_edge = rates.at_edge(table["params"].min(), table["step"].max(), [0, 2**-14, 2**-10])
    assert at_edge.tolist() == [ending == "never tried", False, False]


@pytest.mark.parametrize(("name", "loss"), [("pythia", "eval_loss"), ("starter", "loss")])
def test_a_shipped_law_warns_only_where_the_best_run_has_the_highest_or_lowest_rate(name, loss):
    law = api.load_law(name)
    table = read_curves(DATA / f"{name}.parquet").table
    table = table.query("batch_size == @law.batch_size and bands == @law.bands")
    table = table[table["optimizer"] == law.optimizer.label]
    flagged = 0
    for (model, ratio), rows in table.groupby(["model", "noise_batch_ratio"], observed=True):
        last = rows["step"].max()
        ends = rows[rows["step"] == last].groupby("learning_rate")[loss].mean()
        if law.given(bands=law.bands).learning_rate_at_edge(model, last, ratio):
            flagged += 1
            outermost = ends.reindex(rows["learning_rate"].agg(["min", "max"]))
            assert outermost.min() < 1.003 * ends.min(), (model, ratio)  # Smoothing may break a near tie.
    (warning,) = rate_warnings(law)
    assert warning.startswith(f"In {flagged} of ")


def test_the_best_rate_is_recovered_between_and_beyond_the_measured_sizes():
    rates = rates_of(rates=2.0 ** np.arange(-10, -5))
    params = np.array([6e6, 7e7, 5e8, 2e9])
    assert rates.best(params, 30_000, 2**-12) == pytest.approx(known.true_rate(params), rel=0.05)
    assert not rates.at_edge(params, 30_000, 2**-12).any()


def test_a_best_rate_outside_the_grid_is_flagged():
    rates = rates_of(rates=2.0 ** np.arange(-7, -4))
    assert rates.at_edge(3e8, 30_000, 2**-12)
    assert rates.best(3e8, 30_000, 2**-12) == pytest.approx(2**-7, rel=0.02)


def test_real_curves_want_a_lower_rate_for_a_larger_model(decoder_law):
    small, large = np.log2(decoder_law.learning_rate([33_904, 334_240], 2000, 2**-12))
    assert -6 < small < -5
    assert -8 < large < -7
