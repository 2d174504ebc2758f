"""Reading records with their owners, as a stream. No error here repeats the contents of a sensitive file."""

import json
import math
import string
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dp_sweeps.data.cells import Coded, Example, InputFile, Row, as_label, as_user, class_numbers, person_of
from dp_sweeps.data.chats import BESIDE
from dp_sweeps.data.doubts import IdCheck, RepeatCheck, RowCheck
from dp_sweeps.spec import InputError, flag, suggestion
from dp_sweeps.store.files import opened
from dp_sweeps.store.text import (
    MAX_RECORD_CHARS,
    Table,
    column_key,
    read_lines,
    read_sheets,
    read_table,
    too_long,
)

Reader = Callable[[Row], Example]
Objects = Iterator[tuple[int | str, dict[str, Any]]]  # each row's values, by the name of their column
_ABSENT = object()
FIELD_WITHIN = 1000  # A column is missing from JSON if none of its first so many objects has it.
_ROWS_AT_ONCE = 256
# Numbered lines of plain text are one record while they have the same key.
_RECORD_KEYS: dict[str, Any] = {"line": itemgetter(0), "paragraph": lambda n: n[1].isspace(), "file": bool}
_DECODER = json.JSONDecoder(strict=False)
_FORMS = "Give JSON Lines, with one object on each line, or one array of objects."


class NoColumn(InputError):
    """A file lacks a column that was asked for."""


@dataclass(frozen=True)
class Reading:
    """What to take from each file, and what was noticed there."""

    public: bool
    # The columns to read, by the option that names each. The first holds the text, and defaults to "text".
    columns: Mapping[str, str | None] = field(default_factory=lambda: {"text_column": None})
    user_column: str | None = None
    record: str = "line"  # what one record of a plain text file is
    warnings: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # about who wrote which text
    present: set[str] = field(default_factory=set)  # the files' columns, as `column_key` spells them

    @property
    def names(self) -> list[str]:
        """The columns and then the user's. Without a user column, the first one stands in for it."""
        names = [name or "text" for name in self.columns.values()]
        return [*names, self.user_column or names[0]]

    @property
    def beside(self) -> set[str]:
        """The other columns that a chat or an instruction may need."""
        return set() if "text_column" in self.columns else BESIDE - set(map(column_key, self.names))

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)


class Record(NamedTuple):
    text: str  # empty when the row has none
    user: str | None  # None without a user column, or if the row has neither text nor id
    target: int  # as `stored_target` gives it
    content: Any  # what the task's encoder is given


def read_rows(file: InputFile, reading: Reading, read: Reader) -> Iterator[tuple[Row, Example, str | None]]:
    """Each row, what `read` makes of it, and its user's id. No error quotes a cell."""
    *names, user_name = reading.names
    others = reading.beside
    for position, record in _with_columns(file, _READERS[file.format](file, reading), reading):
        cells = tuple(_field(record, name) for name in names)
        keys = {column_key(name): name for name in record} if others else {}
        beside = {key: record[name] for key, name in keys.items() if key in others}
        row = Row(cells, file, position, column_key(names[0]), beside, reading.warn)
        try:
            example = read(row)
            user = as_user(_field(record, user_name)) if reading.user_column else None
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
    target = as_label(target, classes) if isinstance(target, Coded) else target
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


def _from_text(file: InputFile, reading: Reading) -> Objects:
    """If columns are named, it may be a table: Excel saves one with tabs under the ending .txt."""
    if any(reading.columns.values()) or reading.user_column:
        (table,) = _tables_with(reading.names, file, reading)
        if table and not table.titles and reading.record == "line":
            yield from _from_table(file, table, reading)
            return
        problem = f"{file.path} is plain text, so it has no column {reading.names[-1]!r}."
        if not reading.public or len(set(reading.names)) > 1 or "text_column" not in reading.columns:
            raise NoColumn(
                f"{problem} For a table or JSON whose name does not tell, give {flag('format')}. With one "
                f"file for each person, give {flag('record', 'file')} and no column."
            )
        reading.warn(f"Plain text has no column {reading.names[0]!r}, so its whole lines are read.")

    for _, numbered in groupby(
        enumerate(read_lines(file.path, file.encoding), 1), _RECORD_KEYS[reading.record]
    ):
        numbers, lines = zip(*islice(numbered, MAX_RECORD_CHARS + 2), strict=True)
        text = "".join(lines)
        if len(text) > MAX_RECORD_CHARS + 1:
            raise too_long(f"The {reading.record} that starts at {file.path}, line {numbers[0]},")
        if text.strip():
            yield numbers[0], {reading.names[0]: text}


def _tables_with(names: list[str], file: InputFile, reading: Reading) -> list[Table | None]:
    """The table under the first line that has these columns, in a delimited file or in each sheet."""

    def is_header(cells: list[str]) -> bool:
        return any(cells) and all(column_key(name) in cells for name in names)

    if file.format == "excel":
        return list(read_sheets(file.path, is_header))
    keep_spaces = "text_column" not in reading.columns  # Spaces matter around a prompt and its completion.
    return [read_table(file.path, is_header, keep_spaces, file.encoding)]


def _from_tables(file: InputFile, reading: Reading) -> Objects:
    tables = _tables_with(reading.names, file, reading)
    if not any(tables):
        nearest = [*_tables_with(reading.names[:1], file, reading), *_tables_with([], file, reading)]
        if any(nearest) or (file.format == "csv" and "".join(read_lines(file.path, file.encoding)).strip()):
            _chosen(file, next((table.columns for table in nearest if table), []), reading)
    for sheet, table in enumerate(tables, 1):
        if table:
            yield from _from_table(file, table, reading)
        elif len(tables) > 1:
            reading.warn(f"Skipped sheet {sheet} of {file.path}, which lacks the columns.")


def _from_table(file: InputFile, table: Table, reading: Reading) -> Objects:
    places = {name: table.columns.index(name) for name in _chosen(file, table.columns, reading)}
    text_at, *_, user_at = (places[column_key(name)] for name in reading.names)
    check = RowCheck(file, table, text_at, user_at)
    if table.titles:
        header = check.place(table.header_line)
        # A row of data can hold the word "text", under a header that does not.
        full = len(table.columns) > 1 and any(sum(map(bool, t)) == len(table.columns) for t in table.titles)
        if full and None in reading.columns.values():
            raise InputError(
                f"Cannot tell which line is the header: {header} or one above. Give {flag('text_column')}."
            )
        reading.warn(f"{header} is the header. Skipped what is above.")
    for number, cells in table.rows:
        if not check.is_header(number, cells):
            if not (table.sheet or reading.public):
                check.see_quotes(number, cells)
            yield table.position(number), {name: cells[place] for name, place in places.items()}
    reading.doubts.extend(check.doubts())


def _from_json(file: InputFile, reading: Reading) -> Objects:
    """JSON Lines are read as a stream, and an array as a whole."""
    lines = read_lines(file.path, file.encoding, longest=2**40)
    for number, line in enumerate(lines, 1):
        is_array = line.lstrip().startswith("[")
        text = line + "".join(lines) if is_array else line.lstrip("\ufeff").strip()
        try:
            found = _DECODER.decode(text or "[]")
        except (ValueError, RecursionError) as error:
            place = file.place(number + getattr(error, "lineno", 1) - 1)
            raise InputError(f"{place} is not valid JSON, or is cut short. {_FORMS}") from None
        for item, row in enumerate(found if isinstance(found, list) else [found], 1):
            position = f"item {item}" if is_array else number
            if not isinstance(row, dict):
                raise InputError(f"{file.place(position)} is not one JSON object. {_FORMS}")
            yield position, row


def _with_columns(file: InputFile, objects: Objects, reading: Reading) -> Objects:
    """Objects without the text field count as empty, as the events of a chat export do."""
    unseen = reading.names[:-1]
    keys: list[str] = []
    for number, (position, row) in enumerate(objects, 1):
        if unseen:
            unseen = [name for name in unseen if _field(row, name, _ABSENT) is _ABSENT]
            keys = keys or list(row)
            reading.present.update(map(column_key, keys))
            if unseen and number == FIELD_WITHIN:
                break
        yield position, row
    if keys and unseen:
        raise _no_column(file, unseen[0], keys, reading)


def _from_columnar(file: InputFile, reading: Reading) -> Objects:
    """Parquet, Arrow's file format, or the Arrow stream that `datasets` writes."""
    try:
        with opened(file.path) as source:
            start = source.read(6)
            source.seek(0)
            if start.startswith(b"PAR1"):
                parquet = pq.ParquetFile(source, pre_buffer=False, buffer_size=1 << 20)
                present = _flattened(pa.Table.from_batches([], parquet.schema_arrow)).column_names
                chosen = _chosen(file, present, reading)
                batches = parquet.iter_batches(_ROWS_AT_ONCE, columns=chosen, use_threads=False)
            elif start == b"ARROW1":
                reader = pa.ipc.open_file(source)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pa.ipc.open_stream(source)
            yield from enumerate(_arrow_rows(file, map(pa.table, batches), reading), 1)
    except (ConnectionError, PermissionError):
        raise
    except (pa.ArrowException, OSError, UnicodeError, json.JSONDecodeError) as error:
        raise InputError(f"Cannot read {file.path} as Parquet or Arrow ({type(error).__name__}).") from None


def _arrow_rows(file: InputFile, tables: Iterable[pa.Table], reading: Reading) -> Iterator[dict[str, Any]]:
    for table in tables:
        about = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
        flat = _flattened(table)
        chosen = _chosen(file, flat.column_names, reading)
        features = [_field(about, f"info.features.{name}") for name in chosen]
        for batch in flat.select(chosen).to_batches(_ROWS_AT_ONCE):
            # Floats keep their width, which says whether an id may have been rounded.
            columns = [c.to_numpy(False) if pa.types.is_floating(c.type) else c.to_pylist() for c in batch]
            for values in zip(*columns, strict=True):
                yield dict(zip(chosen, map(_plain, values, features), strict=True))


def _flattened(table: pa.Table) -> pa.Table:
    return _flattened(table.flatten()) if any(map(pa.types.is_struct, table.schema.types)) else table


def _from_memory(file: InputFile, reading: Reading) -> Objects:
    """A DataFrame, a Series, a dataset of `datasets`, or any other iterable of records."""
    import pandas as pd

    given = file.records
    if hasattr(given, "with_format"):
        return enumerate(_arrow_rows(file, given.with_format("arrow").iter(_ROWS_AT_ONCE), reading), 1)
    if isinstance(given, pd.Series):
        given = given.to_frame().assign(text=given.array)
    if isinstance(given, pd.DataFrame):
        frame = given.reset_index(list(set(given.index.names) - {None, *given.columns}))
        if frame.columns.has_duplicates:
            raise InputError("The DataFrame has more than one column of the same name. Rename the others.")
        rows = zip(*(frame[name].array for name in frame), strict=True)
        given = (dict(zip(frame, row, strict=True)) for row in rows)

    def fields_of(record: Any) -> dict[str, Any]:
        """A mapping, a named tuple or an object has fields. Anything else is a text."""
        if hasattr(record, "_asdict"):
            record = record._asdict()
        fields = dict(record) if hasattr(record, "keys") else getattr(record, "__dict__", {"text": record})
        return {str(key): None if value is pd.NA else _plain(value) for key, value in fields.items()}

    return enumerate(map(fields_of, given), 1)


def _plain(value: Any, feature: Any = None) -> Any:
    """A value as JSON would hold it. `feature` is its type, if `datasets` stored that."""
    if isinstance(value, np.ndarray | np.integer | np.bool_):
        value = value.tolist()
    if isinstance(value, dict):  # Arrow gives each object a null for every key that only others have.
        return {key: _plain(each, _field(feature, key)) for key, each in value.items() if each is not None}
    if isinstance(value, list | tuple):
        inner = feature[0] if isinstance(feature, list) else _field(feature, "feature")
        return [_plain(each, inner) for each in value]
    kind = feature.get("_type") if isinstance(feature, dict) else None
    if kind == "ClassLabel" and value in range(len(feature["names"])):
        value = Coded(value)
        value.names = feature["names"]
    return json.loads(value) if kind == "Json" and isinstance(value, str) else value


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


def _matching(name: str, names: Iterable[str]) -> list[str]:
    close = [other for other in names if column_key(other) == column_key(name)]
    return [other for other in close if other == name] or close


def _chosen(file: InputFile, present: list[str], reading: Reading) -> list[str]:
    """The columns to read, as the file spells them."""
    reading.present.update(map(column_key, present))
    chosen = []
    for name in reading.names:
        matches = _matching(name, present)
        if not matches:
            raise _no_column(file, name, present, reading)
        if len(matches) > 1:
            raise InputError(f"{file.path} has more than one column named {name!r}. Rename the others.")
        chosen += matches
    return list(dict.fromkeys([*chosen, *(name for name in present if column_key(name) in reading.beside)]))


def _no_column(file: InputFile, name: str, present: list[str], reading: Reading) -> InputError:
    """A sensitive file's first line may be data and not a header, so only a schema's names are listed."""
    option = [*reading.columns, "user_column"][reading.names.index(name)]
    remedy = f"Name the right one with {flag(option)}"
    if option == "text_column" and "messages" in present:
        remedy += f" or, for chats, {flag('messages_column')}"
    listed = ""
    if present and (reading.public or file.format in ("parquet", "arrow")):
        listed = suggestion(name, present) + f" It has: {', '.join(other[:40] for other in present[:20])}."
    return NoColumn(f"{file.path} has no column {name!r}.{listed} {remedy}.", field=option)


_READERS = {
    "text": _from_text, "csv": _from_tables, "excel": _from_tables, "jsonl": _from_json,
    "parquet": _from_columnar, "arrow": _from_columnar, "records": _from_memory,
}  # fmt: skip
