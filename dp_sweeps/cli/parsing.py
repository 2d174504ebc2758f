"""What every command adds to Typer's: grouped help, the refusal of repeated options, and the next step."""

from collections import Counter, defaultdict
from typing import Any

from typer.core import TyperCommand, TyperGroup

from dp_sweeps.cli.common import console
from dp_sweeps.cli.next_steps import next_step


class Commands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        _write_sections(formatter, [(each, (name, each.help)) for name, each in self.commands.items()], "")


class Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        for kind in ("argument", "option"):
            params = [each for each in self.get_params(ctx) if each.param_type_name == kind]
            _write_sections(formatter, [(each, each.get_help_record(ctx)) for each in params], f"{kind}s")

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Typer would keep an option's last value alone, which may be the larger of two budgets."""
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter[Any](given).items():
            if count > 1 and not option.multiple and not (option.is_flag and not option.secondary_opts):
                ctx.fail(f"{option.opts[0]} is given {count} times. Give it once.")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> None:
        result = super().invoke(ctx)
        if not ctx.params["as_json"]:
            console().print(f"Next: {next_step(str(self.name), result, ctx.params)}", style="bold")


def _write_sections(formatter: Any, rows: list[tuple[Any, Any]], default: str) -> None:
    """Typer heeds `rich_help_panel` only in its boxed help, which cuts long names short."""
    sections = defaultdict(list)
    for owner, row in rows:
        if row:
            sections[owner.rich_help_panel or default.capitalize()].append(row)
    for title, own in sections.items():
        with formatter.section(title):
            formatter.write_dl(own)
