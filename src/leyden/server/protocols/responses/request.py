"""A request to /v1/responses, translated into a conversation."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field, ValidationError, field_validator

from leyden.chat.conversation import MAX_MESSAGES, MAX_TOOLS, Conversation, request_error
from leyden.errors import RequestError
from leyden.server.fields import GenerationFields, Many, Part, ReplyLimit, Settings, Unsupported
from leyden.server.protocols.formats import Format, StructureFields
from leyden.server.protocols.responses.items import Item, Transcript
from leyden.server.protocols.responses.tools import Tool, Toolbox
from leyden.server.protocols.thinking import ThinkingFields
from leyden.server.transport import Json


class _Choice(Part):
    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: Many["_Choice"] = []


class _TextSettings(Settings):
    format: Format | None = None


class ResponseFields(GenerationFields, ThinkingFields, StructureFields):
    unsupported: ClassVar[Unsupported] = {
        **GenerationFields.unsupported,
        **dict.fromkeys(("conversation", "prompt", "moderation"), ()),
        "background": (False,),
        "context_management": ([],),
        "top_logprobs": (0,),
        "n": (1,),
    }

    input: list[Item] = Field([], max_length=MAX_MESSAGES)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"  # with either, a prompt that does not fit is an error
    continue_final_message: bool = False
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | _Choice = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: ReplyLimit | None = None
    text: _TextSettings = _TextSettings()
    include: Many[str] = []
    metadata: dict[str, Any] = {}

    @field_validator("input", mode="before", json_schema_input_type=str | list[Item])
    @classmethod
    def _text_or_items(cls, given: object) -> object:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @field_validator("include")
    @classmethod
    def _no_logprobs(cls, include: list[str]) -> list[str]:
        if "message.output_text.logprobs" in include:
            raise ValueError("message.output_text.logprobs is not supported; /v1/chat/completions has logprobs")
        return include

    def toolbox(self, items: Sequence[tuple[str, Item]]) -> Toolbox:
        tools = list(self.tools)
        for place, item in items:
            try:
                tools += item.added_tools()
            except ValidationError as error:
                raise RequestError(f"{place}.tools: {request_error(error)}", place) from None
        return Toolbox(tools)

    def conversation(self, items: Sequence[tuple[str, Item]], toolbox: Toolbox, warnings: list[str]) -> Conversation:
        transcript = Transcript(toolbox)
        for place, item in items:
            transcript.add(item, place)
        messages = transcript.messages
        if self.instructions:
            messages = [{"role": "system", "content": self.instructions}, *messages]
        if not messages:
            raise RequestError("input holds no message, or only items that are not stored here.", "input")
        is_open = self.continue_final_message or (bool(items) and items[-1][1].is_unfinished)
        return Conversation.parse(
            messages=messages,
            tools=toolbox.functions(),
            answer=self.structure({"text.format": self.text.format}),
            ending="open" if is_open else "new_turn",
            chat_template_kwargs=self.template_settings(),
            warnings=[*warnings, *toolbox.warnings, *self.thinking_warnings()],
            **self._tool_settings(toolbox),
        )

    def _tool_settings(self, toolbox: Toolbox) -> Json:
        choice = self.tool_choice
        if isinstance(choice, str):
            return {"tool_choice": choice, "parallel_tool_calls": self.parallel_tool_calls}
        if choice.type == "allowed_tools":
            names = [toolbox.shown_name(tool.name, tool.namespace) for tool in choice.tools]
            return {"tool_choice": choice.mode, "parallel_tool_calls": self.parallel_tool_calls, "allowed_tools": names}
        name = toolbox.shown_name(choice.name, choice.namespace)
        return {"tool_choice": "required", "parallel_tool_calls": False, "allowed_tools": [name]}
