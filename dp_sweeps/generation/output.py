"""A file of generated records, as JSON Lines, CSV or Parquet, with the privacy statement beside it."""

import csv
import json
import re
from collections.abc import Collection, Iterable
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dp_sweeps.generation.journal import Batch
from dp_sweeps.privacy.statement import JSON_FILE, TEXT_FILE, Statement
from dp_sweeps.privacy.statement_text import write_statement
from dp_sweeps.privacy.verification import read_statement
from dp_sweeps.spec import InputError, flag
from dp_sweeps.store.files import Location, locate, refuse_job_tempdir, replacing, write_bytes
from dp_sweeps.store.s3 import S3Path

EVIDENCE_FILE = "evidence.md"
_FORMULA = re.compile(r"(?!-?[\d.]+\Z)\s*[=+@-]")  # how a cell starts if a spreadsheet would run it


def _write_json_lines(batches: Iterable[Batch], path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for record in chain.from_iterable(batches):
            print(json.dumps(record, ensure_ascii=False), file=file)


def _write_csv(batches: Iterable[Batch], path: Path) -> None:
    def cell(value: Any) -> str:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return f"'{text}" if _FORMULA.match(text) else text

    with path.open("w", encoding="utf-8", newline="") as file:
        rows = csv.writer(file)
        for number, record in enumerate(chain.from_iterable(batches)):
            if number == 0:
                rows.writerow(map(cell, record))
            rows.writerow(map(cell, record.values()))


def _write_parquet(batches: Iterable[Batch], path: Path) -> None:
    tables = map(pa.Table.from_pylist, batches)
    pq.write_table(pa.concat_tables(tables, promote_options="default"), path)


_WRITERS = {".jsonl": _write_json_lines, ".csv": _write_csv, ".parquet": _write_parquet}


def file_of_records(typed: str | None) -> Location:
    out = refuse_job_tempdir(locate(typed), "The text") if typed else None
    if out is None or Path(out.name).suffix.lower() not in _WRITERS:
        raise InputError(f"{flag('out')} must be a file whose name ends in .jsonl, .csv or .parquet.", "out")
    return out


def beside(out: Location, name: str) -> Location:
    """A companion is named after its file of records, since a folder may hold many."""
    return out.parent / f"{out.name.removesuffix('.jsonl')}.{name}"


def run_of(out: Location) -> str | None:
    """The run whose statement lies beside the file."""
    statement = beside(out, JSON_FILE)
    return read_statement(statement).run if statement.is_file() else None


def check_out(out: Location, runs: Collection[str]) -> None:
    """Refuse a file that cannot be written. Only the records of one of these runs are overwritten."""
    taken = out.is_dir() or (out.is_file() and out.stat().st_size > 0)
    if taken and run_of(out) not in runs:
        raise InputError(f"{out} exists, and this model did not generate it. Change {flag('out')}.", "out")
    if isinstance(out, S3Path):
        out.parent.check_writable()
    else:
        out.parent.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=out.parent).close()


def publish(
    batches: Iterable[Batch], out: Location, statement: Statement, evidence: str = ""
) -> dict[str, str]:
    """Write the records and their companions, and return the paths of the records and the statement."""
    with replacing(out) as scratch:
        _WRITERS[Path(out.name).suffix.lower()](batches, scratch)
        check_out(out, [statement.run])  # again, since sampling may have taken hours
        write_statement(statement, beside(out, JSON_FILE))  # first, so that the records are never without it
        beside(out, EVIDENCE_FILE).unlink(missing_ok=True)  # It would be about earlier records.
    if evidence:
        write_bytes(beside(out, EVIDENCE_FILE), evidence.encode())
    paths = {"path": out, "statement": beside(out, JSON_FILE), "statement_text": beside(out, TEXT_FILE)}
    return {name: str(path) for name, path in paths.items()}
