"""What every worker of a private run does before its cost is reserved. No step here reads the text."""

import math
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import numpy as np
import torch

from dp_sweeps.data.dataset import Dataset
from dp_sweeps.data.manifest import Special
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.spec.errors import InputError, RunError
from dp_sweeps.spec.run import Execution, Recipe
from dp_sweeps.training.direct_checks import check_directly
from dp_sweeps.training.engines import check_model
from dp_sweeps.training.made_up import random_rows, scripted, throwaway_job
from dp_sweeps.training.noise import WorkerGroup
from dp_sweeps.training.optimizers import optimizer_for
from dp_sweeps.training.placement import Placement, is_out_of_memory
from dp_sweeps.training.trainer import Trainer, TrainingJob

_ROWS = 64  # that are made up; a larger batch repeats them
_TIMED_SECONDS = 1.0
_MOST_TIMED_STEPS = 20
_SMALLER = "Choose a smaller model or fewer bands, or train an adapter."


def preflight(recipe: Recipe, mechanism: Mechanism, dataset: Dataset, execution: Execution) -> Trainer:
    """The run's trainer, once every worker has checked it and taken a whole step. Reset it before the run."""
    dataset.verify()
    shape, special = recipe.shape, dataset.manifest.special
    placement = Placement.of(execution.model_copy(update={"engine": "one-pass"}))
    _check_state_fits(recipe, mechanism.bands, placement)
    with _refusing_what_does_not_fit(shape.name):
        # A trainer checks Hugging Face's code by itself, but only loosely in bf16.
        if WorkerGroup().rank == 0 and (placement.bf16 or not shape.runs_their_code):
            check_model(shape)
        # Microbatches are sized for a large Poisson batch, or half the steps would pad out one more.
        large = mechanism.scheme.large_batch_size
        trainer = Trainer(recipe, special, large, placement, bands=mechanism.bands)
        _rehearse(trainer, throwaway_job(recipe, mechanism), special)
    return trainer


def measure(recipe: Recipe, mechanism: Mechanism, dataset: Dataset, execution: Execution) -> dict[str, Any]:
    """The preflight, then the time of a step on a batch of the expected size, and this worker's memory."""
    trainer = preflight(recipe, mechanism, dataset, execution)
    placement, rows = trainer.placement, random_rows(_ROWS, recipe.shape, dataset.manifest.special)
    job = scripted(throwaway_job(recipe, mechanism), rows, [mechanism.batch_size])
    seconds: list[float] = []
    while sum(seconds) < _TIMED_SECONDS and len(seconds) < _MOST_TIMED_STEPS:
        started = perf_counter()
        trainer.step(job, len(seconds) + 1)
        trainer.model.values[0].item()  # waits for the device
        elapsed = torch.tensor([perf_counter() - started], device=placement.device)
        trainer.workers.broadcast(elapsed)  # so that all stop together
        seconds.append(elapsed.item())
    return {
        "device": placement.device_name,
        "workers": trainer.workers.size,
        "microbatch": trainer.microbatches.size,
        "memory_bytes": _peak_bytes(placement.device),
        "device_memory_bytes": math.floor(placement.memory_bytes),
        "seconds_per_step": float(np.median(seconds)),
    }


def _rehearse(trainer: Trainer, job: TrainingJob, special: Special) -> None:
    trainer.reset(0)
    if faults := check_directly(trainer, job, special).faults:
        raise RunError(
            f"This trainer failed its direct checks on {trainer.placement.device_name}. {' '.join(faults)} "
            "Do not train on sensitive text with it. Reinstall dp-sweeps and torch, or try another device."
        )
    rows = random_rows(_ROWS, job.recipe.shape, special)
    # The empty step allocates the noise's history, beside which the whole step must fit.
    job = scripted(job, rows, [0, job.mechanism.scheme.large_batch_size])
    for step in (1, 2):
        trainer.step(job, step)
    with trainer.optimizer.averaged():
        # This sums over the workers, so none returns unless all have come this far.
        trainer.evaluate(rows.__getitem__, np.arange(1))


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _check_state_fits(recipe: Recipe, bands: int, placement: Placement) -> None:
    """On a CPU, a process that tried would be killed without a word."""
    optimizer_bytes = optimizer_for(torch.empty(0), recipe.optimizer).bytes_per_param
    needed, memory = placement.state_bytes(recipe.shape, optimizer_bytes, bands), placement.memory_bytes
    if needed > 0.9 * memory:
        held = f"{recipe.shape.name} and its optimizer"
        if bands > 1:
            held = f"With {bands} bands, the noise's history and the model"
        raise InputError(
            f"{held} take {needed / 1e9:,.1f} of the device's {memory / 1e9:,.1f} GB. {_SMALLER}"
        )


@contextmanager
def _refusing_what_does_not_fit(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise InputError(f"{name} does not fit in this device's memory. {_SMALLER}") from None
        raise
