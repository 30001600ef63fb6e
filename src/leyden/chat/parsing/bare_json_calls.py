"""Reads calls of Llama 3's form, which has no tags:

    {"name": NAME, "parameters": {KEY: VALUE, ...}}

Such an object is a call only if it names a declared tool, and no text comes before it.
"""

import json
import re
from contextlib import suppress
from typing import Any

from leyden.chat.parsing.calls import beginnings
from leyden.chat.parsing.json_calls import JsonReader, Step

_GAP = r"\s*"
_SEPARATOR = r"[\s;]*"
_CHARACTERS = r'(?:[^"\\]|\\.?)*+'
_TYPE = (*'"type"', _GAP, ":", _GAP, *'"function"', _GAP, ",", _GAP)
_NAME = (*'"name"', _GAP, ":", _GAP, '"', _CHARACTERS, '"', _GAP, ",", _GAP)
_OPENING = re.compile(
    rf'{_SEPARATOR}(?=\{{\s*(?:{"".join(_TYPE)})?"name"\s*:\s*("{_CHARACTERS}")\s*,\s*"(?:parameters|arguments)")'
)


class BareJsonReader(JsonReader):
    _FIELDS = JsonReader._FIELDS | {"parameters": "arguments", "type": "type"}
    _OPENING_SO_FAR = beginnings(
        *(
            (rf"\A{_SEPARATOR}", r"\{", _GAP, *kind, *_NAME, *key)
            for kind in ((), _TYPE)
            for key in ('"parameters"', '"arguments"')
        )
    )

    def __init__(self, tools: dict[str, Any], leading_only: bool = False) -> None:
        super().__init__(tools, leading_only=True)

    def _opening(self) -> re.Match[str] | None:
        if opening := _OPENING.match(self._held):
            with suppress(ValueError):
                return opening if json.loads(opening[1]) in self._tools else None
        return None

    def _closing_tag(self) -> Step[None]:
        yield from ()
