"""The columns of a synthetic table, and how its rows become a generator's text and come back from it.

A *cell* is one combination of a label and the kept columns' values. The generator is an ordinary model of
labelled text, whose labels are the cells' names. A chat is written out whole, so that it needs no prompt.
"""

import re
from functools import cached_property
from itertools import product
from typing import Any

from dp_sweeps.data.cells import Example, Row, as_label, class_numbers
from dp_sweeps.data.chats import Chat
from dp_sweeps.preparation.options import Options
from dp_sweeps.spec import Count, InputError, Settings, flag
from dp_sweeps.tasks.base import Task
from dp_sweeps.tasks.labelled import Labelled

MOST_CELLS = 10_000
_TURN = re.compile(r"^(System|User|Assistant):", re.MULTILINE)


class Table(Settings):
    """What the operator asked for. Nothing in it comes from the data."""

    count: Count
    content: dict[str, str]  # the columns of the text, or of the chat, by their option
    label_column: str | None
    values: dict[str, tuple[str, ...]]  # of the label's column, which comes first, and of each kept one
    judge: str  # the address of its encoder

    @property
    def labels(self) -> tuple[str, ...]:
        return self.values[self.label_column] if self.label_column else ()

    @cached_property
    def cells(self) -> list[tuple[str, ...]]:
        """The label changes slowest, so a cell's number is label × groups + group."""
        return list(product(*self.values.values()))

    @property
    def groups(self) -> int:
        """How many combinations the kept columns have."""
        return len(self.cells) // max(len(self.labels), 1)

    def name_of(self, cell: tuple[str, ...]) -> str:
        pairs = zip(self.values, cell, strict=True)
        parts = [value if name == self.label_column else f"{name}: {value}" for name, value in pairs]
        return ", ".join(parts) or "text"

    def record(self, text: str, cell: int, ended: bool) -> dict[str, Any] | None:
        """A row with the input's columns, or None if the generator's text has not the right form."""
        conditions = dict(zip(self.values, self.cells[cell], strict=True))
        if "text_column" in self.content:
            return {self.content["text_column"]: text} | conditions if ended and text else None
        before, *parts = _TURN.split(text)
        turns = [
            {"role": role.lower(), "content": content.strip()}
            for role, content in zip(parts[::2], parts[1::2], strict=True)
        ]
        turns = turns if ended else turns[:-1]  # A chat that was cut short still has its earlier turns.
        while turns and turns[-1]["role"] != "assistant":
            turns.pop()
        if before or len(turns) < 2 or not all(turn["content"] for turn in turns):
            return None
        if "messages_column" in self.content:
            return {self.content["messages_column"]: turns} | conditions
        prompt, completion = (self.content[f"{part}_column"] for part in ("prompt", "completion"))
        return {prompt: turns[-2]["content"], completion: turns[-1]["content"]} | conditions

    def preparing(self, options: Options) -> Options:
        """`options` name only the text's columns. The result also reads each row's cell, as its label."""
        labels = tuple(map(self.name_of, self.cells))
        fields: Any = dict(options) | {"labels": labels, "plain": options, "table": self}
        return _TableOptions.model_construct(**fields)


class _TableOptions(Options):
    plain: Options
    table: Table

    @property
    def task(self) -> Task:
        return _Rows(self.table, self.plain.task)

    @property
    def columns_to_read(self) -> dict[str, str | None]:
        label = self.table.label_column
        conditions = {"label_column" if name == label else f"keep {name}": name for name in self.table.values}
        return self.plain.columns_to_read | conditions


class _Rows(Labelled):
    """It keeps the `plain` task's text and unit, by which the ledger recognises the data."""

    def __init__(self, table: Table, plain: Task) -> None:
        self._table = table
        self._plain = plain
        self._numbers = {column: class_numbers(values) for column, values in table.values.items()}
        self.record_unit = plain.record_unit

    def read(self, row: Row) -> Example:
        width = len(self._table.content)
        example = self._plain.read(row._replace(cells=row.cells[:width]))
        if not example.text:
            return Example("")
        cell = []
        for (column, numbers), value in zip(self._numbers.items(), row.cells[width:], strict=True):
            if (number := numbers.get(as_label(value, numbers))) is None:
                option = flag("labels" if column == self._table.label_column else "keep")
                raise InputError(f"{row.place} has no value in {column!r} that {option} lists.")
            cell.append(self._table.values[column][number])
        content = example.content and _transcript(example.content)
        return Example(example.text, as_label(self._table.name_of(tuple(cell))), content)


def _transcript(chat: Chat) -> str:
    if any(message.fields or message.role == "tool" for message in chat.messages):
        raise TypeError("tool calls or a field of reasoning, which a synthetic chat cannot hold")
    return "\n".join(f"{message.role.title()}: {message.content.strip()}" for message in chat.messages)
