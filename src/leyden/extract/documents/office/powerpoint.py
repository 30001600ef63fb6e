"""PPTX: each slide that is shown, as a page under its title, and then its notes."""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pptx
from pptx.oxml import parse_xml

from leyden.extract.documents.composer import Cell, Composer
from leyden.extract.documents.document import Document
from leyden.extract.documents.office.drawings import paragraphs_in
from leyden.extract.documents.office.number_formats import shown

_DIAGRAM_DATA = "{http://schemas.openxmlformats.org/officeDocument/2006/relationships}dm"
_MARGINS = ("sldNum", "ftr", "hdr", "dt")  # kinds of placeholder


def _in_one_line(element: Any) -> str:
    return " ".join(text for text, _ in paragraphs_in(element))


def _table(table: Any) -> list[list[Cell | None]]:
    rows: list[list[Cell | None]] = []
    for row in table.rows:
        cells: list[Cell | None] = []
        for cell in row.cells:
            if cell._tc.vMerge and rows:
                cells.append(rows[-1][len(cells)])
            else:
                cells.append(cells[-1] if cell._tc.hMerge and cells else Cell(_in_one_line(cell._tc)))
        rows.append(cells)
    return rows


def _chart_tables(chart: Any) -> Iterator[list[list[Cell | None]]]:
    for plot in chart.plots:
        series = list(plot.series)
        formats = [one._element.findtext("{*}val//{*}formatCode") or "General" for one in series]
        rows = [["", *(one.name or "" for one in series)]]
        for category, *values in zip(plot.categories, *(one.values for one in series), strict=False):
            rows.append([str(category), *map(shown, values, formats)])
        yield [[Cell(text) for text in row] for row in rows]


def _visible(shapes: Any) -> Iterator[Any]:
    """From the top down, and through groups."""
    for shape in sorted(shapes, key=lambda shape: (shape.top or 0, shape.left or 0)):
        placeholder = shape.element.find("./*/{*}nvPr/{*}ph")
        in_a_margin = placeholder is not None and placeholder.get("type") in _MARGINS
        if not in_a_margin and shape.element.find("./*/{*}cNvPr").get("hidden") not in ("1", "true"):
            yield from _visible(shape.shapes) if hasattr(shape, "shapes") else [shape]


def _add_shape(composer: Composer, shape: Any) -> None:
    if getattr(shape, "has_table", False):
        composer.table(_table(shape.table))
    elif getattr(shape, "has_chart", False):
        composer.paragraph(_in_one_line(shape.chart.part._element))
        with suppress(NotImplementedError, ValueError):  # python-pptx does not know every kind
            for rows in _chart_tables(shape.chart):
                composer.table(rows)
    elif (diagram := shape.element.find(".//{*}relIds")) is not None:
        for text, _ in paragraphs_in(parse_xml(shape.part.related_part(diagram.get(_DIAGRAM_DATA)).blob)):
            composer.paragraph(text)
    else:
        placeholder = shape.element.find("./*/{*}nvPr/{*}ph")
        is_a_body = placeholder is not None and re.fullmatch("body|obj", placeholder.get("type", "obj"))
        for text, depth in paragraphs_in(shape.element, bulleted=bool(is_a_body)):
            composer.paragraph(text, depth)


def read_powerpoint(data: bytes) -> Document:
    composer = Composer()
    for number, slide in enumerate(pptx.Presentation(io.BytesIO(data)).slides, 1):
        composer.new_page()
        if slide.element.get("show") in ("0", "false"):
            continue
        title = slide.shapes.title
        shapes = list(_visible(slide.shapes))
        has_text = any(_in_one_line(shape.element) or hasattr(shape, "has_chart") for shape in shapes)
        if not has_text and slide.element.find(".//{*}pic") is not None:
            composer.unread.append(f"slide {number} has only pictures, which are not read")
        if has_text or slide.has_notes_slide:
            composer.heading(1, ("" if title is None else _in_one_line(title.element)) or f"Slide {number}")
        for shape in shapes:
            if title is None or shape.element is not title.element:
                _add_shape(composer, shape)
        notes = slide.notes_slide.notes_placeholder if slide.has_notes_slide else None
        if notes is not None and _in_one_line(notes.element):
            composer.heading(2, "Speaker's notes")
            for text, depth in paragraphs_in(notes.element):
                composer.paragraph(text, depth)
    return composer.document(by_convention_too=False)
