"""A request to /v1/responses, translated into a conversation. The model knows only plain functions."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator

from leyden.chat.conversation import MAX_MESSAGES, MAX_TOOLS, Conversation, flatten, media_refusal
from leyden.errors import RequestError
from leyden.server.fields import Effort, GenerationFields, Many, Part, ThinkingFields, Unsupported
from leyden.server.protocols.formats import Format, StructureFields
from leyden.server.protocols.hosted_tools import skip_hosted
from leyden.server.transport import Json

_RAW_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _InputFormat(Part):
    syntax: str = ""
    definition: str = ""


class Tool(Part):
    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: _InputFormat | None = None
    tools: Many["Tool"] = []


class _Text(Part):
    text: str = ""


class Item(Part):
    type: str = "message"
    role: str = "user"
    content: Any = None
    summary: Many[_Text] = []
    call_id: str | None = None
    name: str = ""
    namespace: str | None = None
    arguments: Any = None
    input: Any = ""
    output: Any = None


class _Choice(Part):
    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: Many["_Choice"] = []


class _Reasoning(Part):
    effort: Effort | None = None


class _TextSettings(Part):
    format: Format | None = None


@dataclass(frozen=True)
class Offered:
    """A function or a custom tool, as the client declared it."""

    tool: Tool
    namespace: str | None
    preface: str | None = None  # the namespace's description, which goes with its first tool

    def function(self, name: str) -> Json:
        notes = [self.preface, self.tool.description]
        parameters = self.tool.parameters
        if self.tool.type == "custom":
            parameters = _RAW_INPUT
            form = self.tool.format
            notes.append("Pass the raw text as `input`.")
            if form and form.definition:
                notes.append(f"It must match this {form.syntax} grammar:\n{form.definition}")
        description = "\n\n".join(filter(None, notes)) or self.tool.description
        fields = {
            "name": name,
            "description": description,
            "parameters": parameters,
            "strict": self.tool.strict or None,
        }
        return {"type": "function", "function": {key: value for key, value in fields.items() if value is not None}}


class ResponseFields(GenerationFields, ThinkingFields, StructureFields):
    unsupported: ClassVar[Unsupported] = {
        **GenerationFields.unsupported,
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "moderation"), ()),
        "background": (False,),
        "truncation": ("disabled",),
        "context_management": ([],),
        "top_logprobs": (0,),
        "n": (1,),
    }

    input: list[Item] = Field(max_length=MAX_MESSAGES)
    instructions: str | None = None
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | _Choice = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    reasoning: _Reasoning = _Reasoning()
    text: _TextSettings = _TextSettings()
    include: Many[str] = []
    include_reasoning: bool = True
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

    @cached_property
    def offered(self) -> dict[str, Offered]:
        """By the name that the model sees: its own, or `namespace.name` where that would be ambiguous."""
        found = list(self._offered_tools())
        uses = Counter(offered.tool.name for offered in found)
        by_name = {}
        for offered in found:
            name = offered.tool.name
            if offered.namespace and uses[name] > 1:
                name = f"{offered.namespace}.{name}"
            by_name[name] = offered
        return by_name

    def _offered_tools(self) -> Iterator[Offered]:
        for outer in self.tools:
            nested = outer.type == "namespace"
            for n, tool in enumerate(outer.tools if nested else [outer]):
                if tool.type not in ("function", "custom"):
                    skip_hosted(tool.type)
                elif nested:
                    yield Offered(tool, outer.name, preface=outer.description if n == 0 else None)
                else:
                    yield Offered(tool, namespace=None)

    def conversation(self) -> Conversation:
        return Conversation.parse(
            messages=self._messages(),
            tools=[offered.function(name) for name, offered in self.offered.items()],
            answer=self.structure(self.text.format, "text.format"),
            chat_template_kwargs=self.template_settings(self.reasoning.effort),
            **self._tool_settings(),
        )

    def _tool_settings(self) -> Json:
        choice = self.tool_choice
        if isinstance(choice, str):
            return {"tool_choice": choice, "parallel_tool_calls": self.parallel_tool_calls}
        if choice.type == "allowed_tools":
            names = [self._shown_name(tool) for tool in choice.tools]
            return {"tool_choice": choice.mode, "parallel_tool_calls": self.parallel_tool_calls, "allowed_tools": names}
        return {"tool_choice": "required", "parallel_tool_calls": False, "allowed_tools": [self._shown_name(choice)]}

    def _shown_name(self, named: Item | _Choice) -> str:
        qualified = f"{named.namespace}.{named.name}"
        return qualified if qualified in self.offered else named.name

    def _messages(self) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for n, item in enumerate(self.input):
            try:
                self._append(item, messages)
            except ValueError as error:
                raise RequestError(f"input.{n}: {error}.", f"input.{n}") from None
        return messages

    def _append(self, item: Item, messages: list[Json]) -> None:
        if item.type == "message" and item.role == "assistant":
            has_calls = messages and messages[-1].get("tool_calls")
            turn = _assistant_turn(messages, unless_it_has=() if has_calls else ("content",))
            turn["content"] += _text(item.content)
        elif item.type == "message":
            messages.append({"role": item.role, "content": _text(item.content)})
        elif item.type == "reasoning":
            thought = _text(item.content) or "\n".join(part.text for part in item.summary)
            _assistant_turn(messages, unless_it_has=("content", "tool_calls"))["reasoning_content"] += thought
        elif item.type in ("function_call", "custom_tool_call"):
            arguments = item.arguments if item.type == "function_call" else {"input": item.input}
            function = {"name": self._shown_name(item), "arguments": arguments}
            _assistant_turn(messages)["tool_calls"].append({"id": item.call_id, "function": function})
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)})
        elif item.type != "web_search_call":  # another provider ran it, and its findings are in the text
            raise ValueError(media_refusal(item.type) or f"items of the type {item.type[:40]!r} are not supported")


def _assistant_turn(messages: list[Json], unless_it_has: tuple[str, ...] = ()) -> Json:
    """The last message, or else a new one. The assistant's reasoning, text and calls are separate items of one turn."""
    goes_on = messages and messages[-1]["role"] == "assistant" and not any(messages[-1][key] for key in unless_it_has)
    if not goes_on:
        messages.append({"role": "assistant", "reasoning_content": "", "content": "", "tool_calls": []})
    return messages[-1]


def _text(content: object) -> str:
    if not isinstance(text := flatten(content), str):
        raise ValueError("content must be a text or a list of parts")
    return text
