"""A fitted law: loss, its interval and the best learning rate, for any model size, steps and noise."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial, reduce
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field

from dp_sweeps.law.backtest import Coverage, IntervalModel, Score
from dp_sweeps.law.effects import Effects, RunPoint
from dp_sweeps.law.forms import Form, Kriged, PerModelForms, loss_at_depth
from dp_sweeps.law.numerics import Array, Floats, Mask, broadcast
from dp_sweeps.law.rates import PerModelRates, Rates
from dp_sweeps.law.tidy import Finding
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.spec import InputError, Settings, flag, show_list, suggestion
from dp_sweeps.spec.run import PAPER_OPTIMIZER, OptimizerSpec
from dp_sweeps.spec.shape import ModelSpec, shape_named
from dp_sweeps.store.curves import Provenance, size_keys
from dp_sweeps.store.files import Format, Location, StrPath, locate

LAW = Format("law", 3)
_ROUNDING = 0.01  # A parameter count that is this close to a pretrained model's stands for that model.
_DEPTH_DOUBT = 0.02  # An interval widens by this in log loss for each doubling past the measured depths.
_AS_TESTED = "It follows the law's errors on any held-out runs, and widens away from the measured ones."
_OTHER_DEPTH = "It is this wide because no model of this depth was measured."


class Throughput(Settings):
    """The median speed of one model's runs on one kind of device."""

    model: str
    params: int
    seq_len: int
    device: str  # "cpu", or the GPU's name
    devices: float  # cores or GPUs that a run held, shares of a GPU included
    examples_per_s: float  # of such a run, on all its devices together


class RawCurve(Settings):
    """Some of one run's rows, as measured, beside the smoothed curve at the same steps."""

    params: float  # a pretrained model's is its size key
    batch_size: int
    noise_batch_ratio: float
    learning_rate: float
    seed: str
    steps: Array
    loss: Array
    smoothed: Array


class Evidence(Settings):
    """What a law keeps of its curves, so that its file alone is enough for a report."""

    rows: int
    curves: tuple[RawCurve, ...]
    findings: tuple[Finding, ...]
    held_out: dict[str, list[float] | list[str]]  # the backtest's table, column by column


class _Given(NamedTuple):
    """The arguments of `Law.given`."""

    batch_size: Any = None
    bands: Any = None
    optimizer: OptimizerSpec | None = None
    layers: Any = None


class Law(Settings):
    """L(M, T, σ̄) at the best learning rate. Every method broadcasts its arguments, as numpy does.

    M is a parameter count. A measured model's name may stand for it, and must where several share that count.
    `given` gives the law at another batch size, number of bands, optimizer or depth.
    """

    name: str  # of the sweep or file that it was fitted to
    models: dict[str, int]  # each measured model's parameters, smallest first
    seq_len: int
    batch_size: int  # of the main grid, as are `bands` and `optimizer`
    bands: int = 1
    optimizer: OptimizerSpec = PAPER_OPTIMIZER
    effects: Effects | None = None
    clip_norm: float | None
    provenance: Provenance | None
    throughput: tuple[Throughput, ...]
    flat: bool  # no run learned more than word frequencies
    warnings: tuple[str, ...]
    backtest: dict[str, dict[str, Score]]  # by form, then by what was held out
    spread: IntervalModel
    form: Annotated[Form, Field(discriminator="name")] | PerModelForms
    coverage: Coverage
    rates: Rates | PerModelRates
    evidence: Evidence
    measure: Literal["loss", "eval_loss"] = "loss"  # the column of the curves that it predicts
    other_lengths: tuple["Law", ...] = ()  # This is only how they are stored. Use `at` and `by_length`.
    address: str | None = Field(default=None, exclude=True)  # where `load_law` found it
    version: str | None = Field(default=None, exclude=True)  # models:/NAME/VERSION, if it is registered
    conditions: _Given = Field(default=_Given(), exclude=True)

    @property
    def lengths(self) -> list[int]:
        return sorted(law.seq_len for law in (self, *self.other_lengths))

    @property
    def has_several_lengths(self) -> bool:
        return bool(self.other_lengths)

    def by_length(self) -> dict[int, "Law"]:
        """The law of each sequence length, shortest first."""
        return {length: self.at(length) for length in self.lengths}

    def said_of_lengths(self, messages: Mapping[int, Iterable[str]]) -> list[str]:
        """Each length's messages, each once. One that holds at only some of the lengths names them."""
        lengths = defaultdict(list)
        for length, own in messages.items():
            for message in own:
                lengths[message].append(length)
        return [
            message if len(where) >= len(self.lengths) else f"At {show_list(where)} tokens: {message}"
            for message, where in lengths.items()
        ]

    def at(self, seq_len: int | None) -> "Law":
        """The law of that sequence length. `None` gives this one."""
        if seq_len in (None, self.seq_len):
            return self
        others = {law.seq_len: law for law in self.other_lengths}
        if seq_len not in others:
            message = f"The law is for {show_list(self.lengths)} tokens, and says nothing of {seq_len}."
            raise InputError(message, field="seq_len")
        chosen = others.pop(seq_len)
        rest = self.changed(other_lengths=()), *others.values()
        return chosen.changed(other_lengths=rest, address=self.address, version=self.version)

    @property
    def recipes(self) -> dict[OptimizerSpec, tuple[int, int]]:
        """Each measured optimizer, with the fewest and the most bands that it ran with."""
        if self.effects:
            return dict(zip(self.effects.optimizers, self.effects.bands_ranges, strict=True))
        return {self.optimizer: (self.bands, self.bands)}

    @property
    def batch_sizes(self) -> tuple[int, int] | None:
        """The range of the measured batch sizes, or `None` if there was only one."""
        return self.effects.batch_sizes if self.effects and len({*self.effects.batch_sizes}) > 1 else None

    @property
    def depths(self) -> tuple[int, int] | None:
        """The range of the measured depths, or `None` if the law knows no effect of depth."""
        layers = self.form.layers if isinstance(self.form, Kriged) else None
        return None if layers is None else (int(layers.min()), int(layers.max()))

    def measured_layers(self, params: int) -> int:
        """The depth of the measured model of that size, or 1 if the law knows no effect of depth."""
        if not isinstance(self.form, Kriged) or self.form.layers is None:
            return 1
        return round(np.interp(params, self.form.params, self.form.layers))

    def given(
        self,
        batch_size: ArrayLike | None = None,
        bands: ArrayLike | None = None,
        optimizer: OptimizerSpec | None = None,
        layers: ArrayLike | None = None,
    ) -> "Law":
        """The law of runs with these settings, which broadcast with the arguments of its methods.

        By default they are the main grid's batch size and optimizer, the fewest bands that were measured, and
        the depth of the measured models of about that size. A law that did not vary the batch size or the
        depth ignores them. Bands and optimizers that it did not measure are refused.
        """
        chosen = optimizer or self.optimizer
        if chosen not in self.recipes:
            known = " and ".join(each.label for each in self.recipes)
            message = f"The law was measured with {known}, not {chosen.label}. Add runs of it to the sweep."
            raise InputError(message, field="optimizer")
        for name, value in (("batch_size", batch_size), ("layers", layers)):
            if value is not None and not np.all(np.asarray(value) >= 1):
                raise InputError(f"{name} must be 1 or more.", field=name)
        low, high = self.recipes[chosen]
        if bands is not None and not np.all((np.asarray(bands) >= low) & (np.asarray(bands) <= high)):
            span = f"{low} to {high} bands" if low < high else f"{low} band{'s' if low > 1 else ''}"
            raise InputError(
                f"The law measured {chosen.label} with {span}. Other bands need other learning rates, so "
                "sweep with `bands` to know them.",
                field="bands",
            )
        given = _Given(
            batch_size if self.batch_sizes else None, bands, chosen, layers if self.depths else None
        )
        return self.changed(conditions=given)

    def of_run(self, mechanism: Mechanism, optimizer: OptimizerSpec, shape: ModelSpec | None) -> "Law":
        return self.given(mechanism.batch_size, mechanism.bands, optimizer, shape.layers if shape else None)

    def trained(self, params: Floats) -> Floats:
        """How many parameters get noise, in models of these sizes."""
        if not (self.per_model and self.provenance):
            return params
        counts = [self.provenance.shapes[name].trained_params for name in self.sizes]
        return np.interp(params, list(self.sizes.values()), counts)

    @property
    def per_model(self) -> bool:
        """Whether its models are pretrained, so that a plan can take no other size."""
        return isinstance(self.form, PerModelForms)

    @property
    def sizes(self) -> dict[str, float]:
        """The M of each measured model. It is the parameter count, or a pretrained model's `size_keys`."""
        keys = size_keys(self.provenance.shapes) if self.provenance else {}
        return {name: keys.get(name, params) for name, params in self.models.items()}

    def size_of(self, model: str, params: int) -> float:
        """The M of a model that may or may not be one of those measured."""
        return self.sizes[model] if self.models.get(model) == params else params

    def new_shape(self, name: str) -> ModelSpec | None:
        """The model of that name in the measured ones' family, if it is a shape that was not measured."""
        like = next(iter(self.provenance.shapes.values()), None) if self.provenance else None
        if like is None or self.per_model:
            return None
        with suppress(InputError):
            shape = shape_named(name, like.variant, like.vocab_size, like.seq_len, like.tied)
            if shape.name not in self.models and shape.variant == like.variant:
                return shape
        return None

    @property
    def sequences_per_step(self) -> int:
        return self.provenance.sequences_per_step if self.provenance else 1

    @property
    def params_range(self) -> tuple[int, int]:
        return min(self.models.values()), max(self.models.values())

    @property
    def steps_range(self) -> tuple[int, int]:
        return round(self.coverage.first_step), round(self.coverage.last_step.max())

    @property
    def noise_batch_ratio_range(self) -> tuple[float, float]:
        """The range that the main grid measured. Other bands shift it, as `equivalent_ratio` says."""
        return float(self.coverage.ratios[0]), float(self.coverage.ratios[-1])

    def loss(self, params: ArrayLike, steps: ArrayLike, noise_batch_ratio: ArrayLike) -> Floats:
        """The predicted loss. In the main grid it never rises with steps and never falls with noise."""
        main = partial(loss_at_depth, self.form, self.conditions.layers)
        point = self._point(params, steps, noise_batch_ratio)
        return self.effects.loss(point, main) if self.effects else main(*point[:3])

    def equivalent_ratio(self, params: ArrayLike, steps: ArrayLike, noise_batch_ratio: ArrayLike) -> Floats:
        """The noise-batch ratio that does as much harm with the main grid's bands and optimizer."""
        return self._in_main_grid(self._point(params, steps, noise_batch_ratio))[2]

    def interval(
        self, params: ArrayLike, steps: ArrayLike, noise_batch_ratio: ArrayLike
    ) -> tuple[Floats, Floats]:
        """The 90% prediction interval, calibrated on the backtest."""
        half_widths = self._half_widths(self._point(params, steps, noise_batch_ratio))
        factor = np.exp(reduce(np.hypot, half_widths.values()))
        loss = self.loss(params, steps, noise_batch_ratio)
        return loss / factor, loss * factor

    def interval_reason(self, params: ArrayLike, steps: ArrayLike, ratio: ArrayLike) -> NDArray[np.str_]:
        """A sentence on what widens the interval most."""
        half_widths = self._half_widths(self._point(params, steps, ratio))
        return np.array(list(half_widths))[np.argmax(broadcast(*half_widths.values()), axis=0)]

    def _half_widths(self, point: RunPoint) -> dict[str, Floats]:
        """The interval's independent parts, in log loss, each under a sentence that explains it."""
        parts = {
            _AS_TESTED: self.spread.half_width(self.coverage.distances(*self._in_main_grid(point))),
            _OTHER_DEPTH: _DEPTH_DOUBT * _past(self.conditions.layers, self.depths),
        }
        if self.effects:
            parts[self.effects.reason] = self.effects.half_width(point, self.form.loss)
        return parts

    def learning_rate(self, params: ArrayLike, steps: ArrayLike, noise_batch_ratio: ArrayLike) -> Floats:
        """The best peak rate, under the sweep's schedule."""
        point = self._point(params, steps, noise_batch_ratio)
        if self.effects:
            return self.effects.learning_rate(point, self.rates.best)
        return self.rates.best(*point[:3])

    def learning_rate_at_edge(self, params: ArrayLike, steps: ArrayLike, ratio: ArrayLike) -> Mask:
        return self.rates.at_edge(*self._in_main_grid(self._point(params, steps, ratio)))

    def extrapolated(
        self, params: ArrayLike, steps: ArrayLike, noise_batch_ratio: ArrayLike
    ) -> dict[str, Mask]:
        """For each argument, where it lies outside what was measured. Holes at the grid's edge count."""
        point = self._point(params, steps, noise_batch_ratio)
        far = self.coverage.distances(*self._in_main_grid(point))
        beyond = {
            "params": far["larger"] + far["smaller"] > 0,
            "steps": far["later"] + far["earlier"] > 0,
            "noise_batch_ratio": far["more noise"] + far["less noise"] > 0,
        }
        for name, measured in (("batch_size", self.batch_sizes), ("layers", self.depths)):
            value = getattr(self.conditions, name)
            if value is not None:
                beyond[name] = np.broadcast_to(_past(value, measured) > 0, point.steps.shape)
        return beyond

    def predict(self, params: ArrayLike, steps: ArrayLike, noise_batch_ratio: ArrayLike) -> dict[str, Any]:
        """The loss, its interval, the best learning rate, and where they are extrapolated."""
        if self.per_model and np.size(params):
            params = np.vectorize(self._size_meant, otypes=[float])(params)
        point = params, steps, noise_batch_ratio
        low, high = self.interval(*point)
        return {
            "loss": self.loss(*point),
            "low": low,
            "high": high,
            "learning_rate": self.learning_rate(*point),
            "learning_rate_at_edge": self.learning_rate_at_edge(*point),
            "extrapolated": self.extrapolated(*point),
        }

    def is_unmeasured(self, params: Any) -> bool:
        """Whether it is a size that was not measured, of a pretrained family that the law spans."""
        if isinstance(params, str) or not isinstance(self.form, PerModelForms) or self.form.family is None:
            return False
        return all(abs(params / count - 1) > _ROUNDING for count in self.models.values())

    def _size_meant(self, given: Any) -> float:
        return float(given) if self.is_unmeasured(given) else self.sizes[str(self.models_named(given))]

    def models_named(self, given: ArrayLike) -> NDArray[np.str_]:
        """The measured models that names or parameter counts stand for."""
        distinct, place = np.unique(given, return_inverse=True)
        names = [
            self._called(one) if isinstance(one, str) else self._of_size(one) for one in distinct.tolist()
        ]
        return np.array(names, dtype=str)[place].reshape(np.shape(given))

    def _called(self, typed: str) -> str:
        alike = [name for name in self.models if name.casefold() == typed.strip().casefold()]
        if typed not in self.models and len(alike) != 1:
            hint = suggestion(typed, self.models)
            raise InputError(f"The law has no model {typed!r}.{hint} It has {', '.join(self.models)}.")
        return typed if typed in self.models else alike[0]

    def _of_size(self, params: float) -> str:
        """The model with about that many parameters. It is an error if that fits several."""
        _checked(params, 1, 0)
        exact = [name for name, count in self.models.items() if count == params]
        near = exact or [name for name, count in self.models.items() if abs(params / count - 1) <= _ROUNDING]
        if not near:
            known = ", ".join(f"{name} (params {size})" for name, size in self.models.items())
            raise InputError(f"This law holds only for its pretrained models: {known}.")
        if len(near) > 1:
            names = " or ".join(map(repr, near))
            raise InputError(f"{params:,.0f} parameters could mean {names}. Name one with {flag('model')}.")
        return near[0]

    def _point(self, params: ArrayLike, steps: ArrayLike, ratio: ArrayLike) -> RunPoint:
        given = np.asarray(params)
        if given.size and isinstance(given.flat[0], str):
            params = np.vectorize(self.sizes.__getitem__, otypes=[float])(self.models_named(params))
        place = _checked(params, steps, ratio)
        for name, size in self.sizes.items() if self.per_model else ():
            if size != self.models[name] and (place[0] == self.models[name]).any():
                self._of_size(self.models[name])  # It refuses a count that several models share.
        batch_size, bands, optimizer, layers = self.conditions
        optimizer = optimizer or self.optimizer
        variation = (
            self.batch_size if batch_size is None else batch_size,
            self.recipes[optimizer][0] if bands is None else bands,
            list(self.recipes).index(optimizer),
        )
        # The depth is no part of a point, but the point must broadcast with it.
        *fields, _ = broadcast(*place, *variation, self.trained(place[0]), 1 if layers is None else layers)
        return RunPoint(*fields)

    def _in_main_grid(self, point: RunPoint) -> tuple[Floats, Floats, Floats]:
        ratio = self.effects.equivalent_ratio(point) if self.effects else point.ratio
        return point.params, point.steps, ratio

    def save(self, path: StrPath) -> None:
        LAW.write(locate(path), self.model_dump(), indent=None)

    @classmethod
    def load(cls, path: Location) -> Self:
        body = LAW.read(path)
        try:
            law = cls.model_validate(body)
            for each in law.by_length().values():  # A prediction fails if its tables do not match.
                each.predict(list(each.models)[-1], each.steps_range[1], 0)
        except (ValueError, LookupError):
            raise InputError(f"The law file {path} is damaged. Run `dp-sweeps fit` again.") from None
        return law


def _past(value: ArrayLike | None, measured: tuple[int, int] | None) -> Floats:
    """How many doublings `value` lies outside the measured range."""
    if value is None or measured is None:
        return np.zeros(())
    return abs(np.log2(np.divide(value, np.clip(value, *measured))))


def _checked(params: ArrayLike, steps: ArrayLike, ratio: ArrayLike) -> tuple[Floats, Floats, Floats]:
    params, steps, ratio = broadcast(params, steps, ratio)
    for name, values in (("params", params), ("steps", steps), ("noise_batch_ratio", ratio)):
        may_be_zero = name == "noise_batch_ratio"
        fine = np.isfinite(values) & ((values >= 0) if may_be_zero else (values > 0))
        if not fine.all():
            bound = "0 or more" if may_be_zero else "above 0"
            message = f"{name} must be a finite number {bound}, not {values[~fine].flat[0]:g}."
            raise InputError(message, field=name)
    return params, steps, ratio
