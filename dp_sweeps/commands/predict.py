"""`predict`: one run's loss, from a law."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, NotRequired, cast

from pydantic import PlainValidator

from dp_sweeps.commands.command import InWorkspace, Row, Warned, say
from dp_sweeps.commands.fit import LAW_HELP, AnyLaw, load_law, show_noise
from dp_sweeps.options import BANDS_HELP, Form, argument, option
from dp_sweeps.planning.request import Optimizer
from dp_sweeps.spec import Count, InputError, flag, parse_count, parse_number, show_count, show_power
from dp_sweeps.spec.numbers import show_as_power
from dp_sweeps.spec.run import OptimizerSpec

if TYPE_CHECKING:
    from dp_sweeps.law.law import Law


def _each(parse: Callable[[Any], float]) -> PlainValidator:
    """Give an array of Python numbers. In an array a count may have a fraction, as `np.geomspace` gives."""

    def validate(given: Any) -> Any:
        import numpy as np

        values = np.asarray(given, dtype=object)
        numbers = [each if values.ndim and isinstance(each, float) else parse(each) for each in values.flat]
        return np.array(numbers, dtype=object).reshape(values.shape)

    return PlainValidator(validate)


Counts = Annotated[Any, _each(parse_count), Form("ArrayLike", "COUNT")]
Ratios = Annotated[Any, _each(parse_number), Form("ArrayLike", "NUMBER")]
ModelNames = Annotated[Any, Form("str | Sequence[str]", "NAME")]


class PredictResult(Warned):
    """Each `Any` is one value, or nested lists of values in the shape that the arguments broadcast to."""

    params: Any
    model: NotRequired[Any]  # where one was named, or the law's models are pretrained
    steps: Any
    noise_batch_ratio: Any
    batch_size: Any
    bands: Any
    layers: NotRequired[Any]  # where it was given
    optimizer: Row
    seq_len: int
    loss: Any
    low: Any
    high: Any
    learning_rate: Any
    learning_rate_at_edge: Any
    extrapolated: list[str]


class PredictCommand(InWorkspace):
    """Predict one run's loss, with a 90% interval and the best learning rate.

    Lists and arrays broadcast as in numpy, and give nested lists. `extrapolated` names the arguments that lie
    outside what was measured, at any point.
    """

    positional = ("law",)

    law: AnyLaw = argument("LAW", LAW_HELP)
    steps: Counts = option("Optimizer steps.")
    noise_batch_ratio: Ratios = option("The noise multiplier divided by the batch size.")
    params: Counts | None = option("Parameters of the model, embeddings included.", None)
    model: ModelNames | None = option(
        "In place of the parameters: a measured model, or a size such as 3x96.", None
    )
    layers: Counts | None = option("The depth that goes with the parameters. Default: as measured.", None)
    batch_size: Counts | None = option("Examples in a step. Default: the sweep's.", None)
    bands: Counts | None = option(f"{BANDS_HELP} Default: the fewest measured.", None)
    optimizer: Optimizer | None = option("The optimizer. Default: the sweep's.", None)
    seq_len: Count | None = option("Which of the law's sequence lengths, if it has several.", None)

    def run(self) -> PredictResult:
        if (self.params is None) == (self.model is None):
            raise InputError(f"Give one of {flag('params')} and {flag('model')}.")
        law = load_law(self.law, self.workspace, self.seq_len)
        shape = law.new_shape(self.model) if isinstance(self.model, str) else None
        if shape is None:
            return self._predicted(law)
        unmeasured = self.changed(model=None, params=shape.params, layers=shape.layers)
        return unmeasured._predicted(law) | {"model": shape.name}

    def _predicted(self, law: "Law") -> PredictResult:
        import numpy as np

        optimizer = self.optimizer or law.optimizer
        point = self._broadcast()
        counts = {
            name: point[name].astype(float) for name in ("batch_size", "bands", "layers") if name in point
        }
        predicted = law.given(optimizer=optimizer, **counts).predict(
            point["params"], point["steps"], point["noise_batch_ratio"]
        )
        point.setdefault("batch_size", np.full(point["steps"].shape, law.batch_size))
        point.setdefault("bands", np.full(point["steps"].shape, law.recipes[optimizer][0]))
        if self.model is not None or (
            law.per_model and not any(map(law.is_unmeasured, point["params"].flat))
        ):
            point["model"] = law.models_named(point["params"])
        if self.model is not None:
            point["params"] = np.vectorize(law.models.__getitem__, otypes=[int])(point["model"])

        beyond = [name for name, outside in predicted.pop("extrapolated").items() if outside.any()]
        warnings = [*law.warnings, *(_extrapolation(law, name) for name in beyond)]
        if not law.batch_sizes and (point["batch_size"] != law.batch_size).any():
            beyond.append("batch_size")
            warnings.append(
                f"The law was measured at batches of {law.batch_size:,} alone, and this is its loss and "
                "interval there. Under little noise a larger batch does better. To measure that, add a few "
                "runs at other batch sizes to the sweep, as `probes`."
            )
        warnings += self._limits(law, predicted["learning_rate_at_edge"].any())
        result = {key: values.tolist() for key, values in (point | predicted).items()}
        result |= {"optimizer": optimizer.model_dump(mode="json"), "seq_len": law.seq_len}
        return cast(PredictResult, result | {"extrapolated": beyond, "warnings": warnings})

    def _broadcast(self) -> dict[str, Any]:
        """The arguments that were given, as arrays of one shape. Models' names stand in for `params`."""
        import numpy as np

        names = ("params", "steps", "noise_batch_ratio", "batch_size", "bands", "layers")
        arrays = {
            name: np.asarray(getattr(self, name), object) for name in names if getattr(self, name) is not None
        }
        if self.model is not None:
            arrays["params"] = np.asarray(self.model, dtype=str)
        try:
            return dict(zip(arrays, np.broadcast_arrays(*arrays.values()), strict=True))
        except ValueError:
            shapes = ", ".join(f"{name} {values.shape}" for name, values in arrays.items())
            raise InputError(f"These shapes do not broadcast together: {shapes}.") from None

    def _limits(self, law: "Law", rate_at_edge: bool) -> Iterator[str]:
        from dp_sweeps.law.rates import AT_EDGE

        if self.layers is not None and not law.depths:
            yield "The law knows no effect of depth, so it goes by the parameter count alone."
        if law.has_several_lengths and self.seq_len is None:
            others = " or ".join(flag("seq_len", length) for length in law.lengths if length != law.seq_len)
            yield f"This is for {law.seq_len:,} tokens. The law also takes {others}."
        if rate_at_edge and len(set(law.rates.tested)) > 1:
            yield AT_EDGE

    @staticmethod
    def show(result: PredictResult) -> None:
        if "model" in result:
            say(f"Model {result['model']}.")
        say(f"Loss {result['loss']:.3f}, with a 90% interval of {result['low']:.3f} to {result['high']:.3f}.")
        optimizer = OptimizerSpec.model_validate(result["optimizer"]).label
        noise = show_noise([result["bands"]])
        say(
            f"Best learning rate {show_as_power(result['learning_rate'])}, for {optimizer} with {noise} and "
            f"batches of {result['batch_size']:,}."
        )


def _extrapolation(law: "Law", name: str) -> str:
    (low, high), show = {
        "params": (law.params_range, show_count),
        "steps": (law.steps_range, "{:,}".format),
        "noise_batch_ratio": (law.noise_batch_ratio_range, show_power),
        "batch_size": (law.batch_sizes or (0, 0), "{:,}".format),
        "layers": (law.depths or (0, 0), "{:,}".format),
    }[name]
    holes = name in ("steps", "noise_batch_ratio") and (law.coverage.last_step < law.steps_range[1]).any()
    measured = f"{show(low)} to {show(high)}{', and less in parts of the grid' if holes else ''}"
    if name == "noise_batch_ratio" and law.bands > 1:
        measured += f", with {show_noise([law.bands])}"
    return f"The prediction extrapolates in {name}: the curves cover {measured}."
