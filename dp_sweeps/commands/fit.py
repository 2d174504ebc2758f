"""`fit`: from loss curves to a law. The commands that take a law or curves load them through this module."""

import hashlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, NotRequired

from pydantic import PlainValidator

from dp_sweeps.commands.command import InWorkspace, Row, Warned, say, show_table
from dp_sweeps.options import AnyPath, Form, Switch, argument, option, path_or_result
from dp_sweeps.spec import InputError, RunError, parse_count, show_count, show_power, suggestion
from dp_sweeps.store.files import Location, StrPath, job_tempdir_warnings, locate
from dp_sweeps.store.workspace import Workspace

if TYPE_CHECKING:
    from dp_sweeps.law.law import Law
    from dp_sweeps.law.table import Curves

LAW_HELP = "A law's file, models:/NAME@ALIAS, or a shipped law: starter, pythia or banking77."
_KRIGED = "a power law that a Gaussian process corrects near the measurements"


def _law_or_address(given: Any) -> Any:
    """A loaded law is known by its name, since its class takes long to import."""
    return given if type(given).__name__ == "Law" else path_or_result(fit=None)(given)


AnyLaw = Annotated[Any, PlainValidator(_law_or_address), Form("AnyLaw", "LAW")]
CurvesPath = Annotated[
    str, PlainValidator(path_or_result(sweep="curves")), Form("StrPath | SweepResult", "CURVES")
]


class FitResult(Warned):
    law: str
    models: dict[str, int]
    seq_len: int
    batch_size: int
    runs: int
    steps_range: list[int]
    noise_batch_ratio_range: list[float]
    form: str
    backtest: Row
    measure: str
    lengths: list[Row]
    batch_effect: Row | None
    probes: Row | None
    findings: list[Row]
    figures: list[str]
    model_uri: str | None
    model_version: NotRequired[int]  # with `register`
    report: NotRequired[str]  # with `register`


class FitCommand(InWorkspace):
    """Fit a scaling law to loss curves, and measure how wrong it is.

    Curves at several sequence lengths give a law for each, in the one file. Its figures go beside it.
    """

    positional = ("source", "out")

    source: CurvesPath = argument(
        "SOURCE", "A curves file (CSV or Parquet), a sweep, or an MLflow experiment."
    )
    out: AnyPath | None = option(
        "The JSON file to write. Default: one in the workspace's laws/.", None, metavar="LAW"
    )
    register_: str | None = option(
        "Also log the law and its report to MLflow, and register it.", None, metavar="NAME[@ALIAS]"
    )
    form: str | None = option(
        f"parametric, semi-parametric or kriged, which is {_KRIGED}. Default: the best.", None, metavar="FORM"
    )
    eval_loss: Switch = option(
        "Fit the held-out loss, where small batches make the training loss noisy.", False
    )

    def run(self) -> FitResult:
        from dp_sweeps.law.fitting import fit_laws
        from dp_sweeps.planning.analyses import BudgetGrid
        from dp_sweeps.report.page import write_page
        from dp_sweeps.report.sections import all_sections, export, fit_sections
        from dp_sweeps.tracking.registry import add_report, law_arguments, name_and_alias, register_law

        registered_as = None if self.register_ is None else name_and_alias(self.register_)
        path = self._checked_path()
        law = fit_laws(load_curves(self.source, self.home), self.form, self.eval_loss)
        if path is None:
            digest = hashlib.sha256(law.model_dump_json().encode()).hexdigest()
            path = self.home.root / "laws" / f"{digest[:12]}.json"
        law.save(path)
        budgets = BudgetGrid(law)
        sections = all_sections(law, budgets) if registered_as else fit_sections(law)
        tables, figures, warnings = export(sections, path.with_name(f"{path.stem}-figures"))
        result = _described(law, path, figures)
        result["warnings"] += warnings + job_tempdir_warnings(path)
        if not registered_as:
            return result

        law = law.changed(address=str(path))
        try:
            result["model_uri"], result["model_version"] = register_law(
                self.home, law, *registered_as, {"figures": figures, "tables": tables}
            )
            law = law.changed(version=version_of(result))
        except RunError as error:
            result["warnings"].append(f"The law is saved, but not registered. {error}")
        page = path.with_suffix(".html")
        write_page(page, sections, law, budgets, law_arguments(law, self.workspace))
        result["report"] = str(page)
        if law.version:
            try:
                add_report(self.home, law.version, page)
            except RunError as error:
                result["warnings"].append(str(error))
        return result

    def _checked_path(self) -> Location | None:
        if self.out is None:
            return None
        path = locate(self.out)
        if path.is_dir():
            raise InputError(
                f"{path} is a folder. Name a file for the law, such as {path / 'law.json'}.", "out"
            )
        if path.suffix.lower() in (".csv", ".tsv", ".parquet", ".html") or path == locate(self.source):
            raise InputError(
                f"The law is JSON, and must not replace curves or a report. Do not name it {path}.", "out"
            )
        return path

    @staticmethod
    def show(result: FitResult) -> None:
        sizes = list(result["models"].values())
        lengths = result["lengths"] if len(result["lengths"]) > 1 else []
        where = f" at {result['seq_len']:,} tokens" if lengths else ""
        say(
            f"Fitted {result['runs']:,} runs{where}: {_span(sizes, show_count)} parameters, "
            f"steps {_span(result['steps_range'], '{:,}'.format)}, "
            f"noise-batch ratio {_span(result['noise_batch_ratio_range'], show_power)}."
        )
        if forms := result["backtest"]["forms"]:
            say(f"Three forms of the law were tried. The one called kriged is {_KRIGED}.")
            say(f"The law takes the {result['form']} form. Error on held-out runs, mean (worst):")
            rows = [[form, *map(_errors, scores.values())] for form, scores in forms.items()]
            show_table(["form", *forms[result["form"]]], rows)
        if lengths:
            kind = "held-out" if result["measure"] == "eval_loss" else "training"
            say(f"A law for each length, of the {kind} loss:")
            show_table(["tokens", "runs", "form", "mean error"], list(map(_length_row, lengths)))
        if effect := result["batch_effect"]:
            share = "" if effect["explained"] is None else f", {effect['explained']:.1%} of the variance"
            say(
                f"Batch sizes of {_span(effect['batch_sizes'], '{:,}'.format)} at one noise-batch ratio: "
                f"losses {effect['mean_spread']:.1%} apart on average, {effect['worst_spread']:.1%} at "
                f"worst{share}."
            )
        if probes := result["probes"]:
            recipes = "; ".join(f"{name} with {show_noise(bands)}" for name, bands in probes["bands"].items())
            say(f"Further runs tried batches of {_span(probes['batch_sizes'], '{:,}'.format)}; {recipes}.")
            if score := probes["backtest"]:
                say(f"Error on those, when held out: {_errors(score)}.")
            else:
                say("They are too few to test the law there, so its intervals there assume ±10%.")
        say(f"Law: {result['law']}")
        if result.get("report"):
            say(f"Report: {result['report']}")
        if result["model_uri"]:
            say(f"Registered as {result['model_uri']} (version {result['model_version']})")


def load_law(address: Any, workspace: StrPath | None = None, seq_len: int | str | None = None) -> "Law":
    """The law in a file, at models:/NAME@ALIAS, or shipped; at one of its lengths, if that is given."""
    from dp_sweeps.law.law import Law
    from dp_sweeps.tracking.registry import read_law

    law = address if isinstance(address, Law) else read_law(path_or_result(fit="law")(address), workspace)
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


def version_of(fitted: FitResult) -> str | None:
    """models:/NAME/VERSION, if the law was registered."""
    alias = fitted["model_uri"]
    return alias and f"{alias.partition('@')[0]}/{fitted['model_version']}"


def _described(law: "Law", path: Location, figures: Sequence[Location]) -> FitResult:
    from dp_sweeps.law.diagnostics import losses_by_batch_size, summary
    from dp_sweeps.law.fitting import all_warnings

    laws = law.by_length()
    return {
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
        "lengths": [_at_length(own) for own in laws.values()],
        "batch_effect": summary(losses_by_batch_size(law)),
        "probes": _probes(law),
        "findings": [finding.model_dump() for finding in law.evidence.findings],
        "warnings": law.said_of_lengths({length: all_warnings(own) for length, own in laws.items()}),
        "figures": [str(figure) for figure in figures],
        "model_uri": None,
    }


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


def _backtest(law: "Law") -> Row:
    """The chosen form's scores, then every form's. Errors are shares of the loss."""
    forms = {
        form: {kind: score.model_dump() for kind, score in kinds.items()}
        for form, kinds in law.backtest.items()
    }
    overall = forms[law.form.name]["all"] if forms else {"points": 0, "mean_error": None, "worst_error": None}
    return {"form": law.form.name, **overall, "forms": forms}


def _length_row(length: Row) -> list[str]:
    error = show_share(length["backtest"]["mean_error"])
    return [f"{length['seq_len']:,}", f"{length['runs']:,}", length["form"], error]


def show_share(value: float | None) -> str:
    return "-" if value is None else f"{value:.2%}"


def show_noise(bands: Sequence[int]) -> str:
    if max(bands) == 1:
        return "independent noise"
    return f"noise that is correlated over {_span(bands, str)} steps (its `bands`)"


def _span(values: Sequence[float], show: Callable[[float], str]) -> str:
    return " to ".join(map(show, sorted({min(values), max(values)})))


def _errors(score: Row) -> str:
    return f"{score['mean_error']:.2%} ({score['worst_error']:.1%})"
