"""Signs that text is not whose it seems: misread rows of a table, spoiled ids, and repeated records."""

import re
import zlib
from collections import Counter, defaultdict
from decimal import Decimal

from dp_sweeps.data.cells import EXACT_FLOATS, ROUNDED, InputFile, Position
from dp_sweeps.spec import InputError, flag
from dp_sweeps.store.text import Table, column_key

# Rows
_USUAL_NAMES = {
    "text", "body", "message", "content", "comment", "msg", "post", "review", "tweet", "note",
    "author", "author_id", "user", "user_id", "username", "id", "uid", "sender", "customer", "customer_id",
}  # fmt: skip
_LONGEST_NAME = 80
_LINES_NAMED = 3
_MOST_KEPT = 1000  # forms of ids, and records of several lines that may be rows
_LINES_JUDGED = 50  # of one record
_MOST_LINES = 0.75  # as a share of a record's
_SEVERAL_LINES = 4  # So many lines that look like rows are no accident.
_STOCK_WORD = 3  # A key that so many records hold, and no row has, is a word such as "Thanks".
_UNIQUE_ID = re.compile(r"\S+@\S+|\{?[\da-fA-F-]{32,}\}?")  # an e-mail address, a UUID or a hash
_UNIQUE_FORM = "unique"
_AMOUNT = re.compile(r"(?<![\w,.-])\d{1,3}(?:,\d{3})+(?![\w-]|,\S)")  # as in 12,000
# Ids
_NO_VALUE = re.compile(r"nan|null|none|n/?a|<na>|#n/a|#[a-z/0]+[!?]|\\n|[-?.]+")
_MOST_SPACES = 6
_MOST_SENTENCES = 0.1  # as a share of the ids. A few long ones may be titles or names.
_LONG_IDS_JUDGED = 64  # of each file
_LONG_IDS_NEEDED = 4  # that look rounded, before that is taken as evidence
_LONG_IDS_PAIRED = 4096  # that are remembered, to find their rounded twins
_SPREADSHEET_DIGITS = 15
# Repeats
_MOST_SAMPLED = 50_000
_LEAST_SAMPLED = 5  # of a file's records, unless all are
_LEAST_CHARS = 20  # Many people write the same short text, so in one file those do not count.
_MUCH = 1 / 3


def _name(cell: str) -> str:
    """After a joined file's byte-order mark, quotes are read as text."""
    return column_key(cell.strip('\ufeff" '))


def _form(cell: str) -> str:
    """What kind of value a cell holds: `user-17` and `admin-3` both have the form `a-9`."""

    def kind(word: re.Match[str]) -> str:
        return "9" if word[0].isdigit() else "a" if word[0].isalpha() else "x"

    value = cell.strip()[:_LONGEST_NAME]
    return _UNIQUE_FORM if _UNIQUE_ID.fullmatch(value) else re.sub(r"[^\W_]+", kind, value)


class RowCheck:
    """Watches a table's rows for signs that one person's text is being read as another's."""

    def __init__(self, file: InputFile, table: Table, text_at: int, user_at: int) -> None:
        """`user_at` is `text_at` where there is no user column."""
        self.place = lambda number: file.place(table.position(number))
        self._table = table
        self._text_at = text_at
        self._user_at = user_at
        self._names = set(table.columns) - {""}
        self._known = self._names | _USUAL_NAMES
        words = {word for name in self._known for word in name.split("_") if len(word) > 2 or word == name}
        self._hint = re.compile("|".join(map(re.escape, words | {table.columns[text_at].split("_")[0]})))
        # The column by whose values a row is recognised: the user's, or else any other than the text's.
        others = [place for place, name in enumerate(table.columns) if name and place != text_at]
        self._key_at = user_at if user_at != text_at else next(iter(others), None)
        self._forms: set[str] = set()  # of that column's values
        self._keys: set[str] = set()  # that column's values, in the rows that are `_suspects`
        # In prose a space follows a comma, and between cells none does unless the header has one.
        self._between_cells = re.compile(re.escape(table.separator) + ("" if table.spaced else r"\S"))
        self._rows = self._multi_line = 0
        self._suspects: dict[int, list[str | None]] = {}  # by line number: each line's key
        self._is_first = True
        self._values: set[tuple[int, str]] = set()  # names that are also data, as a `type` of "text" is

    def is_header(self, number: int, cells: list[str]) -> bool:
        """Whether the header comes again, where files were joined. One with other columns is refused."""
        is_first = self._is_first
        self._is_first = False
        if not is_first and (len(cells[self._text_at]) > _LONGEST_NAME or not self._may_be_header(cells)):
            return False
        keys = [_name(cell) for cell in cells]
        if keys == self._table.columns:
            return True
        named = {(place, key) for place, key in enumerate(keys) if key in self._names}
        found = {key for _, key in named}
        filled = list(filter(None, cells))
        if len(filled) == 1:  # It may have another separator.
            found = set(map(_name, re.split(r"[,;\t|]", filled[0])))
        taken = {keys[self._text_at], keys[self._user_at]}
        new = set() if is_first else {key for _, key in named - self._values}
        self._values |= named
        if len(new) >= 2 or len(taken & self._known) == 2 or (len(self._names) > 1 and found >= self._names):
            raise InputError(
                f"{self.place(number)} is a second header, with other columns or in another order, "
                "so ids and texts could change places below it. Give each export as a file of its own."
            )
        return False

    def _may_be_header(self, cells: list[str]) -> bool:
        """A quick test, which most rows fail."""
        return any(self._hint.search(cell.casefold()) for cell in cells if len(cell) <= _LONGEST_NAME)

    def see_quotes(self, number: int, cells: list[str]) -> None:
        """A quote that opens one text, and one that ends a later text, make one cell of the rows between."""
        self._rows += 1
        sampled = self._rows <= _MOST_KEPT or self._rows % 64 == 0
        if self._key_at is not None and sampled and len(self._forms) < _MOST_KEPT:
            self._forms.add(_form(cells[self._key_at]))
        if not any("\n" in cell for cell in cells):
            return
        if self._table.separator == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
            raise InputError(
                f"{self.place(number)} has quotes around both tabs and line breaks, which may be "
                "several people's rows. Double any quote that is part of the text, or save the table as CSV."
            )
        self._multi_line += 1
        row = self._table.separator.join(_AMOUNT.sub("0", cell) for cell in cells)
        lines = list(filter(str.strip, row.split("\n")))[:_LINES_JUDGED]
        if self._key_at is None or not any(map(self._between_cells.search, lines[1:])):
            return
        keys = [self._key_of(line) for line in lines]
        if self._are_rows(keys) and len(self._suspects) < _MOST_KEPT:
            self._suspects[number] = keys
            self._keys.add(cells[self._key_at].strip()[:_LONGEST_NAME])

    def _key_of(self, line: str) -> str | None:
        """The key that this line would have as a row, or `None` if it could not be one."""
        cells = line.split(self._table.separator)
        width = len(self._table.columns)
        if self._key_at is None or len(cells) < len(self._names):
            return None
        # The text may hold separators, so columns after it are counted from the end.
        surplus = max(len(cells) - width, 0) if self._key_at > self._text_at else 0
        key = "".join(cells[self._key_at + surplus : self._key_at + surplus + 1])
        is_prose = key.startswith(" ") and not self._table.spaced  # There, a space follows a comma.
        return None if is_prose or not key else key.strip()[:_LONGEST_NAME]

    @staticmethod
    def _are_rows(keys: list[str | None]) -> bool:
        return sum(key is not None for key in keys) >= _MOST_LINES * len(keys)

    def doubts(self) -> list[str]:
        """In a file whose texts often have several lines, one or two lines can look like rows by chance."""
        held_by = Counter(key for keys in self._suspects.values() for key in set(keys))

        def form_as_key(key: str | None) -> str | None:
            if key is None or _form(key) not in self._forms:
                return None
            is_stock = key.isalpha() and held_by[key] >= _STOCK_WORD and key not in self._keys
            return None if is_stock else _form(key)

        judged = {number: list(map(form_as_key, keys)) for number, keys in self._suspects.items()}
        suspects = {number: forms for number, forms in judged.items() if self._are_rows(forms)}
        are_usual = 2 * len(suspects) < self._multi_line
        numbers = [
            number
            for number, forms in suspects.items()
            if len(forms) >= _SEVERAL_LINES or forms.count(_UNIQUE_FORM) > 1 or not are_usual
        ]
        if not numbers:
            return []
        first, *others = numbers[: _LINES_NAMED + 1]
        also = f" (see also line {', '.join(map(str, others))})" if others else ""
        return [
            f"{self.place(first)} has quotes around lines that look like rows{also}. If a stray "
            "quote began them, other people's text now counts as this record's. Write a quote that is part "
            'of a text as "", inside quotes.'
        ]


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
            self._places.setdefault("no value", file.place(position))
        elif user.count(" ") > _MOST_SPACES:
            self._sentences += 1
            self._places.setdefault("sentence", file.place(position))
            if text.isascii() and 0 < len(text.split()) <= 2:
                self._places.setdefault("swapped", file.place(position))
        elif user.isdecimal() and _SPREADSHEET_DIGITS < len(user) < 40:
            self._see_long(user, file, position)

    def _see_long(self, user: str, file: InputFile, position: Position) -> None:
        long = self._long[file]
        if len(long) < _LONG_IDS_JUDGED:
            long.setdefault(int(user), file.place(position))
        head = user[:_SPREADSHEET_DIGITS]
        if len(self._by_head) < _LONG_IDS_PAIRED:
            self._by_head.setdefault(head, user)
        first = self._by_head.get(head, user)
        if first != user:
            if _may_be_rounded(int(first)) or _may_be_rounded(int(user)):
                self._twins.setdefault(head, file.place(position))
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
    return number >= EXACT_FLOATS and number in (int(float(number)), int(Decimal(repr(float(number)))))


class RepeatCheck:
    """Finds a file that was given twice, in any format or in part, from a sample of its records.

    A record is sampled if its hash is below a limit that falls, so either all its copies are or none is.
    """

    def __init__(self) -> None:
        self._limit = 2**32
        self._files: list[InputFile] = []
        self._copies: dict[tuple[int, int, int, str | None], int] = {}  # by hash, length, file and user

    def see(self, text: str, user: str | None, file: InputFile) -> None:
        if not self._files or file is not self._files[-1]:
            self._files.append(file)
        hashed = zlib.crc32(text.encode())
        if hashed < self._limit:
            key = (hashed, len(text), len(self._files) - 1, user)
            self._copies[key] = self._copies.get(key, 0) + 1
            if len(self._copies) > _MOST_SAMPLED:
                self._limit //= 2
                self._copies = {key: n for key, n in self._copies.items() if key[0] < self._limit}

    def found(self, within_a_file: bool) -> tuple[str, bool] | None:
        """What is repeated, and whether the copies count as other individuals than the originals do."""
        first: dict[tuple[int, int], int] = {}  # the first file that has each text
        chars: Counter[int] = Counter()
        sampled: Counter[int] = Counter()
        repeated: Counter[tuple[bool, int, int]] = Counter()  # characters, by `by_others` and the two files
        for (hashed, length, later, user), copies in self._copies.items():
            chars[later] += length * copies
            sampled[later] += 1
            earlier = first.setdefault((hashed, length), later)
            if earlier != later and (user is None or (hashed, length, earlier, user) in self._copies):
                repeated[user is None, earlier, later] += length * copies
            elif length >= _LEAST_CHARS and earlier != later:
                repeated[True, earlier, later] += length * copies
            elif length >= _LEAST_CHARS and within_a_file:
                repeated[True, later, later] += length * (copies - 1)
        for (by_others, *pair), size in sorted(repeated.items(), reverse=True):
            judged = [file for file in pair if sampled[file] >= _LEAST_SAMPLED or self._limit == 2**32]
            if any(size >= _MUCH * chars[file] for file in judged):
                one, other = (self._files[file].path for file in pair)
                whose = "its own records" if one is other else f"the records of {one}"
                return f"{other} repeats many of {whose}, as if a file were given twice", by_others
        return None
