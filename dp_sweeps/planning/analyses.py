"""The analyses of arXiv 2501.18914, and the table behind the report's budget explorer.

Each takes a `BudgetGrid` and returns a DataFrame, or raises `Unavailable` with the reason. Analyses that are
given the same `BudgetGrid` share its searches. Noise is estimated in all but `membership`, so `epsilon` is a
budget and never a guarantee.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from itertools import product

import numpy as np
import pandas as pd

from dp_sweeps.law import diagnostics
from dp_sweeps.law.diagnostics import losses_by_batch_size
from dp_sweeps.planning.budget_grid import BudgetGrid, Unavailable, round_series
from dp_sweeps.planning.search import (
    NEAR_OPTIMAL,
    PlanBudget,
    least,
)
from dp_sweeps.privacy.calibration import Floats, least_multiplier
from dp_sweeps.spec.errors import InputError, suggestion
from dp_sweeps.spec.shape import BERT_SEQ_LEN

_BUDGET = ["individuals", "epsilon", "delta", "flops"]
_COUNTS = ["params", "batch_size", "steps"]
_RANGES = [f"{name}_{end}" for name in _COUNTS for end in ("low", "high")]
# The paper's fixed settings and their steps. Its batch sizes are those that then cost 1e19 FLOPs.
_PAPER_BASELINES, _PAPER_FLOPS = {"BertLarge": 7500, "BertMedium": 5000, "BertTiny": 2500}, 1e19
_PAPER_STEPS = 16_000  # of the two analyses that need no law


def allocation(grid: BudgetGrid) -> pd.DataFrame:
    """The best M, B and T for each budget, with the range of each within 1% of the best loss.

    Columns: individuals, epsilon, delta, flops, model, params, batch_size, steps, sampling,
    noise_batch_ratio, loss, params_low, params_high, batch_size_low, ... steps_high, bands, optimizer and
    rank (of the adapter, or 0).
    """
    chosen = [*_BUDGET, "model", *_COUNTS, "sampling", "noise_batch_ratio", "loss"]
    return _possible(grid)[[*chosen, *_RANGES, "bands", "optimizer", "rank"]]


def best_loss(grid: BudgetGrid) -> pd.DataFrame:
    """The best loss for each budget. Columns: individuals, epsilon, delta, flops, loss, low, high."""
    return _possible(grid)[[*_BUDGET, "loss", "low", "high"]]


def tokens_per_param(grid: BudgetGrid) -> pd.DataFrame:
    """Columns: individuals, epsilon, delta, flops, params, tokens_per_param, passes."""
    return _possible(grid)[[*_BUDGET, "params", "tokens_per_param", "passes"]]


def saturation(grid: BudgetGrid) -> pd.DataFrame:
    """The paper's Table 2: the least compute within 1% of the best loss at any compute, and its setting.

    Columns: individuals, epsilon, delta, flops, loss, model, params, batch_size, steps, tokens_per_param.
    """
    pairs = [(epsilon, count) for count in grid.individuals for epsilon in grid.epsilons]
    saturating = {pair: grid.saturation(*pair) for pair in pairs}
    table = grid.table([grid.budget(*pair, flops) for pair, flops in saturating.items() if flops])
    return table[[*_BUDGET, "loss", "model", *_COUNTS, "tokens_per_param"]]


def explorer(grid: BudgetGrid) -> pd.DataFrame:
    """Every (N, ε, compute) of a full grid with its approximate plan, and the `arguments` of the exact one.

    Columns: those of `allocation`, and possible, low, high, learning_rate, tokens_per_param, passes,
    arguments and warnings (`plan`'s, one a line). Where `possible` is false, the plan's columns are empty.
    """
    budgets = grid.budgets(grid.explored_epsilons)
    table = grid.table(budgets)
    return table.drop(columns="privacy_warnings").assign(
        arguments=[_arguments(grid, budget) for budget in budgets],
        warnings=[
            "\n".join(grid.warnings(row)) if row["possible"] else "" for row in table.to_dict("records")
        ],
    )


def baselines(grid: BudgetGrid) -> pd.DataFrame:
    """Three fixed settings of equal compute against the optimum, and the compute that matches each of them.

    They are the paper's where the law covers them. Else they are its largest, middle and smallest model at
    3/4, 1/2 and 1/4 of its steps, at the compute that saturates the strictest ε for the middle N.
    Columns: individuals, epsilon, delta, flops, baseline, params, batch_size, steps, loss, optimal_loss,
    matching_flops and saving (flops / matching_flops).
    """
    law, ranker = grid.law, grid.ranker
    individuals = grid.individuals[len(grid.individuals) // 2]
    steps_of, flops = _baselines(grid, grid.budget(grid.epsilons[0], individuals))
    rows = []
    for epsilon in grid.epsilons:
        budget = grid.budget(epsilon, individuals, flops)
        for name, steps in steps_of.items():
            params = law.models[name]
            batch_size = min(int(flops // (law.example_flops(name, params) * steps)), individuals)
            if not batch_size:
                continue
            place = [model.name for model in ranker.models].index(name)
            ranked = ranker.rank_settings(budget, *np.array([[place], [batch_size], [steps]]))
            if not ranked.loss.size:
                continue
            loss, batch_size = float(ranked.loss.min()), int(ranked.batch_size[ranked.best()])
            # The baseline is itself a setting, which the search's spacing may step over.
            matching = min(least(ranker, budget, "compute", loss) or flops, flops)
            rows.append(
                dict(zip(_BUDGET, (individuals, epsilon, grid.delta, flops), strict=True))
                | {"baseline": name, "params": params, "batch_size": batch_size, "steps": steps, "loss": loss}
                | {"optimal_loss": min(ranker.least_loss(budget), loss)}
                | {"matching_flops": matching, "saving": flops / matching}
            )
    if not rows:
        raise Unavailable("Every baseline needs more noise than the law measured.")
    return pd.DataFrame(rows)


def noiseless(grid: BudgetGrid) -> pd.DataFrame:
    """The best model and token count for each compute without noise, at the sweep's batch size.

    Columns: flops, model, params, params_low, params_high, steps, tokens, tokens_per_param, loss and
    at_edge (the measured sizes or steps held the optimum back).
    """
    law, ranker = grid.law, grid.ranker
    if law.noise_batch_ratio_range[0] > 0:
        raise Unavailable("This analysis needs runs at a noise-batch ratio of 0, and the law has none.")
    if len(law.models) < 2:
        raise Unavailable("This analysis needs two model sizes or more, and the law has one.")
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
        raise Unavailable(
            f"This analysis needs at least {low:.3g} FLOPs, the cost of the shortest measured run."
        )
    return pd.DataFrame(rows)


def batch_sizes(grid: BudgetGrid) -> pd.DataFrame:
    """Measured curves at equal noise-batch ratios and several batch sizes.

    Columns: model, params, batch_size, noise_batch_ratio, learning_rate, seed, steps, loss, smoothed.
    """
    table = diagnostics.batch_sizes(grid.law)
    if table.empty:
        raise _one_batch_size(grid)
    return table


def batch_effect(grid: BudgetGrid) -> pd.DataFrame:
    """The late loss at each batch size, for each model and noise-batch ratio that ran at several.

    Columns: model, params, noise_batch_ratio, steps, batch_size, learning_rate, loss, excess (over the
    largest batch's loss) and seed_spread.
    """
    table = losses_by_batch_size(grid.law)
    if table.empty:
        raise _one_batch_size(grid)
    return table


def lengths(grid: BudgetGrid) -> pd.DataFrame:
    """The best setting at each sequence length, for each budget. `best` marks the length that `plan` takes.

    Columns: individuals, epsilon, delta, flops, seq_len, model, params, batch_size, steps, loss, low, high
    and best.
    """
    if not grid.law.has_several_lengths:
        raise Unavailable("This analysis needs a law for several sequence lengths: sweep with `seq_lens`.")
    budgets = grid.budgets(grid.epsilons)
    tables = []
    for length, law in grid.law.by_length().items():
        at_length = grid if length == grid.law.seq_len else BudgetGrid(law)
        with suppress(Unavailable):
            tables.append(at_length.table(budgets).query("possible").assign(seq_len=length))
    if not tables:
        raise Unavailable("None of these budgets pays for a setting that the law measured, at any length.")
    table = pd.concat(tables, ignore_index=True)
    table = table[[*_BUDGET, "seq_len", "model", *_COUNTS, "loss", "low", "high"]]
    table["best"] = table.index.isin(table.groupby(_BUDGET)["loss"].idxmin())
    return table.astype(dict.fromkeys(_COUNTS, int)).sort_values([*_BUDGET, "seq_len"], ignore_index=True)


def doubling(grid: BudgetGrid) -> pd.DataFrame:
    """By what factor the estimated noise-batch ratio falls when ε, B, N or all three are doubled.

    Columns: epsilon, delta, individuals, batch_size, steps, noise_batch_ratio, and the factors
    gain_epsilon, gain_batch_size, gain_individuals and gain_together. A factor of 1 is no gain.
    """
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
    """The best membership attack's advantage against the batch size, at one (ε, δ). All of it is certified.

    Columns: epsilon (the budget), certified_epsilon, delta, individuals, batch_size, steps,
    noise_multiplier (under Poisson sampling) and membership_advantage.
    """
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


def _arguments(grid: BudgetGrid, budget: PlanBudget) -> str:
    """The options of `plan` for exactly this budget."""
    options = {"epsilon": budget.epsilon, "delta": budget.delta, "individuals": budget.individuals}
    options |= {"flops": budget.compute} | grid.options
    if grid.law.has_several_lengths:
        options["seq_len"] = grid.law.seq_len

    def exactly(value: float) -> str:
        return f"{value:g}" if isinstance(value, float) and float(f"{value:g}") == value else str(value)

    return " ".join(f"--{name.replace('_', '-')} {exactly(value)}" for name, value in options.items())


def _noise_batch_ratio(
    epsilon: float, delta: float, individuals: np.ndarray, batch_size: np.ndarray
) -> Floats:
    """Under the sampling that needs less noise."""
    return least_multiplier((individuals, batch_size, _PAPER_STEPS), epsilon, delta)[0] / batch_size


def _one_batch_size(grid: BudgetGrid) -> Unavailable:
    return Unavailable(
        "This analysis needs one model and noise-batch ratio run at two batch sizes or more, and the law's "
        f"curves have them only at {grid.law.batch_size:,}. The sweep `batch-ablation` has such runs."
    )


def _possible(grid: BudgetGrid) -> pd.DataFrame:
    table = grid.table(grid.budgets(grid.epsilons))
    return (
        table[table["possible"]]
        .astype(dict.fromkeys([*_COUNTS, *_RANGES, "bands", "rank"], int))
        .reset_index(drop=True)
    )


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
    names = sorted(law.models, key=lambda name: law.models[name])
    shares = {names[-1]: 0.75, names[len(names) // 2]: 0.5, names[0]: 0.25}
    return {name: max(fewest, math.ceil(share * most)) for name, share in shares.items()}, flops


ANALYSES: dict[str, Callable[[BudgetGrid], pd.DataFrame]] = {
    analysis.__name__: analysis
    for analysis in (
        allocation, best_loss, saturation, tokens_per_param, baselines, doubling, membership, noiseless,
        batch_sizes, batch_effect, lengths, explorer,
    )
}  # fmt: skip


def analysis_named(name: str) -> Callable[[BudgetGrid], pd.DataFrame]:
    if found := ANALYSES.get(name.strip().lower().replace("-", "_")):
        return found
    raise InputError(f"Unknown analysis {name!r}.{suggestion(name, ANALYSES)} Known: {', '.join(ANALYSES)}.")
