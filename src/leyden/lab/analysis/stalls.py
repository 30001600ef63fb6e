"""Moments when a server, or the client, stood still. They stay in the percentiles too."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import pairwise
from statistics import median

from leyden.lab.analysis.metrics import answered
from leyden.lab.analysis.statistics import variation
from leyden.lab.records.schema import Cell

TIMES_USUAL, LEAST_EXCESS_MS = 4, 50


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
    usual = median(ms for _, ms in waits) if waits else 0
    return [Stall(at, ms, phase) for at, ms in waits if ms > max(TIMES_USUAL * usual, usual + LEAST_EXCESS_MS)]


def stalls(cell: Cell) -> list[Stall]:
    """Streams that wait at once count as one stall."""
    firsts, gaps = [], []
    for request in answered(cell):
        if request.ttft_ms is not None:
            firsts.append((request.due_s, request.ttft_ms))
            now = request.due_s + request.ttft_ms / 1000
            for gap in request.gaps_ms:
                gaps.append((now, gap))
                now += gap / 1000
    found = outliers(gaps, "decode") + (outliers(firsts, "first token") if cell.alike and cell.concurrency == 1 else [])
    found += outliers([(r.due_s, r.outside_ms) for r in cell.requests if r.outside_ms is not None], "outside the model")
    merged: list[Stall] = []
    for stall in sorted(found, key=lambda stall: stall.at_s):
        if merged and (last := merged[-1]).overlaps(stall.at_s + stall.ms / 2000, 0):
            merged[-1] = replace(last, ms=max(last.ms, stall.ms), streams=last.streams + 1)
            continue
        paused = sum(ms for at, ms in cell.pauses if stall.overlaps(at, ms))
        spacing = stall.at_s - merged[-1].at_s if merged else None
        merged.append(replace(stall, phase="client" if paused > stall.ms / 2 else stall.phase, spacing_s=spacing))
    return merged


def period_s(found: list[Stall]) -> float | None:
    """Their spacing, if it is regular enough to point to a timer."""
    spacings = [b.at_s - a.at_s for a, b in pairwise(found)]
    return median(spacings) if len(spacings) >= 3 and (variation(spacings) or 0) < 0.1 else None
