"""A model's engine, which sums its clipped gradients, and the check that it does so exactly."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from dp_sweeps.clipping.clipper import Clipper, TransformerClipper
from dp_sweeps.clipping.mixing import perturbed
from dp_sweeps.clipping.per_example import Dense, squared_norms
from dp_sweeps.clipping.summing import Gradients, add_clipped, clipping_scale, full_precision
from dp_sweeps.data.split import NO_LABEL
from dp_sweeps.models import FlatModel
from dp_sweeps.models.transformer import Transformer
from dp_sweeps.spec import InputError
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.tasks.objectives import Batch
from dp_sweeps.training.placement import is_out_of_memory

# A share of each parameter's sum, where float32 leaves about 1e-5 and a fault about 1; and a share of one
# contribution, since some gradients, such as a key bias's, are zero but for rounding.
_TOLERANCES = 1e-3, 1e-5
_MOST_MAGNIFIED = 0.02  # the largest relative error in float32 that may be put down to rounding
_BF16_TOLERANCES = 0.25, 0.02  # on a worker with frozen weights in bf16, after the check in float32
_TINY_CLIP_NORM = 1e-6


class NonPrivate:
    """Ordinary training, as the yardstick for what clipping costs. It gives no privacy."""

    clip_norm: Tensor | float = torch.inf
    slow_parameters = ()

    def backward(self, losses: Tensor, rows_per_example: int, *, return_norms: bool) -> None:
        losses.sum().backward()


class Opacus:
    """Opacus on our models: an independent check of the Clipper, and the yardstick for its speed.

    Its ghost clipping takes two backward passes, and refuses tied weights. Those take the hooks mode: one
    pass that holds each example's whole gradient. Opacus leaves no margin for rounding, and in ghost mode a
    gradient that is not finite spoils the sum. So it never serves a private run.
    """

    slow_parameters: tuple[str, ...] = ()

    def __init__(self, model: FlatModel) -> None:
        from opacus.grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping

        self.clip_norm: Tensor | float = 1.0
        self._trained, self._examples = list[Any](model.trained.values()), 0
        model.fused_loss = False  # Opacus sees only weights that are used through their layer.
        for layer in model.modules():
            # BERT's head lists its output layer's bias as its own too, which Opacus cannot follow.
            within = {parameter for child in layer.children() for parameter in child.parameters()}
            for name, parameter in list(layer.named_parameters(recurse=False)):
                if parameter in within:
                    delattr(layer, name)
            if type(layer) is nn.Embedding:
                layer.register_forward_pre_hook(self._row_for_each)
        model.register_forward_pre_hook(self._begin)
        self._ghost = not model.shape.tied
        mode = GradSampleModuleFastGradientClipping if self._ghost else GradSampleModule
        self._hooked = mode(model, loss_reduction="sum")
        for layer in self._hooked.iterate_submodules(model):
            layer.training = True  # Opacus watches only such layers. Their dropouts stay off.

    def backward(self, losses: Tensor, rows_per_example: int, *, return_norms: bool) -> Tensor:
        if rows_per_example > 1:
            raise InputError(
                "Opacus clips one sequence at a time. Leave out `engine` or `sequences_per_step`."
            )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook is firing")  # Token ids have no gradient.
            torch.autograd.grad(losses.sum(), self._trained, retain_graph=self._ghost, allow_unused=True)
            if not self._ghost:
                each = {
                    p: Gradients([Dense(p.grad_sample)]) for p in self._trained if p.grad_sample is not None
                }
                self._forget()
                return add_clipped(each, self.clip_norm)
            scale_B, norms_B = clipping_scale(
                [(self._hooked.get_norm_sample().square(), None)], self.clip_norm
            )
            self._hooked.disable_hooks()
            try:
                losses.backward(scale_B)
            finally:
                self._hooked.enable_hooks()
        return norms_B

    def _begin(self, _: nn.Module, inputs: tuple) -> None:
        self._examples = len(inputs[0].ids_BS)
        self._forget()  # The last microbatch may have run out of memory half-way.

    def _forget(self) -> None:
        for parameter in self._trained:
            vars(parameter).update(grad_sample=None, _forward_counter=0)
            vars(parameter).pop("_current_grad_sample", None)
        for layer in self._hooked.modules():
            vars(layer).pop("activations", None)
            vars(layer).pop("max_batch_len", None)

    def _row_for_each(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
        """Most models look up one row of positions for the whole batch, which would merge its gradients."""
        shared = inputs[0].shape[:-1].numel() == 1
        return inputs[0].expand(self._examples, -1) if shared else None


Engine = Clipper | Opacus | NonPrivate


def model_of(
    shape: ModelSpec,
    device: torch.device | str = "cpu",
    bf16: bool = False,
    dtype: torch.dtype = torch.float32,
) -> FlatModel:
    """With `bf16`, a Hugging Face model holds its frozen matrices in that precision."""
    if shape.runs_their_code:
        from dp_sweeps.models.hugging_face import HuggingFaceModel, Llama

        kind = Llama if shape.compiles else HuggingFaceModel
        return kind(shape, device, dtype, frozen_dtype=torch.bfloat16 if bf16 else None)
    return Transformer(shape, device, dtype)


def check_model(shape: ModelSpec) -> None:
    """Refuse a model that cannot be clipped exactly. From scratch, two of its blocks stand for all."""
    model = model_of(shape if shape.pretrained else shape.changed(layers=min(shape.layers, 2)))
    _checked("one-pass", model, torch.zeros_like(model.values))


def engine_for(name: str, model: FlatModel, total: Tensor) -> Engine:
    """An engine that adds to `total`, which is laid out like the model's `values` and starts as zeros.

    Hugging Face's code is checked again on each worker, whose library and device may be others.
    """
    if model.shape.runs_their_code and name != "non-private":
        engine = _checked(name, model, total)
        if not (model.shape.compiles and isinstance(engine, Clipper)):
            return engine
        engine.remove()
    return _engine(name, model, total, trusted=True)


def _checked(name: str, model: FlatModel, total: Tensor) -> Engine:
    batch = _made_up(model.shape, total.device)
    rounded = any(parameter.dtype == torch.bfloat16 for parameter in model.parameters())
    tolerance, negligible = _BF16_TOLERANCES if rounded else _TOLERANCES
    autocast = torch.autocast(total.device.type, torch.bfloat16, enabled=rounded, cache_enabled=False)
    try:
        with perturbed(model.initialise(0)), full_precision(total.device), autocast:
            _check_causal(model, batch, negligible)
            for index in range(len(batch.ids_BS)):  # The engine's sum must cancel these.
                loss = model(Batch(*(part[index : index + 1] for part in batch))).sum()
                own = torch.autograd.grad(loss, list(model.trained.values()), materialize_grads=True)
                norm = float(torch.stack([squared_norms(part[None]) for part in own]).sum().sqrt())
                torch._foreach_add_(
                    list(model.named(total).values()), own, alpha=-1 / max(norm, _TINY_CLIP_NORM)
                )
                del own
            wanted = {name: part.norm() for name, part in model.named(total).items()}
            engine = _engine(name, model, total, trusted=False)
            engine.clip_norm = _TINY_CLIP_NORM
            engine.backward(model(batch), 1, return_norms=False)
        errors = model.named(total).items()
        wrong = [part for part, error in errors if not error.norm() <= tolerance * wanted[part] + negligible]
        is_close = all(error.norm() <= _MOST_MAGNIFIED * wanted[part] + negligible for part, error in errors)
        if wrong and is_close and total.dtype == torch.float32 and not rounded:
            # Some models, such as Pythia, magnify rounding. In float64 that is gone, and a fault is not.
            exact = model_of(model.shape, total.device, dtype=torch.float64)
            _checked(name, exact, torch.zeros_like(exact.values))
        elif wrong:
            raise ValueError(
                f"The sum for {wrong[0]} is not what autograd gives for each example alone. "
                "Freeze that part, or choose another model."
            )
    except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as error:
        if is_out_of_memory(error) or isinstance(error, InputError):
            raise
        reason = str(error).strip().partition("\n")[0][:400]
        raise InputError(f"The {name} engine cannot clip {model.shape.name} exactly. {reason}") from error
    return engine


def _engine(name: str, model: FlatModel, total: Tensor, trusted: bool) -> Engine:
    for parameter, view in zip(model.trained.values(), model.named(total).values(), strict=True):
        parameter.grad = view
    if name == "opacus":
        return Opacus(model)
    return NonPrivate() if name == "non-private" else (TransformerClipper if trusted else Clipper)(model)


@torch.no_grad()
def _check_causal(model: FlatModel, batch: Batch, tolerance: float) -> None:
    if model.shape.causal and not model.shape.labels:
        last = batch.where_BK[0, -1:]
        before = batch._replace(labels_BK=batch.labels_BK.index_fill(1, last, NO_LABEL))
        was, now = model(before), model(before._replace(ids_BS=batch.ids_BS.index_fill(1, last, 0)))
        if (was - now).norm() > tolerance * was.norm():
            raise ValueError("It lets a position see the tokens after it. Choose a model that is causal.")


def _made_up(shape: ModelSpec, device: torch.device) -> Batch:
    """Two examples, one of them padded, in which tokens repeat and labels are also inputs."""
    length = min(7, shape.positions)
    ids_BS = torch.tensor([[1, 2, 1, 3, 2, 4, 1], [4, 1, 5, 5, 2, 1, 1]])[:, :length] + shape.vocab_size // 2
    ids_BS, where_BK = ids_BS % shape.vocab_size, torch.arange(length).expand(2, -1)
    attend_BS = where_BK < torch.tensor([[length], [max(1, length - 1)]])
    labels_BK = ids_BS.roll(-1, 1).where(attend_BS, NO_LABEL)
    if shape.labels:
        where_BK, labels_BK = where_BK[:, :1], torch.tensor([[0], [1]])
    return Batch(*(part.to(device) for part in (ids_BS, attend_BS, where_BK, labels_BK)))
