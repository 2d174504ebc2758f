"""`sweep`: from a spec and a dataset to loss curves."""

from collections import Counter
from collections.abc import Callable, Sequence
from math import fsum
from typing import TYPE_CHECKING, Any, NotRequired

from dp_sweeps.commands.command import InWorkspace, Row, Warned, narrate, show_warnings
from dp_sweeps.commands.fit import CurvesPath
from dp_sweeps.commands.replay import AdaptiveOptions, AimOptions, ReplayCommand, ReplayResult
from dp_sweeps.commands.sweep_output import heading_of, show_dry_run, show_sweep, watching
from dp_sweeps.options import AnyPath, Overrides, Seeds, Switch, argument, callback, option
from dp_sweeps.spec import InputError
from dp_sweeps.spec.files import overridden, sweep_settings
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.spec.sweep import Cell, RateSearch
from dp_sweeps.store.files import locate
from dp_sweeps.store.s3 import is_s3
from dp_sweeps.store.workspace import RunRecord

if TYPE_CHECKING:
    from dp_sweeps.sweep.driver import Outcome

_DESIGN = {
    "noise_batch_ratios", "learning_rates", "batch_sizes", "steps", "log_every", "schedule", "optimizer",
    "bands", "probes",
}  # fmt: skip


class SweepResult(Warned):
    name: str
    dry_run: bool
    search: bool
    runs: int
    flops: float
    curves: str
    models: NotRequired[list[Row]]  # of a dry run
    # These come with a budget. A dry run estimates the time on this machine, where it can.
    design: NotRequired[Row]
    seconds: NotRequired[float | None]
    # These come with a sweep that was run.
    reused: NotRequired[int]
    finished: NotRequired[int]
    diverged: NotRequired[int]
    pruned: NotRequired[int]
    paused: NotRequired[int]
    devices: NotRequired[list[str]]
    unigram_loss: NotRequired[float | None]
    label_entropy: NotRequired[float | None]  # for classifiers, in place of the unigram loss
    cells: NotRequired[list[Row]]
    mlflow_page: NotRequired[str | None]  # the address of its runs in MLflow's UI
    # These come with an adaptive sweep: the first three always, and the others once it was run.
    grid_flops: NotRequired[float]
    budget: NotRequired[float]
    pauses: NotRequired[list[int]]
    compute_fraction: NotRequired[float]
    ended_by: NotRequired[str]
    expected_error: NotRequired[float | None]
    hopeless: NotRequired[int]


class SweepCommand(AimOptions, AdaptiveOptions, InWorkspace):
    """Train a grid of models and noise levels on public text. Repeat it to resume.

    It trains the runs that the workspace lacks, and writes all their curves as one table. A sweep gives no
    privacy, so `allow_sensitive` makes the total in that data's ledger infinite for good.
    """

    positional = ("spec", "overrides")

    spec: AnyPath | None = argument(
        "SPEC",
        "A YAML file, or a shipped spec: demo, one-gpu, multi-gpu, paper, paper-check, batch-ablation, "
        "lengths, adaptive, starter, starter-v1, banking77, chats, pythia. With a budget, setting `data` "
        "is enough.",
        None,
    )
    overrides: Overrides = option(
        "Replace a setting, as in steps=10k or execution.workers=2.", {}, flag="--set"
    )
    dry_run: Switch = option("Only show the runs and their cost.", False)
    allow_sensitive: Switch = option("Sweep on sensitive text, giving up its privacy for good.", False)
    other_people: Switch = option("Declare that no one here is in a sensitive dataset.", False)
    replay: CurvesPath | None = option(
        "Train nothing, and replay an adaptive sweep on these curves.", None, only="terminal"
    )
    seeds: Seeds | None = option("How many times to replay. Default: 10.", None, only="terminal")
    progress: Callable[[Any], None] = callback("Called about once a second, also from another thread.")

    def run(self) -> SweepResult:
        from dp_sweeps.sweep.design import resolve, sweep_seconds
        from dp_sweeps.sweep.driver import check_data, ledgers_of_sweep, run_sweep

        budget = self.fields_of(AimOptions)
        spec, dataset, shapes, aim, warnings = resolve(
            self._settings(), budget, self.spec or "sweep", self.dry_run
        )
        ledgers = []
        if dataset:
            warnings += check_data(spec, dataset, self.allow_sensitive)
            ledgers = ledgers_of_sweep(spec.name, dataset, self.home, self.allow_sensitive, self.other_people)
        cells = list(spec.cells(shapes))
        models = [_cost_of(shape, cells) for shape in shapes]
        grid_flops = sum(model["flops"] for model in models)
        result: SweepResult = {
            "name": spec.name,
            "dry_run": self.dry_run,
            "search": any(isinstance(grid.learning_rates, RateSearch) for grid in spec.grids),
            "runs": sum(model["runs"] for model in models),
            "flops": grid_flops,
            "curves": str(self.home.curves(spec.name)),
            "warnings": warnings,
        }
        if spec.adaptive:
            from dp_sweeps.sweep.search import choices

            offered, policy = choices(spec, spec.adaptive, "", shapes)
            result |= {
                "runs": len(offered),
                "flops": min(policy.budget, sum(run.flops for run in offered)),
                "grid_flops": grid_flops,
                "budget": policy.budget,
                "pauses": [int(step) for step in policy.candidates.stops[:-1]],
            }
        if aim:
            result["design"] = spec.model_dump(mode="json", include=_DESIGN, exclude_none=True)
        if dataset and not self.dry_run:
            return _with_outcome(result, run_sweep(spec, aim, dataset, self.home, ledgers, self.progress))
        if aim:
            whole = sweep_seconds(spec, shapes, dataset.manifest.special) if dataset else None
            result["seconds"] = whole and whole * result["flops"] / grid_flops
        return result | {"models": models}

    def _settings(self) -> dict[str, Any]:
        adaptive = self.given(AdaptiveOptions)
        if self.budget or self.compute_fraction:  # Either form of the budget replaces both in the spec.
            adaptive = {"budget": None, "compute_fraction": None} | adaptive
        overrides = self.overrides | {f"adaptive.{key}": value for key, value in adaptive.items()}
        if self.spec is None:
            return overridden({}, overrides)
        return sweep_settings(locate(self.spec) if is_s3(self.spec) else self.spec, overrides)

    def run_in_terminal(self) -> SweepResult | ReplayResult:
        if self.replay is not None:
            if self.spec or self.overrides or self.dry_run:
                raise InputError("--replay trains nothing, so it takes no SPEC, --set or --dry-run.")
            return ReplayCommand.of(curves=self.replay, **self.given(ReplayCommand)).run_in_terminal()
        has_budget = self.epsilon is not None or self.individuals or self.flops is not None
        if self.spec is None and not has_budget:
            raise InputError(
                "Give a SPEC, such as `demo` or a YAML file; or --set data=DIR with --epsilon, --individuals "
                "and --flops; or --replay CURVES."
            )
        if self.seeds is not None:
            raise InputError(
                "--seeds belongs to --replay. For a sweep's seeds, write --set seeds=0,1.", "seeds"
            )
        if has_budget and not self.dry_run:  # Say what the budget chose before the long wait.
            planned = self.changed(dry_run=True).run()
            narrate(heading_of(planned))
            show_warnings(planned["warnings"], stderr=True)
        with watching() as watch:
            return self.changed(progress=watch).run()

    @staticmethod
    def show(result: Any) -> None:
        if "by_seed" in result:
            ReplayCommand.show(result)
        elif result["dry_run"]:
            show_dry_run(result)
        else:
            show_sweep(result)


def _cost_of(shape: ModelSpec, cells: list[Cell]) -> Row:
    """With a search for the learning rate, these are upper bounds."""
    cells = [cell for cell in cells if cell.shape == shape]
    cost = {"runs": sum(cell.most_runs for cell in cells), "flops": fsum(cell.most_flops for cell in cells)}
    return {"model": shape.name, "params": shape.params, "seq_len": shape.seq_len} | cost


def _with_outcome(result: SweepResult, outcome: "Outcome") -> SweepResult:
    records = outcome.records
    statuses = Counter(record.status for record in records)
    if policy := outcome.policy:
        result |= {
            "compute_fraction": policy.spent / result["grid_flops"],
            "ended_by": policy.ending,
            "expected_error": policy.expected_error,
            "hopeless": policy.hopeless_runs,
        }
    return result | {
        "runs": len(records),
        "flops": sum(record.flops for record in records),
        "reused": outcome.reused,
        "finished": statuses["finished"],
        "diverged": statuses["diverged"],
        "pruned": statuses["pruned"],
        "paused": statuses["paused"],
        "devices": sorted({record.device for record in records}),
        "unigram_loss": outcome.provenance.unigram_loss,
        "label_entropy": outcome.provenance.label_entropy,
        "mlflow_page": outcome.mlflow_page,
        "cells": _best_in_each_cell(records),
        "warnings": result["warnings"] + outcome.warnings,
    }


def _best_in_each_cell(records: Sequence[RunRecord]) -> list[Row]:
    """For each cell, the finished run with the lowest last loss, if any."""
    cells: dict[tuple, Row] = {}
    for record in records:
        shape, ratio = record.spec.recipe.shape, record.spec.noise_batch_ratio
        place = {"model": shape.name, "params": shape.params, "seq_len": shape.seq_len}
        place |= {"batch_size": record.spec.batch_size, "noise_batch_ratio": ratio}
        place |= {"bands": record.spec.bands, "optimizer": record.spec.recipe.optimizer.label}
        empty = place | {"loss": None, "learning_rate": None, "step": 0}
        cell = cells.setdefault(tuple(place.values()), empty)
        cell["step"] = max(cell["step"], record.step)
        if record.status == "finished" and (cell["loss"] is None or record.loss < cell["loss"]):
            cell |= {"loss": record.loss, "learning_rate": record.spec.recipe.learning_rate}
    return list(cells.values())
