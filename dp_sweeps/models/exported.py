"""Where an exported model is, and what its configuration says about it."""

from typing import Any, NamedTuple

from dp_sweeps.tasks import head_in

ADAPTER_CONFIG = "adapter_config.json"


class Base(NamedTuple):
    """The starting weights of a private adapter."""

    sha256: str
    folder: str | None  # if they are not where the adapter's own configuration says


class Fetched(NamedTuple):
    address: str  # a folder on this machine, or a name on the hub
    name: str  # to show: of a version, and not an alias
    base: Base | None = None


def classes_of(config: Any) -> tuple[str, ...]:
    """The outputs of a task's head in order, such as a classifier's labels. A language model has none."""
    return tuple(config.id2label[number] for number in sorted(config.id2label)) if head_in(config) else ()
