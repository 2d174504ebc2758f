"""All that a private run asks of the thing that it trains.

The run owns the ledger, the secret, the checkpoints and the statement. A learner owns the model.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from dp_sweeps.data.dataset import Dataset, Manifest
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.privacy.score import Score
from dp_sweeps.privacy.statement import Statement, Trained
from dp_sweeps.spec import Count, Positive, Settings, Whole
from dp_sweeps.spec.run import PAPER_OPTIMIZER, ClipNorm, OptimizerSpec, PrivateSpec
from dp_sweeps.spec.shape import ResolvedWeights, WeightsInfo, WeightsRef

if TYPE_CHECKING:  # Finding a finished run, or refusing one, should not wait for torch.
    from torch import Tensor

    from dp_sweeps.training.placement import Placement
    from dp_sweeps.training.steps import BaseTrainer

FindWeights = Callable[[WeightsRef], ResolvedWeights]


class PublicPoint(Settings):
    """All that is kept of a run's progress. The guarantee covers each field."""

    step: int  # how many steps the ledger has charged
    updates: int  # fewer than `step` if a kill lost some steps that were charged
    eval_loss: float | None  # on public text
    diverged: bool = False  # judged by that loss, or by the weights
    score: Score | None = None  # after the last step, if people were held out
    chosen: Whole = 0  # which of the learner's `outcomes` the weights belong to


class Export(ABC):
    """A model on the CPU that is about to be published."""

    # The tensors to read from the last checkpoint, by their names in the trainer's `state`. The run fills
    # them in place before it calls `save`.
    state: "dict[str, Tensor]"

    @abstractmethod
    def save(self, folder: Path, check: bool) -> str:
        """Write the model into an empty folder, and return the name of the file with the trained weights.

        With `check`, raise `WrongExport` unless the folder loads as the model that was trained.
        """

    @abstractmethod
    def card(self, statement: Statement, last: PublicPoint) -> str:
        """The text of the folder's README.md."""


class WrongExport(Exception):
    """The folder does not give the model that was put in it."""


class Learner(Settings, ABC):
    """The settings of a model and its training, and the methods that build it.

    The fields are stored in the run's record. A repeated command resumes the run whose learner is equal.
    """

    name: ClassVar[str]  # the value of `learner` in a training spec
    spec_type: ClassVar[type[PrivateSpec]]  # the keys that such a spec takes

    clip_norm: ClipNorm = 1.0
    learning_rate: Positive
    optimizer: OptimizerSpec = PAPER_OPTIMIZER
    sequences_per_step: Count = 1  # the rows that each individual gives to a step

    @classmethod
    @abstractmethod
    def of(cls, spec: Any, manifest: Manifest, find: FindWeights) -> Self:
        """The learner that a spec of `spec_type` asks for on this data. It must not read the text."""

    @property
    @abstractmethod
    def trained(self) -> Trained:
        """What the privacy statement says was trained."""

    @abstractmethod
    def trainer(self, manifest: Manifest, mechanism: Mechanism, placement: "Placement") -> "BaseTrainer":
        """Build the model on one worker."""

    @abstractmethod
    def export(self, dataset: Dataset, merge: bool) -> Export:
        """Build the model for publishing, with its starting weights."""

    def learning_rate_at(self, update: int) -> float:
        return self.learning_rate

    @property
    def starting_weights(self) -> WeightsInfo | None:
        """Any pretrained weights that it uses. If they were trained privately, the ledger counts that run."""
        return None

    @property
    def title(self) -> str:
        """The model's name in messages and in MLflow."""
        return self.trained.model

    @property
    def outcomes(self) -> Sequence["Learner"]:
        """If it chooses among models as it trains, one learner for each, which describes and exports it."""
        return [self]

    @property
    def released(self) -> Sequence[str]:
        """For the statement: what its steps release in place of a gradient, if anything."""
        return []

    def export_bytes(self, merge: bool) -> int:
        return 4 * self.trained.params

    def as_in(self, earlier: "Learner", manifest: Manifest) -> "Learner":
        """This learner with any setting that a run must keep from its first start, taken from `earlier`."""
        return self

    def check_before_paying(self) -> None:
        """Refuse a new run for a reason that must not stop one that is already paid for."""

    def check_worker(self, mechanism: Mechanism, placement: "Placement", thorough: bool) -> None:
        """Refuse a worker on which the model cannot be trained. A quick dry run is not `thorough`."""

    def check_public(self, public: Dataset) -> None:
        """Refuse public text on which the model's loss cannot be measured."""
