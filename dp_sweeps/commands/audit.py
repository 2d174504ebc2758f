"""`audit`: the guarantee, tried against real training."""

import math
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, cast

from dp_sweeps.checks import AuditOptions
from dp_sweeps.commands.command import Command, MechanismKeys, say
from dp_sweeps.commands.plan import PlanOrPath, plan_or_location
from dp_sweeps.commands.prepare import PrepareCommand
from dp_sweeps.options import DatasetPath, option
from dp_sweeps.spec import InputError, flag
from dp_sweeps.spec.run import Execution
from dp_sweeps.store.files import StrPath

if TYPE_CHECKING:
    from dp_sweeps.data.dataset import Dataset
    from dp_sweeps.training.direct_checks import Findings


class AuditResult(MechanismKeys):
    passed: bool
    epsilon_lower_bound: float
    epsilon_ceiling: float
    certified_epsilon: float
    confidence: float
    canaries: int
    included: int
    guesses: int
    correct: int
    canary_norm_over_clip: float
    noise_scale: float | None
    sensitivity: float | None
    faults: list[str]
    device: str


class AuditCommand(AuditOptions, Command):
    """Measure the trainer's noise and clipping, and attack it with canaries. Exits 1 if either fails.

    It trains a small model at a claimed ε, and bounds its true ε from below. `passed` is false where that
    bound exceeds the claim, or the direct checks find `faults`. Nothing is stored.
    """

    positional = ("data",)

    data: DatasetPath | None = option("A public dataset. Default: Python's docstrings.", None)
    plan: PlanOrPath | None = option(
        "Check this plan's model and scheme directly. The dataset is then the one to train on, and is not "
        "read.",
        None,
    )

    def run(self) -> AuditResult:
        from dp_sweeps.checks import audit
        from dp_sweeps.privacy.calibration import calibrate
        from dp_sweeps.privacy.randomness import Key

        mechanism, guarantee = calibrate(audit.uncalibrated_mechanism(self), self.epsilon, self.delta)
        found = None if self.plan is None else self._check_plan()
        with _audit_data(self.data if self.plan is None else None) as dataset:
            observed = audit.run_with_canaries(self, mechanism, dataset, Key(secrets.token_bytes(32)))
            if found is None:
                recipe = audit.own_recipe(self, dataset.manifest)
                found = audit.direct_findings(
                    recipe, mechanism, dataset.manifest, Execution(device=self.device)
                )
        ceiling = observed["epsilon_ceiling"]
        inconclusive = (
            "The attack could not have failed: even with every guess right, it shows only ε ≥ "
            f"{ceiling:.2f}. Claim a smaller ε or δ, or use more canaries."
        )
        result = {
            "passed": observed["epsilon_lower_bound"] <= self.epsilon and not found.faults,
            "noise_scale": found.noise_scale if math.isfinite(found.noise_scale) else None,
            "sensitivity": found.sensitivity if math.isfinite(found.sensitivity) else None,
            "faults": found.faults,
            **self.model_dump(include={"epsilon", "delta", "confidence", "canaries"}),
            "certified_epsilon": guarantee.epsilon,
            **observed,
            **mechanism.reported,
            "warnings": [inconclusive] if ceiling <= self.epsilon else [],
        }
        return cast(AuditResult, result)

    def _check_plan(self) -> "Findings":
        from dp_sweeps.checks.audit import direct_findings
        from dp_sweeps.data.dataset import Dataset
        from dp_sweeps.private_run.resolve import resolve_training
        from dp_sweeps.training.weights import resolve_weights

        if self.data is None:
            raise InputError(
                f"With {flag('plan')}, give the dataset that it would train on as {flag('data')}. Its text "
                "is not read.",
                "data",
            )
        dataset = Dataset.open(self.data)
        request = resolve_training(
            plan_or_location(self.plan),
            {} if self.device == "auto" else {"execution.device": self.device},
            dataset.manifest,
            lambda weights, warnings: resolve_weights(weights, dataset, warnings),
        )
        return direct_findings(request.learner, request.mechanism, dataset.manifest, request.spec.execution)

    @staticmethod
    def exit_code(result: AuditResult) -> int:
        return 0 if result["passed"] else 1

    @staticmethod
    def show(result: AuditResult) -> None:
        passed = result["passed"]
        verdict = "Inconclusive" if result["epsilon_ceiling"] <= result["epsilon"] else "Passed"
        if result["faults"]:
            say(f"FAILED the direct checks. {' '.join(result['faults'])}", style="bold red")
        lead = "The" if result["faults"] else f"{verdict if passed else 'FAILED'}: the"
        say(
            f"{lead} attack shows "
            f"ε ≥ {result['epsilon_lower_bound']:.2f} at {100 * result['confidence']:g}% confidence, "
            f"against a claim of ε = {result['epsilon']:g} (δ = {result['delta']:g}).",
            style="bold" if passed else "bold red",
        )
        bands = f", correlated over {result['bands']} steps" if result["bands"] > 1 else ""
        say(
            f"  Run       {result['steps']} steps on {result['device']}, {result['sampling']} batches of "
            f"{result['batch_size']:,} from {result['individuals']:,} individuals, "
            f"noise multiplier {result['noise_multiplier']:g}{bands}\n"
            f"  Canaries  {result['canaries']:,}, of which {result['included']:,} were included, "
            f"with gradients {result['canary_norm_over_clip']:.0f} times the clip norm\n"
            f"  Guesses   {result['correct']:,} of {result['guesses']:,} right; "
            f"all right would show ε ≥ {result['epsilon_ceiling']:.2f}"
        )
        if result["noise_scale"] is not None and result["sensitivity"] is not None:
            say(
                f"  Directly  the noise is {result['noise_scale']:.3f} times the stated size, and a hostile "
                f"individual moves the sum by {result['sensitivity']:.3f}"
            )
        say(
            "An audit can refute a guarantee, but cannot prove one."
            if passed
            else "This installation does not do what it claims. Do not train on sensitive text with it."
        )


def open_public(data: StrPath, because: str) -> "Dataset":
    from dp_sweeps.data.dataset import Dataset

    dataset = Dataset.open(data)
    if not dataset.manifest.public:
        raise InputError(
            f"{dataset.path} was prepared as sensitive. {because}, and no guarantee covers that. "
            "Use public text."
        )
    return dataset


@contextmanager
def _audit_data(data: StrPath | None) -> Iterator["Dataset"]:
    from dp_sweeps.data.stand_in import write_corpus

    with tempfile.TemporaryDirectory(prefix="dp-sweeps-") as scratch:
        if data is None:
            corpus, data = Path(scratch, "docstrings.jsonl"), Path(scratch, "data")
            write_corpus(corpus)
            PrepareCommand.of(
                inputs=corpus, out=data, public=True, seq_len=16, vocab_size=1024, max_tokens=100_000
            ).run()
        yield open_public(data, "An audit trains outside the ledger to attack the result")
