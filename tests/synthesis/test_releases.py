"""What a side release reveals, and what the accountant charges for it."""

import math

import dp_accounting
import numpy as np
import pytest
from dp_accounting import GaussianDpEvent, NeighboringRelation

from dp_sweeps.privacy.accountant import certify, renyi_divergences, replace_one_epsilon, true_positive_rates
from dp_sweeps.privacy.calibration import calibrate
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.synthesis import selection
from dp_sweeps.synthesis.releases import People, as_shares

SIDES = [{"name": "a", "noise_multiplier": 1.5}, {"name": "b", "noise_multiplier": 3.0}]


@pytest.mark.parametrize("batch_size", [100, 5000])
def test_every_figure_covers_the_side_releases(batch_size):
    asked = Mechanism.with_defaults(
        1e-5, individuals=5000, batch_size=batch_size, steps=50, side_releases=SIDES
    )
    run, guarantee = calibrate(asked, 4, 1e-5)
    step = dp_accounting.PoissonSampledDpEvent(batch_size / 5000, GaussianDpEvent(run.noise_multiplier))
    events = [dp_accounting.SelfComposedDpEvent(step, 50), GaussianDpEvent(1.5), GaussianDpEvent(3.0)]
    whole = dp_accounting.ComposedDpEvent(events)

    def epsilon(relation):
        return dp_accounting.pld.PLDAccountant(relation).compose(whole).get_epsilon(1e-5)

    assert guarantee.epsilon == pytest.approx(epsilon(NeighboringRelation.REPLACE_SPECIAL), rel=2e-3)
    swapped = replace_one_epsilon(run, guarantee)
    assert swapped == pytest.approx(epsilon(NeighboringRelation.REPLACE_ONE), rel=2e-3)
    assert swapped > dp_accounting.get_epsilon_gaussian(1 / math.hypot(2 / 1.5, 2 / 3), 1e-5)
    wanted = dp_accounting.rdp.RdpAccountant([2, 8]).compose(whole).rdp
    assert renyi_divergences(run, [2, 8]) == pytest.approx(wanted)
    alone = run.changed(side_releases=())
    rates = (true_positive_rates(each, certify(each, 1e-5))[1].true_positive_rate for each in (run, alone))
    assert next(rates) > 1.5 * next(rates)


def people_with(present_PK):
    return People(np.array(present_PK, bool), np.zeros(len(present_PK), bool), [], np.zeros(0, int))


@pytest.mark.parametrize("hostile", [1e9, np.inf, np.nan, 0.9])
def test_one_person_moves_a_sum_by_at_most_one(hostile):
    others = np.random.default_rng(0).random((3, 6))
    without = people_with([[1, 1, 0], [1, 0, 0], [0, 0, 0]]).noisy_sum(others, 0)
    joined = people_with([[1, 1, 0], [1, 0, 0], [1, 1, 1]]).noisy_sum(
        np.vstack([others, np.full((3, 6), hostile)]), 0
    )
    assert np.linalg.norm(joined - without) <= 1 + 3e-3  # Each coordinate is rounded to 1e-3.


def test_a_sum_has_the_stated_noise_anew_each_time():
    first, second = (people_with([[1]]).noisy_sum(np.zeros((1, 100_000)), 3) for _ in range(2))
    assert first.std() == pytest.approx(3, rel=0.02)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.02


def test_noise_in_empty_bins_does_not_swell_the_rare_ones():
    noisy = np.array([9800, 200, *[0] * 998]) + np.random.default_rng(0).normal(0, 5, 1000)
    shares = as_shares(noisy, 10_000)
    assert (shares.sum(), shares[1]) == (pytest.approx(1), pytest.approx(0.02, abs=0.003))
    assert shares[2:].sum() < 0.005


def test_the_judge_relabels_within_a_group_and_copies_come_last():
    chances = np.log([[0.9, 0.1], [0.9, 0.1], [0.01, 0.99], [0.6, 0.4], [0.01, 0.99]])
    offers = selection.by_labels(chances, np.array([0, 0, 0, 2, 1]), groups=2)
    kept = selection.chosen(["a", "A", "b", "c", "d"], offers, quotas=np.array([2, 0, 1, 1]))
    assert dict(kept) == {0: 0, 3: 0, 2: 2, 4: 3}
