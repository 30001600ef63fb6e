"""Builds the text of a converted document. Every format comes out in the same form, which is close to Markdown."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from leyden.extract.documents.document import Document, Heading, UnreadableError
from leyden.extract.documents.encoding import valid_unicode
from leyden.extract.documents.plain import find_headings

NEW_PAGE = "\f"  # stands in a paragraph where the next page begins
MOST_CELLS = 2_000_000  # of one table, once its spans are filled in
_PARAGRAPH_BREAK = "\n\n"
_LONGEST_HEADING = 200
_MOST_WORDS_OF_A_LABEL = 8  # a longer heading may say something, and so stays in the body to be quoted
_LIGATURES = {"ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬃ": "ffi", "ﬄ": "ffl", "ﬅ": "st", "ﬆ": "st"}
_PLAINER = str.maketrans(_LIGATURES | dict.fromkeys("\0\u00ad\u200b\u2060\ufeff") | dict.fromkeys("\r\v", "\n"))


@dataclass(frozen=True, eq=False)
class Cell:
    """One that spans stands, as the same object, in each place that it covers."""

    text: str


def plain(text: str) -> str:
    """Without what only the setting of type has put there."""
    return valid_unicode(text).translate(_PLAINER)


def _tidy(text: str) -> str:
    lines = (re.sub(r"[ \t\u00a0]+", " ", line).strip(" ") for line in plain(text).split("\n"))
    return re.sub(r"\n{3,}", _PARAGRAPH_BREAK, "\n".join(lines)).strip("\n")


def _in_one_line(text: str) -> str:
    return " ".join(plain(text).split()).replace("|", "\\|")


def _telling_columns(rows: Sequence[Sequence[Cell | None]]) -> list[int]:
    """Those in which some cell with text begins. The others are only layout."""
    begun = {
        column
        for row in rows
        for column, cell in enumerate(row)
        if cell and cell.text.strip() and (column == 0 or cell is not row[column - 1])
    }
    return sorted(begun)


def _only_cell(row: Sequence[Cell | None]) -> Cell | None:
    """If one spans the whole row."""
    return row[0] if len(row) > 1 and all(cell is row[0] for cell in row) else None


def table_lines(rows: Sequence[Sequence[Cell | None]], header_rows: int = 1) -> list[str]:
    """A line for each row, in which a blank cell keeps its place. The header's rows become one."""
    columns = _telling_columns(rows)
    grid = [[row[column] if column < len(row) else None for column in columns] for row in rows]
    lines = []
    while grid and (title := _only_cell(grid[0])):
        lines.append(_in_one_line(title.text))
        del grid[0]
        header_rows -= 1
    if 1 < header_rows < len(grid):
        stacks = (dict.fromkeys(filter(None, stack)) for stack in zip(*grid[:header_rows], strict=True))
        grid[:header_rows] = [[Cell(" ".join(cell.text for cell in stack)) for stack in stacks]]
    for row in grid:
        texts = [_in_one_line(cell.text) if cell else "" for cell in (row[:1] if _only_cell(row) else row)]
        if any(texts):
            lines.append(f"| {' | '.join(texts)} |" if len(columns) > 1 else texts[0])
    return lines


class Composer:
    def __init__(self) -> None:
        self.unread: list[str] = []
        self._parts: list[str] = []
        self._length = 0
        self._headings: list[Heading] = []
        self._page_starts: list[int] = []

    def new_page(self) -> None:
        self._page_starts.append(self._length)

    def paragraph(self, text: str, depth: int = 0) -> None:
        """`depth` is how many lists lie around the one that it is in."""
        if text := _tidy(text):
            self.verbatim("  " * depth + text)

    def verbatim(self, text: str) -> None:
        """With its spaces as they are."""
        for number, on_one_page in enumerate(plain(text).split(NEW_PAGE)):
            if number:
                self.new_page()
            self._parts.append(on_one_page)
            self._length += len(on_one_page)
        self._parts.append(_PARAGRAPH_BREAK)
        self._length += len(_PARAGRAPH_BREAK)

    def heading(self, level: int, text: str) -> None:
        title = " ".join(plain(text).replace(NEW_PAGE, "").split())
        start = self._length
        self.paragraph(text)
        if 0 < len(title) <= _LONGEST_HEADING:
            may_be_a_clause = len(title.split()) > _MOST_WORDS_OF_A_LABEL or title[-1] in ".;:"
            self._headings.append(Heading(start, start if may_be_a_clause else self._length, level, title))

    def table(self, rows: Sequence[Sequence[Cell | None]], header_rows: int = 1) -> None:
        if lines := table_lines(rows, header_rows):
            self.verbatim("\n".join(lines))

    def include(self, document: Document, below_level: int) -> None:
        """Another document's text, with its headings under one of this document's."""
        offset = self._length
        self.verbatim(document.text.replace(NEW_PAGE, "\n"))
        for heading in document.headings:
            level = below_level + heading.level
            self._headings.append(Heading(offset + heading.start, offset + heading.end, level, heading.title))

    def document(self, by_convention_too: bool = True) -> Document:
        """Where at most a title is marked as a heading, the others are found as in plain text."""
        text = "".join(self._parts).removesuffix(_PARAGRAPH_BREAK)
        if not text.strip():
            raise UnreadableError("; ".join(self.unread[:3]) or "it holds no text")
        headings = [replace(heading, end=min(heading.end, len(text))) for heading in self._headings]
        if by_convention_too and len(headings) < 2:
            below = max((heading.level for heading in headings), default=0)
            taken = {heading.start for heading in headings}
            found = [replace(one, level=below + one.level) for one in find_headings(text) if one.start not in taken]
            headings = sorted([*headings, *found], key=lambda heading: heading.start)
        return Document(text, headings, self._page_starts, converted=True, unread=self.unread)
