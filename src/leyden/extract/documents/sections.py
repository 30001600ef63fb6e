"""A document's sections. They depend on no model, so that runs of different models can be paired by section."""

import hashlib
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from leyden.extract.documents.files import Document, Heading

# Pieces that a tokenizer seldom needs more than one token for. A character beyond ASCII may take one for each byte.
_PIECES = re.compile(r" ?[A-Z]?[a-z]{1,5}| ?[A-Z]{1,2}|\s{1,8}|.", re.DOTALL)
_BREAKS = [re.compile(pattern) for pattern in (r"\n\s*\n\s*", r"(?<=[.!?;:])\s+|(?<=。)", r"\n\s*", r"\s+")]
_MOST_TITLE = 200


@dataclass(frozen=True)
class Section:
    start: int
    text: str
    headings: tuple[str, ...]

    @property
    def id(self) -> str:
        """Of its content, so that it outlives a move, a rename and edits elsewhere."""
        return hashlib.sha256(json.dumps([self.headings, self.text]).encode()).hexdigest()[:16]


def estimated_tokens(text: str) -> int:
    return len(_PIECES.findall(text)) + len(text.encode()) - len(text)


def _cut(text: str) -> int:
    """The text itself picks among the breaks near its middle, so an edit seldom moves a cut."""
    for margin, pattern in ((n, pattern) for pattern in _BREAKS for n in (4, 8)):
        low, high = len(text) // margin, len(text) - len(text) // margin
        if places := [found.end() for found in pattern.finditer(text, low, high) if 0 < found.end() < len(text)]:
            return min(places, key=lambda at: (zlib.crc32(text[at : at + 32].encode()), abs(2 * at - len(text))))
    return len(text) // 2


def _pieces(text: str, start: int, most_tokens: int) -> Iterator[tuple[int, str]]:
    start, text = start + len(text) - len(text.lstrip()), text.strip()
    if len(text) <= 8 * most_tokens and estimated_tokens(text) <= most_tokens:
        yield from [(start, text)] if text else []
        return
    cut = _cut(text)
    yield from _pieces(text[:cut], start, most_tokens)
    yield from _pieces(text[cut:], start + cut, most_tokens)


def sections(document: Document, most_tokens: int) -> Iterator[Section]:
    """A heading with nothing under it is a section itself unless a lower one follows, so that no line is lost."""
    above: list[Heading] = []
    headings = [Heading(0, 0, 0, ""), *document.headings, Heading(len(document.text), 0, 0, "")]
    for heading, following in pairwise(headings):
        above = [*(other for other in above if other.level < heading.level), heading]
        start = heading.end
        if not document.text[start : following.start].strip() and following.level <= heading.level:
            start = heading.start
        titles = tuple(other.title[:_MOST_TITLE] for other in above if other.title)
        for at, text in _pieces(document.text[start : following.start], start, most_tokens):
            yield Section(at, text, titles)
