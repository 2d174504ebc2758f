"""A whole sweep: search, run, watch, and write the curves."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from dp_sweeps import cluster
from dp_sweeps.cluster import MLFLOW_SECONDS
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.data.sketch import sketch_of
from dp_sweeps.ledger.ledger import Ledger
from dp_sweeps.ledger.overlap import ledgers_to_tell, overlaps, refuse_as_public
from dp_sweeps.ledger.pointer import ledger_of, ledger_of_files
from dp_sweeps.planning.advice import overuse
from dp_sweeps.spec import InputError, RunError, flag
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.spec.sweep import Aim, SweepSpec
from dp_sweeps.store.curves import Provenance, write_curves
from dp_sweeps.store.files import refuse_job_tempdir
from dp_sweeps.store.outages import every, waiting_out_outages
from dp_sweeps.store.workspace import STATUS_SECONDS, RunRecord, State, Workspace, exclusive_lock
from dp_sweeps.sweep.policy import Policy
from dp_sweeps.sweep.search import AdaptiveSearch, GridSearch, Progress, Search, choices
from dp_sweeps.tasks import task_of
from dp_sweeps.tracking.mirror import Mirror

_NOT_PRIVATE = "This was measured on sensitive text without privacy, and is as sensitive as that text."


@dataclass(frozen=True)
class Outcome:
    records: list[RunRecord]
    reused: int
    warnings: list[str]
    policy: Policy | None  # of an adaptive sweep
    provenance: Provenance
    mlflow_page: str | None


def check_data(spec: SweepSpec, dataset: Dataset, allow_sensitive: bool) -> list[str]:
    """Refuse data that this sweep cannot run on. Return warnings about data that it can."""
    if not dataset.manifest.public and not allow_sensitive:
        raise InputError(
            f"{dataset.path} was prepared as sensitive. A sweep gives no privacy: it has runs with "
            "little or no noise, and logs their losses. Sweep on public text that resembles yours. "
            f"{flag('allow_sensitive', True)} goes ahead anyway, and every later statement on this data will "
            "say so."
        )
    for shape in spec.shapes(dataset.manifest.vocab_size, dataset.manifest.seq_len, dataset.manifest.ends):
        task_of(dataset.manifest).check_suits(shape, dataset.manifest)
    train = dataset.manifest.train
    members, called = spec.batch_members(train.sequences, train.individuals)
    largest = max(grid.batch_size for grid in spec.grids)
    if members < largest:
        raise InputError(
            f"A batch of {largest:,} cannot be drawn from the {members:,} {called} "
            f"in {dataset.path}. Lower batch_size, or prepare more text."
        )
    examples = max(grid.batch_size * grid.steps for grid in spec.grids)
    return overuse(examples * spec.sequences_per_step / train.sequences)


def ledgers_of_sweep(
    name: str, dataset: Dataset, workspace: Workspace, allow_sensitive: bool, other_people: bool
) -> list[Ledger]:
    """The ledgers that must record this sweep. Public text has none, unless it overlaps sensitive text."""
    sketch = sketch_of(dataset)
    if not dataset.manifest.public:
        return ledgers_to_tell(name, sketch, workspace, ledger_of(workspace, dataset.path), other_people)
    if allow_sensitive and any(each.in_text for each in overlaps(sketch, workspace)):
        own = ledger_of_files(workspace, dataset.manifest.name, sketch)
        return ledgers_to_tell(name, sketch, workspace, own, other_people)
    remedy = "A sweep gives no privacy, so use other text."
    refuse_as_public(sketch, workspace, str(dataset.path), remedy, other_people)
    return []


def provenance_of(
    spec: SweepSpec, shapes: list[ModelSpec], dataset: Dataset, aim: Aim | None = None
) -> Provenance:
    manifest = dataset.manifest
    classifies = bool(shapes[0].labels)
    entropy = task_of(manifest).label_entropy(dataset.train) if classifies and manifest.public else None
    return Provenance(
        sweep=spec.name,
        shapes={shape.name: shape for shape in shapes},
        **spec.optimization,
        other_optimizers=tuple(dict.fromkeys(grid.optimizer for grid in spec.grids))[1:],
        tokenizer=manifest.tokenizer,
        fingerprint=manifest.fingerprint,
        measured_on=manifest.form,
        unigram_loss=None if classifies else manifest.unigram_loss,
        label_entropy=entropy,
        train_sequences=manifest.train.sequences,
        data=str(dataset.path) if manifest.public else None,
        text_hash=manifest.text_hash if manifest.public else None,
        note=spec.note if manifest.public else f"{_NOT_PRIVATE} {spec.note or ''}".strip(),
        aim=aim,
        evaluated_as=spec.evaluated_as,
    )


def run_sweep(
    spec: SweepSpec,
    aim: Aim | None,
    dataset: Dataset,
    workspace: Workspace,
    ledgers: list[Ledger],
    watch: Callable[[Progress], None],
) -> Outcome:
    manifest = dataset.manifest
    shapes = spec.shapes(manifest.vocab_size, manifest.seq_len, manifest.ends)
    provenance = provenance_of(spec, shapes, dataset, aim)
    refuse_job_tempdir(workspace.root, "The workspace")
    with exclusive_lock(workspace.sweep(spec.name), f"The sweep {spec.name!r}") as lost:
        for ledger in ledgers:
            ledger.note_sweep(spec.name)
        search: Search
        if spec.adaptive:
            offered = choices(spec, spec.adaptive, manifest.fingerprint, shapes, manifest.form.loss_slack)
            search = AdaptiveSearch(spec, *offered, workspace)
        else:
            search = GridSearch(spec, manifest.fingerprint, shapes, workspace)
        mirror = Mirror(workspace, spec)

        def write_status(state: State) -> None:
            search.status(state, provenance.note).write(workspace, spec.name)

        def publish(state: State) -> list[RunRecord]:
            if records := sorted(search.records(), key=_table_order):
                write_curves(workspace.curves(spec.name), records, provenance)
            write_status(state)
            if records:
                mirror.update(records, "FINISHED" if state == "finished" else "KILLED")
            return records

        def train() -> None:
            from dp_sweeps.sweep.trials import run_trials  # It imports Ray, so `connected` comes first.

            execution = cluster.place(spec.execution, cluster.nodes(spec.execution.device))
            with (
                every(workspace.refresh_seconds, lambda: watch(search.progress())),
                every(STATUS_SECONDS, lambda: write_status("running")),
                every(MLFLOW_SECONDS, lambda: mirror.update(search.records())),
            ):
                run_trials(search, dataset.path, workspace, execution, lost)
            watch(search.progress())

        try:
            with waiting_out_outages():
                if not search.finished:
                    with cluster.connected():
                        train()
                records = publish("failed" if search.failures else "finished")
        except BaseException as error:  # Publish the runs so far, to which a law can still be fitted.
            if not lost():
                with suppress(OSError):
                    publish("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
            raise
    if search.failures:
        label, cause = next(iter(search.failures.items()))
        raise RunError(
            f"{len(search.failures)} run(s) failed and {len(records)} ended. The same command retries "
            f"only the failed ones. The first was {label}: {cause}"
        )
    warnings = mirror.warnings + ([] if manifest.public else [_NOT_PRIVATE])
    return Outcome(records, len(search.reused), warnings, search.policy, provenance, mirror.page)


def _table_order(record: RunRecord) -> tuple[float | str, ...]:
    run, recipe = record.spec, record.spec.recipe
    model = recipe.shape.params, recipe.shape.name
    return *model, run.noise_batch_ratio, recipe.clip_norm, recipe.learning_rate, run.seed
