"""What `auto` decides from the budget alone: the model, the compute, and whether a plan is hopeless.

Nothing here reads the text. docs/reference/auto.md gives the measurements behind the constants.
"""

import math

from dp_sweeps.commands.plan import PlanResult
from dp_sweeps.privacy import limits
from dp_sweeps.privacy.calibration import gaussian_multiplier
from dp_sweeps.spec import InputError, flag
from dp_sweeps.spec.shape import ModelSpec, training_flops

# The default models, with their parameters. They are under the Apache 2.0 licence.
_FAMILY = {
    "HuggingFaceTB/SmolLM2-135M": 135e6,
    "HuggingFaceTB/SmolLM2-360M": 362e6,
    "HuggingFaceTB/SmolLM2-1.7B": 1711e6,
}
DEFAULT_RANK = 8
_BYTES_PER_PARAM = 16  # of memory, which leaves room for activations and an export
_PARAMS_PER_SIGNAL = 1e5  # With fewer people, every model is poor, and a larger one is not worth its time.
_EXAMPLES_PER_SIGNAL = 10
_FEWEST_PROPOSED = 1000
_LEAST_SIGNAL = 30
_MOST_NOISE_FROM_SCRATCH = 2  # the noise's norm, over that of the largest possible sum of gradients
_LEAST_EXAMPLES = 100  # for pretrained weights
_LEAST_TOKENS_PER_PARAM = 20  # from scratch


def signal(individuals: int, epsilon: float, delta: float) -> float:
    """N over the noise of one Gaussian release. Budgets with the same ratio give about the same model."""
    return individuals / gaussian_multiplier(epsilon, delta)


def enough_examples(signal: float) -> float:
    """The examples past which more compute gains little, because the noise then limits the model."""
    return max(_EXAMPLES_PER_SIGNAL * signal, _FEWEST_PROPOSED)


def default_model(for_chats: bool, affordable_params: float = 0) -> str:
    """The largest model of the family within that many parameters, or else the smallest."""
    fitting = [name for name, params in _FAMILY.items() if params <= affordable_params]
    return (fitting[-1] if fitting else next(iter(_FAMILY))) + ("-Instruct" if for_chats else "")


def affordable_params(signal: float, flops: float, seq_len: int, memory_bytes: float) -> float:
    """A larger model is worth its cost only while the compute still pays for enough examples."""
    flops_per_param = enough_examples(signal) * training_flops(1, seq_len, frozen_params=1)
    return min(flops / flops_per_param, memory_bytes / _BYTES_PER_PARAM, _PARAMS_PER_SIGNAL * signal)


def refuse_hopeless(plan: PlanResult) -> None:
    """Refuse a plan that is drowned by its noise, or that sees too little of the data."""
    shape = ModelSpec.model_validate(plan["shape"])
    individuals = plan["individuals"]
    epsilon, delta = plan["budget"]["epsilon"], plan["delta"]
    otherwise = (
        "" if shape.pretrained else f" Or leave out {flag('models', spelled='--model')}, to fine-tune."
    )
    needed = _LEAST_SIGNAL if shape.pretrained else math.sqrt(shape.params) / _MOST_NOISE_FROM_SCRATCH
    if (found := signal(individuals, epsilon, delta)) < needed:
        enough = f"about {limits.round_up(1.02 * individuals * needed / found, 2):,.0f} individuals"
        higher = (limits.round_up(epsilon * 1.1**power, 2) for power in range(1, 200))
        for each in (each for each in higher if each <= limits.EPSILON[1]):
            if signal(individuals, 0.98 * each, delta) >= needed:
                enough += f", or {flag('epsilon', each)}"
                break
        raise InputError(
            f"With {individuals:,} individuals at ε = {epsilon:g}, the noise would drown what {shape.name} "
            f"could learn. No privacy was spent. Even a poor model needs {enough}.{otherwise}"
        )
    examples = plan["batch_size"] * plan["steps"]
    least = min(0.05 * individuals, _LEAST_TOKENS_PER_PARAM * shape.params / shape.seq_len)
    if shape.pretrained:
        least = min(0.01 * individuals, _LEAST_EXAMPLES)
    if examples < least:
        flops = limits.round_up(1.2 * plan["flops"] * least / examples, 2)
        raise InputError(
            f"This compute shows {shape.name} only {examples:,} examples, {examples / individuals:.2%} of "
            f"the individuals, which is too few to learn from, so nothing was trained. The least that could "
            f"work is {flag('flops', flops)}, for records of {shape.seq_len:,} tokens. Longer ones need "
            f"more, and a lower {flag('seq_len')} less. With no limit on the compute, `auto` proposes one."
            f"{otherwise}"
        )
