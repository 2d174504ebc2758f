"""Inspect the autograd graph behind some losses: which taps it holds, and whose rows each one saw."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from dataclasses import is_dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dp_sweeps.clipping.taps import Use, passes_gradient_on

_MOVES_ROWS = re.compile("Index|Scatter|MaskedScatter|Gather|Cat")  # prefixes of autograd nodes' names


class ModelCall(NamedTuple):
    model: nn.Module
    arguments: tuple[tuple, dict[str, Any]]


def note_call(model: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
    """A forward hook that stores the model's arguments in the graph, so that they are freed with it."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(note_call)(model, args, kwargs, output)
    call = ModelCall(model, (args, kwargs))
    for tensor in tensors_in(output):
        if tensor.grad_fn:
            tensor.grad_fn.metadata[ModelCall] = call  # type: ignore[index]


def mapped(function: Callable[[Tensor], Any], nested: Any) -> Any:
    """A copy of a model's arguments or results, with `function` applied to each tensor."""
    if isinstance(nested, Tensor):
        return function(nested)
    if isinstance(nested, list | tuple):
        parts = [mapped(function, part) for part in nested]
        return getattr(nested, "_make", type(nested))(parts)
    if isinstance(nested, MutableMapping):
        duplicate = copy.copy(nested)
        for key, part in nested.items():
            duplicate[key] = mapped(function, part)
        return duplicate
    if is_dataclass(nested) and hasattr(nested, "__dict__") and not isinstance(nested, type):
        record = copy.copy(nested)
        vars(record).update(mapped(function, vars(nested)))
        return record
    return nested


def tensors_in(nested: Any) -> list[Tensor]:
    found: list[Tensor] = []
    mapped(lambda tensor: found.append(tensor) or tensor, nested)  # type: ignore[func-returns-value]
    return [tensor for tensor in found if tensor.dim() and not tensor.is_nested]


class Graph:
    def __init__(self, losses: Tensor) -> None:
        self.losses = losses
        self.taps: dict[Use, Any] = {}  # the node that receives each use's output gradient
        self.leaves: set[Tensor] = set()  # tensors that the losses depend on without passing a tap
        self.outputs: dict[Any, ModelCall] = {}  # the model call that produced each output node
        self._consumers: dict[Any, list[Any]] = defaultdict(list, {losses.grad_fn: []})
        pending: list[Any] = [losses.grad_fn]
        while pending:
            node = pending.pop()
            following = node.next_functions
            if not following and hasattr(node, "variable"):
                self.leaves.add(node.variable)
            elif isinstance(getattr(node, "use", None), Use):
                self.taps[node.use] = node
                following = following[1:2]  # Skip the tapped operation, and go on from its input.
            elif node.name() == "CheckpointFunctionBackward":
                raise ValueError(
                    "Reentrant gradient checkpointing hides its layers from the Clipper. Pass "
                    "`use_reentrant=False`, which is the default of `gradient_checkpointing_enable()`."
                )
            if ModelCall in node.metadata:
                self.outputs[node] = node.metadata[ModelCall]
            for earlier, _ in following:
                if earlier is not None:
                    if earlier not in self._consumers:
                        pending.append(earlier)
                    self._consumers[earlier].append(node)

    def spread_shared_rows(self, rows: int) -> None:
        """Move the tap of a layer whose output is broadcast over the batch to a point after the broadcast.

        Most models look up position embeddings once, and add them to every example. At the layer itself, the
        examples' gradients have already been summed.
        """
        for use, node in self.taps.items():
            size = node._input_metadata[0].shape
            while use.rows[:-1].numel() == 1 and len(self._consumers[node]) == 1:
                node = self._consumers[node][0]
                if not passes_gradient_on(node):
                    break
                if list(node._input_metadata[0].shape) == [rows, *size[-2:]] and len(size) > 1:
                    self.taps[use] = node
                    use.rows = torch.Size([rows, size[-2]])
                    break

    def misshapen(self, rows: int) -> list[Use]:
        """The uses whose input does not split into `rows` equal parts, or does so only by chance."""
        sizes = [*(use.rows for use in self.taps), *(tensor.shape for tensor in self.inputs())]
        lengths = {size[:2].numel() for size in sizes if size[:1] == (rows,)} | {rows}

        def fits(use: Use) -> bool:
            if len(use.rows) > 1:
                return use.rows[0] % rows == 0
            return use.rows.numel() in lengths and not any(map(_moves_rows, self._while_flat(self.taps[use])))

        return [use for use in self.taps if not fits(use)]

    def unsteady(self) -> list[Use]:
        """The uses whose rows may be selected or ordered by the data. Each batch must check them again."""
        movers = [node for node in self._consumers if _moves_rows(node)]
        if any(map(_reorders, movers)):
            return list(self.taps)
        # A flat list that is never folded back into a batch may be a selection, as in head(hidden[mask]).
        flat = [use for use in self.taps if len(use.rows) == 1] if movers else []
        return [
            use for use in flat if all(_dimensions(node) <= 2 for node in self._while_flat(self.taps[use]))
        ]

    def _while_flat(self, tap: Any) -> set[Any]:
        """The nodes after a tap, up to and including the first on each path whose result is not a matrix."""
        pending = list(self._consumers[tap])
        seen = set()
        while pending:
            node = pending.pop()
            seen.add(node)
            if _dimensions(node) == 2:
                pending += set(self._consumers[node]) - seen
        return seen

    def inputs(self) -> list[Tensor]:
        return tensors_in([call.arguments for call in self.outputs.values()])

    def probe(self, nodes: list[Any], inputs: list[Tensor]) -> tuple[set[Any], set[Any]]:
        """Test whether each example's gradient stays in its own rows at `nodes`.

        It backpropagates half of the losses at a time, in enough ways to separate every pair of examples. It
        returns the nodes where gradient reached that half's own rows, and those where it reached other rows.
        """
        own: set[Any] = set()
        others: set[Any] = set()
        count = len(self.losses)

        def look(node: Any, sent_B: Tensor, gradients: tuple[Tensor | None, ...]) -> None:
            for g in gradients:
                if g is not None and g.dim() and len(g) % count == 0:
                    # Where an example is not finite, its zero gradient has turned into NaN.
                    reached_B = (g.isfinite() & (g != 0)).reshape(count, -1).any(1).cpu()
                    if reached_B[sent_B].any():
                        own.add(node)
                    if reached_B[~sent_B].any():
                        others.add(node)

        for bit, value in product(range((count - 1).bit_length()), (0, 1)):
            sent_B = ((torch.arange(count) >> bit) & 1) == value
            with ExitStack() as hooks:
                for node in nodes:
                    hooks.enter_context(node.register_prehook(partial(look, node, sent_B)))
                torch.autograd.grad(
                    self.losses, inputs, sent_B.to(self.losses), retain_graph=True, allow_unused=True
                )
        return own, others


def _dimensions(node: Any) -> int:
    return len(node._input_metadata[0].shape) if node._input_metadata else 0


def _moves_rows(node: Any) -> bool:
    """Whether a node indexes, scatters or concatenates along what may be a matrix's first dimension."""
    return bool(_MOVES_ROWS.match(node.name())) and getattr(node, "_saved_dim", 0) % 2 == 0


def _reorders(node: Any) -> bool:
    """Whether a node indexes the first dimension out of order."""
    index = node._saved_indices[0] if hasattr(node, "_saved_indices") else getattr(node, "_saved_index", None)
    if index is None or index.dtype == torch.bool or getattr(node, "_saved_dim", 0):
        return False
    return bool(index.dim() and (index.diff(dim=0) < 0).any())
