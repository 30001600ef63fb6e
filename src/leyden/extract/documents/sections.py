"""A document's sections. They depend on no model, so that runs of different models can be paired by section."""

import hashlib
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from leyden.extract.documents.context import Governors
from leyden.extract.documents.document import Document, Heading
from leyden.extract.documents.typography import ITEM_MARKER

# Pieces that a tokenizer seldom needs more than one token for. A character beyond ASCII may take one for each byte.
_TOKEN_LIKE = re.compile(r" ?[A-Z]?[a-z]{1,5}| ?[A-Z]{1,2}|\s{1,8}|.", re.DOTALL)
# Where a long text may be cut, the best first: after a paragraph, an item or a row, a sentence, a line or a word.
_BREAKS = [
    re.compile(pattern)
    for pattern in (r"\n\s*\n\s*", rf"\n\s*(?=\||{ITEM_MARKER.pattern})", r"(?<=[.!?;:])\s+|(?<=。)", r"\n\s*", r"\s+")
]
_MOST_TOKEN_CHARACTERS = 8  # of a match of _TOKEN_LIKE
_MOST_TITLE = 200


@dataclass(frozen=True)
class Section:
    start: int
    text: str
    headings: tuple[str, ...]
    context: tuple[str, ...] = ()  # earlier text that governs its start

    @property
    def id(self) -> str:
        """Of its content, so that it outlives a move, a rename and edits elsewhere."""
        content = [self.headings, self.text, *self.context]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def estimated_tokens(text: str) -> int:
    return len(_TOKEN_LIKE.findall(text)) + len(text.encode()) - len(text)


def _place_to_cut(text: str) -> int:
    """The text itself, by a hash, picks among the breaks near its middle. So an edit seldom moves a cut."""

    def rank(place: int) -> tuple[int, int]:
        return zlib.crc32(text[place : place + 32].encode()), abs(2 * place - len(text))

    for pattern in _BREAKS:
        for margin in (len(text) // 4, len(text) // 8):
            breaks = pattern.finditer(text, margin, len(text) - margin)
            if places := [found.end() for found in breaks if 0 < found.end() < len(text)]:
                return min(places, key=rank)
    return len(text) // 2


def _pieces(text: str, start: int, most_tokens: int) -> Iterator[tuple[int, str]]:
    """Halves the text until each piece is short enough. Gives each piece's offset and text."""
    start += len(text) - len(text.lstrip())
    text = text.strip()
    if not text:
        return
    if len(text) <= _MOST_TOKEN_CHARACTERS * most_tokens and estimated_tokens(text) <= most_tokens:
        yield start, text
        return
    cut = _place_to_cut(text)
    yield from _pieces(text[:cut], start, most_tokens)
    yield from _pieces(text[cut:], start + cut, most_tokens)


def sections(document: Document, most_tokens: int) -> Iterator[Section]:
    """A heading with nothing under it is a section itself unless a lower one follows, so that no line is lost."""
    beginning = Heading(start=0, end=0, level=0, title="")
    end = Heading(start=len(document.text), end=0, level=0, title="")
    enclosing: list[Heading] = []
    governors = Governors(document)
    for heading, following in pairwise([beginning, *document.headings, end]):
        enclosing = [outer for outer in enclosing if outer.level < heading.level]
        enclosing.append(heading)
        titles = tuple(outer.title[:_MOST_TITLE] for outer in enclosing if outer.title)
        has_body = bool(document.text[heading.end : following.start].strip())
        start = heading.end if has_body or following.level > heading.level else heading.start
        for offset, text in _pieces(document.text[start : following.start], start, most_tokens):
            yield Section(offset, text, titles, governors.at(offset))
