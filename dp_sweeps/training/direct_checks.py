"""Direct checks of the two things that ε rests on: the noise's covariance, and a sensitivity of 1.

They run a trainer's own step on made-up rows, and change neither its weights nor its optimizer.

For a correct trainer, the whitened noise is independent standard normal whatever the model is. Each of the
four tests of that has a proven tail bound, and with a union bound over its cases fails with chance at most
`FALSE_ALARM` / 4. The check of sensitivity draws nothing at random.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dp_sweeps.privacy.randomness import Key
from dp_sweeps.training.steps import BaseTrainer, TrainingJob, scripted, with_batches

FALSE_ALARM = 1e-9
_DRAWS = 2**19  # With so many, noise that is off by 0.8% is as likely to be refused as not.
_MOST_STEPS = 256  # that a very small model takes to reach them
_ROUNDING = 1e-3  # in what is computed from a difference of two float32 sums
_LENGTH_ROUNDING = 1e-4  # in one clipped gradient's length. The clipper's margin must cover bf16's rounding.
_TINY_CLIP_NORM = 1e-6  # so that every gradient is clipped


@dataclass(frozen=True)
class Findings:
    noise_scale: float  # the noise's standard deviation over the stated one
    sensitivity: float  # the most by which a hostile individual moved the sum
    faults: list[str]


def check_directly(trainer: BaseTrainer, job: TrainingJob) -> Findings:
    """Every worker calls it. `job` must have a throwaway key, and its text is not read."""
    sensitivity, faults = _check_sensitivity(trainer, job)
    noise_TW, squares = _whitened_noise(trainer, job)
    return Findings(math.sqrt(np.mean(noise_TW**2)), sensitivity, [*faults, *noise_faults(noise_TW, squares)])


def noise_faults(noise_TW: NDArray, squares: Mapping[str, tuple[float, int]]) -> Iterator[str]:
    """How T steps of W values differ from independent standard normals.

    `squares` has the sum of squares and the count of each parameter's values in one step.
    """
    steps, width = noise_TW.shape
    if not np.isfinite(noise_TW).all():
        yield "The released gradient is not finite."
        return
    total = float(np.sum(noise_TW**2))
    if _is_unlikely(total, noise_TW.size, 1):
        yield f"The noise is {math.sqrt(total / noise_TW.size):.3f} times the stated size."
        return
    for name, (square, count) in squares.items():
        if _is_unlikely(square, count, len(squares)):
            yield f"The noise on {name} is {math.sqrt(square / count):.3f} times the stated size."
            break
    # Every singular value is within √T + t of √W, but for a chance of 2·exp(−t²/2) (Davidson and Szarek).
    singular_T = np.linalg.eigvalsh(noise_TW @ noise_TW.T).clip(0) ** 0.5
    reach = math.sqrt(steps) + math.sqrt(2 * _exponent(1)) + _ROUNDING * math.sqrt(width)
    if np.abs(singular_T - math.sqrt(width)).max() > reach:
        yield "The noise of different steps is not correlated as the mechanism states."
    # At each lag, the circular autocovariance is a quadratic form of trace 0 with eigenvalues in [−1, 1].
    # It exceeds 2√(Wx) + 2x in size with chance at most 2·exp(−x) (Laurent and Massart).
    products = np.fft.irfft(np.abs(np.fft.rfft(noise_TW[0])) ** 2, width)[1:]
    exponent = _exponent(width)
    if np.abs(products).max(initial=0) > 2 * math.sqrt(width * exponent) + 2 * exponent + _ROUNDING * width:
        yield "Different weights get related noise, where each should get its own."


def _is_unlikely(square: float, count: int, cases: int) -> bool:
    """The chi-square test. By Chernoff's bound, a mean square of r or beyond has chance ≤ (r·e^(1−r))^(n/2).

    r is moved towards 1 for rounding, and kept from 0, where a float32 draw is not rare enough.
    """
    ratio = max(square / count, 1e-4)
    ratio = min(max(1.0, ratio * (1 - 2 * _ROUNDING)), ratio * (1 + 2 * _ROUNDING))
    return count / 2 * (ratio - 1 - math.log(ratio)) > _exponent(cases)


def _exponent(cases: int) -> float:
    """The x at which so many cases, each with two tails of exp(−x), share a quarter of `FALSE_ALARM`."""
    return math.log(2 * cases / (FALSE_ALARM / 4))


def _whitened_noise(trainer: BaseTrainer, job: TrainingJob) -> tuple[NDArray, dict[str, tuple[float, int]]]:
    """C·B·(released − noiseless) / σ for more steps than there are bands, as `noise_faults` takes it.

    Only the second step has a member. The others are empty, and so cost no pass through the model.
    """
    mechanism = job.mechanism
    rows = trainer.made_up_rows(1)
    width = min(len(trainer.total), 2**17 if mechanism.bands < 8 else 2**15)
    steps = max(mechanism.bands + 2, min(math.ceil(_DRAWS / width), _MOST_STEPS))
    scale = mechanism.batch_size / mechanism.noise_multiplier
    noiseless_W = _folded(trainer.gradient(scripted(_noiseless(job), rows, [1]), 2), width)
    noisy = scripted(job, rows, [0, 1, 0])
    first = trainer.gradient(noisy, 1)
    squares = {
        name: ((scale * mechanism.coefficients[0] * _norm(part)) ** 2, part.numel())
        for name, part in trainer.named(first).items()
    }
    noise_TW = np.empty((steps, width))
    noise_TW[0] = _folded(first, width)
    for step in range(2, steps + 1):
        noise_TW[step - 1] = _folded(trainer.gradient(noisy, step), width)
    noise_TW[1] -= noiseless_W
    strategy_TT = sum(value * np.eye(steps, k=-band) for band, value in enumerate(mechanism.coefficients))
    return scale * strategy_TT @ noise_TW, squares


def _folded(values: Tensor, width: int) -> NDArray:
    """Scaled sums of every `width`-th value. They cover all, and keep standard normals standard."""
    rows, rest = divmod(len(values), width)
    sums = values[: rows * width].view(rows, width).sum(0)
    sums[:rest] += values[rows * width :]
    return np.asarray(sums.cpu().numpy() / np.sqrt(rows + (np.arange(width) < rest)))


def _check_sensitivity(trainer: BaseTrainer, job: TrainingJob) -> tuple[float, list[str]]:
    """The hostile individual is clipped alone on every worker, and then joins a batch of others.

    The bounds are the same in every precision. A batch of another size may get other kernels, which in bf16
    round the others' gradients differently. So the others are copies of one ordinary individual, and what
    they contribute is taken from a batch of the same size, in which one more copy fills the last place.
    """
    recipe = job.recipe
    hostile = trainer.made_up_rows(recipe.sequences_per_step, hostile=True)
    lengths = []
    for clip_norm in (recipe.clip_norm, _TINY_CLIP_NORM):
        trainer.accumulate(np.arange(1), lambda _: hostile, 0, clip_norm)
        lengths.append(_norm(trainer.total))

    clipped = recipe.changed(clip_norm=_TINY_CLIP_NORM)
    quiet = replace(_noiseless(job), recipe=clipped, key=Key.seeded(0))
    rows = np.concatenate([trainer.made_up_rows(recipe.sequences_per_step), hostile])

    def clipped_sum(copies: int, with_hostile: bool = False) -> Tensor:
        batch = np.repeat([0, 1], [copies, with_hostile])
        mean = trainer.gradient(with_batches(quiet, rows, [batch]), 1)
        return mean.to("cpu", copy=True).mul_(job.mechanism.batch_size)

    others = 2 * trainer.workers.size - 1  # so that every worker has two individuals
    joined = clipped_sum(others, with_hostile=True)
    ordinary = clipped_sum(others + 1).div_(others + 1)
    lengths.append(_norm(ordinary))
    faults = [] if lengths[-1] else ["Made-up examples add nothing: their gradients are zero or not finite."]
    moves = [_norm(ordinary.mul_(others).sub_(joined))]
    # Two sizes of batch can be compared too: float32 is precise enough, and a CPU rounds bf16 alike in both.
    if not (trainer.placement.bf16 and trainer.total.is_cuda):
        moves.append(_norm(joined.sub_(clipped_sum(others))))

    most = float(np.max([*lengths, *moves]))
    if not (np.max(lengths) <= 1 + _LENGTH_ROUNDING and np.max(moves) <= 1 + _ROUNDING):
        faults.append(f"One individual moved the clipped sum by {most:.5g}, and the bound is 1.")
    return most, faults


def _noiseless(job: TrainingJob) -> TrainingJob:
    return replace(job, mechanism=job.mechanism.changed(noise_multiplier=0))


def _norm(values: Tensor) -> float:
    """In float64, a part at a time."""
    parts = values.flatten().split(2**22)
    return float(torch.stack([part.double().square().sum() for part in parts]).sum().sqrt())
