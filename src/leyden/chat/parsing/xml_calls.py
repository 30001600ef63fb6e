"""Reads calls of the form

    <tool_call>\\n<function=NAME>\\n<parameter=KEY>\\nVALUE\\n</parameter>\\n</function>\\n</tool_call>

A tag counts only in its place in that form, so a value may hold any of them.
"""

import json
import re
from dataclasses import dataclass

from leyden.chat.parsing.arguments import allowed_types, is_string, typed
from leyden.chat.parsing.calls import CALL, CallReader, beginnings

_KEY = r"[^>\n]+"
_GAP = r"\s*"
_NAME = (CALL, _GAP, "<function=", _KEY, ">", _GAP)
# What may follow the name or a value: the next parameter, or the end of the call.
_NEXT = ("<parameter=", _KEY, ">")
_LAST = ("</function>", _GAP, "</tool_call>", _GAP)
_FOLLOWS = rf"(?=<parameter={_KEY}>|</function>\s*</tool_call>)"
_OPENING = re.compile(rf"<tool_call>\s*<function=({_KEY})>\s*{_FOLLOWS}")
_PARAMETER = re.compile(rf"<parameter=({_KEY})>")
_CLOSING = re.compile(r"</function>\s*(?:</tool_call>)?")
# A value that starts on a line of its own must end at a line's edge.
_FRAMED_END = re.compile(rf"(?:\n</parameter>|</parameter>\n)\s*{_FOLLOWS}")
_INLINE_END = re.compile(rf"\n?</parameter>\s*{_FOLLOWS}")
_END_SO_FAR = beginnings(*((r"\n?", "</parameter>", _GAP, *rest) for rest in (_NEXT, _LAST)), (r"\n?", *_LAST))
# A model that ends its turn may have left out one closing tag.
_FINAL_OPENING = re.compile(rf"<tool_call>\s*<function=({_KEY})>\s*(?=</function>\s*\Z)")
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
    _OPENING_SO_FAR = beginnings(_NAME + _NEXT, _NAME + _LAST)
    _value: _Value | None = None

    def _opening(self, ended: str | None) -> re.Match[str] | None:
        opening = _OPENING.search(self._held)
        if not opening and ended == "stop":
            return _FINAL_OPENING.search(self._held)
        return opening

    def _open(self, opening: re.Match[str]) -> None:
        self._send_name(opening[1].strip())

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
        self._take(closing.end())
        self._end()
        return True

    def _in_value(self, value: _Value, ended: str | None) -> bool:
        held = self._held
        if value.framed is None and held:
            value.framed = held[0] == "\n"
        end = _FRAMED_END.search(held) if value.framed else _INLINE_END.search(held)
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
