"""Compute the guarantee of a mechanism. Every run's ε comes from `certify`.

It uses three methods of Google's dp-accounting library, each of which gives an upper bound:

- The Gaussian formula is exact when batches are not sampled at random.
- The privacy-loss distribution (PLD) is nearly exact for Poisson sampling. The privacy loss is the
  log-likelihood ratio of an outcome with and without one individual. Its distribution for one step is put on
  a grid, and convolved over all the steps.
- Rényi accounting adds up a divergence for each step. It is looser, and serves where a PLD would be too large
  or too inexact.
"""

import logging
import math
import sys
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from importlib.metadata import version
from typing import Literal

import dp_accounting
import numpy as np
from dp_accounting import pld
from dp_accounting.rdp.rdp_privacy_accountant import compute_delta, compute_epsilon
from numpy.typing import NDArray
from scipy import special

from dp_sweeps.privacy import limits
from dp_sweeps.privacy.limits import ORDERS, Method
from dp_sweeps.privacy.mechanism import Event, Mechanism, is_truncated, truncation_chance
from dp_sweeps.spec import Settings

Mechanisms = tuple[Mechanism, ...]

ADJACENCY = dp_accounting.NeighboringRelation.REPLACE_SPECIAL
_ACCOUNTANT = f"dp-accounting {version('dp-accounting')}"
_DEFAULT_INTERVAL = 1e-4  # dp-accounting's default spacing of the PLD's grid
_MAX_PLD_POINTS = 200_000  # for one step
_MAX_PLD_STEPS = 2_000_000  # dp-accounting raises a PLD's size to this power, as an exact integer
_MAX_PLD_EPSILON = 600  # it also computes e^-ε, which underflows near 700
_FALSE_POSITIVE_RATES = (0.001, 0.01)


class Guarantee(Settings):
    """An (ε, δ) guarantee for each individual, with what is needed to recompute it."""

    epsilon: float
    delta: float
    membership_advantage: float  # No attack's true-positive rate exceeds its false-positive rate by more.
    method: Method
    discretization: float | None = None  # the PLD's `value_discretization_interval`
    adjacency: Literal["zero-out"] = "zero-out"
    accountant: str


class AttackRate(Settings):
    """The highest true-positive rate of any membership-inference attack, at one false-positive rate."""

    false_positive_rate: float
    true_positive_rate: float


def delta_warnings(delta: float, individuals: int) -> list[str]:
    if delta < 1 / individuals:
        return []
    return [
        f"δ = {delta:g} is not below 1/N = {1 / individuals:.3g}. Publishing each person's "
        f"text with probability δ would meet that guarantee. Choose δ = {0.1 / individuals:.1g} or less."
    ]


def guarantee_warnings(guarantee: Guarantee, individuals: int) -> list[str]:
    warnings = delta_warnings(guarantee.delta, individuals)
    if guarantee.method == "renyi":
        warnings.append(
            "This ε is valid, but may overstate the risk: it is a looser (Rényi) bound. The usual one needs "
            f"ε below {_MAX_PLD_EPSILON}, at most {_MAX_PLD_STEPS:,} steps, and δ above about 3e-16 × steps."
        )
    return warnings


def certify(mechanism: Mechanism, delta: float) -> Guarantee:
    """An upper bound on the mechanism's ε at `delta`, rounded up. Without noise, it is infinite."""
    return certify_together((mechanism,), delta)


def certify_together(runs: Mechanisms, delta: float) -> Guarantee:
    """As `certify`, for someone who is in all of `runs`.

    This holds only if all the runs were fixed in advance. Otherwise use `budget.odometer`.
    """
    limits.check_delta(delta)
    runs = _parts(runs)
    for run in runs:
        run.check_sizes()
        if run.noise_multiplier == 0:
            return _guarantee(math.inf, delta, 1.0, "gaussian")
        limits.check_within("The noise multiplier", run.noise_multiplier, limits.NOISE_MULTIPLIER)
    if not any(map(is_amplified, runs)):
        return _gaussian(runs, delta)
    best = _renyi(runs, delta, sum(map(truncation_chance, runs)))
    expected = best.epsilon
    if any(map(is_truncated, runs)):
        best = min(best, _gaussian(runs, delta), key=lambda bound: bound.epsilon)
        expected = min(best.epsilon, _renyi(runs + _truncated_steps(runs), delta, 0).epsilon)
    if beyond_pld(runs, expected, delta):
        return best
    # A smaller ε needs a finer grid. So if ε turns out much smaller than expected, compute it again.
    tried = math.inf
    while expected > 0 and (interval := _interval(runs, expected, delta)) < tried / 2:
        tighter = _pld(runs, delta, interval)
        if tighter.epsilon <= _MAX_PLD_EPSILON:
            best = min(best, tighter, key=lambda bound: bound.epsilon)
        expected = best.epsilon
        tried = interval
    return best


def _parts(runs: Sequence[Mechanism]) -> Mechanisms:
    return tuple(part for run in runs for part in run.parts)


def beyond_pld(runs: Mechanisms, epsilon: float, delta: float) -> bool:
    """Whether a PLD cannot be computed for runs of about this ε, so that only the Rényi bound is left."""
    too_large = sum(run.steps for run in runs) > _MAX_PLD_STEPS or epsilon > _MAX_PLD_EPSILON
    return too_large or _round_off(runs) > 0.9 * delta


@lru_cache
def replace_one_epsilon(run: Mechanism, guarantee: Guarantee) -> float | None:
    """An upper bound on ε if one individual's text is replaced by another's, and not just zeroed.

    `guarantee` is the result of `certify`. A replacement moves a sum by up to 2, which without sampling is
    the same as halving the noise. With sampling, the PLD compares contributions of +1 and −1. That also holds
    with bands, since an individual's steps share no row of C. The result is None for the Rényi method, for
    which dp-accounting has no such bound.
    """
    if guarantee.method == "gaussian":
        halved = tuple(part.changed(noise_multiplier=part.noise_multiplier / 2) for part in run.parts)
        return _gaussian(halved, guarantee.delta).epsilon
    if guarantee.discretization is None:
        return None
    accountant = pld.PLDAccountant(dp_accounting.NeighboringRelation.REPLACE_ONE, guarantee.discretization)
    epsilon = accountant.compose(dp_event(run)).get_epsilon(guarantee.delta - _round_off(run.parts))
    # Replacing a text with nothing is one possible replacement, so the result is at least the zero-out ε.
    return max(limits.round_up(epsilon), guarantee.epsilon) if epsilon <= _MAX_PLD_EPSILON else None


@lru_cache
def true_positive_rates(run: Mechanism, guarantee: Guarantee) -> tuple[AttackRate, ...]:
    """Upper bounds on the success of membership-inference attacks. `guarantee` is the result of `certify`.

    A mechanism meets a whole curve of guarantees δ(ε). Each point gives TPR ≤ e^ε · FPR + δ(ε), and the
    lowest is taken. A Gaussian release has exactly TPR = Φ(Φ⁻¹(FPR) + 1/scale).
    """
    false = np.array(_FALSE_POSITIVE_RATES)
    if guarantee.method == "gaussian":
        true = special.ndtr(special.ndtri(false) + 1 / gaussian_scale([run]))
    else:
        epsilons = np.geomspace(1e-4, -math.log(false.min()), 2000)
        if guarantee.discretization is None:
            divergences = renyi_divergences(run, ORDERS)
            deltas = [compute_delta(ORDERS, divergences, epsilon)[0] for epsilon in epsilons]
            profile = np.array(deltas) + truncation_chance(run)
        else:
            accountant = pld.PLDAccountant(ADJACENCY, guarantee.discretization).compose(dp_event(run))
            profile = accountant.get_delta(epsilons) + _round_off(run.parts)
        true = (np.outer(false, np.exp(epsilons)) + profile).min(1)
    return tuple(
        AttackRate(false_positive_rate=rate, true_positive_rate=min(1.0, limits.round_up(bound, 3)))
        for rate, bound in zip(_FALSE_POSITIVE_RATES, true, strict=True)
    )


def _gaussian(runs: Mechanisms, delta: float) -> Guarantee:
    """The bound that takes no credit for sampling. It is valid for any sampler, and exact without one."""
    scale = gaussian_scale(runs)
    with np.errstate(divide="ignore"):
        epsilon = dp_accounting.get_epsilon_gaussian(scale, delta)
    tolerance = 1e-11 if epsilon else 0  # the precision of dp-accounting's root finder
    return _guarantee(epsilon + tolerance, delta, math.erf(1 / (math.sqrt(8) * scale)), "gaussian")


def _renyi(runs: Mechanisms, delta: float, truncation: float) -> Guarantee:
    """The Rényi bound. It does not cover truncated batches, so their chance is subtracted from δ."""
    if truncation >= delta:
        return _guarantee(math.inf, delta, 1.0, "renyi")
    divergences = sum(renyi_divergences(run, ORDERS) for run in runs)
    epsilon, _ = compute_epsilon(ORDERS, divergences, delta - truncation)
    return _guarantee(epsilon, delta, compute_delta(ORDERS, divergences, 0)[0] + truncation, "renyi")


def _truncated_steps(runs: Mechanisms) -> Mechanisms:
    """Stand-in runs that cost about as much as the truncated steps. They only help to size the PLD's grid."""
    return tuple(
        run.changed(steps=steps, noise_multiplier=run.noise_multiplier / 2)
        for run in runs
        if (steps := round(4 * truncation_chance(run)))
    )


def _pld(runs: Mechanisms, delta: float, interval: float) -> Guarantee:
    accountant = pld.PLDAccountant(ADJACENCY, interval).compose(dp_event(*runs))
    round_off = _round_off(runs)
    epsilon = accountant.get_epsilon(delta - round_off)
    return _guarantee(epsilon, delta, accountant.get_delta(0.0) + round_off, "pld", interval)


def _round_off(runs: Mechanisms) -> float:
    """The part of δ that is set aside for floating-point error, which grows with the number of steps."""
    return sum(run.steps + 100 for run in runs) * sys.float_info.epsilon


def _interval(runs: Mechanisms, epsilon: float, delta: float) -> float:
    """Choose a spacing of the PLD's grid that overstates `epsilon` by about 0.05%. Any spacing is safe.

    It is dp-accounting's default times a power of two, so a coarser grid never gives a lower ε than the
    default.
    """
    sampled = [run.scheme.event for run in runs if is_amplified(run)]
    rate = max(event.rate for event in sampled)
    steps = sum(event.count for event in sampled)
    tail = max(1.0, -special.ndtri(delta))
    # The standard deviation of the total privacy loss, if it were Gaussian.
    deviation = math.sqrt(tail**2 + 2 * epsilon) - tail
    # Spacing d adds to each step's variance about d²/6, and at most d times the mean absolute loss.
    spare_variance = 1e-3 * deviation**2 / steps
    interval = min(max(math.sqrt(6 * spare_variance), spare_variance / (2 * rate)), epsilon / 500)
    if interval < _DEFAULT_INTERVAL:  # A finer grid is slow, so use one only if ε could be 1% too high.
        interval = min(_DEFAULT_INTERVAL, 5 * interval)
    interval = max(interval, 2 * max(map(_span, runs)) / _MAX_PLD_POINTS, 1e-7)
    return _DEFAULT_INTERVAL * 2.0 ** math.floor(math.log2(interval / _DEFAULT_INTERVAL))


def _span(run: Mechanism) -> float:
    """The width of the range of one step's privacy losses."""
    if not is_amplified(run):
        scale = gaussian_scale([run])
        return (20 * scale + 1) / scale**2
    rate = run.scheme.event.rate
    multiplier = run.noise_multiplier / (2 if is_truncated(run) else 1)
    largest_loss = np.logaddexp(0, math.log(rate) + (10 * multiplier + 0.5) / multiplier**2)
    return largest_loss + (largest_loss if is_truncated(run) else min(-math.log1p(-rate), largest_loss))


def _guarantee(
    epsilon: float, delta: float, advantage: float, method: Method, discretization: float | None = None
) -> Guarantee:
    implied = delta + (1 - delta) * math.tanh(epsilon / 2)  # the advantage that (ε, δ) alone allows
    return Guarantee(
        epsilon=limits.round_up(epsilon),
        delta=delta,
        membership_advantage=min(1.0, limits.round_up(min(advantage, implied), 3)),
        method=method,
        discretization=discretization,
        accountant=_ACCOUNTANT,
    )


def is_amplified(mechanism: Mechanism) -> bool:
    """Whether the batches are random samples. At a rate of 1 they are not, since everyone is in them."""
    return mechanism.scheme.event.rate < 1


def gaussian_scale(runs: Sequence[Mechanism]) -> float:
    """The noise multiplier of a single Gaussian release that is equivalent to all of one person's steps."""
    events = [run.scheme.event for run in _parts(runs)]
    return 1 / math.hypot(*(math.sqrt(event.count) / event.noise_multiplier for event in events))


def dp_event(*runs: Mechanism) -> dp_accounting.DpEvent:
    """Describe `runs` to dp-accounting. Equal steps are grouped, which makes composing them faster."""
    runs = _parts(runs)
    steps: Counter[dp_accounting.DpEvent] = Counter()
    for run in filter(is_amplified, runs):
        event = run.scheme.event
        steps[_sampled_step(event, is_truncated(run))] += event.count
    events = [dp_accounting.SelfComposedDpEvent(step, count) for step, count in steps.items()]
    unsampled = [run for run in runs if not is_amplified(run)]
    if unsampled:
        events.append(dp_accounting.GaussianDpEvent(gaussian_scale(unsampled)))
    return dp_accounting.ComposedDpEvent(events)


def renyi_divergences(run: Mechanism, orders: Sequence[float]) -> NDArray[np.float64]:
    """The run's Rényi divergence at each order, given that no step is truncated.

    dp-accounting has no Rényi bound for truncation, so the caller must add `truncation_chance` to δ.
    """
    if run.side_releases:
        return np.sum([renyi_divergences(part, orders) for part in run.parts], axis=0)
    event = dp_accounting.SelfComposedDpEvent(_sampled_step(run.scheme.event), run.scheme.event.count)
    log = logging.getLogger("absl")  # dp-accounting warns of each order that it skips. Skipping is safe.
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        accountant = dp_accounting.rdp.RdpAccountant(orders, ADJACENCY)
        divergences = accountant.compose(event if is_amplified(run) else dp_event(run)).rdp
    finally:
        log.setLevel(level)
    # At tiny rates round-off can make a divergence zero or negative, which would be read as ε = 0.
    return np.maximum(divergences, 0) + 1e-11 * run.steps


def _sampled_step(event: Event, truncated: bool = False) -> dp_accounting.DpEvent:
    if truncated and event.truncation:
        population, cap = event.truncation
        return dp_accounting.TruncatedSubsampledGaussianDpEvent(
            population, event.rate, cap, event.noise_multiplier
        )
    gaussian = dp_accounting.GaussianDpEvent(event.noise_multiplier)
    return dp_accounting.PoissonSampledDpEvent(event.rate, gaussian)
