"""What the grid and the adaptive search both offer a sweep's driver."""

from abc import ABC, abstractmethod

from dp_sweeps.spec.run import RunSpec
from dp_sweeps.spec.sweep import SweepSpec
from dp_sweeps.store.workspace import CurvePoint, RunRecord, Workspace
from dp_sweeps.sweep.adaptive.policy import Policy

NO_RECORD = "it left no record in the workspace, which all nodes must share"
Outlook = tuple[int, float, float | None]  # the `runs`, `fraction` and `seconds_left` of a `Progress`


class Search(ABC):
    """Hands out runs. Its only state is their records, so a killed sweep carries on from the workspace."""

    policy: Policy | None = None  # of a search under a budget

    def __init__(self, spec: SweepSpec, workspace: Workspace) -> None:
        self.spec, self._workspace = spec, workspace
        self.running: dict[RunSpec, int | None] = {}  # with the step at which each is to pause, if any
        self.failures: dict[str, str] = {}  # the cause, by the run's label
        self.reused: dict[RunSpec, RunRecord] = {}  # those that this command found, and has not continued
        self._records: dict[RunSpec, RunRecord] = {}  # in the order that they last stopped

    @property
    @abstractmethod
    def finished(self) -> bool: ...

    @abstractmethod
    def start(self) -> tuple[RunSpec, tuple[CurvePoint, ...]] | None:
        """A run and the curve that it must keep up with, or `None` while none is ready."""

    @abstractmethod
    def end(self, run: RunSpec, failure: str | None = None) -> None:
        """Read a started run's record from the workspace, now that its worker has returned."""

    @abstractmethod
    def outlook(self, records: list[RunRecord], fresh: list[RunRecord], concurrent_runs: int) -> Outlook:
        """How much is left, judging by all the `records` and by the speed of this command's `fresh` ones."""

    def records(self) -> list[RunRecord]:
        """The stopped runs, then the running ones as far as they have got. Another thread may call this."""
        running = self.running.copy()
        stopped = [record for run, record in self._records.copy().items() if run not in running]
        return stopped + [record for run in running if (record := self._workspace.read_run(run.id))]
