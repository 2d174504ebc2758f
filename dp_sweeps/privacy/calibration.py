"""Find the least noise that meets a privacy budget.

`calibrate` returns a certified mechanism. Every function that returns a bare multiplier is a fast estimate,
which may rank settings or start a search, and is never a guarantee.

For Poisson sampling, the estimate is the first-order saddle-point approximation of δ(ε) (Alghamdi et al.,
ICML 2023), with one change. A step whose privacy loss alone exceeds ε is counted exactly and left out of the
cumulants, because such rare steps would swamp them at small sampling rates.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import dp_accounting
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import interpolate, special

from dp_sweeps.privacy import limits
from dp_sweeps.privacy.accountant import Guarantee, certify
from dp_sweeps.privacy.mechanism import Mechanism, scheme_type
from dp_sweeps.spec import InputError
from dp_sweeps.spec.run import PLANNED_SAMPLINGS

Floats = NDArray[np.float64]
Table = Callable[[Floats, Floats], Floats]  # a faster stand-in for `poisson_multiplier` at one budget

_TOLERANCE = 1e-3  # The search stops when ε or the noise multiplier is within this share of the best.
_MAX_TRIES = 40
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(56)
_LEAST_MULTIPLIER = 0.04  # The estimate's quadrature cannot resolve a smaller one.
_TABLE_SPACING = math.log(1.5)


def calibrate(mechanism: Mechanism, epsilon: float, delta: float) -> tuple[Mechanism, Guarantee]:
    """Return `mechanism` with the smallest noise multiplier that is certified at `epsilon` or below.

    Estimates only choose what to try. The guarantee comes from `certify`, for exactly the returned mechanism.
    """
    limits.check_budget(epsilon, delta, mechanism.individuals)
    mechanism.check_sizes()
    least, most = limits.NOISE_MULTIPLIER
    multiplier = estimated_multiplier(mechanism, epsilon, delta)
    # The elasticity is −d log(noise multiplier) / d log ε.
    elasticity = math.log(multiplier / estimated_multiplier(mechanism, 1.1 * epsilon, delta)) / math.log(1.1)
    aim = epsilon * (1 - _TOLERANCE / 2)
    too_little, enough = 0.0, math.inf
    found = previous = None
    for _ in range(_MAX_TRIES):
        multiplier = limits.round_up(min(max(multiplier, least), most))
        trial = mechanism.changed(noise_multiplier=multiplier)
        guarantee = certify(trial, delta)
        if guarantee.epsilon <= epsilon:
            found = trial, guarantee
            enough = multiplier
            if guarantee.epsilon >= epsilon * (1 - _TOLERANCE) or multiplier == least:
                break
        else:
            too_little = multiplier
        if too_little >= min(enough * (1 - _TOLERANCE), most):
            break
        # The secant method in logarithms, with bisection where it leaves the bracket.
        miss = math.log(min(max(guarantee.epsilon / aim, 1e-3), 1e3))
        if previous:
            fall = previous[1] - miss
            elasticity = math.log(multiplier / previous[0]) / fall if fall else math.inf
        previous = multiplier, miss
        multiplier *= math.exp(miss * min(elasticity, 2)) if elasticity > 0 else 2 ** math.copysign(1, miss)
        multiplier = min(max(multiplier, too_little * (1 + _TOLERANCE / 4)), enough * (1 - _TOLERANCE / 4))
        if 0 < too_little < enough < math.inf and not 0.02 < _share(multiplier, too_little, enough) < 0.98:
            multiplier = math.sqrt(too_little * enough)
    if found is None:
        raise InputError(
            f"No noise multiplier up to {most:g} is certified at ε = {epsilon:g} and δ = {delta:g} for "
            f"{mechanism.steps:,} steps. Raise ε or δ, or take fewer steps."
        )
    return found


def largest_epsilon(mechanism: Mechanism, delta: float, fits: Callable[[Mechanism], bool]) -> float | None:
    """The largest ε, to three digits, whose calibrated mechanism `fits`. It is None if none does.

    `mechanism` itself must have too little noise to fit.
    """

    def at(multiplier: float) -> Mechanism:
        return mechanism.changed(noise_multiplier=multiplier)

    too_little, enough = mechanism.noise_multiplier, limits.NOISE_MULTIPLIER[1]
    if not fits(at(enough)):
        return None
    while enough > too_little * (1 + _TOLERANCE / 10):
        middle = math.sqrt(too_little * enough)
        too_little, enough = (too_little, middle) if fits(at(middle)) else (middle, enough)
    epsilon = min(certify(at(enough), delta).epsilon, limits.EPSILON[1])
    # The accountant's grid depends on ε, so only calibrating shows that a run at this ε would fit.
    while (epsilon := limits.round_down(epsilon, 3)) >= limits.EPSILON[0]:
        if fits(calibrate(mechanism, epsilon, delta)[0]):
            return epsilon
        epsilon *= 1 - _TOLERANCE
    return None


def _share(value: float, low: float, high: float) -> float:
    """Where `value` lies between `low` (0) and `high` (1), on a logarithmic scale."""
    return math.log(value / low) / math.log(high / low)


def estimated_multiplier(mechanism: Mechanism, epsilon: float, delta: float) -> float:
    """Roughly the noise multiplier that this mechanism needs to meet a budget."""
    event = mechanism.scheme.event
    return float(event_multiplier(event.rate, event.count, epsilon, delta))


def least_multiplier(sizes: tuple[ArrayLike, ArrayLike, ArrayLike], epsilon: float, delta: float) -> Floats:
    """For each (N, B, T), the lowest estimated noise multiplier among the samplings for independent noise."""
    events = [scheme_type(name).releases(*np.broadcast_arrays(*sizes)) for name in PLANNED_SAMPLINGS]
    return np.nanmin([event_multiplier(*event, epsilon, delta) for event in events], axis=0)


def event_multiplier(
    rate: ArrayLike, count: ArrayLike, epsilon: float, delta: float, table: Table | None = None
) -> Floats:
    """The estimated noise multiplier for `count` releases at the sampling `rate`. It is exact at rate 1."""
    rates, counts = np.broadcast_arrays(np.asarray(rate, float), np.asarray(count, float))
    exact = gaussian_multiplier(epsilon, delta) * np.sqrt(counts)
    if (rates == 1).all():
        return exact
    sampled = table(rates, counts) if table else poisson_multiplier(rates, counts, epsilon, delta)
    return np.where(rates == 1, exact, sampled)


@lru_cache(maxsize=256)
def gaussian_multiplier(epsilon: float, delta: float) -> float:
    """The noise multiplier of one release without sampling. k releases need √k times as much."""
    with np.errstate(divide="ignore"):
        return float(dp_accounting.get_sigma_gaussian(epsilon, delta))


def poisson_multiplier(rate: ArrayLike, steps: ArrayLike, epsilon: float, delta: float) -> Floats:
    """The estimated noise multiplier for each sampling rate and number of steps, broadcast together."""
    rates, counts = np.broadcast_arrays(np.asarray(rate, float), np.asarray(steps, float))
    shape = rates.shape
    rates, counts = rates.ravel(), counts.ravel()
    unsampled = gaussian_multiplier(epsilon, delta) * np.sqrt(counts)
    # Sampling never hurts, and never helps by more than the rate.
    low = np.log(np.maximum(0.9 * rates * unsampled, _LEAST_MULTIPLIER))
    high = np.maximum(np.log(1.1 * unsampled), low)
    log_tilt = np.zeros_like(low)
    excess_low, excess_high = np.full_like(low, np.nan), np.full_like(low, np.nan)
    with np.errstate(all="ignore"):
        for _ in range(11):
            middle = (low + high) / 2
            log_delta, log_tilt = _log_delta(rates, counts, np.exp(middle), epsilon, delta, log_tilt)
            excess = log_delta - math.log(delta)
            enough = excess <= 0
            low, excess_low = np.where(enough, low, middle), np.where(enough, excess_low, excess)
            high, excess_high = np.where(enough, middle, high), np.where(enough, excess, excess_high)
        share = np.nan_to_num(excess_low / (excess_low - excess_high), nan=0.5)
    return np.exp(low + share * (high - low)).reshape(shape)


class PoissonTable:
    """`poisson_multiplier` for one budget, interpolated by a spline so that a search can call it often."""

    def __init__(self, epsilon: float, delta: float, least_rate: float, steps: tuple[int, int]) -> None:
        log_rates = _knots(math.log(least_rate), 0.0)
        log_steps = _knots(math.log(steps[0]), math.log(steps[1]))
        multipliers = poisson_multiplier(np.exp(log_rates)[:, None], np.exp(log_steps), epsilon, delta)
        self._spline = interpolate.RectBivariateSpline(log_rates, log_steps, np.log(multipliers))

    def __call__(self, rate: ArrayLike, steps: ArrayLike) -> Floats:
        return np.exp(self._spline.ev(np.log(rate), np.log(steps)))


def _knots(low: float, high: float) -> Floats:
    low = min(low, high - 0.1)
    return np.linspace(low, high, max(4, math.ceil((high - low) / _TABLE_SPACING) + 1))


def _log_delta(
    rate: Floats, steps: Floats, multiplier: Floats, epsilon: float, delta: float, log_tilt: Floats
) -> tuple[Floats, Floats]:
    """Estimate log δ(ε), and return it with the saddle point. `log_tilt` is a first guess at that point.

    One step's output z is standard normal without the individual. With them, it is shifted with probability
    `rate`.
    """
    shift = 1 / multiplier
    log_odds = epsilon + np.log1p(-(1 - rate) * math.exp(-epsilon)) - np.log(rate)
    cut = log_odds / shift + shift / 2  # where one step's loss reaches ε
    above = special.log_ndtr(shift - cut)
    bound = log_odds + special.log_ndtr(-cut)
    log_alone = np.log(steps * rate) + above + np.log(-np.expm1(np.minimum(bound - above, -1e-300)))

    negligible = shift - special.ndtri(np.minimum(1e-3 * delta / (steps * rate), 1e-6))
    half = (np.minimum(cut, negligible) + 7)[:, None] / 2
    z = half * (_NODES + 1) - 7
    log_weight = np.log(half * _WEIGHTS) - z**2 / 2 - math.log(2 * math.pi) / 2
    exponent = shift[:, None] * (z - shift[:, None] / 2)
    loss = np.logaddexp(np.log1p(-rate)[:, None], np.log(rate)[:, None] + exponent)
    # Two sums whose exact values are 1 and 0. Subtracting them cancels most of the quadrature's error.
    mass = np.exp(log_weight).sum(1)
    drift = np.exp(log_weight + loss).sum(1) - mass

    low, high = np.full_like(rate, -12.0), np.full_like(rate, 14.0)
    for _ in range(40):
        tilt = np.exp(log_tilt)
        tilted = log_weight + (tilt + 1)[:, None] * loss
        log_unit = np.maximum(tilted.max(1), 0)  # against overflow
        tilted = np.exp(tilted - log_unit[:, None])
        moment = tilted.sum(1) + (1 - mass - (tilt + 1) * drift) * np.exp(-log_unit)
        tilted *= loss
        mean = (tilted.sum(1) - drift * np.exp(-log_unit)) / moment
        variance = np.maximum(np.einsum("ij,ij->i", tilted, loss) / moment - mean**2, 0)
        pull = epsilon + 1 / tilt + 1 / (tilt + 1)
        stiffness = 1 / tilt**2 + 1 / (tilt + 1) ** 2
        curvature = steps * variance + stiffness
        settled = ((steps * mean - pull) ** 2 < 1e-4 * curvature) | (high - low < 1e-4)
        if settled.all():
            break
        # Newton's method on log(steps·mean / pull), with bisection where it leaves the bracket.
        gap = np.log(steps * mean / pull)
        low, high = np.where(gap > 0, low, log_tilt), np.where(gap > 0, log_tilt, high)
        guess = log_tilt - gap / (tilt * (variance / mean + stiffness / pull))
        inside = (guess > low) & (guess < high) & (np.abs(guess - log_tilt) < (high - low) / 2)
        log_tilt = np.where(settled, log_tilt, np.where(inside, guess, (low + high) / 2))
    log_together = steps * (np.log(moment) + log_unit) - epsilon * tilt - np.log(tilt * (tilt + 1))
    log_together -= np.log(2 * math.pi * curvature) / 2
    return np.logaddexp(log_alone, log_together), log_tilt
