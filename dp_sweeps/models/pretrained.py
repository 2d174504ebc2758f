"""Reading a Hugging Face model from a folder or the hub, and describing it as the start of a run."""

import copy
import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub import hf_hub_download
from torch import nn
from transformers import AutoConfig, AutoModelForMaskedLM, PretrainedConfig
from transformers.utils import logging as transformers_logging

from dp_sweeps.data.dataset import Manifest
from dp_sweeps.spec import InputError, suggestion
from dp_sweeps.spec.shape import CLASSIFIER, ModelSpec, WeightsInfo, WeightsRef
from dp_sweeps.store.files import local_copy, locate
from dp_sweeps.store.s3 import is_s3
from dp_sweeps.tasks import TASKS, head_in, head_of, task_of
from dp_sweeps.tasks.base import Head
from dp_sweeps.tasks.text import CAUSAL, MASKED

ADAPTER_CONFIG = "adapter_config.json"
POOLING_MARK = "last_block_pools"  # in the config.json of an exported head
_NOT_CONTENT = ("transformers_version", "_name_or_path", "_commit_hash")
_PEFT_TASKS = {
    "CausalLM": "CAUSAL_LM",
    "SequenceClassification": "SEQ_CLS",
    "TokenClassification": "TOKEN_CLS",
}
_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh")
_last_read: dict[tuple, tuple[Any, list[str]]] = {}  # one model, with the names of its new weights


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


@contextmanager
def on_disk(address: str) -> Iterator[str]:
    """An address that Hugging Face can read. For a folder on S3, it is that of a temporary copy."""
    with local_copy(locate(address)) if is_s3(address) else nullcontext(address) as place:
        yield str(place)


def load(
    address: str, revision: str | None, head: Head | None, labels: tuple[str, ...]
) -> tuple[Any, list[str], str]:
    """Starting weights, with the names of those that are new and the hash of the rest. `reload` has them."""
    with on_disk(address) as folder:
        model, fresh = load_partly(folder, revision, head, labels)
        sha256 = content_hash(model, fresh, folder, revision)
    body = f"{model.base_model_prefix}."
    missing = [name for name in fresh if not head or (name.startswith(body) and "pooler" not in name)]
    if missing:
        raise InputError(
            f"{address} lacks {len(missing)} of a {type(model).__name__}'s weights, such as {missing[0]}. "
            "Start from a model that was saved with its language-model head."
            + ("" if head else " A classifier needs none: for one, prepare labelled data first.")
        )
    _last_read.clear()
    _last_read[sha256, address, head, labels] = model, fresh
    return model, fresh, sha256


def load_partly(
    address: str, revision: str | None = None, head: Head | None = None, labels: Sequence[str] = ()
) -> tuple[Any, list[str]]:
    """A model in float32, with the names of its missing weights, which are drawn from a fixed seed.

    It is a language model, unless a task's `head` and the `labels` of its outputs are given. Dropout is off,
    and no code that comes with the model is run.
    """
    transformers_logging.disable_progress_bar()
    transformers_logging.set_verbosity_error()  # It would list the weights of other heads.
    where = {"revision": revision, "trust_remote_code": False}
    with _loading(address), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = AutoConfig.from_pretrained(address, **where)
        if config.is_encoder_decoder:
            raise InputError("it is an encoder-decoder, and only masked and causal models work here.")
        quantization = getattr(config, "quantization_config", None) or {}
        if quantization.get("quant_method") in ("fp8", "mxfp4"):  # A recent GPU would keep them quantized.
            quantization["dequantize"] = True
        if head:
            config.id2label = dict(enumerate(labels))
            config.label2id = {label: number for number, label in enumerate(labels)}
            config.problem_type = head.problem_type
        architecture = (head or (CAUSAL if is_causal(config) else MASKED)).architecture
        auto = getattr(transformers, f"AutoModelFor{architecture}")
        if type(config) not in auto._model_mapping:
            lack = f"has no {head.reported_as}" if head else "is neither a masked nor a causal language model"
            raise InputError(f"a {config.model_type} {lack}.")
        model, loading = auto.from_pretrained(
            address, config=config, dtype=torch.float32, output_loading_info=True,
            ignore_mismatched_sizes=head is not None, **where,
        )  # fmt: skip
    return model.eval(), sorted({*loading["missing_keys"], *(key[0] for key in loading["mismatched_keys"])})


def load_export(address: str, base: Base | None = None) -> tuple[Any, list[str]]:
    """Like `load_partly`, for inference: a task's head is kept, and an adapter is merged in."""
    with _loading(address):
        if not Path(address, ADAPTER_CONFIG).is_file():
            config = AutoConfig.from_pretrained(address, trust_remote_code=False)
        else:
            from peft import PeftConfig, PeftModel

            from dp_sweeps.models.adapters import merged

            adapter: Any = PeftConfig.from_pretrained(address)
            start = (base and base.folder) or adapter.base_model_name_or_path
            with on_disk(start) as folder:
                model, missing = load_partly(folder, adapter.revision)
                if base and content_hash(model, missing, folder, adapter.revision) != base.sha256:
                    raise InputError(f"{start} no longer holds the weights that this adapter was trained on.")
            return merged(PeftModel.from_pretrained(model, address, torch_device="cpu")), missing
    return load_partly(address, head=head_in(config), labels=classes_of(config))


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


def reload(shape: ModelSpec) -> Any:
    """The very weights that `describe` saw. They are read once in a process, so do not write into them."""
    start = shape.pretrained
    assert start
    head = head_of(shape) if shape.labels else None
    key = (start.sha256, start.address, head, shape.labels)
    if key not in _last_read:
        start.check_is(load(start.address, start.revision, head, shape.labels)[2])
    model = _last_read[key][0]
    return copy.deepcopy(model, {id(p): nn.Parameter(p.data) for p in model.parameters()})


def trainable(shape: ModelSpec) -> Any:
    """The model with its adapter, if it has one. Only what is to be trained requires a gradient."""
    model = reload(shape)
    start = shape.pretrained
    assert start
    if shape.labels:  # A decoder finds an example's last token by the padding.
        model.config.get_text_config().pad_token_id = start.pad_token
    if not start.lora:
        for name, part in parts_of(model).items():
            model.get_parameter(name).requires_grad_(part not in start.frozen)
        return model
    from dp_sweeps.models.adapters import with_adapter

    fixed = [name.rpartition(".")[0] for name, part in parts_of(model).items() if part in _fixed_parts(model)]
    task_type = None if fixed else _PEFT_TASKS.get(head_of(shape).architecture)
    ((_, fresh),) = _last_read.values()  # `reload` has just put this model there.
    fixed += [name for name, _ in model.named_modules() if name.startswith(start.towers)]
    return with_adapter(model, start.lora, task_type, fresh, fixed, start.revision)


def _towers(model: Any) -> tuple[str, ...]:
    """The modules beside a multimodal model's language model. Text never reaches them."""
    body = model.base_model
    if not hasattr(body, "language_model"):
        return ()
    others = set(body.children()) - {body.language_model, model.get_output_embeddings()}
    return tuple(name for name, module in model.named_modules() if module in others)


def _fixed_parts(model: Any) -> tuple[str, ...]:
    """An exported head's last layers hold very large and very small weights, which any step would ruin."""
    is_head = getattr(model.config, POOLING_MARK, False)
    return (f"blocks.{len(blocks_of(model)[1]) - 1}", "head") if is_head else ()


def check_adapter(shape: ModelSpec) -> None:
    """Refuse a module's name that matches nothing. PEFT passes over one, as long as another one matches."""
    lora = shape.pretrained and shape.pretrained.lora
    if not lora:
        return
    names = [name for name, _ in reload(shape).named_modules()]
    targets = () if isinstance(lora.target_modules, str) else lora.target_modules
    unknown = [
        wanted
        for wanted in (*targets, *lora.modules_to_save)
        if not any(name == wanted or name.endswith(f".{wanted}") for name in names)
    ]
    if unknown:
        known = sorted({name.rpartition(".")[2] for name in names} - {""})
        hints = "".join(suggestion(wanted, known) for wanted in unknown)
        raise InputError(f"The model has no module named {' or '.join(map(repr, unknown))}.{hints}")


def describe(start: WeightsRef, manifest: Manifest | None, labels: tuple[str, ...] = ()) -> ModelSpec:
    """Read the weights at `start`, whose address is a name on the hub, an absolute path or on S3."""
    labels = (manifest.labels if manifest else labels) if start.task == "classify" else ()
    # A plan may name labels without having any data.
    task = task_of(manifest) if manifest else TASKS["labelled"]
    head = task.head if labels else None
    address = start.pretrained
    model, fresh, sha256 = load(address, start.revision, head, labels)
    config = model.config.get_text_config()
    revision = None
    if not locate(address).is_dir():  # The hub's cache keeps each commit's files in a folder of that name.
        revision = Path(hf_hub_download(address, "config.json", revision=start.revision)).parent.name
    theirs: tuple[Any, dict[str, Any]] = "other-causal" if is_causal(config) else "other-masked", {}
    variant, settings = theirs if start.lora else _as_ours(model) or theirs
    layers = len(blocks_of(model)[1]) or getattr(config, "num_hidden_layers", 1)
    table = model.get_input_embeddings().weight
    frozen = start.changed(freeze=start.freeze + _fixed_parts(model)).frozen(layers)
    name = address if revision else Path(address).name
    _check_frozen(model, name, frozen, fresh)
    if start.lora and start.freeze:
        raise InputError("An adapter freezes all the weights, so leave out `freeze`.")
    pretrained = WeightsInfo(
        name=start.name or (f"{name} lora={start.lora.rank}" if start.lora else name),
        address=address,
        revision=revision,
        sha256=sha256,
        architecture=type(model).__name__,
        params=1,
        frozen=() if start.lora else frozen,
        table_rows=len(table),
        longest=longest_input(model),
        lora=start.lora,
        towers=_towers(model) if start.lora else (),
        task=start.task,
        spread=median(float(each.detach()[:256].std()) for each in model.parameters() if each.dim() > 1),
        pad_token=(manifest.special.pad if manifest else 0) if labels else None,
        **settings,
    )
    shape = ModelSpec(
        variant=variant,
        layers=layers,
        heads=getattr(config, "num_attention_heads", 1),
        width=getattr(config, "hidden_size", table.shape[1]),
        vocab_size=manifest.vocab_size if manifest else len(table),
        seq_len=3,
        tied=getattr(model.get_output_embeddings(), "weight", None) is table,
        pretrained=pretrained,
        labels=labels,
        head=head.name if head and head.name != CLASSIFIER else None,
    )
    weights = list(trainable(shape).parameters())
    counts = {
        "params": sum(p.numel() for p in weights),
        "frozen_params": sum(p.numel() for p in weights if not p.requires_grad),
    }
    return shape.changed(pretrained=pretrained.changed(**counts))


def _check_frozen(model: Any, name: str, frozen: tuple[str, ...], fresh: list[str]) -> None:
    parts = parts_of(model)
    if lacking := [part for part in frozen if part not in parts.values()]:
        raise InputError(f"Cannot freeze {lacking[0]}: {name} has no such weights of its own.")
    if set(parts.values()).issubset(frozen):
        raise InputError(f"All of {name} is frozen, so there is nothing to train.")
    if any(parts.get(weight) in frozen for weight in fresh):
        raise InputError(f"Cannot freeze the head: {name} has none for these labels, so it must be trained.")


def parts_of(model: Any) -> dict[str, str]:
    """For each parameter: embeddings, blocks.N or head. A tied matrix belongs to the embeddings."""
    prefix = blocks_of(model)[0]
    parts = {}
    for name, _ in model.named_parameters():
        owner = name.rpartition(".")[0]
        if prefix and name.startswith(prefix):
            parts[name] = f"blocks.{name.removeprefix(prefix).partition('.')[0]}"
        elif isinstance(model.get_submodule(owner), nn.Embedding) or "embeddings" in owner.split("."):
            parts[name] = "embeddings"
        else:
            parts[name] = "head"
    return parts


def blocks_of(model: Any) -> tuple[str, nn.ModuleList]:
    """The list of layers that holds the most weights, and how its parameters' names begin."""
    lists = [(f"{name}.", part) for name, part in model.named_modules() if isinstance(part, nn.ModuleList)]
    return max(
        lists, key=lambda pair: sum(p.numel() for p in pair[1].parameters()), default=("", nn.ModuleList())
    )


def _as_ours(model: Any) -> tuple[Any, dict[str, Any]] | None:
    """The variant and settings under which our own transformer computes just what `model` does, if any."""
    config = model.config
    architecture = type(model).__name__
    if architecture == "BertForMaskedLM":
        variant = "bert"
        activation = config.hidden_act
        epsilon = config.layer_norm_eps
        feed = config.intermediate_size
        usual = True
    elif architecture == "GPT2LMHeadModel":
        variant = "gpt2"
        activation = config.activation_function
        epsilon = config.layer_norm_epsilon
        feed = config.n_inner or 4 * config.n_embd
        usual = config.scale_attn_weights and not config.scale_attn_by_inverse_layer_idx
    else:
        return None
    if not usual or config.add_cross_attention or activation not in ("gelu", *_TANH_GELUS):
        return None
    return variant, {"feed_width": feed, "norm_epsilon": epsilon, "tanh_gelu": activation in _TANH_GELUS}
