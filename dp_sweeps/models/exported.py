"""What an exported model says of itself: a classifier's labels, and how a decoder's records are framed."""

from pathlib import Path
from typing import Any, NamedTuple

from dp_sweeps.data.manifest import Framing, Kind
from dp_sweeps.spec.settings import Count, as_input_error

FRAMING_FILE = "framing.json"
ADAPTER_CONFIG = "adapter_config.json"


class Base(NamedTuple):
    """The starting weights of a private adapter."""

    sha256: str
    folder: str | None  # if they are not where the adapter's own configuration says


class Fetched(NamedTuple):
    address: str  # a folder on this machine, or a name on the hub
    name: str  # to show: of a version, and not an alias
    base: Base | None = None


class ModelFraming(Framing):
    kind: Kind = "text"
    seq_len: Count | None = None  # in training
    labels: tuple[str, ...] = ()


def framing_of(folder: Path) -> ModelFraming | None:
    """`None` for a model from elsewhere, or one that was trained on a version 1 dataset."""
    if not (path := folder / FRAMING_FILE).is_file():
        return None
    with as_input_error(f"{path} is damaged"):
        return ModelFraming.model_validate_json(path.read_bytes())


def classes_of(config: Any) -> tuple[str, ...]:
    """A classifier's labels in order, and none for any other model."""
    classifies = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
    return tuple(config.id2label[number] for number in sorted(config.id2label)) if classifies else ()
