"""Which runs a sweep makes next, from a whole grid or under a budget, and how far it has got."""

import math
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product
from statistics import fmean, median
from typing import Any

import numpy as np
import optuna
from optuna.distributions import FloatDistribution
from optuna.trial import TrialState

from dp_sweeps.law.tidy import warmup_end
from dp_sweeps.spec.run import RunSpec
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.spec.sweep import Adaptive, Cell, RateSearch, SweepSpec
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


_RATE = "learning_rate"
_Work = tuple[ModelSpec, int, int]  # a shape, a batch size and steps, which decide how long a run takes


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


class BracketSampler(optuna.samplers.BaseSampler):
    """`next_half_octave` for Optuna, whose own samplers draw at random for their first ten trials.

    It has no state, so a restarted sweep is asked for the same rates and finds them done.
    """

    def __init__(self, search: RateSearch) -> None:
        self._search = search

    def next_rate(self, study: optuna.Study) -> float | None:
        losses = {
            round(2 * math.log2(trial.params[_RATE])): math.inf if trial.value is None else trial.value
            for trial in study.get_trials(deepcopy=False)
            if trial.state.is_finished()
        }
        found = next_half_octave(self._search.half_octaves, losses)
        return None if found is None or len(losses) == self._search.trials else 2 ** (found / 2)

    def sample_independent(self, study: optuna.Study, *_: Any, **__: Any) -> float | None:
        return self.next_rate(study)

    def infer_relative_search_space(self, *_: Any, **__: Any) -> dict[str, Any]:
        return {}

    sample_relative = infer_relative_search_space


@dataclass
class _Study:
    cell: Cell
    sampler: BracketSampler | None  # None for a list of rates
    study: optuna.Study
    asked: int = 0
    best: dict[int, RunRecord] = field(default_factory=dict)  # the best rate's runs, by seed


@dataclass
class _Trial:
    study: _Study
    trial: optuna.Trial
    ended: list[RunRecord | None] = field(default_factory=list)  # None for a run that failed


class GridSearch(Search):
    """One Optuna study for each cell of the grid.

    Rates compete only within their cell, and a run is pruned only against one that finished there, so no cell
    is left without a whole curve.
    """

    def __init__(
        self, spec: SweepSpec, fingerprint: str, shapes: list[ModelSpec], workspace: Workspace
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        super().__init__(spec, workspace)
        self._fingerprint = fingerprint
        self._trials: dict[RunSpec, _Trial] = {}
        self._waiting: deque[RunSpec] = deque()
        self._unstarted: Counter[_Work] = Counter()  # at most, for a search
        for cell in spec.cells(shapes):
            rates = cell.grid.learning_rates
            sampler = BracketSampler(rates) if isinstance(rates, RateSearch) else None
            study = _Study(cell, sampler, optuna.create_study(sampler=sampler))
            self._unstarted[cell.shape, cell.batch_size, cell.grid.steps] += cell.most_runs
            if isinstance(rates, RateSearch):
                self._ask(study, rates.low * (1 - 1e-6), rates.high * (1 + 1e-6))
            else:
                for rate in rates:
                    self._ask(study, rate, rate)
        self.reused = self._records.copy()

    @property
    def finished(self) -> bool:
        return not self._waiting and not self.running

    def start(self) -> tuple[RunSpec, tuple[CurvePoint, ...]] | None:
        if not self._waiting:
            return None
        run = self._waiting.popleft()
        self.running[run] = None
        self._unstarted[_work(run)] -= 1
        study = self._trials[run].study
        rival = study.best.get(run.seed) if study.sampler else None
        return run, rival.points if rival else ()

    def end(self, run: RunSpec, failure: str | None = None) -> None:
        record = self._stored(run)
        if record is None:
            self.failures[self.spec.label(run)] = failure or NO_RECORD
        self._settle(run, record)
        del self.running[run]

    def outlook(self, records: list[RunRecord], fresh: list[RunRecord], concurrent_runs: int) -> Outlook:
        running = set(self.running.copy())  # These are copied because another thread changes them.
        unstarted = self._unstarted.copy()
        ended = {record.spec for record in records if record.status != "running"}
        runs = len(ended | running) + len(self.failures) + unstarted.total()
        steps_left = Counter({work: count * work[-1] for work, count in unstarted.items()})
        steps = steps_left.total() + sum(run.steps for run in ended | running)
        steps += len(self.failures) * self.spec.steps
        reached = {record.spec: record.step for record in records}
        for run in running:
            steps_left[_work(run)] += run.steps - reached.get(run, 0)
        seconds_left = None
        if paces := _seconds_per_example(fresh):
            work = sum(
                left * batch * _pace(self.spec, shape, paces)
                for (shape, batch, _), left in steps_left.items()
            )
            seconds_left = work / max(1, min(concurrent_runs, runs - len(ended)))
        return runs, 1 - steps_left.total() / steps, seconds_left

    def _ask(self, study: _Study, low: float, high: float) -> None:
        asked = _Trial(study, study.study.ask({_RATE: FloatDistribution(low, high, log=True)}))
        study.asked += 1
        for run in study.cell.runs_at(self._fingerprint, asked.trial.params[_RATE]):
            self._trials[run] = asked
            if record := self._stored(run):
                self._unstarted[_work(run)] -= 1
                self._settle(run, record)
            elif study.asked > 1 and study.sampler:
                self._waiting.appendleft(run)  # the worker that just ended has this shape compiled
            else:
                self._waiting.append(run)

    def _stored(self, run: RunSpec) -> RunRecord | None:
        record = self._workspace.read_run(run.id)
        searched = self._trials[run].study.sampler
        over = ("finished", "diverged", "pruned") if searched else ("finished", "diverged")
        return record if record and record.status in over else None

    def _settle(self, run: RunSpec, record: RunRecord | None) -> None:
        """Once all its seeds have ended, tell Optuna how a rate did, and ask it for the next."""
        asked = self._trials.pop(run)
        own = asked.study
        study = own.study
        seeds = len(own.cell.grid.seeds)
        asked.ended.append(record)
        if record:
            self._records[run] = record
        if len(asked.ended) < seeds:
            return
        whole = [ended for ended in asked.ended if ended and ended.status == "finished"]
        if len(whole) < len(asked.ended):
            study.tell(asked.trial, state=TrialState.FAIL if None in asked.ended else TrialState.PRUNED)
        elif study.tell(asked.trial, fmean(map(_final_loss, whole))).value == study.best_value:
            own.best = {ended.spec.seed: ended for ended in whole}
        if own.sampler and own.sampler.next_rate(study):
            bounds: Any = asked.trial.distributions[_RATE]
            self._ask(own, bounds.low, bounds.high)
        elif own.sampler:
            self._unstarted[_work(run)] -= own.cell.most_runs - own.asked * seeds


def _work(run: RunSpec) -> _Work:
    return run.recipe.shape, run.batch_size, run.steps


def _final_loss(record: RunRecord) -> float:
    """The mean loss over the last eighth of a finished curve, since one point is noisy."""
    return fmean(point.model_loss or 0.0 for point in record.points[-max(1, len(record.points) // 8) :])


def _seconds_per_example(records: list[RunRecord]) -> dict[ModelSpec, float]:
    paces: dict[ModelSpec, list[float]] = defaultdict(list)
    for record in records:
        paces[record.spec.recipe.shape] += [1 / p.examples_per_s for p in record.points[-9:]]
    return {shape: median(seconds) for shape, seconds in paces.items() if seconds}


def _pace(spec: SweepSpec, shape: ModelSpec, paces: dict[ModelSpec, float]) -> float:
    """A shape's own pace, or the nearest measured shape's in proportion to their FLOPs."""
    work = {each: spec.example_flops(each) for each in (shape, *paces)}
    nearest = min(paces, key=lambda measured: (abs(work[measured] - work[shape]), measured != shape))
    return paces[nearest] * work[shape] / work[nearest]
