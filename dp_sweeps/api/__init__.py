"""The public Python surface: one function for each command, which returns what `--json` prints.

A result is accepted wherever the path of what it describes is, and `results` holds their types. Editors read
the functions' signatures from `__init__.pyi`. Everything outside `__all__` is internal.
"""

import inspect
import re
from collections.abc import Callable
from inspect import Parameter
from itertools import chain
from typing import Any

from pydantic.fields import FieldInfo

from dp_sweeps.api import results
from dp_sweeps.commands import COMMANDS, ONLY_IN_PYTHON
from dp_sweeps.commands.command import Command
from dp_sweeps.commands.fit import load_law
from dp_sweeps.options import Form, declared_of
from dp_sweeps.spec import InputError, RunError


def _function_of(command: type[Command]) -> Callable[..., Any]:
    fields = {name: option.field for name, option in command.offered("python").items()}
    fields = {name: fields[name] for name in command.positional} | fields
    parameters = [_parameter(name, field, name in command.positional) for name, field in fields.items()]
    for place in reversed(range(len(command.positional) - 1)):
        if parameters[place + 1].default is Parameter.empty:  # Python allows no default before this one.
            parameters[place] = parameters[place].replace(default=Parameter.empty)
    returned = inspect.signature(command.run).return_annotation
    signature = inspect.Signature(parameters, return_annotation=returned)

    def function(*args: Any, **kwargs: Any) -> Any:
        return command.of(**signature.bind(*args, **kwargs).arguments).run()

    described = [f"    {name}: {field.description}" for name, field in fields.items()]
    function.__doc__ = "\n".join([inspect.cleandoc(str(command.__doc__)), "", "Args:", *described])
    function.__name__ = function.__qualname__ = command.title()
    function.__signature__ = signature  # type: ignore[attr-defined]
    return function


def _parameter(name: str, field: FieldInfo, is_positional: bool) -> Parameter:
    if declared_of(field).only == "python":
        written = re.sub(r"(\w+\.)+", "", str(field.annotation)).replace("NoneType", "None")
    else:
        written = Form.of(field).python + (" | None" if field.default is None else "")
    kind = Parameter.POSITIONAL_OR_KEYWORD if is_positional else Parameter.KEYWORD_ONLY
    default = Parameter.empty if field.is_required() else field.default
    return Parameter(name, kind, default=default, annotation=written)


def __getattr__(name: str) -> type:
    """`Law` brings scipy, which most commands do without."""
    if name != "Law":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from dp_sweeps.law.law import Law

    return Law


_FUNCTIONS = {each.title(): _function_of(each) for each in chain(*COMMANDS.values(), ONLY_IN_PYTHON)}
globals().update(_FUNCTIONS)

__all__ = ["InputError", "Law", "RunError", "load_law", "results"]
__all__ += sorted(_FUNCTIONS)
