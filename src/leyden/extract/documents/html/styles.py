"""The properties of CSS that decide what a reader sees. Only a page's own styles count, and no linked ones."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeAlias

import cssselect2
import tinycss2

Style: TypeAlias = dict[str, str]
_PROPERTIES = {
    "display", "visibility", "opacity", "font-size", "text-decoration", "text-decoration-line", "vertical-align",
    "list-style", "list-style-type", "white-space", "position", "top", "left", "text-indent", "height", "max-height",
    "overflow", "clip", "color", "background", "background-color", "margin-left", "margin-right", "padding-left",
    "padding-right", "content", "counter-reset", "counter-increment",
}  # fmt: skip
_ZERO = re.compile(r"0*\.?0+[a-z%]*")
_FAR_AWAY = re.compile(r"-\d{4,}|-999")
_COLOUR_NAMES = {"white": "#ffffff", "#fff": "#ffffff", "black": "#000000", "#000": "#000000"}
_FOR_A_SCREEN = re.compile(r"(only )?(all|screen)?(\s*,.*)?|.*,\s*(all|screen)")


def _declarations(content: Any) -> list[tuple[bool, str, str]]:
    """Each with whether it is important."""
    found = []
    for one in tinycss2.parse_blocks_contents(content, skip_comments=True, skip_whitespace=True):
        if one.type == "declaration" and one.lower_name in _PROPERTIES:
            value = tinycss2.serialize(one.value).strip()
            found.append((one.important, one.lower_name, value if one.lower_name == "content" else value.lower()))
    return found


def _rules(sheet: Any) -> Iterator[Any]:
    for rule in tinycss2.parse_rule_list(sheet, skip_comments=True, skip_whitespace=True):
        if rule.type == "qualified-rule":
            yield rule
        elif rule.type == "at-rule" and rule.lower_at_keyword == "media" and rule.content:
            yield from _rules(rule.content) if _is_for_a_screen(tinycss2.serialize(rule.prelude)) else ()


def _is_for_a_screen(media: str) -> bool:
    return bool(_FOR_A_SCREEN.fullmatch(media.strip().lower()))


class Stylesheets:
    def __init__(self, root: Any) -> None:
        self._matcher = cssselect2.Matcher()
        for sheet in root.iter("style"):
            if _is_for_a_screen(sheet.get("media", "")):
                for rule in _rules((sheet.text or "").replace("<!--", "").replace("-->", "")):
                    self._add(rule)

    def _add(self, rule: Any) -> None:
        if declarations := _declarations(rule.content):
            with suppress(cssselect2.SelectorError):  # browsers pass over what they do not know, too
                for selector in cssselect2.compile_selector_list(rule.prelude):
                    self._matcher.add_selector(selector, declarations)

    def of(self, element: Any) -> tuple[Style, Style]:
        """An element's own style, and that of its ::before."""
        cascades: dict[str | None, list[tuple[bool, str, str]]] = {None: [], "before": []}
        for _, _, pseudo, declarations in self._matcher.match(element):
            cascades.get(pseudo, []).extend(declarations)
        if inline := element.etree_element.get("style"):
            cascades[None] += _declarations(inline)
        own, before = (
            {name: value for _, name, value in sorted(cascade, key=lambda one: one[0])} for cascade in cascades.values()
        )
        return own, before


def is_zero(length: str | None) -> bool:
    return bool(length and _ZERO.fullmatch(length))


def is_struck_out(style: Style) -> bool:
    return "line-through" in style.get("text-decoration", "") + style.get("text-decoration-line", "")


def removes_all_within(style: Style) -> bool:
    """Unlike `visibility` and a font's size, which an element inside may set again."""
    is_placed = style.get("position") in ("absolute", "fixed", "relative")
    offsets = [style.get("text-indent", ""), *(style.get(side, "") for side in ("left", "top") if is_placed)]
    is_flat = is_zero(style.get("height")) or is_zero(style.get("max-height"))
    return (
        style.get("display") == "none"
        or is_zero(style.get("opacity"))
        or any(map(_FAR_AWAY.match, offsets))
        or (is_flat and style.get("overflow") == "hidden")
        or bool(re.fullmatch(r"rect\(([01](px)?[, ]*){4}\)", style.get("clip", "")))
    )


def colour(value: str | None) -> str | None:
    return value and _COLOUR_NAMES.get(value.lower(), value.lower())
