"""Hugging Face's models: converting our transformer to and from them, and training any other as it is."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

from dp_sweeps.data.split import Special
from dp_sweeps.models import FlatModel
from dp_sweeps.models.pretrained import reload, trainable
from dp_sweeps.models.transformer import NORM_EPSILON, ROTARY_BASE
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.tasks import head_of
from dp_sweeps.tasks.objectives import Batch, at_positions, mean_losses, predictions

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
        esm = {"position_embedding_type": "rotary", "token_dropout": False, "emb_layer_norm_before": False}
        config = AutoConfig.for_model("esm", **settings | esm, mask_token_id=special.mask)
        return AutoModelForMaskedLM.from_config(config)
    model = AutoModelForMaskedLM.from_config(AutoConfig.for_model("bert", **settings))
    torch.nn.init.zeros_(model.bert.embeddings.token_type_embeddings.weight)
    return model


class HuggingFaceModel(FlatModel):
    def __init__(
        self,
        shape: ModelSpec,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        frozen_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(shape)
        self.model = trainable(shape)
        self.model.config.use_cache = False
        if self.model.config.model_type == "gpt_neox" and torch.device(device).type == "cpu":
            # The fused kernel computes the attention scores again for its backward pass, and may round them
            # differently. Pythia's scores are so large that the gradient is then wrong in its first digit.
            self.model.set_attn_implementation("eager")
        for layer in self.model.modules():
            if isinstance(layer, nn.Embedding):
                layer.padding_idx = None  # A decoder's examples may start with the padding token.
        self.flatten(device, dtype, frozen_dtype)

    def seed_dropout(self, seed: int) -> None:
        for index, layer in enumerate(self.modules()):
            if type(layer).__name__ == "SharedDropout":
                layer.seed = seed + index  # type: ignore[assignment]

    def outputs(self, batch: Batch) -> Tensor:
        """[B, K, outputs], at the positions to predict."""
        logits = self.model(input_ids=batch.ids_BS, attention_mask=batch.attend_BS.long()).logits
        return predictions(logits, batch.where_BK)

    def forward(self, batch: Batch) -> Tensor:
        """Only the predicted positions go through the vocabulary projection, where it is a layer."""
        if self.shape.labels:
            return mean_losses(self.outputs(batch), batch.labels_BK, head_of(self.shape))
        selected = False

        def select(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
            nonlocal selected
            selected = bool(inputs) and inputs[0].shape[:-1] == batch.ids_BS.shape
            return (at_positions(inputs[0], batch.where_BK), *inputs[1:]) if selected else None

        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(select) if head else nullcontext():
            logits = self.model(input_ids=batch.ids_BS, attention_mask=batch.attend_BS.long()).logits
        return mean_losses(logits if selected else at_positions(logits, batch.where_BK), batch.labels_BK)

    def hugging_face(self, special: Special) -> Any:
        model = trainable(self.shape).to(self.values.dtype)
        for name, view in self.named(self.values).items():
            model.get_parameter(name.removeprefix("model.")).data = view.to("cpu", copy=True)
        return model


class Llama(HuggingFaceModel):
    """Runs Llama's blocks without synchronising with the host, so that they can be compiled and replayed."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.model.set_attn_implementation("sdpa")  # The plain one is not causal without a mask.
        self._rope: dict[tuple, tuple[Tensor, Tensor]] = {}
        for block in self.model.get_decoder().layers:
            for norm in (block.input_layernorm, block.post_attention_layernorm):
                norm.register_forward_hook(_rounded)

    def forward(self, batch: Batch) -> Tensor:
        body = self.model.get_decoder()
        causal = getattr(self.model.config, "is_causal", True)
        x_BSD = body.embed_tokens(batch.ids_BS)
        key = (x_BSD.shape[1], x_BSD.dtype)
        if key not in self._rope:
            self._rope[key] = body.rotary_emb(x_BSD, torch.arange(x_BSD.shape[1], device=x_BSD.device)[None])
        for block in body.layers:  # Padding comes last, so no position that counts can see it.
            x_BSD = self.jit(_through)(block, x_BSD, self._rope[key], causal)
        x_BKD = self.jit(_features)(body.norm, x_BSD, batch.where_BK)
        return self.losses(x_BKD, self.model.get_output_embeddings(), batch.labels_BK)


def _rounded(_: nn.Module, inputs: tuple, x: Tensor) -> Tensor:
    """Autocast would round a copy for each projection. Those that share one also share its Gram matrix."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def _through(block: nn.Module, x_BSD: Tensor, rope: tuple[Tensor, Tensor], causal: bool) -> Tensor:
    return block(x_BSD, position_embeddings=rope, is_causal=causal)


def _features(norm: nn.Module, x_BSD: Tensor, where_BK: Tensor) -> Tensor:
    return norm(at_positions(x_BSD, where_BK))
