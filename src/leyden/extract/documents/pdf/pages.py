"""One page's visible text, and its ruled tables."""

import math
import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pdfplumber.page import Page as PlumberPage

from leyden.extract.documents.composer import Cell
from leyden.extract.documents.document import UnreadableError
from leyden.extract.documents.pdf import forms, ocr
from leyden.extract.documents.pdf.forms import Box
from leyden.extract.documents.pdf.marks import Fragment, Glyph, Page, fragments_of, rows_of, text_of
from leyden.extract.documents.typography import BULLET

_THICKEST_LINE = 2.5
_MOST_EDGES = 4000  # more are a drawing, in which finding tables would take minutes
_SCANS_SHARE = 0.25  # of a page, that a picture with no text over it must cover to be taken for a scan
_FEW_CHARACTERS = 80
_FEW_LETTERS = 10
_OUTLINED_TEXT_CURVES = 100
_WHITES = ((1,), (1, 1, 1), (0, 0, 0, 0))
_FIGURE = re.compile(r"[-+($€£ ]*\d[\d.,/ ]*[%)]?|[-\u2013]")
_UNKNOWN = "\ufffd"
_SYMBOL_BULLETS = "\uf0b7\uf0a7\uf0d8\uf076\uf0fc\uf02d"


@dataclass(frozen=True)
class Reading:
    page: Page
    by_ocr: bool = False
    trouble: str | None = None  # why some of it is unread


def _box_of(thing: dict[str, Any]) -> Box:
    return Box(thing["x0"], thing["top"], thing["x1"], thing["bottom"])


def _angle(character: dict[str, Any]) -> int:
    return round(math.degrees(math.atan2(character["matrix"][1], character["matrix"][0]))) % 360


def _is_level(character: dict[str, Any]) -> bool:
    return not 5 < _angle(character) < 355


def _upright(page: Any) -> Any:
    """Turned so that most of its text is level."""
    angles = Counter(map(_angle, page.chars)).most_common(1)
    if not angles or angles[0][0] not in (90, 180, 270):
        return page
    source = page.page_obj
    source.rotate = source.attrs["Rotate"] = (source.rotate + angles[0][0]) % 360
    return PlumberPage(page.pdf, source, page.page_number)


def _is_white(thing: dict[str, Any]) -> bool:
    colour = thing.get("non_stroking_color")
    return thing.get("ncs") != "Separation" and (tuple(colour) if isinstance(colour, list | tuple) else ()) in _WHITES


def _glyph(character: dict[str, Any], page: Any) -> Glyph:
    text = character["text"]
    if text.startswith("(cid:") or (not text.strip("\0") and character["width"] > 0):
        text = _UNKNOWN
    elif text and text in _SYMBOL_BULLETS:
        text = BULLET
    font = str(character["fontname"]).lower()
    is_bold = any(word in font for word in ("bold", "black", "heavy", "cmbx", "-medi"))
    size = max(character["size"], 1)
    # A text's rise moves its box and not its matrix.
    baseline = min(page.mediabox[3] - character["matrix"][5], character["bottom"])
    baseline = baseline if baseline > character["bottom"] - 0.4 * size else character["bottom"] - 0.2 * size
    return Glyph(text, character["x0"], character["x1"], baseline, size, is_bold)


def _without_struck_out(glyphs: list[Glyph], page: Any) -> list[Glyph]:
    """A line strikes text out if it passes through its middle, and does not run far beyond it as a rule would."""
    shapes = (*page.lines, *page.rects, *page.curves)
    lines = [_box_of(shape) for shape in shapes if shape["height"] < _THICKEST_LINE < shape["width"]]
    marked = list(forms.struck_out(page))
    if not (lines or marked):
        return glyphs
    by_height = sorted(range(len(glyphs)), key=lambda n: glyphs[n].baseline)
    baselines = [glyphs[n].baseline for n in by_height]
    struck = set()
    for line in lines:
        y = (line.top + line.bottom) / 2
        crossed = [
            n
            for n in by_height[bisect_left(baselines, y) : bisect_right(baselines, y + 24)]
            if 0.15 < (glyphs[n].baseline - y) / glyphs[n].size < 0.5
            and line.left <= (glyphs[n].left + glyphs[n].right) / 2 <= line.right
        ]
        if sum(glyphs[n].right - glyphs[n].left for n in crossed) > 0.6 * (line.right - line.left):
            struck.update(crossed)
    return [
        replace(glyph, text=" " if glyph.text.isspace() else "")
        if n in struck
        or any(box.holds((glyph.left + glyph.right) / 2, glyph.baseline - glyph.size / 3) for box in marked)
        else glyph
        for n, glyph in enumerate(glyphs)
    ]


def _visible_characters(page: Any) -> Iterator[dict[str, Any]]:
    """Not those beyond the page's edge, nor white ones on the bare page."""
    whole = Box(*page.bbox)
    grounds = [_box_of(one) for one in (*page.rects, *page.curves) if one.get("fill") and not _is_white(one)]
    grounds += map(_box_of, page.images)
    for character in page.chars:
        x, y = (character["x0"] + character["x1"]) / 2, (character["top"] + character["bottom"]) / 2
        if whole.holds(x, y) and (not _is_white(character) or any(ground.holds(x, y) for ground in grounds)):
            yield character


def _cell_text(glyphs: Sequence[Glyph]) -> str:
    return "\n".join(map(text_of, rows_of(fragments_of(glyphs))))


def _holds_whole_columns(row: list[Cell | None]) -> bool:
    """As where one rule lies under several rows of figures."""
    stacks = [cell.text.split("\n") for cell in set(filter(None, row)) if "\n" in cell.text]
    of_figures = [lines for lines in stacks if all(map(_FIGURE.fullmatch, lines))]
    return len(of_figures) > 1 or any(len(lines) > 3 for lines in of_figures)


def _is_a_table_itself(glyphs: list[Glyph]) -> bool:
    rows = rows_of(fragments_of(glyphs))
    return sum(len(row) > 2 for row in rows) > max(3, len(rows) / 2)


def _ruled_table(table: Any, glyphs: list[Glyph]) -> tuple[Fragment, set[int]] | None:
    """With the ids of its glyphs. None for a frame, or for rules that do not part the cells."""
    boxes = [Box(*cell) for cell in table.cells]
    lefts, tops = sorted({box.left for box in boxes}), sorted({box.top for box in boxes})
    owners: dict[tuple[int, int], int] = {}
    for n, box in enumerate(boxes):
        for row in range(tops.index(box.top), bisect_left(tops, box.bottom)):
            owners |= {(row, column): n for column in range(lefts.index(box.left), bisect_left(lefts, box.right))}
    contents: dict[int, list[Glyph]] = {}
    whole = Box(*table.bbox)
    inside = [glyph for glyph in glyphs if whole.holds((glyph.left + glyph.right) / 2, glyph.baseline - glyph.size / 3)]
    for glyph in inside:
        row = bisect_right(tops, glyph.baseline - glyph.size / 3) - 1
        column = bisect_right(lefts, (glyph.left + glyph.right) / 2) - 1
        contents.setdefault(owners.setdefault((row, column), len(boxes) + len(owners)), []).append(glyph)
    cells = {n: Cell(text) for n, its_glyphs in contents.items() if (text := _cell_text(its_glyphs)).strip()}
    rows = [[cells.get(owners.get((row, column), -1)) for column in range(len(lefts))] for row in range(len(tops))]
    full_rows = sum(len(set(filter(None, row))) > 1 for row in rows)
    if full_rows < 2 or any(map(_holds_whole_columns, rows)) or any(map(_is_a_table_itself, contents.values())):
        return None
    baselines = [glyph.baseline for glyph in inside]
    first, size = min(baselines), inside[0].size
    return Fragment("", whole.left, whole.right, first, size, cells=rows, height=max(baselines) - first), set(
        map(id, inside)
    )


def _laid_out(page: Any, glyphs: list[Glyph]) -> list[Fragment]:
    tables = []
    for table in page.find_tables() if 4 < len(page.edges) < _MOST_EDGES else ():
        if found := _ruled_table(table, glyphs):
            tables.append(found[0])
            glyphs = [glyph for glyph in glyphs if id(glyph) not in found[1]]
    return [*tables, *(fragment for fragment in fragments_of(glyphs) if fragment.text)]


def _turned_texts(characters: list[dict[str, Any]]) -> list[str]:
    """What runs at a slant is a watermark."""
    texts: list[str] = []
    last = None
    for one in (character for character in characters if _angle(character) in (90, 180, 270)):
        gap = last and min(abs(one["top"] - last["bottom"]), abs(one["bottom"] - last["top"]))
        if last is None or abs(one["x0"] - last["x0"]) > one["width"] / 2:
            texts.append("")
        texts[-1] += " " * (gap is not None and gap > one["width"] / 7) + one["text"]
        last = one
    return texts


def _may_hide_text(page: Any, glyphs: list[Glyph]) -> bool:
    """Whether it is a scan, or has its letters drawn as shapes."""
    legible = [glyph for glyph in glyphs if glyph.text.strip() and glyph.text != _UNKNOWN]
    if not legible:
        return bool(page.images or glyphs or len(page.curves) > _OUTLINED_TEXT_CURVES)
    covered = 0.0
    for box in map(_box_of, page.images):
        area = (box.right - box.left) * (box.bottom - box.top)
        if len(legible) < _FEW_CHARACTERS or (
            area > page.width * page.height / 50
            and sum(box.holds(g.left, g.baseline) for g in legible) < _FEW_CHARACTERS
        ):
            covered += area
    share: float = covered / (page.width * page.height)
    return share > (_SCANS_SHARE if len(legible) < 2 * _FEW_CHARACTERS else 3 * _SCANS_SHARE)


def _overlaps(word: Glyph, fragments: list[Fragment]) -> bool:
    middle = (word.left + word.right) / 2
    return any(one.left <= middle <= one.right and abs(one.baseline - word.baseline) < one.size for one in fragments)


def read_page(original: Any, letters_by_pdfium: int, ocr_language: str) -> Reading:
    """pdfminer drops the letters of some fonts without a word, and another reader's count shows that."""
    page = _upright(original)
    characters = list(_visible_characters(page))
    glyphs = _without_struck_out([_glyph(one, page) for one in characters if _is_level(one)], page)
    is_garbled = sum(glyph.text == _UNKNOWN for glyph in glyphs) > len(glyphs) / 10
    letters = sum(letter.isalnum() for character in page.chars for letter in character["text"])
    is_garbled |= letters_by_pdfium > 1.1 * letters + _FEW_LETTERS
    trouble, words = None, []
    if is_garbled or _may_hide_text(page, glyphs):
        what = "has a font that does not say what its letters are" if is_garbled else "is a scan or a picture"
        glyphs = [] if is_garbled else glyphs
        try:
            known = fragments_of(glyphs)
            words = [word for word in ocr.recognised(original, ocr_language) if not _overlaps(word, known)]
            trouble = None if words or known else f"{what}, in which OCR finds no word"
        except UnreadableError as error:
            trouble = f"{what}: {error}"
    values = [] if words else forms.filled_in(page)  # OCR has seen them
    fragments = _laid_out(page, [*glyphs, *words, *values])
    turned = [] if is_garbled else _turned_texts(characters)
    return Reading(Page(page.bbox[3], fragments, turned), bool(words), trouble)
