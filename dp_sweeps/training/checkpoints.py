"""A run's checkpoints: safetensors files, so that loading one runs no code."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from dp_sweeps.store.files import Format, Location, local_copy, names_in, replacing
from dp_sweeps.store.outages import retry_outages

CHECKPOINT = Format("checkpoint", 1)
KEPT = 2  # the older one serves if the newest is damaged
_log = logging.getLogger(__name__)


def save(folder: Location, step: int, state: dict[str, Any], notes: dict[str, Any]) -> None:
    from safetensors.torch import save_file  # It loads torch.

    name = f"{step:012}.safetensors"

    def write() -> None:
        with replacing(folder / name) as scratch, full_disk_as_os_error(scratch):
            save_file(state, scratch, {"dp_sweeps": CHECKPOINT.dumps(notes)})

    retry_outages(write)
    names = names_in(folder)
    unfinished = [each for each in names if each.startswith(".") and each[-len(name) :] <= name]
    for old in [each for each in _newest_first(names) if each <= name][KEPT:] + unfinished:
        (folder / old).unlink(missing_ok=True)


@contextmanager
def full_disk_as_os_error(place: Path) -> Iterator[None]:
    """safetensors gives a full disk's error number only as text."""
    try:
        yield
    except SafetensorError as error:
        if number := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1])), str(place)) from None
        raise


def restore(folder: Location, state: dict[str, Any]) -> dict[str, Any] | None:
    """Fill `state` from the newest whole checkpoint and return its notes; `None` if there is none."""
    for name in _newest_first(names_in(folder)):
        try:
            with local_copy(folder / name) as file, safe_open(file, "pt") as stored:
                notes = CHECKPOINT.loads(stored.metadata()["dp_sweeps"], folder / name)
                for key, tensor in state.items():
                    tensor.copy_(stored.get_tensor(key))
                return notes
        except SafetensorError as error:
            _log.warning("Passing over the damaged checkpoint %s: %s", folder / name, error)
    return None


def _newest_first(names: list[str]) -> list[str]:
    return [name for name in reversed(names) if re.fullmatch(r"\d+\.safetensors", name)]
