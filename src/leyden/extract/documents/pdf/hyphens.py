"""Joins lines. A hyphen at a line's end may belong to the word or only to the line, and the document shows which."""

import re
from collections.abc import Iterable

from leyden.extract.documents.composer import plain

_WORD = re.compile(r"[^\W\d_]+(?:-[^\W\d_]+)*")
_HYPHENATED = re.compile(r"(?P<start>[^\W\d_]+)?(?<=\S)[-\u2010\u00ad]$")
_KEEP_THEIR_HYPHEN = {"non", "self", "third", "well", "long", "short", "one", "two", "three", "half", "cross"}
_WITHOUT_SPACES = re.compile(r"[\u2e80-\u9fff\uff00-\uffef]$|\S[\u2013\u2014/]$")
_LEAST_WORD = 4  # letters, below which a word is too often a syllable as well


class Joiner:
    def __init__(self, lines: Iterable[str]) -> None:
        self._words: set[str] = set()  # that stand whole within a line
        broken = False
        for line in lines:
            words = _WORD.findall(plain(line).lower())
            ends_broken = bool(_HYPHENATED.search(line[-40:]))
            self._words.update(words[broken : len(words) - ends_broken])
            broken = ends_broken

    def ending(self, line: str, following: str) -> str:
        """The line, with whatever is to stand between it and the next."""
        hyphenated = _HYPHENATED.search(line[-40:])
        if not hyphenated:
            return line if _WITHOUT_SPACES.search(line[-2:]) else f"{line} "
        rest = re.match(r"[^\W\d_]+", plain(following))
        if line[-1] == "\u00ad" or not (hyphenated["start"] and rest):
            return line
        if rest[0] in ("and", "or", "und", "oder") and f"{hyphenated['start']}{rest[0]}".lower() not in self._words:
            return f"{line} "  # as in "pre- and post-war"
        return line if self._is_a_compound(plain(hyphenated["start"]), rest[0]) else line[:-1]

    def _is_a_compound(self, start: str, rest: str) -> bool:
        begins_a_name = rest[0].isupper() and not start.isupper()
        start, rest = start.lower(), rest.lower()
        if start + rest in self._words:
            return False
        both_are_words = all(len(part) >= _LEAST_WORD and part in self._words for part in (start, rest))
        return f"{start}-{rest}" in self._words or start in _KEEP_THEIR_HYPHEN or both_are_words or begins_a_name
