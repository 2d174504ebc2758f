"""The second stage of a private run: every reason not to start or resume it. It writes nothing."""

from contextlib import suppress

from dp_sweeps import cluster
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.data.sketch import share_text
from dp_sweeps.ledger.joining import is_of, past_of, readable_statement_in, statement_of_weights
from dp_sweeps.ledger.ledger import Past
from dp_sweeps.ledger.overlap import refuse_overlap
from dp_sweeps.privacy.statement import Statement
from dp_sweeps.privacy.summary import Reservation, Summary
from dp_sweeps.private_run.exporting import check_out, check_room
from dp_sweeps.private_run.publish import logged_steps
from dp_sweeps.private_run.record import PrivateRun
from dp_sweeps.private_run.resolve import Resolved
from dp_sweeps.spec import InputError, RunError, flag
from dp_sweeps.store.files import Location, names_in, refuse_job_tempdir
from dp_sweeps.store.s3 import S3Path
from dp_sweeps.store.workspace import Workspace


def admit(job: Resolved, out: Location, again: bool, dry_run: bool) -> tuple[Past, Summary]:
    """Returns what to enter in the ledger before the run, and the ledger as it will be with the run."""
    run = job.run
    ledger = job.ledger
    refuse_job_tempdir(job.workspace.root, "The workspace")
    _refuse_rollback(job, out)
    check_out(refuse_job_tempdir(out, "The model"), run.name, job.workspace)
    _check_reach(job)
    start = run.learner.starting_weights
    parent = statement_of_weights(start.address, start.revision) if start else None
    past = _past(job, parent)
    if past.runs:
        job.warnings.append(
            f"The ledger lacked these earlier runs on this data, which now count: {', '.join(past.runs)}."
        )
    if not job.is_reserved:
        _require_declarations(job)
        _refuse_paying_twice(job)
        if job.law and job.law.flat:
            raise InputError(
                "No run of the sweep behind this plan learned anything, so the model would be of no use. "
                "Sweep with more steps or less noise, or plan with no law."
            )
        refuse_overlap(ledger, job.dataset.path, run.declared.other_people)
        if not run.declared.other_people:
            _refuse_other_parent(job, parent)
            _refuse_swept_text(job)
    history = ledger.preview(past, Reservation(run=run.name, mechanism=run.mechanism, delta=run.delta))
    summary = ledger.summary(preview=history, keep=False)
    if len(summary.runs) > 1 and not (job.is_reserved or again):
        if not dry_run:
            raise InputError(_needs_again(job, summary))
        job.warnings.append(_needs_again(job, summary))
    check_room(job, out)
    return past, summary


def _needs_again(job: Resolved, summary: Summary) -> str:
    earlier = [each for each in summary.runs if each.run != job.run.name]
    names = ", ".join(each.run for each in earlier[-5:])
    message = f"This data has already spent privacy, on {names}."
    if unfinished := _unfinished_runs(job):
        message = f"{_how_to_resume(*unfinished[-1])} This would be a new run."
    elif job.ledger.workspace != job.workspace:
        message += f" Those runs' results are in the workspace {job.ledger.workspace.root}."
    return f"{message} A new run adds to the total ε, which is why it needs {flag('again', True)}."


def _refuse_paying_twice(job: Resolved) -> None:
    """A repeated command means to resume, also where it has `again`."""
    for run, home in _unfinished_runs(job):
        if run.learner == job.run.learner and run.mechanism.identity == job.run.mechanism.identity:
            raise InputError(
                f"{_how_to_resume(run, home)} Only to give it up, delete {home.private(run.name)}, and pay "
                f"for a new run with {flag('again', True)}."
            )


def _unfinished_runs(job: Resolved) -> list[tuple[PrivateRun, Workspace]]:
    homes = {name: home for home in (job.ledger.workspace, job.workspace) for name in home.private_names()}
    runs = ((PrivateRun.read(homes[name], name), homes[name]) for name in job.earlier_runs if name in homes)
    return [(run, home) for run, home in runs if run.exported is None]


def _how_to_resume(run: PrivateRun, home: Workspace) -> str:
    return (
        f"The run {run.name} on this data is paid for and unfinished. To resume it, repeat its settings in "
        f"the workspace {home.root}, on the files that it began with and in the same order."
    )


def _require_declarations(job: Resolved) -> None:
    """`prepare` asks for these, but did not before version 3 of a dataset."""
    manifest = job.dataset.manifest
    declared = job.run.declared
    if not (manifest.unit.startswith("column:") or declared.one_record_each):
        raise InputError(
            f"{job.dataset.path} counts each record as a person. If no person has more than one, declare "
            f"that with {flag('one_record_each', True)}. Otherwise prepare it again with "
            f"{flag('user_column')}."
        )
    is_the_models_own = job.run.learner.starting_weights is not None
    if manifest.unknown_tokenizer and not (declared.public_tokenizer or is_the_models_own):
        raise InputError(
            f"It is not known what the tokenizer {manifest.tokenizer} was learned from, and the model will "
            "publish its words. If it saw public text alone, declare that with "
            f"{flag('public_tokenizer', True)}."
        )


def _refuse_other_parent(job: Resolved, parent: Statement | None) -> None:
    start = job.run.learner.starting_weights
    if parent and start and not is_of(parent, job.ledger):
        raise InputError(
            f"The starting weights were trained privately on {parent.dataset!r}, which this ledger does not "
            "count. Anyone who is in both would pay twice, and the statement would count once. If they are "
            f"the same people, run `dp-sweeps ledger {job.dataset.path} --join {start.address}`. If no one "
            f"is in both, train with {flag('other_people', True)}, which the statement records."
        )


def _refuse_swept_text(job: Resolved) -> None:
    """Refuse a plan whose law may have been fitted on these people. The very same text enters the ledger."""
    plan = job.request.plan
    source = job.law.provenance if job.law else plan and plan.swept
    if not source or source.text_hash == job.dataset.manifest.text_hash:
        return
    if job.law and not source.data:  # A shipped law, whose text is public.
        return
    problem = f"is no longer at {source.data or 'hand'}, so it cannot be compared with this data. Restore it"
    try:
        swept = Dataset.open(job.workspace.relocated(source.data or ""))
        if source.text_hash in (None, swept.manifest.text_hash):
            if not share_text(swept, job.dataset):
                return
            problem = f"is {swept.path}, which shares text with this data. Sweep on other text"
    except ConnectionError:
        raise
    except (InputError, OSError):  # A law may outlive its text, or name a bucket that only its maker reads.
        pass
    raise InputError(
        f"The plan's law was measured without privacy. Its text {problem}, or plan with no law. If no one is "
        f"in both, train with {flag('other_people', True)}, which the statement records."
    )


def _past(job: Resolved, parent: Statement | None) -> Past:
    """Earlier runs and sweeps on this data that the ledger may lack.

    They are found in the statement of the starting weights, the workspace's models and records, and the plan.
    """
    workspace = job.workspace
    manifest = job.dataset.manifest
    known = {*job.ledger.run_names(), job.run.name}
    models = workspace.root / "models"
    statements = [readable_statement_in(models / name) for name in names_in(models) if name not in known]
    past = past_of(filter(None, [parent, *statements]), job.ledger)
    past.runs.pop(job.run.name, None)
    for name in sorted(set(workspace.private_names()) - known):
        other = PrivateRun.read(workspace, name)
        if other.is_on(manifest) and (other.points or other.exported is not None):
            past.runs[name] = Reservation(run=name, mechanism=other.mechanism, delta=other.delta)
    plan = job.request.plan
    swept = (plan and plan.swept) or (job.law and job.law.provenance)
    if swept and swept.text_hash == manifest.text_hash:  # It ran on a copy of this text, prepared as public.
        past.sweeps.append(swept.sweep)
    return past


def _refuse_rollback(job: Resolved, out: Location) -> None:
    """Refuse to go on with a run that has released more steps than the ledger has."""
    run = job.run
    ledger = job.ledger
    statement = readable_statement_in(out)
    if statement and statement.run not in [*ledger.run_names(), run.name] and is_of(statement, ledger):
        raise InputError(
            f"{out} holds the model of {statement.run}, a run on {statement.dataset!r} that the ledger in "
            f"{ledger.folder} lacks. If the workspace was restored from a backup, restore its newest copy, "
            f"or that run's cost is forgotten. If not, choose another {flag('out')}."
        )
    home = job.workspace
    # Every other record of the run shows some steps. The first worker checks the checkpoints.
    released = {
        "the pointers to its ledger": ledger.witnessed(run.name),
        "its own record": max((point.step for point in run.points), default=0),
    }
    for folder in {out, home.root / "models" / run.name}:
        if (statement := readable_statement_in(folder)) and statement.run == run.name:
            released[f"the statement in {folder}"] = statement.steps_charged
    if home.private(run.name).exists():
        with suppress(RunError):  # MLflow is only a mirror, and may be down.
            released["MLflow"] = logged_steps(home, run)
    recorded = ledger.recorded(run.name) if ledger.holds(run.name) else 0  # read last, since written first
    for witness, steps in released.items():
        if steps > recorded:
            raise InputError(
                f"By {witness}, {run.name} has released {steps:,} steps, and the ledger in {ledger.folder} "
                f"has only {recorded:,} of them, as after restoring an old backup. Going on would release "
                "them twice and pass its ε. Restore the newest copy of the workspace. If that is lost, "
                f"delete {home.private(run.name)}, and pay for a new run with {flag('again', True)}."
            )


def _check_reach(job: Resolved) -> None:
    """Refuse a ledger that the first worker, which writes to it, may not be able to reach."""
    on_s3 = isinstance(job.workspace.root, S3Path)
    if cluster.joins() and on_s3 and not isinstance(job.ledger.folder, S3Path):
        raise InputError(
            f"This dataset's ledger is on a disk, in {job.ledger.folder}, which the cluster's workers may "
            "not see. If all nodes share that disk, use its workspace. If not, move that workspace to S3."
        )
