"""The options of `auto` for synthetic data, and the table that they describe."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import PlainValidator

from dp_sweeps.options import Form, ModelPath, option
from dp_sweeps.spec import Count, InputError, Settings, flag

if TYPE_CHECKING:
    from dp_sweeps.commands.auto import AutoCommand
    from dp_sweeps.synthesis.table import Table

_MOST_RECORDS = 1_000_000
_MOST_NAMED = 100  # columns


def _kept(given: Any) -> dict[str, tuple[str, ...]]:
    """Python gives a dict, and the command line a list of COLUMN=A,B,…."""
    from dp_sweeps.data.inputs import read_labels  # It brings pyarrow, which most commands do without.

    typed = [given] if isinstance(given, str) else given
    pairs = given.items() if isinstance(given, Mapping) else [each.partition("=")[::2] for each in typed]
    kept = {}
    for column, values in pairs:
        if not (column.strip() and values) or column.strip() in kept:
            raise InputError("give each column once, with all its values, as in channel=web,phone.")
        try:
            kept[column.strip()] = read_labels(values)
        except InputError as error:
            raise InputError(f"{column!r} {error}") from None
    return kept


Kept = Annotated[
    dict[str, tuple[str, ...]],
    PlainValidator(_kept),
    Form("Mapping[str, StrPath | Sequence[str | int]]", "COLUMN=A,B,…", True),
]


class SyntheticOptions(Settings):
    heading: ClassVar[str] = "Synthetic data"

    synthetic: Count | None = option(
        "Write this many new records. The output is then a .csv, .jsonl or .parquet file.", None
    )
    keep: Kept = option("A column for the new records, with all its values. Repeat it for several.", {})
    judge: ModelPath | None = option("The encoder that chooses the records. Default: all-MiniLM-L6-v2.", None)


def table_of(asked: "AutoCommand") -> "Table | None":
    from dp_sweeps.learners.head import ENCODER
    from dp_sweeps.preparation.options import Options
    from dp_sweeps.store.text import column_key
    from dp_sweeps.synthesis.table import MOST_CELLS, Table

    if not asked.synthetic:
        if asked.keep or asked.judge:
            raise InputError(f"{flag('keep')} and {flag('judge')} need {flag('synthetic')}.")
        return None
    if asked.synthetic > _MOST_RECORDS:
        raise InputError(f"{flag('synthetic')} can be at most {_MOST_RECORDS:,}.")
    if asked.pack or asked.task.name not in ("text", "chat", "labelled"):
        raise InputError(f"{flag('synthetic')} takes text with at most one label, or chats, and no packing.")
    options = Options.checked(asked.given(Options) | {"public": True, "tokenizer": None}, "auto")
    content = {name: column or "text" for name, column in options.columns_to_read.items()}
    label_column = content.pop("label_column", None)
    columns = [*content.values(), label_column, asked.user_column, *asked.keep]
    keys = [column_key(column) for column in columns if column]
    if len(set(keys)) < len(keys):
        raise InputError(f"{flag('keep')} names a column that is in use already. Name each one once.")
    values = ({label_column: asked.labels} if label_column else {}) | asked.keep
    if math.prod(map(len, values.values())) > MOST_CELLS:
        raise InputError(f"The labels and kept columns have over {MOST_CELLS:,} combinations. Keep fewer.")
    return Table(
        count=asked.synthetic,
        content=content,
        label_column=label_column,
        values=values,
        judge=asked.judge or ENCODER,
    )


def left_out(asked: "AutoCommand", table: "Table") -> list[str]:
    """A warning that names the other columns. A JSON key can be data, so a job's log does not get them."""
    from dp_sweeps.store.text import column_key
    from dp_sweeps.store.workspace import in_a_job

    kept = {column_key(name) for name in (*table.content.values(), *table.values)}
    others = sorted(asked.columns_in(asked.sensitive, table.content) - kept - {""})
    names = "all the other columns" if in_a_job() else ", ".join(map(repr, others[:_MOST_NAMED]))
    warning = (
        f"These columns are left out of the new records: {names}. {flag('keep')} adds any but the author's."
    )
    return [warning] if others else []
