"""What the operator names on the command line: files, folders and globs of text, and a set of labels."""

import glob
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dp_sweeps.data.cells import TEXT_FORMATS, InputFile, as_label
from dp_sweeps.data.dataset import MANIFEST_FILE, is_dataset
from dp_sweeps.spec import InputError, flag
from dp_sweeps.spec.errors import COMMAND_LINE_VARIABLE
from dp_sweeps.store.files import Location, StrPath, local_path, locate
from dp_sweeps.store.s3 import S3Path, is_s3, objects_at
from dp_sweeps.store.text import COMPRESSIONS, column_key, read_lines, read_table

_FORMATS = {
    ".txt": "text", ".text": "text", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl",
    ".csv": "csv", ".tsv": "csv", ".parquet": "parquet", ".pq": "parquet", ".arrow": "arrow",
    ".xlsx": "excel", ".xlsm": "excel", ".xlsb": "excel", ".xls": "excel", ".ods": "excel",
}  # fmt: skip
_PATH = re.compile(r"\s*|[^\s:]*[/*][^\s:]*")  # or a blank, which has an error of its own
_LABEL_HEADERS = {"label", "labels", "label_name", "class", "classes", "class_name", "category", "categories"}


class Records(str):
    """Records in memory. Wherever the name of an input is needed, they pass for a file of this name."""

    given: Iterable[Any]


def as_inputs(given: Any) -> Iterable[Any]:
    """The paths that were given, or one `Records`. The strings of a list or a tuple are always paths."""
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        given = [given]
    if isinstance(given, list | tuple) and all(isinstance(each, str) or _is_input(each) for each in given):
        for number, each in enumerate(() if COMMAND_LINE_VARIABLE in os.environ else given, 1):
            if not (_is_input(each) or _PATH.fullmatch(each) or _format_of(Path(each))):
                raise InputError(
                    f"there is no file or folder at input {number}. It may be a record, so it is not shown. "
                    'Give texts as a pandas Series, or as records such as {"text": …}.'
                )
        return given
    records = Records("<records>")
    records.given = list(given) if isinstance(given, Iterator) else given  # They are read more than once.
    are_paths = not hasattr(given, "columns") and all(map(_is_input, records.given))
    return records.given if are_paths else [records]


def _is_input(each: Any) -> bool:
    """Whether this is certainly no record."""
    if isinstance(each, str):
        return isinstance(each, Records) or is_s3(each) or os.path.exists(os.path.expanduser(each))
    is_result = isinstance(each, dict) and {"path", "fingerprint"} <= each.keys()
    return is_result or isinstance(each, os.PathLike | S3Path)


def find_files(
    inputs: Sequence[StrPath],
    format: str | None,
    warnings: list[str],
    remedy: str = "",
    encoding: str | None = None,
) -> list[InputFile]:
    """Files in the order typed; those of a folder or a glob by name. No file is read twice.

    `remedy` ends the error for a path at which there is nothing.
    """
    found: dict[object, InputFile] = {}
    repeated: list[Location] = []
    skipped: list[Location] = []
    for typed in inputs:
        if isinstance(typed, Records):
            found[id(typed)] = InputFile(Path(typed), "records", records=typed.given)
            continue
        listed: list[Location] = [*(objects_at(str(typed)) if is_s3(typed) else _expand(typed, remedy))]
        listed = _without_bookkeeping(_without_prepared(listed, typed), warnings)
        for file in listed:
            if kind := format or _format_of(file):
                identity = (file.stat().st_dev, file.stat().st_ino) if isinstance(file, Path) else file
                if identity in found:
                    repeated.append(file)
                found.setdefault(identity, InputFile(file, kind, encoding or "utf-8"))
            else:
                skipped.append(file)
        if set(listed) <= set(skipped):
            raise InputError(
                f"{typed} holds no file with a known ending: {', '.join(_FORMATS)}. Text may be compressed "
                f"({', '.join(COMPRESSIONS)}). For another ending, give {flag('format')}."
            )
    if not found:
        raise InputError("Give at least one file, folder or glob to read.")
    if encoding and not any(file.format in TEXT_FORMATS for file in found.values()):
        warnings.append(f"{flag('encoding')} has no effect, since no input is a text file.")
    if skipped:
        warnings.append(f"Skipped for an unknown ending: {_some(skipped)}.")
    if repeated:
        warnings.append(f"Given more than once, and read once: {_some(repeated)}.")
    return list(found.values())


def _format_of(path: Location) -> str | None:
    name = Path(path.name.lower())
    return _FORMATS.get((name.with_suffix("") if name.suffix in COMPRESSIONS else name).suffix)


def _without_bookkeeping(files: list[Location], warnings: list[str]) -> list[Location]:
    """Of a folder that `datasets.save_to_disk` wrote, only the shards that its state.json lists.

    Beside them may lie stale shards, and the copies that `map` caches.
    """
    shards: dict[Location, list[Location]] = {}
    for file in files:
        if file.name == "state.json" and (file.parent / "dataset_info.json").is_file():
            try:
                names = [shard["filename"] for shard in json.loads(file.read_bytes())["_data_files"]]
                shards[file.parent] = [file.parent / name for name in names]
            except (ValueError, LookupError, TypeError, RecursionError):
                raise InputError(f"{file} is damaged. Save the dataset again.") from None
    kept = []
    for file in files:
        if file.parent in shards:
            kept += shards[file.parent] if file.name == "state.json" else []
        elif file.name != "dataset_dict.json":
            kept.append(file)
        else:
            splits = [folder for folder in shards if folder.parent == file.parent]
            warnings.append(f"Read every split of {file.parent}: {_some(splits)}. For one, give its folder.")
    if lost := [shard for listed in shards.values() for shard in listed if not shard.is_file()]:
        raise InputError(f"{lost[0]} is missing from its dataset. Save or copy the dataset again.")
    return kept


def _without_prepared(files: list[Location], typed: StrPath) -> list[Location]:
    datasets = {file.parent for file in files if file.name == MANIFEST_FILE and is_dataset(file.parent)}
    if locate(typed) in datasets:
        raise InputError(f"{typed} is a prepared dataset already. Give the text that it was made from.")
    return [file for file in files if datasets.isdisjoint([file.parent, file.parent.parent])]


def _expand(typed: StrPath, remedy: str) -> Iterator[Path]:
    path = local_path(typed)
    if not str(typed).strip():
        raise InputError("An input's name is empty.")
    pattern = os.path.expanduser(str(typed))
    # Unlike a path's own method, this returns False for a name that is too long.
    matches = [path] if os.path.exists(path) else sorted(map(local_path, glob.glob(pattern, recursive=True)))
    if not matches:
        raise InputError(f"There is no file or folder at {typed}. {remedy}".rstrip())
    for match in matches:
        if not (match.is_dir() or match.is_file()):
            raise InputError(f"{match} is not a regular file. Save a pipe's text to a file first.")
        yield from _walk(match, ()) if match.is_dir() else [match]


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Every file that is not hidden. Links are followed, loops are not."""
    if folder.resolve() in above:
        return
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith((".", "~$")):  # The second is the lock of a workbook that is open.
            continue
        if entry.is_dir():
            yield from _walk(entry, (*above, folder.resolve()))
        elif entry.is_file():
            yield entry
        elif _format_of(entry):
            raise InputError(f"{entry} is a broken link, or not a regular file.")


def _some(paths: list[Location]) -> str:
    more = f" and {len(paths) - 3:,} more" if len(paths) > 3 else ""
    return ", ".join(path.name for path in paths[:3]) + more


def read_labels(given: StrPath | Sequence[object], column: str | None = None) -> tuple[str, ...]:
    """From a list, from names with commas between them, or from a file, which may have a header.

    The operator gives the set, because reading it from the data would reveal whoever has a rare label.
    """
    names = given if isinstance(given, Sequence) and not isinstance(given, str) else _named(given, column)
    labels = tuple(filter(None, (str(name).strip() for name in names)))
    if len(labels) < 2:
        raise InputError("needs two labels or more: A,B,… or a file with one on each line.")
    spellings: dict[str, str] = {}
    for label in labels:
        spelling = as_label(label)
        if not spelling:
            raise InputError(f"holds {label!r}, which tables write for no value. Rename that class.")
        if spelling in spellings:
            raise InputError(f"holds one class twice, as {spellings[spelling]!r} and {label!r}.")
        spellings[spelling] = label
    return labels


def _named(given: StrPath, column: str | None) -> list[Any]:
    if isinstance(given, str) and "," in given and not os.path.isfile(given):
        return given.split(",")
    path = locate(given)
    if not path.is_file():
        raise InputError(f"takes A,B,… or a file of labels, and there is no file at {given}.")
    lines = [line for line in read_lines(path) if line.strip()]
    if not path.name.lower().endswith(".json"):
        headers = {*_LABEL_HEADERS, column_key(column or "label")}
        table = read_table(path, lambda cells: not headers.isdisjoint(cells))
        if table and len(lines) > 2 and (_format_of(path) == "csv" or not table.titles):
            place = next(place for place, name in enumerate(table.columns) if name in headers)
            return [cells[place] for _, cells in table.rows]
        return lines[0].split(",") if len(lines) == 1 else lines
    try:
        names = json.loads("".join(lines))
    except (ValueError, RecursionError):
        names = None
    if not isinstance(names, list):
        raise InputError(f"{path} is not a JSON array of labels.")
    return names
