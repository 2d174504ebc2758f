"""Clip the per-example gradients by their norm over all parameters, and add their sum to `.grad`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from dp_sweeps.clipping.per_example import Dense, Form, Jit, Runner, Squares, combined, uncompiled
from dp_sweeps.clipping.sliced_logits import Sliced

# For gradients this small, launching a kernel takes longer than running it, so they are stacked.
_SMALL = 2**15  # entries for one example
_SMALL_IN_ALL = 2**20  # entries for the batch


class Gradients:
    """One parameter's gradient for each example. It is computed once, unless the logits come in slices."""

    def __init__(self, uses: Sequence[Any]) -> None:
        self._uses = uses
        self._slices = next((use.slices() for use in uses if isinstance(use, Sliced)), [slice(None)])
        self.whole = self._form(self._slices[0]) if len(self._slices) == 1 else None

    def squares(self, run: Runner) -> Squares:
        if self.whole:
            return self.whole.squares(run)
        squares, margins = zip(*(self._form(examples).squares(run) for examples in self._slices), strict=True)
        return torch.cat(squares), None if margins[0] is None else torch.cat(margins, 1)

    def add_to(self, total: Tensor, scale_B: Tensor, run: Runner) -> None:
        for examples in self._slices:
            (self.whole or self._form(examples)).add_to(total, scale_B[examples].to(total.dtype), run)

    def _form(self, examples: slice) -> Form:
        return combined([
            use.of(examples) if isinstance(use, Sliced) else type(use)(*(part[examples] for part in use))
            for use in self._uses
        ])  # fmt: skip


@torch.no_grad()
def add_clipped(
    gradients: Mapping[Tensor, Gradients], clip_norm: Tensor | float, jit: Jit = uncompiled
) -> Tensor:
    """Add Σ g / max(c, ‖g‖) to each parameter's `.grad`, in float32 at least. Returns the norms."""
    run = Runner(jit)
    groups = _grouped(gradients)
    scale_B, norms_B = clipping_scale([each.squares(run) for _, each in groups], clip_norm)
    for parameters, each in groups:
        totals = [_total(parameter) for parameter in parameters]
        if len(totals) == 1:
            each.add_to(totals[0], scale_B, run)
        else:
            stacked = totals[0].new_zeros(len(totals), *totals[0].shape)
            each.add_to(stacked, scale_B, run)
            torch._foreach_add_(totals, stacked.unbind())
    return norms_B


def clipping_scale(squares: Sequence[Squares], clip_norm: Tensor | float) -> tuple[Tensor, Tensor]:
    """Each example's scale, 1 / max(clip_norm, ‖g‖), and its norm. The scale is 0 if the norm is not finite.

    The norm inside the scale is raised by margins for rounding, so no scaled gradient has a norm above 1.
    """
    # Rounding can leave a square that cancels to zero slightly negative. Minus infinity is an overflow.
    each_PB = torch.stack([square_B for square_B, _ in squares])
    square_B = each_PB.where(each_PB.isfinite(), torch.nan).clamp(min=0).sum(0)
    margins = [margins_2B for _, margins_2B in squares if margins_2B is not None]
    scaling_B, cancelling_B = torch.stack([square_B.new_zeros(2, len(square_B)), *margins]).sum(0)
    slack = 1 + 16 * torch.finfo(square_B.dtype).eps  # for rounding in the sums above
    bound_B = ((square_B + cancelling_B).sqrt() + scaling_B.sqrt()) * slack
    return torch.where(bound_B.isfinite(), bound_B.clamp(min=clip_norm).reciprocal(), 0), square_B.sqrt()


def _grouped(gradients: Mapping[Tensor, Gradients]) -> list[tuple[list[Tensor], Gradients]]:
    """Small parameters of one shape, such as biases and adapters, are stacked and treated as one."""
    groups = []
    small: dict[tuple, dict[Tensor, Tensor]] = defaultdict(dict)
    for parameter, each in gradients.items():
        form = each.whole
        size = parameter.shape
        each_B = form.each_B if isinstance(form, Dense) and size.numel() <= _SMALL else None
        if each_B is not None and each_B.shape[1:] == size and each_B.numel() <= _SMALL_IN_ALL:
            small[size, parameter.dtype, parameter.device, each_B.dtype][parameter] = each_B
        else:
            groups.append(([parameter], each))
    for alike in small.values():
        first_B, *others = alike.values()
        each_B = torch.stack([first_B, *others], 1) if others else first_B
        groups.append((list(alike), Gradients([Dense(each_B)])))
    return groups


def _total(parameter: Tensor) -> Tensor:
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    if dtype != parameter.dtype:  # Rounding the sum would let one example move it by more than 1.
        parameter.grad_dtype = None
    total = torch.zeros_like(parameter, dtype=dtype) if parameter.grad is None else parameter.grad.to(dtype)
    parameter.grad = total
    return total


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Switch off autocast and TensorFloat-32, which would round a norm's products, and restore them after."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    each_before = [backend.fp32_precision for backend in backends]
    before = "highest"
    with suppress(RuntimeError):  # torch raises if the backends were set separately.
        before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.set_float32_matmul_precision(before)
        for backend, precision in zip(backends, each_before, strict=True):
            backend.fp32_precision = precision
