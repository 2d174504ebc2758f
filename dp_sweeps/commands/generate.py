"""`generate`: synthetic records from a private model."""

from collections.abc import Callable
from time import monotonic
from typing import cast

from rich.progress import MofNCompleteColumn, Progress

from dp_sweeps.commands.command import InWorkspace, Row, Warned, console, say, show_rows
from dp_sweeps.commands.ledger import headline_of
from dp_sweeps.generation import GenerateOptions
from dp_sweeps.options import AnyPath, AnyPaths, Device, ModelPath, argument, callback, option
from dp_sweeps.spec.run import Execution

_QUIET_SECONDS = 10  # between the lines of a log


class GenerateResult(Warned):
    path: str
    count: int
    cut_short: int
    labels: dict[str, int]  # how many records each has
    seed: int
    model: str
    public_prompts: bool
    statement: str
    statement_text: str
    headline: Row
    composed_epsilon: float | None
    score: Row | None  # the model's
    epsilon: float
    delta: float


class GenerateCommand(GenerateOptions, InWorkspace):
    """Sample synthetic records from a private model, at no further cost in privacy. Repeat it to resume.

    The model must be a decoder. `prompts` and `label_shares`, as in `{"refund": 3, "other": 1}`, must be
    public, since the records repeat them.
    """

    positional = ("model", "count", "out")

    model: ModelPath = argument("MODEL", "From `train`: a folder, s3:// address or models:/NAME@ALIAS.")
    out: AnyPath = option(
        "A .jsonl, .csv or .parquet file. The privacy statement goes beside it.", metavar="FILE"
    )
    prompts: AnyPaths | None = option("Public prompts, used in turn: a file, folder or glob.", None)
    device: Device = option("Where to run the model.", "auto")
    progress: Callable[[int], None] = callback("Called with the number of records so far.")

    def run(self) -> GenerateResult:
        from dp_sweeps.generation.output import file_of_records

        path = file_of_records(self.out)
        from dp_sweeps.commands.fetching import fetched
        from dp_sweeps.generation.generation import generate_records

        model = fetched(self.model, self.home, hub=False)
        execution = Execution(device=self.device)
        result = generate_records(model, self.prompts, path, self, execution, self.home, self.progress)
        return cast(GenerateResult, result)

    def run_in_terminal(self) -> GenerateResult:
        """It shows a live bar on a terminal, and plain lines anywhere else."""
        out = console(stderr=True)
        last_line = monotonic()
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with Progress(*columns, console=out, transient=True, disable=not out.is_terminal) as bar:
            task = bar.add_task("Generating", total=self.count)

            def watch(done: int) -> None:
                nonlocal last_line
                bar.update(task, completed=done)
                is_due = done in (0, self.count) or monotonic() - last_line > _QUIET_SECONDS
                if is_due and not out.is_terminal:
                    out.print(f"  {done:,} of {self.count:,} records")
                    last_line = monotonic()

            return self.changed(progress=watch).run()

    @staticmethod
    def show(result: GenerateResult) -> None:
        say(f"Wrote {result['count']:,} records to {result['path']}", style="bold")
        rows = {"Model": result["model"]}
        if sizes := [size for size in result["labels"].values() if size]:
            each = f"{min(sizes):,}" if min(sizes) == max(sizes) else f"{min(sizes):,} to {max(sizes):,}"
            rows["Labels"] = f"{len(sizes):,}, with {each} records each"
        rows["Cut short"] = f"{result['cut_short']:,}"
        rows["Seed"] = str(result["seed"])
        rows["Guarantee"] = "{}, which is the model's. {}".format(*headline_of(result))
        rows["Statement"] = result["statement_text"]
        show_rows(rows.items(), 11)
