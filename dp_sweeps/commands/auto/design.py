"""The design of `auto`: what it would do, and how long that would take.

It comes from dry runs. Until the sweep has given a law, a plan from rules of thumb stands in for the law's.
"""

from dataclasses import dataclass
from typing import Any, cast

import yaml

from dp_sweeps.cluster import joins
from dp_sweeps.commands.auto import AutoCommand, AutoDesign
from dp_sweeps.commands.auto.choices import enough_examples, signal
from dp_sweeps.commands.auto.job import Job, Question
from dp_sweeps.commands.command import Command
from dp_sweeps.commands.fit import FitCommand, FitResult, load_law
from dp_sweeps.commands.models import shape_of, usual_variant
from dp_sweeps.commands.plan import PlanCommand, PlanResult
from dp_sweeps.commands.report import ReportCommand, ReportResult
from dp_sweeps.commands.sweep import SweepCommand, SweepResult
from dp_sweeps.commands.train import TrainCommand, TrainDryRun
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.ledger.ledger import Past, budgets_in
from dp_sweeps.ledger.pointer import TextLedger, ledger_of
from dp_sweeps.planning.request import PlanningHints
from dp_sweeps.preparation.options import Vouched
from dp_sweeps.privacy import limits
from dp_sweeps.privacy.counts import Counts, with_counts
from dp_sweeps.privacy.summary import Headline, Summary
from dp_sweeps.private_run.stopwatch import Stopwatch
from dp_sweeps.spec import InputError, flag, show_duration
from dp_sweeps.spec.files import overridden
from dp_sweeps.spec.run import Execution, Optimization
from dp_sweeps.spec.shape import ModelSpec, WeightsRef
from dp_sweeps.store.files import Location, write_bytes
from dp_sweeps.synthesis.budget import sampling_seconds, side_releases

_RETIMINGS = 3
_CLOSE = 0.7, 1.05  # the share of the hours at which the search for the compute ends
_MOST_OVER = 1.25  # times the hours
_NEGLIGIBLE_SECONDS = 10
_LEAST_EXAMPLES = 64  # in the first run that is timed
_QUICKER = 0.1  # of the compute that is proposed


def first_flops(question: Question) -> float:
    """The private run's compute. For a budget in hours, it is a guess from before anything is timed."""
    if not question.hours:
        return question.flops or 0.0
    import torch

    return 3600 * question.hours * (1e13 if joins() or torch.cuda.is_available() else 1e10)


@dataclass(frozen=True)
class Calls:
    """The arguments of each command, which its dry run and its real one share."""

    asked: AutoCommand
    question: Question
    folder: Location  # which has the job's name
    sensitive: Dataset
    public: Dataset | None
    stopwatch: Stopwatch
    sequences_per_step: int
    fill: float
    counts: Counts | None = None  # that are still to be released

    @property
    def ledger(self) -> TextLedger:
        return ledger_of(self.asked.home, self.sensitive.path)

    @property
    def signal(self) -> float:
        budget = self.budget(0)
        return signal(budget["individuals"], budget["epsilon"], budget["delta"])

    def enough_flops(self, shape: ModelSpec) -> float:
        return enough_examples(self.signal) * Optimization().example_flops(shape)

    def shape(self, model: str | WeightsRef) -> ModelSpec:
        variant = self.question.variant if isinstance(model, str) else None
        return shape_of(model, self.sensitive, [], variant=variant)

    @property
    def execution(self) -> Execution:
        return Execution.checked(overridden({}, self.asked.overrides).get("execution", {}), "execution")

    @property
    def hints(self) -> dict[str, Any]:
        """For the planner. A cluster's workers may have other memory than this machine."""
        from dp_sweeps.training.placement import Placement

        hints = self.asked.fields_of(PlanningHints)
        if not (hints["memory"] or joins()):
            hints["memory"] = Placement.of(self.execution).memory_bytes / 1e9
        return hints

    def _run(self, command: type[Command], **options: Any) -> Any:
        return command.of(**options, workspace=self.asked.workspace).run()

    def budget(self, flops: float) -> dict[str, Any]:
        individuals = self.sensitive.manifest.train.individuals
        delta = self.question.delta or limits.usual_delta(individuals)
        return {"epsilon": self.question.epsilon, "delta": delta, "individuals": individuals, "flops": flops}

    def sweep(self, flops: float, **options: Any) -> SweepResult:
        assert self.public
        models = [_as_written(model) for model in self.question.models]
        first = models[0] if models else "1x16"
        settings: dict[str, Any] = {"name": f"auto-{self.folder.name}"} | (
            {"models": models} if models else {}
        )
        if isinstance(first, str):
            settings["variant"] = self.question.variant or usual_variant(first)
        settings |= {**self.asked.sweep_overrides, "data": str(self.public.path)}
        options |= self.budget(flops)
        return self._run(SweepCommand, overrides=settings, other_people=self.asked.other_people, **options)

    def fit(self, swept: SweepResult, out: Location) -> FitResult:
        return self._run(FitCommand, source=swept, out=out, register=swept["name"])

    def report(self, planned: PlanResult, fitted: FitResult | None, out: Location) -> ReportResult:
        return ReportCommand.of(law=fitted, out=out, workspace=self.asked.workspace).on_plan(
            planned, self.hints
        )

    def plan(self, flops: float, **options: Any) -> PlanResult:
        return self._run(PlanCommand, data=self.sensitive.path, **self.budget(flops), **self.hints, **options)

    def plan_by_rule(self, flops: float, model: str | WeightsRef, **options: Any) -> PlanResult:
        variant = self.question.variant if isinstance(model, str) else None
        shaped = {"model": _as_written(model), "variant": variant, "seq_len": self.question.seq_len}
        return self.plan(flops, **shaped, sequences_per_step=self.sequences_per_step, **options)

    @property
    def head_spec(self) -> Location:
        return self.folder / "head.yaml"

    def train(self, planned: PlanResult | None, **options: Any) -> Any:
        """With no plan, it trains a head."""
        asked = self.asked
        if planned is None:
            spec = {"learner": "head", "model": self.question.pretrained, "epsilon": self.question.epsilon}
            write_bytes(self.head_spec, yaml.safe_dump(spec | {"delta": self.budget(0)["delta"]}).encode())
        overrides = asked.overrides | {"score": True}
        if table := self.question.synthetic:
            overrides["side_releases"] = side_releases(table, self.question.epsilon, self.budget(0)["delta"])
            options["out"] = None  # That is the file of records, and the generator stays in the workspace.
        command = TrainCommand.of(
            plan=planned or self.head_spec,
            data=self.sensitive.path,
            overrides=overrides,
            register=asked.register_,
            **asked.given(Vouched),
            **asked.model_dump(include={"workers", "merge", "other_people", "eval_data", "workspace"}),
            **{"out": asked.out} | options,
        )
        return command.run(f"{self.folder.name}-model", self.stopwatch if planned else None)


def design(calls: Calls, job: Job) -> AutoDesign:
    question = calls.question
    if question.wants_head and "plan" not in job.results:
        return _at(calls, job, 0.0)
    if flops := job.flops or question.flops:
        return _at(calls, job, flops)
    return _within_hours(calls, job) if question.hours else _proposed(calls, job)


def _proposed(calls: Calls, job: Job) -> AutoDesign:
    """The compute past which little is gained, and a quicker choice."""
    flops = calls.enough_flops(calls.shape(calls.question.models[-1]))
    found = _at(calls, job, float(f"{flops:.2g}"))
    less = float(f"{_QUICKER * flops:.2g}")
    return found | {"quicker": {"flops": less, "seconds": found["seconds"] * less / found["flops"]}}


def _within_hours(calls: Calls, job: Job) -> AutoDesign:
    """The compute is scaled until the dry runs' times add up to the hours."""
    question = calls.question
    flops = first_flops(question)
    for model in question.models[-1:]:
        flops = max(flops, _LEAST_EXAMPLES * Optimization().example_flops(calls.shape(model)))
    found, allowed = _at(calls, job, float(f"{flops:.2g}")), 3600 * (question.hours or 0)
    for _ in range(_RETIMINGS):
        assert found["plan"]
        share = found["seconds"] / allowed
        spent = found["plan"]["flops"]
        saturated = spent < 0.5 * found["flops"]
        if share <= _CLOSE[1] and (share >= _CLOSE[0] or saturated):
            break
        try:
            found = _at(calls, job, float(f"{0.9 * spent / share:.2g}"))
        except InputError:  # No plan is that small, or none that large fits. The last design stands.
            break
    if found["seconds"] > _MOST_OVER * allowed:
        raise InputError(
            f"No design fits in {question.hours:g} hours. The shortest that was timed needs "
            f"{flag('hours', limits.round_up(found['seconds'] / 3600, 2))}. Give that, or choose a smaller "
            "model."
        )
    return found


def with_plan(calls: Calls, job: Job, planned: PlanResult) -> AutoDesign:
    """The design of the private run alone, once its plan is known."""
    results = job.results | {"plan": dict(planned)}
    return _at(calls, job.changed(results=results), planned["budget"]["flops"])


def law_plan(calls: Calls, job: Job, agreed: AutoDesign, law: Location, out: Location) -> PlanResult:
    """The law's plan. With a budget in hours, its compute is cut until it takes no longer than was agreed."""
    flops = job.flops or agreed["flops"]
    if not (hours := calls.question.hours):
        return _worth_training(calls.plan(flops, law=law, out=out), law)
    sweep_seconds = agreed["seconds"] - agreed["train"]["seconds"]
    allowed = max(3600 * hours - sweep_seconds, agreed["train"]["seconds"])
    for _ in range(_RETIMINGS + 1):
        planned = _worth_training(calls.plan(flops, law=law, out=out), law)
        if (seconds := with_plan(calls, job, planned)["seconds"]) <= _CLOSE[1] * allowed:
            return planned
        flops = float(f"{0.9 * planned['flops'] * allowed / seconds:.2g}")
    raise InputError(
        f"The law's plan would take {show_duration(seconds)}, and {show_duration(allowed)} are left of "
        f"the hours. No privacy was spent. Raise {flag('hours')}: the sweep's runs are reused where they fit."
    )


def exceeds(design: AutoDesign, agreed: AutoDesign) -> bool:
    """Whether the real plan takes much longer, or costs more in the ledger, than the one that was shown."""
    epsilon, shown = (each["train"]["headline"]["epsilon"] or 0 for each in (design, agreed))
    slower = design["train"]["seconds"] > _MOST_OVER * agreed["train"]["seconds"] + _NEGLIGIBLE_SECONDS
    return slower or epsilon > max(shown, agreed["epsilon"])


def _worth_training(planned: PlanResult, law_file: Location) -> PlanResult:
    law = load_law(law_file)
    if not (source := law.provenance):
        return planned
    if law.flat or (source.plateau and (planned["loss"] or 0) >= source.plateau):
        found = "No run of the sweep learned" if law.flat else "The best plan is not expected to learn"
        raise InputError(
            f"{found} more than {source.frequencies}, so the model would be of no use. No privacy was spent. "
            f"Raise {flag('flops')}, {flag('hours')} or {flag('epsilon')}, or start from pretrained weights."
        )
    return planned


def _at(calls: Calls, job: Job, flops: float) -> AutoDesign:
    swept, planned = None, cast(PlanResult | None, job.results.get("plan"))
    if not (planned or calls.question.wants_head):
        swept = calls.sweep(flops, dry_run=True) if calls.public else None
        models = calls.question.models or [row["model"] for row in (swept["models"] if swept else ())]
        planned = calls.plan_by_rule(flops, models[len(models) // 2])
    provisional = bool(calls.public or calls.counts) and "plan" not in job.results
    # The real plan will be a new run, even where its stand-in has been trained.
    run: TrainDryRun = calls.train(planned, dry_run=True, again=provisional)
    run["seconds"] *= calls.fill
    if calls.counts:
        run = _after_counts(calls, calls.counts, run)
    if "sweep" in job.results:
        swept = None
    if swept and planned and swept["seconds"] is None:  # On a cluster, assume the private run's pace.
        swept["seconds"] = run["seconds"] * swept["flops"] / planned["flops"]
    table = calls.question.synthetic
    sampling = sampling_seconds(table, run, bool(calls.question.hours)) if table else 0
    return {
        "dry_run": True,
        "name": calls.folder.name,
        "epsilon": job.question.epsilon,
        "delta": run["delta"],
        "individuals": run["individuals"],
        "flops": flops,
        "quicker": None,
        "counts_epsilon": calls.counts.epsilon if calls.counts else None,
        "unit": run["unit"],
        "task": run["task"],
        "params": run["params"],
        "trained_params": run["trained_params"],
        "passes": run["batch_size"] * run["steps"] / run["individuals"],
        "seq_len": planned["seq_len"] if planned else job.seq_len,
        "model": planned["model"] if planned else f"a head on {' or '.join(calls.question.pretrained)}",
        "tokenizer": calls.sensitive.manifest.tokenizer,
        "sweep": swept,
        "head": None,
        "plan": planned,
        "provisional": provisional,
        "train": run,
        "synthetic": {"count": table.count, "judge": table.judge, "seconds": sampling} if table else None,
        "seconds": run["seconds"] + sampling + ((swept and swept["seconds"]) or 0),
        "warnings": [*(swept["warnings"] if swept else ()), *run["warnings"]],
    }


def past_in(run: TrainDryRun, ledger: TextLedger) -> Past:
    """What a dry run found to have been spent before it, and the ledger still lacks."""
    summary = summary_in(run)
    past = Past()
    past.add(summary, known=[*ledger.run_names(), summary.runs[-1].run])
    # The summary also shows this run's own counts, and the Rényi order that it would fix for a budget.
    past.counts = [each for each in past.counts if each.earlier_runs < len(summary.runs) - 1]
    held = [(each.epsilon, each.delta) for each in budgets_in(ledger.history())]
    past.budgets = [each for each in past.budgets if (each.epsilon, each.delta) not in held]
    return past


def _after_counts(calls: Calls, counts: Counts, run: TrainDryRun) -> TrainDryRun:
    """The dry run with the counts in its ledger. A lifetime budget may refuse the two together."""
    ledger = calls.ledger
    own = summary_in(run).runs[-1]
    both = ledger.summary(preview=ledger.preview(past_in(run, ledger), own, counts), keep=False)
    return with_summary(run, both) | {"epsilon": with_counts(own.epsilon, both.counts_for(own.run))}


def summary_in(run: TrainDryRun) -> Summary:
    return Summary.model_validate(run["ledger"] | {"notices": ()})


def with_summary(run: TrainDryRun, summary: Summary) -> TrainDryRun:
    ledger = summary.model_dump(mode="json", exclude={"notices"})
    return run | {"ledger": ledger, "headline": Headline.of(summary).model_dump()}


def _as_written(model: str | WeightsRef) -> Any:
    return model if isinstance(model, str) else model.model_dump(mode="json", exclude_defaults=True)
