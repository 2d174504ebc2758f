"""Detect sensitive datasets that may hold the same people, and refuse what would then be unsafe.

Someone who is in two datasets loses privacy to the runs on both, while each ledger counts only its own. What
is found here depends on the text, so it is shown only to the operator, and never enters a ledger or a
statement.
"""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Literal

from dp_sweeps.data.sketch import Sketch
from dp_sweeps.ledger import pointer as index
from dp_sweeps.ledger.ledger import Ledger, Past
from dp_sweeps.ledger.pointer import LedgerPointer, TextLedger, ledger_id, sketch_file, sketch_key
from dp_sweeps.ledger.store import Entry, entries_in
from dp_sweeps.spec import InputError, flag
from dp_sweeps.store.files import Location
from dp_sweeps.store.workspace import Workspace

Evidence = Literal["same text", "text", "ids", "other key", "no sketch"]
_FOUND = {
    "same text": "This is the same text as",
    "text": "This data shares text with",
    "ids": "This data shares ids with",
    "other key": "This data was prepared on another machine, so its ids cannot be compared with those of",
    "no sketch": "This data cannot be compared with",
}


@dataclass(frozen=True)
class Overlap:
    """Another sensitive text that may hold some of the same people."""

    name: str
    evidence: Evidence
    ledger: Ledger | None = None  # None if the text has no entry, or its ledger is `lost`
    pointer: Location | None = None  # its pointer in this machine's index
    lost: Location | None = None  # the workspace that its ledger has disappeared from

    @property
    def in_text(self) -> bool:
        return self.evidence in ("same text", "text")


def overlaps(sketch: Sketch, workspace: Workspace, on_this_machine: bool = True) -> list[Overlap]:
    """Search the texts in this workspace's ledger, and then the others that this machine has seen."""
    entries = entries_in(workspace)
    found = list(_in_ledger(sketch, workspace, entries))
    return [*found, *_in_index(sketch, workspace, entries)] if on_this_machine else found


def others_with_entries(ledger: TextLedger, on_this_machine: bool = True) -> list[Overlap]:
    """The overlapping texts whose spending this ledger does not count."""
    found = overlaps(ledger.sketch, ledger.workspace, on_this_machine)
    return [each for each in found if _is_uncounted(each, ledger)]


def _is_uncounted(overlap: Overlap, ledger: Ledger) -> bool:
    other = overlap.ledger
    if other is None:
        return bool(overlap.lost)
    is_here = other.folder == ledger.folder
    return not (is_here and any(entry.text_hash == other.text_hash for entry in ledger.history()))


def refuse_overlap(
    ledger: TextLedger, dataset: Location, other_people: bool, on_this_machine: bool = True
) -> None:
    """Refuse to train on people who may also be in another ledger.

    `other_people` is the operator's declaration that they are not. It cannot excuse identical text.
    """
    for overlap in others_with_entries(ledger, on_this_machine):
        if overlap.evidence == "same text" or not other_people:
            raise InputError(refusal(overlap, dataset))


def refusal(overlap: Overlap, dataset: Location | str) -> str:
    """The message for an overlap, with its remedies."""
    message = (
        f"{_FOUND[overlap.evidence]} {overlap.name!r}, which has its own ledger. Anyone who is in both would "
        "pay twice, and each statement would count once. "
    )
    if overlap.lost:
        message += _lost(overlap)
    else:
        if overlap.evidence == "no sketch":
            message += "Run `dp-sweeps ledger` on that dataset's folder, which makes its missing sketch. "
        join = f"dp-sweeps ledger {shlex.quote(str(dataset))} --join {shlex.quote(overlap.name)}"
        message += f"If they are the same people, join the ledgers, with `{join}`."
    if overlap.evidence != "same text":
        declaration = flag("other_people", True)
        message += f" If no one is in both, give {declaration}, which the statement records."
    return message


def refuse_as_public(
    sketch: Sketch, workspace: Workspace, what: str, remedy: str, other_people: bool | None = None
) -> None:
    """Refuse text that was declared public, but is also found in sensitive data.

    `other_people` is `None` where the command has no such declaration. It cannot excuse identical text.
    """
    for overlap in overlaps(sketch, workspace):
        if overlap.evidence == "same text" or (overlap.in_text and not other_people):
            message = (
                f"{what} shares text with the sensitive data {overlap.name!r}, so it is not public. {remedy}"
            )
            if other_people is not None and overlap.evidence != "same text":
                message += f" If no one is in both, give {flag('other_people', True)}."
            if overlap.pointer and not (overlap.ledger or overlap.lost):
                message += f" If that was prepared as sensitive by mistake, delete {overlap.pointer.parent}."
            raise InputError(message)


def ledgers_to_tell(
    use: str, sketch: Sketch, workspace: Workspace, own: Ledger, other_people: bool
) -> list[Ledger]:
    """The ledgers that must record a use without privacy: `own`, and all that share some of its text.

    The use is refused if any of them has a lifetime budget, or if a ledger that is not joined shares ids.
    """
    ledgers = [own]
    for overlap in overlaps(sketch, workspace):
        if overlap.evidence == "ids" and _is_uncounted(overlap, own) and not other_people:
            raise InputError(refusal(overlap, "DATASET"))
        if overlap.in_text and overlap.lost:
            raise InputError(f"{_FOUND[overlap.evidence]} {overlap.name!r}. {_lost(overlap)}")
        if overlap.in_text and overlap.ledger:
            ledgers.append(overlap.ledger)
    for ledger in ledgers:
        ledger.preview(Past(sweeps=[use]))
    return ledgers


def _lost(overlap: Overlap) -> str:
    return (
        f"That ledger was in {overlap.lost}, and is out of reach. If it was moved, run "
        "`dp-sweeps ledger DATASET --workspace NEW_PLACE` on that dataset. Only to forget what it spent, "
        f"delete {overlap.pointer}."
    )


def _in_ledger(sketch: Sketch, workspace: Workspace, entries: list[Entry]) -> Iterator[Overlap]:
    """The overlaps in one workspace. A dataset counts as "no sketch" only if none of its texts has one."""
    own = cache(lambda: sketch.keyed(sketch_key(workspace)))
    texts = {entry.text_hash: entry for entry in entries}
    sketched = {text_hash for text_hash in texts if sketch_file(workspace, text_hash).is_file()}
    known_names = {entry.name for entry in entries if entry.text_hash in sketched}
    for text_hash, entry in texts.items():
        evidence: Evidence | None = None
        if text_hash == sketch.text_hash:
            evidence = "same text"
        elif text_hash in sketched:
            evidence = _evidence(own(), Sketch.read(sketch_file(workspace, text_hash)))
        elif entry.name not in known_names:
            evidence = "no sketch"
        if evidence:
            yield Overlap(entry.name, evidence, Ledger(workspace, entry.name, entry.text_hash, entry.unit))


def _in_index(sketch: Sketch, workspace: Workspace, entries: list[Entry]) -> Iterator[Overlap]:
    own = index.keyed(sketch)
    for text, file in index.indexed_texts():
        evidence = _evidence(own, text.sketch)
        if not evidence:
            continue
        if not file.is_file():
            yield Overlap(text.name, evidence, pointer=file)
            continue
        pointer = LedgerPointer.read(file)
        home = workspace if pointer.ledger == ledger_id(workspace) else Workspace(pointer.workspace)
        try:
            if not pointer.leads_to(home):
                raise FileNotFoundError
            theirs = entries if home == workspace else entries_in(home)
        except OSError:
            yield Overlap(text.name, evidence, pointer=file, lost=pointer.workspace)
            continue
        entry = next((each for each in theirs if index.keyed_hash(each.text_hash) == file.parent.name), None)
        if entry:
            yield Overlap(entry.name, evidence, Ledger(home, entry.name, entry.text_hash, entry.unit), file)
        else:
            yield Overlap(text.name, evidence, pointer=file)


def _evidence(own: Sketch, other: Sketch) -> Evidence | None:
    if own.text_hash == other.text_hash:
        return "same text"
    if own.shares_text(other):
        return "text"
    if own.shares_ids(other):
        return "ids"
    return "other key" if own.has_other_key(other) else None
