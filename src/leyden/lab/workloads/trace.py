"""Replays a user's own trace."""

from functools import cached_property
from typing import Any, ClassVar

from pydantic import Field

from leyden.client.reply import CHAT, COMPLETIONS, RESPONSES, Json
from leyden.lab.load.bench import Bench
from leyden.lab.load.driver import Call, Session
from leyden.lab.load.prose import Prose, ask, new_id
from leyden.lab.records.folder import digest
from leyden.lab.settings import File, Tokens
from leyden.lab.workloads.base import WARM_UP_TOKENS, Workload
from leyden.lab.workloads.mooncake import BLOCK_TOKENS, Line, read_trace

_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


def _prefixed(value: Any, id: str) -> Any:
    """With the id before its first text, or None if it has none."""
    if isinstance(value, str):  # Claude Code's first block is one that servers leave out
        return None if value.startswith("x-anthropic-billing-header:") else f"{id} {value}"
    if isinstance(value, list):
        for n, item in enumerate(value):
            if (changed := _prefixed(item, id)) is not None:
                return [*value[:n], changed, *value[n + 1 :]]
    for name in ("instructions", "system", "messages", "input", "prompt", "content", "text", "function", "description"):
        if isinstance(value, dict) and value.get(name) and (changed := _prefixed(value[name], id)) is not None:
            return value | {name: changed}
    return None


def _stamped(body: Json, id: str) -> Json | None:
    """The tools get it too, since some templates render them first."""
    tools = _prefixed(body.get("tools"), id)
    stamped: Json | None = _prefixed(body, id)
    return stamped | {"tools": tools} if stamped and tools else stamped


class Trace(Workload):
    kind = "trace"
    small: ClassVar[Json] = {"requests": 16}

    file: File
    requests: int | None = Field(None, ge=1)  # only the first lines
    concurrency: int | None = Field(None, ge=1, le=16384)  # a closed loop, which ignores timestamps
    output_tokens: Tokens = 256  # the limit where a line gives none
    run_id: bool = True
    force_length: bool = True

    @cached_property
    def lines(self) -> list[Line]:
        return read_trace(self.file, self.requests)

    @property
    def route(self) -> str:
        return self.lines[0].path

    def check(self, compared: bool) -> None:
        self.longest_prompt()

    def longest_prompt(self) -> int:
        return max(line.input_length or 0 for line in self.lines)

    def record(self) -> Json:
        content = digest([digest(line.model_dump(mode="json", exclude_none=True)) for line in self.lines])
        return super().record() | {"file": self.file.name, "content": content}

    def _made_up(self, line: Line, number: int, prose: Prose, run_id: str) -> Json:
        """A block's text follows from its hash id, so that prompts share what the trace says they share."""
        room, pieces = (line.input_length or 0) - prose.overhead, [run_id]
        for seed in [*(line.hash_ids or ()), f"line {number}"]:
            size = BLOCK_TOKENS - (prose.overhead if len(pieces) == 1 else 0) if isinstance(seed, int) else room
            if (size := min(size, room)) > 0:
                pieces += prose.distinct(size, seed)
                room -= size
        return ask(CHAT, *pieces)

    def _body(self, bench: Bench, line: Line, number: int, prompt: Json) -> Json:
        given = prompt | (line.extra or {})
        if line.payload is None:
            given = bench.settings(self.output_tokens, number, forced=False) | given
        if line.output_length is None:
            return given
        body = {name: value for name, value in given.items() if name not in _LIMITS}
        body["max_output_tokens" if line.path == RESPONSES else "max_tokens"] = max(1, line.output_length)
        constrained = "response_format" in body or body.get("tool_choice") not in (None, "auto", "none")
        return {"ignore_eos": True} | body if self.force_length and not constrained else body

    async def run(self, bench: Bench) -> None:
        stamped = new_id() if self.run_id else ""
        prose = await Prose.measure(bench.client, CHAT, longest) if (longest := self.longest_prompt()) else None
        times = [line.timestamp for line in self.lines if line.timestamp is not None]
        first, timed = min(times, default=0), bool(times) and self.concurrency is None
        calls: dict[object, list[Call]] = {}
        notes = set(prose.notes if prose else ())
        for number, line in enumerate(self.lines):
            earlier = calls.setdefault(number if line.session_id is None else line.session_id, [])
            continues = line.payload is None and line.messages is None and not line.hash_ids
            id = "" if continues and earlier else stamped
            if prose and line.input_length is not None:
                prompt = self._made_up(line, number, prose, id)
            else:
                marked = _stamped(line.prompt(), id) if id else None
                prompt = marked or line.prompt()
                if not (marked or earlier):
                    notes.add("Some prompts carry no run id, so an earlier run may have cached them.")
            if (line.input_length or 0) > (bench.runtime.context or 1 << 30):
                notes.add("Some prompts are longer than the context, so the server has refused or cut them.")
            if earlier:
                notes.add(f"The trace feeds back {'live' if continues else 'recorded'} answers.")
            at = None
            if timed and (line.delay is None or not earlier) and (line.timestamp is not None or not earlier):
                at = ((first if line.timestamp is None else line.timestamp) - first) / 1000
            delay = (line.delay or 0) / 1000 if earlier or not timed else 0
            earlier.append(Call(self._body(bench, line, number, prompt), line.path, at, delay, continues))
        sessions = [Session(n, own, f"{bench.run_id}-{n}") for n, own in enumerate(calls.values())]
        route = COMPLETIONS if self.route == COMPLETIONS else CHAT
        warm_up = Call(ask(route, new_id()) | bench.settings(WARM_UP_TOKENS, 0), route)
        cell = self.cell(concurrency=None if timed else self.concurrency or 1, notes=sorted(notes))
        await bench.measure(cell, sessions, [Session(-1, [warm_up] * self.warmup)])
