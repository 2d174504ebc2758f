"""`auto`: from text and a budget to a private model, by calling the other commands."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NotRequired, TypedDict

from dp_sweeps.commands.command import Row, Warned, ask, narrate, say, show_rows, show_warnings
from dp_sweeps.commands.fit import FitCommand
from dp_sweeps.commands.models import MODEL_HELP, AnyModels, Tuning
from dp_sweeps.commands.plan import PlanCommand, PlanResult
from dp_sweeps.commands.prepare import PrepareCommand, show_unit
from dp_sweeps.commands.sweep import SweepCommand, SweepResult, watching
from dp_sweeps.commands.train import (
    RunOptions,
    TrainCommand,
    TrainDryRun,
    TrainResult,
    show_future_ledger,
    watcher,
)
from dp_sweeps.options import EPSILON_HELP, DataPaths, Name, Overrides, Switch, argument, callback, option
from dp_sweeps.planning.request import PlanningHints
from dp_sweeps.preparation.options import TextOptions, TokenizerName
from dp_sweeps.spec import Count, Positive, flag, show_count, show_duration, show_power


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
    quicker: Row | None  # `flops` and `seconds` of a smaller budget, if `auto` proposed the compute
    counts_epsilon: float | None  # the part of `epsilon` that noisy counts will take
    unit: str
    task: str
    params: int
    trained_params: int
    passes: float
    seq_len: int
    tokenizer: str
    sweep: SweepResult | None  # its dry run, if there is one to make
    head: TrainDryRun | None  # the dry run of a head that comes before the plan's adapter
    plan: PlanResult | None  # A head has none.
    model: str
    provisional: bool  # whether another plan will replace that one, once counts, a law or a head are there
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

    With no `models`, it fine-tunes a pretrained model that suits the budget. With no `flops` or `hours`, it
    proposes the compute. About 1% of ε goes to noisy counts, from which it chooses the length.

    Labelled text gets a head on a frozen encoder, the best of `models`. With compute to spare, an adapter
    goes on from that head. Every model gets a private `score`.
    """

    positional = ("sensitive",)
    narrates = True

    sensitive: DataPaths = argument("SENSITIVE", "The text to protect: files, or a prepared dataset.")
    epsilon: Positive = option(EPSILON_HELP)
    flops: Positive | None = option(
        "The private run's compute. A sweep is extra. Default: as much as is worth it.", None
    )
    hours: Positive | None = option("Or the time for the sweep and the run together.", None)
    delta: Positive | None = option("δ. Default: a power of ten, at most 1/(10·N).", None)
    public_text: DataPaths = option(
        "Similar text to sweep on. Without it, the plan is by rules of thumb.", ()
    )
    public_text_column: Name | None = option("The public text's column. Default: as for the sensitive.", None)
    models: AnyModels = option(
        f"{MODEL_HELP} Repeat it to compare several. Default: a pretrained one.", (), flag="--model"
    )
    name: str | None = option("The data's name in the ledger and workspace. Default: the file's.", None)
    seq_len: Count | None = option("Tokens in a sequence. Default: from noisy counts of the lengths.", None)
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
        from dp_sweeps.commands.auto.stages import run_auto

        return run_auto(self)

    def run_in_terminal(self) -> AutoResult | AutoDesign:
        with narrating() as watch:
            return self.changed(confirm=_ask, progress=watch).run()

    @staticmethod
    def show(result: Any) -> None:
        if result.get("dry_run"):
            say("This was a dry run. The texts are prepared, and no privacy was spent.", style="dim")
            return
        say("\nDone", style="bold")
        labels = {
            "model": "Model",
            "statement_text": "Statement",
            "report": "Report",
            "plan": "Plan",
            "law": "Law",
        }
        show_rows(((label, result[key]) for key, label in labels.items() if result[key]), 13)


def _ask(design: AutoDesign) -> bool:
    return ask(f"\nSpend ε = {design['epsilon']:g} of these individuals' privacy? It cannot be taken back")


def _show_design(design: AutoDesign) -> None:
    plan, run = design["plan"], design["train"]
    budget = f"ε = {design['epsilon']:g}, δ = {design['delta']:g}"
    rows = [
        ("Privacy", f"{budget}, for each of {design['individuals']:,} individuals"),
        ("Individuals", show_unit(design["unit"])),
        ("Task", design["task"]),
        ("Model", f"{design['model']}, of {show_count(design['params'])} parameters"),
        ("Trained", _trained(design)),
        ("Sequences", f"up to {design['seq_len']:,} tokens, from the tokenizer {design['tokenizer']}"),
    ]
    if epsilon := design["counts_epsilon"]:
        counted = f"Noisy counts come first, take ε = {epsilon:g} of that, and choose the real length."
        rows.append(("", f"{counted} With shorter records, the same number of passes takes less time."))
    else:
        rows.append(("", "Longer plain text is split, and other records are cut. `prepare` counts them."))
    if swept := design["sweep"]:
        cost = f"{swept['flops']:.2g} FLOPs, about {show_duration(swept['seconds'] or 0)}"
        models = ", ".join(row["model"] for row in swept["models"])
        rows += [
            ("Sweep", f"at most {swept['runs']:,} runs of {models}: {cost}"),
            ("", _grid(swept["design"])),
        ]
    if head := design["head"]:
        cost = "It adds one pass over the text to the time" if head["status"] == "new" else "It is paid for"
        rows.append(("First run", f"a head at ε = {head['epsilon']:g}, where the adapter starts. {cost}."))
    setting = (
        f"batch {run['batch_size']:,}, {run['steps']:,} steps, {design['passes']:.3g} passes over the data"
    )
    if plan:
        source = "by rules of thumb" if plan["loss"] is None else "by the law"
        setting += f", {plan['bands']} band(s), {source}"
        if design["provisional"]:
            setting += "; the law may differ" if swept else "; it may differ"
    rows.append(("Private run", setting))
    paid = run["status"] == "unfinished" and not design["provisional"]
    resumed = ", to be resumed at no new cost in ε" if paid else ""
    if run["status"] == "finished":
        rows.append(("", "It is finished, and nothing more is spent."))
    elif plan:
        where = f"{run['workers']} × {run['device']}, with {(run['memory_bytes'] or 0) / 1e9:,.1f} GB each"
        rows += [
            ("", f"{plan['flops']:.2g} FLOPs, about {show_duration(run['seconds'])} on {where}{resumed}"),
            (
                "Time in all",
                f"about {show_duration(design['seconds'])} of training, timed on made-up rows of full length",
            ),
        ]
    else:
        where = f"{run['workers']} × {run['device']}"
        rows.append(("Time", f"one pass of each encoder over the text, on {where}{resumed}"))
    if quicker := design["quicker"]:
        choice = f"{flag('flops', quicker['flops'])}, in about {show_duration(quicker['seconds'])}"
        rows += [
            ("Compute", "More than this would gain little."),
            ("Quicker", f"{choice}, for a poorer model"),
        ]
    rows.append(("Score", "on a few percent of the individuals, who are held out of training"))
    show_rows(rows)
    show_future_ledger(run)


def _trained(design: AutoDesign) -> str:
    count = show_count(design["trained_params"])
    if not design["plan"]:
        return f"a new head of {count} parameters, on the frozen encoder"
    start = (design["plan"]["shape"] or {}).get("pretrained")
    if not start:
        return "all of it, from scratch: it starts from random weights, and knows no language"
    if start["lora"]:
        return (
            f"an adapter of rank {start['lora']['rank']}, with {count} parameters, on the pretrained weights"
        )
    return f"{count} of the pretrained weights"


def _show_counts(counts: Row) -> None:
    sequences = f"up to {counts['seq_len']:,} tokens" + (
        ", packed with a person's records" if counts["pack"] else ""
    )
    show_rows(
        [
            (
                "Spent",
                f"ε = {counts['entry']['epsilon']:g}, on noisy counts of {' and of '.join(counts['noisy'])}",
            ),
            ("Sequences", sequences),
            ("", f"{counts['sequences_per_step']:,} from each person in a step"),
        ]
    )


def _show_download(update: Row) -> None:
    say(f"Using {update.get('encoder') or update['model']}, downloaded if need be.")


def _grid(spec: Row) -> str:
    ratios = ", ".join(map(show_power, spec["noise_batch_ratios"]))
    batches = ", ".join(f"{size:,}" for size in spec["batch_sizes"])
    return f"{spec['steps']:,} steps at batch {batches}; noise-batch ratios {ratios}"


_STAGES: dict[str, tuple[str, Callable[[Any], None]]] = {
    "prepare": ("Turning text into tokens", PrepareCommand.show),
    "design": ("The design and its cost", _show_design),
    "counts": ("Counting the sensitive text, with noise", _show_counts),
    "sweep": ("Sweeping on the public text, with Ray Tune", SweepCommand.show),
    "fit": ("Fitting the law and registering it in MLflow", FitCommand.show),
    "head": ("Training a head privately on the sensitive text", TrainCommand.show),
    "plan": ("Planning the private run", PlanCommand.show),
    "report": ("Writing the report", lambda result: say(f"Report: {result['report']}")),
    "train": ("Training privately on the sensitive text", TrainCommand.show),
}


@contextmanager
def narrating() -> Iterator[Callable[[AutoProgress], None]]:
    """A function that prints the progress of `auto`."""

    def watch(progress: AutoProgress) -> None:
        title, show = _STAGES[progress["stage"]]
        if "update" in progress:
            watchers[progress["stage"]](progress["update"])
        elif "result" in progress:
            show(progress["result"])
            show_warnings(progress["result"]["warnings"])
        else:
            say(f"\n{title}", style="bold cyan")

    with watching() as watch_sweep:
        watchers: dict[str, Callable[[Any], None]] = {
            "prepare": _show_download,
            "design": lambda update: narrate(f"Timing a step of {update['model']} on made-up rows…"),
            "sweep": watch_sweep,
            "head": watcher(),
            "train": watcher(),
        }
        yield watch
