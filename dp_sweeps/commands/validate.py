"""`validate`: a plan's prediction, tried against real training."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from dp_sweeps.commands.audit import open_public
from dp_sweeps.commands.command import InWorkspace, Row, Warned, narrate, say, show_table
from dp_sweeps.commands.fit import AnyLaw, load_law
from dp_sweeps.commands.plan import plan_or_path
from dp_sweeps.options import DatasetPath, Device, Form, Seeds, argument, callback, option, several
from dp_sweeps.spec import InputError, flag, show_count
from dp_sweeps.spec.run import Execution
from dp_sweeps.store.files import locate
from dp_sweeps.store.workspace import Assignment

if TYPE_CHECKING:
    from dp_sweeps.data.dataset import Dataset
    from dp_sweeps.planning.validation import Validation

_COLUMNS = ("", "model", "params", "batch", "steps", "multiplier", "predicted (90%)", "realised", "error")

Plans = Annotated[
    tuple[Any, ...],
    several(plan_or_path),
    Form("StrPath | PlanResult | Sequence[StrPath | PlanResult]", "PLAN", True),
]


class ValidateResult(Warned):
    plans: list[Row]
    seeds: int
    runs: int
    reused: int
    devices: list[str]


class ValidateCommand(InWorkspace):
    """Train plans on public text, beside a smaller and a larger model. Repeat it to resume."""

    positional = ("plans", "data")

    plans: Plans = argument("PLAN", "Plans that were made from a law.")
    data: DatasetPath = option("A public dataset with the law's tokenizer and length.")
    law: AnyLaw | None = option("A file or models:/NAME@ALIAS. Default: the plan's own.", None)
    seeds: Seeds = option("Runs of each setting, to average.", 1)
    device: Device = option("Where to run the model.", "auto")
    progress: Callable[[str], None] = callback("Called with a line of text before each run.")

    def run(self) -> ValidateResult:
        from dp_sweeps.data.sketch import sketch_of
        from dp_sweeps.ledger.overlap import refuse_as_public

        if not self.plans:
            raise InputError("Name at least one plan. Make one with `dp-sweeps plan --out`.", "plans")
        dataset = open_public(self.data, "Validation publishes training losses")
        remedy = "Validation gives no privacy, so use other text."
        refuse_as_public(sketch_of(dataset), self.home, str(dataset.path), remedy)
        checks = [self._validation(plan, number, dataset) for number, plan in enumerate(self.plans, 1)]
        return self._verdicts(checks, dataset)

    def _verdicts(self, checks: list[tuple[str, "Validation"]], dataset: "Dataset") -> ValidateResult:
        """Train the runs that the workspace lacks. A run that several plans share is trained once."""
        import torch

        from dp_sweeps.training.public_run import execute

        execution = Execution(device=self.device, cpus_per_worker=torch.get_num_threads())
        trials = [(check, each) for _, check in checks for each in check.settings]
        roles = {run: each.role for check, each in trials for run in check.runs(each, self.seeds)}
        stored = {run: self.home.read_run(run.id) for run in roles}
        done = {run: kept for run, kept in stored.items() if kept and kept.status in ("finished", "diverged")}
        missing = [run for run in roles if run not in done]
        for number, run in enumerate(missing, 1):
            self.progress(
                f"Run {number} of {len(missing)}: the {roles[run]} model, {run.recipe.shape.name}, "
                f"for {run.steps:,} steps of {run.batch_size:,} ({run.flops:.2g} FLOPs)"
            )
            task = Assignment(spec=run, data=dataset.path, workspace=self.home.root, execution=execution)
            done[run] = execute(task)
        verdicts, warnings = [], []
        for name, check in checks:
            records = [[done[run] for run in check.runs(each, self.seeds)] for each in check.settings]
            verdict = check.verdict(records)
            verdicts.append({"plan": name} | verdict)
            warnings += [f"{name}: {each}" if len(checks) > 1 else each for each in verdict["warnings"]]
        return {
            "plans": verdicts,
            "seeds": self.seeds,
            "runs": len(roles),
            "reused": len(roles) - len(missing),
            "devices": sorted({record.device for record in done.values()}),
            "warnings": warnings,
        }

    def _validation(self, given: Any, number: int, dataset: "Dataset") -> tuple[str, "Validation"]:
        """A plan's name, which is its path if it has one, and its validation."""
        from dp_sweeps.planning.plan import parse_plan, read_plan
        from dp_sweeps.planning.validation import Validation

        if isinstance(given, str):
            name = str(locate(given))
            plan = read_plan(locate(given))
        else:
            name = given["plan"] or f"plan {number}"
            plan = parse_plan(given, name)
        if plan.loss is None:
            raise InputError(f"{name} was made with no law, so it has no prediction to validate.")
        if not (self.law or plan.law):
            raise InputError(
                f"{name} does not name the law that it was made from. Give {flag('law')}.", "law"
            )
        try:
            law = load_law(self.law or plan.law, self.home.root)
        except InputError as error:
            if self.law:
                raise
            raise InputError(f"{name} names its law: {error} Or give {flag('law')}.", "law") from None
        try:
            return name, Validation.of(plan, law, dataset.manifest)
        except InputError as error:
            raise InputError(f"Cannot validate {name}. {error}") from None

    def run_in_terminal(self) -> ValidateResult:
        return self.changed(progress=narrate).run()

    @staticmethod
    def show(result: ValidateResult) -> None:
        for verdict in result["plans"]:
            say(
                f"{verdict['plan']}: ε = {verdict['epsilon']:g}, δ = {verdict['delta']:g}, "
                f"{show_count(verdict['individuals'])} people, {verdict['flops']:.2g} FLOPs",
                style="bold",
            )
            show_table(_COLUMNS, [_cells(row) for row in verdict["rows"]])
            say(_conclusion(verdict))
        reused = f" ({result['reused']} from earlier)" if result["reused"] else ""
        seeds = "One seed for each setting" if result["seeds"] == 1 else f"Means of {result['seeds']} seeds"
        say(f"{seeds}; {result['runs']} runs{reused} on {', '.join(result['devices'])}.", style="dim")


def _cells(row: Row) -> list[str]:
    ended = row["realised_loss"] is not None
    return [
        row["role"],
        row["model"],
        show_count(row["params"]),
        f"{row['batch_size']:,}",
        f"{row['steps']:,}",
        f"{row['noise_multiplier']:g}",
        f"{row['predicted_loss']:.3f} ({row['low']:.2f}–{row['high']:.2f})",
        f"{row['realised_loss']:.3f}" if ended else "diverged",
        f"{row['relative_error']:+.1%}" if ended else "-",
    ]


def _conclusion(verdict: Row) -> str:
    if (error := verdict["relative_error"]) is None:
        return "The planned setting diverged."
    own = next(row for row in verdict["rows"] if row["role"] == "planned")
    lines = [
        f"The prediction was {abs(error):.1%} too {'high' if error > 0 else 'low'}, and the realised loss "
        f"lies {'inside' if own['within_interval'] else 'outside'} its interval."
    ]
    margin = "" if verdict["margin"] is None else f" by {abs(verdict['margin']):.2%}"
    if verdict["planned_won"] is not None:
        ended = [row for row in verdict["rows"] if row["realised_loss"] is not None]
        best = min(ended, key=lambda row: row["realised_loss"])
        winner = "the paper's recipe" if best["role"] == "paper" else best["model"]
        outcome = "won" if verdict["planned_won"] else f"lost to {winner}"
        lines.append(f"The planned setting {outcome}{margin}.")
    if len(own["losses"]) > 1:
        span = max(max(row["losses"]) / min(row["losses"]) - 1 for row in verdict["rows"] if row["losses"])
        lines[-1] += f" Seeds of one setting differ by up to {span:.2%}."
    return "\n".join(lines)
