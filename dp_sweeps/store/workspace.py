"""Where everything lies in a workspace. These files are the record; MLflow only mirrors them."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from dp_sweeps.spec.errors import InputError
from dp_sweeps.store.files import Format, Location, StrPath, locate, names_in
from dp_sweeps.store.runs import RunRecord
from dp_sweeps.store.s3 import S3Path

RUN = Format("run", 2)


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
        path = self._record(run_id)
        try:
            return RunRecord.model_validate(RUN.loads(path.read_bytes(), path))
        except FileNotFoundError:
            return None

    def is_over(self, run_id: str) -> bool:
        """Whether no sweep has anything to add to this run."""
        record = self.read_run(run_id)
        return record is not None and record.status in ("finished", "diverged")

    def write_run(self, record: RunRecord) -> None:
        RUN.write(self._record(record.spec.id), record.model_dump(), indent=None)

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
        ends = [
            "/".join(parts[first:]) for first in range(1, len(parts)) if {"", ".."}.isdisjoint(parts[first:])
        ]
        beside = [self.root.parent / end for end in ends] if isinstance(self.root, Path) else []
        return [*(self.root / end for end in ends), stored, *beside]

    def relocated(self, stored: str) -> str:
        """A stored path as it is or, if that is gone, the first of its `places_of` that exists."""
        if not os.path.isabs(stored) or os.path.exists(stored):
            return stored
        return next((str(place) for place in self.places_of(Path(stored)) if place.exists()), stored)

    def _record(self, run_id: str) -> Location:
        return self.root / "runs" / run_id / "run.json"
