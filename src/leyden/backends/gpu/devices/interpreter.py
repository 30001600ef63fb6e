"""The GPU's kernels on a CPU, through Triton's interpreter, for tests. It is thousands of times slower than either."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from timeit import repeat, timeit
from typing import Any

import numpy as np
import triton
from numpy.typing import NDArray

from leyden.backends.gpu.devices.base import TARGETS, Buffer, Bytes, Launch, Pointer, Target
from leyden.backends.gpu.devices.interpreting import interpret
from leyden.backends.gpu.memory import ALIGNMENT

_WIDE_TILES = replace(TARGETS["sm_90"], wide=True)
_MEMORY_BYTES = 4 << 30
_POISONED_BYTES = 4 << 20  # of each allocation: filling all of a pool would commit it
_NAN_IN_ANY_FLOAT = 0xFF
_PROBED_SIDE = 512


class InterpreterDevice:
    model = "GPU interpreter"
    total_bytes = _MEMORY_BYTES

    def __init__(self, target: Target = _WIDE_TILES) -> None:
        """With a real GPU's target it runs that GPU's very tiles, more slowly."""
        self.target = target
        tiles = "wide" if target.wide else target.name
        self.arithmetic = f"interpreted {tiles} tiles, Triton {triton.__version__}, NumPy {np.__version__}"
        self.waited_seconds = 0.0

    def free_bytes(self) -> int:
        return _MEMORY_BYTES

    def allocate(self, size: int) -> Buffer:
        memory = np.empty(size + ALIGNMENT, np.uint8)
        memory[:_POISONED_BYTES] = _NAN_IN_ANY_FLOAT  # so that a result shows it if it rests on unwritten memory
        return Buffer(memory.ctypes.data + -memory.ctypes.data % ALIGNMENT, size, memory)

    def upload(self, target: Pointer, data: NDArray[Any]) -> None:
        np.copyto(_bytes_at(target, data.nbytes).view(data.dtype).reshape(data.shape), data)

    def download(self, source: Pointer, size: int) -> Callable[[], Bytes]:
        copy = _bytes_at(source, size).copy()
        return lambda: copy

    def copy(self, source: Pointer, target: Pointer, size: int) -> None:
        _bytes_at(target, size)[:] = _bytes_at(source, size)

    def launch(self, launch: Launch) -> None:
        began = time.perf_counter()
        interpret(launch)
        self.waited_seconds += time.perf_counter() - began

    def prepare(self, launch: Launch) -> None:
        return None

    def graph(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """As in a real graph, the arguments stay as they were recorded, and only memory changes."""

        def replay() -> None:
            for launch in launches:
                self.launch(launch)

        return replay

    def wait(self) -> None:
        return None

    def driver(self) -> str:
        return "none"

    def timed(self, launches: Sequence[Launch]) -> list[float]:
        return [timeit(partial(self.launch, launch), number=1) for launch in launches]

    def ceilings(self) -> dict[str, float]:
        """NumPy's, which has no bfloat16."""
        square = np.ones((_PROBED_SIDE, _PROBED_SIDE), np.float32)
        macs = _PROBED_SIDE**3 / min(repeat(lambda: square @ square, number=1))
        return {"read": square.nbytes / min(repeat(square.sum, number=1)), "bfloat16": macs, "float32": macs}


def _bytes_at(pointer: Pointer, size: int) -> Bytes:
    if not 0 <= pointer.offset <= pointer.buffer.size - size:
        raise IndexError(f"{size} bytes at {pointer.offset} are outside a buffer of {pointer.buffer.size}")
    memory: Bytes = pointer.buffer.allocation
    begin = pointer.data_ptr() - memory.ctypes.data
    return memory[begin : begin + size]
