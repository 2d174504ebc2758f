"""`PrivateLoop`: the sampler, the noise and the accountant, for a training loop of the caller's own."""

import secrets
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from dp_sweeps.clipping.clipper import Clipper
from dp_sweeps.clipping.mixing import evaluating, refuse_mixing
from dp_sweeps.privacy.accountant import certify, delta_warnings, guarantee_warnings
from dp_sweeps.privacy.calibration import calibrate
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.privacy.randomness import Key
from dp_sweeps.spec import InputError, as_input_error
from dp_sweeps.training.noise import NoisyMean, WorkerGroup
from dp_sweeps.training.placement import ATTENTION


class _Sealed(Tensor):
    """A batch before its step. It holds no values, so a loss cannot be divided by anything taken from it."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            "A batch cannot be read until `loop.backward` has used it. A loss that depends on the whole "
            "batch, as on `len(batch)` or `mask[batch].sum()`, has no privacy guarantee. Use only the "
            "individuals that `losses_of` is given, and divide each loss by its own tokens or a constant."
        )

    __torch_dispatch__ = __torch_function__  # for the few functions, such as `torch.tensor`, that skip it


class PrivateLoop:
    """Iterating gives `steps` Poisson batches. Each can be read once `backward` has used it, and is then a
    tensor of individuals' numbers from 0.

    The noise is the least that keeps all the steps within (`epsilon`, `delta`). Batches and noise come
    from a secret that is never stored. Nothing is written to a ledger, and no statement is made.
    Until `clipper` is removed, the model refuses gradients from anywhere else.
    """

    def __init__(
        self,
        clipper: Clipper,
        *,
        individuals: int,
        batch_size: int,
        steps: int,
        epsilon: float,
        delta: float,
        microbatch: int = 8,
    ) -> None:
        if not isinstance(clipper, Clipper):
            raise InputError("PrivateLoop takes a Clipper. Pass Clipper(model).")
        if microbatch < 1:
            raise InputError(f"microbatch must be at least 1, not {microbatch}.")
        with as_input_error("PrivateLoop"):
            sizes = Mechanism(individuals=individuals, batch_size=batch_size, steps=steps, noise_multiplier=0)
        self.mechanism, guarantee = calibrate(sizes, epsilon, delta)
        if too_large := delta_warnings(delta, self.mechanism.individuals):
            raise InputError(too_large[0])
        self.delta = delta
        self.steps_taken = 0
        for warning in guarantee_warnings(guarantee, self.mechanism.individuals):
            warnings.warn(warning, stacklevel=2)
        key = Key(secrets.token_bytes(32))
        self._sampler = self.mechanism.scheme.sampler(key, key)
        self._noisy_mean = NoisyMean(self.mechanism, key)
        self.clipper = clipper
        self._microbatch = microbatch
        self._drawn: Tensor | None = None
        self._mixing_checked = False
        clipper.guard()

    def __len__(self) -> int:
        return self.mechanism.steps - self.steps_taken

    def __iter__(self) -> Iterator[Tensor]:
        if not len(self):
            warnings.warn(
                "This loop has taken all its steps. `steps` counts all epochs together.", stacklevel=2
            )
        while (step := self.steps_taken + 1) <= self.mechanism.steps:
            self._drawn = torch.empty(0, dtype=torch.int64).as_subclass(_Sealed)
            yield self._drawn
            if self.steps_taken < step:
                raise InputError("A batch was skipped. Call backward for each one, even if it is empty.")

    def backward(
        self, batch: Tensor, losses_of: Callable[[Tensor], Tensor], rows_per_example: int = 1
    ) -> None:
        """Set each trained parameter's `.grad` to the batch's noisy mean gradient.

        `losses_of` is called with parts of the batch, and gives one loss for each individual in a part.
        """
        model = self.clipper.model
        step = self.steps_taken + 1
        workers = WorkerGroup()
        if self._drawn is None or batch is not self._drawn:
            raise InputError("backward takes the batch that this loop has just drawn, unchanged and once.")
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if workers.size > 1 or len({parameter.device for parameter in trained}) > 1:
            raise InputError("PrivateLoop runs on one device. For several, use `dp-sweeps train --workers`.")
        sizes = [parameter.numel() for parameter in trained]
        dtype = torch.promote_types(trained[0].dtype, torch.float32)
        total = trained[0].new_zeros(sum(sizes), dtype=dtype)
        parts = {p: part.view(p.shape) for p, part in zip(trained, total.split(sizes), strict=True)}
        self._noisy_mean.begin(total, step, workers)
        members = torch.from_numpy(self._sampler.members(step))
        try:
            for parameter, part in parts.items():
                parameter.grad_dtype, parameter.grad = None, part
            with sdpa_kernel(ATTENTION):
                self._add(members, losses_of, rows_per_example)
            if any(parameter.grad is not part for parameter, part in parts.items()):
                raise InputError(
                    "losses_of must leave `.grad` alone, and float64 cannot be mixed with other types."
                )
        finally:  # A sum without its noise must not be left where an optimizer would find it.
            model.zero_grad()
        self._drawn = None
        self.steps_taken = step
        self._noisy_mean.release(total, len(total), step, workers)
        for parameter, part in parts.items():
            parameter.grad = part.to(parameter.dtype)
        batch.__class__ = Tensor
        torch.utils.swap_tensors(batch, members.clone())

    @property
    def epsilon(self) -> float:
        """An upper bound, at `delta`, for the steps taken so far."""
        if not self.steps_taken:
            return 0.0
        return certify(self.mechanism.changed(steps=self.steps_taken), self.delta).epsilon

    def _add(self, members: Tensor, losses_of: Callable[[Tensor], Tensor], rows_per_example: int) -> None:
        guard = self.clipper.guard()
        done = 0
        while done < len(members):
            part = self._checked_part(members[done:], losses_of)
            if (losses := losses_of(part)).shape != part.shape:
                raise InputError(
                    f"losses_of must give one loss for each individual, not shape {list(losses.shape)}. "
                    'A model\'s `.loss` is their mean: compute the losses with reduction="none".'
                )
            with guard.opened():
                self.clipper.backward(losses, rows_per_example)
            done += len(part)

    def _checked_part(self, members: Tensor, losses_of: Callable[[Tensor], Tensor]) -> Tensor:
        """The next microbatch. Its losses are checked for mixing until one check could have shown a fault,
        and again in steps 1, 2, 4, 8 and so on."""
        # The fallback's cost grows as the square of a microbatch, and one example alone needs none.
        part = members[: 1 if self.clipper.slow_parameters else self._microbatch]
        if len(part) > 1 and (not self._mixing_checked or (self.steps_taken + 1).bit_count() == 1):
            with evaluating(self.clipper.model):
                check = refuse_mixing(self.clipper.model, losses_of, part[:, None])
            self._mixing_checked |= not check.alike
            if check.random:  # Such losses cannot be checked. A loss computed alone cannot mix.
                self._microbatch = 1
        return part[: self._microbatch]
