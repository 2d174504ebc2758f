"""How a ledger is stored: its entries, each run's released steps, and a cache of the accountant's results.

One log holds the entries of all the datasets in a workspace, because any entry may reveal that two datasets
are the same. Each run has a separate log of its released steps, which are many and cost no further ε.
"""

import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any, Literal, Self

from pydantic import model_validator

from dp_sweeps.spec import Count, InputError, RunError, Settings, Whole, as_input_error
from dp_sweeps.store.files import Format, Location, checksum, create_if_absent, names_in
from dp_sweeps.store.workspace import Workspace

ENTRY = Format("ledger-entry", 5)
STEPS = Format("ledger-steps", 1)
FIGURES = Format("ledger-figures", 1)
# A link only says that a name and a hash belong together.
Kind = Literal["run", "counts", "budget", "sweep", "link"]
ANY_UNIT = "any"  # the unit of text that was used without privacy, and was never prepared as sensitive
_REQUIRED_DETAILS = {"run": {"run", "mechanism"}, "sweep": {"sweep"}}


@dataclass(frozen=True)
class Log:
    """An append-only sequence of JSON files, numbered from 1. It needs no lock.

    Only one writer can create file n + 1, so that writer knows that files 1 to n were the whole log.
    """

    folder: Location
    format: Format

    def length(self, known: int = 0) -> int:
        """The number of entries. Give `known`, a length seen earlier, to avoid listing the folder."""
        if not known:
            stems = (name.removesuffix(".json") for name in names_in(self.folder))
            known = max((int(stem) for stem in stems if stem.isdecimal()), default=0)
        while self.path(known + 1).is_file():
            known += 1
        return known

    def read(self, number: int) -> dict[str, Any]:
        path = self.path(number)
        if not path.is_file():
            raise InputError(f"The ledger is damaged: {path} is missing. Restore it from a backup.")
        return self.format.read(path)

    def create(self, number: int, body: Mapping[str, Any]) -> bool:
        """Write an entry, and return False if someone else has already taken its number."""
        return create_if_absent(self.path(number), (self.format.dumps(body) + "\n").encode())

    def path(self, number: int) -> Location:
        return self.folder / f"{number:08d}.json"


def name_key(name: str) -> tuple[str, str]:
    """A dataset's name in the form that is compared, without differences of case or Unicode spelling."""
    return "name", unicodedata.normalize("NFKC", name).strip().casefold()


class Entry(Settings):
    kind: Kind
    name: str
    text_hash: str
    unit: str  # what counts as one individual: a record, or a value of the user column
    time: str
    details: dict[str, Any]

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if missing := _REQUIRED_DETAILS.get(self.kind, set()) - self.details.keys():
            raise InputError(f"its details lack {', '.join(sorted(missing))}.")
        return self

    @property
    def keys(self) -> set[tuple[str, str]]:
        """Entries that share either key, the name or the hash of the text, are about the same data."""
        return {name_key(self.name), ("text", self.text_hash)}


class Released(Settings):
    """Steps `after` + 1 to `upto` of a run were released."""

    run: str
    after: Whole
    upto: Count


def entries_in(workspace: Workspace) -> list[Entry]:
    """In order, the entries of all datasets."""
    return LedgerStore(workspace, "any", "any", ANY_UNIT).everything()


@dataclass(eq=False)
class LedgerStore:
    """One dataset's view of the workspace's ledger."""

    workspace: Workspace
    name: str
    text_hash: str
    unit: str

    def __post_init__(self) -> None:
        if not (self.name.strip() and self.text_hash and self.unit):
            raise InputError("A ledger needs its dataset's name, text hash and unit.")
        self.folder = self.workspace.root / "ledger"
        self.log = Log(self.folder, ENTRY)
        self._entries: list[Entry] = []  # of all datasets, as last read
        self._step_logs: dict[str, tuple[Log, int]] = {}
        self._step_lengths: dict[str, int] = {}

    def history(self) -> list[Entry]:
        """This dataset's entries in order, including all that a chain of shared names or hashes reaches."""
        entries = self.everything()
        keys = self.entry("link").keys
        while joined := [entry.keys for entry in entries if entry.keys & keys and entry.keys - keys]:
            keys = keys.union(*joined)
        history = [entry for entry in entries if entry.keys & keys]
        for entry in history:
            if len({entry.unit, self.unit} - {ANY_UNIT}) > 1:
                raise InputError(
                    f"The ledger knows this data, as {entry.name!r}, with the unit {entry.unit!r}, and it is "
                    f"now prepared with the unit {self.unit!r}. Guarantees for different units do not add "
                    "up. Prepare it as before. Other people's text needs a name of its own. To change the "
                    "unit, begin a new ledger in a new workspace, which does not count the earlier runs."
                )
        return history

    def is_named(self, name: str) -> bool:
        """Whether a dataset of that name would share this one's history."""
        return any(name_key(name) in entry.keys for entry in (self.entry("link"), *self.history()))

    def run_names(self) -> list[str]:
        """In order, the runs of all datasets."""
        return [entry.details["run"] for entry in self.everything() if entry.kind == "run"]

    def entry(self, kind: Kind, **details: Any) -> Entry:
        """A new entry for this dataset. It is not written yet."""
        time = datetime.now(UTC).isoformat(timespec="seconds")
        return Entry(
            kind=kind, name=self.name, text_hash=self.text_hash, unit=self.unit, time=time, details=details
        )

    def reservation(self, run: str) -> Entry | None:
        """The entry that reserved `run`, on any dataset, as of the last call of `history`."""
        return next((e for e in self._entries if e.kind == "run" and e.details["run"] == run), None)

    def recorded(self, run: str) -> int:
        """How many of the run's steps have been released."""
        log, _ = self._steps(run)
        length = self._step_lengths[run] = log.length(self._step_lengths.get(run, 0))
        if not length:
            return 0
        last = Released.checked(log.read(length), f"The ledger is damaged: {log.path(length)}")
        if last.run != run:
            raise InputError(f"The ledger is damaged: {log.folder} belongs to a run whose entry is gone.")
        return last.upto

    def record(self, run: str, *, after: int, upto: int) -> None:
        """Mark steps `after` + 1 to `upto` as released. Call this before saving anything that they affect."""
        log, reserved = self._steps(run)
        if not after <= upto <= reserved:
            raise RunError(
                f"The run {run!r} cannot go from step {after:,} to {upto:,}: it reserved {reserved:,} steps."
            )
        if self.recorded(run) == after:
            body = {"run": run, "after": int(after), "upto": int(upto)}
            if upto == after or log.create(self._step_lengths[run] + 1, body):
                return
        raise RunError(
            f"The ledger has {self.recorded(run):,} steps of the run {run!r}, and this process expected "
            f"{after:,}. Another copy of the run may be going on, so this one stops."
        )

    def _steps(self, run: str) -> tuple[Log, int]:
        """The log of a run's released steps, and the number of steps that it reserved."""
        if run not in self._step_logs:
            ours = set(map(id, self.history()))
            for number, entry in enumerate(self._entries, 1):
                if entry.kind == "run" and id(entry) in ours:
                    log = Log(self.folder / "steps" / f"{number:08d}", STEPS)
                    mechanism = entry.details["mechanism"]  # Its side releases are numbered after its steps.
                    reserved = mechanism["steps"] + len(mechanism.get("side_releases", ()))
                    self._step_logs.setdefault(entry.details["run"], (log, reserved))
        if run not in self._step_logs:
            raise InputError(f"The ledger in {self.folder} has no run {run!r} on {self.name!r}.")
        return self._step_logs[run]

    def everything(self) -> list[Entry]:
        """In order, the entries of all datasets."""
        for number in range(len(self._entries) + 1, self.log.length(len(self._entries)) + 1):
            with as_input_error(f"The ledger is damaged: {self.log.path(number)}"):
                self._entries.append(Entry.model_validate(self.log.read(number)))
        return list(self._entries)


@contextmanager
def kept_figures(folder: Location, keep: bool) -> Iterator[dict[str, Any]]:
    """Yield the cache that `summarise` takes. With `keep`, store what was added to it.

    The accountant takes about 0.2 s for each run. Cached figures are only shown and stated: admitting a run
    and verifying a statement always compute fresh ones. A damaged or outdated cache counts as empty.
    """
    file = folder / "figures.json"
    known = {}
    versions = [version(name) for name in ("dp-sweeps", "dp-accounting")]
    with suppress(InputError, OSError):
        body = FIGURES.read(file)
        if body.get("checksum") == checksum({"versions": versions, "known": body.get("known")}):
            known = body["known"]
    before = len(known)
    yield known
    if keep and len(known) > before:
        body = {"known": known, "checksum": checksum({"versions": versions, "known": known})}
        with suppress(OSError):  # A ledger that cannot be written is still shown.
            FIGURES.write(file, body, indent=None)
