"""The models, optimizers, samplings and bands that a plan may name."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

from dp_sweeps.law.law import Law
from dp_sweeps.spec import show_count
from dp_sweeps.spec.run import PAPER_OPTIMIZER, PLANNED_SAMPLINGS, OptimizerSpec, Sampling, state_bytes
from dp_sweeps.spec.shape import ModelSpec, show_frozen
from dp_sweeps.store.curves import example_flops

DEFAULT_MEMORY = 80e9  # bytes, of one device
_STATE_SHARE = 0.6  # of the memory; the rest is left for activations
_SIZE_STEP = 1.35  # about the factor between neighbouring sizes


class Choice(NamedTuple):
    """How a run is optimized and sampled, and over how many steps (`bands`) its noise is correlated."""

    optimizer: OptimizerSpec
    sampling: Sampling
    bands: int

    @property
    def recipe(self) -> tuple[OptimizerSpec, int]:
        """What a law's loss depends on. The sampling only decides how much noise is needed."""
        return self.optimizer, self.bands

    @property
    def is_the_papers(self) -> bool:
        return self.recipe == (PAPER_OPTIMIZER, 1)


def choices_of(
    law: Law,
    optimizer: OptimizerSpec | None = None,
    sampling: Sampling | None = None,
    bands: int | None = None,
) -> list[Choice]:
    """The choices that the law measured and that agree with the arguments.

    Unless `bands` is given, they have the fewest and the most measured bands, and the powers of two between.
    """
    choices = []
    for each, (low, high) in law.recipes.items():
        if optimizer in (None, each):
            counts = {bands} if bands else {low, high, *(2**power for power in range(high.bit_length()))}
            choices += choices_with(each, sorted(count for count in counts if low <= count <= high), sampling)
    if not choices:
        law.given(bands=bands or 1, optimizer=optimizer)  # It raises, and says what the law did measure.
    return choices


def choices_with(optimizer: OptimizerSpec, bands: Iterable[int], sampling: Sampling | None) -> list[Choice]:
    """Each number of bands with each sampling that can run it. Any sampling can run one band."""
    samplings = [sampling] if sampling else PLANNED_SAMPLINGS
    choices = []
    for count in bands:
        if count == 1:
            choices += [Choice(optimizer, name, 1) for name in samplings]
        elif sampling in (None, "cyclic-poisson"):
            choices.append(Choice(optimizer, "cyclic-poisson", count))
    return choices


@dataclass(frozen=True)
class Model:
    name: str
    params: int
    shape: ModelSpec | None
    size: float  # the M at which to read the law
    example_flops: float
    layers: int

    @classmethod
    def of(cls, law: Law, name: str, params: int, shape: ModelSpec | None) -> Self:
        layers = shape.layers if shape else law.measured_layers(params)
        flops = example_flops(law.provenance, name, params, law.seq_len)
        return cls(name, params, shape, law.size_of(name, params), flops, layers)

    @classmethod
    def without_law(cls, shape: ModelSpec, flops: float) -> Self:
        return cls(shape.name, shape.params, shape, shape.params, flops, shape.layers)

    @property
    def trained(self) -> int:
        return self.shape.trained_params if self.shape else self.params

    def state_bytes(self, choice: Choice) -> float:
        return state_bytes(self.params, self.trained, choice.optimizer, choice.bands)

    def fits(self, choice: Choice, memory: float) -> bool:
        return choice.bands == 1 or self.state_bytes(choice) <= _STATE_SHARE * memory


def describe_model(shape: ModelSpec | None, params: int) -> str:
    size = f"{show_count(params)} parameters"
    if shape is None:
        return size
    if not shape.pretrained:
        layers = "1 layer" if shape.layers == 1 else f"{shape.layers} layers"
        kind = "A decoder" if shape.causal else "An encoder"
        return f"{kind} of {layers}, {shape.width:,} wide, with {size}"
    trained = f"Pretrained, with {show_count(shape.trained_params)} of its {size} trained"
    if shape.rank:
        return f"{trained}, by an adapter of rank {shape.rank}"
    return f"{trained} (frozen: {', '.join(show_frozen(shape.pretrained.frozen)) or 'nothing'})"


def candidate_models(law: Law) -> list[Model]:
    """From the smallest to the largest. None lies outside the measured sizes."""
    shapes = law.provenance.shapes if law.provenance else {}
    measured = [Model.of(law, name, params, shapes.get(name)) for name, params in law.models.items()]
    measured.sort(key=lambda model: model.size)
    if any(shape.pretrained for shape in shapes.values()):  # no weights exist for a size in between
        return measured
    neighbours = list(pairwise(measured))
    for layers in {model.layers for model in measured} if law.depths else ():
        neighbours += pairwise(model for model in measured if model.layers == layers)
    between = {
        shape.params: Model.of(law, shape.name, shape.params, shape)
        for small, large in neighbours
        if small.shape and large.shape
        for shape in _between(small.shape, large.shape)
        if shape.params not in law.models.values()
    }
    return sorted([*measured, *between.values()], key=lambda model: model.params)


def width_step(heads: int, width: int) -> int:
    """Rotary positions need an even head width, and fast attention kernels want a multiple of 8."""
    return heads * (8 if width >= 32 * heads else 2)


def _between(small: ModelSpec, large: ModelSpec) -> Iterator[ModelSpec]:
    """Shapes whose depth, heads and width each lie between those of two measured ones."""
    sizes = {"layers", "heads", "width"}
    if small.model_dump(exclude=sizes) != large.model_dump(exclude=sizes):
        return
    parts = round(math.log(large.params / small.params) / math.log(_SIZE_STEP))
    narrow, wide = sorted((small.width, large.width))
    for part in range(1, parts):
        target, layers, heads, width = (
            round(getattr(small, size) ** (1 - part / parts) * getattr(large, size) ** (part / parts))
            for size in ("params", "layers", "heads", "width")
        )
        unit = width_step(heads, width)
        # Depth moves in whole layers, so the width makes up the difference.
        shapes = (
            small.changed(layers=layers, heads=heads, width=unit * units)
            for units in range(math.ceil(narrow / unit), wide // unit + 1)
        )
        shape = min(shapes, key=lambda shape: abs(math.log(shape.params / target)), default=small)
        if 1.05 * small.params < shape.params < large.params / 1.05:
            yield shape
