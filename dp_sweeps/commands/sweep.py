"""`sweep`: from a spec and a dataset to loss curves."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import TYPE_CHECKING, Any, NotRequired

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from dp_sweeps.commands.command import (
    InWorkspace,
    Row,
    Warned,
    console,
    narrate,
    say,
    show_rows,
    show_table,
    show_warnings,
)
from dp_sweeps.commands.fit import CurvesPath
from dp_sweeps.commands.replay import AdaptiveOptions, AimOptions, ReplayCommand, ReplayResult, show_share
from dp_sweeps.options import AnyPath, Overrides, Seeds, Switch, argument, callback, option
from dp_sweeps.spec import InputError, show_count, show_duration, show_power
from dp_sweeps.spec.files import overridden, sweep_settings
from dp_sweeps.spec.run import OptimizerSpec
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.spec.sweep import RateSearch, SweepSpec
from dp_sweeps.store.files import locate
from dp_sweeps.store.s3 import is_s3
from dp_sweeps.store.workspace import RunRecord

if TYPE_CHECKING:
    from dp_sweeps.sweep.driver import Outcome
    from dp_sweeps.sweep.search import Progress as SweepProgress

_DESIGN = {
    "noise_batch_ratios", "learning_rates", "batch_sizes", "steps", "log_every", "schedule", "optimizer",
    "bands", "probes",
}  # fmt: skip
_QUIET_SECONDS = 60  # without a terminal, the longest that a log stays silent
_ENDINGS = {
    "budget": "It ended at the budget. Raise that to go on",
    "target error": "It ended at the target error",
    "nothing left to learn": "It ended early: every run is over or hopeless",
}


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
        "Train nothing: replay an adaptive sweep on these.", None, only="terminal"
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
        models = _cost_of_each_model(spec, shapes)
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


def _cost_of_each_model(spec: SweepSpec, shapes: list[ModelSpec]) -> list[Row]:
    """With a search for the learning rate, these are upper bounds."""
    rows: dict[ModelSpec, Row] = {
        shape: {
            "model": shape.name,
            "params": shape.params,
            "seq_len": shape.seq_len,
            "runs": 0,
            "flops": 0.0,
        }
        for shape in shapes
    }
    for cell in spec.cells(shapes):
        rows[cell.shape]["runs"] += cell.most_runs
        rows[cell.shape]["flops"] += cell.most_flops
    return list(rows.values())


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


def show_sweep(result: SweepResult) -> None:
    statuses = "finished", "diverged", "pruned", "paused"
    counts = [f"{result.get(status)} {status}" for status in statuses if result.get(status)]
    reused = f" ({result['reused']} from earlier)" if result["reused"] else ""
    where = ", ".join(result["devices"])
    say(
        f"Sweep {result['name']}: {', '.join(counts)}{reused}, {result['flops']:.2g} FLOPs on {where}",
        style="bold",
    )
    (_show_furthest_steps if "budget" in result else _show_losses)(result)
    say(f"Curves: {result['curves']}")


def _show_losses(result: SweepResult) -> None:
    plateaus = {"unigram loss": result["unigram_loss"], "label entropy": result["label_entropy"]}
    to_beat = "".join(f" ({name}: {loss:.3f})" for name, loss in plateaus.items() if loss)
    say(f"Final loss at the best learning rate{to_beat}:")
    _show_cells(result["cells"], "loss", "{:.3f}".format)


def _show_cells(cells: list[Row], key: str, show: Callable[[float], str]) -> None:
    """A column for each model, and a row for each of the other settings."""
    axes = _varied(cells)
    rows = defaultdict[tuple, Row](dict)
    for cell in cells:
        rows[cell["noise_batch_ratio"], *map(cell.get, axes)][cell["model"]] = cell[key]
    models = list(dict.fromkeys(cell["model"] for cell in cells))
    show_table(
        ["noise-batch ratio", *axes.values(), *models],
        [
            [show_power(ratio), *(size if isinstance(size, str) else f"{size:,}" for size in sizes)]
            + ["-" if values.get(model) is None else show(values[model]) for model in models]
            for (ratio, *sizes), values in sorted(rows.items())
        ],
    )


def _varied(rows: list[Row]) -> dict[str, str]:
    """A heading for each setting of which the rows have several."""
    headings = {"seq_len": "length", "batch_size": "batch", "bands": "bands", "optimizer": "optimizer"}
    return {key: text for key, text in headings.items() if len({row.get(key) for row in rows}) > 1}


def heading_of(result: SweepResult) -> str:
    most = "at most " if result["search"] or "budget" in result else ""
    seconds = result.get("seconds")
    time = f", about {show_duration(seconds)} on this machine" if seconds else ""
    return f"Sweep {result['name']}: {most}{result['runs']:,} runs, {result['flops']:.3g} FLOPs{time}"


def _design_rows(design: Row) -> list[tuple[str, str]]:
    def listed(values: list[float], show: Callable[[float], str] = "{:,}".format) -> str:
        return ", ".join(map(show, values))

    if isinstance(rates := design["learning_rates"], list):
        tried = listed(rates, show_power)
    else:
        tried = f"{rates['trials']} tries, from {show_power(rates['low'])} to {show_power(rates['high'])}"
    lines = [
        ("Noise-batch ratios", listed(design["noise_batch_ratios"], show_power)),
        ("Runs", f"{design['steps']:,} steps at a batch size of {listed(design['batch_sizes'])}"),
        ("Recipe", f"{OptimizerSpec(**design['optimizer']).label}, with {listed(design['bands'])} band(s)"),
        ("Learning rates", tried),
    ]
    sizes = sorted({size for probe in design["probes"] for size in probe.get("batch_sizes", ())})
    return lines + ([("Probes", f"at a batch size of {listed(sizes)}")] if sizes else [])


def show_dry_run(result: SweepResult) -> None:
    say(heading_of(result), style="bold")
    if "design" in result:
        show_rows(_design_rows(result["design"]), width=20)
    if "budget" in result:
        if pauses := ", ".join(map("{:,}".format, result["pauses"])):
            say(f"Runs are chosen as it goes, and may be paused at steps {pauses}.")
        say(f"That is {result['flops'] / result['grid_flops']:.1%} of the whole grid:")
    axes = _varied(result["models"])
    rows = []
    for model in result["models"]:
        sizes = [*(f"{model[key]:,}" for key in axes), show_count(model["params"])]
        rows.append([model["model"], *sizes, f"{model['runs']:,}", f"{model['flops']:.3g}"])
    show_table(["model", *axes.values(), "parameters", "runs", "FLOPs"], rows)


def _show_furthest_steps(result: SweepResult) -> None:
    say("The furthest step of any run:")
    _show_cells(result["cells"], "step", "{:,}".format)
    say(f"Spent {result['compute_fraction']:.1%} of the grid's FLOPs. {_ENDINGS[result['ended_by']]}.")
    say(f"Expected error of the law: {show_share(result['expected_error'])}")


@contextmanager
def watching() -> Iterator[Callable[["SweepProgress"], None]]:
    """A function that shows progress on stderr: as a live bar on a terminal, and as lines elsewhere."""
    out = console(stderr=True)
    columns = BarColumn(20), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=out, transient=True, refresh_per_second=2)
    task = bar.add_task("", total=1)
    printed: set[object] = set()
    spoke = monotonic()

    def watch(progress: "SweepProgress") -> None:
        nonlocal spoke
        seconds = progress.seconds_left
        left = "warming up" if seconds is None else f"about {show_duration(seconds)} left"
        summary = f"{progress.reused + len(progress.ended)} of {progress.runs} runs, {left}"
        if progress.budgeted:
            error = f", expected error {progress.expected_error:.2%}" if progress.expected_error else ""
            summary = left = left + error
        bar.update(task, completed=progress.fraction, description=summary)
        if out.is_terminal:
            (bar.start if progress.fraction < 1 else bar.stop)()
        for number, record in enumerate(progress.ended, progress.reused + 1):
            if (record.spec, record.step) not in printed:
                printed.add((record.spec, record.step))
                estimate = "" if out.is_terminal or progress.fraction == 1 else f"  ({left})"
                label = progress.label(record.spec)
                done = f"{progress.fraction:.0%}" if progress.budgeted else f"{number}/{progress.runs}"
                out.print(f"  {done:>7}  {label:<30} {_state(record)}{estimate}")
                spoke = monotonic()
        if not out.is_terminal and monotonic() - spoke > _QUIET_SECONDS:
            running = "".join(f"; {progress.label(run.spec)}: {_state(run)}" for run in progress.running[:3])
            out.print(f"  {summary}{running}")
            spoke = monotonic()

    try:
        yield watch
    finally:
        bar.live.stop()


def _state(record: RunRecord) -> str:
    if record.status == "finished":
        return f"loss {record.loss:.3f}"
    if record.status in ("running", "paused"):
        return f"loss {record.loss:.3f} at step {record.step:,}"
    return f"{record.status} at step {record.step:,}"
