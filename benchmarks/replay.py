"""Time to first token over an agent's session, on `slice`, against llama-server with its caches on."""

import json
import os
import sys
from pathlib import Path

from benchmarks.agent import session
from benchmarks.arms import OURS, THEIRS, leyden, measure, peer, write_trace
from benchmarks.materials import Materials
from benchmarks.tables import target
from leyden.checkpoint.tokenizer import Tokenizer
from leyden.lab.workloads import Trace

TOOL_PAUSE_MS, USER_PAUSE_MS = 1000, 8000  # before a request
MOST_RATIO = 1 / 3
END_OF_TURN, FIRST_SEED = 11, 1000
# A slot for each conversation, checkpoints wherever it will make them, and no limit on its prompt cache.
PEER_FLAGS = "--ctx-size 32768 --parallel 2 --ctx-checkpoints 128 --checkpoint-min-step 0 --cache-ram -1"
_NO_GRAMMAR = {"grammar": None}  # the trace's is in llama.cpp's own syntax for token ids


def compare(materials: Materials, threads: int) -> bool:
    checkpoint, turns, script = materials.checkpoint("slice"), session(), materials.folder / "replies.json"
    tokenizer = Tokenizer(checkpoint)
    replies = [[*tokenizer.encode(turn.reply), END_OF_TURN] for turn in turns]
    script.write_text(json.dumps(dict(enumerate(replies, FIRST_SEED))))
    lines = []
    for n, (turn, ids) in enumerate(zip(turns, replies, strict=True)):
        # Leyden is held to the script by the seed. llama-server is by a grammar, which it allows only with
        # tool_choice none; left to choose a slot, it puts both conversations into one and recomputes them in turn.
        extra = {"seed": FIRST_SEED + n, "grammar": "root ::= " + " ".join(f"<[{id}]>" for id in ids[:-1])}
        extra |= {"id_slot": n % 2, "temperature": 0, "chat_template_kwargs": {"truncate_history_thinking": True}}
        lines.append(turn.body | {"extra": extra, "delay": USER_PAUSE_MS if turn.by_user else TOOL_PAUSE_MS})
    lines.insert(1, lines[0] | {"extra": lines[0]["extra"] | {"id_slot": 1}})  # the shared start, which is not counted

    env, root = {"LEYDEN_BENCH_SCRIPT": str(script)}, Path(__file__).resolve().parents[1]
    os.environ["PYTHONPATH"] = str(root)  # the engine's process does not look in its folder
    arms = [
        leyden(checkpoint, threads, "--speculate off", "benchmarks.scripted", env=env, folder=root, extra=_NO_GRAMMAR),
        peer(materials, materials.q4_0("slice"), threads, PEER_FLAGS, extra={"tool_choice": "none"}),
    ]
    trace = Trace(name="agent", file=write_trace(materials.folder / "agent.jsonl", lines))
    study = measure(materials, f"An agent's turns on slice, {threads} threads", arms, [trace], 1)
    ours, theirs = ([r for r in study.cells(arm, "agent")[0].requests if r.session != 1] for arm in (OURS, THEIRS))
    if any([request.output_tokens for request in requests] != list(map(len, replies)) for requests in (ours, theirs)):
        sys.exit("A server did not write the scripted replies.")
    if [r.prompt_tokens for r in ours] != [r.prompt_tokens for r in theirs]:
        print("The two servers rendered different prompts.")

    print("\n| Turn | Sent by | Prompt | Leyden: computed, s | llama.cpp: computed, s |\n|---|---|---|---|---|")
    for n, (turn, *pair) in enumerate(zip(turns, ours, theirs, strict=True), 1):
        cells = " | ".join(f"{request.computed_tokens}, {request.ttft_ms / 1000:.2f}" for request in pair)
        print(f"| {n} | {'user' if turn.by_user else 'tool'} | {pair[0].prompt_tokens} | {cells} |")
    totals = [sum(request.ttft_ms for request in requests) / 1000 for requests in (ours, theirs)]
    computed = [sum(request.computed_tokens for request in requests) for requests in (ours, theirs)]
    print(f"| All | | | {computed[0]}, {totals[0]:.1f} | {computed[1]}, {totals[1]:.1f} |")
    print(f"\nLeyden takes {totals[0] / totals[1]:.2f} of the time.")
    return target(f"at most {MOST_RATIO:.2f} of the time", totals[0] <= MOST_RATIO * totals[1])
