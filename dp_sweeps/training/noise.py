"""The step's one release: from the workers' sums of clipped gradients to the noisy mean."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch import distributed as dist

from dp_sweeps.clipping.summing import full_precision
from dp_sweeps.privacy.mechanism import BandedNoise, Mechanism
from dp_sweeps.privacy.randomness import Key

_STREAM = 2**18  # values from one stream of a secret key: about 5 ms of work for a thread
_PART = 2**25  # values in one all-reduce: enough to fill a fast link


class WorkerGroup:
    """This process's place among a run's workers: torch's default process group, or itself alone."""

    def __init__(self) -> None:
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

    def share(self, count: int) -> slice:
        """This worker's part of `count` items. The parts are disjoint, cover all, and may be empty."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def sum(self, values: Tensor) -> None:
        if self.size > 1:
            dist.all_reduce(values)

    def sum_in_parts(self, values: Tensor) -> Iterator[slice]:
        """Yield each part once it is summed. What the caller does with it overlaps the sums of the rest."""
        if self.size == 1:
            yield slice(None)
            return
        parts = [slice(start, start + _PART) for start in range(0, len(values), _PART)]
        for part, work in [(part, dist.all_reduce(values[part], async_op=True)) for part in parts]:
            work.wait()
            yield part

    def broadcast(self, values: Tensor) -> None:
        """Give every worker the first one's values."""
        if self.size > 1:
            dist.broadcast(values, 0)


class _Draw(NamedTuple):
    step: int
    values: Tensor
    work: list[Future[None]]  # The values are complete once all of it is done.


class Normals:
    """Each step's standard normals under one key. Threads draw them on the host while the device computes.

    A CUDA generator is not cryptographic, so only a repeatable key draws on a GPU.
    """

    def __init__(self, key: Key) -> None:
        self.key = key
        self._threads: ThreadPoolExecutor | None = None
        self._draw: _Draw | None = None
        self._copied: torch.cuda.Event | None = None

    def begin(self, step: int, like: Tensor) -> None:
        if not (self.key.repeatable and like.is_cuda):
            self._draw = self._started(step, like)

    def take(self, step: int, like: Tensor) -> Tensor:
        """One value for each of `like`'s, on its device. They are the same with and without `begin`."""
        if self.key.repeatable and like.is_cuda:
            generator = torch.Generator(like.device).manual_seed(self.key.bits("noise", step, 64))
            return torch.empty_like(like).normal_(generator=generator)
        draw, self._draw = self._draw, None
        if draw is None or (draw.step, len(draw.values)) != (step, len(like)):
            draw = self._started(step, like)
        for part in draw.work:
            part.result()
        values = draw.values.to(like.device, non_blocking=like.is_cuda)
        if like.is_cuda:
            # A host that ran many steps ahead would hold a pinned buffer for each. This wait keeps it to two.
            # The device has the whole of this step queued, so it stays busy.
            if self._copied:
                self._copied.synchronize()
            self._copied = torch.cuda.current_stream(like.device).record_event()
        return values

    def _started(self, step: int, like: Tensor) -> _Draw:
        """Each draw has a new buffer. torch hands out pinned memory again only after its copy has ended."""
        values = torch.empty(len(like), dtype=torch.float32, device="cpu", pin_memory=like.is_cuda)
        if self.key.repeatable:  # A stored sweep's curve rests on this one stream.
            streams = {"noise": values}
        else:
            streams = {f"noise-{index}": part for index, part in enumerate(values.split(_STREAM))}

        def fill(purpose: str, part: NDArray[np.float32]) -> None:
            self.key.generator(purpose, step).standard_normal(dtype=np.float32, out=part)

        # Beside a GPU the cores are idle, however few of them torch was given.
        self._threads = self._threads or ThreadPoolExecutor(None if like.is_cuda else torch.get_num_threads())
        work = [self._threads.submit(fill, purpose, part.numpy()) for purpose, part in streams.items()]
        return _Draw(step, values, work)


class NoisyMean:
    """The releases of one start of a run, with the noise that the mechanism's scheme accounts for."""

    def __init__(self, mechanism: Mechanism, key: Key, noise: BandedNoise | None = None) -> None:
        """`noise` replaces the scheme's and has no guarantee, so it is for public runs and seeded keys."""
        if noise and not key.repeatable:
            raise ValueError("A run under a secret key must add the noise that its mechanism accounts for.")
        self._noise = noise or mechanism.scheme.noise
        self._batch_size = mechanism.batch_size
        self._normals = Normals(key)
        self._history: _History | None = None

    def begin(self, total: Tensor, step: int, workers: WorkerGroup) -> None:
        """Start to draw the noise that `release` will add to `total`, while the step is being computed."""
        if self._adds_noise(workers):
            self._normals.begin(step, total)

    def release(
        self,
        buffer: Tensor,
        params: int,
        step: int,
        workers: WorkerGroup,
        then: Callable[[slice], None] = lambda _: None,
    ) -> None:
        """Turn `buffer[:params]` into the noisy mean gradient on every worker. The rest is only summed.

        One worker adds the noise, so there is one draw a step however the batch was divided. The divisor is
        the expected batch size: the realised one is private. `then` is told of each part that is ready.
        """
        if self._adds_noise(workers):
            self._add(buffer[:params], step)
        for part in workers.sum_in_parts(buffer):
            buffer[:params][part].div_(self._batch_size)
            then(part)

    def _adds_noise(self, workers: WorkerGroup) -> bool:
        return workers.rank == 0 and self._noise.noise_multiplier > 0

    def _add(self, total: Tensor, step: int) -> None:
        noise = self._noise
        if len(noise.coefficients) == 1:
            return add_noise(total, noise.noise_multiplier / noise.coefficients[0], self._normals, step)
        self._history = self._history or _History(noise, self._normals, total)
        total.add_(self._history.noise_at(step))


class _History:
    """The last K − 1 noise vectors y, from which yₜ = (σzₜ − c₁yₜ₋₁ − … − c_{K−1}yₜ₋ₖ₊₁) / c₀ solves Cy = σz.

    They would undo the noise, so they stay in memory. Under a secret key, each start begins with none.
    Under a repeatable key, a start draws all earlier steps again, and so continues an undisturbed run.
    """

    def __init__(self, noise: BandedNoise, normals: Normals, like: Tensor) -> None:
        first, *rest = noise.coefficients
        self._normals = normals
        self._scale, self._oldest = noise.noise_multiplier / first, -rest[-1] / first
        self._rows = like.new_zeros(len(rest), len(like))  # step t is in row t mod (K − 1)
        rows = range(len(rest))
        weights = [[-rest[new - old - 1] / first for old in rows] for new in rows]
        self._weights = torch.tensor(weights, dtype=like.dtype).to(like.device, non_blocking=True)
        self._step = 0

    def noise_at(self, step: int) -> Tensor:
        if not self._normals.key.repeatable:
            if self._step and step != self._step + 1:
                raise ValueError(f"Correlated noise is drawn in order, and step {step} is out of turn.")
            self._step = step - 1
        elif step <= self._step:
            self._rows.zero_()
            self._step = 0
        while self._step < step:
            self._advance()
        return self._rows[step % len(self._rows)]

    def _advance(self) -> None:
        """The new vector takes the place of the oldest."""
        self._step += 1
        rows, row = self._rows, self._step % len(self._rows)
        new = rows[row].mul_(self._oldest)
        with full_precision(rows.device):  # Rounded weights would be those of a C with a longer column.
            for others in (slice(row), slice(row + 1, None)):
                new.addmv_(rows[others].T, self._weights[row, others])
        add_noise(new, self._scale, self._normals, self._step)


def add_noise(total: Tensor, noise_multiplier: float, normals: Normals, step: int) -> None:
    """Add N(0, noise_multiplier²) to every coordinate of a sum of clipped gradients."""
    total.add_(normals.take(step, total).mul_(noise_multiplier))
