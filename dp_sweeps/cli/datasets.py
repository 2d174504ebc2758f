"""The `prepare` command."""

from typing import Annotated, Any

import typer

from dp_sweeps import api
from dp_sweeps.api.results import PrepareResult
from dp_sweeps.cli.common import console, run, show_rows
from dp_sweeps.cli.options import (
    AcceptDoubts,
    AsJson,
    CompletionColumn,
    FileFormat,
    LabelColumn,
    LabelsOption,
    MessagesColumn,
    OneRecordEach,
    PackOption,
    PromptColumn,
    PublicTokenizer,
    TextColumn,
    UserColumn,
    count_option,
    text_option,
)
from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.numbers import show_count


def prepare(
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...",
            help="Files, folders or globs: .txt, .jsonl, .json, .csv, .tsv, .parquet, .arrow.",
        ),
    ],
    out: Annotated[str, text_option("DIR", "The dataset's folder.")],
    public: Annotated[
        bool, typer.Option("--public", help="The text needs no protection: for sweeps.")
    ] = False,
    sensitive: Annotated[
        bool, typer.Option("--sensitive", help="The text must be protected: for private training.")
    ] = False,
    name: Annotated[
        str | None, text_option("NAME", "Its name in the ledger. Default: the folder's.", "--name")
    ] = None,
    text_column: TextColumn = None,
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
    seq_len: Annotated[int, count_option("Tokens in a sequence, with [CLS] and [SEP].")] = 512,
    tokenizer: Annotated[
        str | None,
        text_option(
            "NAME", "A Hugging Face name or folder, or a prepared dataset. Default: train one on public text."
        ),
    ] = None,
    vocab_size: Annotated[
        int | None, count_option("Size of the vocabulary to train. Default: 30522.")
    ] = None,
    max_tokens: Annotated[int | None, count_option("Stop reading public text after this many.")] = None,
    record: Annotated[str, text_option("line|paragraph|file", "What one record of plain text is.")] = "line",
    format: FileFormat = None,
    as_json: AsJson = False,
) -> PrepareResult:
    """Turn text, chats or labelled text into a dataset of token sequences."""
    return run(_prepare, show_prepared, **locals())


def _prepare(public: bool, sensitive: bool, **options: Any) -> PrepareResult:
    if public == sensitive:
        raise InputError(
            "Give exactly one of --public (stand-in text, for sweeps) and --sensitive (text to protect)."
        )
    with console(stderr=True).status("Reading the text") as status:
        return api.prepare(
            **options,
            public=public,
            progress=lambda count: status.update(f"{show_count(count)} tokens written"),
        )


def show_unit(unit: str) -> str:
    kind, _, detail = unit.partition(":")
    return f"values of {detail!r}" if kind == "column" else f"one for each {detail or kind}"


def show_prepared(result: PrepareResult) -> None:
    if result["records"] is None:
        console().print(f"Prepared the text of {result['individuals']:,} individuals in {result['path']}")
        return
    held_out = f", {result['eval_sequences']:,} of them for evaluation" if result["eval_sequences"] else ""
    learned = result["loss_tokens"]
    rows = {
        "Records": f"{result['records']:,}",
        "Individuals": f"{result['individuals']:,} ({show_unit(result['unit'])})",
        "Sequences": f"{result['sequences']:,} of up to {result['seq_len']:,} tokens{held_out}",
        "Tokens": f"{result['tokens']:,}"
        + (f", of which {learned:,} bear loss" if learned < result["tokens"] else ""),
        "Tokenizer": f"{result['tokenizer']} (vocabulary of {result['vocab_size']:,})",
    }
    if result["public"]:
        rows["Unigram loss"] = f"{result['unigram_loss']:.3f} (a model that uses context should get below it)"
    rows["Fingerprint"] = result["fingerprint"]
    out = console()
    out.print(
        f"Prepared {'public' if result['public'] else 'sensitive'} text in {result['path']}", style="bold"
    )
    show_rows(rows.items(), 14)
    if not result["public"]:
        out.print(
            "Keep the fingerprint and the counts to yourself: only the number of individuals is public."
        )
