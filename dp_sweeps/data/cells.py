"""A file's rows, and their cells as text, ids or labels. The results are the same in every file format."""

import ast
import base64
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np

from dp_sweeps.spec import flag
from dp_sweeps.store.files import Location

_VARIATION_SELECTORS = re.compile("[\ufe00-\ufe0f\U000e0100-\U000e01ef]")
_DOTTED_OR_DOTLESS_I = re.compile("[i\u0131]\u0307?")  # Turkish pairs its cases otherwise than English
_SPELLED_NUMBER = re.compile(r"-?\d+([.,]0{1,2}|(\.\d+)?e[+-]\d\d)")
_NO_VALUE = re.compile(r"nan|null|#n/a|#[a-z/0]+[!?]")  # "none" and "NA" may well be classes
TEXT_FORMATS = ("text", "csv", "jsonl")
Position = int | str  # a line's or a row's number, or else its whole wording

ROUNDED = (
    "an id that a spreadsheet or a floating-point column has rounded, as when a long integer becomes a float "
    "like 1.2E+18. That merges people, and parts them from their records under the integer. Export the ids "
    "again, as text or as integers"
)
EXACT_FLOATS = 2**53
_SCIENTIFIC_FROM = 10**11  # where a spreadsheet begins to show six digits and an exponent
_KEPT_AS_TEXT = re.compile(r"=\"(.*)\"|'(\d+)")  # how a spreadsheet is told not to read a number
_AS_BASE64 = re.compile(r"[\w+/-]{21}[AQgw]==", re.ASCII)
_UUID = re.compile(r"(?:urn:uuid:|uuid\('|0x|\\x|\{)?([\da-f]{8}(?:-?[\da-f]{4}){3}-?[\da-f]{12})(?:\}|'\))?")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}([,. '\u2019])\d{3}(?:\1\d{3})*|[1-9]\d?(?:,\d\d)+,\d{3}")
_WHOLE = re.compile(r"(-?\d+|-?[1-9]\d{0,2}(?:[,. '\u2019]\d{3})+)(?:\.0*|,0+)")
_SCIENTIFIC = re.compile(r"-?\d(?:[.,](\d+))?e\+?(\d{1,2})")


@dataclass(frozen=True)
class InputFile:
    path: Location
    format: str
    encoding: str = "utf-8"
    records: Any = field(default=None, repr=False, compare=False)  # if they are in memory, and not at `path`

    def place(self, position: Position) -> str:
        """The file and the line, for an error message."""
        noun = "line" if self.format in TEXT_FORMATS else "row"
        return (
            f"{self.path}, {position}," if isinstance(position, str) else f"{self.path}, {noun} {position},"
        )


class Row(NamedTuple):
    """One row of a file, with the cells that a task asked for, as the file stores them."""

    cells: tuple[Any, ...]
    file: InputFile
    position: Position
    column: str = "text"  # the first cell's
    beside: Mapping[str, Any] = {}  # the other cells that a format of chats or instructions may have
    warn: Callable[[str], None] = lambda warning: None  # The operator sees each warning once.

    @property
    def place(self) -> str:
        return self.file.place(self.position)


class Coded(str):
    """A class's number, in a column for which `datasets` stored the names of the classes."""

    names: Sequence[str]


class Example(NamedTuple):
    """What a task makes of a row."""

    text: str  # All of the row's words, by which the ledger recognises it. It is empty if the row has none.
    target: str | float | None = None  # a class's name, or a number
    content: Any = None  # what the task's encoder is given, if that is more than the text

    @property
    def has_target(self) -> bool:
        """Whether there is something to predict. Targets for each token lie in the content."""
        return self.target not in (None, "") or self.content is not None

    @property
    def to_encode(self) -> Any:
        return self.text if self.content is None else self.content


def normal_id(user: str) -> str:
    """One spelling for ids that look alike. Merging two people is safe; splitting one is not."""
    if not user.isascii():
        user = "".join(c for c in unicodedata.normalize("NFKD", user) if unicodedata.category(c) != "Cf")
        user = _DOTTED_OR_DOTLESS_I.sub("i", _VARIATION_SELECTORS.sub("", user.casefold()))
    return " ".join(unicodedata.normalize("NFC", user.casefold()).split())


def as_text(value: Any) -> str:
    return with_plain_newlines(as_string(value, "text")).strip()


def plain_text(row: Row) -> Example:
    return Example(as_text(row.cells[0]))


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
    value = float(value) if isinstance(value, np.floating) else value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, int | float | Decimal | UUID) and not isinstance(value, bool):
        return str(value)
    hint = ". Name a field inside it with a dot, as in author.id" if isinstance(value, dict) else ""
    if isinstance(value, list) and role == "text":
        hint = f". For lists of messages, give {flag('messages_column')}"
    raise TypeError(f"a {type(value).__name__} where the {role} should be{hint}")


def person_of(user: str) -> str:
    """Spreadsheets drop leading zeros, so 007 and 7 are one person."""
    return user.lstrip("0") or "0" if user.isdecimal() else user


def as_label(value: Any, classes: Collection[str] = ()) -> str:
    """One spelling for each class, whether a file holds true or TRUE, 1 or 1.0. Empty for no value.

    Among known `classes`, a `Coded` one goes by its name, unless they are numbers and lack some of the names.
    """
    if isinstance(value, Coded):
        by_number = all(map(str.isdecimal, classes)) and any(name not in classes for name in value.names)
        return value if by_number else as_label(value.names[int(value)])
    label = as_id(str(value) if isinstance(value, bool) else value, "label")
    if _SPELLED_NUMBER.fullmatch(label):
        return f"{float(label.replace(',', '.')):.15g}"
    return "" if _NO_VALUE.fullmatch(label) else label


def class_numbers(labels: Sequence[str]) -> dict[str, int]:
    """Each class's number, under the spelling that `as_label` gives it."""
    return {as_label(label): number for number, label in enumerate(labels)}


def as_user(value: Any) -> str:
    """Empty for no id. A `TypeError` says what is wrong with one, and does not quote it."""
    if isinstance(value, str):
        if value.isascii() and value.isalnum() and not value.startswith("0"):  # Most ids are this simple.
            return value.lower()
        value = _unwrapped(value.strip())
    elif isinstance(value, float | np.floating) and math.fabs(value) >= 2 / np.finfo(type(value)).eps:
        raise TypeError(ROUNDED)
    elif isinstance(value, Decimal) and value == value.to_integral_value():
        value = int(value)
    if isinstance(value, bytes) and len(value) == 16 and not _is_text(value):
        return value.hex()
    user = as_id(value, "user id")
    if user.isalnum() and not user.startswith("0x"):
        return user
    if uuid := _UUID.fullmatch(user):
        return uuid[1].replace("-", "")
    return _whole_number(user, by_spreadsheet="E" in str(value))


def _unwrapped(text: str) -> str | bytes:
    """What a CSV's cell stands for. pandas writes bytes as Python does, and databases write base64."""
    if kept := _KEPT_AS_TEXT.fullmatch(text):
        return kept[1] or kept[2] or ""
    if _AS_BASE64.fullmatch(text):
        return base64.urlsafe_b64decode(text)
    if text.startswith(("b'", 'b"')) and text.count(text[1]) - text.count(f"\\{text[1]}") <= 2:
        with suppress(SyntaxError, ValueError):
            content = ast.literal_eval(text)
            if isinstance(content, bytes):
                return content
    return text


def _is_text(content: bytes) -> bool:
    text = content.decode(errors="replace")
    return text.isprintable() and "\ufffd" not in text


def _whole_number(user: str, by_spreadsheet: bool) -> str:
    """7.0, 1,234 and R's 1e+05 as plain digits. Any other id is returned as it is."""
    if user.startswith("+"):  # A spreadsheet drops it from a telephone number.
        bare = user[1:].removesuffix(".0")
        return bare if bare.isdecimal() else user
    if re.fullmatch(r"-?[1-9]\d{0,2}\.000", user):
        raise TypeError("an id like 7.000, which may be 7 or 7000. Export the ids as plain digits")
    if _GROUPED.fullmatch(user):
        return re.sub(r"[^\d-]", "", user)
    if whole := _WHOLE.fullmatch(user):
        digits = re.sub(r"[^\d-]", "", whole[1])
        if abs(Decimal(digits)) >= EXACT_FLOATS:
            raise TypeError(ROUNDED)
        return digits
    if scientific := _SCIENTIFIC.fullmatch(user):
        number = Decimal(user.replace(",", "."))
        exponent = int(scientific[2])
        # Java and Spark write no plus sign, and leave out only zeros.
        has_every_digit = len(scientific[1] or "") >= exponent or "+" not in user
        exact = has_every_digit and abs(number) < EXACT_FLOATS
        # R writes an exact number with an exponent wherever that is shorter.
        shortened = not by_spreadsheet and len(user) <= exponent and abs(number) < _SCIENTIFIC_FROM
        if not (exact or shortened):
            raise TypeError(ROUNDED)
        return str(int(number)) if number == int(number) else user
    return user
