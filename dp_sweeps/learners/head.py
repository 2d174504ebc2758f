"""The learner for a classifier's head: a linear layer on the features of a frozen text encoder.

Each record is encoded once, and every individual is in every step. With so few weights to perturb, this comes
far closer to the accuracy without privacy than fine-tuning does at the same ε.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from dp_sweeps.data.dataset import Dataset, Manifest
from dp_sweeps.data.tokenizer import BYTES
from dp_sweeps.learners.learner import Export, FindWeights, Learner
from dp_sweeps.ledger.joining import statement_of_weights
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.privacy.statement import Trained
from dp_sweeps.spec import AnyCase, Count, InputError, Positive, Settings, flag
from dp_sweeps.spec.run import ClipNorm, OptimizerSpec, PrivateSpec, Sampling
from dp_sweeps.spec.shape import ModelSpec, WeightsInfo, WeightsRef
from dp_sweeps.store.files import locate
from dp_sweeps.tasks import task_of
from dp_sweeps.tasks.labelled import Classifier

if TYPE_CHECKING:
    from dp_sweeps.learners.head_trainer import HeadTrainer
    from dp_sweeps.training.placement import Placement

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TRIAL_STEPS = 4  # for each of several encoders: one for its centre, two gradients, and one for its accuracy
BYTES_PER_TOKEN = 8  # generous, for text that is stored as bytes and tokenised by each encoder
_STEPS = 40
# The model types whose stock classifier can be made to pool as the head does. `head_export.py` says how.
_FAMILIES = ("bert", "roberta", "xlm-roberta", "camembert", "distilbert", "mpnet")
_POOLING_FILE = "1_Pooling/config.json"  # where Sentence Transformers records how a model was trained


def _listed(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else [given]


class HeadSpec(PrivateSpec):
    model: Annotated[tuple[str, ...], BeforeValidator(_listed), Field(min_length=1)] = (ENCODER,)
    sampling: Annotated[Sampling, AnyCase] = "deterministic"  # Each worker then keeps the same people.
    steps: Count = _STEPS  # By default, the trials of several encoders are extra.
    log_every: Count | None = 20
    learning_rate: Positive = 1.25  # about how far the noise of the whole run moves each weight
    clip_norm: ClipNorm | None = None  # By default the task decides.

    @model_validator(mode="after")
    def _has_steps_for_the_trials(self) -> Self:
        trials = trial_steps(len(self.model))
        if "steps" not in self.model_fields_set:
            vars(self)["steps"] += trials
        if self.steps < trials + 2:
            raise InputError(f"steps: this head needs at least {trials + 2}.")
        return self


def trial_steps(encoders: int) -> int:
    return TRIAL_STEPS * encoders if encoders > 1 else 0


def takes_a_head(address: str) -> bool:
    from transformers import PretrainedConfig

    with suppress(OSError, ValueError):  # Loading the weights will say what is wrong.
        config = PretrainedConfig.get_config_dict(str(Path(address).expanduser()))[0]
        return config.get("model_type") in _FAMILIES and not config.get("is_decoder")
    return True


class FrozenEncoder(Settings):
    shape: ModelSpec  # with the labels
    pooling: Literal["mean", "first"]  # which of the tokens' states make a text's features

    @classmethod
    def at(cls, address: str, manifest: Manifest, find: FindWeights) -> Self:
        from dp_sweeps.training.weights import resolve_weights

        if not takes_a_head(address):
            raise InputError(
                f"A head needs an encoder of the BERT, RoBERTa, XLM-R, DistilBERT or MPNet family, and "
                f"{address} is none. Choose one such as {ENCODER}, or give {flag('flops')} to fine-tune it."
            )
        named = WeightsRef(pretrained=address)
        if manifest.tokenizer == BYTES:  # Such text is tokenised again, so any tokenizer suits it.
            head = task_of(manifest).head
            shape = resolve_weights(named, None, [], check=False, labels=manifest.labels).shape
            shape = shape.changed(head=head and head.name)
            shape = shape.at_length(max(manifest.seq_len // BYTES_PER_TOKEN, 3))
        else:
            shape = find(named).shape.at_length(manifest.seq_len)
        assert shape.pretrained
        return cls(shape=shape, pooling=_pooling(shape.pretrained))


class HeadLearner(Learner):
    name: ClassVar[str] = "head"
    spec_type: ClassVar[type[PrivateSpec]] = HeadSpec

    encoders: tuple[FrozenEncoder, ...]  # Of several, the run tries each and goes on with the best.
    records_per_step: Count = 64  # An individual with more gives another draw of them to each step.
    optimizer: OptimizerSpec = OptimizerSpec(name="momentum", betas=(0.7, 0.999), average=0.15)

    @classmethod
    def of(cls, spec: HeadSpec, manifest: Manifest, find: FindWeights) -> Self:
        head = task_of(manifest).head
        if not isinstance(head, Classifier):
            raise InputError(f"A head learns text with labels, and this data is {manifest.form}.")
        encoders = tuple(FrozenEncoder.at(address, manifest, find) for address in spec.model)
        clip_norm = spec.clip_norm or head.clip_norm
        return cls(encoders=encoders, learning_rate=spec.learning_rate, clip_norm=clip_norm)

    @property
    def shape(self) -> ModelSpec:
        return self.encoders[0].shape

    @property
    def width(self) -> int:
        """A narrower encoder's features are padded with zeros."""
        return max(each.shape.width for each in self.encoders)

    @property
    def outcomes(self) -> Sequence[Learner]:
        orders = (self.encoders[first:] + self.encoders[:first] for first in range(len(self.encoders)))
        return [self.changed(encoders=order) for order in orders]

    @property
    def released(self) -> Sequence[str]:
        centre = (
            "The mean of the encoder's features. It takes one of the T steps, in which each individual gives "
            "a vector of norm at most 1 in place of a gradient."
        )
        choice = (
            f"The choice among {', '.join(sorted(each.shape.name for each in self.encoders))}. Each took "
            f"{TRIAL_STEPS} of the T steps. In the last of those, each individual gave their accuracy, "
            "between 0 and 1, in place of a gradient."
        )
        return [centre, choice] if len(self.encoders) > 1 else [centre]

    @property
    def trained(self) -> Trained:
        assert self.shape.pretrained
        return Trained(
            model=self.shape.pretrained.architecture,
            task=self.shape.task,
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

    def check_before_paying(self) -> None:
        """The ledger counts the past of one set of starting weights."""
        for outcome in self.outcomes if len(self.encoders) > 1 else ():
            start = outcome.starting_weights
            if start and statement_of_weights(start.address, start.revision):
                raise InputError(f"{start.name} was trained privately, so give it as the only model.")

    def check_public(self, public: Dataset) -> None:
        public.manifest.check_scores(self.shape)


def _pooling(start: WeightsInfo) -> Literal["mean", "first"]:
    """The first token's state if the encoder was trained to be read there, and otherwise the mean."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    file = locate(start.address) / _POOLING_FILE
    with suppress(EntryNotFoundError, FileNotFoundError):
        if start.revision:
            file = Path(hf_hub_download(start.address, _POOLING_FILE, revision=start.revision))
        settings = json.loads(file.read_bytes())
        if settings.get("pooling_mode_cls_token") or settings.get("pooling_mode") == "cls":
            return "first"
    return "mean"
