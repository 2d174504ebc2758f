"""From a plan or an explicit spec, and the data at hand, to the exact run to make."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from dp_sweeps.data.dataset import Manifest
from dp_sweeps.learners import learner_named
from dp_sweeps.learners.learner import FindWeights, Learner
from dp_sweeps.learners.transformer import TransformerLearner
from dp_sweeps.planning.plan import Plan, read_plan
from dp_sweeps.privacy.accountant import certify
from dp_sweeps.privacy.calibration import calibrate
from dp_sweeps.privacy.mechanism import Mechanism, truncation_warnings
from dp_sweeps.spec.errors import InputError, flag, setting
from dp_sweeps.spec.files import overridden, read_yaml
from dp_sweeps.spec.run import PAPER_OPTIMIZER, Optimization, PrivateSpec, SamplerSettings, TrainSpec
from dp_sweeps.spec.settings import as_input_error
from dp_sweeps.spec.shape import ModelSpec, ResolvedWeights, WeightsRef
from dp_sweeps.store.files import Location

# The settings that a plan lacks if its curves did not give them, and what the paper's runs used.
_ASKED_FOR: dict[str, dict[str, Any]] = {
    "variant": {"model": "BertTiny", "variant": "bert"},
    "schedule": {"schedule.warmup_steps": 1000, "schedule.decay_steps": 128000},
}


@dataclass(frozen=True)
class ResolvedTraining:
    spec: PrivateSpec
    plan: Plan | None
    learner: Learner
    mechanism: Mechanism
    warnings: list[str]


def resolve_training(
    source: Location | Plan,
    overrides: Mapping[str, Any],
    manifest: Manifest,
    find: Callable[[WeightsRef, list[str]], ResolvedWeights],
) -> ResolvedTraining:
    """`find` reads pretrained weights, and may add to the warnings."""
    plan, settings = (source, _settings(source)) if isinstance(source, Plan) else _read(source)
    settings = overridden(settings, overrides)
    if plan:
        _require_what_the_plan_lacks(settings)
    kind = TransformerLearner if plan else learner_named(settings.get("learner"))
    with as_input_error("The plan" if source is plan else str(source)):
        spec = kind.spec_type.model_validate(settings)
    if spec.learner not in (None, kind.name):
        raise InputError(f"A plan is for a transformer. To train {spec.learner!r}, write a training spec.")
    warnings: list[str] = []

    def find_weights(start: WeightsRef) -> ResolvedWeights:
        return find(start, warnings)

    if plan and isinstance(spec, TrainSpec):
        learner: Learner = _planned(plan, spec, manifest, find_weights, warnings)
    else:
        learner = kind.of(spec, manifest, find_weights)
    mechanism = _mechanism(spec, plan, manifest.train.individuals, warnings)
    warnings += truncation_warnings(mechanism, spec.delta)
    return ResolvedTraining(spec, plan, learner, mechanism, warnings)


def _require_what_the_plan_lacks(settings: Mapping[str, Any]) -> None:
    given = {*settings, *(["variant"] if isinstance(settings.get("model"), dict) else [])}
    if missing := [key for key in _ASKED_FOR if key not in given]:
        example = " ".join(setting(*pair) for key in missing for pair in _ASKED_FOR[key].items())
        raise InputError(
            f"The plan's law came from curves that do not give their {' or '.join(missing)}. Say what those "
            f"runs used, as in: {example}"
        )


def _planned(
    plan: Plan, spec: TrainSpec, manifest: Manifest, find: FindWeights, warnings: list[str]
) -> TransformerLearner:
    """The plan's transformer, if the data and any pretrained weights are what the plan was made for."""

    def find_unchanged(start: WeightsRef) -> ResolvedWeights:
        found = find(start)
        # A classifier leaves out other weights than a language model does. `other_measure` refuses that pair.
        if plan.shape and bool(plan.shape.labels) == bool(found.shape.labels):
            planned = plan.shape.pretrained
            if planned and planned.start == start:
                planned.check_is(found.shape.pretrained.sha256 if found.shape.pretrained else None)
        return found

    warnings += _check_text(plan, manifest)
    if spec.seq_len not in (None, plan.seq_len):
        raise InputError(
            f"The plan is for {plan.seq_len} tokens. Plan again with {flag('seq_len', spec.seq_len)}."
        )
    learner = TransformerLearner.of(
        spec.model_copy(update={"seq_len": plan.seq_len}), manifest, find_unchanged
    )
    if reason := other_measure(plan, learner.shape, manifest):
        warnings.append(f"{reason}. No loss is predicted, and a sweep on data like this may choose better.")
    return learner


def _read(path: Location) -> tuple[Plan | None, dict[str, Any]]:
    if not path.is_file():
        raise InputError(
            f"There is no plan or training spec at {path}. Make one with `dp-sweeps plan --out`."
        )
    with path.open("rb") as file:
        is_ours = b'"dp-sweeps/' in file.read(1_000_000)  # a law by mistake, too, is then named as such
    plan = read_plan(path) if is_ours else None
    return plan, _settings(plan) if plan else read_yaml(path, "training spec")


def _settings(plan: Plan) -> dict[str, Any]:
    same = {*Optimization.model_fields, *SamplerSettings.model_fields}
    same |= {"model", "delta", "batch_size", "steps", "learning_rate"}
    if plan.optimizer == PAPER_OPTIMIZER:  # Then `optimizer.name=adamw` brings AdamW's own settings.
        same.remove("optimizer")
    shape: dict[str, Any] = {}
    if plan.shape and plan.shape.pretrained:
        shape = {"model": plan.shape.pretrained.start.model_dump()}
    elif plan.shape:
        shape = {"model": plan.shape.name, "variant": plan.shape.variant, "tied": plan.shape.tied}
    return plan.model_dump(include=same) | shape | {"epsilon": plan.budget.epsilon}


def _check_text(plan: Plan, manifest: Manifest) -> list[str]:
    vocab_size = plan.shape.vocab_size if plan.shape else manifest.vocab_size
    if plan.loss is None:  # It has no law. Pretrained weights are checked against the tokenizer itself.
        tuned = plan.shape and plan.shape.pretrained
        if plan.seq_len > manifest.seq_len or not (tuned or vocab_size == manifest.vocab_size):
            raise InputError(
                f"The plan is for {plan.seq_len} tokens from a vocabulary of {vocab_size:,}, and the data "
                f"has {manifest.seq_len} from {manifest.vocab_size:,}. Plan again with it as {flag('data')}."
            )
        return []
    if plan.seq_len > manifest.seq_len or vocab_size != manifest.vocab_size:
        raise InputError(
            f"The plan is for {plan.seq_len} tokens from a vocabulary of {vocab_size:,}, and the data has "
            f"{manifest.seq_len} from {manifest.vocab_size:,}. Prepare it again with "
            f"{flag('seq_len', plan.seq_len)}, and with the dataset that you swept on as {flag('tokenizer')}."
        )
    if plan.tokenizer not in (None, manifest.tokenizer):
        return [f"The law is for the tokenizer {plan.tokenizer}, and this data has {manifest.tokenizer}."]
    return []


def other_measure(plan: Plan, shape: ModelSpec, manifest: Manifest) -> str | None:
    """Why the plan's loss is not this run's, if so. A plan for another task altogether is refused."""
    if plan.shape and bool(plan.shape.labels) != bool(shape.labels):
        planned, trained = (
            "a classifier" if each.labels else "a language model" for each in (plan.shape, shape)
        )
        remedy = f"Plan again with this dataset as {flag('data')}"
        if plan.loss is not None:
            remedy = "Sweep on public data of that kind and plan again"
        raise InputError(
            f"The plan is for {planned}, and on this data, which is {manifest.form}, it would train "
            f"{trained}. {remedy}, or write a training spec."
        )
    if plan.loss is None:
        return None
    if plan.measured_on not in (None, manifest.form):
        return f"The law was measured on {plan.measured_on}, and this data is {manifest.form}"
    if plan.shape and plan.shape.labels != shape.labels:
        return "The law was measured on other labels than this data's"
    if plan.shape and plan.shape.ends != shape.ends:
        old, new = ("The law's dataset", "this one") if shape.ends else ("This dataset", "the law's")
        return (
            f"{old} is of version 1, on which a decoder's loss leaves out where records end, and {new} is not"
        )
    return None


def _mechanism(spec: PrivateSpec, plan: Plan | None, individuals: int, warnings: list[str]) -> Mechanism:
    """The plan's mechanism, if it is for this data and meets the target. Otherwise the least noise that does.

    Coefficients are optimised for the run that is made, whatever the plan holds.
    """
    if spec.delta >= 1 / individuals:
        raise InputError(
            f"δ = {spec.delta:g} is not below 1/N = {1 / individuals:.3g}, so it would allow publishing "
            f"someone's text. Choose δ = {0.1 / individuals:.1g} or less, with {setting('delta')}"
        )
    sizes = {"individuals": individuals, "batch_size": spec.batch_size or individuals, "steps": spec.steps}
    with as_input_error("Cannot train on this data"):
        multiplier = plan.noise_multiplier if plan else 0
        sampler = spec.fields_of(SamplerSettings)
        asked = Mechanism.with_defaults(spec.delta, **sizes, **sampler, noise_multiplier=multiplier)
    if plan is None:
        return calibrate(asked, spec.epsilon, spec.delta)[0]
    same_target = (spec.epsilon, spec.delta) == (plan.budget.epsilon, plan.delta)
    if individuals != plan.individuals:
        reason = f"The data has {individuals:,} individuals, and the plan was for {plan.individuals:,}"
    elif asked.identity != plan.mechanism.identity or not same_target:
        reason = "The settings differ from the plan's"
    elif certify(asked, spec.delta).epsilon > spec.epsilon:
        reason = "The plan's noise is too little for its own ε"
    else:
        return asked
    mechanism, _ = calibrate(asked, spec.epsilon, spec.delta)
    warnings.append(
        f"{reason}. The noise multiplier was recalibrated from {plan.noise_multiplier:g} to "
        f"{mechanism.noise_multiplier:g}, for ε = {spec.epsilon:g}. A new plan may choose better."
    )
    return mechanism
