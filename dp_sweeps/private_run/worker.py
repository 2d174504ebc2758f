"""One start of a private run, from its newest checkpoint to its last charged step. Every worker calls it.

Steps are numbered by their charge, and a number that the ledger has recorded is never used again. So whatever
is killed or restored, all that a run ever releases is a prefix of the `Mechanism` that it reserved.
"""

import hashlib
import math
import secrets
from collections.abc import Callable
from contextlib import nullcontext

import torch

from dp_sweeps.data.dataset import Dataset
from dp_sweeps.data.manifest import LEDGER_FILE
from dp_sweeps.ledger.overlap import refuse_overlap
from dp_sweeps.ledger.pointer import TextLedger, ledger_in
from dp_sweeps.privacy.randomness import Key
from dp_sweeps.private_run.preflight import preflight
from dp_sweeps.private_run.record import PrivateAssignment, PrivateRun, PublicPoint
from dp_sweeps.spec.errors import InputError
from dp_sweeps.store.state import machine_id, machine_lock, state_folder
from dp_sweeps.store.workspace import Workspace
from dp_sweeps.training import checkpoints
from dp_sweeps.training.divergence import loss_has_diverged, weights_have_diverged
from dp_sweeps.training.trainer import Trainer, TrainingJob, individuals_tokens

_SECRET_BYTES = 32


def execute_private(assignment: PrivateAssignment) -> None:
    workspace, dataset = Workspace(assignment.workspace), Dataset.open(assignment.data)
    run = PrivateRun.read(workspace, assignment.run)
    if not run.is_on(dataset.manifest):
        raise InputError(f"{assignment.data} is no longer the dataset that {run.name} started on.")
    recipe, mechanism = run.recipe, run.mechanism
    ledger = ledger_in(Workspace(assignment.charged_in), dataset.path, [dataset.path / LEDGER_FILE])
    trainer = preflight(recipe, mechanism, dataset, assignment.execution)
    evaluate = _evaluation(assignment, trainer, mechanism.batch_size)
    workers, folder = trainer.workers, workspace.private(run.name) / "checkpoints"

    groups_key = bytes.fromhex(run.groups_key)
    groups = hashlib.sha256(groups_key + (b"" if run.legacy_shuffle else b"SHAKE256")).hexdigest()

    # The first worker alone reads and writes the ledger and the checkpoints, and tells the others.
    points: list[PublicPoint] = []
    start = [0] * (2 + _SECRET_BYTES)
    if workers.rank == 0:
        _reserve(run, ledger, assignment)
        trainer.reset(secrets.randbits(32))
        notes = checkpoints.restore(folder, trainer.state) or {"points": []}
        if notes.get("groups", groups) != groups:
            raise InputError(
                f"The groups_key of {run.name} is not the one that its steps so far used. Going on with "
                "other groups would pass its ε. Restore its run.json."
            )
        points = [PublicPoint.model_validate(point) for point in notes["points"]]
        updates = points[-1].updates if points else 0
        charged = ledger.recorded(run.name)
        if (released := max((point.step for point in (*points, *run.points)), default=0)) > charged:
            raise InputError(
                f"{run.name} has released {released:,} steps, and the ledger in {ledger.folder} has only "
                f"{charged:,} of them. Going on would pass its ε. Restore the newest copy of the ledger."
            )
        start = [charged, updates, *secrets.token_bytes(_SECRET_BYTES)]
    told = torch.tensor(start, device=trainer.placement.device)
    for tensor in (told, *trainer.state.values()):
        workers.broadcast(tensor)
    charged, updates, *secret = told.tolist()
    key = Key(bytes(secret))
    grouping = Key(groups_key, legacy_shuffle=run.legacy_shuffle)
    job = TrainingJob(recipe, mechanism, key, individuals_tokens(recipe, dataset, key), grouping)
    while charged < mechanism.steps:
        upto = min((charged // assignment.log_every + 1) * assignment.log_every, mechanism.steps)
        for step in range(charged + 1, upto + 1):
            updates += 1
            trainer.step(job, step, updates)
        with trainer.optimizer.averaged():
            loss = evaluate()
            diverged = weights_have_diverged(trainer, dataset.manifest.special)
        if assignment.eval_data is not None:
            diverged |= loss_has_diverged(loss, recipe.shape, dataset.manifest.form.loss_slack)
        beyond_repair = not trainer.model.values.isfinite().all()
        if workers.rank == 0:
            ledger.record(run.name, after=charged, upto=upto)
            shown = loss if math.isfinite(loss) else None
            points.append(
                PublicPoint(step=upto, updates=updates, eval_loss=shown, diverged=diverged or beyond_repair)
            )
            notes = {"points": [point.model_dump() for point in points], "groups": groups}
            checkpoints.save(folder, upto, trainer.state, notes)
            run.model_copy(update={"points": tuple(points)}).write(workspace)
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


def _evaluation(assignment: PrivateAssignment, trainer: Trainer, batch_size: int) -> Callable[[], float]:
    if assignment.eval_data is None:
        return lambda: math.nan
    public = Dataset.open(assignment.eval_data)
    if not public.manifest.public:
        raise InputError(f"{assignment.eval_data} is sensitive. Progress is measured on public text only.")
    return trainer.evaluation(public.eval or public.train, max(10_240, batch_size * assignment.log_every))
