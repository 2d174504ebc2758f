"""The learner for a transformer, from scratch or pretrained, whole or through an adapter."""

from typing import TYPE_CHECKING, ClassVar, Self

from dp_sweeps.data.dataset import Dataset, Manifest
from dp_sweeps.learners.learner import Export, FindWeights, Learner
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.privacy.statement import Trained
from dp_sweeps.spec import InputError, flag
from dp_sweeps.spec.run import PrivateSpec, Recipe, TrainSpec
from dp_sweeps.spec.shape import WeightsInfo, WeightsRef
from dp_sweeps.tasks import head_of, task_of

if TYPE_CHECKING:
    from dp_sweeps.training.placement import Placement
    from dp_sweeps.training.trainer import Trainer


class TransformerLearner(Recipe, Learner):
    """Its fields are those of a sweep's `Recipe`, so that a plan can describe it."""

    name: ClassVar[str] = "transformer"
    spec_type: ClassVar[type[PrivateSpec]] = TrainSpec

    @classmethod
    def of(cls, spec: TrainSpec, manifest: Manifest, find: FindWeights) -> Self:
        if isinstance(spec.model, WeightsRef):
            spec = spec.changed(model=find(spec.model))
        seq_len = spec.seq_len or manifest.seq_len
        if seq_len > manifest.seq_len:
            raise InputError(
                f"The data has {manifest.seq_len} tokens. Prepare it again with {flag('seq_len', seq_len)}."
            )
        recipe = spec.recipe(manifest.vocab_size, seq_len, manifest.ends)
        if spec.execution.engine != "one-pass" and not recipe.shape.runs_their_code:
            raise InputError(
                "A private run uses the one-pass engine, which alone keeps the bound in every case."
            )
        task_of(manifest).check_suits(recipe.shape, manifest)
        return cls(**dict(recipe))

    @property
    def trained(self) -> Trained:
        return Trained.of(self)

    def trainer(self, manifest: Manifest, mechanism: Mechanism, placement: "Placement") -> "Trainer":
        from dp_sweeps.training.trainer import Trainer

        # Microbatches are sized for a large Poisson batch, or half the steps would pad out one more.
        batch_size = mechanism.scheme.large_batch_size
        return Trainer(self, manifest.special, batch_size, placement, bands=mechanism.bands)

    def export(self, dataset: Dataset, merge: bool) -> Export:
        from dp_sweeps.learners.export import TransformerExport

        return TransformerExport(self, dataset, merge)

    @property
    def starting_weights(self) -> WeightsInfo | None:
        return self.shape.pretrained

    @property
    def title(self) -> str:
        return self.shape.name

    def export_bytes(self, merge: bool) -> int:
        is_adapter = self.shape.rank and not merge and head_of(self.shape).exports_adapter
        return 4 * (self.shape.trained_params if is_adapter else self.shape.params)

    def as_in(self, earlier: Learner, manifest: Manifest) -> Learner:
        """A run that began on version 1 data keeps its framing, also once that text is prepared again."""
        if not isinstance(earlier, TransformerLearner):
            return self
        shape = self.shape.changed(ends=earlier.shape.ends and manifest.ends)
        start = shape.pretrained
        before = earlier.shape.pretrained
        if start and before == start and before.towers != start.towers:  # Its checkpoints adapt those too.
            shape = shape.changed(pretrained=before.changed(address=start.address))
        return self.changed(shape=shape)

    def check_before_paying(self) -> None:
        if self.shape.rank:
            from dp_sweeps.models.pretrained import check_adapter

            check_adapter(self.shape)

    def check_worker(self, mechanism: Mechanism, placement: "Placement", thorough: bool) -> None:
        from dp_sweeps.training.engines import check_model
        from dp_sweeps.training.noise import WorkerGroup

        placement.check_fits(self, mechanism.bands)
        # A trainer checks Hugging Face's code by itself, but only loosely in bf16.
        is_checked = self.shape.runs_their_code and not placement.suiting(self.shape).bf16
        if thorough and WorkerGroup().rank == 0 and not is_checked:
            check_model(self.shape)

    def check_public(self, public: Dataset) -> None:
        seq_len = self.shape.seq_len
        if public.manifest.seq_len < seq_len:
            raise InputError(f"{public.path} has shorter sequences than the model's {seq_len:,} tokens.")
        public.manifest.check_scores(self.shape)
