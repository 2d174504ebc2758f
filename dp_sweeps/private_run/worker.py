"""One start of a private run, from its newest checkpoint to its last charged step. Every worker calls it.

Steps are numbered by their charge, and a number that the ledger has recorded is never used again. So whatever
is killed or restored, all that a run ever releases is a prefix of the `Mechanism` that it reserved.
"""

import hashlib
import math
import resource
import secrets
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from dp_sweeps.data.dataset import LEDGER_FILE, Dataset, Manifest
from dp_sweeps.learners.learner import Learner, PublicPoint
from dp_sweeps.ledger.overlap import refuse_overlap
from dp_sweeps.ledger.pointer import TextLedger, ledger_in
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.privacy.randomness import Key
from dp_sweeps.privacy.score import Score, held_out_people, private_score
from dp_sweeps.private_run.record import PrivateAssignment, PrivateRun
from dp_sweeps.spec import InputError, RunError
from dp_sweeps.spec.run import Execution
from dp_sweeps.store.files import Location
from dp_sweeps.store.outages import waiting_out_outages
from dp_sweeps.store.workspace import Workspace, machine_id, machine_lock, state_folder
from dp_sweeps.training import checkpoints
from dp_sweeps.training.direct_checks import check_directly
from dp_sweeps.training.placement import USE_LESS_MEMORY, Placement, is_out_of_memory
from dp_sweeps.training.steps import BaseTrainer, Members, Rows, TrainingJob, scripted, throwaway_job

_SECRET_BYTES = 32
_MADE_UP_ROWS = 64  # A larger batch repeats them.
_TIMED_SECONDS = 1.0


@waiting_out_outages()
def execute_private(assignment: PrivateAssignment) -> None:
    workspace = Workspace(assignment.workspace)
    dataset = Dataset.open(assignment.data)
    run = PrivateRun.read(workspace, assignment.run)
    if not run.is_on(dataset.manifest):
        raise InputError(f"{assignment.data} is no longer the dataset that {run.name} started on.")
    mechanism = run.mechanism
    ledger = ledger_in(Workspace(assignment.charged_in), dataset.path, [dataset.path / LEDGER_FILE])
    folder = workspace.private(run.name) / "checkpoints"
    trainer = preflight(run.learner, mechanism, dataset, assignment.execution)
    evaluate = _evaluation(assignment, trainer, mechanism.batch_size)

    # The first worker alone reads and writes the ledger and the checkpoints, and tells the others.
    leads = trainer.workers.rank == 0
    points: list[PublicPoint] = []
    start = [0] * (2 + _SECRET_BYTES)
    if leads:
        _reserve(run, ledger, assignment)
        points, charged = _restore(run, ledger, trainer, folder)
        updates = points[-1].updates if points else 0
        start = [charged, updates, *secrets.token_bytes(_SECRET_BYTES)]
    # The others get the two counts and the secret as one tensor, and then the weights.
    told = torch.tensor(start, device=trainer.placement.device)
    for tensor in (told, *trainer.state.values()):
        trainer.workers.broadcast(tensor)
    charged, updates, *secret = told.tolist()
    key = Key(bytes(secret))
    groups_key = Key(bytes.fromhex(run.groups_key), legacy_shuffle=run.legacy_shuffle)
    held_out = held_out_people(mechanism.individuals, run.held_out, groups_key)
    rows = trainer.rows_of(dataset, key)
    job = TrainingJob(run.learner, mechanism, key, rows, groups_key, held_out=held_out)

    while charged < mechanism.steps:
        upto = min((charged // assignment.log_every + 1) * assignment.log_every, mechanism.steps)
        for step in range(charged + 1, upto + 1):
            updates += 1
            trainer.step(job, step, updates)
        point = _point(trainer, evaluate, dataset.manifest, upto, updates)
        beyond_repair = not trainer.optimizer.values.isfinite().all()
        if leads:
            if upto == mechanism.steps and run.held_out:  # A score goes out with the last step, so only once.
                score = _score(trainer, partial(job.tokens, 0), held_out, mechanism)
                point = point.changed(score=score)
            # The ledger comes first, so that nothing stored depends on a step that it lacks.
            ledger.record(run.name, after=charged, upto=upto)
            points.append(point.changed(diverged=point.diverged or beyond_repair))
            notes = {"points": [each.model_dump() for each in points], "groups": _groups_check(run)}
            checkpoints.save(folder, upto, trainer.state, notes)
            run.changed(points=tuple(points)).write(workspace)
        if beyond_repair:  # A loss that is only high may still come down, and the steps are paid for.
            return
        charged = upto


def _reserve(run: PrivateRun, ledger: TextLedger, assignment: PrivateAssignment) -> None:
    """A run on overlapping data may have begun since this one was admitted, so that is checked again."""
    has_the_index = (state_folder() / "key").is_file() and machine_id() == assignment.machine
    with machine_lock() if has_the_index else nullcontext():
        if not ledger.holds(run.name):
            refuse_overlap(ledger, assignment.data, run.declared.other_people, has_the_index)
        ledger.reserve(run.name, run.mechanism, run.delta, after=assignment.earlier_runs)


def _restore(
    run: PrivateRun, ledger: TextLedger, trainer: BaseTrainer, folder: Location
) -> tuple[list[PublicPoint], int]:
    """Load the newest checkpoint, if there is one. Returns its points, and the steps already charged."""
    trainer.reset(secrets.randbits(32))
    notes = checkpoints.restore(folder, trainer.state) or {"points": []}
    if "groups" in notes and notes["groups"] != _groups_check(run):
        raise InputError(
            f"The groups_key of {run.name} is not the one that its steps so far used. Going on with "
            "other groups would pass its ε. Restore its run.json."
        )
    points = [PublicPoint.model_validate(point) for point in notes["points"]]
    charged = ledger.recorded(run.name)
    released = max((point.step for point in (*points, *run.points)), default=0)
    if released > charged:
        raise InputError(
            f"{run.name} has released {released:,} steps, and the ledger in {ledger.folder} has only "
            f"{charged:,} of them. Going on would pass its ε. Restore the newest copy of the ledger."
        )
    return points, charged


def _groups_check(run: PrivateRun) -> str:
    """A hash of all that decides the sampler's groups and who is held out. Each checkpoint keeps it."""
    shuffle = b"" if run.legacy_shuffle else b"SHAKE256"
    held_out = str(run.held_out or "").encode()
    return hashlib.sha256(bytes.fromhex(run.groups_key) + shuffle + held_out).hexdigest()


def _evaluation(
    assignment: PrivateAssignment, trainer: BaseTrainer, batch_size: int
) -> Callable[[], float] | None:
    if assignment.eval_data is None:
        return None
    public = Dataset.open(assignment.eval_data)
    if not public.manifest.public:
        raise InputError(f"{assignment.eval_data} is sensitive. Progress is measured on public text only.")
    return trainer.evaluation(public.eval or public.train, max(10_240, batch_size * assignment.log_every))


def _point(
    trainer: BaseTrainer, evaluate: Callable[[], float] | None, manifest: Manifest, step: int, updates: int
) -> PublicPoint:
    """The run's progress, measured without its text."""
    with trainer.optimizer.averaged():
        loss = evaluate() if evaluate else None
        diverged = trainer.has_diverged(loss, manifest)
    shown = loss if loss is not None and math.isfinite(loss) else None
    return PublicPoint(step=step, updates=updates, eval_loss=shown, diverged=diverged, chosen=trainer.chosen)


def _score(trainer: BaseTrainer, rows: Rows, people: Members, mechanism: Mechanism) -> Score | None:
    with trainer.optimizer.averaged():
        measure = trainer.measure(rows)
        key = Key(secrets.token_bytes(_SECRET_BYTES))
        return private_score(measure, people, mechanism, key) if measure else None


def preflight(
    learner: Learner, mechanism: Mechanism, dataset: Dataset, execution: Execution, rehearse: bool = True
) -> BaseTrainer:
    """The run's trainer, once every worker has checked it and rehearsed a step on made-up rows.

    This comes before the run's cost is reserved, so no step here reads the text.
    """
    dataset.verify()
    placement = Placement.of(execution.changed(engine="one-pass"))
    try:
        learner.check_worker(mechanism, placement, thorough=rehearse)
        trainer = learner.trainer(dataset.manifest, mechanism, placement)
        if rehearse:
            _rehearse(trainer, throwaway_job(learner, mechanism))
    except Exception as error:
        if is_out_of_memory(error):
            raise InputError(
                f"{learner.title} does not fit in this device's memory. {USE_LESS_MEMORY}"
            ) from None
        raise
    return trainer


def _rehearse(trainer: BaseTrainer, job: TrainingJob) -> None:
    trainer.reset(0)
    if faults := check_directly(trainer, job).faults:
        raise RunError(
            f"This trainer failed its direct checks on {trainer.placement.device_name}. {' '.join(faults)} "
            "Do not train on sensitive text with it. Reinstall dp-sweeps and torch, or try another device."
        )
    rows = trainer.made_up_rows(_MADE_UP_ROWS)
    # The empty step allocates the noise's history, beside which the microbatches must fit.
    job = scripted(job, rows, [0, _at_most(job.mechanism.scheme.large_batch_size, trainer, microbatches=2)])
    for step in (1, 2):
        trainer.step(job, step)
    with trainer.optimizer.averaged():
        trainer.evaluate(rows.__getitem__, np.arange(1))
        if measure := trainer.measure(partial(job.tokens, 1)):
            measure.vectors(np.arange(1))
    # No worker gets past this sum unless all have come so far. `item` waits for a GPU to finish it.
    arrived = torch.ones(1, device=trainer.placement.device)
    trainer.workers.sum(arrived)
    arrived.item()


def _at_most(batch_size: int, trainer: BaseTrainer, microbatches: int) -> int:
    """A batch that is cut to so many microbatches for each worker. Further ones only repeat the work."""
    return min(batch_size, microbatches * trainer.workers.size * (trainer.microbatch or batch_size))


def measure(
    learner: Learner, mechanism: Mechanism, dataset: Dataset, execution: Execution, rehearse: bool
) -> dict[str, Any]:
    """A dry run: the preflight, then the time of a step of the expected size, and this worker's memory."""
    trainer = preflight(learner, mechanism, dataset, execution, rehearse)
    trainer.reset(0)
    placement = trainer.placement
    job = throwaway_job(learner, mechanism)
    size = _at_most(mechanism.batch_size, trainer, microbatches=1)
    part = trainer.step_seconds(job, size, _TIMED_SECONDS)
    empty = min(trainer.step_seconds(job, 0, _TIMED_SECONDS / 10), part)
    return {
        "device": placement.device_name,
        "workers": trainer.workers.size,
        "microbatch": trainer.microbatch or mechanism.batch_size,
        "memory_bytes": _peak_bytes(placement.device),
        "device_memory_bytes": math.floor(placement.memory_bytes),
        "seconds_per_step": empty + (part - empty) * mechanism.batch_size / size,
        "seconds_per_empty_step": empty,
    }


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
