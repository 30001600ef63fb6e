"""Figures from verdicts: of one run, and between two."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import NormalDist, fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leyden.extract.results import AXES, FactRow, Judgement
from leyden.lab.analysis.statistics import t95

RESAMPLES = 4000
LEAST_SECTIONS = 5
_Z95 = NormalDist().inv_cdf(0.975)


def wilson(successes: float, trials: float) -> tuple[float, float]:
    """Wilson's 95% interval for a rate. Unlike the standard error's, it is not empty where all or none succeed."""
    rate, spread = successes / trials, _Z95**2 / trials
    middle = (rate + spread / 2) / (1 + spread)
    margin = math.sqrt(spread * (rate * (1 - rate) + spread / 4)) / (1 + spread)
    return max(0, middle - margin), min(1, middle + margin)


def figures(judgement: Judgement) -> dict[str, Any]:
    judged = [verdict for verdict in judgement.verdicts if verdict.clean is not None]
    clean = sum(bool(verdict.clean) for verdict in judged)
    rate = clean / len(judged) if judged else None
    low, high = wilson(clean, len(judged)) if judged else (None, None)
    return {
        "judged": len(judged),
        "clean": clean,
        "clean_rate": rate,
        "low": low,
        "high": high,
        "standard_error": None if rate is None else math.sqrt(rate * (1 - rate) / len(judged)),
        **{axis: sum(getattr(verdict, axis) for verdict in judged) for axis in AXES},
        "missed": sum(map(len, judgement.missed.values())),
        "replies_cut_off": judgement.cut_off,
        "skipped": len(judgement.verdicts) - len(judged),
        "contradictory": sum(verdict.contradictory for verdict in judged),
    }


def clean_by_section(judgement: Judgement) -> Counter[str]:
    return Counter(verdict.section for verdict in judgement.verdicts if verdict.clean)


def _counts_by_section(judgement: Judgement) -> dict[str, tuple[int, int]]:
    """Clean facts, and judged ones."""
    clean = clean_by_section(judgement)
    judged = Counter(verdict.section for verdict in judgement.verdicts if verdict.clean is not None)
    sections = [*judgement.missed, *(verdict.section for verdict in judgement.verdicts)]
    return {section: (clean[section], judged[section]) for section in sections}


def _gap_interval(counts: NDArray[np.float64]) -> tuple[float, float]:
    """95%, by a paired bootstrap over sections. `counts` is [section, run, clean or judged]."""
    n = len(counts)
    rng = np.random.default_rng(0)
    totals = np.array([counts[rng.integers(n, size=n)].sum(axis=0) for _ in range(RESAMPLES)])
    clean, judged = totals[..., 0], totals[..., 1]
    has_rates = (judged > 0).all(axis=1)
    rates = clean[has_rates] / judged[has_rates]
    tail = NormalDist().cdf(-t95(n - 1) * math.sqrt(n / (n - 1)))  # plain percentiles are too narrow for few sections
    low, high = np.quantile(rates[:, 1] - rates[:, 0], [tail, 1 - tail])
    return float(low), float(high)


def contrast(first: Judgement, second: Judgement) -> dict[str, Any]:
    """The second's clean rate less the first's, on the sections that both have. Facts of a section err together,
    so it is sections that are resampled, and the gap must pass that and the plain interval."""
    first_counts, second_counts = _counts_by_section(first), _counts_by_section(second)
    shared = [section for section in first_counts if section in second_counts]
    undecided = {"sections": len(shared), "verdict": "undecided"}
    if len(shared) < LEAST_SECTIONS:
        return undecided
    counts = np.array([[first_counts[section], second_counts[section]] for section in shared], float)
    clean, judged = counts.sum(axis=0).T  # each has a number for each run
    if not judged.all():
        return undecided
    rates = clean / judged
    gap = float(rates[1] - rates[0])
    error = math.sqrt((rates * (1 - rates) / judged).sum())
    low, high = _gap_interval(counts)
    # Newcombe's interval for a difference, which is made of the two Wilson intervals.
    (_, behind_high), (ahead_low, _) = (wilson(clean[run], judged[run]) for run in np.argsort(rates))
    is_tie = low <= 0 <= high or abs(gap) <= math.hypot(max(rates) - ahead_low, behind_high - min(rates))
    leader = "second" if gap > 0 else "first"
    return {
        "sections": len(shared),
        "gap": gap,
        "standard_error": error,
        "low": low,
        "high": high,
        "verdict": "tie" if is_tie else leader,
    }


def _quotes(facts: Sequence[FactRow]) -> set[str]:
    return {" ".join(fact.evidence.split()) for fact in facts}


def jaccard(first: Mapping[str, Sequence[FactRow]], second: Mapping[str, Sequence[FactRow]]) -> float | None:
    """Shared quotes over all quotes, by section, without the sections in which neither run has any."""
    shares = []
    for section in first.keys() & second.keys():
        a, b = _quotes(first[section]), _quotes(second[section])
        if a or b:
            shares.append(len(a & b) / len(a | b))
    return fmean(shares) if shares else None
