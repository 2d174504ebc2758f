"""A run's model folder: writing it with its statement, and rehearsing that before the run is paid for.

The folder is whole once its statement is there. Files are moved into it, and it is never replaced, since it
may be a link, a mount or the current folder.
"""

import os
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from dp_sweeps.learners.learner import Export, PublicPoint, WrongExport
from dp_sweeps.privacy.statement import JSON_FILE, StartingWeights, make_statement
from dp_sweeps.privacy.statement_text import write_statement
from dp_sweeps.privacy.summary import Summary
from dp_sweeps.privacy.verification import ADAPTER_FILE, WEIGHTS_FILE, hashes_of, read_statement
from dp_sweeps.private_run.record import PrivateRun
from dp_sweeps.private_run.resolve import Resolved
from dp_sweeps.spec import InputError, RunError, flag
from dp_sweeps.store import files
from dp_sweeps.store.files import Location
from dp_sweeps.store.s3 import S3Path
from dp_sweeps.store.workspace import Workspace, base_file
from dp_sweeps.training import checkpoints

_RELEASED = (
    "The model's weights. The guarantee also covers every noisy gradient, and so every checkpoint.",
    "Any loss on public text, at each checkpoint, and any score below.",
    "The settings in this statement, and the tokenizer and any labels that the operator supplied.",
)
_SPARE_BYTES = 2_000_000  # on each disk, for the ledger's entries and other small files
_MOVED_BY = 0.02  # A rehearsal moves each weight by about this, since a new adapter would change no output.
_UPLOADING = ".uploading"  # holds the run's name, so that only this run writes over what a kill left
# An adapter has some of these, and a merged model has the others.
_OF_ONE_FORM = (WEIGHTS_FILE, "config.json", "generation_config.json", ADAPTER_FILE, "adapter_config.json")


def export(job: Resolved, out: Location) -> PrivateRun:
    """Write `out`, mark the run as over, and drop its checkpoints. They stay if anything goes wrong."""
    run = job.run
    ledger = job.ledger.summary()
    folder = job.workspace.private(run.name) / "checkpoints"
    model = run.learner.export(job.dataset, job.request.spec.merge)
    notes = checkpoints.restore(folder, model.state)
    if notes is None:
        run.changed(exported="").write(job.workspace)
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
    if chosen := points[-1].chosen:
        model = run.learner.outcomes[chosen].export(job.dataset, job.request.spec.merge)
        checkpoints.restore(folder, model.state)
    with building(out, run.name) as scratch:
        try:
            _write_model(job, ledger, model, points[-1], scratch)
        except WrongExport as error:
            raise RunError(
                f"{error} The checkpoints of {run.name} are kept in {folder}, so repeating the command "
                f"spends nothing. For an adapter, try it with or without {flag('merge', True)}."
            ) from None
    start = run.learner.starting_weights
    if start and start.lora and not start.revision:  # The adapter does not say where its base's folder is.
        files.write_bytes(base_file(start.sha256), start.address.encode())
    run = run.changed(points=points, exported=str(out))
    run.write(job.workspace)
    files.remove_folder(folder)
    return run


def rehearse(job: Resolved, ledger: Summary) -> None:
    """Export made-up weights. The workers rehearse the steps."""
    import torch  # Finding a finished run, or refusing one, should not wait for it.

    if not job.is_reserved:
        job.run.learner.check_before_paying()
    generator = torch.Generator().manual_seed(0)
    for chosen, learner in enumerate(job.run.learner.outcomes):
        model = learner.export(job.dataset, job.request.spec.merge)
        for tensor in model.state.values():
            tensor.add_(torch.randn(tensor.shape, generator=generator), alpha=_MOVED_BY)
        no_step = PublicPoint(step=0, updates=0, eval_loss=None, chosen=chosen)
        with files.scratch_folder() as folder:
            try:
                _write_model(job, ledger, model, no_step, folder)
            except WrongExport as error:
                raise InputError(
                    f"A rehearsal with made-up weights failed, so nothing was spent. {error}"
                ) from None


def _write_model(job: Resolved, ledger: Summary, model: Export, last: PublicPoint, folder: Path) -> None:
    """Fill an empty folder with the model, its card, and the statement, which has the hashes of both."""
    run = job.run
    learner = run.learner.outcomes[last.chosen]
    start = learner.starting_weights
    with checkpoints.full_disk_as_os_error(folder):
        weights_file = model.save(folder, check=not last.diverged)
    hashes = hashes_of(folder)
    statement = make_statement(
        run=run.name,
        dataset=job.dataset.manifest.name,
        unit=job.dataset.manifest.unit,
        mechanism=run.mechanism,
        delta=run.delta,
        updates=last.updates,
        released=(*_RELEASED, *learner.released),
        ledger=ledger,
        software={"torch": version("torch")},
        weights_sha256=hashes[weights_file],
        files=hashes,
        starting_weights=StartingWeights.of(start) if start else None,
        clip_norm=run.learner.clip_norm,
        trained=learner.trained,
        generator=run.generator,
        held_out=run.held_out,
        score=last.score,
        **dict(run.declared),
    )
    card = folder / "README.md"
    card.write_text(model.card(statement, last), encoding="utf-8")
    hashes = hashes | {card.name: files.sha256_of(card)}
    write_statement(statement.changed(files=hashes), folder / JSON_FILE)


def check_room(job: Resolved, out: Location) -> None:
    learner = job.run.learner
    workspace = job.workspace
    model = max(each.export_bytes(job.request.spec.merge) for each in learner.outcomes)
    model += _bytes_in(job.dataset.tokenizer_path)
    checkpoint = (4 + learner.optimizer.bytes_per_param) * learner.trained.trained_params
    # The cache holds the rehearsal and, one file at a time, whatever goes to S3.
    cached = model if isinstance(workspace.root, Path) else max(model, checkpoint)
    saved = _bytes_in(workspace.private(job.run.name) / "checkpoints")
    unsaved = max((checkpoints.KEPT + 1) * checkpoint - saved, 0)
    cache = files.cache_folder()
    on_disk: Counter[int] = Counter()
    for place, size in ((job.ledger.folder, 0), (out, model), (workspace.root, unsaved), (cache, cached)):
        if not isinstance(place, Path):
            continue
        existing = _nearest_existing(place)
        disk = existing.stat().st_dev
        # The rehearsal's files are gone before the others come.
        on_disk[disk] = max(on_disk[disk], size) if place == cache else on_disk[disk] + size
        needed = on_disk[disk] + _SPARE_BYTES
        free = shutil.disk_usage(existing).free
        if needed > free:
            raise InputError(
                f"The run needs {needed / 1e6:,.1f} MB on the disk of {place}, which has {free / 1e6:,.1f} "
                "MB free. Make room there, or choose another place. No privacy budget was spent."
            )


def _bytes_in(folder: Location) -> int:
    on_disk = isinstance(folder, Path) and folder.is_dir()
    return sum(entry.stat().st_size for entry in os.scandir(str(folder))) if on_disk else 0


def _nearest_existing(place: Path) -> Path:
    real = Path(os.path.realpath(place))
    return next(each for each in (real, *real.parents) if os.path.lexists(each))


def check_out(folder: Location, run: str, workspace: Workspace) -> None:
    """Refuse a folder that cannot be written, or that holds anything but what this run put there."""
    if f"{_real(workspace.root)}/".startswith(f"{_real(folder)}/"):
        raise InputError(
            f"{folder} is for publishing, and would hold the workspace, which is not. Give a "
            f"{flag('workspace')} outside it, or another {flag('out')}.",
            field="out",
        )
    _check_is_free(folder, run)
    if isinstance(folder, S3Path):
        folder.check_writable()
        return
    nearest = _nearest_existing(folder)
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"Cannot write the model under {nearest}. Choose another {flag('out')}.", "out")


@contextmanager
def building(out: Location, run: str) -> Iterator[Path]:
    """An empty folder, whose files become those of `out` if the block succeeds."""
    out = _real(out)
    _check_is_free(out, run)  # again, since training may have taken days
    out.mkdir(0o777, parents=True, exist_ok=True)
    mark = out / _UPLOADING
    mark.write_bytes(run.encode())
    with files.staging_folder(out, inside=True) as built:
        mode = built.stat().st_mode & 0o666  # the umask's, where safetensors would leave 0600
        yield built
        for name in (JSON_FILE, *_OF_ONE_FORM):  # A start may have been killed before it recorded its export.
            (out / name).unlink(missing_ok=True)
        for name in files.names_under(built):
            (built / name).chmod(mode)
        files.publish_folder(built, out, JSON_FILE)
    mark.unlink(missing_ok=True)


def find_model(run: PrivateRun, workspace: Workspace, out: Location | None) -> Location | None:
    """Where a finished run's model is now. It may have been moved, alone or with its workspace."""
    places = workspace.places_of(files.locate(run.exported)) if run.exported else []
    whole = (place for place in (*places, out) if place and (place / JSON_FILE).is_file())
    return next((place for place in whole if _holds(place, run.name)), None)


def _holds(folder: Location, run: str) -> bool:
    """Whether `folder` is an export of this run, or the start of one."""
    statement = folder / JSON_FILE
    mark = folder / _UPLOADING
    if statement.is_file():
        # Only the start is searched, since the statement's ledger names other runs too.
        start = statement.read_bytes().partition(b'"dataset"')[0]
        return f'"run": "{run}"'.encode() in start
    return mark.is_file() and mark.read_bytes() == run.encode()


def _check_is_free(folder: Location, run: str) -> None:
    contents = folder.files() if isinstance(folder, S3Path) else files.names_in(folder)
    if (folder.is_file() or any(contents)) and not _holds(folder, run):
        raise InputError(f"{folder} exists and is not empty. Choose another {flag('out')}.", field="out")


def _real(place: Location) -> Location:
    return Path(os.path.realpath(place)) if isinstance(place, Path) else place
