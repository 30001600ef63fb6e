"""From a rendered conversation to ids: piece by piece, so that a growing history is tokenised once.

The tokenizer never merges across a control token, so the pieces between them are independent.
"""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple

from leyden.chat.content import whole_characters
from leyden.chat.prompting.piece_cache import PieceCache
from leyden.checkpoint.tokenizer import Tokenizer
from leyden.errors import RequestError, too_long

# Valid text holds no lone surrogate, so one can carry a note through the template.
_LITERAL = "\udfff"  # inside a control token's spelling: this one is text
_REMEMBERED_CHARACTERS = 4 << 20
_SLICE = 1 << 18  # characters that are counted at a time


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


def _marked_literal(found: re.Match[str]) -> str:
    spelling = found[0]
    return spelling[0] + _LITERAL + spelling[1:]


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of `words`, shaped as a trie: a list of 1,000 would be tried one by one."""
    rests_by_first: dict[str, list[str]] = {}
    for word in words:
        rests_by_first.setdefault(word[:1], []).append(word[1:])
    branches = [re.escape(first) + _any_of(rests) for first, rests in rests_by_first.items() if first]
    if "" in rests_by_first:  # a word ends here; it comes last, so that longer ones win
        branches.append("")
    if not branches:
        return "(?!)"  # matches nothing
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


class Encoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        controls = tokenizer.control_ids
        self._controls = re.compile(f"({_any_of(controls)})")
        self._specials = re.compile(_any_of(word for word, id in controls.items() if id in tokenizer.special_ids))
        self._first_characters = {word[0] for word in controls}
        self._cache = PieceCache(_REMEMBERED_CHARACTERS)

    def as_text(self, value: Any, *, tags: bool) -> Any:
        """JSON data in which special tokens' spellings, and with `tags` those like <think>, will stay text."""
        if isinstance(value, str):
            text = whole_characters(value)
            for start in self._first_characters:  # far quicker to find than the pattern is
                if start in text:
                    pattern = self._controls if tags else self._specials
                    return pattern.sub(_marked_literal, text)
            return text
        if isinstance(value, dict):
            return {self.as_text(key, tags=tags): self.as_text(item, tags=tags) for key, item in value.items()}
        return [self.as_text(item, tags=tags) for item in value] if isinstance(value, list) else value

    def refuse_endless(self, text: str, most_tokens: int) -> None:
        """Tokenising megabytes only to refuse them would take many seconds, so counting stops past the limit."""
        if len(text) <= max(4 * _SLICE, 5 * most_tokens):
            return
        count = 0
        for start in range(0, len(text) - _SLICE, _SLICE):
            without_marks = text[start : start + _SLICE].encode(errors="ignore").decode()
            count += len(self._tokenizer.encode(without_marks)) - 2  # a cut may split a token at either end
            if count > most_tokens:
                raise too_long(count, most_tokens, "the rest was not counted")

    def split(self, rendered: str) -> list[Piece]:
        parts = self._controls.split(rendered)  # texts, with a control token between each two
        texts, controls = parts[::2], parts[1::2]
        for index, control in enumerate(controls):
            if control in self._tokenizer.absorb_space_before:
                texts[index] = texts[index].rstrip()
        return list(map(Piece, ["", *controls], texts))

    def encode(self, pieces: Iterable[Piece], salt: str) -> tuple[array[int], list[int]]:
        """The ids, and the position at which each piece starts."""
        ids = array("i")
        starts = []
        for control, text in pieces:
            key = (salt, control, text)
            piece_ids = self._cache.get(key)
            if piece_ids is None:
                piece_ids = array("i", self._tokenize(control, text))
                self._cache.put(key, piece_ids)
            starts.append(len(ids))
            ids += piece_ids
        return ids, starts

    def _tokenize(self, control: str, text: str) -> list[int]:
        if _LITERAL not in text:
            return self._tokenizer.encode(control + checked(text))
        plain = checked(text.replace(_LITERAL, ""))
        return self._tokenizer.encode(control) + self._tokenizer.encode(plain, literal=True)
