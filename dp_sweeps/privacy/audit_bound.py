"""The statistics of a privacy audit: a lower bound on ε from an attack's success.

An audit trains with planted examples ("canaries"), each included by a fair and independent coin flip, and
then guesses which were included. Too many right guesses refute a claimed ε. The test is Corollary 5.4 of
Steinke, Nasr and Jagielski (arXiv 2305.08846). The guesses may depend on the coins only through what the run
released, and their number must be fixed beforehand.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special, stats

from dp_sweeps.privacy.limits import round_down

_CANARIES_PER_PAIR = 20  # Guessing a tenth of the canaries is about best for detecting a small fault.
_MOST_EPSILON = 50.0  # This ε allows an attack that is never wrong, so no guesses can refute it.


def guesses_for(canaries: int) -> int:
    return 2 * (canaries // _CANARIES_PER_PAIR)


def correct_guesses(scores: NDArray[np.float64], included: NDArray[np.bool_]) -> int:
    """Guess "in" for the highest scores and "out" for as many of the lowest, and abstain between."""
    ranked = included[np.argsort(scores, kind="stable")]
    each = guesses_for(len(scores)) // 2
    return int((~ranked[:each]).sum() + ranked[len(ranked) - each :].sum())


def p_value(canaries: int, guesses: int, correct: int, epsilon: float, delta: float) -> float:
    """An upper bound on the chance of `correct` or more right guesses, if the run is (ε, δ)-private."""
    shortfalls = np.arange(correct + 1)
    tails = stats.binom.sf(correct - shortfalls - 1, guesses, special.expit(epsilon))
    steepest = np.max((tails[1:] - tails[0]) / shortfalls[1:], initial=0)
    return float(min(tails[0] + 2 * canaries * delta * steepest, 1))


def epsilon_lower_bound(canaries: int, guesses: int, correct: int, delta: float, confidence: float) -> float:
    """The largest ε that these guesses refute, rounded down; 0 if they refute none."""

    def excess(epsilon: float) -> float:
        return p_value(canaries, guesses, correct, epsilon, delta) - (1 - confidence)

    return round_down(optimize.brentq(excess, 0, _MOST_EPSILON)) if excess(0) < 0 else 0.0
