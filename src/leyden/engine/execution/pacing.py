"""How long a block of the model takes on this machine, and so how much of one fits between two pauses.

Timing decides only where a step pauses, which never changes a result.
"""

import math
from collections import defaultdict, deque

from leyden.backends.sampling import Ints
from leyden.models.base import BlockKind

LEAST_ROWS = 16  # of a block at a time
_FIRST_ROWS = 64  # of a kind of block that has not been timed
# A block is cut into parts only if it would take this many slices: with fewer rows, each weight is used less often.
_LONGEST_BLOCK_SLICES = 7
_LONGEST_BESIDE_REPLIES = 4.5  # the gap between a reply's tokens also holds its wait for a turn, and its own step
# An attention block's projections cost about as much as attending to this many positions.
_PROJECTION_POSITIONS = 512


def _work(kind: BlockKind, positions: Ints) -> int:
    if kind == "attention":
        return int(positions.sum(dtype=int)) + _PROJECTION_POSITIONS * len(positions)
    return len(positions)


class Pacer:
    """Rows are given by their positions in their sequences, since attention takes longer for later ones."""

    def __init__(self, slice_seconds: float) -> None:
        self.slice_seconds = slice_seconds
        self.replies_wait = False
        self._rates: defaultdict[BlockKind, deque[float]] = defaultdict(lambda: deque(maxlen=3))  # seconds a unit

    def record(self, kind: BlockKind, positions: Ints, seconds: float) -> None:
        if len(positions) >= LEAST_ROWS:  # the time of fewer is that of reading the weights
            self._rates[kind].append(seconds / _work(kind, positions))

    def predict(self, kind: BlockKind, positions: Ints) -> float:
        """Anything may hold a block up, but nothing hurries it: the quickest of the last few is the best guess."""
        return min(self._rates[kind], default=0) * _work(kind, positions)

    def rows_at_once(self, kind: BlockKind, positions: Ints, done: int) -> int:
        """How many rows of a step to take through a block next, when `done` of them are through it."""
        remaining = positions[done:]
        if not self._rates[kind]:
            return min(len(remaining), _FIRST_ROWS)
        limit = (_LONGEST_BESIDE_REPLIES if self.replies_wait else _LONGEST_BLOCK_SLICES) * self.slice_seconds
        if kind == "attention":  # it loses little by being cut, and so need never be the longest wait
            others = [self.predict(other, positions) for other in self._rates if other != "attention"]
            limit = min(limit, max([self.slice_seconds, *others]))
        parts = max(1, math.ceil(self.predict(kind, remaining) / limit))
        return min(len(remaining), max(LEAST_ROWS, math.ceil(len(remaining) / parts)))
