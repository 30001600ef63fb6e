"""What drafts add to a step on this machine, and so how many are worth having."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median_low

_MEMORY_STEPS = 400  # after which a size that was not used is measured afresh
_LEAST_GAIN = 1.03  # over a plain step, for drafts to be worth the risk


class StepCosts:
    """For one number of replies: a step's time by its number of drafts, as a multiple of a plain step's.

    A plain step's time moves with the machine's load and the depth of the context, so it is taken again and again.
    """

    def __init__(self, replies: int) -> None:
        self._replies, self._steps = replies, 0
        self._ratios: dict[int, deque[float]] = {}
        self._used: dict[int, int] = {}
        self._plain: deque[float] = deque(maxlen=2)

    def restart(self) -> None:
        """For other sequences."""
        self._plain.clear()

    @property
    def plain_seconds(self) -> float | None:
        """None if the next step must be a plain one. A step may be held up by anything, but nothing hurries it."""
        due = not self._plain or self._steps - self._used[0] >= (32 if len(self._plain) > 1 else 2)
        return None if due else min(self._plain)

    def add(self, drafts: int, seconds: float) -> None:
        self._steps += 1
        self._used[drafts] = self._steps
        if not drafts:
            self._plain.append(max(seconds, 1e-9))
        elif len(self._plain) > 1:
            self._ratios.setdefault(drafts, deque(maxlen=7)).append(seconds / min(self._plain))
        self._ratios = {n: ratios for n, ratios in self._ratios.items() if self._steps - self._used[n] < _MEMORY_STEPS}

    def curve(self, most: int) -> list[float]:
        """For 0 to `most` drafts. What has not been measured is guessed from its neighbours, on the hopeful side."""
        known = [(0, 1.0), *sorted((n, median_low(ratios)) for n, ratios in self._ratios.items())]
        costs: list[float] = []
        for (low, at_low), (high, at_high) in zip(known, [*known[1:], (most + 1, math.inf)], strict=True):
            slopes = [at_low / (self._replies + 4 + low), (at_high - at_low) / max(1, high - low)]
            slope = min(slopes + ([(at_low - 1) / low] if low else []))
            costs += [max(1.0, at_low + slope * n) for n in range(high - low)]
        return costs[: most + 1]


def best_count(replies: int, chances: Sequence[float], costs: Sequence[float]) -> tuple[float, int]:
    """How many of the drafts, likeliest first, give the most tokens in a given time; and the gain over none."""
    best, tokens = (_LEAST_GAIN, 0), float(replies)
    for count, chance in enumerate(chances, 1):
        tokens += chance
        best = max(best, (tokens / replies / costs[count], count))
    return best
