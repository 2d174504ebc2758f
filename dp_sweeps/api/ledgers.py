"""`ledger`: what a sensitive dataset has spent, and its lifetime budget."""

from collections.abc import Callable
from functools import partial
from typing import cast

from dp_sweeps.api.boundary import Data, entry_point, path_of
from dp_sweeps.api.results import LedgerResult
from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.numbers import Number, parse_number
from dp_sweeps.store.files import StrPath, locate
from dp_sweeps.store.s3 import S3Path
from dp_sweeps.store.workspace import Workspace


@entry_point
def ledger(
    data: Data,
    *,
    epsilon: Number | None = None,
    delta: Number | None = None,
    order: Number | None = None,
    join: Data | None = None,
    yes: bool = False,
    workspace: StrPath | None = None,
    confirm: Callable[[str], bool] | None = None,
) -> LedgerResult:
    """The ledger of the prepared dataset in the folder `data`.

    `epsilon` and `delta` first set its lifetime budget, for good; `order` overrides the budget's Rényi
    order. `delta` alone is the δ at which to show the total, whose `epsilon` is None when it is infinite.
    `join` is another dataset of the same people, or its name. From then on, both have one ledger.
    Neither can be undone, so `confirm` is asked first, if it is given and `yes` is not.
    """
    from dp_sweeps.data.manifest import read_manifest
    from dp_sweeps.ledger.joining import join_ledgers
    from dp_sweeps.ledger.overlap import others_with_entries, refusal
    from dp_sweeps.ledger.pointer import ledger_of
    from dp_sweeps.privacy.summary import UNSEEN

    folder = locate(path_of(data)).resolve()
    manifest = read_manifest(folder)
    if manifest.public:
        raise InputError(f"{folder} was prepared as public. Only sensitive datasets have a ledger.")
    epsilon, delta, order = (None if each is None else parse_number(each) for each in (epsilon, delta, order))
    if (epsilon is not None or order is not None) and None in (epsilon, delta):
        raise InputError("To set a lifetime budget, give both --epsilon and --delta.")

    def ask(question: str) -> None:
        if confirm and not yes and not confirm(question):
            raise InputError("Stopped, and nothing was changed. To go ahead unasked, give --yes.")

    if join is not None:
        other = str(path_of(join))
        question = f"Join the ledgers of {manifest.name!r} and {other!r}? They can never be parted again"
        join_ledgers(Workspace.at(workspace), folder, other, partial(ask, question))
    book = ledger_of(Workspace.at(workspace), folder)
    if epsilon is not None and delta is not None:
        if delta >= 1 / manifest.train.individuals:
            raise InputError(
                f"δ = {delta:g} is not below 1/N = {1 / manifest.train.individuals:.3g}, so it would allow "
                "publishing someone's text. A budget cannot be changed later: choose a smaller δ."
            )
        question = (
            f"Set a lifetime budget of ε = {epsilon:g}, δ = {delta:g} on {manifest.name!r}? It can never be "
            "changed"
        )
        book.set_budget(epsilon, delta, order, partial(ask, question))
    summary = book.summary(delta)
    warnings = list(summary.notices)
    try:
        if book.history():
            book.update_pointers()
        warnings += dict.fromkeys(refusal(overlap, folder) for overlap in others_with_entries(book))
    except (InputError, OSError) as error:  # The totals need neither the tokens nor the right to write.
        warnings.append(f"Overlap between this data and others may go unseen. {error}")
    if isinstance(folder, S3Path) and not isinstance(book.folder, S3Path):
        warnings.append(
            f"The dataset is on S3, but its ledger is on a disk, in {book.folder}. A machine that cannot see "
            "that disk will not train on it. For a cluster, keep the workspace on S3."
        )
    result = {
        "dataset": manifest.name,
        "other_names": sorted({entry.name for entry in book.history()} - {manifest.name}),
        "path": str(book.folder),
        **summary.model_dump(mode="json", exclude={"notices"}),
        "unseen": UNSEEN,
        "warnings": warnings,
    }
    return cast(LedgerResult, result)
