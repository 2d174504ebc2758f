"""Reading a spec's YAML file, with `--set` applied."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import count, pairwise
from pathlib import Path
from typing import Any, Protocol

import yaml

from dp_sweeps.spec.errors import InputError, suggestion
from dp_sweeps.spec.numbers import decimal_comma, refuse_decimal_commas
from dp_sweeps.spec.run import PAPER_OPTIMIZER
from dp_sweeps.spec.settings import as_input_error
from dp_sweeps.spec.sweep import SweepSpec

EXAMPLES = Path(__file__).parent / "examples"
MAX_BYTES = 100_000
_DEPTH = 5  # the spec, its models, one of them, its adapter, that adapter's ranks
_LISTS_OF_REALS = ("noise_batch_ratios", "learning_rates", "clip_norms")


class File(Protocol):
    """On a disk or on S3."""

    @property
    def stem(self) -> str: ...
    def is_file(self) -> bool: ...
    def stat(self) -> Any: ...
    def read_bytes(self) -> bytes: ...


def read_sweep(source: str | File, overrides: Mapping[str, Any]) -> SweepSpec:
    with as_input_error(str(source)):
        return SweepSpec.model_validate(sweep_settings(source, overrides))


def sweep_settings(source: str | File, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """What a spec says, unchecked. `source` is a file or a shipped spec's name."""
    if not (path := _locate(source) if isinstance(source, str) else source).is_file():
        raise InputError(f"There is no sweep spec at {source}.")
    named = {"name": re.sub(r"[^\w.-]+", "-", path.stem).strip("-.")} | read_yaml(path, "sweep spec")
    return overridden(named, overrides)


def read_yaml(path: File, kind: str) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is too large for a {kind}: the limit is {MAX_BYTES:,} bytes.")
    if not isinstance(settings := _parse(path.read_bytes(), str(path)), dict):
        raise InputError(f"{path} is not a {kind}: it should hold lines such as `steps: 1000`.")
    return settings


def overridden(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` without its empty values. An override's key may be dotted, and its text is YAML."""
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
        is_yaml = isinstance(value, str) and last not in ("data", "note")
        section[last] = _parse(value, f"--set {dotted}", last) if is_yaml else value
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


def _locate(source: str) -> Path:
    shipped = {path.stem: path for path in sorted(EXAMPLES.glob("*.yaml"))}
    if (path := Path(source).expanduser()).is_file():
        return path
    if (name := source.removesuffix(".yaml")) in shipped:
        return shipped[name]
    raise InputError(
        f"There is no sweep spec at {source}.{suggestion(name, shipped)} Shipped specs: {', '.join(shipped)}."
    )


def _key(typed: str) -> str:
    return re.sub(r"[\s_-]+", "_", typed.strip().casefold())


def _parse(text: str | bytes, source: str, key: str = "") -> Any:
    """YAML's structure, with every value left as text: YAML 1.1 would read 010 as 8 and 1e-3 as a word."""
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise InputError(f"{source} is nested too deeply. A spec has at most {_DEPTH} levels.") from None
    return root and _value(key, root, source, 0, count())


def _value(key: str, node: yaml.Node, source: str, depth: int, seen: Iterator[int]) -> Any:
    """The value of `key`. Inside brackets, YAML takes a decimal comma to end a value."""
    value = _plain(node, source, depth, seen)
    try:
        if key in _LISTS_OF_REALS and isinstance(node, yaml.ScalarNode):
            refuse_decimal_commas(node.value)
        elif key in _LISTS_OF_REALS and isinstance(node, yaml.SequenceNode):
            refuse_decimal_commas(_as_typed(node.value))
        elif isinstance(node, yaml.MappingNode):
            for (_, before), (after, _) in pairwise(node.value):
                if re.fullmatch(r"\d+,\d\S*", typed := _as_typed([before, after])):
                    raise decimal_comma(typed)
    except InputError as error:
        raise InputError(f"{source}, line {node.start_mark.line + 1}: {error}") from None
    return value


def _as_typed(nodes: list[yaml.Node]) -> str:
    """Neighbouring values, with a bare comma between those that nothing else parts."""
    typed = ""
    for before, node in zip([None, *nodes], nodes, strict=False):
        if before:
            typed += "," if before.end_mark.index + 1 == node.start_mark.index else ", "
        typed += node.value if isinstance(node, yaml.ScalarNode) else "…"
    return typed


def _plain(node: yaml.Node, source: str, depth: int, seen: Iterator[int]) -> Any:
    if next(seen) > MAX_BYTES:
        raise InputError(f"{source} repeats its parts to more than {MAX_BYTES:,} values.")
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if depth == _DEPTH:  # also ends an alias that contains itself
        raise InputError(f"{source}, line {node.start_mark.line + 1}: expected a single value here.")
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, source, depth + 1, seen) for item in node.value]
    mapping: dict[str, Any] = {}
    for key_node, value_node in node.value:
        if (key := _key(str(_plain(key_node, source, _DEPTH, seen)))) in mapping:
            raise InputError(f"{source}, line {key_node.start_mark.line + 1}: {key!r} is given twice.")
        mapping[key] = _value(key, value_node, source, depth + 1, seen)
    return mapping
