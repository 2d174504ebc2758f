"""A plan with no law: the accounting, and rules of thumb for what a law would have measured.

`scripts/bench-rules.py` measures their regret. The constants for training from scratch follow the optima of
the shipped laws and of Table 2 in arXiv 2501.18914. Those for fine-tuning follow the law `pythia`.
"""

import math
from typing import NamedTuple

from dp_sweeps.law.law import Throughput
from dp_sweeps.planning.advice import reuse
from dp_sweeps.planning.candidates import Choice, Model, choices_with
from dp_sweeps.planning.plan import Asked, Plan
from dp_sweeps.planning.planner import asks_time, budget_of, build_plan
from dp_sweeps.planning.request import Request
from dp_sweeps.planning.search import PlanBudget, Setting
from dp_sweeps.planning.speed import speed_of
from dp_sweeps.privacy import limits
from dp_sweeps.privacy.accountant import guarantee_warnings
from dp_sweeps.privacy.bands import best_error_factor
from dp_sweeps.privacy.calibration import gaussian_multiplier
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.spec import InputError, flag
from dp_sweeps.spec.run import Optimization, OptimizerSpec, Schedule
from dp_sweeps.spec.shape import ModelSpec

_BANDS = (1, 2, 4, 8, 16, 32)
_MOST_NOISE = 4  # the noise multiplier past which a larger batch lowers σ/B by only a few percent
_FEWEST_STEPS = 10
_SHORT_RUN = 100  # steps
_USUAL_RANK = 8  # An adapter's learning rate is for this rank, and falls as the square root of the rank.
_MOST_TUNING_RATE = 1.4e-3  # More would move small pretrained models too far from their start.
_USUAL_SPREAD = 0.03  # Pythia's. SmolLM2's weights are six times as large.
_RATES = {"adamw": 3.5, "adam": 1.4}  # The learning rate is this, divided by parameters^0.4.


class _Kind(NamedTuple):
    title: str
    steps: float  # A run has this many steps, times the cube root of its examples.
    rate: float | None  # in a run of `_SHORT_RUN` steps; `None` where it follows the model's size


_SCRATCH = _Kind("training from scratch", 8, None)
_FULL = _Kind("fine-tuning", 3, None)
_ADAPTER = _Kind("an adapter", 3, 3e-3)
_HEAD = _Kind("a head alone", 3, 2e-2)


def plan_by_rule(
    shape: ModelSpec,
    tokenizer: str | None,
    request: Request,
    bench: list[Throughput] | None,
    sequences: int = 1,
) -> Plan:
    if request.target_loss is not None or request.max_params:
        options = f"{flag('target_loss')} and {flag('max_params')}"
        raise InputError(f"{options} need a law. Leave them out, or give a law.")
    model = Model.without_law(shape, sequences * Optimization().example_flops(shape))
    speed = speed_of(None, [model], bench, request.device, required=asks_time(request, bench))
    cost = speed.hours_per_example[model] if speed and request.gpu_hours else model.example_flops
    budget = budget_of(request)
    estimated, saturated = setting_by_rule(model, budget, cost, request)
    setting = estimated.certified(budget)
    optimizer = setting.choice.optimizer
    warnings = [
        *guarantee_warnings(setting.guarantee, budget.individuals),
        "This plan comes from rules of thumb, and predicts no loss. Its privacy guarantee is not affected. "
        "A sweep on public text would measure the best model, steps and learning rate.",
        *(speed.warnings(model) if speed else ()),
    ]
    if saturated:
        share = setting.batch_size * setting.steps * cost / budget.compute
        warnings.append(
            f"The plan spends only {100 * share:.2g}% of the compute: for this ε and "
            "these individuals, a larger batch would hardly lower the noise."
        )
    warnings += reuse(request, sequences * setting.mechanism.passes)
    return build_plan(
        setting,
        request,
        speed,
        example_tokens=sequences * shape.seq_len,
        sequences_per_step=sequences,
        budget=Asked.of(request),
        seq_len=shape.seq_len,
        tokenizer=tokenizer,
        learning_rate=learning_rate(shape, optimizer, setting.mechanism),
        schedule=schedule_for(shape, setting.steps),
        clip_norm=1.0,
        rules=_stated(shape, optimizer),
        measured_on=None,
        smallest_near_optimal=shape.name,
        warnings=warnings,
    )


def setting_by_rule(model: Model, budget: PlanBudget, cost: float, request: Request) -> tuple[Setting, bool]:
    """The setting, and whether it leaves compute unspent because more would not lower the noise.

    `cost` is that of one example, in the budget's unit.
    """
    assert model.shape
    factor = _kind_of(model.shape).steps
    least = request.min_batch_size
    if least > budget.individuals:
        raise InputError(f"A batch of {least:,} cannot be drawn from {budget.individuals:,} individuals.")
    fewest = min(_FEWEST_STEPS, request.max_steps or _FEWEST_STEPS)
    affordable = math.floor(budget.compute / cost)
    if affordable < fewest * least:
        unit = "flops" if request.flops else "gpu_hours"
        enough = limits.round_up(1.001 * fewest * least * cost, 3)
        raise InputError(
            f"No plan fits this budget: it does not pay for {fewest} steps of {model.name} with a batch of "
            f"{least:,}. The nearest possible is {flag(unit, enough)}.",
            field=unit,
        )
    # By the central limit theorem, a large noise multiplier is about σ₁·B·√T / N, where σ₁ is one release's.
    scale = _MOST_NOISE * budget.individuals / gaussian_multiplier(budget.epsilon, budget.delta)
    useful = max((scale * math.sqrt(factor)) ** (6 / 5), fewest * least)
    examples = min(affordable, useful)
    steps = max(round(factor * math.cbrt(examples)), fewest)
    steps = min(steps, math.floor(examples / least), request.max_steps or steps)
    batch_size = min(math.floor(examples / steps), budget.individuals // (request.bands or 1))
    if batch_size < least:
        message = f"{request.bands} bands leave too few individuals for a batch. Give fewer {flag('bands')}."
        raise InputError(message, field="bands")
    if batch_size == affordable // steps:  # Rounding a small batch down may leave compute for more steps.
        steps = min(affordable // batch_size, request.max_steps or affordable)

    def running_error(choice: Choice) -> float:
        multiplier = budget.estimated_multiplier(batch_size, steps, choice.sampling, choice.bands)
        return float(multiplier * best_error_factor(choice.bands, steps))

    optimizer = request.optimizer or OptimizerSpec.model_validate("adamw")
    offered = choices_with(optimizer, [request.bands] if request.bands else _BANDS, request.sampling)
    choices = [
        choice
        for choice in offered
        if batch_size * choice.bands <= budget.individuals
        and (request.bands or (choice.bands <= steps and model.fits(choice, request.memory_bytes)))
    ]
    saturated = useful < affordable or batch_size < math.floor(examples / steps)
    return Setting(model, min(choices, key=running_error), batch_size, steps), saturated


def schedule_for(shape: ModelSpec, steps: int) -> Schedule:
    return Schedule.for_run_of(steps).changed(decay_steps=steps if shape.pretrained else 2 * steps)


def learning_rate(shape: ModelSpec, optimizer: OptimizerSpec, mechanism: Mechanism) -> float:
    """Adam divides by each step's whole noise, which bands do not lower, so the rate rises with them."""
    kind = _kind_of(shape)
    shorter = math.sqrt(_SHORT_RUN / mechanism.steps)
    rate = _RATES[optimizer.name] * shape.params**-0.4
    if kind.rate:
        rate = kind.rate * shorter * math.sqrt(_USUAL_RANK / (shape.rank or _USUAL_RANK))
    elif shape.pretrained:
        rate = min(rate, math.inf if shape.labels else _MOST_TUNING_RATE) * min(shorter, 1)
    rate *= _by_spread(shape)
    # This is the squared norm of the added noise, divided by that of the sampling noise (at most 1/B).
    energy = mechanism.noise_batch_ratio**2 * shape.trained_params * mechanism.batch_size
    rate /= float(best_error_factor(mechanism.bands, mechanism.steps)) ** (energy / (1 + energy))
    return float(f"{rate:.3g}")


def _by_spread(shape: ModelSpec) -> float:
    """Adam's steps ignore the weights' size, so a language model with larger ones needs a higher rate."""
    spread = shape.pretrained.spread if shape.pretrained and not shape.labels else None
    return math.sqrt(min(spread / _USUAL_SPREAD, 10)) if spread else 1


def _kind_of(shape: ModelSpec) -> _Kind:
    if not (start := shape.pretrained):
        return _SCRATCH
    if start.lora:
        return _ADAPTER
    body = {"embeddings", *(f"blocks.{index}" for index in range(shape.layers))}
    return _HEAD if body <= set(start.frozen) else _FULL


def _stated(shape: ModelSpec, optimizer: OptimizerSpec) -> tuple[str, ...]:
    kind = _kind_of(shape)
    by_size = f"{_RATES[optimizer.name]:g} / parameters^0.4"
    rate = f"{kind.rate:g} × √({_SHORT_RUN} / steps)" if kind.rate else by_size
    if kind is _FULL:
        rate += "" if shape.labels else f" or at most {_MOST_TUNING_RATE:g},"
        rate += f" × √({_SHORT_RUN} / steps) past {_SHORT_RUN} steps"
    if kind is _ADAPTER:
        rate += f" × √({_USUAL_RANK} / rank)"
    if (factor := _by_spread(shape)) != 1:
        rate += f" × {factor:.2g} for the size of its weights"
    return (
        f"Steps: {kind.steps:g} × ∛examples, for {kind.title}. The batch takes the rest of the compute, "
        f"until one band's noise multiplier would be about {_MOST_NOISE}.",
        f"Bands and sampling: those with the least error in the noise's running sums, up to {_BANDS[-1]}.",
        f"Learning rate: {rate}, raised by up to the factor by which the bands lower that error.",
    )
