"""`fit`, `predict` and `load_law`."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Union, cast

from dp_sweeps.api.boundary import entry_point, path_of
from dp_sweeps.api.results import FitResult, PredictResult, Row, SweepResult
from dp_sweeps.spec.errors import InputError, RunError, suggestion
from dp_sweeps.spec.numbers import Number, parse_count, parse_number, show_count, show_list, show_power
from dp_sweeps.spec.run import OptimizerSpec
from dp_sweeps.spec.settings import as_input_error
from dp_sweeps.store.files import StrPath, job_tempdir_warnings, locate
from dp_sweeps.store.workspace import Workspace

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from dp_sweeps.law.law import Law
    from dp_sweeps.law.table import Curves

AnyLaw = Union[StrPath, FitResult, "Law"]


@entry_point
def fit(
    source: StrPath | SweepResult,
    out: StrPath | None = None,
    *,
    register: str | None = None,
    form: str | None = None,
    workspace: StrPath | None = None,
) -> FitResult:
    """Fit a law to a curves file, a sweep or an MLflow experiment, and write it to `out` with its figures.

    `register` (NAME or NAME@ALIAS) also writes the report, logs it all to MLflow and registers the law.
    `form` overrides the backtest's choice of `kriged`, `semi-parametric` or `parametric`. Curves at several
    sequence lengths give a law for each, in the one file. Without `out`, it goes to the workspace's `laws/`,
    named by its content.
    """
    from dp_sweeps.law.diagnostics import losses_by_batch_size, summary
    from dp_sweeps.law.fitting import fit_laws
    from dp_sweeps.planning.budget_grid import BudgetGrid
    from dp_sweeps.report.page import write_page
    from dp_sweeps.report.sections import all_sections, export, fit_sections
    from dp_sweeps.tracking.registry import add_to_version, law_arguments, name_and_alias, register_law

    home, curves = Workspace.at(workspace), str(path_of(source))
    registered_as = None if register is None else name_and_alias(register)
    path = None if out is None else locate(out)
    if path and path.is_dir():
        raise InputError(f"{path} is a folder. Name a file for the law, such as {path / 'law.json'}.")
    if path and (path.suffix.lower() in (".csv", ".tsv", ".parquet", ".html") or path == locate(curves)):
        raise InputError(f"The law is JSON, and must not replace curves or a report. Do not name it {path}.")
    law = fit_laws(load_curves(curves, home), form)
    path = (
        path or home.root / "laws" / f"{hashlib.sha256(law.model_dump_json().encode()).hexdigest()[:12]}.json"
    )
    law.save(path)
    scope, page = BudgetGrid(law), path.with_suffix(".html")
    sections = all_sections(law, scope) if registered_as else fit_sections(law)
    tables, figures, said = export(sections, path.with_name(f"{path.stem}-figures"))
    result: FitResult = {
        "law": str(path),
        "models": law.models,
        "seq_len": law.seq_len,
        "batch_size": law.batch_size,
        "runs": _runs(law),
        "steps_range": list(law.steps_range),
        "noise_batch_ratio_range": list(law.noise_batch_ratio_range),
        "form": law.form.name,
        "backtest": _backtest(law),
        "measure": law.measure,
        "lengths": [_at_length(law.at(length)) for length in law.lengths],
        "batch_effect": summary(losses_by_batch_size(law)),
        "probes": _probes(law),
        "findings": [finding.model_dump() for finding in law.evidence.findings],
        "warnings": _warnings(law) + said + job_tempdir_warnings(path),
        "figures": [str(figure) for figure in figures],
        "model_uri": None,
    }
    if registered_as:
        law = law.model_copy(update={"address": str(path)})
        try:
            result["model_uri"], result["model_version"] = register_law(
                home, law, *registered_as, {"figures": figures, "tables": tables}
            )
            law = law.model_copy(update={"version": version_of(result)})
        except RunError as error:
            result["warnings"].append(f"The law is saved, but not registered. {error}")
        write_page(page, sections, law, scope, law_arguments(law, workspace))
        result["report"] = str(page)
        if law.version:
            try:
                add_to_version(home, law.version, page)
            except RunError as error:
                result["warnings"].append(str(error))
    return result


def version_of(fitted: FitResult) -> str | None:
    """models:/NAME/VERSION, if the law was registered."""
    alias = fitted["model_uri"]
    return alias and f"{alias.partition('@')[0]}/{fitted['model_version']}"


@entry_point
def predict(
    law: AnyLaw,
    *,
    params: "ArrayLike | None" = None,
    model: str | Sequence[str] | None = None,
    steps: "ArrayLike",
    noise_batch_ratio: "ArrayLike",
    batch_size: "ArrayLike | None" = None,
    bands: "ArrayLike | None" = None,
    optimizer: str | Mapping[str, Any] | None = None,
    layers: "ArrayLike | None" = None,
    seq_len: Number | None = None,
    workspace: StrPath | None = None,
) -> PredictResult:
    """The loss of a run at its best learning rate, with a 90% interval from the backtest.

    Give the model's `params`, perhaps with its `layers`, or as `model` a name, such as 3x96.
    `batch_size` and `optimizer` default to the sweep's own, and `bands` to the fewest that it measured.
    Lists and arrays broadcast as in numpy, and give nested lists. `extrapolated` names the arguments that lie
    outside what was measured, at any point. `seq_len` chooses among the law's sequence lengths.
    """
    import numpy as np

    if (params is None) == (model is None):
        raise InputError("Give one of --params and --model.")
    fitted = load_law(law, workspace, seq_len)
    shown = {}
    if isinstance(model, str) and (shape := fitted.new_shape(model)):
        params, layers, model, shown = shape.params, shape.layers, None, {"model": shape.name}
    with as_input_error("optimizer"):
        chosen = OptimizerSpec.model_validate(optimizer or fitted.optimizer)
    point = {
        "params": _parsed(params, parse_count) if model is None else np.asarray(model, dtype=str),
        "steps": _parsed(steps, parse_count),
        "noise_batch_ratio": _parsed(noise_batch_ratio, parse_number),
    }
    asked = {"batch_size": batch_size, "bands": bands, "layers": layers}
    counts = {name: _parsed(value, parse_count) for name, value in asked.items() if value is not None}
    try:
        point = dict(zip(point | counts, np.broadcast_arrays(*point.values(), *counts.values()), strict=True))
    except ValueError:
        shapes = ", ".join(f"{name} {values.shape}" for name, values in (point | counts).items())
        raise InputError(f"These shapes do not broadcast together: {shapes}.") from None
    given = fitted.given(optimizer=chosen, **{name: point[name].astype(float) for name in counts})
    predicted = given.predict(point["params"], point["steps"], point["noise_batch_ratio"])
    usual = {"batch_size": fitted.batch_size, "bands": fitted.recipes[chosen][0]}
    point = {name: np.full(point["steps"].shape, value) for name, value in usual.items()} | point
    if model is not None or fitted.per_model:
        point["model"] = fitted.models_named(point["params"])
    if model is not None:
        point["params"] = np.vectorize(fitted.models.__getitem__, otypes=[int])(point["model"])
    beyond = [name for name, outside in predicted.pop("extrapolated").items() if outside.any()]
    warnings = [*fitted.warnings, *(_extrapolation(fitted, name) for name in beyond)]
    if not fitted.batch_sizes and (point["batch_size"] != fitted.batch_size).any():
        beyond.append("batch_size")
        warnings.append(
            f"The law was measured at batches of {fitted.batch_size:,} alone, and this is its loss and "
            "interval there. Under little noise a larger batch does better: `probes` in a sweep measure that."
        )
    if layers is not None and not fitted.depths:
        warnings.append("The law knows no effect of depth, so it goes by the parameter count alone.")
    if fitted.has_several_lengths and seq_len is None:
        others = " or ".join(str(length) for length in fitted.lengths if length != fitted.seq_len)
        warnings.append(f"This is for {fitted.seq_len:,} tokens. The law also takes --seq-len {others}.")
    low, high = fitted.rates.tested
    if predicted["learning_rate_at_edge"].any() and low < high:
        warnings.append(
            f"The best learning rate here lies at the edge of those tried ({show_power(low)} to "
            f"{show_power(high)}), so a better one may exist."
        )
    lists = {key: values.tolist() for key, values in (point | predicted).items()}
    lists |= shown | {"optimizer": chosen.model_dump(mode="json")}
    return cast(
        PredictResult, lists | {"seq_len": fitted.seq_len, "extrapolated": beyond, "warnings": warnings}
    )


def _parsed(given: Any, parse: Callable[[Any], float]) -> Any:
    """As an array of Python numbers. In an array a count may have a fraction, as `np.geomspace` gives."""
    import numpy as np

    values = np.asarray(given, dtype=object)
    numbers = [each if values.ndim and isinstance(each, float) else parse(each) for each in values.flat]
    return np.array(numbers, dtype=object).reshape(values.shape)


@entry_point
def load_law(address: AnyLaw, workspace: StrPath | None = None, seq_len: Number | None = None) -> "Law":
    """The law in a file, at models:/NAME@ALIAS, or shipped; at one of its lengths, if that is given."""
    from dp_sweeps.law.law import Law
    from dp_sweeps.tracking.registry import read_law

    law = address if isinstance(address, Law) else read_law(path_of(address), workspace)
    return law.at(None if seq_len is None else parse_count(seq_len))


def load_curves(source: str, workspace: Workspace) -> "Curves":
    """A file, else a sweep of the workspace, else an experiment. `mlflow:NAME` goes straight to the last."""
    from dp_sweeps.law.table import read_curves
    from dp_sweeps.tracking.mirror import read_experiment
    from dp_sweeps.tracking.registry import has_mlflow_store

    name = source.removeprefix("mlflow:")
    if name == source:
        path = locate(source)
        for file in (path, workspace.curves(source), path / "curves.parquet"):
            if file.is_file():
                return read_curves(file)
        if path.suffix.lower() in (".csv", ".tsv", ".parquet", ".gz"):
            raise InputError(f"There is no file {path}.")
    if has_mlflow_store(workspace) and (curves := read_experiment(workspace, name)):
        return curves
    sweeps = workspace.sweep_names()
    hint = suggestion(name, sweeps) or (f" Its sweeps: {', '.join(sweeps)}." if sweeps else "")
    raise InputError(
        f"{name!r} is not a curves file, an MLflow experiment, or a sweep in the workspace {workspace.root}."
        + hint
    )


def _at_length(law: "Law") -> Row:
    return {"seq_len": law.seq_len, "runs": _runs(law), "form": law.form.name, "backtest": _backtest(law)}


def _probes(law: "Law") -> Row | None:
    """What the runs beside the main grid cover, and how well each was predicted from the others."""
    if not (effects := law.effects):
        return None
    return {
        "batch_sizes": list(effects.batch_sizes),
        "bands": {optimizer.label: list(bands) for optimizer, bands in law.recipes.items()},
        "backtest": effects.score and effects.score.model_dump(),
    }


def _runs(law: "Law") -> int:
    return sum(curve.batch_size == law.batch_size for curve in law.evidence.curves)


def _warnings(law: "Law") -> list[str]:
    """Each warning once. One that holds at only some sequence lengths names them."""
    from dp_sweeps.law.fitting import all_warnings

    lengths: dict[str, list[int]] = {}
    for length in law.lengths:
        for warning in all_warnings(law.at(length)):
            lengths.setdefault(warning, []).append(length)
    return [
        warning if len(where) >= len(law.lengths) else f"At {show_list(where)} tokens: {warning}"
        for warning, where in lengths.items()
    ]


def _backtest(law: "Law") -> Row:
    """The chosen form's scores, then every form's. Errors are shares of the loss."""
    forms = {
        form: {kind: score.model_dump() for kind, score in kinds.items()}
        for form, kinds in law.backtest.items()
    }
    overall = forms[law.form.name]["all"] if forms else {"points": 0, "mean_error": None, "worst_error": None}
    return {"form": law.form.name, **overall, "forms": forms}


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
        measured += f", with {law.bands} bands"
    return f"The prediction extrapolates in {name}: the curves cover {measured}."
