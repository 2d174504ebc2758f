import math
import re

import dp_accounting as dp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dp_sweeps.api import InputError
from dp_sweeps.ledger.ledger import Past
from dp_sweeps.privacy.accountant import certify
from dp_sweeps.privacy.budget import LifetimeBudget, cost, spend
from dp_sweeps.privacy.calibration import calibrate
from dp_sweeps.privacy.mechanism import truncation_chance
from dp_sweeps.privacy.summary import Reservation
from tests.privacy.runs import DELTA, gaussian, ledger, mechanism, truncated

ZERO_OUT = dp.NeighboringRelation.REPLACE_SPECIAL


def step(run):
    return dp.PoissonSampledDpEvent(run.sampling_rate, dp.GaussianDpEvent(run.noise_multiplier))


@given(st.floats(0.1, 300), st.sampled_from([1e-4, 1e-8, 1e-14]))
def test_a_full_filter_is_the_budget_by_the_stock_conversion(epsilon, delta):
    budget = spend(LifetimeBudget(epsilon=epsilon, delta=delta, order=None, earlier_runs=0), [])
    converted, _ = dp.rdp.compute_epsilon(
        [budget.order], [budget.capacity], delta - budget.truncation_allowed
    )
    assert 0.999 * epsilon <= converted <= epsilon
    filling = gaussian(math.sqrt(budget.order / (2 * budget.capacity)))
    assert 0.75 * epsilon < certify(filling, delta).epsilon < epsilon


def test_runs_are_admitted_exactly_while_the_stock_renyi_accountant_allows(tmp_path):
    book = ledger(tmp_path)
    book.set_budget(3, DELTA)
    book.reserve("run-0", mechanism(), DELTA)  # It fixes the order.
    stock = dp.rdp.RdpAccountant([book.summary().budgets[0].order], ZERO_OUT).compose(step(mechanism()), 100)
    admitted = 1
    while stock.compose(step(mechanism()), 100).get_epsilon(0.99 * DELTA) <= 3:
        book.reserve(f"run-{admitted}", mechanism(), DELTA)
        admitted += 1
    with pytest.raises(InputError, match="past a lifetime budget of ε = 3") as refusal:
        book.reserve("last", mechanism(), DELTA)
    summary = book.summary()
    assert len(summary.runs) == admitted > 5
    assert summary.budgets[0].spent == pytest.approx(stock.rdp[0] * admitted / (admitted + 1), rel=1e-4)
    assert summary.budgets[0].left == pytest.approx(summary.budgets[0].capacity - summary.budgets[0].spent)
    assert summary.total.epsilon < 3

    largest = float(re.search(r'"epsilon": ([\d.]+)', str(refusal.value))[1])
    too_large, _ = calibrate(mechanism(), 1.02 * largest, DELTA)
    with pytest.raises(InputError, match="past a lifetime"):
        book.preview(Past(), Reservation(run="last", mechanism=too_large, delta=DELTA))
    book.reserve("last", calibrate(mechanism(), largest, DELTA)[0], DELTA)


def test_deterministic_batches_are_charged_without_amplification():
    assert cost(mechanism(sampling="deterministic", steps=101), 4) == pytest.approx(3 * 4 / (2 * 1.5**2))


def test_the_total_composes_each_run_at_its_own_n_and_in_full(tmp_path):
    small, large = mechanism(), mechanism(individuals=40_000, noise_multiplier=0.9)
    for name, run in zip("abcde", (small, large, small, gaussian(6), truncated(240)), strict=True):
        ledger(tmp_path, text_hash=str(run.individuals)).reserve(name, run, 1e-5)
    stock = dp.pld.PLDAccountant(ZERO_OUT).compose(step(small), 200).compose(step(large), 100)
    stock.compose(dp.GaussianDpEvent(6))
    stock.compose(dp.TruncatedSubsampledGaussianDpEvent(10_000, 0.02, 240, 1.5), 100)
    summary = ledger(tmp_path).summary(DELTA)
    assert stock.get_epsilon(DELTA) <= summary.total.epsilon <= 1.005 * stock.get_epsilon(DELTA)
    assert "fixed in advance" in summary.total.valid_for
    assert summary.runs[1].epsilon == certify(large, 1e-5).epsilon
    assert "N differs" in " ".join(summary.notices)
    assert summary.odometer.epsilon > summary.total.epsilon


def test_unsampled_runs_total_exactly(tmp_path):
    for name in "abcd":
        ledger(tmp_path).reserve(name, gaussian(4), DELTA)
    assert ledger(tmp_path).summary(DELTA).total.epsilon == certify(gaussian(2), DELTA).epsilon


def test_a_budget_is_set_once(tmp_path):
    book = ledger(tmp_path)
    book.set_budget(3, DELTA, order=5)
    book.set_budget(3, DELTA)
    for changed in ((4, DELTA), (2, DELTA), (3, 1e-7), (3, DELTA, 6)):
        with pytest.raises(InputError, match="cannot be changed"):
            book.set_budget(*changed)
    assert [(budget.epsilon, budget.order) for budget in book.summary().budgets] == [(3, 5)]


def test_a_late_budget_counts_earlier_runs_and_takes_its_order_from_the_first_alone(tmp_path):
    book = ledger(tmp_path)
    book.reserve("first", gaussian(2), DELTA)
    with pytest.raises(InputError, match="runs already made"):
        book.set_budget(2, DELTA)
    book.set_budget(4, DELTA)
    (budget,) = book.summary().budgets
    early = ledger(tmp_path / "early")
    early.set_budget(4, DELTA)
    early.reserve("first", gaussian(2), DELTA)
    early.reserve("second", mechanism(), DELTA)
    assert budget.order == early.summary().budgets[0].order
    assert budget.spent == pytest.approx(budget.order / 8, rel=1e-4)
    assert "set after the first run" in book.summary().notices[0]


@pytest.mark.parametrize(
    ("budget", "cause"),
    [
        ((0, DELTA), "ε must"),
        ((math.nan, DELTA), "ε must"),
        ((1, 0), "δ must"),
        ((1, DELTA, 1), "order must"),
        ((1, DELTA, 2), "no run fits"),
        ((0.001, 1e-12), "no run fits"),
    ],
)
def test_an_unusable_budget_is_not_stored(tmp_path, budget, cause):
    with pytest.raises(InputError, match=cause):
        ledger(tmp_path).set_budget(*budget)
    assert not list(tmp_path.iterdir())


def test_truncation_draws_on_a_hundredth_of_delta(tmp_path):
    book, run = ledger(tmp_path), truncated(297)
    assert 0.005 * DELTA < truncation_chance(run) < 0.01 * DELTA
    book.set_budget(8, DELTA)
    book.reserve("first", run, DELTA)
    with pytest.raises(InputError, match="Raise the maximum batch size"):
        book.reserve("second", run, DELTA)
    book.reserve("second", truncated(330), DELTA)


def test_a_sweep_makes_the_total_infinite_for_good(tmp_path):
    book = ledger(tmp_path)
    book.note_sweep("grid")
    book.note_sweep("grid")
    book.reserve("later", mechanism(), DELTA)
    summary = ledger(tmp_path, name="renamed").summary(DELTA)
    assert (summary.total.epsilon, summary.sweeps) == (None, ("grid",))
    with pytest.raises(InputError, match="without privacy"):
        book.set_budget(1000, DELTA)


def test_a_sweep_is_refused_under_a_budget(tmp_path):
    ledger(tmp_path).set_budget(8, DELTA)
    with pytest.raises(InputError, match="without privacy"):
        ledger(tmp_path, name="renamed").note_sweep("grid")
    assert ledger(tmp_path).summary().total.epsilon == 0
