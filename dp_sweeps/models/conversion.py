"""Our transformer's weights to and from Hugging Face's, through one table of names."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

from dp_sweeps.data.manifest import Special
from dp_sweeps.models.pretrained import reload
from dp_sweeps.models.transformer import NORM_EPSILON, ROTARY_BASE
from dp_sweeps.spec.shape import ModelSpec

_ENCODER_BLOCK = {
    "qkv": "attention.self",
    "attention_out": "attention.output.dense",
    "up": "intermediate.dense",
    "down": "output.dense",
}
# For each of their model types, the paths of our layers. A block's lie under "blocks".
_PATHS = {
    "bert": _ENCODER_BLOCK | {
        "embedding.tokens": "bert.embeddings.word_embeddings",
        "embedding.types": "bert.embeddings.token_type_embeddings",
        "embedding.positions": "bert.embeddings.position_embeddings",
        "embedding.norm": "bert.embeddings.LayerNorm",
        "blocks": "bert.encoder.layer",
        "attention_norm": "attention.output.LayerNorm",
        "feed_norm": "output.LayerNorm",
        "head.dense": "cls.predictions.transform.dense",
        "head.norm": "cls.predictions.transform.LayerNorm",
        "head.vocabulary": "cls.predictions.decoder",
    },
    "esm": _ENCODER_BLOCK | {
        "embedding.tokens": "esm.embeddings.word_embeddings",
        "blocks": "esm.encoder.layer",
        "attention_norm": "attention.LayerNorm",
        "feed_norm": "LayerNorm",
        "head.final_norm": "esm.encoder.emb_layer_norm_after",
        "head.dense": "lm_head.dense",
        "head.norm": "lm_head.layer_norm",
        "head.vocabulary": "lm_head.decoder",
        "head.vocabulary.bias": "lm_head",
    },
    "gpt2": {
        "embedding.tokens": "transformer.wte",
        "embedding.positions": "transformer.wpe",
        "blocks": "transformer.h",
        "attention_norm": "ln_1",
        "qkv": "attn.c_attn",
        "attention_out": "attn.c_proj",
        "feed_norm": "ln_2",
        "up": "mlp.c_fc",
        "down": "mlp.c_proj",
        "head.final_norm": "transformer.ln_f",
    },
    "gpt_neox": {
        "embedding.tokens": "gpt_neox.embed_in",
        "blocks": "gpt_neox.layers",
        "attention_norm": "input_layernorm",
        "qkv": "attention.query_key_value",
        "attention_out": "attention.dense",
        "feed_norm": "post_attention_layernorm",
        "up": "mlp.dense_h_to_4h",
        "down": "mlp.dense_4h_to_h",
        "head.final_norm": "gpt_neox.final_layer_norm",
    },
}  # fmt: skip


def paired_weights(weights: Mapping[str, Tensor], model: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Views of our `weights`, each with a view of the same weights in the Hugging Face `model`."""
    kind = model.config.model_type
    paths = _PATHS[kind]
    for name, weight in weights.items():
        ours = weight.detach()
        layer, part = name.rsplit(".", 1)
        if not layer.startswith("blocks."):
            path = paths.get(name) or paths.get(layer)
            module = model.get_submodule(path) if path else model.get_output_embeddings()
            yield ours, getattr(module, part).data[: len(ours)]
            continue
        _, index, layer = layer.split(".")
        module = model.get_submodule(f"{paths['blocks']}.{index}.{paths[layer]}")
        if kind == "gpt2":  # It stores each matrix transposed.
            yield ours, getattr(module, part).data.t()
        elif layer != "qkv":
            yield ours, getattr(module, part).data
        elif kind == "gpt_neox":  # It keeps each head's query, key and value together.
            heads = model.config.num_attention_heads
            theirs = getattr(module, part).data.unflatten(0, (heads, 3, -1))
            yield ours.unflatten(0, (3, heads, -1)), theirs.transpose(0, 1)
        else:
            for third, role in zip(ours.chunk(3), (module.query, module.key, module.value), strict=True):
                yield third, getattr(role, part).data


def to_hugging_face(shape: ModelSpec, weights: dict[str, Tensor], special: Special) -> Any:
    """Pretrained positions and token types that the data never reaches stay as they were."""
    model = copy.deepcopy(reload(shape)) if shape.pretrained else _blank(shape, special)
    if shape.rotary:  # They do not scale embeddings by √width. Fold it in, and out of a tied table's input.
        scale = shape.width**0.5
        norm = "head.final_norm" if shape.causal else "head.norm"
        weights = weights | {"embedding.tokens.weight": weights["embedding.tokens.weight"] * scale}
        if shape.tied:
            weights |= {name: weights[name] / scale for name in (f"{norm}.weight", f"{norm}.bias")}
    for ours, theirs in paired_weights(weights, model.to(next(iter(weights.values())).dtype)):
        theirs.copy_(ours)
    return model.eval()


def _blank(shape: ModelSpec, special: Special) -> Any:
    """`BertForMaskedLM` for the `bert` variant, `EsmForMaskedLM` for `rotary`, GPT-NeoX for `decoder`."""
    settings: dict[str, Any] = {
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "intermediate_size": 4 * shape.width,
        "max_position_embeddings": shape.seq_len,
        "layer_norm_eps": NORM_EPSILON,
        "tie_word_embeddings": shape.tied,
        "pad_token_id": special.pad,
    }
    if shape.causal:
        rope = {"rope_type": "default", "rope_theta": ROTARY_BASE, "partial_rotary_factor": 1.0}
        settings |= {"bos_token_id": special.cls, "eos_token_id": special.sep, "rope_parameters": rope}
        config = AutoConfig.for_model("gpt_neox", **settings, use_parallel_residual=False)
        return AutoModelForCausalLM.from_config(config)
    settings |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    if shape.rotary:
        settings |= {
            "position_embedding_type": "rotary",
            "token_dropout": False,
            "emb_layer_norm_before": False,
        }
        return AutoModelForMaskedLM.from_config(
            AutoConfig.for_model("esm", **settings, mask_token_id=special.mask)
        )
    model = AutoModelForMaskedLM.from_config(AutoConfig.for_model("bert", **settings))
    torch.nn.init.zeros_(model.bert.embeddings.token_type_embeddings.weight)
    return model
