"""A device that only takes notes: for sizing a model, counting its launches and listing the kernels to compile."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leyden.backends.gpu.devices.base import Buffer, Bytes, Launch, Pointer, Target
from leyden.backends.gpu.memory import ALIGNMENT, unleased

BOUNDLESS = 1 << 48


class NullDevice:
    model = arithmetic = "no device"
    waited_seconds = 0.0
    total_bytes = BOUNDLESS

    def __init__(self, target: Target) -> None:
        self.target = target
        self.launches: list[Launch] = []
        self.allocated_bytes = 0

    def free_bytes(self) -> int:
        return BOUNDLESS

    def allocate(self, size: int) -> Buffer:
        self.allocated_bytes += size
        return Buffer(ALIGNMENT, size, None)

    def upload(self, target: Pointer, data: NDArray[Any]) -> None:
        return None

    def download(self, source: Pointer, size: int) -> Callable[[], Bytes]:
        return lambda: np.zeros(size, np.uint8)

    def copy(self, source: Pointer, target: Pointer, size: int) -> None:
        return None

    def launch(self, launch: Launch) -> None:
        self.launches.append(unleased(launch))

    def prepare(self, launch: Launch) -> None:
        return None

    def graph(self, launches: Sequence[Launch]) -> Callable[[], None]:
        return lambda: self.launches.extend(launches)

    def wait(self) -> None:
        return None
