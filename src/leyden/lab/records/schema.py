"""What the lab stores: configurations, runs, and claims that cite both. docs/records.md describes the files."""

from datetime import datetime
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field

from leyden.client.reply import GOOD_ENDS, bad_end
from leyden.client.runtime import Runtime
from leyden.runtimes.hardware import Hardware

Outcome: TypeAlias = Literal["ok", "crashed", "timed out", "failed"]
Status: TypeAlias = Literal["pass", "fail", "not supported"]
Decider: TypeAlias = Literal["prefill", "decode", "cache", "quality", "capacity"]
Milliseconds: TypeAlias = Annotated[float, Field(ge=0)]


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Record(_Frozen):
    prefix: ClassVar[str]
    id: str = ""  # set by the `RecordFolder`, from the content


class Configuration(Record):
    prefix = "cfg"
    arm: str
    url: str | None = None
    command: list[str] | None = None
    env: dict[str, str] = {}
    extra: dict[str, Any] = {}
    weights: dict[str, str] = {}  # SHA-256 by file
    runtime: Runtime | None = None  # None if it never answered
    hardware: Hardware  # where the lab ran
    local: bool  # the server ran there too
    gpus: int = 1
    lab_version: str


class Item(_Frozen):
    """One finding of the guard."""

    name: str
    status: Status
    cause: str
    hint: str | None = None
    blames: Literal["model", "server"] | None = None  # for a failure
    facts: dict[str, int | bool | None] = {}


class Request(_Frozen):
    session: int
    turn: int
    due_s: float  # from its cell's start. The times below count from here
    late_ms: Milliseconds = 0
    ttft_ms: Milliseconds | None = None
    ttfo_ms: Milliseconds | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    reusable_tokens: int | None = None  # an estimate of what earlier prompts share with this one
    output_tokens: int = 0
    counted_by: Literal["usage", "chunks"] = "usage"
    forced_tokens: int | None = None
    reasoning_tokens: int | None = None
    first_chunk_tokens: int | None = None
    finish: str | None = None
    error: str | None = None
    whole_ms: Milliseconds | None = None  # where the gaps were not kept
    outside_ms: float | None = None  # that a workflow took around the call
    server_timings: dict[str, float] = {}
    gaps_ms: list[Milliseconds] = []

    @property
    def failure(self) -> str | None:
        """Version 1 recorded a reply that the server had aborted without an error."""
        return self.error or (bad_end(self.finish) if self.finish and self.finish not in GOOD_ENDS else None)

    @property
    def decode_ms(self) -> float:
        return sum(self.gaps_ms) if self.whole_ms is None else max(0, self.whole_ms - (self.ttft_ms or 0))

    @property
    def decoded_tokens(self) -> int:
        return self.output_tokens - (self.first_chunk_tokens or 1)

    @property
    def latency_ms(self) -> float | None:
        return None if self.ttft_ms is None else self.ttft_ms + self.decode_ms

    @property
    def itl_ms(self) -> float | None:
        if self.decoded_tokens <= 0 or not (self.gaps_ms or self.whole_ms):
            return None
        return self.decode_ms / self.decoded_tokens

    @property
    def computed_tokens(self) -> int | None:
        """Without a cached count, it is known only for a prompt that shares nothing."""
        if self.prompt_tokens is None or (self.cached_tokens is None and self.reusable_tokens != 0):
            return None
        return self.prompt_tokens - (self.cached_tokens or 0)


class Wording(_Frozen):
    """A greedy reply. Each word and token is hashed with its prompt, so a record does not give the reply away."""

    words: list[str]
    tokens: list[str] = []  # where the server gave logprobs
    likeliest: list[list[tuple[str, float]]] = []  # at each token: some tokens, with their logprobs


class Cell(_Frozen):
    """One point of a workload."""

    workload: str
    kind: str
    point: dict[str, int | float | str] = {}
    started: datetime | None = None
    alike: bool = False  # its requests differ only in their text, so the early ones can be held against the late
    concurrency: int | None = None  # None in an open loop
    notes: list[str] = []
    skipped: str | None = None
    cut_short: bool = False
    processes: int = 1
    lag_p99_ms: Milliseconds | None = None  # of the client's event loop
    pauses: list[tuple[float, float]] = []  # of that loop: from which second, for how many ms
    counters: dict[str, float] = {}  # what the server's own grew by
    scores: dict[str, dict[str, float]] = {}  # by measure, then by task; more is better
    figures: dict[str, float] = {}  # of quality, which are shown and not compared
    seconds: float | None = None  # after which no more requests were begun
    targets: dict[str, float] = {}  # that a request must meet to count towards goodput
    probe: bool = False  # a step of a search, which arms do not share
    energy_j: dict[str, float] = {}  # by `gpu` and `cpu`, where the machine counts it
    wordings: list[Wording] = []  # by prompt
    requests: list[Request] = []

    @property
    def failures(self) -> list[str]:
        """A search means to overload its server, which may then turn requests away."""
        found = filter(None, (request.failure for request in self.requests))
        return [failure for failure in found if not (self.probe and failure.startswith(("429", "503")))]

    @property
    def name(self) -> str:
        """Such as "sweep, concurrency 8", or "depth 1,024" where the workload would only be repeated."""
        parts = [] if list(self.point) == [self.workload] else [self.workload]
        for key, value in self.point.items():
            parts.append(f"{key} {value}" if isinstance(value, str) else f"{key} {value:,}")
        return ", ".join(parts)


class Slot(_Frozen):
    """A run's place in a comparison."""

    comparison: str
    title: str
    role: Literal["guard", "start", "repeat"]
    round: int

    @property
    def label(self) -> str:
        return f"start {self.round}" if self.role == "start" else self.role


class Run(Record):
    prefix = "run"
    configuration: str = ""
    arm: str
    slot: Slot | None = None
    started: datetime
    outcome: Outcome = "ok"
    cause: str | None = None
    run_id: str
    fresh_process: bool
    cold_start_s: float | None = None
    warm_compile_caches: list[str] = []
    peak_ram_bytes: int | None = None
    peak_private_bytes: int | None = None
    version_after: str | None = None
    workloads: list[dict[str, Any]] = []
    guard: list[Item] = []
    readings: list[dict[str, float]] = []
    cells: list[Cell] = []


class Standing(_Frozen):
    arm: str
    median: float
    values: list[float]  # by start
    mean: float | None = None  # geometric, unless arms are compared by differences
    cv: float | None = None
    scattered: bool = False


class Contrast(_Frozen):
    """The leader against another arm: a relative gap, or for a share a difference, with its 95% interval."""

    against: str
    gap: float
    low: float
    high: float
    pairs: int
    figures: tuple[float, float] | None = None  # the means of the two over those pairs, whose gap this is


class Claim(Record):
    prefix = "clm"
    comparison: str
    order: int
    workload: str
    cell: str
    metric: str
    statement: str
    verdict: Literal["winner", "draw", "undecided"]
    leader: str | None = None  # the winner, if there is one
    standings: list[Standing] = []
    contrasts: list[Contrast] = []
    drift: float | None = None
    decided_by: Decider | None = None
    not_tested: list[str] = []
    configurations: list[str]
    runs: list[str]
