"""A conversation in the form of /v1/chat/completions, which /tokenize takes too."""

from functools import cached_property
from typing import Any, ClassVar, Literal

from pydantic import Field, ValidationError

from leyden.chat.conversation import MAX_MESSAGES, MAX_TOOLS, Conversation, request_error
from leyden.chat.grammars.structure import Structure
from leyden.chat.messages import Message
from leyden.errors import RequestError
from leyden.server.fields import Many, Part, Unsupported
from leyden.server.protocols.thinking import ThinkingFields
from leyden.server.protocols.tool_kinds import custom_grammar_warning, function_for_custom
from leyden.server.transport import Json


class _Name(Part):
    name: str


class _Grammar(Part):
    syntax: str = ""
    definition: str = ""


class _InputFormat(Part):
    grammar: _Grammar = _Grammar()


class _CustomTool(Part):
    name: str
    description: str | None = None
    format: _InputFormat = _InputFormat()

    def as_function(self) -> Json:
        grammar = self.format.grammar
        function = function_for_custom(self.name, self.description, grammar.syntax, grammar.definition)
        return {"type": "function", "function": function}


class _Allowed(Part):
    mode: Literal["auto", "required"]
    tools: Many["ToolChoice"]


class ToolChoice(Part):
    type: Literal["function", "custom", "allowed_tools"] = "function"
    function: _Name | None = None
    custom: _Name | None = None
    allowed_tools: _Allowed | None = None

    @property
    def name(self) -> str | None:
        named = self.custom if self.type == "custom" else self.function
        return named.name if named else None

    def settings(self) -> dict[str, Any]:
        if self.type != "allowed_tools" and self.name is not None:
            return {"tool_choice": "required", "allowed_tools": [self.name], "parallel_tool_calls": False}
        if self.type == "allowed_tools" and (allowed := self.allowed_tools):
            return {"tool_choice": allowed.mode, "allowed_tools": [tool.name or "" for tool in allowed.tools]}
        raise RequestError(f"tool_choice has the type {self.type}, but no field of that name.", "tool_choice")


class ConversationFields(ThinkingFields):
    unsupported: ClassVar[Unsupported] = {
        **dict.fromkeys(("functions", "documents"), ([],)),
        **dict.fromkeys(("chat_template", "audio", "web_search_options"), ()),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
    }

    messages: list[Message] = Field([], max_length=MAX_MESSAGES)
    tools: list[dict[str, Any]] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @cached_property
    def custom_tools(self) -> dict[int, _CustomTool]:
        """By their index among the tools."""
        found = {}
        for index, tool in enumerate(self.tools):
            if tool.get("type") == "custom":
                try:
                    found[index] = _CustomTool.model_validate(tool.get("custom", tool))
                except ValidationError as error:
                    raise RequestError(f"tools.{index}.custom: {request_error(error)}", "tools") from None
        return found

    def conversation(self, answer: Structure | None = None) -> Conversation:
        if self.continue_final_message and self.add_generation_prompt:
            raise RequestError("continue_final_message contradicts add_generation_prompt.", "continue_final_message")
        if self.continue_final_message:
            ending = "open"
        elif self.add_generation_prompt is False:
            ending = "closed"
        else:
            ending = "new_turn"
        tool_settings: dict[str, Any] = {"parallel_tool_calls": self.parallel_tool_calls}
        if isinstance(self.tool_choice, str):
            tool_settings["tool_choice"] = self.tool_choice
        else:
            tool_settings |= self.tool_choice.settings()
        custom = self.custom_tools
        unenforced = [custom_grammar_warning(tool.name) for tool in custom.values() if tool.format.grammar.definition]
        return Conversation.parse(
            messages=self.messages,
            tools=[custom[index].as_function() if index in custom else tool for index, tool in enumerate(self.tools)],
            answer=answer,
            ending=ending,
            chat_template_kwargs=self.template_settings(),
            warnings=[*unenforced, *self.thinking_warnings()],
            **tool_settings,
        )
