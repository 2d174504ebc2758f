"""One run of a sweep, from its newest checkpoint to its record. Every worker of the run calls `execute`."""

import math
import socket
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic, perf_counter

import numpy as np
import torch
from numpy.typing import NDArray

from dp_sweeps.data.dataset import Dataset
from dp_sweeps.privacy.bands import optimised
from dp_sweeps.privacy.mechanism import BandedNoise, Mechanism
from dp_sweeps.privacy.randomness import Key
from dp_sweeps.spec import InputError
from dp_sweeps.spec.run import RunSpec
from dp_sweeps.store.files import remove_folder
from dp_sweeps.store.workspace import Assignment, CurvePoint, RunRecord, Status, Workspace
from dp_sweeps.tasks import sequences_for
from dp_sweeps.training import checkpoints
from dp_sweeps.training.placement import Placement
from dp_sweeps.training.steps import Members, TrainingJob
from dp_sweeps.training.trainer import Trainer, individuals_tokens, loss_has_diverged

_PRUNING_GAP = 0.03

_last_trainer: dict[tuple, Trainer] = {}


def execute(assignment: Assignment) -> RunRecord:
    spec = assignment.spec
    execution = assignment.execution
    workspace = Workspace(assignment.workspace)
    dataset = Dataset.open(assignment.data)
    if dataset.manifest.fingerprint != spec.fingerprint:
        raise InputError(f"{assignment.data} is no longer the dataset that this sweep started on.")
    torch.set_num_threads(execution.cpus_per_worker)
    placement = Placement.of(execution)
    trainer = _trainer(spec, dataset, placement)
    trainer.reset(spec.seed)
    folder = workspace.checkpoints(spec.id)
    notes = checkpoints.restore(folder, trainer.state)
    points = [CurvePoint.model_validate(point) for point in notes["points"]] if notes else []
    share = execution.gpus_per_worker if placement.device.type == "cuda" else execution.cpus_per_worker
    record = partial(
        RunRecord,
        spec=spec,
        engine=execution.engine,
        device=placement.device_name,
        devices=trainer.workers.size * share,
        workers=trainer.workers.size,
        nodes=_hosts(trainer.workers.size),
    )

    between_rows = (spec.evaluated_as or spec.batch_size) * spec.log_every
    evaluate = trainer.evaluation(dataset.eval, between_rows) if dataset.eval else None
    leads = trainer.workers.rank == 0
    status: Status = "paused" if points and _is_due(points, assignment) else "running"
    saved = monotonic()
    recorded = -math.inf  # The first point is recorded at once, to show where the run is.
    job = _job(spec, dataset)
    while status == "running":
        point = next_point(trainer, job, points[-1].step if points else 0, spec.log_every, evaluate)
        points.append(point)
        status = _status(points, assignment, dataset.manifest.form.loss_slack)
        if status not in ("running", "paused"):
            break
        if leads and (status == "paused" or monotonic() - saved >= execution.checkpoint_seconds):
            checkpoints.save(folder, point.step, trainer.state, {"points": [p.model_dump() for p in points]})
            saved = monotonic()
        if leads and monotonic() - recorded >= workspace.refresh_seconds:
            if not workspace.is_over(spec.id):  # another sweep may have had this run too
                workspace.write_run(record(status=status, points=tuple(points)))
            recorded = monotonic()
    result = record(status=status, points=tuple(points))
    if leads:
        if not workspace.is_over(spec.id):
            workspace.write_run(result)
        if status not in ("pruned", "paused"):  # a later sweep may want more of this run
            remove_folder(folder)
    return result


def next_point(
    trainer: Trainer, job: TrainingJob, done: int, log_every: int, evaluate: Callable[[], float] | None = None
) -> CurvePoint:
    """Train on from step `done` to the next point. No guarantee covers its loss and its clip rate."""
    started = perf_counter()
    last = min((done // log_every + 1) * log_every, job.mechanism.steps)
    tallies = torch.zeros_like(trainer.tallies, dtype=torch.float64)
    for step in range(done + 1, last + 1):
        trainer.step(job, step)
        tallies += trainer.tallies
    loss, clip_rate = (tallies[::2] / tallies[1::2]).tolist()
    eval_loss = gain = math.nan
    if evaluate:
        with trainer.optimizer.averaged():
            eval_loss = evaluate()
        if trainer.optimizer.settings.average:
            gain = evaluate() - eval_loss
    return CurvePoint(
        step=last,
        loss=_finite(loss),
        eval_loss=_finite(eval_loss),
        averaging_gain=_finite(gain),
        clip_rate=_finite(clip_rate) or 0.0,
        learning_rate=job.recipe.learning_rate_at(last),
        examples_per_s=(last - done) * job.mechanism.batch_size / (perf_counter() - started),
    )


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _hosts(workers: int) -> tuple[str, ...]:
    hosts = [socket.gethostname()] * workers
    if workers > 1:
        torch.distributed.all_gather_object(hosts, hosts[0])
    return tuple(hosts)


def _trainer(spec: RunSpec, dataset: Dataset, placement: Placement) -> Trainer:
    """The last run's trainer if it fits, with its compiled code, its CUDA graph and its microbatch size."""
    reusable = spec.recipe.model_copy(update=dict.fromkeys(["learning_rate", "schedule", "clip_norm"]))
    sized = (reusable, dataset.manifest.special, spec.batch_size, placement)
    key = (*sized, spec.bands)
    if key not in _last_trainer:
        _last_trainer.clear()  # first, to free its memory
        _last_trainer[key] = Trainer(*sized, tallies=True, bands=spec.bands)
    return _last_trainer[key]


def _job(spec: RunSpec, dataset: Dataset) -> TrainingJob:
    """As in the paper: batches of one size, from one shuffle of the sequences, or else of the individuals
    where each gives several.

    The key depends on the seed alone. Runs that differ in noise or learning rate thus share their batches,
    masks and noise directions, and their differences are not sampling error.
    """
    recipe = spec.recipe
    key = Key.seeded(spec.seed)
    several = recipe.sequences_per_step > 1
    mechanism = Mechanism(
        individuals=dataset.train.individuals if several else len(dataset.train),
        batch_size=spec.batch_size,
        steps=spec.steps,
        noise_multiplier=spec.noise_batch_ratio * spec.batch_size,
        sampling="deterministic",
    )

    def tokens(step: int, members: Members) -> NDArray[np.int32]:
        return sequences_for(recipe.shape, dataset.train, members, key.draws("windows", step, members))

    noise = BandedNoise(mechanism.noise_multiplier, optimised(spec.bands, spec.steps))
    text = individuals_tokens(recipe, dataset, key) if several else tokens
    return TrainingJob(recipe, mechanism, key, text, noise=noise)


def _is_due(points: Sequence[CurvePoint], assignment: Assignment) -> bool:
    return assignment.until is not None and points[-1].step >= assignment.until


def _status(points: Sequence[CurvePoint], assignment: Assignment, slack: float) -> Status:
    spec = assignment.spec
    if loss_has_diverged(points[-1].loss, spec.recipe.shape, slack):
        return "diverged"
    if points[-1].step == spec.steps:
        return "finished"
    if _is_due(points, assignment):
        return "paused"
    return "pruned" if hopeless(points, assignment.rival, slack) else "running"


def hopeless(points: Sequence[CurvePoint], rival: Sequence[CurvePoint], slack: float = 0.0) -> bool:
    """Whether a run is past half-way, and would end 3% behind its rival at the pace that it is gaining."""
    span = len(rival) // 8
    if not span or 2 * len(points) < len(rival):
        return False
    own, other = (np.array([p.model_loss for p in run[: len(points)]]) + slack for run in (points, rival))
    gaps = own / other - 1
    now, before = gaps[-span:].mean(), gaps[-2 * span : -span].mean()
    at_end = now + min(0, now - before) * (len(rival) - len(points)) / span
    return bool(at_end > _PRUNING_GAP)
