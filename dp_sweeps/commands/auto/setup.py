"""The job of `auto`, with its texts prepared: when it begins, and again after its noisy counts."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from dp_sweeps.commands.auto import AutoCommand, AutoDesign, counting
from dp_sweeps.commands.auto.choices import affordable_params
from dp_sweeps.commands.auto.design import Calls, design, first_flops, past_in
from dp_sweeps.commands.auto.job import Job, Question
from dp_sweeps.commands.auto.synthetic import left_out
from dp_sweeps.commands.auto.texts import (
    COUNTED,
    KEPT,
    Text,
    adopt,
    has_default_model,
    new_job,
    prepare_both,
    texts_of,
    tuned_default,
)
from dp_sweeps.commands.prepare import name_of
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.private_run.stopwatch import Stopwatch
from dp_sweeps.spec import InputError, flag
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.store.files import Location, refuse_job_tempdir
from dp_sweeps.tasks import task_with, text

_PATIENT_HOURS = 24  # With no limit on the compute, the model is one that can be trained in this time.
_NOTABLY_CUT = 0.05  # of the records


@dataclass
class Setup:
    asked: AutoCommand
    question: Question
    sensitive: Text
    public: Text
    folder: Location
    stopwatch: Stopwatch
    warnings: list[str]  # about the columns, and from preparing the public text

    @classmethod
    def of(cls, asked: AutoCommand) -> Self:
        asked = asked.for_inputs(asked.sensitive)
        sensitive, public = texts_of(asked)
        has_default = has_default_model(asked, sensitive, public)
        question = Question.of(asked, sensitive.is_labelled, has_default, sensitive.table)
        name = name_of(asked.sensitive[0], asked.name)
        folder = refuse_job_tempdir(asked.home.root, "The workspace") / "auto" / name
        stopwatch = Stopwatch(lambda model: asked.progress({"stage": "design", "update": {"model": model}}))
        warnings = left_out(asked, sensitive.table) if sensitive.table else []
        return cls(asked, question, sensitive, public, folder, stopwatch, warnings)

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
        is_plain = task_with(self.sensitive.options) is text.TASK and not self.sensitive.table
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
        job = self._suited(job, found, calls.enough_flops(shape), is_plain)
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
            self.warnings = list(dict.fromkeys(self.warnings + prepared["warnings"]))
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
