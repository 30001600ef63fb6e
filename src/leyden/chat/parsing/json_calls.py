"""Reads calls of the form

    <tool_call>\\n{"name": NAME, "arguments": {KEY: VALUE, ...}}\\n</tool_call>

by recursive descent. Each step yields while it waits for text, and raises ValueError where the call is malformed.
"""

import json
import re
from collections.abc import Callable, Generator
from typing import Any, ClassVar, TypeAlias, TypeVar

from pydantic_core import from_json

from leyden.chat.parsing.calls import CALL, CALL_END, CallReader, beginnings

T = TypeVar("T")
Step: TypeAlias = Generator[None, None, T]

_OPENING = re.compile(r"<tool_call>\s*(?=\{)")
# Whole characters: half of a surrogate pair is none. A raw newline is a slip that is let pass.
_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?i:(?!d[89a-f])[0-9a-f]{4}|d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f][0-9a-f]{2}))*'
)
_LONGEST_ESCAPE = len(r"\ud83d\ude42")


def _loaded(text: str) -> Any:
    value = from_json(text)
    json.dumps(value, allow_nan=False)  # raises on NaN and infinity, which JSON does not have
    return value


class JsonReader(CallReader):
    _OPENING_SO_FAR = beginnings((CALL, r"\s*"))
    _FIELDS: ClassVar[dict[str, str]] = {"name": "name", "arguments": "arguments"}  # by their spellings
    _steps: Step[None]
    _turn_ended = False

    def _opening(self) -> re.Match[str] | None:
        return _OPENING.search(self._held)

    def _open(self, opening: re.Match[str]) -> None:
        self._steps = self._read()

    def _in_call(self, ended: str | None) -> bool:
        self._turn_ended = ended == "stop"
        try:
            next(self._steps)
        except StopIteration:
            self._end()
        except ValueError:
            self._give_up()
        return not self._call.written

    def _read(self) -> Step[None]:
        """Arguments that come before the name, or inside a string, are sent at the end."""
        fields: dict[str, Any] = {}

        def field(key: str) -> Step[None]:
            key = self._FIELDS.get(key, "")
            if key in fields or not key:
                raise ValueError
            fields[key] = {}
            if key == "type":
                yield from self._expect('"function"')
            elif key == "name":
                self._send_name((yield from self._string()))
            elif (yield from self._peek()) == "{" and self._call.start:
                yield from self._object(self._argument)
            else:
                fields[key] = _loaded((yield from self._value()))

        yield from self._object(field)
        late = fields.get("arguments", {})
        if isinstance(late, str):
            late = _loaded(late)
        if not (self._call.start and self._call.start.name and isinstance(late, dict)):
            raise ValueError
        yield from self._closing_tag()
        for key, value in late.items():
            self._send_key(key)
            text = json.dumps(value, ensure_ascii=False)
            self._send(text, value if isinstance(value, str) else text)

    def _closing_tag(self) -> Step[None]:
        while not self._held.strip():
            if self._turn_ended:  # a model that ends its turn may have left it out
                return
            yield
        yield from self._expect(CALL_END)

    def _argument(self, key: str) -> Step[None]:
        self._send_key(key)
        if (yield from self._peek()) == '"':
            yield from self._string(streamed=True)
        else:
            text = yield from self._value()
            self._send(json.dumps(_loaded(text), ensure_ascii=False), text)

    def _object(self, read_value: Callable[[str], Step[None]]) -> Step[None]:
        yield from self._expect("{")
        separator = ""
        while (yield from self._peek()) != "}":
            yield from self._expect(separator)
            key = yield from self._string()
            yield from self._expect(":")
            yield from read_value(key)
            separator = ","
        self._take(1)

    def _value(self) -> Step[str]:
        """The text up to the comma or the brace that follows a value. It may not be valid."""
        pieces = []
        depth = 0
        while True:
            while not self._held:
                yield
            if (character := self._held[0]) == '"':
                pieces.append(json.dumps((yield from self._string()), ensure_ascii=False))
            elif character == "<" or (character in ",]}" and not depth):
                return "".join(pieces).strip()
            else:
                if character in "[{":
                    depth += 1
                elif character in "]}":
                    depth -= 1
                pieces.append(self._take(1))

    def _string(self, streamed: bool = False) -> Step[str]:
        yield from self._expect('"')
        pieces = []
        while True:
            found = _CHARACTERS.match(self._held)
            assert found
            pieces.append(json.loads(f'"{self._take(found.end())}"', strict=False))
            last = self._held.startswith('"')
            if streamed:
                self._send_string(pieces[-1], last)
            if last:
                self._take(1)
                return "".join(pieces)
            if len(self._held) >= _LONGEST_ESCAPE:
                raise ValueError
            yield

    def _expect(self, text: str) -> Step[None]:
        yield from self._peek()
        while not self._held.startswith(text):
            if not text.startswith(self._held):
                raise ValueError
            yield
        self._take(len(text))

    def _peek(self) -> Step[str]:
        """The next character after any whitespace."""
        while not (rest := self._held.lstrip()):
            yield
        self._take(len(self._held) - len(rest))
        return rest[0]
