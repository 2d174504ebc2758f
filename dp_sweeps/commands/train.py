"""`train`: from a plan and sensitive text to a model with its privacy statement."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, cast

from dp_sweeps.commands.command import InWorkspace, MechanismKeys, Row, narrate, say, show_rows, show_warnings
from dp_sweeps.commands.ledger import headline_of, ledger_rows
from dp_sweeps.commands.plan import PlanOrPath, plan_or_location
from dp_sweeps.options import AnyPath, DatasetPath, Overrides, Switch, argument, callback, option
from dp_sweeps.preparation.options import Vouched
from dp_sweeps.spec import Count, show_duration
from dp_sweeps.spec.files import without_conflicts
from dp_sweeps.spec.run import Declarations
from dp_sweeps.store.files import locate

if TYPE_CHECKING:
    from dp_sweeps.private_run.stopwatch import Stopwatch


class TrainResult(MechanismKeys):
    run: str
    model: str
    statement: str
    statement_text: str
    model_uri: str | None
    headline: Row
    composed_epsilon: float | None
    membership_advantage: float
    unit: str
    updates: int
    predicted_loss: float | None
    eval_loss: float | None
    starting_weights: str | None  # their name. Of several encoders, it is the chosen one's.
    score: Row | None  # `metric`, `value`, `low`, `high` and `baseline`, if people were held out


class TrainDryRun(MechanismKeys):
    dry_run: bool
    status: str  # of the run of these settings: "new", "unfinished", "finished" or "diverged"
    unit: str
    task: str
    params: int
    trained_params: int
    predicted_loss: float | None
    ledger: Row  # as it would be with the run
    headline: Row
    steps_left: int
    seconds: float  # for those steps
    seconds_per_step: float | None  # This and the rest are None for a finished run.
    device: str | None
    workers: int | None
    microbatch: int | None
    memory_bytes: int | None  # the first worker's peak
    device_memory_bytes: int | None


class TrainProgress(MechanismKeys):
    run: str
    resumed: bool
    points: list[Row]  # `step`, `updates`, `eval_loss` and `predicted_loss` of each checkpoint so far


class RunOptions(InWorkspace):
    """What `train` and `auto` both take."""

    heading: ClassVar[str] = "The private run"

    workers: Count | None = option("Processes that share each batch. Default: 1.", None)
    eval_data: DatasetPath | None = option(
        "A public dataset to measure progress on. Default: the sweep's.", None
    )
    out: AnyPath | None = option("The model's folder. Default: in the workspace.", None, metavar="DIR")
    merge: Switch = option("Export an adapter inside its base model.", False)
    register_: str | None = option("The model's name in MLflow. Default: from the dataset's.", None)
    again: Switch = option("Pay for a new run on data that has spent privacy before.", False)
    other_people: Switch = option(
        "Declare that no one here is in another dataset, whatever they share.", False
    )
    dry_run: Switch = option("Show the noise, ε, ledger, memory and time. Spend nothing.", False)


class TrainCommand(Vouched, RunOptions):
    """Train a private model on sensitive text, and state its guarantee. Repeat it to resume.

    For a finished run, the same call returns the result and spends nothing. A new run on data that has one
    needs `again`. Any evidence that another dataset holds the same people stops the run, unless the two are
    joined or `other_people` is declared.
    """

    positional = ("plan", "data", "overrides")

    plan: PlanOrPath = argument("PLAN", "From `plan`, or a YAML spec with a target ε.")
    data: DatasetPath = option("A dataset prepared as sensitive.")
    overrides: Overrides = option(
        "Replace a setting, as in steps=10k or execution.workers=2.", {}, flag="--set"
    )
    progress: Callable[[TrainProgress], None] = callback(
        "Called every few seconds with the checkpoints so far."
    )

    def run(self, default_name: str = "", stopwatch: "Stopwatch | None" = None) -> TrainResult | TrainDryRun:
        from dp_sweeps.data.dataset import Dataset
        from dp_sweeps.private_run.driver import train_privately
        from dp_sweeps.private_run.resolve import resolve
        from dp_sweeps.tracking.registry import name_and_alias

        settings = list(self.overrides.items())
        if self.workers:
            settings.append(("execution.workers", self.workers))
        if self.merge:
            settings.append(("merge", True))
        registered_as = (default_name, "") if self.register_ is None else name_and_alias(self.register_)
        job = resolve(
            plan_or_location(self.plan),
            Dataset.open(self.data),
            without_conflicts(settings),
            self.home,
            self.eval_data,
            Declarations(**self.given(Declarations)),
            self.again,
        )
        result = train_privately(
            job,
            out=None if self.out is None else locate(self.out),
            registered_as=registered_as,
            again=self.again,
            dry_run=self.dry_run,
            progress=self.progress,
            stopwatch=stopwatch,
        )
        return cast(TrainResult | TrainDryRun, result)

    def run_in_terminal(self) -> TrainResult | TrainDryRun:
        return self.changed(progress=watcher()).run()

    @staticmethod
    def show(result: Any) -> None:
        (_show_dry_run if result.get("dry_run") else _show_trained)(result)


def watcher() -> Callable[[TrainProgress], None]:
    """It prints each checkpoint once, and no pace or time left, which the guarantee does not cover."""
    shown = -1

    def watch(progress: TrainProgress) -> None:
        nonlocal shown
        if shown < 0:
            narrate(
                f"{'Resuming' if progress['resumed'] else 'Starting'} {progress['run']}: "
                f"{progress['steps']:,} steps with noise multiplier {progress['noise_multiplier']:g}, "
                f"for ε = {progress['epsilon']:g}"
            )
            show_warnings(progress["warnings"], stderr=True)
            shown = max((point["step"] for point in progress["points"]), default=0)
        for point in progress["points"]:
            if point["step"] > shown:
                shown = point["step"]
                total = f"{progress['steps']:,}"
                narrate(f"  step {shown:>{len(total)},}/{total}  {_losses(point)}".rstrip())

    return watch


def _show_trained(result: TrainResult) -> None:
    from dp_sweeps.privacy.score import Score
    from dp_sweeps.privacy.statement_text import protected

    figures, basis = headline_of(result)
    say(
        f"Trained {result['run']} at {figures}, for each of {result['individuals']:,} "
        f"{protected(result['unit'])}",
        style="bold",
    )
    rows = {
        "Guarantee": basis,
        "Built on": result["starting_weights"],
        "Result": _losses(result),
        "Score": result["score"] and Score.model_validate(result["score"]).sentence,
        "Model": result["model"],
        "In MLflow": result["model_uri"],
        "Statement": result["statement_text"],
    }
    show_rows(((label, text) for label, text in rows.items() if text), 13)


def _show_dry_run(result: TrainDryRun) -> None:
    would = {"new": "Would train", "unfinished": "Would resume", "finished": "Already trained"}
    would["diverged"] = "Already trained, and diverged,"
    say(
        f"{would[result['status']]} at ε = {result['epsilon']:g}, δ = {result['delta']:g}, "
        f"for each of {result['individuals']:,} individuals",
        style="bold",
    )
    bands = f", correlated over {result['bands']} steps" if result["bands"] > 1 else ""
    rows = [
        ("Steps", f"{result['steps']:,}, with {result['sampling']} batches of {result['batch_size']:,}"),
        ("Noise multiplier", f"{result['noise_multiplier']:g}{bands}"),
    ]
    if result["predicted_loss"] is not None:
        rows.append(("Predicted loss", f"{result['predicted_loss']:.3f}"))
    if (used := result["memory_bytes"]) and (memory := result["device_memory_bytes"]):
        where = f"{result['device']}, for each of {result['workers']} worker(s)"
        steps = f"{result['steps_left']:,} steps of {result['seconds_per_step']:.3g} s"
        rows += [
            ("Memory", f"{used / 1e9:,.1f} of {memory / 1e9:,.1f} GB on {where}"),
            ("Time", f"about {show_duration(result['seconds'])}: {steps}, on made-up rows of full length"),
        ]
    show_rows(rows)
    show_future_ledger(result)
    say("This was a dry run. Nothing was spent or stored.", style="dim")


def _losses(point: Mapping[str, Any]) -> str:
    figures = (("loss on public text", point["eval_loss"]), ("predicted", point["predicted_loss"]))
    shown = [f"{name} {value:.3f}" for name, value in figures if value is not None]
    return ", ".join([*shown, "diverged"] if point.get("diverged") else shown)


def show_future_ledger(run: TrainDryRun) -> None:
    say("The ledger would then hold", style="bold")
    show_rows([("Runs", f"{len(run['ledger']['runs']):,}"), *ledger_rows(run["ledger"])])
