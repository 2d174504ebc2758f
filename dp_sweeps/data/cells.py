"""A stored value as text, as an id or as a label. The result is the same whichever format it came in."""

import json
import math
import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import Any
from uuid import UUID

from dp_sweeps.spec.errors import InputError
from dp_sweeps.store.files import StrPath, locate
from dp_sweeps.store.text import read_lines

_VARIATION_SELECTORS = re.compile("[\ufe00-\ufe0f\U000e0100-\U000e01ef]")
_DOTTED_OR_DOTLESS_I = re.compile("[i\u0131]\u0307?")  # Turkish pairs its cases otherwise than English
_SPELLED_NUMBER = re.compile(r"-?\d+([.,]0{1,2}|(\.\d+)?e[+-]\d\d)")
_NO_VALUE = re.compile(r"nan|null|#n/a|#[a-z/0]+[!?]")  # "none" and "NA" may well be classes
_LONGEST_PATH = 255


def normal_id(user: str) -> str:
    """One spelling for ids that look alike. Merging two people is safe; splitting one is not."""
    if not user.isascii():
        user = "".join(c for c in unicodedata.normalize("NFKD", user) if unicodedata.category(c) != "Cf")
        user = _DOTTED_OR_DOTLESS_I.sub("i", _VARIATION_SELECTORS.sub("", user.casefold()))
    return " ".join(unicodedata.normalize("NFC", user.casefold()).split())


def as_text(value: Any) -> str:
    return with_plain_newlines(as_string(value, "text")).strip()


def as_string(value: Any, role: str) -> str:
    text = value.decode() if isinstance(value, bytes) else _spelled(value, role)
    text.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes
    return text


def with_plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def as_id(value: Any, role: str) -> str:
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeError:
            value = value.hex()
    return normal_id(_spelled(value, role))


def _spelled(value: Any, role: str) -> str:
    """A value as a CSV would hold it. In a column with missing values, pandas stores 7 as 7.0."""
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, int | float | Decimal | UUID) and not isinstance(value, bool):
        return str(value)
    hint = ". Name a field inside it with a dot, as in author.id" if isinstance(value, dict) else ""
    if isinstance(value, list) and role == "text":
        hint = ". For lists of messages, give --messages-column"
    raise TypeError(f"a {type(value).__name__} where the {role} should be{hint}")


def person_of(user: str) -> str:
    """Spreadsheets drop leading zeros, so 007 and 7 are one person."""
    return user.lstrip("0") or "0" if user.isdecimal() else user


def as_label(value: Any) -> str:
    """One spelling for each class, whether a file holds true or TRUE, 1 or 1.0. Empty for no value."""
    label = as_id(str(value) if isinstance(value, bool) else value, "label")
    if _SPELLED_NUMBER.fullmatch(label):
        return f"{float(label.replace(',', '.')):.15g}"
    return "" if _NO_VALUE.fullmatch(label) else label


def read_labels(given: StrPath | Sequence[object]) -> tuple[str, ...]:
    """From a list, from names with commas between them, or from a file with one on each line."""
    names = given if isinstance(given, Sequence) and not isinstance(given, str) else _named(given)
    labels = tuple(filter(None, (str(name).strip() for name in names)))
    if len(labels) < 2:
        raise InputError("--labels needs two labels or more: A,B,… or a file with one on each line.")
    spellings: dict[str, str] = {}
    for label in labels:
        if not (spelling := as_label(label)):
            raise InputError(f"--labels holds {label!r}, which tables write for no value. Rename that class.")
        if spelling in spellings:
            raise InputError(f"--labels holds one class twice, as {spellings[spelling]!r} and {label!r}.")
        spellings[spelling] = label
    return labels


def _named(given: StrPath) -> list[Any]:
    listed = isinstance(given, str) and "," in given
    if listed and (len(str(given).encode()) > _LONGEST_PATH or not locate(given).is_file()):
        return str(given).split(",")
    if not (path := locate(given)).is_file():
        raise InputError(f"--labels takes A,B,… or a file of labels, and there is no file at {given}.")
    lines = [line for line in read_lines(path) if line.strip()]
    if not path.name.lower().endswith(".json"):
        return lines[0].split(",") if len(lines) == 1 else lines
    try:
        names = json.loads("".join(lines))
    except (ValueError, RecursionError):
        names = None
    if not isinstance(names, list):
        raise InputError(f"{path} is not a JSON array of labels.")
    return names
