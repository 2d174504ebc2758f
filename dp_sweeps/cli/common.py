"""Running a command and printing its outcome: tables, `--json`, and errors without tracebacks."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any, TypeVar
from unittest.mock import patch

import typer
from rich.console import Console

from dp_sweeps.api.boundary import names_flags
from dp_sweeps.spec.errors import COMMAND_LINE_VARIABLE, InputError, RunError
from dp_sweeps.store.outages import is_outage

R = TypeVar("R", bound=Mapping[str, Any])


def console(stderr: bool = False) -> Console:
    """Prints users' names and paths as they are: no markup, and no line break inside a path."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def narrate(line: str, style: str | None = None) -> None:
    console(stderr=True).print(line, style=style)


def has_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def ask(question: str) -> bool:
    return has_terminal() and typer.confirm(question, err=True)


def run(
    call: Callable[..., R], show: Callable[[R], None], as_json: bool, narrates: bool = False, **arguments: Any
) -> R:
    """Call one function of `dp_sweeps.api`; print its result, then its `warnings`, or its error.

    A command's options bear the names of the function's arguments, so it passes them on as `**locals()`.
    Whatever libraries print meanwhile goes to stderr, unless the call itself `narrates` on stdout.
    """
    before = names_flags.set(True)
    try:
        with (
            patch.dict(os.environ, {COMMAND_LINE_VARIABLE: "1"}),
            redirect_stdout(sys.stdout if narrates and not as_json else sys.stderr),
        ):
            result = call(**arguments)
    except (InputError, RunError, OSError) as error:
        narrate(f"Error: {error}", style="red")
        raise typer.Exit(1 if isinstance(error, RunError) or is_outage(error) else 2) from None
    except KeyboardInterrupt:
        narrate("Interrupted. A sweep or a training run resumes when the command is repeated.")
        raise typer.Exit(130) from None
    finally:
        names_flags.reset(before)
    if as_json:
        print(json.dumps(result, allow_nan=False))
    else:
        show(result)
        show_warnings(result)
    return result


def show_warnings(result: Mapping[str, Any]) -> None:
    for warning in result.get("warnings", ()):
        console().print(f"Warning: {warning}", style="yellow")


def show_rows(rows: Iterable[tuple[str, str]], width: int = 19) -> None:
    for label, text in rows:
        console().print(f"  {label:<{width}}{text}")


def show_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Aligned columns that are never wrapped or cut: the first to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        cells = [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]
        console().print("  " + "  ".join(cells), style="dim" if row is header else None)
