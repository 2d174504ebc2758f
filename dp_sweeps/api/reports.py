"""`report`: a law and its analyses on one page."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dp_sweeps.api.boundary import entry_point
from dp_sweeps.api.laws import AnyLaw, load_law, version_of
from dp_sweeps.api.results import FitResult, PlanResult, ReportResult
from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.numbers import Number, Numbers
from dp_sweeps.store.files import Location, StrPath, job_tempdir_warnings, locate

if TYPE_CHECKING:
    from dp_sweeps.law.law import Law
    from dp_sweeps.planning.budget_grid import BudgetGrid
    from dp_sweeps.planning.plan import Plan


@entry_point
def report(
    law: AnyLaw | None,
    out: StrPath,
    *,
    export: StrPath | None = None,
    epsilons: Numbers = None,
    delta: Number | None = None,
    individuals: Numbers = None,
    flops: Numbers = None,
    seq_len: Number | None = None,
    workspace: StrPath | None = None,
) -> ReportResult:
    """Write one HTML page that works offline. Without a law it holds the analyses that need none.

    `export` is a folder for every analysis as CSV and PNG. The budgets default to ones that suit the law,
    and the page opens on a certified plan: for the budget that the sweep was designed for, or the middle one.
    Of a law with several sequence lengths, one section compares them, and the rest are for `seq_len`.
    """
    from dp_sweeps.planning.budget_grid import BudgetGrid

    path, folder = locate(out), None if export is None else locate(export)
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"The report is one web page. Name a file that ends in .html, not {path}.")
    if folder and folder.is_file():
        raise InputError(f"{folder} is a file. Name a folder for the CSV and PNG files.")
    fitted = _loaded(law, workspace, seq_len)
    scope = BudgetGrid(fitted, epsilons=epsilons, delta=delta, individuals=individuals, flops=flops)
    return _written(path, fitted, scope, workspace, folder=folder)


def report_on_plan(
    planned: PlanResult, law: FitResult | None, path: Location, options: Mapping[str, Any], workspace: StrPath
) -> ReportResult:
    """The page that opens on this plan, and explores around it. `options` are those that it was made with."""
    from dp_sweeps.planning.budget_grid import BudgetGrid
    from dp_sweeps.planning.plan import parse_plan
    from dp_sweeps.spec.sweep import Aim

    plan = parse_plan(planned, "The plan")
    fitted, own = _loaded(law, workspace, plan.seq_len), plan.budget
    scope = BudgetGrid(
        fitted,
        epsilons=[own.epsilon / 2, own.epsilon, 2 * own.epsilon],
        delta=own.delta,
        aim=Aim(**own.fields_of(Aim)),
        options=options,
    )
    return _written(path, fitted, scope, workspace, plan=plan)


def _loaded(law: AnyLaw | None, workspace: StrPath | None, seq_len: Number | None) -> "Law | None":
    if law is None:
        return None
    fitted = load_law(law, workspace, seq_len)
    return fitted.model_copy(update={"version": version_of(law)}) if isinstance(law, dict) else fitted


def _written(
    path: Location,
    law: "Law | None",
    scope: "BudgetGrid",
    workspace: StrPath | None,
    *,
    folder: Location | None = None,
    plan: "Plan | None" = None,
) -> ReportResult:
    from dp_sweeps.report.page import write_page
    from dp_sweeps.report.sections import Exported, all_sections, export
    from dp_sweeps.tracking.registry import law_arguments

    sections = all_sections(law, scope)
    write_page(path, sections, law, scope, law_arguments(law, workspace) if law else [], plan)
    tables, figures, said = export(sections, folder) if folder else Exported([], [], [])
    return {
        "report": str(path),
        "sections": [section.name for section in sections if not section.missing],
        "left_out": {section.name: section.missing for section in sections if section.missing},
        "exported": [str(file) for file in (*tables, *figures)],
        "warnings": [*(law.warnings if law else ()), *said, *job_tempdir_warnings(path)],
    }
