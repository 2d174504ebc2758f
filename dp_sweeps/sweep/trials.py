"""Running a search on Ray Tune. One-worker runs stay in a reused actor; larger ones start Ray Train.

No result comes back through Tune: a worker writes its run's record to the workspace, and the search reads it
there. So a run that has just ended and one that an earlier, killed sweep left take the same path.
"""

import io
import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from ray import tune

from dp_sweeps.cluster import RETRIES, ray_storage, run_together, worker_resources
from dp_sweeps.spec import InputError, RunError
from dp_sweeps.spec.run import Execution
from dp_sweeps.store.files import Location, names_in
from dp_sweeps.store.outages import is_outage, waiting_out_outages
from dp_sweeps.store.workspace import Assignment, Lost, Workspace
from dp_sweeps.sweep.search import Search

_log = logging.getLogger(__name__)


class _Searcher(tune.search.Searcher):
    """Feeds Tune from a search, and restarts crashed runs: Tune's retries would run out on spot machines."""

    def __init__(self, search: Search, assign: Callable[..., Assignment]) -> None:
        super().__init__()
        self._search = search
        self._assign = assign
        self._started: dict[str, Assignment] = {}
        self._again: deque[Assignment] = deque()
        self._crashes: Counter[tuple[str, ...]] = Counter()  # by run and newest checkpoint
        self.given_up: dict[str, str] = {}  # the label of each trial whose run is not tried again
        self.outage: OSError | None = None

    def suggest(self, trial_id: str) -> Any:
        if self._again:
            self._started[trial_id] = self._again.popleft()
        elif started := self._search.start():
            run, rival = started
            self._started[trial_id] = self._assign(spec=run, rival=rival, until=self._search.running[run])
        else:
            return self.FINISHED if self._search.finished else None
        return {"assignment": self._started[trial_id].model_dump_json()}

    def on_trial_complete(self, trial_id: str, result: dict | None = None, error: bool = False) -> None:
        assignment = self._started.pop(trial_id)
        run = assignment.spec
        reported = result or {}
        if reported.get("outage"):
            self.outage = ConnectionError(reported["outage"])
        if self.outage:
            return
        try:
            if error:
                place = (run.id, *names_in(Workspace(assignment.workspace).checkpoints(run.id))[-1:])
                self._crashes[place] += 1
                if self._crashes[place] <= RETRIES:
                    _log.warning("%s lost a worker, and goes on from its last checkpoint.", run.label)
                    self._again.append(assignment)
                    return
                self.given_up[trial_id] = self._search.spec.label(run)
            self._search.end(run, reported.get("failure"))
        except OSError as outage:
            self.outage = outage

    def save(self, checkpoint_path: str) -> None:
        """Nothing to save: a restarted sweep reads its state from the workspace."""


class _Halt(tune.Stopper):
    def __init__(self, reason: Callable[[], object]) -> None:
        self._reason = reason

    def __call__(self, trial_id: str, result: dict) -> bool:
        return False

    def stop_all(self) -> bool:
        return bool(self._reason())

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its stopper, but we never restore it, so leave out what cannot be pickled."""
        return {}


def run_trials(
    search: Search, data: Location, workspace: Workspace, execution: Execution, lost: Lost
) -> None:
    """Run until the search has nothing left. `execution` has been placed on the cluster."""
    # A trial that only starts Ray Train holds no CPU: its workers would wait for it forever.
    resources = worker_resources(execution) if execution.workers == 1 else {"CPU": 0, "memory": 1e6}
    assign = partial(Assignment, data=data, workspace=workspace.root, execution=execution)
    searcher = _Searcher(search, assign)
    with ray_storage() as storage, _tune_silenced():
        results = tune.Tuner(
            tune.with_resources(_trial, tune.PlacementGroupFactory([resources])),
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                num_samples=-1,
                max_concurrent_trials=execution.max_concurrent_runs,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(**storage, stop=_Halt(lambda: searcher.outage or lost()), verbose=0),
        ).fit()
        for result in results if searcher.given_up else ():
            if (label := searcher.given_up.get(Path(result.path).name)) in search.failures:
                search.failures[label] = str(result.error).strip()
    if searcher.outage:
        raise RunError(f"The sweep stopped. The same command resumes it. {searcher.outage}")
    if lost():
        raise RunError("Another command took this sweep over while this one could not reach the workspace.")


@contextmanager
def _tune_silenced() -> Iterator[None]:
    """Even at `verbose=0`, Tune prints a table, and logs each lost worker as a fatal error."""
    logger = logging.getLogger("ray.tune")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)


def _trial(config: dict[str, str]) -> dict[str, str | None]:
    assignment = Assignment.model_validate_json(config["assignment"])
    try:
        with waiting_out_outages():
            # Another sweep may have ended it, or a worker that died before it could report.
            if Workspace(assignment.workspace).is_over(assignment.spec.id):
                return {"failure": None}
        if assignment.execution.workers == 1:
            _execute(assignment)
        else:
            run_together(partial(_execute, assignment), assignment.execution)
    except (InputError, RunError) as error:  # a retry would end the same way
        return {"failure": str(error)}
    except OSError as error:
        if is_outage(error):  # the retries have timed out, and those of every other run would too
            return {"outage": str(error)}
        raise
    return {"failure": None}


def _execute(assignment: Assignment) -> None:
    from dp_sweeps.training.public_run import execute  # so that the driver never imports torch

    with waiting_out_outages():
        execute(assignment)
