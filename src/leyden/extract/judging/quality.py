"""Figures from verdicts: of one run, between two, and of the judge against a user's labels."""

import csv
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import NormalDist, fmean
from typing import Any

import numpy as np

from leyden.errors import LeydenError
from leyden.extract.results import AXES, FactRow, Judgement
from leyden.files import read_lines
from leyden.lab.analysis.statistics import t95

RESAMPLES, LEAST_SECTIONS = 4000, 5
_WORDS = dict.fromkeys(("true", "yes", "y", "1", "1.0"), True) | dict.fromkeys(("false", "no", "n", "0", "0.0"), False)


def figures(judgement: Judgement) -> dict[str, Any]:
    judged = [verdict for verdict in judgement.verdicts if verdict.clean is not None]
    clean = sum(bool(verdict.clean) for verdict in judged)
    rate = clean / len(judged) if judged else None
    return {
        "judged": len(judged),
        "clean": clean,
        "clean_rate": rate,
        "standard_error": None if rate is None else math.sqrt(rate * (1 - rate) / len(judged)),
        **{axis: sum(getattr(verdict, axis) for verdict in judged) for axis in AXES},
        "missed": sum(map(len, judgement.missed.values())),
        "replies_cut_off": judgement.cut_off,
        "skipped": len(judgement.verdicts) - len(judged),
        "contradictory": sum(verdict.contradictory for verdict in judged),
    }


def by_section(judgement: Judgement) -> dict[str, list[int]]:
    """Clean facts, and judged ones."""
    counts = {section: [0, 0] for section in judgement.missed}
    for verdict in judgement.verdicts:
        pair = counts.setdefault(verdict.section, [0, 0])
        pair[0] += bool(verdict.clean)
        pair[1] += verdict.clean is not None
    return counts


def contrast(first: Judgement, second: Judgement) -> dict[str, Any]:
    """The second's clean rate less the first's, on the sections that both have. Facts of a section err together,
    so it is sections that are resampled, and the gap must pass both that and the plain standard error."""
    a, b = by_section(first), by_section(second)
    counts = np.array([[*a[section], *b[section]] for section in a if section in b], float).reshape(-1, 4)
    totals = counts.sum(axis=0)
    if len(counts) < LEAST_SECTIONS or not (totals[1] and totals[3]):
        return {"sections": len(counts), "verdict": "undecided"}
    rates, rng = totals[::2] / totals[1::2], np.random.default_rng(0)
    sums = np.array([counts[rng.integers(len(counts), size=len(counts))].sum(axis=0) for _ in range(RESAMPLES)])
    sums = sums[(sums[:, 1] > 0) & (sums[:, 3] > 0)]
    n = len(counts)
    tail = NormalDist().cdf(-t95(n - 1) * math.sqrt(n / (n - 1)))  # plain percentiles are too narrow for few sections
    low, high = np.quantile(sums[:, 2] / sums[:, 3] - sums[:, 0] / sums[:, 1], [tail, 1 - tail])
    gap, error = float(rates[1] - rates[0]), math.sqrt((rates * (1 - rates) / totals[1::2]).sum())
    verdict = "tie" if low <= 0 <= high or abs(gap) <= 1.96 * error else "second" if gap > 0 else "first"
    return {
        "sections": len(counts),
        "gap": gap,
        "standard_error": error,
        "low": float(low),
        "high": float(high),
        "verdict": verdict,
    }


def jaccard(first: Mapping[str, Sequence[FactRow]], second: Mapping[str, Sequence[FactRow]]) -> float | None:
    """Shared quotes over all quotes, by section, without the sections in which neither run has any."""
    shares = []
    for section in first.keys() & second.keys():
        a, b = ({" ".join(fact.evidence.split()) for fact in run[section]} for run in (first, second))
        shares += [len(a & b) / len(a | b)] if a | b else []
    return fmean(shares) if shares else None


def read_labels(path: Path) -> dict[str, bool]:
    """JSONL or CSV, with `id` and `clean`. A row whose `clean` is blank has no label."""
    lines = list(read_lines(path, "file of labels", 256))
    first = next((line for line in lines if line.strip()), "")
    try:
        if first.lstrip().startswith("{"):
            rows = [dict(json.loads(line)) for line in lines if line.strip()]
        else:
            header = next((n for n, line in enumerate(lines) if "clean" in line.lower() and "id" in line.lower()), 0)
            rows = list(
                csv.DictReader(lines[header:], delimiter=max(",;\t", key="".join(lines[header : header + 1]).count))
            )
    except (ValueError, TypeError, csv.Error, RecursionError) as error:
        raise LeydenError(f"{path} is neither JSONL nor CSV: {error}.") from None
    labels = {}
    for given in rows:
        row = {
            str(name).strip().lower(): "" if value is None else str(value).strip().lower()
            for name, value in given.items()
        }
        if word := row.get("clean"):
            if word not in _WORDS or not row.get("id"):
                raise LeydenError(
                    f"In {path}, the fact {row.get('id') or 'without an id'} has clean = {word!r}; write yes or no."
                )
            labels[row["id"]] = _WORDS[word]
    if not labels:
        raise LeydenError(f"{path} has no label. Add a column `clean` to facts.csv, and fill it with yes or no.")
    return labels


def calibration(judgements: Sequence[Judgement], labels: Mapping[str, bool]) -> dict[str, Any]:
    verdicts = {v.id: v.clean for judgement in judgements for v in judgement.verdicts if v.clean is not None}
    pairs = [(verdicts[id], label) for id, label in labels.items() if id in verdicts]
    if not pairs:
        raise LeydenError("No label has the id of a fact that was judged.")
    agreement, (judge, user) = fmean(a == b for a, b in pairs), map(fmean, zip(*pairs, strict=True))
    chance = judge * user + (1 - judge) * (1 - user)
    kappa = (agreement - chance) / (1 - chance) if chance < 1 else None
    return {"labels": len(pairs), "unmatched": len(labels) - len(pairs), "agreement": agreement, "kappa": kappa}
