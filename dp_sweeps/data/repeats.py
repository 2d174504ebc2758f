"""Finding a file that was given twice, in any format or in part, from a sample of its records."""

import zlib
from collections import Counter
from typing import NamedTuple

from dp_sweeps.data.inputs import InputFile

_MOST_SAMPLED = 50_000
_LEAST_SAMPLED = 5  # of a file's records, unless all are
_LEAST_CHARS = 20  # Many people write the same short text, so in one file those do not count.
_MUCH = 1 / 3


class Repeated(NamedTuple):
    what: str
    by_others: bool  # whether the copies count as other individuals than the originals do


class RepeatCheck:
    """A record is sampled if its hash is below a limit that falls, so all its copies are or none is."""

    def __init__(self) -> None:
        self._limit = 2**32
        self._files: list[InputFile] = []
        self._copies: Counter[tuple[int, int, int, str | None]] = Counter()  # by hash, length, file and user

    def see(self, text: str, user: str | None, file: InputFile) -> None:
        if not self._files or file is not self._files[-1]:
            self._files.append(file)
        if (hashed := zlib.crc32(text.encode())) < self._limit:
            self._copies[hashed, len(text), len(self._files) - 1, user] += 1
            if len(self._copies) > _MOST_SAMPLED:
                self._limit //= 2
                self._copies = Counter({key: n for key, n in self._copies.items() if key[0] < self._limit})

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
