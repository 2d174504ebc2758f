"""Printing for a person: rows, tables, warnings and questions."""

import sys
from collections.abc import Iterable, Sequence

import typer
from rich.console import Console

shown_warnings: set[str] = set()  # The command line empties it before each command.


def console(stderr: bool = False) -> Console:
    """It prints users' names and paths as they are: with no markup, and no line break inside a path."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(line: str = "", style: str | None = None) -> None:
    console().print(line, style=style)


def narrate(line: str, style: str | None = None) -> None:
    """Print on stderr, where it does not disturb a result in JSON."""
    console(stderr=True).print(line, style=style)


def has_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def ask(question: str) -> bool:
    return has_terminal() and typer.confirm(question, err=True)


def show_warnings(warnings: Iterable[str], stderr: bool = False) -> None:
    """Print those that this command has not printed yet."""
    for warning in warnings:
        if warning not in shown_warnings:
            shown_warnings.add(warning)
            console(stderr).print(f"Warning: {warning}", style="yellow")


def show_rows(rows: Iterable[tuple[str, str]], width: int = 19) -> None:
    for label, text in rows:
        say(f"  {label:<{width - 1}} {text}")


def show_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Aligned columns that are never wrapped or cut: the first to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        cells = [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]
        say("  " + "  ".join(cells).rstrip(), style="dim" if row is header else None)
