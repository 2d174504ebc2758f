"""The two texts of `auto`, prepared alike and as its job says: when it begins, and after its noisy counts."""

import math
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

from dp_sweeps.commands.auto import AutoCommand, AutoDesign, counting
from dp_sweeps.commands.auto.choices import DEFAULT_RANK, affordable_params, default_model, enough_examples
from dp_sweeps.commands.auto.counting import LENGTHS, RECORDS
from dp_sweeps.commands.auto.design import Calls, design, first_flops, past_in
from dp_sweeps.commands.auto.job import Job, Question
from dp_sweeps.commands.prepare import PrepareCommand, PrepareResult, name_of
from dp_sweeps.data.dataset import Dataset, described, is_dataset, replacing_folder
from dp_sweeps.data.sketch import share_text
from dp_sweeps.data.tokenizer import BYTES
from dp_sweeps.learners.head import BYTES_PER_TOKEN
from dp_sweeps.preparation.options import TextOptions
from dp_sweeps.private_run.driver import Stopwatch
from dp_sweeps.spec import InputError, flag
from dp_sweeps.spec.run import Optimization
from dp_sweeps.spec.shape import BERT_VOCAB_SIZE, ModelSpec, WeightsRef
from dp_sweeps.store.files import Location, local_copy, locate, names_under, refuse_job_tempdir, remove_folder
from dp_sweeps.tasks import task_of, task_with, text
from dp_sweeps.tasks.labelled import Classifier

_TUNING_SEQ_LEN = 128
_ONLY_OF_SENSITIVE = ("user_column", "format", "one_record_each", "accept_doubts", "public_tokenizer")
_PATIENT_HOURS = 24  # With no limit on the compute, the model is one that can be trained in this time.
_NOTABLY_CUT = 0.05  # of the records
KEPT, CHANGED, COUNTED = "sensitive", "changed", "counted"


@dataclass(frozen=True)
class Text:
    """Files to prepare, with `prepare`'s options; or one dataset that is ready."""

    inputs: Sequence[str]
    options: Mapping[str, Any]
    public: bool

    @property
    def ready(self) -> Dataset | None:
        if len(self.inputs) != 1 or not is_dataset(folder := locate(self.inputs[0])):
            return None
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
        return PrepareCommand.of(inputs=self.inputs, out=out, public=self.public, **options).run()


def texts_of(asked: AutoCommand) -> tuple[Text, Text]:
    """The sensitive text and the public one."""
    if not asked.sensitive:
        raise InputError("Give the sensitive text: files, folders, or a dataset prepared as sensitive.")
    given = asked.given(TextOptions)
    of_public = {key: value for key, value in given.items() if key not in _ONLY_OF_SENSITIVE}
    of_public["text_column"] = asked.public_text_column or asked.text_column
    sensitive = Text(asked.sensitive, given | {"max_tokens": None}, public=False)
    return sensitive, Text(asked.public_text, of_public, public=True)


def has_default_model(asked: AutoCommand, sensitive: Text, public: Text) -> bool:
    """A tokenizer that is settled, or a setting of a new model, rules out the default pretrained one."""
    settled = asked.tokenizer or sensitive.ready or public.ready
    return not (asked.models or settled or asked.variant or asked.vocab_size or sensitive.is_labelled)


def tuned_default(asked: AutoCommand, affordable_params: float = 0) -> WeightsRef:
    name = default_model("messages_column" in asked.given_columns, affordable_params)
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


@dataclass
class Setup:
    asked: AutoCommand
    question: Question
    sensitive: Text
    public: Text
    folder: Location
    stopwatch: Stopwatch
    warnings: list[str] = field(default_factory=list)  # from preparing the public text

    @classmethod
    def of(cls, asked: AutoCommand) -> Self:
        sensitive, public = texts_of(asked)
        question = Question.of(asked, sensitive.is_labelled, has_default_model(asked, sensitive, public))
        name = name_of(asked.sensitive[0], asked.name)
        folder = refuse_job_tempdir(asked.home.root, "The workspace") / "auto" / name
        stopwatch = Stopwatch(lambda model: asked.progress({"stage": "design", "update": {"model": model}}))
        return cls(asked, question, sensitive, public, folder, stopwatch)

    def begin(self) -> tuple[Job, Calls]:
        """The stored job, if it had the same question and texts. Once ε is spent, another needs `again`."""
        earlier = Job.read(self.folder)
        if earlier and earlier.question == self.question.changed(wants_head=False):
            self.question = earlier.question  # A job that was stored with a plan goes on with that plan.
        if earlier and earlier.question == self.question:
            with suppress(InputError):  # Other texts may not suit its choices. A real fault comes up again.
                job, calls = self._prepared(earlier)
                if job.fingerprints == earlier.fingerprints:
                    is_settled = "counts" in job.results or not job.histograms
                    return (job, calls) if is_settled else self._with_budget(job, calls)

        job, calls = self._new()
        spent = calls.ledger.runs()
        if earlier and spent and not self.asked.again:
            raise InputError(
                f"{self.folder.name} has already spent privacy, on {spent[-1]}, and this differs in: "
                f"{', '.join(job.differences(earlier))}. Repeat the earlier settings and text to resume it; "
                f"text that it prepared is in {self.folder / KEPT}. {flag('again', True)} trains another "
                f"model, and spends more. Unrelated text needs a {flag('name')} of its own."
            )
        return self._with_budget(job, calls)

    def count(self, job: Job, calls: Calls, agreed: AutoDesign) -> tuple[Job, Calls]:
        """Release the noisy counts, and prepare the texts again as they say."""
        assert calls.counts
        assert agreed["plan"]
        shape = ModelSpec.model_validate(agreed["plan"]["shape"])
        # Plain text is cut into several sequences and loses nothing, so it needs no longer ones.
        is_plain = task_with(self.sensitive.options) is text.TASK
        model_limit = (shape.pretrained and shape.pretrained.longest) or counting.LONGEST
        longest = job.seq_len if is_plain else min(model_limit, counting.LONGEST)
        dataset = calls.sensitive
        if longest != job.seq_len:
            same = {"name": self.folder.name, "tokenizer": dataset.path}
            dataset = Dataset.open(
                self.sensitive.prepare(self.folder / COUNTED, seq_len=longest, **same)["path"]
            )
        _check_unchanged(dataset, calls.sensitive)
        ledger = calls.ledger
        past = past_in(agreed["train"], ledger)
        released = counting.release(calls.counts, past, dataset, ledger, self.asked.other_people)

        found = counting.read(released, dataset.manifest.train.individuals)
        job = self._suited(
            job, found, enough_examples(calls.signal) * Optimization().example_flops(shape), is_plain
        )
        if agreed["train"]["device"] == "cpu" and not (calls.execution.compile or job.pack):
            job = job.changed(fill=found.fill)  # There a step skips the padding.
        warnings = []
        if found.share_longer >= _NOTABLY_CUT and not is_plain:
            warnings.append(
                f"By the noisy counts, about {found.share_longer:.0%} of the records are longer than "
                f"{job.seq_len:,} tokens or empty. A long one is cut or left out. To keep more, give "
                f"{flag('seq_len')}."
            )
        chosen = job.model_dump(include={"seq_len", "pack", "sequences_per_step"})
        job.results["counts"] = released | chosen | {"records": found.records, "warnings": warnings}
        job, calls = self._prepared(job)
        _check_unchanged(calls.sensitive, dataset)
        calls = replace(calls, sensitive=adopt(calls.sensitive, self.folder))
        if self.question.hours:  # Shorter records leave time for more of them.
            job = job.changed(flops=design(calls, job.changed(flops=None))["flops"])
        job.write(self.folder)
        return job, calls

    def _suited(self, job: Job, found: counting.Found, enough_flops: float, is_plain: bool) -> Job:
        """The job with the length that was found. `enough_flops` is for its present length.

        More people in a step lower the noise, and more text from each does not. So people give several
        records only with compute that is left over once there are enough examples.
        """
        assert job.flops
        length = found.length or job.seq_len
        enough_flops *= length / job.seq_len
        records = min(found.records, max(math.floor(job.flops / enough_flops), 1))
        pack = is_plain and found.records > 1
        per_sequence = min(records, job.seq_len // length) if pack else 1
        chosen = {
            "seq_len": length * per_sequence,
            "pack": pack,
            "sequences_per_step": records // per_sequence,
        }
        is_proposed = not (self.question.flops or self.question.hours)
        flops = min(job.flops, float(f"{records * enough_flops:.2g}")) if is_proposed else job.flops
        return job.model_copy(update=chosen | {"flops": flops})

    def _new(self) -> tuple[Job, Calls]:
        """A default model's size depends on N, so the text is first prepared for the smallest."""
        flops = first_flops(self.question)
        job, calls = self._prepared(new_job(self.asked, self.question, self.sensitive, self.public, flops))
        if job.default_model:
            memory = 1e9 * (calls.hints["memory"] or math.inf)
            flops = flops or first_flops(self.question.changed(hours=_PATIENT_HOURS))
            params = affordable_params(calls.signal, flops, job.seq_len, memory)
            if (model := tuned_default(self.asked, params)) != job.default_model:
                return self._prepared(job.changed(default_model=model))
        return job, calls

    def _prepared(self, job: Job) -> tuple[Job, Calls]:
        """The job with the fingerprints of its texts, once those are prepared as it says."""
        progress = self.asked.progress
        if job.default_model and "counts" not in job.results:
            progress({"stage": "prepare", "update": {"model": job.default_model.pretrained}})
        for encoder in job.question.pretrained if job.question.wants_head else ():
            progress({"stage": "prepare", "update": {"encoder": encoder}})
        sensitive, public, prepared = prepare_both(job, self.sensitive, self.public, self.asked, self.folder)
        if prepared:
            self.warnings = prepared["warnings"]
            progress({"stage": "prepare", "result": prepared})
        datasets = {"sensitive": sensitive, "public": public}
        fingerprints = {kind: dataset.manifest.fingerprint for kind, dataset in datasets.items() if dataset}
        chosen = job.model_dump(include={"sequences_per_step", "fill"})
        calls = Calls(self.asked, job.decided, self.folder, sensitive, public, self.stopwatch, **chosen)
        return job.changed(fingerprints=fingerprints), calls

    def _with_budget(self, job: Job, calls: Calls) -> tuple[Job, Calls]:
        individuals = calls.sensitive.manifest.train.individuals
        counts, left = counting.split_budget(self.question.epsilon, job.histograms, individuals, calls.ledger)
        job = job.changed(run_epsilon=left, histograms=counts.histograms if counts else ())
        return job, replace(calls, question=job.decided, counts=counts)


def _check_unchanged(dataset: Dataset, agreed: Dataset) -> None:
    if len({(each.manifest.text_hash, each.train.individuals) for each in (dataset, agreed)}) > 1:
        raise InputError("The sensitive text has changed since the design was shown. Repeat the command.")
