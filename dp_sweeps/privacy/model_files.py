"""The files of a model's folder, against the hashes in its statement."""

import re
from pathlib import Path
from typing import NamedTuple

from dp_sweeps.privacy.statement import JSON_FILE, TEXT_FILE, Statement
from dp_sweeps.store.files import Location, local_copy, names_in, names_under, sha256_of

WEIGHTS_FILE, ADAPTER_FILE = "model.safetensors", "adapter_model.safetensors"
_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|gguf|h5|msgpack|onnx|npz|pkl)")
_LOADED = re.compile(rf"(?!\.git/|\.cache/)({_WEIGHTS.pattern}|.*\.index\.json|adapter_config\.json)")
_MOST_NAMED = 8


def hashes_of(folder: Path) -> dict[str, str]:
    """Of every file but the statement's own two."""
    return {name: sha256_of(folder / name) for name in _names(folder)}


class Comparison(NamedTuple):
    """The names of the files in which a folder differs from its statement."""

    changed: list[str]
    absent: list[str]
    extra: list[str]

    @property
    def weights_at_fault(self) -> list[str]:
        """Those that could make the folder load other weights than the statement's."""
        unchecked = [name for name in (*self.absent, *self.extra) if _LOADED.fullmatch(name.lower())]
        return [name for name in self.changed if _WEIGHTS.fullmatch(name.lower())] + unchecked

    def warnings(self, folder: Location) -> list[str]:
        absent = f"Absent from {folder}, and so not checked: {listing(self.absent)}."
        extra = f"The statement does not cover these extra files in {folder}: {listing(self.extra)}."
        return [absent] * bool(self.absent) + [extra] * bool(self.extra)


def has_weights(folder: Location) -> bool:
    return any(_WEIGHTS.fullmatch(name.lower()) for name in names_in(folder))


def compare_files(statement: Statement, folder: Location) -> Comparison:
    names = _names(folder)
    listed = statement.files
    if not listed:  # A statement of version 1 has only the hash of the weights.
        listed = {WEIGHTS_FILE: statement.weights_sha256}
        names = [name for name in names if _LOADED.fullmatch(name.lower())]
    return Comparison(
        changed=[name for name in listed if name in names and _hash(folder / name) != listed[name]],
        absent=[name for name in listed if name not in names],
        extra=[name for name in names if name not in listed],
    )


def _names(folder: Location) -> list[str]:
    names = set(names_under(folder)) - {JSON_FILE, TEXT_FILE}
    return sorted(names, key=lambda name: (name.startswith("."), name))


def _hash(file: Location) -> str:
    with local_copy(file) as copy:
        return sha256_of(copy)


def listing(names: list[str]) -> str:
    rest = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(repr, names[:_MOST_NAMED])) + rest
