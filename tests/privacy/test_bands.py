"""Correlated noise: its coefficients, its sampler, and the noise that the trainer adds."""

import math
import secrets

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from scipy import linalg, optimize

from dp_sweeps.privacy.bands import best_error_factor, error_factor, optimised
from dp_sweeps.privacy.mechanism import BandedNoise, CyclicPoisson, Mechanism
from dp_sweeps.privacy.randomness import Key
from dp_sweeps.spec import InputError
from dp_sweeps.spec.run import MAX_BANDS
from dp_sweeps.training.noise import NoisyMean, Normals, WorkerGroup, add_noise
from tests.privacy.runs import DELTA, banded, ledger, matrix, mechanism

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def dense_factor(coefficients, steps):
    sums = np.tri(steps)
    return np.linalg.norm(sums @ np.linalg.inv(matrix(coefficients, steps))) / np.linalg.norm(sums)


def noises(noisy_mean, steps, size=1000, device="cpu"):
    """Steps × coordinates: what is released for a sum of zero."""
    totals = torch.zeros(len(steps), size, device=device)
    for total, step in zip(totals, steps, strict=True):
        noisy_mean.release(total, size, step, WorkerGroup())
    return totals.cpu()


@pytest.mark.parametrize("coefficients", [(1.0,), (0.8, 0.4), optimised(4, 50), (0.7, 0.69)])
def test_the_error_factor_is_that_of_the_dense_matrices(coefficients):
    steps = np.array([[1, 2, 3], [50, 300, 700]])
    expected = [[dense_factor(coefficients, count) for count in row] for row in steps]
    assert error_factor(coefficients, steps) == pytest.approx(np.array(expected), rel=1e-6)


@pytest.mark.parametrize(("bands", "steps"), [(2, 2), (3, 200), (8, 40), (8, 5)])
def test_a_free_search_finds_no_better_coefficients(bands, steps):
    free = optimize.minimize(lambda c: dense_factor(c / np.linalg.norm(c), steps), 0.5 ** np.arange(bands))
    assert dense_factor(optimised(bands, steps), steps) == pytest.approx(free.fun, rel=5e-4)


@pytest.mark.parametrize("bands", [1, 2, 16, 64, MAX_BANDS])
@pytest.mark.parametrize("steps", [1, 7, 617, 128_000, 10**9])
def test_coefficients_have_norm_at_most_one_and_a_stable_inverse(bands, steps):
    coefficients = optimised(bands, steps)
    assert len(coefficients) == bands
    for rounded in (coefficients, np.float32(coefficients).tolist()):
        assert 1 - 1e-5 < math.hypot(*rounded) <= 1
    assert np.abs(np.roots(coefficients)).max(initial=0) < 1


@pytest.mark.parametrize("bands", [1, 2, 4, 16, 64])
def test_the_planners_factor_is_that_of_the_optimised_coefficients(bands):
    steps = np.array([1, 3, 7, 11, 30, 100, 617, 9000, 128_000, 2_000_000])
    exact = [error_factor(optimised(bands, count), count) for count in steps.tolist()]
    assert best_error_factor(bands, steps) == pytest.approx(np.array(exact), rel=0.005)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"sampling": "poisson"}, "Set sampling to cyclic-poisson, or bands to 1"),
        ({"sampling": "deterministic"}, "Set sampling to cyclic-poisson, or bands to 1"),
        ({"bands": MAX_BANDS + 1}, f"less than or equal to {MAX_BANDS}"),
        ({"batch_size": 2501}, "Set bands to at most 3"),
        ({"max_batch_size": 300}, "no other takes one"),
        ({"coefficients": (1.0,)}, "each of the 4 bands"),
        ({"coefficients": (0.5, 0.5, 0.5, 0.4, 0.1)}, "each of the 4 bands"),
        ({"coefficients": (0.0, 0.5, 0.5, 0.5)}, "start above 0"),
        ({"coefficients": (0.5, 0.5, 0.5, math.nan)}, "finite"),
        ({"coefficients": (0.5, 0.5, 0.5, -0.50000001)}, "column norm"),
        ({"sampling": "poisson", "bands": 1, "coefficients": (1.01,)}, "column norm"),
    ],
)
def test_a_mechanism_that_the_guarantee_does_not_cover_is_refused(changes, said):
    with pytest.raises(ValidationError, match=said):
        Mechanism(**banded().model_dump() | changes)


def test_one_band_is_accounted_as_independent_noise():
    assert banded(bands=1).scheme.event == mechanism().scheme.event
    assert Mechanism.model_validate_json(banded().model_dump_json()) == banded()


def test_the_event_rounds_the_group_down_and_the_count_up():
    rate, count = CyclicPoisson.releases(103, np.array([5, 25]), np.array([8, 9]), 4)
    assert (rate.tolist(), count.tolist()) == ([0.2, 1], [2, 3])


def test_a_ledger_charges_a_banded_run_as_the_poisson_run_of_one_group(tmp_path):
    summaries = []
    for name, run in (("banded", banded(steps=98)), ("group", mechanism(individuals=2500, steps=25))):
        book = ledger(tmp_path / name)
        book.set_budget(4.5, DELTA)
        book.reserve("poisson", mechanism(), DELTA)
        book.reserve("second", run, DELTA)
        book.record("second", after=0, upto=10)
        summaries.append(book.summary())
        with pytest.raises(InputError, match="largest ε that still fits"):
            book.reserve("third", run.model_copy(update={"steps": 10 * run.steps}), DELTA)
    ours, same = summaries
    assert ours.runs[1].recorded == 10
    assert ours.runs[1].epsilon == pytest.approx(same.runs[1].epsilon, rel=1e-4)
    assert ours.total.epsilon == pytest.approx(same.total.epsilon, rel=1e-4)
    assert ours.budgets[0].spent == pytest.approx(same.budgets[0].spent, rel=1e-4)


def test_a_reservation_holds_the_coefficients(tmp_path):
    book, run = ledger(tmp_path), banded()
    for coefficients, said in (((0.6,) * 4, "column norm"), ((1.0,), "each of the 4 bands")):
        with pytest.raises(InputError, match=said):
            book.reserve("run", run.model_copy(update={"coefficients": coefficients}), DELTA)
    book.reserve("run", run, DELTA)
    with pytest.raises(InputError, match="another mechanism"):
        book.reserve("run", run.model_copy(update={"coefficients": (0.5,) * 4}), DELTA)
    assert [cost.mechanism for cost in ledger(tmp_path).summary().runs] == [run]


def test_nobody_is_in_two_steps_fewer_than_the_bands_apart_across_a_restart():
    run = Mechanism.with_defaults(
        DELTA, individuals=103, batch_size=20, steps=400, sampling="cyclic-poisson", bands=4
    )
    groups = [set() for _ in range(4)]
    for seed, steps in enumerate([range(1, 203), range(203, 401)]):
        sampler = run.scheme.sampler(Key.seeded(seed), Key.seeded(9))
        for step in steps:
            groups[step % 4] |= set(sampler.members(step).tolist())
    assert [len(group) for group in groups] == [25] * 4
    assert len(set().union(*groups) & set(range(103))) == 100
    assert set(run.scheme.sampler(Key.seeded(0), Key.seeded(10)).members(1).tolist()) - groups[1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bands", [1, 2, 3, 16])
def test_the_noise_solves_the_banded_system_for_the_independent_draws(bands, device):
    run, key = banded(bands=bands, batch_size=1), Key.seeded(0)
    draws = torch.zeros(40, 1000, device=device)
    for step, draw in enumerate(draws, 1):
        add_noise(draw, run.noise_multiplier, Normals(key), step)
    released = noises(NoisyMean(run, key), range(1, 41), device=device).numpy()
    error = matrix(run.coefficients, 40) @ released - draws.cpu().numpy()
    assert np.abs(error).max() <= (1e-5 if bands > 1 else 0)


@pytest.mark.parametrize("device", DEVICES)
def test_a_secret_restart_begins_a_block_of_its_own(device):
    run = banded(batch_size=1)
    starts = [(NoisyMean(run, Key(bytes([start]) * 32)), range(start, start + 6)) for start in (1, 7)]
    released = torch.cat([noises(*start, 200_000, device) for start in starts]).double().numpy()
    block = matrix(run.coefficients, 6)
    covariance = run.noise_multiplier**2 * np.linalg.inv(block.T @ block)
    assert (
        np.abs(np.cov(released) - linalg.block_diag(covariance, covariance)).max() < 0.015 * covariance.max()
    )
    with pytest.raises(ValueError, match="out of turn"):
        noises(starts[0][0], [6], 200_000, device)


@pytest.mark.parametrize("device", DEVICES)
def test_a_public_run_resumes_with_the_same_noise_bit_for_bit(device):
    run, noise = mechanism(sampling="deterministic"), BandedNoise(0.5, optimised(4, 30))
    first, second = (NoisyMean(run, Key.seeded(3), noise) for _ in range(2))
    whole = noises(first, range(1, 31), device=device)
    assert np.corrcoef(whole[-2:])[0, 1] < -0.2
    for resumed in (first, second):
        assert torch.equal(noises(resumed, range(18, 31), device=device), whole[17:])
    with pytest.raises(ValueError, match="accounts for"):
        NoisyMean(run, Key(secrets.token_bytes(32)), noise)
