"""The contract of every scheme: what runs is what is accounted, estimated and stated."""

from typing import get_args

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from scipy import stats

from dp_sweeps.privacy.accountant import certify
from dp_sweeps.privacy.calibration import calibrate, estimated_multiplier, event_multiplier
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.privacy.randomness import Key
from dp_sweeps.spec.run import PLANNED_SAMPLINGS, Sampling
from dp_sweeps.training.noise import NoisyMean, WorkerGroup
from tests.privacy.runs import DELTA, mechanism

SAMPLINGS = get_args(Sampling)
SIZES = {"individuals": 410, "batch_size": 40, "steps": 205, "noise_multiplier": 2}
# Beyond each scheme's defaults, settings at which it differs most from plain Poisson sampling.
CASES = [
    *({"sampling": name} for name in SAMPLINGS),
    {"sampling": "truncated-poisson", "max_batch_size": 42},
    {"sampling": "cyclic-poisson", "bands": 5},
]


@pytest.fixture(params=CASES, ids=lambda case: "-".join(map(str, case.values())))
def run(request):
    return Mechanism.with_defaults(DELTA, **SIZES | request.param)


def joined(run, seed=0, groups_seed=100):
    """Steps × individuals: how often each is in each step."""
    sampler = run.scheme.sampler(Key.seeded(seed), Key.seeded(groups_seed))
    steps = range(1, run.steps + 1)
    return np.array([np.bincount(sampler.members(step), minlength=run.individuals) for step in steps])


def test_each_sampling_has_a_scheme_and_words_of_its_own():
    schemes = [Mechanism.with_defaults(DELTA, **SIZES, sampling=name).scheme for name in SAMPLINGS]
    for aspect in (type, lambda scheme: scheme.title, lambda scheme: scheme.describe()):
        assert len(set(map(aspect, schemes))) == len(SAMPLINGS)
    assert set(PLANNED_SAMPLINGS) <= set(SAMPLINGS)


@pytest.mark.parametrize(
    "use",
    [
        lambda run: certify(run, DELTA),
        lambda run: calibrate(run, 1, DELTA),
        lambda run: run.scheme.sampler(Key.seeded(0), Key.seeded(0)),
        lambda run: NoisyMean(run, Key.seeded(0)),
        lambda run: estimated_multiplier(run, 1, DELTA),
    ],
)
def test_an_unknown_sampling_is_neither_accounted_nor_run(use):
    with pytest.raises(ValidationError, match="sampling"):
        mechanism(sampling="shuffled")
    with pytest.raises(KeyError, match="shuffled"):
        use(mechanism().model_copy(update={"sampling": "shuffled"}))  # A copy is not validated.


def test_the_sampler_draws_what_the_event_accounts_for(run):
    event = run.scheme.event
    draws = np.array([joined(run, seed) for seed in range(8)])
    assert draws.max() == 1
    # Given the groups, the event allows each individual `count` steps. At a rate of 0.1, some steps that an
    # individual could join show in none of the draws, so this is tight only without amplification.
    assert draws.any(axis=0).sum(axis=0).max() <= event.count
    assert run.scheme.amplifies == (event.rate < 1)
    if not run.scheme.amplifies:
        assert draws.sum(axis=1).max() == event.count
        assert (draws.sum(axis=2) == run.batch_size).all()
        return
    # A step's size is that of independent coin flips at the event's rate, cut to the event's cap.
    population, cap = event.truncation or (round(run.batch_size / event.rate), run.individuals)
    possible = np.arange(population + 1)
    kept, chances = np.minimum(possible, cap), stats.binom.pmf(possible, population, event.rate)
    mean = kept @ chances
    sizes = draws.sum(axis=2)
    assert sizes.max() <= cap
    assert sizes.mean() == pytest.approx(mean, rel=0.015)
    assert sizes.var() == pytest.approx((kept - mean) ** 2 @ chances, rel=0.15)
    # So is each individual's number of steps, which a shuffle or a favoured individual would not give.
    rate = mean / population
    steps_joined = draws.sum(axis=1)
    assert steps_joined.mean() == pytest.approx(event.count * rate, rel=0.03)
    assert steps_joined.var() == pytest.approx(event.count * rate * (1 - rate), rel=0.1)


def test_a_restart_changes_a_secret_sample_and_keeps_fixed_groups(run):
    assert np.array_equal(joined(run), joined(run))
    assert np.array_equal(joined(run), joined(run, seed=1)) != run.scheme.amplifies


def test_few_batches_exceed_the_size_that_microbatches_are_made_for(run):
    assert (joined(run).sum(axis=1) > run.scheme.large_batch_size).mean() < 0.02


def test_the_first_release_has_the_events_noise_over_the_expected_batch_size(run):
    total = torch.full((200_000,), 3.0 * run.batch_size)
    NoisyMean(run, Key.seeded(0)).release(total, len(total), 1, WorkerGroup())
    assert float(total.mean()) == pytest.approx(3, abs=1e-3)
    deviation = run.scheme.event.noise_multiplier / run.coefficients[0] / run.batch_size
    assert float(total.std()) == pytest.approx(deviation, rel=0.01)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_the_estimate_agrees_with_the_certificate(sampling):
    run = Mechanism.with_defaults(DELTA, **SIZES, sampling=sampling)
    certified = calibrate(run, 2, DELTA)[0].noise_multiplier
    assert estimated_multiplier(run, 2, DELTA) == pytest.approx(certified, rel=0.01)
    sizes = run.individuals, np.array([run.batch_size, run.individuals]), run.steps
    ranked = event_multiplier(*run.scheme.releases(*np.broadcast_arrays(*sizes)), 2, DELTA)
    everyone = Mechanism.with_defaults(DELTA, **SIZES | {"batch_size": run.individuals}, sampling=sampling)
    assert ranked == pytest.approx([certified, calibrate(everyone, 2, DELTA)[0].noise_multiplier], rel=0.01)
