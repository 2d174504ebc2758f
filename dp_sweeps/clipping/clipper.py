"""`Clipper` clips each example's gradient exactly, and `Guard` keeps unclipped gradients out of a model."""

import math
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from dp_sweeps.clipping.graph import Graph, note_call
from dp_sweeps.clipping.mixing import Attribution, refuse_known_faults
from dp_sweeps.clipping.per_example import Dense, Jit, Outer, Saturated, squared_norms, uncompiled
from dp_sweeps.clipping.rules import linear_weight
from dp_sweeps.clipping.summing import Gradients, add_clipped, full_precision
from dp_sweeps.clipping.taps import Use, form_of, watching

_REFUSAL = (
    "This model belongs to a PrivateLoop, and a gradient from anywhere else would train it without privacy. "
    "Use `loop.backward(batch, losses_of)` in place of `loss.backward()`, `Clipper.backward` or a Trainer. "
    "To train it on public data, call `loop.clipper.remove()` first."
)
_guarded = WeakIdKeyDictionary()  # for each parameter, its Guard and the handle of its hook


class Clipper:
    """Sums the clipped per-example gradients of each parameter of `model` that requires a gradient.

    Make it before the forward pass. Each example then moves the sum by at most 1, whatever `clip_norm` is.
    It adds no noise: `PrivateLoop` does. The first batches take a few more passes, which check that the model
    keeps its examples apart; if it does not, or is used wrongly, `ValueError` says why.
    """

    def __init__(self, model: nn.Module, clip_norm: float = 1.0) -> None:
        if not 0 < clip_norm < math.inf:
            raise ValueError(f"clip_norm must be a finite number above 0, not {clip_norm}.")
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise ValueError("No parameter of the model requires a gradient, so there is nothing to clip.")
        refuse_known_faults(model)
        self.model = model
        self.clip_norm: Tensor | float = clip_norm
        self._attribution = Attribution(model)
        self._guard = Guard(model)
        self._pinned: list[tuple[Tensor, Any]] = []  # See `TransformerClipper`.
        self._jit: Jit = uncompiled
        self._attached: ExitStack | None = ExitStack()
        self._attached.enter_context(model.register_forward_hook(note_call, with_kwargs=True))
        for layer in model.modules():
            if list(layer.parameters(recurse=False)) and not list(layer.children()):
                self._attached.enter_context(watching(layer))

    def backward(
        self, losses: Tensor, rows_per_example: int = 1, *, return_norms: bool = False
    ) -> Tensor | None:
        """Add Σ g / max(clip_norm, ‖g‖) to `.grad`, where each g is the gradient of one example's loss.

        The model saw `rows_per_example` adjacent rows for each loss. An example whose gradient is not finite
        adds zero. No guarantee covers the norms, so they are returned only on request.
        """
        self._check_attached()
        refuse_if_guarded(self.model)
        if losses.dim() != 1 or (len(losses) and losses.grad_fn is None):
            raise ValueError(
                "backward takes a vector with one loss for each example, computed with gradients on. "
                f"This has shape {list(losses.shape)}, and requires_grad={losses.requires_grad}."
            )
        norms_B = losses.detach()
        if len(losses):
            with full_precision(losses.device):
                with _sealed(self.model):
                    uses = self._uses(Graph(losses), rows_per_example)
                gradients = {parameter: Gradients(each) for parameter, each in uses.items()}
                norms_B = add_clipped(gradients, self.clip_norm, self._jit)
        return norms_B if return_norms else None

    @property
    def slow_parameters(self) -> list[str]:
        """The parameters seen so far that no rule fits. They cost a backward pass for each example."""
        return [
            name for name, parameter in self.model.named_parameters() if parameter in self._attribution.slow
        ]

    def guard(self) -> "Guard":
        """Used by `PrivateLoop`. Until `remove`, the model accepts gradients only while the guard is open."""
        self._check_attached()
        self._guard.cover()
        return self._guard

    def remove(self) -> None:
        """Leave the model as it was found."""
        self._guard.remove()
        if self._attached:
            self._attached.close()
        self._attached = None
        for parameter in self.model.parameters():
            if parameter.grad_dtype is None:
                parameter.grad = None if parameter.grad is None else parameter.grad.to(parameter.dtype)
                parameter.grad_dtype = parameter.dtype

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _check_attached(self) -> None:
        if self._attached is None:
            raise ValueError("This Clipper was removed from its model. Make a new one.")

    def _uses(self, graph: Graph, rows_per_example: int) -> dict[Tensor, list[Any]]:
        """Each trained parameter's per-example gradients, as one form for each time that it was used."""
        pinned = [(parameter, form) for parameter, form in self._pinned if form[0] in graph.leaves]
        graph.leaves -= {parameter for parameter, _ in pinned}
        trained = self._attribution.settle(graph, rows_per_example)
        slow = [p for p in trained if p in self._attribution.slow]
        uses: dict[Tensor, list[Any]] = defaultdict(list)
        if slow and len(graph.losses) > 1:
            for parameter, dense in _one_by_one(graph.losses, slow, trained).items():
                uses[parameter] = [dense]
            slow = []
        # With a single example, a slow parameter's ordinary gradient is already that example's.
        sinks = [sink for _, form in pinned for sink in form]
        forms, found = self._forms(graph, trained, [*sinks, *slow])
        for own in forms.values():
            for parameter, form in own.items():
                uses[parameter].append(form)
        rest = iter(found)
        for parameter, form in pinned:
            uses[parameter].append(type(form)(*(next(rest) for _ in form)))
        uses |= {p: [Dense(g.to_dense()[None])] for p, g in zip(slow, rest, strict=True) if g is not None}
        if not uses:
            raise ValueError("The losses depend on no parameter of this Clipper's model.")
        return {parameter: uses[parameter] for parameter in self.model.parameters() if parameter in uses}

    def _forms(
        self, graph: Graph, trained: dict[Tensor, str], also: list[Tensor]
    ) -> tuple[dict[Use, dict[Tensor, Any]], tuple[Tensor, ...]]:
        """Run the backward pass. Return each use's forms, and the ordinary gradients of `also`."""
        forms: dict[Use, dict[Tensor, Any]] = {}
        arrived: dict[Use, Tensor] = {}

        def receive(use: Use, x: Tensor, g: Tensor) -> None:
            if use in arrived:  # The gradient was taken later in the graph: see `Graph.spread_shared_rows`.
                g = arrived.pop(use)
                x = x.expand(*g.shape[:-1], -1)
            forms[use] = {
                parameter: form_of(gradient, x, g, len(graph.losses))
                for parameter, gradient in use.gradients.items()
                if parameter in trained and parameter not in self._attribution.slow
            }

        with ExitStack() as undo:
            for use, node in graph.taps.items():
                use.receive = partial(receive, use)
                undo.callback(setattr, use, "receive", None)
                if getattr(node, "use", None) is not use:
                    hook = node.register_prehook(lambda gs, use=use: arrived.__setitem__(use, gs[0]))
                    undo.enter_context(hook)
            inputs = [*also, *(use.anchor for use in graph.taps)]
            found = torch.autograd.grad(graph.losses.sum(), inputs, allow_unused=True) if inputs else ()
        return forms, found[: len(also)]


class TransformerClipper(Clipper):
    """A faster `Clipper` for our own transformer and Llama, which are known to keep examples apart.

    It skips the checks that would wait for the GPU, and lets whole blocks be compiled.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._attribution.trusting = True

    def pin(self, losses: Tensor, rows_per_example: int, examples: int, jit: Jit) -> None:
        """Prepare the layers to be compiled for batches of `examples`, by giving them sinks.

        `_CompiledTap` explains sinks. Their shapes come from the uncompiled pass that gave `losses`. A layer
        that is then compiled must use its parameters only once, and must not be an embedding.
        """
        graph = Graph(losses)
        self._pinned = []
        self._jit = jit
        forms, _ = self._forms(graph, self._attribution.settle(graph, rows_per_example), [])
        assert not self.slow_parameters
        for use, own in forms.items():
            use.sinks.clear()
            for parameter, form in own.items():
                if isinstance(form, Dense | Outer):
                    sinks = [part.new_zeros(()).expand(examples, *part.shape[1:]) for part in form]
                    use.sinks += [sink.requires_grad_() for sink in sinks]
                    ghost = isinstance(form, Outer) and use.gradients[parameter] is linear_weight
                    self._pinned.append((parameter, (Saturated if ghost else type(form))(*sinks)))


@contextmanager
def _sealed(model: nn.Module) -> Iterator[None]:
    """Set `.grad` aside, and raise if anything writes to it meanwhile, since that would be unclipped."""
    kept = {name: (parameter, parameter.grad) for name, parameter in model.named_parameters()}
    try:
        for parameter, _ in kept.values():
            parameter.grad = None
        yield
        if written := [name for name, (parameter, _) in kept.items() if parameter.grad is not None]:
            raise ValueError(
                f"A layer runs a backward pass of its own, which gives {written[0]} a gradient that is not "
                "clipped. Reversible layers and reentrant checkpoints do so. Switch that off."
            )
    finally:
        for parameter, gradient in kept.values():
            parameter.grad = gradient


def _one_by_one(losses: Tensor, slow: list[Tensor], names: dict[Tensor, str]) -> dict[Tensor, Dense]:
    """The slow fallback, which is exact for any use of a parameter: one backward pass for each example."""
    each = {parameter: Dense(parameter.new_empty(len(losses), *parameter.shape)) for parameter in slow}
    for example, loss in enumerate(losses):
        gradients = torch.autograd.grad(loss, slow, retain_graph=True, materialize_grads=True)
        for form, gradient in zip(each.values(), gradients, strict=True):
            form.each_B[example] = gradient.to_dense()
    for parameter, form in each.items():
        if not squared_norms(form.each_B).isfinite().any():  # Since 0 × NaN is NaN, one example spoils all.
            raise ValueError(
                f"An example's gradient is not finite, and no rule keeps it apart from the others' in "
                f"{names[parameter]}. Pass one example at a time, or freeze that parameter."
            )
    return each


class Guard:
    """Raises if a backward pass reaches the model's parameters, except inside `opened`."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)  # `_guarded` must not keep a model alive.
        self.is_open = False

    def parameters(self) -> list[nn.Parameter]:
        model = self._model()
        return [] if model is None else list(model.parameters())

    def cover(self) -> None:
        """Hook the trained parameters. A newer guard on the same model takes them over from an older one."""
        _watch_optimizers()

        @unserializable_hook
        def refuse(_: Tensor) -> None:
            if not self.is_open:
                raise ValueError(_REFUSAL)

        for parameter in self.parameters():
            if parameter in _guarded:
                _guarded.pop(parameter)[1].remove()
            if parameter.requires_grad:
                _guarded[parameter] = self, parameter.register_hook(refuse)

    def remove(self) -> None:
        for parameter, (guard, hook) in list(_guarded.items()):
            if guard is self:
                hook.remove()
                del _guarded[parameter]

    @contextmanager
    def opened(self) -> Iterator[None]:
        self.is_open = True
        try:
            yield
        finally:
            self.is_open = False


def refuse_if_guarded(model: nn.Module) -> None:
    """A Clipper writes `.grad` directly, which triggers no hook, so it must ask."""
    if _guarded and any(p in _guarded and not _guarded[p][0].is_open for p in model.parameters()):
        raise ValueError(_REFUSAL)


@cache
def _watch_optimizers() -> None:
    """Make every optimizer refuse a guarded model's gradients that no hook could see.

    A parameter that is added or unfrozen later, such as an adapter's, has no hook until the loop's next step.
    If it has a gradient before then, that gradient was not clipped.
    """

    def refuse(*_: Any) -> None:
        for guard in {guard for guard, _ in _guarded.values()}:
            if any(p.requires_grad and p.grad is not None and p not in _guarded for p in guard.parameters()):
                raise ValueError(_REFUSAL)

    register_optimizer_step_pre_hook(refuse)
