"""Any architecture but ours, run as Hugging Face's own code."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from dp_sweeps.data.manifest import Special
from dp_sweeps.models.flat import FlatModel, mean_losses
from dp_sweeps.models.pretrained import trainable
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.tasks import head_of
from dp_sweeps.tasks.objectives import Batch, at_positions, predictions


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
        for layer in self.model.modules():
            if isinstance(layer, nn.Embedding):
                layer.padding_idx = None  # A decoder's examples may start with the padding token.
        self.flatten(device, dtype, frozen_dtype)

    def seed_dropout(self, seed: int) -> None:
        for index, layer in enumerate(self.modules()):
            if type(layer).__name__ == "SharedDropout":
                layer.seed = seed + index  # type: ignore[assignment]

    def forward(self, batch: Batch) -> Tensor:
        """Only the predicted positions go through the vocabulary projection, where it is a layer."""
        inputs = {"input_ids": batch.ids_BS, "attention_mask": batch.attend_BS.long()}
        if self.shape.labels:
            outputs_BKC = predictions(self.model(**inputs).logits, batch.where_BK)
            return mean_losses(outputs_BKC, batch.labels_BK, head_of(self.shape))
        selected = False

        def select(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
            nonlocal selected
            selected = bool(inputs) and inputs[0].shape[:-1] == batch.ids_BS.shape
            return (at_positions(inputs[0], batch.where_BK), *inputs[1:]) if selected else None

        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(select) if head else nullcontext():
            logits = self.model(**inputs).logits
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
