"""The base of everything that a plan or a trace spells out, and how a mistake in one is worded."""

import difflib
import json
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo

from leyden.errors import LeydenError

T = TypeVar("T")
S = TypeVar("S", bound=BaseModel)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


def _beside_the_plan(path: Path, info: ValidationInfo) -> Path:
    return Path(info.context or "", path.expanduser())


def _sendable(value: dict[str, Any]) -> dict[str, Any]:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        raise ValueError("it holds a date or a number that JSON cannot carry") from None
    return value


Name: TypeAlias = Annotated[str, Field(min_length=1, max_length=100)]
Tokens: TypeAlias = Annotated[int, Field(ge=1, le=1 << 22)]
Seconds: TypeAlias = Annotated[float, Field(gt=0, le=30 * 86400)]
File: TypeAlias = Annotated[Path, AfterValidator(_beside_the_plan)]
Body: TypeAlias = Annotated[dict[str, Any], AfterValidator(_sendable)]
Later: TypeAlias = Annotated[
    T, Field(exclude_if=lambda value: not value)
]  # unset, it leaves a comparison's id as it was
OneOrMore: TypeAlias = Annotated[
    list[T],
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
    Field(min_length=1, max_length=256),
]


def parse(shape: type[S], given: object, where: str, folder: Path | None = None) -> S:
    """Relative paths are taken from `folder`."""
    try:
        return shape.model_validate(given, context=folder)
    except ValidationError as error:
        raise LeydenError(f"{where}: {_first_mistake(shape, error)}") from None


def _first_mistake(shape: type[BaseModel], error: ValidationError) -> str:
    """An unknown name comes first, since a misspelt setting is also a missing one."""
    unknown = [found for found in error.errors() if found["type"] == "extra_forbidden"]
    first = (unknown or error.errors())[0]
    name = ".".join(part for part in first["loc"] if isinstance(part, str))
    if unknown:
        close = difflib.get_close_matches(name, shape.model_fields, 1)
        advice = f"did you mean {close[0]}?" if close else f"there are {', '.join(shape.model_fields)}."
        return f"{name} is not a setting; {advice}"
    message = first["msg"].removeprefix("Value error, ")
    message = f"{message[0].lower()}{message[1:]}."
    if not name:
        return message
    if first["type"] == "missing" or isinstance(first["input"], dict):
        return f"{name}: {message}"
    return f"{name} is {first['input']!r:.60}: {message}"
