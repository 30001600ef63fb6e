"""A conversation, read from OpenAI's form into the one that chat templates expect."""

import re
from contextlib import suppress
from itertools import takewhile
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    Field,
    InstanceOf,
    JsonValue,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import from_json

from leyden.chat.grammars.structure import Structure
from leyden.errors import RequestError

MAX_MESSAGES = 20_000
MAX_TOOLS = 1024
_RESERVED = ("messages", "tools", "add_generation_prompt")
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")  # differs in every request
_TOOL_NAME = re.compile(r"[^\s<>]{1,256}")
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "refusal")
_MEDIA = {"image": "an image", "audio": "audio", "video": "a video", "file": "a file", "document": "a file"}


def request_error(error: ValidationError) -> RequestError:
    first = error.errors()[0]
    path = ".".join(str(part) for part in first["loc"])[:200]
    message = first["msg"].removeprefix("Value error, ").rstrip(".")
    return RequestError(f"{path}: {message}." if path else f"{message}.", path or None)


def media_refusal(kind: object) -> str | None:
    """For a part of this type, in any protocol's spelling, if it is one that a model of text cannot read."""
    medium = _MEDIA.get(str(kind).removeprefix("input_").removesuffix("_url"))
    return medium and f"only text is supported, and this holds {medium} (of the type {kind!r})"


def flatten(content: object) -> object:
    """A list of text parts, in any protocol's spelling, as one text."""
    if not isinstance(content, list):
        return "" if content is None else content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        text = part.get("text", part.get("refusal")) if kind in _TEXT_PARTS else None
        if not isinstance(text, str):
            other = f"only parts with text are supported, and one has the type {str(kind)[:40]!r}"
            raise ValueError(media_refusal(kind) or other)
        texts.append(text)
    return "\n".join(texts)


class Function(BaseModel):
    name: str | None = None
    arguments: dict[str, JsonValue] = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _from_text(cls, arguments: object) -> object:
        """A flawed past call is kept as it was written: refusing it would strand the conversation."""
        if isinstance(arguments, str):
            with suppress(ValueError):
                arguments = from_json(arguments.strip() or "{}")
        if arguments is None:
            return {}
        return arguments if isinstance(arguments, dict) else {"arguments": arguments}


class ToolCall(BaseModel):
    id: str | None = None
    function: Function = Function()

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

    @model_validator(mode="before")
    @classmethod
    def _other_spellings(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        role = "system" if fields.get("role") == "developer" else fields.get("role")
        return fields | {"role": role, "reasoning_content": fields.get("reasoning_content") or fields.get("reasoning")}

    _flatten = field_validator("content", mode="before")(flatten)

    def for_template(self) -> dict[str, Any]:
        """Without empty fields: templates ask whether a field is there."""
        fields = {name: value for name, value in vars(self).items() if value or name == "content"}
        if self.tool_calls:
            fields["tool_calls"] = [call.for_template() for call in self.tool_calls]
        return fields


class Conversation(BaseModel):
    """What every protocol's request is translated into."""

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: list[dict[str, Any]] = Field([], max_length=MAX_TOOLS)  # as given: their keys' order is in the prompt
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: list[str] | None = None  # if not all of them
    parallel_tool_calls: bool = True
    answer: InstanceOf[Structure] | None = None
    ending: Literal["new_turn", "open", "closed"] = "new_turn"  # open: the reply continues the last message
    chat_template_kwargs: dict[str, Any] = {}

    @classmethod
    def parse(cls, **fields: Any) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise request_error(error) from None

    @field_validator("messages")
    @classmethod
    def _one_system_turn(cls, messages: list[Message]) -> list[Message]:
        """Leading system messages join. Later ones keep their place, so that earlier tokens do not change."""
        leading = list(takewhile(lambda message: message.role == "system", messages))
        if not leading:
            return messages
        texts = [_BILLING_LINE.sub("", message.content) for message in leading]
        joined = leading[0].model_copy(update={"content": "\n\n".join(filter(None, texts))})
        return [joined, *messages[len(leading) :]]

    @field_validator("tools")
    @classmethod
    def _named_functions(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for index, tool in enumerate(tools):
            function = tool.get("function")
            if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
                raise ValueError(f'tool {index} is not of the form {{"type": "function", "function": {{"name": ...}}}}')
            if not _TOOL_NAME.fullmatch(function["name"]):
                raise ValueError(f"the name of tool {index} must be 1 to 256 characters, without spaces, < or >")
        return tools

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_settings(cls, settings: dict[str, Any]) -> dict[str, Any]:
        for name in _RESERVED:
            if name in settings:
                raise ValueError(f"{name} cannot be set here")
        return settings

    @model_validator(mode="after")
    def _choice_is_possible(self) -> Self:
        names = {tool["function"]["name"] for tool in self.tools}
        if unknown := [name for name in self.allowed_tools or () if name not in names]:
            raise RequestError(f"tool_choice names {unknown[0][:200]!r}, which is not among the tools.", "tool_choice")
        if self.tool_choice == "required" and not self.callable_functions():
            raise RequestError("tool_choice asks for a call, but there is no tool to call.", "tool_choice")
        return self

    def callable_functions(self) -> list[dict[str, Any]]:
        if self.tool_choice == "none":
            return []
        functions = [tool["function"] for tool in self.tools]
        if self.allowed_tools is None:
            return functions
        return [function for function in functions if function["name"] in self.allowed_tools]

    def callable_tools(self) -> dict[str, Any]:
        """The schema of each tool's parameters, by its name."""
        return {function["name"]: function.get("parameters") for function in self.callable_functions()}
