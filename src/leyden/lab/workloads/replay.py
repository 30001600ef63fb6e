"""A made-up agent: conversations that share a system prompt take turns, in tool loops between a user's requests."""

import json
import random
from collections.abc import Iterator
from typing import ClassVar

from pydantic import Field

from leyden.client.reply import CHAT, Json
from leyden.lab.load.bench import Bench
from leyden.lab.load.driver import Call, Session
from leyden.lab.load.prose import Prose, new_id
from leyden.lab.settings import Tokens
from leyden.lab.workloads.base import WARM_UP_TOKENS, Workload

_CALLS_A_REQUEST = 3  # of tools, before the agent answers its user
_REQUEST_TOKENS = 48
_TOOLS = {"read_file": "Gives a file's text.", "search": "Finds text in the files.", "run": "Runs a shell command."}
_PARAMETERS = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}


def _tools(run_id: str) -> list[Json]:
    functions = [{"name": name, "description": text, "parameters": _PARAMETERS} for name, text in _TOOLS.items()]
    functions[0]["description"] = f"{run_id} {functions[0]['description']}"  # tools may render first
    return [{"type": "function", "function": function} for function in functions]


class Replay(Workload):
    kind = "replay"
    quick_settings: ClassVar[Json] = {
        "turns": 5,
        "prompt_tokens": 512,
        "result_tokens": 96,
        "output_tokens": 24,
        "pause": 0.2,
    }

    conversations: int = Field(2, ge=1, le=256)
    turns: int = Field(10, ge=1, le=1000)
    prompt_tokens: Tokens = 7500  # of the system prompt
    result_tokens: Tokens = 600  # of a tool's result, on average
    output_tokens: Tokens = 128
    pause: float = Field(1.0, ge=0, le=3600)  # seconds before each request
    tools: bool = True  # without, results come as the user's messages, for templates that know no tools

    def longest_prompt(self) -> int:
        return self.prompt_tokens + self.turns * (self.result_tokens + self.output_tokens + _REQUEST_TOKENS)

    def _conversation(self, prose: Prose, system: str, number: int) -> Iterator[list[Json]]:
        rng = random.Random(number)

        def text(tokens: int) -> str:
            return "".join(prose.pieces(tokens, rng.random())).strip()

        messages: list[Json] = [{"role": "system", "content": system}]
        messages.append({"role": "user", "content": f"{new_id()} {text(_REQUEST_TOKENS)}"})
        for turn in range(1, self.turns + 1):
            yield list(messages)
            assistant = {"role": "assistant", "reasoning_content": text(self.output_tokens // 2)}
            result = text(rng.randint(self.result_tokens // 2 + 1, self.result_tokens * 3 // 2))
            if turn % (_CALLS_A_REQUEST + 1) == 0:
                messages.append(assistant | {"content": text(self.output_tokens // 2 + 1)})
                messages.append({"role": "user", "content": text(_REQUEST_TOKENS)})
            elif self.tools:
                function = {"name": rng.choice(list(_TOOLS)), "arguments": json.dumps({"query": text(6)})}
                call = {"id": f"call{turn:05}", "type": "function", "function": function}
                messages.append(assistant | {"content": "", "tool_calls": [call]})
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
            else:
                messages += [assistant | {"content": text(6)}, {"role": "user", "content": result}]

    async def run(self, bench: Bench) -> None:
        prose = await Prose.measure(bench.client, CHAT, self.longest_prompt())
        note = "The replay feeds back recorded answers, so a cache of the server's own words gains nothing."
        cell = self.cell(concurrency=1, notes=[note, *prose.notes])
        if not bench.fits(cell, self.longest_prompt() + self.output_tokens):
            return
        system = bench.run_id + "".join(prose.pieces(self.prompt_tokens, self.label))
        offered = {"tools": _tools(bench.run_id)} if self.tools else {}
        conversations = [self._conversation(prose, system, number) for number in range(self.conversations)]
        sessions: list[Session] = []
        for turn, histories in enumerate(zip(*conversations, strict=True)):
            for number, messages in enumerate(histories):
                body = {"messages": messages} | offered | bench.settings(self.output_tokens, turn)
                call = Call(body, delay=self.pause if sessions else 0)
                sessions.append(Session(number, [call], f"{bench.run_id}-{number}", turn))
        warm_up = Call(prose.cold(CHAT, 128, 0) | bench.settings(WARM_UP_TOKENS, 0))
        await bench.measure(cell, sessions, [Session(-1, [warm_up] * self.warmup)])
