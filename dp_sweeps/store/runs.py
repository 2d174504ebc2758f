"""The record of one run: what it is, how far it got, and its curve."""

from typing import Literal

from dp_sweeps.spec.run import Execution, RunSpec
from dp_sweeps.spec.settings import Settings
from dp_sweeps.store.files import Address

Status = Literal["running", "finished", "diverged", "pruned", "paused"]


class Point(Settings):
    """One row of a curve. Each figure covers the steps since the previous row."""

    step: int
    loss: float | None  # None where it was not finite
    eval_loss: float | None
    clip_rate: float
    learning_rate: float
    examples_per_s: float
    # How much lower `eval_loss`, which is that of the averaged weights, is than that of the latest ones.
    averaging_gain: float | None = None

    @property
    def model_loss(self) -> float | None:
        """The training loss that the run's model would have. `loss` is measured at the latest weights."""
        return self.loss and max(self.loss - (self.averaging_gain or 0.0), 0.0)


class RunRecord(Settings):
    spec: RunSpec
    status: Status
    points: tuple[Point, ...]
    engine: str
    device: str  # "cpu", or the GPU's name
    devices: float  # cores or GPUs that the run held, shares of a GPU included
    workers: int
    nodes: tuple[str, ...] = ()  # the host of each worker, at the run's last start

    @property
    def step(self) -> int:
        return self.points[-1].step if self.points else 0

    @property
    def flops(self) -> float:
        return self.spec.flops * self.step / self.spec.steps

    @property
    def loss(self) -> float | None:
        return self.points[-1].model_loss if self.points else None


class Assignment(Settings):
    """What a worker is told, to bring one run's record to its end or to a pause."""

    spec: RunSpec
    data: Address
    workspace: Address
    execution: Execution
    rival: tuple[Point, ...] = ()  # a finished curve; the run is pruned if it cannot catch up with it
    until: int | None = None  # the step at which to pause it
