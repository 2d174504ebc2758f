"""Write docs/reference/options.md from the commands' own options. A test keeps it current."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from dp_sweeps.commands import COMMANDS
from dp_sweeps.commands.command import Command
from dp_sweeps.options import declared_of

PAGE = Path(__file__).parents[1] / "docs/reference/options.md"
HEAD = """\
<!-- Written by scripts/write-options.py. Do not edit it. -->
# Options

Every command also takes `--help` and `--json`. Required options are in bold.
"""


class Option(NamedTuple):
    spelled: str
    meaning: str


def options_of(command: type[Command]) -> list[Option]:
    options = []
    for name, (field, _) in command.offered("terminal").items():
        if not field.description:
            continue  # `--help` hides it too.
        declared = declared_of(field)
        flag = declared.metavar if declared.flag == "" else declared.flag or f"--{name.replace('_', '-')}"
        if field.is_required():
            options.append(Option(f"**`{flag}`**", field.description))
        else:
            default = f" Default: {field.default}." if field.default else ""
            options.append(Option(f"`{flag}`", field.description + default))
    return options


def table(options: list[Option]) -> str:
    rows = [" | ".join(cell.replace("|", r"\|") for cell in option) for option in options]
    return "\n".join(["Option | Meaning", "---|---", *rows, ""])


def page() -> str:
    """An option that is the same in several commands stands once, in a table for those commands."""
    offered = {command.title(): options_of(command) for group in COMMANDS.values() for command in group}
    takers = defaultdict(list)
    for name, options in offered.items():
        for option in options:
            takers[option].append(name)
    groups = defaultdict(list)
    for option, names in takers.items():
        groups[tuple(names)].append(option)

    parts = [
        HEAD,
        "## Options of one command\n",
        "Most commands also have [shared options](#shared-options).\n",
    ]
    for name in offered:
        parts += [f"### `{name}`\n", table(groups.pop((name,), []))]
    parts.append("## Shared options\n")
    for names, options in groups.items():
        parts += ["### " + ", ".join(f"`{name}`" for name in names) + "\n", table(options)]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
