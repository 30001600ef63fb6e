"""Lines as paragraphs, also across columns and pages."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from leyden.extract.documents.composer import Cell
from leyden.extract.documents.pdf.columns import regions
from leyden.extract.documents.pdf.marks import Page, Row, text_of
from leyden.extract.documents.pdf.unruled import with_tables
from leyden.extract.documents.typography import ITEM_MARKER

_FINISHED = re.compile(r"(?:[.:;!?。\uff1a]|; (?:and|or))[\"'\u2019”)\]⁰¹²³⁴-⁹]*$")
_BULLET = re.compile(r"^[•◦▪▫■●○‣·]\s*")
_WIDER = 1.25  # than the usual leading, between paragraphs
_WIDEST_LEADING = 2.6  # times the font's size, in text that is double-spaced
_SAME_SIZE = 0.06
_SHORTEST_FULL_LINE = 24  # characters
_MOST_ASIDES = 8  # footnotes and the like, between the two parts of a paragraph


@dataclass
class Block:
    """A paragraph or a table."""

    page: int
    size: float = 0
    bold: bool = False
    left: float = 0
    lines: list[tuple[int, str]] = field(default_factory=list)  # each with its page
    cells: Sequence[Sequence[Cell | None]] = ()
    fills_its_last_line: bool = False

    @property
    def is_finished(self) -> bool:
        return bool(self.cells) or bool(_FINISHED.search(self.lines[-1][1]))

    def is_set_like(self, other: "Block") -> bool:
        return not (self.cells or other.cells) and abs(self.size - other.size) <= _SAME_SIZE * self.size


def _usual_leading(rows: list[Row]) -> float:
    """As a share of the font's size. Where all lines are far apart, each may be a paragraph."""
    shares = (round((b[0].baseline - a[0].baseline) / b[0].size, 1) for a, b in pairwise(rows) if not a[0].cells)
    counts = Counter(share for share in shares if 0.9 <= share <= _WIDEST_LEADING)
    return min((share for share, times in counts.items() if 4 * times >= max(counts.values())), default=1.2)


def _goes_on(block: Block, line: Block, first_word_fits: bool) -> bool:
    """For a line that follows a paragraph's last one closely."""
    text = line.lines[0][1]
    if not block.is_set_like(line):
        return False
    if ITEM_MARKER.match(text) and (block.is_finished or first_word_fits or _BULLET.match(text)):
        return False
    if text[0].islower():
        return True
    is_indented = len(block.lines) > 1 and line.left > block.left + line.size
    return not first_word_fits and block.bold == line.bold and not (block.is_finished and is_indented)


def _blocks_of(rows: list[Row], page: int) -> Iterator[Block]:
    rows = list(with_tables(rows))
    leading, right_edge = _usual_leading(rows), max(row[-1].right for row in rows)
    is_narrow = all(len(text_of(row)) < _SHORTEST_FULL_LINE for row in rows)  # then no line shows where the edge is
    block: Block | None = None
    for previous, row in zip([rows[0], *rows], rows, strict=False):
        first, text = row[0], text_of(row)
        size = max(row, key=lambda one: len(one.text)).size
        line = Block(page, size, all(one.bold for one in row), first.left, [(page, text)], first.cells)
        first_word = (first.right - first.left) * (len(text.partition(" ")[0]) + 1) / max(1, len(first.text))
        first_word_fits = is_narrow or previous[-1].right + min(first_word, 12 * size) + 2 * size < right_edge
        is_a_field = len(previous) == 2 and previous[0].text.endswith(":")
        is_close = (first.baseline - previous[0].baseline) / size <= _WIDER * leading and not is_a_field
        if block and is_close and _goes_on(block, line, first_word_fits or (leading > 1.7 and block.is_finished)):
            block.lines += line.lines
            block.left = line.left
            block.bold &= line.bold
        else:
            yield from [block] if block else []
            block = line
        block.fills_its_last_line = row[-1].right > right_edge - 6 * size and len(text) > 30
    yield from [block] if block else []


def _begun_earlier(block: Block, earlier: list[Block]) -> Block | None:
    """The paragraph that the end of a column or a page has cut, if this block is the rest of it."""
    text = block.lines[0][1]
    for other in reversed(earlier[-_MOST_ASIDES:]):
        if other.is_set_like(block):
            goes_on = text[0].islower() or (other.fills_its_last_line and other.bold == block.bold)
            return other if goes_on and not other.is_finished and not ITEM_MARKER.match(text) else None
        if other.size > block.size or other.cells:
            break
    return None


def _goes_on_a_table(block: Block, earlier: list[Block]) -> bool:
    """A table that a page's end has cut must stay under its header."""
    return bool(earlier and earlier[-1].cells and block.cells) and len(earlier[-1].cells[0]) == len(block.cells[0])


def blocks_of(pages: list[Page]) -> list[Block]:
    blocks: list[Block] = []
    for number, page in enumerate(pages):
        first_of_the_page = len(blocks)
        for rows in regions(page.fragments):
            may_be_a_rest = True
            for block in _blocks_of(rows, number):
                if may_be_a_rest and not block.cells and (begun := _begun_earlier(block, blocks)):
                    begun.lines += block.lines
                    begun.fills_its_last_line = block.fills_its_last_line
                    may_be_a_rest = False
                    continue
                if len(blocks) == first_of_the_page and _goes_on_a_table(block, blocks):
                    header = blocks[-1].cells[0]
                    repeats = [cell and cell.text for cell in header] == [cell and cell.text for cell in block.cells[0]]
                    block.cells = block.cells if repeats else [header, *block.cells]
                # A header that is not repeated nearby may stand before the rest of a paragraph.
                may_be_a_rest &= bool(blocks) and block.size < 0.9 * blocks[-1].size
                blocks.append(block)
        blocks += [Block(number, lines=[(number, text)]) for text in page.turned if text.strip()]
    return blocks


def with_a_plain_bullet(text: str) -> str:
    return _BULLET.sub("- ", text)
