"""A table of plain text, which each format then escapes in its own way."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Row:
    cells: Sequence[str]
    anchor: str | None = None
    links: Sequence[str] = ()  # the records that it rests on


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Row]
    numeric: range = range(0)
    notes: Sequence[str] = field(default_factory=list)
