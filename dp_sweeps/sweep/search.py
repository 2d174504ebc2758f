"""Which runs a sweep makes next, from a whole grid or under a budget, and how far it has got."""

import math
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, median

import numpy as np
import optuna
from optuna.trial import TrialState

from dp_sweeps.law.tidy import warmup_end
from dp_sweeps.spec.run import RunSpec
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.spec.sweep import Adaptive, Cell, RateSearch, SweepSpec
from dp_sweeps.store.curves import size_keys
from dp_sweeps.store.workspace import CurvePoint, RunRecord, State, SweepStatus, Underway, Workspace
from dp_sweeps.sweep.acquisition import Candidates
from dp_sweeps.sweep.policy import Continuation, Policy

_NO_RECORD = "it left no record in the workspace, which all nodes must share"


@dataclass(frozen=True)
class Progress:
    ended: tuple[RunRecord, ...]  # by this command, in order
    running: tuple[RunRecord, ...]
    reused: int
    runs: int  # at most, for a search
    fraction: float  # of the FLOPs
    seconds_left: float | None  # None until a run has reported its speed
    label: Callable[[RunSpec], str]
    budgeted: bool  # then `runs` counts those begun so far, and `ended` includes the paused
    expected_error: float | None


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
    def outlook(self, records: list[RunRecord]) -> tuple[int, float]:
        """The number of runs, and the FLOPs that are left. Another thread may call this."""

    def records(self) -> list[RunRecord]:
        """The stopped runs, then the running ones as far as they have got. Another thread may call this."""
        running = self.running.copy()
        stopped = [record for run, record in self._records.copy().items() if run not in running]
        so_far = (self._workspace.read_run(run.id) for run in running)
        return stopped + [record for record in so_far if record]

    def progress(self) -> Progress:
        records = self.records()
        reused = self.reused.copy()
        fresh = [record for record in records if record.spec not in reused]
        runs, flops_left = self.outlook(records)
        spent = sum(record.flops for record in records)
        seconds_left = None
        if timed := [record for record in fresh if record.points]:
            pace = sum(map(_steady_seconds, timed)) / sum(record.flops for record in timed)
            seconds_left = flops_left * pace / max(1, len(self.running))
        return Progress(
            ended=tuple(record for record in fresh if record.status != "running"),
            running=tuple(record for record in fresh if record.status == "running"),
            reused=len(reused),
            runs=runs,
            fraction=spent / (spent + flops_left) if flops_left else 1,
            seconds_left=seconds_left,
            label=self.spec.label,
            budgeted=self.policy is not None,
            expected_error=self.policy.expected_error if self.policy else None,
        )

    def status(self, state: State, note: str | None) -> SweepStatus:
        progress = self.progress()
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


def _steady_seconds(record: RunRecord) -> float:
    """A run's time at its median speed, which leaves out compiling."""
    return record.step * record.spec.batch_size / median(point.examples_per_s for point in record.points)


def choices(
    spec: SweepSpec, settings: Adaptive, fingerprint: str, shapes: list[ModelSpec], loss_slack: float = 0.0
) -> tuple[list[RunSpec], Policy]:
    """The runs to choose among, and a policy that has started none of them."""
    rates = spec.learning_rates
    rates = [2 ** (half / 2) for half in rates.half_octaves] if isinstance(rates, RateSearch) else rates
    cells = spec.cells(shapes[::-1])  # from the smallest model up
    runs = [run for cell in cells for rate in rates for run in cell.runs_at(fingerprint, rate)]
    rows = np.append(np.arange(spec.steps_per_point, spec.steps, spec.steps_per_point), float(spec.steps))
    keys = size_keys({shape.name: shape for shape in shapes})
    sizes = [keys.get(run.recipe.shape.name, run.recipe.shape.params) for run in runs]
    candidates = Candidates(
        params=np.array(sizes, dtype=float),
        ratio=np.array([run.noise_batch_ratio for run in runs]),
        rate=np.array([run.recipe.learning_rate for run in runs]),
        step_flops=np.array([run.flops / run.steps for run in runs]),
        rows=rows[rows > warmup_end(rows, spec.schedule_for(spec.steps).warmup_steps)],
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
            self.failures[self.spec.label(run)] = failure or _NO_RECORD
        self._tell(run, record, failed)
        del self.running[run]
        self._waits = False

    def outlook(self, records: list[RunRecord]) -> tuple[int, float]:
        return len(records), max(self.policy.budget - sum(record.flops for record in records), 0)

    def _has_ready(self) -> bool:
        if not (self._ready or self._waits) and (continuation := self.policy.ask()):
            self._ready.append(continuation)
        self._waits = not self._ready
        return not self._waits

    def _tell(self, run: RunSpec, record: RunRecord | None, failed: bool = False) -> None:
        rows = [(point.step, point.model_loss) for point in record.points] if record else []
        steps, loss = np.array(rows, dtype=float).reshape(-1, 2).T
        diverged = record is not None and record.status == "diverged"
        self.policy.tell(self._index[run], steps.max(initial=0), (steps, loss), diverged, failed)
        if record:
            self._records.pop(run, None)
            self._records[run] = record


def next_half_octave(allowed: range, losses: dict[int, float]) -> int | None:
    """The next point of a bracketing search for a unimodal loss; `None` once the best is bracketed.

    From the middle, double or halve the rate until the loss rises, then split the wider gap beside the best.
    """
    if not losses:
        return allowed[(len(allowed) - 1) // 2]
    best = min(losses, key=lambda tried: (losses[tried], tried))  # if all diverged, the lowest
    below = max((tried for tried in losses if tried < best), default=None)
    above = min((tried for tried in losses if tried > best), default=None)
    if below is None and best > allowed[0]:
        return max(best - 2, allowed[0])
    if above is None and best < allowed[-1]:
        return min(best + 2, allowed[-1])
    farther = max(
        (side for side in (below, above) if side is not None), key=lambda s: abs(s - best), default=best
    )
    return (best + farther) // 2 if abs(farther - best) > 1 else None


class RateStudy:
    """The Optuna study of one cell, with one trial at a time.

    Optuna's own samplers draw at random for their first ten trials. Here each rate depends only on the losses
    so far, so a restarted sweep is asked for the same rates and finds them done.
    """

    def __init__(self, cell: Cell, rates: RateSearch) -> None:
        self.cell = cell
        self.runs_left = cell.most_runs  # at most, beyond the present trial's
        self.ended: list[RunRecord | None] = []  # the present trial's runs, with None for one that failed
        self.best: dict[int, tuple[CurvePoint, ...]] = {}  # the best rate's curves, by seed
        self._allowed = rates.half_octaves
        self._study = optuna.create_study()

    def ask(self) -> float | None:
        """Begin a trial, and return its rate. `None` once the search is over."""
        losses = {
            trial.params["half_octave"]: math.inf if trial.value is None else trial.value
            for trial in self._study.trials
        }
        if not self.runs_left or (half_octave := next_half_octave(self._allowed, losses)) is None:
            self.runs_left = 0
            return None
        self.runs_left -= len(self.cell.grid.seeds)
        self.ended = []
        self._study.enqueue_trial({"half_octave": half_octave})
        self._trial = self._study.ask()
        return 2 ** (self._trial.suggest_int("half_octave", self._allowed[0], self._allowed[-1]) / 2)

    def tell(self) -> None:
        """End the trial. Its loss is a mean over the last eighth of each curve, since one point is noisy."""
        curves = {each.spec.seed: each.points for each in self.ended if each and each.status == "finished"}
        if len(curves) < len(self.ended):
            self._study.tell(self._trial, state=TrialState.FAIL if None in self.ended else TrialState.PRUNED)
            return
        tails = (points[-max(1, len(points) // 8) :] for points in curves.values())
        loss = fmean(fmean(point.model_loss or 0.0 for point in tail) for tail in tails)
        if self._study.tell(self._trial, loss).value == self._study.best_value:
            self.best = curves


class GridSearch(Search):
    """Runs each cell at its listed rates, or at those that its study asks for.

    A run is pruned only against one that finished in its own cell, so no cell is left without a whole curve.
    """

    def __init__(
        self, spec: SweepSpec, fingerprint: str, shapes: list[ModelSpec], workspace: Workspace
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        super().__init__(spec, workspace)
        self._fingerprint = fingerprint
        self._studies: dict[RunSpec, RateStudy] = {}  # of the searched runs that have not ended
        self._waiting: deque[RunSpec] = deque()
        for cell in spec.cells(shapes):
            rates = cell.grid.learning_rates
            if isinstance(rates, RateSearch):
                self._ask(RateStudy(cell, rates), self._waiting.append)
            else:
                for run in (run for rate in rates for run in cell.runs_at(fingerprint, rate)):
                    self._offer(run, self._waiting.append)
        self.reused = self._records.copy()

    @property
    def finished(self) -> bool:
        return not self._waiting and not self.running

    def start(self) -> tuple[RunSpec, tuple[CurvePoint, ...]] | None:
        if not self._waiting:
            return None
        run = self._waiting.popleft()
        self.running[run] = None
        return run, self._studies[run].best.get(run.seed, ()) if run in self._studies else ()

    def end(self, run: RunSpec, failure: str | None = None) -> None:
        record = self._stored(run)
        if record is None:
            self.failures[self.spec.label(run)] = failure or _NO_RECORD
        self._settle(run, record)
        del self.running[run]

    def outlook(self, records: list[RunRecord]) -> tuple[int, float]:
        unfinished = {*self.running.copy(), *self._waiting.copy()}
        studies = set(self._studies.copy().values())
        spent = {record.spec: record.flops for record in records}
        runs = len(spent.keys() | unfinished) + len(self.failures) + sum(each.runs_left for each in studies)
        flops = sum(run.flops - spent.get(run, 0) for run in unfinished)
        return runs, flops + sum(each.runs_left * each.cell.run_flops for each in studies)

    def _ask(self, study: RateStudy, queue: Callable[[RunSpec], None]) -> None:
        if rate := study.ask():
            for run in study.cell.runs_at(self._fingerprint, rate):
                self._studies[run] = study
                self._offer(run, queue)

    def _offer(self, run: RunSpec, queue: Callable[[RunSpec], None]) -> None:
        if record := self._stored(run):
            self._settle(run, record)
        else:
            queue(run)

    def _stored(self, run: RunSpec) -> RunRecord | None:
        record = self._workspace.read_run(run.id)
        over = ("finished", "diverged", "pruned") if run in self._studies else ("finished", "diverged")
        return record if record and record.status in over else None

    def _settle(self, run: RunSpec, record: RunRecord | None) -> None:
        if record:
            self._records[run] = record
        if study := self._studies.pop(run, None):
            study.ended.append(record)
            if len(study.ended) == len(study.cell.grid.seeds):
                study.tell()
                self._ask(study, self._waiting.appendleft)  # The worker that ended has this shape compiled.
