"""Who owns which tokens: records grouped by individual, cut or packed into sequences, and split."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dp_sweeps.data import dataset
from dp_sweeps.data.dataset import FIRSTS_ROW, INDEX_ROW, INDEX_ROW_V1, SplitSize
from dp_sweeps.data.split import Layout, Split
from dp_sweeps.tasks.encoding import Encoded

HELD_OUT_EVERY = 50


class Splits(NamedTuple):
    train: SplitSize
    eval: SplitSize | None
    by_individual: bool  # whether whole individuals were held out, and not every 50th sequence
    hashes: tuple[str, str]  # of each split's index


def records_of(lengths: NDArray, targets: NDArray, individuals: ArrayLike, start: int) -> NDArray:
    """A row of the index for each whole record. Their tokens lie end to end, from `start` on."""
    columns = [start + np.cumsum(lengths) - lengths, lengths, individuals, targets, lengths > 0]
    return np.rec.fromarrays(columns, INDEX_ROW)


def write_splits(folder: Path, records: NDArray, layout: Layout, width: int, hold_out: bool) -> Splits:
    """Write the index of each split. A sequence holds at most `width` stored values."""
    records = records[np.lexsort((records["length"] == 0, records["individual"]))]
    # Records without tokens are left out, but for one that keeps an individual who has no other.
    pieces = _cut(records[_is_first(records) | (records["length"] > 0)], width)
    opens = _packed(pieces, width, layout.separators) if layout.packed else np.ones(len(pieces), bool)
    people = _held_out(np.bincount(records["individual"], records["length"])) if hold_out else None
    sequences = _every_fiftieth(np.cumsum(opens) - 1) & hold_out
    held = sequences if people is None else people[pieces["individual"]]
    train, train_hash = _write_split(folder, "train", layout, pieces[~held], opens[~held])
    held_out, held_out_hash = _write_split(folder, "eval", layout, pieces[held], opens[held])
    assert train
    return Splits(train, held_out, people is not None, (train_hash, held_out_hash))


def split_in_memory(encoded: Encoded, targets: NDArray, layout: Layout, width: int) -> Split:
    """The split that `prepare` would make of these records, if each were an individual of its own."""
    people = np.arange(len(encoded.lengths) + 1)
    records = records_of(encoded.lengths, targets, people[:-1], 0)
    index = _cut(records[encoded.lengths > 0], width)
    return Split(index, None, np.searchsorted(index["individual"], people), layout, [encoded.tokens])


def hashed_as_version_1(layout: Layout) -> bool:
    """Whether version 1 could hold this data. It then keeps that fingerprint, and stored runs their ids."""
    return layout.kind == "text" and not layout.packed


def _is_first(rows: NDArray) -> NDArray[np.bool_]:
    """Whether each row is its individual's first."""
    return np.diff(rows["individual"].astype(np.int64), prepend=-1) != 0


def _cut(records: NDArray, width: int) -> NDArray:
    """Each record as the fewest pieces of at most `width` tokens, evenly, so that none is a stub."""
    counts = np.maximum(-(-records["length"] // width), 1)
    pieces = np.repeat(records, counts)
    places = np.arange(len(pieces)) - np.repeat(np.cumsum(counts) - counts, counts)  # within the record
    begin, end = (edge * pieces["length"] // np.repeat(counts, counts) for edge in (places, places + 1))
    pieces["ends"] &= end == pieces["length"]
    pieces["start"] += begin
    pieces["length"] = end - begin
    return pieces


def _packed(pieces: NDArray, width: int, gap: int) -> NDArray[np.bool_]:
    """Whether each piece begins a sequence.

    Packing is next-fit, in the input's order: a piece joins the sequence before it if that is the same
    individual's, has room, and does not stop in the middle of a record.
    """
    opens = _is_first(pieces)
    room = 0
    for number, (length, ends) in enumerate(zip(pieces["length"], pieces["ends"], strict=True)):
        opens[number] |= gap + length > room
        room = width - length if opens[number] else room - gap - length
        if not ends:
            room = 0
    return opens


def _held_out(tokens: NDArray) -> NDArray[np.bool_] | None:
    """Choose whole individuals who own 1/50 of the tokens, to within a factor of 2, if that is possible.

    `tokens` is how many each owns. They are every 50th individual, if those have that share. Otherwise they
    are spread evenly over the individuals who own less than it.
    """
    if len(tokens) < HELD_OUT_EVERY:
        return None
    target = tokens.sum() / HELD_OUT_EVERY
    usual = _every_fiftieth(np.arange(len(tokens)))
    if target / 2 <= tokens[usual].sum() <= target * 2:
        return usual
    small = np.flatnonzero((tokens > 0) & (tokens <= target))
    shares = target * np.cumsum(tokens[small]) / tokens[small].sum()
    held = np.zeros(len(tokens), bool)
    taken = 0
    for person, share in zip(small, shares, strict=True):
        if taken + tokens[person] / 2 <= share:
            held[person] = True
            taken += tokens[person]
    return held if taken >= target / 2 else None


def _every_fiftieth(numbers: NDArray) -> NDArray[np.bool_]:
    return numbers % HELD_OUT_EVERY == 1  # from the second on, so that two are enough to split


def _write_split(
    folder: Path, name: str, layout: Layout, pieces: NDArray, opens: NDArray[np.bool_]
) -> tuple[SplitSize | None, str]:
    """Its individuals are numbered anew from 0. Returns its size, unless it is empty, and its hash."""
    is_first = _is_first(pieces)
    assert opens[is_first].all(), "A sequence would mix individuals."
    pieces["individual"] = np.cumsum(is_first) - 1
    hashed = INDEX_ROW_V1 if hashed_as_version_1(layout) else INDEX_ROW
    digest = hashlib.sha256(pieces[list(hashed.names or ())].astype(hashed).data).hexdigest()
    if not len(pieces):
        return None, digest
    (folder / dataset.INDEX_FILE.format(name)).write_bytes(pieces.data)
    (folder / dataset.FIRSTS_FILE.format(name)).write_bytes(_edges(is_first[opens]))
    if layout.packed:
        (folder / dataset.PACKS_FILE.format(name)).write_bytes(_edges(opens))
    return SplitSize(sequences=int(opens.sum()), individuals=int(is_first.sum())), digest


def _edges(begins: NDArray[np.bool_]) -> bytes:
    """Where each group begins, and then where the last ends."""
    return np.flatnonzero(np.append(begins, True)).astype(FIRSTS_ROW).tobytes()
