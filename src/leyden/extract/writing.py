"""Turns the model's answers into the files of a folder of results."""

import bisect
import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from leyden.extract.documents.sections import Section
from leyden.extract.facts import Fact, validate
from leyden.extract.question import Question
from leyden.extract.results import FactRow, Rejection, SectionRow, SectionState, Summary
from leyden.extract.sheet import Sheet
from leyden.extract.tasks import Answer
from leyden.files import write_whole, writing_whole
from leyden.lab.analysis.metrics import distribution
from leyden.lab.analysis.stalls import outliers


class PlacedSection(TypedDict):
    """A section with its place in a document, as the database keeps it beside the section's task."""

    start: int
    text: str
    headings: list[str]
    context: NotRequired[list[str]]
    source: str
    line: int
    page: int  # on which it begins, or 0 in a document without pages
    pages: list[int]  # the offsets at which further pages begin within it


def _section_state(answer: Answer) -> SectionState:
    if answer.failure:
        return "failed"
    if answer.finish == "length":
        return "cut off"
    try:
        facts = json.loads(answer.text, strict=False)["facts"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return "malformed"
    return "whole" if isinstance(facts, list) else "malformed"


def _content(fact: Fact, section_id: str) -> dict[str, Any]:
    """A fact's id is the hash of this, in this order."""
    return {"statement": fact.statement, "kind": fact.kind, "evidence": fact.evidence, "section": section_id}


def _fact_row(fact: Fact, section_id: str, placed: PlacedSection) -> FactRow:
    content = _content(fact, section_id)
    start = placed["start"] + fact.start
    page = placed["page"] + bisect.bisect(placed["pages"], start)
    return FactRow(
        id="f" + hashlib.sha256(json.dumps(content).encode()).hexdigest()[:15],
        source=placed["source"],
        start=start,
        end=start + len(fact.evidence),
        line=placed["line"] + placed["text"].count("\n", 0, fact.start),
        page=page or None,
        headings=placed["headings"],
        record=fact.record,
        unsupported=list(fact.unsupported),
        **content,
    )


def _rows(
    placed: PlacedSection, answer: Answer, question: Question
) -> tuple[SectionRow, list[FactRow], list[Rejection]]:
    context = placed.get("context", [])
    section_id = Section(placed["start"], placed["text"], tuple(placed["headings"]), tuple(context)).id
    facts, rejections = [], []
    for fact in validate("" if answer.failure else answer.text, placed["text"], question):
        if fact.rejected:
            rejections.append(Rejection(reason=fact.rejected, source=placed["source"], **_content(fact, section_id)))
        else:
            facts.append(_fact_row(fact, section_id, placed))
    call = {name: value for name, value in asdict(answer).items() if name not in ("key", "text", "error", "worker")}
    row = SectionRow(
        id=section_id,
        source=placed["source"],
        start=placed["start"],
        headings=placed["headings"],
        context=context,
        text=placed["text"],
        state=_section_state(answer),
        error=answer.failure,
        reply=answer.text,
        facts=len(facts),
        rejected=len(rejections),
        call=call,
    )
    return row, facts, rejections


def _time_outside(waits: dict[float, float], dispatches: list[float]) -> dict[str, Any]:
    stalls = [{"at": stall.at_s, "ms": stall.ms} for stall in outliers(sorted(waits.items()), "outside")]
    return distribution(waits.values()) | {"dispatch_p50": distribution(dispatches)["p50"], "stalls": stalls}


def write_results(
    answered: Iterable[tuple[PlacedSection, Answer]], question: Question, folder: Path, summary: Summary
) -> None:
    """Writes one section at a time, and completes `summary` with the counts."""
    states: Counter[str] = Counter()
    reasons: Counter[str] = Counter()
    waits: dict[float, float] = {}  # each call's milliseconds outside the model, by when it began
    dispatches: list[float] = []
    with ExitStack() as stack:
        section_file = stack.enter_context(writing_whole(folder / "sections.jsonl"))
        fact_file = stack.enter_context(writing_whole(folder / "facts.jsonl"))
        rejection_file = stack.enter_context(writing_whole(folder / "rejected.jsonl"))
        sheet = Sheet(stack.enter_context(writing_whole(folder / "facts.csv")), question.schema)
        for placed, answer in answered:
            row, facts, rejections = _rows(placed, answer, question)
            section_file.write(row.as_line())
            for fact in facts:
                fact_file.write(fact.as_line())
                sheet.add(fact)
                summary.flagged += bool(fact.unsupported)
            for rejection in rejections:
                rejection_file.write(rejection.as_line())
                reasons[rejection.reason] += 1
            states[row.state] += 1
            summary.facts += len(facts)
            summary.output_tokens += answer.output_tokens or 0
            if answer.outside_ms is not None:
                waits[answer.began] = answer.outside_ms
                dispatches.append(answer.dispatch_ms or 0)
    summary.sections = states.total()
    summary.states = dict(states)
    summary.rejected = dict(reasons)
    summary.outside_ms = _time_outside(waits, dispatches)
    write_whole(folder / "summary.json", summary.model_dump_json(indent=2) + "\n")
