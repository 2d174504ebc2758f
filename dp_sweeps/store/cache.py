"""This machine's copies of S3 objects that never change, each checked by its hash."""

import fcntl
import hashlib
from mmap import ACCESS_READ, mmap
from pathlib import Path
from tempfile import TemporaryFile
from weakref import WeakValueDictionary

from dp_sweeps.store.files import cache_folder, scratch_folder, sync
from dp_sweeps.store.outages import retry_outages
from dp_sweeps.store.s3 import S3Path

_in_use: WeakValueDictionary[tuple[S3Path, str], mmap] = WeakValueDictionary()


def sha256_of(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def fetch_unnamed(source: S3Path, sha256: str) -> mmap | None:
    """A sensitive object, mapped from a file that never has a name. Returns None if the hash differs.

    The system frees that file with the last reference to the map, or with this process however it ends.
    """
    if (content := _in_use.get((source, sha256))) is not None:
        return content
    with TemporaryFile(dir=cache_folder()) as copy:
        source.download_into(copy)
        copy.seek(0)
        if hashlib.file_digest(copy, "sha256").hexdigest() != sha256:
            return None
        content = _in_use[source, sha256] = mmap(copy.fileno(), 0, access=ACCESS_READ)
    return content


def fetch_once(source: S3Path, sha256: str, copy: Path) -> Path | None:
    """Keep a public object as `copy` in the cache. Returns None, with no copy, if the hash differs.

    Of the processes that want it at once, one fetches and the others wait.
    """
    if copy.exists():
        return copy
    (locks := cache_folder() / "locks").mkdir(exist_ok=True)
    with (locks / hashlib.sha256(bytes(copy)).hexdigest()[:32]).open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return copy if copy.exists() else retry_outages(lambda: _fetch(source, sha256, copy))


def _fetch(source: S3Path, sha256: str, copy: Path) -> Path | None:
    with scratch_folder() as folder:
        source.download(part := folder / copy.name)
        if sha256_of(part) != sha256:
            return None
        sync(part)
        copy.parent.mkdir(parents=True, exist_ok=True)
        return part.rename(copy)
