"""What arms are compared on, by kind of workload."""

from dataclasses import dataclass
from typing import Any

from leyden.lab.records.schema import Cell


def number(value: float | None) -> str:
    """About three digits."""
    if value is None:
        return "-"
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
    is_a_speed: bool = True  # or a time; and not a size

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

    def lead(self, gap: float) -> float:
        """A record's gap as the leader's advantage: a difference, or a factor. More is better in either."""
        if self.additive:
            return (gap if self.more_is_better else -gap) + 0.0  # never -0.0
        return 1 + gap if self.more_is_better else 1 / max(1 + gap, 1e-9)

    def show_lead(self, lead: float) -> str:
        if self.unit == "%":
            return f"{100 * lead:.1f} pt"
        return f"{lead:.3g}" if self.additive else f"{lead:.2f}"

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
PEAK_RAM = Measure("peak_ram_gib", "peak RAM", "GiB", is_a_speed=False)
PEAK_PRIVATE = Measure("peak_private_gib", "peak RAM besides mapped files", "GiB", is_a_speed=False)
GOODPUT = Measure("goodput", "goodput in requests/s", "", more_is_better=True)
GOOD_SHARE = Measure("good_share", "requests within the targets", "%", more_is_better=True)
MOST_STREAMS = Measure("capacity_streams", "capacity", "streams", more_is_better=True, is_a_speed=False)
HIGHEST_RATE = Measure("capacity_rate", "capacity", "requests/s", more_is_better=True, is_a_speed=False)
GPU_ENERGY = Measure("gpu_joules_per_token", "GPUs' energy", "J a token", by_length=True, is_a_speed=False)
CPU_ENERGY = Measure("cpu_joules_per_token", "CPUs' energy", "J a token", by_length=True, is_a_speed=False)
DIVERGENCE = Measure("kl", "KL divergence in nats", "")
DISAGREEMENT = Measure("disagreement", "words that differ", "%")
REQUEST_TIME = Measure("recommendation", "mean time of a request", "s")

CAPACITIES = (MOST_STREAMS, HIGHEST_RATE)
WHERE_RECORDED = (GOODPUT, GOOD_SHARE, GPU_ENERGY, CPU_ENERGY)
OF_A_START = (COLD_START, PEAK_RAM, PEAK_PRIVATE)
_BY_KIND = {
    "depth": (PREFILL, DECODE, TTFT),
    "sweep": (THROUGHPUT, DECODE, TTFT, GAP_TAIL),
    "extract": (DURATION, DECODE, OUTSIDE),
    "fidelity": (DECODE,),
    "rate": (TTFT, TTFT_TAIL, DECODE, LATENCY),
}
_OF_CONVERSATIONS = (TOTAL_TTFT, TTFT, DECODE, CACHE_HIT)
_KNOWN = {
    measure.key: measure
    for group in (*_BY_KIND.values(), _OF_CONVERSATIONS, OF_A_START, CAPACITIES, WHERE_RECORDED, [REQUEST_TIME])
    for measure in group
}


def measure_called(key: str) -> Measure:
    """Any other key is a score's."""
    return _KNOWN.get(key) or Measure(key, key.replace("_", " "), "", more_is_better=True)


def measures_of(cell: Cell) -> list[Measure]:
    if cell.kind == "capacity":
        return list(CAPACITIES)
    timed = _BY_KIND.get(cell.kind, _OF_CONVERSATIONS) if cell.requests or cell.skipped else ()
    return [*map(measure_called, cell.scores), *timed, *WHERE_RECORDED]
