"""A rule for each kind of layer: how its input and its output's gradient give each example's gradients.

A layer's kind is the torch function that it calls on its parameters, and not its class. So a subclass that
scales an embedding or rewrites a product is clipped for what it really computes. A rule takes that function's
arguments, and answers `None` for a call that it does not fit.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dp_sweeps.clipping.per_example import Dense, Outer, Rows, at_least_fp32

Gradient = Callable[[Tensor, Tensor], Any]  # from x_BSI and g_BSO to a form of `per_example`


class Call(NamedTuple):
    """An operation that treats each row of `x` separately, and the rule for each of its weights."""

    x: Tensor
    operands: Sequence[tuple[Tensor | None, Gradient]]
    product: bool = False  # whether autocast rounds `x` first


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Call | None:
    if weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    return Call(input, [(weight, linear_weight), (bias, _shift)], product=True)


def _matmul(input: Tensor, other: Tensor) -> Call | None:
    return Call(input, [(other, _transposed_weight)], product=True) if other.dim() == 2 else None


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **scales: Any) -> Call | None:
    if scales or input.shape != mat2.shape[1:]:
        return None
    return Call(mat1, [(mat2, _transposed_weight), (input, _shift)], product=True)


def _embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None, **_: Any) -> Call:
    padding = None if padding_idx is None else padding_idx % len(weight)
    return Call(input[..., None], [(weight, partial(_table, padding))])


def _norm(
    normalise: Callable[..., Tensor],
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float | None = None,
) -> Call | None:
    if len(normalized_shape) != 1:
        return None
    return Call(input, [(weight, partial(_norm_gain, normalise, eps)), (bias, _shift)])


def _elementwise(gradient: Gradient, input: Any, other: Any, **options: Any) -> Call | None:
    """A vector that scales or shifts every row, as in the hand-written RMSNorm of many models."""
    if options or not (isinstance(input, Tensor) and isinstance(other, Tensor)):
        return None
    vector, x = (input, other) if input.dim() == 1 else (other, input)
    return Call(x, [(vector, gradient)]) if x.dim() > 1 and vector.shape == x.shape[-1:] else None


def linear_weight(x_BSI: Tensor, g_BSO: Tensor) -> Outer:
    return Outer(g_BSO, x_BSI)


def _transposed_weight(x_BSI: Tensor, g_BSO: Tensor) -> Outer:
    return Outer(x_BSI, g_BSO)


def _shift(_: Tensor, g_BSD: Tensor) -> Dense:
    return Dense(at_least_fp32(g_BSD).sum(1))


def _gain(x_BSD: Tensor, g_BSD: Tensor) -> Dense:
    return Dense((at_least_fp32(g_BSD) * x_BSD).sum(1))


def _norm_gain(normalise: Callable[..., Tensor], eps: float | None, x_BSD: Tensor, g_BSD: Tensor) -> Dense:
    return Dense(normalise(at_least_fp32(x_BSD), x_BSD.shape[2:], eps=eps).mul_(g_BSD).sum(1))


def _table(padding: int | None, ids_BS1: Tensor, g_BSD: Tensor) -> Rows:
    if padding is not None:
        g_BSD = torch.where(ids_BS1 == padding, 0, g_BSD)
    return Rows(ids_BS1[..., 0].long().contiguous(), at_least_fp32(g_BSD))


TRANSPOSED: dict[Gradient, Gradient] = {linear_weight: _transposed_weight, _transposed_weight: linear_weight}
RULES: dict[Callable[..., Any], Callable[..., Call | None]] = {
    F.linear: _linear,
    torch.addmm: _addmm,
    F.embedding: _embedding,
    F.layer_norm: partial(_norm, F.layer_norm),
    F.rms_norm: partial(_norm, F.rms_norm),
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__], _matmul),
    **dict.fromkeys([torch.mul, Tensor.mul, Tensor.__mul__], partial(_elementwise, _gain)),
    **dict.fromkeys([torch.add, Tensor.add, Tensor.__add__], partial(_elementwise, _shift)),
}
