"""`report`: a law and its analyses on one page. In Python, `analysis` gives one of them as a table."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, cast

from dp_sweeps.commands.command import InWorkspace, Warned, say
from dp_sweeps.commands.fit import LAW_HELP, AnyLaw, FitResult, load_law, version_of
from dp_sweeps.commands.plan import PlanResult
from dp_sweeps.options import AnyPath, Form, argument, option, several
from dp_sweeps.spec import Count, InputError, Real, parse_number
from dp_sweeps.spec.sweep import Aim
from dp_sweeps.store.files import job_tempdir_warnings, locate

if TYPE_CHECKING:
    from pandas import DataFrame

    from dp_sweeps.law.law import Law
    from dp_sweeps.planning.analyses import BudgetGrid
    from dp_sweeps.planning.plan import Plan

Amounts = Annotated[
    tuple[float, ...], several(parse_number), Form("Number | Sequence[Number]", "NUMBER", True)
]


class ReportResult(Warned):
    report: str
    sections: list[str]
    left_out: dict[str, str]
    exported: list[str]


class _OverBudgets(InWorkspace):
    """The budgets default to ones that suit the law."""

    law: AnyLaw | None = argument("LAW", f"{LAW_HELP} Without one, only the accounting is analysed.", None)
    epsilons: Amounts | None = option("An ε to analyse. Repeat it for several.", None, flag="--epsilon")
    delta: Real | None = option("The δ for every ε, below 1/N. Default: the sweep's, or 1e-8.", None)
    individuals: Amounts | None = option(
        "A number of individuals. Repeat it for several.", None, metavar="COUNT"
    )
    flops: Amounts | None = option("A compute budget. Repeat it for several.", None)
    seq_len: Count | None = option("Which of the law's sequence lengths, if it has several.", None)

    def budgets(self, law: "Law | None") -> "BudgetGrid":
        from dp_sweeps.planning.analyses import BudgetGrid

        return BudgetGrid(
            law, epsilons=self.epsilons, delta=self.delta, individuals=self.individuals, flops=self.flops
        )

    def loaded_law(self) -> "Law | None":
        if self.law is None:
            return None
        law = load_law(self.law, self.workspace, self.seq_len)
        if isinstance(self.law, dict):  # The result of `fit` says where the law is registered.
            return law.changed(version=version_of(cast(FitResult, self.law)))
        return law


class AnalysisCommand(_OverBudgets):
    """One of the report's analyses as a table, over the given budgets or ones that suit the law.

    `doubling` and `membership` need no law. The others are `allocation`, `best_loss`, `saturation`,
    `tokens_per_param`, `baselines`, `noiseless`, `batch_sizes`, `batch_effect`, `lengths` and `explorer`.
    """

    positional = ("name", "law")

    name: str = option("Which analysis.")

    def run(self) -> "DataFrame":
        from dp_sweeps.planning.analyses import analysis_named

        return analysis_named(self.name)(self.budgets(self.loaded_law()))


class ReportCommand(_OverBudgets):
    """Write one offline page: the curves, the backtest, the analyses and a budget explorer.

    The page opens on the plan for the budget that the sweep was designed for, or the middle one.
    Of a law with several sequence lengths, one section compares them, and the rest are for `seq_len`.
    """

    positional = ("law", "out")

    out: AnyPath = option("The page to write.", metavar="FILE.html")
    export: AnyPath | None = option("Also write each analysis as CSV and PNG.", None, metavar="DIR")

    def run(self) -> ReportResult:
        path = locate(self.out)
        if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
            raise InputError(
                f"The report is one web page. Name a file that ends in .html, not {path}.", "out"
            )
        if self.export and locate(self.export).is_file():
            raise InputError(f"{self.export} is a file. Name a folder for the CSV and PNG files.", "export")
        law = self.loaded_law()
        return self._written(law, self.budgets(law))

    def on_plan(self, planned: PlanResult, options: Mapping[str, Any]) -> ReportResult:
        """Write the page that opens on this plan. `options` are those that the plan was made with."""
        from dp_sweeps.planning.analyses import BudgetGrid
        from dp_sweeps.planning.plan import parse_plan

        plan = parse_plan(planned, "The plan")
        law = self.changed(seq_len=plan.seq_len).loaded_law()
        epsilon = plan.budget.epsilon
        budgets = BudgetGrid(
            law,
            epsilons=[epsilon / 2, epsilon, 2 * epsilon],
            delta=plan.budget.delta,
            aim=Aim(**plan.budget.fields_of(Aim)),
            options=options,
        )
        return self._written(law, budgets, plan)

    def _written(self, law: "Law | None", budgets: "BudgetGrid", plan: "Plan | None" = None) -> ReportResult:
        from dp_sweeps.report.page import write_page
        from dp_sweeps.report.sections import all_sections, export
        from dp_sweeps.tracking.registry import law_arguments

        path = locate(self.out)
        sections = all_sections(law, budgets)
        write_page(path, sections, law, budgets, law_arguments(law, self.workspace) if law else [], plan)
        tables, figures, warnings = export(sections, locate(self.export)) if self.export else ([], [], [])
        return {
            "report": str(path),
            "sections": [section.name for section in sections if not section.missing],
            "left_out": {section.name: section.missing for section in sections if section.missing},
            "exported": [str(file) for file in (*tables, *figures)],
            "warnings": [*(law.warnings if law else ()), *warnings, *job_tempdir_warnings(path)],
        }

    @staticmethod
    def show(result: ReportResult) -> None:
        say(f"Report: {result['report']}")
        if exported := result["exported"]:
            say(f"Wrote {len(exported)} CSV and PNG files to {exported[0].rpartition('/')[0]}")
        left_out = result["left_out"]
        for reason in dict.fromkeys(left_out.values()):
            say(f"Left out {', '.join(name for name in left_out if left_out[name] == reason)}. {reason}")
