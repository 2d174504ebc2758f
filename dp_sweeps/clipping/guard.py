"""Keeping every gradient but the private one out of a model that is being trained privately."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

_REFUSAL = (
    "This model belongs to a PrivateLoop, and a gradient from anywhere else would train it without privacy. "
    "Use `loop.backward(batch, losses_of)` in place of `loss.backward()`, `Clipper.backward` or a Trainer. "
    "To train it on public data, call `loop.clipper.remove()` first."
)
_guarded = WeakIdKeyDictionary()  # for each parameter, its Guard and the handle of its hook


class Guard:
    """Refuses the gradients of the parameters that it covers, except while it is `opened`."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)  # `_guarded` must not keep a model alive.
        self.is_open = False

    def parameters(self) -> list[nn.Parameter]:
        model = self._model()
        return [] if model is None else list(model.parameters())

    def cover(self) -> None:
        """Cover the trained parameters. A newer loop on the same model takes them over from an older one."""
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
    """For a Clipper, which writes `.grad` by itself and so meets no parameter's hook."""
    if _guarded and any(p in _guarded and not _guarded[p][0].is_open for p in model.parameters()):
        raise ValueError(_REFUSAL)


@cache
def _watch_optimizers() -> None:
    """A parameter that is added or unfrozen later, such as an adapter's, has no hook until the loop's next
    step. If it has a gradient before then, that came from elsewhere."""

    def refuse(*_: Any) -> None:
        for guard in {guard for guard, _ in _guarded.values()}:
            if any(p.requires_grad and p.grad is not None and p not in _guarded for p in guard.parameters()):
                raise ValueError(_REFUSAL)

    register_optimizer_step_pre_hook(refuse)
