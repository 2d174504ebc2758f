"""The analyses of arXiv 2501.18914, and the table behind the report's budget explorer.

Each takes a `BudgetGrid` and returns a DataFrame, or raises `Unavailable` with the reason. Analyses that are
given the same `BudgetGrid` share its searches. Noise is estimated in all but `membership`, so `epsilon` is a
budget and never a guarantee.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from itertools import product
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dp_sweeps.law import diagnostics
from dp_sweeps.law.law import Law
from dp_sweeps.planning import search
from dp_sweeps.planning.advice import advise_on_budget
from dp_sweeps.planning.request import Request
from dp_sweeps.planning.search import (
    AMOUNTS,
    ANY_LOSS,
    NEAR_OPTIMAL,
    CertifiedSetting,
    PlanBudget,
    SettingRanker,
    least,
)
from dp_sweeps.privacy import limits
from dp_sweeps.privacy.accountant import delta_warnings, guarantee_warnings
from dp_sweeps.privacy.calibration import gaussian_multiplier, least_multiplier
from dp_sweeps.spec import InputError, parse_count, parse_number, show_power, suggestion
from dp_sweeps.spec.shape import BERT_SEQ_LEN
from dp_sweeps.spec.sweep import Aim

_BUDGET = ["individuals", "epsilon", "delta", "flops"]
_COUNTS = ["params", "batch_size", "steps"]
_RANGES = [f"{name}_{end}" for name in _COUNTS for end in ("low", "high")]
# The paper's fixed settings and their steps. Its batch sizes are those that then cost 1e19 FLOPs.
_PAPER_BASELINES, _PAPER_FLOPS = {"BertLarge": 7500, "BertMedium": 5000, "BertTiny": 2500}, 1e19
_PAPER_STEPS = 16_000  # of the two analyses that need no law
MAX_BUDGETS = 20_000
_EPSILONS = (1.0, 4.0, 16.0, 64.0)
_EXPLORED_EPSILONS = tuple(2.0**power for power in range(-1, 7))
N = TypeVar("N", bound=float)


class Unavailable(InputError):
    """The data does not allow an analysis. The message says why."""


class BudgetGrid:
    """The budgets that analyses cover, and the best setting for each, which is searched for only once.

    By default it has the paper's ε and δ, with individuals and compute that span what the law measured. The
    defaults include `aim`, which is the user's own budget or else the one that the sweep was designed for.
    They keep δ below 1/N. `options` are `plan`'s `memory` and `sequences_per_individual`.
    """

    def __init__(
        self,
        law: Law | None = None,
        *,
        epsilons: Iterable[float] | None = None,
        delta: float | None = None,
        individuals: Iterable[float] | None = None,
        flops: Iterable[float] | None = None,
        aim: Aim | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self._law = law
        self.options = {name: parse_number(value) for name, value in (options or {}).items() if value}
        self.aim = aim or (law.provenance.aim if law and law.provenance else None) or Aim()
        self.given_epsilons = sorted(map(float, set(epsilons or ())))
        self.given_individuals = sorted(map(parse_count, set(individuals or ())))
        self.given_flops = sorted(map(float, set(flops or ())))
        self.epsilons = self.given_epsilons or _including(self.aim.epsilon, _EPSILONS)
        self.explored_epsilons = self.given_epsilons or _including(self.aim.epsilon, _EXPLORED_EPSILONS)
        self.delta = self.aim.delta if delta is None else delta
        most = max(self.given_individuals, default=1)
        if delta is None and self.delta * most >= 1:
            self.delta = float(f"1e-{math.ceil(math.log10(most)) + 1}")
        self._row = cache(self._search)
        for epsilon, count in product(self.epsilons, self.given_individuals or [1]):
            limits.check_budget(epsilon, self.delta, count)
        for compute in self.given_flops:
            limits.check_within("FLOPs", compute, (1, 1e40))

    @property
    def law(self) -> Law:
        if self._law is None:
            raise Unavailable("This analysis needs a law: run a sweep, then `dp-sweeps fit`.")
        return self._law

    @cached_property
    def ranker(self) -> SettingRanker:
        memory = self.request(self.budget(1, 1, 1).amounts).memory_bytes
        return SettingRanker(self.law, memory=memory)

    def request(self, row: Mapping[Any, Any]) -> Request:
        """What `plan` is asked for a row's budget."""
        return Request.model_validate({name: row[name] for name in AMOUNTS} | self.options)

    @property
    def most_individuals(self) -> int:
        """The largest power of ten below 1/δ."""
        return int(10 ** max(math.ceil(round(-math.log10(self.delta), 9)) - 1, 0))

    @cached_property
    def individuals(self) -> list[int]:
        """Up to five powers of ten, from the first at which ε = 1 lies well inside the measured noise."""
        noisiest = self.law.noise_batch_ratio_range[1]
        if not noisiest:
            raise Unavailable("This analysis needs runs with noise, and the law has none.")
        full_batch = gaussian_multiplier(1.0, self.delta) * math.sqrt(self.law.steps_range[0]) / noisiest
        first = min(10 ** max(math.ceil(math.log10(2 * full_batch)), 1), self.most_individuals // 100) or 1
        powers = [first * 10**power for power in range(5) if first * 10**power <= self.most_individuals]
        return self.given_individuals or _including(self.aim.individuals, powers)

    @cached_property
    def flops(self) -> list[float]:
        """1, 2, 5, 10, ... from the least compute that allows a plan until past the last saturation."""
        if self.given_flops:
            return self.given_flops
        low = least(self.ranker, self.budget(self.epsilons[-1], self.individuals[-1]), "compute", ANY_LOSS)
        if low is None:
            raise self._too_noisy()
        high = max(self.saturation(*pair) or 0 for pair in product(self.explored_epsilons, self.individuals))
        return _including(self.aim.flops, round_series(low, max(2.5 * high, 100 * low)))

    def saturation(self, epsilon: float, individuals: int) -> float | None:
        return search.saturating_compute(self.ranker, self.budget(epsilon, individuals))

    def budget(self, epsilon: float, individuals: int, flops: float = math.inf) -> PlanBudget:
        return PlanBudget(epsilon, self.delta, individuals, flops)

    def budgets(self, epsilons: Sequence[float]) -> list[PlanBudget]:
        count = len(self.individuals) * len(epsilons) * len(self.flops)
        if count > MAX_BUDGETS:
            raise InputError(f"That is {count:,} budgets; the limit for one analysis is {MAX_BUDGETS:,}.")
        return [self.budget(e, n, c) for n in self.individuals for e in epsilons for c in self.flops]

    def table(self, budgets: Sequence[PlanBudget]) -> pd.DataFrame:
        """One row for each budget. It raises `Unavailable` if no budget is `possible`."""
        table = pd.DataFrame([self._row(budget) for budget in budgets])
        if table.empty or not table["possible"].any():
            raise self._too_noisy()
        for _, found in table[table["possible"]].groupby("optimizer"):
            models = [setting.model for setting in found["setting"]]
            batch_size, bands, steps = found[["batch_size", "bands", "steps"]].to_numpy().T
            optimizer = found["setting"].iloc[0].choice.optimizer
            law = self.law.given(batch_size, bands, optimizer, [model.layers for model in models])
            point = [model.size for model in models], steps, found["noise_batch_ratio"]
            predicted = {"loss": law.loss(*point), "learning_rate": law.learning_rate(*point)}
            predicted["low"], predicted["high"] = law.interval(*point)
            for name, values in (predicted | {"interval_reason": law.interval_reason(*point)}).items():
                table.loc[found.index, name] = values
        return table

    def _search(self, budget: PlanBudget) -> dict[str, Any]:
        ranking = self.ranker.rank(budget)
        row: dict[str, Any] = budget.amounts | {"possible": bool(ranking.loss.size)}
        if not ranking.loss.size:
            return row
        best, ratio = ranking.winner(budget)
        examples = best.batch_size * best.steps
        row |= {
            "setting": best,
            **best.summary,
            "rank": best.model.shape.rank if best.model.shape else 0,
            "sampling": best.choice.sampling,
            "bands": best.choice.bands,
            "optimizer": best.choice.optimizer.label,
            "noise_batch_ratio": ratio,
            "tokens_per_param": examples * self.law.sequences_per_step * self.law.seq_len / best.model.params,
            "passes": examples / budget.individuals,
        }
        for name, (low, high) in ranking.near_optimal_ranges().items():
            row |= {f"{name}_low": low, f"{name}_high": high}
        return row

    def _too_noisy(self) -> Unavailable:
        return Unavailable(
            "None of these budgets pays for a setting with a noise-batch ratio of "
            f"{show_power(self.law.noise_batch_ratio_range[1])} or less, the most that the law measured."
        )


def round_series(low: float, high: float) -> list[float]:
    """The numbers 1, 2, 5, 10, ... from `low` to `high`."""
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    series = (float(f"{digit}e{power}") for power in powers for digit in (1, 2, 5))
    return [number for number in series if low <= number <= high]


def _including(own: N | None, usual: Iterable[N]) -> list[N]:
    return sorted({*usual, own} if own else usual)


def allocation(grid: BudgetGrid) -> pd.DataFrame:
    """The best M, B and T for each budget, with the range of each within 1% of the best loss."""
    chosen = [*_BUDGET, "model", *_COUNTS, "sampling", "noise_batch_ratio", "loss"]
    return _possible(grid)[[*chosen, *_RANGES, "bands", "optimizer", "rank"]]


def best_loss(grid: BudgetGrid) -> pd.DataFrame:
    return _possible(grid)[[*_BUDGET, "loss", "low", "high"]]


def tokens_per_param(grid: BudgetGrid) -> pd.DataFrame:
    return _possible(grid)[[*_BUDGET, "params", "tokens_per_param", "passes"]]


def saturation(grid: BudgetGrid) -> pd.DataFrame:
    """The paper's Table 2: the least compute within 1% of the best loss at any compute."""
    pairs = [(epsilon, count) for count in grid.individuals for epsilon in grid.epsilons]
    saturating = {pair: grid.saturation(*pair) for pair in pairs}
    table = grid.table([grid.budget(*pair, flops) for pair, flops in saturating.items() if flops])
    return table[[*_BUDGET, "loss", "model", *_COUNTS, "tokens_per_param"]]


def explorer(grid: BudgetGrid) -> pd.DataFrame:
    """Every (N, ε, compute) of a full grid with the setting that `plan` takes, and `plan`'s `arguments`.

    `warnings` has those of `plan`, one a line. Where `possible` is false, the plan's columns are empty.
    """
    budgets = grid.budgets(grid.explored_epsilons)
    table = grid.table(budgets)
    table["arguments"] = [_arguments(grid, budget) for budget in budgets]
    table["warnings"] = [_warnings(grid, row) if row["possible"] else "" for row in table.to_dict("records")]
    return table.drop(columns="setting")


def baselines(grid: BudgetGrid) -> pd.DataFrame:
    """Three fixed settings of equal compute against the optimum, and the compute that matches each of them.

    They are the paper's where the law covers them. Else they are its largest, middle and smallest model at
    3/4, 1/2 and 1/4 of its steps, at the compute that saturates the strictest ε for the middle N.
    """
    law, ranker = grid.law, grid.ranker
    individuals = grid.individuals[len(grid.individuals) // 2]
    steps_of, flops = _baselines(grid, grid.budget(grid.epsilons[0], individuals))
    rows = []
    for epsilon in grid.epsilons:
        budget = grid.budget(epsilon, individuals, flops)
        for name, steps in steps_of.items():
            place = [model.name for model in ranker.models].index(name)
            params = law.models[name]
            batch_size = min(int(flops // (ranker.flops[place] * steps)), individuals)
            if not batch_size:
                continue
            ranked = ranker.rank_settings(budget, *np.array([[place], [batch_size], [steps]]))
            if not ranked.loss.size:
                continue
            loss, batch_size = float(ranked.loss.min()), int(ranked.batch_size[ranked.best()])
            # The baseline is itself a setting, which the search's spacing may step over.
            matching = min(least(ranker, budget, "compute", loss) or flops, flops)
            rows.append(
                budget.amounts
                | {"baseline": name, "params": params, "batch_size": batch_size, "steps": steps, "loss": loss}
                | {"optimal_loss": min(ranker.least_loss(budget), loss)}
                | {"matching_flops": matching, "saving": flops / matching}
            )
    if not rows:
        raise Unavailable("Every baseline needs more noise than the law measured.")
    return pd.DataFrame(rows)


def noiseless(grid: BudgetGrid) -> pd.DataFrame:
    """The best model and token count for each compute without noise, at the sweep's batch size.

    `at_edge` marks where the measured sizes or steps held the optimum back.
    """
    law, ranker = grid.law, grid.ranker
    if law.noise_batch_ratio_range[0] > 0 or len(law.models) < 2:
        raise Unavailable("This analysis needs two model sizes or more, run at a noise-batch ratio of 0.")
    fewest, most = ranker.steps_range
    step_flops = ranker.cost * law.batch_size
    low, high = step_flops.min() * fewest, step_flops.max() * most
    rows = []
    for flops in grid.given_flops or round_series(low, high) or [high]:
        steps = np.minimum(flops // step_flops, most)
        allowed = np.flatnonzero(steps >= fewest)
        if not allowed.size:
            continue
        loss = law.given(layers=ranker.layers[allowed]).loss(ranker.params[allowed], steps[allowed], 0.0)
        best = allowed[loss.argmin()]
        near = ranker.params[allowed[loss <= NEAR_OPTIMAL * loss.min()]]
        model = ranker.models[best]
        tokens = steps[best] * law.batch_size * law.sequences_per_step * law.seq_len
        rows.append(
            {"flops": flops, "model": model.name, "params": model.params}
            | {"params_low": int(near[0]), "params_high": int(near[-1]), "steps": int(steps[best])}
            | {"tokens": tokens, "tokens_per_param": tokens / model.params, "loss": loss.min()}
            | {"at_edge": bool(best in (allowed[0], allowed[-1]) or steps[max(best - 1, 0)] == most)}
        )
    if not rows:
        raise Unavailable(f"This analysis needs {low:.3g} FLOPs or more, for the shortest measured run.")
    return pd.DataFrame(rows)


def batch_sizes(grid: BudgetGrid) -> pd.DataFrame:
    return _at_several_batch_sizes(diagnostics.batch_sizes(grid.law), grid)


def batch_effect(grid: BudgetGrid) -> pd.DataFrame:
    return _at_several_batch_sizes(diagnostics.losses_by_batch_size(grid.law), grid)


def lengths(grid: BudgetGrid) -> pd.DataFrame:
    """The best setting for each budget at each sequence length. `best` marks the one that `plan` takes."""
    if not grid.law.has_several_lengths:
        raise Unavailable("This analysis needs a law for several sequence lengths: sweep with `seq_lens`.")
    budgets = grid.budgets(grid.epsilons)
    tables = []
    for length, law in grid.law.by_length().items():
        at_length = grid if length == grid.law.seq_len else BudgetGrid(law, options=grid.options)
        with suppress(Unavailable):
            tables.append(at_length.table(budgets).query("possible").assign(seq_len=length))
    if not tables:
        raise Unavailable("None of these budgets pays for a setting that the law measured, at any length.")
    table = pd.concat(tables, ignore_index=True)
    table = table[[*_BUDGET, "seq_len", "model", *_COUNTS, "loss", "low", "high"]]
    table["best"] = table.index.isin(table.groupby(_BUDGET)["loss"].idxmin())
    return table.astype(dict.fromkeys(_COUNTS, int)).sort_values([*_BUDGET, "seq_len"], ignore_index=True)


def doubling(grid: BudgetGrid) -> pd.DataFrame:
    """By what factor the estimated noise-batch ratio falls when ε, B, N or all three are doubled."""
    usual = [2**power for power in range(8, 31, 2) if 2**power * grid.delta < 1][-6:]
    populations = grid.given_individuals or usual
    pairs = [(count, 2**power) for count in populations for power in range(6, 23, 2) if 2 * 2**power <= count]
    if not pairs:
        raise Unavailable("This analysis needs at least 128 individuals.")
    individuals, batch_size = np.array(pairs).T
    tables = []
    for epsilon in grid.given_epsilons or [2.0**power for power in range(7)]:
        now = _noise_batch_ratio(epsilon, grid.delta, individuals, batch_size)
        looser = _noise_batch_ratio(2 * epsilon, grid.delta, individuals, batch_size)
        setting = {"epsilon": epsilon, "delta": grid.delta, "individuals": individuals}
        setting |= {"batch_size": batch_size, "steps": _PAPER_STEPS, "noise_batch_ratio": now}
        gains = {
            "gain_epsilon": now / looser,
            "gain_batch_size": now / _noise_batch_ratio(epsilon, grid.delta, individuals, 2 * batch_size),
            "gain_individuals": now / _noise_batch_ratio(epsilon, grid.delta, 2 * individuals, batch_size),
            "gain_together": 2 * now / looser,  # the rate B/N, and so the noise multiplier, is `looser`'s
        }
        tables.append(pd.DataFrame(setting | gains))
    return pd.concat(tables, ignore_index=True)


def membership(grid: BudgetGrid) -> pd.DataFrame:
    """The best membership attack's certified advantage against the batch size, at one (ε, δ)."""
    rows = []
    populations = grid.given_individuals or [grid.aim.individuals or min(10**7, grid.most_individuals)]
    for count, epsilon in product(populations, grid.given_epsilons or (4.0, 16.0)):
        for batch_size in sorted({max(1, count // 10**power) for power in range(7)}):
            run, guarantee = grid.budget(epsilon, count).calibrated(batch_size, _PAPER_STEPS, "poisson")
            rows.append(
                {"epsilon": epsilon, "certified_epsilon": guarantee.epsilon, "delta": grid.delta}
                | run.model_dump(include={"individuals", "batch_size", "steps", "noise_multiplier"})
                | {"membership_advantage": guarantee.membership_advantage}
            )
    return pd.DataFrame(rows)


def _warnings(grid: BudgetGrid, row: Mapping[Any, Any]) -> str:
    """What `plan` says of a row of the grid's table, apart from what it says at every budget."""
    budget = grid.budget(row["epsilon"], row["individuals"], row["flops"])
    setting = row["setting"]
    privacy = delta_warnings(budget.delta, budget.individuals)
    if isinstance(setting, CertifiedSetting):
        privacy = guarantee_warnings(setting.guarantee, budget.individuals)
    found = setting, row["noise_batch_ratio"], row["high"]
    return "\n".join([*privacy, *advise_on_budget(grid.ranker, grid.request(row), budget, *found)])


def _arguments(grid: BudgetGrid, budget: PlanBudget) -> str:
    """The options of `plan` for exactly this budget."""
    options = budget.amounts | grid.options
    if grid.law.has_several_lengths:
        options["seq_len"] = grid.law.seq_len

    def exactly(value: float) -> str:
        return f"{value:g}" if isinstance(value, float) and float(f"{value:g}") == value else str(value)

    return " ".join(f"--{name.replace('_', '-')} {exactly(value)}" for name, value in options.items())


def _noise_batch_ratio(epsilon: float, delta: float, individuals: NDArray, batch_size: NDArray) -> NDArray:
    """Under the sampling that needs less noise."""
    return least_multiplier((individuals, batch_size, _PAPER_STEPS), epsilon, delta) / batch_size


def _at_several_batch_sizes(table: pd.DataFrame, grid: BudgetGrid) -> pd.DataFrame:
    if table.empty:
        raise Unavailable(
            "This analysis needs one model and noise-batch ratio run at two batch sizes or more, and the "
            f"law has them only at {grid.law.batch_size:,}. The sweep `batch-ablation` has such runs."
        )
    return table


def _possible(grid: BudgetGrid) -> pd.DataFrame:
    table = grid.table(grid.budgets(grid.epsilons))
    counts = dict.fromkeys([*_COUNTS, *_RANGES, "bands", "rank"], int)
    return table[table["possible"]].astype(counts).reset_index(drop=True)


def _baselines(grid: BudgetGrid, strictest: PlanBudget) -> tuple[dict[str, int], float]:
    """Each baseline's steps, and the compute of all three."""
    law = grid.law
    fewest, most = grid.ranker.steps_range
    given = grid.given_flops[len(grid.given_flops) // 2] if grid.given_flops else None
    if law.seq_len == BERT_SEQ_LEN and all(
        name in law.models and fewest <= steps <= most for name, steps in _PAPER_BASELINES.items()
    ):
        return _PAPER_BASELINES, given or _PAPER_FLOPS
    flops = given or grid.saturation(strictest.epsilon, strictest.individuals)
    if flops is None:
        raise Unavailable("Every baseline needs more noise than the law measured.")
    names = list(law.models)
    shares = {names[-1]: 0.75, names[len(names) // 2]: 0.5, names[0]: 0.25}
    return {name: max(fewest, math.ceil(share * most)) for name, share in shares.items()}, flops


ANALYSES: dict[str, Callable[[BudgetGrid], pd.DataFrame]] = {
    analysis.__name__: analysis
    for analysis in (  # in the order of the report
        batch_sizes, batch_effect, lengths, best_loss, allocation, saturation, tokens_per_param, baselines,
        noiseless, doubling, membership, explorer,
    )
}  # fmt: skip


def analysis_named(name: str) -> Callable[[BudgetGrid], pd.DataFrame]:
    if found := ANALYSES.get(name.strip().lower().replace("-", "_")):
        return found
    raise InputError(f"Unknown analysis {name!r}.{suggestion(name, ANALYSES)} Known: {', '.join(ANALYSES)}.")
