"""Prefill and decode after a long context, on `slice`. Both servers stay up, so each reads the context once."""

from contextlib import AsyncExitStack

from benchmarks.arms import leyden, new_store, peer, study_of
from benchmarks.materials import Materials
from benchmarks.speed import COLD, PROMPT_TOKENS, REPLY_TOKENS, both
from benchmarks.tables import compared, header
from benchmarks.tiers import HAS_AVX512
from leyden.cli.terminal import run
from leyden.lab.analysis.measures import DECODE, PREFILL
from leyden.lab.arms import Arm
from leyden.lab.report.study import Study
from leyden.lab.workloads import Depth

DEPTH, ROUNDS = 32768, 3
PREFILL_TARGET, DECODE_TARGET = 3 if HAS_AVX512 else 2.5, 1.4


async def _study(materials: Materials, threads: int) -> Study:
    store, flags = new_store(materials), "--ctx-size 40960 --parallel 1 --ubatch-size 1024"
    contenders = [
        leyden(materials.checkpoint("slice"), threads, "--speculate off"),
        peer(materials, materials.q4_0("slice"), threads, flags),
    ]
    async with AsyncExitStack() as stack:
        arms = []
        for contender in contenders:
            server = await stack.enter_async_context(contender.start(store.logs / f"{contender.name}.log"))
            await contender.ready(server)
            arms.append(Arm(name=contender.name, url=server.url))
        workload = Depth(depths=DEPTH, requests=1, prompt_tokens=PROMPT_TOKENS, output_tokens=REPLY_TOKENS, **COLD)
        return await study_of(store, f"slice at depth {DEPTH:,}, {threads} threads", arms, [workload], ROUNDS)


def compare(materials: Materials, threads: int) -> bool:
    study = run(_study(materials, threads))
    (cell,) = study.evidence.cells
    header(study.title)
    holds = compared("Prefill, tokens/s", *both(study, cell, PREFILL), PREFILL_TARGET)
    return compared("Decode, tokens/s", *both(study, cell, DECODE), DECODE_TARGET) and holds
