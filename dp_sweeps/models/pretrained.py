"""Reading a Hugging Face model from a folder or the hub."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    PretrainedConfig,
)
from transformers.utils import logging as transformers_logging

from dp_sweeps.models.exported import ADAPTER_CONFIG, Base, classes_of
from dp_sweeps.spec.errors import InputError

_NOT_CONTENT = ("transformers_version", "_name_or_path", "_commit_hash")


def load(address: str, revision: str | None = None, labels: Sequence[str] = ()) -> tuple[Any, list[str]]:
    """A language model or, with `labels`, a classifier, in float32; and its new weights' names.

    Dropout is off, and no code that comes with the model is run.
    """
    model, fresh = load_partly(address, revision, labels)
    body = f"{model.base_model_prefix}."
    if missing := [name for name in fresh if not labels or (name.startswith(body) and "pooler" not in name)]:
        raise InputError(
            f"{address} lacks {len(missing)} of a {type(model).__name__}'s weights, such as {missing[0]}. "
            "Start from a model that was saved with its language-model head."
            + ("" if labels else " A classifier needs none: for one, prepare labelled data first.")
        )
    return model, fresh


def load_partly(
    address: str, revision: str | None = None, labels: Sequence[str] = ()
) -> tuple[Any, list[str]]:
    """As `load`, whatever weights were not saved. Those are random, from a fixed seed."""
    transformers_logging.disable_progress_bar()
    transformers_logging.set_verbosity_error()  # It would list the weights of other heads.
    where = {"revision": revision, "trust_remote_code": False}
    with _loading(address), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = AutoConfig.from_pretrained(address, **where)
        if config.is_encoder_decoder:
            raise InputError(
                "it is an encoder-decoder, and only masked and causal language models work here."
            )
        auto = AutoModelForCausalLM if is_causal(config) else AutoModelForMaskedLM
        if labels:
            auto, config.problem_type = AutoModelForSequenceClassification, "single_label_classification"
            config.id2label = dict(enumerate(labels))
            config.label2id = {label: number for number, label in enumerate(labels)}
        if type(config) not in auto._model_mapping:
            kind = "has no classifier" if labels else "is neither a masked nor a causal language model"
            raise InputError(f"a {config.model_type} {kind}.")
        model, loading = auto.from_pretrained(
            address, config=config, dtype=torch.float32, output_loading_info=True,
            ignore_mismatched_sizes=bool(labels), **where,
        )  # fmt: skip
    return model.eval(), sorted({*loading["missing_keys"], *(key[0] for key in loading["mismatched_keys"])})


def load_export(address: str, base: Base | None = None) -> tuple[Any, list[str]]:
    """As `load_partly`, for inference: a classifier keeps its head, and an adapter is merged in."""
    with _loading(address):
        if not Path(address, ADAPTER_CONFIG).is_file():
            config = AutoConfig.from_pretrained(address, trust_remote_code=False)
        else:
            from peft import PeftConfig, PeftModel

            from dp_sweeps.models.adapters import merged

            adapter: Any = PeftConfig.from_pretrained(address)
            start = (base and base.folder) or adapter.base_model_name_or_path
            model, missing = load_partly(start, adapter.revision)
            if base and content_hash(model, missing, start, adapter.revision) != base.sha256:
                raise InputError(f"{start} no longer holds the weights that this adapter was trained on.")
            return merged(PeftModel.from_pretrained(model, address, torch_device="cpu")), missing
    return load_partly(address, labels=classes_of(config))


def content_hash(model: Any, fresh: Sequence[str], address: str, revision: str | None) -> str:
    """Of the settings as saved and the weights as loaded, apart from the `fresh` ones."""
    saved = PretrainedConfig.get_config_dict(address, revision=revision)[0]
    settings = {key: value for key, value in saved.items() if key not in _NOT_CONTENT}
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
    for name, parameter in sorted(model.named_parameters()):
        if name not in fresh:
            digest.update(parameter.detach().contiguous().numpy().data)
    return digest.hexdigest()


@contextmanager
def _loading(address: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub, the network, the files and their parsers each have their own.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"Cannot load the model {address}: {reason}") from None


def is_causal(config: Any) -> bool:
    """Some architectures come in both kinds, and are masked unless they say otherwise."""
    if type(config) not in AutoModelForMaskedLM._model_mapping:
        return True
    return bool(getattr(config, "is_decoder", False) or getattr(config, "causal", False))


def longest_input(model: Any) -> int | None:
    places = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    # RoBERTa and its kin count positions on from the padding token's id.
    skipped = 0 if getattr(table, "padding_idx", None) is None else table.padding_idx + 1  # type: ignore[union-attr]
    return places - skipped if places and places > 0 else None
