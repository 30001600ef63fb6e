"""What lies on a page. Lengths are in points, from the page's top left corner."""

import re
import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from leyden.extract.documents import typography
from leyden.extract.documents.composer import Cell

# These are shares of a font's size.
_SPACE = 0.15
_NEW_FRAGMENT = 0.95
_SAME_ROW = 0.55
_SHIFTED = 0.12
_OVERFLOW = 0.14  # digits that overlap by more belong to two numbers
_SMALLER = 0.88
_MOST_LARGER = 1.8  # than a raised text is the one that it belongs to
_MOST_LAYERS = 3  # lines that may lie at nearly one height
_LEFT_TO_RIGHT_RUN = re.compile(r"[A-Za-z0-9%](?:[A-Za-z0-9%.,:/ -]*[A-Za-z0-9%])?")
_ACCENTS = {"\u00b4": "\u0301", "\u00a8": "\u0308", "\u02c6": "\u0302", "\u02dc": "\u0303", "\u02c7": "\u030c"}


@dataclass(frozen=True, slots=True)
class Glyph:
    """A character; or a word that OCR has read, or the value of a form's field."""

    text: str
    left: float
    right: float
    baseline: float
    size: float
    bold: bool = False


@dataclass(frozen=True, slots=True)
class Fragment:
    """Text on one line with no wide gap in it, or a whole table that is ruled."""

    text: str
    left: float
    right: float
    baseline: float  # of a table, its first line's
    size: float
    bold: bool = False
    cells: Sequence[Sequence[Cell | None]] = ()
    height: float = 0  # from there to a table's last line


Row = list[Fragment]


@dataclass
class Page:
    height: float
    fragments: list[Fragment] = field(default_factory=list)
    turned: list[str] = field(default_factory=list)  # text that runs up or down, as in a margin


def _runs(glyphs: Iterable[Glyph]) -> Iterator[list[Glyph]]:
    """Glyphs that were drawn one after another, and lie so."""
    run: list[Glyph] = []
    for glyph in glyphs:
        if run:
            last = run[-1]
            size = max(glyph.size, last.size)
            gap = glyph.left - last.right
            if abs(glyph.baseline - last.baseline) > _SAME_ROW * size or not -size < gap < _NEW_FRAGMENT * size:
                yield run
                run = []
        run.append(glyph)
    if run:
        yield run


def _main(glyphs: Sequence[Glyph]) -> Glyph:
    """One that stands on the line, and is neither raised nor lowered."""
    sizes = Counter(round(glyph.size, 1) for glyph in glyphs)
    usual = max(size for size, times in sizes.items() if 4 * times >= max(sizes.values()))
    return next(glyph for glyph in glyphs if round(glyph.size, 1) == usual)


def _without_overprints(glyphs: list[Glyph]) -> list[Glyph]:
    """Bold is sometimes made by drawing a text twice."""
    kept: list[Glyph] = []
    for glyph in glyphs:
        near = (glyph.right - glyph.left) / 3
        if not any(other.text == glyph.text and abs(other.left - glyph.left) < near for other in kept[-3:]):
            kept.append(glyph)
    return kept


def _in_reading_order(text: str) -> str:
    """Hebrew and Arabic lie on the page from right to left."""
    directions = Counter(map(unicodedata.bidirectional, text)) if not text.isascii() else Counter()
    if directions["R"] + directions["AL"] <= directions["L"]:
        return text
    return unicodedata.normalize("NFKC", _LEFT_TO_RIGHT_RUN.sub(lambda run: run[0][::-1], text[::-1]))


def _fragment(glyphs: list[Glyph]) -> Fragment:
    main = _main(glyphs)
    pieces: list[tuple[int, str]] = []  # each with -1 if it is raised, and 1 if it is lowered
    right = glyphs[0].left
    for glyph in glyphs:
        runs_into_a_number = glyph.text.isdigit() and right - glyph.left > _OVERFLOW * main.size
        if glyph.left - right > _SPACE * main.size or (runs_into_a_number and pieces[-1][1].isdigit()):
            pieces.append((0, " "))
        right = max(right, glyph.right)
        offset = glyph.baseline - main.baseline
        is_shifted = abs(offset) > _SHIFTED * main.size * (1 if glyph.size < _SMALLER * main.size else 2.5)
        pieces.append(((1 if offset > 0 else -1) if is_shifted else 0, glyph.text))
    shifts: dict[int, Callable[[str], str]] = {-1: typography.raised, 0: str, 1: typography.lowered}
    groups = groupby(pieces, key=lambda piece: piece[0])
    text = " ".join("".join(shifts[shift]("".join(text for _, text in group)) for shift, group in groups).split())
    text = re.sub(r"\u00ad(?!$)|(?<=\d)\u00ad", "-", text)  # a soft hyphen that was drawn is seen
    text = re.sub(f"([{''.join(_ACCENTS)}])([A-Za-z])", lambda pair: pair[2] + _ACCENTS[pair[1]], text)  # as TeX draws
    bold = all(glyph.bold for glyph in glyphs if glyph.text.isalpha())
    text = _in_reading_order(unicodedata.normalize("NFC", text))
    return Fragment(text, glyphs[0].left, right, main.baseline, main.size, bold and main.bold)


def _stripped(run: list[Glyph]) -> list[Glyph]:
    """Spaces that pad a cell may run on under the next one's text."""
    printed = [n for n, glyph in enumerate(run) if not glyph.text.isspace()]
    return run[printed[0] : printed[-1] + 1] if printed else []


def _collides(run: list[Glyph], other: list[Glyph]) -> bool:
    """Whether other letters lie in the same places, as those of the next line do, or of a text that overflows."""
    if run[0].left >= other[-1].right or other[0].left >= run[-1].right:
        return False
    printed = [glyph for glyph in other if glyph.text.strip()]
    lefts = [glyph.left for glyph in printed]
    collisions = 0
    for glyph in run:
        middle = (glyph.left + glyph.right) / 2
        place = bisect_right(lefts, middle) - 1
        if glyph.text.isalnum() and place >= 0 and middle < printed[place].right:
            is_an_overprint = any(glyph.text == one.text for one in printed[max(0, place - 1) : place + 2])
            collisions += not is_an_overprint or abs(glyph.baseline - printed[place].baseline) > _SHIFTED * glyph.size
    return collisions >= min(2, len(run))


@dataclass
class _Line:
    main: Glyph
    runs: list[list[Glyph]]

    def takes(self, main: Glyph, run: list[Glyph]) -> bool:
        smaller, larger = sorted((main.size, self.main.size))
        is_level = main.baseline - self.main.baseline < _SAME_ROW * min(larger, _MOST_LARGER * smaller)
        return is_level and not any(_collides(run, other) for other in self.runs)


def fragments_of(glyphs: Iterable[Glyph]) -> list[Fragment]:
    """A space that was drawn joins words, but many of them make a gap like any other."""
    runs = [(_main(run), run) for run in map(_stripped, _runs(glyphs)) if run]
    lines: list[_Line] = []
    for main, run in sorted(runs, key=lambda one: one[0].baseline):
        if line := next((line for line in reversed(lines[-_MOST_LAYERS:]) if line.takes(main, run)), None):
            line.main = max(line.main, main, key=lambda glyph: glyph.size)
            line.runs.append(run)
        else:
            lines.append(_Line(main, [run]))
    found = []
    for line in lines:
        ordered = _without_overprints(sorted((g for run in line.runs for g in run), key=lambda glyph: glyph.left))
        found += [_fragment(part) for part in _split_at_gaps(ordered)]
    return found


def _split_at_gaps(glyphs: list[Glyph]) -> Iterator[list[Glyph]]:
    part: list[Glyph] = []
    spaces: list[Glyph] = []
    for glyph in glyphs:
        if glyph.text.isspace():
            spaces.append(glyph)
            continue
        if part and glyph.left - part[-1].right >= _NEW_FRAGMENT * max(glyph.size, part[-1].size):
            yield part
            part = []
        drawn_over = bool(spaces) and glyph.left < (spaces[0].left + spaces[0].right) / 2
        part += [*(spaces[:1] if part and not drawn_over else ()), glyph]
        spaces = []
    if part:
        yield part


def rows_of(fragments: Iterable[Fragment]) -> list[Row]:
    """From the top down, and each from left to right."""
    rows: list[Row] = []
    for one in sorted(fragments, key=lambda one: one.baseline):
        first = rows[-1][0] if rows else None
        if first and one.baseline - first.baseline < _SAME_ROW * min(one.size, first.size):
            rows[-1].append(one)
        else:
            rows.append([one])
    return [sorted(row, key=lambda one: one.left) for row in rows]


def text_of(row: Row) -> str:
    return " ".join(one.text for one in row)
