"""Time to first token over an agent's session, on `slice`, against llama-server with its caches on."""

import json
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.agent import Turn, session
from benchmarks.materials import Materials
from benchmarks.servers import Server, leyden_command, peer_command, resident, running
from leyden.checkpoint.tokenizer import Tokenizer

TOOL_PAUSE, USER_PAUSE = 1.0, 8.0  # seconds before a request
MOST_RATIO = 1 / 3
END_OF_TURN = 11
# A slot for each conversation, checkpoints wherever it will make them, and no limit on its prompt cache.
PEER_FLAGS = "--ctx-size 32768 --parallel 2 --ctx-checkpoints 128 --checkpoint-min-step 0 --cache-ram -1"


@dataclass(frozen=True)
class Result:
    seconds: float
    prompt_tokens: int
    cached_tokens: int


def _turn(server: Server, body: dict[str, object], reply_tokens: int) -> Result:
    body = body | {"chat_template_kwargs": {"truncate_history_thinking": True}}  # the default, but not the peer's
    body = body | {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0}
    start, first, usage = time.perf_counter(), None, {}
    with server.client.stream("POST", "/v1/chat/completions", json=body) as response:
        for line in response.iter_lines():
            if "{" in line:
                chunk = json.loads(line.removeprefix("data: "))
                if "error" in chunk:
                    sys.exit(f"A turn failed: {chunk['error']}")
                deltas = [choice["delta"] for choice in chunk["choices"]]
                if first is None and any(d.get("content") or d.get("reasoning_content") for d in deltas):
                    first = time.perf_counter()
                usage = chunk.get("usage") or usage
    if first is None or usage["completion_tokens"] != reply_tokens:
        sys.exit(f"The server did not write the {reply_tokens} scripted tokens: {usage}")
    return Result(first - start, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"])


def _play(server: Server, turns: list[Turn], extras: list[dict[str, object]], replies: list[list[int]]) -> list[Result]:
    server.timed("/v1/completions", {"prompt": list(range(2000, 2256)), "max_tokens": 1, "seed": 0})  # warms it up
    results = []
    for turn, extra, reply in zip(turns, extras, replies, strict=True):
        if extra.get("id_slot") and len(results) == 1:  # its second slot gets the shared start for nothing
            _turn(server, turns[0].body | extras[0] | {"id_slot": 1}, len(replies[0]))
        time.sleep(USER_PAUSE if turn.by_user else TOOL_PAUSE)
        results.append(_turn(server, turn.body | extra, len(reply)))
    return results


def compare(materials: Materials, threads: int) -> bool:
    checkpoint, gguf, turns = materials.checkpoint("slice"), materials.q4_0("slice"), session()
    tokenizer, log = Tokenizer(checkpoint), materials.folder / "server.log"
    replies = [[*tokenizer.encode(turn.reply), END_OF_TURN] for turn in turns]
    script = materials.folder / "replies.json"
    script.write_text(json.dumps(replies))
    os.environ |= {"LEYDEN_BENCH_SCRIPT": str(script), "PYTHONPATH": str(Path(__file__).resolve().parents[1])}

    with (
        resident(checkpoint),
        running(leyden_command(checkpoint, threads, "--speculate", "off", module="benchmarks.scripted"), log) as server,
    ):
        ours = _play(server, turns, [{"seed": n} for n in range(len(turns))], replies)
    # llama-server is held to the same tokens by a grammar, which it allows only with tool_choice none.
    # Left to choose, it puts both conversations into one slot and recomputes them in turn.
    forced = [
        {"tool_choice": "none", "grammar": "root ::= " + " ".join(f"<[{id}]>" for id in ids[:-1]), "id_slot": n % 2}
        for n, ids in enumerate(replies)
    ]
    with running([*peer_command(materials.program("llama-server"), gguf, threads), *PEER_FLAGS.split()], log) as server:
        theirs = _play(server, turns, forced, replies)

    if [r.prompt_tokens for r in ours] != [r.prompt_tokens for r in theirs]:
        print("The two servers rendered different prompts.")
    print("\n| Turn | Sent by | Prompt | Leyden: computed, s | llama.cpp: prompt, computed, s |\n|---|---|---|---|---|")
    for n, (turn, mine, peer) in enumerate(zip(turns, ours, theirs, strict=True), 1):
        print(
            f"| {n} | {'user' if turn.by_user else 'tool'} | {mine.prompt_tokens} "
            f"| {mine.prompt_tokens - mine.cached_tokens}, {mine.seconds:.2f} "
            f"| {peer.prompt_tokens}, {peer.prompt_tokens - peer.cached_tokens}, {peer.seconds:.2f} |"
        )
    totals = [sum(result.seconds for result in results) for results in (ours, theirs)]
    computed = [sum(r.prompt_tokens - r.cached_tokens for r in results) for results in (ours, theirs)]
    print(f"| All | | | {computed[0]}, {totals[0]:.1f} | {computed[1]}, {totals[1]:.1f} |")
    print(f"\nLeyden takes {totals[0] / totals[1]:.2f} of the time (target: at most {MOST_RATIO:.2f}).")
    return totals[0] <= MOST_RATIO * totals[1]
