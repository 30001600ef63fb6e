"""Prefill and decode through HTTP: Leyden, llama.cpp, and what the machine could do."""

import os
import random
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import nullcontext

from benchmarks.materials import SMOLLM_360M, Materials
from benchmarks.servers import Server, leyden_command, peer_command, read_through, resident, running
from benchmarks.timing import (
    NO_CACHE_OR_DRAFTS,
    PEER_NO_CACHE,
    compared,
    completion,
    decode_rate,
    header,
    prefill_rate,
    spread,
)  # fmt: skip
from leyden.engine.runner import find_model
from leyden.ops import _kernels

PROMPT_TOKENS, REPLY_TOKENS, STREAMS, STREAM_TOKENS = 1024, 256, 16, 32
PREFILL_TARGET, DECODE_TARGET = 3 if _kernels.tiers()[0] == "avx512" else 2.5, 1.4
LEAST_BANDWIDTH_SHARE, MOST_OUTSIDE_SHARE, MOST_PRIVATE_GIB = 0.8, 0.03, 3
# What one token costs on Lightning NVFP4: (GB read in decode, GMAC in a prompt).
_COSTS = {"slice": (0.585, 0.499), "full": (2.44, 2.88)}
Samples = defaultdict[str, list[float]]


def ceilings(materials: Materials, threads: int) -> dict[str, float]:
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    report = subprocess.run([materials.roofline()], env=environment, capture_output=True, text=True, check=True).stdout
    return {line.split()[0]: float(line.split()[1]) for line in report.splitlines()}


def _measure(server: Server, samples: Samples, seed: int, ours: bool) -> None:
    """Nothing warms a server up but its first token."""
    rng = random.Random(seed)
    completion(server, [1000], 1)
    samples["start"].append(time.perf_counter() - server.started)
    faults = server.major_faults()
    samples["prefill"].append(prefill_rate(server, rng, PROMPT_TOKENS))
    before = server.metric("leyden:kernel_seconds_total") if ours else 0
    samples["decode"].append(rate := decode_rate(server, rng, REPLY_TOKENS))
    if ours:
        samples["outside"].append(1 - (server.metric("leyden:kernel_seconds_total") - before) * rate / REPLY_TOKENS)
    samples["streams"].append(decode_rate(server, rng, STREAM_TOKENS, STREAMS))
    samples["faults"].append(server.major_faults() - faults)
    samples["private"].append(server.peak_private_bytes / 2**30)


def lightning(materials: Materials, threads: int, size: str, rounds: int) -> bool:
    checkpoint, gguf = materials.checkpoint(size), materials.q4_0(size)
    peer = peer_command(materials.program("llama-server"), gguf, threads)
    ours, theirs, machine = Samples(list), Samples(list), Samples(list)
    contenders = [
        (ours, checkpoint, leyden_command(checkpoint, threads, *NO_CACHE_OR_DRAFTS)),
        (theirs, gguf, [*peer, *PEER_NO_CACHE, *f"--ctx-size 32768 --parallel {STREAMS} --ubatch-size 1024".split()]),
    ]
    for round in range(rounds):  # only one fits in memory, so they take turns: A B, B A, ...
        for samples, files, command in contenders[:: -1 if round % 2 else 1]:
            cached = resident(files) if samples is ours else nullcontext(read_through(files))  # the peer makes a copy
            with cached, running(command, materials.folder / "server.log") as server:
                _measure(server, samples, round, samples is ours)
            print(f"Round {round + 1}, {files.name}:", {k: f"{v[-1]:.3g}" for k, v in samples.items()}, file=sys.stderr)
            for name, value in ceilings(materials, threads).items() if samples is ours else ():
                machine[name].append(value)

    header(f"{size}, NVFP4 against Q4_0, {threads} threads")
    holds = [
        compared(f"Prefill of {PROMPT_TOKENS:,} tokens, tokens/s", ours["prefill"], theirs["prefill"], PREFILL_TARGET),
        compared(f"Decode of {REPLY_TOKENS} tokens, tokens/s", ours["decode"], theirs["decode"], DECODE_TARGET),
        compared(f"Decode of {STREAMS} streams, tokens/s", ours["streams"], theirs["streams"], 2),
        compared("Start to first token, s", ours["start"], theirs["start"], 6, less=True),
    ]
    gigabytes, gmac = _COSTS[size]
    shares = [100 * rate * gigabytes / read for rate, read in zip(ours["decode"], machine["read"], strict=True)]
    outside = [100 * share for share in ours["outside"]]
    print(f"| Decode, % of read bandwidth | {spread(shares)} | | | {LEAST_BANDWIDTH_SHARE:.0%} |")
    print(f"| Python, sampling and HTTP, % of decode | {spread(outside)} | | | under {MOST_OUTSIDE_SHARE:.0%} |")
    private = " | ".join(f"{max(samples['private']):.2f}" for samples in (ours, theirs))
    print(f"| GiB besides mapped files | {private} | | {MOST_PRIVATE_GIB} |")
    print(f"| Major page faults while timed | {spread(ours['faults'], 0)} | {spread(theirs['faults'], 0)} | | |")
    read, int8 = (statistics.median(machine[name]) for name in ("read", "int8"))
    print(f"\nCeilings: {spread(machine['read'])} GB/s and {spread(machine['int8'], 0)} int8 GMAC/s,", end=" ")
    print(f"or {read / gigabytes:.1f} tokens/s of decode and {int8 / gmac:.0f} of prefill.")
    holds += [statistics.median(shares) >= 100 * LEAST_BANDWIDTH_SHARE, max(ours["private"]) <= MOST_PRIVATE_GIB]
    return all(holds) and statistics.median(ours["outside"]) < MOST_OUTSIDE_SHARE


def smollm(materials: Materials, threads: int, rounds: int) -> bool:
    """Real weights, BF16 on both sides. Both servers stay up, and take turns."""
    peer = peer_command(materials.program("llama-server"), materials.converted(SMOLLM_360M, "bf16"), threads)
    own = leyden_command(find_model(SMOLLM_360M), threads, *NO_CACHE_OR_DRAFTS)
    ours, theirs = Samples(list), Samples(list)
    with (
        running(own, materials.folder / "server.log") as first,
        running(
            [*peer, *PEER_NO_CACHE, "--ctx-size", "4096", "--parallel", "1"], materials.folder / "peer.log"
        ) as second,
    ):
        for round in range(2 * rounds):
            for name, measure, tokens in (
                ("prefill", prefill_rate, PROMPT_TOKENS),
                ("decode", decode_rate, REPLY_TOKENS),
            ):
                for samples, server in [(ours, first), (theirs, second)][:: -1 if round % 2 else 1]:
                    samples[name].append(measure(server, random.Random(round), tokens))
    header(f"SmolLM2-360M, BF16, {threads} threads")
    targets = {"prefill": 1.5, "decode": 1.0}
    holds = [compared(f"{name.title()}, tokens/s", ours[name], theirs[name], least) for name, least in targets.items()]
    return all(holds)
