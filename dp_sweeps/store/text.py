"""Text files and delimited tables as people save them. No error here repeats a file's contents."""

import csv
import io
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa

from dp_sweeps.spec import InputError
from dp_sweeps.store.files import Location, opened

MAX_RECORD_CHARS = 4_000_000
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_SEPARATORS = ",;\t|"
_READ_BYTES = 1 << 20  # on S3, each read is a request
_HEADER_WITHIN = 50  # lines
Row = tuple[int, list[str]]  # the number of its first line, and one cell for each column


def column_key(name: str) -> str:
    """A column's name without the differences that do not count: case, spaces, `-` and `_`."""
    return re.sub(r"[\s_-]+", "_", name.lstrip("\ufeff").strip().casefold())


def too_long(place: str) -> InputError:
    return InputError(f"{place} is longer than the limit of {MAX_RECORD_CHARS:,} characters for one record.")


@contextmanager
def opened_text(path: Location) -> Iterator[io.TextIOWrapper]:
    """A UTF-8 file, decompressed if its name ends in .gz, .bz2, .zst or .lz4."""
    compression = COMPRESSIONS.get(Path(path.name).suffix.lower())
    try:
        stream = pa.input_stream(opened(path), compression, _READ_BYTES)
        with io.TextIOWrapper(stream, encoding="utf-8-sig") as text:
            yield text
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except ConnectionError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error}") from None


def read_lines(path: Location) -> Generator[str, None, None]:
    with opened_text(path) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARS + 2), ""), 1):
            if len(line) > MAX_RECORD_CHARS + 1:
                raise too_long(f"{path}, line {number},")
            if "\0" in line:
                raise InputError(
                    f"{path}, line {number}, holds a NUL byte. Remove it or, if the file is UTF-16, "
                    "save it as UTF-8."
                )
            yield line


@dataclass(frozen=True)
class Table:
    columns: list[str]  # as `column_key` spells them
    separator: str
    rows: Iterator[Row]
    header_line: int
    titles: list[list[str]]  # the cells of each line above the header that is not blank
    spaced: bool  # whether the header has a space after a separator


def read_table(
    path: Location, is_header: Callable[[list[str]], bool], keep_spaces: bool = False
) -> Table | None:
    """The table under the first line whose cells satisfy `is_header`, or `None` if there is no such line.

    That line also settles the separator. Titles above it and blank rows below it are skipped. Spaces after a
    separator are skipped too, unless `keep_spaces` is set and the header has none there.
    """
    csv.field_size_limit(MAX_RECORD_CHARS)
    lines = read_lines(path)
    head = list(islice(lines, _HEADER_WITHIN))
    for number, line in enumerate(head, 1):
        splits = {s: _cells(line, s) for s in _SEPARATORS}
        if fitting := [s for s in splits if is_header(splits[s])]:
            # A lone column fits every separator; the file's ending then decides.
            usual = "\t" if ".tsv" in path.name.lower() else ","
            separator = max(fitting, key=lambda s: (len(splits[s]), s == usual))
            spaced = f"{separator} " in line
            padded = spaced or not keep_spaces
            rows = _rows(path, chain(head[number:], lines), number, separator, len(splits[separator]), padded)
            above = [_cells(title, separator) for title in head[: number - 1]]
            return Table(splits[separator], separator, rows, number, list(filter(any, above)), spaced)
    return None


def _cells(line: str, separator: str) -> list[str]:
    reader = csv.reader([line.rstrip("\n")], delimiter=separator, skipinitialspace=True)
    return [column_key(cell) for cell in next(reader)]


def _rows(
    path: Location, lines: Iterator[str], header_line: int, separator: str, width: int, padded: bool
) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=padded, strict=True)
    number = header_line + 1
    try:
        for cells in reader:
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
