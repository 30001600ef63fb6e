"""A conversation: what every protocol's request is translated into."""

import re
from functools import cached_property
from itertools import takewhile
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, InstanceOf, ValidationError, field_validator, model_validator

from leyden.chat.grammars.structure import Structure
from leyden.chat.messages import Message
from leyden.chat.results import Numbered, in_order_of_calls
from leyden.errors import RequestError

MAX_MESSAGES = 20_000
MAX_TOOLS = 1024
_RESERVED = ("messages", "tools", "add_generation_prompt")
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")  # differs in every request
_TOOL_NAME = re.compile(r"(?=.*\S)[^\x00-\x1f<>]{1,256}")


def request_error(error: ValidationError) -> RequestError:
    first = error.errors()[0]
    path = ".".join(str(part) for part in first["loc"])[:200]
    message = first["msg"].removeprefix("Value error, ").rstrip(".")
    return RequestError(f"{path}: {message}." if path else f"{message}.", path or None)


class Conversation(BaseModel):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: list[dict[str, Any]] = Field([], max_length=MAX_TOOLS)  # as given: their keys' order is in the prompt
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: list[str] | None = None  # if not all of them
    parallel_tool_calls: bool = True
    answer: InstanceOf[Structure] | None = None
    ending: Literal["new_turn", "open", "closed"] = "new_turn"  # open: the reply continues the last message
    chat_template_kwargs: dict[str, Any] = {}
    warnings: list[str] = []  # about what its protocol could not translate

    @classmethod
    def parse(cls, **fields: Any) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise request_error(error) from None

    @field_validator("messages")
    @classmethod
    def _new_message_is_text(cls, messages: list[Message]) -> list[Message]:
        """Its writer can still change it. Refusing any other would strand the conversation."""
        for index in reversed(range(len(messages))):
            message = messages[index]
            may_be_a_prefill = index == len(messages) - 1 and not message.tool_calls
            if message.role == "assistant" and not may_be_a_prefill:
                break
            if message.role == "user":
                for omission in message.omissions:
                    place = omission.place or f"messages.{index}.content"
                    if omission.refusal and omission.only_as in (None, message.content):
                        raise RequestError(f"{place}: {omission.refusal}.", place)
                break
        return messages

    @field_validator("messages")
    @classmethod
    def _one_system_turn(cls, messages: list[Message]) -> list[Message]:
        """Leading system messages join. Later ones keep their place, so that earlier tokens do not change."""
        leading = list(takewhile(lambda message: message.role == "system", messages))
        if not leading:
            return messages
        texts = [_BILLING_LINE.sub("", message.content) for message in leading]
        omissions = [omission for message in leading for omission in message.omissions]
        joined = leading[0].model_copy(update={"content": "\n\n".join(filter(None, texts)), "omissions": omissions})
        return [joined, *messages[len(leading) :]]

    @field_validator("tools")
    @classmethod
    def _named_functions(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for index, tool in enumerate(tools):
            function = tool.get("function")
            if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
                raise ValueError(f'tool {index} is not of the form {{"type": "function", "function": {{"name": ...}}}}')
            if not _TOOL_NAME.fullmatch(function["name"]):
                raise ValueError(f"the name of tool {index} must be 1 to 256 characters on one line, without < or >")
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

    @cached_property
    def shown(self) -> list[Numbered]:
        """The messages in the order in which the model gets them."""
        return in_order_of_calls(self.messages)

    def omissions(self) -> list[str]:
        """A warning for each part that the model does not get as it was sent."""
        return [
            f"{omission.place or f'A message of the role {message.role}'}: {omission.warning}."
            for _, message in self.shown
            for omission in message.omissions
        ]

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
