"""Who owns which tokens: records grouped by individual on disk, cut or packed into sequences, and split."""

import hashlib
import secrets
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dp_sweeps.data import dataset
from dp_sweeps.data.cells import person_of
from dp_sweeps.data.dataset import FIRSTS_ROW, INDEX_ROW, INDEX_ROW_V1, SplitSize
from dp_sweeps.data.split import Layout, Split
from dp_sweeps.spec import RunError
from dp_sweeps.tasks.encoding import Encoded

HELD_OUT_EVERY = 50
Held = Callable[[NDArray], NDArray[np.bool_]]  # whether each of some individuals is held out
_RECORDS_AT_ONCE = 4096
_SEQUENCES_AT_ONCE = 65_536


class Owners:
    """A scratch table of records. SQLite sorts it on disk, so memory does not grow with the corpus.

    The table holds a keyed hash of each id, under a key that exists only in this object. Individuals are
    numbered in order of first appearance, which says nothing about their ids.
    """

    def __init__(self, table: sqlite3.Connection, by_user: bool) -> None:
        self.by_user = by_user
        self._count = 0
        self._key = secrets.token_bytes(32)
        self._table = table
        self._table.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA temp_store = FILE;"
            "CREATE TABLE records (start INTEGER, length INTEGER, label INTEGER, owner)"
        )

    def add(
        self, users: Sequence[str | None], starts: list[int], lengths: list[int], labels: list[int]
    ) -> None:
        numbers = range(self._count, self._count + len(users))
        hashes = {user: self._hashed(person_of(user or "")) for user in set(users)}
        owners = [hashes[user] for user in users] if self.by_user else numbers
        self._table.executemany(
            "INSERT INTO records VALUES (?, ?, ?, ?)", zip(starts, lengths, labels, owners, strict=True)
        )
        self._count += len(users)

    def finish(self) -> None:
        """Make the table of `people`, with a row for each individual, in order."""
        self._table.execute(
            "CREATE TABLE people AS SELECT owner, count(*) AS records, sum(length) AS tokens FROM records "
            "GROUP BY owner ORDER BY min(rowid)"
            if self.by_user
            else "CREATE VIEW people AS SELECT rowid AS rowid, 1 AS records, length AS tokens FROM records"
        )

    def largest_share(self) -> float:
        """Of all the records, the share that one individual owns at most."""
        return float(self._table.execute("SELECT max(records) FROM people").fetchone()[0] / self._count)

    def held_out(self) -> Held | None:
        """Choose whole individuals who own 1/50 of the tokens, to within a factor of 2, if that is possible.

        They are every 50th individual, if those have that share. Otherwise they are spread evenly over the
        individuals who own less than it.
        """
        count, tokens, usual = self._table.execute(
            "SELECT count(*), sum(tokens), sum(tokens * (rowid % ? = 2)) FROM people", (HELD_OUT_EVERY,)
        ).fetchone()
        target = tokens / HELD_OUT_EVERY
        if count < HELD_OUT_EVERY:
            return None
        if target / 2 <= usual <= target * 2:
            return _every_fiftieth
        small = "FROM people WHERE tokens BETWEEN 1 AND ?"
        (available,) = self._table.execute(f"SELECT total(tokens) {small}", (target,)).fetchone()
        held = np.zeros(count, bool)
        taken = passed = 0
        for row, size in self._table.execute(f"SELECT rowid, tokens {small} ORDER BY rowid", (target,)):
            passed += size
            if taken + size / 2 <= target * passed / available:
                held[row - 1] = True
                taken += size
        return held.take if taken >= target / 2 else None

    def grouped(self) -> Iterator[NDArray[np.int64]]:
        """Rows of (individual, start, length, label), one for each record, in that order.

        Records without tokens are left out, but for one that keeps an individual who has no other.
        """
        query = "SELECT rowid, start, length, label FROM records ORDER BY rowid"
        if self.by_user:
            query = (
                "SELECT people.rowid, start, length, label FROM records CROSS JOIN people USING (owner) "
                "ORDER BY people.rowid, length = 0, records.rowid"
            )
        cursor = self._table.execute(query)
        individual = last = -1
        while fetched := cursor.fetchmany(_RECORDS_AT_ONCE):
            rows = np.array(fetched, np.int64)
            is_first = np.diff(rows[:, 0], prepend=last) != 0
            last = rows[-1, 0]
            rows[:, 0] = individual + np.cumsum(is_first)
            individual = rows[-1, 0]
            rows = rows[is_first | (rows[:, 2] > 0)]
            if len(rows):
                yield rows

    def _hashed(self, user: str) -> bytes:
        return hashlib.blake2b(user.encode(errors="surrogatepass"), key=self._key, digest_size=16).digest()


@contextmanager
def grouping_by_owner(folder: Path, by_user: bool) -> Iterator[Owners]:
    path = folder / "owners.sqlite"
    try:
        with closing(sqlite3.connect(path)) as table:
            yield Owners(table, by_user)
    except sqlite3.OperationalError as error:
        raise RunError(f"Cannot sort the records: {error}. Is {folder.parent} or $TMPDIR full?") from None
    path.unlink()


def hashed_as_version_1(layout: Layout) -> bool:
    """Whether version 1 could hold this data. It then keeps that fingerprint, and stored runs their ids."""
    return layout.kind == "text" and not layout.packed


class SplitWriter:
    """Appends sequences, given in order of individual, and numbers the individuals anew from 0."""

    def __init__(self, folder: Path, name: str, layout: Layout) -> None:
        self._index = folder / dataset.INDEX_FILE.format(name)
        self._firsts = folder / dataset.FIRSTS_FILE.format(name)
        self._packs = folder / dataset.PACKS_FILE.format(name) if layout.packed else None
        self._hashed_row = INDEX_ROW_V1 if hashed_as_version_1(layout) else INDEX_ROW
        self._pieces = self._sequences = self._individuals = 0
        self._last = -1
        self.digest = hashlib.sha256()

    def add(self, pieces: NDArray, opens: NDArray[np.bool_]) -> None:
        """`opens` says which pieces begin a sequence."""
        if not len(pieces):
            return
        is_first = np.diff(pieces["individual"].astype(np.int64), prepend=self._last) != 0
        assert opens[is_first].all(), "A sequence would mix individuals."
        rows = pieces.copy()
        rows["individual"] = self._individuals - 1 + np.cumsum(is_first)
        append(self._index, rows)
        append(self._firsts, (self._sequences + np.flatnonzero(is_first[opens])).astype(FIRSTS_ROW))
        if self._packs:
            append(self._packs, (self._pieces + np.flatnonzero(opens)).astype(FIRSTS_ROW))
        self.digest.update(rows[list(self._hashed_row.names or ())].astype(self._hashed_row).tobytes())
        self._last = int(pieces["individual"][-1])
        self._pieces += len(rows)
        self._sequences += int(opens.sum())
        self._individuals += int(is_first.sum())

    def finish(self) -> SplitSize | None:
        if not self._sequences:
            return None
        append(self._firsts, np.array([self._sequences], FIRSTS_ROW))
        if self._packs:
            append(self._packs, np.array([self._pieces], FIRSTS_ROW))
        return SplitSize(sequences=self._sequences, individuals=self._individuals)


def _sequences(owners: Owners, layout: Layout, width: int) -> Iterator[tuple[NDArray, NDArray[np.bool_]]]:
    """Pieces of records in order of individual, and whether each begins a sequence.

    Packing is next-fit, in the input's order: a piece joins the sequence before it if that is the same
    individual's, has room, and does not stop in the middle of a record.
    """
    gap = layout.separators
    owner = -1
    room = 0
    for records in owners.grouped():
        for pieces in _cut(records, width):
            opens = np.ones(len(pieces), bool)
            fields = pieces[["individual", "length", "ends"]].tolist() if layout.packed else ()
            for number, (individual, length, ends) in enumerate(fields):
                if individual == owner and gap + length <= room:
                    opens[number] = False
                    room -= gap + length
                else:
                    owner = individual
                    room = width - length
                if not ends:
                    room = 0
            yield pieces, opens


class Splits(NamedTuple):
    train: SplitSize
    eval: SplitSize | None
    individuals: int  # in both
    by_individual: bool  # whether whole individuals were held out, and not every 50th sequence
    hashes: tuple[str, str]  # of each split's index


def write_splits(folder: Path, owners: Owners, layout: Layout, width: int, hold_out: bool) -> Splits:
    """Write the index of each split. A sequence holds at most `width` stored values."""
    owners.finish()
    is_held = owners.held_out() if hold_out else None
    train = SplitWriter(folder, "train", layout)
    held_out = SplitWriter(folder, "eval", layout)
    done = individuals = 0
    for pieces, opens in _sequences(owners, layout, width):
        if is_held:
            held = is_held(pieces["individual"])
        else:
            held = _every_fiftieth(done - 1 + np.cumsum(opens)) & hold_out
        train.add(pieces[~held], opens[~held])
        held_out.add(pieces[held], opens[held])
        done += int(opens.sum())
        individuals = int(pieces["individual"][-1]) + 1
    train_size = train.finish()
    assert train_size
    hashes = (train.digest.hexdigest(), held_out.digest.hexdigest())
    return Splits(train_size, held_out.finish(), individuals, is_held is not None, hashes)


def split_in_memory(encoded: Encoded, targets: NDArray, layout: Layout, width: int) -> Split:
    """The split that `prepare` would make of these records, if each were an individual of its own."""
    lengths = encoded.lengths
    records = np.stack([np.arange(len(lengths)), np.cumsum(lengths) - lengths, lengths, targets], 1)
    index = np.concatenate(list(_cut(records[lengths > 0], width)))
    firsts = np.searchsorted(index["individual"], np.arange(len(lengths) + 1))
    return Split(index, None, firsts, layout, [encoded.tokens])


def _every_fiftieth(numbers: NDArray) -> NDArray[np.bool_]:
    return numbers % HELD_OUT_EVERY == 1  # from the second on, so that two are enough to split


def append(path: Path, array: NDArray) -> None:
    with path.open("ab") as file:
        file.write(array.tobytes())


def _cut(records: NDArray[np.int64], width: int) -> Iterator[NDArray]:
    """Each record as the fewest pieces of at most `width` tokens, evenly, so that none is a stub."""
    individual, start, length, label = records.T
    pieces = np.maximum(-(-length // width), 1)
    ends = np.cumsum(pieces)
    for low in range(0, ends[-1], _SEQUENCES_AT_ONCE):
        numbers = np.arange(low, min(low + _SEQUENCES_AT_ONCE, ends[-1]))
        of = np.searchsorted(ends, numbers, side="right")
        piece = numbers - (ends - pieces)[of]
        begin, end = (edge * length[of] // pieces[of] for edge in (piece, piece + 1))
        rows = np.zeros(len(numbers), INDEX_ROW)
        rows["start"], rows["length"], rows["individual"] = start[of] + begin, end - begin, individual[of]
        rows["label"], rows["ends"] = label[of], (end == length[of]) & (end > 0)
        yield rows
