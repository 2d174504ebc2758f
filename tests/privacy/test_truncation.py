import math

import dp_accounting as dp
import numpy as np
import pytest
from scipy import stats

from dp_sweeps import api
from dp_sweeps.privacy.accountant import certify
from dp_sweeps.privacy.calibration import calibrate
from dp_sweeps.privacy.mechanism import default_max_batch_size, truncation_chance
from tests.command import cli
from tests.privacy.runs import DELTA, mechanism, truncated


def exact_delta(run, epsilon, own, others):
    """One step's true δ, when one individual contributes `own` or zero and the rest contribute `others`."""
    x = np.linspace(-30, 30 + run.max_batch_size, 40_001)
    densities = np.zeros((2, len(x)))
    for size in range(run.individuals + 1):
        chance, kept = (
            stats.binom.pmf(size, run.individuals, run.sampling_rate),
            min(size, run.max_batch_size),
        )
        joins = kept / run.individuals
        for density, contribution in zip(densities, (own, 0), strict=True):
            for weight, total in ((joins, (kept - 1) * others + contribution), (1 - joins, kept * others)):
                density += chance * weight * stats.norm.pdf(x, total, run.noise_multiplier)
    return max(
        np.trapezoid(np.maximum(p - math.exp(epsilon) * q, 0), x) for p, q in (densities, densities[::-1])
    )


@pytest.mark.parametrize(("individuals", "batch_size", "cap"), [(4, 1, 1), (20, 2, 2), (20, 2, 8)])
@pytest.mark.parametrize("delta", [1e-3, 1e-6])
def test_the_bound_covers_the_exact_loss_of_the_described_sampler(individuals, batch_size, cap, delta):
    run = truncated(cap, individuals=individuals, batch_size=batch_size, steps=1, noise_multiplier=1)
    epsilon = certify(run, delta).epsilon
    assert max(exact_delta(run, epsilon, own, others) for own in (1, -1) for others in (0, 1)) <= delta


def test_poisson_accounting_would_understate_a_tight_cap():
    sizes = {"individuals": 4, "batch_size": 1, "steps": 1, "noise_multiplier": 1}
    epsilon = certify(mechanism(**sizes), 1e-6).epsilon
    assert exact_delta(truncated(4, **sizes), epsilon, 1, 0) == pytest.approx(1e-6, rel=0.01)
    assert exact_delta(truncated(1, **sizes), epsilon, -1, 1) > 2e-6


@pytest.mark.parametrize("cap", [200, 240, 270])
def test_epsilon_is_just_above_the_stock_accountants(cap):
    accountant = dp.pld.PLDAccountant(dp.NeighboringRelation.REPLACE_SPECIAL)
    accountant.compose(dp.TruncatedSubsampledGaussianDpEvent(10_000, 0.02, cap, 1.5), 100)
    stock = accountant.get_epsilon(DELTA)
    assert stock <= certify(truncated(cap), DELTA).epsilon <= 1.005 * stock


def test_the_default_cap_is_the_least_that_is_almost_free():
    cap = default_max_batch_size(mechanism(), DELTA)
    assert truncation_chance(truncated(cap)) <= 1e-6 * DELTA < truncation_chance(truncated(cap - 1))
    assert truncation_chance(truncated(cap)) == pytest.approx(
        100 * stats.binom.pmf(range(cap, 10_000), 9_999, 0.02).sum(), rel=0.011, abs=0
    )
    assert certify(truncated(cap), DELTA).epsilon == pytest.approx(certify(mechanism(), DELTA).epsilon, 1e-3)
    for batch_size in (4, 5):
        assert default_max_batch_size(mechanism(individuals=5, batch_size=batch_size, steps=10), DELTA) == 5


@pytest.mark.parametrize("cap", [900, 925, 5000, 10_000, 10**9])
def test_a_cap_out_of_reach_is_poisson_sampling(cap):
    assert certify(truncated(cap), DELTA).epsilon == pytest.approx(certify(mechanism(), DELTA).epsilon, 1e-3)


def test_without_a_pld_truncation_comes_out_of_delta_or_sampling_gets_no_credit():
    delta = 1e-15
    plain, rare, often = (certify(run, delta) for run in (mechanism(), truncated(340), truncated(240)))
    assert 0.001 * delta < truncation_chance(truncated(340)) < delta
    assert (rare.method, often.method) == ("renyi", "gaussian")
    assert rare.epsilon == certify(mechanism(), delta - truncation_chance(truncated(340))).epsilon
    assert rare.epsilon > plain.epsilon
    assert often.epsilon == certify(mechanism(batch_size=10_000), delta).epsilon


@pytest.mark.parametrize("cap", [200, 240, 320])
def test_calibration_pays_for_the_cap(cap):
    found, guarantee = calibrate(truncated(cap), 2, DELTA)
    assert found.max_batch_size == cap
    assert 1.99 <= guarantee.epsilon == certify(found, DELTA).epsilon <= 2
    assert found.noise_multiplier > 0.999 * calibrate(mechanism(), 2, DELTA)[0].noise_multiplier


@pytest.mark.parametrize("cap", [1000, 1100, None])
def test_extreme_settings_get_a_bound(cap):
    run = {"individuals": 10**6, "batch_size": 1000, "steps": 10**6, "delta": 1e-8}
    capped = api.account(**run, noise_multiplier=0.05, sampling="truncated-poisson", max_batch_size=cap)
    assert api.account(**run, noise_multiplier=0.05)["epsilon"] <= capped["epsilon"] < math.inf


def test_account_chooses_a_cap_and_warns_of_a_tight_one():
    run = {"individuals": 10_000, "batch_size": 200, "steps": 100, "delta": DELTA, "noise_multiplier": 1.5}
    chosen = api.account(**run, sampling=" Truncated-Poisson")
    assert (chosen["max_batch_size"], chosen["warnings"]) == (
        default_max_batch_size(mechanism(), DELTA),
        [],
    )
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in run.items()]
    text = cli("account", *flags, "--sampling", "truncated-poisson", "--max-batch-size", 240).stdout
    assert f"ε = {certify(truncated(240), DELTA).epsilon}," in text
    assert f"A maximum batch size of {chosen['max_batch_size']} costs" in text
