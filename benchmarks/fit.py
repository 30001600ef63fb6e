"""`leyden fit` against the private memory that the server really takes on `full`."""

import random

from benchmarks.arms import leyden, new_store, write_trace
from benchmarks.materials import Materials
from benchmarks.paired import random_ids
from benchmarks.tables import target
from leyden.backends.base import SMALL_STEP_TOKENS
from leyden.backends.machine import memory_limit
from leyden.cli.terminal import run
from leyden.hub.locate import Reference
from leyden.lab.runs import run_arm
from leyden.lab.workloads import Trace
from leyden.runtimes.devices import cpu
from leyden.runtimes.fit import Demand, fit

CASES = ((1, 64), (4, 128), (1, 1280), (16, 96))  # streams, and the context that each fills
REPLY_TOKENS, MOST_GAP = 24, 0.05


def compare(materials: Materials, threads: int) -> bool:
    checkpoint, store, gaps = materials.checkpoint("full"), new_store(materials), []
    rng = random.Random(0)
    print("\n| Streams | Context | Computed, MiB | Measured, MiB | Gap |\n|---|---|---|---|---|")
    for streams, context in CASES:
        computed = fit(*Reference.of(checkpoint).described, cpu(memory_limit()), Demand("leyden", context, streams))
        flags = f"--no-prefix-cache --max-model-len {context} --max-num-seqs {streams}"
        # The sum allows for the fullest step of replies that keeps all its outputs. Drafts fill one up.
        if drafts := SMALL_STEP_TOKENS // streams - 1:
            flags += f" --speculate {drafts}"
        arm = leyden(checkpoint, threads, flags)
        arm = arm.model_copy(update={"locked": False})  # nothing is timed
        prompts = [random_ids(rng, context - REPLY_TOKENS) for _ in range(streams)]
        # The prompts arrive during a short one, so that the next step has them all.
        short = {"timestamp": 0, "payload": {"prompt": random_ids(rng, SMALL_STEP_TOKENS)}, "output_length": 1}
        line = {"timestamp": 50, "payload": {"prompt": prompts}, "output_length": REPLY_TOKENS}
        record = run(
            run_arm(arm, store, [Trace(file=write_trace(materials.folder / "fit.jsonl", [short, line]), warmup=0)])
        )
        assert record.outcome == "ok", record.cause
        gaps.append(computed.private_bytes / record.peak_private_bytes - 1)
        sizes = f"{computed.private_bytes >> 20:,} | {record.peak_private_bytes >> 20:,}"
        print(f"| {streams} | {context:,} | {sizes} | {gaps[-1]:+.1%} |", flush=True)
    return target(f"every gap is within {MOST_GAP:.0%}", max(map(abs, gaps)) <= MOST_GAP)
