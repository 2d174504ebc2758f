"""The learner for a classifier's head: a linear layer on the features of a frozen text encoder.

Each record is encoded once, and every individual is in every step. With so few weights to perturb, this comes
far closer to the accuracy without privacy than fine-tuning does at the same ε.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

from dp_sweeps.data.dataset import Dataset, Manifest
from dp_sweeps.learners.learner import Export, FindWeights, Learner
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.privacy.statement import Trained
from dp_sweeps.spec.errors import InputError, flag
from dp_sweeps.spec.run import ClipNorm, OptimizerSpec, PrivateSpec, Sampling
from dp_sweeps.spec.settings import AnyCase, Count, Positive
from dp_sweeps.spec.shape import CLASSIFIER, ModelSpec, WeightsInfo, WeightsRef

if TYPE_CHECKING:
    from dp_sweeps.learners.head_trainer import HeadTrainer
    from dp_sweeps.training.placement import Placement

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# The architectures whose stock classifier can be made to pool as the head does. `head_export.py` says how.
_FAMILIES = ("Bert", "Roberta", "XLMRoberta", "Camembert")
_POOLING_FILE = "1_Pooling/config.json"  # where Sentence Transformers records how a model was trained


class HeadSpec(PrivateSpec):
    model: str = ENCODER
    sampling: Annotated[Sampling, AnyCase] = "deterministic"  # Each worker then keeps the same people.
    steps: Count = 40
    log_every: Count | None = 20
    learning_rate: Positive = 1.25  # about how far the noise of the whole run moves each weight
    clip_norm: ClipNorm = 0.35


class HeadLearner(Learner):
    name: ClassVar[str] = "head"
    spec_type: ClassVar[type[PrivateSpec]] = HeadSpec

    shape: ModelSpec  # of the encoder, with the labels
    pooling: Literal["mean", "first"]  # which of the tokens' states make a text's features
    records_per_step: Count = 64  # An individual with more gives another draw of them to each step.
    optimizer: OptimizerSpec = OptimizerSpec(name="momentum", betas=(0.7, 0.999), average=0.15)

    @classmethod
    def of(cls, spec: HeadSpec, manifest: Manifest, find: FindWeights) -> Self:
        if manifest.kind != "labelled":
            raise InputError(f"A head learns text with one label each, and this data is {manifest.form}.")
        shape = find(WeightsRef(pretrained=spec.model)).shape.at_length(manifest.seq_len)
        start = shape.pretrained
        assert start
        assert shape.task == CLASSIFIER
        if start.architecture.partition("For")[0] not in _FAMILIES:
            raise InputError(
                f"A head needs an encoder of the BERT, RoBERTa or XLM-R family, and {start.name} is none. "
                f"Choose one such as {ENCODER}, or give {flag('flops')} to fine-tune this model."
            )
        return cls(
            shape=shape, pooling=_pooling(start), learning_rate=spec.learning_rate, clip_norm=spec.clip_norm
        )

    @property
    def trained(self) -> Trained:
        assert self.shape.pretrained
        return Trained(
            model=self.shape.pretrained.architecture,
            task=CLASSIFIER,
            params=self.shape.params,
            trained_params=(len(self.shape.labels) + 1) * (self.shape.width + 1),  # with the features' centre
            frozen=("the encoder",),
            lora=None,
            optimizer=self.optimizer.title,
            sequences_per_step=self.records_per_step,
        )

    def trainer(self, manifest: Manifest, mechanism: Mechanism, placement: "Placement") -> "HeadTrainer":
        from dp_sweeps.learners.head_trainer import HeadTrainer

        return HeadTrainer(self, manifest, placement)

    def export(self, dataset: Dataset, merge: bool) -> Export:
        from dp_sweeps.learners.head_export import HeadExport

        return HeadExport(self, dataset)

    @property
    def starting_weights(self) -> WeightsInfo | None:
        return self.shape.pretrained

    @property
    def title(self) -> str:
        return f"head on {self.shape.name}"

    def check_public(self, public: Dataset) -> None:
        public.manifest.check_scores(self.shape)


def _pooling(start: WeightsInfo) -> Literal["mean", "first"]:
    """The first token's state if the encoder was trained to be read there, and otherwise the mean."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    file = Path(start.address, _POOLING_FILE)
    with suppress(EntryNotFoundError, FileNotFoundError):
        if start.revision:
            file = Path(hf_hub_download(start.address, _POOLING_FILE, revision=start.revision))
        settings = json.loads(file.read_bytes())
        if settings.get("pooling_mode_cls_token") or settings.get("pooling_mode") == "cls":
            return "first"
    return "mean"
