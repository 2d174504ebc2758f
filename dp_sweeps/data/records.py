"""Reading records with their owners, and noticing a file that was given twice."""

import math
import string
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dp_sweeps.data.cells import Example, InputFile, Row, as_text, class_numbers, person_of
from dp_sweeps.data.ids import IdCheck, as_user
from dp_sweeps.data.readers import READERS, Reading
from dp_sweeps.spec.errors import InputError, flag
from dp_sweeps.store.text import MAX_RECORD_CHARS, too_long

Reader = Callable[[Row], Example]
_MOST_SAMPLED = 50_000
_LEAST_SAMPLED = 5  # of a file's records, unless all are
_LEAST_CHARS = 20  # Many people write the same short text, so in one file those do not count.
_MUCH = 1 / 3


class Record(NamedTuple):
    text: str  # empty when the row has none
    user: str | None  # None without a user column, or if the row has neither text nor id
    target: int  # as `stored_target` gives it
    content: Any  # what the task's encoder is given


def plain_text(row: Row) -> Example:
    return Example(as_text(row.cells[0]))


def read_rows(file: InputFile, reading: Reading, read: Reader) -> Iterator[tuple[Row, Example, str | None]]:
    """Each row, what `read` makes of it, and its user's id. No error quotes a cell."""
    for position, cells, user in READERS[file.format](file.path, reading):
        row = Row(cells, file, position)
        try:
            example = read(row)
            user = as_user(user) if reading.user_column else None
        except InputError:
            raise
        except TypeError as error:
            raise InputError(f"{row.place} has {error}.") from None
        except UnicodeError:
            raise InputError(f"{row.place} holds text that is not valid Unicode.") from None
        except ValueError:  # Such an error, as from `float`, would quote the cell.
            raise InputError(f"{row.place} has a value of the wrong kind for its column.") from None
        yield row, example, user


def stored_target(example: Example, row: Row, classes: Mapping[str, int]) -> int:
    """The 32 bits that the index holds for a target: a class's number, or the bits of a float32."""
    target = example.target
    if target is None or not example.text:
        return 0
    if not isinstance(target, str):
        if not math.isfinite(target) or abs(target) > np.finfo(np.float32).max:
            raise InputError(f"{row.place} has a number that is missing or not finite.")
        return int(np.float32(target).view(np.uint32))
    if target not in classes:
        raise InputError(
            f"{row.place} has a label that is not among {flag('labels')}. Add it there, or remove the record."
        )
    return classes[target]


def read_records(
    files: list[InputFile], reading: Reading, read: Reader = plain_text, labels: Sequence[str] = ()
) -> Iterator[Record]:
    """After the last record, what is doubtful about them all is added to the reading's doubts."""
    ids = IdCheck()
    repeats = RepeatCheck()
    classes = class_numbers(labels)
    for file in files:
        for row, example, user in read_rows(file, reading, read):
            text = example.text
            if example.target == "" and text:
                raise InputError(
                    f"{row.place} has text but no label in {reading.names[-2]!r}. "
                    "Fill it in, or remove the record."
                )
            target = 0 if example.target is None else stored_target(example, row, classes)
            if len(text) > MAX_RECORD_CHARS:
                raise too_long(row.place)
            if user == "" and text:
                raise InputError(
                    f"{row.place} has text but no id in {reading.user_column!r}. Every record needs its "
                    f"owner: check {flag('user_column')}, fill it in, or remove the record."
                )
            if user and not text and not user.strip(string.punctuation):
                user = None  # A row of dashes or of units is no one's.
            if user:
                ids.see(user, text, file, row.position)
            if text:
                repeats.see(text, user and person_of(user), file)
            yield Record(text, user or None, target, example.to_encode)
    reading.doubts.extend(ids.doubts())
    if repeated := repeats.found(within_a_file=not (reading.public or reading.user_column)):
        if repeated.by_others and not reading.public:
            effect = "Each copy counts as another individual, which weakens its author's guarantee."
            reading.doubts.append(f"{repeated.what}. {effect} Give each record once.")
        else:
            reading.warnings.append(f"{repeated.what}. Give each record once.")


class Repeated(NamedTuple):
    what: str
    by_others: bool  # whether the copies count as other individuals than the originals do


class RepeatCheck:
    """Finds a file that was given twice, in any format or in part, from a sample of its records.

    A record is sampled if its hash is below a limit that falls, so either all its copies are or none is.
    """

    def __init__(self) -> None:
        self._limit = 2**32
        self._files: list[InputFile] = []
        self._copies: dict[tuple[int, int, int, str | None], int] = {}  # by hash, length, file and user

    def see(self, text: str, user: str | None, file: InputFile) -> None:
        if not self._files or file is not self._files[-1]:
            self._files.append(file)
        hashed = zlib.crc32(text.encode())
        if hashed < self._limit:
            key = (hashed, len(text), len(self._files) - 1, user)
            self._copies[key] = self._copies.get(key, 0) + 1
            if len(self._copies) > _MOST_SAMPLED:
                self._limit //= 2
                self._copies = {key: n for key, n in self._copies.items() if key[0] < self._limit}

    def found(self, within_a_file: bool) -> Repeated | None:
        first: dict[tuple[int, int], int] = {}  # the first file that has each text
        chars: Counter[int] = Counter()
        sampled: Counter[int] = Counter()
        repeated: Counter[tuple[bool, int, int]] = Counter()  # characters, by `by_others` and the two files
        for (hashed, length, later, user), copies in self._copies.items():
            chars[later] += length * copies
            sampled[later] += 1
            earlier = first.setdefault((hashed, length), later)
            if earlier != later and (user is None or (hashed, length, earlier, user) in self._copies):
                repeated[user is None, earlier, later] += length * copies
            elif length >= _LEAST_CHARS and earlier != later:
                repeated[True, earlier, later] += length * copies
            elif length >= _LEAST_CHARS and within_a_file:
                repeated[True, later, later] += length * (copies - 1)
        for (by_others, *pair), size in sorted(repeated.items(), reverse=True):
            judged = [file for file in pair if sampled[file] >= _LEAST_SAMPLED or self._limit == 2**32]
            if any(size >= _MUCH * chars[file] for file in judged):
                one, other = (self._files[file].path for file in pair)
                whose = "its own records" if one is other else f"the records of {one}"
                return Repeated(f"{other} repeats many of {whose}, as if a file were given twice", by_others)
        return None
