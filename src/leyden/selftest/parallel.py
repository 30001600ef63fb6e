"""Several processes of checks at once. On a GPU nearly all their time goes on compiling, which the CPU does."""

import math
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

from leyden.selftest.results import Outcome
from leyden.selftest.worker import run_apart


def run_all(device: str, names: Sequence[str], most_processes: int, seconds: float = math.inf) -> Iterator[Outcome]:
    """As they end. No check begins after that many seconds, and those that are left fail."""
    deadline = time.monotonic() + seconds
    waiting = list(reversed(names))
    outcomes = SimpleQueue[Outcome | None]()

    def next_names() -> Iterator[str]:
        while time.monotonic() < deadline:
            try:
                yield waiting.pop()
            except IndexError:
                return

    def work() -> None:
        try:
            for outcome in run_apart(device, next_names()):
                outcomes.put(outcome)
        finally:
            outcomes.put(None)

    processes = min(most_processes, os.cpu_count() or 1)
    with ThreadPoolExecutor(processes) as pool:
        workers = [pool.submit(work) for _ in range(processes)]
        try:
            for _ in workers:
                yield from iter(outcomes.get, None)
        finally:
            deadline = -math.inf  # if the caller has seen enough
    for worker in workers:
        worker.result()
    for name in reversed(waiting):
        yield Outcome(name, False, 0, "there was no time left for it", conclusive=False)
