"""The `fit`, `predict` and `report` commands."""

from collections.abc import Callable, Sequence
from typing import Annotated

import typer
from rich.table import Table

from dp_sweeps import api
from dp_sweeps.api.results import FitResult, PredictResult, ReportResult, Row
from dp_sweeps.cli.common import console, run, show_table
from dp_sweeps.cli.options import (
    BANDS_HELP,
    LAW_HELP,
    AsJson,
    WorkspaceOption,
    count_option,
    number_option,
    text_option,
)
from dp_sweeps.spec.numbers import show_count, show_power
from dp_sweeps.spec.run import OptimizerSpec

SeqLen = Annotated[int | None, count_option("Which of the law's sequence lengths, if it has several.")]


def fit(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE", help="A curves file (CSV or Parquet), a sweep, or an MLflow experiment."
        ),
    ],
    out: Annotated[str, text_option("LAW", "The JSON file to write.")],
    register: Annotated[
        str | None, text_option("NAME[@ALIAS]", "Also log the law and its report to MLflow, and register it.")
    ] = None,
    form: Annotated[
        str | None, text_option("FORM", "kriged, semi-parametric or parametric. Default: the best.", "--form")
    ] = None,
    workspace: WorkspaceOption = None,
    as_json: AsJson = False,
) -> FitResult:
    """Fit a scaling law to loss curves, and measure how wrong it is."""
    return run(api.fit, show_fit, **locals())


def predict(
    law: Annotated[str, typer.Argument(metavar="LAW", help=LAW_HELP)],
    steps: Annotated[int, count_option("Optimizer steps.")],
    noise_batch_ratio: Annotated[float, number_option("The noise multiplier divided by the batch size.")],
    params: Annotated[int | None, count_option("Parameters of the model, embeddings included.")] = None,
    model: Annotated[
        str | None, text_option("NAME", "In place of --params: a measured model, or 3x96.")
    ] = None,
    layers: Annotated[int | None, count_option("With --params. Default: as the measured sizes have.")] = None,
    batch_size: Annotated[int | None, count_option("Default: the sweep's.")] = None,
    bands: Annotated[int | None, count_option(f"{BANDS_HELP} Default: the fewest measured.")] = None,
    optimizer: Annotated[str | None, text_option("NAME", "adam or adamw. Default: the sweep's.")] = None,
    seq_len: SeqLen = None,
    workspace: WorkspaceOption = None,
    as_json: AsJson = False,
) -> PredictResult:
    """Predict one run's loss, with a 90% interval and the best learning rate."""
    return run(api.predict, show_prediction, **locals())


def report(
    out: Annotated[str, text_option("FILE.html", "The page to write.")],
    law: Annotated[
        str | None, typer.Argument(metavar="LAW", help=f"{LAW_HELP} Without one: accounting only.")
    ] = None,
    export: Annotated[str | None, text_option("DIR", "Also write each analysis as CSV and PNG.")] = None,
    epsilons: Annotated[
        list[float] | None, number_option("An ε to analyse. Repeat for several.", "--epsilon")
    ] = None,
    delta: Annotated[float | None, number_option("Default: the sweep's, or 1e-8; below 1/N.")] = None,
    individuals: Annotated[
        list[int] | None, count_option("A number of individuals. Repeat for several.")
    ] = None,
    flops: Annotated[list[float] | None, number_option("A compute budget. Repeat for several.")] = None,
    seq_len: SeqLen = None,
    workspace: WorkspaceOption = None,
    as_json: AsJson = False,
) -> ReportResult:
    """Write one offline page: the curves, the backtest, the analyses and a budget explorer."""
    return run(api.report, show_report, **locals())


def show_fit(result: FitResult) -> None:
    out, sizes = console(), list(result["models"].values())
    lengths = result["lengths"] if len(result["lengths"]) > 1 else []
    where = f" at {result['seq_len']:,} tokens" if lengths else ""
    out.print(
        f"Fitted {result['runs']:,} runs{where}: {_span(sizes, show_count)} parameters, "
        f"steps {_span(result['steps_range'], '{:,}'.format)}, "
        f"noise-batch ratio {_span(result['noise_batch_ratio_range'], show_power)}."
    )
    if forms := result["backtest"]["forms"]:
        out.print("Error on held-out runs, mean (worst):")
        table = Table("form", *forms[result["form"]], box=None, padding=(0, 0, 0, 2))
        for form, kinds in forms.items():
            errors = (f"{score['mean_error']:.2%} ({score['worst_error']:.1%})" for score in kinds.values())
            table.add_row(form, *errors, style="bold" if form == result["form"] else None)
        out.print(table)
    if lengths:
        kind = "held-out" if result["measure"] == "eval_loss" else "training"
        out.print(f"A law for each length, of the {kind} loss:")
        show_table(["tokens", "runs", "form", "mean error"], list(map(_length_row, lengths)))
    if effect := result["batch_effect"]:
        share = "" if effect["explained"] is None else f", {effect['explained']:.1%} of the variance"
        out.print(
            f"Batch sizes of {_span(effect['batch_sizes'], '{:,}'.format)} at one noise-batch ratio: losses "
            f"{effect['mean_spread']:.1%} apart on average, {effect['worst_spread']:.1%} at worst{share}."
        )
    if probes := result["probes"]:
        recipes = "; ".join(
            f"{name} with {_span(bands, str)} band(s)" for name, bands in probes["bands"].items()
        )
        out.print(f"Probes cover batches of {_span(probes['batch_sizes'], '{:,}'.format)}; {recipes}.")
        if score := probes["backtest"]:
            out.print(
                f"Error on held-out probes: {score['mean_error']:.2%} ({score['worst_error']:.1%} at worst)."
            )
    out.print(f"Law ({result['form']} form): {result['law']}")
    if result.get("report"):
        out.print(f"Report: {result['report']}")
    if result["model_uri"]:
        out.print(f"Registered as {result['model_uri']} (version {result['model_version']})")


def _length_row(length: Row) -> list[str]:
    error = length["backtest"]["mean_error"]
    shown = "-" if error is None else f"{error:.2%}"
    return [f"{length['seq_len']:,}", f"{length['runs']:,}", length["form"], shown]


def show_prediction(result: PredictResult) -> None:
    out = console()
    if "model" in result:
        out.print(f"Model {result['model']}.")
    out.print(
        f"Loss {result['loss']:.3f}, with a 90% interval of {result['low']:.3f} to {result['high']:.3f}."
    )
    optimizer = OptimizerSpec.model_validate(result["optimizer"]).label
    noise = f"noise in {result['bands']} bands" if result["bands"] > 1 else "independent noise"
    out.print(
        f"Best learning rate {result['learning_rate']:.3g}, for {optimizer} with {noise} and batches of "
        f"{result['batch_size']:,}."
    )


def show_report(result: ReportResult) -> None:
    out, left_out = console(), result["left_out"]
    out.print(f"Report: {result['report']}")
    if result["exported"]:
        out.print(
            f"Wrote {len(result['exported'])} CSV and PNG files to {result['exported'][0].rpartition('/')[0]}"
        )
    for reason in dict.fromkeys(left_out.values()):
        out.print(f"Left out {', '.join(name for name in left_out if left_out[name] == reason)}. {reason}")


def _span(values: Sequence[float], show: Callable[[float], str]) -> str:
    return " to ".join(map(show, sorted({min(values), max(values)})))
