"""A bottom-k sketch of a dataset's text and ids, by which shared people are recognised (Broder, 1997).

A passage is a line, or a whole record of several lines, reduced to its letters and digits. The sketch holds
a sample of the passages' hashes. `docs/reference/ledger.md` says what counts as evidence, and why.
"""

import base64
import hashlib
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from dp_sweeps.data.cells import person_of
from dp_sweeps.data.dataset import SKETCH_FILE, TRAINED_PREFIX, Dataset
from dp_sweeps.spec import InputError, Positive, Settings
from dp_sweeps.store.files import Format, Location
from dp_sweeps.store.workspace import machine_id, machine_key, state_folder

SKETCH = Format("sketch", 2)
TEXT_SAMPLES = 2**15
ID_SAMPLES = 2**12
Values = NDArray[np.uint64]  # The last 12 bits of each are its item's weight, and the others are its hash.

_MOST_WEIGHT = 0xFFF
_MANY_AUTHORS = 3  # A passage that so many individuals wrote is a stock phrase, and identifies no one.
_LEAST_SHARED = 3  # items, since one or two may coincide by chance
# For passages of at least so many letters and digits: the share that is evidence, and the least number.
# People who write on one narrow topic share up to half of that share by chance.
_SHARES_BY_LENGTH = {50: (0.01, 1), 30: (0.06, _LEAST_SHARED)}
_SHARE_OF_ALL = 0.2
_LEAST_WEIGHT = 60
_ID_WEIGHT = 60
_UNIQUE_ID = re.compile(r".+@.+|(?=.*\d).{16,}")  # An e-mail address or a UUID never coincides by chance.
_ASCII_MARKS = bytes(code for code in range(128) if not chr(code).isalnum() and chr(code) != "\n")
_BEYOND_ASCII = re.compile(r"[\x80-\U0010ffff]+")
_DECODED_AT_ONCE = 1000
_UINT64S = r"^([A-Za-z0-9+/]{32})*([A-Za-z0-9+/]{11}=|[A-Za-z0-9+/]{22}==)?$"  # in base64


class Sample(Settings):
    """All of a set's items whose hashes lie in the lowest share `rate` of their range."""

    encoded: Annotated[str, Field(pattern=_UINT64S)] = ""
    rate: Positive = 1.0

    @classmethod
    def of(cls, values: Values | Sequence[int], rate: float) -> Self:
        return cls(encoded=base64.b64encode(np.sort(np.asarray(values, "<u8")).tobytes()).decode(), rate=rate)

    @property
    def values(self) -> Values:
        return np.frombuffer(base64.b64decode(self.encoded), "<u8")

    def keyed(self, key: bytes) -> "Sample":
        """Without the key, no one can test it for a text. It compares only with others under that key."""
        values = self.values
        items = (value.to_bytes(8) for value in values.tolist())
        return Sample.of(_hashed(items, _weights(values), key), self.rate)


class Sketch(Settings):
    text_hash: str
    text: Sample
    common: Sample = Sample()  # those of the passages in `text` that many individuals wrote
    ids: Sample = Sample()  # of sensitive data with a user column, under a machine's key
    machine: str = ""  # the id of the machine whose key that is, if it is known
    vocabulary: Sample = Sample()  # of the text that `prepare` learned the tokenizer from

    @classmethod
    def read(cls, file: Location) -> Self:
        return cls.checked(SKETCH.read(file), f"{file} is damaged")

    def write(self, file: Location) -> None:
        SKETCH.write(file, self.model_dump())

    def keyed(self, key: bytes) -> "Sketch":
        samples = {name: getattr(self, name).keyed(key) for name in ("text", "common", "ids")}
        return Sketch(text_hash=self.text_hash, machine=self.machine, **samples)

    def shares_text(self, other: "Sketch") -> bool:
        """Whether both hold more of the same passages than different people would write alike."""
        if self.text_hash == other.text_hash:
            return True
        common = np.union1d(self.common.values, other.common.values)
        own = np.setdiff1d(self.text.values, common, assume_unique=True)
        theirs = np.setdiff1d(other.text.values, common, assume_unique=True)
        shared = _weights(np.intersect1d(own, theirs, assume_unique=True))
        rate = min(self.text.rate, other.text.rate)
        # For each text: its passages' weights, and the share of them that both samples could hold.
        sides = [(_weights(own), rate / self.text.rate), (_weights(theirs), rate / other.text.rate)]

        for length, (share, least) in _SHARES_BY_LENGTH.items():
            fewer = min(np.sum(weights >= length) * seen for weights, seen in sides)
            # Of a small file against a large dataset, the sample may hold only one or two passages.
            if np.sum(shared >= length) >= min(_LEAST_SHARED + share * fewer, max(least, fewer / 2)):
                return True
        smaller = min(weights.sum() * seen for weights, seen in sides)
        enough = len(shared) >= min(_LEAST_SHARED, len(own), len(theirs))
        return bool(enough and shared.sum() >= max(_LEAST_WEIGHT, _SHARE_OF_ALL * smaller))

    def has_other_key(self, other: "Sketch") -> bool:
        """Whether both have ids, which cannot be compared since two machines hashed them."""
        both_known = self.ids.encoded and other.ids.encoded and self.machine and other.machine
        return bool(both_known) and self.machine != other.machine

    def shares_ids(self, other: "Sketch") -> bool:
        shared = np.intersect1d(self.ids.values, other.ids.values)
        return bool(_weights(shared).sum() >= _LEAST_SHARED * _ID_WEIGHT)


class _Sampler:
    """Keeps the lowest values that it is given, each with its first few authors."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._limit = np.uint64(2**64 - 1)
        self._authors: dict[int, tuple[object, ...]] = {}

    def add(self, values: Values, authors: Sequence[object]) -> None:
        places = np.flatnonzero(values < self._limit)
        for place, value in zip(places.tolist(), values[places].tolist(), strict=True):
            known = self._authors.get(value, ())
            if len(known) < _MANY_AUTHORS and authors[place] not in known:
                self._authors[value] = (*known, authors[place])
        if len(self._authors) > 2 * self._size:
            self._prune()

    def sample(self, least_authors: int = 1) -> Sample:
        self._prune()
        values = [value for value, authors in self._authors.items() if len(authors) >= least_authors]
        return Sample.of(values, int(self._limit) / 2**64)

    def _prune(self) -> None:
        if len(self._authors) > self._size:
            values = np.sort(np.fromiter(self._authors, np.uint64))
            self._limit = values[self._size]
            self._authors = {value: self._authors[value] for value in values[: self._size].tolist()}


class Sketcher:
    """Only a sensitive text's authors are known, so only there can a passage be found to be common."""

    def __init__(self, sensitive: bool = False) -> None:
        self._text = _Sampler(TEXT_SAMPLES)
        self._ids = _Sampler(ID_SAMPLES)
        self._key = machine_key() if sensitive else None
        self._records = 0
        self._line_hashes = 0  # their sum, which neither the lines' order nor their grouping changes

    def add(self, texts: Sequence[str], users: Sequence[str | None] = ()) -> None:
        """A record without a user is an individual of its own."""
        passages: list[bytes] = []
        authors: list[object] = []
        for number, text in enumerate(texts):
            for line in filter(None, map(str.strip, text.split("\n"))):
                self._line_hashes += int.from_bytes(hashlib.sha256(line.encode()).digest())
            author = (users[number] if users else None) or self._records + number
            passages += _passages(text)
            authors += [author if self._key else None] * (len(passages) - len(authors))
        self._records += len(texts)
        lengths = np.fromiter(map(len, passages), np.uint64, len(passages))
        self._text.add(_hashed(passages, np.minimum(lengths, _MOST_WEIGHT), b""), authors)
        if self._key:
            written = {user for user in users if user}  # A sketch of version 1 has ids only as written.
            self._add_ids(written | set(map(person_of, written)), self._key)

    def _add_ids(self, users: set[str], key: bytes) -> None:
        """A unique id is added a second time, with a weight that makes it evidence by itself."""
        unique = set(filter(_UNIQUE_ID.fullmatch, users))
        for chosen, weight in ((users, _ID_WEIGHT), (unique, _LEAST_SHARED * _ID_WEIGHT)):
            ids = [user.encode(errors="surrogatepass") for user in chosen]
            self._ids.add(_hashed(ids, np.full(len(ids), weight, np.uint64), key), [None] * len(ids))

    def sketch(self) -> Sketch:
        return Sketch(
            text_hash=f"{self._line_hashes % 2**128:032x}",
            text=self._text.sample(),
            common=self._text.sample(_MANY_AUTHORS),
            ids=self._ids.sample(),
            machine=machine_id() if self._key else "",
        )


def sketch_of(dataset: Dataset) -> Sketch:
    """A dataset of version 1 has none, so one is made from its tokens, and kept on this machine."""
    manifest = dataset.manifest
    kept = state_folder() / "sketches" / f"{manifest.fingerprint}.json"
    for file in (dataset.path / SKETCH_FILE, kept):
        with suppress(InputError):
            sketch = Sketch.read(file)
            if sketch.text_hash == manifest.text_hash:
                return sketch
    sketch = _from_tokens(dataset)
    machine_key()  # It makes the state folder, which only its owner can open.
    sketch.write(kept)
    return sketch


def share_text(one: Dataset, other: Dataset) -> bool:
    return sketch_of(one).shares_text(sketch_of(other))


def _from_tokens(dataset: Dataset) -> Sketch:
    from tokenizers import Tokenizer

    dataset.verify()
    manifest = dataset.manifest
    sketcher = Sketcher()
    tokenizer = Tokenizer.from_file(str(dataset.tokenizer_path / "tokenizer.json"))
    for split in filter(None, (dataset.train, dataset.eval)):
        records = split.likely_records(by_user=manifest.unit.startswith("column:"))
        while batch := list(islice(records, _DECODED_AT_ONCE)):
            sketcher.add(tokenizer.decode_batch([ids.tolist() for ids in batch]))
    text = sketcher.sketch().text
    trained = manifest.public and manifest.tokenizer.startswith(TRAINED_PREFIX)
    return Sketch(text_hash=manifest.text_hash, text=text, vocabulary=text if trained else Sample())


def _passages(text: str) -> Iterator[bytes]:
    """Case, accents, spaces and punctuation are dropped, as exports and tokenizers change them."""
    if not text.isascii():
        text = _BEYOND_ASCII.sub(_letters, text)
    lines = text.encode().lower().translate(None, _ASCII_MARKS).split()
    yield from lines
    if len(lines) > 1:
        yield b"".join(lines)


def _letters(found: re.Match[str]) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", found[0]).casefold()))


def _hashed(items: Iterable[bytes], weights: Values, key: bytes) -> Values:
    digests = b"".join([hashlib.blake2b(item, digest_size=8, key=key).digest() for item in items])
    return np.frombuffer(digests, "<u8") & ~np.uint64(_MOST_WEIGHT) | weights


def _weights(values: Values) -> Values:
    return values & np.uint64(_MOST_WEIGHT)
