"""From what a user wrote, and perhaps a budget, to a whole sweep with its data and its models' shapes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from dp_sweeps.data.dataset import Dataset
from dp_sweeps.planning.search import PlanBudget
from dp_sweeps.privacy import limits
from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.settings import Positive, Settings, as_input_error
from dp_sweeps.spec.shape import BERT_SEQ_LEN, BERT_VOCAB_SIZE, ModelSpec, ResolvedWeights, WeightsRef
from dp_sweeps.spec.sweep import MAX_POINTS, PLURALS, Aim, SweepSpec
from dp_sweeps.store.files import locate
from dp_sweeps.sweep.design import designed, gaps, sizes_for

# These stand in for what a budget will choose, so that the rest of a spec is checked first.
_TO_BE_CHOSEN = {
    "models": ["1x16"],
    "noise_batch_ratios": [0],
    "learning_rates": [1],
    "batch_sizes": [1],
    "steps": MAX_POINTS,
}


class _Cost(Settings):
    cost: Positive | None  # of the sweep, as a multiple of the private run's


class ResolvedSweep(NamedTuple):
    spec: SweepSpec
    dataset: Dataset | None  # A dry run may have none.
    shapes: list[ModelSpec]
    aim: Aim | None
    warnings: list[str]


def resolve(
    settings: Mapping[str, Any], amounts: Mapping[str, Any], source: str, dry_run: bool
) -> ResolvedSweep:
    """`amounts` holds ε, δ, the individuals and the FLOPs of the private run, or `None` for each."""
    settings, amounts = dict(settings), {key: value for key, value in amounts.items() if value is not None}
    with as_input_error(source):
        if isinstance(adaptive := settings.get("adaptive"), dict):
            settings["adaptive"] = amounts = adaptive | amounts
        aim = Aim.model_validate(
            {key: amounts[key] for key in Aim.model_fields if amounts.get(key) is not None}
        )
        budget = _plan_budget(aim)
        cost = _Cost(cost=settings.pop("cost", None)).cost if budget else None
        unchosen = {"name": _name_for(budget)} | _TO_BE_CHOSEN if budget else {}
        spec = SweepSpec.model_validate(unchosen | settings)

    warnings: list[str] = []
    if dry_run and not locate(spec.data).exists():
        dataset, vocab_size, seq_len = None, BERT_VOCAB_SIZE, max(spec.seq_lens or [BERT_SEQ_LEN])
        warnings.append(
            f"There is no dataset at {spec.data}, so this assumes BERT's vocabulary and {seq_len} tokens."
        )
    else:
        dataset = Dataset.open(spec.data)
        vocab_size, seq_len = dataset.manifest.vocab_size, dataset.manifest.seq_len

    def find(weights: WeightsRef) -> ResolvedWeights:
        from dp_sweeps.training.weights import resolve_weights  # Only fine-tuning needs torch this early.

        return resolve_weights(weights, dataset, warnings)

    given = {PLURALS.get(key, key) for key in settings}
    if budget and "models" not in given:
        spec = spec.model_copy(
            update={"models": sizes_for(budget.compute, spec.variant, vocab_size, seq_len)}
        )
    spec = spec.with_weights(find)
    shapes = spec.shapes(vocab_size, seq_len, bool(dataset and dataset.manifest.ends))
    if budget:
        if not _TO_BE_CHOSEN.keys() - {"models"} <= given:
            train = dataset.manifest.train if dataset else None
            most_batch = spec.batch_members(train.sequences, train.individuals)[0] if train else float("inf")
            spec = designed(spec, given, shapes, budget, cost, most_batch)
        for gap in gaps(spec, shapes, budget):
            # An adaptive sweep's aim only says where to look hardest.
            if gap.leaves_no_plan and not (dry_run or spec.adaptive):
                raise InputError(gap.text)
            warnings.append(gap.text)
    return ResolvedSweep(spec, dataset, shapes, aim if budget else None, warnings)


def _plan_budget(aim: Aim) -> PlanBudget | None:
    if not (aim.epsilon and aim.individuals and aim.flops):
        return None
    limits.check_budget(aim.epsilon, aim.delta, aim.individuals)
    return PlanBudget(aim.epsilon, aim.delta, aim.individuals, aim.flops)


def _name_for(budget: PlanBudget) -> str:
    return f"epsilon{budget.epsilon:g}-n{budget.individuals}-{budget.compute:.3g}".replace("+", "")
