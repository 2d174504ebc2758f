"""Who one person is: one spelling for an id that tools respell, and the signs that a tool has spoiled ids."""

import ast
import base64
import re
from collections import defaultdict
from contextlib import suppress
from decimal import Decimal
from typing import Any

from dp_sweeps.data.cells import InputFile, Position, as_id, place_of
from dp_sweeps.spec.errors import InputError, flag

ROUNDED = (
    "an id that a spreadsheet or a floating-point column has rounded, as when a long integer becomes a float "
    "like 1.2E+18. That merges people, and parts them from their records under the integer. Export the ids "
    "again, as text or as integers"
)
_EXACT_FLOATS = 2**53
_SPREADSHEET_DIGITS = 15
_SCIENTIFIC_FROM = 10**11  # where a spreadsheet begins to show six digits and an exponent
_KEPT_AS_TEXT = re.compile(r"=\"(.*)\"|'(\d+)")  # how a spreadsheet is told not to read a number
_AS_BASE64 = re.compile(r"[\w+/-]{21}[AQgw]==", re.ASCII)
_UUID = re.compile(r"(?:urn:uuid:|uuid\('|0x|\\x|\{)?([\da-f]{8}(?:-?[\da-f]{4}){3}-?[\da-f]{12})(?:\}|'\))?")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}([,. '\u2019])\d{3}(?:\1\d{3})*|[1-9]\d?(?:,\d\d)+,\d{3}")
_WHOLE = re.compile(r"(-?\d+|-?[1-9]\d{0,2}(?:[,. '\u2019]\d{3})+)(?:\.0*|,0+)")
_SCIENTIFIC = re.compile(r"-?\d(?:[.,](\d+))?e\+?(\d{1,2})")
_NO_VALUE = re.compile(r"nan|null|none|n/?a|<na>|#n/a|#[a-z/0]+[!?]|\\n|[-?.]+")
_MOST_SPACES = 6
_MOST_SENTENCES = 0.1  # as a share of the ids. A few long ones may be titles or names.
_LONG_IDS_JUDGED = 64  # of each file
_LONG_IDS_NEEDED = 4  # that look rounded, before that is taken as evidence
_LONG_IDS_PAIRED = 4096  # that are remembered, to find their rounded twins


def as_user(value: Any) -> str:
    """Empty for no id. A `TypeError` says what is wrong with one, and does not quote it."""
    if isinstance(value, str):
        if value.isascii() and value.isalnum() and not value.startswith("0"):  # Most ids are this simple.
            return value.lower()
        value = _unwrapped(value.strip())
    elif isinstance(value, float) and abs(value) >= _EXACT_FLOATS:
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
    if text.isalnum():
        return text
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
        if abs(Decimal(digits)) >= _EXACT_FLOATS:
            raise TypeError(ROUNDED)
        return digits
    if scientific := _SCIENTIFIC.fullmatch(user):
        number = Decimal(user.replace(",", "."))
        exponent = int(scientific[2])
        # Java and Spark write no plus sign, and leave out only zeros.
        has_every_digit = len(scientific[1] or "") >= exponent or "+" not in user
        exact = has_every_digit and abs(number) < _EXACT_FLOATS
        # R writes an exact number with an exponent wherever that is shorter.
        shortened = not by_spreadsheet and len(user) <= exponent and abs(number) < _SCIENTIFIC_FROM
        if not (exact or shortened):
            raise TypeError(ROUNDED)
        return str(int(number)) if number == int(number) else user
    return user


class IdCheck:
    """Looks for ids that may be one person's in two spellings, or several people's. It keeps few of them."""

    def __init__(self) -> None:
        self._last = ""
        self._places: dict[str, str] = {}  # of the first id of each kind
        self._seen = self._sentences = 0
        self._long: dict[InputFile, dict[int, str]] = defaultdict(dict)
        self._by_head: dict[str, str] = {}  # a long id, by the digits that rounding keeps
        self._twins: dict[str, str] = {}  # the places of ids that may be another's, rounded
        self._dense = False  # whether ids lie so close that twins mean nothing

    def see(self, user: str, text: str, file: InputFile, position: Position) -> None:
        if user == self._last:
            return
        self._last = user
        self._seen += 1
        if _NO_VALUE.fullmatch(user):
            self._places.setdefault("no value", place_of(file, position))
        elif user.count(" ") > _MOST_SPACES:
            self._sentences += 1
            self._places.setdefault("sentence", place_of(file, position))
            if text.isascii() and 0 < len(text.split()) <= 2:
                self._places.setdefault("swapped", place_of(file, position))
        elif user.isdecimal() and _SPREADSHEET_DIGITS < len(user) < 40:
            self._see_long(user, file, position)

    def _see_long(self, user: str, file: InputFile, position: Position) -> None:
        long = self._long[file]
        if len(long) < _LONG_IDS_JUDGED:
            long.setdefault(int(user), place_of(file, position))
        head = user[:_SPREADSHEET_DIGITS]
        if len(self._by_head) < _LONG_IDS_PAIRED:
            self._by_head.setdefault(head, user)
        first = self._by_head.get(head, user)
        if first != user:
            if _may_be_rounded(int(first)) or _may_be_rounded(int(user)):
                self._twins.setdefault(head, place_of(file, position))
            else:
                self._dense = True

    def doubts(self) -> list[str]:
        """What looks wrong about the ids. If only some of the files have rounded long ids, it raises."""
        places = self._places
        doubts = []
        if "no value" in places:
            doubts.append(
                f"{places['no value']} has an id such as NULL or NaN, which tools write for no value. All "
                "its records count as one person's, and not as their authors'. Fill it in, or remove them."
            )
        if "swapped" in places or self._sentences > _MOST_SENTENCES * self._seen:
            place = places.get("swapped", places["sentence"])
            doubts.append(
                f"{place} has an id that reads like a text. Check {flag('user_column')}, and that every part "
                "of the file has its columns in the same order."
            )
        rounded = []
        exact = []
        for long in self._long.values():
            if intact := [place for number, place in long.items() if not _may_be_rounded(number)]:
                exact.append(intact[0])
            elif len(long) >= _LONG_IDS_NEEDED:
                rounded.append(next(iter(long.values())))
        if rounded and exact:
            raise InputError(f"{exact[0]} has a long id with all its digits, and {rounded[0]} has {ROUNDED}.")
        if len(self._twins) >= _LONG_IDS_NEEDED and not self._dense:  # as in exports that were joined
            rounded.append(next(iter(self._twins.values())))
        if rounded:
            doubts.append(f"To judge by the last digits of its file's long ids, {rounded[0]} has {ROUNDED}.")
        return doubts


def _may_be_rounded(number: int) -> bool:
    """Whether a spreadsheet, a cast from a float, or JavaScript's printing of one could have written it."""
    if not str(number)[_SPREADSHEET_DIGITS:].strip("0"):
        return True
    return number >= _EXACT_FLOATS and number in (int(float(number)), int(Decimal(repr(float(number)))))
