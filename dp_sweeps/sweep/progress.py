"""How far a sweep has got: as it is shown, and as it is left in the workspace for `dp-sweeps status`."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from dp_sweeps.spec.run import RunSpec
from dp_sweeps.store.workspace import RunRecord, State, SweepStatus, Underway
from dp_sweeps.sweep.search import Search


@dataclass(frozen=True)
class Progress:
    ended: tuple[RunRecord, ...]  # by this command, in order
    running: tuple[RunRecord, ...]
    reused: int
    runs: int  # at most, for a search
    fraction: float  # of all steps, or of the budget
    seconds_left: float | None  # None until a run has reported its speed
    label: Callable[[RunSpec], str] = lambda run: run.label
    budgeted: bool = False  # then `runs` counts those begun so far, and `ended` includes the paused
    expected_error: float | None = None


def progress_of(search: Search, concurrent_runs: int) -> Progress:
    records, reused = search.records(), search.reused.copy()
    fresh = [record for record in records if record.spec not in reused]
    return Progress(
        tuple(record for record in fresh if record.status != "running"),
        tuple(record for record in fresh if record.status == "running"),
        len(reused),
        *search.outlook(records, fresh, concurrent_runs),
        label=search.spec.label,
        budgeted=search.policy is not None,
        expected_error=search.policy.expected_error if search.policy else None,
    )


def status_of(search: Search, concurrent_runs: int, state: State, note: str | None) -> SweepStatus:
    progress = progress_of(search, concurrent_runs)
    underway = (
        Underway(run=run.spec.label, step=run.step, steps=run.spec.steps, loss=run.loss, nodes=run.nodes)
        for run in progress.running
    )
    return SweepStatus(
        state=state,
        updated=time.time(),
        runs=progress.runs,
        ended=Counter(run.status for run in (*search.reused.copy().values(), *progress.ended)),
        fraction=progress.fraction,
        seconds_left=progress.seconds_left,
        underway=tuple(underway),
        failures=dict(search.failures),
        note=note,
    )
