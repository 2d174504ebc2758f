"""The options of `prepare`, and which of them go together."""

from itertools import combinations
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from dp_sweeps.data.inputs import FormatName
from dp_sweeps.data.manifest import Kind
from dp_sweeps.data.readers import Reading
from dp_sweeps.preparation.vocabulary import MAX_VOCAB_SIZE, MIN_VOCAB_SIZE
from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.settings import AnyCase, Count, Settings
from dp_sweeps.store.text import column_key

Name = Annotated[str, Field(pattern=r"\S")]


class Options(Settings):
    name: Annotated[Name, Field(max_length=200)]
    public: Annotated[bool, Field(strict=True)]
    text_column: Name | None
    user_column: Name | None
    one_record_each: Annotated[bool, Field(strict=True)]
    accept_doubts: Annotated[bool, Field(strict=True)]
    public_tokenizer: Annotated[bool, Field(strict=True)]
    messages_column: Name | None
    prompt_column: Name | None
    completion_column: Name | None
    label_column: Name | None
    labels: tuple[str, ...]
    pack: Annotated[bool, Field(strict=True)]
    seq_len: Annotated[Count, Field(ge=3, le=2**20)]
    tokenizer: Name | None
    vocab_size: Annotated[Count, Field(ge=MIN_VOCAB_SIZE, le=MAX_VOCAB_SIZE)] | None
    max_tokens: Count | None
    record: Annotated[Literal["line", "paragraph", "file"], AnyCase]
    format: FormatName | None

    @property
    def kind(self) -> Kind:
        if self.messages_column or self.prompt_column:
            return "chat"
        return "labelled" if self.label_column else "text"

    def reading(self, warnings: list[str]) -> Reading:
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
                "Sensitive text needs --tokenizer, because a vocabulary learned from it would reveal its "
                "words. Give the folder of the public dataset that you swept on, or a Hugging Face name."
            )
        if not self.public and self.max_tokens:
            raise InputError(
                "--max-tokens is for public text: one person's words would decide who else is left out."
            )
        if self.user_column and self.one_record_each:
            raise InputError("Give --user-column or --one-record-each, but not both.")
        if self.tokenizer and self.vocab_size:
            raise InputError("Give --tokenizer, or --vocab-size to train one, but not both.")
        return self

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        if bool(self.prompt_column) != bool(self.completion_column):
            raise InputError("Give --prompt-column and --completion-column together.")
        if (
            sum(map(bool, (self.text_column or self.label_column, self.messages_column, self.prompt_column)))
            > 1
        ):
            raise InputError(
                "A record is a text (--text-column, --label-column), a chat (--messages-column), or a prompt "
                "and its completion (--prompt-column, --completion-column). Give the columns of just one."
            )
        if self.label_column and not self.labels:
            raise InputError(
                "--label-column needs --labels A,B,… or a file of labels. The set is never read from the "
                "data, because a rare label would reveal whoever has it."
            )
        if self.labels and not self.label_column:
            raise InputError("--labels needs --label-column, which says where each record's label is.")
        if self.labels and self.pack:
            raise InputError(
                "--pack cannot join labelled records, since a sequence has one label. Leave it out."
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
