"""Prefill and decode through HTTP: Leyden on NVFP4, llama.cpp on Q4_0, and what the machine could do."""

import os
import random
import statistics
import subprocess
import sys
from dataclasses import dataclass, field

from benchmarks.materials import Materials
from benchmarks.servers import Server, leyden_command, peer_command, read_through, running

PROMPT_TOKENS, REPLY_TOKENS, RUNS_A_ROUND = 512, 64, 2
LEAST_RATIO = {"prefill": 1.5, "decode": 1.0}
MOST_PRIVATE_BYTES = 3 << 30

# What one token costs on Lightning NVFP4: (GB read in decode, GMAC in a prompt).
_MAMBA, _MOE, _ATTENTION, _HEAD = (0.03871, 0.03871), (0.04628, 0.08017), (0.04679, 0.02340), (0.19818, 0)
_BLOCKS = {"slice": (4, 4, 1, 1), "full": (23, 23, 6, 1)}


@dataclass
class Samples:
    rates: dict[str, list[float]] = field(default_factory=lambda: {"prefill": [], "decode": []})
    major_faults: int = 0
    private_bytes: int = 0


def ceiling(materials: Materials, size: str, threads: int) -> dict[str, float]:
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    report = subprocess.run([materials.roofline()], env=environment, capture_output=True, text=True, check=True).stdout
    print("This machine:", "; ".join(" ".join(line.split()) for line in report.splitlines()))
    limits = {line.split()[0]: float(line.split()[1]) for line in report.splitlines()}
    costs = list(zip(_BLOCKS[size], (_MAMBA, _MOE, _ATTENTION, _HEAD), strict=True))
    gigabytes, gmac = (sum(count * cost[n] for count, cost in costs) for n in (0, 1))
    return {"prefill": limits["int8"] / gmac, "decode": limits["read"] / gigabytes}


def _seconds(server: Server, rng: random.Random, prompt_tokens: int, reply_tokens: int) -> float:
    prompt = [rng.randrange(1000, 131072) for _ in range(prompt_tokens)]
    body = {"prompt": prompt, "max_tokens": reply_tokens, "ignore_eos": True, "temperature": 0, "cache_prompt": False}
    seconds, answer = server.timed("/v1/completions", body)
    usage = answer["usage"]
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    if (usage["prompt_tokens"], usage["completion_tokens"], cached) != (prompt_tokens, reply_tokens, 0):
        sys.exit(f"Asked for {prompt_tokens} + {reply_tokens} fresh tokens, but the server reports {usage}.")
    return seconds


def _measure(server: Server, samples: Samples, seed: int) -> None:
    rng = random.Random(seed)
    _seconds(server, rng, 256, 4)  # touches nearly every expert
    faults = server.major_faults()
    for _ in range(RUNS_A_ROUND):
        samples.rates["prefill"].append(PROMPT_TOKENS / _seconds(server, rng, PROMPT_TOKENS, 1))
        # After a prompt of one token, every step is a decode step.
        samples.rates["decode"].append(REPLY_TOKENS / _seconds(server, rng, 1, REPLY_TOKENS))
    samples.major_faults += server.major_faults() - faults
    samples.private_bytes = max(samples.private_bytes, server.peak_private_bytes)


def compare(materials: Materials, size: str, threads: int, rounds: int) -> bool:
    checkpoint, gguf = materials.checkpoint(size), materials.q4_0(size)
    peer = peer_command(materials.program("llama-server"), gguf, threads)
    ours, theirs = Samples(), Samples()
    contenders = [
        (ours, checkpoint, leyden_command(checkpoint, threads)),
        (theirs, gguf, [*peer, "--ctx-size", "4096", "--parallel", "1", "--cache-ram", "0", "--ctx-checkpoints", "0"]),
    ]
    limits = ceiling(materials, size, threads)
    for round in range(rounds):  # only one fits in memory, so they take turns: A B, B A, ...
        for samples, files, command in contenders[:: -1 if round % 2 else 1]:
            print(f"Round {round + 1} of {rounds}: {files.name}", file=sys.stderr)
            read_through(files)
            with running(command, materials.folder / "server.log") as server:
                _measure(server, samples, seed=round)

    print(f"\n| {size}, {threads} threads | Leyden NVFP4 | llama.cpp Q4_0 | Ratio | Ceiling |\n|---|---|---|---|---|")
    passed = ours.private_bytes <= MOST_PRIVATE_BYTES
    for phase, least in LEAST_RATIO.items():
        rates = [samples.rates[phase] for samples in (ours, theirs)]
        cells = [f"{statistics.median(r):.1f} ({min(r):.1f} to {max(r):.1f})" for r in rates]
        ratio = statistics.median(rates[0]) / statistics.median(rates[1])
        passed &= ratio >= least
        print(f"| {phase}, tokens/s | {' | '.join(cells)} | {ratio:.2f}x (target {least}x) | {limits[phase]:.1f} |")
    memory = " | ".join(f"{samples.private_bytes / 2**30:.2f}" for samples in (ours, theirs))
    print(f"| GiB besides mapped files | {memory} | | |")
    print(f"| major page faults while timed | {ours.major_faults} | {theirs.major_faults} | | |")
    return passed
