"""Prefill and decode through HTTP: Leyden, llama.cpp, and what the machine could do."""

import os
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import median

from pydantic import Field

from benchmarks.arms import NO_CACHE_OR_DRAFTS, OURS, PEER_NO_CACHE, THEIRS, Contender, leyden, measure, peer
from benchmarks.materials import SMOLLM_360M, Materials
from benchmarks.tables import compared, header, spread, verdict
from benchmarks.tiers import HAS_AVX512
from leyden.engine.loading import find_model
from leyden.lab.analysis.measures import DECODE, PREFILL, Measure
from leyden.lab.arms import Started
from leyden.lab.report.study import Study
from leyden.lab.workloads import Depth, Sweep

PROMPT_TOKENS, REPLY_TOKENS, STREAMS, STREAM_TOKENS = 1024, 256, 16, 32
PREFILL_TARGET, DECODE_TARGET, LEAST_BANDWIDTH_SHARE = (6, 1.5, 0.85) if HAS_AVX512 else (3, 1.8, 0.8)
STREAMS_TARGET, MOST_OUTSIDE_SHARE, MOST_PRIVATE_GIB, MOST_START_S = 2.4, 0.03, 3, 4
# What one token costs on Lightning NVFP4: (GB read in decode, GMAC in a prompt).
_COSTS = {"slice": (0.585, 0.499), "full": (2.44, 2.88)}
COLD = {"api": "completions", "warmup": 0}  # nothing warms a server up but its first token


class Probed(Contender):
    """The machine's ceilings are taken just after each of its runs."""

    probe: Path
    threads: int
    ceilings: list[dict[str, float]] = Field([])

    @asynccontextmanager
    async def start(self, log: Path) -> AsyncIterator[Started]:
        async with super().start(log) as server:
            yield server
        report = subprocess.check_output(
            [self.probe], env=os.environ | {"OMP_NUM_THREADS": str(self.threads)}, text=True
        )
        self.ceilings.append({line.split()[0]: float(line.split()[1]) for line in report.splitlines()})


def both(study: Study, cell: str, figure: Measure, times: int = 1) -> list[list[float]]:
    return [[times * value for value in study.values(arm, cell, figure)] for arm in (OURS, THEIRS)]


def lightning(materials: Materials, threads: int, size: str, rounds: int) -> bool:
    own = dict(leyden(materials.checkpoint(size), threads, NO_CACHE_OR_DRAFTS))
    ours = Probed(**own, probe=materials.roofline(), threads=threads)
    flags = f"{PEER_NO_CACHE} --ctx-size 32768 --parallel {STREAMS} --ubatch-size 1024"
    theirs = peer(materials, materials.q4_0(size), threads, flags)
    workloads = [
        Depth(name="prefill", depths=0, requests=1, prompt_tokens=PROMPT_TOKENS, output_tokens=4, **COLD),
        Sweep(name="streams", concurrency=STREAMS, waves=1, prompt_tokens=1, output_tokens=STREAM_TOKENS, **COLD),
        Depth(name="decode", depths=0, requests=1, prompt_tokens=1, output_tokens=REPLY_TOKENS, **COLD),
    ]
    study = measure(materials, f"{size}, NVFP4 against Q4_0, {threads} threads", [ours, theirs], workloads, rounds)
    prefill, streams, decode = study.evidence.cells
    starts = [list(study.evidence.starts[arm].values()) for arm in (OURS, THEIRS)]

    header(study.title)
    holds = [
        compared(f"Prefill of {PROMPT_TOKENS:,} tokens, tokens/s", *both(study, prefill, PREFILL), PREFILL_TARGET),
        compared(f"Decode of {REPLY_TOKENS} tokens, tokens/s", *both(study, decode, DECODE), DECODE_TARGET),
        compared(f"Decode of {STREAMS} streams, tokens/s", *both(study, streams, DECODE, STREAMS), STREAMS_TARGET),
        compared("Start to first token, s", *([run.cold_start_s for run in runs] for runs in starts), 6, less=True),
    ]
    (gigabytes, gmac), ceilings = _COSTS[size], ours.ceilings[1 : 1 + rounds]  # the first run was the guard
    rates = study.values(OURS, decode, DECODE)
    shares = [100 * rate * gigabytes / machine["read"] for rate, machine in zip(rates, ceilings, strict=True)]
    outside = [
        100 - 1e5 * cell.counters["leyden:kernel_seconds_total"] / cell.requests[0].latency_ms
        for cell in study.cells(OURS, decode)
    ]
    private = [max(run.peak_private_bytes for run in runs) / 2**30 for runs in starts]
    fast = median(shares) >= 100 * LEAST_BANDWIDTH_SHARE
    lean = median(outside) < 100 * MOST_OUTSIDE_SHARE
    small = private[0] <= MOST_PRIVATE_GIB
    start_s = [run.cold_start_s for run in starts[0]]
    quick = median(start_s) < MOST_START_S
    for name, own_figure, peer_figure, goal, met in (
        ("Our start alone, s", spread(start_s), "", f"under {MOST_START_S}", quick),
        ("Decode, % of read bandwidth", spread(shares), "", f"{LEAST_BANDWIDTH_SHARE:.0%}", fast),
        ("Python, sampling and HTTP, % of decode", spread(outside), "", f"under {MOST_OUTSIDE_SHARE:.0%}", lean),
        ("GiB besides mapped files", f"{private[0]:.2f}", f"{private[1]:.2f}", f"at most {MOST_PRIVATE_GIB}", small),
    ):
        print(f"| {name} | {own_figure} | {peer_figure} | | {goal}{verdict(met)} |")
        holds.append(met)
    print(
        f"| Major page faults, start included | {spread(ours.major_faults, 0)} | {spread(theirs.major_faults, 0)} | | |"
    )
    read, int8 = ([machine[name] for machine in ceilings] for name in ("read", "int8"))
    print(f"\nCeilings: {spread(read)} GB/s and {spread(int8, 0)} int8 GMAC/s, or", end=" ")
    print(f"{median(read) / gigabytes:.1f} tokens/s of decode and {median(int8) / gmac:.0f} of prefill.")
    return all(holds)


def smollm(materials: Materials, threads: int, rounds: int) -> bool:
    """Real weights, BF16 on both sides."""
    ours = leyden(find_model(SMOLLM_360M), threads, NO_CACHE_OR_DRAFTS)
    theirs = peer(
        materials, materials.converted(SMOLLM_360M, "bf16"), threads, f"{PEER_NO_CACHE} --ctx-size 4096 --parallel 1"
    )
    workload = Depth(depths=0, requests=1, prompt_tokens=PROMPT_TOKENS, output_tokens=REPLY_TOKENS, **COLD)
    study = measure(materials, f"SmolLM2-360M, BF16, {threads} threads", [ours, theirs], [workload], rounds)
    (cell,) = study.evidence.cells
    header(study.title)
    holds = compared("Prefill, tokens/s", *both(study, cell, PREFILL), 1.5)
    return compared("Decode, tokens/s", *both(study, cell, DECODE), 1.0) and holds


def same_gguf(materials: Materials, threads: int, size: str, rounds: int) -> bool:
    """Both sides read the very same file."""
    holds = []
    for title, gguf, least_prefill, least_decode in (
        (f"Lightning, {size}, Q4_0", materials.q4_0(size), 2.5, 1.3),
        ("Qwen3.6-27B, slice, Q4_K_M", materials.qwen_q4_k_m(), 2.5, 1.3),
        *((f"Qwen3.6-27B, slice, {form}", materials.qwen_in(form), 1.0, 1.0) for form in ("IQ4_XS", "Q3_K")),
    ):
        ours = leyden(gguf, threads, f"{NO_CACHE_OR_DRAFTS} --max-model-len 4096")
        theirs = peer(materials, gguf, threads, f"{PEER_NO_CACHE} --ctx-size 4096 --parallel 1 --ubatch-size 1024")
        workloads = [
            # Half of the Qwen slice's ids have no text, and a reply without any has no times.
            Depth(name="prefill", depths=0, requests=1, prompt_tokens=PROMPT_TOKENS, output_tokens=16, **COLD),
            Depth(name="decode", depths=0, requests=1, prompt_tokens=1, output_tokens=REPLY_TOKENS // 2, **COLD),
        ]
        study = measure(materials, f"{title}, {threads} threads", [ours, theirs], workloads, rounds)
        prefill, decode = study.evidence.cells
        header(study.title)
        holds.append(
            compared(f"Prefill of {PROMPT_TOKENS:,} tokens, tokens/s", *both(study, prefill, PREFILL), least_prefill)
        )
        holds.append(
            compared(f"Decode of {REPLY_TOKENS // 2} tokens, tokens/s", *both(study, decode, DECODE), least_decode)
        )
    return all(holds)
