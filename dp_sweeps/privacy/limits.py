"""The ranges that the accountant supports, and rounding that never understates ε."""

import math
from decimal import ROUND_CEILING, Context
from typing import Literal

from dp_sweeps.spec import InputError

Method = Literal["gaussian", "pld", "renyi"]
# Every ε and calibrated noise multiplier is rounded to this many digits, so it prints exactly as stored.
DIGITS = 5
EPSILON = (1e-3, 1e6)
NOISE_MULTIPLIER = (0.01, 1e9)
INDIVIDUALS = (1, 10**12)
STEPS = (1, 10**9)
MIN_DELTA = 1e-30
# The orders at which Rényi divergences are computed. Each order gives a valid bound on ε.
ORDERS = (
    1.02, 1.05, 1.1, 1.2, 1.35, 1.5, 1.75, 2, 2.5, *range(3, 12), *range(12, 32, 2),
    32, 40, 48, 64, 96, 128, 192, 256, 512, 1024,
)  # fmt: skip


def round_up(value: float, digits: int = DIGITS) -> float:
    """The smallest number with `digits` significant digits that is at least `value`."""
    if not math.isfinite(value):
        return value
    return float(Context(digits, ROUND_CEILING).create_decimal(repr(float(value))))


def round_down(value: float, digits: int = DIGITS) -> float:
    return 0.0 - round_up(-value, digits)


def check_within(name: str, value: float, limits: tuple[float, float]) -> None:
    if not limits[0] <= value <= limits[1]:
        raise InputError(f"{name} must lie between {limits[0]:g} and {limits[1]:g}, not {value}.")


def check_delta(delta: float) -> None:
    if not MIN_DELTA <= delta < 1:
        raise InputError(
            f"δ must be at least {MIN_DELTA:g} and below 1, not {delta:g}. "
            "Gaussian noise cannot give δ = 0; choose a δ well below 1/individuals, such as 1e-8."
        )


def check_budget(epsilon: float, delta: float, individuals: int) -> None:
    check_delta(delta)
    check_within("ε", epsilon, EPSILON)
    check_within("The number of individuals", individuals, INDIVIDUALS)


def usual_delta(individuals: int) -> float:
    """The power of ten at or below 1/(10·N), and 1e-5 at most."""
    return float(f"1e-{max(math.ceil(math.log10(individuals)) + 1, 5)}")
