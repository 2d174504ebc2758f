"""Encoders turn records into the values that a dataset stores. `prepare` and `evaluate` both use them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dp_sweeps.data.cells import as_label, class_numbers
from dp_sweeps.data.dataset import Manifest
from dp_sweeps.data.split import NO_LABEL, Framing, Layout, Rows, Split, framed
from dp_sweeps.data.tokenizer import TextTokenizer
from dp_sweeps.spec import InputError, flag

CONTEXT = -101  # in a row of targets, where the model reads the token and predicts nothing


class Encoded(NamedTuple):
    tokens: NDArray  # the values of all the records, end to end
    lengths: NDArray[np.int64]  # how many values each record has
    dropped: NDArray | None = None  # how many tokens of each record `encode` left out, if it leaves any out

    def first(self, records: int) -> "Encoded":
        lengths = self.lengths[:records]
        dropped = None if self.dropped is None else self.dropped[:records]
        return Encoded(self.tokens[: lengths.sum()], lengths, dropped)

    def truncated(self, most: int) -> "Encoded":
        """With no more than `most` values of each record."""
        starts = np.cumsum(self.lengths) - self.lengths
        within = np.arange(len(self.tokens)) - np.repeat(starts, self.lengths)
        return Encoded(self.tokens[within < most], np.minimum(self.lengths, most))


class Encoder:
    """Stores each text's ids whole. A long text later becomes several sequences.

    `encode` may run in threads or on other machines, so it changes nothing. `fitted` then sees each batch in
    order, and keeps the counts.
    """

    marked = False  # as in `Layout`

    def __init__(self, tokenizer: TextTokenizer, seq_len: int, labels: tuple[str, ...] = ()) -> None:
        self.tokenizer = tokenizer
        self.seq_len = seq_len
        self.labels = labels
        self.width = seq_len - 2  # the most stored values that one sequence holds
        before, after = tokenizer.added_around()
        special = tokenizer.special
        self.framing = Framing(
            start=(special.cls,), end=(special.sep,), added_before=before, added_after=after
        )
        self._spelled_ends = [tokenizer.end_token] if special.mask is None else []
        self.loss_tokens = 0  # how many tokens a decoder would predict
        self.cut = 0  # how many records lost their end
        self.dropped = 0  # how many tokens they lost

    def layout(self, kind: str, packed: bool = False) -> Layout:
        return Layout(
            kind=kind,
            special=self.tokenizer.special,
            seq_len=self.seq_len,
            framing=self.framing,
            labels=self.labels,
            packed=packed,
            marked=self.marked,
        )

    def encode(self, contents: list[Any]) -> Encoded:
        return Encoded(*self.tokenizer.encode(list(map(self.without_end, contents))))

    def without_end(self, text: str) -> str:
        """Scripts often append a decoder's end token to each text. Left there, it would be spelled out."""
        for end in self._spelled_ends:
            if text.rstrip().endswith(end):
                text = text.rstrip().removesuffix(end)
        return text

    def fitted(self, encoded: Encoded, targets: NDArray) -> Encoded:
        """What is stored of a batch."""
        end_tokens = int(np.count_nonzero(encoded.lengths))
        self.loss_tokens += len(encoded.tokens) + end_tokens
        return encoded

    def learned_ids(self, tokens: NDArray) -> NDArray:
        """Of the stored values, the token ids whose frequencies describe the text."""
        return tokens

    def why_empty(self) -> str:
        """The error for an input of which nothing was stored."""
        return "The input holds no text."

    def advice(self, manifest: Manifest) -> Iterator[str]:
        """What the operator should know about the finished dataset."""
        if self.cut:
            yield (
                f"{self.cut:,} of {manifest.records:,} records are too long for {self.seq_len:,} tokens, and "
                f"were cut: {self.dropped:,} tokens dropped. Raise {flag('seq_len')} to keep more."
            )


class TruncatingEncoder(Encoder):
    """Stores each text as one sequence, and drops what does not fit. A record has one target."""

    values_per_token = 1
    leading = 0  # how many values come before a record's tokens

    def __init__(self, tokenizer: TextTokenizer, seq_len: int, labels: tuple[str, ...] = ()) -> None:
        super().__init__(tokenizer, seq_len, labels)
        self.width = seq_len * self.values_per_token
        self._classes = class_numbers(labels)
        self._added = len(self.framing.added_before) + len(self.framing.added_after)
        if seq_len <= self._added:
            raise InputError(f"{flag('seq_len')} leaves no room beside {self._added} special tokens.")

    def class_number(self, label: Any, place: str) -> int:
        number = self._classes.get(as_label(label, self._classes))
        if number is None:
            raise InputError(f"{place} has a label that is not among {flag('labels')}.")
        return number

    def fitted(self, encoded: Encoded, targets: NDArray) -> Encoded:
        beyond = (encoded.lengths - self.leading) // self.values_per_token - (self.seq_len - self._added)
        self.cut += int((beyond > 0).sum())
        self.dropped += int(beyond[beyond > 0].sum())
        return encoded.truncated(self.width)

    @staticmethod
    def rows(split: Split, indices: ArrayLike, seq_len: int) -> Rows:
        """The ids as `tokenizer(text, truncation=True)` gives them, with the target at the last of them."""
        before, after = split.layout.framing.added_before, split.layout.framing.added_after
        added = len(before) + len(after)
        texts = split.stored(indices, seq_len - added)
        ids_BS = framed(texts.ids_BW, texts.lengths_B, before, after, split.layout.special.pad)
        targets_BS = np.full_like(ids_BS, NO_LABEL)
        with_text = np.flatnonzero(texts.lengths_B)  # A record without text teaches nothing.
        targets_BS[with_text, texts.lengths_B[with_text] + added - 1] = texts.targets_B[with_text]
        return np.stack([ids_BS, targets_BS], 1)
