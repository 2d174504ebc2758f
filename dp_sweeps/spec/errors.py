"""The errors that users are meant to read, and how a message names an option."""

import difflib
import json
import os
from collections.abc import Iterable

# The command line sets this variable. It is in the environment so that Ray's workers get it too.
COMMAND_LINE_VARIABLE = "DP_SWEEPS_COMMAND_LINE"


class InputError(ValueError):
    """Bad input. The message names the cause; the command line prints it and exits with 2.

    `field` is the name of the option or setting at fault, where there is just one.
    """

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class RunError(RuntimeError):
    """Good input, but the work failed. The command line prints the message and exits with 1."""


def flag(name: str, value: object = None, *, spelled: str | None = None) -> str:
    """An option as its user would type it: `--seq-len 64` in a terminal, and `seq_len=64` in Python.

    Give `True` as the value of a switch. `spelled` is for a flag that differs from its name. Call this when
    the message is made, and never on import.
    """
    if COMMAND_LINE_VARIABLE not in os.environ:
        return f"`{name}`" if value is None else f"`{name}={_in_python(value)}`"
    if name == "public" and value is False:
        return "--sensitive"
    spelled = spelled or f"--{name.replace('_', '-')}"
    return spelled if value is None or value is True else f"{spelled} {_in_a_shell(value)}"


def setting(key: str, value: object = "...") -> str:
    """A change to a spec as its user would type it: with `--set`, or in `overrides`."""
    if COMMAND_LINE_VARIABLE not in os.environ:
        return f'`overrides={{"{key}": {"..." if value == "..." else _in_python(value)}}}`'
    return f"--set {key}={_in_a_shell(value)}"


def _in_python(value: object) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else _in_a_shell(value)


def _in_a_shell(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def suggestion(typed: str, known: Iterable[str]) -> str:
    """' Did you mean 'x'?' when a known name is close to the typed one, else nothing."""
    by_folded = {name.casefold(): name for name in known}
    close = difflib.get_close_matches(typed.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[close[0]]!r}?" if close else ""
