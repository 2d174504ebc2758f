"""`audit` and `validate`: the guarantee and the prediction, each tried against real training."""

import math
import secrets
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, cast

from dp_sweeps.api.boundary import Data, checked, entry_point, listed, path_of, seed_count
from dp_sweeps.api.datasets import prepare
from dp_sweeps.api.laws import AnyLaw, load_law
from dp_sweeps.api.results import AuditResult, PlanResult, ValidateResult
from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.numbers import Number
from dp_sweeps.store.files import StrPath, locate
from dp_sweeps.store.workspace import Workspace

if TYPE_CHECKING:
    from dp_sweeps.data.dataset import Dataset
    from dp_sweeps.planning.validation import Validation
    from dp_sweeps.training.direct_checks import Findings


@entry_point
def audit(
    data: Data | None = None,
    *,
    epsilon: Number = 1.0,
    delta: Number = 1e-5,
    canaries: Number = 2000,
    confidence: Number = 0.95,
    sampling: str = "poisson",
    bands: Number = 1,
    device: str = "auto",
    plan: StrPath | PlanResult | None = None,
) -> AuditResult:
    """Train a small model at a claimed ε with canaries, attack it, and bound its true ε from below.

    It also measures the noise and the sensitivity directly. `passed` is false where that finds `faults`, or
    the bound exceeds the claim. `data` is a public dataset; the default is the docstrings of the standard
    library and torch. With a `plan` or training spec, the direct checks are of its model and scheme, and
    `data` is the dataset to train on, none of whose text is read. Nothing is stored.
    """
    from dp_sweeps.checks.audit import Audit, direct_findings, own_recipe, run_with_canaries
    from dp_sweeps.privacy.audit_bound import correct_guesses, epsilon_lower_bound, guesses_for
    from dp_sweeps.privacy.calibration import calibrate
    from dp_sweeps.privacy.randomness import Key
    from dp_sweeps.spec.run import Execution

    asked = checked(Audit, "Cannot audit", locals())
    mechanism, guarantee = calibrate(asked.mechanism, asked.epsilon, asked.delta)
    found = None if plan is None else _check_plan(plan, data, asked.device)
    with _audit_data(data if plan is None else None) as dataset:
        observed = run_with_canaries(asked, mechanism, dataset, Key(secrets.token_bytes(32)))
        if found is None:
            recipe = own_recipe(asked, dataset.manifest)
            found = direct_findings(recipe, mechanism, dataset.manifest, Execution(device=asked.device))
    guesses, correct = guesses_for(asked.canaries), correct_guesses(observed.scores, observed.included)
    bound, ceiling = (
        epsilon_lower_bound(asked.canaries, guesses, right, asked.delta, asked.confidence)
        for right in (correct, guesses)
    )
    inconclusive = (
        f"The attack could not have failed: even with every guess right, it shows only ε ≥ {ceiling:.2f}. "
        "Claim a smaller ε or δ, or use more canaries."
    )
    result = {
        "passed": bound <= asked.epsilon and not found.faults,
        "noise_scale": found.noise_scale if math.isfinite(found.noise_scale) else None,
        "sensitivity": found.sensitivity if math.isfinite(found.sensitivity) else None,
        "faults": found.faults,
        "epsilon": asked.epsilon,
        "epsilon_lower_bound": bound,
        "epsilon_ceiling": ceiling,
        "certified_epsilon": guarantee.epsilon,
        "delta": asked.delta,
        "confidence": asked.confidence,
        "canaries": asked.canaries,
        "included": int(observed.included.sum()),
        "guesses": guesses,
        "correct": correct,
        "canary_norm_over_clip": observed.norm_over_clip,
        **mechanism.reported,
        "device": observed.device,
        "warnings": [inconclusive] if ceiling <= asked.epsilon else [],
    }
    return cast(AuditResult, result)


@entry_point
def validate(
    plans: StrPath | PlanResult | Sequence[StrPath | PlanResult],
    data: Data,
    *,
    law: AnyLaw | None = None,
    seeds: Number = 1,
    device: str = "auto",
    workspace: StrPath | None = None,
    progress: Callable[[str], None] = lambda line: None,
) -> ValidateResult:
    """Train each plan on public data, with a smaller and a larger model, and compare them with the law.

    `law` replaces the one that a plan names. A realised loss is the mean over `seeds` runs. The runs are
    kept in the workspace, so a second call resumes or reuses them. `progress` is given a line before each.
    """
    from dp_sweeps.data.sketch import sketch_of
    from dp_sweeps.ledger.overlap import refuse_as_public

    given = listed(plans)
    if not given:
        raise InputError("Name at least one plan. Make one with `dp-sweeps plan --out`.")
    count = seed_count(seeds)
    home, dataset = Workspace.at(workspace), _public(data, "Validation publishes training losses")
    refuse_as_public(
        sketch_of(dataset), home, str(dataset.path), "Validation gives no privacy, so use other text."
    )
    checks = [_validation(plan, number, law, dataset, home) for number, plan in enumerate(given, 1)]

    from dp_sweeps.checks.validate import run_validations

    return cast(ValidateResult, run_validations(checks, count, dataset, home, device, progress))


def _check_plan(plan: StrPath | PlanResult, data: Data | None, device: str) -> "Findings":
    from dp_sweeps.checks.audit import direct_findings
    from dp_sweeps.data.dataset import Dataset
    from dp_sweeps.planning.plan import parse_plan
    from dp_sweeps.private_run.request import resolve_training
    from dp_sweeps.training.weights import resolve_weights

    if data is None:
        raise InputError(
            "With --plan, give the dataset that it would train on as --data. Its text is not read."
        )
    dataset = Dataset.open(path_of(data))
    request = resolve_training(
        parse_plan(plan, "The plan") if isinstance(plan, Mapping) else locate(plan),
        {} if device == "auto" else {"execution.device": device},
        dataset.manifest,
        lambda weights, warnings: resolve_weights(weights, dataset, warnings),
    )
    return direct_findings(request.learner, request.mechanism, dataset.manifest, request.spec.execution)


def _validation(
    given: StrPath | PlanResult, number: int, law: AnyLaw | None, dataset: "Dataset", workspace: Workspace
) -> tuple[str, "Validation"]:
    """A plan's name, which is its path if it has one, and its validation."""
    from dp_sweeps.planning.plan import parse_plan, read_plan
    from dp_sweeps.planning.validation import Validation

    name = (given["plan"] or f"plan {number}") if isinstance(given, Mapping) else str(locate(given))
    plan = parse_plan(given, name) if isinstance(given, Mapping) else read_plan(locate(given))
    if plan.loss is None:
        raise InputError(f"{name} was made with no law, so it has no prediction to validate.")
    if not (address := law or plan.law):
        raise InputError(f"{name} does not name the law that it was made from. Give --law.")
    try:
        fitted = load_law(address, workspace.root)
    except InputError as error:
        raise InputError(str(error) if law else f"{name} names its law: {error} Or give --law.") from None
    try:
        return name, Validation.of(plan, fitted, dataset.manifest)
    except InputError as error:
        raise InputError(f"Cannot validate {name}. {error}") from None


def _public(data: Data, because: str) -> "Dataset":
    from dp_sweeps.data.dataset import Dataset

    dataset = Dataset.open(path_of(data))
    if not dataset.manifest.public:
        raise InputError(
            f"{dataset.path} was prepared as sensitive. {because}, and no guarantee covers that. "
            "Use public text."
        )
    return dataset


@contextmanager
def _audit_data(data: Data | None) -> Iterator["Dataset"]:
    from dp_sweeps.data.stand_in import write_corpus

    with tempfile.TemporaryDirectory(prefix="dp-sweeps-") as scratch:
        if data is None:
            corpus, data = Path(scratch, "docstrings.jsonl"), Path(scratch, "data")
            write_corpus(corpus)
            prepare(corpus, data, public=True, seq_len=16, vocab_size=1024, max_tokens=100_000)
        yield _public(data, "An audit trains outside the ledger to attack the result")
