"""LoRA, through PEFT."""

import warnings
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from dp_sweeps.spec import InputError
from dp_sweeps.spec.shape import Lora

# PEFT warns that an adapter unties the embedding from the output layer. `merged` takes care of that.
warnings.filterwarnings("ignore", r".*(tie_word_embeddings|no longer tied)", module="peft")


def with_adapter(
    model: Any, lora: Lora, task_type: str | None, fresh: list[str], fixed: list[str], revision: str | None
) -> Any:
    """A new adapter always starts alike. Layers with `fresh` weights are trained whole, `fixed` ones not."""
    targets = lora.target_modules
    config = LoraConfig(
        task_type=task_type,
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=targets if isinstance(targets, str) else list(targets),
        modules_to_save=sorted({*lora.modules_to_save, *(name.rpartition(".")[0] for name in fresh)}) or None,
        exclude_modules=sorted(set(fixed)) or None,
        use_rslora=lora.use_rslora,
        use_dora=lora.use_dora,
    )
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT sets it by itself, for GPT-2.
        torch.manual_seed(0)
        try:
            adapted = get_peft_model(model, config, revision=revision)
        except ValueError as error:
            raise InputError(f"Cannot add the adapter: {str(error).splitlines()[0][:300]}") from None
    for name, layer in list(adapted.named_modules()):
        if name.endswith("lora_dropout") and lora.dropout:
            layer["default"] = SharedDropout(lora.dropout)
    return adapted.eval()


def merged(adapted: Any) -> Any:
    """The base model with its adapter merged in. The weights that it was given are not written to.

    An adapter may change a tied embedding or output layer alone, and the two are then no longer tied.
    """
    for layer in adapted.modules():
        if isinstance(layer, LoraLayer):
            base = layer.get_base_layer()
            for name, weight in list(base.named_parameters(recurse=False)):
                setattr(base, name, nn.Parameter(weight.detach().clone()))
    model = adapted.merge_and_unload()
    table = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if head is not None and head.weight is not table.weight:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        if getattr(head, "bias", None) is not None:  # BERT's head holds this bias twice.
            head.bias = nn.Parameter(head.bias.detach().clone())
    return model


class SharedDropout(nn.Module):
    """Dropout whose mask follows from a seed, and is the same for all of a step's examples.

    With masks from one stream, an example's would depend on who came before it in the batch.
    """

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.seed: int | None = None  # Without one it is off.

    def forward(self, x: Tensor) -> Tensor:
        if self.seed is None or not torch.is_grad_enabled():
            return x
        generator = torch.Generator(x.device).manual_seed(self.seed)
        kept = torch.rand(x.shape[1:], generator=generator, device=x.device) >= self.rate
        return x * (kept / (1 - self.rate)).to(x.dtype)
