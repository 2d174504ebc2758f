"""What a model can be trained to do. Each task is one module here, and one line in `_MODULES`.

Importing this package imports neither torch nor transformers, since the command line reads its options.
"""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from numpy.typing import NDArray

from dp_sweeps.data.split import Draws, Layout, ModelFraming, Rows, Split
from dp_sweeps.spec import InputError
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.tasks.base import Head, Task
from dp_sweeps.tasks.text import CAUSAL, MASKED

_MODULES = (
    "text",
    "chat",
    "labelled",
    "multi_label",
)

TASKS: dict[str, Task] = {}
for _module in _MODULES:
    _task = import_module(f"{__name__}.{_module}").TASK
    TASKS[_task.name] = _task
COLUMN_OPTIONS = {name: help for task in TASKS.values() for name, help in task.columns.items()}
SWITCH_OPTIONS = {name: help for task in TASKS.values() for name, help in task.switches.items()}
_OWN_HEADS = [task.head for task in TASKS.values() if task.head]


def task_with(options: Mapping[str, Any]) -> Task:
    """The task whose switch is among these options, or else whose column is. The default is plain text."""
    by_switch = [task for task in TASKS.values() if any(map(options.get, task.switches))]
    by_column = [task for task in TASKS.values() if any(map(options.get, task.columns))]
    return [*by_switch, *by_column, TASKS["text"]][0]


def task_of(layout: Layout | ModelFraming) -> Task:
    """The task that a dataset was prepared for, or that an exported decoder was trained on."""
    if layout.kind not in TASKS:
        raise InputError(f"The data is for the task {layout.kind!r}, which is unknown. Upgrade dp-sweeps.")
    return TASKS[layout.kind]


def head_of(shape: ModelSpec) -> Head:
    return next(head for head in (MASKED, CAUSAL, *_OWN_HEADS) if head.name == shape.task)


def head_in(config: Any) -> Head | None:
    """The task's head that a saved Hugging Face model has. A language model has none."""
    saved = config.architectures or ()
    heads = [head for head in _OWN_HEADS if any(name.endswith(f"For{head.architecture}") for name in saved)]
    return max(heads, key=lambda head: head.problem_type == config.problem_type, default=None)


def sequences_for(shape: ModelSpec, split: Split, indices: NDArray, draws: Draws | None = None) -> Rows:
    """The rows that the model's objective takes. They are whole, unless `draws` cut them to its length."""
    task = task_of(split.layout)
    if shape.labels:
        return task.rows(split, indices, shape.seq_len)
    seq_len = split.seq_len if draws is None else shape.seq_len
    if shape.ends:
        return task.next_token_rows(split, indices, seq_len, draws)
    return split.windows(indices, seq_len, draws)
