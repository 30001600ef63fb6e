"""Running headers, footers and page numbers, which a reader passes over."""

import re
from collections.abc import Iterator, Sequence

from leyden.extract.documents.pdf.marks import Page, Row, rows_of, text_of

_MARGIN = 0.125  # of a page's height
_MOST_ROWS = 4
_SET_OFF = 1.7  # times the font's size, from one baseline to the next
_NEARBY_PAGES = 2  # left and right pages may differ
_PAGE_NUMBER = re.compile(r"(?i:page|seite|página|p\.) ?\d+( ?(of|/|von|de|sur) ?\d+)?|[-\u2013] ?\d+ ?[-\u2013]")
_NUMBER = re.compile(r"\d{1,9}|\b[ivx]+$")


def _set_off(rows: list[Row], from_the_edge: Sequence[float], body_size: float) -> list[Row]:
    """The rows up to the last gap in the margin. `rows` come from the edge inwards."""
    count = 0
    for n, row in enumerate(rows[:_MOST_ROWS]):
        if from_the_edge[n] > _MARGIN or n + 1 == len(rows) or any(one.cells for one in row):
            break
        following = rows[n + 1][0]
        gap = min(abs(following.baseline + end - row[0].baseline) for end in (0, following.height))
        if gap > _SET_OFF * max(row[0].size, body_size) or row[0].size < 0.9 * min(following.size, body_size):
            count = n + 1
    return rows[:count]


def _candidates(page: Page, body_size: float) -> Iterator[Row]:
    rows = rows_of(page.fragments)
    shares = [row[0].baseline / page.height for row in rows]
    yield from _set_off(rows, shares, body_size)
    yield from _set_off(rows[::-1], [1 - share for share in reversed(shares)], body_size)


def _repeats(row: Row, other: Row, pages_later: int, body_size: float) -> bool:
    """In the same place, with the same words, and with numbers that stay or that count the pages."""
    text, other_text = text_of(row), text_of(other)
    if abs(row[0].baseline - other[0].baseline) > row[0].size:
        return False
    if _NUMBER.sub("", text).split() != _NUMBER.sub("", other_text).split():
        return False
    numbers = zip(_NUMBER.findall(text), _NUMBER.findall(other_text), strict=False)
    steps = [int(b) - int(a) for a, b in numbers if a.isdigit() and b.isdigit() and a != b]
    is_like_the_body = row[0].size > 0.95 * body_size and (
        text.endswith(".") or row[0].bold or row[0].size > 1.1 * body_size
    )
    if steps and is_like_the_body:  # as where each page begins with the next clause
        return False
    return steps in ([], [pages_later]) and not (is_like_the_body and text.endswith("."))


def remove_running_text(pages: list[Page], body_size: float) -> None:
    candidates = [list(_candidates(page, body_size)) for page in pages]
    turned = [set(page.turned) for page in pages]
    for number, page in enumerate(pages):
        nearby = [n for n in range(max(0, number - _NEARBY_PAGES), number + _NEARBY_PAGES + 1) if n != number]
        nearby = [n for n in nearby if n < len(pages)]
        running = set()
        for row in candidates[number]:
            text = text_of(row)
            repeats = any(_repeats(row, other, n - number, body_size) for n in nearby for other in candidates[n])
            if repeats or _PAGE_NUMBER.fullmatch(text) or text == str(number + 1):
                running |= set(map(id, row))
        page.fragments = [one for one in page.fragments if id(one) not in running]
        page.turned = [text for text in page.turned if not any(text in turned[n] for n in nearby)]
