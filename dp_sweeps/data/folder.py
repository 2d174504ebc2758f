"""Putting a finished dataset in place, so that no failure leaves one that opens and is wrong."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dp_sweeps.data.manifest import DATASET, LEDGER_FILE, MANIFEST_FILE, UNFINISHED, is_dataset
from dp_sweeps.spec.errors import InputError
from dp_sweeps.store.files import Location, names_under, publish_folder, staging_folder
from dp_sweeps.store.s3 import S3Path

_OURS = re.compile(
    r"(manifest|ledger-address|sketch)\.json|tokens-\d+\.bin|(train|eval)-(index|packs|firsts)\.bin"
    r"|tokenizer(/tokenizer(_config)?\.json)?|(.*/)?\.DS_Store"
)


def check_replaceable(out: Location) -> None:
    """`out` must be absent, empty, or a dataset and nothing else."""
    if not out.exists():
        return
    if out.is_file() or not out.is_dir():
        raise InputError(f"--out must be a folder, and {out} is a file.")
    if isinstance(out, S3Path):
        names = (file.relative_to(out) for file in out.files())
    elif out.is_mount() or out == Path.cwd():
        raise InputError(f"--out is replaced as a whole, which {out} cannot be. Name a new folder inside it.")
    else:
        names = (entry.relative_to(out).as_posix() for entry in out.rglob("*"))
    ours = is_dataset(out)
    for name in names:
        if not (ours and _OURS.fullmatch(name)):
            raise InputError(
                f"{out} holds {name}, which is no part of a dataset. Choose a new or empty folder."
            )


def described(folder: Location) -> dict[str, Any]:
    """What the manifest says, even that of an unfinished upload. Nothing, if it cannot be read."""
    with suppress(InputError):
        return DATASET.read(folder / MANIFEST_FILE)
    return {}


@contextmanager
def replacing_folder(out: Location, private: bool) -> Iterator[Path]:
    """A folder whose dataset replaces `out` if the block succeeds. Only its owner may enter a private one."""
    if isinstance(out, S3Path):
        out.check_writable()
    with staging_folder(out, 0o700 if private else 0o777) as built:
        yield built
        check_replaceable(out)  # again, since the work may have taken hours
        obsolete = []
        if isinstance(out, S3Path):
            obsolete = _begin_upload(built, out)
        elif (out / LEDGER_FILE).is_file() and _keeps_ledger(out, built):
            shutil.copy(out / LEDGER_FILE, built)
        publish_folder(built, out, MANIFEST_FILE, obsolete)


def _keeps_ledger(out: Location, built: Path) -> bool:
    """Whether the ledger's pointer stays: it goes only if both the name and the text are known to differ."""
    earlier, new = described(out), described(built)
    return (
        not {"name", "text_hash"} <= earlier.keys()
        or earlier["name"].casefold() == new["name"].casefold()
        or earlier["text_hash"] == new["text_hash"]
    )


def _begin_upload(built: Path, out: S3Path) -> list[str]:
    """S3 cannot rename a folder, so mark the dataset there as unfinished. Returns the files to delete."""
    (built / LEDGER_FILE).unlink(missing_ok=True)  # Only the pointer at `out` counts.
    kept = {*names_under(built), *([LEDGER_FILE] if _keeps_ledger(out, built) else [])}
    earlier = described(out)
    if earlier.get("sha256") != described(built)["sha256"]:  # else a reader meanwhile is not disturbed
        whose: dict[str, Any] = {key: earlier[key] for key in ("name", "text_hash") if key in earlier}
        DATASET.write(out / MANIFEST_FILE, {UNFINISHED: True, **whose})
    return [name for name in names_under(out) if name not in kept and _OURS.fullmatch(name)]
