"""Scaling laws and compute plans for private language models. The public functions are in `api`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dp_sweeps.clipping.clipper import Clipper
    from dp_sweeps.training.loop import PrivateLoop

__all__ = ["Clipper", "PrivateLoop"]


def __getattr__(name: str) -> Any:
    """Both need torch, which planning and accounting should not wait for."""
    if name not in __all__:
        raise AttributeError(f"module 'dp_sweeps' has no attribute {name!r}")
    if name == "Clipper":
        from dp_sweeps.clipping.clipper import Clipper

        return Clipper
    from dp_sweeps.training.loop import PrivateLoop

    return PrivateLoop
