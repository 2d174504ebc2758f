"""Our transformer and Hugging Face's models, with the one interface that the trainer asks of both."""

from abc import ABC, abstractmethod
from typing import Any, Self

import torch
from torch import Tensor, nn

from dp_sweeps.clipping.per_example import Jit, uncompiled
from dp_sweeps.clipping.sliced_logits import mean_cross_entropy
from dp_sweeps.data.split import Special
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.tasks.objectives import Batch, mean_losses


class FlatModel(nn.Module, ABC):
    """A module whose trained parameters are views of `values`, in the order of `parameters()`.

    Gradients, noise, the optimizer's state and checkpoints share that layout, so each is one tensor and one
    kernel. Frozen parameters are not in it, so none of those can reach them.
    """

    def __init__(self, shape: ModelSpec) -> None:
        super().__init__()
        self.shape = shape
        self.fused_loss = True
        self.jit: Jit = uncompiled  # All blocks share what it compiles.

    def flatten(
        self, device: torch.device | str, dtype: torch.dtype, frozen_dtype: torch.dtype | None = None
    ) -> None:
        self.trained = {name: p for name, p in self.named_parameters() if p.requires_grad}
        self._start = [parameter.data for parameter in self.trained.values() if self.shape.pretrained]
        for parameter in self.parameters():
            narrow = not parameter.requires_grad and parameter.dim() > 1
            parameter.data = parameter.data.to(device, frozen_dtype if narrow and frozen_dtype else dtype)
        for name, buffer in self.named_buffers(remove_duplicate=False):
            owner, _, attribute = name.rpartition(".")
            moved = buffer.to(device, dtype if buffer.is_floating_point() else None)
            setattr(self.get_submodule(owner), attribute, moved)
        self.values = torch.cat([parameter.detach().flatten() for parameter in self.trained.values()])
        for name, view in self.named(self.values).items():
            self.trained[name].data = view

    def named(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of a vector laid out like `values`."""
        parts = flat.split([parameter.numel() for parameter in self.trained.values()])
        return {name: part.view_as(p) for (name, p), part in zip(self.trained.items(), parts, strict=True)}

    def initialise(self, seed: int) -> Self:
        """Set `values` to the start of a run."""
        for view, start in zip(self.named(self.values).values(), self._start, strict=True):
            view.copy_(start)
        return self

    def losses(self, x_BKD: Tensor, vocabulary: nn.Linear, labels_BK: Tensor) -> Tensor:
        if self.fused_loss:
            return mean_cross_entropy(x_BKD, vocabulary, labels_BK, self.jit)
        return mean_losses(vocabulary(x_BKD), labels_BK)

    def seed_dropout(self, seed: int) -> None:
        """Set the masks for a step, in a model that drops out."""

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """Each example's mean loss over its labels, or zero if it has none."""

    @abstractmethod
    def hugging_face(self, special: Special) -> Any:
        """A stock Hugging Face model with the present weights and the same logits."""
