"""What `sweep` prints: its design, its progress and its losses."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import TYPE_CHECKING

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from dp_sweeps.commands.command import Row, console, say, show_rows, show_table
from dp_sweeps.commands.fit import show_noise, show_share
from dp_sweeps.spec import show_count, show_duration, show_power
from dp_sweeps.spec.run import OptimizerSpec
from dp_sweeps.store.workspace import RunRecord

if TYPE_CHECKING:
    from dp_sweeps.commands.sweep import SweepResult
    from dp_sweeps.sweep.search import Progress as SweepProgress

BANDS_NOTE = "  In a run's name, bands=K means that its noise is correlated over K steps."
_QUIET_SECONDS = 60  # without a terminal, the longest that a log stays silent
_ENDINGS = {
    "budget": "It ended at the budget. Raise that to go on",
    "target error": "It ended at the target error",
    "nothing left to learn": "It ended early: every run is over or hopeless",
}


def show_sweep(result: "SweepResult") -> None:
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


def _show_losses(result: "SweepResult") -> None:
    plateaus = {"unigram loss": result["unigram_loss"], "label entropy": result["label_entropy"]}
    to_beat = "".join(f" ({name}: {loss:.3f})" for name, loss in plateaus.items() if loss)
    say(f"Final training loss at the best learning rate{to_beat}:")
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
    headings = {
        "seq_len": "length",
        "batch_size": "batch",
        "bands": "noise correlated over",
        "optimizer": "optimizer",
    }
    return {key: text for key, text in headings.items() if len({row.get(key) for row in rows}) > 1}


def heading_of(result: "SweepResult") -> str:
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
        ("Recipe", f"{OptimizerSpec(**design['optimizer']).label}, with {show_noise(design['bands'])}"),
        ("Learning rates", tried),
    ]
    sizes = sorted({size for probe in design["probes"] for size in probe.get("batch_sizes", ())})
    return lines + ([("Further runs", f"at a batch size of {listed(sizes)}")] if sizes else [])


def show_dry_run(result: "SweepResult") -> None:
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


def _show_furthest_steps(result: "SweepResult") -> None:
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
                if record.spec.bands > 1 and BANDS_NOTE not in printed:
                    printed.add(BANDS_NOTE)
                    out.print(BANDS_NOTE, style="dim")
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
