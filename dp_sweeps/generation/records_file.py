"""Putting generated records in place, on a disk or on S3, beside their model's statement."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from dp_sweeps.privacy.model_files import compare_files, listing
from dp_sweeps.privacy.statement import JSON_FILE, TEXT_FILE, Statement
from dp_sweeps.privacy.verification import read_statement, verify_statement
from dp_sweeps.spec.errors import InputError
from dp_sweeps.store.files import Location, replacing
from dp_sweeps.store.s3 import S3Path


def statement_of(folder: Path, shown_as: str) -> tuple[Statement, list[str]]:
    """An export's recomputed statement, if it is that of the weights in the folder, and its warnings."""
    if not (folder / JSON_FILE).is_file():
        raise InputError(
            f"{shown_as} has no {JSON_FILE}, so no guarantee would cover its text. "
            "Give a model that `dp-sweeps train` exported."
        )
    statement, _, warnings = verify_statement(folder / JSON_FILE)
    compared = compare_files(statement, folder)
    if wrong := compared.weights_at_fault:
        raise InputError(
            f"The statement in {shown_as} is for other weights: {wrong[0]} is missing, changed or extra. "
            "Give the folder as `dp-sweeps train` exported it."
        )
    if compared.changed:  # Text from the same weights keeps their guarantee.
        warnings.append(
            f"These files of {shown_as} were changed after its export: {listing(compared.changed)}."
        )
    return statement, [*statement.notices, *warnings, *compared.warnings(folder)]


def statement_paths(out: Location) -> tuple[Location, Location]:
    """Its JSON and its text. They bear the records' name, since a folder may hold those of several models."""
    return out.with_suffix(f".{JSON_FILE}"), out.with_suffix(f".{TEXT_FILE}")


@contextmanager
def writing(out: Location, statement: Statement) -> Iterator[TextIO]:
    """A file that becomes `out` if the block succeeds. It replaces only this model's earlier records."""
    json_path, _ = statement_paths(out)

    def check() -> None:
        taken = out.is_dir() or (out.is_file() and out.stat().st_size > 0)
        if taken and not (json_path.is_file() and read_statement(json_path).run == statement.run):
            raise InputError(f"{out} exists, and this model did not generate it. Choose another --out.")

    check()
    if isinstance(out, S3Path):
        out.parent.check_writable()
    with replacing(out) as scratch, scratch.open("w", encoding="utf-8") as file:
        yield file
        check()  # Sampling may have taken hours.
        # The statement goes first, so that the records are never there without it.
        statement.write(json_path)
