"""A sweep's loss curves as one long Parquet table. Its metadata says how they were made."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter

import pyarrow as pa
import pyarrow.parquet as pq

from dp_sweeps.spec.run import OptimizerSpec, Schedule, SweepOptimization
from dp_sweeps.spec.shape import DataForm, ModelSpec, training_flops
from dp_sweeps.spec.sweep import Aim
from dp_sweeps.store.files import Format, Location, opened, write_bytes
from dp_sweeps.store.workspace import RunRecord

CURVES = Format("curves", 3)
_METADATA_KEY = b"dp_sweeps"
_TEXT = ("model", "run_id", "status", "device", "optimizer")
_WHOLE = ("params", "seq_len", "batch_size", "seed", "step", "bands")
REQUIRED_COLUMNS = (
    "model", "params", "seq_len", "batch_size", "seed", "learning_rate", "noise_batch_ratio", "step", "loss",
)  # fmt: skip
_OPTIONAL_COLUMNS = (
    "clip_norm", "eval_loss", "clip_rate", "examples_per_s", "device", "devices", "status", "run_id",
    "bands", "optimizer", "averaging_gain",
)  # fmt: skip
_SCHEMA = pa.schema(
    (name, pa.string() if name in _TEXT else pa.int64() if name in _WHOLE else pa.float64())
    for name in REQUIRED_COLUMNS + _OPTIONAL_COLUMNS
)


class Provenance(SweepOptimization):
    """How a sweep's curves were made: what a planned run must repeat for the law to hold."""

    sweep: str
    shapes: dict[str, ModelSpec]  # by the `model` column
    schedule: Schedule
    tokenizer: str
    fingerprint: str
    unigram_loss: float | None  # None for sensitive text, and for classifiers
    train_sequences: int
    data: str | None = None  # The dataset's folder, if it is public. A private run is evaluated on it.
    text_hash: str | None = None  # of that public dataset
    note: str | None = None  # a caveat from the spec, repeated wherever the law is used
    measured_on: DataForm = DataForm()
    label_entropy: float | None = None  # of the labels, for classifiers on public text
    other_optimizers: tuple[OptimizerSpec, ...] = ()  # of probes
    aim: Aim | None = None  # the budget that the sweep was designed for, on which a report opens
    evaluated_as: int | None = None  # as in its runs, where the spec chose how many sequences to evaluate

    @property
    def optimizers(self) -> dict[str, OptimizerSpec]:
        """Each optimizer, by its label in the `optimizer` column."""
        return {each.label: each for each in (self.optimizer, *self.other_optimizers)}

    @property
    def classifies(self) -> bool:
        return any(shape.labels for shape in self.shapes.values())

    @property
    def plateau(self) -> float | None:
        """The loss of a model that knows only `frequencies`, and ignores its input."""
        return self.label_entropy if self.classifies else self.unigram_loss

    @property
    def frequencies(self) -> str:
        return "label frequencies" if self.classifies else "word frequencies"


def size_keys(shapes: Mapping[str, ModelSpec]) -> dict[str, float]:
    """Each pretrained model's place on a law's axis of size, by its name.

    The key is the parameter count. Models can share a count, as when one is frozen in two ways. Each of
    those adds a fraction, which rises with its trained parameters. So `int(key)` is always the count.
    """
    ordered = sorted((s.params, s.trained_params, name) for name, s in shapes.items() if s.pretrained)
    keys: dict[str, float] = {}
    for params, group in groupby(ordered, itemgetter(0)):
        names = [name for _, _, name in group]
        for place, name in enumerate(names, 1):
            keys[name] = params + place / (len(names) + 1) if len(names) > 1 else params
    return keys


def example_flops(provenance: Provenance | None, model: str, params: int, seq_len: int) -> float:
    """The FLOPs of one member of a batch. Without provenance, assume one sequence and nothing frozen."""
    shape = provenance.shapes.get(model) if provenance else None
    sequences = provenance.sequences_per_step if provenance else 1
    return training_flops(params, sequences * seq_len, shape.params - shape.trained_params if shape else 0)


def write_curves(path: Location, records: Sequence[RunRecord], provenance: Provenance) -> None:
    table = pa.concat_tables([_SCHEMA.empty_table(), *map(_rows, records)])
    out = pa.BufferOutputStream()
    pq.write_table(table.replace_schema_metadata({_METADATA_KEY: CURVES.dumps(provenance.model_dump())}), out)
    write_bytes(path, out.getvalue().to_pybytes())


def read_provenance(path: Location) -> Provenance | None:
    """The metadata of a Parquet table that a sweep wrote; `None` for any other."""
    text = (pq.read_schema(opened(path)).metadata or {}).get(_METADATA_KEY)
    return Provenance.model_validate(CURVES.loads(text, path)) if text else None


def _rows(record: RunRecord) -> pa.Table:
    spec = record.spec
    recipe = spec.recipe
    run = {
        "model": recipe.shape.name,
        "params": recipe.shape.params,
        "seq_len": recipe.shape.seq_len,
        "batch_size": spec.batch_size,
        "seed": spec.seed,
        "learning_rate": recipe.learning_rate,  # the peak, in place of the point's scheduled rate
        "noise_batch_ratio": spec.noise_batch_ratio,
        "clip_norm": recipe.clip_norm,
        "device": record.device,
        "devices": record.devices,
        "status": record.status,
        "run_id": spec.id,
        "bands": spec.bands,
        "optimizer": recipe.optimizer.label,
    }
    return pa.Table.from_pylist([point.model_dump() | run for point in record.points], _SCHEMA)
