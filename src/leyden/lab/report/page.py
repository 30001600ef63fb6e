"""One HTML page that needs nothing else: no script, no font and no request."""

from collections.abc import Sequence

import jinja2

from leyden.lab.report.charts import charts
from leyden.lab.report.study import Study
from leyden.lab.report.tables import caveats, slot_label, tables

_MOST_STALLS = 1000
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("leyden.lab.report", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def page(studies: Sequence[Study]) -> str:
    parts = [
        {
            "study": study,
            "charts": list(charts(study)),
            "tables": list(tables(study, _MOST_STALLS)),
            "caveats": caveats(study),
            "claims": {claim.id: claim for claim in study.findings},
            "labels": {run.id: f"{run.arm} {slot_label(run)}" for run in study.evidence.runs},
        }
        for study in studies
    ]
    return TEMPLATES.get_template("report.html").render(title=studies[0].title, parts=parts)
