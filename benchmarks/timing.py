"""Timed completions on either server, and the rows of a table that compares them."""

import json
import random
import statistics
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from benchmarks.servers import Server

NO_CACHE_OR_DRAFTS = ("--no-prefix-cache", "--speculate", "off")
PEER_NO_CACHE = ("--cache-ram", "0", "--ctx-checkpoints", "0")


def random_ids(rng: random.Random, count: int) -> list[int]:
    return [rng.randrange(1000, 49152) for _ in range(count)]


def completion(
    server: Server, prompt: list[int], tokens: int, cached: int | None = 0, **more: object
) -> tuple[float, float]:
    """The seconds until the first token and until the last, streamed. It checks that all the work was done."""
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 0, "cache_prompt": cached != 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}} | more
    start, times, usage = time.perf_counter(), [], {}
    with server.client.stream("POST", "/v1/completions", json=body) as response:
        for line in response.iter_lines():
            if "{" in line:
                times.append(time.perf_counter() - start)
                usage = json.loads(line.removeprefix("data: ")).get("usage") or usage
    hits = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    if (usage.get("prompt_tokens"), usage.get("completion_tokens"), hits) != (
        len(prompt),
        tokens,
        hits if cached is None else cached,
    ):
        sys.exit(f"Asked for {len(prompt)} + {tokens} tokens with {cached} cached, but the server reports {usage}.")
    return times[0], times[-1]


def prefill_rate(server: Server, rng: random.Random, tokens: int) -> float:
    return tokens / completion(server, random_ids(rng, tokens), 1)[1]


def decode_rate(server: Server, rng: random.Random, tokens: int, streams: int = 1) -> float:
    """After a prompt of one token, every step is a decode step. Sampling keeps the streams apart."""

    def stream(prompt: int) -> object:
        return completion(server, [prompt], tokens, temperature=1, top_p=0.95, seed=prompt)

    with ThreadPoolExecutor(streams) as pool:
        start = time.perf_counter()
        list(pool.map(stream, random_ids(rng, streams)))
        return streams * tokens / (time.perf_counter() - start)


def spread(values: Sequence[float], digits: int = 1) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def header(title: str) -> None:
    print(f"\n| {title}: median (range) | Leyden | llama.cpp | Ratio of pairs | Target |\n|---|---|---|---|---|")


def compared(name: str, ours: Sequence[float], theirs: Sequence[float], target: float, less: bool = False) -> bool:
    """Prints a row, and returns whether the target holds."""
    ratios = [b / a if less else a / b for a, b in zip(ours, theirs, strict=True)]
    holds = statistics.median(ratios) >= target
    print(
        f"| {name} | {spread(ours)} | {spread(theirs)} | {spread(ratios, 2)} | {target}x{'' if holds else ': missed'} |"
    )
    return holds
