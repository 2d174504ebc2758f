"""One streaming reader for each format. No error here repeats the contents of a sensitive file."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dp_sweeps.data.csv_rows import RowCheck
from dp_sweeps.data.ids import ROUNDED
from dp_sweeps.data.inputs import Position
from dp_sweeps.spec.errors import InputError, suggestion
from dp_sweeps.store.files import Location, opened
from dp_sweeps.store.text import (
    MAX_RECORD_CHARS,
    column_key,
    first_line,
    opened_text,
    read_lines,
    read_table,
    too_long,
)

Rows = Iterator[tuple[Position, Any, Any, Any]]  # with the text, user and other cell, as stored
_ABSENT = object()
_FIELD_WITHIN = 1000  # JSON objects
_ROWS_AT_ONCE = 256
_USER_NAME = re.compile(
    r"([a-z]{1,20}[_.]?)?(id|author|user|customer|client|patient|person|sender|speaker|member|account|owner"
    r"|employee|student|agent|name|e_?mail|from|source)([_.]?(id|name|number|no))?|u"
)
_EXACT_UP_TO = {pa.float16(): 2**11, pa.float32(): 2**24}  # whole numbers
_DECODER = json.JSONDecoder(strict=False)
_GAP = re.compile(r"[\s\ufeff]*")
_FORMS = "Give JSON Lines, with one object on each line, or one array of objects."


class NoColumn(InputError):
    """A file lacks a column that was asked for."""


@dataclass(frozen=True)
class Reading:
    """What to take from each file."""

    public: bool
    text_column: str | None = None
    user_column: str | None = None
    record: str = "line"
    warnings: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # about who wrote which text
    user_option: str = "--user-column"  # what the second column is called on the command line
    text_option: str = "--text-column"
    other_column: str | None = None  # of labels or completions
    other_option: str = "--label-column"

    @property
    def chats(self) -> bool:
        return self.text_option != "--text-column"

    @property
    def columns(self) -> list[str]:
        """The text's, the user's and the other. The text's stands in for one that is not asked for."""
        text = self.text_column or "text"
        return [text, self.user_column or text, self.other_column or text]

    def option_for(self, column: str) -> str:
        options = {self.user_column: self.user_option, self.other_column: self.other_option}
        return options.get(column, self.text_option)


def read_text(path: Location, reading: Reading) -> Rows:
    if reading.chats or reading.other_column:
        raise InputError(
            f"{path} is plain text, so it has no column {reading.columns[2]!r}. "
            "Give JSON Lines, CSV or Parquet, with --format if the file's name does not tell."
        )
    if reading.user_column:
        raise InputError(
            f"{path} is plain text, so it has no column {reading.user_column!r}. "
            "With one file for each person, give `--record file` and no --user-column."
        )
    lines: list[str] = []
    start = size = 0
    for number, line in enumerate(read_lines(path), 1):
        if reading.record == "line" or (reading.record == "paragraph" and line.isspace()):
            text = line if reading.record == "line" else "".join(lines)
            if text.strip():
                yield start or number, text, None, None
            lines, start, size = [], 0, 0
            continue
        lines.append(line)
        start, size = start or number, size + len(line)
        if size > MAX_RECORD_CHARS + 1:
            raise too_long(f"The {reading.record} that starts at {path}, line {start},")
    if lines:
        yield start, "".join(lines), None, None


def read_csv(path: Location, reading: Reading) -> Rows:
    keys = [column_key(name) for name in reading.columns]
    table = read_table(path, lambda cells: all(key in cells for key in keys), keep_spaces=reading.chats)
    if table is None:
        if not first_line(path):
            return
        nearest = read_table(path, lambda cells: keys[0] in cells) or read_table(path, any)
        names = nearest.columns if nearest else []
        absent = next((name for name in reading.columns if column_key(name) not in names), keys[0])
        raise _no_column(path, absent, names, reading, reading.public)
    if twice := [key for key in keys if table.columns.count(key) > 1]:
        raise InputError(f"{path} has more than one column named {twice[0]!r}. Rename the others.")
    if table.titles:
        # A row of data can hold the word "text", under a header that does not.
        full = len(table.columns) > 1 and any(sum(map(bool, t)) == len(table.columns) for t in table.titles)
        if full and not reading.text_column:
            raise InputError(f"Cannot tell which line of {path} is the header. Give --text-column.")
        reading.warnings.append(f"Line {table.header_line} of {path} is its header. Skipped what is above.")
    text_at, user_at, other_at = map(table.columns.index, keys)
    check = RowCheck(path, table, text_at, user_at, sensitive=not reading.public)
    for number, cells in table.rows:
        if not check.is_header(number, cells):
            check.see_quotes(number, cells)
            yield number, cells[text_at], cells[user_at], cells[other_at]
    reading.doubts.extend(check.doubts())


def read_jsonl(path: Location, reading: Reading) -> Rows:
    """Objects without the text field count as empty, as the events of a chat export do."""
    names = reading.columns
    unseen, objects = [names[0], names[2]], 0
    keys: list[str] = []
    for number, row in json_objects(path):
        text = _field(row, names[0])
        user = _field(row, names[1]) if reading.user_column else None
        other = _field(row, names[2]) if reading.other_column else None
        objects += 1
        if unseen := unseen and [name for name in unseen if _field(row, name) is _ABSENT]:
            keys = keys or list(row)
            if objects == _FIELD_WITHIN:
                break
        yield (
            number,
            None if text is _ABSENT else text,
            None if user is _ABSENT else user,
            None if other is _ABSENT else other,
        )
    if objects and unseen:
        raise _no_column(path, unseen[0], keys, reading, reading.public)


def read_parquet(path: Location, reading: Reading) -> Rows:
    with (
        _as_input_error(path, "Parquet"),
        opened(path) as source,
        pq.ParquetFile(source, pre_buffer=False, buffer_size=1 << 20) as file,
    ):
        chosen = _chosen(path, file.schema_arrow, reading)
        columns = sorted({".".join(parts) for parts in chosen})
        batches = file.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False)
        yield from _rows_of(batches, chosen, path, reading)


def read_arrow(path: Location, reading: Reading) -> Rows:
    """The stream that `datasets` writes, or Arrow's file format."""
    with _as_input_error(path, "Arrow"), opened(path) as source:
        is_file = source.read(6) == b"ARROW1"
        source.seek(0)
        reader = pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)
        chosen = _chosen(path, reader.schema, reading)
        stored = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        batches = (
            batch.slice(start, _ROWS_AT_ONCE)
            for batch in stored
            for start in range(0, len(batch), _ROWS_AT_ONCE)
        )
        yield from _rows_of(batches, chosen, path, reading)


def likely_user_columns(path: Location, format: str) -> list[str]:
    """Columns whose names suggest an author. Only such names are given, since a header may be missing."""
    names: Iterable[str] = ()
    with suppress(InputError, pa.ArrowException):
        if format == "csv":
            table = read_table(path, lambda cells: len(cells) > 1 and any(map(_USER_NAME.fullmatch, cells)))
            names = table.columns if table else ()
        elif format == "jsonl":
            names = next(json_objects(path), (0, {}))[1]
        elif format == "parquet":
            names = map(".".join, _leaves(pq.read_schema(opened(path))))
    return [name for name in names if _USER_NAME.fullmatch(column_key(name))]


READERS = {
    "text": read_text, "csv": read_csv, "jsonl": read_jsonl, "parquet": read_parquet, "arrow": read_arrow
}  # fmt: skip


@contextmanager
def _as_input_error(path: Location, format: str) -> Iterator[None]:
    try:
        yield
    except (ConnectionError, PermissionError):
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path} as {format} ({type(error).__name__}). Is it damaged?") from None


def _chosen(path: Location, schema: pa.Schema, reading: Reading) -> list[list[str]]:
    """For each of the reading's columns, the names that lead to it."""
    leaves = {".".join(parts): parts for parts in _leaves(schema)}
    chosen = []
    for name in reading.columns:
        if not (matches := _matching(name, leaves)):
            raise _no_column(path, name, list(leaves), reading, True)  # a schema holds no text
        if len(matches) > 1:
            raise InputError(f"{path} has more than one column named {name!r}. Rename the others.")
        chosen.append(leaves[matches[0]])
    return chosen


def _rows_of(
    batches: Iterable[pa.RecordBatch], chosen: list[list[str]], path: Location, reading: Reading
) -> Rows:
    names, done = [".".join(parts) for parts in chosen], 0
    for batch in batches:
        table = pa.Table.from_batches([batch])
        for _ in range(max(map(len, chosen)) - 1):
            table = table.flatten()
        cells = {name: table[name].to_pylist() for name in set(names)}
        if reading.user_column and (exact := _EXACT_UP_TO.get(table[names[1]].type)):
            for number, user in enumerate(cells[names[1]], done + 1):
                if abs(user or 0) >= exact:
                    raise InputError(f"{path}, row {number}, has {ROUNDED}.")
        yield from zip(count(done + 1), *(cells[name] for name in names))
        done += len(table)


def _leaves(fields: Iterable[pa.Field]) -> Iterator[list[str]]:
    for column in fields:
        if pa.types.is_struct(column.type):
            yield from ([column.name, *rest] for rest in _leaves(column.type))
        else:
            yield [column.name]


def _matching(name: str, names: Iterable[str]) -> list[str]:
    key = column_key(name)
    close = [other for other in names if column_key(other) == key]
    return [name] if name in close else close


def _field(row: Any, name: str) -> Any:
    """The value under `name`, where a dot steps into a nested object."""
    if not isinstance(row, dict):
        return _ABSENT
    if name in row:
        return row[name]
    outer, dot, inner = name.partition(".")
    if dot and outer in row:
        return _field(row[outer], inner)
    if matches := _matching(name, row):
        return row[matches[0]]
    return _field(_field(row, outer), inner) if dot else _ABSENT


def _no_column(path: Location, name: str, present: list[str], reading: Reading, may_list: bool) -> InputError:
    """A sensitive file's first line may be data and not a header, so its cells are never listed."""
    option = reading.option_for(name)
    if option == "--text-column" and "messages" in present:
        option += " or, for chats, --messages-column"
    listed = ""
    if may_list and present:
        listed = suggestion(name, present) + f" It has: {', '.join(other[:40] for other in present[:20])}."
    return NoColumn(f"{path} has no column {name!r}.{listed} Name the right one with {option}.")


def json_objects(path: Location) -> Iterator[tuple[Position, dict[str, Any]]]:
    with opened_text(path) as text:
        is_array = text.read(1000).lstrip().startswith("[")
    return _array_items(path) if is_array else _lines(path)


def _lines(path: Location) -> Iterator[tuple[Position, dict[str, Any]]]:
    for number, line in enumerate(read_lines(path), 1):
        if line.isspace():
            continue
        try:
            row = _DECODER.decode(line.lstrip("\ufeff"))
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise InputError(f"{path}, line {number}, is not one JSON object. {_FORMS}")
        yield number, row


def _array_items(path: Location) -> Iterator[tuple[Position, dict[str, Any]]]:
    """Arrays may follow one another, where files were joined. A whole array is often on one line."""
    follows = {"": "[", "[": "{]", "{": ",]", ",": "{]", "]": "["}
    buffer, last, at, line, items = "", "", 0, 1, 0
    with opened_text(path) as text:
        while True:
            if len(buffer) - at <= MAX_RECORD_CHARS and (more := text.read(2 * MAX_RECORD_CHARS)):
                buffer, at = buffer[at:] + more, 0
            if at == len(buffer):
                break
            end = _GAP.match(buffer, at).end()  # type: ignore[union-attr]
            if end == at:
                mark, end = buffer[at], at + 1
                if mark not in follows[last]:
                    raise InputError(f"{path}, line {line}, is not one JSON object. {_FORMS}")
                if (last := mark) == "{":
                    place = f"line {line}, item {(items := items + 1)}"
                    try:
                        row, end = _DECODER.raw_decode(buffer, at)
                    except (ValueError, RecursionError):
                        raise InputError(
                            f"{path}, {place}, is not valid JSON, or is longer than the limit of "
                            f"{MAX_RECORD_CHARS:,} characters for one record."
                        ) from None
                    yield place, row
            line += buffer.count("\n", at, end)
            at = end
    if last != "]":
        raise InputError(f"{path} ends at line {line}, inside its array. Was it cut short?")
