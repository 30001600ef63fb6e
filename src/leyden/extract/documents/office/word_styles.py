"""What a paragraph of Word inherits from its styles, and the number that it is shown with."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from leyden.extract.documents.typography import BULLET, roman

W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_LEVELS = 9
_BODY_TEXT_LEVEL = 9


def value(element: Any, path: str) -> str | None:
    """The `val` of what lies at a path such as "numPr/numId". An element without one says "true"."""
    found = None if element is None else element.find("/".join(W + step for step in path.split("/")))
    return None if found is None else str(found.get(f"{W}val", "true"))


def is_on(setting: str | None) -> bool:
    return setting not in (None, "0", "false", "off", "none")


def _children(root: Any, tag: str, key: str) -> dict[str, Any]:
    return {} if root is None else {child.get(W + key): child for child in root.iterchildren(W + tag)}


class Styles:
    def __init__(self, root: Any) -> None:
        self._by_id = _children(root, "style", "styleId")

    def lineage(self, id: str | None) -> Iterator[Any]:
        """A style, and then those that it is based on."""
        seen = set()
        while id in self._by_id and id not in seen:
            seen.add(id)
            yield self._by_id[id]
            id = value(self._by_id[id], "basedOn")

    def of_a_paragraph(self, paragraph: Any, path: str) -> str | None:
        holders = (paragraph, *self.lineage(value(paragraph, "pPr/pStyle")))
        return next(filter(None, (value(holder, f"pPr/{path}") for holder in holders)), None)

    def of_a_run(self, run: Any, paragraph: Any) -> dict[str, str]:
        holders = (run, *self.lineage(value(run, "rPr/rStyle")), *self.lineage(value(paragraph, "pPr/pStyle")))
        settings = (setting for holder in reversed(holders) for setting in holder.iterfind(f"{W}rPr/{W}*"))
        return {setting.tag.removeprefix(W): setting.get(f"{W}val", "true") for setting in settings}

    def heading_level(self, paragraph: Any) -> int | None:
        """A title is 1, and the headings are below it."""
        outline = self.of_a_paragraph(paragraph, "outlineLvl")
        if outline is not None:
            return int(outline) + 2 if int(outline) < _BODY_TEXT_LEVEL else None
        for style in self.lineage(value(paragraph, "pPr/pStyle")):
            if named := re.fullmatch(r"title|heading (\d)", (value(style, "name") or "").lower()):
                return 1 + int(named[1] or 0)
        return None


def _spelled(number: int, form: str | None) -> str:
    if form in ("lowerLetter", "upperLetter") and 0 < number < 1000:
        text = chr(ord("a") + (number - 1) % 26) * ((number - 1) // 26 + 1)  # after z come aa and bb
    elif form in ("lowerRoman", "upperRoman"):
        text = roman(number)
    else:
        return {"none": "", "decimalZero": f"{number:02}"}.get(form or "", str(number))
    return text.upper() if form.startswith("upper") else text


@dataclass(frozen=True)
class Label:
    text: str
    level: int


class Numbering:
    """Lists that share a definition count together, unless one of them says that it starts again."""

    def __init__(self, root: Any, styles: Styles) -> None:
        self._styles = styles
        self._lists = _children(root, "num", "numId")
        self._definitions = _children(root, "abstractNum", "abstractNumId")
        self._counts: dict[str | None, dict[int, int]] = {}  # by definition, and then by level
        self._restarted: set[tuple[str, int]] = set()

    def next_label(self, paragraph: Any) -> Label | None:
        list_id = self._styles.of_a_paragraph(paragraph, "numPr/numId")
        if list_id is None or list_id not in self._lists:
            return None
        definition_id = self._definition_id(list_id)
        overrides = _children(self._lists[list_id], "lvlOverride", "ilvl")
        levels = _children(self._definitions.get(str(definition_id)), "lvl", "ilvl")
        levels |= {at: level for at, one in overrides.items() for level in one.iterchildren(f"{W}lvl")}
        depth = self._depth(paragraph, levels)
        if (level := levels.get(str(depth))) is None:
            return None

        counts = self._counts.setdefault(definition_id, {})
        restart = value(overrides.get(str(depth)), "startOverride")
        for outer in range(depth):
            counts.setdefault(outer, int(value(levels.get(str(outer)), "start") or 0))
        if restart and (list_id, depth) not in self._restarted:
            self._restarted.add((list_id, depth))
            counts[depth] = int(restart)
        else:
            counts[depth] = counts[depth] + 1 if depth in counts else int(restart or value(level, "start") or 0)
        for inner in range(depth + 1, _LEVELS):
            if depth < int(value(levels.get(str(inner)), "lvlRestart") or _LEVELS):
                counts.pop(inner, None)

        def number(placeholder: re.Match[str]) -> str:
            at = int(placeholder[1]) - 1
            form = "decimal" if is_on(value(level, "isLgl")) else value(levels.get(str(at)), "numFmt")
            return _spelled(counts.get(at, 1), form)

        if value(level, "numFmt") == "bullet":
            return Label(BULLET, depth)
        return Label(re.sub(r"%(\d)", number, value(level, "lvlText") or ""), depth)

    def _definition_id(self, list_id: str) -> str | None:
        """A definition may only point to a style of lists, which has the real one."""
        id = value(self._lists[list_id], "abstractNumId")
        for style in self._styles.lineage(value(self._definitions.get(str(id)), "numStyleLink")):
            return value(self._lists.get(str(value(style, "pPr/numPr/numId"))), "abstractNumId")
        return id

    def _depth(self, paragraph: Any, levels: dict[str, Any]) -> int:
        style = value(paragraph, "pPr/pStyle")
        linked = next((at for at, level in levels.items() if style and value(level, "pStyle") == style), None)
        inherited = self._styles.of_a_paragraph(paragraph, "numPr/ilvl")
        return int(value(paragraph, "pPr/numPr/ilvl") or linked or inherited or 0)
