"""Engines in this process that take steps in turn, so that a noisy machine treats them alike."""

import random
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from leyden.engine.engine import Engine
from leyden.engine.types import Failure, Request


def random_ids(rng: random.Random, count: int) -> list[int]:
    return [rng.randrange(1000, 49152) for _ in range(count)]


@dataclass
class Lane:
    engine: Engine
    requests: Sequence[Request]
    seconds: float = 0  # from the first token on
    ids: dict[int, list[int]] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        return sum(len(ids) - 1 for ids in self.ids.values())

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds

    def step(self) -> None:
        start, timed = time.perf_counter(), len(self.ids) == len(self.requests)
        outputs = self.engine.step()
        self.seconds += timed * (time.perf_counter() - start)
        for output in outputs:
            if isinstance(output, Failure):
                sys.exit(output.message)
            self.ids.setdefault(output.request, []).append(output.id)


def race(*lanes: Lane) -> None:
    """The one that has written least goes next, for at least 0.1 s: the other's threads take a while to sleep."""
    for lane in lanes:
        while lane.engine.warm():
            pass
        for request in lane.requests:
            lane.engine.submit(request)
    while busy := [lane for lane in lanes if lane.engine.busy]:
        lane = min(busy, key=lambda lane: lane.tokens)
        time.sleep(0.003)
        until = time.perf_counter() + 0.1
        while lane.engine.busy and time.perf_counter() < until:
            lane.step()
