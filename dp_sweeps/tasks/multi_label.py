"""Text with any number of labels. Pretrained weights learn a yes or a no for each label."""

import ast
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dp_sweeps.data.cells import Example, Row, as_label, as_text
from dp_sweeps.data.dataset import Manifest
from dp_sweeps.data.split import NO_LABEL, Rows, Split, framed
from dp_sweeps.data.tokenizer import TextTokenizer
from dp_sweeps.spec import InputError, flag
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.tasks.base import LABELS_PER_WORD, MULTI_LABEL, Task
from dp_sweeps.tasks.encoding import CONTEXT, Encoded, TruncatingEncoder
from dp_sweeps.tasks.labelled import Classifier, Labelled, agreement

# Most labels are rare, so a missed one costs more. A threshold of 0.5 is then near the one with the best F1.
_YES_WEIGHT = 3


class MultiLabelClassifier(Classifier):
    name = "multi-label classifier"
    problem_type = MULTI_LABEL
    scored_by = "f1"
    clip_norm = 2.0

    def losses(self, outputs_NC: Any, targets_NC: Any) -> Any:
        from torch.nn.functional import softplus

        missed_NC = _YES_WEIGHT * targets_NC * softplus(-outputs_NC)
        return (missed_NC + (1 - targets_NC) * softplus(outputs_NC)).sum(1)

    def blind_loss(self, shape: ModelSpec) -> float:
        return (len(shape.labels) + _YES_WEIGHT) * math.log(2)

    def marks(self, outputs_NC: NDArray, targets_NC: NDArray) -> tuple[NDArray, NDArray]:
        return outputs_NC > 0, targets_NC > 0

    def metrics(self, outputs_NC: NDArray, targets_NC: NDArray) -> dict[str, Any]:
        from sklearn.metrics import f1_score

        predicted_NC, wanted_NC = self.marks(outputs_NC, targets_NC)
        seen = np.flatnonzero((predicted_NC | wanted_NC).any(0))
        return {
            "f1": agreement(predicted_NC, wanted_NC)[0].mean(),
            "micro_f1": f1_score(wanted_NC, predicted_NC, average="micro", zero_division=0),
            "macro_f1": f1_score(wanted_NC, predicted_NC, labels=seen, average="macro", zero_division=0),
        }

    def usage_code(self, manifest: Manifest, adapter: bool) -> str:
        return 'print([each["label"] for each in classify("Some text", top_k=None) if each["score"] > 0.5])\n'


class Labels(NamedTuple):
    text: str
    labels: list[str]
    place: str


class MultiLabelEncoder(TruncatingEncoder):
    """A record starts with some words that hold a bit for each label. They are inverted, to be negative."""

    marked = True

    def __init__(self, tokenizer: TextTokenizer, seq_len: int, labels: tuple[str, ...] = ()) -> None:
        super().__init__(tokenizer, seq_len, labels)
        self.leading = math.ceil(len(labels) / LABELS_PER_WORD)
        self.width += self.leading
        if seq_len < self.leading:
            raise InputError(f"So many labels need {flag('seq_len', self.leading)} or more.")

    def encode(self, contents: list[Any]) -> Encoded:
        tokens, lengths = self.tokenizer.encode([content.text if content else "" for content in contents])
        words_BW = np.zeros((len(contents), self.leading), np.int32)
        for words_W, content in zip(words_BW, contents, strict=True):
            for label in content.labels if content else ():
                word, bit = divmod(self.class_number(label, content.place), LABELS_PER_WORD)
                words_W[word] |= 1 << bit
        with_text = lengths > 0
        starts = np.repeat((np.cumsum(lengths) - lengths)[with_text], self.leading)
        stored = np.insert(tokens.astype(np.int32), starts, ~words_BW[with_text].flatten())
        return Encoded(stored, lengths + self.leading * with_text)

    def learned_ids(self, tokens: NDArray) -> NDArray:
        return tokens[tokens >= 0]

    @staticmethod
    def rows(split: Split, indices: ArrayLike, seq_len: int) -> Rows:
        """The words stand at the start of the targets, and `CONTEXT` at the text's other tokens."""
        layout = split.layout
        before, after = layout.framing.added_before, layout.framing.added_after
        added = len(before) + len(after)
        words = math.ceil(len(layout.labels) / LABELS_PER_WORD)
        stored = split.stored(indices, words + seq_len - added)
        lengths_B = np.maximum(stored.lengths_B - words, 0)
        ids_BS = framed(stored.ids_BW[:, words:], lengths_B, before, after, layout.special.pad)
        targets_BS = np.where(np.arange(seq_len) < lengths_B[:, None] + added, CONTEXT, NO_LABEL)
        targets_BS[:, :words] = ~stored.ids_BW[:, :words]
        targets_BS[lengths_B == 0] = NO_LABEL
        return np.stack([ids_BS, targets_BS], 1, dtype=np.int32)


class MultiLabelled(Task):
    name = "multi-label"
    title = "text with several labels"
    columns = Labelled.columns
    switches = {"multi_label": "A text has any number of labels: a list, or names joined by a bar."}
    head = MultiLabelClassifier()
    takes_labels = True
    encoder_class = MultiLabelEncoder

    def read(self, row: Row) -> Example:
        text = as_text(row.cells[0])
        if not text:
            return Example("")
        labels = [label for label in map(as_label, _listed(row.cells[1])) if label]
        return Example(text, content=Labels(text, labels, row.place))

    def label_entropy(self, split: Split) -> None:
        return None


def _listed(cell: Any) -> list[Any]:
    """A table's cell may hold a list as pandas or JSON writes one."""
    if isinstance(cell, str) and cell.strip()[:1] + cell.strip()[-1:] == "[]":
        try:
            cell = ast.literal_eval(cell.strip())
        except (SyntaxError, ValueError, MemoryError, RecursionError):
            raise TypeError("a list of labels that cannot be read. Join their names by a bar") from None
    if isinstance(cell, str):
        return cell.split("|")
    return cell if isinstance(cell, list) else [cell]


TASK = MultiLabelled()
