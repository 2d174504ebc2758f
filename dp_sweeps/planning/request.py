"""The question put to the planner, checked."""

from typing import Annotated, Literal, Self, get_args

from pydantic import model_validator

from dp_sweeps.planning.candidates import DEFAULT_MEMORY
from dp_sweeps.planning.speed import card_named
from dp_sweeps.privacy import limits
from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.run import Bands, OptimizerSpec, PlannedSampling
from dp_sweeps.spec.settings import AnyCase, Count, NonNegative, Positive, Settings

Resource = Literal["compute", "epsilon", "individuals"]
RESOURCES: tuple[Resource, ...] = get_args(Resource)
_FLAGS = {"epsilon": "--epsilon", "individuals": "--individuals", "compute": "--flops (or --gpu-hours)"}


class Request(Settings):
    """ε, individuals and compute; or two of them and a target loss, to find the least of the third."""

    delta: NonNegative
    epsilon: Positive | None = None
    individuals: Count | None = None
    flops: Positive | None = None
    gpu_hours: Positive | None = None
    target_loss: Positive | None = None
    price: NonNegative | None = None
    device: str | None = None
    max_params: Count | None = None
    max_steps: Count | None = None
    min_batch_size: Count = 1
    sampling: Annotated[PlannedSampling, AnyCase] | None = None
    bands: Bands | None = None
    optimizer: OptimizerSpec | None = None
    memory: Positive | None = None  # in GB
    seq_len: Count | None = None
    sequences_per_individual: Positive = 1.0

    @model_validator(mode="after")
    def _is_one_question(self) -> Self:
        limits.check_budget(self.epsilon or 1, self.delta, self.individuals or 1)
        limits.check_within("--min-batch-size", self.min_batch_size, limits.INDIVIDUALS)
        if self.flops and self.gpu_hours:
            raise InputError("give --flops or --gpu-hours, not both.")
        missing = [flag for name, flag in _FLAGS.items() if name in self.left_out]
        if self.target_loss is None and missing:
            raise InputError(f"give {' and '.join(missing)}. One budget may be left out for --target-loss.")
        if self.target_loss is not None and len(missing) != 1:
            flags = ", ".join(_FLAGS.values())
            raise InputError(f"with --target-loss, leave out exactly one of {flags}: it is the answer.")
        return self

    @property
    def memory_bytes(self) -> float:
        card = card_named(self.device)
        return 1e9 * memory if (memory := self.memory or (card and card.memory)) else DEFAULT_MEMORY

    @property
    def left_out(self) -> list[Resource]:
        given = {"compute": self.flops or self.gpu_hours} | dict(self)
        return [name for name in RESOURCES if given[name] is None]
