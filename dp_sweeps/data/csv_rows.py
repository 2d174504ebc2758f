"""Rows of a table that are not what they seem: another export's header, or several rows inside quotes."""

import re
from collections import Counter

from dp_sweeps.spec.errors import InputError
from dp_sweeps.store.files import Location
from dp_sweeps.store.text import Table, column_key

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
    """Watches a CSV file's rows for signs that one person's text is being read as another's."""

    def __init__(self, path: Location, table: Table, text_at: int, user_at: int, sensitive: bool) -> None:
        """`user_at` is `text_at` where there is no user column."""
        self._path = path
        self._table = table
        self._sensitive = sensitive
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
                f"{self._path}, line {number}, is a second header, with other columns or in another order, "
                "so ids and texts could change places below it. Give each export as a file of its own."
            )
        return False

    def _may_be_header(self, cells: list[str]) -> bool:
        """A quick test, which most rows fail."""
        return any(self._hint.search(cell.casefold()) for cell in cells if len(cell) <= _LONGEST_NAME)

    def see_quotes(self, number: int, cells: list[str]) -> None:
        """A quote that opens one text, and one that ends a later text, make one cell of the rows between."""
        if not self._sensitive:
            return
        self._rows += 1
        sampled = self._rows <= _MOST_KEPT or self._rows % 64 == 0
        if self._key_at is not None and sampled and len(self._forms) < _MOST_KEPT:
            self._forms.add(_form(cells[self._key_at]))
        if not any("\n" in cell for cell in cells):
            return
        if self._table.separator == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
            raise InputError(
                f"{self._path}, line {number}, has quotes around both tabs and line breaks, which may be "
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
            f"{self._path}, line {first}, has quotes around lines that look like rows{also}. If a stray "
            "quote began them, other people's text now counts as this record's. Write a quote that is part "
            'of a text as "", inside quotes.'
        ]
