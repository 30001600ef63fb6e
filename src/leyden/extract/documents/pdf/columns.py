"""The order in which a page is read: across what spans it, and down each of its columns."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from statistics import median

from leyden.extract.documents.pdf.marks import Fragment, Row, rows_of

_LEAST_GUTTER = 6
_INDENT = 3  # points by which the starts of a column's lines may differ
_LEAST_LINES = 3
_LEAST_CHARACTERS = 20  # in a line of running text
_BREAK = 3  # times the font's size: so wide a gap across both columns ends them


def _crosses(row: Row, edge: float) -> bool:
    return any(one.left < edge - _INDENT and one.right > edge - _INDENT - _LEAST_GUTTER / 2 for one in row)


def _is_running_text(lines: list[Fragment], must_be_wrapped: bool) -> bool:
    """A table's column has short entries, or ones that each begin anew."""
    long = [one for one in lines if len(one.text) >= _LEAST_CHARACTERS]
    if len(long) < max(_LEAST_LINES - (not must_be_wrapped), len(lines) / 2):
        return False
    width = max(one.right - one.left for one in long)
    is_filled = median(one.right - one.left for one in long) > 0.7 * width
    continuations = sum(not (one.text[0].isupper() or one.text[0].isdigit()) for one in long)
    return is_filled and (not must_be_wrapped or continuations >= max(1, len(long) / 5))


def _trimmed(rows: list[Row], band: list[int], edge: float) -> range:
    """Without the lines on the left that stand apart, before or after the columns."""
    on_the_right = [n for n in band if rows[n][-1].left >= edge - _INDENT]
    if not on_the_right:
        return range(0)
    first, last = on_the_right[0], on_the_right[-1]

    def adjoins(n: int) -> bool:
        return rows[n + 1][0].baseline - rows[n][0].baseline < _BREAK * rows[n][0].size

    while first > band[0] and adjoins(first - 1):
        first -= 1
    while last < band[-1] and adjoins(last):
        last += 1
    return range(first, last + 1)


def _columns(rows: list[Row]) -> tuple[range, float] | None:
    """Some rows that have a column of running text, and where the next column begins."""
    starts = Counter(round(one.left) for row in rows for one in row if len(one.text) >= _LEAST_CHARACTERS)
    for edge in sorted(edge for edge in starts if starts[edge] + starts[edge + 1] >= _LEAST_LINES - 1):
        for crosses, numbers in groupby(range(len(rows)), lambda n, edge=edge: _crosses(rows[n], edge)):  # type: ignore[misc]
            band = range(0) if crosses else _trimmed(rows, list(numbers), edge)
            before = [[one for one in rows[n] if one.left < edge - _INDENT] for n in band]
            beyond = [[one for one in rows[n] if one.left >= edge - _INDENT] for n in band]
            left = [max(part, key=lambda one: len(one.text)) for part in before if part]
            right = [max(part[:2], key=lambda one: len(one.text)) for part in beyond if part]
            if _is_running_text(left, must_be_wrapped=True) and _is_running_text(right, must_be_wrapped=False):
                return band, edge - _INDENT
    return None


def regions(fragments: list[Fragment]) -> Iterator[list[Row]]:
    """Each is read from the top down."""
    rows = rows_of(fragments)
    found = _columns(rows)
    if not found:
        yield from [rows] if rows else []
        return
    band, edge = found
    within = [one for n in band for one in rows[n]]
    yield from regions([one for row in rows[: band.start] for one in row])
    yield from regions([one for one in within if one.left < edge])
    yield from regions([one for one in within if one.left >= edge])
    yield from regions([one for row in rows[band.stop :] for one in row])
