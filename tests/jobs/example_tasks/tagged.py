"""Words with a tag for each, as in named-entity recognition."""

# ruff: noqa: RUF012

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dp_sweeps.data.cells import Example, Row, as_text
from dp_sweeps.data.split import NO_LABEL, Rows, Split, framed
from dp_sweeps.tasks.base import Task
from dp_sweeps.tasks.encoding import CONTEXT, Encoded, TruncatingEncoder
from dp_sweeps.tasks.labelled import Classifier


class Tagger(Classifier):
    name = "token tagger"
    architecture = "TokenClassification"
    pipeline = "token-classification"
    loss_unit = "nats for each word"


class TagEncoder(TruncatingEncoder):
    """It stores each id with its target after it."""

    marked = True
    values_per_token = 2

    def ids_and_targets(self, content: Any) -> tuple[list[int], list[int]]:
        """A word's first token gets its tag. The model reads the others, and predicts nothing there."""
        words, tags, place = content
        ids, lengths = self.tokenizer.encode([f" {word}" for word in words])
        targets: list[int] = []
        for tag, length in zip(tags, lengths, strict=True):
            targets += [self.class_number(tag, place), *[CONTEXT] * length][:length]
        return ids.tolist(), targets

    def encode(self, contents: list[Any]) -> Encoded:
        pairs = (self.ids_and_targets(content) if content else ([], []) for content in contents)
        records = [np.array(pair, np.int32).T.flatten() for pair in pairs]
        return Encoded(np.concatenate(records), np.array([len(record) for record in records], np.int64))

    def learned_ids(self, tokens: NDArray) -> NDArray:
        return tokens[::2]

    @staticmethod
    def rows(split: Split, indices: ArrayLike, seq_len: int) -> Rows:
        before, after = split.layout.framing.added_before, split.layout.framing.added_after
        room = seq_len - len(before) - len(after)
        stored = split.stored(indices, 2 * room)
        lengths_B = stored.lengths_B // 2
        ids_BS = framed(stored.ids_BW[:, ::2], lengths_B, before, after, split.layout.special.pad)
        targets_BW = np.where(np.arange(room) < lengths_B[:, None], stored.ids_BW[:, 1::2], NO_LABEL)
        targets_BS = framed(
            targets_BW, lengths_B, (CONTEXT,) * len(before), (CONTEXT,) * len(after), NO_LABEL
        )
        return np.stack([ids_BS, targets_BS], 1)


class Tagged(Task):
    name = "tagged"
    title = "tagged words"
    columns = {"tags_column": "The column of tags: one for each word, with spaces between."}
    head = Tagger()
    takes_labels = True
    encoder_class = TagEncoder

    def read(self, row: Row) -> Example:
        text, tags = map(as_text, row.cells)
        if len(text.split()) != len(tags.split()):
            raise TypeError("a different number of words and tags")
        return Example(text, content=(text.split(), tags.split(), row.place))


TASK = Tagged()
