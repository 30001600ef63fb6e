"""Moments when a server, or the client, stood still. They stay in the percentiles too."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import pairwise
from statistics import median

from leyden.lab.analysis.metrics import answered
from leyden.lab.analysis.statistics import variation
from leyden.lab.records.schema import Cell

TIMES_USUAL = 4
LEAST_EXCESS_MS = 50


@dataclass(frozen=True)
class Stall:
    at_s: float  # from the cell's start
    ms: float
    phase: str
    streams: int = 1
    spacing_s: float | None = None  # since the one before

    def wall_time(self, cell: Cell) -> datetime | None:
        return cell.started and cell.started + timedelta(seconds=self.at_s)

    def overlaps(self, at_s: float, ms: float) -> bool:
        return at_s < self.at_s + self.ms / 1000 and self.at_s < at_s + ms / 1000


def outliers(waits: list[tuple[float, float]], phase: str) -> list[Stall]:
    """Each wait is when it began, in seconds, and how long it took, in milliseconds."""
    usual = median(ms for _, ms in waits) if waits else 0
    limit = max(TIMES_USUAL * usual, usual + LEAST_EXCESS_MS)
    return [Stall(at_s, ms, phase) for at_s, ms in waits if ms > limit]


def _stalls_of_streams(cell: Cell) -> list[Stall]:
    first_tokens, gaps = [], []
    for request in answered(cell):
        if request.ttft_ms is not None:
            first_tokens.append((request.due_s, request.ttft_ms))
            now = request.due_s + request.ttft_ms / 1000
            for gap in request.gaps_ms:
                gaps.append((now, gap))
                now += gap / 1000
    found = outliers(gaps, "decode")
    if cell.alike and cell.concurrency == 1:  # otherwise a long first wait may be a long prompt, or a queue
        found += outliers(first_tokens, "first token")
    outside = [(request.due_s, request.outside_ms) for request in cell.requests if request.outside_ms is not None]
    return found + outliers(outside, "outside the model")


def stalls(cell: Cell) -> list[Stall]:
    """Streams that wait at once count as one stall."""
    merged: list[Stall] = []
    for stall in sorted(_stalls_of_streams(cell), key=lambda stall: stall.at_s):
        last = merged[-1] if merged else None
        middle_s = stall.at_s + stall.ms / 2000
        if last and last.overlaps(middle_s, 0):
            merged[-1] = replace(last, ms=max(last.ms, stall.ms), streams=last.streams + 1)
            continue
        client_paused_ms = sum(ms for at_s, ms in cell.pauses if stall.overlaps(at_s, ms))
        phase = "client" if client_paused_ms > stall.ms / 2 else stall.phase
        merged.append(replace(stall, phase=phase, spacing_s=stall.at_s - last.at_s if last else None))
    return merged


def period_s(found: list[Stall]) -> float | None:
    """Their spacing, if it is regular enough to point to a timer."""
    spacings = [later.at_s - earlier.at_s for earlier, later in pairwise(found)]
    regular = len(spacings) >= 3 and (variation(spacings) or 0) < 0.1
    return median(spacings) if regular else None
