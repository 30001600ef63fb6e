"""A conversation in the form of /v1/chat/completions, which /tokenize takes too."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from leyden.chat.conversation import MAX_MESSAGES, MAX_TOOLS, Conversation, Message
from leyden.chat.grammars.structure import Structure
from leyden.errors import RequestError
from leyden.server.fields import Effort, Many, Part, ThinkingFields, Unsupported


class _Name(Part):
    name: str


class _Allowed(Part):
    mode: Literal["auto", "required"]
    tools: Many["ToolChoice"]


class ToolChoice(Part):
    type: Literal["function", "allowed_tools"] = "function"
    function: _Name | None = None
    allowed_tools: _Allowed | None = None

    def settings(self) -> dict[str, Any]:
        if self.type == "function" and self.function:
            return {"tool_choice": "required", "allowed_tools": [self.function.name], "parallel_tool_calls": False}
        if self.type == "allowed_tools" and (allowed := self.allowed_tools):
            names = [tool.function.name if tool.function else "" for tool in allowed.tools]
            return {"tool_choice": allowed.mode, "allowed_tools": names}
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
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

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
        return Conversation.parse(
            messages=self.messages,
            tools=self.tools,
            answer=answer,
            ending=ending,
            chat_template_kwargs=self.template_settings(self.reasoning_effort),
            **tool_settings,
        )
