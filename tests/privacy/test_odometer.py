"""The headline from the second run on, against dp-accounting's own Rényi accountant."""

import dp_accounting as dp
import pytest
from scipy import stats

from dp_sweeps.privacy.summary import Headline
from tests.privacy.runs import DELTA, banded, gaussian, ledger, mechanism, truncated


def sampled(rate, noise_multiplier, steps):
    return dp.SelfComposedDpEvent(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise_multiplier)), steps)


def stock_epsilon(order, events, delta):
    """A hundredth of δ is set aside for truncation."""
    accountant = dp.rdp.RdpAccountant([order], dp.NeighboringRelation.REPLACE_SPECIAL)
    return accountant.compose(dp.ComposedDpEvent(events)).get_epsilon(0.99 * delta)


# Statements are checked by these orders, so they must never change.
FIRST_RUNS = [
    (gaussian(1), dp.GaussianDpEvent(1), 4),
    (gaussian(4), dp.GaussianDpEvent(4), 12),
    (mechanism(), sampled(0.02, 1.5, 100), 16),
    (mechanism(noise_multiplier=0.6), sampled(0.02, 0.6, 100), 2.5),
    (banded(batch_size=250, steps=400, noise_multiplier=4.4), sampled(0.1, 4.4, 100), 14),
    (truncated(330), sampled(0.02, 1.5, 100), 16),
]
LATER_RUNS = [
    (gaussian(2), dp.GaussianDpEvent(2)),
    (mechanism(batch_size=1000, noise_multiplier=1.2), sampled(0.1, 1.2, 100)),
]


@pytest.mark.parametrize(("first", "event", "order"), FIRST_RUNS)
def test_the_first_run_fixes_the_order_at_which_all_runs_add_up(tmp_path, first, event, order):
    book, events = ledger(tmp_path), [event]
    book.reserve("first", first, DELTA)
    assert book.summary().odometer is None
    for run, later in LATER_RUNS:
        book.reserve(f"run-{len(events)}", run, DELTA)
        events.append(later)
        summary = book.summary()
        headline, stock = Headline.of(summary), stock_epsilon(order, events, DELTA)
        assert (summary.odometer.order, headline.delta) == (order, DELTA)
        assert summary.total.epsilon < stock <= headline.epsilon <= 1.0002 * stock


def test_a_chance_of_truncation_beyond_its_share_is_added_to_delta(tmp_path):
    book = ledger(tmp_path)
    book.reserve("first", mechanism(), DELTA)
    book.reserve("second", truncated(280), DELTA)
    chance = 100 * stats.binom.sf(280, 10_000, 0.02)
    assert chance > DELTA
    assert Headline.of(book.summary()).delta >= 0.99 * DELTA + chance
