"""How an option is declared: once, as a field of a pydantic model, with its type, default and help.

The command line and the Python functions are both built from such fields. A field's annotation is the type
of its value once that is checked. A `Form` in the annotation says how users may write the value.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, cast, get_args, get_origin

from pydantic import BeforeValidator, Field, PlainValidator
from pydantic.fields import FieldInfo

from dp_sweeps.spec import AnyCase, Count, InputError
from dp_sweeps.spec.files import without_conflicts
from dp_sweeps.store.s3 import S3Path

BANDS_HELP = (
    "The number of steps over which noise is made to cancel. Above 1, the sampling is cyclic-poisson."
)
DELTA_HELP = "δ, the chance that is allowed for ε to fail. Keep it well below 1/individuals."
EPSILON_HELP = "The privacy budget, ε. Lower protects more, and costs loss; 1 to 8 is usual."
INDIVIDUALS_HELP = "People in the sensitive data, N: not examples or tokens."


class Declared(NamedTuple):
    """What `option` keeps in a field, beside its default and help."""

    metavar: str | None
    flag: str | None
    only: str | None


def declared_of(field: FieldInfo) -> Declared:
    return Declared(**cast(dict[str, Any], field.json_schema_extra))


def option(
    help: str,
    default: Any = ...,
    *,
    metavar: str | None = None,
    flag: str | None = None,
    only: Literal["python", "terminal"] | None = None,
) -> Any:
    """A field that is a `--flag` in a terminal, and a keyword in Python. With no default, it is required.

    The flag is the field's name with hyphens, unless `flag` spells it. `metavar` stands for the value in the
    help. `only` offers the option in just one of the two places.
    """
    return Field(default, description=help, json_schema_extra=Declared(metavar, flag, only)._asdict())


def argument(metavar: str, help: str, default: Any = ..., only: Literal["terminal"] | None = None) -> Any:
    """A field that is typed without a flag in a terminal."""
    return option(help, default, metavar=metavar, flag="", only=only)


def callback(help: str, default: Any = lambda update: None) -> Any:
    """A field for a function, which only Python can pass."""
    return option(help, default, only="python")


@dataclass(frozen=True)
class Form:
    """How users write a value."""

    python: str  # its type in the Python function's signature
    metavar: str  # what stands for it in the command line's help
    repeats: bool = False  # whether the command line takes it several times

    @classmethod
    def of(cls, field: FieldInfo) -> "Form":
        for part in _parts(field.rebuild_annotation()):
            if isinstance(part, Form):
                return part
        for part in _parts(field.annotation):
            if get_origin(part) is Literal:
                return Form("str", "|".join(get_args(part)))
            if part in (bool, int, float):
                return _PLAIN_FORMS[part]
        return Form("str", "NAME")


_PLAIN_FORMS = {bool: Form("bool", ""), int: Form("Number", "COUNT"), float: Form("Number", "NUMBER")}


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    for part in get_args(annotation):
        yield from _parts(part)


# A result is a plain dict. For each command, these are the keys that its result holds and no other does.
_MARKS = {
    "prepare": {"path", "fingerprint"},
    "sweep": {"curves", "search"},
    "fit": {"law", "backtest"},
    "plan": {"noise_multiplier", "budget"},
    "train": {"model", "statement", "run"},
    "bench": {"results", "threads"},
}


def is_result_of(command: str, value: Any) -> bool:
    return isinstance(value, Mapping) and _MARKS[command] <= value.keys()


def path_or_result(**keys: str | None) -> Callable[[Any], Any]:
    """A validator that gives a path as text, and also takes the results of some commands in its place.

    With `prepare="path"`, the result of `prepare` gives the value of that key. With `plan=None`, the result
    of `plan` is kept whole.
    """

    def validate(value: Any) -> Any:
        if isinstance(value, str | os.PathLike | S3Path):
            return str(value) if isinstance(value, S3Path) else os.fspath(value)
        for command, key in keys.items():
            if is_result_of(command, value):
                return value[key] if key else value
        results = "".join(f", or the result of `{command}`" for command in keys)
        raise InputError(f"give a path{results}.")

    return validate


def several(validate: Callable[[Any], Any]) -> PlainValidator:
    """Take one value or a list of them, and give a tuple."""

    def validate_each(given: Any) -> tuple[Any, ...]:
        is_list = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
        return tuple(map(validate, given if is_list else [given]))

    return PlainValidator(validate_each)


def with_paths(setting: Any, key: str = "") -> Any:
    """A spec's setting, with paths in place of results: that of `prepare` as data, of `train` as weights."""
    is_result = any(is_result_of(command, setting) for command in _MARKS)
    if is_result or isinstance(setting, os.PathLike | S3Path):
        return (dataset_path if key == "data" else model_path)(setting)
    if isinstance(setting, Mapping):
        return {name: with_paths(value, name) for name, value in setting.items()}
    if isinstance(setting, list | tuple):
        return [with_paths(value, key) for value in setting]
    return setting


def _overrides(given: Any) -> Any:
    """Python gives a dict, and the command line a list of KEY=VALUE."""
    if not isinstance(given, list):
        return with_paths(given)
    for typed in given:
        if "=" not in typed:
            raise InputError(f"write KEY=VALUE, not {typed!r}.")
    return without_conflicts(typed.partition("=")[::2] for typed in given)


dataset_path = path_or_result(prepare="path")
model_path = path_or_result(train="model")

Switch = Annotated[bool, Field(strict=True)]
Seeds = Annotated[Count, Field(le=100)]
Name = Annotated[str, Field(pattern=r"\S")]
Device = Annotated[Literal["auto", "cpu", "cuda"], AnyCase]
Overrides = Annotated[
    dict[str, Any], BeforeValidator(_overrides), Form("Mapping[str, Any]", "KEY=VALUE", True)
]
AnyPath = Annotated[str, PlainValidator(path_or_result()), Form("StrPath", "PATH")]
AnyPaths = Annotated[
    tuple[str, ...], several(path_or_result()), Form("StrPath | Sequence[StrPath]", "INPUT", True)
]
DatasetPath = Annotated[str, PlainValidator(dataset_path), Form("Data", "DIR")]
DataPaths = Annotated[tuple[str, ...], several(dataset_path), Form("Data | Sequence[Data]", "INPUT", True)]
ModelPath = Annotated[str, PlainValidator(model_path), Form("StrPath | TrainResult", "MODEL")]
