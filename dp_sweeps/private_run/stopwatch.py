"""One timing of a model, which stands in for the dry runs of all its plans."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dp_sweeps.private_run.resolve import Resolved
from dp_sweeps.spec.run import Recipe

_MOST_GROWTH = 4  # of a batch that fitted one microbatch, before its overheads no longer scale with it


class _Timing(NamedTuple):
    measured: dict[str, Any]
    batch_size: int
    step_flops: float


@dataclass
class Stopwatch:
    announce: Callable[[str], None]  # is told the name of each model that is about to be timed
    _timings: dict[str, _Timing] = field(default_factory=dict)

    def forget(self) -> None:
        self._timings.clear()

    def read(self, job: Resolved, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """What `measure` would return for this run. It is called only if no earlier timing can stand in."""
        recipe = job.run.learner
        assert isinstance(recipe, Recipe)
        name = recipe.shape.name
        batch_size = job.run.mechanism.batch_size
        step_flops = recipe.flops(batch_size, 1)
        timing = self._timings.get(name)
        was_small = timing and timing.batch_size <= timing.measured["microbatch"]
        if timing is None or (was_small and batch_size > _MOST_GROWTH * timing.batch_size):
            self.announce(name)
            timing = self._timings[name] = _Timing(measure(), batch_size, step_flops)
        overhead = timing.measured["seconds_per_empty_step"]
        work = (timing.measured["seconds_per_step"] - overhead) * step_flops / timing.step_flops
        return timing.measured | {"seconds_per_step": overhead + work}
