"""Prometheus metrics: under vLLM's names where the meaning is the same, and otherwise under Leyden's."""

from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from leyden.engine.types import Start
from leyden.server.admission import Admission
from leyden.server.engine_handle import EngineHandle

_SECONDS = [digit * 10.0**power for power in range(-2, 4) for digit in (1, 2.5, 5)]
_TOKENS = [digit * 10**power for power in range(7) for digit in (1, 2, 5)]


class Metrics(Collector):
    def __init__(self, model: str, engine: EngineHandle, admission: Admission) -> None:
        self._model = model
        self._engine = engine
        self._admission = admission
        self._registry = CollectorRegistry()
        self._registry.register(self)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, ["model_name", *labels], registry=self._registry)

        def histogram(name: str, meaning: str) -> Histogram:
            buckets = _TOKENS if name.endswith("tokens") else _SECONDS
            family = Histogram(f"vllm:{name}", meaning, ["model_name"], registry=self._registry, buckets=buckets)
            return family.labels(model)

        self._prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens, cached or not").labels(model)
        self._generated = counter("vllm:generation_tokens", "Tokens generated").labels(model)
        self._queries = counter("vllm:prefix_cache_queries", "Prompt tokens looked up").labels(model)
        self._hits = counter("vllm:prefix_cache_hits", "Prompt tokens found cached").labels(model)
        self._successes = counter("vllm:request_success", "Replies finished", "finished_reason")
        self._misses = counter("leyden:cache_misses", "Prompts that missed the cache", "reason")
        for reason in ("stop", "length"):
            self._successes.labels(model, reason)
        self._first_token = histogram("time_to_first_token_seconds", "From arrival to the first token")
        self._between_tokens = histogram("inter_token_latency_seconds", "Between two tokens of a reply")
        self._whole = histogram("e2e_request_latency_seconds", "From arrival to the last token")
        self._queue = histogram("request_queue_time_seconds", "Waiting for the first step")
        self._prefill = histogram("request_prefill_time_seconds", "From the first step to the first token")
        self._decode = histogram("request_decode_time_seconds", "From the first token to the last")
        self._prompt_sizes = histogram("request_prompt_tokens", "Tokens in a prompt")
        self._reply_sizes = histogram("request_generation_tokens", "Tokens in a reply")

    def first_token(self, prompt_tokens: int, start: Start, seconds: float) -> None:
        self._generated.inc()
        self._prompt_tokens.inc(prompt_tokens)
        self._queries.inc(prompt_tokens)
        self._hits.inc(start.cached_tokens)
        self._first_token.observe(seconds)
        self._queue.observe(start.queue_seconds)
        self._prefill.observe(start.prompt_seconds)
        if start.miss:
            self._misses.labels(self._model, start.miss.reason).inc()

    def next_token(self, seconds: float) -> None:
        self._generated.inc()
        self._between_tokens.observe(seconds)

    def finished(
        self, reason: str, prompt_tokens: int, reply_tokens: int, decode_seconds: float, seconds: float
    ) -> None:
        self._successes.labels(self._model, "length" if reason == "length" else "stop").inc()
        self._prompt_sizes.observe(prompt_tokens)
        self._reply_sizes.observe(reply_tokens)
        self._decode.observe(decode_seconds)
        self._whole.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        """What the engine and admission count for themselves."""
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        load = self._engine.load
        waiting = max(0, self._admission.admitted - load.running)
        rejected_drafts = load.draft_tokens - load.accepted_tokens
        for kind, name, meaning, value in (
            (gauge, "vllm:num_requests_running", "Sequences in the batch", load.running),
            (gauge, "vllm:num_requests_waiting", "Sequences waiting", waiting),
            (gauge, "vllm:kv_cache_usage_perc", "Share of state memory that is running, 0 to 1", load.running_share),
            (counter, "vllm:num_preemptions", "Sequences put back for want of memory", load.preemptions),
            (counter, "vllm:spec_decode_num_drafts", "Runs of draft tokens verified", load.drafts),
            (counter, "vllm:spec_decode_num_draft_tokens", "Draft tokens verified", load.draft_tokens),
            (counter, "vllm:spec_decode_num_accepted_tokens", "Draft tokens accepted", load.accepted_tokens),
            (counter, "leyden:rejected_draft_tokens", "Draft tokens rejected", rejected_drafts),
            (counter, "leyden:requests_rejected", "Requests refused with 429", self._admission.rejected),
            (gauge, "leyden:cache_bytes", "State that the prefix cache holds", load.cache_bytes),
            (gauge, "leyden:look_aheads", "Histories still to be computed while idle", load.looking_ahead),
            (counter, "leyden:kernel_seconds", "Time in the model's arithmetic", load.kernel_seconds),
            (counter, "leyden:computed_tokens", "Tokens run through the model", load.computed_tokens),
            (counter, "leyden:look_ahead_tokens", "Of those, the ones run while idle", load.look_ahead_tokens),
        ):
            family = kind(name, meaning, labels=["model_name"])
            family.add_metric([self._model], value)
            yield family

    def families(self) -> Iterable[Metric]:
        return self._registry.collect()


class Exposition(Collector):
    """The metrics of several models. Prometheus wants each family once, with all its samples."""

    def __init__(self, models: Iterable[Metrics]) -> None:
        self._models = models

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for family in (family for metrics in self._models for family in metrics.families()):
            if merged.setdefault(family.name, family) is not family:
                merged[family.name].samples += family.samples
        return merged.values()

    def text(self) -> bytes:
        return generate_latest(self)
