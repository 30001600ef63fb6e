"""Studies for a terminal, as Markdown and as CSV. Names and servers' messages stay text in each."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from leyden.files import spreadsheet_safe
from leyden.lab.analysis.claims import of_a_start
from leyden.lab.report.study import Study
from leyden.lab.report.tables import Table, caveats, tables

_STALLS_ON_A_SCREEN, _STALLS_IN_A_FILE = 8, 100
_STYLES = {"pass": "green", "fail": "bold red", "not supported": "yellow"}


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " if c.isspace() else "\ufffd" for c in text)


def print_table(console: Console, table: Table) -> None:
    drawn = rich.table.Table(title=table.title, title_justify="left", title_style="bold", box=rich.box.SIMPLE_HEAD)
    drawn.pad_edge, drawn.collapse_padding = False, True
    for n, heading in enumerate(table.header):
        drawn.add_column(Text(printable(heading)), justify="right" if n in table.numeric else "left", overflow="fold")
    for row in table.rows:
        drawn.add_row(*(Text(printable(cell), _STYLES.get(cell, "")) for cell in row.cells))
    console.print(drawn)
    for note in table.notes:
        console.print(Text(printable(note), "dim"))
    console.print("\n" * bool(table.notes), end="")


def print_study(console: Console, study: Study, leave_out: Sequence[str] = ()) -> None:
    if study.compared:
        console.rule(Text(printable(study.title)))
    for table in tables(study, _STALLS_ON_A_SCREEN):
        if table.title not in leave_out:
            print_table(console, table)
    for title, lines in (("Limits", caveats(study)), ("Recommendation", [claim.statement for claim in study.advice])):
        for n, line in enumerate(lines):
            console.print(*[Text(f"{title}\n", "bold")] * (n == 0), Text(f"- {printable(line)}"), sep="")
        console.print("\n" * bool(lines), end="")


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|~&#$]|(?<=\w):(?=//))", r"\\\1", printable(text))


def _markdown(study: Study) -> Iterator[str]:
    yield f"# {_escaped(study.title)}"
    yield from (f"**{_escaped(claim.statement)}**" for claim in study.advice)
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


def _figures(studies: Iterable[Study]) -> Iterator[Sequence[object]]:
    yield "comparison", "arm", "role", "round", "run", "outcome", "cell", "metric", "value"
    for study in studies:
        for run in study.evidence.runs:
            role, round = (run.slot.role, run.slot.round) if run.slot else ("", "")
            start = (study.title if study.compared else "", run.arm, role, round, run.id, run.outcome)
            yield from ((*start, "", metric, value) for metric, value in of_a_start(run).items())
            for cell in run.cells:
                for name, figure in study.evidence.summary(cell).items():
                    parts = (
                        {f"{name}.{k}": v for k, v in figure.items()} if isinstance(figure, dict) else {name: figure}
                    )
                    yield from (
                        (*start, cell.name, metric, value) for metric, value in parts.items() if value is not None
                    )


def as_csv(studies: Iterable[Study]) -> str:
    csv.writer(text := io.StringIO()).writerows(map(spreadsheet_safe, row) for row in _figures(studies))
    return text.getvalue()
