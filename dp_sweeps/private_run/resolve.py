"""The first stage of a private run: which run these settings and this data stand for. It spends nothing.

It also finds what the run's progress is compared with: the plan's law, and public text. Where one of those is
unavailable, the reason goes into the run's warnings.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from dp_sweeps.data.dataset import Dataset, Manifest
from dp_sweeps.data.sketch import share_text, sketch_of
from dp_sweeps.law.law import Law
from dp_sweeps.learners import learner_named
from dp_sweeps.learners.learner import FindWeights, Learner
from dp_sweeps.learners.transformer import TransformerLearner
from dp_sweeps.ledger.ledger import Ledger
from dp_sweeps.ledger.overlap import refuse_as_public
from dp_sweeps.ledger.pointer import TextLedger, ledger_of
from dp_sweeps.planning.plan import Plan, read_plan
from dp_sweeps.privacy.accountant import certify
from dp_sweeps.privacy.calibration import calibrate
from dp_sweeps.privacy.counts import with_counts
from dp_sweeps.privacy.mechanism import Mechanism, truncation_warnings
from dp_sweeps.privacy.score import held_out_count
from dp_sweeps.private_run.record import PrivateRun
from dp_sweeps.spec import InputError, RunError, as_input_error, flag, setting
from dp_sweeps.spec.files import overridden, read_yaml
from dp_sweeps.spec.run import PAPER_OPTIMIZER, Declarations, PrivateSpec, Recipe, SamplerSettings, TrainSpec
from dp_sweeps.spec.shape import ModelSpec, ResolvedWeights, WeightsRef
from dp_sweeps.store.files import Location, StrPath
from dp_sweeps.store.workspace import Workspace
from dp_sweeps.tracking.registry import read_law
from dp_sweeps.training.weights import resolve_weights

# The settings that a plan lacks if its curves did not give them, and what the paper's runs used.
_ASKED_FOR: dict[str, dict[str, Any]] = {
    "variant": {"model": "BertTiny", "variant": "bert"},
    "schedule": {"schedule.warmup_steps": 1000, "schedule.decay_steps": 128000},
}


@dataclass(frozen=True)
class ResolvedTraining:
    """What a plan or a training spec asks for on the data at hand."""

    spec: PrivateSpec
    plan: Plan | None
    learner: Learner
    mechanism: Mechanism
    warnings: list[str]


@dataclass(frozen=True)
class Resolved:
    """A new, unfinished or finished run, with all that the later stages need."""

    run: PrivateRun
    request: ResolvedTraining
    dataset: Dataset
    workspace: Workspace
    ledger: TextLedger
    earlier_runs: list[str]  # on this data, as the ledger had them before the run was looked for
    epsilon: float  # of this run alone, with the noisy counts that chose its settings
    law: Law | None
    predict: Callable[[int], float | None]  # the law's loss after so many updates
    eval_data: Location | None
    warnings: list[str]

    @property
    def is_reserved(self) -> bool:
        return self.run.name in self.earlier_runs


def resolve(
    plan: Location | Plan,
    dataset: Dataset,
    overrides: Mapping[str, Any],
    workspace: Workspace,
    eval_data: StrPath | None,
    declared: Declarations,
    again: bool,
) -> Resolved:
    manifest = dataset.manifest
    if manifest.public:
        raise InputError(
            f"{dataset.path} was prepared as public. `train` is for text prepared with "
            f"{flag('public', False)}; to try a plan on public text, use `dp-sweeps validate`."
        )
    request = resolve_training(
        plan, overrides, manifest, lambda ref, said: resolve_weights(ref, dataset, said, check=False)
    )
    warnings = list(request.warnings)
    ledger = ledger_of(workspace, dataset.path)
    if ledger.workspace != workspace:
        warnings.append(f"This dataset's ledger is in {ledger.folder}, and the run is charged there.")
    earlier_runs = ledger.runs()
    run = _earlier_run(workspace, ledger, manifest, request, again)
    if run is None:
        held_out = held_out_count(request.mechanism) if request.spec.score else 0
        asked = {"learner": request.learner, "mechanism": request.mechanism, "delta": request.spec.delta}
        run = PrivateRun.new(manifest, **asked, held_out=held_out)
    run = run.changed(declared=run.declared | manifest.declared | declared)
    law = law_of(request, workspace, warnings)
    counts = ledger.counts_for(run.name)
    return Resolved(
        run=run,
        request=request,
        dataset=dataset,
        workspace=workspace,
        ledger=ledger,
        earlier_runs=earlier_runs,
        epsilon=with_counts(certify(request.mechanism, request.spec.delta).epsilon, counts),
        law=law,
        predict=prediction(law, request, manifest, warnings),
        eval_data=public_text(eval_data, law, dataset, run, workspace, warnings),
        warnings=warnings,
    )


def _earlier_run(
    workspace: Workspace, ledger: Ledger, manifest: Manifest, request: ResolvedTraining, again: bool
) -> PrivateRun | None:
    """An unfinished run of these settings on this data; else, unless `again`, the last finished one."""
    order = {name: place for place, name in enumerate(ledger.run_names())}  # A copy has other file times.
    names = sorted(workspace.private_names(), key=lambda name: order.get(name, -1))
    runs = [PrivateRun.read(workspace, name) for name in names]

    def matches(run: PrivateRun) -> bool:
        # `identity` leaves out the noise's coefficients, since an earlier run keeps its own.
        same_cost = run.mechanism.identity == request.mechanism.identity and run.delta == request.spec.delta
        # A record that was never reserved, and has released nothing, is only what a killed start left behind.
        has_begun = run.name in order or bool(run.points) or run.exported is not None
        same_learner = run.learner == request.learner.as_in(run.learner, manifest)
        return same_cost and has_begun and same_learner and run.is_on(manifest)

    same = [run for run in runs if matches(run)]
    unfinished = [run for run in same if run.exported is None]
    candidates = unfinished if unfinished or again else same
    if not candidates:
        return None
    # An equal learner may give a new address for the same starting weights.
    return candidates[-1].changed(learner=request.learner.as_in(candidates[-1].learner, manifest))


def law_of(request: ResolvedTraining, workspace: Workspace, warnings: list[str]) -> Law | None:
    """The law that the plan came from, if its address still holds it."""
    plan = request.plan
    if plan is None or plan.law is None or plan.loss is None:
        return None
    try:
        law = read_law(workspace.relocated(plan.law), workspace.root).at(plan.seq_len)
    except ConnectionError:
        raise
    except (InputError, RunError, OSError) as error:
        warnings.append(f"The plan's law cannot be read. {error}")
        return None
    point = law.size_of(plan.model, plan.params), plan.steps, plan.noise_batch_ratio
    gone = law.per_model and law.models.get(plan.model) != plan.params
    with suppress(InputError):  # It may no longer know the plan's bands or optimizer.
        loss = law.of_run(plan.mechanism, plan.optimizer, plan.shape).loss(*point)
        if not gone and abs(loss / plan.loss - 1) <= 1e-6:
            return law
    warnings.append(f"The law at {plan.law} has changed since the plan was made.")
    return None


def prediction(
    law: Law | None, request: ResolvedTraining, manifest: Manifest, warnings: list[str]
) -> Callable[[int], float | None]:
    """The expected loss on public text after so many updates, where the law supports one."""
    plan = request.plan
    recipe = request.learner
    if plan is None or plan.loss is None or not isinstance(recipe, Recipe):
        return lambda _: None
    if other_measure(plan, recipe.shape, manifest):
        return lambda _: None
    params = recipe.shape.params
    ratio = request.mechanism.noise_batch_ratio
    used = set(Recipe.model_fields) - ({"mask_rate"} if recipe.shape.causal else set())
    differs = any(getattr(plan, name) not in (None, getattr(recipe, name)) for name in used)
    if differs or abs(params / plan.params - 1) > 0.05 or request.mechanism.bands != plan.bands:
        warnings.append("The model, optimizer or bands differ from the plan's, so no loss is predicted.")
        return lambda _: None
    if law is None:
        return lambda updates: plan.loss if (updates, ratio) == (plan.steps, plan.noise_batch_ratio) else None
    law = law.of_run(request.mechanism, plan.optimizer, recipe.shape)
    size = law.size_of(plan.model, params)
    if law.extrapolated(size, plan.steps, ratio)["noise_batch_ratio"]:
        warnings.append("This run has more noise than the law was measured at, so no loss is predicted.")
        return lambda _: None
    first = law.steps_range[0]
    last = max(law.steps_range[1], plan.steps)
    return cache(lambda updates: float(law.loss(size, updates, ratio)) if first <= updates <= last else None)


def public_text(
    given: StrPath | None,
    law: Law | None,
    dataset: Dataset,
    run: PrivateRun,
    workspace: Workspace,
    warnings: list[str],
) -> Location | None:
    """The dataset to measure progress on: the given one, or else the one that the law was measured on."""
    manifest = dataset.manifest
    swept_on = law.provenance.data if law and law.provenance else None
    address = given or swept_on
    try:
        if address is None:
            if run.held_out:  # The score says how good the model is.
                return None
            raise InputError(f"Give a public dataset as {flag('eval_data')}.")
        public = Dataset.open(address)
        remedy = "Progress is measured on public text only."
        if not public.manifest.public:
            raise InputError(f"{address} holds sensitive text. {remedy}")
        if share_text(public, dataset):  # No declaration excuses this, since a run can do without that text.
            raise InputError(f"{address} shares text with the data to train on. {remedy}")
        refuse_as_public(sketch_of(public), workspace, str(address), remedy, run.declared.other_people)
        if public.manifest.tokenizer_fingerprint != manifest.tokenizer_fingerprint:
            raise InputError(f"{address} has another tokenizer than the data to train on.")
        if public.manifest.kind != manifest.kind:
            raise InputError(
                f"{address} is {public.manifest.form}, and the data to train on is {manifest.form}."
            )
        run.learner.check_public(public)
    except (InputError, OSError) as error:  # the law may name a bucket that only its maker can read
        if given or isinstance(error, ConnectionError):
            raise
        warnings.append(f"No loss will be shown. {error}")
        return None
    return public.path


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
    spec = kind.spec_type.checked(settings, "The plan" if source is plan else str(source))
    if spec.learner not in (None, kind.name):
        raise InputError(f"A plan is for a transformer. To train {spec.learner!r}, write a training spec.")
    warnings: list[str] = []
    if plan and isinstance(spec, TrainSpec):
        learner: Learner = _planned(plan, spec, manifest, lambda start: find(start, warnings), warnings)
    else:
        learner = kind.of(spec, manifest, lambda start: find(start, warnings))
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

    _check_text(plan, manifest, warnings)
    if spec.seq_len not in (None, plan.seq_len):
        raise InputError(
            f"The plan is for {plan.seq_len} tokens. Plan again with {flag('seq_len', spec.seq_len)}."
        )
    spec = spec.changed(seq_len=plan.seq_len)
    learner = TransformerLearner.of(spec, manifest, find_unchanged)
    if reason := other_measure(plan, learner.shape, manifest):
        warnings.append(f"{reason}. No loss is predicted, and a sweep on data like this may choose better.")
    return learner


def _read(path: Location) -> tuple[Plan | None, dict[str, Any]]:
    if not path.is_file():
        raise InputError(f"There is no plan or training spec at {path}. `dp-sweeps plan --out` makes one.")
    with path.open("rb") as file:
        is_ours = b'"dp-sweeps/' in file.read(1_000_000)  # a law by mistake, too, is then named as such
    plan = read_plan(path) if is_ours else None
    return plan, _settings(plan) if plan else read_yaml(path, "training spec")


def _settings(plan: Plan) -> dict[str, Any]:
    same = {*Recipe.model_fields, *SamplerSettings.model_fields} - {"shape"}
    same |= {"model", "delta", "batch_size", "steps"}
    if plan.optimizer == PAPER_OPTIMIZER:  # Then `optimizer.name=adamw` brings AdamW's own settings.
        same.remove("optimizer")
    shape: dict[str, Any] = {}
    if plan.shape and plan.shape.pretrained:
        shape = {"model": plan.shape.pretrained.start.model_dump()}
    elif plan.shape:
        shape = {"model": plan.shape.name, "variant": plan.shape.variant, "tied": plan.shape.tied}
    return plan.model_dump(include=same) | shape | {"epsilon": plan.budget.epsilon}


def _check_text(plan: Plan, manifest: Manifest, warnings: list[str]) -> None:
    has_law = plan.loss is not None
    vocab_size = plan.shape.vocab_size if plan.shape else manifest.vocab_size
    checked_later = not has_law and plan.shape and plan.shape.pretrained  # against the tokenizer itself
    if plan.seq_len > manifest.seq_len or not (checked_later or vocab_size == manifest.vocab_size):
        tokenizer = f"the dataset that you swept on as {flag('tokenizer')}"
        prepare = f"Prepare it again with {flag('seq_len', plan.seq_len)}, and with {tokenizer}."
        remedy = prepare if has_law else f"Plan again with it as {flag('data')}."
        raise InputError(
            f"The plan is for {plan.seq_len} tokens from a vocabulary of {vocab_size:,}, and the data has "
            f"{manifest.seq_len} from {manifest.vocab_size:,}. {remedy}"
        )
    if has_law and plan.tokenizer not in (None, manifest.tokenizer):
        warnings.append(f"The law is for the tokenizer {plan.tokenizer}, not {manifest.tokenizer}.")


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
        old = "The law's dataset" if shape.ends else "This dataset"
        return f"{old} is of version 1, on which a decoder's loss leaves out where records end"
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
        sampler = spec.fields_of(SamplerSettings) | {"side_releases": spec.side_releases}
        asked = Mechanism.with_defaults(spec.delta, **sizes, **sampler, noise_multiplier=multiplier)
    if plan is None or spec.side_releases:  # A plan knows nothing of those.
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
