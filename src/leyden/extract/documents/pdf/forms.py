"""The values in a form's fields, and text that was typed onto a page. Neither is a part of the page's own content."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pdfminer.pdftypes import resolve1
from pdfminer.utils import apply_matrix_pt, decode_text

from leyden.extract.documents.pdf.marks import Glyph
from leyden.extract.documents.typography import TICKED, UNTICKED

_UNSEEN = 1 << 1 | 1 << 5  # an annotation's flags Hidden and NoView
_PASSWORD, _PUSH_BUTTON = 1 << 13, 1 << 16  # a field's flags
_MOST_PARENTS = 32
_USUAL_SIZE = 10
_TALLEST_LINE = 26


@dataclass(frozen=True)
class Box:
    left: float
    top: float
    right: float
    bottom: float

    def holds(self, x: float, y: float) -> bool:
        return self.left <= x <= self.right and self.top <= y <= self.bottom


def _text(value: Any) -> str:
    value = resolve1(value)
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    if hasattr(value, "get_data"):
        value = value.get_data()
    if isinstance(value, bytes):
        return value[3:].decode(errors="replace") if value.startswith(b"\xef\xbb\xbf") else decode_text(value)
    return str(getattr(value, "name", value or ""))


def _inherited(field: dict[str, Any], key: str) -> Any:
    for _ in range(_MOST_PARENTS):
        if key in field or not isinstance(parent := resolve1(field.get("Parent")), dict):
            break
        field = parent
    return resolve1(field.get(key))


def _value(widget: dict[str, Any]) -> str:
    kind, flags = _text(_inherited(widget, "FT")), _inherited(widget, "Ff") or 0
    value = _text(_inherited(widget, "V"))
    if kind == "Sig" or flags & (_PUSH_BUTTON if kind == "Btn" else _PASSWORD):
        return ""
    if kind == "Btn":
        return UNTICKED if _text(widget.get("AS") or value) in ("", "Off") else TICKED
    options = [resolve1(option) for option in _inherited(widget, "Opt") or ()]
    labels = {_text(option[0]): _text(option[-1]) for option in options if isinstance(option, list) and option}
    return labels.get(value, value)


def _box(page: Any, numbers: list[Any]) -> Box:
    """From the page's own coordinates, in which y runs upwards and the page may be turned."""
    left, bottom, right, top = page.page_obj.mediabox
    matrix = {
        90: (0, -1, 1, 0, -bottom, right),
        180: (-1, 0, 0, -1, right, top),
        270: (0, 1, -1, 0, top, -left),
    }.get(page.rotation, (1, 0, 0, 1, -left, -bottom))
    values = [float(resolve1(number)) for number in numbers]
    xs, ys = zip(
        *(apply_matrix_pt(matrix, point) for point in zip(values[::2], values[1::2], strict=False)), strict=True
    )
    x, y = page.mediabox[0], page.mediabox[3]
    return Box(x + min(xs), y - max(ys), x + max(xs), y - min(ys))


def _annotations(page: Any, *kinds: str) -> Iterator[dict[str, Any]]:
    for reference in resolve1(page.page_obj.annots) or ():
        one = resolve1(reference)
        is_wanted = isinstance(one, dict) and _text(one.get("Subtype")) in kinds and "Rect" in one
        if is_wanted and not (resolve1(one.get("F")) or 0) & _UNSEEN:
            yield one


def filled_in(page: Any) -> Iterator[Glyph]:
    """Each value as one word, on the line of its label."""
    for one in _annotations(page, "Widget", "FreeText"):
        is_a_field = _text(one["Subtype"]) == "Widget"
        if text := " ".join((_value(one) if is_a_field else _text(one.get("Contents"))).split()):
            box = _box(page, resolve1(one["Rect"]))
            middle = box.top + min(box.bottom - box.top, _TALLEST_LINE) / 2
            right = min(box.right, box.left + _USUAL_SIZE * len(text) / 2 + _USUAL_SIZE)
            yield Glyph(f" {text} ", box.left, right, middle + _USUAL_SIZE / 3, _USUAL_SIZE)


def struck_out(page: Any) -> Iterator[Box]:
    """What a reviewer's annotations strike out, line by line."""
    for one in _annotations(page, "StrikeOut"):
        corners = resolve1(one.get("QuadPoints"))
        lines = [corners[at : at + 8] for at in range(0, len(corners), 8)] if corners else [resolve1(one["Rect"])]
        yield from (_box(page, line) for line in lines)
