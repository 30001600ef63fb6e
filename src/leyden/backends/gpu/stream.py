"""Where ops get their memory and put their launches: straight onto the device, or into a recording."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from leyden.backends.gpu.devices.base import ITEM_BYTES, Buffer, Device, Launch, Pointer
from leyden.backends.gpu.layout import STEP, blocks_of
from leyden.backends.gpu.memory import Heap, unleased

Addresses: TypeAlias = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Rows:
    """A matrix in device memory. Its stride is a multiple of STEP, so every row is aligned as the first one is."""

    pointer: Pointer
    count: int
    width: int
    stride: int

    @property
    def arguments(self) -> tuple[Pointer, int]:
        return self.pointer, self.stride

    @property
    def span_bytes(self) -> int:
        """From its first value to its last."""
        values = (self.count - 1) * self.stride + self.width if self.count else 0
        return values * ITEM_BYTES[self.pointer.dtype]

    def columns(self, first: int, width: int) -> "Rows":
        return Rows(self.pointer + first, self.count, width, self.stride)

    def rows(self, first: int, count: int) -> "Rows":
        return Rows(self.pointer + first * self.stride, count, self.width, self.stride)

    def addresses(self, rows: ArrayLike | None = None) -> Addresses:
        indices = np.arange(self.count) if rows is None else np.asarray(rows, np.int64)
        return self.pointer.data_ptr() + indices * self.stride * ITEM_BYTES[self.pointer.dtype]


@dataclass
class Recording:
    heap: Heap
    launches: list[Launch] = field(default_factory=list)


class Stream:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.target = device.target
        self.heap = Heap(device)
        self._recording: Recording | None = None

    def allocate(self, count: int, dtype: str) -> Pointer:
        heap = self._recording.heap if self._recording else self.heap
        return Pointer(heap.allocate(count * ITEM_BYTES[dtype]), dtype)

    def rows(self, count: int, width: int, dtype: str = "float32") -> Rows:
        stride = blocks_of(width, STEP) * STEP
        return Rows(self.allocate(count * stride, dtype), count, width, stride)

    def put(self, array: NDArray[Any]) -> Pointer:
        assert self._recording is None, "a graph would not repeat the upload"
        pointer = self.allocate(array.size, array.dtype.name)
        if array.size:
            self.device.upload(pointer, array)
        return pointer

    def launch(
        self, kernel: str, grid: tuple[int, ...], *arguments: Pointer | int | float,
        warps: int = 4, stages: int = 3, reaches: Sequence[Buffer] = (), **constants: object,
    ) -> None:  # fmt: skip
        if 0 in grid:
            return
        launch = Launch(kernel, grid, arguments, constants, warps, stages, reaches)
        if self._recording:
            self._recording.launches.append(unleased(launch))
        else:
            self.device.launch(launch)

    @contextmanager
    def recording(self, heap: Heap) -> Iterator[list[Launch]]:
        """Nothing is launched. Outputs come from that heap."""
        self._recording = Recording(heap)
        try:
            yield self._recording.launches
        finally:
            self.stop_recording()

    def stop_recording(self) -> None:
        self._recording = None
