"""The adaptive policy, on recorded and drawn curves."""

from dataclasses import replace

import numpy as np
import pytest

from dp_sweeps.law.pooling import Grid, Surface
from dp_sweeps.spec import InputError
from dp_sweeps.spec.sweep import Adaptive
from dp_sweeps.sweep.acquisition import focus_of
from dp_sweeps.sweep.policy import Policy
from dp_sweeps.sweep.replay import ReplayGrid
from tests.law import known, real

PLAN = {"epsilon": 1, "individuals": 30_000, "flops": 1e12}


def small_grid():
    """Of the real decoders: 3 sizes, 4 noise levels and 4 rates."""
    return real.decoder().query("params < 300_000 and noise_batch_ratio in (0, 2.0**-12, 2.0**-8, 2.0**-6)")


def played(table, **settings):
    """The recorded, the policy once it has ended, and its orders."""
    recorded = ReplayGrid(known.curves_of(table))
    policy, orders = Policy(recorded.candidates, Adaptive(**settings), recorded.flops), []
    ask = policy.ask
    policy.ask = lambda: orders.append(ask()) or orders[-1]
    recorded.play(policy)
    return recorded, policy, orders[:-1]


@pytest.fixture(scope="module")
def quarter():
    return played(small_grid(), compute_fraction=0.25)


def test_it_starts_cheap_continues_runs_and_ends_at_the_budget(quarter):
    recorded, policy, orders = quarter
    candidates = recorded.candidates
    assert {(candidates.params[order.run], order.until) for order in orders[:4]} == {(33_904, 150)}
    assert len(orders) > 1.5 * len({order.run for order in orders})
    assert 0.24 < policy.spent / recorded.flops <= 0.25
    assert policy.ending == "budget"
    assert set(candidates.params[policy.steps_done > 0]) == set(candidates.params)


def test_rows_that_it_did_not_pay_for_change_nothing(quarter):
    recorded, policy, orders = quarter
    paid = recorded.until(policy.steps_done).table
    table = small_grid()
    assert 6 * 32 * 16 * 50 * paid["params"].sum() == pytest.approx(policy.spent)
    scrambled = table.assign(loss=table["loss"].where(table.index.isin(paid.index), 3.0))
    assert played(scrambled, compute_fraction=0.25)[2] == orders


def test_good_rates_carry_over_and_bad_ones_stop(quarter):
    """At the largest size here, 2^-5 is 2% to 8% behind the best rate."""
    recorded, policy, _ = quarter
    candidates = recorded.candidates
    largest = candidates.params == candidates.params.max()
    assert (
        policy.steps_done[largest & (candidates.rate == 2**-5)].sum() < 0.1 * policy.steps_done[largest].sum()
    )
    assert (policy.hopeless & (policy.steps_done > 0) & (policy.steps_done < 500)).any()


def test_told_the_same_rows_again_it_buys_nothing_more(quarter):
    recorded, policy, _ = quarter
    again = Policy(recorded.candidates, Adaptive(compute_fraction=0.25), recorded.flops)
    paid = recorded.until(policy.steps_done).table
    for run in np.flatnonzero(policy.steps_done):
        setting = (
            recorded.candidates.params[run],
            recorded.candidates.ratio[run],
            recorded.candidates.rate[run],
        )
        rows = paid[(paid[["params", "noise_batch_ratio", "learning_rate"]] == np.array(setting)).all(axis=1)]
        again.tell(
            run, policy.steps_done[run], (rows["step"].to_numpy(), rows["loss"].to_numpy()), False, False
        )
    assert again.ask() is None
    assert again.expected_error == policy.expected_error


def test_orders_that_are_out_count_against_the_budget(quarter):
    recorded = quarter[0]
    policy = Policy(
        recorded.candidates, Adaptive(budget=400 * recorded.candidates.step_flops.min()), recorded.flops
    )
    assert [order.until for order in iter(policy.ask, None)] == [150, 150]


def test_it_ends_at_a_target_error(quarter):
    _, policy, _ = played(small_grid(), target_error=0.015)
    assert (policy.ending, policy.expected_error <= 0.015) == ("target error", True)
    assert policy.spent < quarter[1].spent


def test_a_named_plan_draws_the_compute_to_its_noise(quarter):
    """Its plans need noise-batch ratios above 2^-9."""
    recorded, aimed, _ = played(small_grid(), compute_fraction=0.25, **PLAN)
    noisy = recorded.candidates.step_flops * (recorded.candidates.ratio >= 2**-8)
    assert aimed.steps_done @ noisy > 1.3 * (quarter[1].steps_done @ noisy)


@pytest.mark.parametrize(
    ("plan", "message"),
    [({"individuals": 100}, "grid ends at 2\\^-6"), ({"flops": 1e6}, "no private run"), ({"delta": 2}, "δ")],
)
def test_a_plan_that_the_grid_cannot_inform_is_refused(quarter, plan, message):
    with pytest.raises(InputError, match=message):
        focus_of(quarter[0].candidates, Adaptive(compute_fraction=0.25, **PLAN | plan))


def test_where_the_middle_rates_blow_up_it_finds_the_one_that_does_not():
    table = small_grid()
    table = table.assign(loss=table["loss"].mask(table["learning_rate"] > 2**-8, np.inf))
    recorded, policy, _ = played(table, compute_fraction=0.15)
    blown = recorded.candidates.rate > 2**-8
    assert policy.steps_done[~blown] @ recorded.candidates.step_flops[~blown] > 0.7 * policy.spent


def test_pretrained_models_are_each_measured_for_themselves():
    recorded = ReplayGrid(known.curves_of(known.small(rates=[2**-8], ratios=[0, 2**-13, 2**-10], rows=6)))
    candidates = replace(recorded.candidates, per_model=True)
    reached = recorded.play(Policy(candidates, Adaptive(compute_fraction=0.4), recorded.flops))
    assert set(candidates.params[reached > 0]) == set(candidates.params)

    grid, largest = (
        Grid(candidates.params, candidates.ratio, candidates.rate, candidates.stops),
        candidates.params == candidates.params.max(),
    )
    true = np.log(known.true_loss(candidates.params[:, None], candidates.stops, candidates.ratio[:, None]))
    seen = np.where(candidates.stops <= reached[:, None], true, np.nan)
    before, after = (Surface.fit(grid, x).per_model(x).mean for x in (seen, seen - 0.5 * ~largest[:, None]))
    assert np.array_equal(before[largest], after[largest])
