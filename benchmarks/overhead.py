"""What a turn costs outside the model as its history grows: HTTP, parsing, rendering, tokenising and look-up."""

import random
import statistics

from benchmarks.agent import prose, session
from benchmarks.arms import OURS, leyden, measure, write_trace
from benchmarks.materials import Materials
from benchmarks.tables import spread, target
from leyden.chat.conversation import Conversation
from leyden.chat.prompting.prompts import Prompter
from leyden.lab.workloads import Trace

LENGTHS, TURNS = (12_500, 25_000, 50_000, 100_000), 7
MOST_MS = 100
_CALL = {"id": "call", "type": "function", "function": {"name": "search", "arguments": '{"query": "a"}'}}


def compare(materials: Materials, threads: int) -> bool:
    """On the parrot, which has Lightning's tokenizer and template, and can read 100,000 tokens in a minute or two."""
    checkpoint, rng, body = materials.checkpoint("parrot"), random.Random(0), session()[-1].body
    kept = {"chat_template_kwargs": {"truncate_history_thinking": False}}  # or a look-ahead's step would be timed too
    prompter, messages, lines = Prompter(checkpoint), body["messages"], []

    def step() -> None:
        messages.append({"role": "assistant", "reasoning_content": prose(rng, 40), "tool_calls": [_CALL]})
        messages.append({"role": "tool", "tool_call_id": "call", "content": prose(rng, 200)})

    for length in LENGTHS:
        while len(prompter.chat(Conversation.parse(**body, **kept)).ids) < length:
            step()
        for _ in range(1 + TURNS):  # the first reads the history
            lines.append(body | {"messages": list(messages), "output_length": 1, "delay": 500, "extra": kept})
            step()
    trace = Trace(name="history", file=write_trace(materials.folder / "history.jsonl", lines))
    (cell,) = measure(materials, "Overhead", [leyden(checkpoint, threads)], [trace], 1).cells(OURS, "history")

    print("\n| History, tokens | Outside the model, ms: median (range) |\n|---|---|")
    for start in range(0, len(lines), 1 + TURNS):
        first, *turns = cell.requests[start : start + 1 + TURNS]
        outside = [request.ttft_ms - request.server_timings["prompt_ms"] for request in turns]
        print(f"| {first.prompt_tokens:,} | {spread(outside, 0)} |")
    return target(f"under {MOST_MS} ms at {LENGTHS[-1]:,} tokens", statistics.median(outside) < MOST_MS)
