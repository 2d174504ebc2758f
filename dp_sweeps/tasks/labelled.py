"""Text with one class each. Pretrained weights learn to classify it, or a decoder to write each class."""

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dp_sweeps.data.cells import as_label
from dp_sweeps.data.split import Draws, Rows, Split, Stored
from dp_sweeps.data.tokenizer import TextTokenizer
from dp_sweeps.spec.shape import CLASSIFIER, ModelSpec
from dp_sweeps.tasks.base import Head, Task
from dp_sweeps.tasks.encoding import Encoded, TruncatingEncoder
from dp_sweeps.tasks.text import rows_after_prompt


class Classifier(Head):
    name = CLASSIFIER
    problem_type: str | None = "single_label_classification"
    scored_by: Literal["accuracy", "f1"] = "accuracy"  # what a private score calls the mean `agreement`
    clip_norm = 0.35  # for a head on frozen features of length 1

    @property
    def reported_as(self) -> str:
        return self.name.removeprefix("text ")

    def marks(self, outputs_NC: NDArray, targets_N: NDArray, /) -> tuple[NDArray, NDArray]:
        """For each text and class: whether the model gives it, and whether it is right."""
        classes_C = np.arange(outputs_NC.shape[1])
        return classes_C == outputs_NC.argmax(1)[:, None], classes_C == targets_N.reshape(-1, 1)

    def figures(self, outputs_NC: NDArray, targets_N: NDArray, /) -> NDArray:
        """For a private score: the two parts of each text's `agreement`, in one row."""
        return np.column_stack(agreement(*self.marks(outputs_NC, targets_N)))

    def metrics(self, outputs_NC: NDArray, targets_N: NDArray, /) -> dict[str, Any]:
        """Macro-F1 averages over the classes that occur or are predicted, as scikit-learn does."""
        from sklearn.metrics import f1_score

        predicted_N = outputs_NC.argmax(1)
        sizes = np.bincount(targets_N)
        return {
            **accuracy_of(int((predicted_N == targets_N).sum()), len(targets_N)),
            "macro_f1": float(f1_score(targets_N, predicted_N, average="macro")),
            "majority_accuracy": int(sizes.max()) / len(targets_N),
            "classes": int((sizes > 0).sum()),
        }


def agreement(predicted_NC: NDArray, wanted_NC: NDArray) -> tuple[NDArray, NDArray]:
    """Each text's F1 between its predicted and its right labels. With one of each, that is 0 or 1.

    It also gives the F1 of each constant answer: one label, or last no label. Such a row is no longer than 1.
    """
    predicted_NC, wanted_NC = (np.column_stack([each, ~each.any(1)]) for each in (predicted_NC, wanted_NC))
    f1_N = 2 * (predicted_NC & wanted_NC).sum(1) / (predicted_NC.sum(1) + wanted_NC.sum(1))
    return f1_N, 2 * wanted_NC / (1 + wanted_NC.sum(1, keepdims=True))


def accuracy_of(right: int, examples: int) -> dict[str, Any]:
    """The accuracy, with its 90% Wilson interval."""
    from scipy.stats import binomtest

    low, high = binomtest(right, examples).proportion_ci(0.9, "wilson")
    return {
        "accuracy": right / examples,
        "accuracy_low": float(low),
        "accuracy_high": float(high),
        "examples": examples,
    }


class LabelledEncoder(TruncatingEncoder):
    """It also spells each label as a prompt, after which a decoder learns the text."""

    def __init__(self, tokenizer: TextTokenizer, seq_len: int, labels: tuple[str, ...] = ()) -> None:
        super().__init__(tokenizer, seq_len, labels)
        # The colon parts a label from the text where a tokenizer drops newlines.
        prompts = [self._ids(f"{label}:\n") for label in labels]
        if len(set(prompts)) < len(prompts):  # The tokenizer cannot tell some of the names apart.
            prompts = [self._ids(f"{number} {label}:\n") for number, label in enumerate(labels)]
        self.framing = self.framing.changed(label_prompts=tuple(prompts))

    def _ids(self, text: str) -> tuple[int, ...]:
        return tuple(self.tokenizer.encode([text])[0].tolist())

    def fitted(self, encoded: Encoded, targets: NDArray) -> Encoded:
        with_text = encoded.lengths > 0
        predicted = encoded.lengths[with_text] + 1  # with the end token
        prompts = np.array([len(self.framing.start + prompt) for prompt in self.framing.label_prompts])
        # The last token that is predicted need not be shown, which makes room for one more.
        room = np.maximum(self.seq_len + 1 - prompts[targets[with_text]], 0)
        self.loss_tokens += int(np.minimum(predicted, room).sum())
        return super().fitted(encoded, targets)


class Labelled(Task):
    name = "labelled"
    title = "labelled text"
    columns = {"label_column": "The column of each text's class."}
    head = Classifier()
    takes_labels = True
    encoder_class = LabelledEncoder

    def target(self, cell: Any) -> str:
        return as_label(cell)

    def next_token_rows(
        self, split: Split, indices: ArrayLike, seq_len: int, draws: Draws | None = None
    ) -> Rows:
        framing = split.layout.framing
        texts = split.stored(indices, seq_len)
        rows = np.empty((len(texts.ids_BW), 2, seq_len), np.int32)
        for label in np.unique(texts.targets_B):
            here = texts.targets_B == label
            of_label = Stored(*(part[here] for part in texts))
            prompt = framing.start + framing.label_prompts[label]
            rows[here] = rows_after_prompt(of_label, prompt, split.layout, seq_len)
        return rows

    def scored_rows(self, split: Split, indices: NDArray, causal: bool, trained_on: str | None) -> Rows:
        """Only a decoder that learned to write after labels is shown them."""
        if causal and trained_on == self.name:
            return self.next_token_rows(split, indices, split.seq_len)
        return split.gather(indices)

    def remedy_for(self, shape: ModelSpec) -> str | None:
        return None if shape.labels or shape.causal else "Use pretrained weights to classify, or a decoder."


TASK = Labelled()
