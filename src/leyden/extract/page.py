"""The page that shows each fact beside its quote. It is written as it is read, so a large run needs no more memory."""

import base64
import hashlib
from collections.abc import Iterator
from importlib.resources import files
from itertools import islice
from pathlib import PurePath
from typing import Any
from urllib.parse import quote

import jinja2

from leyden.extract import sentences
from leyden.extract.judging import quality
from leyden.extract.judging.judge import facts_digest
from leyden.extract.records.schema import leaves
from leyden.extract.results import AXES, FactRow, Results, SectionRow, Summary
from leyden.files import writing_whole

_AROUND = 160  # characters on each side of a quote
_TEMPLATES = jinja2.Environment(
    loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name, ".") for name in ("leyden.extract", "leyden.lab.report")]),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def _text_around(fact: FactRow, row: SectionRow) -> tuple[str, str]:
    """What stands before and after a quote. Where that is cut short, an ellipsis takes the place of the broken word."""
    start, end = fact.start - row.start, fact.end - row.start
    before = row.text[max(0, start - _AROUND) : start]
    after = row.text[end : end + _AROUND]
    if start > _AROUND and before.strip():
        before = "… " + before.split(None, 1)[-1]
    if end + _AROUND < len(row.text) and after.strip():
        after = after.rsplit(None, 1)[0] + " …"
    return before, after


def _link(summary: Summary, source: str, page: int | None = None) -> str | None:
    """It begins with a dot or a slash, so that no file's name can be taken for a scheme."""
    location = summary.locations.get(source, source if PurePath(source).is_absolute() else None)
    if location is None:
        return None
    place = f"#page={page}" if page and location.lower().endswith(".pdf") else ""
    return ("file://" if PurePath(location).is_absolute() else "./") + quote(location) + place


def _sections(results: Results, summary: Summary) -> Iterator[dict[str, Any]]:
    """The three files are in the same order, so a section's facts and rejections are the next so many."""
    facts, rejections = results.facts(), results.rejections()
    for row in results.sections():
        shown = []
        for fact in islice(facts, row.facts):
            before, after = _text_around(fact, row)
            place = {
                "link": _link(summary, fact.source, fact.page),
                "by_ocr": fact.page in summary.ocr_pages.get(row.source, ()),
            }
            shown.append({"fact": fact, "before": before, "after": after, "fields": list(leaves(fact.record))} | place)
        yield {
            "row": row,
            "link": _link(summary, row.source),
            "facts": shown,
            "rejections": list(islice(rejections, row.rejected)),
        }


def write_page(results: Results, calibration: dict[str, Any] | None = None) -> None:
    summary = results.summary()
    judgement = results.judgement()
    if judgement and judgement.facts_digest != facts_digest(results.facts_by_section()):
        judgement = None  # the facts have changed since
    lines = list(sentences.describe_run(summary))
    if judgement:
        lines.extend(sentences.describe_judgement(judgement.judge, quality.figures(judgement)))
        lines.append(sentences.describe_calibration(calibration))
    script = (files(__package__) / "facts.js").read_text("utf-8")
    parts = _TEMPLATES.get_template("facts.html").generate(
        title="Facts",
        summary=summary,
        lines=lines,
        unread=sentences.what_is_unread(summary),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        sections=_sections(results, summary),
        verdicts={verdict.id: verdict for verdict in judgement.verdicts} if judgement else {},
        missed=judgement.missed if judgement else {},
        axes=AXES,
    )
    with writing_whole(results.folder / "facts.html") as file:
        file.writelines(parts)
