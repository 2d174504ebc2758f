"""Writing a run's model and its statement, and rehearsing that before the run is paid for."""

import os
import shutil
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import torch

from dp_sweeps.learners.learner import Export, PublicPoint, WrongExport
from dp_sweeps.privacy.statement import JSON_FILE, StartingWeights, make_statement
from dp_sweeps.privacy.summary import Summary
from dp_sweeps.privacy.verification import hashes_of, read_statement
from dp_sweeps.private_run import model_folder
from dp_sweeps.private_run.record import PrivateRun
from dp_sweeps.private_run.resolve import Resolved
from dp_sweeps.spec.errors import InputError, RunError, flag
from dp_sweeps.store.files import (
    Location,
    cache_folder,
    remove_folder,
    scratch_folder,
    sha256_of,
    write_bytes,
)
from dp_sweeps.store.state import base_file
from dp_sweeps.training import checkpoints

_RELEASED = (
    "The model's weights. The guarantee also covers every noisy gradient, and so every checkpoint.",
    "Its loss on public text, at each checkpoint.",
    "The settings in this statement, and the tokenizer and any labels that the operator supplied.",
)
_SPARE_BYTES = 2_000_000  # on each disk, for the ledger's entries and other small files
_NO_STEP = PublicPoint(step=0, updates=0, eval_loss=None)
_MOVED_BY = 0.02  # A rehearsal moves each weight by about this, since a new adapter would change no output.


def export(job: Resolved, out: Location) -> PrivateRun:
    """Write `out`, mark the run as over, and drop its checkpoints. They stay if anything goes wrong."""
    run = job.run
    ledger = job.ledger.summary()
    folder = job.workspace.private(run.name) / "checkpoints"
    model = run.learner.export(job.dataset, job.request.spec.merge)
    notes = checkpoints.restore(folder, model.state)
    if notes is None:
        run.model_copy(update={"exported": ""}).write(job.workspace)
        raise RunError(
            f"{run.name} has used all its steps, but none of its checkpoints survives. Its cost stays in the "
            f"ledger. {flag('again', True)} starts a new run, at a new cost."
        )
    points = tuple(PublicPoint.model_validate(point) for point in notes["points"])
    if (out / JSON_FILE).is_file() and read_statement(out / JSON_FILE).updates > points[-1].updates:
        raise InputError(
            f"{out} holds a later model than this workspace's last checkpoint of {run.name}. Use the copy of "
            "the workspace in which that run finished."
        )
    with model_folder.building(out, run.name) as scratch:
        try:
            _write_model(job, ledger, model, points[-1], scratch)
        except WrongExport as error:
            raise RunError(
                f"{error} The checkpoints of {run.name} are kept in {folder}, so repeating the command "
                f"spends nothing. For an adapter, try it with or without {flag('merge', True)}."
            ) from None
    start = run.learner.starting_weights
    if start and start.lora and not start.revision:  # The adapter does not say where its base's folder is.
        write_bytes(base_file(start.sha256), start.address.encode())
    run = run.model_copy(update={"points": points, "exported": str(out)})
    run.write(job.workspace)
    remove_folder(folder)
    return run


def rehearse(job: Resolved, out: Location, ledger: Summary) -> None:
    """Check that the disks have room, and export made-up weights. The workers rehearse the steps."""
    if not job.is_reserved:
        job.run.learner.check_before_paying()
    _check_room(job, out)
    model = job.run.learner.export(job.dataset, job.request.spec.merge)
    generator = torch.Generator().manual_seed(0)
    for tensor in model.state.values():
        tensor.add_(torch.randn(tensor.shape, generator=generator), alpha=_MOVED_BY)
    with scratch_folder() as folder:
        try:
            _write_model(job, ledger, model, _NO_STEP, folder)
        except WrongExport as error:
            raise InputError(
                f"A rehearsal with made-up weights failed, so nothing was spent. {error}"
            ) from None


def _write_model(job: Resolved, ledger: Summary, model: Export, last: PublicPoint, folder: Path) -> None:
    """Fill an empty folder with the model, its card, and the statement, which has the hashes of both."""
    run = job.run
    start = run.learner.starting_weights
    with checkpoints.full_disk_as_os_error(folder):
        weights_file = model.save(folder, check=not last.diverged)
    files = hashes_of(folder)
    statement = make_statement(
        run=run.name,
        dataset=job.dataset.manifest.name,
        unit=job.dataset.manifest.unit,
        mechanism=run.mechanism,
        delta=run.delta,
        updates=last.updates,
        released=_RELEASED,
        ledger=ledger,
        software={"torch": version("torch")},
        weights_sha256=files[weights_file],
        files=files,
        starting_weights=StartingWeights.of(start) if start else None,
        clip_norm=run.learner.clip_norm,
        trained=run.learner.trained,
        generator=run.generator,
        held_out=run.held_out,
        score=last.score,
        **dict(run.declared),
    )
    card = folder / "README.md"
    card.write_text(model.card(statement, last), encoding="utf-8")
    statement.model_copy(update={"files": files | {card.name: sha256_of(card)}}).write(folder / JSON_FILE)


def _check_room(job: Resolved, out: Location) -> None:
    learner = job.run.learner
    workspace = job.workspace
    model = learner.export_bytes(job.request.spec.merge) + _bytes_in(job.dataset.tokenizer_path)
    checkpoint = (4 + learner.optimizer.bytes_per_param) * learner.trained.trained_params
    # The cache holds the rehearsal and, one file at a time, whatever goes to S3.
    needs = [(cache_folder(), model if isinstance(workspace.root, Path) else max(model, checkpoint))]
    if isinstance(workspace.root, Path):
        saved = _bytes_in(workspace.root / "private" / job.run.name / "checkpoints")
        needs.append((workspace.root, max((checkpoints.KEPT + 1) * checkpoint - saved, 0)))
    needs += [
        (place, size) for place, size in ((out, model), (job.ledger.folder, 0)) if isinstance(place, Path)
    ]

    on_disk: Counter[int] = Counter()
    for place, size in reversed(needs):
        real = place.resolve()
        existing = next(each for each in (real, *real.parents) if each.exists())
        disk = existing.stat().st_dev
        # The rehearsal's files are gone before the others come.
        on_disk[disk] = max(on_disk[disk], size) if place == needs[0][0] else on_disk[disk] + size
        needed = on_disk[disk] + _SPARE_BYTES
        free = shutil.disk_usage(existing).free
        if needed > free:
            raise InputError(
                f"The run needs {needed / 1e6:,.1f} MB on the disk of {place}, which has {free / 1e6:,.1f} "
                "MB free. Make room there, or choose another place. No privacy budget was spent."
            )


def _bytes_in(folder: Path) -> int:
    return sum(entry.stat().st_size for entry in os.scandir(folder)) if folder.is_dir() else 0
