"""facts.csv"""

import csv
from typing import TextIO

from leyden.extract.records.schema import RecordSchema, cell
from leyden.extract.results import FactRow
from leyden.files import spreadsheet_safe

_OF_THE_QUOTE = ("evidence", "source", "line", "page", "start", "end", "section")
_TAKEN = {"id", "unsupported", "clean", *_OF_THE_QUOTE}  # `clean` is the column that labels are written in


class Sheet:
    def __init__(self, file: TextIO, schema: RecordSchema | None) -> None:
        self._schema = schema
        file.write("\ufeff")  # or Excel takes it for its own code page
        self._table = csv.writer(file)
        own = ["statement", "kind"]
        if schema:
            names = [".".join(path) for path in schema.columns]
            own = [*(f"record.{name}" if name.strip().lower() in _TAKEN else name for name in names), "unsupported"]
        self._write(["id", *own, *_OF_THE_QUOTE])

    def add(self, fact: FactRow) -> None:
        own: list[object] = [fact.statement, fact.kind]
        if self._schema:
            own = [*(cell(fact.record or {}, path) for path in self._schema.columns), "; ".join(fact.unsupported)]
        self._write([fact.id, *own, *(getattr(fact, name) for name in _OF_THE_QUOTE)])

    def _write(self, cells: list[object]) -> None:
        self._table.writerow(map(spreadsheet_safe, cells))
