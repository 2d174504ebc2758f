"""What users type, and what they are told when it is wrong: errors, numbers, and the base of every setting.

The modules in this package hold the settings themselves.
"""

import difflib
import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

# The command line sets this variable. It is in the environment so that Ray's workers get it too.
COMMAND_LINE_VARIABLE = "DP_SWEEPS_COMMAND_LINE"


class InputError(ValueError):
    """Bad input. The message names the cause; the command line prints it and exits with 2.

    `field` is the name of the option or setting at fault, where there is just one.
    """

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class RunError(RuntimeError):
    """Good input, but the work failed. The command line prints the message and exits with 1."""


def flag(name: str, value: object = None, *, spelled: str | None = None) -> str:
    """An option as its user would type it: `--seq-len 64` in a terminal, and `seq_len=64` in Python.

    Give `True` as the value of a switch. `spelled` is for a flag that differs from its name. Call this when
    the message is made, and never on import.
    """
    if COMMAND_LINE_VARIABLE not in os.environ:
        return f"`{name}`" if value is None else f"`{name}={_in_python(value)}`"
    if name == "public" and value is False:
        return "--sensitive"
    spelled = spelled or f"--{name.replace('_', '-')}"
    return spelled if value is None or value is True else f"{spelled} {_in_a_shell(value)}"


def setting(key: str, value: object = "...") -> str:
    """A change to a spec as its user would type it: with `--set`, or in `overrides`."""
    if COMMAND_LINE_VARIABLE not in os.environ:
        return f'`overrides={{"{key}": {"..." if value == "..." else _in_python(value)}}}`'
    return f"--set {key}={_in_a_shell(value)}"


def _in_python(value: object) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else _in_a_shell(value)


def _in_a_shell(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def suggestion(typed: str, known: Iterable[str]) -> str:
    """' Did you mean 'x'?' when a known name is close to the typed one, else nothing."""
    by_folded = {name.casefold(): name for name in known}
    close = difflib.get_close_matches(typed.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[close[0]]!r}?" if close else ""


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
    """2^-15 for a small power of two (or a half-way power), three digits otherwise."""
    if 0 < value < 0.25:
        halves = 2 * math.log2(value)
        if abs(halves - round(halves)) < 1e-9:
            return f"2^{round(halves) / 2:g}"
    return f"{value:.3g}"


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


Real = Annotated[float, BeforeValidator(parse_number)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(parse_number)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(parse_number)]
Count = Annotated[int, Field(ge=1), BeforeValidator(parse_count)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(parse_count)]
AnyCase = BeforeValidator(lambda word: word.strip().lower() if isinstance(word, str) else word)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                hint = suggestion(str(key), cls.model_fields) or f" Known: {', '.join(cls.model_fields)}."
                raise InputError(f"unknown key {key!r}.{hint}")
        return given

    @classmethod
    def checked(cls, given: Any, source: str) -> Self:
        """Validate `given`. An `InputError` names `source` and each key at fault."""
        with as_input_error(source):
            return cls.model_validate(given)

    def changed(self, **values: Any) -> Self:
        """A copy with these values, which are not validated."""
        return self.model_copy(update=values)

    def fields_of(self, kind: type["Settings"]) -> dict[str, Any]:
        """This object's values of the fields that `kind` declares."""
        return {name: getattr(self, name) for name in kind.model_fields}


@contextmanager
def as_input_error(source: str) -> Iterator[None]:
    """Turn pydantic's errors into one `InputError` that names `source` and each key at fault."""
    try:
        yield
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            # Angle brackets mark the branch of a union, which is no key of the user's.
            key = ".".join(str(part) for part in problem["loc"] if not str(part).startswith("<"))
            message = problem["msg"].removeprefix("Value error, ")
            problems.append(f"{key}: {message}" if key else message)
        raise InputError(f"{source}: " + "\n  ".join(problems)) from None
