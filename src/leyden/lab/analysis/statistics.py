"""The rule that names a winner. The unit is a start of the server, never a request."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean, stdev

MOST_SCATTER = 0.03


def percentile(ordered: Sequence[float], share: float) -> float:
    """Linear between ranks, as NumPy's default is."""
    below, fraction = divmod(share * (len(ordered) - 1), 1)
    low, high = ordered[int(below)], ordered[min(int(below) + 1, len(ordered) - 1)]
    return low + fraction * (high - low)


def variation(values: Sequence[float]) -> float | None:
    return stdev(values) / abs(fmean(values)) if len(values) > 1 and fmean(values) else None


def _within(angle: float, freedom: int) -> float:
    """P(|T| < sqrt(freedom) tan(angle)), by the finite series that whole degrees of freedom have."""
    term, total = math.cos(angle) if freedom % 2 else 1.0, 0.0
    for power in range(freedom % 2, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return 2 / math.pi * (angle + math.sin(angle) * total) if freedom % 2 else math.sin(angle) * total


@cache
def t95(freedom: int) -> float:
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if _within(middle, freedom) < 0.95 else (low, middle)
    return math.sqrt(freedom) * math.tan(low)


@dataclass(frozen=True)
class Interval:
    mean: float
    low: float
    high: float
    pairs: int


def paired(first: Mapping[Hashable, float], second: Mapping[Hashable, float], least: int = 2) -> Interval | None:
    differences = [first[key] - second[key] for key in first if key in second]
    if len(differences) < least:
        return None
    mean, half = fmean(differences), t95(len(differences) - 1) * stdev(differences) / math.sqrt(len(differences))
    return Interval(mean, mean - half, mean + half, len(differences))


def decisive(gap: Interval, drift: float) -> bool:
    return gap.low > 0 and gap.mean > drift + 1e-9
