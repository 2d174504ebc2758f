"""The `ledger` command."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from dp_sweeps import api
from dp_sweeps.api.results import LedgerResult, Row
from dp_sweeps.cli.common import ask, console, has_terminal, run, show_rows, show_table
from dp_sweeps.cli.datasets import show_unit
from dp_sweeps.cli.options import AsJson, WorkspaceOption, number_option, text_option


def ledger(
    data: Annotated[str, typer.Argument(metavar="DATASET_DIR", help="A dataset prepared as sensitive.")],
    epsilon: Annotated[float | None, number_option("Set the lifetime budget. It cannot be changed.")] = None,
    delta: Annotated[float | None, number_option("The budget's δ. Alone: the δ of the total.")] = None,
    order: Annotated[
        float | None, number_option("Tunes how runs are added up against the budget. Default: from ε and δ.")
    ] = None,
    join: Annotated[
        str | None,
        text_option(
            "NAME|DIR", "Share one ledger, for good, with a dataset or private model of the same people."
        ),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Set the budget, or join, without asking.")] = False,
    workspace: WorkspaceOption = None,
    as_json: AsJson = False,
) -> LedgerResult:
    """Show what a sensitive dataset has spent, set its lifetime budget, or join its ledger to another."""
    # A join only adds to what is counted, so a script need not confirm it.
    return run(api.ledger, show_ledger, **locals(), confirm=ask if epsilon or has_terminal() else None)


def show_ledger(result: LedgerResult) -> None:
    others = "".join(f", also {name!r}" for name in result["other_names"])
    unit = show_unit(result["unit"])
    console().print(f"Ledger of {result['dataset']!r}{others} (individuals: {unit})", style="bold")
    if result["runs"]:
        header = ("run", "sampling", "N", "batch", "steps released", "noise multiplier", "ε", "δ")
        show_table(header, [_run_row(each) for each in result["runs"]])
        console().print()
    show_rows(ledger_rows(result))
    console().print(f"\nKept in {result['path']}\n{result['unseen']}", style="dim")


def ledger_rows(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    rows = [("Non-private sweep", repr(name)) for name in summary["sweeps"]]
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
    elif summary["runs"]:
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
        mechanism["sampling"] + (f", {mechanism['bands']} bands" if mechanism["bands"] > 1 else ""),
        f"{mechanism['individuals']:,}",
        f"{mechanism['batch_size']:,}",
        f"{cost['recorded']:,} of {mechanism['steps']:,}",
        *map(str, (mechanism["noise_multiplier"], cost["epsilon"], cost["delta"])),
    ]
