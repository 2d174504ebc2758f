"""The `train` command."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, cast

import typer

from dp_sweeps import api
from dp_sweeps.api.results import TrainDryRun, TrainProgress, TrainResult
from dp_sweeps.cli.common import console, run, show_rows
from dp_sweeps.cli.ledgers import headline_of, ledger_rows
from dp_sweeps.cli.options import (
    AsJson,
    OneRecordEach,
    PublicTokenizer,
    SetOption,
    WorkspaceOption,
    count_option,
    overrides_of,
    text_option,
)
from dp_sweeps.spec.numbers import show_duration


def train(
    plan: Annotated[
        str, typer.Argument(metavar="PLAN", help="From `plan --out`, or a YAML spec with a target ε.")
    ],
    data: Annotated[str, text_option("DIR", "A dataset prepared with --sensitive.")],
    workers: Annotated[int | None, count_option("Processes that share each batch. Default: 1.")] = None,
    eval_data: Annotated[
        str | None, text_option("DIR", "Public text to measure progress on. Default: the sweep's.")
    ] = None,
    overrides: SetOption = None,
    out: Annotated[str | None, text_option("DIR", "The model's folder. Default: in the workspace.")] = None,
    register: Annotated[
        str | None, text_option("NAME", "Its name in MLflow. Default: the dataset's.")
    ] = None,
    again: Annotated[
        bool, typer.Option("--again", help="Pay for a new run on data that has spent privacy before.")
    ] = False,
    merge: Annotated[bool, typer.Option("--merge", help="Export an adapter inside its base model.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the noise, ε, ledger, memory and time. Spend nothing.")
    ] = False,
    other_people: Annotated[
        bool,
        typer.Option("--other-people", help="Declare that no one here is in the ledger's other datasets."),
    ] = False,
    one_record_each: OneRecordEach = False,
    public_tokenizer: PublicTokenizer = False,
    workspace: WorkspaceOption = None,
    as_json: AsJson = False,
) -> TrainResult | TrainDryRun:
    """Train a private model on sensitive text, and state its guarantee. Repeat it to resume."""
    return run(partial(_train, as_json), cast(Any, show_dry_run if dry_run else show_trained), **locals())


def _train(as_json: bool, overrides: list[str] | None, **options: Any) -> TrainResult | TrainDryRun:
    printed: list[str] = []
    result = api.train(**options, overrides=overrides_of(overrides), progress=watcher(printed.append))
    if not as_json:
        result["warnings"] = [warning for warning in result["warnings"] if warning not in printed]
    return result


def watcher(warned: Callable[[str], None] = lambda warning: None) -> Callable[[TrainProgress], None]:
    """Prints each checkpoint once. It shows no pace or time left, which the guarantee does not cover."""
    out, shown = console(stderr=True), -1

    def watch(progress: TrainProgress) -> None:
        nonlocal shown
        if shown < 0:
            out.print(
                f"{'Resuming' if progress['resumed'] else 'Starting'} {progress['run']}: "
                f"{progress['steps']:,} steps with noise multiplier {progress['noise_multiplier']:g}, "
                f"for ε = {progress['epsilon']:g}"
            )
            for warning in progress["warnings"]:
                out.print(f"  {warning}", style="yellow")
                warned(warning)
            shown = max((point["step"] for point in progress["points"]), default=0)
        for point in progress["points"]:
            if point["step"] > shown:
                shown = point["step"]
                total = f"{progress['steps']:,}"
                out.print(f"  step {shown:>{len(total)},}/{total}  {_losses(point)}".rstrip())

    return watch


def show_trained(result: TrainResult) -> None:
    from dp_sweeps.privacy.statement import protected

    figures, basis = headline_of(result)
    console().print(
        f"Trained {result['run']} at {figures}, for each of {result['individuals']:,} "
        f"{protected(result['unit'])}",
        style="bold",
    )
    rows = {
        "Guarantee": basis,
        "Result": _losses(result),
        "Model": result["model"],
        "In MLflow": result["model_uri"],
        "Statement": result["statement_text"],
    }
    show_rows(((label, text) for label, text in rows.items() if text), 13)


def show_dry_run(result: TrainDryRun) -> None:
    would = {"new": "Would train", "unfinished": "Would resume", "finished": "Already trained"}
    would["diverged"] = "Already trained, and diverged,"
    console().print(
        f"{would[result['status']]} at ε = {result['epsilon']:g}, δ = {result['delta']:g}, "
        f"for each of {result['individuals']:,} individuals",
        style="bold",
    )
    bands = f" in {result['bands']} bands" if result["bands"] > 1 else ""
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
    console().print("The ledger would then hold", style="bold")
    show_rows([("Runs", f"{len(result['ledger']['runs']):,}"), *ledger_rows(result["ledger"])])
    console().print("This was a dry run. Nothing was spent or stored.", style="dim")


def _losses(point: Mapping[str, Any]) -> str:
    figures = (("loss on public text", point["eval_loss"]), ("predicted", point["predicted_loss"]))
    shown = [f"{name} {value:.3f}" for name, value in figures if value is not None]
    return ", ".join([*shown, "diverged"] if point.get("diverged") else shown)
