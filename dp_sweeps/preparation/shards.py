"""Tokenising records into shard files, with the hashes and counts taken on the way."""

import hashlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dp_sweeps.data.manifest import SHARD_FILE, Framing, Kind
from dp_sweeps.data.records import Record
from dp_sweeps.data.sketch import Sketcher
from dp_sweeps.data.tokenizer import TextTokenizer
from dp_sweeps.preparation.index import Owners, append

SHARD_TOKENS = 2**29  # a shard ends with the batch that passes this, so no record spans two
BATCH_CHARS = 500_000
_BATCH_RECORDS = 5000
_BATCHES_IN_FLIGHT = 2
_TEMPLATE_MARKS = ("<|im_start|>", "<|start_header_id|>", "<start_of_turn>", "[/INST]", "<|assistant|>")
_SEARCHED_FOR_MARKS = 100  # records of each batch
Encoded = tuple[NDArray, ...]  # the ids end to end, each record's length and, of chats, what each dropped


class Encoder(Protocol):
    fingerprint: str

    def encode(self, records: list[Any], /) -> Encoded: ...


Mapper = Callable[[Encoder, Iterator[list[Any]]], Generator[Encoded, None, None]]  # keeps the order


@dataclass
class Losses:
    """What did not reach the dataset whole."""

    empty: int = 0  # records without text
    unanswered: int = 0  # chats without a reply
    cut: int = 0  # records that lost their end
    emptied: int = 0  # those of them of which nothing is left
    turns: int = 0
    tokens: int = 0
    endless: int = 0  # labelled records whose end does not fit after their label's prompt


class ShardWriter:
    def __init__(
        self,
        folder: Path,
        tokenizer: TextTokenizer,
        owners: Owners,
        kind: Kind,
        framing: Framing,
        seq_len: int,
        sensitive: bool,
    ) -> None:
        """The owner of a sensitive record counts even without text, so that N says nothing of the text."""
        self._sensitive = sensitive
        self.sketcher = Sketcher(sensitive)
        self._folder, self._tokenizer, self._owners = folder, tokenizer, owners
        self._kind, self._framing, self._seq_len = kind, framing, seq_len
        self.shards: list[int] = []
        self.records = self.tokens = self.loss_tokens = 0
        self.losses = Losses()
        self.looks_templated = False
        in_template = [
            token for token in tokenizer.special_tokens if token in (tokenizer.chat_template or "")
        ]
        self._template_marks = [*_TEMPLATE_MARKS, *in_template]
        self.counts = np.zeros(tokenizer.vocab_size, np.int64)  # of a chat, only the tokens that bear loss
        self.digest = hashlib.sha256()

    def write(
        self,
        records: Iterable[Record],
        encoder: Encoder,
        mapper: Mapper,
        max_tokens: int | None,
        progress: Callable[[int], None],
    ) -> None:
        """Write all the records, or those up to the one that reaches `max_tokens`."""
        waiting: deque[list[Record]] = deque()

        def texts() -> Iterator[list[Any]]:
            for batch in _batches(records):
                waiting.append(batch)
                yield [record.chat or record.text for record in batch]

        with closing(mapper(encoder, texts())) as batches:
            for encoded in batches:
                self._add(waiting.popleft(), encoded, max_tokens)
                progress(self.tokens)
                if max_tokens and self.tokens >= max_tokens:
                    return

    @property
    def unknown_share(self) -> float:
        unknown = self._tokenizer.unknown
        return 0.0 if unknown is None else float(self.counts[unknown] / self.counts.sum())

    def unigram_loss(self) -> float:
        """The entropy of the token frequencies, in nats: the least loss of a model that ignores context."""
        counts = np.delete(self.counts, self._tokenizer.special.all)
        shares = counts[counts > 0] / counts.sum()
        return float(shares @ np.log(1 / shares))

    def _add(self, batch: list[Record], encoded: Encoded, max_tokens: int | None) -> None:
        tokens, lengths = encoded[:2]
        if max_tokens:
            lengths = lengths[self.tokens + np.cumsum(lengths) - lengths < max_tokens]
            tokens, batch = tokens[: lengths.sum()], batch[: len(lengths)]
        self.sketcher.add([record.text for record in batch], [record.user for record in batch])
        if self._kind != "chat" and not self.looks_templated:
            sample = "".join(record.text for record in batch[:_SEARCHED_FOR_MARKS])
            self.looks_templated = any(mark in sample for mark in self._template_marks)
        labels = np.array([record.label for record in batch])
        kept = lengths > 0
        learned = tokens
        if self._kind == "chat":
            kept = np.array([bool(record.text) for record in batch])  # its owner counts, whatever is dropped
            self._count_dropped(lengths, encoded[2][: len(batch)], kept)
            learned = ~tokens[tokens < 0]
            self.loss_tokens += len(learned)
        elif self._kind == "labelled":
            self._count_cut(lengths[kept], labels[kept])
            within = np.arange(len(tokens)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
            learned = tokens = tokens[within < self._seq_len]
            lengths = np.minimum(lengths, self._seq_len)
        else:
            self.loss_tokens += len(tokens) + int(kept.sum())  # with the end of each record
        starts = self.tokens + np.cumsum(lengths) - lengths
        self.records += int(kept.sum())
        self.losses.empty += int((~kept).sum())
        if self._sensitive:
            kept = np.array([bool(record.user) or not self._owners.by_user for record in batch])
        users = [batch[number].user for number in np.flatnonzero(kept).tolist()]
        self._owners.add(users, starts[kept].tolist(), lengths[kept].tolist(), labels[kept].tolist())
        if not len(tokens):
            return
        if not self.shards or self.shards[-1] >= SHARD_TOKENS:
            self.shards.append(0)
        append(self._folder / SHARD_FILE.format(len(self.shards) - 1), tokens)
        self.shards[-1] += len(tokens)
        self.tokens += len(tokens)
        self.counts += np.bincount(learned, minlength=len(self.counts))
        self.digest.update(tokens.tobytes())

    def _count_dropped(self, lengths: NDArray, dropped: NDArray, kept: NDArray) -> None:
        turns, tokens = dropped.T
        cut = (tokens > 0) | ((turns > 0) & (lengths > 0))
        self.losses.unanswered += int((kept & ~cut & (lengths == 0)).sum())
        self.losses.cut += int(cut.sum())
        self.losses.emptied += int((cut & (lengths == 0)).sum())
        self.losses.turns += int(turns[cut].sum())
        self.losses.tokens += int(tokens.sum())

    def _count_cut(self, lengths: NDArray, labels: NDArray) -> None:
        framing = self._framing
        beyond = lengths - (self._seq_len - len(framing.added_before) - len(framing.added_after))
        self.losses.cut += int((beyond > 0).sum())
        self.losses.tokens += int(beyond[beyond > 0].sum())
        prompts = np.array([len(framing.start) + len(prompt) for prompt in framing.label_prompts])
        room = np.maximum(self._seq_len + 1 - prompts[labels], 0)  # the last label need not be shown
        self.losses.endless += int((lengths + 1 > room).sum())
        self.loss_tokens += int(np.minimum(lengths + 1, room).sum())


def encode_here(encoder: Encoder, batches: Iterator[list[Any]]) -> Generator[Encoded, None, None]:
    """Encode batches in order, in threads. The tokenizer releases the GIL, so reading and writing go on."""
    waiting: deque[Future[Encoded]] = deque()
    with ThreadPoolExecutor(_BATCHES_IN_FLIGHT) as pool:
        for texts in batches:
            waiting.append(pool.submit(encoder.encode, texts))
            if len(waiting) > _BATCHES_IN_FLIGHT:
                yield waiting.popleft().result()
        for encoding in waiting:
            yield encoding.result()


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch: list[Record] = []
    size = 0
    for record in records:
        batch.append(record)
        size += len(record.text)
        if size >= BATCH_CHARS or len(batch) == _BATCH_RECORDS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
