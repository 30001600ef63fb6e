"""From a rendered conversation to ids: piece by piece, so that a growing history is tokenised once.

The tokenizer never merges across a control token, so the pieces between them are independent.
"""

from __future__ import annotations

import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, NamedTuple

from leyden.checkpoint.tokenizer import Tokenizer
from leyden.errors import RequestError, too_long

# Valid text holds no lone surrogate, so one can carry a note through the template.
_LITERAL = "\udfff"  # inside a control token's spelling: this one is text
_REMEMBERED_CHARACTERS = 4 << 20
_SLICE = 1 << 18


class Piece(NamedTuple):
    """A control token, such as <|im_start|>, and the text up to the next one. A prompt's first piece has only text."""

    control: str
    text: str


def checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"The prompt is not valid Unicode: it holds {text[error.start]!a}.") from None
    return text


def _literally(found: re.Match[str]) -> str:
    return found[0][0] + _LITERAL + found[0][1:]


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of `words`, shaped as a trie: a list of 1,000 would be tried one by one."""
    rests: dict[str, list[str]] = {}
    for word in words:
        rests.setdefault(word[:1], []).append(word[1:])
    branches = [re.escape(first) + _any_of(rest) for first, rest in rests.items() if first] + [""] * ("" in rests)
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"


class Encoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, controls = tokenizer, tokenizer.control_ids
        self._controls = re.compile(f"({_any_of(controls)})")
        self._specials = re.compile(_any_of(word for word, id in controls.items() if id in tokenizer.special_ids))
        self._first_characters = {word[0] for word in controls}
        self._known: OrderedDict[tuple[str, str, str], array[int]] = OrderedDict()
        self._characters = 0
        self._lock = threading.Lock()

    def as_text(self, value: Any, *, tags: bool) -> Any:
        """JSON data in which special tokens' spellings, and with `tags` those like <think>, will stay text."""
        if isinstance(value, str):
            text = value if value.isascii() else checked(value)
            for start in self._first_characters:  # far quicker to find than the pattern is
                if start in text:
                    return (self._controls if tags else self._specials).sub(_literally, text)
            return text
        if isinstance(value, dict):
            return {self.as_text(key, tags=tags): self.as_text(item, tags=tags) for key, item in value.items()}
        return [self.as_text(item, tags=tags) for item in value] if isinstance(value, list) else value

    def refuse_endless(self, text: str, most_tokens: int) -> None:
        """Tokenising megabytes only to refuse them would take many seconds, so counting stops past the limit."""
        count = 0
        for start in range(0, len(text) - _SLICE, _SLICE) if len(text) > max(4 * _SLICE, 5 * most_tokens) else ():
            count += len(self._tokenizer.encode(text[start : start + _SLICE].encode(errors="ignore").decode())) - 2
            if count > most_tokens:
                raise too_long(count, most_tokens, "the rest was not counted")

    def split(self, text: str) -> list[Piece]:
        parts = ["", *self._controls.split(text), ""]
        return [
            Piece(control, rest.rstrip() if following in self._tokenizer.absorb_space_before else rest)
            for control, rest, following in zip(parts[:-1:2], parts[1::2], parts[2::2], strict=True)
        ]

    def encode(self, pieces: Iterable[Piece], salt: str) -> tuple[array[int], list[int]]:
        """The ids, and the position at which each piece starts."""
        ids, starts = array("i"), []
        for control, text in pieces:
            starts.append(len(ids))
            ids += self._piece((salt, control, text))
        return ids, starts

    def _piece(self, key: tuple[str, str, str]) -> array[int]:
        with self._lock:
            if (ids := self._known.get(key)) is not None:
                self._known.move_to_end(key)
                return ids
        _, control, text = key
        if _LITERAL in text:
            ids = array("i", self._tokenizer.encode(control))
            ids.extend(self._tokenizer.encode(checked(text.replace(_LITERAL, "")), literal=True))
        else:
            ids = array("i", self._tokenizer.encode(control + checked(text)))
        with self._lock:
            self._characters += 0 if key in self._known else _weight(key)
            self._known[key] = ids
            while self._characters > _REMEMBERED_CHARACTERS:
                self._characters -= _weight(self._known.popitem(last=False)[0])
        return ids


def _weight(key: tuple[str, str, str]) -> int:
    return sum(map(len, key)) + 32
