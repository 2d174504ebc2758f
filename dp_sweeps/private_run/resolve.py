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
from dp_sweeps.learners.learner import Learner
from dp_sweeps.ledger.ledger import Ledger
from dp_sweeps.ledger.overlap import refuse_as_public
from dp_sweeps.ledger.pointer import TextLedger, ledger_of
from dp_sweeps.planning.plan import Plan
from dp_sweeps.privacy.accountant import certify
from dp_sweeps.privacy.score import held_out_count
from dp_sweeps.private_run.record import PrivateRun
from dp_sweeps.private_run.request import ResolvedTraining, other_measure, resolve_training
from dp_sweeps.spec.errors import InputError, RunError, flag
from dp_sweeps.spec.run import Declarations, Recipe
from dp_sweeps.store.files import Location, StrPath
from dp_sweeps.store.workspace import Workspace
from dp_sweeps.tracking.registry import read_law
from dp_sweeps.training.weights import resolve_weights


@dataclass(frozen=True)
class Resolved:
    """A new, unfinished or finished run, with all that the later stages need."""

    run: PrivateRun
    request: ResolvedTraining
    dataset: Dataset
    workspace: Workspace
    ledger: TextLedger
    earlier_runs: list[str]  # on this data, as the ledger had them before the run was looked for
    epsilon: float  # of this run alone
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
        run = PrivateRun.new(manifest, request.learner, request.mechanism, request.spec.delta, held_out)
    run = run.model_copy(update={"declared": run.declared | manifest.declared | declared})
    law = law_of(request, workspace, warnings)
    return Resolved(
        run=run,
        request=request,
        dataset=dataset,
        workspace=workspace,
        ledger=ledger,
        earlier_runs=earlier_runs,
        epsilon=certify(request.mechanism, request.spec.delta).epsilon,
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

    def asked(run: PrivateRun) -> Learner:
        return request.learner.as_in(run.learner, manifest)

    def matches(run: PrivateRun) -> bool:
        # `identity` leaves out the noise's coefficients, since an earlier run keeps its own.
        same_cost = run.mechanism.identity == request.mechanism.identity and run.delta == request.spec.delta
        # A record that was never reserved, and has released nothing, is only what a killed start left behind.
        has_begun = run.name in order or bool(run.points) or run.exported is not None
        return same_cost and has_begun and run.learner == asked(run) and run.is_on(manifest)

    same = [run for run in runs if matches(run)]
    unfinished = [run for run in same if run.exported is None]
    candidates = unfinished if unfinished or again else same
    if not candidates:
        return None
    # An equal learner may give a new address for the same starting weights.
    return candidates[-1].model_copy(update={"learner": asked(candidates[-1])})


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
    if differs or abs(params / plan.params - 1) > 0.05:
        warnings.append("The model or its optimizer differs from the plan's, so no loss is predicted.")
        return lambda _: None
    if request.mechanism.bands != plan.bands:
        warnings.append("Other bands than the plan's need another learning rate, so no loss is predicted.")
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
            raise InputError(f"Give a public dataset as {flag('eval_data')}.")
        public = Dataset.open(address)
        if not public.manifest.public or public.manifest.text_hash == manifest.text_hash:
            raise InputError(f"{address} holds sensitive text. Progress is measured on public text only.")
        if not run.declared.other_people:
            remedy = (
                "Progress is measured on public text only. If no one is in both, train with "
                f"{flag('other_people', True)}, which the statement records."
            )
            if share_text(public, dataset):
                raise InputError(f"{address} shares text with the data to train on. {remedy}")
            refuse_as_public(sketch_of(public), workspace, str(address), remedy)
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
