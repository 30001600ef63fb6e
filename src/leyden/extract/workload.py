"""Extraction as a workload of the lab, so that quality stands beside speed. It varies one setting."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from leyden.client.reply import Json
from leyden.client.target import Target, base_url
from leyden.errors import LeydenError
from leyden.extract import require_extra, sentences
from leyden.extract.documents import files as documents
from leyden.extract.facts import KINDS
from leyden.extract.judging import quality
from leyden.extract.results import Judgement, Results, SectionRow
from leyden.extract.tasks import Decoding
from leyden.keys import read_key
from leyden.lab.load.bench import Bench, RunError
from leyden.lab.load.prose import new_id
from leyden.lab.records.folder import digest
from leyden.lab.records.schema import Cell, Request
from leyden.lab.settings import File, OneOrMore, Tokens
from leyden.lab.workloads import Workload

_VARIABLE = ("max_tokens", "temperature", "thinking", "thinking_budget", "compact", "constrain")


def _request(number: int, row: SectionRow, start: float) -> Request:
    call, first = row.call, row.call["first_token_ms"]
    return Request(
        session=number,
        turn=0,
        due_s=round(call["began"] - start, 6),
        ttft_ms=first,
        whole_ms=call["model_ms"],
        outside_ms=call["outside_ms"],
        output_tokens=call["output_tokens"] or 0,
        error=row.error,
        **{name: call[name] for name in ("prompt_tokens", "cached_tokens", "reasoning_tokens", "finish")},
    )


def _decoding(settings: Json) -> Decoding:
    thinks = settings["thinking"] or settings["thinking_budget"] is not None
    return replace(Decoding("", "", **settings), thinking=thinks, salt=new_id())


class Extract(Workload):
    kind = "extract"
    small: ClassVar[Json] = {"max_tokens": 512}

    paths: OneOrMore[File]
    kinds: dict[str, str] = Field(KINDS, min_length=1, max_length=64)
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

    @model_validator(mode="after")
    def _one_thing_varies(self) -> Self:
        if len(varied := [name for name in _VARIABLE if len(getattr(self, name) or ()) > 1]) > 1:
            raise ValueError(f"a sweep varies one setting, not {' and '.join(varied)}; give each its own workload")
        if "thinking" in varied and self.thinking_budget:
            raise ValueError("a thinking_budget turns thinking on, so thinking cannot vary beside it")
        return self

    def _points(self) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        """Each one's label, and all its settings."""
        settings = {name: (getattr(self, name) or [None])[0] for name in _VARIABLE}
        varied = next((name for name in _VARIABLE if len(getattr(self, name) or ()) > 1), None)
        for value in dict.fromkeys(getattr(self, varied)) if varied else ():
            yield (
                {str(varied): ("on" if value else "off") if isinstance(value, bool) else value},
                settings | {str(varied): value},
            )
        yield from [] if varied else [({}, settings)]

    def record(self) -> Json:
        texts = []
        for path in documents.find(self.paths):
            try:
                texts.append(digest(documents.read(path, path in self.paths).text))
            except documents.UnreadableError:
                continue
        return super().record() | {
            "paths": [path.name for path in self.paths],
            "judge_key_file": None,
            "content": digest(texts),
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
        if self.judge_url in (None, "self"):
            return own if self.judge_url else None
        return Target(
            base_url(self.judge_url or ""),
            self.judge_model,
            read_key(self.judge_key_file) if self.judge_key_file else None,
        )

    async def run(self, bench: Bench) -> None:
        from leyden.extract.durable.coordinator import Cluster
        from leyden.extract.durable.session import Source, session
        from leyden.extract.extraction import Method, extract
        from leyden.extract.judging.judge import judge

        own, runs = bench.client.target, []
        judgements: list[Judgement] = []
        with tempfile.TemporaryDirectory(dir=bench.logs) as scratch:
            opening = partial(
                session,
                Path(scratch, "state"),
                cluster=Cluster(),
                concurrency=self.concurrency,
                progress=bench.progress,
            )
            try:
                async with opening(Source(None, own)) as opened:
                    points = [
                        (point, settings.pop("constrain"), _decoding(settings)) for point, settings in self._points()
                    ]
                    grammar = all(
                        [await opened.takes_grammars(decoding) for *_, decoding in points]
                    )  # for all, or for none
                    if len(self.compact) > 1 and not grammar:
                        raise RunError("This server follows no grammar, so its JSON cannot be made compact.")
                    for n, (point, constrain, decoding) in enumerate(points):
                        folder = bench.logs / f"extract-{bench.run_id}" / f"{self.label.replace('/', '-')}-{n}"
                        await extract(
                            opened,
                            self.paths,
                            Method(decoding, self.kinds, self.section_tokens, constrain, grammar),
                            folder,
                        )
                        runs.append((point, Results(folder)))
                if by := self._judge(own):
                    async with opening(Source(None, by)) as opened:
                        for _, results in runs:
                            judgements.append(await judge(opened, results, Decoding("", "", self.judge_max_tokens)))
            finally:
                judged = list(zip_longest(runs, judgements))
                for (point, results), judgement in judged:
                    (base, base_results), base_judgement = judged[0]
                    bench.cells.append(
                        self._cell(point, results, judgement, self.cell(point=base).name, base_results, base_judgement)
                    )

    def _cell(
        self,
        point: Json,
        results: Results,
        judgement: Judgement | None,
        base: str,
        base_results: Results,
        base_judgement: Judgement | None,
    ) -> Cell:
        summary, rows = results.summary(), list({row.id: row for row in results.sections()}.values())
        start, name = min((row.call["began"] for row in rows), default=0), self.cell(point=point).name
        figures: dict[str, Any] = {"facts": summary.facts, "rejected": sum(summary.rejected.values())}
        figures |= {"not_found": summary.rejected.get("not found", 0), "cut_off": summary.states.get("cut off", 0)}
        scores, notes = {"accepted_facts": {row.id: float(row.facts) for row in rows}}, list(summary.notes)
        if judgement:
            found = quality.figures(judgement)
            figures |= {
                key: found[key]
                for key in ("clean", "clean_rate", "standard_error", "missed", "skipped", "contradictory")
            }
            clean = quality.by_section(judgement)
            scores = {"clean_facts": {row.id: float(clean.get(row.id, [0])[0]) for row in rows}} | scores
            notes.append(f"The judge is {judgement.judge}, and it is uncalibrated.")
        else:
            notes.append("The facts were not judged, so their number says nothing of their quality.")
        if results is not base_results:
            earlier = {row.id: row.reply for row in base_results.sections() if row.state == "whole"}
            figures["jaccard"] = quality.jaccard(base_results.by_section(), results.by_section())
            if "max_tokens" in point:
                pairs = [earlier[row.id] == row.reply for row in rows if row.id in earlier and row.state == "whole"]
                figures["changed_though_uncut"] = pairs.count(False)
                notes.append(f"{sum(pairs)} of the {len(pairs)} uncut sections are byte-identical to those of {base}.")
            if judgement and base_judgement:
                notes.append(sentences.of_a_contrast(base, name, quality.contrast(base_judgement, judgement)))
        return self.cell(
            point=point,
            started=datetime.fromtimestamp(start, UTC),
            concurrency=self.concurrency,
            requests=[_request(n, row, start) for n, row in enumerate(rows)],
            scores=scores,
            figures={key: value for key, value in figures.items() if value is not None},
            notes=notes,
        )
