"""Putting a run's exported model in place, on a disk or on S3. It is whole once its statement is there.

Files are moved into the folder, which is never replaced: it may be a link, a mount or the current folder.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dp_sweeps.privacy.statement import JSON_FILE
from dp_sweeps.privacy.verification import ADAPTER_FILE, WEIGHTS_FILE
from dp_sweeps.private_run.record import PrivateRun
from dp_sweeps.spec.errors import InputError, flag
from dp_sweeps.store.files import Location, locate, names_in, names_under, publish_folder, staging_folder
from dp_sweeps.store.s3 import S3Path
from dp_sweeps.store.workspace import Workspace

_UPLOADING = ".uploading"  # holds the run's name, so that only this run writes over what a kill left
# An adapter has some of these, and a merged model has the others.
_OF_ONE_FORM = (WEIGHTS_FILE, "config.json", "generation_config.json", ADAPTER_FILE, "adapter_config.json")


def check(folder: Location, run: str, workspace: Workspace) -> None:
    """Refuse a folder that cannot be written, or that holds anything but what this run put there."""
    if f"{_real(workspace.root)}/".startswith(f"{_real(folder)}/"):
        raise InputError(
            f"{folder} is for publishing, and would hold the workspace, which is not. Give a "
            f"{flag('workspace')} outside it, or another {flag('out')}.",
            field="out",
        )
    _check_is_free(folder, run)
    if isinstance(folder, S3Path):
        folder.check_writable()
        return
    real = Path(os.path.realpath(folder))
    nearest = next(each for each in (real, *real.parents) if os.path.lexists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(
            f"Cannot write the model under {nearest}. Choose another {flag('out')}.", field="out"
        )


@contextmanager
def building(out: Location, run: str) -> Iterator[Path]:
    """An empty folder, whose files become those of `out` if the block succeeds."""
    out = _real(out)
    _check_is_free(out, run)  # again, since training may have taken days
    out.mkdir(0o777, parents=True, exist_ok=True)
    mark = out / _UPLOADING
    mark.write_bytes(run.encode())
    with staging_folder(out, inside=True) as built:
        mode = built.stat().st_mode & 0o666  # the umask's, where safetensors would leave 0600
        yield built
        for name in (JSON_FILE, *_OF_ONE_FORM):  # A start may have been killed before it recorded its export.
            (out / name).unlink(missing_ok=True)
        for name in names_under(built):
            (built / name).chmod(mode)
        publish_folder(built, out, JSON_FILE)
    mark.unlink(missing_ok=True)


def find(run: PrivateRun, workspace: Workspace, out: Location | None) -> Location | None:
    """Where a finished run's model is now. It may have been moved, alone or with its workspace."""
    places = workspace.places_of(locate(run.exported)) if run.exported else []
    whole = (place for place in (*places, out) if place and (place / JSON_FILE).is_file())
    return next((place for place in whole if holds(place, run.name)), None)


def holds(folder: Location, run: str) -> bool:
    """Whether `folder` is an export of this run, or the start of one."""
    statement = folder / JSON_FILE
    mark = folder / _UPLOADING
    if statement.is_file():
        # Only the start is searched, since the statement's ledger names other runs too.
        start = statement.read_bytes().partition(b'"dataset"')[0]
        return f'"run": "{run}"'.encode() in start
    return mark.is_file() and mark.read_bytes() == run.encode()


def _check_is_free(folder: Location, run: str) -> None:
    contents = folder.files() if isinstance(folder, S3Path) else names_in(folder)
    if (folder.is_file() or any(contents)) and not holds(folder, run):
        raise InputError(f"{folder} exists and is not empty. Choose another {flag('out')}.", field="out")


def _real(place: Location) -> Location:
    return Path(os.path.realpath(place)) if isinstance(place, Path) else place
