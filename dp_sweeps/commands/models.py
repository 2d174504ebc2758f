"""The model that `plan --model` and `auto --model` name, as a spec would write it and as a shape."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import PlainValidator, TypeAdapter

from dp_sweeps.options import Form, option, several, with_paths
from dp_sweeps.spec import Count, InputError, Settings, as_input_error, flag
from dp_sweeps.spec.files import overridden
from dp_sweeps.spec.shape import (
    BERT_SEQ_LEN,
    BERT_VOCAB_SIZE,
    ModelSpec,
    NameOrWeights,
    Variant,
    WeightsRef,
    shape_named,
)
from dp_sweeps.tasks import task_of

if TYPE_CHECKING:
    from dp_sweeps.data.dataset import Dataset

MODEL_HELP = "A size (BertTiny, 2x96), a Hugging Face name or folder, or a spec's {pretrained: …}."
_NAME_OR_WEIGHTS: TypeAdapter[str | WeightsRef] = TypeAdapter(NameOrWeights)

AnyModel = Annotated[Any, PlainValidator(lambda given: with_paths(given)), Form("AnyModel", "NAME")]
AnyModels = Annotated[
    tuple[Any, ...], several(with_paths), Form("AnyModel | Sequence[AnyModel]", "NAME", True)
]
Parts = Annotated[str | Sequence[str], Form("str | Sequence[str]", "PARTS")]


class Tuning(Settings):
    """How the model of `plan` or `auto` is built."""

    lora: Count | None = option("Train an adapter of this rank on the pretrained model.", None)
    freeze: Parts | None = option(
        "Parts of the pretrained model to leave as they are: embeddings,blocks.0-3.", None
    )
    variant: Variant | None = option("The architecture of a size such as 2x96. Default: decoder.", None)

    def tuned(self, model: Any) -> str | WeightsRef:
        """`model` is a size, a folder, a hub name with its owner, or a spec's mapping, also as YAML."""
        if isinstance(model, str) and model.lstrip().startswith("{"):
            model = overridden({}, {"model": model})["model"]
        if isinstance(model, str) and ("/" in model or os.path.isfile(f"{model}/config.json")):
            model = {"pretrained": model}
        tuning = self.model_dump(include={"lora", "freeze"}, exclude_none=True)
        if isinstance(model, str) and tuning:
            raise InputError(
                f"{flag('lora')} and {flag('freeze')} need pretrained weights, and {model!r} is neither a "
                "model's folder nor a Hugging Face name with its owner, such as openai-community/gpt2."
            )
        with as_input_error(flag("model")):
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
        raise InputError(
            f"{flag('data')} settles the vocabulary and the labels. Leave out {flag('vocab_size')} and "
            f"{flag('labels')}."
        )
    if manifest and seq_len and seq_len > manifest.seq_len:
        raise InputError(
            f"The data has {manifest.seq_len} tokens. Prepare it with {flag('seq_len', seq_len)}."
        )
    if seq_len is not None and seq_len < 3:
        raise InputError(f"{flag('seq_len')} must be 3 or more: a sequence has a start and an end token.")
    seq_len = seq_len or (manifest.seq_len if manifest else None)
    if isinstance(model, WeightsRef):
        from dp_sweeps.models.pretrained import check_adapter  # Only pretrained weights need torch.
        from dp_sweeps.training.weights import resolve_weights

        if variant or vocab_size:
            raise InputError(
                f"Pretrained weights settle {flag('variant')} and {flag('vocab_size')}. Leave those out."
            )
        shape = resolve_weights(model, dataset, warnings, check=False, labels=labels).shape
        check_adapter(shape)
        longest = shape.pretrained and shape.pretrained.longest
        shape = shape.at_length(seq_len or min(BERT_SEQ_LEN, longest or BERT_SEQ_LEN))
    elif labels:
        raise InputError(
            f"A classifier cannot be trained from scratch. Give pretrained weights as {flag('model')}."
        )
    else:
        vocab_size = manifest.vocab_size if manifest else vocab_size or BERT_VOCAB_SIZE
        shape = shape_named(model, variant or usual_variant(model), vocab_size, seq_len or BERT_SEQ_LEN)
    shape = shape.for_data(manifest.ends if manifest else True)
    if manifest:
        task_of(manifest).check_suits(shape, manifest)
    return shape


def usual_variant(name: str) -> str:
    """A size such as 2x96 is a decoder, which can learn every form of data."""
    return "decoder" if name.strip()[:1].isdigit() else "bert"
