"""The base of every setting: frozen, strict about keys, with errors that name their cause.

It also offers the common names of `errors` and `numbers`. Registered laws import both by name.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from dp_sweeps.spec.errors import InputError, RunError, flag, setting, suggestion
from dp_sweeps.spec.numbers import parse_count, parse_number, show_count, show_duration, show_list, show_power

Real = Annotated[float, BeforeValidator(parse_number)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(parse_number)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(parse_number)]
Count = Annotated[int, Field(ge=1), BeforeValidator(parse_count)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(parse_count)]
AnyCase = BeforeValidator(lambda word: word.strip().lower() if isinstance(word, str) else word)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                hint = suggestion(str(key), cls.model_fields) or f" Known: {', '.join(cls.model_fields)}."
                raise InputError(f"unknown key {key!r}.{hint}")
        return given

    @classmethod
    def checked(cls, given: Any, source: str) -> Self:
        """Validate `given`. An `InputError` names `source` and each key at fault."""
        with as_input_error(source):
            return cls.model_validate(given)

    def changed(self, **values: Any) -> Self:
        """A copy with these values, which are not validated."""
        return self.model_copy(update=values)

    def fields_of(self, kind: type["Settings"]) -> dict[str, Any]:
        """This object's values of the fields that `kind` declares."""
        return {name: getattr(self, name) for name in kind.model_fields}


@contextmanager
def as_input_error(source: str) -> Iterator[None]:
    """Turn pydantic's errors into one `InputError` that names `source` and each key at fault."""
    try:
        yield
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            # Angle brackets mark the branch of a union, which is no key of the user's.
            key = ".".join(str(part) for part in problem["loc"] if not str(part).startswith("<"))
            message = problem["msg"].removeprefix("Value error, ")
            problems.append(f"{key}: {message}" if key else message)
        raise InputError(f"{source}: " + "\n  ".join(problems)) from None
