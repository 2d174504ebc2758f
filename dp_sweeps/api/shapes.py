"""The model that `plan --model` and `auto --model` name, as a spec would write it and as a shape."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from dp_sweeps.api.boundary import with_paths
from dp_sweeps.api.results import TrainResult
from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.files import overridden
from dp_sweeps.spec.numbers import Number
from dp_sweeps.spec.settings import as_input_error
from dp_sweeps.spec.shape import (
    BERT_SEQ_LEN,
    BERT_VOCAB_SIZE,
    ModelSpec,
    NameOrWeights,
    WeightsRef,
    shape_named,
)
from dp_sweeps.store.files import StrPath

if TYPE_CHECKING:
    from dp_sweeps.data.dataset import Dataset

AnyModel = StrPath | Mapping[str, Any] | TrainResult
_NAME_OR_WEIGHTS: TypeAdapter[str | WeightsRef] = TypeAdapter(NameOrWeights)


def named_model(given: AnyModel, lora: Number | None, freeze: str | Sequence[str] | None) -> str | WeightsRef:
    """A size; a folder, or a name on the hub with its owner; or a spec's mapping, also as YAML text."""
    model = with_paths(given)
    if isinstance(model, str) and model.lstrip().startswith("{"):
        model = overridden({}, {"model": model})["model"]
    tuning = {key: value for key, value in (("lora", lora), ("freeze", freeze)) if value is not None}
    if isinstance(model, str) and ("/" in model or os.path.isfile(f"{model}/config.json")):
        model = {"pretrained": model}
    if isinstance(model, str) and tuning:
        raise InputError(
            f"--lora and --freeze need pretrained weights, and {model!r} is neither a model's folder nor a "
            "Hugging Face name with its owner, such as openai-community/gpt2."
        )
    with as_input_error("--model"):
        return _NAME_OR_WEIGHTS.validate_python(model | tuning if isinstance(model, dict) else model)


def shape_of(
    model: str | WeightsRef,
    dataset: "Dataset | None",
    warnings: list[str],
    *,
    variant: str | None = None,
    seq_len: int | None = None,
    vocab_size: int | None = None,
    labels: tuple[str, ...] = (),
) -> ModelSpec:
    """Of a dataset it reads only how that was prepared: its tokenizer, length, form and labels."""
    manifest = dataset.manifest if dataset else None
    if manifest and (vocab_size or labels):
        raise InputError("--data settles the vocabulary and the labels. Leave out --vocab-size and --labels.")
    if manifest and seq_len and seq_len > manifest.seq_len:
        raise InputError(f"The data has {manifest.seq_len} tokens. Prepare it with --seq-len {seq_len}.")
    if seq_len is not None and seq_len < 3:
        raise InputError("--seq-len must be 3 or more: a sequence has a start and an end token.")
    seq_len = seq_len or (manifest.seq_len if manifest else None)
    if isinstance(model, WeightsRef):
        from dp_sweeps.training.weights import resolve_weights  # Only pretrained weights need torch.

        if variant or vocab_size:
            raise InputError("Pretrained weights settle --variant and --vocab-size. Leave those out.")
        shape = resolve_weights(model, dataset, warnings, labels=labels).shape
        longest = shape.pretrained and shape.pretrained.longest
        shape = shape.at_length(seq_len or min(BERT_SEQ_LEN, longest or BERT_SEQ_LEN))
    elif labels:
        raise InputError("A classifier cannot be trained from scratch. Give pretrained weights as --model.")
    else:
        vocab_size = manifest.vocab_size if manifest else vocab_size or BERT_VOCAB_SIZE
        shape = shape_named(model, variant or usual_variant(model), vocab_size, seq_len or BERT_SEQ_LEN)
    shape = shape.for_data(manifest.ends if manifest else True)
    if manifest:
        manifest.check_suits(shape)
    return shape


def usual_variant(name: str) -> str:
    """A size such as 2x96 is a decoder, which can learn every form of data."""
    return "decoder" if name.strip()[:1].isdigit() else "bert"
