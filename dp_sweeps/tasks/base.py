"""What a task defines. `docs/reference/development.md` shows how to add one.

A `Task` says how its data is read and stored, and its `Head` says what a model predicts from that data.
Methods that need torch import it themselves.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dp_sweeps.data.cells import Example, Row, as_text
from dp_sweeps.data.dataset import Manifest
from dp_sweeps.data.split import Draws, Rows, Split
from dp_sweeps.data.tokenizer import TextTokenizer
from dp_sweeps.spec import InputError, flag
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.tasks.encoding import Encoder, TruncatingEncoder

if TYPE_CHECKING:
    from torch import Tensor

MULTI_LABEL = "multi_label_classification"  # Such a head's target is a 0 or a 1 for each of its outputs.
LABELS_PER_WORD = 30  # Rows hold those as the bits of some integers.
_LABELS_COUNTED = 100_000


class Head:
    """What a model predicts, with its loss, its metrics and its export.

    By default it is a new layer on pretrained weights, which gives one output for each of `shape.labels`.
    """

    name: str  # what cards and statements call the model. Stored runs hold it, so it must never change.
    architecture = "SequenceClassification"  # The model loads as `transformers.AutoModelFor<architecture>`.
    problem_type: str | None = None  # Hugging Face's. With "regression", targets are numbers and not classes.
    pipeline = "text-classification"  # Hugging Face's name for the task
    loss_unit = "nats for each text"
    exports_adapter = False  # An adapter's folder cannot tell `pipeline` its labels, so it is merged in.

    @property
    def reported_as(self) -> str:
        """The `objective` in the result of `evaluate`."""
        return self.name

    def losses(self, outputs_NC: Tensor, targets_N: Tensor, /) -> Tensor:
        """The loss of each prediction. Each must depend on its own row alone, or clipping is unsound."""
        from torch.nn.functional import cross_entropy

        return cross_entropy(outputs_NC, targets_N, reduction="none")

    def blind_loss(self, shape: ModelSpec) -> float:
        """The loss of a blind guess. A run whose loss is far above this has diverged."""
        return math.log(len(shape.labels) or shape.vocab_size)

    def metrics(self, outputs_NC: NDArray, targets_N: NDArray, /) -> dict[str, Any]:
        """The figures that `evaluate` reports, by name."""
        return {}

    def finish_export(self, model: Any, shape: ModelSpec, manifest: Manifest, folder: Path) -> None:
        """Adjust the Hugging Face model before it is saved in `folder`, and write any other files."""

    def loading_code(self, shape: ModelSpec, adapter: bool, base: str) -> str:
        """The card's code that turns `folder` into `model`. `base` is where an adapter's base model is."""
        return (
            "from transformers import pipeline\n\n"
            f'classify = pipeline("{self.pipeline}", folder)\n'
            "model = classify.model\n"
        )

    def usage_code(self, manifest: Manifest, adapter: bool) -> str:
        """The card's code that uses the loaded model."""
        return 'print(classify("Some text"))\n'


class Task:
    """A form of data. By default a record is a text with one target, and becomes one sequence."""

    name: str  # Prepared datasets hold it, so it must never change.
    title: str  # what messages call the data
    columns: Mapping[str, str]  # The options that name its columns, with their help. Giving one chooses it.
    switches: Mapping[str, str] = {}  # options that choose it where another task has the same columns
    head: Head | None = None  # what pretrained weights get on this data, in place of their own head
    outputs: tuple[str, ...] = ()  # the names of the head's outputs, unless the operator gives them
    takes_labels = False  # whether the operator gives them, with `labels`
    packs = False  # whether several records may share a sequence
    prompted = False  # whether a decoder that learned it answers a prompt, and does not continue one
    usual_seq_len: int | None = 128  # what `auto` prepares it with. `None` lets the compute decide.
    record_unit: str | None = None  # what the ledger calls a record, if that is not one text
    encoder_class: type[Encoder] = TruncatingEncoder

    def reads(self, given: Collection[str]) -> list[str]:
        """The column options to read, in the order of `Row.cells`. `given` are those that the user gave."""
        return ["text_column", *self.columns]

    def read(self, row: Row) -> Example:
        """For a bad row, raise a `TypeError` that ends the sentence "Line 7 has …" and quotes nothing."""
        text = as_text(row.cells[0])
        return Example(text, self.target(row.cells[1]) if text else None)

    def target(self, cell: Any) -> str | float:
        """A class's name or a number, from the cell in the task's column."""
        raise NotImplementedError

    def encoder(self, tokenizer: TextTokenizer, seq_len: int, labels: tuple[str, ...], first: Any) -> Encoder:
        """`first` is the content of the first record that has text."""
        return self.encoder_class(tokenizer, seq_len, labels)

    def rows(self, split: Split, indices: ArrayLike, seq_len: int) -> Rows:
        """[n, 2, seq_len] for the task's own head: the ids, and at each position a target or `NO_LABEL`."""
        assert issubclass(self.encoder_class, TruncatingEncoder)
        return self.encoder_class.rows(split, indices, seq_len)

    def next_token_rows(
        self, split: Split, indices: ArrayLike, seq_len: int, draws: Draws | None = None
    ) -> Rows:
        """[n, 2, seq_len] for a decoder: the ids that it is shown, and the id after each or `NO_LABEL`."""
        raise InputError(f"A language model cannot learn {self.title}.")

    def scored_rows(self, split: Split, indices: NDArray, causal: bool, trained_on: str | None) -> Rows:
        """The rows on which `evaluate` scores a language model, which was `trained_on` some task's data."""
        if split.layout.marked:
            raise InputError(f"A language model has no loss on {self.title}.")
        return split.gather(indices)

    def check_suits(self, shape: ModelSpec, manifest: Manifest) -> None:
        """Refuse a model that cannot be trained on this dataset."""
        remedy = self.remedy_for(shape)
        if remedy:
            raise InputError(f"{shape.name} is a {shape.task}, and the data is {manifest.form}. {remedy}")
        if shape.seq_len < manifest.seq_len:
            raise InputError(
                f"Only plain text can be cut shorter. Prepare it again with {flag('seq_len', shape.seq_len)}."
            )

    def remedy_for(self, shape: ModelSpec) -> str | None:
        """What to train instead, if this kind of model cannot learn the task."""
        return None if shape.labels else "Start from pretrained weights, which get a new head for it."

    def label_entropy(self, split: Split) -> float | None:
        """In nats, over an evenly spaced sample of the examples. It is `None` without classes."""
        if not self.takes_labels:
            return None
        sample = np.arange(0, len(split), math.ceil(len(split) / _LABELS_COUNTED))
        targets = self.rows(split, sample, min(split.seq_len, 16))[:, 1]
        counts = np.unique(targets[targets >= 0], return_counts=True)[1]
        shares = counts / counts.sum()
        return float(shares @ np.log(1 / shares))
