"""Read the prompts and label shares that steer generation, and encode prompts as training did."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from dp_sweeps.data.cells import Example, InputFile, Row, as_label
from dp_sweeps.data.chats import Chat, Message, from_pair
from dp_sweeps.data.readers import NoColumn, Reading, read_rows
from dp_sweeps.data.sketch import Sketch, Sketcher
from dp_sweeps.data.split import ModelFraming
from dp_sweeps.data.tokenizer import TextTokenizer
from dp_sweeps.spec.errors import InputError, flag, suggestion
from dp_sweeps.spec.numbers import Number, parse_number
from dp_sweeps.tasks import task_of
from dp_sweeps.tasks.chat import ChatEncoder

_USUAL_COLUMNS = ("prompt", "messages", "text")
_ANY_REPLY = Message("assistant", "A", learned=True)
_UNCUT = 2**31


class Prompt(NamedTuple):
    chat: Chat  # the turns before the reply; a plain prompt is one turn of the user's
    ids: list[int]  # for a chat, the model's whole input; for plain text, only the text's own tokens

    @property
    def text(self) -> str:
        return self.chat.messages[-1].content


def read_prompts(
    files: Sequence[InputFile], column: str | None, warnings: list[str]
) -> tuple[list[Chat], Sketch]:
    """Read prompts that are strings or lists of messages. Replies at the end of a list are dropped.

    Also return a sketch of the prompts, with which to detect text that comes from sensitive data.
    """
    prompts = []
    for file in files:
        for chat in _chats(file, column, warnings):
            messages = list(chat.messages)
            while messages and messages[-1].role == "assistant":
                messages.pop()
            if any(message.content.strip() for message in messages):
                prompts.append(chat._replace(messages=tuple(messages)))
    if not prompts:
        raise InputError(f"{flag('prompts')} holds no prompt.", field="prompts")
    sketcher = Sketcher()
    sketcher.add(["\n".join(message.content for message in chat.messages) for chat in prompts])
    return prompts, sketcher.sketch()


def _chats(file: InputFile, column: str | None, warnings: list[str]) -> list[Chat]:
    if file.format == "text" and column:
        raise InputError(f"{file.path} is plain text, so it has no column {column!r}.")

    def prompt_in(row: Row) -> Example:
        (cell,) = row.cells
        chat = from_pair(cell.strip() if file.format == "text" else cell, None, row.place)
        return Example(chat.text, content=chat)

    def read(name: str) -> list[Chat]:
        option = "text_column" if file.format == "text" else "prompt_column"
        reading = Reading(True, {option: name}, warnings=warnings)
        return [example.content for _, example, _ in read_rows(file, reading, prompt_in)]

    for name in () if column else _USUAL_COLUMNS:
        with suppress(NoColumn):
            return read(name)
    return read(column or _USUAL_COLUMNS[0])


def encoded(chats: list[Chat], framing: ModelFraming, tokenizer: TextTokenizer) -> list[Prompt]:
    """Tokenize the prompts. A chat gets the tokens that would precede a reply in training."""
    listed = next((chat for chat in chats if chat.templated), None)
    if listed and not framing.templated:
        raise InputError(
            f"{listed.place} has a list of messages, and this model learned no chats. Give text."
        )
    if task_of(framing).prompted:
        answered = [chat._replace(messages=(*chat.messages, _ANY_REPLY)) for chat in chats]
        tokens, lengths, _ = ChatEncoder(tokenizer, _UNCUT, framing.templated).encode(answered)
        rows = [row[: (row < 0).argmax()] for row in np.split(tokens, np.cumsum(lengths)[:-1])]
    else:
        tokens, lengths = tokenizer.encode([chat.messages[-1].content.strip() for chat in chats])
        rows = np.split(tokens, np.cumsum(lengths)[:-1])
    return [Prompt(chat, row.tolist()) for chat, row in zip(chats, rows, strict=True)]


def shares_of(given: str | Mapping[str, Number] | None, labels: Sequence[str]) -> dict[int, float]:
    """The shares above 0, by label index. They are equal by default, since the data's own are secret."""
    if given is None:
        return dict.fromkeys(range(len(labels) or 1), 1.0)
    if not labels:
        raise _bad_shares("is for a model that was trained on labelled text. This one was not.")
    numbers = {as_label(label): number for number, label in enumerate(labels)}
    shares: dict[int, float] = {}
    for label, share in given.items() if isinstance(given, Mapping) else _pairs(given):
        number = numbers.get(as_label(label))
        if number is None:
            hint = suggestion(str(label), labels) or f" It has: {', '.join(labels[:20])}."
            raise _bad_shares(f"names {label!r}, which is not a label of this model.{hint}")
        if number in shares:
            raise _bad_shares(f"names {label!r} twice.")
        shares[number] = parse_number(share)
    if min(shares.values(), default=0) < 0 or not any(shares.values()):
        raise _bad_shares("needs a share above 0, and none below.")
    return {number: share for number, share in sorted(shares.items()) if share}


def _bad_shares(problem: str) -> InputError:
    return InputError(f"{flag('label_shares')} {problem}", field="label_shares")


def _pairs(typed: str) -> list[tuple[str, str]]:
    parts = [part.rpartition("=") for part in typed.split(",") if part.strip()]
    if bare := [share for _, equals, share in parts if not equals]:
        raise _bad_shares(f"takes LABEL=SHARE with commas between, not {bare[0]!r}.")
    return [(label.strip(), share) for label, _, share in parts]


def in_turn(shares: Mapping[int, float]) -> Iterator[tuple[int, int]]:
    """Yield labels without end, each with the number of times that it has already been yielded.

    The order is that of Sainte-Laguë's method, so the shares are close to right wherever the caller stops.
    """
    turns = sorted((1 / share, label, 0) for label, share in shares.items())
    while True:
        _, label, before = turns[0]
        yield label, before
        heapq.heapreplace(turns, ((2 * before + 3) / shares[label], label, before + 1))
