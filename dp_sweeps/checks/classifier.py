"""A classifier's accuracy and macro-F1. No message here names a file's label, which may be sensitive."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binomtest
from sklearn.metrics import f1_score
from transformers import AutoTokenizer

from dp_sweeps.checks.scoring import Scorer
from dp_sweeps.data.cells import as_label
from dp_sweeps.data.examples import Sample
from dp_sweeps.data.split import NO_LABEL, Split
from dp_sweeps.spec.errors import InputError


def accuracy_of(right: int, examples: int) -> dict[str, Any]:
    """With its 90% Wilson interval."""
    low, high = binomtest(right, examples).proportion_ci(0.9, "wilson")
    return {
        "accuracy": right / examples,
        "accuracy_low": float(low),
        "accuracy_high": float(high),
        "examples": examples,
    }


def class_numbers(scorer: Scorer) -> dict[str, int]:
    return {as_label(label): number for number, label in enumerate(scorer.classes)}


def on_sample(
    scorer: Scorer, address: str, sample: Sample, seq_len: int, warnings: list[str]
) -> dict[str, Any]:
    """The text is tokenised as `pipeline("text-classification")` does it."""
    known = class_numbers(scorer)
    for label, place in sample.labels.items():
        if label not in known:
            listed = ", ".join(scorer.classes[:20]) + (", …" if len(scorer.classes) > 20 else "")
            raise InputError(f"{place} has a label that the model lacks. Its labels are: {listed}.")
    if not (labelled := [example for example in sample.examples if example.label]):
        raise InputError("A classifier needs labelled text. Name the column of labels with --label-column.")
    if unlabelled := len(sample.examples) - len(labelled):
        warnings.append(f"Left out for having no label: {unlabelled:,}.")
    tokenizer = AutoTokenizer.from_pretrained(address, trust_remote_code=False)
    rows = tokenizer([example.text for example in labelled], truncation=True, max_length=seq_len)["input_ids"]
    return _scores(np.array([known[example.label] for example in labelled]), scorer.classify(rows))


def on_split(
    scorer: Scorer, split: Split, labels: tuple[str, ...], numbers: NDArray, seq_len: int
) -> dict[str, Any]:
    """`labels` are the dataset's, which may list the model's in another order."""
    if not labels:
        raise InputError(
            "A classifier needs labelled text. Give the file, or prepare it with --label-column."
        )
    known = class_numbers(scorer)
    if lacking := [label for label in labels if as_label(label) not in known]:
        raise InputError(f"The dataset was prepared with the label {lacking[0]!r}, which the model lacks.")
    rows_R2S = split.class_rows(numbers, seq_len)
    ids_RS, classes_RS = rows_R2S[(rows_R2S[:, 1] != NO_LABEL).any(1)].swapaxes(0, 1)  # those with text
    rows = [
        ids[: last + 1].tolist() for ids, last in zip(ids_RS, (classes_RS != NO_LABEL).argmax(1), strict=True)
    ]
    renumbered = np.array([known[as_label(label)] for label in labels])
    return _scores(renumbered[classes_RS.max(1)], scorer.classify(rows))


def _scores(true: NDArray, predicted: NDArray) -> dict[str, Any]:
    """Macro-F1 averages over the classes that occur or are predicted, as scikit-learn does."""
    sizes = np.bincount(true)
    return {
        **accuracy_of(int((true == predicted).sum()), len(true)),
        "macro_f1": float(f1_score(true, predicted, average="macro")),
        "majority_accuracy": int(sizes.max()) / len(true),
        "classes": int((sizes > 0).sum()),
    }
