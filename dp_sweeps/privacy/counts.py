"""Noisy counts: histograms of the individuals, which are released before a run to choose its settings.

The counts decide the run's batch size and steps, so the two cannot share one privacy-loss distribution. They
therefore have δ = 0. Their privacy loss is at most their ε for every outcome, so it can be added to any bound
on the runs, however those were chosen (basic composition).
"""

import math
import secrets
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dp_sweeps.privacy import limits
from dp_sweeps.privacy.randomness import Key
from dp_sweeps.spec import Positive, Settings, Whole

_NEARLY_ALL = 0.98  # A run that was calibrated to a budget uses at least this share of it.


class Counts(Settings):
    """One release of histograms. Each individual adds 1 to at most one bin of each."""

    name: str
    epsilon: Positive
    within: Positive  # the ε that these counts and the next run were to share, fixed before both
    histograms: tuple[str, ...]  # what each one counts
    earlier_runs: Whole = 0  # how many runs the ledger held when they were released

    @property
    def noise_scale(self) -> float:
        """A bin's noise is k with a chance proportional to exp(−|k| / scale): the discrete Laplace law."""
        return len(self.histograms) / self.epsilon

    def noisy(self, exact: NDArray[np.int64]) -> NDArray[np.int64]:
        """One of the histograms with its noise. Call it once for each, after the ledger has been charged."""
        generator = Key(secrets.token_bytes(32)).generator("counts", 0)
        chance = -math.expm1(-1 / self.noise_scale)
        return exact + generator.geometric(chance, len(exact)) - generator.geometric(chance, len(exact))


def counts_epsilon(counts: Sequence[Counts]) -> float:
    return round(math.fsum(each.epsilon for each in counts), 12)


def with_counts(epsilon: float, counts: Sequence[Counts]) -> float:
    """The ε of some runs together with these counts.

    Other counts would have led to a run with a slightly different ε. So where the run took the rest of the
    budget that was fixed for both, the answer is that budget.
    """
    if not counts:
        return epsilon
    total = limits.round_up(round(epsilon + counts_epsilon(counts), 12))
    budget = counts[-1].within
    return budget if _NEARLY_ALL * budget <= total <= budget else total
