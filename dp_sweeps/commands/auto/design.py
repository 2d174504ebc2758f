"""The design of `auto`: what it would do, and how long that would take.

It comes from dry runs. Until the sweep has given a law, a plan from rules of thumb stands in for the law's.
"""

from dataclasses import dataclass
from typing import Any, cast

import yaml

from dp_sweeps.cluster import joins
from dp_sweeps.commands.auto import AutoCommand, AutoDesign
from dp_sweeps.commands.auto.job import Job, Question
from dp_sweeps.commands.command import Command
from dp_sweeps.commands.fit import FitCommand, FitResult, load_law
from dp_sweeps.commands.models import shape_of, usual_variant
from dp_sweeps.commands.plan import PlanCommand, PlanResult
from dp_sweeps.commands.report import ReportCommand, ReportResult
from dp_sweeps.commands.sweep import SweepCommand, SweepResult
from dp_sweeps.commands.train import TrainCommand, TrainDryRun
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.planning.request import PlanningHints
from dp_sweeps.preparation.options import Vouched
from dp_sweeps.privacy import limits
from dp_sweeps.spec.errors import InputError, flag
from dp_sweeps.spec.files import overridden
from dp_sweeps.spec.numbers import show_duration
from dp_sweeps.spec.run import Execution, Optimization
from dp_sweeps.spec.settings import as_input_error
from dp_sweeps.spec.shape import WeightsRef
from dp_sweeps.store.files import Location, write_bytes

_RETIMINGS = 3
_CLOSE = 0.7, 1.05  # the share of the hours at which the search for the compute ends
_MOST_OVER = 1.25  # times the hours
_NEGLIGIBLE_SECONDS = 10
_LEAST_EXAMPLES = 64  # in the first run that is timed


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

    @property
    def hints(self) -> dict[str, Any]:
        """For the planner. A cluster's workers may have other memory than this machine."""
        from dp_sweeps.training.placement import Placement

        hints = self.asked.fields_of(PlanningHints)
        if not (hints["memory"] or joins()):
            with as_input_error("execution"):
                execution = Execution.model_validate(
                    overridden({}, self.asked.overrides).get("execution", {})
                )
            hints["memory"] = Placement.of(execution).memory_bytes / 1e9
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
        return self.plan(flops, **shaped, **options)

    @property
    def head_spec(self) -> Location:
        return self.folder / "head.yaml"

    def train(self, planned: PlanResult | None, **options: Any) -> Any:
        """With no plan, it trains a head."""
        asked = self.asked
        if planned is None:
            spec = {"learner": "head", "model": self.question.pretrained, "epsilon": self.question.epsilon}
            write_bytes(self.head_spec, yaml.safe_dump(spec | {"delta": self.budget(0)["delta"]}).encode())
        command = TrainCommand.of(
            plan=planned or self.head_spec,
            data=self.sensitive.path,
            overrides=asked.overrides | {"score": True},
            register=asked.register_,
            **asked.given(Vouched),
            **asked.model_dump(include={"workers", "other_people", "eval_data", "workspace"}),
            **{"out": asked.out} | options,
        )
        return command.run(default_name=f"{self.folder.name}-model")


def design(calls: Calls, job: Job) -> AutoDesign:
    """For a budget in hours, the compute is scaled until the dry runs' times add up to them."""
    question = calls.question
    if question.wants_head and "plan" not in job.results:
        return _at(calls, job, 0.0)
    if job.flops or not question.hours:
        return _at(calls, job, job.flops or first_flops(question))
    flops = first_flops(question)
    for model in question.models[-1:]:
        shape = shape_of(
            model, calls.sensitive, [], variant=question.variant if isinstance(model, str) else None
        )
        flops = max(flops, _LEAST_EXAMPLES * Optimization().example_flops(shape))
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
    return _at(calls, job.model_copy(update={"results": results}), planned["budget"]["flops"])


def law_plan(calls: Calls, job: Job, agreed: AutoDesign, law: Location, out: Location) -> PlanResult:
    """The law's plan. With a budget in hours, its compute is cut until it takes no longer than was agreed."""
    flops = agreed["flops"]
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
    provisional = bool(calls.public) and "plan" not in job.results
    # The law's plan will be a new run, even where its stand-in has been trained.
    run: TrainDryRun = calls.train(planned, dry_run=True, again=provisional)
    if "sweep" in job.results:
        swept = None
    if swept and planned and swept["seconds"] is None:  # On a cluster, assume the private run's pace.
        swept["seconds"] = run["seconds"] * swept["flops"] / planned["flops"]
    return {
        "dry_run": True,
        "name": calls.folder.name,
        "epsilon": calls.question.epsilon,
        "delta": run["delta"],
        "individuals": run["individuals"],
        "flops": flops,
        "unit": run["unit"],
        "seq_len": planned["seq_len"] if planned else job.seq_len,
        "model": planned["model"] if planned else f"a head on {' or '.join(calls.question.pretrained)}",
        "tokenizer": calls.sensitive.manifest.tokenizer,
        "sweep": swept,
        "head": None,
        "plan": planned,
        "provisional": provisional,
        "train": run,
        "seconds": run["seconds"] + ((swept and swept["seconds"]) or 0),
        "warnings": [*(swept["warnings"] if swept else ()), *run["warnings"]],
    }


def _as_written(model: str | WeightsRef) -> Any:
    return model if isinstance(model, str) else model.model_dump(mode="json", exclude_defaults=True)
