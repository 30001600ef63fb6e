"""Compare Leyden with llama.cpp on this machine. Exits with 1 if a target is missed."""

import argparse
import sys
from pathlib import Path

from benchmarks import accuracy, overhead, replay, speed
from benchmarks.materials import Materials
from leyden.ops import _kernels
from leyden.ops.machine import default_threads

parser = argparse.ArgumentParser("benchmarks/run", description=__doc__)
parser.add_argument("what", nargs="?", default="speed", choices=["speed", "accuracy", "replay", "overhead"])
parser.add_argument("--size", default="full", choices=["full", "slice"], help="for speed (default: full)")
parser.add_argument("--rounds", type=int, default=2, choices=range(1, 21), metavar="N", help="turns of each server")
parser.add_argument("--threads", type=int, default=default_threads())
parser.add_argument("--folder", type=Path, default=Path.home() / ".cache/leyden-bench", help="for up to 65 GB of files")
arguments = parser.parse_args()

materials = Materials(arguments.folder.resolve())
lines = Path("/proc/cpuinfo").read_text().splitlines()
cpu = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), "unknown CPU")
print(f"{cpu}; Leyden's fastest tier here is {_kernels.tiers()[0]}")
if arguments.what == "speed":
    passed = speed.compare(materials, arguments.size, arguments.threads, arguments.rounds)
else:
    benchmark = {"accuracy": accuracy, "replay": replay, "overhead": overhead}[arguments.what]
    passed = benchmark.compare(materials, arguments.threads)
sys.exit(0 if passed else 1)
