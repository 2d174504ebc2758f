import numpy as np
import pytest
from scipy import special, stats

from dp_sweeps.checks.audit import correct_guesses, epsilon_lower_bound, guesses_for


@pytest.mark.parametrize(
    ("canaries", "guesses", "correct", "delta", "published"),
    [
        (100, 100, 75, 0, 0.702),
        (100, 100, 75, 1e-4, 0.699),
        (1000, 100, 75, 1e-4, 0.673),
        (100_000, 1510, 1439, 1e-5, 2.675),
    ],
)
def test_the_worked_examples_of_steinke_nasr_and_jagielski(canaries, guesses, correct, delta, published):
    assert epsilon_lower_bound(canaries, guesses, correct, delta, 0.95) == pytest.approx(published, abs=1e-3)


@pytest.mark.parametrize(("correct", "confidence"), [(130, 0.95), (190, 0.99), (200, 0.9)])
def test_without_delta_it_is_the_clopper_pearson_bound(correct, confidence):
    exact = special.logit(stats.beta.ppf(1 - confidence, correct, 200 - correct + 1))
    assert exact - 1e-4 <= epsilon_lower_bound(2000, 200, correct, 0, confidence) <= exact


@pytest.mark.parametrize("correct", [0, 50, 55])
def test_guesses_no_better_than_chance_show_nothing(correct):
    assert epsilon_lower_bound(1000, 100, correct, 1e-5, 0.95) == 0


def test_the_confidence_holds_where_the_claim_is_exact():
    """Randomised response at ε = 1 is the worst case. The count is discrete, so the rate is 4%, not 5%."""
    rng, guesses = np.random.default_rng(0), guesses_for(1000)
    refutes = [epsilon_lower_bound(1000, guesses, right, 1e-5, 0.95) > 1 for right in range(guesses + 1)]
    alarms = []
    for _ in range(4000):
        included = rng.random(1000) < 0.5
        told = included ^ (rng.random(1000) > special.expit(1))
        alarms.append(refutes[correct_guesses(told + rng.random(1000) / 2, included)])
    assert 0.025 < np.mean(alarms) <= 0.05
