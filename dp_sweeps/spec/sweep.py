"""A sweep's settings, and the runs that they stand for."""

import math
import re
from collections.abc import Callable, Iterator
from itertools import pairwise, product
from typing import Annotated, Any, NamedTuple, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from dp_sweeps.spec import Count, InputError, NonNegative, Positive, Settings, Whole, flag, suggestion
from dp_sweeps.spec.run import Bands, ClipNorm, Execution, OptimizerSpec, Recipe, RunSpec, SweepOptimization
from dp_sweeps.spec.shape import ModelSpec, NameOrWeights, ResolvedWeights, Variant, WeightsRef, shape_named


class Aim(Settings):
    """The budget of the private run that a sweep is meant to plan. It is given whole, or not at all."""

    epsilon: Positive | None = None
    delta: Positive = 1e-8
    individuals: Count | None = None
    flops: Positive | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        missing = [flag(name) for name in ("epsilon", "individuals", "flops") if not getattr(self, name)]
        if missing and (self.epsilon or self.individuals or self.flops):
            raise InputError(f"to aim the sweep at one plan, also give {' and '.join(missing)}.")
        return self


class Adaptive(Aim):
    """What an adaptive sweep may spend, and when it has done enough."""

    budget: Positive | None = None  # in FLOPs
    compute_fraction: Positive | None = None  # or as a share of the whole grid's
    target_error: Positive | None = None

    @model_validator(mode="after")
    def _has_an_end(self) -> Self:
        if self.budget and self.compute_fraction:
            raise InputError(f"give {flag('budget')} or {flag('compute_fraction')}, not both.")
        if not (self.budget or self.compute_fraction or self.target_error):
            raise InputError(
                f"say when the sweep ends: give {flag('budget')} in FLOPs, {flag('compute_fraction')} or "
                f"{flag('target_error')}. ({flag('flops')} is the compute of the private run.)"
            )
        for name in ("compute_fraction", "target_error"):
            if (share := getattr(self, name) or 0) > 1:
                raise InputError(f"{flag(name)} is a share up to 1. For {share:g}%, write {share / 100:g}.")
        return self


MAX_RUNS = 100_000
MAX_POINTS = 20_000  # in one run's curve


def _listed(given: Any) -> Any:
    """Accept one value, or text with commas between values, in place of a list."""
    if isinstance(given, str):
        return [part.strip() for part in given.split(",") if part.strip()]
    return given if isinstance(given, list | tuple) else [given]


T = TypeVar("T")
Axis = Annotated[
    list[T],
    Field(min_length=1),
    BeforeValidator(_listed),
    AfterValidator(lambda axis: list(dict.fromkeys(axis))),
]


def _ungrouped(given: Any) -> Any:
    if isinstance(given, str) and re.fullmatch(r"0\d\d", given):
        raise InputError("a comma separates the values of a list. Write 1024, not 1,024.")
    return given


Size = Annotated[Count, BeforeValidator(_ungrouped)]
PLURALS = {"batch_size": "batch_sizes", "seq_len": "seq_lens", "model": "models"}


def _one_model_each(given: Any) -> Any:
    """A list of weights, of adapters or of ranks stands for one model each, with the same other settings."""
    models = _listed(given)
    for path in (("pretrained",), ("lora",), ("lora", "rank"), ("lora", "r")):
        models = [one for model in models for one in _each_of(model, *path)]
    return models


def _each_of(settings: Any, key: str, *deeper: str) -> list[Any]:
    """A copy of `settings` for each item of the list at that path of keys, if there is such a list."""
    if not isinstance(settings, dict) or key not in settings:
        return [settings]
    value = settings[key]
    values = _each_of(value, *deeper) if deeper else value if isinstance(value, list) else [value]
    return [settings | {key: one} for one in values]


class RateSearch(Settings):
    """In each cell, at most `trials` learning rates between `low` and `high`, at half-powers of two."""

    low: Positive
    high: Positive
    trials: Count = 5

    @model_validator(mode="after")
    def _holds_a_rate(self) -> Self:
        if not self.half_octaves:
            raise InputError(f"no power of √2 lies from low ({self.low:g}) up to high ({self.high:g}).")
        return self

    @property
    def half_octaves(self) -> range:
        """Each k for which the rate 2^(k/2) may be tried."""
        first = math.ceil(2 * math.log2(self.low) - 1e-9)
        last = math.floor(2 * math.log2(self.high) + 1e-9)
        return range(first, last + 1)


Rates = Annotated[
    Annotated[Axis[Positive], Tag("<grid>")] | Annotated[RateSearch, Tag("<search>")],
    Discriminator(lambda given: "<search>" if isinstance(given, dict | RateSearch) else "<grid>"),
]
Seeds = Axis[Annotated[Whole, Field(lt=2**32)]]  # torch uses 32 bits of a seed


class _Axes(Settings):
    @model_validator(mode="before")
    @classmethod
    def _singular_or_plural(cls, given: Any) -> Any:
        """Accept a singular key, under which 1,024 is one number. If both are given, the later one wins."""
        if not isinstance(given, dict):
            return given
        return {
            PLURALS.get(key, key): [value] if key in PLURALS and isinstance(value, str) else value
            for key, value in given.items()
        }


class Probe(_Axes):
    """A small grid beside the main one. It takes each setting that it leaves out from the main grid."""

    models: Axis[str] | None = None  # some of the sweep's models, by name
    noise_batch_ratios: Axis[NonNegative] | None = None
    learning_rates: Rates | None = None
    batch_sizes: Axis[Size] | None = None
    bands: Axis[Bands] | None = None
    optimizer: OptimizerSpec | None = None
    steps: Count | None = None
    seeds: Seeds | None = None


class Cell(NamedTuple):
    """A place in a grid. Its runs differ in learning rate and seed alone."""

    grid: "SweepSpec"
    shape: ModelSpec
    noise_batch_ratio: float
    clip_norm: float
    batch_size: int
    bands: int

    @property
    def most_runs(self) -> int:
        """Exact for a list of rates; a search may finish sooner."""
        return self.grid.rates_per_cell * len(self.grid.seeds)

    @property
    def run_flops(self) -> float:
        return self.grid.example_flops(self.shape) * self.batch_size * self.grid.steps

    @property
    def most_flops(self) -> float:
        return self.most_runs * self.run_flops

    def runs_at(self, fingerprint: str, rate: float) -> list[RunSpec]:
        """One run for each seed."""
        grid = self.grid
        recipe = Recipe(shape=self.shape, learning_rate=rate, clip_norm=self.clip_norm, **grid.optimization)
        return [
            RunSpec(
                fingerprint=fingerprint,
                recipe=recipe,
                batch_size=self.batch_size,
                steps=grid.steps,
                noise_batch_ratio=self.noise_batch_ratio,
                seed=seed,
                log_every=grid.steps_per_point,
                evaluated_as=grid.evaluated_as,
                bands=self.bands,
            )
            for seed in grid.seeds
        ]


def _fitting_a_path(name: Any) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,99}", str(name)):
        raise InputError(f"{name!r} cannot name a sweep. Use up to 100 letters, digits, '-', '_' and '.'.")
    return str(name)


class SweepSpec(SweepOptimization, _Axes):
    name: Annotated[str, BeforeValidator(_fitting_a_path)]
    data: str
    models: Annotated[Axis[NameOrWeights], BeforeValidator(_one_model_each)]
    main_models: Axis[str] | None = None  # The other models run only in the probes that name them.
    noise_batch_ratios: Axis[NonNegative]
    learning_rates: Rates
    batch_sizes: Axis[Size]
    seq_lens: Axis[Annotated[Size, Field(ge=3)]] | None = None  # by default, the data's own
    steps: Count
    bands: Axis[Bands] = Field(default=[1])
    probes: Annotated[list[Probe], Field(max_length=100)] = Field(default=[])
    seeds: Seeds = Field(default=[0])
    clip_norms: Axis[ClipNorm] = Field(default=[1.0])
    variant: Variant = "bert"
    tied: bool | None = None  # tied, unless the engine is Opacus
    log_every: Count | None = None
    eval_sequences: Count | None = None  # in each `eval_loss`
    note: str | None = None
    adaptive: Adaptive | None = None
    execution: Execution = Execution()

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if self.tied and self.execution.engine == "opacus":
            raise InputError("Opacus's ghost clipping cannot handle tied embeddings. Set `tied: false`.")
        runs = 0
        for grid in self.grids:
            cells = len(grid.models) * len(grid.noise_batch_ratios) * len(grid.clip_norms) * len(grid.bands)
            sizes = len(grid.batch_sizes) * len(grid.seq_lens or [0])
            runs += cells * sizes * grid.rates_per_cell * len(grid.seeds)
        if runs > MAX_RUNS:
            raise InputError(f"this grid has {runs:,} runs, and the limit is {MAX_RUNS:,}.")
        if self.steps > MAX_POINTS * self.steps_per_point:
            raise InputError(f"a curve has at most {MAX_POINTS:,} points. Raise log_every.")
        if any(grid.steps > self.steps for grid in self.grids):
            raise InputError(f"a probe has more steps than the main grid's {self.steps:,}.")
        if self.adaptive and self.probes:
            raise InputError("an adaptive sweep chooses its own runs, so it takes no `probes`.")
        for axis in ("seq_lens", "batch_sizes", "clip_norms", "bands"):
            if self.adaptive and len(getattr(self, axis) or ()) > 1:
                raise InputError(f"an adaptive sweep measures one law, so `{axis}` must hold one value.")
        return self

    @property
    def grids(self) -> list["SweepSpec"]:
        """The main grid, then each probe's. All have one schedule and one spacing of rows."""
        shared = {"probes": [], "log_every": self.steps_per_point, **self.optimization}
        changes = ({key: value for key, value in probe if value is not None} for probe in self.probes)
        return [self, *(self.model_copy(update=shared | change) for change in changes)]

    def cells(self, shapes: list[ModelSpec]) -> Iterator[Cell]:
        """Each cell once, from the first grid that has it. Large models, which fail most, come first."""
        seen = set()
        for grid, probe in zip(self.grids, (Probe(), *self.probes), strict=True):
            names = probe.models or self.main_models
            chosen = _named(names, shapes) if names else shapes
            axes = reversed(chosen), grid.batch_sizes, grid.bands, grid.noise_batch_ratios, grid.clip_norms
            for shape, batch_size, bands, ratio, clip_norm in product(*axes):
                cell = Cell(grid, shape, ratio, clip_norm, batch_size, bands)
                place = (grid.optimizer, *cell[1:])
                if place not in seen:
                    seen.add(place)
                    yield cell

    @property
    def rates_per_cell(self) -> int:
        rates = self.learning_rates
        return min(rates.trials, len(rates.half_octaves)) if isinstance(rates, RateSearch) else len(rates)

    @property
    def batch_size(self) -> int:
        """The largest batch size, at which the law is fitted."""
        return max(self.batch_sizes)

    def label(self, run: RunSpec) -> str:
        """The run's own label, with its length, batch size and optimizer where those tell it from others."""
        label = run.label + (f" length={run.recipe.shape.seq_len}" if len(self.seq_lens or ()) > 1 else "")
        label += f" batch={run.batch_size}" if self.batch_sizes != [run.batch_size] else ""
        return label + (f" {run.recipe.optimizer.label}" if run.recipe.optimizer != self.optimizer else "")

    @property
    def steps_per_point(self) -> int:
        return self.log_every or max(1, min(100, self.steps // 40), math.ceil(self.steps / MAX_POINTS))

    @property
    def evaluated_as(self) -> int | None:
        """The batch size that gets `eval_sequences`: a run evaluates a tenth of what it trains on."""
        return self.eval_sequences and math.ceil(10 * self.eval_sequences / self.steps_per_point)

    @property
    def optimization(self) -> dict[str, Any]:
        return self.fields_of(SweepOptimization) | {"schedule": self.schedule_for(self.steps)}

    def with_weights(self, find: Callable[[WeightsRef], ResolvedWeights]) -> Self:
        """This spec with its pretrained weights read by `find`. Call it before `shapes`."""
        models = [find(model) if isinstance(model, WeightsRef) else model for model in self.models]
        found = [model.shape.pretrained for model in models if isinstance(model, ResolvedWeights)]
        named = [model if isinstance(model, str) else model.named_apart(found) for model in models]
        return self.changed(models=named)

    def shapes(self, vocab_size: int, seq_len: int, ends: bool = False) -> list[ModelSpec]:
        """Each model at each length, for data of this vocabulary and length."""
        lengths = self.seq_lens or [seq_len]
        if max(lengths) > seq_len:
            raise InputError(
                f"The sweep has sequences of {max(lengths):,} tokens, and the data's have {seq_len:,}. "
                f"Prepare the text with {flag('seq_len', max(lengths))}: shorter ones are cut from those."
            )
        shapes = (shape.for_data(ends) for length in lengths for shape in self._shapes_at(vocab_size, length))
        return sorted(shapes, key=lambda shape: (shape.params, shape.name, shape.seq_len))

    def _shapes_at(self, vocab_size: int, seq_len: int) -> set[ModelSpec]:
        tied = self.execution.engine != "opacus" if self.tied is None else self.tied
        shapes = {shape_named(name, self.variant, vocab_size, seq_len, tied) for name in self.models}
        if len({bool(shape.labels) for shape in shapes}) > 1:
            raise InputError(
                "`models` mixes classifiers and language models, whose losses differ. Sweep them apart."
            )
        if len({shape.causal for shape in shapes if not shape.labels}) > 1:
            raise InputError(
                "`models` mixes decoders and masked models, whose losses do not compare. Sweep them apart."
            )
        pretrained = sorted((shape for shape in shapes if shape.pretrained), key=lambda shape: shape.name)
        for one, other in pairwise(pretrained):
            if one.name == other.name:
                raise InputError(f"Two models are called {one.name}. Give one of them another `name`.")
        ours = [shape.name for shape in pretrained if not shape.runs_their_code]
        if ours and self.execution.engine == "opacus":
            raise InputError(
                f"{ours[0]} runs on the one-pass engine. Leave `engine` out: each model gets its own."
            )
        return shapes


def _named(names: list[str], shapes: list[ModelSpec]) -> list[ModelSpec]:
    known = {shape.name.casefold(): shape.name for shape in shapes}
    if unknown := [name for name in names if name.casefold() not in known]:
        hint = suggestion(unknown[0], known.values()) or f" It has {', '.join(known.values())}."
        raise InputError(f"The spec names {unknown[0]!r}, which is none of the sweep's models.{hint}")
    return [shape for shape in shapes if shape.name.casefold() in map(str.casefold, names)]
