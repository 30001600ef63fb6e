"""Text in the shapes of slides and sheets."""

from collections.abc import Iterator
from typing import Any

from leyden.extract.documents import typography

_A = "{http://schemas.openxmlformats.org/drawingml/2006/main}"


def _run_text(run: Any) -> str:
    properties = run.find(f"{_A}rPr")
    style = {} if properties is None else properties.attrib
    text = "\n" if run.tag == f"{_A}br" else str(run.findtext(f"{_A}t") or "")
    if style.get("strike", "noStrike") != "noStrike":
        return ""
    baseline = float(style.get("baseline", "0").rstrip("%"))
    return typography.raised(text) if baseline > 0 else typography.lowered(text) if baseline < 0 else text


def _label(number: int, scheme: str) -> str:
    """For a scheme such as arabicPeriod or alphaLcParenBoth."""
    spell = typography.alphabetic if "alpha" in scheme else typography.roman if "roman" in scheme else str
    text = spell(number).upper() if "Uc" in scheme else spell(number)
    return f"({text})" if scheme.endswith("ParenBoth") else f"{text})" if scheme.endswith("ParenR") else f"{text}."


def paragraphs_in(element: Any, bulleted: bool = False) -> Iterator[tuple[str, int]]:
    """Each with its depth."""
    counts: dict[int, int] = {}  # by depth
    for paragraph in element.iter(f"{_A}p"):
        text = "".join(map(_run_text, paragraph.iterchildren(f"{_A}r", f"{_A}fld", f"{_A}br")))
        if not text.strip():
            continue
        properties = paragraph.find(f"{_A}pPr")
        depth = 0 if properties is None else int(properties.get("lvl", "0"))
        numbering = paragraph.find(f"{_A}pPr/{_A}buAutoNum")
        counts = {level: count for level, count in counts.items() if level < depth + (numbering is not None)}
        if numbering is not None:
            counts[depth] = counts.get(depth, int(numbering.get("startAt", "1")) - 1) + 1
            text = f"{_label(counts[depth], numbering.get('type', ''))} {text}"
        elif paragraph.find(f"{_A}pPr/{_A}buChar") is not None or (
            bulleted and paragraph.find(f"{_A}pPr/{_A}buNone") is None
        ):
            text = f"{typography.BULLET} {text}"
        yield text, depth
