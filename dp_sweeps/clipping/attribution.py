"""Deciding, for each trained parameter, whether its taps' rows belong to the examples in their order.

Shapes alone cannot tell: a table that the batch shares, or tokens that come first, can have the batch's size
by chance. So a layer is trusted only after each example's gradient was seen to stay in its own rows.
"""

import warnings
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dp_sweeps.clipping.graph import Graph, ModelCall, mapped
from dp_sweeps.clipping.mixing import LOSSES_MIX, refuse_known_faults, refuse_mixing
from dp_sweeps.clipping.taps import Use


class Attribution:
    def __init__(self, model: nn.Module) -> None:
        self.slow: set[Tensor] = set()  # These get a backward pass for each example, from now on.
        self.trusting = False
        self._model, self._largest_checked = model, 0
        self._verified: set[tuple] = set()

    def settle(self, graph: Graph, rows_per_example: int) -> dict[Tensor, str]:
        """Refuse the graph, or bring `slow` up to date with it. Returns the trained parameters' names."""
        refuse_known_faults(self._model)
        trained: dict[Tensor, str] = {
            p: name for name, p in self._model.named_parameters() if p.requires_grad
        }
        examples, rows = len(graph.losses), len(graph.losses) * rows_per_example
        sizes = {len(tensor) for tensor in graph.inputs()} or {n for use in graph.taps for n in use.rows[:1]}
        if sizes and rows not in sizes:
            raise ValueError(
                f"The model saw {' or '.join(map(str, sorted(sizes)))} rows, but there are {examples} losses "
                f"with rows_per_example={rows_per_example}. Put the examples along the first dimension, and "
                "give one loss for each, not their mean and not one for each token."
            )
        self.slow |= graph.leaves & trained.keys()
        met = graph.leaves.union(*(use.gradients for use in graph.taps))
        if any(isinstance(each, nn.Parameter) for each in met - trained.keys()):
            raise ValueError(
                "The losses depend on a parameter that is not in this Clipper's model, and it would get no "
                "gradient. Put it in the model, or freeze it."
            )
        if examples > 1 and not self.trusting:
            graph.spread_shared_rows(rows)
            self.slow.update(parameter for use in graph.misshapen(rows) for parameter in use.gradients)
            self._probe(graph, trained, rows, list(graph.outputs) if self._run_again(graph, rows) else [])
        return trained

    def _run_again(self, graph: Graph, rows: int) -> bool:
        """Check for mixing if this batch is the largest yet: a capacity shows only once it is reached."""
        if not (inputs := graph.inputs()):
            warnings.warn(
                "The Clipper cannot run the model again to check that it keeps its examples apart. "
                "Call it as model(...), with tensors.",
                stacklevel=5,
            )
        if (size := max(map(Tensor.numel, inputs), default=0)) <= self._largest_checked:
            return False
        rows_BK = torch.arange(rows).view(len(graph.losses), -1)
        if any(rows in tensor.shape[1:] for tensor in inputs) and len(rows_BK) > 2:
            rows_BK = rows_BK[
                1:
            ]  # A result with its tokens first would pass for one with its examples first.
        calls = {id(call): call for call in graph.outputs.values()}.values()
        checks = [refuse_mixing(call.model, partial(_run, call, rows), rows_BK) for call in calls]
        if not any(check.alike for check in checks):
            self._largest_checked = size
        return True

    def _probe(self, graph: Graph, trained: dict[Tensor, str], rows: int, outputs: list[Any]) -> None:
        counts = Counter(parameter for use in graph.taps for parameter in use.gradients)

        def layout(use: Use) -> tuple:
            return (
                len(use.rows),
                use.rows[0] == rows,
                *((id(parameter), counts[parameter]) for parameter in use.gradients),
            )

        fast, unsteady = trained.keys() - self.slow, set(graph.unsteady())
        doubtful = [use for use in graph.taps if use in unsteady or layout(use) not in self._verified]
        doubtful = [use for use in doubtful if fast & use.gradients.keys()]
        if not doubtful and not outputs:
            return
        inputs = [use.anchor for use in (graph.taps if outputs else doubtful)] or list(trained)
        own, others = graph.probe([*outputs, *(graph.taps[use] for use in doubtful)], inputs)
        if others.intersection(outputs):
            raise ValueError(LOSSES_MIX)
        for use in doubtful:
            if graph.taps[use] in others:
                plainly_batch_first = len(use.rows) > 1 and use.rows[0] == rows and rows not in use.rows[1:]
                if plainly_batch_first or not graph.inputs():
                    name = next(trained[parameter] for parameter in use.gradients if parameter in trained)
                    raise ValueError(
                        f"One example's loss depends on what {name.rpartition('.')[0]} gave another. "
                        "Take out whatever mixes or reorders the examples after that layer, and call the "
                        "model itself, not its parts."
                    )
                self.slow.update(use.gradients)
        # A layer that no gradient reached adds nothing to this sum, and is probed again with the next.
        self._verified |= {layout(use) for use in doubtful if graph.taps[use] in own}


def _run(call: ModelCall, rows: int, chosen: Tensor) -> Any:
    args, kwargs = mapped(
        lambda tensor: tensor[chosen] if tensor.shape[:1] == (rows,) else tensor, call.arguments
    )
    narrowest = min(call.model.parameters(), key=Tensor.element_size)  # Mixed precisions need autocast.
    with torch.autocast(narrowest.device.type, narrowest.dtype, enabled=narrowest.element_size() == 2):
        return call.model(*args, **kwargs)
