"""A request to Anthropic's /v1/messages, translated into a conversation."""

import base64
from contextlib import suppress
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, Field, field_validator

from leyden.chat.conversation import MAX_MESSAGES, MAX_TOOLS, Conversation, flatten, media_refusal
from leyden.errors import RequestError
from leyden.server.fields import Effort, GenerationFields, Many, Part, Stops, ThinkingFields, Unsupported
from leyden.server.protocols.formats import Format, StructureFields
from leyden.server.protocols.hosted_tools import skip_hosted
from leyden.server.transport import Json

_SIGNED = "leyden:"
_BLOCK_TYPES = {
    "system": ("text",),
    "user": ("text", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}


def signature(hidden_thinking: str) -> str:
    """Clients want one, and send it back. It proves nothing, but carries thinking that is not displayed."""
    return _SIGNED + base64.b64encode(hidden_thinking.encode()).decode()


class Block(Part):
    type: str
    text: str = ""
    thinking: str = ""
    signature: str = ""
    id: str | None = None
    name: str = ""
    input: Any = None
    tool_use_id: str | None = None
    content: str = ""
    is_error: bool = False

    _flatten = field_validator("content", mode="before")(flatten)

    def thought(self) -> str:
        if not self.thinking and self.signature.startswith(_SIGNED):
            with suppress(ValueError):
                return base64.b64decode(self.signature.removeprefix(_SIGNED)).decode()
        return self.thinking

    def call(self) -> Json:
        return {"id": self.id, "function": {"name": self.name, "arguments": self.input}}

    def result(self) -> Json:
        content = f"Error: {self.content}" if self.is_error else self.content
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


class Turn(Part):
    role: Literal["user", "assistant", "system"]
    content: Many[Block]

    @field_validator("content", mode="before", json_schema_input_type=str | list[Block])
    @classmethod
    def _text_or_blocks(cls, content: object) -> object:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def messages(self, at: str) -> list[Json]:
        """A user's turn holds the tools' results too, which come first."""
        blocks: dict[str, list[Block]] = {kind: [] for kind in _BLOCK_TYPES[self.role]}
        for block in self.content:
            if block.type not in blocks:
                other = f"blocks of the type {block.type[:40]!r} are not supported in this turn"
                raise RequestError(f"{at}: {media_refusal(block.type) or other}.", at)
            blocks[block.type].append(block)
        message: Json = {"role": self.role, "content": "\n".join(block.text for block in blocks["text"] if block.text)}
        if self.role == "assistant":
            message["reasoning_content"] = "".join(block.thought() for block in blocks["thinking"])
            message["tool_calls"] = [block.call() for block in blocks["tool_use"]]
        results = [block.result() for block in blocks.get("tool_result", ())]
        return results if results and not message["content"] else [*results, message]


class Tool(Part):
    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool = False

    def function(self) -> Json:
        fields = {"name": self.name, "description": self.description, "parameters": self.input_schema}
        function: Json = {key: value for key, value in fields.items() if value is not None}
        if self.strict:
            function["strict"] = True
        return {"type": "function", "function": function}


class _Choice(Part):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Part):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    display: str = "summarized"


class _Output(Part):
    effort: Effort | None = None
    format: Format | None = None


class MessageFields(GenerationFields, ThinkingFields, StructureFields):
    unsupported: ClassVar[Unsupported] = {
        **GenerationFields.unsupported,
        "mcp_servers": ([],),
        "container": (),
        "n": (1,),
    }

    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: str = ""
    max_tokens: int | None = None
    stop: Stops = Field([], validation_alias=AliasChoices("stop_sequences", "stop"))
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: _Choice = _Choice()
    thinking: _Thinking | None = None
    output_config: _Output = _Output()
    output_format: Format | None = None  # the earlier spelling

    _flatten = field_validator("system", mode="before")(flatten)

    def thinking_budget(self) -> int | None:
        given = self.thinking.budget_tokens if self.thinking else None
        return self.budget(self.output_config.effort) if given is None else given

    def conversation(self) -> Conversation:
        messages: list[Json] = [{"role": "system", "content": self.system}] if self.system else []
        for n, turn in enumerate(self.messages):
            messages += turn.messages(f"messages.{n}")
        for tool in self.tools:
            if tool.type != "custom":
                skip_hosted(tool.type)
        choice = self.tool_choice
        thinking_enabled = self.thinking.type != "disabled" if self.thinking else None
        prefilled = messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]
        return Conversation.parse(
            messages=messages,
            tools=[tool.function() for tool in self.tools if tool.type == "custom"],
            tool_choice=choice.type if choice.type in ("auto", "none") else "required",
            allowed_tools=[choice.name] if choice.type == "tool" else None,
            parallel_tool_calls=not (choice.disable_parallel_tool_use or choice.type == "tool"),
            answer=self.structure(self.output_config.format or self.output_format, "output_config.format"),
            ending="open" if prefilled else "new_turn",
            chat_template_kwargs=self.template_settings(self.output_config.effort, thinking_enabled),
        )
