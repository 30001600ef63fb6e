"""What DFlash and DSpark cost on `full`, with random weights of their real size: to draft, in a prompt, and unused."""

import random
import statistics
import time
from pathlib import Path

from benchmarks.drafts import MOST_LOSS, against_off, engine_of, random_requests, step_costs
from benchmarks.materials import Materials
from benchmarks.paired import random_ids
from benchmarks.random_drafter import KINDS
from benchmarks.tables import spread, target
from leyden.engine.engine import Engine
from leyden.engine.types import Request, Sampling

PUBLISHED_TOKENS_A_STEP = {
    "dflash": {3: 2.73, 7: 3.41},
    "dspark": {1: 1.83, 7: 3.69},
}  # NVIDIA's benchmarks assume these
MOST_DRAFTING, MOST_PROMPT_LOSS = 0.5, 0.04
_PROMPT_TOKENS = 1024


def _prompt_ratios(full: Path, drafter: Path, threads: int, rounds: int) -> list[float]:
    """With the MTP too, as in `auto`, against no drafter at all. The two take turns a slice at a time."""
    engines = [engine_of(full, threads, "off"), engine_of(full, threads, "auto", drafter)]
    ratios = []
    for round in range(rounds):
        request = Request(round, random_ids(random.Random(round), _PROMPT_TOKENS), Sampling(seed=0, max_tokens=1))
        seconds: dict[Engine, float] = dict.fromkeys(engines, 0.0)
        for engine in engines:
            engine.submit(request)
        while busy := [engine for engine in engines if engine.busy]:
            engine = min(busy, key=seconds.__getitem__)
            time.sleep(0.003)  # for the other's threads to fall asleep
            start = time.perf_counter()
            engine.step()
            seconds[engine] += time.perf_counter() - start
        ratios.append(seconds[engines[1]] / seconds[engines[0]])
    return ratios


def compare(materials: Materials, threads: int, rounds: int) -> bool:
    full, holds = materials.checkpoint("full"), []
    for kind in KINDS:
        print(f"\n{kind}")
        drafter = materials.drafter(kind)
        _, drafting = step_costs(full, threads, (1, 3, 7), PUBLISHED_TOKENS_A_STEP[kind], drafter)
        holds.append(target(f"making 7 drafts takes at most {MOST_DRAFTING} steps", drafting[7] <= MOST_DRAFTING))
        ratios = _prompt_ratios(full, drafter, threads, rounds)
        print(f"A prompt of {_PROMPT_TOKENS:,} tokens takes {spread(ratios, 3)} times as long.")
        holds.append(target(f"at most {MOST_PROMPT_LOSS:.0%} more", statistics.median(ratios) <= 1 + MOST_PROMPT_LOSS))
        print("\n| Task | Off, tokens/s | Auto against off | Drafts accepted | Target |\n|---|---|---|---|---|")
        holds.append(against_off("1 stream", full, threads, random_requests(1, 256), rounds, 1 - MOST_LOSS, drafter))
    return all(holds)
