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
from leyden.lab.load.driver import Duration, Exchange, Session, Traffic, drive
from leyden.lab.load.prose import new_id
from leyden.lab.load.reuse import PrefixReuse
from leyden.lab.load.shards import drive_in_shards
from leyden.lab.records.schema import Cell, Request
from leyden.progress import Progress
from leyden.runtimes.energy import metering

_MOST_BUSY = 0.6  # of a core; above it, later cells get more processes
_LEAST_PAUSE_SECONDS = 0.025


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
    is_local: bool = False  # the server runs on this machine, so this machine's energy is its own
    _processes_needed: int = 1
    _hits_seen: bool = False
    _reuse: PrefixReuse = field(default_factory=PrefixReuse)

    def settings(self, output_tokens: int, seed: int, forced: bool = True) -> Json:
        """The fields of a request besides its prompt. `forced` has the reply run to its limit."""
        settings = {"temperature": 1, "top_p": 0.95, "seed": seed} | self.runtime.dialect.neutral
        settings["max_tokens"] = output_tokens
        if forced:
            settings["ignore_eos"] = True
        return settings

    def fits(self, cell: Cell, tokens: int) -> bool:
        """If not, the cell is recorded as skipped."""
        context = self.runtime.context
        if context and tokens > context:
            reason = f"it needs {tokens:,} tokens, and the context holds {context:,}"
            self.cells.append(cell.model_copy(update={"skipped": reason}))
            return False
        return True

    async def measure(
        self, cell: Cell, sessions: Sequence[Session], warm_up: Sequence[Session] = (), repeats: bool = False
    ) -> list[Exchange]:
        """Adds the cell with its requests, even if it is cut short. With `repeats`, the sessions fill its seconds."""
        duration = Duration(cell.seconds, repeats) if cell.seconds else Duration()
        clock = asyncio.get_running_loop().time
        processes = min(self.processes or self._processes_needed, cell.concurrency or len(sessions), len(sessions))
        found: Json = {"processes": processes, "cut_short": True}  # fields of the cell
        start = clock()

        def begin(lead_seconds: float) -> float:
            nonlocal start
            start = clock() + lead_seconds
            found["started"] = datetime.now(UTC) + timedelta(seconds=lead_seconds)
            return start

        advance = self.progress.advance
        discarded = Traffic()
        if warm_up:
            self.progress.step(f"{cell.name}: warming up", sum(len(session.calls) for session in warm_up))
            await drive(self.client, warm_up, cell.concurrency or 1, clock(), discarded, advance)
            _raise_on_silence(discarded)
        self.progress.step(cell.name, None if duration.repeats else sum(len(session.calls) for session in sessions))
        counters_before = await counters(self.client)
        traffic = Traffic()
        try:
            async with metering(self.is_local) as joules:
                if processes > 1:
                    target = self.client.target
                    await drive_in_shards(
                        target, sessions, cell.concurrency, processes, begin, traffic, advance, duration
                    )
                else:
                    await drive(self.client, sessions, cell.concurrency, begin(0), traffic, advance, duration)
            found["energy_j"] = joules
            _raise_on_silence(traffic)
            if all(exchange.reply.error for exchange in traffic.exchanges):
                first_error = next((one.reply.error for one in traffic.exchanges), "none was due within its seconds")
                raise RunError(f"Every request failed: {first_error}")
            found["cut_short"] = False
            if counters_before:
                found["counters"] = _growth(counters_before, await counters(self.client))
        finally:
            self.cells.append(cell.model_copy(update=found | self._findings(discarded, traffic, start)))
        if traffic.busy > _MOST_BUSY:
            half_the_cpus = (os.cpu_count() or 1) // 2
            self._processes_needed = max(self._processes_needed, min(2 * processes, half_the_cpus))
        return traffic.exchanges

    def _findings(self, discarded: Traffic, traffic: Traffic, start: float) -> Json:
        exchanges = sorted(traffic.exchanges, key=lambda exchange: exchange.due)
        self._hits_seen |= any(exchange.reply.cached_tokens for exchange in (*discarded.exchanges, *exchanges))
        for exchange in discarded.exchanges:
            self._reuse.add(exchange.body, exchange.reply.prompt_tokens)
        lag_p99_ms = distribution(1000 * lag for _, lag in traffic.lags)["p99"]
        pauses = [(due - start, lag) for due, lag in traffic.lags if lag > _LEAST_PAUSE_SECONDS]
        return {
            "requests": [self._request(exchange, start) for exchange in exchanges],
            "lag_p99_ms": lag_p99_ms and round(lag_p99_ms, 3),
            "pauses": [(round(at, 3), round(1000 * lag, 1)) for at, lag in pauses],
        }

    def _request(self, exchange: Exchange, start: float) -> Request:
        def since_due(moment: float) -> float:
            return round(1000 * (moment - exchange.due), 2)

        reply = exchange.reply
        body = self.client.full_body(exchange.body)
        times = list(map(since_due, reply.chunks))
        cached_tokens = reply.cached_tokens
        if cached_tokens is None and self._hits_seen and self.runtime.dialect.omits_zero_hits:
            cached_tokens = 0
        limit = body.get("max_tokens") or body.get("max_output_tokens")
        return Request(
            session=exchange.session,
            turn=exchange.turn,
            due_s=round(exchange.due - start, 6),
            late_ms=since_due(reply.sent),
            ttft_ms=times[0] if times else None,
            ttfo_ms=None if reply.first_output is None else since_due(reply.first_output),
            prompt_tokens=reply.prompt_tokens,
            cached_tokens=cached_tokens,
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


def _raise_on_silence(traffic: Traffic) -> None:
    for exchange in traffic.exchanges:
        if exchange.reply.timed_out:
            raise TimeoutError(exchange.reply.error)


def _growth(before: dict[str, float], after: dict[str, float]) -> dict[str, float]:
    changes = {name: value - before.get(name, 0) for name, value in after.items()}
    return {name: round(change, 6) for name, change in changes.items() if change > 0}
