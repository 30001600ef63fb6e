"""One server under measurement: what workloads are given to turn their sessions into cells."""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from pathlib import Path

from leyden.client.http import Client
from leyden.client.reply import Json
from leyden.client.runtime import Runtime, counters
from leyden.errors import LeydenError
from leyden.lab.analysis.metrics import distribution
from leyden.lab.load.driver import Exchange, Session, Traffic, drive
from leyden.lab.load.prose import new_id
from leyden.lab.load.reuse import Reuse
from leyden.lab.load.shards import drive_in_shards
from leyden.lab.records.schema import Cell, Request
from leyden.progress import Progress

_MOST_BUSY, _LEAST_PAUSE_SECONDS = 0.6, 0.025


class RunError(LeydenError):
    """A run cannot go on."""


@dataclass
class Bench:
    client: Client
    runtime: Runtime
    logs: Path
    progress: Progress = field(default_factory=Progress)
    processes: int | None = None  # None adds them as they are needed
    run_id: str = field(default_factory=new_id)
    cells: list[Cell] = field(default_factory=list)
    _grown: int = 1
    _hits_seen: bool = False
    _reuse: Reuse = field(default_factory=Reuse)

    def settings(self, output_tokens: int, seed: int, forced: bool = True) -> Json:
        sampling = {"temperature": 1, "top_p": 0.95, "seed": seed} | self.runtime.dialect.neutral
        return sampling | {"max_tokens": output_tokens} | ({"ignore_eos": True} if forced else {})

    def fits(self, cell: Cell, tokens: int) -> bool:
        """If not, the cell is recorded as skipped."""
        if (context := self.runtime.context) and tokens > context:
            reason = f"it needs {tokens:,} tokens, and the context holds {context:,}"
            self.cells.append(cell.model_copy(update={"skipped": reason}))
            return False
        return True

    async def measure(self, cell: Cell, sessions: Sequence[Session], warm_up: Sequence[Session] = ()) -> None:
        """Adds the cell with its requests, even if it is cut short."""
        clock, traffic, discarded = asyncio.get_running_loop().time, Traffic(), Traffic()
        processes = min(self.processes or self._grown, cell.concurrency or len(sessions), len(sessions))
        found: Json = {"processes": processes, "cut_short": True}
        start = clock()

        def begin(lead: float) -> float:
            nonlocal start
            start, found["started"] = clock() + lead, datetime.now(UTC) + timedelta(seconds=lead)
            return start

        if warm_up:
            self.progress.step(f"{cell.name}: warming up", sum(len(session.calls) for session in warm_up))
            await drive(self.client, warm_up, cell.concurrency or 1, clock(), discarded, self.progress.advance)
            _check(discarded, whole=False)
        self.progress.step(cell.name, sum(len(session.calls) for session in sessions))
        before = await counters(self.client)
        try:
            if processes > 1:
                target, advance = self.client.target, self.progress.advance
                await drive_in_shards(target, sessions, cell.concurrency, processes, begin, traffic, advance)
            else:
                await drive(self.client, sessions, cell.concurrency, begin(0), traffic, self.progress.advance)
            _check(traffic, whole=True)
            found["cut_short"] = False
            after = await counters(self.client) if before else {}
            found["counters"] = {k: round(v - before.get(k, 0), 6) for k, v in after.items() if v > before.get(k, 0)}
        finally:
            self.cells.append(cell.model_copy(update=found | self._findings(discarded, traffic, start)))
        if traffic.busy > _MOST_BUSY:
            self._grown = max(self._grown, min(2 * processes, (os.cpu_count() or 1) // 2))

    def _findings(self, discarded: Traffic, traffic: Traffic, start: float) -> Json:
        exchanges = sorted(traffic.exchanges, key=lambda exchange: exchange.due)
        self._hits_seen |= any(e.reply.cached_tokens for e in (*discarded.exchanges, *exchanges))
        for exchange in discarded.exchanges:
            self._reuse.add(exchange.body, exchange.reply.prompt_tokens)
        lag = distribution(1000 * lag for _, lag in traffic.lags)["p99"]
        return {
            "requests": [self._request(exchange, start) for exchange in exchanges],
            "lag_p99_ms": lag and round(lag, 3),
            "pauses": [
                (round(at - start, 3), round(1000 * s, 1)) for at, s in traffic.lags if s > _LEAST_PAUSE_SECONDS
            ],
        }

    def _request(self, exchange: Exchange, start: float) -> Request:
        def since_due(moment: float) -> float:
            return round(1000 * (moment - exchange.due), 2)

        reply, body = exchange.reply, self.client.full_body(exchange.body)
        times, silent_zero = (
            list(map(since_due, reply.chunks)),
            self._hits_seen and self.runtime.dialect.omits_zero_hits,
        )
        limit = body.get("max_tokens") or body.get("max_output_tokens")
        return Request(
            session=exchange.session,
            turn=exchange.turn,
            due_s=round(exchange.due - start, 6),
            late_ms=since_due(reply.sent),
            ttft_ms=times[0] if times else None,
            ttfo_ms=None if reply.first_output is None else since_due(reply.first_output),
            prompt_tokens=reply.prompt_tokens,
            cached_tokens=0 if reply.cached_tokens is None and silent_zero else reply.cached_tokens,
            reusable_tokens=self._reuse.add(body, reply.prompt_tokens),
            output_tokens=len(times) if reply.output_tokens is None else reply.output_tokens,
            counted_by="chunks" if reply.output_tokens is None else "usage",
            forced_tokens=limit if body.get("ignore_eos") and isinstance(limit, int) else None,
            reasoning_tokens=reply.reasoning_tokens,
            first_chunk_tokens=reply.first_chunk_tokens,
            finish=reply.finish and str(reply.finish),
            error=reply.error,
            server_timings=reply.timings,
            gaps_ms=[round(later - earlier, 2) for earlier, later in pairwise(times)],
        )


def _check(traffic: Traffic, whole: bool) -> None:
    replies = [exchange.reply for exchange in traffic.exchanges]
    if silent := next((reply for reply in replies if reply.timed_out), None):
        raise TimeoutError(silent.error)
    if whole and all(reply.error for reply in replies):
        raise RunError(f"Every request failed: {replies[0].error}")
