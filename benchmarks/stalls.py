"""What a long prompt does to everyone else, through HTTP and with the default settings."""

import asyncio
import json
import random
import statistics
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import pairwise
from pathlib import Path

import httpx

from benchmarks.arms import leyden
from benchmarks.materials import SMOLLM, Materials
from benchmarks.paired import random_ids
from benchmarks.tables import spread, verdict
from leyden.cli.terminal import run
from leyden.engine.loading import find_model

LONG_TOKENS, SMALL_LONG_TOKENS, SHORT_TOKENS = 8192, 7000, 16
MOST_WAIT_SECONDS, LEAST_SPEED_KEPT, MOST_SMALL_SECONDS = 1.0, 0.5, 0.5
_rng = random.Random(0)


@asynccontextmanager
async def _served(materials: Materials, model: Path, threads: int) -> AsyncIterator[httpx.AsyncClient]:
    arm = leyden(model, threads)
    async with (
        arm.start(materials.folder / "stalls.log") as server,
        httpx.AsyncClient(base_url=server.url, timeout=None, trust_env=False) as http,
    ):
        await arm.ready(server)
        await _complete(http, random_ids(_rng, 256))  # the first step maps most of the weights in
        yield http


async def _complete(http: httpx.AsyncClient, prompt: list[int]) -> tuple[float, dict]:
    """The seconds that one token takes, and the server's own timings."""
    began = time.monotonic()
    response = await http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 1})
    return time.monotonic() - began, response.raise_for_status().json()["timings"]


async def _reply(http: httpx.AsyncClient, arrivals: list[float]) -> None:
    """Runs until it is cancelled. A chunk with a logprob is a token, whether or not it has any text."""
    body = {"prompt": random_ids(_rng, 4), "max_tokens": 20_000, "ignore_eos": True, "stream": True, "logprobs": 0}
    async with http.stream("POST", "/v1/completions", json=body) as response:
        async for line in response.aiter_lines():
            if line.startswith("data: {") and json.loads(line[6:])["choices"][0]["logprobs"]["tokens"]:
                arrivals.append(time.monotonic())


async def _running(http: httpx.AsyncClient) -> int:
    lines = (await http.get("/metrics")).text.splitlines()
    return round(float(next(line for line in lines if line.startswith("vllm:num_requests_running")).split()[-1]))


async def _cancellation(http: httpx.AsyncClient, prompt: list[int], after_seconds: float) -> float:
    """From a client's leaving until the engine reports that nothing is running."""
    request = asyncio.create_task(_complete(http, prompt))
    await asyncio.sleep(after_seconds)
    assert await _running(http) == 1
    request.cancel()
    began = time.monotonic()
    while await _running(http):
        await asyncio.sleep(0.02)
    return time.monotonic() - began


async def _shorts_beside(http: httpx.AsyncClient, prompt: list[int], pause: float) -> list[tuple[float, dict]]:
    """Short requests at random moments, for as long as a long prompt takes."""
    long, shorts = asyncio.create_task(_complete(http, prompt)), []
    while not (await asyncio.wait([long], timeout=_rng.uniform(0.5, 1.5) * pause))[0]:
        shorts.append(await _complete(http, random_ids(_rng, SHORT_TOKENS)))
    await long
    return shorts


def _row(name: str, figure: str, goal: str = "", holds: bool = True) -> bool:
    print(f"| {name} | {figure} | {goal}{verdict(holds)} |", flush=True)
    return holds


def _waits(name: str, seconds: list[float], most: float) -> bool:
    return _row(f"{name}, s ({len(seconds)} times)", spread(seconds, 2), f"at most {most}", max(seconds) <= most)


async def _full(materials: Materials, threads: int) -> list[bool]:
    async with _served(materials, materials.checkpoint("full"), threads) as http:
        alone, _ = await _complete(http, random_ids(_rng, LONG_TOKENS))
        holds = [_row(f"A prompt of {LONG_TOKENS:,} alone, tokens/s", f"{LONG_TOKENS / alone:.1f}")]

        arrivals: list[float] = []
        reply = asyncio.create_task(_reply(http, arrivals))
        while len(arrivals) < 4:
            await asyncio.sleep(0.1)
        del arrivals[:-1]
        prompt = random_ids(_rng, LONG_TOKENS)
        beside, _ = await _complete(http, prompt)
        reply.cancel()
        kept = alone / beside
        figure = f"{LONG_TOKENS / beside:.1f}, or {kept:.0%}"
        holds.append(_row("Beside a reply, tokens/s", figure, f"{LEAST_SPEED_KEPT:.0%}", kept >= LEAST_SPEED_KEPT))
        gaps = [later - earlier for earlier, later in pairwise(arrivals)]
        _row("That reply, tokens/s", f"{1 / statistics.mean(gaps):.1f}")
        holds.append(_waits("Its gaps", gaps, MOST_WAIT_SECONDS))

        def ending_anew() -> list[int]:
            """Only its last quarter is computed, where attention is slowest."""
            return prompt[: LONG_TOKENS * 3 // 4] + random_ids(_rng, LONG_TOKENS // 4)

        shorts = await _shorts_beside(http, ending_anew(), pause=2)
        queued = [timings["queue_ms"] / 1000 for _, timings in shorts]
        holds.append(_waits(f"A request of {SHORT_TOKENS} tokens, until it is in a step", queued, MOST_WAIT_SECONDS))
        _row("Until it is answered, s", spread([seconds for seconds, _ in shorts], 2))
        delays = [await _cancellation(http, ending_anew(), _rng.uniform(1, 6)) for _ in range(12)]
        return [*holds, _waits("A cancellation", delays, MOST_WAIT_SECONDS)]


async def _small(materials: Materials, threads: int) -> bool:
    async with _served(materials, find_model(SMOLLM), threads) as http:
        shorts = await _shorts_beside(http, random_ids(_rng, SMALL_LONG_TOKENS), pause=0.5)
    name = f"SmolLM2-135M: a request beside a prompt of {SMALL_LONG_TOKENS:,}, until it is answered"
    return _waits(name, [seconds for seconds, _ in shorts], MOST_SMALL_SECONDS)


def compare(materials: Materials, threads: int) -> bool:
    print("\n| Measure | Median (range) | Target |\n|---|---|---|")
    holds = [run(_small(materials, threads)), *run(_full(materials, threads))]
    return all(holds)
