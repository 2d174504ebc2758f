"""A grid of budgets, each with its best setting by estimated noise."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import Any, TypeVar

import pandas as pd

from dp_sweeps.law.law import Law
from dp_sweeps.planning.advice import Outline, advise_on_budget
from dp_sweeps.planning.candidates import Model
from dp_sweeps.planning.plan import Asked
from dp_sweeps.planning.request import Request
from dp_sweeps.planning.search import (
    ANY_LOSS,
    PlanBudget,
    Ranking,
    Setting,
    SettingRanker,
    least,
    saturating_compute,
)
from dp_sweeps.privacy import limits
from dp_sweeps.privacy.accountant import beyond_pld, delta_warnings, guarantee_warnings
from dp_sweeps.privacy.calibration import gaussian_multiplier
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.numbers import Number, Numbers, parse_count, parse_number, show_power
from dp_sweeps.spec.run import OptimizerSpec
from dp_sweeps.spec.sweep import Aim

MAX_BUDGETS = 20_000
_EPSILONS = (1.0, 4.0, 16.0, 64.0)
_EXPLORED_EPSILONS = tuple(2.0**power for power in range(-1, 7))
_SETTINGS = 3000  # ranked for each budget, a quarter as many as for a plan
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
        epsilons: Numbers = None,
        delta: Number | None = None,
        individuals: Numbers = None,
        flops: Numbers = None,
        aim: Aim | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self._law = law
        self.options = {name: parse_number(value) for name, value in (options or {}).items() if value}
        self.aim = aim or (law.provenance.aim if law and law.provenance else None) or Aim()
        self.given_epsilons = sorted({parse_number(value) for value in _listed(epsilons)})
        self.given_individuals = sorted({parse_count(value) for value in _listed(individuals)})
        self.given_flops = sorted({parse_number(value) for value in _listed(flops)})
        self.epsilons = self.given_epsilons or _including(self.aim.epsilon, _EPSILONS)
        self.explored_epsilons = self.given_epsilons or _including(self.aim.epsilon, _EXPLORED_EPSILONS)
        self.delta = self.aim.delta if delta is None else parse_number(delta)
        most = max(self.given_individuals, default=1)
        if delta is None and self.delta * most >= 1:
            self.delta = float(f"1e-{math.ceil(math.log10(most)) + 1}")
        self._rows: dict[PlanBudget, dict[str, Any]] = {}
        self._saturation: dict[tuple[float, int], float | None] = {}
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
        memory = self.request({"epsilon": 1, "individuals": 1, "flops": 1}).memory_bytes
        return SettingRanker(self.law, memory=memory, settings=_SETTINGS)

    def request(self, row: Mapping[Any, Any]) -> Request:
        """What `plan` is asked for a row's budget."""
        amounts = {name: row[name] for name in ("epsilon", "individuals", "flops")}
        return Request.model_validate(amounts | {"delta": self.delta} | self.options)

    @cached_property
    def models(self) -> dict[str, Model]:
        return {model.name: model for model in self.ranker.models}

    @cached_property
    def optimizers(self) -> dict[str, OptimizerSpec]:
        return {each.label: each for each in self.law.recipes}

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
        key = epsilon, individuals
        if key not in self._saturation:
            self._saturation[key] = saturating_compute(self.ranker, self.budget(*key))
        return self._saturation[key]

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
        for optimizer, found in table[table["possible"]].groupby("optimizer"):
            sizes = [self.models[name].size for name in found["model"]]
            layers = [self.models[name].layers for name in found["model"]]
            batch_size, bands, *place = (
                found[["batch_size", "bands", "steps", "noise_batch_ratio"]].to_numpy().T
            )
            law = self.law.given(batch_size, bands, self.optimizers[str(optimizer)], layers)
            table.loc[found.index, "low"], table.loc[found.index, "high"] = law.interval(sizes, *place)
            table.loc[found.index, "learning_rate"] = law.learning_rate(sizes, *place)
        return table

    def warnings(self, row: Mapping[Any, Any]) -> list[str]:
        """What `plan` says of a possible row of `table`, apart from what it says at every budget."""
        request = self.request(row)
        known = {name: row[name] for name in ("model", "noise_batch_ratio", "passes", "high")}
        known |= {name: int(row[name]) for name in ("params", "bands", "batch_size", "steps")}
        outline = Outline(
            **known,
            shape=self.models[row["model"]].shape,
            optimizer=self.optimizers[row["optimizer"]],
            saturating_compute=self.saturation(row["epsilon"], row["individuals"]),
            budget=Asked.of(request),
        )
        return [*row["privacy_warnings"], *advise_on_budget(outline, self.law, request)]

    def _row(self, budget: PlanBudget) -> dict[str, Any]:
        if budget not in self._rows:
            ranking = self.ranker.rank(budget)
            self._rows[budget] = {
                "individuals": budget.individuals,
                "epsilon": budget.epsilon,
                "delta": budget.delta,
                "flops": budget.compute,
                "possible": bool(ranking.loss.size),
                **(self._best_of(ranking, budget) if ranking.loss.size else {}),
            }
        return self._rows[budget]

    def _best_of(self, ranking: Ranking, budget: PlanBudget) -> dict[str, Any]:
        place = ranking.best()
        best = ranking.setting(place)
        examples = best.batch_size * best.steps
        row = {
            "model": best.model.name,
            "params": best.model.params,
            "rank": best.model.shape.rank if best.model.shape else 0,
            "batch_size": best.batch_size,
            "steps": best.steps,
            "sampling": best.choice.sampling,
            "bands": best.choice.bands,
            "optimizer": best.choice.optimizer.label,
            "noise_batch_ratio": ranking.noise_multiplier[place] / best.batch_size,
            "loss": ranking.loss[place],
            "tokens_per_param": examples * self.law.sequences_per_step * self.law.seq_len / best.model.params,
            "passes": examples / budget.individuals,
        }
        for name, (low, high) in ranking.near_optimal_ranges().items():
            row |= {f"{name}_low": low, f"{name}_high": high}
        return row | self._as_certified(best, budget)

    def _as_certified(self, setting: Setting, budget: PlanBudget) -> dict[str, Any]:
        """The estimate follows the tight accountant. Where that does not apply, a plan needs more noise."""
        sizes = {"individuals": budget.individuals, "batch_size": setting.batch_size, "steps": setting.steps}
        noiseless = Mechanism.model_validate(sizes | {"noise_multiplier": 0})
        if not beyond_pld((noiseless,), budget.epsilon, budget.delta):
            return {"privacy_warnings": delta_warnings(budget.delta, budget.individuals)}
        certified = setting.certified(budget)
        return {
            "noise_batch_ratio": certified.mechanism.noise_batch_ratio,
            "loss": certified.predicted(self.law)["loss"],
            "privacy_warnings": guarantee_warnings(certified.guarantee, budget.individuals),
        }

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


def _listed(values: Any) -> list[Any]:
    """No value, one, or many."""
    return [] if values is None else list(values) if pd.api.types.is_list_like(values) else [values]
