"""The warnings that a user should read before running a plan."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from dp_sweeps.law.diagnostics import losses_by_batch_size
from dp_sweeps.law.law import Law
from dp_sweeps.planning.plan import Asked, Plan
from dp_sweeps.planning.request import Request
from dp_sweeps.planning.search import NEAR_OPTIMAL, option
from dp_sweeps.privacy.accountant import guarantee_warnings
from dp_sweeps.spec.errors import flag
from dp_sweeps.spec.numbers import show_count, show_list, show_power
from dp_sweeps.spec.run import Optimization, OptimizerSpec
from dp_sweeps.spec.shape import ModelSpec

_SMALL_BATCH = 4  # times below the sweep's
_AT_EDGE = 1.05
AXES = {
    "params": "model size",
    "steps": "number of steps",
    "noise_batch_ratio": "noise-batch ratio",
    "batch_size": "batch size",
    "layers": "depth",
}


@dataclass(frozen=True)
class Outline:
    """What the advice needs to know of a plan, whether its noise is certified or estimated."""

    model: str
    params: int
    shape: ModelSpec | None
    optimizer: OptimizerSpec
    bands: int
    batch_size: int
    steps: int
    noise_batch_ratio: float
    passes: float
    high: float | None
    saturating_compute: float | None
    budget: Asked

    @classmethod
    def of(cls, plan: Plan) -> Self:
        return cls(**{field.name: getattr(plan, field.name) for field in fields(cls)})


def advise(plan: Plan, law: Law, request: Request) -> list[str]:
    """Privacy first, then the budget, then how far the prediction can be trusted."""
    warnings = [
        *guarantee_warnings(plan, plan.individuals),
        *advise_on_budget(Outline.of(plan), law, request),
        *advise_on_law(plan, law),
    ]
    return list(dict.fromkeys(warnings))


def advise_on_budget(plan: Outline, law: Law, request: Request) -> list[str]:
    return [*_spending(plan, law, request), *_edges(plan, law, request)]


def advise_on_law(plan: Plan, law: Law) -> list[str]:
    """What holds at every budget."""
    return [*_missing(plan), *law.warnings]


def advise_on_length(best: Plan, plans: list[Plan], law: Law) -> Iterator[str]:
    """`plans` holds the best plan at each length."""
    if edge := {law.lengths[0]: "shortest", law.lengths[-1]: "longest"}.get(best.seq_len):
        yield f"The best length is the {edge} that was measured, so one beyond it may be better."
    close = [plan.seq_len for plan in plans if plan is not best and (plan.low or 0) <= (best.high or 0)]
    if close and not best.budget.solved_for:
        yield (
            f"The choice of length is a close call: the interval at {show_list(close)} tokens overlaps this "
            f"plan's. {flag('seq_len')} fixes the length."
        )
    unsure = [
        plan.seq_len
        for plan in plans
        if plan.seq_len < best.seq_len and _large_batch(plan, law.at(plan.seq_len))
    ]
    if unsure:
        yield (
            f"The best batch at {show_list(unsure)} tokens is far above the sweep's, where the law is less "
            "sure. The comparison may be unfair to shorter sequences; a sweep with a larger batch would tell."
        )


def _spending(plan: Outline, law: Law, request: Request) -> Iterator[str]:
    unit = "flops" if plan.budget.flops else "gpu_hours"
    if plan.saturating_compute and plan.saturating_compute < getattr(plan.budget, unit):
        yield (
            f"Compute has saturated: {option('compute', plan.saturating_compute, unit)} comes within "
            f"{NEAR_OPTIMAL - 1:.0%} of the best loss at any compute, for the models and steps considered"
            + (f" at {law.seq_len:,} tokens." if law.has_several_lengths else ".")
        )
    drawn = plan.passes * law.sequences_per_step
    if drawn > request.sequences_per_individual:
        yield (
            f"Each individual is reused: the run draws about {show_count(drawn)} sequences from each, and "
            f"{flag('sequences_per_individual')} says that each has {request.sequences_per_individual:g}. "
            "The law assumes fresh text each time, so the loss may be higher. The guarantee is not affected."
        )
    if plan.batch_size * _SMALL_BATCH < law.batch_size and not law.batch_sizes:
        yield (
            f"The batch of {plan.batch_size:,} is far below the sweep's {law.batch_size:,}. The law ignores "
            "the sampling noise of a small batch, so the loss may be higher. "
            f"{flag('min_batch_size')} sets a floor."
        )
    if warning := _large_batch(plan, law):
        yield warning
    if (made := law.provenance) and made.plateau and plan.high and plan.high >= made.plateau:
        yield (
            f"This model may learn no more than {made.frequencies}, which alone give a loss of "
            f"{made.plateau:.2f}."
        )


def _large_batch(plan: Plan | Outline, law: Law) -> str | None:
    if law.batch_sizes:
        return None
    size = law.size_of(plan.model, plan.params)
    return large_batch_warning(law, size, plan.batch_size, plan.noise_batch_ratio)


def _edges(plan: Outline, law: Law, request: Request) -> Iterator[str]:
    smallest, largest = law.params_range
    fewest, most = law.steps_range
    noisiest = law.noise_batch_ratio_range[1]
    most_bands = law.recipes[plan.optimizer][1]
    law = law.given(plan.batch_size, plan.bands, plan.optimizer, plan.shape.layers if plan.shape else None)
    point = law.size_of(plan.model, plan.params), plan.steps, plan.noise_batch_ratio
    edges = {
        "the largest model": plan.params >= largest and request.max_params is None and not law.per_model,
        "the smallest model": plan.params <= smallest and not law.per_model,
        f"the most steps ({most:,.0f}; {flag('max_steps')} extrapolates)": (
            most / _AT_EDGE <= plan.steps <= most
        ),
        f"the fewest steps ({fewest:,.0f})": plan.steps <= fewest * _AT_EDGE,
        f"the most noise ({show_power(noisiest)})": law.equivalent_ratio(*point) * _AT_EDGE >= noisiest,
        f"the most bands ({most_bands})": 1 < most_bands == plan.bands and not request.bands,
    }
    if reached := [edge for edge, is_reached in edges.items() if is_reached]:
        yield (
            f"The optimum lies at the edge of what was measured: {' and '.join(reached)}. "
            "A wider sweep may find a better plan."
        )
    if beyond := [AXES[name] for name, outside in law.extrapolated(*point).items() if outside]:
        yield f"The prediction extrapolates in {' and '.join(beyond)}."
    if law.learning_rate_at_edge(*point):
        yield "The best learning rate here lies at the edge of those tried, so a better one may lie beyond."


def _missing(plan: Plan) -> Iterator[str]:
    if unknown := plan.unknown("shape", "tokenizer", *Optimization.model_fields):
        yield (
            f"The law's curves did not record their {', '.join(unknown).replace('_', ' ')}, so the plan has "
            "none. The prediction holds only for a run that repeats those of the curves."
        )


_FAR = 4  # the factor beyond which two batch sizes, model sizes or noise-batch ratios are not alike
_DROWNED = 5  # The batch size stops mattering once the added noise has this many times the sampling's energy.


def large_batch_warning(law: Law, size: float, batch_size: int, ratio: float) -> str | None:
    """A warning if the batch is so far above the sweep's that the law may be wrong about it.

    If the sweep ran a similar setting at several batch sizes, that decides. Otherwise the larger noise does.
    A mean of B clipped gradients has sampling noise of squared norm up to 1/B. The added noise has σ̄²·M,
    where M counts only the trained parameters, since frozen ones get no noise.
    """
    if batch_size <= _FAR * law.batch_size:
        return None
    far = f"The batch of {batch_size:,} is far above the sweep's {law.batch_size:,}"
    model = next((name for name, own in law.sizes.items() if own == size), "")
    if measured := _measured(law, model, size, ratio):
        small, large, change = measured
        if abs(change) <= NEAR_OPTIMAL - 1:
            return None
        side = "lower" if change < 0 else "higher"
        return (
            f"{far}. At similar noise, a batch of {large:,} ended {abs(change):.1%} {side} than one of "
            f"{small:,}, so the loss may be {side} than predicted. `dp-sweeps validate` tests it."
        )
    shape = law.provenance.shapes.get(model) if law.provenance else None
    trained = shape.trained_params if shape else size
    if ratio**2 * trained * law.batch_size >= _DROWNED:
        return None
    return (
        f"{far}, whose own sampling noise still counted at so low a noise-batch ratio. The loss may be lower "
        "than predicted, and a larger batch still may be better. Sweep nearer this batch size to know."
    )


def _measured(law: Law, model: str, size: float, ratio: float) -> tuple[int, int, float] | None:
    """Two batch sizes of the nearest setting, the sweep's and one beside it, and the change in loss."""
    table = losses_by_batch_size(law).query("noise_batch_ratio > 0")
    table = table[~table["model"].isin(law.variants(model))]  # They have its size, but not its noise.
    settings = table[["params", "noise_batch_ratio"]].astype(float)
    distance = np.abs(np.log(settings / [size, ratio])).max(axis=1)
    if table.empty or distance.min() > np.log(_FAR):
        return None
    nearest = table.loc[distance.idxmin(), ["model", "noise_batch_ratio"]]
    same = (table[nearest.index] == nearest).all(axis=1)
    losses = table[same].set_index("batch_size")["loss"]
    if law.batch_size not in losses.index:
        return None
    large = losses.index[-1]
    small = law.batch_size if large > law.batch_size else losses.index[-2]
    if large < 2 * small:  # too close to tell
        return None
    return int(small), int(large), float(losses[large] / losses[small] - 1)
