"""Taps are autograd nodes that hand over a layer's input and its output's gradient.

A tap changes no value and no gradient, so a tapped model still trains in the ordinary way. Each tap has an
*anchor*, an empty tensor. Asking autograd for only the anchors' gradients runs every tap, and skips the work
of computing the summed weight gradients.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.overrides import TorchFunctionMode

from dp_sweeps.clipping.per_example import Outer, saturated
from dp_sweeps.clipping.rules import RULES, TRANSPOSED, Gradient


@dataclass(eq=False)
class Use:
    """One operation on trained parameters."""

    gradients: dict[Tensor, Gradient]  # by parameter
    rows: torch.Size  # its output's shape, without the features
    sinks: list[Tensor] = field(default_factory=list)  # the layer's sinks: see `_CompiledTap`
    receive: Callable[[Tensor, Tensor], None] | None = None
    anchor: Tensor = field(default_factory=lambda: torch.empty(0, requires_grad=True))


class Tap(Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, anchor: Tensor, use: Use) -> Tensor:
        ctx.save_for_backward(x)
        ctx.use = use
        return y.detach()  # A view could not be changed in place afterwards.

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.use.receive:
            ctx.use.receive(ctx.saved_tensors[0].detach(), g)
        return g, None, None, None


class _CompiledTap(Function):
    """A tap for compiled code, which cannot call back into Python.

    It returns the forms' tensors as the gradients of *sinks*. Those are dummy inputs of the right shapes,
    which hold no memory and do not affect the output.
    """

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, gradients: Sequence[Gradient], *sinks: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.gradients = gradients
        ctx.examples = len(sinks[0])
        ctx.ghost = len(sinks) > len(gradients)  # An `Outer` has two sinks.
        return y.clone()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.ghost:  # This is fused into the kernel that writes g.
            g = saturated(g)
        forms = [form_of(gradient, ctx.saved_tensors[0], g, ctx.examples) for gradient in ctx.gradients]
        return g, None, None, *(tensor for form in forms for tensor in form)


def form_of(gradient: Gradient, x: Tensor, g: Tensor, examples: int) -> Any:
    """One use's gradient for each example. Each example's rows must be adjacent in `x` and `g`."""
    if g.dtype == torch.float16:  # Its range is too narrow to hold a scaled factor.
        x = x.float() if x.is_floating_point() else x
        g = g.float()
    form = gradient(x.reshape(examples, -1, x.shape[-1]), g.reshape(examples, -1, g.shape[-1]))
    return form.cheapest() if isinstance(form, Outer) else form


@contextmanager
def watching(layer: nn.Module) -> Iterator[None]:
    """Tap each operation of `layer` on a trained parameter that a rule fits."""
    own = vars(layer).get("forward")
    if getattr(own, "__func__", None) is forward:  # Another Clipper's taps serve this one too.
        yield
        return
    # Unlike a closure, a method lets blocks share their compiled code, and survives copying and pickling.
    vars(layer).update(forward=MethodType(forward, layer), _own_forward=own, _sinks=[])
    yield
    del layer.forward, layer._own_forward, layer._sinks
    if own:
        layer.forward = own


def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
    untapped = layer._own_forward or partial(type(layer).forward, layer)
    if not torch.is_grad_enabled() or not any(p.requires_grad for p in layer.parameters(recurse=False)):
        return untapped(*args, **kwargs)
    if torch.compiler.is_compiling() and not layer._sinks:  # The compiler leaves this layer out.
        return torch.compiler.disable(forward)(layer, *args, **kwargs)
    with _Tapping(layer._sinks):
        return untapped(*args, **kwargs)


class _Tapping(TorchFunctionMode):
    def __init__(self, sinks: list[Tensor]) -> None:
        super().__init__()
        self.sinks = sinks

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        call = RULES[func](*args, **kwargs) if func in RULES and "out" not in kwargs else None
        if call is None:
            return func(*args, **kwargs)
        trained = [(w, gradient) for w, gradient in call.operands if w is not None and w.requires_grad]
        x = call.x
        device = x.device.type
        if call.product and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
            x = x.to(torch.get_autocast_dtype(device))  # The tap and the product then save one copy.
            args = [x if given is call.x else given for given in args]
        if torch.compiler.is_compiling():
            # Compiled code would sum the gradient of every weight that requires one.
            args = [given.detach() if isinstance(given, nn.Parameter) else given for given in args]
            kwargs = {name: v.detach() if isinstance(v, nn.Parameter) else v for name, v in kwargs.items()}
            return _CompiledTap.apply(func(*args, **kwargs), x, [each for _, each in trained], *self.sinks)
        y = func(*args, **kwargs)
        gradients = dict(_traced_back(*pair) for pair in trained)
        if not trained or None in gradients or len(gradients) < len(trained) or not y.numel():
            return y
        use = Use(gradients, y.shape[:-1], self.sinks)
        return Tap.apply(y, x, use.anchor, use)


def _traced_back(operand: Tensor, gradient: Gradient) -> tuple[Any, Gradient]:
    """Trace an operand back to its parameter, through casts, added constants and transposes, or give None."""
    parameter: Any = operand
    node: Any = operand.grad_fn
    size = operand.shape
    while node and (parameter := getattr(node, "variable", None)) is None:
        name = node.name()
        following = [each for each, _ in node.next_functions if each]
        transposes = name == "TBackward0" or (name == "PermuteBackward0" and node._saved_dims == (1, 0))
        if transposes and gradient in TRANSPOSED:
            size = size[::-1]
            gradient = TRANSPOSED[gradient]
        elif len(following) > 1 or not passes_gradient_on(node):
            return None, gradient
        (node,) = following
    return parameter if (parameter.shape, parameter.device) == (size, operand.device) else None, gradient


def passes_gradient_on(node: Any) -> bool:
    """Whether a node's inputs get its output's gradient as it is, summed over any broadcast dimensions."""
    if node.name() in ("AddBackward0", "AddBackward1"):
        return bool(getattr(node, "_saved_alpha", 1) == 1)
    return node.name() in ("ToCopyBackward0", "ExpandBackward0")
