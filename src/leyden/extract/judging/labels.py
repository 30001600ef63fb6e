"""A user's own labels of facts, and how well the judge agrees with them."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from leyden.errors import LeydenError
from leyden.extract.results import Judgement
from leyden.files import read_text

_MOST_MIB = 256
_WORDS = dict.fromkeys(("true", "yes", "y", "1", "1.0"), True) | dict.fromkeys(("false", "no", "n", "0", "0.0"), False)


def _rows(lines: list[str]) -> list[dict[Any, Any]]:
    filled = [line for line in lines if line.strip()]
    if not filled:
        return []
    if filled[0].lstrip().startswith("{"):
        return [dict(json.loads(line)) for line in filled]
    # A spreadsheet may put lines above the header, and its delimiter depends on the country.
    header = next((n for n, line in enumerate(lines) if "clean" in line.lower() and "id" in line.lower()), 0)
    delimiter = max(",;\t", key=lines[header].count)
    return list(csv.DictReader(lines[header:], delimiter=delimiter))


def _plain(cell: object) -> str:
    return "" if cell is None else str(cell).strip().lower()


def read_labels(path: Path) -> dict[str, bool]:
    """JSONL or CSV, with `id` and `clean`. A row whose `clean` is blank has no label."""
    lines = list(io.StringIO(read_text(path, "file of labels", _MOST_MIB)))
    try:
        rows = _rows(lines)
    except (ValueError, TypeError, csv.Error, RecursionError) as error:
        raise LeydenError(f"{path} is neither JSONL nor CSV: {error}.") from None
    labels = {}
    for row in rows:
        cells = {_plain(name): _plain(value) for name, value in row.items()}
        fact_id, word = cells.get("id"), cells.get("clean")
        if not word:
            continue
        if word not in _WORDS or not fact_id:
            raise LeydenError(
                f"In {path}, the fact {fact_id or 'without an id'} has clean = {word!r}; write yes or no."
            )
        labels[fact_id] = _WORDS[word]
    if not labels:
        raise LeydenError(f"{path} has no label. Add a column `clean` to facts.csv, and fill it with yes or no.")
    return labels


def calibration(judgements: Sequence[Judgement], labels: Mapping[str, bool]) -> dict[str, Any]:
    """The share of labels with which the judge agrees, and Cohen's kappa."""
    verdicts: dict[str, bool] = {}
    for judgement in judgements:
        verdicts |= {verdict.id: verdict.clean for verdict in judgement.verdicts if verdict.clean is not None}
    matched = [fact_id for fact_id in labels if fact_id in verdicts]
    if not matched:
        raise LeydenError("No label has the id of a fact that was judged.")
    agreement = fmean(verdicts[fact_id] == labels[fact_id] for fact_id in matched)
    judge_rate = fmean(verdicts[fact_id] for fact_id in matched)
    user_rate = fmean(labels[fact_id] for fact_id in matched)
    chance = judge_rate * user_rate + (1 - judge_rate) * (1 - user_rate)
    kappa = (agreement - chance) / (1 - chance) if chance < 1 else None
    return {"labels": len(matched), "unmatched": len(labels) - len(matched), "agreement": agreement, "kappa": kappa}
