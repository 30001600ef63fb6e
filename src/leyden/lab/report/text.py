"""Studies for a terminal, as Markdown and as CSV. Names and servers' messages stay text in each."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from leyden.files import spreadsheet_safe
from leyden.lab.analysis.claims import of_a_start
from leyden.lab.report.study import Study
from leyden.lab.report.table import Table
from leyden.lab.report.tables import caveats, tables

_STALLS_ON_A_SCREEN = 8
_STALLS_IN_A_FILE = 100
_STYLES = {"pass": "green", "fail": "bold red", "not supported": "yellow"}


def _printable_character(character: str) -> str:
    if character.isprintable():
        return character
    return " " if character.isspace() else "\ufffd"


def printable(text: str) -> str:
    """Without the control characters that a terminal would act on."""
    return "".join(map(_printable_character, text))


def print_table(console: Console, table: Table) -> None:
    drawn = rich.table.Table(title=table.title, title_justify="left", title_style="bold", box=rich.box.SIMPLE_HEAD)
    drawn.pad_edge = False
    drawn.collapse_padding = True
    for n, heading in enumerate(table.header):
        drawn.add_column(Text(printable(heading)), justify="right" if n in table.numeric else "left", overflow="fold")
    for row in table.rows:
        drawn.add_row(*(Text(printable(cell), _STYLES.get(cell, "")) for cell in row.cells))
    console.print(drawn)
    for note in table.notes:
        console.print(Text(printable(note), "dim"))
    if table.notes:
        console.print()


def _print_list(console: Console, title: str, lines: Sequence[str]) -> None:
    if lines:
        console.print(Text(title, "bold"))
        for line in lines:
            console.print(Text(f"- {printable(line)}"))
        console.print()


def print_study(console: Console, study: Study, leave_out: Sequence[str] = ()) -> None:
    if study.compared:
        console.rule(Text(printable(study.title)))
    for table in tables(study, _STALLS_ON_A_SCREEN):
        if table.title not in leave_out:
            print_table(console, table)
    _print_list(console, "Limits", caveats(study))
    _print_list(
        console,
        "Recommendation" if study.compared else "Faults",
        [*study.troubles, *map(study.advice_alone, study.advice)],
    )


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|~&#$]|(?<=\w):(?=//))", r"\\\1", printable(text))


def _markdown(study: Study) -> Iterator[str]:
    yield f"# {_escaped(study.title)}"
    yield from (f"**{_escaped(line)}**" for line in (*study.troubles, *map(study.advice_alone, study.advice)))
    for table in tables(study, _STALLS_IN_A_FILE):
        rule = ["--:" if n in table.numeric else "---" for n in range(len(table.header))]
        rows = [map(_escaped, table.header), rule, *(map(_escaped, row.cells) for row in table.rows)]
        yield f"## {table.title}"
        yield "\n".join(f"| {' | '.join(cells)} |" for cells in rows)
        yield from map(_escaped, table.notes)
    yield "## Limits"
    yield "\n".join(f"- {_escaped(line)}" for line in caveats(study))


def markdown(studies: Iterable[Study]) -> str:
    return "\n\n".join(block for study in studies for block in _markdown(study)) + "\n"


def _flattened(summary: dict[str, Any]) -> Iterator[tuple[str, object]]:
    """A distribution gives ttft_ms.p50 and so on."""
    for name, figure in summary.items():
        if isinstance(figure, dict):
            yield from ((f"{name}.{statistic}", value) for statistic, value in figure.items())
        else:
            yield name, figure


def _csv_rows(studies: Iterable[Study]) -> Iterator[Sequence[object]]:
    yield "comparison", "arm", "role", "round", "run", "outcome", "cell", "metric", "value"
    for study in studies:
        for run in study.evidence.runs:
            role, round = (run.slot.role, run.slot.round) if run.slot else ("", "")
            of_run = (study.title if study.compared else "", run.arm, role, round, run.id, run.outcome)
            for metric, figure in of_a_start(run).items():
                yield *of_run, "", metric, figure
            for cell in run.cells:
                for metric, value in _flattened(study.evidence.summary(cell)):
                    if value is not None:
                        yield *of_run, cell.name, metric, value


def as_csv(studies: Iterable[Study]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(spreadsheet_safe, row) for row in _csv_rows(studies))
    return text.getvalue()
