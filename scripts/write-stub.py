"""Write dp_sweeps/api/__init__.pyi, from which editors read the API's signatures. A test keeps it current."""

import inspect
import re
import textwrap
from pathlib import Path

from dp_sweeps import api

STUB = Path(api.__file__).with_suffix(".pyi")
HEAD = """\
# Written by scripts/write-stub.py from the commands' options. Do not edit it.
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from numpy.typing import ArrayLike
from pandas import DataFrame

from dp_sweeps.api import results as results
from dp_sweeps.api.results import *  # noqa: F403
from dp_sweeps.commands.fit import load_law as load_law
from dp_sweeps.law.law import Law as Law
from dp_sweeps.spec.errors import InputError as InputError
from dp_sweeps.spec.errors import RunError as RunError
from dp_sweeps.spec.numbers import Number
from dp_sweeps.store.files import StrPath

# ruff: noqa: F405
Data: TypeAlias = StrPath | PrepareResult
AnyLaw: TypeAlias = StrPath | FitResult | Law
AnyModel: TypeAlias = StrPath | Mapping[str, Any] | TrainResult
"""


def definition(name: str) -> str:
    function = getattr(api, name)
    signature = str(inspect.signature(function))
    signature = re.sub(r"(: |-> )'([^']+)'", r"\1\2", signature)
    signature = re.sub(
        r"dp_sweeps(\.\w+)*\.|(?<= = )<function [^=]*? at \w+>",
        lambda found: "..." if "<" in found[0] else "",
        signature,
    )
    # Each parameter is one word to `wrap`, so that no line breaks inside it.
    unbroken = re.sub(r"(?<!,) |(?<=,) (?![*\w]+[:,] )", "\0", f"def {name}{signature}:")
    lines = textwrap.wrap(unbroken, 110, subsequent_indent="    ", break_long_words=False)
    return "\n".join([*lines, f'    """{function.__doc__.splitlines()[0]}"""\n']).replace("\0", " ")


def stub() -> str:
    names = [name for name in api.__all__ if getattr(getattr(api, name), "__module__", "") == api.__name__]
    return "\n".join([HEAD, *map(definition, names)])


if __name__ == "__main__":
    STUB.write_text(stub(), encoding="utf-8")
