"""`auto`: from two texts and a budget to a private model, by calling the other commands."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict, cast

from dp_sweeps.commands.auto.output import narrating
from dp_sweeps.commands.command import Warned
from dp_sweeps.commands.models import MODEL_HELP, AnyModels, Tuning
from dp_sweeps.commands.plan import PlanResult
from dp_sweeps.commands.sweep import SweepResult
from dp_sweeps.commands.terminal import ask, say, show_rows
from dp_sweeps.commands.train import RunOptions, TrainDryRun, TrainResult
from dp_sweeps.options import EPSILON_HELP, DataPaths, Name, Overrides, Switch, argument, callback, option
from dp_sweeps.planning.request import PlanningHints
from dp_sweeps.preparation.options import TextOptions, TokenizerName, Vouched
from dp_sweeps.spec.errors import InputError, flag
from dp_sweeps.spec.files import overridden
from dp_sweeps.spec.run import Execution
from dp_sweeps.spec.settings import Count, Positive, as_input_error
from dp_sweeps.spec.shape import WeightsRef
from dp_sweeps.store.files import Location, locate, refuse_job_tempdir, remove_folder
from dp_sweeps.store.workspace import exclusive_lock

if TYPE_CHECKING:
    from dp_sweeps.commands.auto.design import Calls
    from dp_sweeps.commands.auto.job import Job, Question
    from dp_sweeps.commands.auto.texts import Text

_ONLY_OF_SENSITIVE = ("user_column", "format", "one_record_each", "accept_doubts", "public_tokenizer")


class AutoResult(TrainResult):
    law: str | None  # its file, as are the other two
    plan: str  # For a head, this is its training spec, and there is no report.
    report: str | None


class AutoDesign(Warned):
    dry_run: bool
    name: str
    epsilon: float
    delta: float
    individuals: int
    flops: float  # the private run's budget
    unit: str
    seq_len: int
    tokenizer: str
    sweep: SweepResult | None  # its dry run, if there is one to make
    plan: PlanResult | None  # A head has none.
    model: str
    provisional: bool  # whether the law's plan will replace that one
    train: TrainDryRun
    seconds: float


class AutoProgress(TypedDict):
    """A stage has begun if this holds nothing more than its name."""

    stage: str
    update: NotRequired[Any]  # what `sweep` or `train` reports
    result: NotRequired[Any]


class AutoCommand(TextOptions, Tuning, PlanningHints, RunOptions):
    """Go from sensitive text and a budget to a private model. It asks first. Repeat it to resume.

    It prepares, sweeps, fits, plans and trains, and returns the result of `train` with the law, plan and
    report. Privacy is spent only with `yes`, or if `confirm` accepts the design. A `dry_run` returns that
    design. Once `name` has spent privacy, other settings or text need `again`.

    Labelled text with no compute budget gets a head on a frozen encoder. Every model gets a private `score`.
    """

    positional = ("sensitive",)
    narrates = True

    sensitive: DataPaths = argument("SENSITIVE", "The text to protect: files, or a prepared dataset.")
    epsilon: Positive = option(EPSILON_HELP)
    flops: Positive | None = option(
        "The private run's compute. A sweep is extra. A classifier needs none.", None
    )
    hours: Positive | None = option("Or the time for the sweep and the run together.", None)
    delta: Positive | None = option("δ. Default: a power of ten, at most 1/(10·N).", None)
    public_text: DataPaths = option(
        "Similar text to sweep on. Without it, the plan is by rules of thumb.", ()
    )
    public_text_column: Name | None = option("The public text's column. Default: as for the sensitive.", None)
    models: AnyModels = option(f"{MODEL_HELP} Repeat it to compare several.", (), flag="--model")
    name: str | None = option("The data's name in the ledger and workspace. Default: the file's.", None)
    seq_len: Count | None = option("Tokens in a sequence. Default: by the data's form and the compute.", None)
    tokenizer: TokenizerName | None = option("Default: the model's, or one trained on the public text.", None)
    vocab_size: Count | None = option(
        "The size of a tokenizer that is trained. Default: by the compute.", None
    )
    sweep_overrides: Overrides = option("A setting of the sweep, as in cost=1.", {}, flag="--sweep-set")
    overrides: Overrides = option("A setting of the private run: execution.… or log_every.", {}, flag="--set")
    yes: Switch = option("Spend privacy without asking.", False)
    confirm: Callable[[AutoDesign], bool] | None = callback("Asked whether to go ahead with a design.", None)
    progress: Callable[[AutoProgress], None] = callback("Called as each stage begins, goes on and ends.")

    def run(self) -> AutoResult | AutoDesign:
        from dp_sweeps.commands.auto.design import Calls, design
        from dp_sweeps.commands.auto.texts import CHANGED, adopt, prepare_both

        question = self._question()
        sensitive_text, public_text = self._texts(question)
        name = self._name()
        planning = self.fields_of(PlanningHints) | {"memory": self._memory()}
        workspace = refuse_job_tempdir(self.home.root, "The workspace")
        folder = workspace / "auto" / name

        with exclusive_lock(folder, f"auto for {name}"), ExitStack() as afterwards:
            afterwards.callback(remove_folder, folder / CHANGED)
            self.progress({"stage": "prepare"})
            if question.wants_head:
                self.progress({"stage": "prepare", "update": {"encoder": question.encoder}})
            job = self._new_job(question, sensitive_text, public_text, folder)
            sensitive, public, prepared = prepare_both(
                job, sensitive_text, public_text, self.tokenizer, folder, name, self.other_people
            )
            warnings = prepared["warnings"] if prepared else []
            if prepared:
                self.progress({"stage": "prepare", "result": prepared})

            training = self.given(Vouched) | self.model_dump(include={"workers", "other_people", "out"})
            training["overrides"] = self.overrides | {"score": True}
            training["eval_data"] = self.eval_data or (public and public.path)
            training["register"] = self.register_ or f"{name}-model"
            calls = Calls(
                name, question, sensitive, public, workspace, self.sweep_overrides, planning, training
            )
            job = self._earlier_job_or(job, calls, folder)

            self.progress({"stage": "design"})
            designed = design(calls, job)
            designed["warnings"] = warnings + designed["warnings"]
            self.progress({"stage": "design", "result": designed})
            if self.dry_run:
                return designed
            if designed["provisional"] or designed["train"]["status"] == "new":
                self._agree(designed)

            calls = replace(calls, sensitive=adopt(sensitive, folder))
            job = job.model_copy(update={"flops": designed["flops"]})
            job.write(folder)
            result = self._stages(calls, job, designed, folder)
        result["warnings"] = list(dict.fromkeys(warnings + result["warnings"]))
        return result

    def _question(self) -> "Question":
        from dp_sweeps.commands.auto.job import Question
        from dp_sweeps.learners.head import ENCODER

        asked = {name: getattr(self, name) for name in Question.model_fields if name != "wants_head"}
        asked["models"] = [self.tuned(model) for model in self.models]
        if self.flops is None and self.hours is None and self._can_have_a_head(asked["models"]):
            asked["models"] = asked["models"] or [WeightsRef(pretrained=ENCODER)]
            asked["wants_head"] = True
        asked["sweep_overrides"] = {  # How a sweep is executed does not change the plan.
            key: str(value)
            for key, value in self.sweep_overrides.items()
            if key.strip().casefold().partition(".")[0] != "execution"
        }
        with as_input_error("auto"):
            return Question.model_validate(asked)

    def _can_have_a_head(self, models: list[str | WeightsRef]) -> bool:
        """Whether the text has labels, and nothing asks for a sweep or for more than a head to be trained."""
        from dp_sweeps.data.dataset import is_dataset, read_manifest

        labelled = "label_column" in self.model_fields_set
        if len(self.sensitive) == 1 and is_dataset(locate(self.sensitive[0])):
            labelled = read_manifest(locate(self.sensitive[0])).kind == "labelled"
        plain = all(
            isinstance(each, WeightsRef) and each == WeightsRef(pretrained=each.pretrained) for each in models
        )
        return labelled and plain and not (self.public_text or self.lora or self.freeze or self.variant)

    def _texts(self, question: "Question") -> tuple["Text", "Text"]:
        from dp_sweeps.commands.auto.texts import Text

        if not self.sensitive:
            raise InputError("Give the sensitive text: files, folders, or a dataset prepared as sensitive.")
        if not self.public_text and len(question.models) != 1:
            raise InputError(
                "Without public text, nothing can choose a model. Give one model as "
                f"{self.spelled('models')}, or {flag('public_text')} to sweep on."
            )
        if not question.models and (self.lora or self.freeze is not None):
            raise InputError(
                f"{flag('lora')} and {flag('freeze')} need pretrained weights as {self.spelled('models')}."
            )
        given = self.given(TextOptions)
        of_public = {key: value for key, value in given.items() if key not in _ONLY_OF_SENSITIVE}
        of_public["text_column"] = self.public_text_column or self.text_column
        of_sensitive = given | {"max_tokens": None}
        return Text(self.sensitive, of_sensitive, public=False), Text(
            self.public_text, of_public, public=True
        )

    def _name(self) -> str:
        if self.name is None:
            stem = locate(self.sensitive[0]).name.partition(".")[0]
            return re.sub(r"[^\w-]+", "-", stem, flags=re.ASCII).strip("-")[:80] or "sensitive"
        if not re.fullmatch(r"\w[\w.-]{0,79}", self.name):
            raise InputError(
                f"{self.name!r} cannot be the {flag('name')}. Use up to 80 letters, digits, '-', '_' and "
                "'.'.",
                "name",
            )
        return self.name

    def _memory(self) -> float | None:
        """In GB, for the planner's limit on bands. A cluster's workers may differ from this machine."""
        from dp_sweeps.cluster import joins
        from dp_sweeps.training.placement import Placement

        settings = overridden({}, self.overrides)
        if others := sorted(settings.keys() - {"execution", "log_every"}):
            raise InputError(
                f"`auto` plans the run itself, so it cannot set {others[0]}. Set only execution and "
                "log_every, or use `dp-sweeps train` on its plan.",
                "overrides",
            )
        with as_input_error("execution"):
            execution = Execution.model_validate(settings.get("execution", {}))
        return self.memory or (None if joins() else Placement.of(execution).memory_bytes / 1e9)

    def _new_job(self, question: "Question", sensitive: "Text", public: "Text", folder: Location) -> "Job":
        from dp_sweeps.commands.auto.design import first_flops
        from dp_sweeps.commands.auto.job import Job
        from dp_sweeps.commands.auto.texts import new_job

        job = new_job(question, sensitive, public, first_flops(question))
        earlier = Job.read(folder)
        if earlier and earlier.question == question and question.hours:  # The guess depends on the machine.
            return job.model_copy(update={"seq_len": earlier.seq_len, "vocab_size": earlier.vocab_size})
        return job

    def _earlier_job_or(self, job: "Job", calls: "Calls", folder: Location) -> "Job":
        """The stored job, if it had the same question and texts. Once ε is spent, another needs `again`."""
        from dp_sweeps.commands.auto.job import Job
        from dp_sweeps.commands.auto.texts import KEPT
        from dp_sweeps.ledger.pointer import ledger_of

        datasets = {"sensitive": calls.sensitive, "public": calls.public}
        fingerprints = {kind: dataset.manifest.fingerprint for kind, dataset in datasets.items() if dataset}
        job = job.model_copy(update={"fingerprints": fingerprints})
        earlier = Job.read(folder)
        if earlier is None:
            return job
        differences = job.differences(earlier)
        if not differences:
            return earlier
        spent = ledger_of(self.home, calls.sensitive.path).runs()
        if spent and not self.again:
            raise InputError(
                f"{calls.name} has already spent privacy, on {spent[-1]}, and this differs in: "
                f"{', '.join(differences)}. Repeat the earlier settings and text to resume it; text that it "
                f"prepared is in {folder / KEPT}. {flag('again', True)} trains another model, and spends "
                f"more. Unrelated text needs a {flag('name')} of its own."
            )
        return job

    def _agree(self, design: AutoDesign) -> None:
        runs = design["train"]["ledger"]["runs"]
        if len(runs) > 1 and not self.again:
            raise InputError(
                f"This data has already spent privacy, on {runs[-2]['run']}. A new run adds to the total ε. "
                f"To pay for one, give {flag('again', True)}."
            )
        if not (self.yes or (self.confirm and self.confirm(design))):
            raise InputError(
                f"Stopped, and no privacy was spent. To go ahead unasked, give {flag('yes', True)}."
            )

    def _stages(self, calls: "Calls", job: "Job", agreed: AutoDesign, folder: Location) -> AutoResult:
        """Do each stage that the job's record lacks, and then `train`, which keeps its own record."""
        from dp_sweeps.commands.auto.design import exceeds, law_plan, with_plan

        flops = agreed["flops"]
        law, plan, page = (folder / file for file in ("law.json", "plan.json", "report.html"))
        warnings: list[str] = []

        def stage(name: str, work: Callable[[], Any]) -> Any:
            self.progress({"stage": name})
            result = job.results.get(name)
            if not result:
                result = work()
                if name != "train":
                    job.results[name] = result
                    job.write(folder)
            self.progress({"stage": name, "result": result})
            warnings.extend(result["warnings"])
            return result

        def updates(name: str) -> Callable[[Any], None]:
            return lambda update: self.progress({"stage": name, "update": update})

        fitted = planned = None
        if calls.public:
            swept = stage("sweep", lambda: calls.sweep(flops, progress=updates("sweep")))
            fitted = stage("fit", lambda: calls.fit(swept, law))
            planned = stage("plan", lambda: law_plan(calls, job, agreed, law, plan))
        elif not calls.question.wants_head:
            planned = stage("plan", lambda: calls.plan_by_rule(flops, calls.question.models[0], out=plan))
        if planned:
            stage("report", lambda: calls.report(planned, fitted, page))

        real = with_plan(calls, job, planned) if planned and agreed["provisional"] else agreed
        is_new = real["train"]["status"] == "new"
        if is_new and exceeds(real, agreed):
            self.progress({"stage": "design", "result": real})
            self._agree(real)
        # The operator has agreed to the runs that the design showed, and to no run that came since.
        again = is_new and len(agreed["train"]["ledger"]["runs"]) == len(real["train"]["ledger"]["runs"]) > 1
        trained = stage("train", lambda: calls.train(planned, again=again, progress=updates("train")))
        files = {"law": str(law) if calls.public else None, "plan": str(plan), "report": str(page)}
        if not planned:
            files |= {"plan": str(calls.head_spec), "report": None}
        return cast(AutoResult, trained | files | {"warnings": warnings})

    def run_in_terminal(self) -> AutoResult | AutoDesign:
        with narrating() as watch:
            return self.changed(confirm=_ask, progress=watch).run()

    @staticmethod
    def show(result: Any) -> None:
        if result.get("dry_run"):
            say("This was a dry run. The texts are prepared, and no privacy was spent.", style="dim")
            return
        say("\nDone", style="bold")
        files = {
            "Model": "model",
            "Statement": "statement_text",
            "Report": "report",
            "Plan": "plan",
            "Law": "law",
        }
        show_rows(((label, result[key]) for label, key in files.items() if result[key]), 13)


def _ask(design: AutoDesign) -> bool:
    return ask(f"\nSpend ε = {design['epsilon']:g} of these individuals' privacy? It cannot be taken back")
