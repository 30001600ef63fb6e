"""What only the compiler shows: whether kernels fit a GPU, and whether all tiles of a product sum alike."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context

from leyden.backends.gpu.devices.base import Launch, Pointer, Target
from leyden.backends.gpu.devices.compiler import Binary, compile_for
from leyden.backends.gpu.layout import Packing
from leyden.selftest.results import root_cause

MOST_LAUNCHES_A_TOKEN = 300
# More, and an H100 would wait for the unpacking of weights instead of for its memory.
MOST_INSTRUCTIONS_A_WEIGHT = {"NVFP4": 7, "FP8": 5}
_BUDGETED_TARGET = "sm_90"
_MOST_PROCESSES = 8


@dataclass(frozen=True)
class CompiledKernel:
    kernel: str
    variant: str
    binary: Binary | None
    problems: list[str]


def _variant_name(launch: Launch) -> str:
    words = []
    for name, value in launch.constants.items():
        if isinstance(value, Packing):
            words.append(value.format)
        elif value is True:
            words.append(name.lower())
        elif value:
            words.append(f"{name.lower()}={value}")
    return " ".join(words)


def _compile(target: Target, launch: Launch) -> CompiledKernel:
    try:
        binary = compile_for(target, launch)
    except Exception as error:
        problem = f"it does not compile: {root_cause(error)}"
        return CompiledKernel(launch.kernel, _variant_name(launch), None, [problem])
    problems = []
    if binary.shared_bytes > target.shared_bytes:
        problems.append(f"it needs {binary.shared_bytes:,} bytes of shared memory, of {target.shared_bytes:,}")
    if binary.spilled_bytes and not target.is_amd:
        problems.append(f"it spills {binary.spilled_bytes} bytes")
    packing = launch.constants.get("PACKING")
    budgeted = target.name == _BUDGETED_TARGET and launch.constants.get("OUTPUTS") and binary.matrix_instructions
    if budgeted and isinstance(packing, Packing):
        most = MOST_INSTRUCTIONS_A_WEIGHT.get(packing.format)
        if most and not (binary.instructions_a_weight or most + 1) <= most:
            problems.append(
                f"its loop has {binary.instructions_a_weight} instructions a weight, and {most} are allowed"
            )
    return CompiledKernel(launch.kernel, _variant_name(launch), binary, problems)


def compile_all(target: Target, launches: Sequence[Launch]) -> Iterator[CompiledKernel]:
    """In order, and in other processes, since compiling takes over Triton's driver."""
    with ProcessPoolExecutor(min(_MOST_PROCESSES, os.cpu_count() or 1), get_context("spawn")) as pool:
        yield from pool.map(partial(_compile, target), launches)


def disagreements(launches: Sequence[Launch], kernels: Sequence[CompiledKernel]) -> list[str]:
    """Products of one format must use one instruction, fed in one order, whatever their tile."""
    orders = defaultdict[str, set[str]](set)
    for launch, kernel in zip(launches, kernels, strict=True):
        packing, x = launch.constants.get("PACKING"), launch.arguments[0]
        if kernel.binary and "TOKENS" in launch.constants and "OUTPUTS" in launch.constants:
            assert isinstance(packing, Packing)
            assert isinstance(x, Pointer)
            order = f"{kernel.binary.matrix_instructions or 'FMA'} in runs of {kernel.binary.input_runs}"
            orders[f"{packing.format} by {x.dtype}"].add(order)
    return [f"{product} has {' and '.join(sorted(found))}" for product, found in orders.items() if len(found) > 1]
