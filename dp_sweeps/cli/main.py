"""The `dp-sweeps` command, which Typer builds from each command's model of its options."""

import json
import os
import sys
from collections import Counter, defaultdict
from contextlib import redirect_stdout
from importlib import metadata
from inspect import Parameter, Signature
from typing import Annotated, Any, cast
from unittest.mock import patch

import typer
from pydantic.fields import FieldInfo
from typer.core import TyperCommand, TyperGroup

from dp_sweeps.commands import COMMANDS
from dp_sweeps.commands.command import Command, narrate, show_warnings, shown_warnings
from dp_sweeps.options import Form, declared_of
from dp_sweeps.spec.errors import COMMAND_LINE_VARIABLE, InputError, RunError
from dp_sweeps.store.outages import is_outage


class _Group(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        _write_sections(formatter, [(each, (name, each.help)) for name, each in self.commands.items()])


class _Subcommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows = [(each, each.get_help_record(ctx)) for each in self.get_params(ctx)]
        # Typer writes an argument's Python type after its name, as in `INPUT <list[str]>`.
        _write_sections(formatter, [(each, (row[0].partition(" <")[0], row[1])) for each, row in rows if row])

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Typer would keep an option's last value alone, which may be the larger of two budgets."""
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter[Any](given).items():
            is_switch = getattr(option, "is_flag", False) and not option.secondary_opts
            if count > 1 and not option.multiple and not is_switch:
                spelled = " or ".join([*option.opts, *option.secondary_opts])
                ctx.fail(f"{spelled} is given {count} times. Give it once.")
        for option in cast(list[Any], self.params):
            if option.required and option.secondary_opts and option not in given and "--help" not in args:
                ctx.fail(f"Give one of {option.opts[0]} and {option.secondary_opts[0]}. {option.help}")
        return super().parse_args(ctx, args)


def _write_sections(formatter: Any, rows: list[tuple[Any, Any]]) -> None:
    """Typer heeds `rich_help_panel` only in its boxed help, which cuts long names short."""
    sections = defaultdict(list)
    for owner, row in rows:
        sections[owner.rich_help_panel or "Options"].append(row)
    for title, own in sections.items():
        with formatter.section(title):
            formatter.write_dl(own)


def _run(command: type[Command], as_json: bool, options: dict[str, Any]) -> int:
    """Print the result and its warnings, or an error with no traceback. It returns the exit code."""
    shown_warnings.clear()
    while_running = sys.stdout if command.narrates and not as_json else sys.stderr
    with patch.dict(os.environ, {COMMAND_LINE_VARIABLE: "1"}):
        try:
            with redirect_stdout(while_running):
                result = command.of(**options).run_in_terminal()
        except (InputError, RunError, OSError) as error:
            narrate(f"Error: {error}", style="red")
            return 1 if isinstance(error, RunError) or is_outage(error) else 2
        except KeyboardInterrupt:
            narrate("Interrupted. A sweep or a training run resumes when the command is repeated.")
            return 130
        if as_json:
            print(json.dumps(result, allow_nan=False))
        else:
            command.show(result)
            show_warnings(result.get("warnings", ()))
    return command.exit_code(result)


def _parameter(name: str, field: FieldInfo, heading: str | None) -> Parameter:
    """Typer passes each value on as text, and the command's model parses it."""
    form = Form.of(field)
    declared = declared_of(field)
    is_switch = form.python == "bool"
    help = str(field.description)
    if not field.is_required() and field.default:
        help += f" Default: {field.default}."
    if declared.flag == "":
        typed = typer.Argument(
            metavar=declared.metavar, help=help, hidden=not help, rich_help_panel="Arguments"
        )
    else:
        typed = typer.Option(
            declared.flag or f"--{name.replace('_', '-')}",
            metavar=None if is_switch else declared.metavar or form.metavar,
            help=help,
            show_default=False,
            rich_help_panel=heading,
        )
    kind: Any = bool if is_switch else list[str] if form.repeats else str
    default = Parameter.empty if field.is_required() else None
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind | None, typed])


def _add(command: type[Command], heading: str) -> None:
    def call(**options: Any) -> None:
        raise typer.Exit(_run(command, options.pop("as_json"), options))

    parameters = [_parameter(name, *option) for name, option in command.offered("terminal").items()]
    json_option = typer.Option("--json", help="Print one JSON object on stdout, and nothing else.")
    parameters.append(
        Parameter("as_json", Parameter.KEYWORD_ONLY, default=False, annotation=Annotated[bool, json_option])
    )
    call.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    summary = str(command.__doc__).splitlines()[0]
    app.command(command.title(), cls=_Subcommand, help=summary, rich_help_panel=heading)(call)


def _show_version(asked: bool) -> None:
    if asked:
        print("dp-sweeps", metadata.version("dp-sweeps"))
        raise typer.Exit()


app = typer.Typer(
    cls=_Group,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # They print local variables, which may hold sensitive text.
    rich_markup_mode=None,
)


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_show_version)
    ] = False,
) -> None:
    """Train a language model on sensitive text, with settings chosen for your privacy and compute budget."""


for heading, commands in COMMANDS.items():
    for command in commands:
        _add(command, heading)
