"""A plan's warnings: each reason to doubt its prediction, or to spend the budget otherwise."""

from collections.abc import Iterator

from dp_sweeps.law.law import Law
from dp_sweeps.law.rates import AT_EDGE
from dp_sweeps.planning import search
from dp_sweeps.planning.candidates import Model
from dp_sweeps.planning.plan import Plan
from dp_sweeps.planning.request import Request
from dp_sweeps.planning.search import PlanBudget, Setting, SettingRanker
from dp_sweeps.spec import flag, show_count, show_list, show_power
from dp_sweeps.spec.run import Optimization

_MOST_PASSES = 4
_FAR = 4  # the factor beyond which two batch sizes are not alike
_DROWNED = 5  # The batch size stops mattering once the added noise has this many times the sampling's energy.
_NEAR_EDGE = 1.05
AXES = {
    "params": "model size",
    "steps": "number of steps",
    "noise_batch_ratio": "noise-batch ratio",
    "batch_size": "batch size",
    "layers": "depth",
}


def advise_on_law(plan: Plan, law: Law) -> Iterator[str]:
    """What holds at every budget."""
    yield from law.warnings
    if unknown := plan.unknown("shape", "tokenizer", *Optimization.model_fields):
        yield (
            f"The law's curves did not record their {', '.join(unknown).replace('_', ' ')}, so the plan has "
            "none. The prediction holds only for a run that repeats those of the curves."
        )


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


def advise_on_budget(
    ranker: SettingRanker, request: Request, budget: PlanBudget, setting: Setting, ratio: float, high: float
) -> Iterator[str]:
    """`ratio` is the setting's noise-batch ratio, and `high` the upper end of its interval.

    The gravest warning comes first, since the report folds the others away.
    """
    law = ranker.law
    if (made := law.provenance) and made.plateau and high >= made.plateau:
        yield (
            f"This model may learn no more than {made.frequencies}, which alone give a loss of "
            f"{made.plateau:.2f}."
        )
    saturating = search.saturating_compute(ranker, budget.unlimited)
    if saturating and saturating < budget.compute:
        yield (
            f"Compute has saturated: {flag(ranker.unit, saturating)} comes within "
            "1% of the best loss at any compute, for the models and steps considered"
            + (f" at {law.seq_len:,} tokens." if law.has_several_lengths else ".")
        )
    yield from _edges(setting.own_law(law), request, setting, ratio)
    if not law.batch_sizes:
        yield from unmeasured_batch(law, setting.model, setting.batch_size, ratio)
    passes = setting.batch_size * setting.steps / budget.individuals
    yield from reuse(request, passes * law.sequences_per_step)


def reuse(request: Request, drawn: float) -> Iterator[str]:
    """`drawn` is how many sequences the run takes from each individual."""
    if drawn > request.sequences_per_individual:
        yield (
            f"Each individual is reused: the run draws about {show_count(drawn)} sequences from each, and "
            f"{flag('sequences_per_individual')} says that each has {request.sequences_per_individual:g}. "
            "The loss may be higher than fresh text would give. The guarantee is not affected."
        )


def overuse(passes: float) -> list[str]:
    """Of the run on public text that makes the most passes over it."""
    warning = (
        f"A run makes {passes:,.0f} passes over the data, so its training loss may be lower than fresh text "
        "would give. Compare it with eval_loss, or prepare more text."
    )
    return [warning] if passes > _MOST_PASSES else []


def unmeasured_batch(law: Law, model: Model, batch_size: int, ratio: float) -> Iterator[str]:
    """A law of one batch size may be wrong about a batch that is far from it.

    A mean of B clipped gradients has sampling noise of squared norm up to 1/B. The added noise has σ̄²·M,
    where M counts only the trained parameters, since frozen ones get no noise.
    """
    if batch_size * _FAR < law.batch_size:
        yield (
            f"The batch of {batch_size:,} is far below the sweep's {law.batch_size:,}. The law ignores "
            "the sampling noise of a small batch, so the loss may be higher. "
            f"{flag('min_batch_size')} sets a floor."
        )
    if batch_size > _FAR * law.batch_size and ratio**2 * model.trained * law.batch_size < _DROWNED:
        yield (
            f"The batch of {batch_size:,} is far above the sweep's {law.batch_size:,}, whose own sampling "
            "noise still counted at so low a noise-batch ratio. The loss may be lower than predicted, and a "
            "larger batch still may be better. Sweep nearer this batch size to know."
        )


def _edges(law: Law, request: Request, setting: Setting, ratio: float) -> Iterator[str]:
    smallest, largest = law.params_range
    fewest, most = law.steps_range
    noisiest = law.noise_batch_ratio_range[1]
    most_bands = law.recipes[setting.choice.optimizer][1]
    params = setting.model.params
    point = setting.model.size, setting.steps, ratio
    edges = {
        "the largest model": params >= largest and request.max_params is None and not law.per_model,
        "the smallest model": params <= smallest and not law.per_model,
        f"the most steps ({most:,.0f}; {flag('max_steps')} extrapolates)": (
            most / _NEAR_EDGE <= setting.steps <= most
        ),
        f"the fewest steps ({fewest:,.0f})": setting.steps <= fewest * _NEAR_EDGE,
        f"the most noise ({show_power(noisiest)})": law.equivalent_ratio(*point) * _NEAR_EDGE >= noisiest,
        f"the most bands ({most_bands})": 1 < most_bands == setting.choice.bands and not request.bands,
    }
    if reached := [edge for edge, is_reached in edges.items() if is_reached]:
        yield (
            f"The optimum lies at the edge of what was measured: {' and '.join(reached)}. "
            "A wider sweep may find a better plan."
        )
    if beyond := [AXES[name] for name, outside in law.extrapolated(*point).items() if outside]:
        yield f"The prediction extrapolates in {' and '.join(beyond)}."
    if law.learning_rate_at_edge(*point):
        yield AT_EDGE
