"""A sample of records to evaluate on. It is read and encoded as `prepare` would, but only in memory."""

import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from dp_sweeps.data.cells import Example, InputFile, Row, class_numbers
from dp_sweeps.data.readers import FIELD_WITHIN, NoColumn, Reading, read_rows, stored_target
from dp_sweeps.data.sketch import Sketch, Sketcher
from dp_sweeps.data.split import Split
from dp_sweeps.preparation.index import split_in_memory
from dp_sweeps.spec.errors import InputError
from dp_sweeps.tasks import labelled, text
from dp_sweeps.tasks.base import Task
from dp_sweeps.tasks.encoding import Encoder

SEQ_LEN = 512  # whatever the model's length, so that models with one tokenizer are scored on the same tokens
_MOST_CHARS = 20_000  # of one record
_SKETCHED_AT_ONCE = 256


class Sampled(NamedTuple):
    row: Row
    example: Example


@dataclass(frozen=True)
class RecordSample:
    task: Task
    chosen: list[Sampled]
    records: int  # with text, in all the files
    labels: dict[str, str]  # all that the files hold, each with the place where it first occurs
    sketch: Sketch  # of all the files' text


def read_sample(files: Sequence[InputFile], reading: Reading, task: Task, most: int) -> RecordSample:
    """A seeded reservoir sample. Files are often sorted by label, so their first rows would be biased."""
    kept: list[tuple[int, Sampled]] = []
    labels: dict[str, str] = {}
    draws = random.Random(0)
    sketcher = Sketcher(sensitive=not reading.public)
    found = (each for file in files for each in _read(file, reading, task) if each.example.text)
    records = 0
    for records, (row, example) in enumerate(_sketched(found, sketcher), 1):
        if isinstance(example.target, str) and example.target and example.target not in labels:
            labels[example.target] = row.place
        sampled = Sampled(row._replace(cells=()), example._replace(text=example.text[:_MOST_CHARS]))
        if len(kept) < most:
            kept.append((records, sampled))
        elif (place := draws.randrange(records)) < most:
            kept[place] = (records, sampled)
    if not kept:
        raise InputError("The input holds no text.")
    if labels and task is text.TASK:
        task = labelled.TASK
    return RecordSample(task, [sampled for _, sampled in sorted(kept)], records, labels, sketcher.sketch())


def _read(file: InputFile, reading: Reading, task: Task) -> Iterator[Sampled]:
    """Plain text is read with its labels, if the file has a column named `label`."""
    rows = read_rows(file, reading, task.read)
    if task is text.TASK:
        columns = {**reading.columns, "label_column": "label"}
        with_labels = read_rows(file, replace(reading, columns=columns), labelled.TASK.read)
        with suppress(NoColumn):  # A reader raises it within so many rows, or not at all.
            rows = chain(list(islice(with_labels, FIELD_WITHIN)), with_labels)
    return (Sampled(row, example) for row, example, _ in rows)


def _sketched(found: Iterator[Sampled], sketcher: Sketcher) -> Iterator[Sampled]:
    while batch := list(islice(found, _SKETCHED_AT_ONCE)):
        sketcher.add([each.example.text for each in batch])
        yield from batch


def texts_of(chosen: Sequence[Sampled]) -> list[Sampled]:
    """The records as plain text, without their targets."""
    return [Sampled(row, Example(example.text)) for row, example in chosen]


def split_of(
    chosen: Sequence[Sampled], task: Task, encoder: Encoder, most_tokens: int | None = None
) -> Split:
    """The records as a split in which each is one individual. `most_tokens` first cuts each one short."""
    classes = class_numbers(encoder.labels)
    targets = np.array([stored_target(example, row, classes) for row, example in chosen])
    encoded = encoder.fitted(encoder.encode([example.to_encode for _, example in chosen]), targets)
    if not len(encoded.tokens):
        raise InputError(encoder.why_empty())
    if most_tokens:
        encoded = encoded.truncated(most_tokens)
    return split_in_memory(encoded, targets, encoder.layout(task.name), encoder.width)
