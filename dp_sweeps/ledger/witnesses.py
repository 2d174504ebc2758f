"""What privacy statements say was spent on a dataset, where its ledger does not have that."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from dp_sweeps.ledger.ledger import Ledger, Past
from dp_sweeps.privacy.budget import LifetimeBudget
from dp_sweeps.privacy.summary import Reservation
from dp_sweeps.spec.errors import InputError
from dp_sweeps.store.files import Location, locate

if TYPE_CHECKING:
    from dp_sweeps.privacy.statement import Statement


def statement_in(folder: Location) -> "Statement | None":
    from dp_sweeps.privacy.statement import JSON_FILE
    from dp_sweeps.privacy.verification import read_statement

    return read_statement(folder / JSON_FILE) if (folder / JSON_FILE).is_file() else None


def statement_of_weights(address: str, revision: str | None = None) -> "Statement | None":
    """The statement of a model in a folder or on the hub, if it is a private model."""
    if locate(address).is_dir() or (address.count("/") != 1 and not revision):
        return statement_in(locate(address))
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HFValidationError, RepositoryNotFoundError

    from dp_sweeps.privacy.statement import JSON_FILE

    with suppress(EntryNotFoundError, HFValidationError, RepositoryNotFoundError):
        return statement_in(Path(hf_hub_download(address, JSON_FILE, revision=revision)).parent)
    return None


def is_of(statement: "Statement", ledger: Ledger) -> bool:
    """A statement holds no hash of its data, so only its run or its dataset's name can tell."""
    if ledger.holds(statement.run):
        return True
    return statement.unit == ledger.unit and ledger.is_named(statement.dataset)


def past_of(statements: Iterable["Statement"], ledger: Ledger) -> Past:
    """The runs, sweeps and budgets in those of the statements that are of this ledger's data."""
    past = Past()
    known = ledger.run_names()
    for statement in statements:
        if is_of(statement, ledger):
            lacking = (each for each in statement.ledger.runs if each.run not in known)
            past.runs |= {each.run: Reservation(**each.fields_of(Reservation)) for each in lacking}
            past.sweeps += statement.ledger.sweeps
            past.budgets += [
                LifetimeBudget(**each.fields_of(LifetimeBudget)) for each in statement.ledger.budgets
            ]
    return past


def readable_statement_in(folder: Location) -> "Statement | None":
    with suppress(InputError):
        return statement_in(folder)
    return None
