"""Optimizers. Each updates one flat vector of trained parameters, and sees only noisy gradients."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from dp_sweeps.spec.run import OptimizerSpec


class Optimizer(ABC):
    state_names: ClassVar[tuple[str, ...]]  # in a checkpoint; each is a tensor like `values`

    def __init__(self, values: Tensor, settings: OptimizerSpec) -> None:
        self.values = values
        self.settings = settings
        names = (*self.state_names, "average") if settings.average else self.state_names
        self.state = {name: torch.zeros_like(values) for name in names}

    def reset(self) -> None:
        for tensor in self.state.values():
            tensor.zero_()

    def step(self, gradient: Tensor, learning_rate: float, update: int, part: slice = slice(None)) -> None:
        """Make the update with this number, counted from 1, to `part`, without waiting for the device.

        The average is Shamir and Zhang's polynomial-decay average (arXiv 1212.1824): the weights of update t
        count about as t^(1/average − 1). That does not depend on the run's length.
        """
        self._update(gradient, learning_rate, update, part)
        if share := self.settings.average:
            self.state["average"][part].lerp_(self.values[part], 1 / (1 + share * (update - 1)))

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Meanwhile, `values` holds the average of the weights, if one is kept."""
        if not self.settings.average:
            yield
            return
        latest = self.values.clone()
        self.values.copy_(self.state["average"])
        try:
            yield
        finally:
            self.values.copy_(latest)

    @abstractmethod
    def _update(self, gradient: Tensor, learning_rate: float, update: int, part: slice) -> None: ...


class Adam(Optimizer):
    """With weight decay, it is AdamW."""

    state_names = ("mean", "square")

    def _update(self, gradient: Tensor, learning_rate: float, update: int, part: slice) -> None:
        updates_before = gradient.new_full((), update - 1)
        beta1, beta2 = self.settings.betas
        mean, square = (self.state[name][part] for name in self.state_names)
        adamw(
            [self.values[part]], [gradient[part]], [mean], [square], [], [updates_before],
            lr=learning_rate, beta1=beta1, beta2=beta2, eps=1e-8, weight_decay=self.settings.weight_decay,
            amsgrad=False, maximize=False, fused=True,
        )  # fmt: skip


class Momentum(Optimizer):
    """It steps along a moving average of the gradients, which decays by the first of `betas`."""

    state_names = ("mean",)

    def _update(self, gradient: Tensor, learning_rate: float, update: int, part: slice) -> None:
        mean = self.state["mean"][part].lerp_(gradient[part], 1 - self.settings.betas[0])
        self.values[part].sub_(mean, alpha=learning_rate)


def optimizer_for(values: Tensor, settings: OptimizerSpec) -> Optimizer:
    classes: dict[str, type[Optimizer]] = {"adam": Adam, "adamw": Adam, "momentum": Momentum}
    return classes[settings.name](values, settings)
