"""Walks a page's tree, and writes down what is shown. There is no recursion, since tags may nest very deeply."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias
from xml.etree.ElementTree import Element

import cssselect2
import tinyhtml5

from leyden.extract.documents import typography
from leyden.extract.documents.composer import Composer, table_lines
from leyden.extract.documents.document import Document
from leyden.extract.documents.html import styles
from leyden.extract.documents.html.counters import BULLETS, Counters, list_type, spelled
from leyden.extract.documents.html.styles import Style, Stylesheets
from leyden.extract.documents.html.tables import Grid, is_for_layout

_BLOCKS = {
    "address", "article", "aside", "blockquote", "body", "caption", "center", "dd", "details", "dialog", "div", "dl",
    "dt", "fieldset", "figcaption", "figure", "footer", "form", "header", "hr", "legend", "li", "main", "menu", "ol",
    "p", "pre", "section", "summary", "table", "td", "th", "tr", "ul", "h1", "h2", "h3", "h4", "h5", "h6",
}  # fmt: skip
_UNSEEN = {
    "head", "script", "style", "template", "noscript", "title", "nav", "svg", "iframe", "datalist", "rt", "rp",
    "annotation", "audio", "video", "canvas", "del", "s", "strike",
}  # fmt: skip
_SPACING = ("margin-left", "margin-right", "padding-left", "padding-right")
_BANNER_NAME = re.compile("cookie|consent|gdpr|onetrust", re.IGNORECASE)
_BANNER_WORDS = re.compile(r"accept|agree|allow|got it|\bok\b|akzept|zustimm|acept|accett", re.IGNORECASE)
_LONGEST_BANNER = 1200
_GAP = "\x1f"  # between boxes that are set apart. It becomes a space, except inside a word
_Steps: TypeAlias = Iterator["_Steps"]  # of one element's visit: each is the visit of a child


@dataclass
class _List:
    kind: str
    number: int
    step: int = 1


@dataclass(frozen=True)
class _Inherited:
    depth: int = 0  # in the tree
    visible: bool = True
    sized: bool = True
    colour: str | None = None
    background: str | None = None
    preformatted: bool = False
    heading: int = 0
    lists: tuple[_List, ...] = ()
    grid: Grid | None = None
    in_a_flex_box: bool = False

    @property
    def shown(self) -> bool:
        return self.visible and self.sized and (self.colour is None or self.colour != self.background)

    def within(self, tag: str, style: Style) -> "_Inherited":
        spaces = style.get("white-space", "pre" if tag in ("pre", "textarea") else None)
        return replace(
            self,
            depth=self.depth + 1,
            visible=style["visibility"] == "visible" if "visibility" in style else self.visible,
            sized=not styles.is_zero(style["font-size"]) if "font-size" in style else self.sized,
            colour=styles.colour(style.get("color")) or self.colour,
            background=styles.colour(style.get("background-color") or style.get("background")) or self.background,
            preformatted=spaces.startswith("pre") if spaces else self.preformatted,
            heading=int(tag[1]) if re.fullmatch("h[1-6]", tag) else self.heading,
            in_a_flex_box=style.get("display", "").endswith(("flex", "grid")),
        )


def _is_a_cookie_banner(element: Element) -> bool:
    """A page about cookies has such names too, but it is longer, or has headings, or asks for nothing."""
    if element.tag in ("html", "body", "main", "article", "p"):
        return False
    if not _BANNER_NAME.search(f"{element.get('id')} {element.get('class')}"):
        return False
    text = " ".join("".join(element.itertext()).split())
    asks = element.find(".//button") is not None or bool(_BANNER_WORDS.search(text))
    return asks and "cookie" in text.lower() and len(text) < _LONGEST_BANNER and element.find(".//h1") is None


def _is_unseen(tag: str, element: Element, style: Style) -> bool:
    return (
        tag in _UNSEEN
        or "hidden" in element.attrib
        or element.get("role") == "navigation"
        or (tag == "dialog" and "open" not in element.attrib)
        or styles.removes_all_within(style)
        or styles.is_struck_out(style)
        or _is_a_cookie_banner(element)
    )


def _field_text(tag: str, element: Element) -> str:
    if tag == "select":
        options = list(element.iter("option"))
        chosen = [one for one in options if "selected" in one.attrib]
        shown = chosen if "multiple" in element.attrib else chosen[-1:] or options[:1]
        return ", ".join("".join(one.itertext()).strip() for one in shown)
    kind = element.get("type", "text").lower()
    if kind in ("checkbox", "radio"):
        return typography.TICKED if "checked" in element.attrib else typography.UNTICKED
    return "" if kind in ("hidden", "password", "submit", "reset", "button", "image") else element.get("value", "")


def _shift_of(tag: str, style: Style) -> str | None:
    """`super` or `sub`. Filings raise their footnotes' marks by position."""
    alignment = style.get("vertical-align")
    if tag in ("sup", "sub") or alignment in ("super", "sub"):
        return "sub" if "sub" in (tag, alignment) else "super"
    top = style.get("top", "")
    is_nudged_up = style.get("position") == "relative" and top.startswith("-")
    return "super" if "font-size" in style and (is_nudged_up or alignment == "top") else None


def _whole_number(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"\s*-?[0-9]{1,9}\s*", text) else None


class _Reader:
    def __init__(self, root: Element) -> None:
        self.composer = Composer()
        self._sheets = Stylesheets(root)
        self._counters = Counters()
        self._pieces: list[str] = []  # of the paragraph that is being written
        self._marker = ""  # of an item whose first text has not come yet
        self._captures = 0  # while there are any, paragraphs are parts of a cell or the like

    def read(self, root: Any) -> None:
        visits = [self._visit(root, _Inherited())]
        while visits:
            if child := next(visits[-1], None):
                visits.append(child)
            else:
                visits.pop()
        self._end_paragraph(_Inherited())

    def _write(self, text: str | None, state: _Inherited) -> None:
        if not (text and state.shown):
            return
        if self._marker and text.strip():
            self._pieces.append(self._marker)
            self._marker = ""
        self._pieces.append(text.replace("\f", "\n") if state.preformatted else re.sub(r"[ \t\n\f]+", " ", text))

    def _take_text(self, start: int = 0) -> str:
        text = "".join(self._pieces[start:])
        del self._pieces[start:]
        return re.sub(rf"(?<=[^\W\d]){_GAP}+(?=[a-z])|{_GAP}+(?=[.,;:)]\D)", "", text).replace(_GAP, " ")

    def _end_paragraph(self, state: _Inherited) -> None:
        if self._captures:
            self._pieces.append(" ")
        elif not (text := self._take_text()).strip():
            return
        elif state.heading:
            self.composer.heading(state.heading, text)
        elif state.preformatted:
            self.composer.verbatim(text.strip("\n").rstrip())
        else:
            self.composer.paragraph(text, max(0, len(state.lists) - 1))

    def _visit(self, wrapper: Any, outer: _Inherited) -> _Steps:
        element, tag = wrapper.etree_element, wrapper.local_name
        style, before = self._sheets.of(wrapper)
        if _is_unseen(tag, element, style):
            if tag == "li" and outer.lists and not styles.removes_all_within(style) and "hidden" not in element.attrib:
                self._item_marker(element, style, outer.lists[-1])  # a struck-out item keeps its number
            return
        state = outer.within(tag, style)
        display = style.get("display", "block" if tag in _BLOCKS else "inline")
        is_block = not display.startswith(("inline", "contents"))
        is_apart = display != "inline" or outer.in_a_flex_box or tag in _BLOCKS or tag in ("button", "label", "img")
        gap = " " if is_apart else _GAP * any(not styles.is_zero(style[side]) for side in _SPACING if side in style)
        if is_block:
            self._end_paragraph(outer)
        self._pieces.append("" if is_block else gap)
        for changes in (style, before):
            self._counters.apply(changes, state.depth)
        if tag == "li" and outer.lists:
            self._marker += self._item_marker(element, style, outer.lists[-1])
        if (content := self._counters.text_of(before.get("content", ""))).strip():
            self._marker += f"{content} "
        yield self._content(wrapper, style, state)
        self._counters.leave(state.depth)
        self._pieces.append(gap)
        if is_block:
            self._marker = ""
            self._end_paragraph(state)

    def _content(self, wrapper: Any, style: Style, state: _Inherited) -> _Steps:
        element, tag = wrapper.etree_element, wrapper.local_name
        if tag == "br":
            self._pieces.append("\n")
        elif tag in ("input", "select"):
            self._write(f" {_field_text(tag, element)} ", state)
        elif tag in ("ol", "ul", "menu"):
            yield self._children(wrapper, replace(state, lists=(*state.lists, self._new_list(element, style))))
        elif tag == "table":
            yield self._table(wrapper, state)
        elif state.grid and tag in ("thead", "tbody", "tfoot", "tr", "td", "th"):
            yield self._part_of_a_table(wrapper, state, state.grid)
        elif tag not in _BLOCKS and (shift := _shift_of(tag, style) or self._script_in_a_formula(wrapper)):
            texts: list[str] = []
            yield self._captured(wrapper, state, texts)
            self._pieces.append((typography.lowered if shift == "sub" else typography.raised)(texts[0]))
        else:
            is_a_denominator = wrapper.index == 1 and wrapper.parent.local_name == "mfrac"
            self._pieces.append("/" if is_a_denominator else "“" if tag == "q" else "")
            yield self._children(wrapper, state)
            self._pieces.append("”" if tag == "q" else "")

    @staticmethod
    def _script_in_a_formula(wrapper: Any) -> str | None:
        scripts = {("msup", 1): "super", ("msub", 1): "sub", ("msubsup", 1): "sub", ("msubsup", 2): "super"}
        return scripts.get((wrapper.parent.local_name, wrapper.index)) if wrapper.parent else None

    def _children(self, wrapper: Any, state: _Inherited) -> _Steps:
        self._write(wrapper.etree_element.text, state)
        wrappers = wrapper.iter_children()
        for child in wrapper.etree_element:
            if isinstance(child.tag, str):  # and not a comment
                yield self._visit(next(wrappers), state)
            self._write(child.tail, state)

    def _captured(self, wrapper: Any, state: _Inherited, texts: list[str]) -> _Steps:
        """Adds the element's text to `texts`, and not to the document."""
        self._pieces.append(self._marker)
        self._marker = ""
        start = len(self._pieces)
        self._captures += 1
        yield self._children(wrapper, state)
        self._captures -= 1
        texts.append(self._take_text(start))

    @staticmethod
    def _new_list(element: Element, style: Style) -> _List:
        kind = list_type(style, element.get("type")) or ("decimal" if element.tag == "ol" else "disc")
        counts_down = "reversed" in element.attrib
        start = _whole_number(element.get("start"))
        if start is None:
            start = len(element.findall("li")) if counts_down else 1
        return _List(kind, start, -1 if counts_down else 1)

    @staticmethod
    def _item_marker(element: Element, style: Style, its_list: _List) -> str:
        given = _whole_number(element.get("value"))
        number = its_list.number if given is None else given
        its_list.number = number + its_list.step
        kind = list_type(style, element.get("type")) or its_list.kind
        if kind == "none" or style.get("display", "list-item") != "list-item":
            return ""
        return f"{typography.BULLET} " if kind in BULLETS else f"{spelled(number, kind)}. "

    def _table(self, wrapper: Any, state: _Inherited) -> _Steps:
        grid = None if is_for_layout(wrapper.etree_element) else Grid()
        yield self._children(wrapper, replace(state, grid=grid))
        if grid and self._captures:
            lines = table_lines(grid.rows, grid.header_rows)
            self._pieces.append("; ".join(line.strip("| ").replace(" | ", ", ") for line in lines))
        elif grid:
            self._end_paragraph(state)
            self.composer.table(grid.rows, grid.header_rows)

    def _part_of_a_table(self, wrapper: Any, state: _Inherited, grid: Grid) -> _Steps:
        element = wrapper.etree_element
        if element.tag in ("td", "th"):
            texts: list[str] = []
            yield self._captured(wrapper, state, texts)
            grid.add(element, texts[0])
            return
        if element.tag == "tr":
            grid.new_row(wrapper.parent.local_name == "thead" or element.find("td") is None)
        else:
            grid.new_group()
        yield self._children(wrapper, state)


def read_html(text: str) -> Document:
    root = tinyhtml5.parse(text, namespace_html_elements=False)
    reader = _Reader(root)
    reader.read(cssselect2.ElementWrapper.from_html_root(root))
    return reader.composer.document()
