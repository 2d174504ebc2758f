"""The guarantee of a mechanism. Every ε that dp-sweeps reports comes from `certify`.

All three methods are dp-accounting's, and each gives an upper bound under zero-out adjacency:
the exact Gaussian formula where nothing is sampled, the privacy-loss distribution (PLD) under
Poisson sampling, and Rényi accounting where a PLD would be too large or lost in round-off.
"""

import logging
import math
import sys
from collections import Counter
from collections.abc import Sequence
from functools import cache, lru_cache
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
from dp_sweeps.spec.settings import Settings

Mechanisms = tuple[Mechanism, ...]

ADJACENCY = dp_accounting.NeighboringRelation.REPLACE_SPECIAL
_DEFAULT_INTERVAL = 1e-4  # dp-accounting's own spacing of privacy losses
_MAX_PLD_POINTS = 200_000  # for one step
_MAX_PLD_STEPS = 2_000_000  # dp-accounting raises a PLD's size to this power, as an exact integer
_MAX_PLD_EPSILON = 600  # it also computes e^-ε, which underflows near 700
_FALSE_POSITIVE_RATES = (0.001, 0.01)


class Guarantee(Settings):
    """(ε, δ)-differential privacy for one individual, and how to recompute it."""

    epsilon: float
    delta: float
    membership_advantage: float  # the most by which any attack's true-positive rate exceeds its false one
    method: Method
    discretization: float | None = None  # the PLD's `value_discretization_interval`
    adjacency: Literal["zero-out"] = "zero-out"
    accountant: str


class AttackRate(Settings):
    """No test of whether an individual contributed does better than this."""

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
    """The same for someone who is in every one of `runs`, provided that all were fixed in advance."""
    limits.check_delta(delta)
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
    # The spacing that suffices depends on ε, so a much smaller ε than expected asks for another pass.
    tried = math.inf
    while expected > 0 and (interval := _interval(runs, expected, delta)) < tried / 2:
        if (tighter := _pld(runs, delta, interval)).epsilon <= _MAX_PLD_EPSILON:
            best = min(best, tighter, key=lambda bound: bound.epsilon)
        expected, tried = best.epsilon, interval
    return best


def beyond_pld(runs: Mechanisms, epsilon: float, delta: float) -> bool:
    """Whether sampled runs of about this ε get only the looser Rényi bound."""
    too_large = sum(run.steps for run in runs) > _MAX_PLD_STEPS or epsilon > _MAX_PLD_EPSILON
    return too_large or _round_off(runs) > 0.9 * delta


@lru_cache
def replace_one_epsilon(run: Mechanism, guarantee: Guarantee) -> float | None:
    """An upper bound on ε where one individual's text is swapped for another's, given `certify`'s result.

    The swap moves a sum by up to 2. Without credit for sampling, that halves the noise multiplier. With it,
    the PLD is that of contributions of +1 and −1. Under K bands an individual's steps still share no row of
    C, so each is such a Gaussian. dp-accounting's Rényi bounds are not for this relation, and give None.
    """
    if guarantee.method == "gaussian":
        halved = run.model_copy(update={"noise_multiplier": run.noise_multiplier / 2})
        return _gaussian((halved,), guarantee.delta).epsilon
    if guarantee.discretization is None:
        return None
    accountant = pld.PLDAccountant(dp_accounting.NeighboringRelation.REPLACE_ONE, guarantee.discretization)
    epsilon = accountant.compose(dp_event(run)).get_epsilon(guarantee.delta - _round_off((run,)))
    # Contributing nothing is one of the swaps, so the zero-out ε is a floor.
    return max(limits.round_up(epsilon), guarantee.epsilon) if epsilon <= _MAX_PLD_EPSILON else None


@lru_cache
def true_positive_rates(run: Mechanism, guarantee: Guarantee) -> tuple[AttackRate, ...]:
    """Upper bounds under zero-out adjacency, by the method of `certify`'s result.

    Every point of the privacy profile δ(ε) gives TPR ≤ e^ε · FPR + δ(ε), and the least of them is taken.
    A Gaussian release has the exact TPR = Φ(Φ⁻¹(FPR) + 1/scale).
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
            profile = accountant.get_delta(epsilons) + _round_off((run,))
        true = (np.outer(false, np.exp(epsilons)) + profile).min(1)
    return tuple(
        AttackRate(false_positive_rate=rate, true_positive_rate=min(1.0, limits.round_up(bound, 3)))
        for rate, bound in zip(_FALSE_POSITIVE_RATES, true, strict=True)
    )


def _gaussian(runs: Mechanisms, delta: float) -> Guarantee:
    """No credit for sampling: exact where there is none, and a bound for any sampler."""
    scale = gaussian_scale(runs)
    with np.errstate(divide="ignore"):
        epsilon = dp_accounting.get_epsilon_gaussian(scale, delta)
    tolerance = 1e-11 if epsilon else 0  # of its root finder
    return _guarantee(epsilon + tolerance, delta, math.erf(1 / (math.sqrt(8) * scale)), "gaussian")


def _renyi(runs: Mechanisms, delta: float, truncation: float) -> Guarantee:
    """The chance of any truncation comes out of δ."""
    if truncation >= delta:
        return _guarantee(math.inf, delta, 1.0, "renyi")
    divergences = sum(renyi_divergences(run, ORDERS) for run in runs)
    epsilon, _ = compute_epsilon(ORDERS, divergences, delta - truncation)
    return _guarantee(epsilon, delta, compute_delta(ORDERS, divergences, 0)[0] + truncation, "renyi")


def _truncated_steps(runs: Mechanisms) -> Mechanisms:
    """Poisson runs that cost roughly what the PLD charges for truncated steps. They only size its grid."""
    return tuple(
        run.model_copy(update={"steps": steps, "noise_multiplier": run.noise_multiplier / 2})
        for run in runs
        if (steps := round(4 * truncation_chance(run)))
    )


def _pld(runs: Mechanisms, delta: float, interval: float) -> Guarantee:
    accountant = pld.PLDAccountant(ADJACENCY, interval).compose(dp_event(*runs))
    round_off = _round_off(runs)
    epsilon = accountant.get_epsilon(delta - round_off)
    return _guarantee(epsilon, delta, accountant.get_delta(0.0) + round_off, "pld", interval)


def _round_off(runs: Mechanisms) -> float:
    """The part of δ set aside for floating point: composing raises a Fourier transform to the power T."""
    return sum(run.steps + 100 for run in runs) * sys.float_info.epsilon


def _interval(runs: Mechanisms, epsilon: float, delta: float) -> float:
    """A spacing of privacy losses that overstates `epsilon` by about 0.05%. Any spacing gives a bound.

    It is the default times a power of two, so a coarser grid never claims more than the default would.
    """
    sampled = [run.scheme.event for run in runs if is_amplified(run)]
    rate, steps = max(event.rate for event in sampled), sum(event.count for event in sampled)
    tail = max(1.0, -special.ndtri(delta))
    deviation = math.sqrt(tail**2 + 2 * epsilon) - tail  # of the total loss, were it Gaussian
    # Spacing d adds to each step's variance about d²/6, and at most d times the mean absolute loss.
    spare_variance = 1e-3 * deviation**2 / steps
    interval = min(max(math.sqrt(6 * spare_variance), spare_variance / (2 * rate)), epsilon / 500)
    if interval < _DEFAULT_INTERVAL:  # go below the default only where it could cost 1%
        interval = min(_DEFAULT_INTERVAL, 5 * interval)
    interval = max(interval, 2 * max(map(_span, runs)) / _MAX_PLD_POINTS, 1e-7)
    return _DEFAULT_INTERVAL * 2.0 ** math.floor(math.log2(interval / _DEFAULT_INTERVAL))


def _span(run: Mechanism) -> float:
    """The width of the range of one step's privacy losses."""
    if not is_amplified(run):
        scale = gaussian_scale([run])
        return (20 * scale + 1) / scale**2
    rate, multiplier = run.scheme.event.rate, run.noise_multiplier / (2 if is_truncated(run) else 1)
    largest_loss = np.logaddexp(0, math.log(rate) + (10 * multiplier + 0.5) / multiplier**2)
    return largest_loss + (largest_loss if is_truncated(run) else min(-math.log1p(-rate), largest_loss))


def _guarantee(
    epsilon: float, delta: float, advantage: float, method: Method, discretization: float | None = None
) -> Guarantee:
    implied = delta + (1 - delta) * math.tanh(epsilon / 2)  # by (ε, δ) alone
    return Guarantee(
        epsilon=limits.round_up(epsilon),
        delta=delta,
        membership_advantage=min(1.0, limits.round_up(min(advantage, implied), 3)),
        method=method,
        discretization=discretization,
        accountant=_accountant(),
    )


@cache
def _accountant() -> str:
    return f"dp-accounting {version('dp-accounting')}"


def is_amplified(mechanism: Mechanism) -> bool:
    """Whether sampling hides anyone. Poisson sampling at rate 1 is one deterministic group."""
    return mechanism.scheme.event.rate < 1


def gaussian_scale(runs: Sequence[Mechanism]) -> float:
    """The noise multiplier of the one Gaussian release that equals every step an individual can join."""
    events = [run.scheme.event for run in runs]
    return 1 / math.hypot(*(math.sqrt(event.count) / event.noise_multiplier for event in events))


def dp_event(*runs: Mechanism) -> dp_accounting.DpEvent:
    """All the steps of `runs`. Equal steps are composed at once, which is quicker."""
    steps: Counter[dp_accounting.DpEvent] = Counter()
    for run in filter(is_amplified, runs):
        event = run.scheme.event
        steps[_sampled_step(event, is_truncated(run))] += event.count
    events = [dp_accounting.SelfComposedDpEvent(step, count) for step, count in steps.items()]
    if unsampled := [run for run in runs if not is_amplified(run)]:
        events.append(dp_accounting.GaussianDpEvent(gaussian_scale(unsampled)))
    return dp_accounting.ComposedDpEvent(events)


def renyi_divergences(run: Mechanism, orders: Sequence[float]) -> NDArray[np.float64]:
    """The run's Rényi divergence at each order, given that no step is truncated.

    dp-accounting has no Rényi bound for truncation, so the caller must add `truncation_chance` to δ.
    """
    event = dp_accounting.SelfComposedDpEvent(_sampled_step(run.scheme.event), run.scheme.event.count)
    log = logging.getLogger("absl")  # it warns of each order that it leaves out, which is safe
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
