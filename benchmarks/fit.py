"""`leyden fit` against the private memory that the server really takes on `full`."""

from benchmarks.arms import leyden, new_store
from benchmarks.materials import Materials
from benchmarks.speed import COLD
from leyden.checkpoint.locate import Reference
from leyden.cli.lab_options import run
from leyden.lab.runs import Runner
from leyden.lab.workloads import Sweep
from leyden.ops.machine import memory_limit
from leyden.runtimes.devices import cpu
from leyden.runtimes.fit import Demand, fit

CASES = ((1, 64), (1, 1280), (16, 128))  # streams, and the context that each fills
REPLY_TOKENS, MOST_GAP = 24, 0.05


def compare(materials: Materials, threads: int) -> bool:
    checkpoint, store, gaps = materials.checkpoint("full"), new_store(materials), []
    print("\n| Streams | Context | Computed, MiB | Measured, MiB | Gap |\n|---|---|---|---|---|")
    for streams, context in CASES:
        computed = fit(*Reference.of(checkpoint).described, cpu(memory_limit()), Demand("leyden", context, streams))
        arm = leyden(checkpoint, threads, f"--no-prefix-cache --max-model-len {context} --max-num-seqs {streams}")
        lengths = {"prompt_tokens": context - REPLY_TOKENS, "output_tokens": REPLY_TOKENS}
        record = run(Runner(arm, store, [Sweep(concurrency=streams, waves=1, **lengths, **COLD)]).run())
        assert record.outcome == "ok", record.cause
        gaps.append(computed.private_bytes / record.peak_private_bytes - 1)
        sizes = f"{computed.private_bytes >> 20:,} | {record.peak_private_bytes >> 20:,}"
        print(f"| {streams} | {context:,} | {sizes} | {gaps[-1]:+.1%} |", flush=True)
    return max(map(abs, gaps)) <= MOST_GAP
