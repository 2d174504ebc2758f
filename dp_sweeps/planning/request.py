"""The question that is put to the planner. It imports little, since the command line is built from it."""

from typing import Annotated, Literal, Self, get_args

from pydantic import model_validator

from dp_sweeps.options import BANDS_HELP, DELTA_HELP, EPSILON_HELP, INDIVIDUALS_HELP, Form, option
from dp_sweeps.privacy import limits
from dp_sweeps.spec import AnyCase, Count, InputError, NonNegative, Positive, Settings, flag
from dp_sweeps.spec.run import Bands, OptimizerSpec, PlannedSampling

Resource = Literal["compute", "epsilon", "individuals"]
RESOURCES: tuple[Resource, ...] = get_args(Resource)
Optimizer = Annotated[OptimizerSpec, Form("str | Mapping[str, Any]", "adam|adamw")]


class PlanningHints(Settings):
    """What the planner cannot find out by itself. `auto` passes these on."""

    memory: Positive | None = option(
        "One device's memory in GB, which limits the bands. Default: that of the device, if known, or 80.",
        None,
    )
    sequences_per_individual: Positive = option("How much text an individual has, to warn of its reuse.", 1.0)


class PlanOptions(PlanningHints):
    epsilon: Positive | None = option(EPSILON_HELP, None)
    delta: NonNegative = option(DELTA_HELP)
    individuals: Count | None = option(INDIVIDUALS_HELP, None)
    flops: Positive | None = option("The compute budget: 6 × params × tokens, or 4 × if frozen.", None)
    gpu_hours: Positive | None = option("The compute budget, in hours of the device.", None)
    target_loss: Positive | None = option(
        "Find the least ε, individuals or compute that reaches this loss. Leave that one out.", None
    )
    price: NonNegative | None = option("The price of one GPU-hour, in any currency.", None)
    device: str | None = option("A device that was measured, or a card such as H100.", None)
    max_params: Count | None = option("Cap the model's size, for cheap inference.", None)
    max_steps: Count | None = option("Cap the steps. Default: the most measured. More extrapolates.", None)
    min_batch_size: Count = option("Leave out smaller batches.", 1)
    sampling: Annotated[PlannedSampling, AnyCase] | None = option(
        "How batches are drawn. Default: the best.", None
    )
    bands: Bands | None = option(f"{BANDS_HELP} Default: the best.", None)
    optimizer: Optimizer | None = option("The optimizer: adam or adamw. Default: the best.", None)
    seq_len: Count | None = option("Tokens in a sequence. Default: the law's best, or with no law 512.", None)


class Request(PlanOptions):
    """ε, individuals and compute; or two of them and a target loss, to find the least of the third."""

    @model_validator(mode="after")
    def _is_one_question(self) -> Self:
        limits.check_budget(self.epsilon or 1, self.delta, self.individuals or 1)
        limits.check_within(flag("min_batch_size"), self.min_batch_size, limits.INDIVIDUALS)
        if self.flops and self.gpu_hours:
            raise InputError(f"give {flag('flops')} or {flag('gpu_hours')}, not both.")
        if self.bands and self.bands > 1 and self.sampling not in (None, "cyclic-poisson"):
            remedy = f"Leave out {flag('sampling')} or {flag('bands')}."
            raise InputError(f"{self.bands} bands need cyclic-poisson sampling. {remedy}")
        flags = {
            "epsilon": flag("epsilon"),
            "individuals": flag("individuals"),
            "compute": f"{flag('flops')} (or {flag('gpu_hours')})",
        }
        missing = [spelled for name, spelled in flags.items() if name in self.left_out]
        target = flag("target_loss")
        if self.target_loss is None and missing:
            raise InputError(f"give {' and '.join(missing)}. One budget may be left out for {target}.")
        if self.target_loss is not None and len(missing) != 1:
            raise InputError(
                f"with {target}, leave out exactly one of {', '.join(flags.values())}: it is the answer."
            )
        return self

    @property
    def memory_bytes(self) -> float:
        from dp_sweeps.planning.candidates import DEFAULT_MEMORY
        from dp_sweeps.planning.speed import card_named

        card = card_named(self.device)
        gigabytes = self.memory or (card and card.memory)
        return 1e9 * gigabytes if gigabytes else DEFAULT_MEMORY

    @property
    def left_out(self) -> list[Resource]:
        given = {"compute": self.flops or self.gpu_hours} | dict(self)
        return [name for name in RESOURCES if given[name] is None]
