"""Tables that have no rules, and are known by cells that line up."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from leyden.extract.documents.composer import Cell
from leyden.extract.documents.pdf.marks import Fragment, Row
from leyden.extract.documents.typography import ITEM_MARKER

_Span = tuple[float, float]
_LEAST_GUTTER = 4
_WIDEST_LEADING = 3.2  # times the font's size
_WRAPPED = 1.35  # a line that follows more closely than this may go on with the cell above


def _with_markers_joined(row: Row) -> Row:
    """An item's number stands apart from its text, and a currency's sign from its amount, but neither is a cell."""
    joined: Row = []
    for one in row:
        last = joined[-1] if joined else None
        is_a_marker = last and len(joined) == 1 and len(row) == 2 and ITEM_MARKER.fullmatch(f"{last.text} ")
        if last and not one.cells and (is_a_marker or last.text in ("$", "€", "£", "¥")):
            joined[-1] = replace(one, text=f"{last.text} {one.text}", left=last.left)
        else:
            joined.append(one)
    return joined


def _merged(columns: list[_Span], row: Row) -> list[_Span]:
    merged: list[_Span] = []
    for left, right in sorted([*columns, *((one.left, one.right) for one in row)]):
        if merged and left < merged[-1][1] + _LEAST_GUTTER:
            merged[-1] = merged[-1][0], max(right, merged[-1][1])
        else:
            merged.append((left, right))
    return merged


def _extent(rows: list[Row], first: int) -> tuple[int, list[_Span]]:
    """How far rows line up with the first, and their columns."""
    columns = _merged([], rows[first])
    last = first
    for n in range(first + 1, len(rows)):
        row, merged = rows[n], _merged(columns, rows[n])
        leading = (row[0].baseline - rows[n - 1][0].baseline) / row[0].size
        closes_a_gutter = any(sum(left <= a and b <= right for a, b in columns) > 1 for left, right in merged)
        if row[0].cells or leading > _WIDEST_LEADING or closes_a_gutter or len(merged) < len(row):
            break
        if len(row) == 1 and (row[0].size > 1.1 * rows[first][0].size or len(merged) > len(columns) or n > last + 2):
            break
        columns = merged
        is_the_last_row = len(row) > 1 or (leading < _WRAPPED and last == n - 1 and not row[0].text.endswith("."))
        last = n if is_the_last_row or (last == n - 1 and row[0].left >= columns[1][0]) else last
    columns = []
    for row in rows[first : last + 1]:
        columns = _merged(columns, row)
    return last + 1, columns


def _is_justified_text(rows: list[Row], columns: list[_Span]) -> bool:
    """Its wide spaces can line up by chance."""
    widest_gutter = max(after[0] - before[1] for before, after in pairwise(columns))
    return sum(len(row) > 1 for row in rows) < 3 and widest_gutter < rows[0][0].size


def _table(rows: list[Row], columns: list[_Span]) -> Fragment:
    lefts = [left for left, _ in columns]
    texts: list[list[str]] = []
    for n, row in enumerate(rows):
        placed = [""] * len(columns)
        for one in row:
            column = bisect_right(lefts, one.left) - 1
            placed[column] = f"{placed[column]} {one.text}".strip()
        is_close = n and (row[0].baseline - rows[n - 1][0].baseline) / row[0].size < _WRAPPED
        if is_close and all(text[0].islower() for text in placed if text) and not all(placed):
            texts[-1] = [f"{above}\n{text}".strip() for above, text in zip(texts[-1], placed, strict=True)]
        else:
            texts.append(placed)
    first = rows[0][0]
    cells = [[Cell(text) for text in row] for row in texts]
    height = rows[-1][0].baseline - first.baseline
    return Fragment("", lefts[0], columns[-1][1], first.baseline, first.size, cells=cells, height=height)


def with_tables(rows: list[Row]) -> Iterator[Row]:
    """Each table becomes a row of one fragment."""
    rows = [_with_markers_joined(row) for row in rows]
    n = 0
    while n < len(rows):
        row = rows[n]
        is_a_label = row[0].text.endswith(":") and len(row) == 2  # with its value, as in a form
        if len(row) > 1 and not is_a_label and not any(one.cells for one in row) and len(_merged([], row)) > 1:
            end, columns = _extent(rows, n)
            if sum(len(one) > 1 for one in rows[n:end]) > 1 and not _is_justified_text(rows[n:end], columns):
                yield [_table(rows[n:end], columns)]
                n = end
                continue
        yield from ([one] for one in row if one.cells)
        if words := [one for one in row if not one.cells]:
            yield words
        n += 1
