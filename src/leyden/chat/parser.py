"""The one incremental parser of a reply: reasoning, then content and calls.

Its result does not depend on how the text is split. A call is written

    <tool_call>\\n<function=NAME>\\n<parameter=KEY>\\nVALUE\\n</parameter>\\n</function>\\n</tool_call>

and a tag counts only in its place in that form, so a value may hold any of them.
"""

import re
import uuid
from dataclasses import dataclass, field
from typing import Any

from leyden.chat.arguments import typed
from leyden.chat.conversation import Function, ToolCall
from leyden.chat.stops import StopStrings, unfinished

_THINK_END, _CALL, _FUNCTION, _CALL_END = "</think>", "<tool_call>", "<function=", "</tool_call>"
_NAME = re.compile(r"<function=([^>\n]+)>\s*")
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?")
_VALUE_END = re.compile(r"\n?</parameter>\s*(?=<parameter=[^>\n]+>|</function>\s*</tool_call>)")
_END = re.compile(r"</function>\s*</tool_call>")


@dataclass
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


def _read_call(text: str, start: int, tools: dict[str, Any]) -> tuple[ToolCall, int] | None:
    """The call whose function tag is at `start`, and where it ends, if it is whole."""
    if not (name := _NAME.match(text, start)):
        return None
    arguments, at = {}, name.end()
    while parameter := _PARAMETER.match(text, at):
        if not (value_end := _VALUE_END.search(text, parameter.end())):
            return None
        arguments[parameter[1]] = typed(text[parameter.end() : value_end.start()], tools.get(name[1]), parameter[1])
        at = value_end.end()
    if not (end := _END.match(text, at)):
        return None
    function = Function.model_construct(name=name[1], arguments=arguments)
    return ToolCall(id=f"call_{uuid.uuid4().hex[:24]}", function=function), end.end()


class Parser:
    """Reasoning is kept to the byte, so that sent back it renders as it was written, and stays cached.

    Content loses the newlines after the thinking, and the whitespace around calls.
    """

    def __init__(self, thinking: bool, tools: dict[str, Any], stops: StopStrings) -> None:
        self._thinking, self._tools, self._stops = thinking, tools, stops
        self._held = ""
        self._skip = "\n" if thinking else ""  # characters to drop before the next content
        self._tried = 0  # how much of a held call has been seen not to end it

    def feed(self, text: str, ended: str | None = None) -> Parsed:
        """`ended` comes with the last text. A call that "length" cuts off is dropped, never repaired."""
        parsed = Parsed()
        if self._thinking:
            held = self._held + text
            parsed.reasoning, closed, text = held.partition(_THINK_END)
            waiting = 0 if closed or ended else unfinished(held, _THINK_END)
            if waiting:
                parsed.reasoning = held[:-waiting]
            self._thinking, self._held = not closed, held[len(held) - waiting :]
        if not self._thinking:
            self._held += self._stops.feed(text, final=ended is not None)
            while self._advance(parsed, "length" if self._stops.stopped else ended):
                pass
        return parsed

    def _advance(self, parsed: Parsed, ended: str | None) -> bool:
        """Takes what is certain from the held text. Returns whether to look again."""
        text = self._held = self._held.lstrip(self._skip)
        if not text:
            return False
        self._skip = ""
        at = text.find(_CALL) if self._tools else -1
        if at < 0:
            undecided = self._tools and not ended
            self._emit(parsed, len(text[: len(text) - unfinished(text, _CALL)].rstrip()) if undecided else len(text))
            return False
        rest = text[at + len(_CALL) :].lstrip()
        if not _FUNCTION.startswith(rest[: len(_FUNCTION)]):  # only a mention
            self._emit(parsed, at + len(_CALL))
            return True
        if before := len(text[:at].rstrip()):
            self._emit(parsed, before)
            return True

        closed = _CALL_END in text[max(0, self._tried - len(_CALL_END)) :]
        self._tried = len(text)
        if closed and (found := _read_call(text, len(text) - len(rest), self._tools)):
            parsed.calls.append(found[0])
            self._held, self._skip, self._tried = text[found[1] :], " \t\r\n", 0
            return True
        if ended == "stop":  # malformed, so the model meant it as it stands
            self._emit(parsed, at + len(_CALL))
            return True
        return False

    def _emit(self, parsed: Parsed, count: int) -> None:
        parsed.content += self._held[:count]
        self._held, self._tried = self._held[count:], 0
