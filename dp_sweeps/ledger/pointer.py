"""Find the ledger that a sensitive text belongs to, from any workspace.

A ledger is stored in a workspace, and the default workspace depends on the current folder. Changing folder or
machine must not give a dataset a fresh budget. So two pointer files lead to the ledger that holds a text's
first entry: one in the dataset's folder, and one in this machine's index.

The index has a folder for each sensitive text that this machine has seen. Beside the pointer, it holds the
text's name and its sketch, which is a sample of hashes for detecting overlap. The hashes are keyed with a
secret, so they cannot be matched against a guessed text without it.
"""

import hashlib
import secrets
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Self

from dp_sweeps.data.dataset import LEDGER_FILE, Dataset, read_manifest
from dp_sweeps.data.sketch import SKETCH, Sketch, sketch_of
from dp_sweeps.ledger.ledger import Ledger
from dp_sweeps.ledger.store import ANY_UNIT, ENTRY, Log
from dp_sweeps.spec import InputError, Settings, Whole, flag
from dp_sweeps.store.files import Address, Format, Location, create_if_absent, names_in, refuse_job_tempdir
from dp_sweeps.store.outages import is_outage
from dp_sweeps.store.workspace import Workspace, machine_key, state_folder

LEDGER_ADDRESS = Format("ledger-address", 2)
LEDGER_ID = Format("ledger-id", 1)
SKETCH_KEY = Format("sketch-key", 1)
INDEXED_TEXT = Format("indexed-text", 1)
_INDEX_FILE = "text.json"


class LedgerPointer(Settings):
    """Where a ledger is, and enough about its state to notice if an old copy has replaced it."""

    workspace: Address
    ledger: str  # the ledger's random id
    entries: Whole  # A ledger with fewer entries is an old copy.
    last: str  # the hash of the last entry, since an old copy may have grown to the same length
    released: dict[str, Whole] = {}  # noqa: RUF012  Each run's steps, since a copy may date from mid-run.

    @classmethod
    def read(cls, file: Location) -> Self:
        return cls.checked(LEDGER_ADDRESS.read(file), f"{file} is damaged")

    def leads_to(self, workspace: Workspace) -> bool:
        """Whether `workspace` holds this ledger, with all the entries that it had."""
        log = Log(workspace.root / "ledger", ENTRY)
        is_whole = ledger_id(workspace) == self.ledger and log.length() >= self.entries
        return is_whole and _hash_of(log, self.entries) == self.last


def ledger_id(workspace: Workspace) -> str | None:
    file = workspace.root / "ledger" / "id.json"
    return str(LEDGER_ID.read(file).get("id")) if file.is_file() else None


def sketch_file(workspace: Workspace, text_hash: str) -> Location:
    """Where a ledger keeps a text's sketch. It outlives the dataset, which may be replaced or deleted."""
    return workspace.root / "ledger" / "sketches" / f"{text_hash}.json"


def sketch_key(workspace: Workspace) -> bytes:
    file = sketch_file(workspace, "key")
    try:
        return bytes.fromhex(SKETCH_KEY.read(file)["key"])
    except (LookupError, TypeError, ValueError):
        raise InputError(
            f"The key in {file.parent} is lost or damaged. Restore it, or delete that folder and run "
            "`dp-sweeps ledger` on each dataset."
        ) from None


@dataclass(eq=False)
class TextLedger(Ledger):
    """A ledger that also updates the pointers to itself, and stores a sketch of its text."""

    pointers: list[Location]
    read_sketch: Callable[[], Sketch]
    _followed: set[str] = field(default_factory=set)  # the runs whose released steps the pointers hold

    @cached_property
    def sketch(self) -> Sketch:
        return self.read_sketch()

    def witnessed(self, run: str) -> int:
        """The most released steps of `run` that any pointer has recorded."""
        self._followed.add(run)
        pointers = (LedgerPointer.read(file) for file in self.pointers if file.is_file())
        return max((pointer.released.get(run, 0) for pointer in pointers), default=0)

    def record(self, run: str, *, after: int, upto: int) -> None:
        super().record(run, after=after, upto=upto)
        self._followed.add(run)
        self.update_pointers()

    def update_pointers(self) -> None:
        refuse_job_tempdir(self.folder, "The ledger")
        if ledger_id(self.workspace) is None:
            create_if_absent(self.folder / "id.json", LEDGER_ID.dumps({"id": uuid.uuid4().hex}).encode())
        self._keep_sketches()
        for file in list(self.pointers):
            try:
                self._update(file)
            except OSError as error:
                if is_outage(error) or file == pointer_file(self.text_hash):
                    raise
                self.pointers.remove(file)  # The dataset is read-only, so the index alone remembers.

    def repoint(self, file: Location) -> None:
        """Make a pointer lead here, wherever it led before."""
        LEDGER_ADDRESS.write(file, self._pointer({}).model_dump())

    def _keep_sketches(self) -> None:
        file = sketch_file(self.workspace, self.text_hash)
        if not file.is_file():
            key = SKETCH_KEY.dumps({"key": secrets.token_hex(32)})
            create_if_absent(sketch_file(self.workspace, "key"), key.encode())
            sketch = self.sketch.keyed(sketch_key(self.workspace))
            create_if_absent(file, SKETCH.dumps(sketch.model_dump()).encode())

    def _update(self, file: Location) -> None:
        if not file.is_file():
            self._claim(file)
        # Repeat until it is current, since a slower command may write an older pointer over a newer one.
        while True:
            pointer = LedgerPointer.read(file)
            current = self._pointer(pointer.released)
            if pointer == current:
                return
            if not pointer.leads_to(self.workspace):
                raise InputError(
                    f"Another command has just tied {self.name!r} to the ledger in {pointer.workspace}. "
                    "Repeat this one, to be charged there."
                )
            LEDGER_ADDRESS.write(file, current.model_dump())

    def _claim(self, file: Location) -> None:
        try:
            create_if_absent(file, LEDGER_ADDRESS.dumps(self._pointer({}).model_dump()).encode())
        except (OSError, InputError) as error:  # Its storage may lack hard links, or conditional writes.
            if is_outage(error):
                raise
            if not file.is_file():
                self.repoint(file)

    def _pointer(self, seen: dict[str, int]) -> LedgerPointer:
        released = dict(seen)
        for run in self._followed.intersection(self.run_names()):
            released[run] = max(released.get(run, 0), self.recorded(run))
        count = self.log.length()
        return LedgerPointer(
            workspace=self.workspace.root,
            ledger=str(ledger_id(self.workspace)),
            entries=count,
            last=_hash_of(self.log, count),
            released=released,
        )


def ledger_of(workspace: Workspace, dataset: Location) -> TextLedger:
    """A dataset's ledger: the one that its pointers lead to, or the one in `workspace` if it has none yet."""
    manifest = read_manifest(dataset)
    if not is_indexed(manifest.text_hash):  # It was prepared on another machine, or by version 2.
        remember(manifest.name, sketch_of(Dataset(dataset, manifest)))
    home, pointers = _followed(workspace, [dataset / LEDGER_FILE, pointer_file(manifest.text_hash)])
    return ledger_in(home, dataset, pointers)


def ledger_in(workspace: Workspace, dataset: Location, pointers: Sequence[Location]) -> TextLedger:
    """The dataset's ledger in `workspace`, without following any pointer."""
    manifest = read_manifest(dataset)
    read_sketch = partial(sketch_of, Dataset(dataset, manifest))
    return TextLedger(workspace, manifest.name, manifest.text_hash, manifest.unit, [*pointers], read_sketch)


def ledger_of_files(workspace: Workspace, name: str, sketch: Sketch) -> TextLedger:
    """As `ledger_of`, for text that was not prepared as sensitive. A suffix makes its name unique."""
    name = f"{name} ({keyed_hash(sketch.text_hash)[:6]})"
    if not is_indexed(sketch.text_hash):
        remember(name, sketch)
    home, pointers = _followed(workspace, [pointer_file(sketch.text_hash)])
    return TextLedger(home, name, sketch.text_hash, ANY_UNIT, pointers, lambda: sketch)


def _followed(workspace: Workspace, files: list[Location]) -> tuple[Workspace, list[Location]]:
    """The workspace that the first pointer leads to, and the pointer files to keep up to date.

    A pointer to a different ledger is left out. The text then has two ledgers, which `overlaps` reports.
    """
    pointers = {file: LedgerPointer.read(file) for file in files if file.is_file()}
    if not pointers:
        return workspace, files
    first = next(iter(pointers.values()))
    agreeing = [file for file, pointer in pointers.items() if pointer.ledger == first.ledger]
    stated_homes = [Workspace(pointers[file].workspace) for file in agreeing]
    for home in [*stated_homes, workspace]:  # The ledger may have been moved to `workspace`.
        if all(pointers[file].leads_to(home) for file in agreeing):
            return home, [file for file in files if file in agreeing or file not in pointers]
    raise InputError(
        f"The ledger of this text was in the workspace {first.workspace}, and is gone or has lost entries. "
        "It may be on another machine's disk: move that whole workspace within reach, and pass it as "
        f"{flag('workspace')}. Only to start a ledger that forgets all earlier runs, delete "
        f"{' and '.join(map(str, agreeing))}."
    )


def _hash_of(log: Log, number: int) -> str:
    return hashlib.sha256(log.path(number).read_bytes()).hexdigest() if number else ""


class IndexedText(Settings):
    name: str
    sketch: Sketch


def keyed_hash(text_hash: str) -> str:
    return hashlib.blake2b(text_hash.encode(), key=machine_key(), digest_size=16).hexdigest()


def keyed(sketch: Sketch) -> Sketch:
    """A sketch as this machine's index stores it."""
    return sketch.keyed(machine_key()).changed(text_hash=keyed_hash(sketch.text_hash))


def pointer_file(text_hash: str) -> Path:
    return state_folder() / "texts" / keyed_hash(text_hash) / LEDGER_FILE


def is_indexed(text_hash: str) -> bool:
    return pointer_file(text_hash).with_name(_INDEX_FILE).is_file()


def remember(name: str, sketch: Sketch) -> None:
    """Add a sensitive text to this machine's index."""
    text = IndexedText(name=name, sketch=keyed(sketch))
    INDEXED_TEXT.write(pointer_file(sketch.text_hash).with_name(_INDEX_FILE), text.model_dump())


def indexed_texts() -> Iterator[tuple[IndexedText, Path]]:
    """Each text in this machine's index, with the path of its pointer, which may not exist yet."""
    folder = state_folder() / "texts"
    for name in names_in(folder):
        file = folder / name / _INDEX_FILE
        if file.is_file():
            text = IndexedText.checked(INDEXED_TEXT.read(file), f"{file} is damaged")
            yield text, file.with_name(LEDGER_FILE)
