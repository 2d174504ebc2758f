"""The two texts of `auto`, prepared alike and as its job says."""

import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dp_sweeps.commands.auto import AutoCommand
from dp_sweeps.commands.auto.choices import DEFAULT_RANK, default_model
from dp_sweeps.commands.auto.counting import LENGTHS, RECORDS
from dp_sweeps.commands.auto.job import Job, Question
from dp_sweeps.commands.auto.synthetic import table_of
from dp_sweeps.commands.prepare import PrepareCommand, PrepareResult
from dp_sweeps.data.dataset import Dataset, described, is_dataset, replacing_folder
from dp_sweeps.data.sketch import share_text
from dp_sweeps.data.tokenizer import BYTES
from dp_sweeps.learners.head import BYTES_PER_TOKEN
from dp_sweeps.preparation.options import Owners, TextOptions
from dp_sweeps.spec import InputError, flag
from dp_sweeps.spec.shape import BERT_VOCAB_SIZE, WeightsRef
from dp_sweeps.store.files import Location, local_copy, locate, names_under, remove_folder
from dp_sweeps.synthesis.table import Table
from dp_sweeps.tasks import task_of, task_with
from dp_sweeps.tasks.labelled import Classifier

_TUNING_SEQ_LEN = 128
_ONLY_OF_SENSITIVE = ("format", "encoding", *Owners.model_fields)
KEPT, CHANGED, COUNTED = "sensitive", "changed", "counted"


@dataclass(frozen=True)
class Text:
    """Files to prepare, with `prepare`'s options; or one dataset that is ready."""

    inputs: Sequence[str]
    options: Mapping[str, Any]
    public: bool
    table: Table | None = None  # for synthetic data. It takes the place of the options for labels.

    @property
    def ready(self) -> Dataset | None:
        if len(self.inputs) != 1 or not is_dataset(folder := locate(self.inputs[0])):
            return None
        if self.table:
            raise InputError(f"{flag('synthetic')} needs files of text, and {folder} is a prepared dataset.")
        dataset = Dataset.open(folder)
        if dataset.manifest.public != self.public:
            was, given = ("sensitive", "public") if self.public else ("public", "sensitive")
            raise InputError(f"{folder} was prepared as {was}, and is given as the {given} text.")
        if self.options.get("user_column") or (self.options.get("record") and not self.public):
            raise InputError(
                f"{folder} is prepared already, with its own individuals. Leave out {flag('user_column')} "
                f"and {flag('record')}, or give the files of text."
            )
        return dataset

    @property
    def is_labelled(self) -> bool:
        task = task_of(self.ready.manifest) if self.ready else task_with(self.options)
        return isinstance(task.head, Classifier)

    def prepare(self, out: Location, **options: Any) -> PrepareResult:
        options = dict(self.options) | options
        command = PrepareCommand.of(inputs=self.inputs, out=out, public=self.public, **options)
        return command.run(self.table.preparing if self.table else None)


def texts_of(asked: AutoCommand) -> tuple[Text, Text]:
    """The sensitive text and the public one."""
    if not asked.sensitive:
        raise InputError("Give the sensitive text: files, folders, or a dataset prepared as sensitive.")
    given = asked.given(TextOptions)
    if table := table_of(asked):
        given = {key: value for key, value in given.items() if key not in ("label_column", "labels")}
    of_public = {key: value for key, value in given.items() if key not in _ONLY_OF_SENSITIVE}
    of_public["text_column"] = asked.public_text_column or asked.text_column
    sensitive = Text(asked.sensitive, given | {"max_tokens": None}, public=False, table=table)
    return sensitive, Text(asked.public_text, of_public, public=True, table=table)


def has_default_model(asked: AutoCommand, sensitive: Text, public: Text) -> bool:
    """A tokenizer that is settled, or a setting of a new model, rules out the default pretrained one."""
    settled = asked.tokenizer or sensitive.ready or public.ready
    return not (asked.models or settled or asked.variant or asked.vocab_size or sensitive.is_labelled)


def tuned_default(asked: AutoCommand, affordable_params: float = 0) -> WeightsRef:
    name = default_model("messages_column" in asked.given_columns and not asked.synthetic, affordable_params)
    tuning = {"lora": asked.lora or DEFAULT_RANK} if asked.freeze is None else {}
    model = asked.changed(**tuning).tuned(name)
    assert isinstance(model, WeightsRef)
    return model


def new_job(asked: AutoCommand, question: Question, sensitive: Text, public: Text, flops: float) -> Job:
    """From scratch, the length and the vocabulary grow with compute: from `starter`'s to the paper's."""
    ready = sensitive.ready or public.ready
    default = tuned_default(asked) if has_default_model(asked, sensitive, public) else None
    scale = 2 ** min(max(round(math.log2(max(flops, 1) / 1e12) / 4), 0), 5)
    seq_len = task_with(sensitive.options).usual_seq_len
    if seq_len is None:
        seq_len = _TUNING_SEQ_LEN if question.pretrained or default or not flops else 16 * scale
    histograms: tuple[str, ...] = ()
    if not (ready or question.seq_len or question.wants_head or asked.pack):
        # A sweep's public text has no authors, so its law could not stand for several records of one.
        histograms = (LENGTHS, RECORDS) if asked.user_column and not public.inputs else (LENGTHS,)
    return Job(
        question=question,
        seq_len=question.seq_len or (ready.manifest.seq_len if ready else seq_len),
        vocab_size=question.vocab_size or min(1024 * scale, BERT_VOCAB_SIZE),
        default_model=default,
        histograms=histograms,
    )


def prepare_both(
    job: Job, sensitive: Text, public: Text, asked: AutoCommand, folder: Location
) -> tuple[Dataset, Dataset | None, PrepareResult | None]:
    """The sensitive dataset, the public one, and the result of preparing the public one."""
    own = sensitive.ready
    stand_in = public.ready
    prepared = None
    ready = own or stand_in
    tokenizer = asked.tokenizer or (ready and ready.path) or next(iter(job.decided.pretrained), None)
    seq_len = job.seq_len
    if job.question.wants_head and len(job.question.models) > 1:  # Each encoder has its own tokenizer.
        tokenizer, seq_len = BYTES, BYTES_PER_TOKEN * seq_len
    if not (tokenizer or public.inputs):
        raise InputError(
            "A vocabulary learned from the sensitive text would reveal its words. Give public text as "
            f"{flag('public_text')}, pretrained weights as {flag('models', spelled='--model')}, or a Hugging "
            f"Face name as {flag('tokenizer')}."
        )
    if tokenizer and job.question.vocab_size:
        raise InputError(f"The tokenizer is settled, and so is its size. Leave out {flag('vocab_size')}.")
    if public.inputs and not stand_in:
        vocabulary: dict[str, Any] = {"tokenizer": tokenizer} if tokenizer else {"vocab_size": job.vocab_size}
        prepared = public.prepare(
            folder / "public", name=f"{folder.name}-public", seq_len=job.seq_len, **vocabulary
        )
        stand_in = Dataset.open(prepared["path"])
    if not own:
        # A paid run needs its dataset, so changed text is prepared in another folder until `adopt` is called.
        kept = described(folder / KEPT).get("fingerprint")
        out = folder / (CHANGED if kept else KEPT)
        tokenizer = stand_in.path if stand_in else tokenizer
        chosen = {"seq_len": seq_len, "tokenizer": tokenizer} | ({"pack": True} if job.pack else {})
        own = Dataset.open(sensitive.prepare(out, name=folder.name, **chosen)["path"])
        if kept == own.manifest.fingerprint:
            own = adopt(own, folder)
    if stand_in:
        _check_alike(own, stand_in, job.seq_len, asked.other_people)
    return own, stand_in, prepared


def adopt(dataset: Dataset, folder: Location) -> Dataset:
    """Replace the job's dataset with the newly prepared one. It keeps its pointer to the ledger."""
    if dataset.path != (folder / CHANGED).resolve():
        return dataset
    with replacing_folder(kept := (folder / KEPT).resolve(), private=True) as built:
        for name in names_under(dataset.path):
            (built / name).parent.mkdir(exist_ok=True)
            with local_copy(dataset.path / name) as file:
                shutil.copyfile(file, built / name)
    remove_folder(dataset.path)
    return Dataset.open(kept)


def _check_alike(sensitive: Dataset, public: Dataset, seq_len: int, other_people: bool) -> None:
    own, other = sensitive.manifest, public.manifest
    if own.text_hash == other.text_hash or (not other_people and share_text(sensitive, public)):
        raise InputError(
            "The public text shares text with the sensitive text, and a sweep gives no privacy. Give other "
            f"text. Or, if no one is in both, give {flag('other_people', True)}, which the statement records."
        )
    pairs = {
        "tokenizer": (own.tokenizer_fingerprint, other.tokenizer_fingerprint),
        "form": (own.form, other.form),
        "labels": (own.labels, other.labels),
        "length": (own.seq_len, other.seq_len, seq_len),
    }
    if unlike := [name for name, values in pairs.items() if len(set(values)) > 1]:
        raise InputError(
            f"The two datasets differ in {' and '.join(unlike)}, so one cannot stand in for the other. "
            "Prepare both alike, or give the files of text."
        )
