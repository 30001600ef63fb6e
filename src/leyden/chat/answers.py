"""A whole reply, as the library gives it, and the schema that it may be held to."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from pydantic import BaseModel, PydanticUserError, ValidationError

from leyden.chat.conversation import request_error
from leyden.chat.grammars.structure import Structure
from leyden.chat.grammars.validation import StrictValue
from leyden.errors import LeydenError, RequestError

Schema: TypeAlias = Mapping[str, Any] | type[BaseModel]


def structure_of(schema: Schema | None) -> Structure | None:
    if schema is None:
        return None
    try:
        if isinstance(schema, Mapping):
            return Structure("json", json.loads(json.dumps(dict(schema))), "schema")
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            return Structure("json", schema.model_json_schema(), "schema")
    except (PydanticUserError, TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"schema cannot be written as JSON: {str(error).splitlines()[0]}.", "schema") from None
    raise RequestError(f"schema must be a dict or a pydantic model's class, not {type(schema).__name__}.", "schema")


@dataclass(frozen=True, kw_only=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # of those
    completion_tokens: int
    reasoning_tokens: int  # of those


@dataclass(frozen=True, kw_only=True)
class Answer:
    text: str
    reasoning: str
    tool_calls: tuple[dict[str, Any], ...]
    finish_reason: str
    usage: Usage
    schema: Schema | None = field(default=None, repr=False)

    @property
    def message(self) -> dict[str, Any]:
        """For the conversation's next turn."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": list(self.tool_calls)}
        return {"role": "assistant", "content": self.text} | {name: value for name, value in extras.items() if value}

    @property
    def value(self) -> Any:
        """The JSON, or the pydantic model's instance. It is checked against all of the schema, enforced or not."""
        if self.schema is None:
            raise LeydenError("Only an answer to a schema has a value.")
        if self.finish_reason != "stop":
            why = "was cut off at its limit" if self.finish_reason == "length" else "calls a tool"
            raise LeydenError(f"The reply {why}, and so has no value.")
        if isinstance(self.schema, Mapping):
            StrictValue("answer", dict(self.schema), self.text).check()
            return json.loads(self.text)
        try:
            return self.schema.model_validate_json(self.text)
        except ValidationError as error:
            raise LeydenError(f"The answer is no {self.schema.__name__}: {request_error(error)}") from error
