"""Public stand-in text that needs no download, and records set aside from it to play sensitive ones."""

import importlib.util
import json
import os
import re
import sysconfig
import textwrap
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from dp_sweeps.data.cells import plain_text
from dp_sweeps.data.inputs import find_files
from dp_sweeps.data.readers import Reading, read_records
from dp_sweeps.spec import InputError
from dp_sweeps.store.files import StrPath, local_path, write_bytes

_PUBLIC_CHARS = 8_000_000
_MESSAGE_CHARS = 120  # about four of the demo's sequences
_LEAST_MESSAGES = 20
_SKIPPED = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "__pycache__"}
_ROLE = re.compile(r":(?:\w+:)+(?=`)|`+~?")  # reStructuredText's :class:`~Name`
_WORD = re.compile(r"[(\"'*]*[A-Za-z][a-z]*(?:['-][A-Za-z]+)*[)\"'*]*[.,;:?!]?\)?")
_CODE = re.compile(
    r"(def|class|import|from|return|assert|raise) .*[(_.=]\w|.*[{}]$|[\w.\[\], ]+ [-+*]?= |#|//|\.\. "
)


def write_corpus(path: StrPath) -> None:
    """Write the prose of Python's and torch's docstrings, importing none, as JSON Lines: `text`, `source`."""
    seen: set[str] = set()
    rows: list[dict[str, object]] = []
    for source, file in _source_files():
        for docstring in _docstrings(file.read_text(encoding="utf-8", errors="replace")):
            paragraphs = [text for text in dict.fromkeys(prose(docstring)) if text not in seen]
            seen.update(paragraphs)
            if paragraphs:
                rows.append({"text": "\n".join(paragraphs), "source": source})
    _write_lines(path, rows)


def prose(docstring: str) -> Iterator[str]:
    """The paragraphs that are mostly words, each as one line, without doctests or lines of code."""
    for block in re.split(r"\n\s*\n", docstring):
        lines = map(str.strip, block.partition(">>>")[0].splitlines())
        kept = " ".join(line for line in lines if line.strip("-=~^*+| ") and not _CODE.match(line))
        words = _ROLE.sub("", kept).split()
        if len(words) >= 4 and sum(1 for word in words if _WORD.fullmatch(word)) >= 0.65 * len(words):
            yield " ".join(words)


def _docstrings(code: str) -> Iterator[str]:
    """Triple-quoted strings that begin a line. Parsing every file instead would take ten times as long."""
    parts = code.split('"""')
    for before, inside in zip(parts[::2], parts[1::2], strict=False):
        if before.rpartition("\n")[2].strip() in ("", "r"):
            yield inside


def _source_files() -> Iterator[tuple[str, Path]]:
    roots = {"python": Path(sysconfig.get_path("stdlib"))}
    if (torch := importlib.util.find_spec("torch")) and torch.origin:
        roots["torch"] = Path(torch.origin).parent
    for name, root in roots.items():
        for folder, folders, files in os.walk(root):
            folders[:] = sorted(set(folders) - _SKIPPED)
            for file in (Path(folder, file) for file in sorted(files) if file.endswith(".py")):
                yield f"{name}/{file.relative_to(root).as_posix()}", file


def set_aside(inputs: Sequence[StrPath], text_column: str | None, public: Path, messages: Path) -> list[str]:
    """Write the demo's two corpora as JSON Lines, and return warnings. Each message is one individual's.

    A third of the records are set aside. Their text decides which, so no record is on both sides.
    """
    warnings: list[str] = []
    reading = Reading(True, {"text_column": text_column}, warnings=warnings)
    kept: list[dict[str, object]] = []
    aside: list[str] = []
    size = 0
    for text, *_ in read_records(find_files(inputs, None, warnings), reading, plain_text):
        if zlib.crc32(text.encode()) % 3:
            kept.append({"text": text})
            size += len(text)
            if size >= _PUBLIC_CHARS:
                break
        else:
            aside += textwrap.wrap(text, _MESSAGE_CHARS)
    if len(aside) < _LEAST_MESSAGES or not size:
        raise InputError("This is too little text for the demo: it needs about 10 kB, in several records.")
    _write_lines(public, kept)
    _write_lines(messages, ({"text": text, "author": number} for number, text in enumerate(aside, 1)))
    return warnings


def _write_lines(path: StrPath, rows: Iterable[dict[str, object]]) -> None:
    write_bytes(local_path(path), "".join(json.dumps(row) + "\n" for row in rows).encode())
