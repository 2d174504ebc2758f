"""Reading records with their owners, as a stream. No error here repeats the contents of a sensitive file."""

import json
import math
import re
import string
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, repeat
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dp_sweeps.data.cells import ROUNDED, Example, InputFile, Position, Row, as_user, class_numbers, person_of
from dp_sweeps.data.doubts import IdCheck, RepeatCheck, RowCheck
from dp_sweeps.spec import InputError, flag, suggestion
from dp_sweeps.store.files import Location, opened
from dp_sweeps.store.text import MAX_RECORD_CHARS, column_key, opened_text, read_lines, read_table, too_long

Reader = Callable[[Row], Example]
Rows = Iterator[tuple[Position, tuple[Any, ...], Any]]  # each row's cells and its user, as stored
_ABSENT = object()
FIELD_WITHIN = 1000  # A column is missing from JSON if none of its first so many objects has it.
_ROWS_AT_ONCE = 256
_USER_NAME = re.compile(
    r"([a-z]{1,20}[_.]?)?(id|author|user|customer|client|patient|person|sender|speaker|member|account|owner"
    r"|employee|student|agent|name|e_?mail|from|source)([_.]?(id|name|number|no))?|u"
)
_EXACT_UP_TO = {pa.float16(): 2**11, pa.float32(): 2**24}  # whole numbers
_DECODER = json.JSONDecoder(strict=False)
_BEFORE_ITEM = re.compile(r"\s*[\[,]\s*(?=\{)")
_ARRAY_END = re.compile(r"\s*[\[,]?\s*\]\s*")
_FORMS = "Give JSON Lines, with one object on each line, or one array of objects."


class NoColumn(InputError):
    """A file lacks a column that was asked for."""


@dataclass(frozen=True)
class Reading:
    """What to take from each file."""

    public: bool
    # The columns to read, by the option that names each. The first holds the text, and defaults to "text".
    columns: Mapping[str, str | None] = field(default_factory=lambda: {"text_column": None})
    user_column: str | None = None
    record: str = "line"  # what one record of a plain text file is
    warnings: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # about who wrote which text

    @property
    def names(self) -> list[str]:
        """The columns and then the user's. Without a user column, the first one stands in for it."""
        names = [name or "text" for name in self.columns.values()]
        return [*names, self.user_column or names[0]]


class Record(NamedTuple):
    text: str  # empty when the row has none
    user: str | None  # None without a user column, or if the row has neither text nor id
    target: int  # as `stored_target` gives it
    content: Any  # what the task's encoder is given


def read_rows(file: InputFile, reading: Reading, read: Reader) -> Iterator[tuple[Row, Example, str | None]]:
    """Each row, what `read` makes of it, and its user's id. No error quotes a cell."""
    reader = {"text": read_text, "csv": read_csv, "jsonl": read_jsonl}.get(file.format, read_columnar)
    for position, cells, user in reader(file.path, reading):
        row = Row(cells, file, position)
        try:
            example = read(row)
            user = as_user(user) if reading.user_column else None
        except InputError:
            raise
        except TypeError as error:
            raise InputError(f"{row.place} has {error}.") from None
        except UnicodeError:
            raise InputError(f"{row.place} holds text that is not valid Unicode.") from None
        except ValueError:  # Such an error, as from `float`, would quote the cell.
            raise InputError(f"{row.place} has a value of the wrong kind for its column.") from None
        yield row, example, user


def stored_target(example: Example, row: Row, classes: Mapping[str, int]) -> int:
    """The 32 bits that the index holds for a target: a class's number, or the bits of a float32."""
    target = example.target
    if target is None or not example.text:
        return 0
    if not isinstance(target, str):
        if not math.isfinite(target) or abs(target) > np.finfo(np.float32).max:
            raise InputError(f"{row.place} has a number that is missing or not finite.")
        return int(np.float32(target).view(np.uint32))
    if target not in classes:
        raise InputError(f"{row.place} has a label that is not among {flag('labels')}. Add it there.")
    return classes[target]


def read_records(
    files: list[InputFile], reading: Reading, read: Reader, labels: Sequence[str] = ()
) -> Iterator[Record]:
    """After the last record, what is doubtful about them all is added to the reading's doubts."""
    ids = IdCheck()
    repeats = RepeatCheck()
    classes = class_numbers(labels)
    for file in files:
        for row, example, user in read_rows(file, reading, read):
            text = example.text
            if example.target == "" and text:
                raise InputError(
                    f"{row.place} has no label in {reading.names[-2]!r}. Fill it in, or remove it."
                )
            target = stored_target(example, row, classes)
            if len(text) > MAX_RECORD_CHARS:
                raise too_long(row.place)
            if user == "" and text:
                raise InputError(
                    f"{row.place} has text but no id in {reading.user_column!r}. Every record needs its "
                    f"owner: check {flag('user_column')}, fill it in, or remove the record."
                )
            if user and not text and not user.strip(string.punctuation):
                user = None  # A row of dashes or of units is no one's.
            if user:
                ids.see(user, text, file, row.position)
            if text:
                repeats.see(text, user and person_of(user), file)
            yield Record(text, user or None, target, example.to_encode)
    reading.doubts.extend(ids.doubts())
    if repeated := repeats.found(within_a_file=not (reading.public or reading.user_column)):
        what, by_others = repeated
        if by_others and not reading.public:
            effect = "Each copy counts as another individual, which weakens its author's guarantee."
            reading.doubts.append(f"{what}. {effect} Give each record once.")
        else:
            reading.warnings.append(f"{what}. Give each record once.")


def read_text(path: Location, reading: Reading) -> Rows:
    if list(reading.columns) != ["text_column"]:
        raise NoColumn(
            f"{path} is plain text, so it has no column {reading.names[-2]!r}. "
            f"Give JSON Lines, CSV or Parquet, with {flag('format')} if the file's name does not tell."
        )
    if reading.user_column:
        raise InputError(
            f"{path} is plain text, so it has no column {reading.user_column!r}. "
            f"With one file for each person, give {flag('record', 'file')} and no {flag('user_column')}."
        )
    lines: list[str] = []
    start = size = 0
    for number, line in enumerate(read_lines(path), 1):
        if reading.record == "line" or (reading.record == "paragraph" and line.isspace()):
            text = line if reading.record == "line" else "".join(lines)
            if text.strip():
                yield start or number, (text,), None
            lines = []
            start = size = 0
            continue
        lines.append(line)
        start = start or number
        size += len(line)
        if size > MAX_RECORD_CHARS + 1:
            raise too_long(f"The {reading.record} that starts at {path}, line {start},")
    if lines:
        yield start, ("".join(lines),), None


def read_csv(path: Location, reading: Reading) -> Rows:
    keys = [column_key(name) for name in reading.names]
    keep_spaces = "text_column" not in reading.columns  # Spaces matter around a prompt and its completion.
    table = read_table(path, lambda cells: all(key in cells for key in keys), keep_spaces=keep_spaces)
    if table is None:
        if all(line.isspace() for line in read_lines(path)):
            return
        nearest = read_table(path, lambda cells: keys[0] in cells) or read_table(path, any)
        names = nearest.columns if nearest else []
        absent = next((name for name in reading.names if column_key(name) not in names), reading.names[0])
        raise _no_column(path, absent, names, reading, reading.public)
    if twice := [key for key in keys if table.columns.count(key) > 1]:
        raise InputError(f"{path} has more than one column named {twice[0]!r}. Rename the others.")
    if table.titles:
        # A row of data can hold the word "text", under a header that does not.
        full = len(table.columns) > 1 and any(sum(map(bool, t)) == len(table.columns) for t in table.titles)
        if full and None in reading.columns.values():
            raise InputError(f"Cannot tell which line of {path} is the header. Give {flag('text_column')}.")
        reading.warnings.append(f"Line {table.header_line} of {path} is its header. Skipped what is above.")
    *places, user_at = map(table.columns.index, keys)
    wanted = itemgetter(*places, user_at)
    check = RowCheck(path, table, places[0], user_at, sensitive=not reading.public)
    for number, cells in table.rows:
        if not check.is_header(number, cells):
            check.see_quotes(number, cells)
            yield number, wanted(cells)[:-1], cells[user_at]
    reading.doubts.extend(check.doubts())


def read_jsonl(path: Location, reading: Reading) -> Rows:
    """Objects without the text field count as empty, as the events of a chat export do."""
    *names, user_name = reading.names
    unseen = names
    objects = 0
    keys: list[str] = []
    for number, row in json_objects(path):
        objects += 1
        if unseen:
            unseen = [name for name in unseen if _field(row, name, _ABSENT) is _ABSENT]
            keys = keys or list(row)
            if unseen and objects == FIELD_WITHIN:
                break
        user = _field(row, user_name) if reading.user_column else None
        yield number, tuple(map(_field, repeat(row), names)), user
    if objects and unseen:
        raise _no_column(path, unseen[0], keys, reading, reading.public)


def read_columnar(path: Location, reading: Reading) -> Rows:
    """Parquet, Arrow's file format, or the Arrow stream that `datasets` writes."""
    try:
        with opened(path) as source:
            start = source.read(6)
            source.seek(0)
            if start.startswith(b"PAR1"):
                file = pq.ParquetFile(source, pre_buffer=False, buffer_size=1 << 20)
                chosen = _chosen(path, file.schema_arrow, reading)
                batches = file.iter_batches(_ROWS_AT_ONCE, columns=sorted(set(chosen)), use_threads=False)
            else:
                is_file = start == b"ARROW1"
                reader = pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)
                chosen = _chosen(path, reader.schema, reading)
                stored = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
                whole = (pa.Table.from_batches([batch]) for batch in stored)
                batches = (batch for table in whole for batch in table.to_batches(_ROWS_AT_ONCE))
            yield from _rows_of(batches, chosen, path, reading)
    except (ConnectionError, PermissionError):
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path} as Parquet or Arrow ({type(error).__name__}).") from None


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
            names = _leaves(pq.read_schema(opened(path)))
    return [name for name in names if _USER_NAME.fullmatch(column_key(name))]


def _chosen(path: Location, schema: pa.Schema, reading: Reading) -> list[str]:
    """The reading's columns, as the schema spells them."""
    leaves = list(_leaves(schema))
    chosen = []
    for name in reading.names:
        matches = _matching(name, leaves)
        if not matches:
            raise _no_column(path, name, leaves, reading, True)  # a schema holds no text
        if len(matches) > 1:
            raise InputError(f"{path} has more than one column named {name!r}. Rename the others.")
        chosen += matches
    return chosen


def _rows_of(batches: Iterable[pa.RecordBatch], chosen: list[str], path: Location, reading: Reading) -> Rows:
    *names, user_name = chosen
    done = 0
    for batch in batches:
        table = pa.Table.from_batches([batch])
        for _ in range(max(name.count(".") for name in chosen)):
            table = table.flatten()
        cells = {name: table[name].to_pylist() for name in set(chosen)}
        exact_up_to = _EXACT_UP_TO.get(table[user_name].type)
        if reading.user_column and exact_up_to:
            for number, user in enumerate(cells[user_name], done + 1):
                if abs(user or 0) >= exact_up_to:
                    raise InputError(f"{path}, row {number}, has {ROUNDED}.")
        rows = zip(*(cells[name] for name in names), strict=True)
        yield from zip(count(done + 1), rows, cells[user_name])
        done += len(table)


def _leaves(fields: Iterable[pa.Field]) -> Iterator[str]:
    for column in fields:
        if pa.types.is_struct(column.type):
            yield from (f"{column.name}.{rest}" for rest in _leaves(column.type))
        else:
            yield column.name


def _matching(name: str, names: Iterable[str]) -> list[str]:
    key = column_key(name)
    close = [other for other in names if column_key(other) == key]
    return [name] if name in close else close


def _field(row: Any, name: str, absent: object = None) -> Any:
    """The value under `name`, where a dot steps into a nested object."""
    if not isinstance(row, dict):
        return absent
    if name in row:
        return row[name]
    outer, dot, inner = name.partition(".")
    if dot and outer in row:
        return _field(row[outer], inner, absent)
    if matches := _matching(name, row):
        return row[matches[0]]
    return _field(_field(row, outer), inner, absent) if dot else absent


def _no_column(path: Location, name: str, present: list[str], reading: Reading, may_list: bool) -> InputError:
    """A sensitive file's first line may be data and not a header, so its cells are never listed."""
    option = [*reading.columns, "user_column"][reading.names.index(name)]
    remedy = f"Name the right one with {flag(option)}"
    if option == "text_column" and "messages" in present:
        remedy += f" or, for chats, {flag('messages_column')}"
    listed = ""
    if may_list and present:
        listed = suggestion(name, present) + f" It has: {', '.join(other[:40] for other in present[:20])}."
    return NoColumn(f"{path} has no column {name!r}.{listed} {remedy}.", field=option)


def json_objects(path: Location) -> Iterator[tuple[Position, dict[str, Any]]]:
    with opened_text(path) as text:
        is_array = text.read(1000).lstrip().startswith("[")
    if is_array:
        yield from _array_items(path)
        return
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
    """A whole array is often on one line, so it is read in blocks that each hold a record or more."""
    buffer = ""
    at = 0
    line = 1
    with opened_text(path) as text:
        for item in count(1):
            if len(buffer) - at <= MAX_RECORD_CHARS and (more := text.read(2 * MAX_RECORD_CHARS)):
                buffer = buffer[at:] + more
                at = 0
            gap = _BEFORE_ITEM.match(buffer, at)
            if not gap:
                break
            line += gap[0].count("\n")
            place = f"line {line}, item {item}"
            try:
                row, at = _DECODER.raw_decode(buffer, gap.end())
            except (ValueError, RecursionError):
                raise too_long(f"{path}, {place}, is not valid JSON, or") from None
            yield place, row
            line += buffer.count("\n", gap.end(), at)
    if not _ARRAY_END.fullmatch(buffer, at):
        raise InputError(f"{path} is cut short after line {line}, or has no object there. {_FORMS}")
