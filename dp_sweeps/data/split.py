"""How records are stored as tokens, and reading one split of them. A batch costs O(batch)."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dp_sweeps.spec import Count, Settings, Whole, as_input_error
from dp_sweeps.spec.shape import DataForm

FRAMING_FILE = "framing.json"  # in an exported decoder's folder
NO_LABEL = -100  # in a row of targets, where nothing is predicted
Draws = NDArray[np.uint64]  # For each sequence, a random number that places its window.
Rows = NDArray[np.int32]


class Special(Settings):
    """The ids of the tokens that are not text. `cls` starts a sequence, and `sep` ends it.

    A decoder's tokenizer has no `mask`, and may use one token for the other three.
    """

    pad: Whole
    cls: Whole
    sep: Whole
    mask: Whole | None
    all: tuple[Whole, ...]  # these four, the unknown token, and any others


class Framing(Settings):
    """The ids around a record's own. They follow from the tokenizer, the options and the file's form."""

    start: tuple[Whole, ...]  # before a plain text or a plain prompt
    end: tuple[Whole, ...]  # any of these ends a record or a reply; the first is the usual one
    templated: bool = False  # whether prompts go through the chat template
    label_prompts: tuple[tuple[Whole, ...], ...] = ()  # for each label, the ids between `start` and the text
    added_before: tuple[Whole, ...] = ()  # what `tokenizer(text)` adds, and so what a classifier is shown
    added_after: tuple[Whole, ...] = ()


class ModelFraming(Framing):
    """What an exported decoder says about the records that it was trained on."""

    kind: str = "text"
    seq_len: Count | None = None  # in training
    labels: tuple[str, ...] = ()


def framing_of(folder: Path) -> ModelFraming | None:
    """`None` for a model from elsewhere, or one that was trained on a version 1 dataset."""
    path = folder / FRAMING_FILE
    if not path.is_file():
        return None
    with as_input_error(f"{path} is damaged"):
        return ModelFraming.model_validate_json(path.read_bytes())


class Layout(Settings):
    """How records are stored. This is all that a `Split` needs in order to read them."""

    kind: str = "text"  # the name of the task
    special: Special
    seq_len: Count
    framing: Framing
    labels: tuple[str, ...] = ()  # as the operator spelled them
    packed: bool = False
    marked: bool = False  # whether the task stores signed values that hold targets too, and not bare ids
    ends: bool = True  # whether the index says where records end. Version 1 did not record that.

    @property
    def form(self) -> DataForm:
        return DataForm(kind=self.kind, labels=len(self.labels), packed=self.packed)

    @property
    def separators(self) -> int:
        """How many tokens lie between two records of a packed sequence. A marked record holds its own."""
        return 0 if self.marked else 1


class Stored(NamedTuple):
    """B sequences or windows of them as they are stored, W wide, without any start or end token."""

    ids_BW: NDArray[np.int32]  # padded at the end
    lengths_B: NDArray[np.int64]
    targets_B: NDArray[np.int32]  # of the last record in each
    ends_B: NDArray[np.bool_]  # whether the window reaches the end of that record


class Split:
    """The sequences of one split, numbered so that each individual's are adjacent.

    The index lists pieces of records. A sequence is one piece or, with `packs`, several of one individual's.
    """

    def __init__(
        self, index: NDArray, packs: NDArray | None, firsts: NDArray, layout: Layout, shards: list[NDArray]
    ) -> None:
        self.layout = layout
        self.seq_len = layout.seq_len
        self.individuals = len(firsts) - 1
        self._index = index
        self._packs = packs
        self._firsts = firsts
        self._shards = shards
        self._shard_starts = np.cumsum([0, *map(len, shards[:-1])])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def sequences_of(self, individuals: ArrayLike, draws: ArrayLike, count: int) -> NDArray[np.int64]:
        """For each individual, up to `count` of their sequences from the `draw % owned`-th on, then -1s."""
        who = _within(individuals, self.individuals, "individual")
        first = self._firsts[who][:, None]
        owned = self._firsts[who + 1][:, None] - first
        steps = np.arange(count)
        place = _remainder(np.asarray(draws)[..., None], owned)
        return np.where(steps < owned, first + (place + steps) % owned, -1)

    def counts(self, individuals: NDArray[np.int64]) -> NDArray[np.int64]:
        """How many sequences each of them owns."""
        return self._firsts[individuals + 1] - self._firsts[individuals]

    def lengths(self, indices: NDArray[np.int64]) -> NDArray[np.int32]:
        """How many tokens each sequence of an unpacked split stores."""
        assert self._packs is None
        return self._index["length"][indices]

    def owners(self) -> NDArray[np.int64]:
        """For each sequence, the number of the individual who owns it."""
        return np.repeat(np.arange(self.individuals), np.diff(self._firsts))

    def gather(self, indices: ArrayLike) -> Rows:
        """One row of `seq_len` ids for each index: [CLS], the text, [SEP], then padding."""
        return self.windows(indices, self.seq_len, None)

    def windows(self, indices: ArrayLike, seq_len: int, draws: Draws | None) -> Rows:
        """Like `gather`, for a shorter model: a window of each sequence, at an offset set by its draw."""
        if self.layout.marked:
            raise ValueError("These records hold more than ids, so only their task can read them.")
        special = self.layout.special
        texts = self.stored(indices, seq_len - 2, draws)
        return framed(texts.ids_BW, texts.lengths_B, (special.cls,), (special.sep,), special.pad)

    def likely_records(self, by_user: bool) -> Iterator[NDArray]:
        """The ids of each record. Version 1 marks no ends, so there are also some that are no records.

        A record was cut evenly, into the fewest pieces. Neighbours that look like such pieces may be one
        record or several, so they are given both whole and apart.
        """
        starts, lengths, owners = (self._index[name] for name in ("start", "length", "individual"))
        joined = (np.diff(starts) == lengths[:-1]) & (np.diff(owners) == 0) & (abs(np.diff(lengths)) <= 1)
        joined &= lengths[:-1] + lengths[1:] > self.seq_len - 2
        for first, after in pairwise([0, *(np.flatnonzero(~joined) + 1), len(starts)]):
            ids = self._values(starts[first : first + 1], np.arange(lengths[first:after].sum()))
            ids = np.where(ids < 0, ~ids, ids)
            yield ids
            if after - first > 1 and by_user:
                yield from np.split(ids, np.cumsum(lengths[first : after - 1]))

    def stored(self, indices: ArrayLike, width: int, draws: Draws | None = None) -> Stored:
        """The first `width` values of each sequence or, with `draws`, a window of that width.

        The pieces of all the sequences are laid end to end on one line, from which each row is read.
        """
        first_B = _within(indices, len(self), "sequence")
        counts_B = np.ones_like(first_B)
        if self._packs is not None:
            counts_B = self._packs[first_B + 1] - self._packs[first_B]
            first_B = self._packs[first_B]
        before_B = np.cumsum(counts_B) - counts_B
        pieces_P = self._index[np.repeat(first_B - before_B, counts_B) + np.arange(counts_B.sum())]
        gap = self.layout.separators
        edges = np.concatenate([[0], np.cumsum(pieces_P["length"] + gap)])
        lengths_B = edges[before_B + counts_B] - edges[before_B] - gap
        spare_B = np.maximum(lengths_B - width, 0)
        offsets_B = np.zeros_like(spare_B) if draws is None else _remainder(draws, spare_B + 1)
        line_BW = (edges[before_B] + offsets_B)[:, None] + np.arange(width)
        piece_BW = (
            before_B[:, None] if self._packs is None else np.searchsorted(edges[:-1], line_BW, "right") - 1
        )
        within_BW = line_BW - edges[piece_BW]
        ids_BW = self._values(pieces_P["start"][piece_BW], within_BW)
        ids_BW[within_BW == pieces_P["length"][piece_BW]] = self.layout.special.sep
        # A read of fixed width runs on into the next record, which may be another person's, so pad that.
        ids_BW[np.arange(width) >= lengths_B[:, None]] = self.layout.special.pad
        last_B = pieces_P[before_B + counts_B - 1]
        ends_B = last_B["ends"] & (offsets_B == spare_B)
        return Stored(ids_BW, lengths_B - spare_B, last_B["label"].astype(np.int32), ends_B)

    def _values(self, starts: NDArray, within: NDArray) -> NDArray[np.int32]:
        """The token at each place `within` the piece that begins at `starts`. No piece spans two shards."""
        if len(self._shards) == 1:
            return self._shards[0].take(starts + within, mode="clip").astype(np.int32)
        ids = np.empty(within.shape, np.int32)
        shard_of = np.searchsorted(self._shard_starts, starts, side="right") - 1
        places = starts - self._shard_starts[shard_of] + within
        for shard in np.unique(shard_of):
            here = np.broadcast_to(shard_of == shard, within.shape)
            ids[here] = self._shards[shard].take(places[here], mode="clip")
        return ids


def framed(
    values_BW: NDArray, lengths_B: NDArray, before: tuple[int, ...], after: tuple[int, ...], pad: int
) -> Rows:
    """Put `before` and `after` around the first `length` values of each row, which is padded with `pad`."""
    count, width = values_BW.shape
    rows = np.full((count, len(before) + width + len(after)), pad, np.int32)
    rows[:, : len(before)] = before
    rows[:, len(before) : len(before) + width] = values_BW
    for place, token in enumerate(after, len(before)):
        rows[np.arange(count), place + lengths_B] = token
    return rows


def _remainder(draws: NDArray, divisors: NDArray[np.int64]) -> NDArray[np.int64]:
    """With a signed divisor, numpy would round unsigned draws to floats."""
    return (draws % (divisors.astype(np.uint64) if draws.dtype == np.uint64 else divisors)).astype(np.int64)


def _within(numbers: ArrayLike, count: int, noun: str) -> NDArray[np.int64]:
    array = np.asarray(numbers, dtype=np.int64)
    if array.size and not 0 <= array.min() <= array.max() < count:
        raise IndexError(f"The split has no {noun} of that number.")
    return array
