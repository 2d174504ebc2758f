"""Timing whole optimizer steps of several engines side by side, each at its own best microbatch."""

import gc
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import torch

from dp_sweeps.data.split import Special
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.spec.run import Execution, Recipe, Schedule, state_bytes
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.training.noise import NoisyMean
from dp_sweeps.training.placement import Placement
from dp_sweeps.training.steps import scripted, throwaway_job, timed
from dp_sweeps.training.trainer import Trainer

_SPECIAL = Special(pad=0, cls=2, sep=3, mask=4, all=(0, 1, 2, 3, 4))
_MASK_RATE = 0.15
_SCHEDULE = Schedule(warmup_steps=1000, decay_steps=128_000)
_SEQUENCES = 4096
_RELEASES = 15  # timed with and without the history, in turn
_TUNING_SECONDS = 1.0  # for each microbatch that is tried
_RACE_SECONDS = 45  # for each model, unless a number of steps is given


class _Entrant:
    """One engine on one model. Its key is a secret one, so that noise is drawn as in a private run."""

    def __init__(self, shape: ModelSpec, batch_size: int, bands: int, placement: Placement) -> None:
        self.shape = shape
        self.placement = placement
        self.batch_size = batch_size
        self.bands = bands
        self.seconds: list[float] = []
        self._recipe = Recipe(
            shape=shape, learning_rate=2**-9, schedule=_SCHEDULE, clip_norm=1, mask_rate=_MASK_RATE
        )
        self.trainer = Trainer(self._recipe, _SPECIAL, batch_size, placement, bands=bands)
        self.trainer.reset(0)
        self._steps = 0
        multiplier = 0 if placement.engine == "non-private" else 1
        self._independent = Mechanism(
            individuals=10**7, batch_size=batch_size, steps=128_000, noise_multiplier=multiplier
        )
        # A copy is not validated. Any coefficients take the same time.
        coefficients = tuple(1 / band for band in range(1, bands + 1))
        job = throwaway_job(self._recipe, self._independent.changed(coefficients=coefficients))
        self._job = scripted(job, self.trainer.made_up_rows(_SEQUENCES), [1, batch_size])
        self.time_step()  # On one example, this compiles, captures and allocates the noise's history.

    def time_step(self) -> float:
        self._steps += 1
        return timed(partial(self.trainer.step, self._job, self._steps))

    def history_share(self) -> float:
        """How much longer a release takes than with independent noise, as a share of the whole step."""
        if self.bands == 1:
            return 0.0
        total = torch.zeros_like(self.trainer.total)
        independent = NoisyMean(self._independent, self._job.key)

        def seconds(noisy_mean: NoisyMean) -> float:
            return timed(partial(noisy_mean.release, total, len(total), self._steps, self.trainer.workers))

        extra = []
        for _ in range(_RELEASES):
            self._steps += 1
            extra.append(seconds(self._job.noisy_mean) - seconds(independent))
        return max(0.0, median(extra) / median(self.seconds))

    def best_microbatch(self) -> int:
        """Try the automatic microbatch, then smaller or larger ones for as long as that is faster."""
        parts = -(-self.batch_size // self.trainer.microbatch)
        parts = 1 << (parts - 1).bit_length()  # so that halving and doubling keep dividing the batch
        paces = dict([self._pace(-(-self.batch_size // parts))])
        most: float = self.batch_size
        if self.placement.device.type == "cpu":  # A process that runs out of memory there is killed.
            memory = self.placement.memory_bytes
            most = min(most, 0.2 * memory / self.placement.example_bytes(self._recipe))
        for factor in (0.5, 2):
            size = min(paces, key=paces.__getitem__)
            while (tried := int(size * factor)) not in paces and 1 <= tried <= most:
                best = min(paces.values())
                size, paces[size] = self._pace(tried)
                if size != tried or paces[size] > 0.98 * best:  # out of memory, or no clear gain
                    break
        # A smaller microbatch that is about as fast takes less memory.
        return min(size for size, pace in paces.items() if pace <= 1.02 * min(paces.values()))

    def peak_bytes(self) -> int:
        """The most memory during a step: all that torch reserves on a GPU, and what tensors hold on a CPU."""
        if self.placement.device.type == "cuda":  # A graph keeps more than its tensors ever hold at once.
            return int(torch.cuda.memory_reserved())
        gc.collect()
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            self.time_step()
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        transient = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
        # The step's own noise is among the transient tensors, so only its history is added.
        trained = self.shape.trained_params
        return transient + state_bytes(trained, trained, self._recipe.optimizer, self.bands - 1, each=4)

    def _pace(self, size: int) -> tuple[int, float]:
        """The size that fitted, and its seconds for each example's gradient."""
        self.trainer.resize(size)

        def gradients(_: int) -> None:
            self.trainer.accumulate(np.arange(self.trainer.microbatch), partial(self._job.tokens, 0), 0, 1.0)

        gradients(0)  # This compiles, and halves a microbatch that does not fit.
        seconds = self.trainer.timings(gradients, _TUNING_SECONDS, most=10)
        return self.trainer.microbatch, min(seconds) / self.trainer.microbatch


def compare(
    shape: ModelSpec,
    engines: Sequence[str],
    execution: Execution,
    batch_size: int,
    steps: int | None,
    bands: int,
) -> Iterator[dict[str, Any]]:
    """A row for each engine. On a CPU they take turns, so that a busy machine slows them all alike."""
    shape = shape.for_data(ends=True)  # as on every dataset that is prepared today

    def entrant(engine: str) -> _Entrant:
        placement = Placement.of(execution.changed(engine=engine))
        own_shape = shape if shape.pretrained else shape.changed(tied=engine != "opacus")
        build = partial(_Entrant, own_shape, batch_size, 1 if engine == "non-private" else bands)
        microbatch = execution.microbatch or build(placement).best_microbatch()
        gc.collect()
        torch.cuda.empty_cache()
        return build(replace(placement, microbatch=microbatch))

    together = Placement.of(execution).device.type == "cpu"
    for group in [engines] if together else [[engine] for engine in engines]:
        yield from _race([entrant(engine) for engine in group], steps)
        gc.collect()
        torch.cuda.empty_cache()


def _race(entrants: Sequence[_Entrant], steps: int | None) -> list[dict[str, Any]]:
    started = perf_counter()
    for done in range(1, (steps or 9) + 1):
        for entrant in entrants:
            entrant.seconds.append(entrant.time_step())
        if steps is None and done >= 3 and perf_counter() - started > _RACE_SECONDS:
            break
    return [
        {
            "model": entrant.shape.name,
            "params": entrant.shape.params,
            "seq_len": entrant.shape.seq_len,
            "batch_size": entrant.batch_size,
            "engine": entrant.placement.engine,
            "microbatch": entrant.trainer.microbatch,
            "examples_per_s": entrant.batch_size / median(entrant.seconds),
            "peak_bytes": entrant.peak_bytes(),
            "history_share": entrant.history_share(),
        }
        for entrant in entrants
    ]


def useful_flops(shape: ModelSpec) -> float:
    """The matrix products of ordinary training on one example. Work done for clipping does not count."""
    d = shape.width
    length = shape.seq_len
    weights = 12 * d * d * shape.layers
    if shape.pretrained:
        weights = shape.params - (1 if shape.tied else 2) * shape.pretrained.table_rows * d
    blocks = length * (weights + shape.layers * 2 * length * d)
    head = d * shape.vocab_size if shape.causal else _MASK_RATE * d * (d + shape.vocab_size)
    return 6 * (blocks + length * head)


def matmul_ceiling(placement: Placement, size: int = 8192) -> float:
    """FLOP/s of large square matrix products on this device, at this precision."""
    dtype = torch.bfloat16 if placement.bf16 else torch.float32
    left, right, out = torch.randn(3, size, size, device=placement.device, dtype=dtype)
    seconds = min(timed(lambda: [torch.mm(left, right, out=out) for _ in range(20)]) for _ in range(3))
    return 20 * 2 * size**3 / seconds
