"""Compare Leyden with llama.cpp on this machine. Exits with 1 if a target is missed."""

import argparse
import sys
from pathlib import Path

from benchmarks import (
    accuracy,
    block_drafters,
    client,
    context,
    depth,
    drafts,
    fit,
    gguf_files,
    overhead,
    replay,
    schema,
    speed,
    stalls,
    threads,
    workflow,
)
from benchmarks.materials import Materials
from benchmarks.tiers import TIER
from leyden.backends.machine import default_threads

BENCHMARKS = {
    "speed": lambda *common: speed.lightning(*common, arguments.size, arguments.rounds),
    "same-gguf": lambda *common: speed.same_gguf(*common, arguments.size, arguments.rounds),
    "smollm": lambda *common: speed.smollm(*common, arguments.rounds),
    "drafts": lambda *common: drafts.compare(*common, arguments.rounds),
    "block-drafters": lambda *common: block_drafters.compare(*common, arguments.rounds),
    "gguf": gguf_files.compare,
    "load": client.load,
    "aiperf": client.aiperf,
    **{
        module.__name__.partition(".")[2]: module.compare
        for module in (depth, accuracy, replay, overhead, schema, context, fit, stalls, threads, workflow)
    },
}

parser = argparse.ArgumentParser("benchmarks/run", description=__doc__)
parser.add_argument("what", nargs="?", default="speed", choices=BENCHMARKS)
parser.add_argument("--size", default="full", choices=["full", "slice"], help="for speed and same-gguf (default: full)")
parser.add_argument("--rounds", type=int, default=3, choices=range(1, 21), metavar="N", help="turns of each server")
parser.add_argument("--threads", type=int, default=default_threads())
parser.add_argument("--folder", type=Path, default=Path.home() / ".cache/leyden-bench", help="for up to 80 GB of files")
arguments = parser.parse_args()

materials = Materials(arguments.folder.resolve())
lines = Path("/proc/cpuinfo").read_text().splitlines()
cpu = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), "unknown CPU")
print(f"{cpu}; Leyden's tier is {TIER}")
sys.exit(0 if BENCHMARKS[arguments.what](materials, arguments.threads) else 1)
