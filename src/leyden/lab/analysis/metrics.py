"""The figures of a cell, from its requests. docs/lab.md defines each."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median
from typing import Any

import numpy as np

from leyden.lab.records.schema import Cell, Request

WEAK_BELOW = 100  # samples, for a p99
MOST_LAG_MS = 5
_MOST_TOKENS_A_CHUNK = 10  # tokens; drafts stay below it
_TEMPLATE_TOKENS = 96  # that may come before a prompt's id


def _prefill_rate(request: Request) -> float | None:
    return 1000 * request.computed_tokens / request.ttft_ms if request.computed_tokens and request.ttft_ms else None


OF_A_REQUEST: dict[str, Callable[[Request], float | None]] = {
    "ttft_ms": lambda request: request.ttft_ms,
    "ttfo_ms": lambda request: request.ttfo_ms,
    "latency_ms": lambda request: request.latency_ms,
    "itl_ms": lambda request: request.itl_ms,
    "tps_per_user": lambda request: 1000 / request.itl_ms if request.itl_ms else None,
    "prefill_tps": _prefill_rate,
    "outside_ms": lambda request: request.outside_ms,
    "prompt_tokens": lambda request: request.prompt_tokens,
    "output_tokens": lambda request: request.output_tokens,
}


def answered(cell: Cell) -> list[Request]:
    return [request for request in cell.requests if request.failure is None]


def is_good(request: Request, targets: Mapping[str, float]) -> bool:
    """As in AIPerf, a request that has no value for a target has missed it."""

    def meets(name: str, limit: float) -> bool:
        value = OF_A_REQUEST[name](request)
        return value is not None and (value >= limit if name == "tps_per_user" else value <= limit)

    return request.failure is None and all(meets(name, limit) for name, limit in targets.items())


def _end_s(request: Request) -> float:
    return request.due_s + (request.latency_ms or 0) / 1000


def _one_at_a_time(cell: Cell) -> bool:
    requests = sorted(cell.requests, key=lambda request: request.due_s)
    return cell.concurrency == 1 or all(_end_s(a) <= b.due_s for a, b in pairwise(requests))


def samples(cell: Cell, name: str, requests: Iterable[Request] | None = None) -> list[float]:
    requests = answered(cell) if requests is None else requests
    if name == "chunk_gap_ms":
        return [gap for request in requests for gap in request.gaps_ms]
    if name == "prefill_tps" and not _one_at_a_time(cell):  # it would time the queue
        return []
    return [value for value in map(OF_A_REQUEST[name], requests) if value is not None]


def distribution(values: Iterable[float]) -> dict[str, Any]:
    """Percentiles are linear between ranks."""
    ordered = sorted(values)
    p50, p90, p99 = np.percentile(ordered, [50, 90, 99]).tolist() if ordered else (None, None, None)
    return {
        "min": min(ordered, default=None),
        "p50": p50,
        "p90": p90,
        "p99": p99,
        "max": max(ordered, default=None),
        "mean": fmean(ordered) if ordered else None,
        "count": len(ordered),
        "weak_p99": len(ordered) < WEAK_BELOW,
    }


def _share_of_prompts(requests: Sequence[Request], part: Callable[[Request], int | None]) -> float | None:
    """None unless every request has both counts."""
    parts = list(map(part, requests))
    if not requests or None in parts or not all(request.prompt_tokens for request in requests):
        return None
    return sum(value or 0 for value in parts) / sum(request.prompt_tokens or 0 for request in requests)


def _duration_s(cell: Cell) -> float:
    if not cell.requests:
        return 0
    return max(map(_end_s, cell.requests)) - min(request.due_s for request in cell.requests)


def summary(*cells: Cell) -> dict[str, Any]:
    """Several cells are pooled."""
    requests = [request for cell in cells for request in answered(cell)]
    seconds = sum(map(_duration_s, cells))
    sent = sum(len(cell.requests) for cell in cells)
    figures: dict[str, Any] = {"requests": sent, "errors": sent - len(requests)}
    for name in (*OF_A_REQUEST, "chunk_gap_ms"):
        figures[name] = distribution(value for cell in cells for value in samples(cell, name))
    timed = bool(requests and seconds)
    figures |= {
        "duration_s": seconds if timed else None,
        "output_tps": sum(request.output_tokens for request in requests) / seconds if timed else None,
        "requests_per_s": len(requests) / seconds if timed else None,
        "total_ttft_s": sum(request.ttft_ms or 0 for request in requests) / 1000 if timed else None,
        "cache_hit": _share_of_prompts(requests, lambda request: request.cached_tokens),
        "best_cache_hit": _share_of_prompts(requests, lambda request: request.reusable_tokens),
        "client_lag_p99_ms": max((cell.lag_p99_ms for cell in cells if cell.lag_p99_ms is not None), default=None),
        "late_send_p99_ms": distribution(r.late_ms for cell in cells for r in cell.requests)["p99"],
    }
    if sent and all(cell.targets for cell in cells if cell.requests):
        good = sum(is_good(request, cell.targets) for cell in cells for request in cell.requests)
        figures |= {"goodput": good / seconds if seconds else None, "good_share": good / sent}
    tokens = sum(request.output_tokens for request in requests)
    for device in ("gpu", "cpu"):
        joules = [cell.energy_j.get(device) for cell in cells if cell.requests]
        if tokens and None not in joules:
            figures[f"{device}_joules_per_token"] = sum(filter(None, joules)) / tokens
    for name in dict.fromkeys(name for cell in cells for name in cell.scores):
        values = [value for cell in cells for value in cell.scores.get(name, {}).values()]
        figures[name] = fmean(values) if values else None
    return figures | (cells[0].figures if len(cells) == 1 else {})


def early_and_late(cell: Cell, name: str) -> tuple[float, float] | None:
    """The medians of a cell's two halves, without the waves that ramp up and drain."""
    if not cell.alike or name not in OF_A_REQUEST:
        return None
    requests = sorted(answered(cell), key=lambda request: request.due_s)
    wave = cell.concurrency if cell.concurrency and cell.concurrency > 1 else 0
    values = samples(cell, name, requests[wave : len(requests) - wave])
    half = len(values) // 2
    return (median(values[:half]), median(values[-half:])) if half >= 2 else None


@dataclass(frozen=True)
class Point:
    per_user: float
    per_gpu: float

    def beats(self, other: "Point") -> bool:
        return self != other and self.per_user >= other.per_user and self.per_gpu >= other.per_gpu


def pareto_front(points: Sequence[Point]) -> list[bool]:
    return [not any(other.beats(point) for other in points) for point in points]


def _came_in_few_chunks(request: Request) -> bool:
    if not request.ttft_ms or request.whole_ms:  # its chunks are unknown
        return False
    chunks = 1 + len(request.gaps_ms)
    return request.output_tokens > _MOST_TOKENS_A_CHUNK * chunks


def _warm_cache_warning(requests: Sequence[Request]) -> str | None:
    hit = _share_of_prompts(requests, lambda request: request.cached_tokens)
    best = _share_of_prompts(requests, lambda request: request.reusable_tokens)
    if hit is None or best is None:
        return None
    template_share = _TEMPLATE_TOKENS * len(requests) / sum(request.prompt_tokens or 0 for request in requests)
    if hit > best + template_share + 0.05:
        return f"The cache gave {hit:.0%} of prompts that should share {best:.0%}, so they were not cold."
    return None


def warnings(cell: Cell) -> list[str]:
    """What makes a cell's figures mean less than they seem to."""
    if cell.skipped:
        return [f"Skipped: {cell.skipped}."]
    errors = Counter(request.failure for request in cell.requests if request.failure)
    found = [f"{times} of {len(cell.requests)} requests failed: {error}" for error, times in errors.most_common(3)]
    requests = answered(cell)
    if short := sum(request.output_tokens < (request.forced_tokens or 0) for request in requests):
        found.append(f"{short} replies ended early: the server ignores ignore_eos, or the context ran out.")
    if empty := sum(request.ttft_ms is None for request in requests):
        found.append(f"{empty} replies held no text, so they have no times.")
    if held := sum(map(_came_in_few_chunks, requests)):
        found.append(f"{held} replies came in few chunks, so tokens were held back, and decode and TTFT are blurred.")
    if any(request.counted_by == "chunks" for request in requests):
        found.append("The server gave no usage, so chunks were counted as tokens.")
    if cell.alike and (warning := _warm_cache_warning(requests)):
        found.append(warning)
    late = distribution(request.late_ms for request in cell.requests)["p99"] or 0
    lag = max(cell.lag_p99_ms or 0, late)
    if lag > MOST_LAG_MS:
        found.append(f"The client ran up to {lag:.0f} ms behind (p99). Give it a core of its own, or more processes.")
    return found
