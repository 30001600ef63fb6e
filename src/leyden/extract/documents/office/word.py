"""DOCX, with its tracked changes accepted. python-docx opens the parts; its text lacks insertions and notes."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Any

from docx.opc.constants import RELATIONSHIP_TYPE as RELATION
from docx.opc.package import OpcPackage
from docx.oxml.parser import parse_xml

from leyden.extract.documents import typography
from leyden.extract.documents.composer import Cell, Composer, table_lines
from leyden.extract.documents.document import Document
from leyden.extract.documents.office.word_styles import Numbering, Styles, W, is_on, value

_MATH = "{http://schemas.openxmlformats.org/officeDocument/2006/math}"
_RELATION_ID = "{http://schemas.openxmlformats.org/officeDocument/2006/relationships}id"
_FALLBACK = "{http://schemas.openxmlformats.org/markup-compatibility/2006}Fallback"  # repeats its sibling
_UNSEEN = {W + name for name in ("del", "moveFrom", "pPr", "sdtPr", "rt")} | {_FALLBACK}
_CHARACTERS = {W + "tab": " ", W + "ptab": " ", W + "br": "\n", W + "cr": "\n", W + "noBreakHyphen": "-"}
_SYMBOLS = {  # by the font and the low byte
    "Wingdings": {0xFE: "☑", 0xFD: "☒", 0x78: "☒", 0xA8: "☐", 0x6F: "☐", 0x71: "☐", 0xFC: "✓", 0xFB: "✗"},
    "Wingdings 2": {0x52: "☑", 0x53: "☒", 0x54: "☒", 0xA3: "☐", 0x50: "✓", 0x4F: "✗"},
    "Symbol": {0x2D: "-", 0xB1: "±", 0xA3: "≤", 0xB3: "≥", 0xB4: "\u00d7", 0xB0: "°", 0x6D: "µ", 0xB7: "•"},
}
_UNREAD = {
    "{*}chart": "a chart",
    "{*}relIds": "a SmartArt diagram",
    "{*}OLEObject": "an embedded object",
    W + "altChunk": "an embedded document",
}
_MOST_SPAN = 64


@dataclass(frozen=True)
class _Paragraph:
    text: str
    depth: int = 0
    heading_level: int | None = None


@dataclass(frozen=True)
class _Table:
    rows: list[list[Cell | None]]
    header_rows: int


def _shown(container: Any, *tags: str) -> Iterator[Any]:
    """The outermost elements of these kinds, through whatever wraps them, such as links and content controls."""
    for child in container:
        if child.tag in tags:
            yield child
        elif child.tag not in _UNSEEN and not is_on(value(child, "sdtPr/showingPlcHdr")):
            yield from _shown(child, *tags)


def _symbol(font: str | None, code: int) -> str:
    return _SYMBOLS.get(font or "", {}).get(code & 0xFF, "\ufffd")


def _formula(element: Any) -> str:
    if element.tag == _MATH + "t":
        return str(element.text or "")
    parts = [_formula(child) for child in element if child.tag not in _UNSEEN]
    text = "".join(parts)
    shapes = {"sup": typography.raised(text), "sub": typography.lowered(text), "rad": f"√({text})", "d": f"({text})"}
    return {**shapes, "num": f"({text})/", "den": f"({text})"}.get(element.tag.removeprefix(_MATH), text)


def _form_field(field: Any) -> str:
    """A box or a list of Word's older forms. A text field's value is ordinary text."""
    if value(field, "ffData/checkBox"):
        ticked = value(field, "ffData/checkBox/checked") or value(field, "ffData/checkBox/default")
        return typography.TICKED if is_on(ticked) else typography.UNTICKED
    entries = [str(entry.get(f"{W}val")) for entry in field.iter(f"{W}listEntry")]
    chosen = int(value(field, "ffData/ddList/result") or value(field, "ffData/ddList/default") or 0)
    return "".join(entries[chosen : chosen + 1])


class _Reader:
    def __init__(self, main: Any) -> None:
        self._main = main
        self._styles = Styles(self._part(RELATION.STYLES))
        self._numbering = Numbering(self._part(RELATION.NUMBERING), self._styles)
        self._notes = {
            (f"{W}{kind}Reference", note.get(f"{W}id")): note
            for kind, relation in (("footnote", RELATION.FOOTNOTES), ("endnote", RELATION.ENDNOTES))
            if (part := self._part(relation)) is not None
            for note in part
        }
        self._notes_so_far = {f"{W}footnoteReference": 0, f"{W}endnoteReference": 0}
        self._asides: list[_Paragraph | _Table] = []  # notes and text boxes, which follow their paragraph or table

    def _part(self, relation: str) -> Any:
        parts = (one.target_part for one in self._main.rels.values() if one.reltype == relation and not one.is_external)
        return next((parse_xml(part.blob) for part in parts), None)

    def read(self) -> Document:
        body: Any = parse_xml(self._main.blob).find(f"{W}body")
        composer = Composer()
        for container in (*self._first_pages_margins(body), body):
            for block in self._blocks(container):
                for one in (block, *self._asides):
                    if isinstance(one, _Table):
                        composer.table(one.rows, one.header_rows)
                    elif one.heading_level and one is block:
                        composer.heading(one.heading_level, one.text)
                    else:
                        composer.paragraph(one.text, one.depth)
                self._asides.clear()
        composer.unread += [
            f"{what} is not read" for tag, what in _UNREAD.items() if body.find(f".//{tag}") is not None
        ]
        return composer.document()

    def _first_pages_margins(self, body: Any) -> Iterator[Any]:
        """A header or footer that only the first page has, such as a letterhead. Running ones are left out."""
        section = body.find(f".//{W}sectPr")
        if is_on(value(section, "titlePg")):
            for reference in section.iterchildren(f"{W}headerReference", f"{W}footerReference"):
                if reference.get(f"{W}type") == "first":
                    yield parse_xml(self._main.rels[reference.get(_RELATION_ID)].target_part.blob)

    def _blocks(self, container: Any) -> Iterator[_Paragraph | _Table]:
        begun = ""  # where the end of a paragraph has been deleted, the next goes on with it
        for element in _shown(container, f"{W}p", f"{W}tbl"):
            if element.tag == f"{W}tbl":
                yield _Paragraph(begun)
                begun = ""
                yield from self._table(element)
                continue
            text = begun + self._text(element)
            has_no_end = any(value(element, f"pPr/rPr/{mark}") for mark in ("del", "moveFrom"))
            if has_no_end or (not text.strip() and is_on(value(element, "pPr/rPr/vanish"))):
                begun = text
                continue
            begun = ""
            label = self._numbering.next_label(element)
            if label and text.strip():
                text = f"{label.text} {text}"
            yield _Paragraph(text, label.level if label else 0, self._styles.heading_level(element))
        yield _Paragraph(begun)

    def _flat(self, container: Any) -> str:
        blocks = self._blocks(container)
        return " ".join(one.text if isinstance(one, _Paragraph) else " ".join(table_lines(one.rows)) for one in blocks)

    def _table(self, table: Any) -> Iterator[_Paragraph | _Table]:
        rows = [row for row in _shown(table, f"{W}tr") if not value(row, "trPr/del")]
        cells_by_row = [[cell for cell in _shown(row, f"{W}tc") if not value(cell, "tcPr/cellDel")] for row in rows]
        if all(len(cells) < 2 for cells in cells_by_row):  # only a frame
            yield from (block for cells in cells_by_row for cell in cells for block in self._blocks(cell))
            return
        grid: list[list[Cell | None]] = []
        for row, cells in zip(rows, cells_by_row, strict=True):
            placed: list[Cell | None] = [None] * min(int(value(row, "trPr/gridBefore") or 0), _MOST_SPAN)
            for cell in cells:
                above = grid[-1][len(placed)] if grid and len(placed) < len(grid[-1]) else None
                goes_on = value(cell, "tcPr/vMerge") in ("true", "continue")
                span = min(int(value(cell, "tcPr/gridSpan") or 1), _MOST_SPAN)
                placed += [above if goes_on else Cell(self._flat(cell))] * span
            grid.append(placed)
        yield _Table(grid, len(list(takewhile(lambda row: is_on(value(row, "trPr/tblHeader")), rows))))

    def _text(self, paragraph: Any) -> str:
        pieces: list[tuple[str | None, str]] = []  # each with its vertical alignment
        for element in _shown(paragraph, f"{W}r", f"{_MATH}oMath"):
            if element.tag != f"{W}r":
                pieces.append((None, _formula(element)))
                continue
            style = self._styles.of_a_run(element, paragraph)
            if not any(is_on(style.get(name)) for name in ("vanish", "strike", "dstrike")):
                pieces.append((style.get("vertAlign"), "".join(self._in_a_run(child) for child in element)))
        shifts = {"superscript": typography.raised, "subscript": typography.lowered}
        runs = groupby(pieces, key=lambda piece: piece[0])
        return "".join(shifts.get(str(shift), str)("".join(text for _, text in group)) for shift, group in runs)

    def _in_a_run(self, element: Any) -> str:
        if element.tag == f"{W}t":
            fonts = element.getparent().find(f"{W}rPr/{W}rFonts")
            font = None if fonts is None else fonts.get(f"{W}ascii")
            return "".join(_symbol(font, ord(c)) if "\uf000" <= c <= "\uf0ff" else c for c in element.text or "")
        if element.tag == f"{W}sym":
            return _symbol(element.get(f"{W}font"), int(element.get(f"{W}char", "0"), 16))
        if element.tag == f"{W}fldChar":
            return _form_field(element)
        if element.tag == f"{W}ruby":
            return self._text(element)
        if element.tag in self._notes_so_far:
            return self._note(element)
        for box in _shown(element, f"{W}txbxContent"):
            self._asides.extend(list(self._blocks(box)))
        return _CHARACTERS.get(element.tag, "")

    def _note(self, reference: Any) -> str:
        """Its mark. Footnotes count 1, 2, 3 and endnotes i, ii, iii, as they do by default."""
        mark = ""
        if not is_on(reference.get(f"{W}customMarkFollows")):
            number = self._notes_so_far[reference.tag] = self._notes_so_far[reference.tag] + 1
            mark = f"[{number if 'footnote' in reference.tag else typography.roman(number)}]"
        if (note := self._notes.pop((reference.tag, reference.get(f"{W}id")), None)) is not None:
            self._asides.append(_Paragraph(f"{mark} {self._flat(note)}", depth=1))
        return mark


def read_word(data: bytes) -> Document:
    return _Reader(OpcPackage.open(io.BytesIO(data)).main_document_part).read()
