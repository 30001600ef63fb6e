"""Finds the tool calls in an answer as it is written. How a call begins and goes on is left to each form's reader."""

import json
import re
import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from leyden.chat.parsing.events import Arguments, CallEnd, CallStart, Event, Text

CALL, CALL_END = "<tool_call>", "</tool_call>"


def beginnings(*forms: tuple[str, ...]) -> re.Pattern[str]:
    """Finds an end of a text with which one of these forms could begin. A part is a tag's text, or a pattern."""
    return re.compile(rf"(?:{'|'.join(map(_any_beginning, forms))})\Z")


def _any_beginning(form: tuple[str, ...]) -> str:
    """A pattern for the form in which the text may end at any point, even inside a tag."""
    atoms: list[str] = []
    for part in form:
        is_tag = part[0] in "<>"
        atoms += list(part) if is_tag else [part]
    return "".join(rf"(?:{atom}|\Z)" for atom in atoms)


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


@dataclass
class Call:
    written: list[str] = field(default_factory=list)  # as the model wrote it; empty outside a call
    start: CallStart | None = None  # once its name is known
    arguments: list[str] = field(default_factory=list)  # the pieces of JSON that have been sent
    key: str = ""  # the parameter that is being written
    in_string: bool = False  # whose opening quote is out


class CallReader(ABC):
    """The text loses the whitespace around calls. With `leading_only`, nothing is a call once there is text."""

    _OPENING_SO_FAR: re.Pattern[str]

    def __init__(self, tools: dict[str, Any], leading_only: bool = False) -> None:
        self._tools = tools
        self._leading_only = leading_only
        self._held = ""  # text whose meaning is not yet certain
        self._call = Call()
        self._after_call = False
        self._events: list[Event] = []

    def feed(self, text: str, ended: str | None = None) -> list[Event]:
        """`ended` comes with the last text. A call that "length" cuts off never ends, and is not text either."""
        self._held += text
        look_again = True
        while look_again:
            look_again = self._in_call(ended) if self._call.written else self._in_text(ended)
        if self._call.written and ended == "stop":
            self._take(len(self._held))
            self._give_up()
        events, self._events = self._events, []
        return events

    @abstractmethod
    def _opening(self) -> re.Match[str] | None:
        """The first start of a call in the held text."""

    @abstractmethod
    def _open(self, opening: re.Match[str]) -> None: ...

    @abstractmethod
    def _in_call(self, ended: str | None) -> bool:
        """As `_in_text`, after an opening."""

    def _in_text(self, ended: str | None) -> bool:
        """Takes what is certain from the held text. Returns whether to look again."""
        if self._after_call:
            self._held = self._held.lstrip()
            self._after_call = not self._held
        held = self._held
        if not self._tools:
            self._say(len(held))
            return False
        opening = self._opening()
        found = opening or self._OPENING_SO_FAR.search(held)
        assert found  # at the very end, if nowhere else
        cut_off_call = ended == "length" and found[0].startswith(CALL)
        all_is_text = ended and not opening and not cut_off_call
        text_length = len(held) if all_is_text else len(held[: found.start()].rstrip())
        if text_length and self._leading_only:
            self._tools = {}  # from here on all is text
        elif text_length:
            self._say(text_length)
        elif opening:
            self._take(opening.end())
            self._open(opening)
        return bool(text_length or opening)

    def _say(self, count: int) -> None:
        """Passes the start of the held text on as text."""
        if count:
            self._events.append(Text(self._held[:count]))
            self._held = self._held[count:]

    def _take(self, count: int) -> str:
        """Moves the start of the held text into the call."""
        taken, self._held = self._held[:count], self._held[count:]
        self._call.written.append(taken)
        return taken

    def _declared(self, name: str) -> str | None:
        """The tool that the model means, which may differ in the spaces around its name."""
        if name in self._tools:
            return name
        return next((tool for tool in self._tools if tool.strip() == name.strip()), None)

    def _send_name(self, name: str) -> None:
        self._call.start = CallStart(f"call_{uuid.uuid4().hex[:24]}", self._declared(name) or name.strip())
        self._events.append(self._call.start)

    def _send_key(self, key: str) -> None:
        self._call.key = key
        separator = ", " if self._call.arguments else "{"
        self._send(f'{separator}"{_escaped(key)}": ')

    def _send_string(self, more: str, last: bool) -> None:
        opening_quote = "" if self._call.in_string else '"'
        closing_quote = '"' if last else ""
        self._send(opening_quote + _escaped(more) + closing_quote, more)
        self._call.in_string = not last

    def _send(self, piece: str, text: str = "") -> None:
        if piece:
            self._call.arguments.append(piece)
            self._events.append(Arguments(piece, self._call.key, text))

    def _end(self) -> None:
        """Only now do the arguments become valid JSON."""
        call = self._call
        assert call.start
        self._send("}" if call.arguments else "{}")
        self._events.append(CallEnd(call.start.id, call.start.name, "".join(call.arguments)))
        self._call = Call()
        self._after_call = True

    def _give_up(self) -> None:
        """The call is malformed, so the model meant it as it stands."""
        self._events.append(Text("".join(self._call.written)))
        self._call = Call()
        if self._leading_only:
            self._tools = {}
