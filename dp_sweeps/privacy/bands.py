"""Choose the coefficients of correlated ("banded") noise, and measure how much they help.

With K bands, each step's noise partly cancels that of earlier steps, so less of it piles up in the weights.
The noise is C⁻¹Z for independent Z, where C is lower-triangular Toeplitz with the K coefficients in its first
column. A is the matrix of running sums, so ‖AC⁻¹‖_F measures the noise that piles up. The first column of
AC⁻¹ is w = C⁻¹1, so over T steps ‖AC⁻¹‖²_F = Σ (T − i) wᵢ², for i from 0.

SciPy is imported inside the functions, because training reads stored coefficients and does not need it.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

_DECIMALS = 7
_NORM = 1 - 1e-6  # Just below 1, because the trainer rounds ratios of the coefficients to float32.
_SETTLED = 1e-6  # w counts as converged within this relative distance of its limit.
_KNOTS = (1, 2, *(4**power for power in range(1, 13)))  # the step counts to interpolate between


@lru_cache(maxsize=1024)
def optimised(bands: int, steps: int) -> tuple[float, ...]:
    """The `bands` coefficients, of norm at most 1, that minimise ‖AC⁻¹‖_F over `steps` steps.

    The search is over the logarithms of the drops from each coefficient to the next. So the coefficients are
    positive and decreasing, as the free optimum is too, and C⁻¹ is stable (Eneström–Kakeya).
    """
    used = min(bands, steps)
    if used == 1:
        return (1.0,) + (0.0,) * (bands - 1)
    from scipy import optimize

    # The optimum's w settles over about ∛(KT)/2 steps.
    horizon = min(steps, 8 * used + 12 * round(math.cbrt(used * steps)))

    def objective(log_drops: Floats) -> tuple[float, Floats]:
        drops = np.exp(log_drops)
        value, gradient = _log_error(np.cumsum(drops[::-1])[::-1], steps, horizon)
        return value, np.cumsum(gradient) * drops

    # Start from the square root of A, whose first column is the series of (1 − x)^(−1/2).
    square_root = np.cumprod([1, *(1 - 0.5 / np.arange(1, used))])
    start = np.log(-np.diff(square_root, append=0))
    found = optimize.minimize(
        objective, start, jac=True, method="L-BFGS-B", bounds=[(-20, 20)] * used, options={"ftol": 1e-6}
    )
    column = np.cumsum(np.exp(found.x)[::-1])[::-1]
    units = np.floor(column * (_NORM / np.linalg.norm(column)) * 10**_DECIMALS)
    return tuple((units / 10**_DECIMALS).tolist()) + (0.0,) * (bands - used)


def error_factor(coefficients: Sequence[float], steps: ArrayLike) -> Floats:
    """How much noise piles up, relative to independent noise: ‖AC⁻¹‖_F / ‖A‖_F for each number of steps.

    Multiply the noise-batch ratio by this to get the ratio of equivalent independent noise.
    """
    column = np.asarray(coefficients, float)
    counts = np.rint(steps)
    limit = 1 / column.sum()
    most = int(counts.max(initial=1))
    w = _solve(column, np.ones(min(most, 64 * len(column))))
    while len(w) < most and np.abs(w[-len(column) :] / limit - 1).max() > _SETTLED:
        w = _solve(column, np.ones(min(most, 4 * len(w))))
    row_errors = np.cumsum(w**2)
    within = np.minimum(counts, len(w)).astype(np.intp)
    beyond = counts.astype(float) - within
    error = np.cumsum(row_errors)[within - 1] + beyond * row_errors[-1] + limit**2 * _triangle(beyond)
    return np.sqrt(error / _triangle(counts.astype(float)))


def best_error_factor(bands: int, steps: ArrayLike) -> Floats:
    """The `error_factor` of the best coefficients for each number of steps, interpolated to within 0.5%."""
    return np.exp(_best_log_factor(bands)(np.log(np.clip(steps, _KNOTS[0], _KNOTS[-1]))))


@cache
def _best_log_factor(bands: int) -> Callable[[Floats], Floats]:
    from scipy import interpolate

    factors = [error_factor(optimised(bands, steps), steps) for steps in _KNOTS]
    return interpolate.CubicSpline(np.log(_KNOTS), np.log(factors))


def _log_error(column: Floats, steps: int, horizon: int) -> tuple[float, Floats]:
    """log(‖c‖² ‖AC⁻¹‖²_F) and its gradient in c. Beyond `horizon`, w is taken at its limit, 1/Σc."""
    w = _solve(column, np.ones(horizon))
    weighted = (steps - np.arange(horizon)) * w
    tail = _triangle(np.float64(steps - horizon)) / column.sum() ** 2
    error = weighted @ w + tail
    squared_norm = column @ column
    # ∂wᵢ/∂cⱼ = −(C⁻¹w)ᵢ₋ⱼ.
    slopes = np.correlate(np.append(weighted, np.zeros(len(column) - 1)), _solve(column, w), "valid")
    gradient = 2 * (column / squared_norm - (slopes + tail / column.sum()) / error)
    return math.log(error * squared_norm), gradient


def _solve(column: Floats, values: Floats) -> Floats:
    """C⁻¹ times `values`."""
    from scipy import signal

    return signal.lfilter([1.0], column, values)


def _triangle(count: Floats | np.float64) -> Floats:
    return np.asarray(count * (count + 1) / 2)
