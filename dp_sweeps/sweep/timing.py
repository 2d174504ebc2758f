"""How long a sweep would take on this machine, from a few steps on made-up rows."""

import os
from collections.abc import Sequence
from functools import partial
from time import perf_counter

import torch

from dp_sweeps import cluster
from dp_sweeps.data.manifest import Special
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.privacy.randomness import Key
from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.run import RunSpec
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.spec.sweep import SweepSpec
from dp_sweeps.training.placement import Placement
from dp_sweeps.training.steps import scripted
from dp_sweeps.training.trainer import Trainer, TrainingJob

_PATIENCE_SECONDS = 10  # After this, larger models are taken to be slower in proportion to their FLOPs.
_TIMED_SECONDS = 0.3  # for each model


def sweep_seconds(spec: SweepSpec, shapes: Sequence[ModelSpec], special: Special) -> float | None:
    """For the whole grid, with no run pruned or reused. `None` where it would not run on this machine."""
    here = {"CPU": float(os.cpu_count() or 1), "GPU": float(torch.cuda.device_count())}
    try:
        execution = cluster.place(spec.execution, [here])
    except InputError:
        return None
    if cluster.joins():
        return None
    # Compiling would take longer than a dry run should, so a GPU's estimate is on the slow side.
    placement = Placement.of(execution.model_copy(update={"compile": False, "cuda_graphs": False}))
    threads = torch.get_num_threads()
    started = perf_counter()
    timed: dict[tuple[ModelSpec, int], float] = {}
    seconds = 0.0
    per_flop = None
    torch.set_num_threads(execution.cpus_per_worker)
    try:
        for cell in sorted(spec.cells(list(shapes)), key=lambda cell: spec.example_flops(cell.shape)):
            run = cell.runs_at("", 1e-6)[0]
            work = (cell.shape, cell.batch_size)
            fits = placement.state_bytes(run.recipe, 1) < placement.memory_bytes / 4
            if work not in timed and fits and perf_counter() - started < _PATIENCE_SECONDS:
                timed[work] = _step_seconds(run, special, placement)
                per_flop = timed[work] * run.steps / run.flops
            if per_flop is None:
                return None
            seconds += (
                timed[work] * run.steps * cell.most_runs if work in timed else per_flop * cell.most_flops
            )
    finally:
        torch.set_num_threads(threads)
    return seconds / execution.workers / (execution.max_concurrent_runs or 1)


def _step_seconds(run: RunSpec, special: Special, placement: Placement) -> float:
    """The time of a whole step, scaled up from that of one microbatch."""
    trainer = Trainer(run.recipe, special, run.batch_size, placement, tallies=True)
    trainer.reset(0)
    size = trainer.microbatch
    mechanism = Mechanism(individuals=size, batch_size=size, steps=1, noise_multiplier=1)
    rows = trainer.made_up_rows(size)
    job = scripted(TrainingJob(run.recipe, mechanism, Key.seeded(0), lambda _, members: rows), rows, [size])
    seconds = trainer.timings(partial(trainer.step, job), _TIMED_SECONDS, most=8, least=2)
    return min(seconds) * run.batch_size / size
