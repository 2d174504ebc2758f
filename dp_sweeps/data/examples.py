"""Text or chats to evaluate on, with any labels. They are sampled and tokenised in memory alone."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dp_sweeps.data.cells import as_label
from dp_sweeps.data.chat_encoder import ChatEncoder
from dp_sweeps.data.chats import Chat
from dp_sweeps.data.inputs import InputFile, place_of
from dp_sweeps.data.readers import NoColumn, Reading
from dp_sweeps.data.records import decoded_rows, read_records
from dp_sweeps.data.sketch import Sketch, Sketcher
from dp_sweeps.data.split import chat_rows
from dp_sweeps.data.tokenizer import TextTokenizer
from dp_sweeps.spec.errors import InputError

SEQ_LEN = 512  # whatever the model's length, so that models with one tokenizer are scored on the same tokens
MAX_CHARS = 20_000  # of one record
_USUAL_LABEL = "label"
_SKETCHED_AT_ONCE = 256


class Example(NamedTuple):
    text: str
    label: str  # empty when the row has none
    chat: Chat | None = None


@dataclass(frozen=True)
class Sample:
    examples: list[Example]
    records: int  # with text, in all the files
    labels: dict[str, str]  # all that the files hold, each with the place where it first occurs
    sketch: Sketch | None = None  # of all the files' text


def read_sample(files: Sequence[InputFile], reading: Reading, label_column: str | None, most: int) -> Sample:
    """A seeded reservoir sample. Files are often sorted by label, so their first rows would be biased."""
    kept: list[tuple[int, Example]] = []
    labels: dict[str, str] = {}
    draws = random.Random(0)
    records = 0
    if reading.chats:
        found = (
            Example(record.text, "", record.chat)
            for record in read_records(list(files), reading)
            if record.text
        )
    else:
        found = (example for file in files for example in _read(file, reading, label_column, labels))
    sketcher = Sketcher(sensitive=not reading.public)
    for records, whole in enumerate(_sketched(found, sketcher), 1):
        example = whole._replace(text=whole.text[:MAX_CHARS])
        if len(kept) < most:
            kept.append((records, example))
        elif (place := draws.randrange(records)) < most:
            kept[place] = records, example
    if not kept:
        raise InputError("The input holds no text.")
    return Sample([example for _, example in sorted(kept)], records, labels, sketcher.sketch())


def _sketched(examples: Iterator[Example], sketcher: Sketcher) -> Iterator[Example]:
    while batch := list(islice(examples, _SKETCHED_AT_ONCE)):
        sketcher.add([example.text for example in batch])
        yield from batch


def rows_of_chats(
    chats: list[Chat], tokenizer: TextTokenizer, seq_len: int, warnings: list[str]
) -> NDArray[np.int32]:
    """[n, 2, S], as `Split.next_token_rows` would give them once prepared."""
    tokens, lengths, dropped = ChatEncoder(tokenizer, seq_len, chats[0].templated).encode(chats)
    if not len(tokens):
        raise InputError(f"No chat has a first reply that fits in {seq_len:,} tokens. Raise --seq-len.")
    if cut := int((dropped[:, 1] > 0).sum()):
        warnings.append(
            f"{cut:,} of {len(chats):,} chats lost their last turns, to fit in {seq_len:,} tokens."
        )
    lengths = lengths[lengths > 0]
    marked = np.full((len(lengths), lengths.max()), tokenizer.special.pad, np.int32)
    marked[np.arange(lengths.max()) < lengths[:, None]] = tokens
    return chat_rows(marked)


def sequences_of(
    texts: list[str], tokenizer: TextTokenizer, seq_len: int, most_tokens: int | None = None
) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """Each text cut evenly and framed, as `prepare` would; and the text that each sequence came from."""
    tokens, lengths = tokenizer.encode(texts)
    pieces = []
    for number, own in enumerate(np.split(tokens, np.cumsum(lengths)[:-1])):
        if size := len(own[:most_tokens]):
            count = -(-size // (seq_len - 2))
            pieces += [(number, piece) for piece in np.split(own[:size], np.arange(1, count) * size // count)]
    if not pieces:
        raise InputError("The model's tokenizer finds no token in the text.")
    special = tokenizer.special
    rows = np.full((len(pieces), max(len(piece) for _, piece in pieces) + 2), special.pad, np.int32)
    for row, (_, piece) in zip(rows, pieces, strict=True):
        row[0], row[1 : len(piece) + 1], row[len(piece) + 1] = special.cls, piece, special.sep
    return rows, np.array([number for number, _ in pieces])


def _read(
    file: InputFile, reading: Reading, label_column: str | None, labels: dict[str, str]
) -> Iterator[Example]:
    """Without `label_column`, the labels are those of a column named `label`, if there is one."""
    if file.format == "text" and label_column:
        raise InputError(f"{file.path} is plain text, so it has no column {label_column!r}.")
    column = None if file.format == "text" else label_column or _USUAL_LABEL
    reading = replace(reading, user_column=column, user_option="--label-column")
    try:
        yield from _examples(file, reading, labels)
    except NoColumn:  # raised before the first row
        if label_column:
            raise
        yield from _examples(file, replace(reading, user_column=None), labels)


def _examples(file: InputFile, reading: Reading, labels: dict[str, str]) -> Iterator[Example]:
    for number, text, label in decoded_rows(file, reading, as_label):
        if label and label not in labels:
            labels[label] = place_of(file, number)
        if text:
            yield Example(text, label or "")
