"""The `evaluate` command."""

from typing import Annotated, Any

import typer

from dp_sweeps import api
from dp_sweeps.api.results import EvaluateResult
from dp_sweeps.cli.common import console, run, show_rows
from dp_sweeps.cli.options import (
    AsJson,
    Device,
    FileFormat,
    TextColumn,
    WorkspaceOption,
    count_option,
    number_option,
    text_option,
)
from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.numbers import show_count


def evaluate(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A folder, s3:// address, models:/NAME@ALIAS or Hugging Face name."
        ),
    ],
    data: Annotated[
        list[str], text_option("INPUT", "A prepared dataset; or a file, folder or glob. Repeat for several.")
    ],
    public: Annotated[
        bool, typer.Option("--public", help="The files need no protection: log the result.")
    ] = False,
    sensitive: Annotated[bool, typer.Option("--sensitive", help="The files are sensitive.")] = False,
    allow_sensitive: Annotated[
        bool,
        typer.Option(
            "--allow-sensitive", help="Score sensitive text exactly, giving up its privacy for good."
        ),
    ] = False,
    text_column: TextColumn = None,
    label_column: Annotated[
        str | None, text_option("NAME", "The classes, for a classifier or a probe. Default: label.")
    ] = None,
    messages_column: Annotated[str | None, text_option("NAME", "Chats, as lists of messages.")] = None,
    prompt_column: Annotated[str | None, text_option("NAME", "Prompts, which bear no loss.")] = None,
    completion_column: Annotated[str | None, text_option("NAME", "What follows each prompt.")] = None,
    format: FileFormat = None,
    seq_len: Annotated[
        int | None, count_option("Tokens of context. Default: the model's, up to 512.")
    ] = None,
    mask_rate: Annotated[float, number_option("The share of tokens that an encoder predicts.")] = 0.15,
    max_examples: Annotated[int, count_option("Sample this many records or sequences at most.")] = 2048,
    device: Device = "auto",
    workspace: WorkspaceOption = None,
    as_json: AsJson = False,
) -> EvaluateResult:
    """Measure a language model's held-out loss and linear probe, or a classifier's accuracy."""
    return run(_evaluate, show_evaluation, **locals())


def _evaluate(public: bool, sensitive: bool, **options: Any) -> EvaluateResult:
    if public and sensitive:
        raise InputError("Give --public or --sensitive, not both.")
    with console(stderr=True).status("Evaluating"):
        return api.evaluate(**options, public=public if public or sensitive else None)


def show_evaluation(result: EvaluateResult) -> None:
    rows = {"Model": f"{result['objective']}, {show_count(result['params'])} parameters"}
    if result["loss"] is not None:
        error = "" if result["loss_error"] is None else f" ± {result['loss_error']:.3f}"
        kind = "token" if result["perplexity"] else "masked token"
        rows["Loss"] = f"{result['loss']:.3f}{error} nats for each {kind}"
        rows["Loss"] += f" (perplexity {result['perplexity']:,.1f})" if result["perplexity"] else ""
        rows["Measured on"] = f"{result['tokens']:,} tokens, in windows of up to {result['seq_len']:,}"
    if result["accuracy"] is not None:
        is_probe = result["macro_f1"] is None
        rows["Probe accuracy" if is_probe else "Accuracy"] = (
            f"{result['accuracy']:.1%} (90% interval {result['accuracy_low']:.1%} to "
            f"{result['accuracy_high']:.1%}); {result['examples']:,} texts, {result['classes']:,} classes"
        )
        commonest = f"{result['majority_accuracy']:.1%} for the commonest class"
        if is_probe:
            rows["Baselines"] = f"{result['untrained_accuracy']:.1%} with untrained weights, {commonest}"
        else:
            rows |= {"Macro-F1": f"{result['macro_f1']:.3f}", "Baseline": commonest}
    if result["mlflow_run"]:
        rows["MLflow"] = f"run {result['mlflow_run']} of the experiment evaluations"
    console().print(f"{result['model']} on {result['data']}", style="bold")
    show_rows(rows.items(), 16)
