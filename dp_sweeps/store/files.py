"""Files on a disk or on S3 alike: atomic writes, the local cache, and the versions of stored formats."""

import fcntl
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from mmap import ACCESS_READ, mmap
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Annotated, Any
from weakref import WeakValueDictionary

from pydantic import PlainSerializer, PlainValidator

from dp_sweeps.spec import InputError
from dp_sweeps.store.outages import retry_outages
from dp_sweeps.store.s3 import S3Path, is_s3

if TYPE_CHECKING:
    import pyarrow as pa

StrPath = str | os.PathLike[str] | S3Path
Location = Path | S3Path
_mapped_objects: WeakValueDictionary[tuple[S3Path, str], mmap] = WeakValueDictionary()


def locate(address: StrPath) -> Location:
    if isinstance(address, S3Path) or is_s3(address):
        return S3Path.at(str(address))
    if "://" in str(address):
        raise InputError(f"{address} is a URL. Give a path on a disk, or an s3:// address.")
    return Path(address).expanduser().absolute()


Address = Annotated[Location, PlainValidator(locate), PlainSerializer(str)]  # a field of a `Settings`


def local_path(address: StrPath) -> Path:
    path = locate(address)
    if isinstance(path, S3Path):
        raise InputError(f"{address} is on S3, and this needs a path on a local or mounted disk.")
    return path


def job_tempdir_warnings(path: Location | None) -> list[str]:
    """A warning if `path` lies in a Ray job's copy of its working directory, which Ray later deletes."""
    if not (isinstance(path, Path) and "/runtime_resources/working_dir_files/" in str(path.resolve())):
        return []
    return [
        f"{path} is in the job's temporary copy of the working directory, and is lost with it. "
        "Give an s3:// address, or an absolute path on a disk that all nodes share."
    ]


def refuse_job_tempdir(path: Location, what: str) -> Location:
    if warnings := job_tempdir_warnings(path):
        raise InputError(f"{what} cannot be kept. {warnings[0]}")
    return path


def cache_folder() -> Path:
    """This machine's folder for copies of what is on S3. Each call removes what killed processes left."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dp-sweeps")
    folder = local_path(os.environ.get("DP_SWEEPS_CACHE") or usual) / "s3"
    folder.mkdir(0o700, parents=True, exist_ok=True)  # a scratch folder may hold sensitive text
    for old in ("datasets", "fetching"):  # Earlier releases kept sensitive datasets there, among public ones.
        shutil.rmtree(folder / old, ignore_errors=True)
    for mark in folder.glob("scratch/*.lock"):
        with suppress(OSError), mark.open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # fails while the folder's process lives
            shutil.rmtree(mark.with_suffix(""), ignore_errors=True)
            mark.unlink()
    return folder


@contextmanager
def file_lock(path: Path, wait: bool = True) -> Iterator[None]:
    """Hold a lock that ends with this process. Without `wait`, one that is held raises `BlockingIOError`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder in the cache, since the system's is often too small for a checkpoint.

    Each is locked while in use, so that those of killed processes can be told apart and removed.
    """
    folder = cache_folder() / "scratch" / uuid.uuid4().hex
    with file_lock(folder.with_suffix(".new")):
        mark = folder.with_suffix(".new").rename(folder.with_suffix(".lock"))
        try:
            folder.mkdir()
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            mark.unlink(missing_ok=True)


@contextmanager
def replacing(path: Location) -> Iterator[Path]:
    """A scratch path that becomes `path` only if the block succeeds, so no reader sees half a file."""
    if isinstance(path, S3Path):
        with scratch_folder() as folder:
            yield folder / path.name
            path.upload(folder / path.name)
        return
    path = Path(os.path.realpath(path))  # A symbolic link stays one.
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield scratch
        sync(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def staging_folder(out: Location, mode: int = 0o777, inside: bool = False) -> Iterator[Path]:
    """An empty, temporary folder in which to build what `publish_folder` will put at `out`.

    On a disk it lies beside `out`. Ask for one `inside` if `out` itself must stay, as a mount must.
    """
    if isinstance(out, S3Path):
        with scratch_folder() as folder:
            yield folder
        return
    folder = out / ".building" if inside else _hidden_beside(out, "new")
    remove_folder(folder)  # A killed process may have left it.
    folder.mkdir(mode, parents=True)
    try:
        yield folder
    finally:
        remove_folder(folder)


def publish_folder(built: Path, out: Location, last: str, obsolete: Iterable[str] = ()) -> None:
    """Put a staging folder's files at `out`, so that a reader who finds the new file `last` finds them all.

    A folder that lies beside `out` replaces it as a whole. Otherwise the files move one by one, and the
    `obsolete` files of `out` are deleted just before `last` arrives.
    """
    names = names_under(built)
    if isinstance(out, Path):
        for name in names:
            sync(built / name)
        if built.parent != out:
            _replace_folder(out, built)
            return
    for name in names:
        if name != last:
            _move(built / name, out / name)
    for name in obsolete:
        (out / name).unlink(missing_ok=True)
    _move(built / last, out / last)


def _move(file: Path, target: Location) -> None:
    if isinstance(target, S3Path):
        target.upload(file)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        file.replace(target)


def _replace_folder(out: Path, built: Path) -> None:
    """What is at `out` is first moved aside, and is put back if the renaming fails."""
    old = _hidden_beside(out, "old")
    try:
        if out.exists():
            out.rename(old)
        built.rename(out)
    finally:
        if old.exists() and not out.exists():
            old.rename(out)
        remove_folder(old)


def _hidden_beside(folder: Path, role: str) -> Path:
    return folder.with_name(f".{folder.name}-{role}-{uuid.uuid4().hex[:8]}")


def sync(path: Path) -> None:
    """Flush a file's content, or a folder's names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_bytes(path: Location, content: bytes | mmap) -> Location:
    def on_disk() -> None:
        with replacing(path) as scratch:
            scratch.write_bytes(content)

    if isinstance(path, S3Path):
        path.write_bytes(bytes(content))
    else:
        retry_outages(on_disk)
    return path


def create_if_absent(path: Location, content: bytes) -> bool:
    """Make `path`, whole and durable, unless it exists. Of any number of racing callers, one gets True."""
    if isinstance(path, S3Path):
        return path.swap(None, content) is not None
    return retry_outages(lambda: _link_new(path, content))


def _link_new(path: Path, content: bytes) -> bool:
    _make_folder(path.parent, 0o700)  # Such files hold keys, or hashes of sensitive text.
    scratch = path.with_name(f".{uuid.uuid4().hex}")
    try:
        scratch.write_bytes(content)
        sync(scratch)
        os.link(scratch, path)
    except FileExistsError:
        return False
    finally:
        scratch.unlink(missing_ok=True)
    sync(path.parent)
    return True


def _make_folder(folder: Path, mode: int = 0o777) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(mode, exist_ok=True)
        sync(folder.parent)


@contextmanager
def local_copy(path: Location) -> Iterator[Path]:
    """`path` itself or, if it is on S3, a temporary copy of that file or folder under the same name."""
    if isinstance(path, Path):
        yield path
        return
    with scratch_folder() as folder:
        if path.is_file():
            path.download(folder / path.name)
        else:
            for name in names_under(path):
                if ".." in name.split("/") or name.startswith("/"):
                    raise InputError(f"{path / name} cannot be copied to a disk under that name.")
                (path / name).download(folder / path.name / name)
        yield folder / path.name


def opened(file: Location) -> "pa.NativeFile":
    import pyarrow as pa

    return pa.PythonFile(file.open("rb"), "r") if isinstance(file, S3Path) else pa.OSFile(str(file))


def names_in(folder: Location) -> list[str]:
    """The sorted names of a folder's entries; none if there is no such folder."""
    if isinstance(folder, Path) and not folder.is_dir():
        return []
    return sorted(entry.name for entry in folder.iterdir())


def names_under(folder: Location) -> list[str]:
    """The files at any depth, relative to `folder`."""
    if isinstance(folder, S3Path):
        return [file.relative_to(folder) for file in folder.files()]
    return [file.relative_to(folder).as_posix() for file in folder.rglob("*") if not file.is_dir()]


def remove_folder(folder: Location) -> None:
    if isinstance(folder, Path):
        shutil.rmtree(folder, ignore_errors=True)
    else:
        for file in folder.files():
            file.unlink(missing_ok=True)


def sha256_of(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def fetch_unnamed(source: S3Path, sha256: str) -> mmap | None:
    """Download a sensitive object into a file that never has a name, and map it. `None` if the hash differs.

    The system frees that file with the last reference to the map, or when this process ends in any way.
    """
    if (content := _mapped_objects.get((source, sha256))) is not None:
        return content
    with TemporaryFile(dir=cache_folder()) as copy:
        source.download_into(copy)
        copy.seek(0)
        if hashlib.file_digest(copy, "sha256").hexdigest() != sha256:
            return None
        content = _mapped_objects[source, sha256] = mmap(copy.fileno(), 0, access=ACCESS_READ)
    return content


def fetch_once(source: S3Path, sha256: str, copy: Path) -> Path | None:
    """Keep a public object as `copy` in the cache. Returns `None`, and keeps nothing, if the hash differs."""
    with file_lock(cache_folder() / "locks" / hashlib.sha256(bytes(copy)).hexdigest()[:32]):
        if not copy.exists() and (content := fetch_unnamed(source, sha256)):
            write_bytes(copy, content)
    return copy if copy.exists() else None


def checksum(body: Mapping[str, Any]) -> str:
    """A hash that reveals an edit to a stored document. It is no signature: anyone can make a new one."""
    plain = json.loads(json.dumps(body), parse_int=float)  # tools that rewrite JSON turn 1.0 into 1
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Format:
    """A kind of stored JSON document, at the version that this code writes. It reads earlier ones too."""

    name: str
    version: int

    def dumps(self, body: Mapping[str, Any], indent: int | None = None) -> str:
        stamped = {"format": f"dp-sweeps/{self.name}", "version": self.version, **body}
        return json.dumps(stamped, indent=indent, allow_nan=False)

    def loads(self, text: str | bytes, source: object) -> dict[str, Any]:
        """The body of a document, without its stamp. `source` names it in errors."""
        try:
            body = json.loads(text)
        except (ValueError, RecursionError):
            raise InputError(f"{source} is not a dp-sweeps {self.name} file: it is not valid JSON.") from None
        if not isinstance(body, dict) or body.pop("format", None) != f"dp-sweeps/{self.name}":
            raise InputError(f"{source} is not a dp-sweeps {self.name} file.")
        version = body.pop("version", None)
        if version not in range(1, self.version + 1):
            raise InputError(
                f"{source} has {self.name} format version {version!r}, and this dp-sweeps reads "
                f"up to version {self.version}. Upgrade dp-sweeps."
            )
        return body

    def write(self, path: Location, body: Mapping[str, Any], indent: int | None = 1) -> None:
        write_bytes(path, (self.dumps(body, indent) + "\n").encode())

    def read(self, path: Location) -> dict[str, Any]:
        if not path.is_file():
            raise InputError(f"There is no {self.name} file at {path}.")
        return self.loads(path.read_bytes(), path)
