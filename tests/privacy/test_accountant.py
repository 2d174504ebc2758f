import csv
import math
import subprocess
import sys

import dp_accounting
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dp_sweeps.privacy.accountant import certify
from dp_sweeps.privacy.calibration import PoissonTable, calibrate, poisson_multiplier
from dp_sweeps.privacy.limits import round_up
from dp_sweeps.privacy.mechanism import Mechanism
from tests.command import DATA

with (DATA / "noise_multipliers.csv").open() as file:
    REFERENCE = [tuple(map(float, row)) for row in list(csv.reader(file))[1:]]


def mechanism(individuals, batch_size, steps, noise_multiplier=0, sampling="poisson"):
    return Mechanism(
        individuals=individuals,
        batch_size=batch_size,
        steps=steps,
        noise_multiplier=noise_multiplier,
        sampling=sampling,
    )


def stock_epsilon(rate, steps, noise_multiplier, delta, interval=1e-4):
    """What a reviewer would compute, with none of our code."""
    accountant = dp_accounting.pld.PLDAccountant(dp_accounting.NeighboringRelation.REPLACE_SPECIAL, interval)
    step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise_multiplier))
    return accountant.compose(step, steps).get_epsilon(delta)


def gaussian_delta(scale, epsilon):
    """Balle and Wang (2018), theorem 8."""
    a, b = 1 / (2 * scale), epsilon * scale
    return stats.norm.cdf(a - b) - math.exp(epsilon) * stats.norm.cdf(-a - b)


@pytest.mark.parametrize(("individuals", "epsilon", "delta", "batch_size", "steps", "expected"), REFERENCE)
def test_calibration_matches_the_reference(individuals, epsilon, delta, batch_size, steps, expected):
    found, guarantee = calibrate(mechanism(individuals, batch_size, steps), epsilon, delta)
    assert found.noise_multiplier == pytest.approx(expected, rel=0.005)
    assert 0.99 * epsilon <= guarantee.epsilon <= epsilon
    estimate = poisson_multiplier(batch_size / individuals, steps, epsilon, delta)
    assert estimate == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize(
    ("batch_size", "steps", "noise_multiplier"), [(10, 300, 0.9), (1000, 5000, 1.1), (50_000, 40, 6.0)]
)
def test_epsilon_is_just_above_the_stock_accountants(batch_size, steps, noise_multiplier):
    ours = certify(mechanism(100_000, batch_size, steps, noise_multiplier), 1e-7)
    stock = stock_epsilon(batch_size / 100_000, steps, noise_multiplier, 1e-7, min(ours.discretization, 1e-4))
    assert stock <= ours.epsilon <= 1.005 * stock


def test_a_finer_grid_than_the_default_is_recorded_and_recomputes():
    ours = certify(mechanism(10**6, 100, 100_000, 2.0), 1e-8)
    assert ours.epsilon < 0.9 * stock_epsilon(1e-4, 100_000, 2.0, 1e-8)
    assert ours.epsilon >= stock_epsilon(1e-4, 100_000, 2.0, 1e-8, ours.discretization)


@pytest.mark.parametrize(("steps", "releases"), [(1, 1), (3, 1), (4, 2), (10, 4)])
def test_deterministic_batches_are_whole_gaussian_releases_without_amplification(steps, releases):
    # 1,000 individuals make 3 groups of 300, not 3.33.
    guarantee = certify(mechanism(1000, 300, steps, 2.0, "deterministic"), 1e-6)
    scale = 2.0 / math.sqrt(releases)
    assert (
        gaussian_delta(scale, guarantee.epsilon) <= 1e-6 < gaussian_delta(scale, guarantee.epsilon * 0.9998)
    )
    assert guarantee.membership_advantage == round_up(gaussian_delta(scale, 0), 3)


def test_sampling_everyone_is_no_sampling():
    everyone = certify(mechanism(500, 500, 9, 6.0), 1e-6)
    assert everyone == certify(mechanism(500, 500, 1, 2.0, "deterministic"), 1e-6)


def test_membership_advantage_bounds_the_best_attack_closely():
    rate, steps, noise_multiplier = 0.1, 30, 1.0
    random = np.random.default_rng(0)
    absent = random.normal(0, noise_multiplier, (100_000, steps))
    present = random.normal(0, noise_multiplier, absent.shape) + (random.random(absent.shape) < rate)

    def accused(outputs):  # by the likelihood ratio
        ratio = 1 - rate + rate * np.exp((outputs - 0.5) / noise_multiplier**2)
        return np.mean(np.log(ratio).sum(1) > 0)

    stated = certify(mechanism(1000, 100, steps, noise_multiplier), 1e-5).membership_advantage
    assert stated == pytest.approx(accused(present) - accused(absent), abs=0.007)


@given(
    epsilon=st.floats(0.3, 40),
    delta=st.sampled_from([1e-4, 1e-6, 1e-9]),
    batch_size=st.integers(100, 10_000),
    steps=st.integers(1, 3000),
    sampling=st.sampled_from(["poisson", "deterministic"]),
)
def test_calibrated_noise_is_certified_and_nearly_least(epsilon, delta, batch_size, steps, sampling):
    found, guarantee = calibrate(mechanism(10_000, batch_size, steps, 0, sampling), epsilon, delta)
    assert guarantee == certify(found, delta)
    assert guarantee.epsilon <= epsilon
    assert float(f"{found.noise_multiplier:.5g}") == found.noise_multiplier
    less = found.model_copy(update={"noise_multiplier": found.noise_multiplier * 0.995})
    assert certify(less, delta).epsilon > epsilon


@pytest.mark.parametrize(
    ("rate", "steps", "epsilon"), [(1e-6, 1000, 8), (1e-4, 1000, 1), (1e-4, 30, 8), (1e-2, 30, 0.1)]
)
def test_the_estimate_holds_where_one_rare_step_decides_epsilon(rate, steps, epsilon):
    exact, _ = calibrate(mechanism(10**8, round(rate * 10**8), steps), epsilon, 1e-8)
    table = PoissonTable(epsilon, 1e-8, 1e-8, (10, 10_000))
    assert table(rate, steps) == pytest.approx(exact.noise_multiplier, rel=0.01)


def test_round_off_never_turns_a_tiny_rate_into_zero_epsilon():
    # The one sampled step alone, at a chance of 1e-12, leaks more than δ = 1e-20 allows.
    guarantee = certify(mechanism(10**12, 1, 1, 0.3), 1e-20)
    assert guarantee.method == "renyi"
    one_step = dp_accounting.pld.privacy_loss_mechanism.GaussianPrivacyLoss(0.3, sampling_prob=1e-12)
    assert one_step.get_delta_for_epsilon(guarantee.epsilon) <= 1e-20 < one_step.get_delta_for_epsilon(0.0)


def test_no_noise_is_no_guarantee():
    assert certify(mechanism(1000, 10, 1), 1e-5).epsilon == math.inf


@given(st.floats(1e-12, 1e12))
def test_rounding_never_lowers_a_figure(value):
    assert value <= round_up(value) <= value * 1.0001
    assert round_up(round_up(value)) == round_up(value)


BLOW_UP = """
import resource, sys
from dp_sweeps import api
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for batch_size in (1, 1000, 10**6):
    for delta in (1e-12, 1e-6):
        for sampling in ("poisson", "deterministic"):
            run = dict(individuals=10**6, batch_size=batch_size, steps=10**6, delta=delta, sampling=sampling)
            assert 100 < api.account(**run, noise_multiplier=0.05)["epsilon"] < float("inf")
            assert 990 < api.account(**run, epsilon=1000)["epsilon"] <= 1000
assert "torch" not in sys.modules
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads its peak memory from /proc")
def test_extreme_settings_get_a_bound_within_60_cpu_seconds_and_2_gb():
    done = subprocess.run([sys.executable, "-c", BLOW_UP], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr == ""
    assert int(done.stdout) * 1024 < 2e9
