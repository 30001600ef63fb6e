"""A conversation, read from OpenAI's form into the one that chat templates expect."""

import json
from contextlib import suppress
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, JsonValue, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from leyden.errors import RequestError

_RESERVED = ("messages", "tools", "add_generation_prompt")


def request_error(error: ValidationError) -> RequestError:
    first = error.errors()[0]
    path = ".".join(str(part) for part in first["loc"])[:200]
    message = first["msg"].removeprefix("Value error, ").rstrip(".")
    return RequestError(f"{path}: {message}." if path else f"{message}.", path or None)


class Function(BaseModel):
    name: str
    arguments: dict[str, JsonValue] = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _from_text(cls, arguments: object) -> object:
        """A flawed past call is kept as it was written: refusing it would strand the conversation."""
        if isinstance(arguments, str):
            with suppress(ValueError):
                arguments = from_json(arguments.strip() or "{}")
        return {} if arguments is None else arguments if isinstance(arguments, dict) else {"arguments": arguments}


class ToolCall(BaseModel):
    id: str | None = None
    function: Function

    def for_client(self) -> dict[str, Any]:
        arguments = json.dumps(self.function.arguments, ensure_ascii=False)
        return {"id": self.id, "type": "function", "function": {"name": self.function.name, "arguments": arguments}}


class Message(BaseModel):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _other_spellings(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        role = "system" if fields.get("role") == "developer" else fields.get("role")
        return fields | {"role": role, "reasoning_content": fields.get("reasoning_content") or fields.get("reasoning")}

    @field_validator("content", mode="before")
    @classmethod
    def _flatten(cls, content: object) -> object:
        if not isinstance(content, list):
            return "" if content is None else content
        for part in content:
            if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
                raise ValueError('only parts of the form {"type": "text", "text": ...} are supported')
        return "\n".join(part["text"] for part in content)

    def for_template(self) -> dict[str, Any]:
        """Without empty fields: templates ask whether a field is there."""
        fields = {name: value for name, value in vars(self).items() if value or name == "content"}
        if self.tool_calls:
            fields["tool_calls"] = [
                {"id": call.id or "", "type": "function", "function": vars(call.function)} for call in self.tool_calls
            ]
        return fields


class Conversation(BaseModel):
    messages: list[Message] = Field(min_length=1)
    tools: list[dict[str, Any]] = []  # as given: the order of their keys is part of the prompt
    tool_choice: Literal["auto", "none"] = "auto"
    chat_template_kwargs: dict[str, Any] = {}

    @classmethod
    def parse(cls, **fields: Any) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise request_error(error) from None

    @field_validator("tools")
    @classmethod
    def _named_functions(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for index, tool in enumerate(tools):
            function = tool.get("function")
            if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
                raise ValueError(f'tool {index} is not of the form {{"type": "function", "function": {{"name": ...}}}}')
        return tools

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_settings(cls, settings: dict[str, Any]) -> dict[str, Any]:
        for name in _RESERVED:
            if name in settings:
                raise ValueError(f"{name} cannot be set here")
        if settings.get("force_nonempty_content"):  # vLLM's parser reads this one, and no template does
            raise ValueError("force_nonempty_content is not supported")
        return settings

    def callable_tools(self) -> dict[str, Any]:
        """The schema of each tool's parameters, by its name."""
        tools = self.tools if self.tool_choice == "auto" else []
        return {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
