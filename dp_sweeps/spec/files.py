"""Reading a spec's YAML file, and applying the user's overrides to it."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

import yaml

from dp_sweeps.spec import InputError, setting, suggestion
from dp_sweeps.spec.numbers import refuse_decimal_commas
from dp_sweeps.spec.run import PAPER_OPTIMIZER
from dp_sweeps.spec.sweep import SweepSpec

EXAMPLES = Path(__file__).parent / "examples"
MAX_BYTES = 100_000
_NULLS = ("", "~", "null", "Null", "NULL")
_LISTS_OF_REALS = ("noise_batch_ratios", "learning_rates", "clip_norms")


class File(Protocol):
    """A file on a disk or on S3."""

    @property
    def stem(self) -> str: ...
    def is_file(self) -> bool: ...
    def stat(self) -> Any: ...
    def read_bytes(self) -> bytes: ...


def read_sweep(source: str | File, overrides: Mapping[str, Any]) -> SweepSpec:
    return SweepSpec.checked(sweep_settings(source, overrides), str(source))


def sweep_settings(source: str | File, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A spec's settings, not yet validated. `source` is a file or a shipped spec's name."""
    path = Path(source).expanduser() if isinstance(source, str) else source
    if not path.is_file():
        shipped = {path.stem: path for path in sorted(EXAMPLES.glob("*.yaml"))}
        name = str(source).removesuffix(".yaml")
        if name not in shipped:
            hint = f"{suggestion(name, shipped)} Shipped specs: {', '.join(shipped)}."
            raise InputError(f"There is no sweep spec at {source}.{hint}")
        path = shipped[name]
    default_name = re.sub(r"[^\w.-]+", "-", path.stem).strip("-.")
    return overridden({"name": default_name} | read_yaml(path, "sweep spec"), overrides)


def read_yaml(path: File, kind: str) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is too large for a {kind}: the limit is {MAX_BYTES:,} bytes.")
    settings = _parse(path.read_bytes(), str(path))
    if not isinstance(settings, dict):
        raise InputError(f"{path} is not a {kind}: it should hold lines such as `steps: 1000`.")
    return settings


def overridden(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply the overrides, and drop empty settings. An override's key may be dotted, and its text is YAML."""
    settings = dict(settings)
    for dotted, value in without_conflicts(overrides.items()).items():
        *parents, last = map(_key, dotted.split("."))
        section: Any = settings
        for parent in parents:
            given = section.get(parent)
            if parent == "optimizer" and not isinstance(given, dict):  # A bare name keeps its meaning.
                given = {"name": given or PAPER_OPTIMIZER.name}
            section[parent] = dict(given) if isinstance(given, dict) else {}
            section = section[parent]
        if isinstance(value, str) and last in _LISTS_OF_REALS:
            refuse_decimal_commas(value)
        is_yaml = isinstance(value, str) and last not in ("data", "note")
        section[last] = _parse(value, setting(dotted)) if is_yaml else value
    return {key: value for key, value in settings.items() if value is not None}


def without_conflicts(overrides: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a setting that is given twice with different values, in any spelling of its key."""
    values: dict[str, Any] = {}
    for typed, value in overrides:
        key = ".".join(map(_key, typed.split(".")))
        if key in values and str(values[key]).strip().lower() != str(value).strip().lower():
            raise InputError(f"{key} is set twice, to {values[key]} and to {value}. Give it once.")
        values[key] = value
    return values


def _key(typed: str) -> str:
    return re.sub(r"[\s_-]+", "_", typed.strip().casefold())


def _parse(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _SpecLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise InputError(f"{source} is nested too deeply.") from None
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


class _SpecLoader(yaml.BaseLoader):
    """Leaves every value as text, because YAML 1.1 would read 010 as 8 and 1e-3 as a word."""

    values_read = 0

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        # Aliases of aliases can stand for billions of values, so each use of one is counted.
        self.constructed_objects.clear()
        self.values_read += 1
        if self.values_read > MAX_BYTES:
            raise InputError(f"it repeats its parts to more than {MAX_BYTES:,} values.")
        if isinstance(node, yaml.ScalarNode) and not node.style and node.value in _NULLS:
            return None
        return super().construct_object(node, deep=True)

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        mapping = {}
        for key_node, value_node in node.value:
            key = _key(self.construct_scalar(key_node))
            if key in mapping:
                raise InputError(
                    f"{key!r} is given twice, the second time on line {key_node.start_mark.line + 1}."
                )
            # Inside brackets, YAML ends a value at a decimal comma. In a mapping, the rest becomes a key.
            if key in _LISTS_OF_REALS:
                refuse_decimal_commas(_as_typed(value_node))
            elif key[:1].isdigit():
                refuse_decimal_commas(_as_typed(node))
            mapping[key] = self.construct_object(value_node)
        return mapping


def _as_typed(node: Any) -> str:
    """A node's own text in the file, without comments."""
    text = node.start_mark.buffer[node.start_mark.pointer : node.end_mark.pointer]
    return re.sub("#.*", "", text)
