"""A folder of results: the files that other programs read. docs/extraction.md describes them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from leyden.errors import LeydenError
from leyden.extract.documents.sections import Section
from leyden.files import read_lines

R = TypeVar("R", bound="Row")
AXES = ("supported", "faithful", "atomic", "right_kind")  # what the judge says of each fact
SectionState = Literal["whole", "cut off", "malformed", "failed"]
_MOST_MIB = 1 << 20


class Row(BaseModel):
    version: Literal[1] = 1

    def as_line(self) -> str:
        """In ASCII, so that no reader takes a character in it for the end of a line."""
        return json.dumps(self.model_dump(mode="json")) + "\n"


class FactRow(Row):
    id: str  # of its content and its section's, so a copy of a document has the same
    statement: str
    kind: str
    evidence: str
    source: str
    start: int
    end: int
    line: int
    page: int | None = None
    section: str
    headings: list[str]
    record: dict[str, Any] | None = None  # with a schema. The statement then lists its values
    unsupported: list[str] = []  # its fields whose numbers or dates the evidence does not give


class Rejection(Row):
    reason: str
    statement: str
    kind: str
    evidence: str
    source: str
    section: str


class SectionRow(Row):
    id: str
    source: str
    start: int
    headings: list[str]
    context: list[str] = []
    text: str
    state: SectionState
    error: str | None = None
    reply: str
    facts: int
    rejected: int
    call: dict[str, Any]  # its tokens and times

    @property
    def section(self) -> Section:
        return Section(self.start, self.text, tuple(self.headings), tuple(self.context))


class Summary(Row):
    settings: dict[str, Any]
    kinds: dict[str, str]
    record_schema: dict[str, Any] | None = None
    documents: int = 0
    unreadable: dict[str, str] = {}
    # These go by a document's source.
    partly_read: dict[str, list[str]] = {}  # each part that was not read, with why
    texts: dict[str, str] = {}  # the file of the text that offsets count in, if that is not the document's own
    encodings: dict[str, str] = {}  # if it is not Unicode
    ocr_pages: dict[str, list[int]] = {}
    locations: dict[str, str] = {}  # the path to it from the folder of results
    sections: int = 0
    asked: int = 0  # by the latest command
    states: dict[str, int] = {}
    facts: int = 0
    flagged: int = 0  # records with an unsupported field
    rejected: dict[str, int] = {}
    output_tokens: int = 0
    outside_ms: dict[str, Any] = {}
    notes: list[str] = []


class VerdictRow(Row):
    """The axes are None for a fact that the judge skipped."""

    id: str
    section: str
    supported: bool | None = None
    faithful: bool | None = None
    atomic: bool | None = None
    right_kind: bool | None = None
    contradictory: bool = False

    @property
    def clean(self) -> bool | None:
        return None if self.supported is None else all(getattr(self, axis) for axis in AXES)


class Judgement(Row):
    judge: str
    facts_digest: str  # of the facts that were judged
    verdicts: list[VerdictRow]
    missed: dict[str, list[str]]  # by section
    failed_calls: int = 0
    cut_off: int = 0  # replies, whose lists of what was missed are then short


class Results:
    """Reads such a folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _lines(self, name: str) -> Iterator[str]:
        path = self.folder / name
        if not path.exists():
            raise LeydenError(f"{self.folder} has no {name}; `leyden extract` makes it.")
        yield from read_lines(path, "file", _MOST_MIB)

    def _parse(self, kind: type[R], text: str, name: str, line: int) -> R:
        try:
            return kind.model_validate_json(text)
        except ValidationError as error:
            newer = any(found["loc"] == ("version",) for found in error.errors())
            fault = "from a newer Leyden" if newer else "damaged"
            raise LeydenError(f"{self.folder / name}, line {line}, is {fault}.") from None

    def _json(self, name: str, kind: type[R]) -> R:
        return self._parse(kind, "".join(self._lines(name)), name, line=1)

    def _jsonl(self, name: str, kind: type[R]) -> Iterator[R]:
        for n, line in enumerate(self._lines(name), 1):
            if line.strip():
                yield self._parse(kind, line, name, n)

    def summary(self) -> Summary:
        return self._json("summary.json", Summary)

    def facts(self) -> Iterator[FactRow]:
        return self._jsonl("facts.jsonl", FactRow)

    def rejections(self) -> Iterator[Rejection]:
        return self._jsonl("rejected.jsonl", Rejection)

    def sections(self) -> Iterator[SectionRow]:
        return self._jsonl("sections.jsonl", SectionRow)

    def judgement(self) -> Judgement | None:
        if not (self.folder / "judgement.json").exists():
            return None
        return self._json("judgement.json", Judgement)

    def facts_by_section(self) -> dict[str, list[FactRow]]:
        """A section that stands in several places counts once."""
        found: dict[str, dict[str, FactRow]] = {row.id: {} for row in self.sections()}
        for fact in self.facts():
            found.setdefault(fact.section, {})[fact.id] = fact
        return {section: list(facts.values()) for section, facts in found.items()}
