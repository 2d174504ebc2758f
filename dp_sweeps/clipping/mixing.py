"""Refuse models in which one example affects another's loss, as with batch normalisation.

Clipping bounds each example's own gradient. It cannot bound an example's effect on the others' gradients.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dp_sweeps.clipping.graph import Graph, ModelCall, mapped, tensors_in
from dp_sweeps.clipping.taps import Use

# Each layer's outputs for the first and the last example, by the layer's name and the output's index.
# The name None stands for the final result.
Ends = dict[tuple[str | None, int], Tensor]
_OWN_LOSS = "Compute each loss from its own example alone, and divide it by its own tokens or a constant."
LOSSES_MIX = f"One example's loss depends on the other examples. {_OWN_LOSS}"


def refuse_known_faults(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, nn.parallel.DistributedDataParallel | nn.DataParallel):
            fault = "combines gradients by itself. Use the module inside it, or `dp-sweeps train --workers`"
        elif isinstance(layer, nn.modules.batchnorm._BatchNorm) and (
            layer.training or layer.running_mean is None
        ):
            fault = "normalises over the batch, which mixes examples. Use LayerNorm, or fixed statistics"
        elif layer.training and vars(layer).get("track_running_stats"):
            fault = "keeps statistics of the data, which get no noise. Set track_running_stats=False"
        elif vars(layer).get("max_norm") is not None or vars(layer).get("scale_grad_by_freq"):
            fault = "treats a row by how the whole batch uses it. Leave max_norm and scale_grad_by_freq unset"
        else:
            continue
        raise ValueError(f"{described(name, layer)} {fault}.")


class Checked(NamedTuple):
    """The reasons why `refuse_mixing` may have missed a fault."""

    alike: bool  # The first and the last example gave the same results, or none that were finite.
    random: bool  # Results differed, and random draws may have been the cause.


def refuse_mixing(model: nn.Module, run: Callable[[Tensor], Any], rows_BK: Tensor) -> Checked:
    """Check that the first and the last example give the same results whatever they are batched with.

    `run` runs the model on the given rows of a batch, and `rows_BK` has each example's rows.
    """
    everyone = rows_BK.flatten()
    width = rows_BK.shape[1]
    results = partial(_ends, model, run, width)
    excused = False

    def compare(*batches: Tensor) -> Ends:
        nonlocal excused
        whole, random = results(everyone)
        for end, rows in enumerate(batches):
            other, _ = results(rows)
            differing = _differing(whole, other, end)
            if None not in differing:
                continue
            # Dropout also makes results differ, unless the shapes, and so the masks, are the same.
            shapes = [(ends.shape, other[key].shape) for key, ends in whole.items() if key in other]
            redrawn = random and (len(rows) != len(everyone) or any(one != two for one, two in shapes))
            if not redrawn and not _differing(whole, results(everyone)[0], end):
                _refuse(model, differing[0])
            excused = True
        return whole

    with perturbed(model), torch.no_grad(), _keeping_buffers(model):
        # A batch of copies of one example overloads its experts most, and keeps all shapes and dropout masks.
        whole = compare(*(rows_BK[end].repeat(len(rows_BK)) for end in (0, -1)))
        with evaluating(model):
            compare(rows_BK[0], rows_BK[-1])
    alike = all(torch.equal(*ends) for (name, _), ends in whole.items() if name is None)
    return Checked(alike, excused)


@contextmanager
def perturbed(model: nn.Module) -> Iterator[None]:
    """Add a little noise to the trained weights for a while. Zeros, as in a new adapter, can hide mixing."""
    saved = {parameter: parameter.data for parameter in model.parameters() if parameter.requires_grad}
    try:
        for seed, (parameter, values) in enumerate(saved.items()):
            generator = torch.Generator(values.device).manual_seed(seed)
            parameter.data = torch.empty_like(values).normal_(0, 0.02, generator=generator).add_(values)
        yield
    finally:
        for parameter, values in saved.items():
            parameter.data = values


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
        for layer in model.modules():
            undo.callback(setattr, layer, "training", layer.training)
            layer.training = False
        yield


def described(name: str, layer: nn.Module) -> str:
    return f"The layer {name} ({type(layer).__name__})" if name else f"The model ({type(layer).__name__})"


@contextmanager
def _keeping_buffers(model: nn.Module) -> Iterator[None]:
    """Raise if a saved buffer changes, since it would carry the data into the model without noise."""
    saved = model.state_dict().keys()
    before = {name: buffer.clone() for name, buffer in model.named_buffers() if name in saved}
    yield
    for name, values in before.items():
        if not torch.equal(model.get_buffer(name), values):
            raise ValueError(
                f"The buffer {name} changes with each batch, and gets no noise. Stop updating it."
            )


def _ends(model: nn.Module, run: Callable[[Tensor], Any], width: int, rows: Tensor) -> tuple[Ends, bool]:
    """Run the model on `rows`, and record what each layer gives the first and the last example.

    Also return whether the model drew random numbers. Every call draws the same ones.
    """
    ends: Ends = {}

    def keep(name: str | None, *given: Any) -> None:
        for index, tensor in enumerate(tensors_in(given[-1])):
            if len(tensor) == len(rows) and tensor.is_floating_point():
                if name is not None and tensor.dim() > 1:  # A few features suffice to name a layer.
                    tensor = tensor[..., :: 1 + tensor.shape[-1] // 16]
                ends[name, index] = torch.stack([tensor[:width], tensor[-width:]]).nan_to_num(0, 0, 0)

    gpus = {p.device for p in model.parameters() if p.is_cuda}

    def random_state() -> Tensor:
        return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)])

    with ExitStack() as hooks, torch.random.fork_rng(gpus):
        for name, layer in model.named_modules():
            hooks.enter_context(layer.register_forward_hook(partial(keep, name)))
        before = random_state()
        keep(None, run(rows))
        return ends, not torch.equal(before, random_state())


def _differing(one: Ends, other: Ends, end: int) -> list[str | None]:
    """The layers whose results for one example differ by more than rounding could explain."""
    eps = max(torch.finfo(dtype).eps for dtype in {torch.float32, *(ends.dtype for ends in one.values())})
    pairs = {key: (ends[end].float(), other[key][end].float()) for key, ends in one.items() if key in other}
    return [
        key[0] for key, (a, b) in pairs.items() if a.shape == b.shape and (a - b).norm() > eps**0.5 * a.norm()
    ]


def _refuse(model: nn.Module, name: str | None) -> None:
    if name is None:
        raise ValueError(LOSSES_MIX)
    raise ValueError(
        f"{described(name, model.get_submodule(name))} mixes examples: what it gives one depends on the rest "
        "of the batch. Take statistics, and limits on an expert's capacity, within each example. "
        f"{_OWN_LOSS}"
    )


class Attribution:
    """Decides which parameters are slow, by checking that their taps' rows are the examples in order.

    Shapes alone cannot show that, since a shared table or a sequence can have the batch's length by chance.
    So a layer is trusted only once each example's gradient has been seen to stay in its own rows.
    """

    def __init__(self, model: nn.Module) -> None:
        self.slow: set[Tensor] = set()  # These get a backward pass for each example, from now on.
        self.trusting = False  # whether to skip the checks, for a model that is known to be safe
        self._model = model
        self._largest_checked = 0
        self._verified: set[tuple] = set()

    def settle(self, graph: Graph, rows_per_example: int) -> dict[Tensor, str]:
        """Check a new graph, and add to `slow` as needed. Return the trained parameters with their names."""
        refuse_known_faults(self._model)
        trained: dict[Tensor, str] = {
            p: name for name, p in self._model.named_parameters() if p.requires_grad
        }
        examples = len(graph.losses)
        rows = examples * rows_per_example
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
            outputs = list(graph.outputs) if self._run_again(graph, rows) else []
            self._probe(graph, trained, rows, outputs)
        return trained

    def _run_again(self, graph: Graph, rows: int) -> bool:
        """Check for mixing if this batch is the largest so far, and return whether it was checked.

        A limit on an expert's capacity mixes examples only once a batch is large enough to reach it.
        """
        inputs = graph.inputs()
        if not inputs:
            warnings.warn(
                "The Clipper cannot run the model again to check that it keeps its examples apart. "
                "Call it as model(...), with tensors.",
                stacklevel=5,
            )
        size = max(map(Tensor.numel, inputs), default=0)
        if size <= self._largest_checked:
            return False
        rows_BK = torch.arange(rows).view(len(graph.losses), -1)
        if any(rows in tensor.shape[1:] for tensor in inputs) and len(rows_BK) > 2:
            # Drop one example, so that a sequence-first tensor cannot be mistaken for a batch-first one.
            rows_BK = rows_BK[1:]
        calls = {id(call): call for call in graph.outputs.values()}.values()
        checks = [refuse_mixing(call.model, partial(_run, call, rows), rows_BK) for call in calls]
        if not any(check.alike for check in checks):
            self._largest_checked = size
        return True

    def _probe(self, graph: Graph, trained: dict[Tensor, str], rows: int, outputs: list[Any]) -> None:
        """Probe the taps that are not verified yet. One whose rows are not the examples' own becomes slow."""
        counts = Counter(parameter for use in graph.taps for parameter in use.gradients)

        def layout(use: Use) -> tuple:
            return (
                len(use.rows),
                use.rows[0] == rows,
                *((id(parameter), counts[parameter]) for parameter in use.gradients),
            )

        fast = trained.keys() - self.slow
        unsteady = set(graph.unsteady())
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
        # A layer that no gradient reached adds nothing to this sum, and is probed again in the next batch.
        self._verified |= {layout(use) for use in doubtful if graph.taps[use] in own}


def _run(call: ModelCall, rows: int, chosen: Tensor) -> Any:
    args, kwargs = mapped(
        lambda tensor: tensor[chosen] if tensor.shape[:1] == (rows,) else tensor, call.arguments
    )
    narrowest = min(call.model.parameters(), key=Tensor.element_size)  # Mixed precisions need autocast.
    with torch.autocast(narrowest.device.type, narrowest.dtype, enabled=narrowest.element_size() == 2):
        return call.model(*args, **kwargs)
