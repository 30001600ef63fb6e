"""A server with known delays and faults, which speaks each runtime's dialect. A word is a token.

`python -m tests.lab.mock PORT [JSON]` runs it with those settings.
"""

import asyncio
import json
import math
import os
import re
import sys
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq

from aiohttp import web

OWNERS = {
    "vllm": "vllm",
    "sglang": "sglang",
    "llama.cpp": "llamacpp",
    "ollama": "library",
    "lmstudio": "organization_owner",
}

_STOP = b'data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}'
BAD_ENDS = {
    "abort": _STOP.replace(b"stop", b"abort"),
    "error": _STOP.replace(b"stop", b"error"),
    "error field": b'error: {"code": 500, "message": "out of memory"}\n\n' + _STOP,
    "error event": b"event: error\ndata: out of memory\n\n" + _STOP,
    "none": b": nothing",
}


@dataclass
class Mock:
    dialect: str = "vllm"
    wait: float = 0.0  # seconds before any first token
    prefill: float = 0.0  # for each uncached token
    decode: float = 0.0  # for each later token
    crowding: float = 0.0  # what each other stream adds to that
    slowing: float = 0.0  # and each earlier request
    bundle: int = 1  # tokens in a chunk
    thinking: int = 0  # of a reply's tokens, those that are reasoning
    stall_every: float = 0.0  # it stands still for the last 0.3 s of each such period
    context: int = 4096
    cache: int | str = 1  # tokens in a block; 0 for none; "states" resumes only where a prompt ended
    key: str | None = None
    die_after: int | None = None  # requests
    slots: int | None = None  # requests at once; the others wait
    skew: float = 0.0  # of its logprobs. From 0.2 on, its sixth word is another
    bad_end: str | None = None
    good_requests: int = 0  # before the first that has it
    weights: str = "one"
    faults: list = field(default_factory=list)
    bodies: list = field(default_factory=list)
    running: int = 0
    most_running: int = 0
    seen: list = field(default_factory=list)

    def application(self):
        self.slot = asyncio.Semaphore(self.slots or 1 << 20)
        app = web.Application(client_max_size=1 << 26)
        app.router.add_route("*", "/{path:.*}", self.handle)
        return app

    def tokens(self, body):
        if "messages" not in body:
            return body["prompt"].split()
        words = json.dumps(body["tools"]).split() if body.get("tools") else []
        for message in body["messages"]:
            words += [f"<{message['role']}>", *(message.get("content") or "").split(), "<end>"]
        return [*words, "<assistant>"]

    def documents(self):
        """What each runtime's documentation or source gives for these routes."""
        card = {"id": "m", "object": "model", "owned_by": OWNERS.get(self.dialect, "someone"), "root": self.weights}
        card |= {"max_model_len": self.context} if self.dialect in ("vllm", "sglang") else {}
        loaded = {"id": "m", "config": {"context_length": self.context}}
        return {"/v1/models": {"object": "list", "data": [card]}} | {
            "vllm": {"/version": {"version": f"0.{len(self.bodies) // 5 if 'updates' in self.faults else 1}"}},
            "sglang": {"/server_info": {"version": "0.5", "quantization": "fp8", "api_key": "secret"}},
            "llama.cpp": {
                "/props": {
                    "build_info": "b1",
                    "model_ftype": "Q4_0",
                    "chat_template": "{{ t }}",
                    "default_generation_settings": {"n_ctx": self.context},
                }
            },
            "ollama": {
                "/api/version": {"version": "0.17"},
                "/api/ps": {
                    "models": [{"name": "m:latest", "digest": "a2af", "context_length": self.context}]
                    if self.bodies
                    else []
                },
                "/api/show": {"template": "{{ t }}", "details": {"quantization_level": "Q4_K_M"}},
            },
            "lmstudio": {
                "/api/v1/models": {
                    "models": [
                        {
                            "key": "m",
                            "quantization": {"name": "Q8_0", "bits_per_weight": 8},
                            "max_context_length": 32768,
                            "loaded_instances": [loaded],
                        }
                    ]
                }
            },
        }.get(self.dialect, {})

    async def handle(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        body = await request.json() if request.can_read_body else {}
        if request.path in self.documents():
            return web.json_response(self.documents()[request.path])
        if request.path == "/tokenize" and self.dialect in ("vllm", "sglang"):
            return web.json_response({"count": len(self.tokens(body)), "tokens": [0] * len(self.tokens(body))})
        if request.path == "/tokenize" and self.dialect == "llama.cpp":
            return web.json_response({"tokens": [0] * len(body.get("content", "").split())})
        if request.path == "/v1/chat/completions/input_tokens" and self.dialect == "llama.cpp":
            return web.json_response({"input_tokens": len(self.tokens(body))})
        if request.path == "/metrics" and self.dialect == "vllm":
            return web.Response(text=f'# TYPE vllm:asked_total counter\nvllm:asked_total{{m="m"}} {len(self.bodies)}\n')
        if request.path not in ("/v1/chat/completions", "/v1/completions"):
            return web.json_response(
                {"error": "Unexpected endpoint"}, status=200 if self.dialect == "lmstudio" else 404
            )
        self.bodies.append(body)
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            async with self.slot:
                return await self.generate(request, body)
        finally:
            self.running -= 1

    def cached(self, tokens):
        if not self.cache or ("only repeats hit" in self.faults and tokens not in self.seen):
            return 0
        shared = [(sum(takewhile(bool, map(eq, tokens, other))), len(other)) for other in self.seen]
        if self.cache == "states":
            return min(len(tokens) - 1, max((n for n, whole in shared if n == whole), default=0))
        return min(len(tokens) - 1, max((n for n, _ in shared), default=0)) // self.cache * self.cache

    def script(self, body, tokens, hit):
        """The reply's words, and a tool call's arguments."""
        text, faults = " ".join(tokens), self.faults
        if "capital of France" in text:
            return ["Lyon" if "wrong answer" in faults else "Paris"], None
        if "response_format" in body:
            if "ignores schema" in faults:
                return ["A frog is green."], None
            extra = ',"x":1' if "extra field" in faults else ""
            return ['{"main_colour":"green","leg_count":4,"can_fly":false' + extra + "}"], None
        if "celsius" in text:
            if "leaks thinking" in faults:
                return ["</think>Clear."], None
            return ["No idea." if "ignores result" in faults else "It is 18."], None
        if "weather in Porto" in text:
            if "call as text" in faults or "no call" in faults:
                return ["Sunny." if "no call" in faults else "<tool_call><function=get_weather>"], None
            return [], '{"city": "Porto", "city": "Porto"}' if "loose json" in faults else '{"city": "Porto"}'
        if "secret code in" in text:
            found = re.search(r"code is (\d+)", text)
            return [found[1] if found and not ("forgets" in faults and len(tokens) > 1000) else "unknown"], None
        changed = ("changes cached" in faults and hit > 8) or ("changes loaded" in faults and self.running > 1)
        if self.skew >= 0.2:
            return [" other" if n == 5 else f" w{n}" for n in range(40)], None
        length = body.get("max_tokens", 40) if body.get("ignore_eos") and self.dialect != "ollama" else 40
        return [f" w{n}x" if changed and n > 9 else f" w{n}" for n in range(length)], None

    async def generate(self, request, body):
        faults = self.faults
        loop = asyncio.get_running_loop()
        tokens = self.tokens(body)
        if self.die_after is not None and len(self.bodies) > self.die_after:
            print("CUDA error: out of memory", flush=True)
            os._exit(3)
        if "hangs" in faults and body.get("ignore_eos"):
            await asyncio.sleep(1e6)
        if "500" in faults or ("every third fails" in faults and body.get("seed", 0) % 3 == 2):
            return web.json_response({"error": {"message": f"broken for {self.key}"}}, status=500)
        if ("refuses tools" in faults and "tools" in body) or (
            "refuses schema" in faults and "response_format" in body
        ):
            return web.json_response({"object": "error", "message": "not enabled"}, status=400)
        limit = self.context // 2 if "shorter context" in faults else self.context
        if len(tokens) >= limit and "truncates" not in faults:
            return web.json_response(
                {"error": {"message": "too long"}}, status=500 if "overflow is 500" in faults else 400
            )
        tokens = tokens[1 - limit :]
        hit = self.cached(tokens)
        self.seen = [*self.seen[-63:], tokens]
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)

        async def send(event):
            await response.write(b"data: " + json.dumps(event).encode() + b"\r\n\r\n")

        def usage(written):
            counts = {
                "prompt_tokens": len(tokens) + ("miscounts prompt" in faults),
                "completion_tokens": written + ("miscounts reply" in faults),
            }
            counts["total_tokens"] = sum(counts.values()) + ("miscounts total" in faults)
            told = self.dialect in ("llama.cpp", "ollama") or (self.dialect in ("vllm", "sglang") and hit)
            return counts | {"prompt_tokens_details": {"cached_tokens": hit} if told else None}

        await send({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        await response.write(b": ping\n\n")
        due = loop.time() + self.wait + self.prefill * (len(tokens) - hit)
        await asyncio.sleep(due - loop.time())
        words, arguments = self.script(body, tokens, hit)
        thinking = self.thinking or (2 if "tools" in body else 0)
        thought = [" hm"] * (5000 if "endless thinking" in faults else thinking)
        whole = [*thought, *words]
        if arguments:
            whole.append(arguments)
        pieces = whole[: body.get("max_tokens", 9999)]
        reasoning = "reasoning" if self.dialect in ("vllm", "ollama") else "reasoning_content"
        finish = "length" if len(pieces) < len(whole) or len(pieces) == body.get("max_tokens") else "stop"
        for start in range(0, len(pieces), self.bundle):
            part = pieces[start : start + self.bundle]
            if start:
                due += len(part) * (self.decode + self.crowding * (self.running - 1) + self.slowing * len(self.bodies))
                if self.stall_every and due % self.stall_every > self.stall_every - 0.3:
                    due += self.stall_every - due % self.stall_every
                await asyncio.sleep(due - loop.time())
            delta = {reasoning if start < len(thought) else "content": "".join(part)}
            if part == [arguments]:
                delta = {
                    "tool_calls": [
                        {"index": 0, "id": "c1", "function": {"name": "get_weather", "arguments": arguments}}
                    ]
                }
                finish = "stop" if "call ends in stop" in faults else "tool_calls"
            choice = {"delta": delta} if "messages" in body else {"text": "".join(part)}
            if body.get("logprobs"):
                moved = "logprobs move" in faults and hit > 8
                choice["logprobs"] = {"content": [{"logprob": -0.500001 if moved else -0.5}]}
            if body.get("top_logprobs"):
                chances = {f" w{start}": 0.7 - self.skew, " other": 0.3 + self.skew}
                top = [{"token": token, "logprob": math.log(chance)} for token, chance in chances.items()]
                choice["logprobs"] = {"content": [{"token": part[0], "logprob": -0.5, "top_logprobs": top}]}
            each = body.get("stream_options", {}).get("continuous_usage_stats") and "no usage" not in faults
            await send({"choices": [choice]} | ({"usage": usage(start + len(part))} if each else {}))
            if "cuts streams" in faults and start:
                return response
        await asyncio.sleep(self.decode and 0.05)  # the end of a stream is not part of its latency
        if self.bad_end and len(self.bodies) > self.good_requests:
            await response.write(BAD_ENDS[self.bad_end] + b"\n\ndata: [DONE]\n\n")
            return response
        await send({"choices": [{"delta": {}, "finish_reason": finish}]})
        if "no usage" not in faults:
            await send({"choices": [], "usage": usage(len(pieces))})
        await response.write(b"data: [DONE]\n\n")
        return response


if __name__ == "__main__":
    mock = Mock(**json.loads(sys.argv[2] if sys.argv[2:] else "{}"))
    web.run_app(
        mock.application(), host="127.0.0.1", port=int(sys.argv[1]), print=None, backlog=1024, shutdown_timeout=0.1
    )
