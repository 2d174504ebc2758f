"""`evaluate`: the metrics of a task's own head, or a language model's held-out loss and a linear probe."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dp_sweeps.checks import EvaluateOptions
from dp_sweeps.checks.scoring import SEQ_LEN, Sampled, Scorer, probe, split_of, texts_of
from dp_sweeps.data.cells import InputFile, as_label, class_numbers
from dp_sweeps.data.dataset import Dataset, is_dataset
from dp_sweeps.data.inputs import find_files
from dp_sweeps.data.readers import NoColumn, Reading, read_rows
from dp_sweeps.data.sketch import Sketch, Sketcher, sketch_of
from dp_sweeps.data.split import Split, framing_of
from dp_sweeps.ledger.ledger import Ledger
from dp_sweeps.ledger.overlap import ledgers_to_tell, refuse_as_public
from dp_sweeps.ledger.pointer import ledger_of, ledger_of_files
from dp_sweeps.models.pretrained import Fetched
from dp_sweeps.privacy.statement import JSON_FILE
from dp_sweeps.spec import InputError, RunError, flag
from dp_sweeps.spec.run import Execution
from dp_sweeps.store.files import StrPath, locate
from dp_sweeps.store.workspace import Workspace
from dp_sweeps.tasks import TASKS, task_of, text
from dp_sweeps.tasks.base import Head, Task
from dp_sweeps.training.placement import Placement

_USE = "evaluate"  # what a ledger calls it
_UNPROTECTED = (
    "These figures come from sensitive text without noise, and no privacy guarantee covers them. The text's "
    "ledger now says so. They were not sent to MLflow, but a job's log keeps what is printed."
)
_MOST_CHARS = 20_000  # of one record
_SKETCHED_AT_ONCE = 256


@dataclass(frozen=True)
class RecordSample:
    chosen: list[Sampled]
    labels: dict[str, str]  # all that the files hold, each with the place where it first occurs
    sketch: Sketch  # of all the files' text


def measure(
    model: AbstractContextManager[Fetched],
    inputs: Sequence[StrPath],
    options: EvaluateOptions,
    execution: Execution,
    workspace: Workspace,
) -> dict[str, Any]:
    """`model` is entered once the data is found sound."""
    warnings: list[str] = []
    data: Dataset | RecordSample | None = _prepared(inputs, options)
    options = options.for_inputs(inputs)
    names_labels = "label_column" in options.given_columns
    if data is None and options.allow_sensitive and options.public is None:
        options = options.changed(public=False)
    if data is None and options.task is text.TASK:
        with suppress(NoColumn):  # Plain text is read with its labels, if it has a column of that name.
            labelled = options.changed(label_column="label")
            data = _sample(inputs, labelled, warnings)
            options = labelled
    if data is None:
        warnings.clear()
        data = _sample(inputs, options, warnings)
    is_public = options.public is not False and (isinstance(data, RecordSample) or data.manifest.public)
    ledgers = _admitted(inputs, data, is_public, options, workspace)
    device = Placement.of(execution).device
    with model as fetched:
        scorer = Scorer.load(fetched, device)
        data_length = SEQ_LEN if isinstance(data, RecordSample) else data.manifest.seq_len
        length = scorer.length(options.seq_len, data_length)
        result = described(scorer, fetched, inputs, length, options) | {"public": is_public}
        for ledger in ledgers:  # A mistyped model costs nothing, but from here on even an error has figures.
            ledger.note_sweep(_USE)
        result |= _Evaluation(scorer, fetched, data, length, options, warnings).figures(names_labels)
    return result | {"warnings": warnings if is_public else [_UNPROTECTED, *warnings]}


def described(
    scorer: Scorer, fetched: Fetched, inputs: Sequence[StrPath], length: int, options: EvaluateOptions
) -> dict[str, Any]:
    return {
        "model": fetched.name,
        "objective": "causal" if scorer.causal else "masked",
        "params": scorer.model.num_parameters(),
        "data": ", ".join(str(locate(each)) for each in inputs),
        "seq_len": length,
        "mask_rate": None if scorer.causal or scorer.head else options.mask_rate,
    }


def _admitted(
    inputs: Sequence[StrPath],
    data: Dataset | RecordSample,
    is_public: bool,
    options: EvaluateOptions,
    workspace: Workspace,
) -> list[Ledger]:
    """The ledgers in which an exact figure of this text must be entered. It may also refuse the figure."""
    sketch = data.sketch if isinstance(data, RecordSample) else sketch_of(data)
    if is_public:
        remedy = "Remove the records that are in both, or evaluate on other text."
        refuse_as_public(sketch, workspace, str(inputs[0]), remedy)
        return []
    if not options.allow_sensitive:
        raise InputError(
            f"An exact figure of sensitive text has no privacy. For a private one, give {flag('epsilon')}. "
            f"{flag('allow_sensitive', True)} gives the exact one, and every later statement on this data "
            "will then give an infinite ε."
        )
    if isinstance(data, Dataset) and not data.manifest.public:
        own = ledger_of(workspace, data.path)
    else:
        own = ledger_of_files(workspace, locate(inputs[0]).name, sketch)
    return ledgers_to_tell(_USE, sketch, workspace, own, options.other_people)


def _prepared(inputs: Sequence[StrPath], options: EvaluateOptions) -> Dataset | None:
    if len(inputs) != 1 or not is_dataset(locate(inputs[0])):
        return None
    dataset = Dataset.open(inputs[0])
    if options.public and not dataset.manifest.public:
        raise InputError(
            f"{inputs[0]} was prepared as sensitive, and {flag('public', True)} cannot change that."
        )
    if options.given_columns or options.format or options.encoding:
        raise InputError(
            f"{inputs[0]} is a prepared dataset, which has no columns. For a probe, give the file."
        )
    return dataset


def _sample(inputs: Sequence[StrPath], options: EvaluateOptions, warnings: list[str]) -> RecordSample:
    files = find_files(inputs, options.format, warnings, encoding=options.encoding)
    if options.public is None:
        raise InputError(
            f"Say what this text is: {flag('public', True)} or {flag('public', False)}. A result on public "
            "text is logged to MLflow.",
            field="public",
        )
    reading = Reading(options.public, options.columns_to_read, warnings=warnings)
    return read_sample(files, reading, options.task, options.max_examples)


def read_sample(files: Sequence[InputFile], reading: Reading, task: Task, most: int) -> RecordSample:
    """A seeded reservoir sample. Files are often sorted by label, so their first rows would be biased."""
    kept: list[tuple[int, Sampled]] = []
    labels: dict[str, str] = {}
    draws = random.Random(0)
    sketcher = Sketcher(sensitive=not reading.public)
    rows = (each for file in files for each in read_rows(file, reading, task.read))
    found = (Sampled(row, example) for row, example, _ in rows if example.text)
    records = 0
    for records, (row, example) in enumerate(_sketched(found, sketcher), 1):
        if isinstance(example.target, str) and example.target and example.target not in labels:
            labels[example.target] = row.place
        sampled = Sampled(row._replace(cells=()), example._replace(text=example.text[:_MOST_CHARS]))
        if len(kept) < most:
            kept.append((records, sampled))
        elif (place := draws.randrange(records)) < most:
            kept[place] = (records, sampled)
    if not kept:
        raise InputError("The input holds no text.")
    if records > most:
        reading.warnings.append(f"Used a random {most:,} of {records:,} records ({flag('max_examples')}).")
    return RecordSample([sampled for _, sampled in sorted(kept)], labels, sketcher.sketch())


def _sketched(found: Iterator[Sampled], sketcher: Sketcher) -> Iterator[Sampled]:
    while batch := list(islice(found, _SKETCHED_AT_ONCE)):
        sketcher.add([each.example.text for each in batch])
        yield from batch


@dataclass(frozen=True)
class _Evaluation:
    """One model on one set of data. No message here names a file's label, which may be sensitive."""

    scorer: Scorer
    fetched: Fetched
    data: Dataset | RecordSample
    length: int
    options: EvaluateOptions
    warnings: list[str]

    def figures(self, names_labels: bool) -> dict[str, Any]:
        """Labels that cannot be probed are an error only if the user named their column."""
        if self.scorer.head and not self._is_for_other_labels():
            return self._own_metrics(self.scorer.head)
        probed: dict[str, Any] = {}
        if isinstance(self.data, RecordSample) and (names_labels or self.data.labels):
            try:
                probed = probe(self.scorer, self.data.chosen, self.length, self.warnings)
            except InputError as error:
                if names_labels:
                    raise
                self.warnings.append(f"The column 'label' was not probed. {error}")
        if self.scorer.predicts:
            return self._loss() | probed
        no_loss = f"{self.fetched.name} has no language-model head, so it has no loss."
        if not probed:
            raise InputError(f"{no_loss} For a probe, give {flag('label_column')}.")
        other_classes = "The model's classes are none of these labels, so the accuracy is a probe's."
        self.warnings.append(other_classes if self.scorer.head else no_loss)
        return probed

    def _is_for_other_labels(self) -> bool:
        """A classifier from elsewhere that knows none of the labels was made for another task."""
        if isinstance(self.data, Dataset) or Path(self.fetched.address, JSON_FILE).is_file():
            return False
        known = class_numbers(self.scorer.classes)
        labels = {as_label(label, known) for label in self.data.labels}
        return bool(labels) and labels.isdisjoint(known)

    def _own_metrics(self, saved: Head) -> dict[str, Any]:
        task = self.options.task if isinstance(self.data, RecordSample) else task_of(self.data.manifest)
        head = head_for(task, saved)
        split, numbers = self._to_score(partial(self._with_targets, head))
        outputs_NC, targets_N = self.scorer.predict(head, task.rows(split, numbers, self.length))
        if not np.isfinite(outputs_NC).all():
            raise RunError("The model's output is not finite. Did its training diverge?")
        if task.takes_labels:
            outputs_NC = outputs_NC[:, order_of(split.layout.labels, self.scorer.classes)]
        metrics = head.metrics(outputs_NC, targets_N)
        metrics = {name: np.asarray(value).item() for name, value in metrics.items()}
        return {"objective": head.reported_as, "examples": len(targets_N), **metrics}

    def _with_targets(self, head: Head, sample: RecordSample) -> Split:
        classes = self.scorer.classes
        known = class_numbers(classes)
        for label, place in sample.labels.items():
            if as_label(label, known) not in known:
                listed = ", ".join(classes[:20]) + (", …" if len(classes) > 20 else "")
                raise InputError(f"{place} has a label that the model lacks. Its labels are: {listed}.")
        chosen = [each for each in sample.chosen if each.example.has_target]
        if not chosen:
            raise _needs_own_data(head)
        if len(chosen) < len(sample.chosen):
            self.warnings.append(f"Left out for having no label: {len(sample.chosen) - len(chosen):,}.")
        task = self.options.task
        encoder = task.encoder(self.scorer.tokenizer, self.length, classes, chosen[0].example.to_encode)
        return split_of(chosen, task, encoder)

    def _loss(self) -> dict[str, Any]:
        split, numbers = self._to_score(self._as_language)
        # On files, every model is scored on the same tokens.
        framing = framing_of(Path(self.fetched.address)) if isinstance(self.data, Dataset) else None
        trained_on = framing.kind if framing else None
        rows = task_of(split.layout).scored_rows(split, numbers, self.scorer.causal, trained_on)
        return self.scorer.loss(rows, numbers, self.length, self.options.mask_rate)

    def _as_language(self, sample: RecordSample) -> Split:
        """Of data that is meant for a task's own head, a language model is scored on the text alone."""
        task = text.TASK if self.options.task.head else self.options.task
        chosen = texts_of(sample.chosen) if task is text.TASK else sample.chosen
        # Only plain text can be scored in windows, so other records must fit the model.
        seq_len = max(SEQ_LEN, self.length) if task is text.TASK else self.length
        encoder = task.encoder(self.scorer.tokenizer, seq_len, (), chosen[0].example.to_encode)
        split = split_of(chosen, task, encoder)
        if encoder.cut:
            self.warnings.append(
                f"{encoder.cut:,} of {len(chosen):,} records were cut short, to fit in {seq_len:,} tokens."
            )
        return split

    def _to_score(self, encode: Callable[[RecordSample], Split]) -> tuple[Split, NDArray]:
        """A split, and the numbers of some evenly spaced sequences in it."""
        if isinstance(self.data, RecordSample):
            split = encode(self.data)
        else:
            check_tokenizer(self.data, self.scorer)
            if self.data.eval is None:
                flattered = "accuracy is too high" if self.scorer.head else "loss is too low"
                self.warnings.append(
                    f"This dataset has no held-out split. If the model trained on it, the {flattered}."
                )
            split = self.data.eval or self.data.train
        count = min(len(split), self.options.max_examples)
        return split, np.arange(count) * len(split) // count


def head_for(task: Task, saved: Head) -> Head:
    head = task.head
    if not head or (head.architecture, head.problem_type) != (saved.architecture, saved.problem_type):
        raise _needs_own_data(saved)
    return head


def order_of(labels: Sequence[str], classes: Sequence[str]) -> list[int]:
    """A model's `classes` by number, reordered so that the data's `labels` come first."""
    known = class_numbers(classes)
    if lacking := [label for label in labels if as_label(label) not in known]:
        raise InputError(f"The dataset has the label {lacking[0]!r}, which the model lacks.")
    first = [known[as_label(label)] for label in labels]
    return first + [number for number in range(len(classes)) if number not in first]


def check_tokenizer(dataset: Dataset, scorer: Scorer) -> None:
    if dataset.manifest.tokenizer_fingerprint != scorer.tokenizer.fingerprint:
        raise InputError(
            f"The data was prepared with the tokenizer {dataset.manifest.tokenizer}, which is not the "
            f"model's. Give the text itself as {flag('data')}, or prepare it with the model as "
            f"{flag('tokenizer')}."
        )


def _needs_own_data(head: Head) -> InputError:
    task = next(task for task in TASKS.values() if task.head is head)
    columns = " and ".join(map(flag, [*task.columns, *task.switches]))
    return InputError(f"A {head.reported_as} needs {task.title}. Give a file or prepare one, with {columns}.")
