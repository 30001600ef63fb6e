"""From documents to a folder of facts."""

import bisect
import hashlib
import os
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from leyden.errors import LeydenError
from leyden.extract.documents.document import Document, ReadingOptions, UnreadableError
from leyden.extract.documents.files import find_documents
from leyden.extract.documents.process import read_each
from leyden.extract.documents.sections import Section, sections
from leyden.extract.durable.session import Session
from leyden.extract.question import Question
from leyden.extract.results import Summary
from leyden.extract.tasks import Decoding, Task
from leyden.extract.writing import PlacedSection, write_results
from leyden.files import write_whole


@dataclass(frozen=True)
class ExtractionSettings:
    decoding: Decoding = field(default_factory=Decoding)
    question: Question = field(default_factory=Question)
    section_tokens: int = 1024
    constrain: bool | None = None  # whether evidence is held to its section; None does so where the runtime can
    grammar: bool = True  # False gives the server only a schema
    reading: ReadingOptions = field(default_factory=ReadingOptions)


def _note(summary: Summary, source: str, document: Document, folder: Path) -> None:
    summary.documents += 1
    if document.converted:  # offsets count in this text, so it is kept
        summary.texts[source] = f"texts/{hashlib.sha256(document.text.encode()).hexdigest()[:16]}.txt"
        write_whole(folder / summary.texts[source], document.text)
    if document.unread:
        summary.partly_read[source] = document.unread
    if document.encoding:
        summary.encodings[source] = document.encoding
    if document.ocr_pages:
        summary.ocr_pages[source] = document.ocr_pages


def _as_text(path: object) -> str:
    return str(path).encode(errors="backslashreplace").decode()


async def _documents(
    paths: Sequence[Path], options: ReadingOptions, folder: Path, summary: Summary
) -> AsyncIterator[tuple[str, Document]]:
    """Those that can be read, each with its name. `summary` counts them, and lists the others."""
    async for path, outcome in read_each(find_documents(paths), options):
        source = _as_text(path)
        if isinstance(outcome, UnreadableError):
            summary.unreadable[source] = _as_text(outcome)
            continue
        _note(summary, source, outcome, folder)
        summary.locations[source] = _as_text(os.path.relpath(path.resolve(), folder.resolve()))
        yield source, outcome
    if not summary.documents:
        reasons = "".join(f" {name}: {why}." for name, why in list(summary.unreadable.items())[:5])
        raise LeydenError(f"There is no document to read.{reasons}")


def _placed_sections(source: str, document: Document, most_tokens: int) -> Iterator[tuple[Section, PlacedSection]]:
    line, previous_start = 1, 0
    for section in sections(document, most_tokens):
        line += document.text.count("\n", previous_start, section.start)
        previous_start = section.start
        first_page = bisect.bisect(document.page_starts, section.start)
        last_page = bisect.bisect(document.page_starts, section.start + len(section.text))
        placed = PlacedSection(
            start=section.start,
            text=section.text,
            headings=list(section.headings),
            context=list(section.context),
            source=source,
            line=line,
            page=first_page,
            pages=document.page_starts[first_page:last_page],
        )
        yield section, placed


def _remove_unused_texts(folder: Path, summary: Summary) -> None:
    """Those of earlier runs. A file that is not named by a hash is the user's."""
    for path in (folder / "texts").glob("*.txt"):
        if f"texts/{path.name}" not in summary.texts.values() and re.fullmatch("[0-9a-f]{16}", path.stem):
            path.unlink()


async def extract(session: Session, paths: Sequence[Path], settings: ExtractionSettings, folder: Path) -> Summary:
    decoding = await session.decoding(settings.decoding)
    question = settings.question
    takes_grammars = settings.grammar and await session.takes_grammars(decoding, for_records=bool(question.schema))
    if settings.constrain and takes_grammars is False:  # None is unknown, and then the user is believed
        raise LeydenError("The evidence cannot be constrained: this server does not follow such a grammar.")
    grammar = bool(takes_grammars or settings.constrain)
    constrained = grammar and settings.constrain is not False

    recorded = asdict(decoding) | {"constrain": constrained, "section_tokens": settings.section_tokens}
    del recorded["salt"]
    if question.instructions:
        recorded["instructions"] = question.instructions
    schema = question.schema.source if question.schema else None
    summary = Summary(settings=recorded, kinds=dict(question.kinds), record_schema=schema)
    if not grammar:
        summary.notes.append(
            "Without a grammar, the evidence is checked only afterwards, and the server spaces the JSON."
        )

    async def tasks() -> AsyncIterator[tuple[Task, PlacedSection]]:
        async for source, document in _documents(paths, settings.reading, folder, summary):
            for section, placed in _placed_sections(source, document, settings.section_tokens):
                yield question.task_for(section, decoding, grammar, constrained), placed

    session.progress.step("reading the documents")
    summary.asked = await session.answer("extracting", decoding, tasks())
    write_results(session.database.results(), question, folder, summary)
    _remove_unused_texts(folder, summary)
    return summary
