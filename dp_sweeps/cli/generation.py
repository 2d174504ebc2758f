"""The `generate` command."""

from time import monotonic
from typing import Annotated, Any

import typer
from rich.progress import MofNCompleteColumn, Progress

from dp_sweeps import api
from dp_sweeps.api.results import GenerateResult
from dp_sweeps.cli.common import console, run, show_rows
from dp_sweeps.cli.ledgers import headline_of
from dp_sweeps.cli.options import (
    AsJson,
    Device,
    FileFormat,
    WorkspaceOption,
    count_option,
    number_option,
    text_option,
)

_QUIET_SECONDS = 10  # between the lines of a log


def generate(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="From `train`: a folder, s3:// address or models:/NAME@ALIAS."),
    ],
    count: Annotated[int, count_option("How many records to write.", "--count")],
    out: Annotated[str, text_option("FILE.jsonl", "Their file. The privacy statement goes beside it.")],
    prompts: Annotated[
        list[str] | None, text_option("INPUT", "Public prompts, used in turn: a file, folder or glob.")
    ] = None,
    public: Annotated[
        bool, typer.Option("--public", help="Declare that no prompt comes from the sensitive data's people.")
    ] = False,
    prompt_column: Annotated[
        str | None, text_option("NAME", "Strings or lists of messages. Default: prompt, messages or text.")
    ] = None,
    format: FileFormat = None,
    label_shares: Annotated[
        str | None, text_option("A=3,B=1", "Public shares of the labels. Default: all alike.")
    ] = None,
    temperature: Annotated[float, number_option("Lower is less varied; 0 takes the likeliest token.")] = 1.0,
    top_p: Annotated[float, number_option("Sample from the likeliest tokens that hold this much.")] = 1.0,
    max_tokens: Annotated[
        int | None, count_option("The most new tokens in a record. Default: the length in training.")
    ] = None,
    seed: Annotated[int | None, count_option("Repeats an earlier sample. Default: a new one.")] = None,
    batch_size: Annotated[int, count_option("Records sampled at once.")] = 64,
    device: Device = "auto",
    workspace: WorkspaceOption = None,
    as_json: AsJson = False,
) -> GenerateResult:
    """Sample synthetic records from a private model, at no further cost in privacy."""
    return run(_generate, show_generated, **locals())


def _generate(count: int, **options: Any) -> GenerateResult:
    """Shows a live bar on a terminal, and plain lines anywhere else."""
    out, spoke = console(stderr=True), monotonic()
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=out, transient=True, disable=not out.is_terminal) as bar:
        task = bar.add_task("Generating", total=count)

        def watch(done: int) -> None:
            nonlocal spoke
            bar.update(task, completed=done)
            if not out.is_terminal and (done in (0, count) or monotonic() - spoke > _QUIET_SECONDS):
                out.print(f"  {done:,} of {count:,} records")
                spoke = monotonic()

        return api.generate(**options, count=count, progress=watch)


def show_generated(result: GenerateResult) -> None:
    console().print(f"Wrote {result['count']:,} records to {result['path']}", style="bold")
    rows = {"Model": result["model"]}
    if sizes := [size for size in result["labels"].values() if size]:
        each = f"{min(sizes):,}" if min(sizes) == max(sizes) else f"{min(sizes):,} to {max(sizes):,}"
        rows["Labels"] = f"{len(sizes):,}, with {each} records each"
    rows["Cut short"] = f"{result['cut_short']:,}"
    rows["Seed"] = str(result["seed"])
    rows["Guarantee"] = "{}, which is the model's. {}".format(*headline_of(result))
    rows["Statement"] = result["statement_text"]
    show_rows(rows.items(), 11)
