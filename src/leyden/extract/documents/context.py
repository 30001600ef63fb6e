"""The text that governs a place in a document: the lead-ins of the lists around it, and the header of its table."""

import re
from bisect import bisect_right
from dataclasses import dataclass

from leyden.extract.documents.document import Document
from leyden.extract.documents.typography import ITEM_MARKER

_LINE = re.compile(r"^(?P<indent>[^\S\n]*)(?P<words>\S.*)", re.MULTILINE)
_SENTENCE_END = re.compile(r"(?<=[^\W\d_]{3}[.!?])\s+(?=[^a-z])|(?<=。)")
_LEADS_IN = re.compile(r"(?:[:\uff1a\u2014-]|;(?: and| or)?)$")
_TABLE_RULE = re.compile(r"[|: -]*\|[|: -]*")
_LONGEST_LEAD_IN = 400
_LONGEST_HEADER = 1200
_MOST_LEVELS = 6


@dataclass
class _Unit:
    """A paragraph, an item of a list, or a row of a table."""

    start: int
    end: int
    indent: int
    marker: re.Match[str] | None
    is_row: bool
    governed_by: tuple[str, ...] = ()


@dataclass(frozen=True)
class _OpenList:
    indent: int
    style: str
    count: str  # of its latest item
    lead_in: str


def _units(document: Document) -> list[_Unit]:
    edges = {edge for heading in document.headings for edge in (heading.start, heading.end)}
    units: list[_Unit] = []
    for line in _LINE.finditer(document.text):
        words = line["words"]
        adjoins = bool(units) and line.start() == units[-1].end + 1 and line.start() not in edges
        after_a_row = adjoins and units[-1].is_row
        if adjoins and _TABLE_RULE.fullmatch(words):  # Markdown's rows need no bar at their start
            units[-1].is_row = True
        is_row = words.startswith("|") or (after_a_row and "|" in words) or bool(_TABLE_RULE.fullmatch(words))
        marker = None if is_row else ITEM_MARKER.match(words)
        if adjoins and not (marker or is_row or after_a_row):
            units[-1].end = line.end()
        else:
            units.append(_Unit(line.start(), line.end(), len(line["indent"].expandtabs(4)), marker, is_row))
    return units


def _shortened(text: str, most: int) -> str:
    """Both ends matter: who shall not, and what is introduced."""
    text = " ".join(text.split())
    return text if len(text) <= most else f"{text[: most * 2 // 3]} … {text[-most // 3 :]}"


def _last_sentence(text: str) -> str:
    return _shortened(_SENTENCE_END.split(text.strip())[-1] or text, _LONGEST_LEAD_IN)


def _style(marker: re.Match[str], lists: list[_OpenList]) -> tuple[str, str]:
    """What the items of one list have in common, and this item's count."""
    count = marker["count"] or marker["decimal"] or ""
    if marker["bullet"]:
        return marker["bullet"].replace("☑", "☐").replace("☒", "☐"), count
    if count[0].isdigit():
        return ("1" + ".1" * count.count(".") if "." in count else f"{marker['opening']}1{marker['closing']}"), count
    frame = f"{marker['opening']}{'A' if count.isupper() else 'a'}{marker['closing']}"
    follows_a_letter = any(one.style == frame and chr(ord(one.count[-1]) + 1) == count for one in lists)
    is_roman = not follows_a_letter and count.lower() != "l" and set(count.lower()) <= set("ivxl")
    return (f"roman {frame}" if is_roman else frame), count


class Governors:
    def __init__(self, document: Document) -> None:
        self._text = document.text
        self._units = _units(document)
        self._starts = [unit.start for unit in self._units]
        self._headings = {heading.start: heading for heading in document.headings}
        self._find()

    def at(self, position: int) -> tuple[str, ...]:
        """Outermost first. It holds only what stands before that place."""
        unit = self._units[max(0, bisect_right(self._starts, position) - 1)]
        before = self._text[max(unit.start, position - 20 * _LONGEST_LEAD_IN) : position]
        begun_sentence = _SENTENCE_END.split(before + "X")[-1][:-1]
        if not begun_sentence.strip():
            return unit.governed_by
        return *unit.governed_by, _shortened(begun_sentence, _LONGEST_LEAD_IN)

    def _words(self, unit: _Unit | None) -> str:
        return self._text[unit.start : unit.end].strip() if unit else ""

    def _lead_in(self, previous: _Unit | None, of_a_heading: bool) -> str:
        """What stands before a numbered heading leads in to it only if it is plainly unfinished."""
        words = self._words(previous)
        heading = previous and self._headings.get(previous.start)
        is_only_a_heading = heading and (heading.end > heading.start or len(words) <= len(heading.title))
        if (previous and previous.is_row) or is_only_a_heading:
            return ""
        return _last_sentence(words) if not of_a_heading or _LEADS_IN.search(words) else ""

    def _find(self) -> None:
        lists: list[_OpenList] = []
        table: tuple[str, ...] = ()
        own: tuple[str, ...]
        previous = None
        for unit in self._units:
            heading = self._headings.get(unit.start)
            if unit.is_row:
                if not (previous and previous.is_row and previous.end + 1 == unit.start):
                    caption = self._lead_in(previous, of_a_heading=False)
                    table = caption, _shortened(self._words(unit), _LONGEST_HEADER)
                own = table[:1] if table[-1] == _shortened(self._words(unit), _LONGEST_HEADER) else table
            else:
                own = ()
                lists = [] if heading and heading.end > heading.start else self._lists_around(unit, previous, lists)
            lead_ins = [one.lead_in for one in lists[-_MOST_LEVELS:]]
            unit.governed_by = tuple(dict.fromkeys(filter(None, (*lead_ins, *own))))
            previous = unit

    def _lists_around(self, unit: _Unit, previous: _Unit | None, lists: list[_OpenList]) -> list[_OpenList]:
        if unit.marker:
            style, count = _style(unit.marker, lists)
        elif previous and not previous.is_row and _LEADS_IN.search(self._words(previous)):
            if lists and lists[-1].style and self._words(previous)[-1] != ":":
                return lists  # such as "or", or the words that close a list
            style, count = "", ""  # items need no markers
        else:
            return [one for one in lists if one.indent < unit.indent]
        lists = [one for one in lists if one.indent <= unit.indent + 1]  # numbers may be aligned on the right
        for place, one in enumerate(lists):
            if one.style == style and one.indent >= unit.indent - 1:
                return [*lists[:place], _OpenList(unit.indent, style, count, one.lead_in)]
        lead_in = self._lead_in(previous, of_a_heading=unit.start in self._headings)
        return [*lists[-_MOST_LEVELS:], _OpenList(unit.indent, style, count, lead_in)]
