"""What a private run's progress is compared with: its plan's law, and the loss on public text.

Where one of them is unavailable, a function adds the reason to `warnings`.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache

from dp_sweeps.data.dataset import Dataset
from dp_sweeps.data.manifest import Manifest
from dp_sweeps.data.sketch import share_text, sketch_of
from dp_sweeps.law.law import Law
from dp_sweeps.ledger.overlap import refuse_as_public
from dp_sweeps.private_run.record import PrivateRun
from dp_sweeps.private_run.request import ResolvedTraining, other_measure
from dp_sweeps.spec.errors import InputError, RunError, flag
from dp_sweeps.spec.run import Recipe
from dp_sweeps.store.files import Location, StrPath
from dp_sweeps.store.workspace import Workspace
from dp_sweeps.tracking.registry import read_law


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
