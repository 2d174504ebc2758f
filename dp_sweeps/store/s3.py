"""An s3:// address, with those of `Path`'s methods that the project uses. A folder is a prefix of keys.

Requests use boto3's own credentials, region and endpoint. Its errors become `OSError`s.
"""

import os
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal, NamedTuple, Self, TypeVar

from dp_sweeps.spec import InputError
from dp_sweeps.store.outages import retry_outages

_SCHEME = "s3://"
_READ_BYTES = 1 << 20
_TRANSIENT = ("SlowDown", "RequestTimeout", "ConditionalRequestConflict", "OperationAborted")
T = TypeVar("T")
_buckets_seen: set[str] = set()


class Stat(NamedTuple):
    st_size: int
    st_mtime: float
    etag: str


def is_s3(address: object) -> bool:
    return str(address).lower().startswith(_SCHEME)


@dataclass(frozen=True, order=True)
class S3Path:
    """An object or a prefix. It is not `os.PathLike`, so code that needs a local file fails loudly on it."""

    bucket: str
    key: str

    @classmethod
    def at(cls, address: str) -> Self:
        bucket, _, key = address[len(_SCHEME) :].partition("/")
        if not re.fullmatch(r"[\w.-]+", bucket):
            raise InputError(f"{address} names no bucket.")
        return cls(bucket, key.strip("/"))

    def __str__(self) -> str:
        return f"{_SCHEME}{self.bucket}/{self.key}".removesuffix("/")

    def __truediv__(self, name: str) -> Self:
        return replace(self, key=self._prefix + name)

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2] or self.bucket

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> Self:
        return replace(self, key=self.key.rpartition("/")[0])

    def with_name(self, name: str) -> Self:
        return self.parent / name

    def with_suffix(self, suffix: str) -> Self:
        return self.with_name(self.stem + suffix)

    def relative_to(self, folder: Self) -> str:
        return self.key.removeprefix(folder._prefix)

    def resolve(self) -> Self:
        return self

    def as_uri(self) -> str:
        return str(self)

    def stat(self) -> Stat:
        head = self._ask("head_object")
        return Stat(head["ContentLength"], head["LastModified"].timestamp(), head["ETag"])

    def is_file(self) -> bool:
        """False only if S3 says so. A refusal or an outage is an error."""
        try:
            return bool(self.key and self.stat())
        except FileNotFoundError:
            if self.bucket not in _buckets_seen:  # a HEAD's answer is the same for a missing bucket
                with suppress(PermissionError):
                    self.is_dir()
                _buckets_seen.add(self.bucket)
            return False

    def is_dir(self) -> bool:
        return bool(self._listing(PaginationConfig={"MaxItems": 1, "PageSize": 1}).get("Contents"))

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def iterdir(self) -> list[Self]:
        found = self._listing(Delimiter="/")
        keys = [each["Key"] for each in found.get("Contents", ())]
        keys += [each["Prefix"][:-1] for each in found.get("CommonPrefixes", ())]
        return [replace(self, key=key) for key in keys if key != self._prefix]

    def files(self) -> list[Self]:
        """Every object under this prefix, at any depth, without the empty ones that mark folders."""
        keys = (each["Key"] for each in self._listing().get("Contents", ()))
        return [replace(self, key=key) for key in keys if not key.endswith("/")]

    def open(self, mode: Literal["rb"]) -> Any:
        """It reads one version of the object, by a request for each range, so that it survives an outage."""
        from fsspec.spec import AbstractBufferedFile

        stat = self.stat()

        class Ranges(AbstractBufferedFile):
            def _fetch_range(self, start: int, end: int) -> bytes:
                return self.path.read_bytes(Range=f"bytes={start}-{end - 1}", IfMatch=stat.etag)

        return Ranges(None, self, mode, _READ_BYTES, size=stat.st_size)

    def read_bytes(self, **options: str) -> bytes:
        names = {"Bucket": self.bucket, "Key": self.key}
        return request(self, lambda s3: s3.get_object(**names, **options)["Body"].read())

    def read_text(self, encoding: str, errors: str = "strict") -> str:
        return self.read_bytes().decode(encoding, errors)

    def write_bytes(self, content: bytes) -> None:
        self._ask("put_object", Body=content)

    def swap(self, expected: str | None, content: bytes) -> str | None:
        """Compare-and-swap: write only if the object has this ETag or, given `None`, if it does not exist.

        Returns the new ETag, or `None` if the condition failed. Of racing callers, one succeeds.
        """
        _require_conditions(self.parent)
        condition = {"IfMatch": expected} if expected else {"IfNoneMatch": "*"}
        mark = uuid.uuid4().hex
        try:
            try:
                return self._ask("put_object", Body=content, Metadata={"mark": mark}, **condition)["ETag"]
            except ConditionFailed:  # This very write may have succeeded, and been retried.
                head = self._ask("head_object")
                marks = {name.lower(): value for name, value in head["Metadata"].items()}
                return head["ETag"] if marks.get("mark") == mark else None
        except FileNotFoundError:
            return None

    def upload(self, file: Path) -> None:
        request(self, lambda s3: s3.upload_file(str(file), self.bucket, self.key))

    def download(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        request(self, lambda s3: s3.download_file(self.bucket, self.key, str(file)))

    def download_into(self, file: IO[bytes]) -> None:
        """Each part is written at its own offset, so a repeated attempt overwrites the one before."""
        request(self, lambda s3: s3.download_fileobj(self.bucket, self.key, file))

    def unlink(self, missing_ok: Literal[True]) -> None:
        self._ask("delete_object")

    def check_writable(self) -> None:
        """Fail now if nothing can be written under this prefix."""
        probe = self / ".probe/"  # no file, should a kill leave it
        probe.write_bytes(b"")
        probe.unlink(missing_ok=True)

    def mkdir(self, mode: int = 0, *, parents: bool, exist_ok: bool) -> None:
        """Do nothing: a prefix need not be created, and the bucket controls access to it."""

    @property
    def _prefix(self) -> str:
        return f"{self.key}/" if self.key else ""

    def _ask(self, operation: str, **options: Any) -> Any:
        return request(self, lambda s3: getattr(s3, operation)(Bucket=self.bucket, Key=self.key, **options))

    def _listing(self, **options: Any) -> dict[str, Any]:
        options |= {"Bucket": self.bucket, "Prefix": self._prefix}
        return request(
            self, lambda s3: s3.get_paginator("list_objects_v2").paginate(**options).build_full_result()
        )


@cache
def _require_conditions(folder: S3Path) -> None:
    """Some servers accept a condition and ignore it. Two runs could then both take the last of a budget."""
    probe = folder / f".probe-{uuid.uuid4().hex}"
    probe.write_bytes(b"")
    try:
        for condition in ({"IfNoneMatch": "*"}, {"IfMatch": f'"{"0" * 32}"'}):
            try:
                probe._ask("put_object", Body=b"", **condition)
            except ConditionFailed:
                continue
            raise InputError(
                f"The server of {folder} ignores conditional writes, on which the ledger and the locks "
                "rest. Use Amazon S3, or a recent SeaweedFS."
            )
    finally:
        probe.unlink(missing_ok=True)


def objects_at(address: str) -> list[S3Path]:
    """The object at `address`, or those under that prefix or glob, sorted by name, without hidden ones."""
    from fsspec.utils import glob_translate

    path = S3Path.at(address)
    fixed = S3Path(path.bucket, re.sub(r"/?[^/]*[*?[].*", "", path.key))  # the folders before any wildcard
    try:
        if path.is_file():
            return [path]
        named = re.compile(f"{glob_translate(path.key)}|{glob_translate((path / '**').key)}")
        files = [file for file in fixed.files() if named.match(file.key)]
    except ConnectionError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {address}: {error}") from None
    found = [file for file in files if "/." not in f"/{file.relative_to(fixed)}"]
    if not found:
        raise InputError(f"There is nothing at {address}.")
    return sorted(found, key=lambda file: file.key.split("/"))


class ConditionFailed(OSError):
    """An object was not as a conditional request required."""


def request(address: object, call: Callable[[Any], T]) -> T:
    """Run `call` on boto3's client. It may be run again after a failure, so it must be safe to repeat."""
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError

    settings = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))

    def attempt() -> T:
        try:
            return call(_client(os.getpid(), settings))
        except (BotoCoreError, ClientError, Boto3Error) as error:
            raise _as_os_error(address, error) from None

    return retry_outages(attempt)


@cache
def _client(*_cache_key: object) -> Any:
    import boto3
    from botocore.config import Config

    retries: Any = {"mode": "standard", "total_max_attempts": 3}
    config = Config(retries=retries, connect_timeout=5, read_timeout=30, max_pool_connections=32)
    try:
        return boto3.Session().client("s3", config=config)
    except ValueError as error:
        raise OSError(f"Cannot use S3: {error}. AWS_ENDPOINT_URL begins with http:// or https://.") from None


def _as_os_error(address: object, error: BaseException) -> OSError:
    from boto3 import exceptions as transfers
    from botocore import exceptions as core

    if isinstance(error, transfers.S3UploadFailedError) and error.__context__:
        error = error.__context__
    if isinstance(error, core.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        code = error.response.get("Error", {}).get("Code")
        if code == "NoSuchBucket":
            return OSError(f"The bucket of {address} does not exist.")
        if status == 404:
            return FileNotFoundError(f"There is nothing at {address}.")
        if status == 412:
            return ConditionFailed(f"{address} was changed by someone else.")
        if status == 403:
            return PermissionError(f"S3 refuses access to {address} ({code}). Check the AWS credentials.")
        transient = status == 429 or (status >= 500 and status != 501) or code in _TRANSIENT
    else:
        broken = (core.ConnectionError, core.HTTPClientError, core.IncompleteReadError)
        transient = isinstance(error, (*broken, transfers.RetriesExceededError))
    return (ConnectionError if transient else OSError)(f"S3 failed for {address}: {error}")
