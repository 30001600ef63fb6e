"""Device memory for the outputs of ops. It can be handed out again at once, since all work is done in order."""

from dataclasses import replace

from leyden.backends.arena import Arena
from leyden.backends.gpu.devices.base import Buffer, Device, Launch, Pointer
from leyden.backends.gpu.layout import blocks_of

ALIGNMENT = 256


class Heap:
    """A region that was allocated once. What does not fit in it is asked of the device."""

    def __init__(self, device: Device, region: Buffer | None = None) -> None:
        self._device = device
        self._region = region or Buffer(0, 0, None)
        self._arena = Arena(self._region.size)

    @property
    def high_water(self) -> int:
        return self._arena.high_water

    def allocate(self, size: int) -> Buffer:
        region = self._region
        size = max(size, 1)
        aligned_size = blocks_of(size, ALIGNMENT) * ALIGNMENT
        leased = self._arena.lease(aligned_size, lambda at: Buffer(region.address + at, size, region.allocation))
        return leased or self._device.allocate(size)


def unleased(launch: Launch) -> Launch:
    """The same launch, which can be kept without keeping its part of a heap from later launches."""
    arguments = [
        replace(value, buffer=replace(value.buffer)) if isinstance(value, Pointer) else value
        for value in launch.arguments
    ]
    return replace(launch, arguments=arguments, reaches=[replace(buffer) for buffer in launch.reaches])
