"""The items of a request to /v1/responses, as messages."""

from typing import Any

from pydantic import ConfigDict

from leyden.chat.content import FOREIGN_THINKING, Content, Omission, left_out, read_content
from leyden.chat.messages import CUSTOM_INPUT
from leyden.errors import RequestError
from leyden.server.fields import Many, Part
from leyden.server.protocols.responses.tools import Tool, Toolbox
from leyden.server.protocols.thinking import unpacked
from leyden.server.transport import Json

_USERS_PARTS = ("input_text", "input_image", "input_file", "input_audio")  # some clients send one as an item
_WITH_TOOLS = ("additional_tools", "tool_search_output")


class Item(Part):
    model_config = ConfigDict(extra="allow")

    type: str = "message"
    id: str | None = None
    status: str | None = None
    role: str = "user"
    content: Any = None
    summary: Any = None
    encrypted_content: Any = None
    call_id: str | None = None
    name: str = ""
    namespace: str | None = None
    arguments: Any = None
    input: Any = ""
    output: Any = None
    tools: Many[Any] = []

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or self.model_fields_set == {"id"}

    @property
    def is_empty_thinking(self) -> bool:
        return self.type == "reasoning" and not (self.content or self.summary or self.encrypted_content)

    @property
    def is_unfinished(self) -> bool:
        """As the last item, it is to be continued."""
        is_cut_answer = self.role == "assistant" and self.status in ("incomplete", "in_progress")
        return self.type == "reasoning" or (self.type == "message" and is_cut_answer)

    def added_tools(self) -> list[Tool]:
        return [Tool.model_validate(tool) for tool in self.tools] if self.type in _WITH_TOOLS else []


class Transcript:
    """The assistant's thinking, text and calls are separate items of one turn."""

    def __init__(self, toolbox: Toolbox) -> None:
        self.messages: list[Json] = []
        self._toolbox = toolbox
        self._after_a_cut = False

    def add(self, item: Item, place: str) -> None:
        try:
            self._add(item, place)
        except ValueError as error:
            raise RequestError(f"{place}: {error}.", place) from None
        self._after_a_cut = item.is_unfinished and item.type == "message"

    def _add(self, item: Item, place: str) -> None:
        kind = item.type
        if kind == "message" and item.role == "assistant":
            goes_on = self._after_a_cut or (self.messages and self.messages[-1].get("tool_calls"))
            self._say(self._assistant_turn(unless_it_has_text=not goes_on), read_content(item.content).at(place))
        elif kind == "message":
            self.messages.append({"role": item.role, "content": read_content(item.content).at(place)})
        elif kind in _USERS_PARTS:
            self.messages.append({"role": "user", "content": read_content(_as_part(item)).at(place)})
        elif kind == "reasoning":
            turn = self._assistant_turn(unless_it_has_text=True, unless_it_has_calls=True)
            self._say(turn, _thought(item).at(place))
        elif kind.endswith("_output"):
            content = read_content(_result(item)).at(place)
            self.messages.append({"role": "tool", "tool_call_id": item.call_id or item.id, "content": content})
        elif kind in ("function_call", "custom_tool_call") or (kind.endswith("_call") and item.call_id):
            function = {"name": self._toolbox.shown_name(item.name, item.namespace) or kind.removesuffix("_call")}
            call = {"id": item.call_id, "function": function | {"arguments": _arguments(item)}}
            self._assistant_turn()["tool_calls"].append(call)
        elif kind.endswith("_call"):  # its vendor ran it, and the findings are in the text that follows
            note = Content(omissions=[Omission(f"the {kind[:40]!r}, which its vendor ran, is left out")])
            self._say(self._assistant_turn(), note.at(place))
            if item.output:
                self._say(self._assistant_turn(), read_content(item.output).at(place))
        elif kind != "additional_tools":
            content = read_content(_as_part(item)) if item.content else left_out(kind)
            self.messages.append({"role": "system", "content": content.at(place)})

    def _assistant_turn(self, unless_it_has_text: bool = False, unless_it_has_calls: bool = False) -> Json:
        """The last message, or else a new one."""
        last = self.messages[-1] if self.messages else {}
        is_over = last.get("role") != "assistant" or (
            (unless_it_has_text and last["content"].text) or (unless_it_has_calls and last["tool_calls"])
        )
        if is_over:
            self.messages.append({"role": "assistant", "content": Content(), "tool_calls": []})
        return self.messages[-1]

    @staticmethod
    def _say(turn: Json, more: Content) -> None:
        turn["content"] = Content.joined([turn["content"], more], separator="")


def _as_part(item: Item) -> Json:
    return item.model_dump(exclude_unset=True)


def _thought(item: Item) -> Content:
    written = read_content(item.content or None)
    thinking = written.thinking + written.text or unpacked(item.encrypted_content)
    thinking = thinking or read_content(item.summary or None).text
    is_foreign = not thinking and item.encrypted_content and unpacked(item.encrypted_content) is None
    return Content(thinking=thinking, omissions=[FOREIGN_THINKING] if is_foreign else [])


def _arguments(call: Item) -> Any:
    if call.type == "custom_tool_call":
        return {CUSTOM_INPUT: call.input}
    others = call.model_extra or {}
    return call.arguments or others.get("action") or others.get("operation")


def _result(output: Item) -> Any:
    if output.type == "tool_search_output":
        return [{"type": "tool_reference", "name": tool.name} for tool in output.added_tools()]
    return output.output
