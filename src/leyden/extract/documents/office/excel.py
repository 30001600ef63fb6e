"""XLSX: each visible sheet under its name, with its cells as they are shown."""

import io
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from typing import Any

import openpyxl
from docx.opc.package import OpcPackage
from docx.oxml import parse_xml
from openpyxl.cell.rich_text import CellRichText, TextBlock

from leyden.extract.documents import typography
from leyden.extract.documents.composer import MOST_CELLS, Cell, Composer
from leyden.extract.documents.document import Document, UnreadableError
from leyden.extract.documents.office.drawings import paragraphs_in
from leyden.extract.documents.office.number_formats import shown

_RELATION_ID = "{http://schemas.openxmlformats.org/officeDocument/2006/relationships}id"
_Row = dict[int, Cell]  # by column


def _in_its_font(text: str, font: Any) -> str:
    if font.strike:
        return ""
    return {"superscript": typography.raised, "subscript": typography.lowered}.get(font.vertAlign, str)(text)


def _text(cell: Any) -> str:
    if not isinstance(cell.value, CellRichText):
        return _in_its_font(shown(cell.value, cell.number_format), cell.font)
    parts = [(part.text, part.font) if isinstance(part, TextBlock) else (part, cell.font) for part in cell.value]
    return "".join(_in_its_font(str(text), font) for text, font in parts)


def _cells(sheet: Any) -> dict[tuple[int, int], Any]:
    """Only those that exist. The public ways to go through a sheet would make every cell up to its furthest one."""
    cells: dict[tuple[int, int], Any] = sheet._cells
    return cells


def _visible_rows(sheet: Any) -> dict[int, _Row]:
    hidden_rows = {number for number, row in sheet.row_dimensions.items() if row.hidden}
    spans = [range(one.min, one.max + 1) for one in sheet.column_dimensions.values() if one.hidden]
    hidden_columns = {number for span in spans for number in span}
    texts = {place: _text(cell) for place, cell in _cells(sheet).items() if cell.value is not None}
    cells = {place: Cell(text) for place, text in texts.items() if text.strip()}
    for merged in sheet.merged_cells.ranges:
        if first := cells.get((merged.min_row, merged.min_col)):
            places = product(range(merged.min_row, merged.max_row + 1), range(merged.min_col, merged.max_col + 1))
            cells |= dict.fromkeys(places, first)
    rows: defaultdict[int, _Row] = defaultdict(dict)
    for (row, column), cell in cells.items():
        if row not in hidden_rows and column not in hidden_columns:
            rows[row][column] = cell
    return dict(sorted(rows.items()))


def _is_a_line(row: _Row) -> bool:
    return len(set(row.values())) == 1


def _has_no_figure(row: _Row) -> bool:
    return not any(cell.text.lstrip("-($€£ ")[:1].isdigit() for cell in row.values())


def _groups(rows: dict[int, _Row]) -> Iterator[list[_Row]]:
    """Tables, and lines of text. After a blank row a table goes on, unless a title or another header follows."""
    table: list[_Row] = []
    for number, row in rows.items():
        after_a_gap = number - 1 not in rows
        had_figures = bool(table) and not _has_no_figure(table[-1])
        if table and after_a_gap and (_is_a_line(row) or had_figures) and _has_no_figure(row):
            header = table[0]
            following = rows.get(number + 1)
            is_a_subheading = _is_a_line(row) and following and not _has_no_figure(following) and len(header) > 1
            if not is_a_subheading:
                yield table
                table = []
        if not table and _is_a_line(row):
            yield [row]
        else:
            table.append(row)
    if table:
        yield table


def _add(composer: Composer, rows: list[_Row]) -> None:
    columns = sorted({column for row in rows for column in row})
    if len(columns) * len(rows) > MOST_CELLS:
        raise UnreadableError(f"a table has more than the limit of {MOST_CELLS:,} cells")
    if len(rows) == 1 and _is_a_line(rows[0]):
        composer.paragraph(rows[0][columns[0]].text)
        return
    header_is_merged = len(set(rows[0].values())) < len(rows[0])
    composer.table([[row.get(column) for column in columns] for row in rows], 2 if header_is_merged else 1)


def _uncalculated(values: Any, formulas: Any) -> int:
    """Formulas whose result is not in the file, as when a program has written it. An empty text is a result."""
    results = _cells(values)
    places = (place for place, cell in _cells(formulas).items() if cell.data_type == "f")
    return sum(results[place].value is None and results[place].data_type == "n" for place in places)


def _text_boxes(data: bytes) -> dict[str, list[tuple[str, int]]]:
    """Their paragraphs, by sheet. openpyxl drops them."""
    book: Any = OpcPackage.open(io.BytesIO(data)).main_document_part
    found = {}
    for sheet in parse_xml(book.blob).iter("{*}sheet"):
        relations = book.rels[sheet.get(_RELATION_ID)].target_part.rels.values()
        drawings = [parse_xml(one.target_part.blob) for one in relations if one.reltype.endswith("/drawing")]
        shapes: list[Any] = [shape for drawing in drawings for shape in drawing.iter("{*}sp")]
        visible = [shape for shape in shapes if shape.find(".//{*}cNvPr").get("hidden") not in ("1", "true")]
        found[str(sheet.get("name"))] = [paragraph for shape in visible for paragraph in paragraphs_in(shape)]
    return found


def read_excel(data: bytes) -> Document:
    book = openpyxl.load_workbook(io.BytesIO(data), data_only=True, rich_text=True, keep_links=False)
    formulas = openpyxl.load_workbook(io.BytesIO(data), keep_links=False)
    text_boxes = _text_boxes(data)
    composer = Composer()
    for sheet in book.worksheets:
        if sheet.sheet_state != "visible":
            continue
        rows = _visible_rows(sheet)
        if rows or text_boxes[sheet.title]:
            composer.heading(1, sheet.title)
        for group in _groups(rows):
            _add(composer, group)
        for text, depth in text_boxes[sheet.title]:
            composer.paragraph(text, depth)
        if count := _uncalculated(sheet, formulas[sheet.title]):
            composer.unread.append(f"sheet {sheet.title} has formulas without results ({count:,}); open and save it")
    return composer.document(by_convention_too=False)
