"""Reads calls of the form

    <tool_call>\\n<function=NAME>\\n<parameter=KEY>\\nVALUE\\n</parameter>\\n</function>\\n</tool_call>

A tag counts only in its place in that form, so a value may hold any of them. A block that names a declared tool is a
call without <tool_call> around it too.
"""

import json
import re
from dataclasses import dataclass

from leyden.chat.parsing.arguments import allowed_types, is_string, typed
from leyden.chat.parsing.calls import CALL, CALL_END, CallReader, beginnings

_KEY = r"[^>\n]+"
_GAP = r"\s*"
_NAME = ("<function=", _KEY, ">", _GAP)
# What may follow the name or a value: the next parameter, or the end of the call.
_NEXT = ("<parameter=", _KEY, ">")
_LAST = ("</function>", _GAP, "</tool_call>", _GAP)
_FOLLOWS = rf"(?=<parameter={_KEY}>|</function>\s*</tool_call>)"
_FOLLOWS_UNWRAPPED = rf"(?=<parameter={_KEY}>|</function>)"
_OPENING = re.compile(rf"(?P<wrapper><tool_call>\s*)?<function=(?P<name>{_KEY})>\s*{_FOLLOWS_UNWRAPPED}")
_PARAMETER = re.compile(rf"<parameter=({_KEY})>")
_CLOSING = re.compile(r"</function>\s*(?P<wrapper></tool_call>)?")
# A value that starts on a line of its own is framed, and must end at a line's edge.
_VALUE_ENDS = {
    (framed, wrapped): re.compile(rf"{end}\s*{follows}")
    for framed, end in ((True, r"(?:\n</parameter>|</parameter>\n)"), (False, r"\n?</parameter>"))
    for wrapped, follows in ((True, _FOLLOWS), (False, _FOLLOWS_UNWRAPPED))
}
_END_SO_FAR = beginnings(*((r"\n?", "</parameter>", _GAP, *rest) for rest in (_NEXT, _LAST)), (r"\n?", *_LAST))
# A model that ends its turn may have left out one closing tag.
_FINAL_END = re.compile(
    r"\n?(?:</parameter>\s*(?=</function>\s*(?:</tool_call>\s*)?\Z)|(?=</function>\s*</tool_call>\s*\Z))"
)


@dataclass
class _Value:
    types: set[str]
    framed: bool | None = None  # it starts on a line of its own; None until its first character
    unsent: str = ""
    started: bool = False  # past its framing newline


class XmlReader(CallReader):
    _OPENING_SO_FAR = beginnings(*((*start, *_NAME, *rest) for start in ((CALL, _GAP), ()) for rest in (_NEXT, _LAST)))
    _value: _Value | None = None
    _wrapped = True  # the open call began with <tool_call>

    def _opening(self) -> re.Match[str] | None:
        openings = _OPENING.finditer(self._held)
        return next((found for found in openings if found["wrapper"] or self._declared(found["name"])), None)

    def _open(self, opening: re.Match[str]) -> None:
        self._wrapped = bool(opening["wrapper"])
        self._send_name(opening["name"])

    def _in_call(self, ended: str | None) -> bool:
        assert self._call.start
        if self._value:
            return self._in_value(self._value, ended)
        if parameter := _PARAMETER.match(self._held):
            key = parameter[1].strip()
            self._value = _Value(allowed_types(self._tools.get(self._call.start.name), key))
            self._take(parameter.end())
            self._send_key(key)
            return True
        closing = _CLOSING.match(self._held)
        assert closing  # nothing else follows a name or a value
        wrapper_may_follow = not closing["wrapper"] and CALL_END.startswith(self._held[closing.end() :])
        if wrapper_may_follow and ended != "stop":
            return False
        self._take(closing.end())
        self._end()
        return True

    def _in_value(self, value: _Value, ended: str | None) -> bool:
        held = self._held
        if value.framed is None and held:
            value.framed = held[0] == "\n"
        end = _VALUE_ENDS[bool(value.framed), self._wrapped].search(held)
        if not end and ended == "stop":
            end = _FINAL_END.search(held)
        found = end or _END_SO_FAR.search(held)
        assert found
        text = self._take(found.start())
        if text and not value.started:
            text = text.removeprefix("\n")
            value.started = True
        value.unsent += text

        if self._call.in_string or is_string(value.unsent, value.types):
            self._send_string(value.unsent, bool(end))
            value.unsent = ""
        elif end:
            self._send(json.dumps(typed(value.unsent, value.types), ensure_ascii=False), value.unsent)
        if end:
            self._take(len(end[0]))
            self._value = None
        return bool(end)
