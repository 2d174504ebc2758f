"""The first stage of a private run: which run these settings and this data stand for. It writes no entry."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dp_sweeps.data.dataset import Dataset
from dp_sweeps.data.manifest import Manifest
from dp_sweeps.law.law import Law
from dp_sweeps.learners.learner import Learner
from dp_sweeps.ledger.ledger import Ledger
from dp_sweeps.ledger.pointer import TextLedger, ledger_of
from dp_sweeps.planning.plan import Plan
from dp_sweeps.privacy.accountant import certify
from dp_sweeps.private_run import forecast
from dp_sweeps.private_run.record import PrivateRun
from dp_sweeps.private_run.registering import Prediction
from dp_sweeps.private_run.request import ResolvedTraining, resolve_training
from dp_sweeps.spec.declarations import Declarations
from dp_sweeps.spec.errors import InputError, flag
from dp_sweeps.store.files import Location, StrPath
from dp_sweeps.store.workspace import Workspace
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
    predict: Prediction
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
        run = PrivateRun.new(manifest, request.learner, request.mechanism, request.spec.delta)
    run = run.model_copy(update={"declared": run.declared | manifest.declared | declared})
    law = forecast.law_of(request, workspace, warnings)
    return Resolved(
        run=run,
        request=request,
        dataset=dataset,
        workspace=workspace,
        ledger=ledger,
        earlier_runs=earlier_runs,
        epsilon=certify(request.mechanism, request.spec.delta).epsilon,
        law=law,
        predict=forecast.prediction(law, request, manifest, warnings),
        eval_data=forecast.public_text(eval_data, law, dataset, run, workspace, warnings),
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
