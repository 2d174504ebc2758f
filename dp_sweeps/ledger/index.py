"""This machine's index of sensitive texts, which leads from a text to its ledger in any workspace.

Each text has a folder, named by a keyed hash. It holds the text's name and keyed sketch and, once the text
has an entry in a ledger, a pointer to that ledger.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from dp_sweeps.data.manifest import LEDGER_FILE
from dp_sweeps.data.sketch import Sketch
from dp_sweeps.spec.settings import Settings, as_input_error
from dp_sweeps.store.files import Format, names_in
from dp_sweeps.store.state import machine_key, state_folder

INDEXED_TEXT = Format("indexed-text", 1)
_FILE = "text.json"


class IndexedText(Settings):
    name: str
    sketch: Sketch  # as `keyed` gives it


def keyed_hash(text_hash: str) -> str:
    return hashlib.blake2b(text_hash.encode(), key=machine_key(), digest_size=16).hexdigest()


def keyed(sketch: Sketch) -> Sketch:
    return sketch.keyed(machine_key()).model_copy(update={"text_hash": keyed_hash(sketch.text_hash)})


def pointer_file(text_hash: str) -> Path:
    return state_folder() / "texts" / keyed_hash(text_hash) / LEDGER_FILE


def is_indexed(text_hash: str) -> bool:
    return pointer_file(text_hash).with_name(_FILE).is_file()


def remember(name: str, sketch: Sketch) -> None:
    text = IndexedText(name=name, sketch=keyed(sketch))
    INDEXED_TEXT.write(pointer_file(sketch.text_hash).with_name(_FILE), text.model_dump())


def indexed_texts() -> Iterator[tuple[IndexedText, Path]]:
    """Each text, and the place of its pointer."""
    for name in names_in(folder := state_folder() / "texts"):
        if (file := folder / name / _FILE).is_file():
            with as_input_error(f"{file} is damaged"):
                text = IndexedText.model_validate(INDEXED_TEXT.read(file))
            yield text, file.with_name(LEDGER_FILE)
