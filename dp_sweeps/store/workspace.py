"""Where dp-sweeps keeps its records: a workspace, which MLflow only mirrors, and this machine's state."""

import hashlib
import logging
import os
import secrets
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from dp_sweeps.spec import InputError, Settings
from dp_sweeps.spec.run import Execution, RunSpec
from dp_sweeps.store import files
from dp_sweeps.store.files import Address, Format, Location, StrPath, file_lock, locate, names_in
from dp_sweeps.store.outages import every
from dp_sweeps.store.s3 import S3Path

RUN = Format("run", 2)
STATUS = Format("status", 1)
STATUS_SECONDS = 5.0  # between two writes of a sweep's status
STATE_VARIABLE = "XDG_STATE_HOME"
_RENEWAL_SECONDS = 3.0
_LEASE_SECONDS = 20
_log = logging.getLogger(__name__)
Status = Literal["running", "finished", "diverged", "pruned", "paused"]  # of a run
State = Literal["running", "finished", "interrupted", "failed"]  # of a sweep
Lost = Callable[[], bool]  # It tells whether another command has taken a lock over.


class CurvePoint(Settings):
    """One row of a curve. Each figure covers the steps since the previous row."""

    step: int
    loss: float | None  # None where it was not finite
    eval_loss: float | None
    clip_rate: float
    learning_rate: float
    examples_per_s: float
    # How much lower `eval_loss`, which is that of the averaged weights, is than that of the latest ones.
    averaging_gain: float | None = None

    @property
    def model_loss(self) -> float | None:
        """The training loss that the run's model would have. `loss` is measured at the latest weights."""
        return self.loss and max(self.loss - (self.averaging_gain or 0.0), 0.0)


class RunRecord(Settings):
    """One run of a sweep: what it is, how far it got, and its curve."""

    spec: RunSpec
    status: Status
    points: tuple[CurvePoint, ...]
    engine: str
    device: str  # "cpu", or the GPU's name
    devices: float  # cores or GPUs that the run held, shares of a GPU included
    workers: int
    nodes: tuple[str, ...] = ()  # the host of each worker, at the run's last start

    @property
    def step(self) -> int:
        return self.points[-1].step if self.points else 0

    @property
    def flops(self) -> float:
        return self.spec.flops * self.step / self.spec.steps

    @property
    def loss(self) -> float | None:
        return self.points[-1].model_loss if self.points else None


class Assignment(Settings):
    """A worker's instructions for one run, which it trains to the end or to a pause."""

    spec: RunSpec
    data: Address
    workspace: Address
    execution: Execution
    rival: tuple[CurvePoint, ...] = ()  # a finished curve; the run is pruned if it cannot catch up with it
    until: int | None = None  # the step at which to pause it


@dataclass(frozen=True)
class Workspace:
    root: Location

    @classmethod
    def at(cls, address: StrPath | None = None) -> Self:
        root = locate(address or os.environ.get("DP_SWEEPS_WORKSPACE") or "workspace")
        if root.is_file():
            raise InputError(f"The workspace {root} is a file, not a folder.")
        return cls(root)

    @property
    def refresh_seconds(self) -> float:
        """How often the record of work in progress is rewritten. S3 charges for each request."""
        return 5.0 if isinstance(self.root, S3Path) else 1.0

    def sweep(self, name: str) -> Location:
        return self.root / "sweeps" / name

    def curves(self, sweep: str) -> Location:
        return self.sweep(sweep) / "curves.parquet"

    def status(self, sweep: str) -> Location:
        return self.sweep(sweep) / "status.json"

    def sweep_names(self) -> list[str]:
        return [name for name in names_in(self.root / "sweeps") if self.curves(name).is_file()]

    def checkpoints(self, run_id: str) -> Location:
        return self.root / "runs" / run_id / "checkpoints"

    def read_run(self, run_id: str) -> RunRecord | None:
        path = self.root / "runs" / run_id / "run.json"
        try:
            return RunRecord.model_validate(RUN.loads(path.read_bytes(), path))
        except FileNotFoundError:
            return None

    def is_over(self, run_id: str) -> bool:
        """Whether no sweep has anything to add to this run."""
        record = self.read_run(run_id)
        return record is not None and record.status in ("finished", "diverged")

    def write_run(self, record: RunRecord) -> None:
        RUN.write(self.root / "runs" / record.spec.id / "run.json", record.model_dump(), indent=None)

    def private(self, run: str) -> Location:
        return self.root / "private" / run

    def private_names(self) -> list[str]:
        """The private runs, in the order that they were last written."""
        records = (self.private(name) / "run.json" for name in names_in(self.root / "private"))
        written = sorted((path.stat().st_mtime, path.parent.name) for path in records if path.is_file())
        return [name for _, name in written]

    def places_of(self, stored: Location) -> list[Location]:
        """Where to look for what was at `stored`, which may have moved within this workspace or beside it."""
        parts = str(stored).split("/")
        tails = (parts[first:] for first in range(1, len(parts)))
        ends = ["/".join(tail) for tail in tails if "" not in tail and ".." not in tail]
        beside = [self.root.parent / end for end in ends] if isinstance(self.root, Path) else []
        return [*(self.root / end for end in ends), stored, *beside]

    def relocated(self, stored: str) -> str:
        """A stored path as it is or, if that is gone, the first of its `places_of` that exists."""
        if not os.path.isabs(stored) or os.path.exists(stored):
            return stored
        return next((str(place) for place in self.places_of(Path(stored)) if place.exists()), stored)


class Underway(Settings):
    run: str
    step: int
    steps: int
    loss: float | None
    nodes: tuple[str, ...]


class SweepStatus(Settings):
    """A sweep's latest report of its progress. Only the runs' records decide what is resumed."""

    state: State
    updated: float  # Unix time
    runs: int  # an upper bound, in a search for the learning rate
    ended: dict[str, int]  # the number of runs with each status
    fraction: float
    seconds_left: float | None
    underway: tuple[Underway, ...]
    failures: dict[str, str]
    note: str | None = None  # the sweep's caveat, such as that its losses are sensitive

    @classmethod
    def read(cls, workspace: Workspace, sweep: str) -> Self:
        return cls.model_validate(STATUS.read(workspace.status(sweep)))

    def write(self, workspace: Workspace, sweep: str) -> None:
        STATUS.write(workspace.status(sweep), self.model_dump())


@contextmanager
def exclusive_lock(folder: Location, what: str) -> Iterator[Lost]:
    """Keep a second command out of a sweep's or a run's folder: by a file lock, or on S3 by a lease."""
    taken = InputError(f"{what} is already running in {folder.parent.parent}.")
    if isinstance(folder, S3Path):
        with _lease(folder / ".lock", taken) as lost:
            yield lost
        return
    with ExitStack() as held:
        try:
            held.enter_context(file_lock(folder / ".lock", wait=False))
        except BlockingIOError:
            raise taken from None
        yield lambda: False


@contextmanager
def _lease(path: S3Path, taken: InputError) -> Iterator[Lost]:
    """A lock on S3. The holder keeps rewriting the object, and empties it at the end. No clock is needed."""
    holder = uuid.uuid4().hex.encode()
    lost = threading.Event()

    def renew(content: bytes) -> None:
        # The ETag is read anew, since an earlier write may have succeeded although it seemed to fail.
        etag = path.stat().etag
        if not (path.read_bytes().startswith(holder) and path.swap(etag, content)):
            lost.set()

    if not (path.swap(None, holder) or path.swap(_given_up(path, taken), holder)):
        raise taken
    try:
        with every(_RENEWAL_SECONDS, lambda: renew(holder + uuid.uuid4().hex.encode())):
            yield lost.is_set
    finally:
        with suppress(OSError):
            renew(b"")


def _given_up(path: S3Path, taken: InputError) -> str:
    """The ETag of a lease that was released, or that is not renewed for its whole term."""
    first = path.stat()
    if not first.st_size:
        return first.etag
    _log.warning("Another command holds %s. Watching whether it is still alive ...", path)
    for _ in range(_LEASE_SECONDS):
        time.sleep(1)
        now = path.stat()
        if not now.st_size:
            return now.etag
        if now.etag != first.etag:
            raise taken
    return first.etag


def state_folder() -> Path:
    """What this machine remembers apart from any workspace. Unlike the cache, it must be kept."""
    return Path(os.environ.get(STATE_VARIABLE) or "~/.local/state", "dp-sweeps").expanduser().absolute()


def machine_key() -> bytes:
    """The key under which ids and texts are hashed, since both can be guessed. It stays on this machine."""
    file = state_folder() / "key"
    try:
        if not file.is_file():
            # Datasets of version 2 hashed their ids under a key in the cache.
            cached = files.cache_folder().parent / "overlap" / "id.key"
            files.create_if_absent(file, cached.read_bytes() if cached.is_file() else secrets.token_bytes(32))
        return file.read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot use {file.parent}, where dp-sweeps remembers which ledger each text has: {error}. "
            f"Set {STATE_VARIABLE} to a folder that you can write to and will keep."
        ) from None


def machine_id() -> str:
    """It tells one machine's key from another's, and reveals nothing of it."""
    return hashlib.sha256(machine_key()).hexdigest()[:16]


def machine_lock() -> AbstractContextManager[None]:
    """Wait until no other process on this machine holds it."""
    return file_lock(state_folder() / "lock")


def base_file(sha256: str) -> Path:
    """It holds the path of the starting weights with this hash, which their adapters do not publish."""
    return state_folder() / "bases" / sha256


def in_a_job() -> bool:
    """Whether this is a Ray job, whose log anyone with access to the cluster can read."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
