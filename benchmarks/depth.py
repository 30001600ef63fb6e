"""Prefill and decode after a long context, on `slice`. Each server keeps the context, and they take turns."""

import random

from benchmarks.materials import Materials
from benchmarks.servers import leyden_command, peer_command, resident, running
from benchmarks.speed import DECODE_TARGET, PREFILL_TARGET, PROMPT_TOKENS, REPLY_TOKENS
from benchmarks.timing import compared, completion, header, random_ids

DEPTH, ROUNDS = 32768, 3


def compare(materials: Materials, threads: int) -> bool:
    checkpoint, gguf, rng = materials.checkpoint("slice"), materials.q4_0("slice"), random.Random(0)
    peer = peer_command(materials.program("llama-server"), gguf, threads)
    prompt = random_ids(rng, DEPTH)
    with (
        resident(checkpoint),
        running(
            [*peer, *["--ctx-size", "40960", "--parallel", "1", "--ubatch-size", "1024"]], materials.folder / "peer.log"
        ) as theirs,
        running(leyden_command(checkpoint, threads, "--speculate", "off"), materials.folder / "server.log") as ours,
    ):
        prefill, decode = ({ours: [], theirs: []} for _ in range(2))
        for server in (theirs, ours):
            completion(server, prompt, 1)
        for round in range(2 * ROUNDS):
            cached, servers = len(prompt), [ours, theirs][:: -1 if round % 2 else 1]
            if round < ROUNDS:
                prompt = prompt + random_ids(rng, PROMPT_TOKENS)
            for server in servers:
                if round < ROUNDS:
                    prefill[server].append(PROMPT_TOKENS / completion(server, prompt, 1, cached)[1])
                else:  # the servers resume at different tokens, so the time starts at the first token
                    first, last = completion(server, prompt, REPLY_TOKENS, None)
                    decode[server].append((REPLY_TOKENS - 1) / (last - first))
    header(f"slice at depth {DEPTH:,}, {threads} threads")
    holds = compared("Prefill, tokens/s", prefill[ours], prefill[theirs], PREFILL_TARGET)
    return compared("Decode, tokens/s", decode[ours], decode[theirs], DECODE_TARGET) and holds
