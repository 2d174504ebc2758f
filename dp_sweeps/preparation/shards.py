"""Tokenising records into shard files, with the hashes and counts taken on the way."""

import hashlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dp_sweeps.data.manifest import SHARD_FILE
from dp_sweeps.data.records import Record
from dp_sweeps.data.sketch import Sketcher
from dp_sweeps.preparation.index import Owners, append
from dp_sweeps.tasks.encoding import Encoded, Encoder

SHARD_TOKENS = 2**29  # a shard ends with the batch that passes this, so no record spans two
BATCH_CHARS = 500_000
_BATCH_RECORDS = 5000
_BATCHES_IN_FLIGHT = 2
_TEMPLATE_MARKS = ("<|im_start|>", "<|start_header_id|>", "<start_of_turn>", "[/INST]", "<|assistant|>")
_SEARCHED_FOR_MARKS = 100  # records of each batch
# A mapper encodes batches, and gives the results in the same order.
Mapper = Callable[[Encoder, Iterator[list[Any]]], Generator[Encoded, None, None]]


class ShardWriter:
    def __init__(self, folder: Path, encoder: Encoder, owners: Owners, sensitive: bool) -> None:
        self._folder = folder
        self._encoder = encoder
        self._tokenizer = tokenizer = encoder.tokenizer
        self._owners = owners
        self._sensitive = sensitive
        template = tokenizer.chat_template or ""
        self._template_marks = [
            *_TEMPLATE_MARKS,
            *(each for each in tokenizer.special_tokens if each in template),
        ]
        self._counts = np.zeros(tokenizer.vocab_size, np.int64)  # of the ids that a model learns
        self.sketcher = Sketcher(sensitive)
        self.digest = hashlib.sha256()
        self.shards: list[int] = []  # the number of tokens in each
        self.records = self.empty = self.tokens = 0
        self.looks_templated = False

    def write(
        self,
        records: Iterable[Record],
        mapper: Mapper,
        max_tokens: int | None,
        progress: Callable[[int], None],
    ) -> None:
        """Write all the records, or those up to the one that reaches `max_tokens`."""
        waiting: deque[list[Record]] = deque()

        def contents() -> Iterator[list[Any]]:
            for batch in _batches(records):
                waiting.append(batch)
                yield [record.content for record in batch]

        with closing(mapper(self._encoder, contents())) as batches:
            for encoded in batches:
                self._add(waiting.popleft(), encoded, max_tokens)
                progress(self.tokens)
                if max_tokens and self.tokens >= max_tokens:
                    return

    @property
    def unknown_share(self) -> float:
        unknown = self._tokenizer.unknown
        return 0.0 if unknown is None else float(self._counts[unknown] / self._counts.sum())

    def unigram_loss(self) -> float:
        """The entropy of the token frequencies, in nats: the least loss of a model that ignores context."""
        counts = np.delete(self._counts, self._tokenizer.special.all)
        shares = counts[counts > 0] / counts.sum()
        return float(shares @ np.log(1 / shares))

    def _add(self, batch: list[Record], encoded: Encoded, max_tokens: int | None) -> None:
        if max_tokens:
            tokens_before = self.tokens + np.cumsum(encoded.lengths) - encoded.lengths
            batch = batch[: np.count_nonzero(tokens_before < max_tokens)]
            encoded = encoded.first(len(batch))
        self.sketcher.add([record.text for record in batch], [record.user for record in batch])
        if not (self._encoder.marked or self.looks_templated):
            sample = "".join(record.text for record in batch[:_SEARCHED_FOR_MARKS])
            self.looks_templated = any(mark in sample for mark in self._template_marks)
        targets = np.array([record.target for record in batch])
        tokens, lengths, _ = self._encoder.fitted(encoded, targets)
        self._add_owners(batch, lengths, targets)
        if not len(tokens):
            return
        if not self.shards or self.shards[-1] >= SHARD_TOKENS:
            self.shards.append(0)
        append(self._folder / SHARD_FILE.format(len(self.shards) - 1), tokens)
        self.shards[-1] += len(tokens)
        self.tokens += len(tokens)
        self._counts += np.bincount(self._encoder.learned_ids(tokens), minlength=len(self._counts))
        self.digest.update(tokens.tobytes())

    def _add_owners(self, batch: list[Record], lengths: NDArray, targets: NDArray) -> None:
        # A marked record counts as one with text even if its encoder dropped all of it.
        kept = np.array([bool(record.text) for record in batch]) if self._encoder.marked else lengths > 0
        self.records += int(kept.sum())
        self.empty += int((~kept).sum())
        if self._sensitive:  # An owner counts even without text, so that N says nothing about the text.
            kept = np.array([bool(record.user) or not self._owners.by_user for record in batch])
        starts = self.tokens + np.cumsum(lengths) - lengths
        users = [batch[number].user for number in np.flatnonzero(kept).tolist()]
        self._owners.add(users, starts[kept].tolist(), lengths[kept].tolist(), targets[kept].tolist())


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
            batch = []
            size = 0
    if batch:
        yield batch
