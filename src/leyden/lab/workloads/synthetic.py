"""Workloads of made-up requests: by depth, by concurrency and by arrival rate."""

import random
from abc import ABC
from itertools import accumulate
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from leyden.client.reply import CHAT, COMPLETIONS, Json
from leyden.lab.load.bench import Bench
from leyden.lab.load.driver import Call, Session
from leyden.lab.load.prose import Prose, Text, ask, new_id
from leyden.lab.records.schema import Cell
from leyden.lab.settings import Later, OneOrMore, Seconds, Tokens
from leyden.lab.workloads.base import WARM_UP_TOKENS, Workload

MOST_REQUESTS = 100_000
Requests = Annotated[int, Field(ge=1, le=MOST_REQUESTS)]
Spread = Annotated[int, Field(ge=0, le=1 << 20)]  # a standard deviation, in tokens
_MOST_DEVIATIONS = 3
_DISTINCT_PROMPTS = 512  # in a closed loop by duration, which then sends them again with new ids
_CONTEXT_ID = "1000000007"  # a context is meant to be cached, so a server that stays up reads it only once


def _drawn(mean: int, spread: int, seed: str) -> int:
    """Every arm gets the same lengths."""
    deviations = max(-_MOST_DEVIATIONS, min(_MOST_DEVIATIONS, random.Random(seed).gauss())) if spread else 0
    return max(1, round(mean + deviations * spread))


class Synthetic(Workload, ABC):
    prompt_tokens: Tokens = 1024
    output_tokens: Tokens = 256
    prompt_spread: Later[Spread] = 0
    output_spread: Later[Spread] = 0
    api: Literal["chat", "completions"] = "chat"

    @field_validator("depths", "concurrency", "rates", check_fields=False)
    @classmethod
    def _each_once(cls, values: list[float]) -> list[float]:
        return sorted(set(values))

    @property
    def route(self) -> str:
        return CHAT if self.api == "chat" else COMPLETIONS

    @property
    def alike(self) -> bool:
        return not (self.prompt_spread or self.output_spread)

    def longest_prompt(self) -> int:
        return self.prompt_tokens + _MOST_DEVIATIONS * self.prompt_spread

    @property
    def longest_request(self) -> int:
        """Without a context before it."""
        return self.prompt_tokens + self.output_tokens + _MOST_DEVIATIONS * (self.prompt_spread + self.output_spread)

    def prompt_length(self, number: int) -> int:
        return _drawn(self.prompt_tokens, self.prompt_spread, f"prompt {number}")

    def session(self, bench: Bench, number: int, prompt: Json, at: float | None = None) -> Session:
        """A number below 0 makes it a warm-up."""
        tokens = _drawn(self.output_tokens, self.output_spread, f"reply {number}")
        tokens = tokens if number >= 0 else min(tokens, WARM_UP_TOKENS)
        return Session(number, [Call(prompt | bench.settings(tokens, abs(number)), self.route, at)])

    def cold(self, bench: Bench, prose: Prose, number: int, at: float | None = None) -> Session:
        return self.session(
            bench, number, prose.cold(self.route, self.prompt_length(number), number, each_time=True), at
        )

    def warm_up(self, bench: Bench, prose: Prose, streams: int = 1) -> list[Session]:
        return [self.cold(bench, prose, -1 - n) for n in range(self.warmup * streams)]

    async def closed_loop(self, bench: Bench, prose: Prose, cell: Cell, requests: int) -> None:
        """Of that many requests, unless the cell has its seconds."""
        streams = cell.concurrency or 1
        sessions = [
            self.cold(bench, prose, n) for n in range(max(streams, _DISTINCT_PROMPTS if cell.seconds else requests))
        ]
        await bench.measure(cell, sessions, self.warm_up(bench, prose, streams), repeats=True)

    async def open_loop(self, bench: Bench, prose: Prose, cell: Cell, rate: float, requests: int) -> None:
        rng = random.Random(0)  # every arm gets the same Poisson arrivals, scaled to the very rate
        times = list(accumulate((rng.expovariate(1) for _ in range(requests - 1)), initial=0.0))
        scale = (requests - 1) / rate / (times[-1] or 1)
        sessions = [self.cold(bench, prose, n, scale * at) for n, at in enumerate(times)]
        await bench.measure(cell, sessions, self.warm_up(bench, prose))


class Depth(Synthetic):
    """New text after a context that the server has just read."""

    kind = "depth"
    quick_settings: ClassVar[Json] = {"prompt_tokens": 256, "output_tokens": 32, "depths": [0, 1024], "requests": 2}

    depths: OneOrMore[Annotated[int, Field(ge=0, le=1 << 22)]] = Field([0, 32768])
    requests: Requests = 4

    def longest_prompt(self) -> int:
        return max(self.depths) + super().longest_prompt()

    def _after(self, context: Json, pieces: list[str]) -> Json:
        if self.route == COMPLETIONS:
            return {"prompt": Text(*context["prompt"].pieces, "\n", new_id(), *pieces)}
        answer = {"role": "assistant", "content": "I have read it."}
        return {"messages": [*context["messages"], answer, *ask(CHAT, new_id(), *pieces)["messages"]]}

    async def run(self, bench: Bench) -> None:
        prose = await Prose.measure(bench.client, self.route, self.longest_prompt())
        for depth in self.depths:
            cell = self.cell(point={"depth": depth}, alike=self.alike, concurrency=1, notes=prose.notes)
            if not bench.fits(cell, depth + self.longest_request):
                continue
            if not depth:
                sessions = [self.cold(bench, prose, n) for n in range(self.requests)]
                await bench.measure(cell, sessions, self.warm_up(bench, prose))
                continue
            context = ask(self.route, _CONTEXT_ID, *prose.pieces(depth - prose.overhead, f"context {depth}"))
            reading = Session(-1, [Call(context | bench.settings(1, 0), self.route)])
            sessions = [
                self.session(bench, n, self._after(context, prose.pieces(self.prompt_length(n) - prose.overhead, n)))
                for n in range(self.requests)
            ]
            await bench.measure(cell, sessions, [reading])


class Sweep(Synthetic):
    """A closed loop at each of several concurrencies."""

    kind = "sweep"
    quick_settings: ClassVar[Json] = {"prompt_tokens": 128, "output_tokens": 32, "concurrency": [1, 2, 4], "waves": 2}

    prompt_tokens: Tokens = 8192
    output_tokens: Tokens = 1024
    concurrency: OneOrMore[Annotated[int, Field(ge=1, le=16384)]] = Field([1 << n for n in range(9)])
    waves: int = Field(10, ge=1, le=1000)
    requests: Requests | None = None  # at each point; by default `waves` for each stream, up to 512
    seconds: Later[Seconds | None] = None  # at each point, in place of those two

    async def run(self, bench: Bench) -> None:
        prose = await Prose.measure(bench.client, self.route, self.longest_prompt())
        for streams in self.concurrency:
            point = {"concurrency": streams}
            cell = self.cell(
                point=point, alike=self.alike, concurrency=streams, seconds=self.seconds, notes=prose.notes
            )
            if bench.fits(cell, self.longest_request):
                await self.closed_loop(bench, prose, cell, self.requests or min(self.waves * streams, 512))


class Rate(Synthetic):
    """An open loop: requests arrive at random, whether or not the server keeps up."""

    kind = "rate"
    quick_settings: ClassVar[Json] = {"prompt_tokens": 128, "output_tokens": 32, "rates": [0.5], "requests": 8}

    rates: OneOrMore[Annotated[float, Field(ge=0.001, le=10_000)]] = Field([1.0])  # requests a second
    requests: Requests = 128
    seconds: Later[Seconds | None] = None  # at each rate, in place of that

    @model_validator(mode="after")
    def _not_too_many(self) -> Self:
        if max(self.rates) * (self.seconds or 0) > MOST_REQUESTS:
            raise ValueError(f"a rate times the seconds may be at most {MOST_REQUESTS:,} requests")
        return self

    async def run(self, bench: Bench) -> None:
        prose = await Prose.measure(bench.client, self.route, self.longest_prompt())
        for rate in self.rates:
            cell = self.cell(point={"rate": rate}, alike=self.alike, notes=prose.notes)
            if bench.fits(cell, self.longest_request):
                requests = max(1, round(rate * self.seconds)) if self.seconds else self.requests
                await self.open_loop(bench, prose, cell, rate, requests)
