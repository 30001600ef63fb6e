"""What arms are compared on, by kind of workload."""

from dataclasses import dataclass
from typing import Any

from leyden.lab.records.schema import Cell


def number(value: float | None) -> str:
    """About three digits."""
    if value is None:
        return "–"  # noqa: RUF001
    if abs(value) >= 100 or value == int(value):
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:#.3g}"


@dataclass(frozen=True)
class Measure:
    key: str  # its place in a summary
    title: str
    unit: str
    more_is_better: bool = False
    by_length: bool = False  # it compares only if the replies are equally long

    @property
    def additive(self) -> bool:
        """It can be 0, so arms are compared by differences instead of ratios."""
        return self.unit in ("%", "")

    def of(self, summary: dict[str, Any]) -> float | None:
        name, _, statistic = self.key.partition(".")
        value: float | None = summary[name][statistic] if statistic else summary.get(name)
        return value

    def show(self, value: float | None) -> str:
        return f"{value:.1%}" if self.unit == "%" and value is not None else number(value)

    def show_gap(self, gap: float) -> str:
        if self.unit == "%":
            return f"{100 * gap:+.1f} pt"
        return f"{gap:+.3g}" if self.additive else f"{gap:+.1%}"

    @property
    def heading(self) -> str:
        return self.title if self.additive else f"{self.title}, {self.unit}"


TTFT = Measure("ttft_ms.p50", "first token", "ms")
TTFT_TAIL = Measure("ttft_ms.p99", "first token at p99", "ms")
TOTAL_TTFT = Measure("total_ttft_s", "total wait for first tokens", "s")
PREFILL = Measure("prefill_tps.p50", "prefill", "tokens/s", more_is_better=True)
DECODE = Measure("tps_per_user.p50", "decode", "tokens/s a user", more_is_better=True)
THROUGHPUT = Measure("output_tps", "throughput", "tokens/s", more_is_better=True, by_length=True)
LATENCY = Measure("latency_ms.p50", "latency", "ms", by_length=True)
GAP_TAIL = Measure("chunk_gap_ms.p99", "chunk gap at p99", "ms")
CACHE_HIT = Measure("cache_hit", "cache hit", "%", more_is_better=True)
OUTSIDE = Measure("outside_ms.p50", "time outside the model", "ms")
DURATION = Measure("duration_s", "time for all", "s")
COLD_START = Measure("cold_start_s", "cold start", "s")
PEAK_RAM = Measure("peak_ram_gib", "peak RAM", "GiB")
PEAK_PRIVATE = Measure("peak_private_gib", "peak RAM besides mapped files", "GiB")
REQUEST_TIME = Measure("recommendation", "mean time of a request", "s")

OF_A_START = (COLD_START, PEAK_RAM, PEAK_PRIVATE)
_BY_KIND = {
    "depth": (PREFILL, DECODE, TTFT),
    "sweep": (THROUGHPUT, DECODE, TTFT, GAP_TAIL),
    "extract": (DURATION, DECODE, OUTSIDE),
    "rate": (TTFT, TTFT_TAIL, DECODE, LATENCY),
}
_OF_CONVERSATIONS = (TOTAL_TTFT, TTFT, DECODE, CACHE_HIT)
_KNOWN = {
    measure.key: measure
    for group in (*_BY_KIND.values(), _OF_CONVERSATIONS, OF_A_START, [REQUEST_TIME])
    for measure in group
}


def measure_called(key: str) -> Measure:
    """Any other key is a score's."""
    return _KNOWN.get(key) or Measure(key, key.replace("_", " "), "", more_is_better=True)


def measures_of(cell: Cell) -> list[Measure]:
    timed = _BY_KIND.get(cell.kind, _OF_CONVERSATIONS) if cell.requests or cell.skipped else ()
    return [*map(measure_called, cell.scores), *timed]
