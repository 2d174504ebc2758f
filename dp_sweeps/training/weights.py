"""From a spec's `{pretrained: …}` to a shape, refusing whatever could not be trained on this data."""

from dp_sweeps.data.dataset import Dataset
from dp_sweeps.data.tokenizer import load_tokenizer
from dp_sweeps.spec import InputError, flag
from dp_sweeps.spec.shape import ModelSpec, ResolvedWeights, WeightsRef
from dp_sweeps.store.files import locate

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json")
_from_the_hub: dict[tuple, ModelSpec] = {}  # `auto` asks for one shape many times, and each takes seconds.


def resolve_weights(
    start: WeightsRef,
    dataset: Dataset | None,
    warnings: list[str],
    check: bool = True,
    labels: tuple[str, ...] = (),
) -> ResolvedWeights:
    """Its shape's length is still to be set. A dry run or a plan may have no `dataset`, and name `labels`.

    A plan and a private run do without the `check` that the model can be clipped. The run's workers make it.
    """
    from dp_sweeps.models.pretrained import check_adapter, describe
    from dp_sweeps.training.engines import check_model

    start = start.changed(pretrained=_address(start.pretrained))
    key = (start.model_dump_json(), dataset and dataset.manifest.fingerprint, labels)
    shape = _from_the_hub.get(key) or describe(start, dataset.manifest if dataset else None, labels)
    if dataset and key not in _from_the_hub:
        warnings += _check_tokenizer(shape, dataset)
    if shape.pretrained and shape.pretrained.revision:
        _from_the_hub[key] = shape
    if check:
        check_adapter(shape)
        check_model(shape.at_length(min(9, (shape.pretrained and shape.pretrained.longest) or 9)))
    return ResolvedWeights(**dict(start), shape=shape)


def _address(typed: str) -> str:
    typed = typed.strip()
    if (folder := locate(typed)).is_dir():
        if not (folder / "config.json").is_file():
            raise InputError(f"{folder} is not a Hugging Face model's folder: it has no config.json.")
        return str(folder.resolve())
    if folder.exists() or typed.startswith((".", "~", "/")) or typed.count("/") > 1:
        raise InputError(f"`pretrained` takes a folder or a Hugging Face name, and {typed} is neither.")
    return typed


def _check_tokenizer(shape: ModelSpec, dataset: Dataset) -> list[str]:
    assert shape.pretrained
    start, manifest = shape.pretrained, dataset.manifest
    files = (locate(start.address) / name for name in _TOKENIZER_FILES)
    bare = not start.revision and not any(file.is_file() for file in files)
    if bare and manifest.vocab_size == start.table_rows:
        return [f"{start.address} holds no tokenizer, so only its size was compared with the data's."]
    if bare:
        raise InputError(
            f"{start.address} holds no tokenizer, and has {start.table_rows:,} tokens where the data's, "
            f"{manifest.tokenizer}, has {manifest.vocab_size:,}. Prepare the text with the model's own."
        )
    if not load_tokenizer(start.address).agrees_with(load_tokenizer(str(dataset.path))):
        raise InputError(
            f"The data's tokenizer is {manifest.tokenizer}, which is not the tokenizer of {start.name}. "
            f"Prepare the text again with {flag('tokenizer', start.address)}. A sweep's models must all "
            "share one."
        )
    if manifest.vocab_size > start.table_rows:
        raise InputError(
            f"The tokenizer of {start.name} has {manifest.vocab_size:,} tokens, and its embedding has only "
            f"{start.table_rows:,}."
        )
    return []
