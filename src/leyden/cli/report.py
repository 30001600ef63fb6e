"""leyden report"""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from leyden.cli.lab_options import RESULTS
from leyden.cli.terminal import screen

Format = Literal["table", "markdown", "csv", "html"]
_BY_SUFFIX = {
    ".md": "markdown",
    ".markdown": "markdown",
    ".csv": "csv",
    ".html": "html",
    ".htm": "html",
    ".txt": "table",
}


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of records.")] = RESULTS,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write it here.")] = None,
    form: Annotated[Format | None, typer.Option("--format", show_default="by FILE's ending, else table")] = None,
    charts: Annotated[Path | None, typer.Option(metavar="DIR", help="Also save each chart here, as SVG.")] = None,
) -> None:
    """Show records as tables, Markdown, CSV or one HTML page."""
    from leyden.files import write_whole
    from leyden.lab.records.folder import RecordFolder
    from leyden.lab.report import text
    from leyden.lab.report.study import studies

    chosen = form or (_BY_SUFFIX.get(output.suffix.lower()) if output else "table")
    if not chosen:
        raise typer.BadParameter("end it in .html, .md or .csv, or give --format.", param_hint="--output")
    found = studies(RecordFolder(folder))
    if chosen == "html":
        from leyden.lab.report.page import page

        content = page(found)
    elif chosen == "table":
        console = screen()
        with console.capture() as captured:
            for study in found:
                text.print_study(console, study)
        content = captured.get()
    else:
        content = text.markdown(found) if chosen == "markdown" else text.as_csv(found)
    if output:
        write_whole(output, content)
    else:
        sys.stdout.buffer.write(content.encode(errors="backslashreplace"))
    if charts:
        from leyden.lab.report.charts import charts as draw

        for study in found:
            for chart in draw(study):
                write_whole(charts / f"{study.id}-{chart.name}.svg", chart.svg)
