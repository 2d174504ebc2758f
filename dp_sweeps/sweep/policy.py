"""Which run to start or continue next, within a budget. It knows only the rows that it is told of."""

from dataclasses import dataclass

import numpy as np

from dp_sweeps.law.numerics import Curve, Floats, Mask
from dp_sweeps.law.pooling import MAX_RUNS, Grid, Surface, log_curve, not_diverged
from dp_sweeps.law.tidy import FindingList, usable_rows
from dp_sweeps.spec import InputError
from dp_sweeps.spec.sweep import Adaptive
from dp_sweeps.sweep.acquisition import Candidates, Posterior, focus_of

_OPENING = 5  # runs of the smallest model, before anything is known
_STALE = 0.12  # refit when the FLOPs spent have grown by this share, or the measured stops by twice that
_SHORTLIST = 32  # runs whose gains are recomputed at one time
_HOPELESS = 0.02  # A run is dropped if its chance of ever having its cell's best rate is below this.
_CAUTION = 1.5  # replays of real curves miss by up to this many times what the surface expects


@dataclass(frozen=True)
class Continuation:
    run: int  # its index among the candidates
    until: int  # the step at which to pause it


@dataclass(frozen=True)
class _Fit:
    """What the last refit concluded."""

    steps_done: Floats
    afresh: bool  # from scratch, and not warm-started from an earlier fit
    constants: Floats
    error: float
    hopeless: Mask
    posterior: Posterior
    gains: Floats  # runs × stops, as last computed


class Policy:
    """`ask` for a continuation, run it, and `tell` its rows. Several may be in flight at once."""

    def __init__(self, candidates: Candidates, settings: Adaptive, grid_flops: float, seed: int = 0) -> None:
        count = len(candidates.params)
        if count > MAX_RUNS:
            raise InputError(f"An adaptive sweep chooses among at most {MAX_RUNS:,} runs, not {count:,}.")
        self.candidates = candidates
        self._stops = candidates.stops
        self.budget = settings.budget or (settings.compute_fraction or 1) * grid_flops
        self._target_error = settings.target_error
        least = candidates.step_flops.min() * candidates.stops[0]
        if self.budget < least:
            raise InputError(
                f"A budget of {self.budget:.3g} FLOPs pays for no run. The cheapest costs {least:.3g} to get "
                f"past its warm-up, and the whole grid {grid_flops:.3g}."
            )
        self._grid = Grid(candidates.params, candidates.ratio, candidates.rate, candidates.stops)
        self._focus = focus_of(candidates, settings)
        self._seed = seed
        log_rate = self._grid.log_axes[3][:, 0]
        self._off_centre = abs(log_rate + np.random.default_rng(seed).normal(0, 0.3, count))
        self.steps_done = np.zeros(count)
        self._steps_asked = np.zeros(count)  # with those in flight
        self._in_flight = np.zeros(count, dtype=bool)
        self._over = np.zeros(count, dtype=bool)
        self._ends = np.full(count, np.inf)  # where a run diverged
        self._log_loss = np.full((count, len(candidates.stops)), np.nan)
        self._fit: _Fit | None = None

    @property
    def spent(self) -> float:
        return float(self.steps_done @ self.candidates.step_flops)

    @property
    def expected_error(self) -> float | None:
        """The mean relative error where it matters, as of the last refit."""
        return self._fit.error if self._fit else None

    @property
    def on_target(self) -> bool:
        """Whether the target error is met, by a fit that has seen the last step and the largest model."""
        largest = self.candidates.params == self.candidates.params.max()
        tested = np.isfinite(self._log_loss[:, -1]).any() and self.steps_done[largest].any()
        return bool(tested and self._fit and self._fit.error <= (self._target_error or -1))

    @property
    def ending(self) -> str:
        """Why `ask` has nothing more, once nothing is in flight."""
        if self.on_target:
            return "target error"
        return "budget" if (self._unfinished & ~self.hopeless).any() else "nothing left to learn"

    @property
    def hopeless(self) -> Mask:
        """The runs that are not worth continuing, since another rate is all but sure to do better."""
        return self._fit.hopeless if self._fit else np.zeros_like(self._over)

    @property
    def hopeless_runs(self) -> int:
        """How many of those were begun and then left."""
        return int((self.hopeless & self._unfinished & (self.steps_done > 0)).sum())

    @property
    def _unfinished(self) -> Mask:
        return ~self._over & (self.steps_done < self._stops[-1])

    def tell(self, run: int, reached: float, rows: tuple[Floats, Floats], diverged: bool, over: bool) -> None:
        """Take a run's steps and losses so far. `over` marks one that cannot go on, but did not diverge."""
        self.steps_done[run] = self._steps_asked[run] = reached
        self._in_flight[run] = False
        steps, loss, diverged = usable_rows(*rows, diverged, "", FindingList(), self.candidates.loss_slack)
        self._over[run] = over or diverged
        self._log_loss[run] = np.nan
        self._ends[run] = steps.max(initial=0) if diverged else np.inf
        late = steps >= self.candidates.rows[0]
        if late.any():
            curve = log_curve(Curve(0, 0, 0, "", steps[late], loss[late], diverged), self._stops)
            self._log_loss[run] = np.where(self._stops <= reached, curve, np.nan)

    def ask(self) -> Continuation | None:
        """`None` when nothing should be run now. With nothing in flight, that is the end of the sweep."""
        chosen = self._opening()
        if chosen is None and np.isfinite(self._log_loss).any():
            # Only a fit from scratch may end the sweep, so that repeating an ended one runs nothing.
            chosen = self._best(afresh=False) or self._best(afresh=True)
        return chosen and self._hand_out(chosen)

    def resume(self, run: int) -> Continuation | None:
        """A continuation that brings an interrupted run to its next stop, if the budget allows."""
        stop = np.searchsorted(self._stops, self.steps_done[run])
        if self._stops[stop] > self.steps_done[run] and np.isinf(self._costs()[run, stop]):
            return None
        return self._hand_out(Continuation(run, int(self._stops[stop])))

    def _hand_out(self, chosen: Continuation) -> Continuation:
        self._steps_asked[chosen.run], self._in_flight[chosen.run] = chosen.until, True
        if self._fit:
            self._fit.posterior.condition_on(chosen.run, int((self._stops <= chosen.until).sum()))
        return chosen

    def _costs(self) -> Floats:
        """Runs × stops: the FLOPs that it takes to get there; infinite where that cannot be run now."""
        step_flops = self.candidates.step_flops
        costs = (self._stops - self.steps_done[:, None]) * step_flops[:, None]
        idle = ~self._over & ~self._in_flight
        affordable = (costs > 0) & (costs <= self.budget - self._steps_asked @ step_flops)
        return np.where(idle[:, None] & affordable, costs, np.inf)

    def _opening(self) -> Continuation | None:
        """The initial design: the smallest model near the middle rate, then lower rates if all diverge."""
        candidates = self.candidates
        costs = self._costs()
        stop = min(1, len(candidates.stops) - 1)
        smallest = candidates.params == candidates.params.min()
        ratios = np.unique(candidates.ratio[smallest])
        levels = np.quantile(ratios, np.linspace(0, 1, _OPENING), method="nearest")
        for level in levels[[0, -1, *range(1, _OPENING - 1)]]:
            cell = smallest & (candidates.ratio == level)
            runs = np.flatnonzero(cell & np.isfinite(costs[:, stop]))
            if runs.size and not self._steps_asked[cell].any():
                return Continuation(int(runs[self._off_centre[runs].argmin()]), int(candidates.stops[stop]))
        if np.isfinite(self._log_loss).any() or self._in_flight.any():
            return None
        run = int(np.lexsort((candidates.rate, costs.min(axis=1)))[0])
        stop = costs[run].argmin()
        return Continuation(run, int(candidates.stops[stop])) if costs[run, stop] < np.inf else None

    def _best(self, afresh: bool) -> Continuation | None:
        fit = self._fit
        if fit is None or self._is_stale(fit, afresh):
            fit = self._fit = self._refit(None if afresh or not fit else fit.constants)
        costs = np.where(fit.hopeless[:, None], np.inf, self._costs())
        runs = np.flatnonzero(np.isfinite(costs).any(axis=1))
        if self.on_target or not runs.size:
            return None
        # Lazy greedy: a measurement mostly lowers the others' gains, so only the leaders are recomputed.
        current = np.zeros(len(costs), dtype=bool)
        while True:
            per_flop = (fit.gains / costs)[runs].max(axis=1)
            run = runs[per_flop.argmax()]
            if current[run]:
                break
            shortlist = runs[np.argsort(-np.where(current[runs], -np.inf, per_flop))[:_SHORTLIST]]
            fit.gains[shortlist], current[shortlist] = fit.posterior.gains(shortlist), True
        if fit.steps_done[run] != self.steps_done[run] and costs[run].min() > _STALE / 4 * self.spent:
            return None  # its last rows may show it to be hopeless, so refit first
        stop = (fit.gains[run] / costs[run]).argmax()
        return Continuation(int(run), int(self._stops[stop])) if per_flop.max() > 0 else None

    def _is_stale(self, fit: _Fit, afresh: bool) -> bool:
        if afresh:
            return not fit.afresh or bool((fit.steps_done != self.steps_done).any())
        now, then = ((self._stops <= done[:, None]).sum() for done in (self.steps_done, fit.steps_done))
        costlier = self.spent > (1 + _STALE) * (fit.steps_done @ self.candidates.step_flops)
        return bool((costlier and now > then + 2) or now > (1 + 2 * _STALE) * then)

    def _refit(self, start: Floats | None) -> _Fit:
        candidates = self.candidates
        known = np.isfinite(self._log_loss)
        surface = Surface.fit(self._grid, self._log_loss, start)
        surface = surface.per_model(self._log_loss) if candidates.per_model else surface
        posterior = Posterior(surface, candidates.stops <= self.steps_done[:, None])
        expected = np.where(not_diverged(self._grid, known, self._ends), surface.mean, np.inf)
        chance, best, error = _best_rates(candidates, expected, posterior.draws(self._seed))
        matters = np.where(np.isfinite(best), self._focus(best), 0)
        matters /= matters.sum()
        # The aim is mean absolute error, and d√v = dv / 2√v, so each variance is divided by its error.
        posterior.weigh(chance * (matters / (error + 0.002))[candidates.cells[1]])
        for run in np.flatnonzero(self._in_flight):
            posterior.condition_on(int(run), int((candidates.stops <= self._steps_asked[run]).sum()))
        ahead = np.where(candidates.stops > self.steps_done[:, None], chance, 0).max(axis=1)
        return _Fit(
            steps_done=self.steps_done.copy(),
            afresh=start is None,
            constants=surface.constants,
            error=_CAUTION * float((matters * error).sum()),
            hopeless=(ahead < _HOPELESS) & ((self.steps_done > 0) | np.isinf(expected[:, -1])),
            posterior=posterior,
            gains=posterior.gains(np.arange(len(self.steps_done))),
        )


def _best_rates(candidates: Candidates, expected: Floats, errors: Floats) -> tuple[Floats, Floats, Floats]:
    """Each run's chance of having the best rate; each cell's best log loss, and its expected error.

    The seeds of one rate are averaged, and each has its chance.
    """
    cells, cell_of = candidates.cells
    chance = np.zeros(expected.shape)
    best, error = np.zeros((2, len(cells), expected.shape[1]))
    for cell in range(len(cells)):
        runs = np.flatnonzero(cell_of == cell)
        rates = [runs[candidates.rate[runs] == rate] for rate in np.unique(candidates.rate[runs])]
        centre = np.array([expected[seeds].mean(axis=0) for seeds in rates])
        drawn = centre[..., None] + np.array([errors[seeds].mean(axis=0) for seeds in rates])
        best[cell] = centre.min(axis=0)
        lowest = drawn.min(axis=0)
        alive = np.isfinite(best[cell])
        error[cell, alive] = abs(lowest[alive] - best[cell, alive, None]).mean(axis=-1)
        for seeds, losses in zip(rates, drawn, strict=True):
            chance[seeds] = (losses == lowest).mean(axis=-1) * alive
    return chance, best, error
