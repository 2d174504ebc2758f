"""The options that several commands share, and the parsing of their values."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.files import without_conflicts
from dp_sweeps.spec.numbers import parse_count, parse_number

BANDS_HELP = "Steps over which noise is made to cancel; above 1, the sampling is cyclic-poisson."
EPSILON_HELP = "The privacy budget, ε. Lower protects more, and costs loss; 1 to 8 is usual."
LAW_HELP = "A law's file, models:/NAME@ALIAS, or a shipped law: starter or banking77."
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout, and nothing else.")]


def text_option(metavar: str, help: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=help)


WorkspaceOption = Annotated[
    str | None,
    text_option(
        "DIR", "A folder or s3:// address for all runs. Default: $DP_SWEEPS_WORKSPACE, else ./workspace."
    ),
]
Device = Annotated[str, text_option("auto|cpu|cuda", "Where to run the model.")]
TextColumn = Annotated[str | None, text_option("NAME", "The text's column; a.b if nested. Default: text.")]
UserColumn = Annotated[
    str | None,
    text_option("NAME", "The author's column. All of one author's records are protected together."),
]
OneRecordEach = Annotated[
    bool,
    typer.Option("--one-record-each", help="Declare, in place of --user-column, that no one has several."),
]
AcceptDoubts = Annotated[
    bool, typer.Option("--accept-doubts", help="Declare that ids and rows which look wrong are right.")
]
PublicTokenizer = Annotated[
    bool,
    typer.Option("--public-tokenizer", help="Declare that a tokenizer of your own saw public text alone."),
]
MessagesColumn = Annotated[
    str | None, text_option("NAME", "A column of chats: lists of messages with a role and content.")
]
PromptColumn = Annotated[
    str | None, text_option("NAME", "A column of prompts, which bear no loss: strings or messages.")
]
CompletionColumn = Annotated[str | None, text_option("NAME", "The column of their completions.")]
LabelColumn = Annotated[str | None, text_option("NAME", "The column of each text's class.")]
LabelsOption = Annotated[
    str | None, text_option("A,B,…|FILE", "All the classes, or a file with one on each line.")
]
PackOption = Annotated[
    bool, typer.Option("--pack", help="Fill each sequence with several records of one individual.")
]
FileFormat = Annotated[
    str | None, text_option("text|jsonl|csv|parquet|arrow", "Default: by each file's ending.")
]
SetOption = Annotated[
    list[str] | None,
    text_option("KEY=VALUE", "Replace a setting, as in steps=10k or execution.workers=2.", "--set"),
]


def overrides_of(typed: list[str] | None) -> dict[str, str]:
    if bare := [setting for setting in typed or () if "=" not in setting]:
        raise InputError(f"--set takes KEY=VALUE, not {bare[0]!r}.")
    return without_conflicts(setting.partition("=")[::2] for setting in typed or ())


def number_option(help: str, *flags: str) -> Any:
    """An option that takes 0.5, 1e7, 10M or 2^-15."""
    return typer.Option(*flags, parser=_parser(parse_number), metavar="NUMBER", help=help)


def count_option(help: str, *flags: str) -> Any:
    """An option that takes a whole number, also as 1e7, 10M or 2^15."""
    return typer.Option(*flags, parser=_parser(parse_count), metavar="COUNT", help=help)


def _parser(parse: Callable[[str], float]) -> Callable[[str], float]:
    def parser(text: str) -> float:
        try:
            return parse(text)
        except InputError as error:
            raise typer.BadParameter(str(error)) from None

    return parser


MODEL_HELP = "A size (BertTiny, 2x96), a Hugging Face name or folder, or a spec's {pretrained: …}."
LoraOption = Annotated[int | None, count_option("Train an adapter of this rank on the pretrained model.")]
FreezeOption = Annotated[str | None, text_option("PARTS", "Of the pretrained model: embeddings,blocks.0-3.")]
VariantOption = Annotated[
    str | None, text_option("bert|rotary|decoder", "Of a size such as 2x96. Default: decoder.")
]
