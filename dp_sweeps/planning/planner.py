"""From a law and a request to a plan: rank by estimate, then certify the winner."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from dp_sweeps.law.law import Law, Throughput
from dp_sweeps.law.numerics import Mask
from dp_sweeps.ledger.ledger import admits, budgets_in, runs_in
from dp_sweeps.ledger.store import Entry
from dp_sweeps.planning import search
from dp_sweeps.planning.advice import advise_on_budget, advise_on_law, advise_on_length
from dp_sweeps.planning.candidates import Model, candidate_models, choices_of
from dp_sweeps.planning.plan import Alternative, Asked, AtLength, PaperRecipe, Plan, Swept
from dp_sweeps.planning.request import RESOURCES, Request, Resource
from dp_sweeps.planning.search import CertifiedSetting, PlanBudget, Ranking, Setting, SettingRanker
from dp_sweeps.planning.speed import Speed, speed_of
from dp_sweeps.privacy.accountant import guarantee_warnings
from dp_sweeps.privacy.budget import odometer
from dp_sweeps.spec import InputError, flag
from dp_sweeps.spec.run import SweepOptimization

_WORTHWHILE = 0.001  # the least share of the loss that doubling a budget must save
_MAX_EXTRAPOLATION = 16  # times the measured steps
_MOST_DOUBLINGS = 5  # of the batch, to suit a ledger


def best_plan(law: Law, request: Request, throughput: list[Throughput] | None = None) -> Plan:
    """Plan at each of the law's sequence lengths, and choose the one with the least loss.

    For a target loss, choose the one that needs the least budget. Nothing else chooses a plan's length.
    """
    if request.seq_len or not law.has_several_lengths:
        return make_plan(law.at(request.seq_len), request, throughput)
    plans = []
    reasons = {}
    for length, at_length in law.by_length().items():
        try:
            plans.append(make_plan(at_length, request, throughput))
        except InputError as error:
            reasons[length] = [str(error)]
    refusals = law.said_of_lengths(reasons)
    if not plans:
        raise InputError("\n".join(refusals))
    best = min(plans, key=lambda plan: (plan.needs or 0, plan.loss))
    lengths = tuple(AtLength(**plan.fields_of(AtLength)) for plan in plans)
    warnings = [*best.warnings, *advise_on_length(best, plans, law), *refusals]
    return best.changed(lengths=lengths, warnings=warnings)


def make_plan(law: Law, request: Request, throughput: list[Throughput] | None = None) -> Plan:
    """The plan at one length. `throughput`, from `bench`, replaces what the law's sweep measured."""
    models = _allowed_models(law, request)
    timed = asks_time(request, throughput)
    speed = speed_of(law, models, throughput, request.device, required=timed)
    hours = None
    if speed and timed and not request.flops:
        hours = np.array([speed.hours_per_example[model] for model in models])
    choices = choices_of(law, request.optimizer, request.sampling, request.bands)
    unrestricted = SettingRanker(
        law,
        models,
        choices=list(dict.fromkeys(choices_of(law) + choices)),
        hours=hours,
        max_steps=request.max_steps,
        min_batch_size=request.min_batch_size,
        memory=request.memory_bytes,
    )
    ranker = unrestricted.among(choices)
    budget = budget_of(request)
    answer = {}
    if request.target_loss is not None:
        (resource,) = request.left_out
        budget = _reaching(ranker, budget, resource, request.target_loss)
        answer[ranker.option_of(resource)] = getattr(budget, resource)
    winner, ratio = _certified_best(ranker, budget)
    predicted = winner.predicted(law)
    loss = predicted["loss"]
    plan = build_plan(
        winner,
        request,
        speed,
        example_tokens=law.sequences_per_step * law.seq_len,
        budget=Asked.of(request, **answer),
        **predicted,
        **_from_the_sweep(law),
        **_comparisons(ranker, budget, winner, loss),
        **_against_the_paper(unrestricted, budget, winner, loss),
    )
    # The advice rests on the estimated noise, as the report's does, so that the two always agree.
    _, high = winner.own_law(law).interval(winner.model.size, winner.steps, ratio)
    warnings = [
        *guarantee_warnings(plan, plan.individuals),
        *advise_on_budget(ranker, request, budget, winner, ratio, float(high)),
        *advise_on_law(plan, law),
    ]
    if speed and timed:
        warnings += speed.warnings(winner.model)
    return plan.changed(warnings=warnings)


def asks_time(request: Request, throughput: list[Throughput] | None) -> bool:
    return bool(request.gpu_hours or request.device or throughput) or request.price is not None


def budget_of(request: Request) -> PlanBudget:
    """An amount that the request leaves out gets a placeholder, which the search for it replaces."""
    compute = request.flops or request.gpu_hours or math.inf
    return PlanBudget(request.epsilon or 1.0, request.delta, request.individuals or 1, compute)


def build_plan(
    setting: CertifiedSetting, request: Request, speed: Speed | None, example_tokens: int, **fields: Any
) -> Plan:
    """The plan of a setting, with its costs. `fields` are those that come from a law or a rule of thumb."""
    model = setting.model
    examples = setting.batch_size * setting.steps
    hours = speed.hours_per_example[model] * examples if speed else None
    own = {
        **setting.mechanism.model_dump(),
        **setting.guarantee.model_dump(),
        **setting.summary,
        "shape": model.shape,
        "optimizer": setting.choice.optimizer,
        "flops": model.example_flops * examples,
        "gpu_hours": hours,
        "device": speed.device if speed else None,
        "assumed_share": speed.assumed_share if speed else None,
        "cost": hours * request.price if hours is not None and request.price is not None else None,
        "tokens_per_param": examples * example_tokens / model.params,
        "memory_bytes": model.state_bytes(setting.choice),
    }
    return Plan.model_validate({"warnings": []} | fields | own)


def _allowed_models(law: Law, request: Request) -> list[Model]:
    fewest, most = math.ceil(law.steps_range[0]), math.floor(_MAX_EXTRAPOLATION * law.steps_range[1])
    if request.max_steps and not fewest <= request.max_steps <= most:
        raise InputError(
            f"{flag('max_steps')} must lie between {fewest:,}, the fewest that the law measured, "
            f"and {most:,}, which is {_MAX_EXTRAPOLATION} times the most.",
            field="max_steps",
        )
    models = candidate_models(law)
    if request.max_params and request.max_params < models[0].params:
        raise InputError(
            f"No plan fits this cap: the smallest model that the law measured is {models[0].name}. "
            f"The nearest possible is {flag('max_params', models[0].params)}.",
            field="max_params",
        )
    return [model for model in models if model.params <= (request.max_params or math.inf)]


def _certified_best(ranker: SettingRanker, budget: PlanBudget) -> tuple[CertifiedSetting, float]:
    """The best setting with certified noise, and the noise-batch ratio by which it was chosen."""
    ranking = ranker.rank(budget)
    if not ranking.loss.size:
        raise search.impossible(ranker, budget)
    setting, ratio = ranking.winner(budget)
    return setting.certified(budget), ratio


def _reaching(ranker: SettingRanker, budget: PlanBudget, resource: Resource, target: float) -> PlanBudget:
    """The least of `resource` whose certified plan, and not just its estimate, reaches the target."""
    aim = target * (1 - 2e-4)
    for _ in range(5):
        amount = search.least(ranker, budget, resource, aim)
        if amount is None:
            break
        enough = search.with_amount(budget, resource, amount)
        winner, _ = _certified_best(ranker, enough)
        loss = winner.predicted(ranker.law)["loss"]
        if loss <= target:
            return enough
        aim = min(aim, ranker.least_loss(enough)) * (target / loss) ** 1.5
    raise search.unreachable(ranker, budget, resource, target)


def _from_the_sweep(law: Law) -> dict[str, Any]:
    """What a run must repeat for the law to hold."""
    known = {"seq_len": law.seq_len, "clip_norm": law.clip_norm}
    sweep = law.provenance
    if sweep is None:
        return known | dict.fromkeys(["tokenizer", "schedule", "mask_rate", "measured_on"])
    swept = Swept(**sweep.fields_of(Swept)) if sweep.text_hash else None
    text = {"tokenizer": sweep.tokenizer, "measured_on": sweep.measured_on, "swept": swept}
    return sweep.fields_of(SweepOptimization) | known | text


def _comparisons(ranker: SettingRanker, budget: PlanBudget, winner: Setting, loss: float) -> dict[str, Any]:
    """The winner beside other settings and larger budgets. All of this is estimated."""
    ranking = ranker.rank(budget)
    chosen = winner.summary | {"loss": loss}
    alternatives = []
    for index in np.unique(ranking.model):
        model = ranker.models[index]
        summary = chosen if model == winner.model else _best_of(ranking, ranking.model == index)
        alternatives.append(Alternative(**summary, measured=model.params in ranker.law.models.values()))
    doubled = {}
    for name in RESOURCES:  # The estimated gain is applied to the certified loss.
        more = search.with_amount(budget, name, 2 * getattr(budget, name))
        doubled[name] = loss * min(1.0, ranker.least_loss(more) / float(ranking.loss.min()))
    best = min(doubled, key=doubled.__getitem__)
    ranges = ranking.near_optimal_ranges()
    return {
        "settings_ranked": len(set(zip(ranking.model, ranking.batch_size, ranking.steps, strict=True))),
        "near_optimal": {key: (min(a, chosen[key]), max(b, chosen[key])) for key, (a, b) in ranges.items()},
        "smallest_near_optimal": ranker.models[ranking.model[ranking.near_optimal].min()].name,
        "alternatives": alternatives,
        "loss_if_doubled": doubled,
        "worth_doubling": best if doubled[best] < loss * (1 - _WORTHWHILE) else None,
        "saturating_compute": search.saturating_compute(ranker, budget.unlimited),
    }


def _against_the_paper(
    ranker: SettingRanker, budget: PlanBudget, winner: Setting, loss: float
) -> dict[str, Any]:
    """The estimated best of the paper's recipe, if the law measured it and the budget allows it."""
    if winner.choice.is_the_papers:
        return {"gain": 0.0}
    choices = [choice for choice in ranker.choices if choice.is_the_papers]
    paper = ranker.among(choices)
    if not choices or math.isinf(paper.least_loss(budget)):
        return {}
    matching = search.least(paper, budget, "compute", loss)
    rival = PaperRecipe(**_best_of(paper.rank(budget)), matching_compute=matching)
    return {"gain": 1 - loss / rival.loss, "paper_recipe": rival}


def _best_of(ranking: Ranking, among: Mask | None = None) -> dict[str, Any]:
    place = ranking.best(among)
    return ranking.setting(place).summary | {"loss": float(ranking.loss[place])}


def suited(plan_for: Callable[[Request], Plan], request: Request, history: Sequence[Entry]) -> Plan:
    """The best plan if it suits the data's ledger, or else the first that does as the batch is made larger.

    A ledger adds up runs by their Rényi divergence, at an order that its first run fixed. For a run with
    little noise, that can be far above its own ε. A larger batch needs more noise for the same ε, and so
    costs less in the ledger.
    """
    best = plan_for(request)
    if _suits(best, history):
        return best
    for plan, change in _cheaper_plans(plan_for, request, best):
        if _suits(plan, history):
            note = f"{change}, so that the run costs less in this data's ledger."
            return plan.changed(warnings=[*plan.warnings, note])
    return best


def _cheaper_plans(plan_for: Callable, request: Request, plan: Plan) -> Iterator[tuple[Plan, str]]:
    with suppress(InputError):
        for _ in range(_MOST_DOUBLINGS):
            plan = plan_for(request.changed(min_batch_size=2 * plan.batch_size))
            yield plan, "The batch was made larger"
    # Fixed batches have no sampling, whose benefit is what a high Rényi order loses.
    if request.sampling is None and request.bands is None:
        with suppress(InputError):
            yield plan_for(request.changed(sampling="deterministic")), "It takes fixed batches"


def _suits(plan: Plan, history: Sequence[Entry]) -> bool:
    """A lifetime budget must admit the plan. Without one, it must add no more than its own ε to the total."""
    earlier = runs_in(history)
    if budgets_in(history) or not earlier:
        return admits(history, plan.mechanism)
    mechanisms = [run.mechanism for run in earlier]
    before = odometer(mechanisms, earlier[0].delta, plan.delta)
    after = odometer([*mechanisms, plan.mechanism], earlier[0].delta, plan.delta)
    return after.epsilon <= before.epsilon + plan.epsilon
