"""A sweep's progress on stderr: a live bar on a terminal, and plain lines anywhere else."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import TYPE_CHECKING

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from dp_sweeps.cli.common import console
from dp_sweeps.spec.numbers import show_duration

if TYPE_CHECKING:
    from dp_sweeps.store.workspace import RunRecord
    from dp_sweeps.sweep.search import Progress as SweepProgress

_QUIET_SECONDS = 60  # without a terminal, the longest that a log stays silent


@contextmanager
def watching() -> Iterator[Callable[["SweepProgress"], None]]:
    """A function to call with the progress of one sweep, or of several in turn."""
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


def _state(record: "RunRecord") -> str:
    if record.status == "finished":
        return f"loss {record.loss:.3f}"
    if record.status in ("running", "paused"):
        return f"loss {record.loss:.3f} at step {record.step:,}"
    return f"{record.status} at step {record.step:,}"
