"""What drafts add to a step on this machine, and so how many are worth having."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median_low

_MEMORY_STEPS = 400  # after which a size that was not used is measured afresh
_PLAIN_EVERY = 32  # steps
_LEAST_GAIN = 1.03  # over a plain step, for drafts to be worth the risk
_WEIGHTS_IN_ROWS = 4  # a hopeful guess: reading the weights takes as long as computing this many rows


class StepCosts:
    """For one number of replies: a step's time by its number of drafts, as a multiple of a plain step's.

    A plain step's time moves with the machine's load and the depth of the context, so it is taken again and again.
    """

    def __init__(self, replies: int) -> None:
        self._replies = replies
        self._steps = 0
        self._ratios: dict[int, deque[float]] = {}  # by number of drafts
        self._last_used: dict[int, int] = {}  # the step, by number of drafts
        self._plain: deque[float] = deque(maxlen=2)

    def restart(self) -> None:
        """For other sequences."""
        self._plain.clear()

    @property
    def plain_seconds(self) -> float | None:
        """None if the next step must be a plain one. A step may be held up by anything, but nothing hurries it."""
        if not self._plain:
            return None
        interval = _PLAIN_EVERY if len(self._plain) > 1 else 2  # one timing alone is soon checked
        return None if self._steps - self._last_used[0] >= interval else min(self._plain)

    def add(self, drafts: int, seconds: float) -> None:
        self._steps += 1
        self._last_used[drafts] = self._steps
        if not drafts:
            self._plain.append(max(seconds, 1e-9))
        elif len(self._plain) > 1:
            self._ratios.setdefault(drafts, deque(maxlen=7)).append(seconds / min(self._plain))
        for stale in [count for count in self._ratios if self._steps - self._last_used[count] >= _MEMORY_STEPS]:
            del self._ratios[stale]

    def curve(self, most: int) -> list[float]:
        """For 0 to `most` drafts. What has not been measured is guessed from its neighbours, on the hopeful side."""
        known = [(0, 1.0), *sorted((drafts, median_low(ratios)) for drafts, ratios in self._ratios.items())]
        following = [*known[1:], (most + 1, math.inf)]
        costs: list[float] = []
        for (low, cost_at_low), (high, cost_at_high) in zip(known, following, strict=True):
            slopes = [
                cost_at_low / (self._replies + _WEIGHTS_IN_ROWS + low),  # the mean cost of a row
                (cost_at_high - cost_at_low) / max(1, high - low),  # towards the next size that is known
            ]
            if low:
                slopes.append((cost_at_low - 1) / low)  # the mean cost of a draft so far
            slope = min(slopes)
            costs += [max(1.0, cost_at_low + slope * more) for more in range(high - low)]
        return costs[: most + 1]


def best_count(replies: int, chances: Sequence[float], costs: Sequence[float]) -> tuple[float, int]:
    """The gain over none, and the number of drafts, likeliest first, that give the most tokens in a given time."""
    best = (_LEAST_GAIN, 0)
    expected_tokens = float(replies)
    for count, chance in enumerate(chances, 1):
        expected_tokens += chance
        gain = expected_tokens / replies / costs[count]
        best = max(best, (gain, count))
    return best
