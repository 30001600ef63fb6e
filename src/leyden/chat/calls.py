"""Finds the tool calls in an answer as it is written. A call is

    <tool_call>\\n<function=NAME>\\n<parameter=KEY>\\nVALUE\\n</parameter>\\n</function>\\n</tool_call>

and a tag counts only in its place in that form, so a value may hold any of them.
"""

import json
import re
import uuid
from dataclasses import dataclass, field
from typing import Any

from leyden.chat.arguments import allowed_types, is_string, typed
from leyden.chat.events import Arguments, CallEnd, CallStart, Event, Text

CALL = "<tool_call>"
_KEY, _GAP = r"[^>\n]+", r"\s*"


def _unfinished(*forms: tuple[str, ...]) -> re.Pattern[str]:
    """Finds an end of a text with which one of these forms could begin. A part is a tag's text, or a pattern."""

    def start(form: tuple[str, ...]) -> str:
        atoms = [atom for part in form for atom in (part if part[0] in "<>" else [part])]
        return "".join(rf"(?:{atom}|\Z)" for atom in atoms)

    return re.compile(rf"(?:{'|'.join(map(start, forms))})\Z")


_NAME, _NEXT, _LAST = (
    (CALL, _GAP, "<function=", _KEY, ">", _GAP),
    ("<parameter=", _KEY, ">"),
    ("</function>", _GAP, "</tool_call>", _GAP),
)
_FOLLOWS = rf"(?=<parameter={_KEY}>|</function>\s*</tool_call>)"
_OPENING = re.compile(rf"<tool_call>\s*<function=({_KEY})>\s*{_FOLLOWS}")
_OPENING_SO_FAR = _unfinished(_NAME + _NEXT, _NAME + _LAST)
_PARAMETER = re.compile(rf"<parameter=({_KEY})>")
_CLOSING = re.compile(r"</function>\s*(?:</tool_call>)?")
# A value that starts on a line of its own must end at a line's edge.
_FRAMED_END = re.compile(rf"(?:\n</parameter>|</parameter>\n)\s*{_FOLLOWS}")
_INLINE_END = re.compile(rf"\n?</parameter>\s*{_FOLLOWS}")
_END_SO_FAR = _unfinished(*((r"\n?", "</parameter>", _GAP, *rest) for rest in (_NEXT, _LAST)), (r"\n?", *_LAST))
# A model that ends its turn may have left out one closing tag.
_FINAL_OPENING = re.compile(rf"<tool_call>\s*<function=({_KEY})>\s*(?=</function>\s*\Z)")
_FINAL_END = re.compile(
    r"\n?(?:</parameter>\s*(?=</function>\s*(?:</tool_call>\s*)?\Z)|(?=</function>\s*</tool_call>\s*\Z))"
)


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


@dataclass
class _Value:
    key: str
    types: set[str]
    framed: bool | None = None
    unsent: str = ""
    started: bool = False  # past its framing newline
    streaming: bool = False  # known to be a string, whose opening quote is out


@dataclass
class _Call:
    start: CallStart
    written: list[str]
    arguments: list[str] = field(default_factory=list)
    value: _Value | None = None


class CallReader:
    """The text loses the whitespace around calls. With `leading_only`, nothing is a call once there is text."""

    def __init__(self, tools: dict[str, Any], leading_only: bool = False) -> None:
        self._tools, self._leading_only = tools, leading_only
        self._held = ""
        self._call: _Call | None = None
        self._after_call = False
        self._events: list[Event] = []

    def feed(self, text: str, ended: str | None = None) -> list[Event]:
        """`ended` comes with the last text. A call that "length" cuts off never ends, and is not text either."""
        self._held += text
        while self._in_call(self._call, ended) if self._call else self._in_text(ended):
            pass
        if self._call and ended == "stop":  # malformed, so the model meant it as it stands
            self._events.append(Text("".join(self._call.written) + self._held))
        events, self._events = self._events, []
        return events

    def _in_text(self, ended: str | None) -> bool:
        """Takes what is certain from the held text. Returns whether to look again."""
        if self._after_call:
            self._held = self._held.lstrip()
            self._after_call = not self._held
        held = self._held
        if not self._tools:
            self._say(len(held))
            return False
        opening = _OPENING.search(held) or (_FINAL_OPENING.search(held) if ended == "stop" else None)
        found = opening or _OPENING_SO_FAR.search(held)
        assert found  # at the very end, if nowhere else
        if ended and not opening and not (ended == "length" and found[0].startswith(CALL)):
            before = len(held)
        else:
            before = len(held[: found.start()].rstrip())
        if before and self._leading_only:
            self._tools = {}
        elif before:
            self._say(before)
        elif opening:
            start = CallStart(f"call_{uuid.uuid4().hex[:24]}", opening[1].strip())
            self._call, self._held = _Call(start, [held[: opening.end()]]), held[opening.end() :]
            self._events.append(start)
        return bool(before or opening)

    def _say(self, count: int) -> None:
        if count:
            self._events.append(Text(self._held[:count]))
            self._held = self._held[count:]

    def _in_call(self, call: _Call, ended: str | None) -> bool:
        if call.value:
            return self._in_value(call, call.value, ended)
        if parameter := _PARAMETER.match(self._held):
            key = parameter[1].strip()
            call.value = _Value(key, allowed_types(self._tools.get(call.start.name), key))
            self._take(call, parameter.end())
            self._send(call, Arguments(f'{", " if call.arguments else "{"}"{_escaped(key)}": ', key))
            return True
        closing = _CLOSING.match(self._held)
        assert closing  # nothing else follows a name or a value
        self._send(call, Arguments("}" if call.arguments else "{}"))
        self._events.append(CallEnd(call.start.id, call.start.name, "".join(call.arguments)))
        self._call, self._held, self._after_call = None, self._held[closing.end() :], True
        return True

    def _in_value(self, call: _Call, value: _Value, ended: str | None) -> bool:
        held = self._held
        if value.framed is None and held:
            value.framed = held[0] == "\n"
        end = (_FRAMED_END if value.framed else _INLINE_END).search(held)
        end = end or (_FINAL_END.search(held) if ended == "stop" else None)
        found = end or _END_SO_FAR.search(held)
        assert found
        text = self._take(call, found.start())
        if text and not value.started:
            text, value.started = text.removeprefix("\n"), True
        value.unsent += text

        if value.streaming or is_string(value.unsent, value.types):
            piece = '"' * (not value.streaming) + _escaped(value.unsent) + '"' * bool(end)
            self._send(call, Arguments(piece, value.key, value.unsent))
            value.unsent, value.streaming = "", True
        elif end:
            whole = json.dumps(typed(value.unsent, value.types), ensure_ascii=False)
            self._send(call, Arguments(whole, value.key, value.unsent))
        if end:
            self._take(call, len(end[0]))
            call.value = None
        return bool(end)

    def _take(self, call: _Call, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        call.written.append(taken)
        return taken

    def _send(self, call: _Call, piece: Arguments) -> None:
        if piece.json:
            call.arguments.append(piece.json)
            self._events.append(piece)
