"""Replays a user's own trace."""

import math
import zlib
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, ClassVar

from pydantic import Field

from leyden.client.reply import CHAT, COMPLETIONS, RESPONSES, Json
from leyden.lab.load.bench import Bench
from leyden.lab.load.driver import Call, Session
from leyden.lab.load.prose import Prose, ask, new_id
from leyden.lab.records.folder import digest
from leyden.lab.settings import File, Later, Seconds, Tokens
from leyden.lab.workloads.base import WARM_UP_TOKENS, Workload
from leyden.lab.workloads.traces.blocks import USUAL_BLOCK_TOKENS, block_tokens_of
from leyden.lab.workloads.traces.files import TraceFile, read_trace
from leyden.lab.workloads.traces.forms import LIMITS
from leyden.lab.workloads.traces.line import TraceLine

_TEXT_FIELDS = ("instructions", "system", "messages", "input", "prompt", "content", "text", "function", "description")


def _prefixed(value: Any, id: str) -> Any:
    """With the id before its first text, or None if it has none."""
    if isinstance(value, str):  # Claude Code's first block is one that servers leave out
        return None if value.startswith("x-anthropic-billing-header:") else f"{id} {value}"
    if isinstance(value, list):
        for n, item in enumerate(value):
            if (changed := _prefixed(item, id)) is not None:
                return [*value[:n], changed, *value[n + 1 :]]
    if isinstance(value, dict):
        for name in _TEXT_FIELDS:
            if value.get(name) and (changed := _prefixed(value[name], id)) is not None:
                return value | {name: changed}
    return None


def _stamped(body: Json, id: str) -> Json | None:
    """The tools get it too, since some templates render them first."""
    tools = _prefixed(body.get("tools"), id)
    stamped: Json | None = _prefixed(body, id)
    return stamped | {"tools": tools} if stamped and tools else stamped


def _timing(line: TraceLine, opens_session: bool, origin: float | None) -> tuple[float | None, float]:
    """A call's `at` and `delay`. `origin` is the first timestamp, or None in a closed loop."""
    delay = (line.delay or 0) / 1000
    if origin is None:
        return None, delay
    at = None if line.timestamp is None else (line.timestamp - origin) / 1000
    if opens_session:
        return at or 0.0, 0
    if line.delay is None:
        return at, 0
    return None, delay


class Trace(Workload):
    kind = "trace"
    quick_settings: ClassVar[Json] = {"requests": 16}

    file: File
    requests: int | None = Field(None, ge=1)  # only the first lines
    concurrency: int | None = Field(None, ge=1, le=16384)  # a closed loop, which ignores timestamps
    output_tokens: Tokens = 256  # the limit where a line gives none
    run_id: bool = True
    force_length: bool = True
    block_tokens: Later[Tokens | None] = None  # that a hash id stands for; by default, as the lengths show
    seconds: Later[Seconds | None] = None  # after which no more requests are begun

    @cached_property
    def _trace(self) -> TraceFile:
        return read_trace(self.file, self.requests)

    @property
    def lines(self) -> list[TraceLine]:
        return self._trace.lines

    @cached_property
    def block(self) -> int:
        return self.block_tokens or block_tokens_of(self.lines, self.file)

    @property
    def route(self) -> str:
        return self.lines[0].path

    def check(self, compared: bool) -> None:
        _ = self.block

    def longest_prompt(self) -> int:
        return max(line.input_length or 0 for line in self.lines)

    def record(self) -> Json:
        content = digest([digest(line.model_dump(mode="json", exclude_none=True)) for line in self.lines])
        block = {} if self.block == USUAL_BLOCK_TOKENS else {"block_tokens": self.block}
        return super().record() | {"file": self.file.name, "content": content} | block

    def _made_up(
        self, line: TraceLine, number: int, overhead: int, text: Callable[[int, object], list[str]]
    ) -> list[str]:
        """A block's text follows from the hash ids up to it, so prompts share what the trace says they share.

        The template takes the place of the first tokens, which may be several blocks.
        """
        length = line.input_length or 0
        pieces: list[str] = []
        prefix, end = 0, 0
        for hash_id in line.hash_ids or ():
            prefix = hash((prefix, zlib.crc32(str(hash_id).encode()), hash_id))  # Python hashes -1 as it does -2
            start, end = max(end, overhead), min(end + self.block, length)
            if end > start:
                pieces += text(end - start, prefix)
        return pieces + text(max(0, length - max(end, overhead)), f"line {number}")

    def _body(self, bench: Bench, line: TraceLine, number: int, prompt: Json) -> Json:
        given = prompt | (line.extra or {})
        limit_field = "max_output_tokens" if line.path == RESPONSES else "max_tokens"
        if line.payload is None or line.unlimited:
            limit = next((given[name] for name in LIMITS if name in given), self.output_tokens)
            defaults = bench.settings(limit, number, forced=False) if line.payload is None else {limit_field: limit}
            given = defaults | {name: value for name, value in given.items() if name not in LIMITS}
        if line.output_length is None:
            return given
        body = {name: value for name, value in given.items() if name not in LIMITS}
        body[limit_field] = max(1, line.output_length)
        constrained = "response_format" in body or body.get("tool_choice") not in (None, "auto", "none")
        if self.force_length and not constrained:
            return {"ignore_eos": True} | body
        return body

    async def run(self, bench: Bench) -> None:
        run_id = new_id() if self.run_id else ""
        longest = self.longest_prompt()
        prose = await Prose.measure(bench.client, CHAT, longest) if longest else None
        timestamps = [line.timestamp for line in self.lines if line.timestamp is not None]
        origin = min(timestamps) if timestamps and self.concurrency is None else None
        notes = {*self._trace.notes, *(prose.notes if prose else ())}
        if any(line.hash_ids for line in self.lines):
            notes.add(f"A hash id stands for {self.block:,} tokens.")
        if prose and any(line.hash_ids and (line.input_length or 0) <= prose.overhead for line in self.lines):
            notes.add(f"Some prompts are no longer than the template's {prose.overhead} tokens, and so are all alike.")
        text = cache(prose.distinct) if prose else None
        if longest > (bench.runtime.context or math.inf):
            notes.add("Some prompts are longer than the context, so the server has refused or cut them.")

        calls_by_session: dict[object, list[Call]] = {}
        for number, line in enumerate(self.lines):
            calls = calls_by_session.setdefault(number if line.session_id is None else line.session_id, [])
            opens_session = not calls
            stamp = run_id if opens_session or not line.continues else ""  # otherwise the history holds it
            if prose and text and line.input_length is not None:
                prompt = ask(CHAT, stamp, *self._made_up(line, number, prose.overhead, text))
            elif stamp and (stamped := _stamped(line.prompt(), stamp)):
                prompt = stamped
            else:
                prompt = line.prompt()
                if opens_session:
                    notes.add("Some prompts carry no run id, so an earlier run may have cached them.")
            if not opens_session:
                notes.add(f"The trace feeds back {'live' if line.continues else 'recorded'} answers.")
            at, delay = _timing(line, opens_session, origin)
            calls.append(Call(self._body(bench, line, number, prompt), line.path, at, delay, line.continues))

        sessions = [Session(n, calls, f"{bench.run_id}-{n}") for n, calls in enumerate(calls_by_session.values())]
        route = COMPLETIONS if self.route == COMPLETIONS else CHAT
        warm_up = Call(ask(route, new_id()) | bench.settings(WARM_UP_TOKENS, 0), route)
        concurrency = (self.concurrency or 1) if origin is None else None
        cell = self.cell(concurrency=concurrency, seconds=self.seconds, notes=sorted(notes))
        await bench.measure(cell, sessions, [Session(-1, [warm_up] * self.warmup)])
