"""Blocks of state. The device has a fixed number of frames, and the least recently used blocks spill to the host."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from leyden.backends.gpu.devices.base import ITEM_BYTES, Bytes, Device, Pointer
from leyden.backends.gpu.layout import blocks_of
from leyden.backends.gpu.memory import ALIGNMENT
from leyden.backends.gpu.stream import Rows
from leyden.backends.sampling import Ints
from leyden.errors import DeviceMemoryError

_NONE = -1
_SPILL_BYTES = 64 << 20  # about so much is moved to the host at a time, since each time the host waits for the device
_MOST_SPILLED_SHARE = 1 / 16


def _aligned(size: int) -> int:
    return blocks_of(size, ALIGNMENT) * ALIGNMENT


def frame_bytes(part_bytes: Sequence[int]) -> int:
    return sum(map(_aligned, part_bytes))


@dataclass(frozen=True)
class StatePart:
    store: "DeviceStore"
    index: int

    def frames(self, dtype: str = "float32") -> Rows:
        """This part of every frame, each as a row."""
        return self.store.part_of_frames(self.index, dtype)


class DeviceStore:
    """`read` and `write` may come from other threads.

    A block's frame, if it has one, is the truth, and is given last and taken first. So an interrupt at any line can
    spoil only a block that was being overwritten.
    """

    def __init__(self, device: Device, blocks: int, part_bytes: Sequence[int], frames: int) -> None:
        self._device = device
        self._part_bytes = list(part_bytes)
        self._offsets = [0, *accumulate(map(_aligned, part_bytes))]
        self._frame_bytes = self._offsets[-1]
        self.frames = frames
        self.spare_blocks = range(blocks, blocks + frames)  # numbers that the engine never uses
        self._pool = Pointer(device.allocate(max(1, frames * self._frame_bytes)), "uint8")
        self._lock = threading.RLock()
        self._clock = 0
        self.generation = 0  # rises whenever a block loses its frame
        self.clear()

    @property
    def part_count(self) -> int:
        return len(self._part_bytes)

    def part(self, index: int) -> StatePart:
        return StatePart(self, index)

    def part_of_frames(self, index: int, dtype: str) -> Rows:
        item = ITEM_BYTES[dtype]
        first = (self._pool + self._offsets[index]).cast(dtype)
        return Rows(first, self.frames, self._part_bytes[index] // item, self._frame_bytes // item)

    def frames_of(self, blocks: Ints) -> Ints:
        """Brings them all onto the device."""
        with self._lock:
            self._clock += 1
            frames = self._frame_of[blocks]
            absent = frames == _NONE
            self._last_used[frames[~absent]] = self._clock
            if not absent.any():
                return frames
            for block in np.unique(blocks[absent]).tolist():
                self._bring_in(block)
            return self._frame_of[blocks]

    def copy(self, source: int, target: int) -> None:
        with self._lock:
            self.discard(target)
            if self._frame_of[source] != _NONE:
                source_frame, target_frame = self.frames_of(np.array([source, target], np.int32)).tolist()
                self._device.copy(self._frame(source_frame), self._frame(target_frame), self._frame_bytes)
            elif source in self._spilled:
                self._spilled[target] = self._spilled[source]  # never written to, and so safe to share

    def exchange(self, first: Ints, second: Ints) -> None:
        """Their contents, by swapping their frames."""
        with self._lock:
            blocks = np.concatenate([first, second])
            frames = np.roll(self.frames_of(blocks), len(first))
            self.generation += 1
            self._frame_of[blocks] = _NONE
            self._block_in[frames] = blocks
            self._frame_of[blocks] = frames

    def discard(self, block: int) -> None:
        with self._lock:
            self._spilled.pop(block, None)
            if (frame := int(self._frame_of[block])) != _NONE:
                self._vacate(frame)

    def clear(self) -> None:
        with self._lock:
            self.generation += 1
            self._frame_of = np.full(self.spare_blocks.stop, _NONE, np.int32)
            self._block_in = np.zeros(self.frames, np.int32)  # means nothing unless `_frame_of` agrees
            self._last_used = np.zeros(self.frames, np.int64)
            self._free = list(reversed(range(self.frames)))
            self._spilled: dict[int, Bytes] = {}

    def read(self, block: int) -> memoryview:
        """Without the padding between parts."""
        if not self._part_bytes:  # the model has no state of this kind
            return memoryview(b"")
        with self._lock:
            frame = int(self._frame_of[block])
            spilled = self._spilled.get(block)
            arrival = None if frame == _NONE else self._device.download(self._frame(frame), self._frame_bytes)
        whole = arrival() if arrival else spilled
        if whole is None:  # never written
            return memoryview(bytes(sum(self._part_bytes)))
        return np.concatenate([whole[part] for part in self._part_slices()]).data

    def write(self, block: int, data: memoryview) -> None:
        """It goes to the device when a step first needs it."""
        if not self._part_bytes:
            return
        whole = np.zeros(self._frame_bytes, np.uint8)
        parts = np.split(np.frombuffer(data, np.uint8), list(accumulate(self._part_bytes[:-1])))
        for place, part in zip(self._part_slices(), parts, strict=True):
            whole[place] = part
        with self._lock:
            self.discard(block)
            self._spilled[block] = whole

    def _part_slices(self) -> list[slice]:
        return [slice(at, at + size) for at, size in zip(self._offsets[:-1], self._part_bytes, strict=True)]

    def _frame(self, frame: int) -> Pointer:
        return self._pool + frame * self._frame_bytes

    def _bring_in(self, block: int) -> None:
        if not self._free:
            self._spill()
        frame = self._free.pop()
        self._last_used[frame] = self._clock
        self._block_in[frame] = block
        if block in self._spilled:
            self._device.upload(self._frame(frame), self._spilled[block])
        self._frame_of[block] = frame
        self._spilled.pop(block, None)

    def _spill(self) -> None:
        """Frees the frames that have gone unused for longest."""
        idle = np.flatnonzero(self._last_used < self._clock)
        if not len(idle):
            raise DeviceMemoryError("one step needs more state than the GPU holds", "lower --max-num-seqs")
        wanted = min(_SPILL_BYTES // self._frame_bytes, int(self.frames * _MOST_SPILLED_SHARE))
        oldest = idle[np.argsort(self._last_used[idle], kind="stable")[: max(1, wanted)]].tolist()
        arrivals = [self._device.download(self._frame(frame), self._frame_bytes) for frame in oldest]
        for frame, arrival in zip(oldest, arrivals, strict=True):
            block = int(self._block_in[frame])
            if self._frame_of[block] == frame:
                self._spilled[block] = arrival()
                self._vacate(frame)
            else:  # an interrupt left it to no block
                self._free.append(frame)

    def _vacate(self, frame: int) -> None:
        self.generation += 1
        self._frame_of[self._block_in[frame]] = _NONE
        self._free.append(frame)
