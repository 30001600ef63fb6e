"""Which tokens go into each step. There are no phases, only tokens computed and tokens wanted."""

from collections import deque
from dataclasses import dataclass, field

from leyden.cache.blocks import Blocks
from leyden.ops.backend import PAGE_TOKENS


@dataclass(eq=False)
class Sequence:
    id: int
    tokens: list[int]
    limit: int  # the length at which it ends
    computed: int = 0
    slot: int = -1
    pages: list[int] = field(default_factory=list)

    @property
    def wanted(self) -> int:
        return len(self.tokens) - self.computed


class Scheduler:
    """First come, first served. A sequence starts once there is memory for it to reach its limit."""

    def __init__(self, pages: Blocks, slots: Blocks, budget: int, max_running: int) -> None:
        self._pages, self._slots, self._budget, self._max_running = pages, slots, budget, max_running
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        self._pages.release(sequence.pages)
        self._slots.release([sequence.slot])

    def plan(self, step_tokens: int) -> list[tuple[Sequence, int]]:
        """The sequences of the next step, each with a count of tokens. Short needs come first."""
        while self.waiting and len(self.running) < self._max_running and self._admit(self.waiting[0]):
            self.running.append(self.waiting.popleft())
        plan = []
        for sequence in sorted(self.running, key=lambda s: s.wanted > 1):
            if count := min(sequence.wanted, step_tokens):
                plan.append((sequence, count))
                step_tokens -= count
        return plan

    def _admit(self, sequence: Sequence) -> bool:
        pages = -(-sequence.limit // PAGE_TOKENS)
        needed = pages * self._pages.block_bytes + self._slots.block_bytes
        if self._pages.used_bytes + self._slots.used_bytes + needed > self._budget:
            return False
        sequence.slot, sequence.pages = self._slots.new(), [self._pages.new() for _ in range(pages)]
        return True
