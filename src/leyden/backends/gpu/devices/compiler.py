"""Compiles a launch for a GPU that need not be here, and reads what the compiler made of it."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from leyden.backends.gpu.devices import jit
from leyden.backends.gpu.devices.base import Launch, Target

_WARP = 32
_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([^;]+);", re.MULTILINE)
_MATRIX_INSTRUCTION = re.compile(r"\b(?:(?:UTC)?[HQI]G?MMA|v_wmma_\w+|v_mfma_\w+)")


@dataclass(frozen=True)
class Binary:
    registers: int
    spilled_bytes: int  # for each thread
    shared_bytes: int
    matrix_instructions: list[str]
    # The consecutive inputs that each thread hands to the instruction. The two together fix the order of a sum.
    input_runs: list[int]
    # In the loop of a product, for each thread: they must keep up with memory.
    instructions_a_weight: float | None = None


class _AbsentGpu:
    """As much of a driver as Triton asks for when it only compiles."""

    def __init__(self, target: Target) -> None:
        architecture = target.name if target.is_amd else int(target.name.removeprefix("sm_"))
        self._target = GPUTarget("hip" if target.is_amd else "cuda", architecture, _WARP)

    def get_current_target(self) -> Any:
        return self._target

    def get_current_device(self) -> str:
        return str(self._target)  # Triton keeps its binaries by device

    def get_current_stream(self, device: str) -> int:
        return 0


def compile_for(target: Target, launch: Launch) -> Binary:
    """It takes over Triton's driver, so the process can no longer use a real GPU."""
    triton.runtime.driver.set_active(_AbsentGpu(target))
    compiled = jit.run(launch, compile_only=True)
    runs = sorted({int(run) for run in re.findall(r"kWidth = (\d+)", compiled.asm["ttgir"])})
    if target.is_amd:
        listing = compiled.asm["amdgcn"]
        registers = _number(r"\.vgpr_count:\s+(\d+)", listing)
        spilled_bytes = _number(r"\.private_segment_fixed_size:\s+(\d+)", listing)
        return Binary(registers, spilled_bytes, compiled.metadata.shared, _matrix_instructions(listing), runs)

    usage = _dump(compiled.asm["cubin"], "-res-usage")
    listing = _dump(compiled.asm["cubin"], "-sass") if "mma" in compiled.asm["ptx"] else ""
    tokens = launch.constants.get("TOKENS")
    return Binary(
        registers=_number(r"REG:(\d+)", usage),
        spilled_bytes=_number(r"STACK:(\d+)", usage),
        shared_bytes=compiled.metadata.shared,
        matrix_instructions=_matrix_instructions(listing),
        input_runs=runs,
        instructions_a_weight=_instructions_a_weight(listing, tokens) if isinstance(tokens, int) else None,
    )


def _dump(cubin: bytes, what: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, what, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _number(pattern: str, text: str) -> int:
    (found,) = re.findall(pattern, text)
    return int(found)


def _matrix_instructions(listing: str) -> list[str]:
    return sorted(set(_MATRIX_INSTRUCTION.findall(listing)))


def _products_a_warp(instruction: str) -> int:
    """Multiply-adds. The four warps of a group share an HGMMA's 64 rows."""
    if group := re.match(r"HGMMA\.64x(\d+)x16", instruction):
        return 16 * int(group[1]) * 16
    return 16 * 8 * 16 if instruction.startswith("HMMA.16816") else 0


def _instructions_a_weight(listing: str, tokens: int) -> float | None:
    """In the innermost loop that multiplies. None where the listing does not show how much an instruction does."""
    instructions = [(int(address, 16), text) for address, text in _INSTRUCTION.findall(listing)]
    loops = []
    for end, text in instructions:
        if (branch := re.match(r"BRA.*0x([0-9a-f]+)", text)) and (begin := int(branch[1], 16)) < end:
            body = [own for address, own in instructions if begin <= address <= end]
            if products := sum(map(_products_a_warp, body)):
                loops.append((len(body), products))
    if not loops:
        return None
    length, products = min(loops)
    return _WARP * length / (products / tokens)
