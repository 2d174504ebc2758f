"""A vocabulary projection fused with its loss, since the logits are a model's largest tensor by far.

Where the logits fit in `MOST_LOGITS`, they are computed once and only their gradient is kept.
Otherwise only a slice of the examples has logits at a time, and each use computes them again.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import Function

from dp_sweeps.clipping import per_example
from dp_sweeps.clipping.per_example import Dense, Jit, Outer, Saturated, at_least_fp32, uncompiled
from dp_sweeps.clipping.taps import Tap, Use

MOST_LOGITS = {"cpu": 2**27, "cuda": 2**32}  # how many logits to hold at once
# Tensor cores need rows that are multiples of 16 bytes. So in bf16 the vocabulary is padded for the logits,
# and the positions for their Gram matrix in float32.
MULTIPLES = {"vocabulary": 8, "positions": 4}


def mean_cross_entropy(x_BKD: Tensor, layer: nn.Linear, labels_BK: Tensor, jit: Jit) -> Tensor:
    """Each example's mean loss for the logits `layer(x)`. A negative label is left out."""
    device = x_BKD.device.type
    if torch.is_autocast_enabled(device):
        x_BKD = x_BKD.to(torch.get_autocast_dtype(device))
    spare = -x_BKD.shape[1] % MULTIPLES["positions"]
    if x_BKD.dtype == torch.bfloat16 and spare:
        x_BKD = F.pad(x_BKD, (0, 0, 0, spare))
        labels_BK = F.pad(labels_BK, (0, spare), value=-1)
    with torch.autocast(device, enabled=False):
        logits = _Logits(x_BKD.detach(), layer, labels_BK, jit)
        losses, pulls = zip(*map(logits.forward, logits.slices), strict=True)
        if not torch.is_grad_enabled():
            return torch.cat(losses)
        losses_B = _Pulled.apply(torch.cat(losses), x_BKD, torch.cat(pulls) if pulls[1:] else pulls[0])
    rules: Any = [(layer.weight, logits.weight_gradient), (layer.bias, logits.bias_gradient)]
    trained = {each: rule for each, rule in rules if each is not None and each.requires_grad}
    if not trained:
        return losses_B
    use = Use(trained, losses_B.shape)
    losses_B = losses_B + _ToLayer.apply(layer.weight, layer.bias, logits)
    return Tap.apply(losses_B[:, None], x_BKD, use.anchor, use)[:, 0]


class Sliced(NamedTuple):
    """An `Outer` whose left factor, the logits' gradient, is computed for a slice of examples at a time."""

    logits: "_Logits"
    right_BSD: Tensor

    def slices(self) -> list[slice]:
        return _slices(self.right_BSD, len(self.logits.weight_VD))

    def of(self, examples: slice) -> Outer:
        each = len(self.logits.x_BKD) // len(self.right_BSD)
        g_BKV = self.logits.gradient(slice(examples.start * each, examples.stop * each))
        right_BSD = self.right_BSD[examples]
        kind = Outer if self.logits.jit is uncompiled else Saturated
        return kind(g_BKV.view(*right_BSD.shape[:2], -1).to(right_BSD.dtype), right_BSD)


class _Logits:
    """Computes the losses and the logits' gradient by hand, outside autograd."""

    def __init__(self, x_BKD: Tensor, layer: nn.Linear, labels_BK: Tensor, jit: Jit) -> None:
        self.x_BKD = x_BKD
        self.jit = jit
        self.vocab_size = len(layer.weight)
        self._labels_BK = labels_BK
        self.weight_VD = layer.weight.detach().to(x_BKD.dtype)
        self._bias_V = None if layer.bias is None else layer.bias.detach().to(x_BKD.dtype)
        spare = -self.vocab_size % MULTIPLES["vocabulary"]
        if x_BKD.dtype == torch.bfloat16 and spare:
            bias_V = x_BKD.new_zeros(self.vocab_size) if self._bias_V is None else self._bias_V
            self._bias_V = F.pad(bias_V, (0, spare), value=-torch.inf)
            self.weight_VD = F.pad(self.weight_VD, (0, 0, 0, spare))
        self.slices = _slices(x_BKD, len(self.weight_VD))
        self._kept_BKV: Tensor | None = None

    def forward(self, rows: slice) -> tuple[Tensor, Tensor | None]:
        """The losses of these rows and, if gradients are on, their gradient with respect to x."""
        losses_B, g_BKV = self._computed(rows)
        if len(self.slices) == 1:
            self._kept_BKV = g_BKV
        return losses_B, g_BKV @ self.weight_VD if torch.is_grad_enabled() else None

    def gradient(self, rows: slice) -> Tensor:
        return self._computed(rows)[1] if self._kept_BKV is None else self._kept_BKV[rows]

    def weight_gradient(self, _: Tensor | None, g: Tensor) -> Sliced:
        right_BKD = self.jit(_weighted)(self.x_BKD, g.reshape(-1, 1, 1))
        return Sliced(self, right_BKD.reshape(len(g), -1, right_BKD.shape[2]))

    def bias_gradient(self, _: Tensor | None, g: Tensor) -> Dense:
        sums = [self.jit(_over_positions)(self.gradient(rows), g.flatten()[rows]) for rows in self.slices]
        each_BV = torch.cat(sums) if sums[1:] else sums[0]
        return Dense(each_BV if len(each_BV) == len(g) else each_BV.unflatten(0, (len(g), -1)).sum(1))

    def _computed(self, rows: slice) -> tuple[Tensor, Tensor]:
        compute = _in_place if self.jit is uncompiled else self.jit(_fused)
        return compute(self.x_BKD[rows], self.weight_VD, self._bias_V, self._labels_BK[rows])


class _Pulled(Function):
    """Connects losses to x in the autograd graph, given their gradient with respect to x (the `pull`)."""

    @staticmethod
    def forward(ctx: Any, losses_B: Tensor, x_BKD: Tensor, pull_BKD: Tensor) -> Tensor:
        ctx.save_for_backward(pull_BKD)
        return losses_B.clone()

    @staticmethod
    def backward(ctx: Any, g_B: Tensor) -> tuple[None, Tensor, None]:
        (pull_BKD,) = ctx.saved_tensors
        return None, torch.mul(pull_BKD, g_B[:, None, None], out=torch.empty_like(pull_BKD)), None


class _ToLayer(Function):
    """Adds zero to the losses, so that an ordinary backward pass still gives the layer its gradients."""

    @staticmethod
    def forward(ctx: Any, weight_VD: Tensor, bias_V: Tensor | None, logits: _Logits) -> Tensor:
        ctx.logits = logits
        return at_least_fp32(weight_VD.new_zeros(len(logits.x_BKD)))

    @staticmethod
    def backward(ctx: Any, g_B: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        logits = ctx.logits
        weight_VD = bias_V = None
        if ctx.needs_input_grad[0]:
            sliced = logits.weight_gradient(None, g_B)
            forms = map(sliced.of, sliced.slices())
            parts = (per_example.fp32_product(g.flatten(0, 1).T, x.flatten(0, 1)) for g, x in forms)
            weight_VD = sum(parts, next(parts))[: logits.vocab_size]
        if ctx.needs_input_grad[1]:
            bias_V = logits.bias_gradient(None, g_B).each_B.sum(0)[: logits.vocab_size]
        return weight_VD, bias_V, None


def _slices(x_BSD: Tensor, vocab_size: int) -> list[slice]:
    count = max(1, MOST_LOGITS[x_BSD.device.type] // (x_BSD.shape[1] * vocab_size))
    return [slice(start, start + count) for start in range(0, len(x_BSD), count)]


def _weighted(x: Tensor, weights: Tensor) -> Tensor:
    return (x * weights).to(x.dtype)


def _over_positions(g_BKV: Tensor, weights_B: Tensor) -> Tensor:
    return at_least_fp32(g_BKV).sum(1) * weights_B[:, None]


def _shares(labels_BK: Tensor, dtype: torch.dtype) -> Tensor:
    """Each position's weight in its example's mean loss."""
    used_BK1 = (labels_BK >= 0)[..., None].to(dtype)
    return used_BK1 / used_BK1.sum(1, keepdim=True).clamp(min=1)


def _in_place(x_BKD: Tensor, weight_VD: Tensor, bias_V: Any, labels_BK: Tensor) -> tuple[Tensor, Tensor]:
    """The losses, and their gradient in the logits: (softmax − one-hot) / the example's number of labels."""
    logits_BKV = at_least_fp32(F.linear(x_BKD, weight_VD, bias_V))
    share_BK1 = _shares(labels_BK, logits_BKV.dtype)
    labels_BK1 = labels_BK.clamp(min=0)[..., None]
    at_label_BK1 = logits_BKV.sub_(logits_BKV.amax(2, keepdim=True)).gather(2, labels_BK1)
    total_BK1 = logits_BKV.exp_().sum(2, keepdim=True)
    g_BKV = logits_BKV.mul_(share_BK1 / total_BK1).scatter_add_(2, labels_BK1, -share_BK1)
    return ((total_BK1.log() - at_label_BK1) * share_BK1).sum((1, 2)), g_BKV.to(x_BKD.dtype)


def _fused(x_BKD: Tensor, weight_VD: Tensor, bias_V: Any, labels_BK: Tensor) -> tuple[Tensor, Tensor]:
    """As `_in_place`, but without gather or scatter, so that all but the product compiles into one kernel."""
    logits_BKV = at_least_fp32(F.linear(x_BKD, weight_VD, bias_V))
    share_BK1 = _shares(labels_BK, logits_BKV.dtype)
    is_label_BKV = torch.arange(len(weight_VD), device=x_BKD.device) == labels_BK[..., None]
    most_BK1 = logits_BKV.amax(2, keepdim=True)
    total_BK1 = (logits_BKV - most_BK1).exp().sum(2, keepdim=True)
    at_label_BK1 = logits_BKV.where(is_label_BKV, 0).sum(2, keepdim=True)
    g_BKV = ((logits_BKV - most_BK1).exp() / total_BK1 - is_label_BKV.to(share_BK1.dtype)) * share_BK1
    losses_B = ((total_BK1.log() + most_BK1 - at_label_BK1) * share_BK1).sum((1, 2))
    return losses_B, per_example.saturated(g_BKV).to(x_BKD.dtype)
