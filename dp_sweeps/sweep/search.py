"""How a sweep's driver gets its runs and its progress, and the adaptive search. See also grid.py."""

import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from statistics import median

import numpy as np

from dp_sweeps.law.tidy import warmup_end
from dp_sweeps.spec.run import RunSpec
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.spec.sweep import Adaptive, RateSearch, SweepSpec
from dp_sweeps.store.curves import size_keys
from dp_sweeps.store.workspace import CurvePoint, RunRecord, State, SweepStatus, Underway, Workspace
from dp_sweeps.sweep.acquisition import Candidates
from dp_sweeps.sweep.policy import Continuation, Policy

NO_RECORD = "it left no record in the workspace, which all nodes must share"
Outlook = tuple[int, float, float | None]  # the `runs`, `fraction` and `seconds_left` of a `Progress`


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


class Search(ABC):
    """Hands out runs. Its only state is their records, so a killed sweep carries on from the workspace."""

    policy: Policy | None = None  # of a search under a budget

    def __init__(self, spec: SweepSpec, workspace: Workspace) -> None:
        self.spec = spec
        self._workspace = workspace
        self.running: dict[RunSpec, int | None] = {}  # with the step at which each is to pause, if any
        self.failures: dict[str, str] = {}  # the cause, by the run's label
        self.reused: dict[RunSpec, RunRecord] = {}  # those that this command found, and has not continued
        self._records: dict[RunSpec, RunRecord] = {}  # in the order that they last stopped

    @property
    @abstractmethod
    def finished(self) -> bool: ...

    @abstractmethod
    def start(self) -> tuple[RunSpec, tuple[CurvePoint, ...]] | None:
        """The next run, and a rival's curve by which it may be pruned. `None` while no run is ready."""

    @abstractmethod
    def end(self, run: RunSpec, failure: str | None = None) -> None:
        """Read a started run's record from the workspace, now that its worker has returned."""

    @abstractmethod
    def outlook(self, records: list[RunRecord], fresh: list[RunRecord], concurrent_runs: int) -> Outlook:
        """How much is left, judging by all the `records` and by the speed of this command's `fresh` ones."""

    def records(self) -> list[RunRecord]:
        """The stopped runs, then the running ones as far as they have got. Another thread may call this."""
        running = self.running.copy()
        stopped = [record for run, record in self._records.copy().items() if run not in running]
        so_far = (self._workspace.read_run(run.id) for run in running)
        return stopped + [record for record in so_far if record]

    def progress(self, concurrent_runs: int) -> Progress:
        records = self.records()
        reused = self.reused.copy()
        fresh = [record for record in records if record.spec not in reused]
        return Progress(
            tuple(record for record in fresh if record.status != "running"),
            tuple(record for record in fresh if record.status == "running"),
            len(reused),
            *self.outlook(records, fresh, concurrent_runs),
            label=self.spec.label,
            budgeted=self.policy is not None,
            expected_error=self.policy.expected_error if self.policy else None,
        )

    def status(self, concurrent_runs: int, state: State, note: str | None) -> SweepStatus:
        progress = self.progress(concurrent_runs)
        underway = (
            Underway(run=run.spec.label, step=run.step, steps=run.spec.steps, loss=run.loss, nodes=run.nodes)
            for run in progress.running
        )
        return SweepStatus(
            state=state,
            updated=time.time(),
            runs=progress.runs,
            ended=Counter(run.status for run in (*self.reused.copy().values(), *progress.ended)),
            fraction=progress.fraction,
            seconds_left=progress.seconds_left,
            underway=tuple(underway),
            failures=dict(self.failures),
            note=note,
        )


def choices(
    spec: SweepSpec, settings: Adaptive, fingerprint: str, shapes: list[ModelSpec], loss_slack: float = 0.0
) -> tuple[list[RunSpec], Policy]:
    """The runs to choose among, and a policy that has started none of them."""
    rates = spec.learning_rates
    rates = [2 ** (half / 2) for half in rates.half_octaves] if isinstance(rates, RateSearch) else rates
    grid = product(shapes, spec.noise_batch_ratios, spec.clip_norms, rates)
    runs = [run for point in grid for run in spec.runs_at(fingerprint, *point)]
    rows = np.append(np.arange(spec.steps_per_point, spec.steps, spec.steps_per_point), float(spec.steps))
    keys = size_keys({shape.name: shape for shape in shapes})
    candidates = Candidates(
        params=np.array(
            [keys.get(run.recipe.shape.name, run.recipe.shape.params) for run in runs], dtype=float
        ),
        ratio=np.array([run.noise_batch_ratio for run in runs]),
        rate=np.array([run.recipe.learning_rate for run in runs]),
        step_flops=np.array([run.flops / run.steps for run in runs]),
        rows=rows[rows > warmup_end(rows, spec.full_schedule.warmup_steps)],
        batch_size=spec.batch_size,
        per_model=bool(keys),
        loss_slack=loss_slack,
    )
    grid_flops = sum(run.flops for run in runs) * spec.rates_per_cell / len(rates)
    return runs, Policy(candidates, settings, grid_flops)


class AdaptiveSearch(Search):
    """Runs what the policy asks for. All steps of these runs in the workspace count against its budget."""

    policy: Policy

    def __init__(self, spec: SweepSpec, runs: list[RunSpec], policy: Policy, workspace: Workspace) -> None:
        super().__init__(spec, workspace)
        self._runs = runs
        self.policy = policy
        self._index = {run: index for index, run in enumerate(runs)}
        self._ready: deque[Continuation] = deque()
        self._waits = False  # True while the policy needs a run to end before it chooses another.
        for run in runs:
            if record := workspace.read_run(run.id):
                self._tell(run, record)
        self.reused = self._records.copy()
        for run, record in self._records.items():
            if record.status == "running" and (continuation := policy.resume(self._index[run])):
                self._ready.append(continuation)

    @property
    def finished(self) -> bool:
        return not self.running and not self._has_ready()

    def start(self) -> tuple[RunSpec, tuple[CurvePoint, ...]] | None:
        if not self._has_ready():
            return None
        continuation = self._ready.popleft()
        run = self._runs[continuation.run]
        self.running[run] = continuation.until
        self.reused.pop(run, None)
        return run, ()

    def end(self, run: RunSpec, failure: str | None = None) -> None:
        record = self._workspace.read_run(run.id)
        arrived = record and record.status != "running" and record.step >= (self.running[run] or 0)
        failed = not (arrived or (record and record.status == "diverged"))
        if failed:
            self.failures[self.spec.label(run)] = failure or NO_RECORD
        self._tell(run, record, failed)
        del self.running[run]
        self._waits = False

    def outlook(self, records: list[RunRecord], fresh: list[RunRecord], concurrent_runs: int) -> Outlook:
        spent = sum(record.flops for record in records)
        seconds_left = None
        if work := sum(record.flops for record in fresh):
            seconds = sum(
                r.step * r.spec.batch_size / median(p.examples_per_s for p in r.points) for r in fresh
            )
            seconds_left = max(self.policy.budget - spent, 0) * seconds / work / concurrent_runs
        return len(records), min(spent / self.policy.budget, 1), seconds_left

    def _has_ready(self) -> bool:
        if not (self._ready or self._waits) and (continuation := self.policy.ask()):
            self._ready.append(continuation)
        self._waits = not self._ready
        return not self._waits

    def _tell(self, run: RunSpec, record: RunRecord | None, failed: bool = False) -> None:
        rows = [(point.step, point.model_loss) for point in record.points] if record else []
        steps, loss = np.array(rows, dtype=float).reshape(-1, 2).T
        diverged = record is not None and record.status == "diverged"
        self.policy.tell(self._index[run], steps.max(initial=0), steps, loss, diverged, failed)
        if record:
            self._records.pop(run, None)
            self._records[run] = record
