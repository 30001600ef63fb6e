"""A search for the highest load at which a server still meets its targets."""

import math
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from leyden.client.reply import Json
from leyden.lab.analysis.claims import SEARCH_STEP
from leyden.lab.analysis.measures import HIGHEST_RATE, MOST_STREAMS
from leyden.lab.analysis.metrics import summary
from leyden.lab.load.bench import Bench
from leyden.lab.load.prose import Prose
from leyden.lab.records.schema import Cell
from leyden.lab.settings import Seconds
from leyden.lab.workloads.synthetic import MOST_REQUESTS, Synthetic

_LEAST_RATE = 1 / 64
_LEAST_ARRIVALS = 16
_MOST_SLIP = 0.05  # of a step's time, that its last first token may lag beyond its earliest


def _keeps_up(cell: Cell) -> bool:
    """Beyond its capacity a server's queue grows, even if a short step ends before any target is missed."""
    waits = [(request.due_s, request.ttft_ms / 1000) for request in cell.requests if request.ttft_ms is not None]
    span = max(due for due, _ in waits)
    return max(due + wait for due, wait in waits) - span - min(wait for _, wait in waits) <= _MOST_SLIP * span


class Capacity(Synthetic):
    """It doubles the load until a step fails, and then halves the gap."""

    kind = "capacity"
    quick_settings: ClassVar[Json] = {"prompt_tokens": 128, "output_tokens": 32, "seconds": 5}

    by: Literal["concurrency", "rate"] = "concurrency"
    share: float = Field(0.95, gt=0, le=1)  # of the requests, that must meet the targets
    seconds: Seconds = 60  # of each step
    most: float = Field(1024, ge=1, le=16384)

    @model_validator(mode="after")
    def _has_targets(self) -> Self:
        if not self.targets:
            raise ValueError("it needs targets, such as ttft_ms:1000 itl_ms:50")
        return self

    async def _holds(self, bench: Bench, prose: Prose, load: float) -> bool:
        if self.by == "concurrency":
            cell = self.cell(point={self.by: int(load)}, probe=True, concurrency=int(load), seconds=self.seconds)
            await self.closed_loop(bench, prose, cell, 0)
        else:
            requests = min(MOST_REQUESTS, max(_LEAST_ARRIVALS, round(load * self.seconds)))
            await self.open_loop(bench, prose, self.cell(point={self.by: load}, probe=True), load, requests)
        measured = bench.cells[-1]
        return summary(measured)["good_share"] >= self.share and (self.by == "concurrency" or _keeps_up(measured))

    def _next_load(self, good: float, bad: float) -> float | None:
        """`good` is 0 until a step has held, and `bad` is infinite until one has failed."""
        if bad == math.inf:
            return min(2 * good, self.most) if good < self.most else None
        if self.by == "concurrency":
            return (good + bad) // 2 if bad > max(good + 1, good * SEARCH_STEP) else None
        if not good:
            return bad / 2 if bad > _LEAST_RATE else None
        return float(f"{math.sqrt(good * bad):.3g}") if bad > good * SEARCH_STEP else None

    async def run(self, bench: Bench) -> None:
        prose = await Prose.measure(bench.client, self.route, self.longest_prompt())
        if not bench.fits(self.cell(), self.longest_request):
            return
        good, bad = 0.0, math.inf
        load: float | None = 1
        while load:
            good, bad = (load, bad) if await self._holds(bench, prose, load) else (good, load)
            load = self._next_load(good, bad)
        notes = list(prose.notes)
        if not good:
            notes.append(f"An arm missed its targets even at a {self.by} of {bad:g}.")
        elif bad == math.inf:
            notes.append(f"An arm met its targets at the highest {self.by} that was tried, so its capacity is more.")
        measure = MOST_STREAMS if self.by == "concurrency" else HIGHEST_RATE
        bench.cells.append(self.cell(figures={measure.key: good} if good else {}, notes=notes))
