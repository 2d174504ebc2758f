"""The adaptive policy against recorded curves, scored beside a random design of the same cost."""

from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from dp_sweeps.law.fitting import fit_law
from dp_sweeps.law.law import Law
from dp_sweeps.law.numerics import Floats, sample
from dp_sweeps.law.table import Curves
from dp_sweeps.law.tidy import RUN_COLUMNS, FindingList, tidy, warmup_end
from dp_sweeps.planning.analyses import BudgetGrid, Unavailable
from dp_sweeps.planning.search import Ranking
from dp_sweeps.spec import InputError
from dp_sweeps.spec.sweep import Adaptive
from dp_sweeps.store.curves import example_flops
from dp_sweeps.sweep.acquisition import Candidates
from dp_sweeps.sweep.policy import Policy

_MOST_BUDGETS = 100
_ERRORS = ("mean_error", "worst_error", "inside_interval", "regret", "worst_regret")
_SCORES = ("compute_fraction", "runs", *_ERRORS)
Scores = dict[str, Any]
_MOST_STEPS = 200  # at which a law is compared with the full grid


class ReplayGrid:
    """The recorded runs that `fit` would use. A policy sees only the rows of the steps that it asks for."""

    def __init__(self, curves: Curves) -> None:
        self._tidy = tidied = tidy(curves)
        other_settings = FindingList(found for found in tidied.findings if found.kind == "other settings")
        self.left_out = other_settings.warnings()
        if tidied.probes:
            self.left_out.append(
                "Runs at other batch sizes, bands or optimizers than the main grid's are left out."
            )
        table = tidied.table.sort_values("step", kind="stable")
        self._steps, self._loss = table["step"].to_numpy(), table["loss"].to_numpy()
        runs = table.groupby(RUN_COLUMNS, observed=True, dropna=False)
        self._run_of = runs.ngroup().to_numpy()
        self._rows = list(pd.Series(self._run_of).groupby(self._run_of).indices.values())
        self.runs = table.iloc[[rows[-1] for rows in self._rows]]  # each one's last row
        self.lengths = self.runs["step"].to_numpy()
        params, ratio, rate = (self.runs[column].to_numpy() for column in RUN_COLUMNS[:3])
        models = zip(self.runs["model"], params.astype(int), strict=True)
        batch_size = tidied.main.batch_size
        step_flops = batch_size * np.array(
            [example_flops(curves.provenance, name, count, tidied.seq_len) for name, count in models]
        )
        warmup = warmup_end(self._steps, curves.warmup_steps)
        self.curves = replace(curves, table=table, warmup_steps=int(warmup))
        rows = np.unique(self._steps[self._steps > warmup])
        self.candidates = Candidates(
            params, ratio, rate, step_flops, rows, batch_size, curves.pretrained, curves.loss_slack
        )
        self.flops = float(self.lengths @ step_flops)

    def play(self, policy: Policy) -> Floats:
        """The step that each run reaches. The policy learns how a run ends only by running it that far."""
        marked = self.runs.get("status", pd.Series("", self.runs.index)).astype(str).str.lower() == "diverged"
        while chosen := policy.ask():
            rows = self._rows[chosen.run]
            rows = rows[self._steps[rows] <= chosen.until]
            over = chosen.until >= self.lengths[chosen.run]
            diverged = over and bool(marked.iloc[chosen.run])
            reached = min(chosen.until, self.lengths[chosen.run])
            policy.tell(chosen.run, reached, (self._steps[rows], self._loss[rows]), diverged, over)
        return policy.steps_done

    def at_random(self, flops: float, seed: int) -> Floats:
        """Whole runs in a random order. One that `flops` cannot finish goes as far as they pay for."""
        reached = np.zeros(len(self.lengths))
        for run in np.random.default_rng(seed).permutation(len(reached)):
            steps = self._steps[self._rows[run]]
            costs = steps * self.candidates.step_flops[run]
            reached[run] = steps[(costs <= flops) & (steps >= self.candidates.rows[0])].max(initial=0)
            flops -= reached[run] * self.candidates.step_flops[run]
        return reached

    def until(self, reached: Floats) -> Curves:
        """The curves that a sweep would have left, had it stopped each run there."""
        table = self.curves.table
        if "status" in table:
            table = table.assign(status=table["status"].where((reached >= self.lengths)[self._run_of]))
        return replace(self.curves, table=table[self._steps <= reached[self._run_of]])

    def truth(self) -> tuple[tuple[Floats, Floats, Floats], Floats]:
        """Each (M, T, σ̄) measured after the warm-up, and its smoothed loss at the best rate."""
        rows = self.candidates.rows
        steps = rows[:: -(1 + len(rows) // _MOST_STEPS)][::-1].astype(float)
        samples = sample(self._tidy.runs, steps)
        best = samples.best()
        model, level, step = np.nonzero(np.isfinite(best))
        return (samples.params[model], samples.steps[step], samples.ratios[level]), best[model, level, step]


def replay(curves: Curves, settings: Adaptive, seeds: int, watch: Callable[[Scores], None]) -> Scores:
    """Each figure is a mean over the seeds. Both designs are fitted as `fit` would."""
    recorded = ReplayGrid(curves)
    policies = [Policy(recorded.candidates, settings, recorded.flops, seed) for seed in range(seeds)]
    full_law = fit_law(recorded.curves)
    point, truth = recorded.truth()
    rankings = _rankings(full_law, settings)

    def scores(reached: Floats) -> Scores:
        """Judge a design against the full grid, which the policy never sees."""
        share = float(reached @ recorded.candidates.step_flops / recorded.flops)
        cost = {"compute_fraction": share, "runs": int(np.count_nonzero(reached))}
        try:
            law = fit_law(recorded.until(reached))
        except InputError:  # every run that was begun diverged
            return dict.fromkeys(_SCORES) | cost
        error = abs(law.loss(*point) / truth - 1)
        low, high = law.interval(*point)
        regrets = [_regret(law, ranking) for ranking in rankings]
        return cost | {
            "mean_error": float(error.mean()),
            "worst_error": float(error.max()),
            "inside_interval": float(((low <= truth) & (truth <= high)).mean()),
            "regret": fmean(regrets) if regrets else None,
            "worst_regret": max(regrets, default=None),
        }

    rounds: list[Scores] = []
    for seed, policy in enumerate(policies):
        own = scores(recorded.play(policy))
        own |= {"seed": seed, "expected_error": policy.expected_error, "ended_by": policy.ending}
        rounds.append(own | {"random": scores(recorded.at_random(policy.spent, seed))})
        watch(rounds[-1])
    if all(own["mean_error"] is None for own in rounds):
        raise InputError("Every run that this budget pays for diverges, so there is no law. Raise it.")
    won = sum((own["mean_error"] or np.inf) < (own["random"]["mean_error"] or np.inf) for own in rounds)
    grid = {"runs": len(recorded.lengths), "budgets": len(rankings), "flops": recorded.flops}
    unplanned = [] if rankings else ["These curves allow no private plan, so there is no regret."]
    return {
        **_means(rounds, (*_SCORES, "expected_error")),
        "random": _means([own["random"] for own in rounds], _SCORES),
        "seeds": seeds,
        "seeds_won": won,
        "grid": grid | {"mean_error": float(abs(full_law.loss(*point) / truth - 1).mean())},
        "by_seed": rounds,
        "warnings": [*recorded.left_out, *full_law.warnings, *unplanned],
    }


def _rankings(law: Law, settings: Adaptive) -> list[Ranking]:
    """The full law's settings for the budget that the user named, or for a spread of the report's."""
    scope = BudgetGrid(law, delta=settings.delta)
    if settings.epsilon and settings.individuals and settings.flops:
        budgets = [scope.budget(settings.epsilon, settings.individuals, settings.flops)]
    else:
        try:
            budgets = scope.budgets(scope.epsilons)
        except Unavailable:
            return []
    chosen = np.random.default_rng(0).permutation(len(budgets))[:_MOST_BUDGETS]
    rankings = (scope.ranker.rank(budgets[place]) for place in chosen)
    return [ranking for ranking in rankings if ranking.loss.size]


def _regret(law: Law, ranking: Ranking) -> float:
    """By the full law, how much higher the loss of `law`'s choice is than that of the best choice."""
    # Like the planner, it stays among the sizes, steps and noise that it has measured, if it can.
    within = (ranking.params >= law.params_range[0]) & (ranking.params <= law.params_range[1])
    within &= (ranking.steps <= law.steps_range[1]) & (ranking.ratio <= law.noise_batch_ratio_range[1])
    choice = np.lexsort((law.loss(ranking.params, ranking.steps, ranking.ratio), ~within))[0]
    return float(ranking.loss[choice] / ranking.loss.min() - 1)


def _means(rounds: list[Scores], keys: tuple[str, ...]) -> Scores:
    known = {key: [scores[key] for scores in rounds if scores[key] is not None] for key in keys}
    return {key: fmean(values) if values else None for key, values in known.items()}
