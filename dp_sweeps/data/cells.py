"""A file's rows, and their cells as text, ids or labels. The results are the same in every file format."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

from dp_sweeps.spec.errors import flag
from dp_sweeps.store.files import Location

_VARIATION_SELECTORS = re.compile("[\ufe00-\ufe0f\U000e0100-\U000e01ef]")
_DOTTED_OR_DOTLESS_I = re.compile("[i\u0131]\u0307?")  # Turkish pairs its cases otherwise than English
_SPELLED_NUMBER = re.compile(r"-?\d+([.,]0{1,2}|(\.\d+)?e[+-]\d\d)")
_NO_VALUE = re.compile(r"nan|null|#n/a|#[a-z/0]+[!?]")  # "none" and "NA" may well be classes
Position = int | str  # a line's or a row's number, or else its whole wording


@dataclass(frozen=True)
class InputFile:
    path: Location
    format: str


def place_of(file: InputFile, position: Position) -> str:
    noun = "row" if file.format in ("parquet", "arrow") else "line"
    return f"{file.path}, {position}," if isinstance(position, str) else f"{file.path}, {noun} {position},"


class Row(NamedTuple):
    """One row of a file, with the cells that a task asked for, as the file stores them."""

    cells: tuple[Any, ...]
    file: InputFile
    position: Position

    @property
    def place(self) -> str:
        """The file and the line, for an error message."""
        return place_of(self.file, self.position)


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


def as_string(value: Any, role: str) -> str:
    if isinstance(value, str) and value.isascii():
        return value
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
        hint = f". For lists of messages, give {flag('messages_column')}"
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


def class_numbers(labels: Sequence[str]) -> dict[str, int]:
    """Each class's number, under the spelling that `as_label` gives it."""
    return {as_label(label): number for number, label in enumerate(labels)}
