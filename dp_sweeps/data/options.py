"""The options that say how to read text, and which of them go together."""

from itertools import combinations
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PlainValidator, model_validator

from dp_sweeps.options import Form, Name, Switch, option, path_or_result
from dp_sweeps.spec.errors import InputError, flag
from dp_sweeps.spec.settings import AnyCase, Count, Settings
from dp_sweeps.spec.shape import Kind

if TYPE_CHECKING:
    from dp_sweeps.data.readers import Reading

MIN_VOCAB_SIZE = 128
MAX_VOCAB_SIZE = 1_000_000


def _labels(given: Any) -> tuple[str, ...]:
    from dp_sweeps.data.cells import read_labels  # It brings pyarrow, which most commands do without.

    return read_labels(given)


FormatName = Annotated[Literal["text", "jsonl", "csv", "parquet", "arrow"], AnyCase]
Labels = Annotated[
    tuple[str, ...], PlainValidator(_labels), Form("StrPath | Sequence[str | int]", "A,B,…|FILE")
]
TokenizerName = Annotated[
    str, PlainValidator(path_or_result(prepare="path", train="model")), Form("Data | TrainResult", "NAME")
]


class FileFormat(Settings):
    format: FormatName | None = option("The format of the files. Default: by each file's ending.", None)


class Columns(FileFormat):
    """Where a record's parts are, in a table or in JSON."""

    heading: ClassVar[str] = "Columns"

    text_column: Name | None = option("The text's column; a.b if nested. Default: text.", None)
    messages_column: Name | None = option(
        "A column of chats: lists of messages with a role and content.", None
    )
    prompt_column: Name | None = option("A column of prompts, which bear no loss: strings or messages.", None)
    completion_column: Name | None = option("The column of their completions.", None)
    label_column: Name | None = option("The column of each text's class.", None)

    @model_validator(mode="after")
    def _is_one_kind_of_record(self) -> Self:
        pair = f"{flag('prompt_column')} and {flag('completion_column')}"
        if bool(self.prompt_column) != bool(self.completion_column):
            raise InputError(f"Give {pair} together.")
        kinds = [self.text_column or self.label_column, self.messages_column, self.prompt_column]
        if sum(map(bool, kinds)) > 1:
            raise InputError(
                f"A record is a text ({flag('text_column')}, {flag('label_column')}), a chat "
                f"({flag('messages_column')}), or a prompt and its completion ({pair}). Give the columns of "
                "just one."
            )
        return self


class Vouched(Settings):
    """What the operator may declare both when text is prepared and when it is trained on."""

    heading: ClassVar[str] = "Declarations, which the privacy statement records"

    one_record_each: Switch = option("No one has several records. Use it where there is no author.", False)
    public_tokenizer: Switch = option("A tokenizer of your own was learned from public text alone.", False)


class TextOptions(Columns, Vouched):
    """What `prepare` and `auto` both take."""

    user_column: Name | None = option(
        "The author's column. An author's records are protected together.", None
    )
    accept_doubts: Switch = option("Declare that ids and rows which look wrong are right.", False)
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
        "Its name in the ledger. Default: the folder's.", ""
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

    @property
    def kind(self) -> Kind:
        if self.messages_column or self.prompt_column:
            return "chat"
        return "labelled" if self.label_column else "text"

    def reading(self, warnings: list[str]) -> "Reading":
        from dp_sweeps.data.readers import Reading

        chat_option = "--messages-column" if self.messages_column else "--prompt-column"
        return Reading(
            self.public,
            self.text_column or self.messages_column or self.prompt_column,
            self.user_column,
            self.record,
            warnings,
            text_option=chat_option if self.kind == "chat" else "--text-column",
            other_column=self.label_column or self.completion_column,
            other_option="--label-column" if self.label_column else "--completion-column",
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

        if self.label_column and not self.labels:
            raise InputError(
                f"{flag('label_column')} needs {flag('labels')} A,B,… or a file of labels. The set is never "
                "read from the data, because a rare label would reveal whoever has it."
            )
        if self.labels and not self.label_column:
            raise InputError(
                f"{flag('labels')} needs {flag('label_column')}, which says where each record's label is."
            )
        if self.labels and self.pack:
            raise InputError(
                f"{flag('pack')} cannot join labelled records, since a sequence has one label. Leave it out."
            )
        reading = self.reading([])
        named = {
            reading.user_option: reading.user_column,
            reading.other_option: reading.other_column,
            reading.text_option: reading.columns[0],
        }
        for one, other in combinations(filter(named.get, named), 2):
            if column_key(str(named[one])) == column_key(str(named[other])):
                raise InputError(f"{one} and {other} name the same column.")
        return self
