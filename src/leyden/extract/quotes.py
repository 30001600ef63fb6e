"""Finds a quote in a text. Typography may differ between the two; no digit, sign or word may."""

import re
import unicodedata
from collections.abc import Iterator

from leyden.extract.documents.composer import plain
from leyden.extract.documents.typography import SUPERSCRIPTS

_BROKEN = "\0"  # stands for a hyphen at a line's end, which may or may not belong to the word
_ALIKE = str.maketrans(
    dict.fromkeys("\u2018\u2019\u201a\u201b\u2039\u203a\u2032\u02bc", "'")
    | dict.fromkeys("\u201c\u201d\u201e\u201f\u00ab\u00bb\u2033", '"')
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-")
    | {"\u2026": "..."}
)
_PIECE = re.compile(r"(?P<broken>(?<=[^\W\d_])[-\u2010\u00ad][^\S\n]*\n\s*(?=[^\W\d_]))|(?P<space>\s+)|.", re.DOTALL)
_LETTER = rf"[^\W\d_{SUPERSCRIPTS}\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u9fff\u1100-\u11ff\uff00-\uffef]"
# Places, marked by |, that lie inside a word or a number. Scripts without spaces have no edges of words to go by.
_INSIDE = re.compile(
    rf"(?:{_LETTER}|[\u0300-\u036f{_BROKEN}])\|(?:{_LETTER}|[\d\u0300-\u036f{_BROKEN}])"
    rf"|{_LETTER}'\|{_LETTER}|{_LETTER}\|'t\b|\b[Nn]on-\|"
    rf"|\d\|(?:[\d%{SUPERSCRIPTS}⁻^]|[.,:/']\d| \d{{3}}(?!\d)|{_LETTER})"
    r"|\d[.,:/']\|\d|(?<!\d)\d{1,3} \|\d{3}(?!\d)"
    r"|(?<![\w)])[-+±<>≤≥.]\|[$€£]?\d"
)
_AROUND = 6


def _folded(text: str) -> tuple[str, list[tuple[int, int]]]:
    """The text in plain typography, and for each of its characters where that came from."""
    parts, origins = [], []
    for piece in _PIECE.finditer(text):
        part = _BROKEN if piece["broken"] else " " if piece["space"] else piece[0]
        if not part.isascii():
            part = unicodedata.normalize("NFD", plain(part).translate(_ALIKE))
        parts.append(part)
        origins += [piece.span()] * len(part)
    return "".join(parts), origins


def _pattern(quote: str) -> re.Pattern[str]:
    """A broken word may be quoted whole, with its hyphen, or with the hyphen and a space."""
    parts = []
    for piece in re.findall(rf"- ?|{_BROKEN}|.", quote):
        if piece == _BROKEN:
            parts.append(f"[-{_BROKEN}]?")
        else:
            parts.append(f"(?:{piece}|{_BROKEN})" if piece[0] == "-" else f"{re.escape(piece)}{_BROKEN}??")
    return re.compile("".join(parts))


class Quotable:
    def __init__(self, text: str) -> None:
        self._folded, self._origins = _folded(text)

    def locate(self, quote: str) -> tuple[int, int] | None:
        """The first span that says the same. "200" is not found in "1,200", nor "able" in "unable"."""
        wanted, _ = _folded(quote.replace(_BROKEN, " ").strip())
        for start, end in self._occurrences(wanted):
            if not (self._is_inside(start) or self._is_inside(end)):
                return self._origins[start][0], self._origins[end - 1][1]
        return None

    def _occurrences(self, wanted: str) -> Iterator[tuple[int, int]]:
        if not wanted or len(wanted) > 2 * len(self._folded):
            return
        has_breaks = _BROKEN in self._folded or _BROKEN in wanted
        pattern = _pattern(wanted) if has_breaks else re.compile(re.escape(wanted))
        position = 0
        while found := pattern.search(self._folded, position):
            yield found.span()
            position = found.start() + 1

    def _is_inside(self, place: int) -> bool:
        before, after = self._folded[max(0, place - _AROUND) : place], self._folded[place : place + _AROUND]
        return bool(_INSIDE.search(f"{before.replace('|', ' ')}|{after.replace('|', ' ')}"))
