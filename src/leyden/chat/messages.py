"""One message of a conversation, read from OpenAI's form and its common variants."""

from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, InstanceOf, JsonValue, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import from_json

from leyden.chat.content import Content, Omission, read_content, whole_characters

CUSTOM_INPUT = "input"  # the one parameter of the function that stands for a custom tool
_ROLES = {"developer": "system", "function": "tool"}


class Function(BaseModel):
    name: str | None = None
    arguments: dict[str, JsonValue] = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _from_text(cls, arguments: object) -> object:
        """A flawed past call is kept as it was written: refusing it would strand the conversation."""
        if isinstance(arguments, str):
            arguments = whole_characters(arguments)
            with suppress(ValueError):
                arguments = from_json(arguments.strip() or "{}")
        if arguments is None:
            return {}
        return arguments if isinstance(arguments, dict) else {"arguments": arguments}


class ToolCall(BaseModel):
    id: str | None = None
    function: Function = Function()

    @model_validator(mode="before")
    @classmethod
    def _of_a_custom_tool(cls, fields: Any) -> Any:
        if not (isinstance(fields, dict) and isinstance(custom := fields.get("custom"), dict)):
            return fields
        return fields | {"function": {"name": custom.get("name"), "arguments": {CUSTOM_INPUT: custom.get("input")}}}

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.function.name or "", "arguments": self.function.arguments}
        return {"id": self.id or "", "type": "function", "function": function}


class Message(BaseModel):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    omissions: SkipJsonSchema[list[InstanceOf[Omission]]] = []  # always found here, and never taken from a request

    @model_validator(mode="before")
    @classmethod
    def _other_spellings(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        role = _ROLES.get(str(fields.get("role")), fields.get("role"))
        content = read_content(fields.get("content") or fields.get("refusal") or fields.get("content"))
        if role != "assistant":
            content = Content.joined([Content(content.thinking), content])
        thought = read_content(fields.get("reasoning_content") or fields.get("reasoning"))
        single_call = fields.get("function_call")  # OpenAI's earlier form
        return fields | {
            "role": role,
            "content": content.text,
            "reasoning_content": thought.text + thought.thinking or (content.thinking if role == "assistant" else None),
            "tool_calls": fields.get("tool_calls") or ([{"function": single_call}] if single_call else None),
            "omissions": content.omissions,
        }

    def for_template(self) -> dict[str, Any]:
        """Without empty fields: templates ask whether a field is there."""
        fields = {name: value for name, value in vars(self).items() if value or name == "content"}
        fields.pop("omissions", None)
        if self.tool_calls:
            fields["tool_calls"] = [call.for_template() for call in self.tool_calls]
        return fields
