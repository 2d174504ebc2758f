"""The private score: its noise, its sensitivity and its interval."""

import numpy as np
import pytest
from scipy.linalg import toeplitz

from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.privacy.randomness import Key
from dp_sweeps.privacy.score import (
    Accuracy,
    Loss,
    Score,
    held_out_count,
    held_out_people,
    private_score,
    summed_noise,
)

SCHEMES = {
    "full batches": {"batch_size": 4000, "steps": 10, "noise_multiplier": 11.8, "sampling": "deterministic"},
    "poisson": {"batch_size": 400, "steps": 20, "noise_multiplier": 1.0},
    "bands": {
        "batch_size": 200,
        "steps": 20,
        "noise_multiplier": 1.0,
        "sampling": "cyclic-poisson",
        "bands": 4,
    },
}


def mechanism_of(scheme):
    return Mechanism.with_defaults(1e-5, individuals=4000, **SCHEMES[scheme])


class Raw:
    """A measure whose score is the released mean itself."""

    def __init__(self, vectors):
        self.vectors = vectors

    def score(self, mean, interval):
        return mean


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_noise_is_the_sum_of_the_mechanisms_own(scheme):
    mechanism = mechanism_of(scheme)
    column = np.pad(mechanism.coefficients, (0, mechanism.steps - mechanism.bands))
    each_step = mechanism.noise_multiplier * np.linalg.inv(np.tril(toeplitz(column)))
    expected = np.linalg.norm(each_step.sum(0))
    assert summed_noise(mechanism) == pytest.approx(expected)
    people = np.arange(100)
    mean = private_score(Raw(lambda some: np.zeros((len(some), 50_000))), people, mechanism, Key.seeded(0))
    assert (mean * 100 * mechanism.passes).std() == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("hostile", [1e9, np.inf, np.nan])
def test_one_person_moves_the_sum_by_at_most_one_in_each_step(hostile):
    mechanism, people = mechanism_of("full batches"), np.arange(0, 4000, 40)

    def released(value):
        vectors = Raw(lambda some: np.where(some[:, None] == 80, value, np.full((len(some), 3), 0.1)))
        return private_score(vectors, people, mechanism, Key.seeded(0)) * len(people)

    assert np.linalg.norm(released(hostile) - released(0.0)) <= 1 + 1e-9


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("truth", [0.55, 0.93])
def test_the_interval_holds_the_accuracy_nine_times_in_ten(scheme, truth):
    mechanism, draws = mechanism_of(scheme), np.random.default_rng(0)
    people = np.arange(held_out_count(mechanism))

    def measured(some):
        return draws.random(len(some)) < truth, np.eye(3)[draws.choice(3, len(some), p=[0.2, 0.7, 0.1])]

    scores = [private_score(Accuracy(measured), people, mechanism, Key.seeded(seed)) for seed in range(300)]
    assert 0.86 <= np.mean([each.low <= truth <= each.high for each in scores]) <= 0.97
    assert np.mean([each.baseline for each in scores]) == pytest.approx(0.7, abs=0.02)


def test_a_loss_is_measured_beside_the_untuned_one():
    loss = Loss(lambda some: np.tile([6.0, 13.5, 3], (len(some), 1)), most=8)
    score = private_score(loss, np.arange(2000), mechanism_of("poisson"), Key.seeded(0))
    assert (score.value, score.baseline) == pytest.approx((2.0, 4.5), abs=0.1)
    assert score.low < 2 < score.high < 3


def test_a_person_without_text_gives_zeros():
    assert not Loss(lambda some: np.array([[0, np.nan, 0]]), most=8).vectors([0]).any()
    assert not Accuracy(lambda some: (np.zeros(1), np.zeros((1, 3)))).vectors([0]).any()


def test_who_is_held_out_is_uniform_and_follows_the_runs_key():
    drawn = [held_out_people(50, 5, Key(bytes([number]))) for number in range(250)]
    assert all(len(set(people)) == 5 for people in drawn)
    assert np.array_equal(drawn[7], held_out_people(50, 5, Key(bytes([7]))))
    assert np.bincount(np.concatenate(drawn), minlength=50) == pytest.approx(25, abs=18)


@pytest.mark.parametrize(
    ("metric", "value", "reach", "baseline", "useless"),
    [
        ("accuracy", 0.07, 0.03, 0.02, True),
        ("accuracy", 0.70, 0.04, 0.70, True),
        ("accuracy", 0.98, 0.01, 0.95, False),
        ("accuracy", 0.50, 0.40, 0.50, False),
        ("loss", 4.5, 0.3, 4.4, True),
        ("loss", 4.1, 0.3, 4.4, False),
    ],
)
def test_a_model_is_useless_only_if_it_is_clearly_no_better(metric, value, reach, baseline, useless):
    score = Score(metric=metric, value=value, low=value - reach, high=value + reach, baseline=baseline)
    assert score.is_useless == useless
