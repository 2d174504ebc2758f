"""Numbers as people type and read them: 1e7, 10M, 2^-15."""

import math
import re
from collections.abc import Iterable

from dp_sweeps.spec.errors import InputError

Number = float | str  # also as text, such as "10M" or "2^-15"
_SUFFIXES = {"k": 3, "m": 6, "b": 9, "g": 9, "t": 12}
_DECIMAL = r"[+-]?(?:\d+\.?\d*|\.\d+)"


def parse_number(value: str | float) -> float:
    """A finite number, from a number or its text."""
    text = str(value).strip().lower().replace("_", "").replace("−", "-")
    try:
        if power := re.fullmatch(rf"(\d+)\s*(?:\^|\*\*)\s*({_DECIMAL})", text):
            number = float(power[1]) ** float(power[2])
        elif scaled := re.fullmatch(rf"({_DECIMAL})\s*([kmbgt])", text):
            number = float(f"{scaled[1]}e{_SUFFIXES[scaled[2]]}")
        else:
            number = float(text)
    except (ValueError, ArithmeticError):
        number = math.nan
    if not math.isfinite(number):
        if re.fullmatch(r"[+-]?\d+,\d+(e[+-]?\d+)?", text):
            raise decimal_comma(text)
        raise InputError(f"{value!r} is not a finite number. Write it like 0.5, 1e7, 10M or 2^-15.")
    return number


def decimal_comma(typed: str) -> InputError:
    return InputError(
        f"{typed!r} seems to have a decimal comma. Write {typed.replace(',', '.')}, with a point. Do not "
        "group thousands, and in a list put a space after each comma."
    )


def refuse_decimal_commas(typed: str) -> None:
    """Check a list of real numbers. `1,10,100` and `0,0.5` pass, and `0,001` and `1,5, 2,5` do not."""
    spaced = re.search(r"[,;]\s", typed)
    for pair in re.finditer(r"(?<![\w.^*+-])(?=((\d+),(\d+)([eE]-\d+)?)(?![\w.^*]))", typed):
        number, before, after, exponent = pair.groups()
        if spaced or (before == "0" and not exponent) or re.match(r"0\d", after):
            raise decimal_comma(number)


def parse_count(value: str | float) -> int:
    """A whole number. Commas may group its thousands, since a count has no decimals."""
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    text = str(value).strip()
    is_grouped = re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text)
    number = parse_number(text.replace(",", "") if is_grouped else value)
    if not number.is_integer():
        raise InputError(f"{value!r} is not a whole number.")
    return int(number)


def show_power(value: float) -> str:
    """2^-15 for a power of two below 1 (or a half-way power), three digits otherwise."""
    if 0 < value < 1:
        halves = 2 * math.log2(value)
        if abs(halves - round(halves)) < 1e-9:
            return f"2^{round(halves) / 2:g}"
    return f"{value:.3g}"


def show_as_power(value: float) -> str:
    """2^-3.1 (0.117), for a value that is read beside the powers of two that a sweep tried."""
    return f"2^{round(math.log2(value), 1):g} ({value:.3g})"


def show_count(value: float) -> str:
    """4.42M for 4,416,000."""
    rounded = float(f"{value:.3g}")
    for suffix, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if rounded >= size:
            return f"{rounded / size:.3g}{suffix}"
    return f"{rounded:.3g}"


def show_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def show_list(counts: Iterable[int]) -> str:
    """32, 128 and 512. Thousands are not grouped, since commas already separate the items."""
    *others, last = map(str, counts)
    return f"{', '.join(others)} and {last}" if others else last
