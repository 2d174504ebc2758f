"""Bring spending that is recorded elsewhere into a ledger: from another ledger, or from a model's statement.

Statements are imported inside the functions, because they load dp-accounting, which is slow.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from dp_sweeps.data.dataset import LEDGER_FILE, is_dataset, read_manifest
from dp_sweeps.ledger import pointer
from dp_sweeps.ledger.ledger import Ledger, Past
from dp_sweeps.ledger.overlap import others_with_entries
from dp_sweeps.ledger.pointer import LedgerPointer, TextLedger, ledger_in, ledger_of
from dp_sweeps.ledger.store import ANY_UNIT, entries_in, name_key
from dp_sweeps.spec import InputError, flag, suggestion
from dp_sweeps.store.files import Location, locate
from dp_sweeps.store.workspace import Workspace

if TYPE_CHECKING:
    from dp_sweeps.privacy.statement import Statement


def join_ledgers(workspace: Workspace, dataset: Location, other: str, confirm: Callable[[], None]) -> None:
    """Make `dataset` share a ledger with `other`, which holds the same people.

    `other` is a dataset's name or folder, or a private model. `confirm` may raise to stop the join.
    """
    ours = ledger_of(workspace, dataset)
    theirs = _ledger_named(other, ours) or _ledger_of_folder(other, ours)
    statement = None if theirs else statement_of_weights(other)
    if statement:
        theirs = _ledger_named(statement.dataset, ours)
    if theirs:
        name, unit = theirs.name, theirs.unit
    elif statement:
        name, unit = statement.dataset, statement.unit
    else:
        known = [entry.name for entry in ours.everything()]
        raise InputError(
            f"{flag('join')} takes a sensitive dataset's folder, its name in a ledger, or a private model, "
            f"and {other!r} is none of these.{suggestion(other, known)}",
            field="join",
        )
    if unit not in (ours.unit, ANY_UNIT):
        raise InputError(
            f"{name!r} has the unit {unit!r}, and {dataset} has {ours.unit!r}. Guarantees for different "
            f"units do not add up. Prepare both with the same {flag('user_column')}."
        )
    if theirs:
        theirs.check_join(ours)
    confirm()
    if theirs:
        theirs.link()
        if theirs.folder.resolve() != ours.folder.resolve():
            ours = _moved(ours, dataset, theirs.workspace)
    if ours.history():  # The join must also reach what was spent under our name on earlier text.
        ours.link()
    # An entry with their name and our text is what ties the two histories together.
    Ledger(ours.workspace, name=name, text_hash=ours.text_hash, unit=ours.unit).link()
    ours.link()
    if statement:
        ours.enter(past_of([statement], ours))


def _ledger_named(name: str, ours: TextLedger) -> Ledger | None:
    """Find a ledger by its dataset's name. Workspaces can share a name, so prefer a ledger that overlaps."""
    for overlap in others_with_entries(ours):
        if overlap.ledger and name_key(overlap.name) == name_key(name):
            return overlap.ledger
    pointers = (file for text, file in pointer.indexed_texts() if name_key(text.name) == name_key(name))
    elsewhere = [Workspace(LedgerPointer.read(file).workspace) for file in pointers if file.is_file()]
    for workspace in (ours.workspace, *elsewhere):
        for entry in entries_in(workspace):
            if name_key(entry.name) == name_key(name):
                return Ledger(workspace, entry.name, entry.text_hash, entry.unit)
    return None


def _ledger_of_folder(address: str, ours: TextLedger) -> Ledger | None:
    folder = locate(address)
    if not is_dataset(folder) or read_manifest(folder).public:
        return None
    return ledger_of(ours.workspace, folder)


def _moved(ours: TextLedger, dataset: Location, to: Workspace) -> TextLedger:
    """Copy this data's entries into another workspace's ledger, and make its pointers lead there."""
    moved = ledger_in(to, dataset, [])
    moved.copy_from(ours)
    moved.update_pointers()
    hashes = {ours.text_hash, *(entry.text_hash for entry in ours.history())}
    for file in (*map(pointer.pointer_file, hashes), dataset / LEDGER_FILE):
        if file.is_file():
            moved.repoint(file)
    return ledger_of(to, dataset)


def statement_in(folder: Location) -> "Statement | None":
    from dp_sweeps.privacy.statement import JSON_FILE
    from dp_sweeps.privacy.verification import read_statement

    return read_statement(folder / JSON_FILE) if (folder / JSON_FILE).is_file() else None


def statement_of_weights(address: str, revision: str | None = None) -> "Statement | None":
    """The statement of a model in a folder or on the hub, if it is a private model."""
    from dp_sweeps.privacy.statement import JSON_FILE, PRIVATE_MARK

    if file := _file_of(address, revision, JSON_FILE):
        return statement_in(file.parent)
    config = _file_of(address, revision, "config.json")
    if config and f'"{PRIVATE_MARK}"'.encode() in config.read_bytes():
        raise InputError(
            f"{address} was trained privately, and its {JSON_FILE} is out of reach, so what it spent cannot "
            "be counted. Put that file in its folder or, for a model on the hub, connect to the hub."
        )
    return None


def _file_of(address: str, revision: str | None, name: str) -> Location | None:
    if locate(address).is_dir() or (address.count("/") != 1 and not revision):
        file = locate(address) / name
        return file if file.is_file() else None
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HFValidationError, RepositoryNotFoundError

    with suppress(EntryNotFoundError, HFValidationError, RepositoryNotFoundError):
        return Path(hf_hub_download(address, name, revision=revision))
    return None


def is_of(statement: "Statement", ledger: Ledger) -> bool:
    """Whether a statement is about this ledger's data. It holds no hash, so only a run or a name can tell."""
    if ledger.holds(statement.run):
        return True
    return statement.unit == ledger.unit and ledger.is_named(statement.dataset)


def past_of(statements: Iterable["Statement"], ledger: Ledger) -> Past:
    """The runs, counts, sweeps and budgets that the statements about this ledger's data report."""
    past = Past()
    known = ledger.run_names()
    for statement in statements:
        if is_of(statement, ledger):
            past.add(statement.ledger, known)
    return past


def readable_statement_in(folder: Location) -> "Statement | None":
    with suppress(InputError):
        return statement_in(folder)
    return None
