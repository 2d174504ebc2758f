"""A plan with no law: the accounting, and rules of thumb for what a law would have measured.

`scripts/bench-rules.py` measures their regret. The constants for training from scratch follow the optima of
the shipped laws and of Table 2 in arXiv 2501.18914. Those for fine-tuning follow two recipes that worked.
"""

import math
from typing import NamedTuple

from dp_sweeps.law.evidence import Throughput
from dp_sweeps.planning.candidates import Choice, Model
from dp_sweeps.planning.plan import Asked, Plan
from dp_sweeps.planning.request import Request
from dp_sweeps.planning.search import PlanBudget
from dp_sweeps.planning.speed import speed_of
from dp_sweeps.privacy import limits
from dp_sweeps.privacy.accountant import guarantee_warnings
from dp_sweeps.privacy.bands import best_error_factor
from dp_sweeps.privacy.calibration import event_multiplier, gaussian_multiplier
from dp_sweeps.privacy.mechanism import Mechanism, scheme_type
from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.numbers import show_count
from dp_sweeps.spec.run import PLANNED_SAMPLINGS, Optimization, OptimizerSpec, Sampling, Schedule
from dp_sweeps.spec.shape import ModelSpec

_BANDS = (1, 2, 4, 8, 16, 32)
_MOST_NOISE = 4  # the noise multiplier past which a larger batch lowers σ/B by only a few percent
_FEWEST_STEPS = 10
_SHORT_RUN = 100  # steps
_RATES = {"adamw": 3.5, "adam": 1.4}  # over parameters^0.4


class _Kind(NamedTuple):
    title: str
    steps: float  # times the cube root of the examples
    rate: float | None  # in a run of `_SHORT_RUN` steps; `None` where it follows the model's size


_SCRATCH = _Kind("training from scratch", 8, None)
_FULL = _Kind("fine-tuning", 3, None)
_ADAPTER = _Kind("an adapter", 3, 3e-3)
_HEAD = _Kind("a head alone", 3, 2e-2)


class Setting(NamedTuple):
    batch_size: int
    steps: int
    choice: Choice
    saturated: bool  # whether compute is left over, since it would not lower the noise


def plan_by_rule(
    shape: ModelSpec, tokenizer: str | None, request: Request, bench: list[Throughput] | None
) -> Plan:
    if request.target_loss is not None or request.max_params:
        raise InputError("--target-loss and --max-params need a law. Leave them out, or give a law.")
    assert request.epsilon
    assert request.individuals
    model = Model(shape.name, shape.params, shape, False, shape.params, _example_flops(shape), shape.layers)
    asks_time = bool(request.gpu_hours or request.device or bench) or request.price is not None
    speed = speed_of(None, [model], bench, request.device, required=asks_time)
    hours_each = float(speed.hours_per_example[0]) if speed else None
    cost = hours_each if request.gpu_hours and hours_each else model.example_flops
    compute = request.flops or request.gpu_hours or 0
    budget = PlanBudget(request.epsilon, request.delta, request.individuals, compute)
    batch_size, steps, choice, saturated = setting_by_rule(model, budget, cost, request)
    mechanism, guarantee = budget.calibrated(batch_size, steps, choice.sampling, choice.bands)
    examples, kind = batch_size * steps, _kind_of(shape)
    hours = hours_each and hours_each * examples
    warnings = [
        *guarantee_warnings(guarantee, request.individuals),
        "This plan comes from rules of thumb, and predicts no loss. Its guarantee is certified all the same. "
        "A sweep on public text would measure the best model, steps and learning rate.",
        *(speed.warnings(0, batch_size) if speed else ()),
    ]
    if saturated:
        warnings.append(
            f"The plan spends only {100 * examples * cost / compute:.2g}% of the compute: for this ε and "
            "these individuals, a larger batch would hardly lower the noise."
        )
    if (passes := mechanism.passes) > request.sequences_per_individual:
        warnings.append(
            f"Each individual is reused: the run draws about {show_count(passes)} sequences from each. "
            "The guarantee is not affected."
        )
    schedule = Schedule.for_run_of(steps)
    return Plan(
        **mechanism.model_dump(),
        **guarantee.model_dump(),
        model=shape.name,
        params=shape.params,
        shape=shape,
        seq_len=shape.seq_len,
        tokenizer=tokenizer,
        optimizer=choice.optimizer,
        learning_rate=learning_rate(shape, choice.optimizer, mechanism),
        schedule=schedule if shape.pretrained else schedule.model_copy(update={"decay_steps": 2 * steps}),
        clip_norm=1.0,
        rules=_stated(kind, choice.optimizer),
        measured_on=None,
        budget=Asked(**request.model_dump(include=set(Asked.model_fields)), solved_for=None),
        flops=model.example_flops * examples,
        gpu_hours=hours,
        device=speed.device if speed else None,
        assumed_share=speed.assumed_share if speed else None,
        cost=hours * request.price if hours is not None and request.price is not None else None,
        tokens_per_param=examples * shape.seq_len / shape.params,
        memory_bytes=model.state_bytes(choice),
        smallest_near_optimal=shape.name,
        warnings=warnings,
    )


def setting_by_rule(model: Model, budget: PlanBudget, cost: float, request: Request) -> Setting:
    """`cost` is that of one example, in the budget's unit."""
    assert model.shape
    factor, least = _kind_of(model.shape).steps, request.min_batch_size
    if least > budget.individuals:
        raise InputError(f"A batch of {least:,} cannot be drawn from {budget.individuals:,} individuals.")
    fewest = min(_FEWEST_STEPS, request.max_steps or _FEWEST_STEPS)
    if (affordable := math.floor(budget.compute / cost)) < fewest * least:
        flag = "--flops" if request.flops else "--gpu-hours"
        enough = limits.round_up(1.001 * fewest * least * cost, 3)
        raise InputError(
            f"No plan fits this budget: it does not pay for {fewest} steps of {model.name} with a batch of "
            f"{least:,}. The nearest possible is {flag} {enough:g}."
        )
    # By the central limit theorem, a large noise multiplier is about σ₁·B·√T / N, where σ₁ is one release's.
    scale = _MOST_NOISE * budget.individuals / gaussian_multiplier(budget.epsilon, budget.delta)
    useful = max((scale * math.sqrt(factor)) ** (6 / 5), fewest * least)
    examples = min(affordable, useful)
    steps = max(round(factor * math.cbrt(examples)), fewest)
    steps = min(steps, math.floor(examples / least), request.max_steps or steps)
    batch_size = min(math.floor(examples / steps), budget.individuals // (request.bands or 1))
    if batch_size < least:
        raise InputError(f"{request.bands} bands leave too few individuals for a batch. Give fewer --bands.")
    if batch_size == affordable // steps:  # Rounding a small batch down may leave compute for more steps.
        steps = min(affordable // batch_size, request.max_steps or affordable)

    def running_error(choice: Choice) -> float:
        rate, count = scheme_type(choice.sampling).releases(
            budget.individuals, batch_size, steps, choice.bands
        )
        multiplier = event_multiplier(rate, count, budget.epsilon, budget.delta)
        return float(multiplier * _error_factor(choice.bands, steps))

    choices = [
        choice
        for choice in _choices(request)
        if batch_size * choice.bands <= budget.individuals
        and (request.bands or (choice.bands <= steps and model.fits(choice, request.memory_bytes)))
    ]
    saturated = useful < affordable or batch_size < math.floor(examples / steps)
    return Setting(batch_size, steps, min(choices, key=running_error), saturated)


def learning_rate(shape: ModelSpec, optimizer: OptimizerSpec, mechanism: Mechanism) -> float:
    """Adam divides by each step's whole noise, which bands do not lower, so the rate rises with them."""
    kind, shorter = _kind_of(shape), math.sqrt(_SHORT_RUN / mechanism.steps)
    if kind.rate:
        rate = kind.rate * shorter
    else:
        rate = _RATES[optimizer.name] * shape.params**-0.4 * (min(shorter, 1) if shape.pretrained else 1)
    # The added noise's energy over that of sampling, which is at most 1/B.
    energy = mechanism.noise_batch_ratio**2 * shape.trained_params * mechanism.batch_size
    rate /= _error_factor(mechanism.bands, mechanism.steps) ** (energy / (1 + energy))
    return float(f"{rate:.3g}")


def _choices(request: Request) -> list[Choice]:
    optimizer, choices = request.optimizer or OptimizerSpec.model_validate("adamw"), []
    for bands in (request.bands,) if request.bands else _BANDS:
        fitting: tuple[Sampling, ...] = ("cyclic-poisson",)
        if bands == 1:  # Any sampler can run with one band.
            fitting = (request.sampling,) if request.sampling else PLANNED_SAMPLINGS
        choices += [Choice(optimizer, name, bands) for name in fitting if request.sampling in (None, name)]
    if not choices:
        raise InputError(
            f"{request.bands} bands need cyclic-poisson sampling. Leave out --sampling or --bands."
        )
    return choices


def _kind_of(shape: ModelSpec) -> _Kind:
    if not (start := shape.pretrained):
        return _SCRATCH
    if start.lora:
        return _ADAPTER
    body = {"embeddings", *(f"blocks.{index}" for index in range(shape.layers))}
    return _HEAD if body <= set(start.frozen) else _FULL


def _stated(kind: _Kind, optimizer: OptimizerSpec) -> tuple[str, ...]:
    by_size = f"{_RATES[optimizer.name]:g} / parameters^0.4"
    rate = f"{kind.rate:g} × √({_SHORT_RUN} / steps)" if kind.rate else by_size
    if kind is _FULL:
        rate += f" × √({_SHORT_RUN} / steps) past {_SHORT_RUN} steps"
    return (
        f"Steps: {kind.steps:g} × ∛examples, for {kind.title}. The batch takes the rest of the compute, "
        f"until one band's noise multiplier would be about {_MOST_NOISE}.",
        f"Bands and sampling: those with the least error in the noise's running sums, up to {_BANDS[-1]}.",
        f"Learning rate: {rate}, raised by up to the factor by which the bands lower that error.",
    )


def _example_flops(shape: ModelSpec) -> float:
    return Optimization().example_flops(shape)


def _error_factor(bands: int, steps: int) -> float:
    return 1.0 if bands == 1 else float(best_error_factor(bands, steps))
