"""`plan`: the model, batch size and steps that a budget buys."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, cast

from pydantic import PlainValidator

from dp_sweeps.commands.account import CertifiedKeys, privacy_rows, training_rows
from dp_sweeps.commands.command import InWorkspace, Row, say, show_rows, show_table
from dp_sweeps.commands.fit import LAW_HELP, AnyLaw, load_law
from dp_sweeps.commands.models import MODEL_HELP, AnyModel, Tuning, shape_of
from dp_sweeps.options import AnyPath, DatasetPath, Form, argument, option, path_or_result
from dp_sweeps.planning.request import PlanOptions, Request
from dp_sweeps.preparation.options import Labels
from dp_sweeps.spec import Count, InputError, flag, show_count, show_duration
from dp_sweeps.spec.numbers import show_as_power
from dp_sweeps.store.files import Location, job_tempdir_warnings, locate

if TYPE_CHECKING:
    from dp_sweeps.data.dataset import Dataset
    from dp_sweeps.planning.plan import Plan

_BUDGETS = {"compute": "compute", "epsilon": "ε", "individuals": "individuals"}
_OF_A_MODEL = ("model", "lora", "freeze", "variant", "vocab_size", "labels", "sequences_per_step")

plan_or_path = path_or_result(plan=None)
PlanOrPath = Annotated[Any, PlainValidator(plan_or_path), Form("StrPath | PlanResult", "FILE")]
Throughput = Annotated[Any, PlainValidator(path_or_result(bench=None)), Form("StrPath | BenchResult", "FILE")]


class PlanResult(CertifiedKeys):
    plan: str | None  # its file
    model: str
    params: int
    shape: Row | None
    seq_len: int
    tokenizer: str | None
    learning_rate: float
    schedule: Row | None
    clip_norm: float | None
    mask_rate: float | None
    sequences_per_step: int
    loss: float | None  # with `low` and `high`, `None` in a plan with no law
    low: float | None
    high: float | None
    extrapolated: list[str]
    rules: list[str]
    assumed_share: float | None
    law: str | None
    swept: Row | None
    measured_on: Row | None
    budget: Row
    flops: float
    gpu_hours: float | None
    device: str | None
    cost: float | None
    tokens_per_param: float
    optimizer: Row
    memory_bytes: float | None
    gain: float | None
    paper_recipe: Row | None
    settings_ranked: int
    near_optimal: dict[str, list[int]]
    smallest_near_optimal: str
    alternatives: list[Row]
    lengths: list[Row]
    loss_if_doubled: dict[str, float]
    worth_doubling: str | None
    saturating_compute: float | None


class PlanCommand(PlanOptions, Tuning, InWorkspace):
    """Choose the model, batch size, steps and recipe for a privacy, data and compute budget.

    Give `epsilon`, `individuals`, and `flops` or `gpu_hours`. The plan has the least predicted loss that
    keeps to ε. In place of a law, `model` gives a plan from rules of thumb, which predicts no loss.
    """

    positional = ("law",)

    law: AnyLaw | None = argument("LAW", LAW_HELP, None)
    model: AnyModel | None = option(f"Plan with no law. {MODEL_HELP}", None)
    data: DatasetPath | None = option(
        "The dataset, for its N and its ledger. With no law, also for its form.", None
    )
    vocab_size: Count | None = option(
        "The vocabulary size, with no law and no dataset. Default: 30522.", None
    )
    labels: Labels = option("The classes of a classifier, with no law and no dataset.", ())
    sequences_per_step: Count = option("With no law, the sequences that each sampled individual gives.", 1)
    throughput: Throughput | None = option("Speeds from `bench`, as JSON. Default: the sweep's.", None)
    out: AnyPath | None = option("Save the plan as JSON.", None, metavar="FILE")

    def run(self) -> PlanResult:
        from dp_sweeps.planning.plan import check_plan_path, write_plan
        from dp_sweeps.planning.planner import suited

        if self.law is None and self.model is None:
            raise InputError(
                f"Give a law, such as starter; or {flag('model')}, for a plan from rules of thumb."
            )
        unwanted = [flag(name) for name in _OF_A_MODEL if name in self.model_fields_set]
        if self.law is not None and unwanted:
            raise InputError(
                f"A law chooses among its own models. Leave out either the law, or {', '.join(unwanted)}."
            )
        asked = self.given(Request)
        dataset = None
        history = []
        if self.data is not None:
            from dp_sweeps.data.dataset import Dataset
            from dp_sweeps.ledger.pointer import ledger_of

            dataset = Dataset.open(self.data)
            if not dataset.manifest.public:
                asked.setdefault("individuals", dataset.manifest.train.individuals)
                history = ledger_of(self.home, dataset.path).history()
        request = Request.checked(asked, "Cannot plan")
        path = None if self.out is None else check_plan_path(locate(self.out))
        plan = suited(self._planner(dataset), request, history)
        if path:
            write_plan(path, plan)
        warnings = [*plan.warnings, *job_tempdir_warnings(path)]
        return cast(PlanResult, plan.as_json() | {"plan": path and str(path), "warnings": warnings})

    def _planner(self, dataset: "Dataset | None") -> Callable[[Request], "Plan"]:
        """It plans by the law, or with none by rules of thumb."""
        from dp_sweeps.planning.planner import best_plan
        from dp_sweeps.planning.rules import plan_by_rule
        from dp_sweeps.planning.speed import read_bench

        bench = None
        if self.throughput is not None:
            bench = read_bench(
                locate(self.throughput) if isinstance(self.throughput, str) else self.throughput
            )
        if self.law is not None:
            law = load_law(self.law, self.workspace)
            return lambda request: best_plan(law, request, bench).changed(law=law.address)

        warnings: list[str] = []
        shape = shape_of(
            self.tuned(self.model),
            dataset,
            warnings,
            variant=self.variant,
            seq_len=self.seq_len,
            vocab_size=self.vocab_size,
            labels=self.labels,
        )

        def by_rule(request: Request) -> "Plan":
            tokenizer = dataset.manifest.tokenizer if dataset else None
            plan = plan_by_rule(shape, tokenizer, request, bench, self.sequences_per_step)
            return plan.changed(warnings=plan.warnings + warnings)

        return by_rule

    @staticmethod
    def show(result: PlanResult) -> None:
        from dp_sweeps.planning.candidates import describe_model
        from dp_sweeps.planning.plan import parse_plan

        plan = parse_plan(result, "The plan")
        budget = result["budget"]
        amounts = {
            "epsilon": f"ε = {budget['epsilon']:g}",
            "individuals": f"{budget['individuals']:,} individuals (people in the data)",
            "flops": f"{budget['flops'] or 0:g} FLOPs",
            "gpu_hours": f"{budget['gpu_hours'] or 0:g} h on {result['device']}",
        }
        if solved_for := budget["solved_for"]:
            say(f"A loss of {budget['target_loss']:g} needs {amounts[solved_for]}.\n", style="bold")
        compute = amounts["flops" if budget["flops"] else "gpu_hours"]
        say(f"Plan for {amounts['epsilon']}, {amounts['individuals']} and {compute}", style="bold")
        loss = "none: there is no law"
        if result["loss"] is not None:
            loss = f"{result['loss']:.3f} (90% interval {result['low']:.3f} to {result['high']:.3f})"
        length = f"{result['seq_len']:,} tokens"
        if result["sequences_per_step"] > 1:
            length += f", {result['sequences_per_step']:,} sequences from each sampled individual"
        model = f"{plan.model}. {describe_model(plan.shape, plan.params)}"
        show_rows([("Model", model), ("Sequence length", length), *training_rows(result)])
        show_rows([("Optimizer", plan.optimizer.title), ("Learning rate", _learning_rate(result))])
        show_rows([("Predicted loss", loss)])
        if result["paper_recipe"]:
            show_rows([("Expected gain", _gain(result))])
        show_rows([("Compute", _compute(result)), *privacy_rows(result)])
        if result["lengths"]:
            _show_lengths(result)
        if rules := result["rules"]:
            say("\nRules of thumb", style="bold")
            say("".join(f"  {rule}\n" for rule in rules))
        else:
            _show_alternatives(result)
        if result["plan"]:
            say(f"Saved to {result['plan']}")


def plan_or_location(given: Any) -> "Plan | Location":
    """The plan in a result of `plan`, or else the place of a plan or a training spec."""
    from dp_sweeps.planning.plan import parse_plan

    return locate(given) if isinstance(given, str) else parse_plan(given, "The plan")


def _learning_rate(result: PlanResult) -> str:
    text = show_as_power(result["learning_rate"])
    if schedule := result["schedule"]:
        text += f" after {schedule['warmup_steps']:,} warm-up steps, "
        text += f"falling 10× per {schedule['decay_steps']:,} steps"
    return text


def _gain(result: PlanResult) -> str:
    paper, budget = result["paper_recipe"] or {}, result["budget"]
    text = f"{result['gain']:.1%} on the paper's recipe ({paper['loss']:.3f}), which would "
    if paper["matching_compute"] is None:
        return text + "not catch up at any compute"
    times = paper["matching_compute"] / (budget["flops"] or budget["gpu_hours"])
    return text + f"need {times:.2g} times the compute"


def _compute(result: PlanResult) -> str:
    text = f"{result['flops']:.3g} FLOPs, {show_count(result['tokens_per_param'])} tokens per parameter"
    if (hours := result["gpu_hours"]) is not None:
        time = f"{show_count(hours)} hours" if hours >= 1 else show_duration(3600 * hours)
        text += f"; {time} on one {'CPU core' if result['device'] == 'cpu' else result['device']}"
        if share := result["assumed_share"]:
            text += f", at an assumed {share:.0%} of its peak"
        else:
            text += ", if its batches run no faster than those timed"
    return text if result["cost"] is None else f"{text}, costing {result['cost']:,.2f}"


def _show_lengths(result: PlanResult) -> None:
    solved_for = result["budget"]["solved_for"]
    say("\nBest plan for each length", style="bold")
    rows = []
    for row in result["lengths"]:
        sizes = [f"{row['batch_size']:,}", f"{row['steps']:,}", f"{row['loss']:.3f}"]
        needs = [f"{row['needs']:g}"] if solved_for else []
        rows.append([f"{row['seq_len']:,}", row["model"], *sizes, *needs])
    show_table(["tokens", "model", "batch", "steps", "loss", *([solved_for] if solved_for else [])], rows)


def _show_alternatives(result: PlanResult) -> None:
    ranges = result["near_optimal"]
    near = {name: " to ".join(dict.fromkeys(map(show_count, ends))) for name, ends in ranges.items()}
    say(f"\nBest setting for each size, of {result['settings_ranked']:,} ranked", style="bold")
    notes = {result["smallest_near_optimal"]: "smallest within 1%", result["model"]: "the plan"}
    rows = [row for row in result["alternatives"] if row["measured"] or row["model"] in notes]
    table = []
    for row in rows:
        sizes = [show_count(row["params"]), f"{row['batch_size']:,}", f"{row['steps']:,}"]
        table.append([row["model"], *sizes, f"{row['loss']:.3f}", notes.get(row["model"], "")])
    show_table(["model", "params", "batch", "steps", "loss", ""], table)
    doubled = ", ".join(
        f"{loss:.3f} with twice the {_BUDGETS[name]}" for name, loss in result["loss_if_doubled"].items()
    )
    best = _BUDGETS[result["worth_doubling"]] if result["worth_doubling"] else "nothing"
    within = f"{near['params']} parameters, batch {near['batch_size']}, {near['steps']} steps"
    say()
    show_rows([("Within 1% of best", within), ("Worth doubling", f"{best} (a loss of {doubled})")])
