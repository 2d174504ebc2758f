"""Transient faults: S3 out of reach, or a full disk. Long work waits for them; other work reports them."""

import errno
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from dp_sweeps.spec import InputError, parse_number, show_duration

PATIENCE_VARIABLE = "DP_SWEEPS_PATIENCE"
_PATIENCE_SECONDS = "300"
_PAUSE_SECONDS = 1.0
_log = logging.getLogger(__name__)
_patience = 0.0  # for all threads
T = TypeVar("T")


def is_outage(error: BaseException) -> bool:
    full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    return full or isinstance(error, ConnectionError)


@contextmanager
def waiting_out_outages() -> Iterator[float]:
    """Enter this only after storage has answered once, so that a mistyped address still fails at once."""
    global _patience
    before = _patience
    try:
        _patience = parse_number(os.environ.get(PATIENCE_VARIABLE) or _PATIENCE_SECONDS)
    except InputError as error:
        raise InputError(f"{PATIENCE_VARIABLE} is a number of seconds: {error}") from None
    try:
        yield _patience
    finally:
        _patience = before


def retry_outages(call: Callable[[], T]) -> T:
    """Repeat `call` through an outage, for as long as `waiting_out_outages` allows."""
    failed_at = None
    while True:
        try:
            return call()
        except OSError as error:
            waited = 0 if failed_at is None else time.monotonic() - failed_at
            if not is_outage(error) or waited >= _patience:
                raise
            if failed_at is None:
                failed_at = time.monotonic()
                _log.warning("%s. Trying again for %s.", str(error).rstrip("."), show_duration(_patience))
            time.sleep(_PAUSE_SECONDS)


@contextmanager
def every(seconds: float, call: Callable[[], None]) -> Iterator[None]:
    """Repeat `call` in a thread of its own during the block, so that a slow one holds up no run."""
    stop = threading.Event()

    def repeat() -> None:
        while True:
            with suppress(OSError):  # the work itself reports storage that stays away
                call()
            if stop.wait(seconds):
                return

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
