"""What a command is: a model of its options, with methods that do the work and print the result."""

import sys
from collections.abc import Iterable, Sequence
from inspect import get_annotations
from typing import Any, ClassVar, Literal, NamedTuple, NotRequired, Self, TypedDict

import typer
from pydantic import ConfigDict, ValidationError
from pydantic.fields import FieldInfo
from rich.console import Console

from dp_sweeps.options import AnyPath, declared_of, option
from dp_sweeps.spec import InputError, Settings, flag
from dp_sweeps.spec.run import Sampling
from dp_sweeps.store.workspace import Workspace

Row = dict[str, Any]  # a record inside a result


class Warned(TypedDict):
    warnings: list[str]


class MechanismKeys(Warned):
    """The keys that describe a run's sampling and noise, which several results share."""

    epsilon: float
    delta: float
    individuals: int
    batch_size: int
    steps: int
    noise_multiplier: float
    sampling: Sampling
    max_batch_size: int | None
    bands: int
    coefficients: list[float]  # one for each band
    side_releases: NotRequired[list[Row]]  # for synthetic data: each one's `name` and `noise_multiplier`


class Offered(NamedTuple):
    field: FieldInfo
    heading: str | None  # under which the command line's help lists it


class Command(Settings):
    """A subclass named `FitCommand` gives both `dp-sweeps fit` and `api.fit`.

    Its docstring's first line is the command line's summary, and the rest is for Python. Import heavy
    libraries inside its methods, since every command is imported whenever one is run.
    """

    model_config = ConfigDict(defer_build=True)

    positional: ClassVar[tuple[str, ...]] = ()  # the options that Python also takes without their names
    narrates: ClassVar[bool] = False  # whether what it prints while it runs belongs on stdout

    def run(self) -> Any:
        """Do the work, print nothing, and return a dict that `json.dumps` takes."""
        raise NotImplementedError

    def run_in_terminal(self) -> Any:
        """Run it for the command line. Override this to show progress, or to ask a question."""
        return self.run()

    @staticmethod
    def show(result: Any) -> None:
        """Print the result for a person. Its warnings are printed afterwards."""
        raise NotImplementedError

    @staticmethod
    def exit_code(result: Any) -> int:
        return 0

    @classmethod
    def title(cls) -> str:
        return cls.__name__.removesuffix("Command").lower()

    @classmethod
    def offered(cls, place: Literal["python", "terminal"]) -> dict[str, Offered]:
        """The options that users have there, by name. The command's own come before those of its groups."""
        options: dict[str, Offered] = {}
        for group in cls.__mro__:
            for name in get_annotations(group):
                field = cls.model_fields.get(name)
                if field and declared_of(field).only in (None, place):
                    options.setdefault(name.rstrip("_"), Offered(field, vars(group).get("heading")))
        return options

    @classmethod
    def of(cls, **options: Any) -> Self:
        """Check the options. One that is `None` takes its default.

        A field's name may end in an underscore that users do not type, since pydantic reserves `register`.
        """
        fields = {name.rstrip("_"): name for name in cls.model_fields}
        given = {fields.get(name, name): value for name, value in options.items() if value is not None}
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise cls._explained(error) from None

    def given(self, group: type[Settings]) -> dict[str, Any]:
        """The options of this group that the user gave, to pass on to another command."""
        return {name: getattr(self, name) for name in group.model_fields if name in self.model_fields_set}

    @classmethod
    def _explained(cls, error: ValidationError) -> InputError:
        lines, fields = [], set()
        for problem in error.errors():
            message = problem["msg"].removeprefix("Value error, ")
            if problem["loc"]:
                name = str(problem["loc"][0])
                fields.add(name.rstrip("_"))
                message = f"{cls.spelled(name)}: {message}"
            lines.append(message)
        return InputError("\n  ".join(dict.fromkeys(lines)), field=fields.pop() if len(fields) == 1 else None)

    @classmethod
    def spelled(cls, name: str) -> str:
        """As `flag`, for an option whose flag may differ from its name."""
        declared = declared_of(cls.model_fields[name])
        is_argument = declared.flag == ""
        return flag(name.rstrip("_"), spelled=declared.metavar if is_argument else declared.flag)


class InWorkspace(Command):
    workspace: AnyPath | None = option(
        "A folder or s3:// address for all runs. Default: $DP_SWEEPS_WORKSPACE, else ./workspace.",
        None,
        metavar="DIR",
    )

    @property
    def home(self) -> Workspace:
        return Workspace.at(self.workspace)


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
