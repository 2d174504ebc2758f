"""Text files, delimited tables and workbooks as people save them. No error here repeats a file's contents."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook

from dp_sweeps.spec import InputError, flag
from dp_sweeps.store.files import Location, opened

MAX_RECORD_CHARS = 4_000_000
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_SEPARATORS = ",;\t|"
_READ_BYTES = 1 << 20  # on S3, each read is a request
_HEADER_WITHIN = 50  # lines
IsHeader = Callable[[list[str]], bool]  # It is given a line's cells, as `column_key` spells them.
Row = tuple[int, list[str]]  # the number of its first line, and one cell for each column


@lru_cache(1024)
def column_key(name: str) -> str:
    """A column's name without the differences that do not count: case, spaces, `-` and `_`."""
    return re.sub(r"[\s_-]+", "_", name.lstrip("\ufeff").strip().casefold())


def too_long(place: str) -> InputError:
    return InputError(f"{place} is longer than the limit of {MAX_RECORD_CHARS:,} characters for one record.")


def read_lines(path: Location, encoding: str | None = None, longest: int = MAX_RECORD_CHARS) -> Iterator[str]:
    """A file's lines with their own endings. It may be compressed.

    A caller that offers no choice of `encoding` gives none, and gets UTF-8.
    """
    compression = COMPRESSIONS.get(Path(path.name).suffix.lower())
    other = f", or name its encoding, as in {flag('encoding', 'cp1252')} or utf-16" if encoding else ""
    remedy = f"Save it as UTF-8{other}."
    number = 0
    try:
        stream = pa.input_stream(opened(path), compression, _READ_BYTES)
        with io.TextIOWrapper(stream, encoding or "utf-8", newline="") as text:
            for number, line in enumerate(iter(lambda: text.readline(longest + 3), ""), 1):
                if len(line.rstrip("\r\n")) > longest:
                    raise too_long(f"{path}, line {number},")
                if "\0" in line:
                    raise InputError(f"{path}, line {number}, holds a NUL byte. Remove it. Or else: {remedy}")
                yield line.removeprefix("\ufeff") if number == 1 else line
    except UnicodeError as error:  # Text is decoded in blocks, so the fault may lie some lines ahead.
        if isinstance(error, UnicodeDecodeError):
            number += len(error.object[: error.start + 1].splitlines())
        problem = f"{path}, line {number or 1}, is not {(encoding or 'utf-8').upper()} text."
        raise InputError(f"{problem} {remedy}") from None
    except LookupError:
        raise InputError(f"{flag('encoding')} is none that Python knows, such as cp1252.") from None
    except ConnectionError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error}") from None


@dataclass(frozen=True)
class Table:
    columns: list[str]  # as `column_key` spells them
    separator: str
    rows: Iterator[Row]
    header_line: int
    titles: list[list[str]]  # the cells of each line above the header that is not blank
    spaced: bool = False  # whether the header has a space after a separator
    sheet: int = 0  # its number in a workbook, since its name might be a person's

    def position(self, number: int) -> int | str:
        return f"sheet {self.sheet}, row {number}" if self.sheet else number


def read_table(
    path: Location, is_header: IsHeader, keep_spaces: bool = False, encoding: str | None = None
) -> Table | None:
    """The table under the first line whose cells satisfy `is_header`, or `None` if there is no such line.

    That line also settles the separator. Titles above it and blank rows below it are skipped. Spaces after a
    separator are skipped too, unless `keep_spaces` is set and the header has none there.
    """
    csv.field_size_limit(MAX_RECORD_CHARS)
    lines = read_lines(path, encoding)
    head = list(islice(lines, _HEADER_WITHIN))
    for number, line in enumerate(head, 1):
        splits = {s: _cells(line, s) for s in _SEPARATORS}
        if fitting := [s for s in splits if is_header(splits[s])]:
            # A lone column fits every separator; the file's ending then decides.
            usual = "\t" if ".tsv" in path.name.lower() else ","
            separator = max(fitting, key=lambda s: (len(splits[s]), s == usual))
            spaced = f"{separator} " in line
            rows = _rows(path, chain(head[number - 1 :], lines), number, separator, spaced or not keep_spaces)
            above = [_cells(title, separator) for title in head[: number - 1]]
            return Table(splits[separator], separator, rows, number, list(filter(any, above)), spaced)
    return None


def read_sheets(path: Location, is_header: IsHeader) -> Iterator[Table | None]:
    """As `read_table`, for each sheet of a workbook."""
    try:
        with path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        for sheet, name in enumerate(book.sheet_names, 1):
            rows = [list(map(_as_written, row)) for row in book.get_sheet_by_name(name).to_python(False)]
            head = [list(map(column_key, row)) for row in rows[:_HEADER_WITHIN]]
            at = next((number for number, cells in enumerate(head, 1) if is_header(cells)), 0)
            below = (each for each in enumerate(rows[at:], at + 1) if "".join(each[1]).strip())
            titles = list(filter(any, head[: at - 1]))
            yield Table(head[at - 1], "\t", below, at, titles, sheet=sheet) if at else None
    except CalamineError as error:
        raise InputError(f"Cannot read {path} as a workbook ({type(error).__name__}).") from None


def _as_written(cell: object) -> str:
    """A workbook stores each number as a float. One that may have lost digits keeps a float's spelling."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53 else cell)


def _cells(line: str, separator: str) -> list[str]:
    reader = csv.reader([line.rstrip("\r\n")], delimiter=separator, skipinitialspace=True)
    return [column_key(cell) for cell in next(reader)]


def _rows(
    path: Location, lines: Iterator[str], header_line: int, separator: str, padded: bool
) -> Iterator[Row]:
    """The first of the `lines` is the header."""
    header = next(lines)
    width = len(_cells(header, separator))
    latest = ""

    def with_plain_endings() -> Iterator[str]:
        nonlocal latest
        for latest in lines:
            yield latest.rstrip("\r\n") + "\n"

    reader = csv.reader(with_plain_endings(), delimiter=separator, skipinitialspace=padded, strict=True)
    number = header_line + 1
    try:
        for cells in reader:
            if latest.endswith("\r") and not header.endswith("\r"):  # pandas leaves it unquoted in a text.
                raise InputError(
                    f"{path}, line {number}, has a carriage return outside quotes, which splits its row. "
                    "Put quotes around that text, as `to_csv(quoting=csv.QUOTE_ALL)` does."
                )
            if "".join(cells[width:]).strip():
                raise InputError(
                    f"{path}, line {number}, has {len(cells)} cells, but the header has {width}. "
                    f"Put quotes around text that holds {separator!r}. If another export begins there, give "
                    "it as a file of its own."
                )
            if not padded and any(re.match(' +"', cell) for cell in cells):  # It may hide a line break.
                raise InputError(
                    f"{path}, line {number}, has a space before a quote, so its cells can be read in two "
                    "ways. Remove the space, or save the table as JSON Lines."
                )
            if "".join(cells).strip():
                yield number, cells[:width] + [""] * (width - len(cells))
            number = header_line + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(f"{path}, line {number}, has an unclosed quote or") from None
        raise InputError(
            f'{path}, line {number}, has a quote out of place. Inside a quoted cell, write " as "".'
        ) from None
