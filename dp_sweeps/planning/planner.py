"""From a law and a request to a plan: rank by estimate, then certify the winner."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from dp_sweeps.law.evidence import Throughput
from dp_sweeps.law.law import Law
from dp_sweeps.planning.advice import advise, advise_on_length
from dp_sweeps.planning.candidates import Choice, Model, candidate_models, choices_of
from dp_sweeps.planning.plan import Alternative, Asked, AtLength, PaperRecipe, Plan, Swept
from dp_sweeps.planning.request import RESOURCES, Request, Resource
from dp_sweeps.planning.search import (
    PlanBudget,
    Ranking,
    SettingRanker,
    impossible,
    least,
    saturating_compute,
    unreachable,
    with_amount,
)
from dp_sweeps.planning.speed import Speed, speed_of
from dp_sweeps.privacy.accountant import Guarantee
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.numbers import show_list
from dp_sweeps.spec.run import SweepOptimization

_MAX_CERTIFIED = 4
_WORTHWHILE = 0.001  # the least share of the loss that doubling a budget must save
_MAX_EXTRAPOLATION = 16  # times the measured steps


@dataclass(frozen=True)
class _Winner:
    model: int
    choice: Choice
    mechanism: Mechanism
    guarantee: Guarantee
    loss: float


def best_plan(law: Law, request: Request, throughput: list[Throughput] | None = None) -> Plan:
    """Of each sequence length's plan, the one with the least loss or, for a target loss, the least budget."""
    if request.seq_len or not law.other_lengths:
        return make_plan(law.at(request.seq_len), request, throughput)
    plans = []
    reasons: dict[str, list[int]] = {}
    for length in law.lengths:
        try:
            plans.append(make_plan(law.at(length), request, throughput))
        except InputError as error:
            reasons.setdefault(str(error), []).append(length)
    refusals = [f"At {show_list(lengths)} tokens: {reason}" for reason, lengths in reasons.items()]
    if not plans:
        raise InputError("\n".join(refusals if len(refusals) > 1 else reasons))
    best = min(plans, key=lambda plan: (plan.needs or 0, plan.loss))
    lengths = tuple(AtLength(**plan.fields_of(AtLength)) for plan in plans)
    warnings = [*best.warnings, *advise_on_length(best, plans, law), *refusals]
    return best.model_copy(update={"lengths": lengths, "warnings": warnings})


def make_plan(law: Law, request: Request, throughput: list[Throughput] | None = None) -> Plan:
    """The plan at one length. `throughput`, from `bench`, replaces what the law's sweep measured."""
    models = _allowed_models(law, request)
    asks_time = bool(request.gpu_hours or request.device or throughput) or request.price is not None
    speed = speed_of(law, models, throughput, request.device, required=asks_time)
    choices = choices_of(law, request.optimizer, request.sampling, request.bands)
    ranker = SettingRanker(
        law,
        models,
        choices=list(dict.fromkeys(choices_of(law) + choices)),
        hours=speed.hours_per_example if speed and asks_time and not request.flops else None,
        max_steps=request.max_steps,
        min_batch_size=request.min_batch_size,
        memory=request.memory_bytes,
    )
    every, ranker = ranker, ranker.among(choices)
    compute = request.flops or request.gpu_hours
    budget = PlanBudget(request.epsilon or 1.0, request.delta, request.individuals or 1, compute or math.inf)
    if request.target_loss is None:
        winner = _certified_best(ranker, budget)
    else:
        budget, winner = _reach(ranker, budget, request.left_out[0], request.target_loss)
    plan = _describe(ranker, budget, winner, request, speed)
    plan = plan.model_copy(update=_against_the_paper(every, budget, winner))
    warnings = advise(plan, law, request)
    if speed and asks_time:
        warnings += speed.warnings(winner.model, plan.batch_size)
    return plan.model_copy(update={"warnings": warnings})


def _allowed_models(law: Law, request: Request) -> list[Model]:
    fewest, most = math.ceil(law.steps_range[0]), math.floor(_MAX_EXTRAPOLATION * law.steps_range[1])
    if request.max_steps and not fewest <= request.max_steps <= most:
        raise InputError(
            f"--max-steps must lie between {fewest:,}, the fewest that the law measured, "
            f"and {most:,}, which is {_MAX_EXTRAPOLATION} times the most."
        )
    models = candidate_models(law)
    if request.max_params and request.max_params < models[0].params:
        raise InputError(
            f"No plan fits this cap: the smallest model that the law measured is {models[0].name}. "
            f"The nearest possible is --max-params {models[0].params}."
        )
    return [model for model in models if model.params <= (request.max_params or math.inf)]


def _certified_best(ranker: SettingRanker, budget: PlanBudget) -> _Winner:
    """Certify the best by estimate. If other step counts are estimated to beat it, certify those too."""
    ranking = ranker.rank(budget)
    if not ranking.loss.size:
        raise impossible(ranker, budget)
    untried = np.ones(ranking.loss.size, bool)
    certified: list[_Winner] = []
    while len(certified) < _MAX_CERTIFIED and untried.any():
        place = ranking.best(untried)
        certified.append(_certify(ranker, budget, ranking, place))
        untried &= np.abs(np.log(ranking.steps / ranking.steps[place])) > math.log(1.5)
        untried &= ranking.loss * 1.001 < certified[-1].loss
    return min(certified, key=lambda winner: winner.loss)


def _certify(ranker: SettingRanker, budget: PlanBudget, ranking: Ranking, place: int) -> _Winner:
    batch_size, steps = int(ranking.batch_size[place]), int(ranking.steps[place])
    model, ranked = ranker.models[ranking.model[place]], ranker.choices[ranking.choice[place]]
    options: list[tuple[Choice, Mechanism, Guarantee]] = []
    for choice in ranker.choices:
        # Certifying is slow, so a sampling is left out where its estimate is well behind an earlier one.
        if choice._replace(sampling=ranked.sampling) == ranked:
            estimate = ranker.noise_multiplier(budget, batch_size, steps, choice)
            if all(estimate < 1.05 * mechanism.noise_multiplier for _, mechanism, _ in options):
                options.append((choice, *budget.calibrated(batch_size, steps, choice.sampling, choice.bands)))
    choice, mechanism, guarantee = min(options, key=lambda option: option[1].noise_multiplier)
    law = ranker.law.of_run(mechanism, choice.optimizer, model.shape)
    loss = law.loss(model.size, mechanism.steps, mechanism.noise_batch_ratio)
    return _Winner(int(ranking.model[place]), choice, mechanism, guarantee, float(loss))


def _reach(
    ranker: SettingRanker, budget: PlanBudget, resource: Resource, target: float
) -> tuple[PlanBudget, _Winner]:
    """The least of `resource` whose certified plan, and not just its estimate, reaches the target."""
    aim = target * (1 - 2e-4)
    for _ in range(5):
        if (amount := least(ranker, budget, resource, aim)) is None:
            break
        enough = with_amount(budget, resource, amount)
        winner = _certified_best(ranker, enough)
        if winner.loss <= target:
            return enough, winner
        aim = min(aim, ranker.least_loss(enough)) * (target / winner.loss) ** 1.5
    raise unreachable(ranker, budget, resource, target)


def _describe(
    ranker: SettingRanker, budget: PlanBudget, winner: _Winner, request: Request, speed: Speed | None
) -> Plan:
    model, mechanism = ranker.models[winner.model], winner.mechanism
    law = ranker.law.of_run(mechanism, winner.choice.optimizer, model.shape)
    point = model.size, mechanism.steps, mechanism.noise_batch_ratio
    low, high = law.interval(*point)
    examples = mechanism.batch_size * mechanism.steps
    hours = float(speed.hours_per_example[winner.model] * examples) if speed else None
    return Plan(
        **mechanism.model_dump(),
        **winner.guarantee.model_dump(),
        **_from_the_sweep(law, winner.choice),
        **_comparisons(ranker, budget, winner),
        model=model.name,
        params=model.params,
        shape=model.shape,
        learning_rate=float(f"{float(law.learning_rate(*point)):.3g}"),
        loss=winner.loss,
        low=float(low),
        high=float(high),
        extrapolated=[name for name, beyond in law.extrapolated(*point).items() if beyond],
        budget=_asked(request, budget, ranker.unit),
        flops=model.example_flops * mechanism.batch_size * mechanism.steps,
        gpu_hours=hours,
        device=speed.device if speed else None,
        assumed_share=speed.assumed_share if speed else None,
        cost=hours * request.price if hours is not None and request.price is not None else None,
        tokens_per_param=examples * law.sequences_per_step * law.seq_len / model.params,
        memory_bytes=model.state_bytes(winner.choice),
        warnings=[],
    )


def _asked(request: Request, budget: PlanBudget, unit: str) -> Asked:
    amounts = {unit if name == "compute" else name: amount for name, amount in asdict(budget).items()}
    solved_for = next((unit if name == "compute" else name for name in request.left_out), None)
    return Asked.model_validate(amounts | {"target_loss": request.target_loss, "solved_for": solved_for})


def _from_the_sweep(law: Law, choice: Choice) -> dict[str, Any]:
    """What a run must repeat for the law to hold."""
    known: dict[str, Any] = {
        "seq_len": law.seq_len,
        "clip_norm": law.clip_norm,
        "optimizer": choice.optimizer,
    }
    if (made := law.provenance) is None:
        return known | {"tokenizer": None, "schedule": None, "mask_rate": None, "measured_on": None}
    swept = Swept(**made.fields_of(Swept)) if made.text_hash else None
    known |= {"tokenizer": made.tokenizer, "swept": swept, "measured_on": made.measured_on}
    return made.fields_of(SweepOptimization) | known


def _comparisons(ranker: SettingRanker, budget: PlanBudget, winner: _Winner) -> dict[str, Any]:
    """The winner beside other settings and larger budgets. All of this is estimated."""
    ranking = ranker.rank(budget)
    chosen = {"params": ranker.models[winner.model].params, **winner.mechanism.model_dump()}
    ranges = ranking.near_optimal_ranges()
    doubled = {}
    for name in RESOURCES:  # the estimated gain is applied to the certified loss
        more = with_amount(budget, name, 2 * getattr(budget, name))
        doubled[name] = winner.loss * min(1.0, ranker.least_loss(more) / float(ranking.loss.min()))
    best = min(doubled, key=doubled.__getitem__)
    return {
        "settings_ranked": ranking.distinct,
        "near_optimal": {key: (min(a, chosen[key]), max(b, chosen[key])) for key, (a, b) in ranges.items()},
        "smallest_near_optimal": ranker.models[ranking.model[ranking.near_optimal].min()].name,
        "alternatives": [_alternative(ranker, ranking, winner, index) for index in np.unique(ranking.model)],
        "loss_if_doubled": doubled,
        "worth_doubling": best if doubled[best] < winner.loss * (1 - _WORTHWHILE) else None,
        "saturating_compute": saturating_compute(ranker, budget),
    }


def _against_the_paper(ranker: SettingRanker, budget: PlanBudget, winner: _Winner) -> dict[str, Any]:
    """The estimated best of the paper's recipe, if the law measured it and the budget allows it."""
    if winner.choice.is_the_papers:
        return {"gain": 0.0}
    if not (choices := [choice for choice in ranker.choices if choice.is_the_papers]):
        return {}
    paper = ranker.among(choices)
    if not (ranking := paper.rank(budget)).loss.size:
        return {}
    place = ranking.best()
    model, loss = paper.models[ranking.model[place]], float(ranking.loss[place])
    rival = PaperRecipe(
        model=model.name,
        params=model.params,
        batch_size=int(ranking.batch_size[place]),
        steps=int(ranking.steps[place]),
        loss=loss,
        matching_compute=least(paper, budget, "compute", winner.loss),
    )
    return {"gain": 1 - winner.loss / loss, "paper_recipe": rival}


def _alternative(ranker: SettingRanker, ranking: Ranking, winner: _Winner, index: int) -> Alternative:
    model, place = ranker.models[index], ranking.best(ranking.model == index)
    batch_size, steps, loss = ranking.batch_size[place], ranking.steps[place], ranking.loss[place]
    if index == winner.model:
        batch_size, steps, loss = winner.mechanism.batch_size, winner.mechanism.steps, winner.loss
    setting: dict[str, Any] = {"batch_size": int(batch_size), "steps": int(steps), "loss": float(loss)}
    return Alternative(model=model.name, params=model.params, measured=model.measured, **setting)
