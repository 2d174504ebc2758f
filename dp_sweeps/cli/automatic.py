"""The `auto` command, and the narration of its stages, which `demo` shares."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from dp_sweeps import api
from dp_sweeps.api.results import AutoDesign, AutoProgress, Row
from dp_sweeps.cli.budgets import show_plan
from dp_sweeps.cli.common import ask, console, run, show_rows, show_warnings
from dp_sweeps.cli.datasets import show_prepared, show_unit
from dp_sweeps.cli.laws import show_fit
from dp_sweeps.cli.ledgers import ledger_rows
from dp_sweeps.cli.options import (
    EPSILON_HELP,
    MODEL_HELP,
    AcceptDoubts,
    AsJson,
    CompletionColumn,
    FileFormat,
    FreezeOption,
    LabelColumn,
    LabelsOption,
    LoraOption,
    MessagesColumn,
    OneRecordEach,
    PackOption,
    PromptColumn,
    PublicTokenizer,
    TextColumn,
    UserColumn,
    VariantOption,
    WorkspaceOption,
    count_option,
    number_option,
    overrides_of,
    text_option,
)
from dp_sweeps.cli.private_training import show_trained, watcher
from dp_sweeps.cli.progress import watching
from dp_sweeps.cli.sweeps import show_sweep
from dp_sweeps.spec.numbers import show_duration, show_power


def auto(
    sensitive: Annotated[
        list[str],
        typer.Argument(metavar="SENSITIVE...", help="The text to protect: files, or a prepared dataset."),
    ],
    epsilon: Annotated[float, number_option(EPSILON_HELP)],
    flops: Annotated[float | None, number_option("The private run's compute. A sweep is extra.")] = None,
    hours: Annotated[float | None, number_option("Or the time for the sweep and the run together.")] = None,
    delta: Annotated[float | None, number_option("Default: a power of ten, at most 1/(10·N).")] = None,
    public_text: Annotated[
        list[str] | None, text_option("PATH", "Similar text to sweep on. Without it, rules of thumb plan.")
    ] = None,
    models: Annotated[
        list[str] | None, text_option("NAME", f"{MODEL_HELP} Repeat it to compare several.", "--model")
    ] = None,
    lora: LoraOption = None,
    freeze: FreezeOption = None,
    variant: VariantOption = None,
    name: Annotated[
        str | None, text_option("NAME", "In the ledger and workspace. Default: the file's.", "--name")
    ] = None,
    text_column: TextColumn = None,
    public_text_column: Annotated[str | None, text_option("NAME", "Default: --text-column.")] = None,
    user_column: UserColumn = None,
    one_record_each: OneRecordEach = False,
    accept_doubts: AcceptDoubts = False,
    public_tokenizer: PublicTokenizer = False,
    messages_column: MessagesColumn = None,
    prompt_column: PromptColumn = None,
    completion_column: CompletionColumn = None,
    label_column: LabelColumn = None,
    labels: LabelsOption = None,
    pack: PackOption = False,
    record: Annotated[
        str | None, text_option("line|paragraph|file", "One record of plain text. Default: line.")
    ] = None,
    format: FileFormat = None,
    seq_len: Annotated[int | None, count_option("Default: by the form of the data and the compute.")] = None,
    tokenizer: Annotated[
        str | None, text_option("NAME", "Default: the model's, or one trained on the public text.")
    ] = None,
    vocab_size: Annotated[int | None, count_option("Of a trained one. Default: by the compute.")] = None,
    max_tokens: Annotated[int | None, count_option("Stop reading public text after this many.")] = None,
    sequences_per_individual: Annotated[
        float, number_option("How much text an individual has, to warn of its reuse.")
    ] = 1,
    memory: Annotated[
        float | None, number_option("A worker's, in GB. Default: this machine's; on a cluster, 80.")
    ] = None,
    sweep_overrides: Annotated[
        list[str] | None, text_option("KEY=VALUE", "A setting of the sweep, as in cost=1.", "--sweep-set")
    ] = None,
    overrides: Annotated[
        list[str] | None, text_option("KEY=VALUE", "Of the run: execution.… or log_every.", "--set")
    ] = None,
    workers: Annotated[int | None, count_option("Processes that share each batch. Default: 1.")] = None,
    eval_data: Annotated[
        str | None, text_option("DIR", "A public dataset to measure progress on. Default: the sweep's.")
    ] = None,
    other_people: Annotated[
        bool,
        typer.Option("--other-people", help="Declare that no one here is in the ledger's other datasets."),
    ] = False,
    out: Annotated[str | None, text_option("DIR", "The model's folder. Default: in the workspace.")] = None,
    register: Annotated[str | None, text_option("NAME", "Its name in MLflow. Default: NAME-model.")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Spend privacy without asking.")] = False,
    again: Annotated[
        bool, typer.Option("--again", help="Pay for a new run on data that has spent privacy before.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the design and its cost only.")] = False,
    workspace: WorkspaceOption = None,
    as_json: AsJson = False,
) -> Mapping[str, Any]:
    """Go from sensitive text and a budget to a private model. It asks first. Repeat it to resume."""
    arguments = {key: value for key, value in locals().items() if value is not None and key != "as_json"}

    def call() -> Mapping[str, Any]:
        arguments.update(overrides=overrides_of(overrides), sweep_overrides=overrides_of(sweep_overrides))
        with narrating() as (watch, unshown):
            result = api.auto(**arguments, confirm=_ask, progress=watch)
        return result if as_json else {**result, "warnings": unshown(result["warnings"])}

    return run(call, _show_ending, as_json, narrates=True)


def _ask(design: AutoDesign) -> bool:
    question = f"\nSpend ε = {design['epsilon']:g} of these individuals' privacy? It cannot be taken back"
    return ask(question)


def _show_ending(result: Mapping[str, Any]) -> None:
    if result.get("dry_run"):
        console().print("This was a dry run. The texts are prepared, and no privacy was spent.", style="dim")
        return
    console().print("\nDone", style="bold")
    files = {
        "Model": "model",
        "Statement": "statement_text",
        "Report": "report",
        "Plan": "plan",
        "Law": "law",
    }
    show_rows(((label, result[key]) for label, key in files.items() if result[key]), 13)


def _show_design(design: AutoDesign) -> None:
    plan, run = design["plan"], design["train"]
    budget = f"ε = {design['epsilon']:g}, δ = {design['delta']:g}"
    rows = [
        ("Privacy", f"{budget}, for each of {design['individuals']:,} individuals"),
        ("Individuals", show_unit(design["unit"])),
        ("Sequences", f"up to {design['seq_len']:,} tokens, from the tokenizer {design['tokenizer']}"),
    ]
    if swept := design["sweep"]:
        cost = f"{swept['flops']:.2g} FLOPs, about {show_duration(swept['seconds'] or 0)}"
        models = ", ".join(row["model"] for row in swept["models"])
        rows += [
            ("Sweep", f"at most {swept['runs']:,} runs of {models}: {cost}"),
            ("", _grid(swept["design"])),
        ]
    setting = "{model}, batch {batch_size:,}, {steps:,} steps, {bands} band(s)".format(**plan)
    source = "by rules of thumb" if plan["loss"] is None else "by the law"
    rows.append(
        ("Private run", f"{setting}, {source}{'; the law may differ' if design['provisional'] else ''}")
    )
    if run["status"] == "finished":
        rows.append(("", "It is finished, and nothing more is spent."))
    else:
        where = f"{run['workers']} × {run['device']}, with {(run['memory_bytes'] or 0) / 1e9:,.1f} GB each"
        paid = run["status"] == "unfinished" and not design["provisional"]
        resumed = ", to be resumed at no new cost in ε" if paid else ""
        rows += [
            ("", f"{plan['flops']:.2g} FLOPs, about {show_duration(run['seconds'])} on {where}{resumed}"),
            (
                "Time in all",
                f"about {show_duration(design['seconds'])} of training, timed on made-up rows of full length",
            ),
        ]
    show_rows(rows)
    console().print("The ledger would then hold", style="bold")
    show_rows([("Runs", f"{len(run['ledger']['runs']):,}"), *ledger_rows(run["ledger"])])
    console().print("The sensitive text's counts are left out. `dp-sweeps prepare` shows them.", style="dim")


def _grid(spec: Row) -> str:
    ratios = ", ".join(map(show_power, spec["noise_batch_ratios"]))
    batches = ", ".join(f"{size:,}" for size in spec["batch_sizes"])
    return f"{spec['steps']:,} steps at batch {batches}; noise-batch ratios {ratios}"


_STAGES: dict[str, tuple[str, Callable[[Any], None]]] = {
    "prepare": ("Turning text into tokens", show_prepared),
    "design": ("The design and its cost", _show_design),
    "sweep": ("Sweeping on the public text, with Ray Tune", show_sweep),
    "fit": ("Fitting the law and registering it in MLflow", show_fit),
    "plan": ("Planning the private run", show_plan),
    "report": ("Writing the report", lambda result: console().print(f"Report: {result['report']}")),
    "train": ("Training privately on the sensitive text", show_trained),
}


@contextmanager
def narrating() -> Iterator[tuple[Callable[[AutoProgress], None], Callable[[list[str]], list[str]]]]:
    """A function that prints `auto`'s progress, and one that leaves out the warnings that it has printed."""
    shown: set[str] = set()

    def unshown(warnings: list[str]) -> list[str]:
        return [warning for warning in warnings if warning not in shown]

    def watch(progress: AutoProgress) -> None:
        title, show = _STAGES[progress["stage"]]
        if "update" in progress:
            watchers[progress["stage"]](progress["update"])
        elif "result" in progress:
            show(progress["result"])
            show_warnings({"warnings": unshown(progress["result"]["warnings"])})
            shown.update(progress["result"]["warnings"])
        else:
            console().print(f"\n{title}", style="bold cyan")

    with watching() as watch_sweep:
        watchers: dict[str, Callable[[Any], None]] = {"sweep": watch_sweep, "train": watcher(shown.add)}
        yield watch, unshown
