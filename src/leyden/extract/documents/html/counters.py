"""The numbers of lists, and those that CSS's counters put before an element."""

import re

import tinycss2

from leyden.extract.documents.html.styles import Style
from leyden.extract.documents.typography import alphabetic, roman

_TYPES = {"1": "decimal", "a": "lower-alpha", "A": "upper-alpha", "i": "lower-roman", "I": "upper-roman"}
_KNOWN = re.compile(r"none|disc|circle|square|decimal(?:-leading-zero)?|(?:lower|upper)-\w+")
_CHANGE = re.compile(r"([a-z_][\w-]*)(?:\s+(-?\d{1,9}))?")
BULLETS = ("disc", "circle", "square")


def list_type(style: Style, attribute: str | None) -> str | None:
    found = _KNOWN.search(style.get("list-style-type") or style.get("list-style", ""))
    return found[0] if found else _TYPES.get(attribute or "")


def spelled(number: int, kind: str) -> str:
    if kind.endswith(("alpha", "latin", "roman")):
        text = roman(number) if kind.endswith("roman") else alphabetic(number)
        return text.upper() if kind.startswith("upper") else text
    return f"{number:02}" if kind.endswith("zero") else str(number)


class Counters:
    """A counter lasts until the parent of the element that made it ends."""

    def __init__(self) -> None:
        self._open: dict[str, list[list[int]]] = {}  # by name: each one's depth in the tree, and its value

    def apply(self, style: Style, depth: int) -> None:
        for name, value in _CHANGE.findall(style.get("counter-reset", "")):
            outer = [one for one in self._open.get(name, []) if one[0] < depth]
            self._open[name] = [*outer, [depth, int(value or 0)]]
        for name, value in _CHANGE.findall(style.get("counter-increment", "")):
            self._open[name] = self._open.get(name) or [[depth, 0]]
            self._open[name][-1][1] += int(value or 1)

    def leave(self, depth: int) -> None:
        for counters in self._open.values():
            while counters and counters[-1][0] > depth:
                counters.pop()

    def text_of(self, content: str) -> str:
        text = ""
        for token in tinycss2.parse_component_value_list(content):
            if token.type == "string":
                text += re.sub("[\ue000-\uf8ff]", "", token.value)  # an icon font's pictures
            elif token.type == "function" and token.lower_name in ("counter", "counters"):
                name, *kinds = [one.value.lower() for one in token.arguments if one.type == "ident"] or [""]
                separator = "".join(one.value for one in token.arguments if one.type == "string")
                values = [value for _, value in self._open.get(name) or [[0, 0]]]
                shown = values if token.lower_name == "counters" else values[-1:]
                text += separator.join(spelled(value, "".join(kinds)) for value in shown)
        return text
