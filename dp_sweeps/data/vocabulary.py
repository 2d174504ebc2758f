"""Where a tokenizer's vocabulary came from. A model publishes it, so it must not come from sensitive text."""

import re
from dataclasses import dataclass

from dp_sweeps.data.dataset import Dataset
from dp_sweeps.data.manifest import TRAINED_PREFIX, Manifest, is_dataset
from dp_sweeps.data.options import Options
from dp_sweeps.data.sketch import Sketch, sketch_of
from dp_sweeps.spec.errors import InputError
from dp_sweeps.store.files import locate

_MODEL_FILES = ("config.json", "adapter_config.json")
_FROM_A_FOLDER = re.compile(r"[^/]*-[\da-f]{12}")  # the name that `load_tokenizer` gives such a tokenizer


@dataclass(frozen=True)
class Origin:
    unknown: bool = False
    learned_from: Sketch | None = None  # the text, if `prepare` learned the vocabulary for another dataset


def origin_of(options: Options) -> Origin:
    """Refuses a tokenizer of unknown origin for sensitive text, unless it was declared public."""
    if not options.tokenizer or not (given := locate(options.tokenizer)).is_dir():
        return Origin()
    if folder := next(filter(is_dataset, (given, given.parent)), None):
        origin = _of_dataset(Dataset.open(folder))
    else:
        origin = Origin(unknown=not any((given / name).is_file() for name in _MODEL_FILES))
    if origin.unknown and not (options.public or options.public_tokenizer):
        raise InputError(
            f"It is not known what the tokenizer in {given} was learned from, and the model will publish its "
            "words. Give a model's folder or name, or a public dataset that `prepare` trained one for. Or, "
            "if it saw public text alone, declare that with --public-tokenizer, which the statement records."
        )
    return origin


def has_unknown_tokenizer(manifest: Manifest) -> bool:
    if manifest.unknown_tokenizer is not None:
        return manifest.unknown_tokenizer
    return bool(_FROM_A_FOLDER.fullmatch(manifest.tokenizer)) and not manifest.tokenizer.startswith(
        TRAINED_PREFIX
    )


def _of_dataset(source: Dataset) -> Origin:
    manifest = source.manifest
    if not manifest.tokenizer.startswith(TRAINED_PREFIX):
        return Origin(has_unknown_tokenizer(manifest))
    sketch = sketch_of(source)
    text_hash = sketch.text_hash if sketch.text == sketch.vocabulary else ""
    return Origin(learned_from=Sketch(text_hash=text_hash, text=sketch.vocabulary))


def with_vocabulary(sketch: Sketch, origin: Origin, options: Options) -> Sketch:
    """Add the text that the vocabulary was learned from. Refuse it if that shares this sensitive text."""
    if not options.tokenizer:
        return sketch.model_copy(update={"vocabulary": sketch.text})
    if origin.learned_from is None:
        return sketch
    if not options.public and sketch.shares_text(origin.learned_from):
        raise InputError(
            f"The vocabulary in {options.tokenizer} was learned from some of this very text, so the model "
            "would reveal its words. Use one from other, public text, or a Hugging Face name."
        )
    return sketch.model_copy(update={"vocabulary": origin.learned_from.text})
