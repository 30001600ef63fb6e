"""From documents to a folder of facts."""

import bisect
import csv
import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from leyden.errors import LeydenError
from leyden.extract.documents import files as documents
from leyden.extract.documents.sections import Section, sections
from leyden.extract.durable.database import State
from leyden.extract.durable.session import Session
from leyden.extract.facts import KINDS, task_for, validate
from leyden.extract.results import FactRow, Rejection, SectionRow, Summary
from leyden.extract.tasks import Answer, Decoding, Task
from leyden.files import spreadsheet_safe, write_whole, writing_whole
from leyden.lab.analysis.metrics import distribution
from leyden.lab.analysis.stalls import outliers

_COLUMNS = ("id", "statement", "kind", "evidence", "source", "line", "page", "start", "end", "section")


@dataclass(frozen=True)
class Method:
    decoding: Decoding = field(default_factory=lambda: Decoding("", ""))
    kinds: dict[str, str] = field(default_factory=KINDS.copy)
    section_tokens: int = 1024
    constrain: bool | None = None  # None does so where the runtime can
    grammar: bool = True  # False gives the server only a schema


def _name(path: Path) -> str:
    return str(path).encode(errors="backslashreplace").decode()


def _sections(
    paths: Sequence[Path], method: Method, folder: Path, summary: Summary
) -> Iterator[tuple[Section, dict[str, Any]]]:
    for path in documents.find(paths):
        try:
            document = documents.read(path, named=path in paths)
        except documents.UnreadableError as error:
            summary.unreadable[_name(path)] = str(error)
            continue
        summary.documents += 1
        if document.converted:
            summary.texts[_name(path)] = name = f"texts/{hashlib.sha256(document.text.encode()).hexdigest()[:16]}.txt"
            write_whole(folder / name, document.text)
        line, counted, starts = 1, 0, document.page_starts
        for section in sections(document, method.section_tokens):
            line, counted = line + document.text.count("\n", counted, section.start), section.start
            first, last = (bisect.bisect(starts, at) for at in (section.start, section.start + len(section.text)))
            yield (
                section,
                asdict(section) | {"source": _name(path), "line": line, "page": first, "pages": starts[first:last]},
            )


def _state_of(answer: Answer) -> Any:
    if answer.error or answer.finish == "length":
        return "failed" if answer.error else "cut off"
    try:
        return "whole" if isinstance(json.loads(answer.text, strict=False)["facts"], list) else "malformed"
    except (ValueError, LookupError, TypeError, RecursionError):
        return "malformed"


def _rows(
    note: dict[str, Any], answer: Answer, kinds: dict[str, str]
) -> tuple[SectionRow, list[FactRow], list[Rejection]]:
    section, facts, rejections = Section(note["start"], note["text"], tuple(note["headings"])), [], []
    for fact in validate(answer.text, section.text, kinds):
        said: dict[str, Any] = {
            "statement": fact.statement,
            "kind": fact.kind,
            "evidence": fact.evidence,
            "section": section.id,
        }
        if fact.rejected:
            rejections.append(Rejection(reason=fact.rejected, source=note["source"], **said))
            continue
        start = section.start + fact.start
        facts.append(
            FactRow(
                id="f" + hashlib.sha256(json.dumps(said).encode()).hexdigest()[:15],
                source=note["source"],
                start=start,
                end=start + len(fact.evidence),
                line=note["line"] + section.text.count("\n", 0, fact.start),
                page=note["page"] + bisect.bisect(note["pages"], start) or None,
                headings=note["headings"],
                **said,
            )
        )
    call = {name: value for name, value in asdict(answer).items() if name not in ("key", "text", "error", "worker")}
    row = SectionRow(
        id=section.id,
        source=note["source"],
        start=section.start,
        headings=note["headings"],
        text=section.text,
        state=_state_of(answer),
        error=answer.error,
        reply=answer.text,
        facts=len(facts),
        rejected=len(rejections),
        call=call,
    )
    return row, facts, rejections


def _write(state: State, folder: Path, summary: Summary) -> None:
    states, reasons, waits, dispatches = Counter[str](), Counter[str](), {}, []
    with ExitStack() as stack:
        names = ("sections.jsonl", "facts.jsonl", "rejected.jsonl", "facts.csv")
        section_file, fact_file, rejection_file, sheet = (
            stack.enter_context(writing_whole(folder / name)) for name in names
        )
        sheet.write("\ufeff")  # or Excel takes it for its own code page
        (table := csv.writer(sheet)).writerow(_COLUMNS)
        for note, answer in state.results():
            row, facts, rejections = _rows(note, answer, summary.kinds)
            section_file.write(row.as_line())
            fact_file.writelines(fact.as_line() for fact in facts)
            rejection_file.writelines(rejection.as_line() for rejection in rejections)
            table.writerows([spreadsheet_safe(getattr(fact, name)) for name in _COLUMNS] for fact in facts)
            states[row.state] += 1
            reasons.update(rejection.reason for rejection in rejections)
            summary.facts += len(facts)
            summary.output_tokens += answer.output_tokens or 0
            if answer.outside_ms is not None:
                waits[answer.began] = answer.outside_ms
                dispatches.append(answer.dispatch_ms or 0)
    summary.sections, summary.states, summary.rejected = states.total(), dict(states), dict(reasons)
    stalls = [{"at": stall.at_s, "ms": stall.ms} for stall in outliers(sorted(waits.items()), "outside")]
    summary.outside_ms = distribution(waits.values()) | {
        "dispatch_p50": distribution(dispatches)["p50"],
        "stalls": stalls,
    }
    write_whole(folder / "summary.json", summary.model_dump_json(indent=2) + "\n")


async def extract(session: Session, paths: Sequence[Path], method: Method, folder: Path) -> Summary:
    decoding = await session.decoding(method.decoding)
    can = method.grammar and await session.takes_grammars(decoding)
    if method.constrain and can is False:
        raise LeydenError("The evidence cannot be constrained: this server did not follow a grammar.")
    grammar = bool(can or method.constrain)
    constrained = grammar and method.constrain is not False
    settings = asdict(decoding) | {"constrain": constrained, "section_tokens": method.section_tokens}
    summary = Summary(settings={name: value for name, value in settings.items() if name != "salt"}, kinds=method.kinds)
    if not grammar:
        summary.notes.append(
            "Without a grammar, the evidence is checked only afterwards, and the server spaces the JSON."
        )

    def work() -> Iterator[tuple[Task, object]]:
        for section, note in _sections(paths, method, folder, summary):
            yield task_for(section, decoding, method.kinds, grammar, constrained), note
        if not summary.documents:
            reasons = "".join(f" {name}: {why}." for name, why in list(summary.unreadable.items())[:5])
            raise LeydenError(f"There is no document to read.{reasons}")

    session.progress.step("reading the documents")
    summary.asked = await session.answer("extracting", decoding, work())
    _write(session.state, folder, summary)
    for path in (folder / "texts").glob("*.txt"):
        if f"texts/{path.name}" not in summary.texts.values() and re.fullmatch("[0-9a-f]{16}", path.stem):
            path.unlink()
    return summary
