"""Before a run is paid for: an export of made-up weights, and a look at the disks that it will fill.

The workers rehearse the training steps themselves, in `preflight`.
"""

import os
import shutil
from collections import Counter
from pathlib import Path

import torch

from dp_sweeps.privacy.summary import Summary
from dp_sweeps.private_run.export import WrongExport, write_model
from dp_sweeps.private_run.record import PublicPoint
from dp_sweeps.private_run.resolve import Resolved
from dp_sweeps.spec.errors import InputError
from dp_sweeps.store.files import Location, cache_folder, scratch_folder
from dp_sweeps.training import checkpoints
from dp_sweeps.training.engines import model_of
from dp_sweeps.training.optimizers import optimizer_for

_SPARE_BYTES = 2_000_000  # on each disk, for the ledger's entries and other small files
_NO_STEP = PublicPoint(step=0, updates=0, eval_loss=None)
_MOVED_BY = 0.02  # Each weight gets this much noise, since a new adapter would change no output.


def rehearse(job: Resolved, out: Location, ledger: Summary) -> None:
    shape, start = job.run.recipe.shape, job.run.recipe.shape.pretrained
    if start and start.lora and not job.is_reserved:
        from dp_sweeps.models.pretrained import check_adapter

        check_adapter(shape)
    _check_room(job, out)
    model = model_of(shape).initialise(0)
    model.values.add_(
        torch.randn(len(model.values), generator=torch.Generator().manual_seed(0)), alpha=_MOVED_BY
    )
    with scratch_folder() as folder:
        try:
            write_model(job.run, job.dataset, ledger, model, _NO_STEP, folder, job.request.spec.merge)
        except WrongExport as error:
            raise InputError(
                f"A rehearsal with made-up weights failed, so nothing was spent. {error}"
            ) from None


def _check_room(job: Resolved, out: Location) -> None:
    shape, workspace = job.run.recipe.shape, job.workspace
    is_adapter = shape.rank and not (job.request.spec.merge or shape.labels)
    model = 4 * (shape.trained_params if is_adapter else shape.params) + _bytes_in(job.dataset.tokenizer_path)
    optimizer_bytes = optimizer_for(torch.empty(0), job.run.recipe.optimizer).bytes_per_param
    checkpoint = (4 + optimizer_bytes) * shape.trained_params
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
        if (needed := on_disk[disk] + _SPARE_BYTES) > (free := shutil.disk_usage(existing).free):
            raise InputError(
                f"The run needs {needed / 1e6:,.1f} MB on the disk of {place}, which has {free / 1e6:,.1f} "
                "MB free. Make room there, or choose another place. No privacy budget was spent."
            )


def _bytes_in(folder: Path) -> int:
    return sum(entry.stat().st_size for entry in os.scandir(folder)) if folder.is_dir() else 0
