"""A private score: how good a model is, measured on people who were held out of its training.

The score adds nothing to a run's ε. Each individual is either trained on or held out, by a secret draw that
ignores the data. The held-out people go through the run's own mechanism once more, with fresh samples and
noise, and each gives a vector of length at most 1 in place of a gradient. So everyone meets that mechanism
exactly once (parallel composition). Only the sum over its steps is released.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.privacy.randomness import GroupSampler, Key
from dp_sweeps.spec import Settings

People = NDArray[np.int64]

_SHARE = 0.03  # of the individuals
_SHARE_OF_FEW = 0.05  # where the usual share is below `_FEW`
_FEW = 100
_MOST_MEASURED = 2000
Z_90 = 1.6449  # A normal variable is within this many standard deviations 90% of the time.
_ACCURACY_WEIGHT = math.sqrt(0.6)
_CLASS_WEIGHT = math.sqrt(0.2)  # for each of two copies of a person's shares of the classes
# A model is of no use if it seems to remove less than this share of its baseline's errors or loss.
_LEAST_GAIN = {"accuracy": 0.1, "f1": 0.1, "loss": 0.01}


class Score(Settings):
    metric: Literal["accuracy", "f1", "loss"]  # the mean over people of each person's mean
    value: float
    low: float  # with `high`, a 90% interval for people like these
    high: float
    baseline: float  # the commonest class's accuracy, or the untuned model's loss

    @property
    def is_useless(self) -> bool:
        """Whether it is clearly no better than the baseline. A very wide interval shows nothing."""
        if self.metric == "loss":
            error, least, before = self.value, self.low, self.baseline
        else:
            error, least, before = 1 - self.value, 1 - self.high, 1 - self.baseline
        return error > (1 - _LEAST_GAIN[self.metric]) * before and least > before / 2

    @property
    def sentence(self) -> str:
        show = "{:.2f}".format if self.metric == "loss" else "{:.1%}".format
        other = "the untuned model" if self.metric == "loss" else "the commonest class"
        metric = self.metric.replace("f1", "mean F1 of a text")
        verdict = ""
        if self.is_useless:
            verdict = f" This model is no better than {other}. Do not use it."
        elif self.low <= self.baseline <= self.high:
            verdict = " That interval is too wide to show that training helped."
        return (
            f"The {metric} on held-out people is {show(self.value)} (90% interval {show(self.low)} to "
            f"{show(self.high)}), and that of {other} is about {show(self.baseline)}.{verdict}"
        )


class Measure(Protocol):
    """What a trainer measures on the held-out people."""

    def vectors(self, people: People) -> NDArray[np.float64]:
        """One row for each person, which must depend on that person's records and on the model alone.

        A person without text gives zeros, as in training, since the guarantee compares with that case.
        """

    def score(self, mean: NDArray[np.float64], interval: Callable[[float], list[float]]) -> Score:
        """From the rows' noisy mean. `interval(w)` bounds the first column, whose values are within ±w."""


@dataclass(frozen=True)
class Accuracy:
    measured: Callable[[People], tuple[NDArray, NDArray]]  # each person's accuracy, and shares of the classes
    metric: Literal["accuracy", "f1"] = "accuracy"

    def vectors(self, people: People) -> NDArray[np.float64]:
        accuracy_B, shares_BC = self.measured(people)
        classes_BC = _CLASS_WEIGHT * shares_BC
        centred_B = _ACCURACY_WEIGHT * (2 * accuracy_B - 1) * shares_BC.any(1)
        return np.column_stack([centred_B, classes_BC, classes_BC])

    def score(self, mean: NDArray[np.float64], interval: Callable[[float], list[float]]) -> Score:
        value, low, high = ((1 + each) / 2 for each in interval(_ACCURACY_WEIGHT))
        # The largest of many noisy shares is too large, so one copy chooses the class and the other sizes it.
        choosing_C, sizing_C = np.split(mean[1:] / _CLASS_WEIGHT, 2)
        baseline = np.clip(sizing_C[choosing_C.argmax()], 1 / len(sizing_C), 1)
        return Score(metric=self.metric, value=value, low=low, high=high, baseline=baseline)


@dataclass(frozen=True)
class Loss:
    # For each person: the summed loss under the model, that under the untuned one, and the number of labels.
    measured: Callable[[People], NDArray]
    most: float  # A higher loss counts as this.

    def vectors(self, people: People) -> NDArray[np.float64]:
        sums_B2, labels_B1 = np.hsplit(self.measured(people), [2])
        losses_B2 = np.nan_to_num(sums_B2 / labels_B1.clip(1), nan=self.most).clip(0, self.most)
        return (labels_B1 > 0) * (2 * losses_B2 / self.most - 1) / math.sqrt(2)

    def score(self, mean: NDArray[np.float64], interval: Callable[[float], list[float]]) -> Score:
        centred = [*interval(math.sqrt(0.5)), np.clip(math.sqrt(2) * mean[1], -1, 1)]
        value, low, high, baseline = (self.most * (1 + each) / 2 for each in centred)
        return Score(metric="loss", value=value, low=low, high=high, baseline=baseline)


def held_out_count(mechanism: Mechanism) -> int:
    """A few percent of the individuals, or fewer if that gives enough of them to measure."""
    individuals = mechanism.individuals
    usual = max(_SHARE * individuals, min(_FEW, _SHARE_OF_FEW * individuals))
    return math.ceil(min(usual, _MOST_MEASURED / min(mechanism.passes, 1)))


def held_out_people(individuals: int, count: int, groups_key: Key) -> People:
    """A uniform draw in ascending order, which is the same at every start of a run."""
    if not count:
        return np.empty(0, np.int64)
    key = Key(groups_key.bits("held out", 0, 256).to_bytes(32))  # independent of the sampler's groups
    return np.sort(GroupSampler(individuals, count, key).members(1))


def summed_noise(mechanism: Mechanism) -> float:
    """The standard deviation of one coordinate's noise, summed over all steps: σ‖C⁻¹1‖."""
    if mechanism.bands == 1:
        return mechanism.noise_multiplier * math.sqrt(mechanism.steps) / mechanism.coefficients[0]
    first, *rest = mechanism.coefficients
    solved = np.zeros(len(rest) + mechanism.steps)
    weights = np.array(rest[::-1])
    for step in range(mechanism.steps):
        solved[step + len(rest)] = (1 - weights @ solved[step : step + len(rest)]) / first
    return mechanism.noise_multiplier * float(np.linalg.norm(solved))


def private_score(measure: Measure, people: People, mechanism: Mechanism, key: Key) -> Score:
    """Release the score of `people`, on whom nothing was trained. `key` must be a new secret."""
    sampler = mechanism.scheme.sampler(key, key)
    joined_P = np.zeros(len(people))
    for step in range(1, mechanism.steps + 1):
        members = sampler.members(step)
        joined_P[np.searchsorted(people, members[np.isin(members, people)])] += 1
    sampled = joined_P > 0
    vectors_BD = np.nan_to_num(measure.vectors(people[sampled]))
    vectors_BD /= np.maximum(np.linalg.norm(vectors_BD, axis=1, keepdims=True) * (1 + 1e-12), 1)
    noise = summed_noise(mechanism)
    total_D = joined_P[sampled] @ vectors_BD + key.generator("score", 0).normal(0, noise, vectors_BD.shape[1])
    # How often people were really sampled is secret, so the divisor is the expected number.
    expected = len(people) * mechanism.passes
    mean_D = (total_D / expected).round(6)  # The last bits of a noisy float can reveal the exact value.
    uneven = 1 + (1 - mechanism.batch_size / mechanism.individuals) / mechanism.passes

    def interval(width: float) -> list[float]:
        """Wilson's interval, with the noise added to the largest variance that values in [−1, 1] can have."""
        value = float(np.clip(mean_D[0] / width, -1, 1))
        shrink = 1 + Z_90**2 / len(people)
        variance = uneven / len(people) + (noise / expected / width) ** 2
        reach = math.sqrt(Z_90**2 * variance * shrink - value**2 * (shrink - 1))
        return [value, max((value - reach) / shrink, -1), min((value + reach) / shrink, 1)]

    return measure.score(mean_D, interval)
