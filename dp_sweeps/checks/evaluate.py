"""A language model's held-out loss and a linear probe on its features, or a classifier's accuracy."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dp_sweeps.checks import classifier
from dp_sweeps.checks.options import EvaluateOptions
from dp_sweeps.checks.probe import probe, usable
from dp_sweeps.checks.scoring import Scorer
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.data.examples import SEQ_LEN, Example, Sample, read_sample, rows_of_chats, sequences_of
from dp_sweeps.data.inputs import find_files
from dp_sweeps.data.manifest import is_dataset
from dp_sweeps.data.readers import Reading
from dp_sweeps.data.sketch import sketch_of
from dp_sweeps.data.split import Split
from dp_sweeps.ledger.ledger import Ledger
from dp_sweeps.ledger.overlap import ledgers_to_tell, refuse_as_public
from dp_sweeps.ledger.pointer import ledger_of, ledger_of_files
from dp_sweeps.models.exported import Fetched, framing_of
from dp_sweeps.privacy.statement import JSON_FILE
from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.run import Execution
from dp_sweeps.store.files import StrPath, locate
from dp_sweeps.store.workspace import Workspace
from dp_sweeps.training.placement import Placement

_USE = "evaluate"  # what a ledger calls it
_UNPROTECTED = (
    "These figures come from sensitive text without noise, and no privacy guarantee covers them. The text's "
    "ledger now says so. They were not sent to MLflow, but a job's log keeps what is printed."
)
_CHATS_NEED_A_DECODER = "Only a decoder has a loss on chats or completions, and this is a masked model."
_FIGURES = (
    "loss", "loss_error", "perplexity", "sequences", "tokens", "accuracy", "accuracy_low", "accuracy_high",
    "macro_f1", "majority_accuracy", "untrained_accuracy", "examples", "classes", "mlflow_run",
)  # fmt: skip


def measure(
    model: AbstractContextManager[Fetched],
    inputs: Sequence[StrPath],
    options: EvaluateOptions,
    execution: Execution,
    workspace: Workspace,
) -> dict[str, Any]:
    """`model` is entered once the data is found sound."""
    warnings: list[str] = []
    dataset = _prepared(inputs, options)
    sample = Sample([], 0, {}) if dataset else _sample(inputs, options, warnings)
    is_public = options.public is not False and (dataset is None or dataset.manifest.public)
    ledgers = _admitted(inputs, dataset, sample, is_public, options, workspace)
    device = Placement.of(execution).device
    with model as fetched:
        address, name = fetched.address, fetched.name
        scorer = Scorer.load(fetched, device)
        length = options.seq_len or min(scorer.longest, dataset.manifest.seq_len if dataset else SEQ_LEN)
        if length > scorer.longest:
            raise InputError(f"{name} takes at most {scorer.longest:,} tokens. Lower --seq-len.")
        result = {
            "model": name,
            "objective": "causal" if scorer.causal else "masked",
            "params": scorer.model.num_parameters(),
            "data": ", ".join(str(locate(each)) for each in inputs),
            "public": is_public,
            "seq_len": length,
            "mask_rate": None if scorer.causal else options.mask_rate,
            **dict.fromkeys(_FIGURES),
        }
        if _classifies(scorer, address, sample):
            result |= {"objective": "classifier", "mask_rate": None}
            if dataset:
                split, numbers = _held_out(scorer, dataset, options, warnings)
                result |= classifier.on_split(scorer, split, dataset.manifest.labels, numbers, length)
            else:
                result |= classifier.on_sample(scorer, address, sample, length, warnings)
        else:
            labelled = _labelled(sample.examples, options, warnings)
            if scorer.predicts:
                if dataset:
                    rows, numbers = _prepared_rows(scorer, address, dataset, options, warnings)
                else:
                    rows, numbers = _sampled_rows(scorer, sample.examples, length, options, warnings)
                result |= _loss(scorer, rows, numbers, length, options.mask_rate)
            elif labelled:
                warnings.append("The model was saved without its language-model head, so it has no loss.")
            else:
                raise InputError(
                    f"{name} has no language-model head, so it has no loss. A probe needs labels."
                )
            if labelled:
                if scorer.classes:
                    warnings.append(
                        "The model's classes are none of these labels, so the accuracy is a probe's."
                    )
                result |= probe(scorer, labelled, length)
    for ledger in ledgers:  # only now, so that a mistyped model costs nothing
        ledger.note_sweep(_USE)
    return result | {"warnings": warnings if is_public else [_UNPROTECTED, *warnings]}


def _admitted(
    inputs: Sequence[StrPath],
    dataset: Dataset | None,
    sample: Sample,
    is_public: bool,
    options: EvaluateOptions,
    workspace: Workspace,
) -> list[Ledger]:
    """The ledgers in which an exact figure of this text must be entered, or the refusal of one."""
    sketch = sketch_of(dataset) if dataset else sample.sketch
    assert sketch
    if is_public:
        remedy = "Remove the records that are in both, or evaluate on other text."
        refuse_as_public(sketch, workspace, str(inputs[0]), remedy)
        return []
    if not options.allow_sensitive:
        raise InputError(
            "An exact figure of sensitive text has no privacy. Evaluate on public text. --allow-sensitive "
            "goes ahead anyway, and every later statement on this data will then give an infinite ε."
        )
    if dataset and not dataset.manifest.public:
        own = ledger_of(workspace, dataset.path)
    else:
        own = ledger_of_files(workspace, locate(inputs[0]).name, sketch)
    return ledgers_to_tell(_USE, sketch, workspace, own)


def _prepared(inputs: Sequence[StrPath], options: EvaluateOptions) -> Dataset | None:
    if len(inputs) != 1 or not is_dataset(locate(inputs[0])):
        return None
    dataset = Dataset.open(inputs[0])
    if options.public and not dataset.manifest.public:
        raise InputError(f"{inputs[0]} was prepared as sensitive, and --public cannot change that.")
    if options.columns or options.format:
        raise InputError(
            f"{inputs[0]} is a prepared dataset, which has no columns. For a probe, give the file."
        )
    return dataset


def _sample(inputs: Sequence[StrPath], options: EvaluateOptions, warnings: list[str]) -> Sample:
    files = find_files(inputs, options.format, warnings)
    if options.public is None:
        raise InputError(
            "Say what this text is: --public or --sensitive. A result on public text is logged to MLflow."
        )
    reading = Reading(options.public, options.text_column, warnings=warnings)
    if chats := options.messages_column or options.prompt_column:
        reading = replace(
            reading,
            text_column=chats,
            text_option="--messages-column" if options.messages_column else "--prompt-column",
            other_column=options.completion_column,
            other_option="--completion-column",
        )
    sample = read_sample(files, reading, options.label_column, options.max_examples)
    if sample.records > len(sample.examples):
        warnings.append(
            f"Used a random {len(sample.examples):,} of {sample.records:,} records (--max-examples)."
        )
    return sample


def _classifies(scorer: Scorer, address: str, sample: Sample) -> bool:
    """A classifier from elsewhere that knows none of the labels was made for another task, and is probed."""
    if not scorer.classes:
        return False
    is_ours = Path(address, JSON_FILE).is_file()
    return (
        is_ours or not sample.labels or not sample.labels.keys().isdisjoint(classifier.class_numbers(scorer))
    )


def _labelled(examples: list[Example], options: EvaluateOptions, warnings: list[str]) -> list[Example]:
    """The examples to probe. Unusable labels are an error only if their column was asked for."""
    if not options.label_column and not any(example.label for example in examples):
        return []
    try:
        return usable(examples, warnings)
    except InputError as error:
        if options.label_column:
            raise InputError(f"Cannot probe the column {options.label_column!r}. {error}") from None
        warnings.append(f"The column 'label' was not probed. {error}")
        return []


def _held_out(
    scorer: Scorer, dataset: Dataset, options: EvaluateOptions, warnings: list[str]
) -> tuple[Split, NDArray]:
    """A split, and the numbers of the sequences to score."""
    if dataset.manifest.tokenizer_fingerprint != scorer.tokenizer.fingerprint:
        raise InputError(
            f"The data was prepared with the tokenizer {dataset.manifest.tokenizer}, which is not the "
            "model's. Give the text itself as --data, or prepare it with the model as --tokenizer."
        )
    if dataset.eval is None:
        flattered = "accuracy is too high" if scorer.classes else "loss is too low"
        warnings.append(f"This dataset has no held-out split. If the model trained on it, the {flattered}.")
    split = dataset.eval or dataset.train
    return split, _evenly(len(split), options.max_examples)


def _prepared_rows(
    scorer: Scorer, address: str, dataset: Dataset, options: EvaluateOptions, warnings: list[str]
) -> tuple[NDArray, NDArray]:
    """Plain text has its end token scored only for a model that was trained to predict it."""
    manifest, (split, numbers) = dataset.manifest, _held_out(scorer, dataset, options, warnings)
    if manifest.kind == "chat" and not scorer.causal:
        raise InputError(_CHATS_NEED_A_DECODER)
    framing = framing_of(Path(address))
    trained_alike = framing is not None and (framing.kind == "labelled" or manifest.kind != "labelled")
    if scorer.causal and manifest.ends and (trained_alike or manifest.kind == "chat" or manifest.packed):
        return split.next_token_rows(numbers, manifest.seq_len), numbers
    return split.gather(numbers), numbers


def _sampled_rows(
    scorer: Scorer, examples: list[Example], length: int, options: EvaluateOptions, warnings: list[str]
) -> tuple[NDArray, NDArray]:
    if chats := [example.chat for example in examples if example.chat]:
        if not scorer.causal:
            raise InputError(_CHATS_NEED_A_DECODER)
        rows = rows_of_chats(chats, scorer.tokenizer, length, warnings)
    else:
        rows, _ = sequences_of([example.text for example in examples], scorer.tokenizer, max(SEQ_LEN, length))
    numbers = _evenly(len(rows), options.max_examples)
    return rows[numbers], numbers


def _loss(scorer: Scorer, rows: NDArray, numbers: NDArray, length: int, mask_rate: float) -> dict[str, Any]:
    loss = scorer.loss(rows, numbers, length, mask_rate)
    return {
        "loss": loss.mean,
        "loss_error": loss.standard_error,
        "perplexity": math.exp(min(loss.mean, 700)) if scorer.causal else None,
        "sequences": len(rows),
        "tokens": loss.tokens,
    }


def _evenly(available: int, most: int) -> NDArray:
    count = min(available, most)
    return np.arange(count) * available // count
