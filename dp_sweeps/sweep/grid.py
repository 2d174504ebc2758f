"""Which runs to make: one Optuna study for each cell of the law's grid.

Rates compete only within their cell, and a run is pruned only against one that finished there, so no cell is
left without a whole curve.
"""

import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any

import optuna
from optuna.distributions import FloatDistribution
from optuna.trial import TrialState

from dp_sweeps.spec.run import RunSpec
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.spec.sweep import Cell, RateSearch, SweepSpec
from dp_sweeps.store.workspace import CurvePoint, RunRecord, Workspace
from dp_sweeps.sweep.search import NO_RECORD, Outlook, Search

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
    """Hands out the runs that the workspace lacks."""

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
