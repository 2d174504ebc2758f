"""`train`: from a plan and sensitive text to a model with its privacy statement."""

from collections.abc import Callable, Mapping
from typing import Any, cast

from dp_sweeps.api.boundary import Data, checked, entry_point, path_of, with_paths
from dp_sweeps.api.results import PlanResult, TrainDryRun, TrainProgress, TrainResult
from dp_sweeps.spec.declarations import Declarations
from dp_sweeps.spec.files import without_conflicts
from dp_sweeps.spec.numbers import Number
from dp_sweeps.store.files import StrPath, locate
from dp_sweeps.store.workspace import Workspace


@entry_point
def train(
    plan: StrPath | PlanResult,
    data: Data,
    overrides: Mapping[str, Any] | None = None,
    *,
    workers: Number | None = None,
    eval_data: Data | None = None,
    out: StrPath | None = None,
    register: str | None = None,
    again: bool = False,
    merge: bool = False,
    other_people: bool = False,
    one_record_each: bool = False,
    public_tokenizer: bool = False,
    dry_run: bool = False,
    workspace: StrPath | None = None,
    progress: Callable[[TrainProgress], None] = lambda update: None,
) -> TrainResult | TrainDryRun:
    """Train a plan, or a YAML spec with a target ε, on the sensitive dataset in `data`.

    The same call resumes an interrupted run. For a finished one it returns the result and spends nothing.
    A new run on data that has one needs `again`. `overrides` replaces settings, as in `{"sampling":
    "truncated-poisson"}`. Progress is measured on the public dataset `eval_data`: by default, the one that
    the plan's law was measured on. With `merge`, an adapter is exported inside its base model. `other_people`
    declares that no one in this data is in the ledger's other datasets, as the statement then says. Without
    it, any evidence of shared people stops the run. `one_record_each` and `public_tokenizer` are `prepare`'s
    declarations, for a dataset that was prepared without them. A `dry_run` makes every check and stores
    nothing. It gives the noise, the ledger, memory and time. `progress` is called every few seconds, also
    from another thread, with the checkpoints so far.
    """
    from dp_sweeps.data.dataset import Dataset
    from dp_sweeps.planning.plan import parse_plan
    from dp_sweeps.private_run.driver import train_privately
    from dp_sweeps.private_run.resolve import resolve
    from dp_sweeps.tracking.registry import name_and_alias

    settings = list(with_paths(overrides or {}).items())
    settings += [] if workers is None else [("execution.workers", workers)]
    settings += [("merge", True)] if merge else []
    registered_as = None if register is None else name_and_alias(register)
    job = resolve(
        parse_plan(plan, "The plan") if isinstance(plan, Mapping) else locate(plan),
        Dataset.open(path_of(data)),
        without_conflicts(settings),
        Workspace.at(workspace),
        path_of(eval_data),
        checked(Declarations, "train", locals()),
        again,
    )
    out = None if out is None else locate(out)
    result = train_privately(
        job, out=out, registered_as=registered_as, again=again, dry_run=dry_run, progress=progress
    )
    return cast(TrainResult | TrainDryRun, result)
