"""A request to Anthropic's /v1/messages, translated into a conversation."""

from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field, field_validator

from leyden.chat.content import Content, read_content
from leyden.chat.conversation import MAX_MESSAGES, MAX_TOOLS, Conversation
from leyden.errors import RequestError
from leyden.server.fields import GenerationFields, Many, Part, Settings, Stops, Unsupported
from leyden.server.protocols.formats import Format, StructureFields
from leyden.server.protocols.thinking import ThinkingFields, unpacked
from leyden.server.protocols.tool_kinds import hosted_warning
from leyden.server.transport import Json


def _content_at(place: str, given: object) -> Content:
    try:
        return read_content(given).at(place)
    except ValueError as error:
        raise RequestError(f"{place}: {error}.", place) from None


class Block(Part):
    model_config = ConfigDict(extra="allow")

    type: str
    text: str = ""
    thinking: str = ""
    signature: str = ""
    id: str | None = None
    name: str = ""
    input: Any = None
    tool_use_id: str | None = None
    content: Any = None
    is_error: bool = False

    def shown(self, place: str) -> Content:
        if self.type == "text":
            return read_content(self.text)
        if self.type == "thinking":
            return Content(thinking=self.thinking or unpacked(self.signature) or "")
        return _content_at(place, self.model_dump(exclude_unset=True))

    def call(self) -> Json:
        return {"id": self.id, "function": {"name": self.name, "arguments": self.input}}

    def result(self, place: str) -> Json:
        content = _content_at(place, self.content or None)
        if self.is_error:
            content.text = f"Error: {content.text}"
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


class Turn(Part):
    role: Literal["user", "assistant", "system", "developer"]
    content: Many[Block] = []

    @field_validator("content", mode="before", json_schema_input_type=str | list[Block])
    @classmethod
    def _text_or_blocks(cls, content: object) -> object:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def messages(self, place: str) -> list[Json]:
        """A user's turn holds the tools' results too, which come first."""
        calls, results, others = [], [], []
        for number, block in enumerate(self.content):
            if block.type == "tool_use" and self.role == "assistant":
                calls.append(block.call())
            elif block.type == "tool_result" and self.role == "user":
                results.append(block.result(f"{place}.content.{number}.content"))
            else:
                others.append(block.shown(place))
        content = Content.joined(others)
        message = {"role": self.role, "content": content, "tool_calls": calls}
        return results if results and not content.text else [*results, message]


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


class _Output(Settings):
    effort: str | None = None
    format: Format | None = None


class MessageFields(GenerationFields, ThinkingFields, StructureFields):
    unsupported: ClassVar[Unsupported] = {
        **GenerationFields.unsupported,
        "mcp_servers": ([],),
        "container": (),
        "n": (1,),
    }

    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: str | Many[dict[str, Any]] = ""
    max_tokens: int | None = None
    stop_sequences: Stops = []
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: _Choice = _Choice()
    output_config: _Output = _Output()
    output_format: Format | None = None  # the earlier spelling

    @property
    def stops(self) -> list[str]:
        return self.stop_sequences or self.stop

    @property
    def effort(self) -> str | None:
        return self.output_config.effort or super().effort

    def conversation(self) -> Conversation:
        system = _content_at("system", self.system)
        messages: list[Json] = [{"role": "system", "content": system}] if system.text else []
        for n, turn in enumerate(self.messages):
            messages += turn.messages(f"messages.{n}")
        hosted = [hosted_warning(tool.type) for tool in self.tools if tool.type != "custom"]
        choice = self.tool_choice
        prefilled = messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]
        return Conversation.parse(
            messages=messages,
            tools=[tool.function() for tool in self.tools if tool.type == "custom"],
            tool_choice=choice.type if choice.type in ("auto", "none") else "required",
            allowed_tools=[choice.name] if choice.type == "tool" else None,
            parallel_tool_calls=not (choice.disable_parallel_tool_use or choice.type == "tool"),
            answer=self.structure({"output_config.format": self.output_config.format or self.output_format}),
            ending="open" if prefilled else "new_turn",
            chat_template_kwargs=self.template_settings(),
            warnings=[*hosted, *self.thinking_warnings()],
        )
