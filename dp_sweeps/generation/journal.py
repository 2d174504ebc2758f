"""The records that have been generated so far, so that a command which was killed can go on from them."""

import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dp_sweeps.store.files import cache_folder, checksum, file_lock

Batch = list[dict[str, Any]]


class Journal:
    """Its first line holds the seed, and each later line one batch."""

    def __init__(self, path: Path, seed: int) -> None:
        self._path = path
        with path.open("a+b") as file:
            file.seek(0)
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))  # A kill may cut a line.
        if not path.stat().st_size:
            path.write_text(f"{seed}\n")
        with path.open() as lines:
            self.seed = int(next(lines))
        self.count = sum(map(len, self.batches()))

    def add(self, batch: Batch) -> None:
        with self._path.open("a") as file:
            print(json.dumps(batch), file=file)
        self.count += len(batch)

    def batches(self) -> Iterator[Batch]:
        with self._path.open() as lines:
            next(lines)
            yield from map(json.loads, lines)


@contextmanager
def journal_for(asked: list[Any], seed: int | None) -> Iterator[Journal]:
    """`asked` is all that decides the records. The journal is removed only if the block succeeds."""
    path = cache_folder() / "generating" / checksum({"asked": asked})
    with file_lock(path.with_suffix(".lock")):
        yield Journal(path, secrets.randbits(32) if seed is None else seed)
        path.unlink()
