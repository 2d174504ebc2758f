"""`ledger`: what a sensitive dataset has spent, and its lifetime budget."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from dp_sweeps.commands.command import InWorkspace, Row, Warned, ask, has_terminal, say, show_rows, show_table
from dp_sweeps.commands.prepare import show_unit
from dp_sweeps.options import DatasetPath, Switch, argument, callback, option
from dp_sweeps.spec import InputError, Real, flag
from dp_sweeps.store.files import Location, locate
from dp_sweeps.store.s3 import S3Path

if TYPE_CHECKING:
    from dp_sweeps.data.dataset import Manifest
    from dp_sweeps.ledger.pointer import TextLedger


class LedgerResult(Warned):
    dataset: str
    other_names: list[str]
    path: str
    unit: str
    runs: list[Row]
    counts: list[Row]
    sweeps: list[str]
    budgets: list[Row]
    total: Row
    odometer: Row | None
    unseen: str


class LedgerCommand(InWorkspace):
    """Show what a sensitive dataset has spent, set its lifetime budget, or join its ledger to another.

    The total's `epsilon` is None when it is infinite.
    """

    positional = ("data",)

    data: DatasetPath = argument("DATASET_DIR", "A dataset prepared as sensitive.")
    epsilon: Real | None = option("Set the lifetime budget. It cannot be changed.", None)
    delta: Real | None = option("The budget's δ. Given alone, it is the δ at which the total is shown.", None)
    order: Real | None = option(
        "The Rényi order at which runs add up. Default: the best for the first run.", None
    )
    join: DatasetPath | None = option(
        "Share one ledger, for good, with a dataset or private model of the same people.",
        None,
        metavar="NAME|DIR",
    )
    yes: Switch = option("Set the budget, or join, without asking.", False)
    confirm: Callable[[str], bool] | None = callback(
        "Asked before a budget is set or ledgers are joined.", None
    )

    def run(self) -> LedgerResult:
        from dp_sweeps.data.dataset import read_manifest
        from dp_sweeps.ledger.joining import join_ledgers
        from dp_sweeps.ledger.pointer import ledger_of
        from dp_sweeps.privacy.summary import UNSEEN

        folder = locate(self.data).resolve()
        manifest = read_manifest(folder)
        if manifest.public:
            raise InputError(
                f"{folder} was prepared as public. Only sensitive datasets have a ledger.", "data"
            )
        if (self.epsilon is not None or self.order is not None) and None in (self.epsilon, self.delta):
            raise InputError(f"To set a lifetime budget, give both {flag('epsilon')} and {flag('delta')}.")
        if self.join is not None:
            question = (
                f"Join the ledgers of {manifest.name!r} and {self.join!r}? They can never be parted again"
            )
            join_ledgers(self.home, folder, self.join, partial(self._ask, question))
        ledger = ledger_of(self.home, folder)
        if self.epsilon is not None and self.delta is not None:
            self._set_budget(ledger, manifest, self.epsilon, self.delta)
        summary = ledger.summary(self.delta)
        result = {
            "dataset": manifest.name,
            "other_names": sorted({entry.name for entry in ledger.history()} - {manifest.name}),
            "path": str(ledger.folder),
            **summary.model_dump(mode="json", exclude={"notices"}),
            "unseen": UNSEEN,
            "warnings": [*summary.notices, *_warnings(ledger, folder)],
        }
        return cast(LedgerResult, result)

    def _set_budget(self, ledger: "TextLedger", manifest: "Manifest", epsilon: float, delta: float) -> None:
        if delta >= 1 / manifest.train.individuals:
            raise InputError(
                f"δ = {delta:g} is not below 1/N = {1 / manifest.train.individuals:.3g}, so it would allow "
                "publishing someone's text. A budget cannot be changed later: choose a smaller δ.",
                "delta",
            )
        question = (
            f"Set a lifetime budget of ε = {epsilon:g}, δ = {delta:g} on {manifest.name!r}? It can never be "
            "changed"
        )
        ledger.set_budget(epsilon, delta, self.order, partial(self._ask, question))

    def _ask(self, question: str) -> None:
        if self.confirm and not self.yes and not self.confirm(question):
            raise InputError(
                f"Stopped, and nothing was changed. To go ahead unasked, give {flag('yes', True)}."
            )

    def run_in_terminal(self) -> LedgerResult:
        # A join only adds to what is counted, so a script need not confirm it.
        return self.changed(confirm=ask if self.epsilon or has_terminal() else None).run()

    @staticmethod
    def show(result: LedgerResult) -> None:
        others = "".join(f", also {name!r}" for name in result["other_names"])
        unit = show_unit(result["unit"])
        say(f"Ledger of {result['dataset']!r}{others} (individuals: {unit})", style="bold")
        if result["runs"]:
            header = ("run", "sampling", "N", "batch", "steps released", "noise multiplier", "ε", "δ")
            show_table(header, [_run_row(each) for each in result["runs"]])
            say()
        show_rows(ledger_rows(result))
        say(f"\nKept in {result['path']}\n{result['unseen']}", style="dim")


def _warnings(ledger: "TextLedger", folder: Location) -> list[str]:
    from dp_sweeps.ledger.overlap import others_with_entries, refusal

    warnings: list[str] = []
    try:
        if ledger.history():
            ledger.update_pointers()
        warnings += dict.fromkeys(refusal(overlap, folder) for overlap in others_with_entries(ledger))
    except (InputError, OSError) as error:  # The totals need neither the tokens nor the right to write.
        warnings.append(f"Overlap between this data and others may go unseen. {error}")
    if isinstance(folder, S3Path) and not isinstance(ledger.folder, S3Path):
        warnings.append(
            f"The dataset is on S3, but its ledger is on a disk, in {ledger.folder}. A machine that cannot "
            "see that disk will not train on it. For a cluster, keep the workspace on S3."
        )
    return warnings


def ledger_rows(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    rows = [("Non-private sweep", repr(name)) for name in summary["sweeps"]]
    rows += [("Noisy counts", f"ε = {each['epsilon']:g}, in every total") for each in summary["counts"]]
    for budget in summary["budgets"]:
        rows += [
            ("Lifetime budget", f"ε = {budget['epsilon']}, δ = {budget['delta']}, however runs are chosen"),
            (
                "Spent",
                f"{1 if budget['only_run'] else budget['spent'] / budget['capacity']:.1%} of that budget",
            ),
        ]
    if not summary["budgets"]:
        rows.append(("Lifetime budget", "none"))
    if odometer := summary["odometer"]:
        rows.append(
            ("All runs", f"ε = {odometer['epsilon']}, δ = {odometer['delta']}, however they were chosen")
        )
    total = summary["total"]
    if total["epsilon"] is None:
        text = "ε is infinite"
    elif summary["runs"] or summary["counts"]:
        text = f"ε = {total['epsilon']}, δ = {total['delta']}"
        text += f", valid only for {total['valid_for']}" if len(summary["runs"]) > 1 else ""
    else:
        text = "no runs yet"
    return [*rows, ("Total reserved", text)]


def headline_of(result: Mapping[str, Any]) -> tuple[str, str]:
    """The figures of a model's guarantee, and a sentence on what they are."""
    from dp_sweeps.privacy.summary import Headline

    headline = Headline.model_validate(result["headline"])
    alone = f" This run alone has ε = {result['epsilon']:g}." if headline.epsilon != result["epsilon"] else ""
    return headline.figures, headline.basis + alone


def _run_row(cost: Row) -> list[str]:
    mechanism = cost["mechanism"]
    return [
        cost["run"],
        mechanism["sampling"]
        + (f", noise over {mechanism['bands']} steps" if mechanism["bands"] > 1 else ""),
        f"{mechanism['individuals']:,}",
        f"{mechanism['batch_size']:,}",
        f"{cost['recorded']:,} of {mechanism['steps']:,}",
        *map(str, (mechanism["noise_multiplier"], cost["epsilon"], cost["delta"])),
    ]
