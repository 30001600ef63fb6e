"""The rule that names a winner. The unit is a start of the server, never a request."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

MOST_SCATTER = 0.03
_ROUNDING = 1e-9


def variation(values: Sequence[float]) -> float | None:
    """The coefficient of variation, where there is one."""
    if len(values) < 2 or not fmean(values):
        return None
    return stdev(values) / abs(fmean(values))


def t95(degrees_of_freedom: int) -> float:
    """Student's t for a two-sided 95% interval."""
    from scipy.special import stdtrit  # slow to import, and most commands need no interval

    return float(stdtrit(degrees_of_freedom, 0.975))


@dataclass(frozen=True)
class Interval:
    mean: float
    low: float
    high: float
    pairs: int


def paired_interval(
    first: Mapping[Hashable, float], second: Mapping[Hashable, float], least_pairs: int = 2
) -> Interval | None:
    """The mean of first minus second over the keys that they share, with its 95% interval."""
    differences = [first[key] - second[key] for key in first if key in second]
    pairs = len(differences)
    if pairs < least_pairs:
        return None
    mean = fmean(differences)
    margin = t95(pairs - 1) * stdev(differences) / math.sqrt(pairs)
    return Interval(mean, mean - margin, mean + margin, pairs)


def decisive(gap: Interval, drift: float) -> bool:
    """The interval excludes 0, and the gap exceeds what one arm drifted against itself."""
    return gap.low > 0 and gap.mean > drift + _ROUNDING
