"""The page that shows each fact beside its quote. It is written as it is read, so a large run needs no more memory."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import jinja2

from leyden.extract import sentences
from leyden.extract.judging import quality
from leyden.extract.judging.judge import digest_of
from leyden.extract.results import AXES, Results
from leyden.files import writing_whole

_AROUND = 160  # characters on each side of a quote
_TEMPLATES = jinja2.Environment(
    loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name, ".") for name in ("leyden.extract", "leyden.lab.report")]),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def _sections(results: Results) -> Iterator[dict[str, Any]]:
    facts, rejections = results.facts(), results.rejections()
    for row in results.sections():
        shown = []
        for fact in islice(facts, row.facts):
            start, end = fact.start - row.start, fact.end - row.start
            before, after = row.text[max(0, start - _AROUND) : start], row.text[end : end + _AROUND]
            before = "… " + before.split(None, 1)[-1] if start > _AROUND and before.strip() else before
            after = after.rsplit(None, 1)[0] + " …" if end + _AROUND < len(row.text) and after.strip() else after
            shown.append({"fact": fact, "before": before, "after": after})
        yield {"row": row, "facts": shown, "rejections": list(islice(rejections, row.rejected))}


def write_page(results: Results, calibration: dict[str, Any] | None = None) -> None:
    summary, judgement = results.summary(), results.judgement()
    if judgement and judgement.facts_digest != digest_of(results.by_section()):
        judgement = None  # the facts have changed since
    lines = list(sentences.of_a_run(summary))
    if judgement:
        lines += [
            *sentences.of_a_judgement(judgement.judge, quality.figures(judgement)),
            sentences.of_a_calibration(calibration),
        ]
    parts = _TEMPLATES.get_template("facts.html").generate(
        title="Facts",
        summary=summary,
        lines=lines,
        sections=_sections(results),
        verdicts={verdict.id: verdict for verdict in judgement.verdicts} if judgement else {},
        missed=judgement.missed if judgement else {},
        axes=AXES,
    )
    with writing_whole(results.folder / "facts.html") as file:
        file.writelines(parts)
