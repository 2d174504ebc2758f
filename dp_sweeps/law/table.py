"""Reading curves: our table or the paper's `results.csv`, as Parquet or as a spreadsheet saved it."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import get_args

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from dp_sweeps.law.numerics import Floats
from dp_sweeps.spec import InputError, parse_number
from dp_sweeps.spec.run import PAPER_OPTIMIZER, OptimizerName, OptimizerSpec
from dp_sweeps.spec.shape import BERT_SEQ_LEN, shape_named
from dp_sweeps.store.curves import REQUIRED_COLUMNS, Provenance, read_provenance, size_keys
from dp_sweeps.store.files import Location, opened
from dp_sweeps.store.text import column_key, read_table

MAX_ROWS = 20_000_000
_PAPER_NAMES = {"iterations": "step", "cross_entropy": "loss"}
_PAPER_DEFAULTS = {"seq_len": BERT_SEQ_LEN, "batch_size": 1024}
_PAPER_WARMUP_STEPS = 1000
_TEXT = ("model", "seed", "status", "device", "optimizer")
_COUNTS = ("params", "seq_len", "batch_size", "step", "bands")
_MAY_BE_EMPTY = ("loss", "eval_loss", "clip_norm", "examples_per_s", "devices", "averaging_gain")
_NUMBERS = (*_COUNTS, "learning_rate", "noise_batch_ratio", *_MAY_BE_EMPTY)
_NO_VALUE = re.compile(r"|-|n/?a|[+-]?(nan|inf|infinity)|null|none|#[a-z/0]+[!?]?", re.IGNORECASE)
_CHUNK_ROWS = 20_000
_LAYOUTS = (
    f"Curves need the columns {', '.join(REQUIRED_COLUMNS)}; or, in the paper's layout, "
    "Model, Learning Rate, Iterations, Noise Batch Ratio and Cross Entropy."
)


@dataclass(frozen=True)
class Curves:
    """The long table of curves, with every required column, and what is known about it.

    Pretrained models can share a parameter count, so for them `params` holds `size_keys`, which tell them
    apart. If the optimizer averaged the weights, `loss` is the loss of that average.
    """

    name: str
    table: pd.DataFrame
    provenance: Provenance | None = None
    warmup_steps: int | None = None

    @property
    def pretrained(self) -> bool:
        return bool(self.provenance and any(shape.pretrained for shape in self.provenance.shapes.values()))

    def kinship(self, model: str) -> object:
        """What the sizes of one pretrained family share: their architecture, and how they are tuned."""
        shape = self.provenance.shapes.get(model) if self.provenance else None
        start = shape and shape.pretrained
        return (start.architecture, start.lora, start.frozen) if start else model

    def layers_of(self, model: str) -> int | None:
        """The depth of a model that is trained from scratch, if its shape or its name gives it."""
        shape = self.provenance.shapes.get(model) if self.provenance else None
        if shape is None:
            with suppress(InputError):
                shape = shape_named(re.sub(r"^(bert|decoder|encoder)-(?=\d)", "", model))
        return shape.layers if shape and not shape.pretrained else None

    def optimizer_of(self, label: str) -> OptimizerSpec | None:
        """The optimizer that a cell of the column `optimizer` names, or `None` if it is unknown."""
        if self.provenance and label in self.provenance.optimizers:
            return self.provenance.optimizers[label]
        name = label.lower() or PAPER_OPTIMIZER.name
        return OptimizerSpec.model_validate(name) if name in get_args(OptimizerName) else None

    @property
    def loss_slack(self) -> float:
        return self.provenance.measured_on.loss_slack if self.provenance else 0.0


def read_curves(path: Location) -> Curves:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{path} is a workbook. Save the sheet of curves as CSV.")
    if path.suffix.lower() not in (".parquet", ".pq"):
        return curves_from(_read_csv(path), str(path), path.name.split(".")[0])
    try:
        with opened(path) as file:
            _check_size(pq.read_metadata(file).num_rows, path)
            names = [name for name in pq.read_schema(file).names if _is_known(column_key(name))]
            text = [name for name in names if column_key(name) in _TEXT]
            table = pq.read_table(file, columns=names, read_dictionary=text).to_pandas()
        provenance = read_provenance(path)
    except pa.ArrowException as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None
    table.index = pd.RangeIndex(1, len(table) + 1, name="row")
    return curves_from(table.rename(columns=column_key), str(path), path.stem, provenance)


def curves_from(table: pd.DataFrame, source: str, name: str, provenance: Provenance | None = None) -> Curves:
    """Check a table and complete it. `source` and the table's index name the place of any fault."""
    from_paper = "cross_entropy" in table and "params" not in table
    table = table.rename(columns={old: new for old, new in _PAPER_NAMES.items() if new not in table})
    if table.empty:
        raise InputError(f"{source} has no rows of curves.")
    if twice := sorted(set(table.columns[table.columns.duplicated()])):
        raise InputError(f"{source} has two columns named {twice[0]}.")
    defaults = (_PAPER_DEFAULTS if from_paper else {}) | {"seed": 0, "bands": 1}
    table = table.assign(**{key: value for key, value in defaults.items() if key not in table})
    if from_paper and "model" in table:
        table["params"] = _parse_cells(table["model"], lambda model: shape_named(model).params, source)
    if missing := [column for column in REQUIRED_COLUMNS if column not in table]:
        raise InputError(f"{source} has no column named {' or '.join(missing)}. {_LAYOUTS}")
    for column in table.columns.intersection(_NUMBERS):
        table[column] = _checked(table[column], source)
    for column in table.columns.intersection(_TEXT):
        table[column] = table[column].astype("category")
    for column in ("learning_rate", "noise_batch_ratio"):
        table[column] = _unrounded(table[column].to_numpy())
    if "averaging_gain" in table:
        table["loss"] -= table.pop("averaging_gain").fillna(0).clip(upper=table["loss"])
    if provenance:
        for model, key in size_keys(provenance.shapes).items():
            table["params"] = table["params"].mask(table["model"] == model, key)
        return Curves(provenance.sweep, table, provenance, provenance.schedule.warmup_steps)
    return Curves(name, table, None, _PAPER_WARMUP_STEPS if from_paper else None)


def _is_known(column: str) -> bool:
    return column in _TEXT or column in _NUMBERS or column in _PAPER_NAMES


def _check_size(rows: int, path: Location) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"{path} is over the limit of {MAX_ROWS:,} rows. Keep fewer steps of each run.")


def _read_csv(path: Location) -> pd.DataFrame:
    """The known columns of a delimited file, indexed by line number."""
    table = read_table(path, lambda cells: sum(map(_is_known, cells)) >= 3)
    if table is None:
        raise InputError(f"{path} has no header line that names its columns. {_LAYOUTS}")
    chunks = []
    while rows := dict(islice(table.rows, _CHUNK_ROWS)):
        cells = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="line"), dtype=object)
        chunks.append(_parse_chunk(cells, table.columns, str(path)))
        _check_size(sum(map(len, chunks)), path)
    return pd.concat(chunks) if chunks else pd.DataFrame()


def _parse_chunk(cells: pd.DataFrame, header: list[str], source: str) -> pd.DataFrame:
    # Skip the header, which appears again wherever two files were joined.
    first_known = next(place for place, name in enumerate(header) if _is_known(name))
    spellings = [text for text in cells[first_known].unique() if column_key(text) == header[first_known]]
    cells = cells[~cells[first_known].isin(spellings)]

    names = [_PAPER_NAMES.get(name, name) for name in header]
    decimal_comma = "loss" in names and "," in "".join(cells[names.index("loss")].to_numpy())
    columns = []
    for place, name in enumerate(names):
        column = cells[place].rename(header[place])
        if name in _TEXT:
            columns.append(_parse_cells(column, str.strip, source))
        elif name in _NUMBERS:
            columns.append(_numbers(column, name in _COUNTS, decimal_comma, source))
    return pd.concat(columns, axis=1)


def _parse_cells(column: pd.Series, parse: Callable[[str], object], source: str) -> pd.Series:
    """Parse each distinct cell once. An error names the first place where its cell appears."""
    parsed = {}
    for place, text in column.drop_duplicates().items():
        try:
            parsed[text] = parse(str(text))
        except InputError as error:
            raise InputError(f"{source}, {column.index.name} {place}, {column.name}: {error}") from None
    return column.map(parsed)


def _numbers(column: pd.Series, is_count: bool, decimal_comma: bool, source: str) -> pd.Series:
    if not decimal_comma:
        with suppress(ValueError):  # Most files hold plain numbers, for which this is much faster.
            return column.astype(float)
    return _parse_cells(column, lambda text: _number(text.strip(), is_count, decimal_comma), source)


def _number(text: str, is_count: bool, decimal_comma: bool) -> float:
    """A number as a spreadsheet writes it. Whichever mark is not the decimal one groups thousands."""
    if _NO_VALUE.fullmatch(text):
        return np.nan
    group, decimal = (".", ",") if decimal_comma else (",", ".")
    grouped = re.fullmatch(rf"[1-9]\d{{0,2}}([{group}\s'\u2019]\d{{3}})+([{decimal}]\d+)?", text)
    if grouped and (is_count or not decimal_comma or grouped[2]):
        text = re.sub(rf"[{group}\s'\u2019]", "", text)
    return parse_number(text.replace(",", "."))


def _checked(column: pd.Series, source: str) -> Floats:
    try:
        values = column.to_numpy(dtype=float, na_value=np.nan)
    except (TypeError, ValueError):
        raise InputError(f"{source}: the column {column.name} does not hold numbers.") from None
    if column.name in _MAY_BE_EMPTY:
        return values
    may_be_zero = column.name in ("step", "noise_batch_ratio")
    fine = (values < 1e18) & ((values > 1e-30) | (may_be_zero & (values == 0)))
    if column.name in _COUNTS:
        fine &= abs(values - values.round()) < 1e-6
    if not fine.all():
        value = values[fine.argmin()]
        place = f"{column.index.name} {column.index[fine.argmin()]}"
        kind = "a whole number" if column.name in _COUNTS else "a number"
        raise InputError(
            f"{source}, {place}: {column.name} is {'missing' if np.isnan(value) else f'{value:g}'}. "
            f"It must be {kind}{', 0 or more' if may_be_zero else ' above 0'}."
        )
    return values


def _unrounded(values: Floats) -> Floats:
    """A spreadsheet saves 2^-14 as 6.10E-05. Within that rounding, a power of two is taken to be exact."""
    codes, levels = pd.factorize(values)
    power = 2.0 ** np.round(np.log2(np.maximum(levels, 1e-300)))
    return np.where(abs(levels / power - 1) < 0.005, power, levels)[codes]
