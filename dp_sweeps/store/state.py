"""What dp-sweeps remembers on this machine, apart from any workspace. Unlike the cache, it must be kept."""

import fcntl
import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dp_sweeps.spec.errors import InputError
from dp_sweeps.store.files import cache_folder, create_if_absent

STATE_VARIABLE = "XDG_STATE_HOME"


def state_folder() -> Path:
    """The folder may not exist yet. `machine_key` makes it."""
    return Path(os.environ.get(STATE_VARIABLE) or "~/.local/state", "dp-sweeps").expanduser().absolute()


def machine_key() -> bytes:
    """The key under which ids and texts are hashed, since both can be guessed. It stays on this machine."""
    file = state_folder() / "key"
    try:
        if not file.is_file():
            # Datasets of version 2 hashed their ids under a key in the cache.
            cached = cache_folder().parent / "overlap" / "id.key"
            create_if_absent(file, cached.read_bytes() if cached.is_file() else secrets.token_bytes(32))
        return file.read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot use {file.parent}, where dp-sweeps remembers which ledger each text has: {error}. "
            f"Set {STATE_VARIABLE} to a folder that you can write to and will keep."
        ) from None


def machine_id() -> str:
    """It tells one machine's key from another's, and reveals nothing of it."""
    return hashlib.sha256(machine_key()).hexdigest()[:16]


@contextmanager
def machine_lock() -> Iterator[None]:
    """Wait until no other process on this machine holds it."""
    with (state_folder() / "key").open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def base_file(sha256: str) -> Path:
    """It holds the path of the starting weights with this hash, which their adapters do not publish."""
    return state_folder() / "bases" / sha256


def in_a_job() -> bool:
    """Whether this is a Ray job, whose log anyone with access to the cluster can read."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
