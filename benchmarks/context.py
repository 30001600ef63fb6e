"""Memory through a very long prompt on `tiny`: beyond its pages of keys and values, it should not grow."""

import random

import psutil

from benchmarks.materials import Materials
from benchmarks.paired import random_ids
from benchmarks.tables import target
from leyden.backends.base import PAGE_TOKENS
from leyden.engine.engine import Engine
from leyden.engine.types import EngineOptions, Request, Sampling

TOKENS, EVERY, MOST_GROWTH_MIB = 131072, 16384, 16


def compare(materials: Materials, threads: int) -> bool:
    engine = Engine(materials.checkpoint("tiny"), EngineOptions(threads=threads, cache_bytes=0))
    engine.submit(Request(0, random_ids(random.Random(0), TOKENS), Sampling(max_tokens=2, ignore_eos=True)))
    print(f"\nThe context holds {engine.info.max_model_len:,} tokens.")
    print("\n| Tokens read | Keys and values, MiB | Other private memory, MiB |\n|---|---|---|")
    others = []
    while (done := engine.load().computed_tokens) < TOKENS:
        engine.step()
        if (now := engine.load().computed_tokens) // EVERY > done // EVERY:
            pages, used = now // PAGE_TOKENS * engine.memory.pages.block_bytes, psutil.Process().memory_info()
            others.append((used.rss - used.shared - pages) >> 20)
            print(f"| {now:,} | {pages >> 20} | {others[-1]} |", flush=True)
    growth = max(others) - others[0]
    return target(f"the other memory grows by at most {MOST_GROWTH_MIB} MiB", growth <= MOST_GROWTH_MIB)
