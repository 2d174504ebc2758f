"""The two texts of `auto`, prepared alike. Nothing about their preparation is read from the sensitive one."""

import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dp_sweeps.api.auto_job import Job, Question
from dp_sweeps.api.boundary import path_of
from dp_sweeps.api.datasets import prepare
from dp_sweeps.api.results import PrepareResult
from dp_sweeps.data.dataset import Dataset, described, replacing_folder
from dp_sweeps.data.manifest import is_dataset
from dp_sweeps.data.sketch import share_text
from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.shape import BERT_SEQ_LEN, BERT_VOCAB_SIZE, WeightsRef
from dp_sweeps.store.files import Location, local_copy, locate, names_under, remove_folder

_TUNING_SEQ_LEN = 128
KEPT, CHANGED = "sensitive", "changed"


@dataclass(frozen=True)
class Text:
    """Files to prepare, with `prepare`'s options; or one dataset that is ready."""

    inputs: Sequence[Any]
    options: Mapping[str, Any]
    public: bool

    @property
    def ready(self) -> Dataset | None:
        if len(self.inputs) != 1 or not is_dataset(folder := locate(path_of(self.inputs[0]))):
            return None
        dataset = Dataset.open(folder)
        if dataset.manifest.public != self.public:
            was, given = ("sensitive", "public") if self.public else ("public", "sensitive")
            raise InputError(f"{folder} was prepared as {was}, and is given as the {given} text.")
        if self.options.get("user_column") or (self.options.get("record") and not self.public):
            raise InputError(
                f"{folder} is prepared already, with its own individuals. Leave out --user-column and "
                "--record, or give the files of text."
            )
        return dataset


def new_job(question: Question, sensitive: Text, public: Text, flops: float) -> Job:
    """From scratch, the length and the vocabulary grow with compute: from `starter`'s to the paper's."""
    ready = sensitive.ready or public.ready
    scale = 2 ** min(max(round(math.log2(flops / 1e12) / 4), 0), 5)
    if sensitive.options["messages_column"] or sensitive.options["prompt_column"]:
        seq_len = BERT_SEQ_LEN
    elif sensitive.options["label_column"] or _weights(question):
        seq_len = _TUNING_SEQ_LEN
    else:
        seq_len = 16 * scale
    return Job(
        question=question,
        seq_len=question.seq_len or (ready.manifest.seq_len if ready else seq_len),
        vocab_size=question.vocab_size or min(1024 * scale, BERT_VOCAB_SIZE),
    )


def prepare_both(
    job: Job, sensitive: Text, public: Text, tokenizer: Any, folder: Location, name: str, other_people: bool
) -> tuple[Dataset, Dataset | None, PrepareResult | None]:
    """The sensitive dataset, the public one, and what `prepare` said of the public one alone."""
    own, stand_in, said = sensitive.ready, public.ready, None
    ready = own or stand_in
    tokenizer = tokenizer or (ready and ready.path) or _weights(job.question)
    if not (tokenizer or public.inputs):
        raise InputError(
            "A vocabulary learned from the sensitive text would reveal its words. Give public text as "
            "--public-text, pretrained weights as --model, or a Hugging Face name as --tokenizer."
        )
    if tokenizer and job.question.vocab_size:
        raise InputError("The tokenizer is settled, and so is its size. Leave out --vocab-size.")
    if public.inputs and not stand_in:
        vocabulary: dict[str, Any] = {"tokenizer": tokenizer} if tokenizer else {"vocab_size": job.vocab_size}
        options = _given(public.options) | vocabulary
        options.update(name=f"{name}-public", seq_len=job.seq_len)
        said = prepare(public.inputs, folder / "public", public=True, **options)
        stand_in = Dataset.open(said["path"])
    if not own:
        options = _given(sensitive.options) | {"name": name, "seq_len": job.seq_len}
        options["tokenizer"] = stand_in.path if stand_in else tokenizer
        own = _prepared_beside(sensitive, options, folder)
    if stand_in:
        _check_alike(own, stand_in, job.seq_len, other_people)
    return own, stand_in, said


def _prepared_beside(text: Text, options: Mapping[str, Any], folder: Location) -> Dataset:
    """A run that was paid for needs its dataset, so other text lies beside that until `adopt`."""
    kept = described(folder / KEPT).get("fingerprint")
    said = prepare(text.inputs, folder / (CHANGED if kept else KEPT), public=False, **options)
    dataset = Dataset.open(said["path"])
    return adopt(dataset, folder) if kept == dataset.manifest.fingerprint else dataset


def adopt(dataset: Dataset, folder: Location) -> Dataset:
    """Put text that lay beside the job's dataset in its place. The tie to the ledger stays."""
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
            "text. Or, if no one is in both, give --other-people, which the statement records."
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


def _weights(question: Question) -> str | None:
    return next((model.pretrained for model in question.models if isinstance(model, WeightsRef)), None)


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not None}
