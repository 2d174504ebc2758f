"""A stored value as text or as an id, the same whichever format it came in."""

import math
import re
import unicodedata
from decimal import Decimal
from typing import Any
from uuid import UUID

_VARIATION_SELECTORS = re.compile("[\ufe00-\ufe0f\U000e0100-\U000e01ef]")
_DOTTED_OR_DOTLESS_I = re.compile("[i\u0131]\u0307?")  # Turkish pairs its cases otherwise than English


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
