"""The last guard of a strict schema. A grammar cannot see all, such as a repeated key or a value's type in XML."""

import json
from dataclasses import dataclass
from typing import Any, NoReturn

import jsonschema_rs

from leyden.chat.grammars.limited import LimitError, run_limited
from leyden.errors import RequestError


@dataclass(frozen=True)
class StrictValue:
    subject: str  # such as "answer"
    schema: Any
    text: str

    def check(self) -> None:
        """It waits for another process."""
        try:
            violation = run_limited(_violation, self.schema, self.text)
        except LimitError:
            violation = "it could not be checked within the limits"
        if violation:
            message = f"The model's {self.subject} does not fit its strict schema: {violation}."
            raise RequestError(message, code="schema_violation")


def _no_fetching(address: str) -> NoReturn:
    raise LookupError(address)


def _violation(schema: Any, text: str) -> str | None:
    try:
        validator = jsonschema_rs.validator_for(schema, validate_formats=False, retriever=_no_fetching)
    except (ValueError, jsonschema_rs.ReferencingError):  # llguidance takes some schemas that no draft allows
        return None
    try:
        error = next(validator.iter_errors(json.loads(text)), None)
    except ValueError:
        return "it is not valid JSON"
    if error is None:
        return None
    path = ".".join(map(str, error.instance_path))[:120]
    keyword = error.schema_path[-1] if error.schema_path else "false"
    return f"{f'the property {path!r}' if path else 'it'} breaks {keyword}"
