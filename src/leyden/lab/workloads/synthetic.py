"""Workloads of requests with fixed lengths: by depth, by concurrency and by arrival rate."""

import random
from abc import ABC
from itertools import accumulate
from typing import Annotated, ClassVar, Literal

from pydantic import Field, field_validator

from leyden.client.reply import CHAT, COMPLETIONS, Json
from leyden.lab.load.bench import Bench
from leyden.lab.load.driver import Call, Session
from leyden.lab.load.prose import Prose, Text, ask, new_id
from leyden.lab.settings import OneOrMore, Tokens
from leyden.lab.workloads.base import WARM_UP_TOKENS, Workload

Requests = Annotated[int, Field(ge=1, le=100_000)]
_CONTEXT_ID = "1000000007"  # a context is meant to be cached, so a server that stays up reads it only once


class Synthetic(Workload, ABC):
    prompt_tokens: Tokens = 1024
    output_tokens: Tokens = 256
    api: Literal["chat", "completions"] = "chat"

    @field_validator("depths", "concurrency", "rates", check_fields=False)
    @classmethod
    def _each_once(cls, values: list[float]) -> list[float]:
        return sorted(set(values))

    @property
    def route(self) -> str:
        return CHAT if self.api == "chat" else COMPLETIONS

    def longest_prompt(self) -> int:
        return self.prompt_tokens

    def session(self, bench: Bench, number: int, prompt: Json, at: float | None = None) -> Session:
        """A number below 0 makes it a warm-up."""
        tokens = self.output_tokens if number >= 0 else min(self.output_tokens, WARM_UP_TOKENS)
        return Session(number, [Call(prompt | bench.settings(tokens, abs(number)), self.route, at)])

    def cold(self, bench: Bench, prose: Prose, number: int, at: float | None = None) -> Session:
        return self.session(bench, number, prose.cold(self.route, self.prompt_tokens, number), at)

    def warm_up(self, bench: Bench, prose: Prose, streams: int = 1) -> list[Session]:
        return [self.cold(bench, prose, -1 - n) for n in range(self.warmup * streams)]


class Depth(Synthetic):
    """New text after a context that the server has just read."""

    kind = "depth"
    quick_settings: ClassVar[Json] = {"prompt_tokens": 256, "output_tokens": 32, "depths": [0, 1024], "requests": 2}

    depths: OneOrMore[Annotated[int, Field(ge=0, le=1 << 22)]] = Field([0, 32768])
    requests: Requests = 4

    def longest_prompt(self) -> int:
        return max(self.depths) + self.prompt_tokens

    def _after(self, context: Json, pieces: list[str]) -> Json:
        if self.route == COMPLETIONS:
            return {"prompt": Text(*context["prompt"].pieces, "\n", new_id(), *pieces)}
        answer = {"role": "assistant", "content": "I have read it."}
        return {"messages": [*context["messages"], answer, *ask(CHAT, new_id(), *pieces)["messages"]]}

    async def run(self, bench: Bench) -> None:
        prose = await Prose.measure(bench.client, self.route, self.longest_prompt())
        for depth in self.depths:
            cell = self.cell(point={"depth": depth}, alike=True, concurrency=1, notes=prose.notes)
            if not bench.fits(cell, depth + self.prompt_tokens + self.output_tokens):
                continue
            if not depth:
                sessions = [self.cold(bench, prose, n) for n in range(self.requests)]
                await bench.measure(cell, sessions, self.warm_up(bench, prose))
                continue
            context = ask(self.route, _CONTEXT_ID, *prose.pieces(depth - prose.overhead, f"context {depth}"))
            reading = Session(-1, [Call(context | bench.settings(1, 0), self.route)])
            sessions = [
                self.session(bench, n, self._after(context, prose.pieces(self.prompt_tokens - prose.overhead, n)))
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

    async def run(self, bench: Bench) -> None:
        prose = await Prose.measure(bench.client, self.route, self.prompt_tokens)
        for streams in self.concurrency:
            cell = self.cell(point={"concurrency": streams}, alike=True, concurrency=streams, notes=prose.notes)
            if bench.fits(cell, self.prompt_tokens + self.output_tokens):
                requests = max(streams, self.requests or min(self.waves * streams, 512))
                sessions = [self.cold(bench, prose, n) for n in range(requests)]
                await bench.measure(cell, sessions, self.warm_up(bench, prose, streams))


class Rate(Synthetic):
    """An open loop: requests arrive at random, whether or not the server keeps up."""

    kind = "rate"
    quick_settings: ClassVar[Json] = {"prompt_tokens": 128, "output_tokens": 32, "rates": [0.5], "requests": 8}

    rates: OneOrMore[Annotated[float, Field(ge=0.001, le=10_000)]] = Field([1.0])  # requests a second
    requests: Requests = 128

    async def run(self, bench: Bench) -> None:
        prose = await Prose.measure(bench.client, self.route, self.prompt_tokens)
        for rate in self.rates:
            cell = self.cell(point={"rate": rate}, alike=True, notes=prose.notes)
            if bench.fits(cell, self.prompt_tokens + self.output_tokens):
                rng = random.Random(0)  # every arm gets the same Poisson arrivals, scaled to the very rate
                times = list(accumulate((rng.expovariate(1) for _ in range(self.requests - 1)), initial=0.0))
                scale = (self.requests - 1) / rate / (times[-1] or 1)
                sessions = [self.cold(bench, prose, n, scale * at) for n, at in enumerate(times)]
                await bench.measure(cell, sessions, self.warm_up(bench, prose))
