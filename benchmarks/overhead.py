"""What a turn costs outside the model as its history grows: HTTP, parsing, rendering, tokenising and look-up."""

import json
import random
import statistics
import time

from benchmarks.agent import prose, session
from benchmarks.materials import Materials
from benchmarks.servers import leyden_command, running

LENGTHS = (12_500, 25_000, 50_000, 100_000)
MOST_SECONDS = 0.1


def compare(materials: Materials, threads: int) -> bool:
    """On the parrot, which has Lightning's tokenizer and template, and can read 100,000 tokens in a minute or two."""
    rng, body = random.Random(0), session()[-1].body | {"max_tokens": 1}
    body["chat_template_kwargs"] = {"truncate_history_thinking": False}  # or a look-ahead's step would be timed too
    messages = body["messages"]
    with running(leyden_command(materials.checkpoint("parrot"), threads), materials.folder / "server.log") as server:

        def turn(steps: int) -> tuple[float, int]:
            for _ in range(steps):
                call = {"id": "call", "type": "function", "function": {"name": "search", "arguments": '{"query": "a"}'}}
                messages.append({"role": "assistant", "reasoning_content": prose(rng, 40), "tool_calls": [call]})
                messages.append({"role": "tool", "tool_call_id": "call", "content": prose(rng, 200)})
            content = json.dumps(body)
            start = time.perf_counter()
            answer = server.client.post("/v1/chat/completions", content=content).raise_for_status().json()
            return time.perf_counter() - start - answer["timings"]["prompt_ms"] / 1000, answer["usage"]["prompt_tokens"]

        print("\n| History, tokens | Messages | Outside the model, ms: median (range) |\n|---|---|---|")
        tokens = turn(1)[1]
        for length in LENGTHS:
            while tokens < length:
                tokens = turn(1 + (length - tokens) // 500)[1]
            seconds = []
            for _ in range(7):
                time.sleep(0.5)
                seconds.append(turn(1)[0])
            spread = f"{1000 * min(seconds):.0f} to {1000 * max(seconds):.0f}"
            print(f"| {tokens:,} | {len(messages)} | {1000 * statistics.median(seconds):.0f} ({spread}) |")
    return statistics.median(seconds) < MOST_SECONDS
