"""`auto`: from text and a budget to a private model, by calling the other commands."""

from collections.abc import Callable
from typing import Any, NotRequired, TypedDict

from dp_sweeps.commands.auto.output import narrating
from dp_sweeps.commands.auto.synthetic import SyntheticOptions
from dp_sweeps.commands.command import Row, Warned, ask, say, show_rows
from dp_sweeps.commands.models import MODEL_HELP, AnyModels, Tuning
from dp_sweeps.commands.plan import PlanResult
from dp_sweeps.commands.sweep import SweepResult
from dp_sweeps.commands.train import RunOptions, TrainDryRun, TrainResult
from dp_sweeps.options import EPSILON_HELP, Name, Overrides, Switch, argument, callback, option
from dp_sweeps.planning.request import PlanningHints
from dp_sweeps.preparation.options import Inputs, TextOptions, TokenizerName
from dp_sweeps.spec import Count, Positive
from dp_sweeps.spec.shape import WeightsRef


class AutoResult(TrainResult):
    law: str | None  # its file, as are the other two
    plan: str  # For a head, this is its training spec, and there is no report.
    report: str | None
    # These further keys come with `synthetic`. The statement is then the one beside the file.
    path: NotRequired[str]
    count: NotRequired[int]
    evidence: NotRequired[Row]  # the figures of the page at its `path`


class AutoDesign(Warned):
    dry_run: bool
    name: str
    epsilon: float
    delta: float
    individuals: int
    flops: float  # the private run's budget
    quicker: Row | None  # `flops` and `seconds` of a smaller budget, if `auto` proposed the compute
    counts_epsilon: float | None  # the part of `epsilon` that noisy counts will take
    unit: str
    task: str
    params: int
    trained_params: int
    passes: float
    seq_len: int
    tokenizer: str
    sweep: SweepResult | None  # its dry run, if there is one to make
    head: TrainDryRun | None  # the dry run of a head that comes before the plan's adapter
    plan: PlanResult | None  # A head has none.
    model: str
    provisional: bool  # whether another plan will replace that one, once counts, a law or a head are there
    train: TrainDryRun
    synthetic: Row | None  # the `count` of records, the `judge`, and the `seconds` for writing them
    seconds: float


class AutoProgress(TypedDict):
    """A stage has begun if this holds nothing more than its name."""

    stage: str
    update: NotRequired[Any]  # what `sweep` or `train` reports
    result: NotRequired[Any]


class AutoCommand(TextOptions, SyntheticOptions, Tuning, PlanningHints, RunOptions):
    """Go from sensitive text and a budget to a private model. It asks first. Repeat it to resume.

    It prepares, sweeps, fits, plans and trains, and returns the result of `train` with the law, plan and
    report. Privacy is spent only with `yes`, or if `confirm` accepts the design. A `dry_run` returns that
    design. Once `name` has spent privacy, other settings or text need `again`.

    With no `models`, it fine-tunes a pretrained model that suits the budget. With no `flops` or `hours`, it
    proposes the compute. About 1% of ε goes to noisy counts, from which it chooses the length.

    Labelled text gets a head on a frozen encoder, the best of `models`. With compute to spare, an adapter
    goes on from that head. Every model gets a private `score`.

    With `synthetic`, `out` is a file of that many new records, with a statement and a page of evidence.
    """

    positional = ("sensitive",)
    narrates = True

    sensitive: Inputs = argument("SENSITIVE", "The text to protect: files, or a prepared dataset.")
    epsilon: Positive = option(EPSILON_HELP)
    flops: Positive | None = option(
        "The private run's compute. A sweep is extra. Default: as much as is worth it.", None
    )
    hours: Positive | None = option("The time for all the work, in place of the compute.", None)
    delta: Positive | None = option("δ, the allowance for ε to fail. Default: at most 1/(10·N).", None)
    public_text: Inputs = option("Similar text to sweep on. Without it, the plan is by rules of thumb.", ())
    public_text_column: Name | None = option("The public text's column. Default: as for the sensitive.", None)
    models: AnyModels = option(
        f"{MODEL_HELP} Repeat it to compare several. Default: a pretrained one.", (), flag="--model"
    )
    name: str | None = option("The data's name in the ledger and workspace. Default: the file's.", None)
    seq_len: Count | None = option("Tokens in a sequence. Default: from noisy counts of the lengths.", None)
    tokenizer: TokenizerName | None = option(
        "A tokenizer. Default: the model's, or one trained on the public text.", None
    )
    vocab_size: Count | None = option(
        "The size of a tokenizer that is trained. Default: by the compute.", None
    )
    sweep_overrides: Overrides = option("A setting of the sweep, as in cost=1.", {}, flag="--sweep-set")
    overrides: Overrides = option("A setting of the private run: execution.… or log_every.", {}, flag="--set")
    yes: Switch = option("Spend privacy without asking.", False)
    confirm: Callable[[AutoDesign], bool] | None = callback("Asked whether to go ahead with a design.", None)
    progress: Callable[[AutoProgress], None] = callback("Called as each stage begins, goes on and ends.")

    def tuned(self, model: Any) -> str | WeightsRef:
        """For synthetic data, pretrained weights learn to write each label's text and not to classify it."""
        tuned = super().tuned(model)
        return tuned.changed(task="generate") if self.synthetic and isinstance(tuned, WeightsRef) else tuned

    def run(self) -> AutoResult | AutoDesign:
        from dp_sweeps.commands.auto.stages import run_auto

        return run_auto(self)

    def run_in_terminal(self) -> AutoResult | AutoDesign:
        with narrating() as watch:
            return self.changed(confirm=_ask, progress=watch).run()

    @staticmethod
    def show(result: Any) -> None:
        if result.get("dry_run"):
            say("This was a dry run. The texts are prepared, and no privacy was spent.", style="dim")
            return
        say("\nDone", style="bold")
        labels = {
            "path": "Records",
            "model": "Model",
            "statement_text": "Statement",
            "report": "Report",
            "plan": "Plan",
            "law": "Law",
        }
        show_rows(((label, result[key]) for key, label in labels.items() if result.get(key)), 13)


def _ask(design: AutoDesign) -> bool:
    return ask(f"\nSpend ε = {design['epsilon']:g} of these individuals' privacy? It cannot be taken back")
