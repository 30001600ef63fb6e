"""An HTML table's cells, in their places."""

import re
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element

from leyden.extract.documents.composer import MOST_CELLS, Cell
from leyden.extract.documents.document import UnreadableError

_MOST_COLSPAN = 1000  # as in browsers
_NEVER_IN_A_CELL = {"table", "h1", "h2", "h3", "h4", "h5", "h6"}


def _rows_of(table: Element) -> list[Element]:
    return [row for child in table for row in ([child] if child.tag == "tr" else child) if row.tag == "tr"]


def is_for_layout(table: Element) -> bool:
    """Its cells then hold ordinary paragraphs."""
    rows = _rows_of(table)
    if table.get("role") in ("presentation", "none") or all(len(row) < 2 for row in rows):
        return True
    if any(cell.tag == "th" for row in rows for cell in row):
        return False
    return any(inner.tag in _NEVER_IN_A_CELL for row in rows for inner in row.iter())


def _span(element: Element, name: str) -> int | None:
    found = re.match(r"\s*(\d{1,9})", element.get(name, ""))
    return int(found[1]) if found else None


@dataclass
class Grid:
    rows: list[list[Cell | None]] = field(default_factory=list)
    header_rows: int = 0
    _from_above: dict[int, tuple[Cell, int]] = field(default_factory=dict)  # by column: a cell, and its last row
    _size: int = 0

    def new_group(self) -> None:
        """No cell spans from a table's head into its body."""
        self._from_above = {}

    def new_row(self, is_header: bool) -> None:
        if is_header and self.header_rows == len(self.rows):
            self.header_rows += 1
        self._from_above = {at: one for at, one in self._from_above.items() if one[1] >= len(self.rows)}
        width = max(self._from_above, default=-1) + 1
        self._count(width)
        self.rows.append([self._from_above[at][0] if at in self._from_above else None for at in range(width)])

    def add(self, element: Element, text: str) -> None:
        row, cell = self.rows[-1], Cell(text)
        first = next((at for at, taken in enumerate(row) if taken is None), len(row))
        columns = range(first, first + min(_span(element, "colspan") or 1, _MOST_COLSPAN))
        self._count(len(columns))
        row[columns.start : columns.stop] = [cell] * len(columns)
        rows = _span(element, "rowspan")
        if rows not in (None, 1):  # 0 is all that follow
            self._from_above |= dict.fromkeys(columns, (cell, len(self.rows) + (rows or MOST_CELLS) - 2))

    def _count(self, cells: int) -> None:
        self._size += cells
        if self._size > MOST_CELLS:
            raise UnreadableError(f"a table has more than the limit of {MOST_CELLS:,} cells")
