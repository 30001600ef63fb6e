"""Extraction as a workload of the lab, so that quality stands beside speed. It varies one setting."""

import hashlib
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from leyden.client.reply import Json
from leyden.client.target import Target, base_url
from leyden.errors import LeydenError
from leyden.extract import require_extra, sentences
from leyden.extract.documents.document import ReadingOptions
from leyden.extract.documents.files import find_documents
from leyden.extract.judging import quality
from leyden.extract.question import KINDS, Question
from leyden.extract.results import Judgement, Results, SectionRow
from leyden.extract.tasks import Decoding
from leyden.keys import read_key
from leyden.lab.load.bench import Bench, RunError
from leyden.lab.load.prose import new_id
from leyden.lab.records.folder import digest
from leyden.lab.records.schema import Cell, Request
from leyden.lab.settings import File, OneOrMore, Tokens
from leyden.lab.workloads import Workload

if TYPE_CHECKING:  # the lab lists this workload even where Temporal is not installed
    from leyden.extract.durable.session import Session

_VARIABLE = ("max_tokens", "temperature", "thinking", "thinking_budget", "compact", "constrain")


def _request(number: int, row: SectionRow, start: float) -> Request:
    call = row.call
    return Request(
        session=number,
        turn=0,
        due_s=round(call["began"] - start, 6),
        ttft_ms=call["first_token_ms"],
        whole_ms=call["model_ms"],
        outside_ms=call["outside_ms"],
        output_tokens=call["output_tokens"] or 0,
        error=row.error,
        **{name: call[name] for name in ("prompt_tokens", "cached_tokens", "reasoning_tokens", "finish")},
    )


def _decoding(settings: Json) -> Decoding:
    return Decoding(
        max_tokens=settings["max_tokens"],
        temperature=settings["temperature"],
        thinking=settings["thinking"] or settings["thinking_budget"] is not None,
        thinking_budget=settings["thinking_budget"],
        compact=settings["compact"],
        salt=new_id(),
    )


@dataclass
class _Outcome:
    """Of the extraction at one point of a sweep."""

    point: Json
    results: Results
    judgement: Judgement | None = None


class Extract(Workload):
    kind = "extract"
    quick_settings: ClassVar[Json] = {"max_tokens": 512}

    paths: OneOrMore[File]
    kinds: dict[str, str] = Field(KINDS, min_length=1, max_length=64)
    schema_file: File | None = Field(None, alias="schema")
    instructions: str = ""
    examples: File | None = None
    encoding: str | None = None
    ocr_language: str = ReadingOptions.ocr_language
    section_tokens: int = Field(1024, ge=64, le=16384)
    concurrency: int = Field(4, ge=1, le=256)
    max_tokens: OneOrMore[Annotated[int, Field(ge=1, le=65536)]] = Field([4096])
    temperature: OneOrMore[Annotated[float, Field(ge=0, le=2)]] = Field([0.0])
    thinking: OneOrMore[bool] = Field([False])
    thinking_budget: OneOrMore[Annotated[int, Field(ge=0)]] | None = None
    compact: OneOrMore[bool] = Field([True])
    constrain: OneOrMore[bool] | None = None
    judge_url: str | None = None  # "self" has each arm judge its own facts
    judge_model: str | None = None
    judge_key_file: File | None = None
    judge_max_tokens: Tokens = 4096

    def _varied(self) -> list[str]:
        return [name for name in _VARIABLE if len(getattr(self, name) or ()) > 1]

    @model_validator(mode="after")
    def _one_thing_varies(self) -> Self:
        varied = self._varied()
        if len(varied) > 1:
            raise ValueError(f"a sweep varies one setting, not {' and '.join(varied)}; give each its own workload")
        if "thinking" in varied and self.thinking_budget:
            raise ValueError("a thinking_budget turns thinking on, so thinking cannot vary beside it")
        return self

    def _points(self) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        """Each one's label, and all its settings."""
        settings = {name: (getattr(self, name) or [None])[0] for name in _VARIABLE}
        if not self._varied():
            yield {}, settings
            return
        (name,) = self._varied()
        for value in dict.fromkeys(getattr(self, name)):
            label = value
            if isinstance(value, bool):
                label = "on" if value else "off"
            yield {name: label}, settings | {name: value}

    @cached_property
    def question(self) -> Question:
        return Question.of(self.kinds, self.schema_file, self.instructions, self.examples)

    def record(self) -> Json:
        contents = []
        for path in filter(Path.is_file, find_documents(self.paths)):
            with suppress(OSError), path.open("rb") as file:
                contents.append(hashlib.file_digest(file, "sha256").hexdigest())
        return super().record() | {
            "paths": [path.name for path in self.paths],
            **dict.fromkeys(("judge_key_file", "schema_file", "examples")),
            "content": digest([self.question.system_prompt, *contents]),
        }

    def longest_prompt(self) -> int:
        return self.section_tokens

    def check(self, compared: bool) -> None:
        require_extra()
        self.record()
        if compared and self.judge_url == "self":
            raise LeydenError("Arms are compared under one judge, so judge_url cannot be self.")
        self._judge(Target(""))

    def _judge(self, own: Target) -> Target | None:
        if self.judge_url is None:
            return None
        if self.judge_url == "self":
            return own
        url = base_url(self.judge_url)
        return Target(url, self.judge_model, read_key(self.judge_key_file) if self.judge_key_file else None)

    def _session(self, bench: Bench, scratch: str, target: Target) -> AbstractAsyncContextManager["Session"]:
        from leyden.extract.durable.cluster import Cluster
        from leyden.extract.durable.session import ModelSource, open_session

        source = ModelSource(name=None, target=target)
        return open_session(Path(scratch, "answers.sqlite"), source, Cluster(), self.concurrency, bench.progress)

    async def _extract(self, bench: Bench, session: "Session") -> AsyncIterator[_Outcome]:
        from leyden.extract.extraction import ExtractionSettings, extract

        points = list(self._points())
        decodings = [_decoding(settings) for _, settings in points]
        # Every point gets a grammar or none does, so that they differ in one setting only.
        grammar = all([await session.takes_grammars(decoding, bool(self.question.schema)) for decoding in decodings])
        if len(self.compact) > 1 and not grammar:
            raise RunError("This server follows no grammar, so its JSON cannot be made compact.")
        for n, (point, settings) in enumerate(points):
            folder = bench.logs / f"extract-{bench.run_id}" / f"{self.label.replace('/', '-')}-{n}"
            reading = ReadingOptions(self.encoding, self.ocr_language)
            constrain = settings["constrain"]
            chosen = ExtractionSettings(decodings[n], self.question, self.section_tokens, constrain, grammar, reading)
            await extract(session, self.paths, chosen, folder)
            yield _Outcome(point, Results(folder))

    async def run(self, bench: Bench) -> None:
        from leyden.extract.judging.judge import judge

        outcomes: list[_Outcome] = []
        with tempfile.TemporaryDirectory(dir=bench.logs) as scratch:
            try:
                async with self._session(bench, scratch, bench.client.target) as session:
                    async for outcome in self._extract(bench, session):
                        outcomes.append(outcome)
                if judge_target := self._judge(bench.client.target):
                    decoding = Decoding(max_tokens=self.judge_max_tokens)
                    async with self._session(bench, scratch, judge_target) as session:
                        for outcome in outcomes:
                            outcome.judgement = await judge(session, outcome.results, decoding)
            finally:  # what was finished is recorded even if the rest fails
                for outcome in outcomes:
                    bench.cells.append(self._cell(outcome, base=outcomes[0]))

    def _against_base(self, outcome: _Outcome, rows: list[SectionRow], base: _Outcome) -> tuple[Json, list[str]]:
        """Figures and notes that hold a point against the first."""
        name = self.cell(point=outcome.point).name
        base_name = self.cell(point=base.point).name
        figures: Json = {
            "jaccard": quality.jaccard(base.results.facts_by_section(), outcome.results.facts_by_section())
        }
        notes = []
        if "max_tokens" in outcome.point:
            earlier = {row.id: row.reply for row in base.results.sections() if row.state == "whole"}
            same = [earlier[row.id] == row.reply for row in rows if row.id in earlier and row.state == "whole"]
            figures["changed_though_uncut"] = same.count(False)
            notes.append(f"{sum(same)} of the {len(same)} uncut sections are byte-identical to those of {base_name}.")
        if outcome.judgement and base.judgement:
            contrast = quality.contrast(base.judgement, outcome.judgement)
            notes.append(sentences.describe_contrast(base_name, name, contrast))
        return figures, notes

    def _cell(self, outcome: _Outcome, base: _Outcome) -> Cell:
        summary = outcome.results.summary()
        rows = list({row.id: row for row in outcome.results.sections()}.values())  # a repeated section was one call
        figures: Json = {
            "facts": summary.facts,
            "rejected": sum(summary.rejected.values()),
            "not_found": summary.rejected.get("not found", 0),
            "cut_off": summary.states.get("cut off", 0),
        }
        scores = {}
        notes = list(summary.notes)
        if summary.record_schema:
            figures["flagged"] = summary.flagged
        if unread := len(sentences.what_is_unread(summary)):
            notes.append(f"Files or pages that could not be read, and had no part in this: {unread:,}.")
        if judgement := outcome.judgement:
            judged = quality.figures(judgement)
            for name in ("clean", "clean_rate", "standard_error", "missed", "skipped", "contradictory"):
                figures[name] = judged[name]
            figures |= {"clean_rate_low": judged["low"], "clean_rate_high": judged["high"]}
            clean = quality.clean_by_section(judgement)
            scores["clean_facts"] = {row.id: float(clean[row.id]) for row in rows}
            notes.append(f"The judge is {judgement.judge}, and it is uncalibrated.")
        else:
            notes.append("The facts were not judged, so their number says nothing of their quality.")
        scores["accepted_facts"] = {row.id: float(row.facts) for row in rows}
        if outcome is not base:
            more_figures, more_notes = self._against_base(outcome, rows, base)
            figures |= more_figures
            notes += more_notes
        start = min((row.call["began"] for row in rows), default=0)
        return self.cell(
            point=outcome.point,
            started=datetime.fromtimestamp(start, UTC),
            concurrency=self.concurrency,
            requests=[_request(n, row, start) for n, row in enumerate(rows)],
            scores=scores,
            figures={key: value for key, value in figures.items() if value is not None},
            notes=notes,
        )
