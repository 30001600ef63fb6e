"""Greedy replies to fixed prompts, kept so that arms can be held against each other."""

import hashlib
import json
import math
import random
from functools import cached_property
from typing import ClassVar

from pydantic import Field

from leyden.client.reply import CHAT, Json, Reply
from leyden.errors import LeydenError
from leyden.lab.load.bench import Bench
from leyden.lab.load.driver import Call, Session
from leyden.lab.load.prose import QUESTION, passages
from leyden.lab.records.folder import digest
from leyden.lab.records.schema import Wording
from leyden.lab.settings import File, Tokens
from leyden.lab.workloads.base import Workload
from leyden.lab.workloads.traces.files import read_trace

_ALTERNATIVES = 10
_END = "end"  # of a reply that the model has ended. Runtimes differ in how they spell that token, if they give it


def _wording(reply: Reply, prompt: Json) -> Wording:
    key = hashlib.sha256(json.dumps(prompt).encode()).digest()

    def hashed(content: object) -> str:
        return hashlib.blake2s(json.dumps(content).encode(), key=key, digest_size=4).hexdigest()

    def name(token: Json) -> str:
        return hashed(token.get("bytes") or list(str(token.get("token")).encode(errors="replace")))

    def likeliest(token: Json) -> list[tuple[str, float]]:
        others = [other for other in token.get("top_logprobs") or () if isinstance(other, dict)]
        usable = [one for one in others if type(one.get("logprob")) in (int, float) and -math.inf < one["logprob"] <= 0]
        return [(name(one), one["logprob"]) for one in usable]

    text = reply.reasoning + reply.text
    words = [*map(hashed, text.split()), *(hashed([call.name, call.arguments]) for call in reply.calls.values())]
    tokens = list(map(name, reply.tokens))
    if reply.finish == "length":
        words = words[:-1]  # which may be cut
    else:
        last = str(reply.tokens[-1].get("token") or "").strip() if tokens else ""
        has_its_end_token = not last or not text.rstrip().endswith(last)
        tokens = tokens and [*tokens[: len(tokens) - has_its_end_token], _END]
        words.append(_END)
    return Wording(words=words, tokens=tokens, likeliest=list(map(likeliest, reply.tokens)))


class Fidelity(Workload):
    kind = "fidelity"
    quick_settings: ClassVar[Json] = {"requests": 16, "output_tokens": 32}

    file: File | None = None  # a trace, in place of passages to explain
    requests: int = Field(64, ge=1, le=10_000)
    output_tokens: Tokens = 128

    @cached_property
    def prompts(self) -> list[Json]:
        if self.file is None:
            chosen = random.Random(0).sample(passages(), min(self.requests, len(passages())))
            return [{"messages": [{"role": "user", "content": text.strip() + QUESTION}]} for text in chosen]
        lines = read_trace(self.file, self.requests).lines
        if any(line.input_length or line.path != CHAT for line in lines):
            raise LeydenError(f"For fidelity, each line of {self.file} must spell out a chat's prompt.")
        return [
            {name: line.prompt()[name] for name in ("messages", "tools") if name in line.prompt()} for line in lines
        ]

    def check(self, compared: bool) -> None:
        self.record()

    def record(self) -> Json:
        return super().record() | {"file": self.file and self.file.name, "content": digest(self.prompts)}

    async def run(self, bench: Bench) -> None:
        settings = bench.settings(self.output_tokens, 0, forced=False) | bench.runtime.dialect.no_thinking
        settings |= {"temperature": 0, "top_p": 1}
        with_logprobs = settings | {"logprobs": True, "top_logprobs": _ALTERNATIVES}
        trial = await bench.client.generate(self.prompts[0] | with_logprobs | {"max_tokens": 1})
        chosen = settings if trial.refused else with_logprobs
        sessions = [Session(n, [Call(prompt | chosen, keeps_words=True)]) for n, prompt in enumerate(self.prompts)]
        exchanges = sorted(await bench.measure(self.cell(concurrency=1), sessions), key=lambda one: one.session)
        wordings = [_wording(one.reply, self.prompts[one.session]) for one in exchanges]
        bench.cells[-1] = bench.cells[-1].model_copy(update={"wordings": wordings})
