"""The options that say how to read text, and which of them go together."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import combinations
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PlainValidator, ValidationInfo, create_model, model_validator

from dp_sweeps.data.cells import Example
from dp_sweeps.options import Form, Name, Switch, dataset_path, option, path_or_result
from dp_sweeps.spec import AnyCase, Count, InputError, Settings, flag
from dp_sweeps.store.files import StrPath
from dp_sweeps.tasks import COLUMN_OPTIONS, SWITCH_OPTIONS, TASKS, task_with
from dp_sweeps.tasks.base import Task

MIN_VOCAB_SIZE = 128
MAX_VOCAB_SIZE = 1_000_000


def _labels(given: Any, info: ValidationInfo) -> tuple[str, ...]:
    from dp_sweeps.data.inputs import read_labels  # It brings pyarrow, which most commands do without.

    return read_labels(given, info.data.get("label_column"))


def _inputs(given: Any) -> tuple[str, ...]:
    from dp_sweeps.data.inputs import as_inputs

    return tuple(map(dataset_path, as_inputs(given)))


FormatName = Annotated[Literal["text", "jsonl", "csv", "parquet", "arrow", "excel"], AnyCase]
Inputs = Annotated[tuple[str, ...], PlainValidator(_inputs), Form("Data | Iterable[Any]", "INPUT", True)]
Labels = Annotated[
    tuple[str, ...], PlainValidator(_labels), Form("StrPath | Sequence[str | int]", "A,B,…|FILE")
]
TokenizerName = Annotated[
    str, PlainValidator(path_or_result(prepare="path", train="model")), Form("Data | TrainResult", "NAME")
]


class FileFormat(Settings):
    format: FormatName | None = option("The format of the files. Default: by each file's ending.", None)
    encoding: Name | None = option(
        "The encoding of text files, such as cp1252 or utf-16. Default: utf-8.", None
    )


if TYPE_CHECKING:
    _TaskColumns = FileFormat  # A type checker cannot follow a class that is made at run time.
else:
    _TaskColumns = create_model(
        "TaskColumns",
        __base__=FileFormat,
        heading=(ClassVar[str], "Columns"),
        **{name: (Name | None, option(help, None)) for name, help in COLUMN_OPTIONS.items()},
        **{name: (Switch, option(help, False)) for name, help in SWITCH_OPTIONS.items()},
    )


class Columns(_TaskColumns):
    """Where a record's parts are, in a table or in JSON. Each task declares its own columns."""

    heading: ClassVar[str] = "Columns"

    text_column: Name | None = option(
        "The text's column; a.b if nested. Default: text, or else prompt and completion.", None
    )

    @property
    def given_columns(self) -> dict[str, str]:
        """The columns that the user named, by option."""
        return {name: getattr(self, name) for name in ("text_column", *COLUMN_OPTIONS) if getattr(self, name)}

    @property
    def task(self) -> Task:
        return task_with(dict(self))

    @property
    def columns_to_read(self) -> dict[str, str | None]:
        return {name: getattr(self, name) for name in self.task.reads(self.given_columns)}

    def columns_in(self, inputs: Sequence[StrPath], columns: Mapping[str, str | None]) -> set[str]:
        """The columns of the first file, whose header is the line that has `columns`."""
        from dp_sweeps.data.inputs import find_files
        from dp_sweeps.data.readers import Reading, read_rows

        reading = Reading(True, columns)
        # The input may be a prepared dataset. A real fault comes again when it is read.
        with suppress(InputError):
            file = find_files(inputs, self.format, [], encoding=self.encoding)[0]
            next(read_rows(file, reading, lambda row: Example("")), None)
        return reading.present

    def for_inputs(self, inputs: Sequence[StrPath]) -> Self:
        """If no column is named, and the first file has no `text`, take its `prompt` and `completion`."""
        pair = {"prompt_column": "prompt", "completion_column": "completion"}
        present = set() if self.given_columns else self.columns_in(inputs, pair)
        return self.changed(**pair) if present >= set(pair.values()) and "text" not in present else self

    @model_validator(mode="after")
    def _names_the_columns_of_one_task(self) -> Self:
        read = self.columns_to_read.keys()
        needed = [name for name in read if name != "text_column"]
        if not set(needed) <= self.given_columns.keys() <= read:
            columns = " and ".join(map(flag, read))
            raise InputError(f"Give all the columns of just one kind of record together, such as {columns}.")
        return self


class Vouched(Settings):
    """What the operator may declare both when text is prepared and when it is trained on."""

    heading: ClassVar[str] = "Declarations, which the privacy statement records"

    one_record_each: Switch = option("No one has several records. Use it where there is no author.", False)
    public_tokenizer: Switch = option("A tokenizer of your own was learned from public text alone.", False)


class Owners(Vouched):
    """Who wrote each record."""

    user_column: Name | None = option(
        "The author's column. An author's records are protected together.", None
    )
    accept_doubts: Switch = option("Declare that ids and rows which look wrong are right.", False)


class TextOptions(Columns, Owners):
    """What `prepare` and `auto` both take."""

    labels: Labels = option("All the classes, or a file with one on each line.", ())
    pack: Switch = option("Fill each sequence with several records of one individual.", False)
    record: Annotated[Literal["line", "paragraph", "file"], AnyCase] = option(
        "What one record of plain text is.", "line"
    )
    max_tokens: Count | None = option("Stop reading public text after this many tokens.", None)


class Options(TextOptions):
    """How one dataset is prepared."""

    public: Switch = option(
        "Public text needs no protection, and is for sweeps. Sensitive text is for private training.",
        flag="--public/--sensitive",
    )
    name: Annotated[Name, Field(max_length=200)] = option(
        "The data's name in the ledger. Default: the folder's.", ""
    )
    seq_len: Annotated[Count, Field(ge=3, le=2**20)] = option(
        "Tokens in a sequence, with [CLS] and [SEP].", 512
    )
    tokenizer: TokenizerName | None = option(
        "A Hugging Face name or folder, or a prepared dataset. Default: train one on public text.", None
    )
    vocab_size: Annotated[Count, Field(ge=MIN_VOCAB_SIZE, le=MAX_VOCAB_SIZE)] | None = option(
        "The vocabulary size of the tokenizer that is trained. Default: 30522.", None
    )

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if not self.public and not self.tokenizer:
            raise InputError(
                f"Sensitive text needs {flag('tokenizer')}, because a vocabulary learned from it would "
                "reveal its words. Give the folder of the public dataset that you swept on, or a Hugging "
                "Face name."
            )
        if not self.public and self.max_tokens:
            raise InputError(
                f"{flag('max_tokens')} is for public text: one person's words would decide who else is left "
                "out."
            )
        if self.user_column and self.one_record_each:
            raise InputError(f"Give {flag('user_column')} or {flag('one_record_each', True)}, but not both.")
        if self.tokenizer and self.vocab_size:
            raise InputError(f"Give {flag('tokenizer')}, or {flag('vocab_size')} to train one, but not both.")
        return self

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        from dp_sweeps.store.text import column_key

        task = self.task
        if task.takes_labels and not self.labels:
            raise InputError(
                f"{flag(next(iter(task.columns)))} needs {flag('labels')} A,B,… or a file of labels. The set "
                "is never read from the data, because a rare label would reveal whoever has it."
            )
        if self.labels and not task.takes_labels:
            columns = sorted({flag(next(iter(each.columns))) for each in TASKS.values() if each.takes_labels})
            raise InputError(
                f"{flag('labels')} needs {' or '.join(columns)}, which says where each record's label is."
            )
        if self.pack and not task.packs:
            raise InputError(
                f"{flag('pack')} cannot join {task.title}, since each record needs a sequence of its "
                "own. Leave it out."
            )
        named = {name: column or "text" for name, column in self.columns_to_read.items()}
        if self.user_column:
            named = {"user_column": self.user_column} | named
        for one, other in combinations(named, 2):
            if column_key(named[one]) == column_key(named[other]):
                raise InputError(f"{flag(one)} and {flag(other)} name the same column.")
        return self
