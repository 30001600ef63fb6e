"""What the back end asks of a device. All work is done in the order in which it is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]
ITEM_BYTES = {
    "int8": 1, "uint8": 1, "bfloat16": 2, "float16": 2, "float32": 4, "int32": 4, "uint32": 4, "int64": 8,
}  # fmt: skip


@dataclass(eq=False)
class Buffer:
    """A range of a device's memory."""

    address: int
    size: int
    allocation: Any  # the device's own object, which keeps the memory from being freed


@dataclass(frozen=True, slots=True)
class Pointer:
    """Triton takes anything that has `data_ptr` and `dtype` for a pointer."""

    buffer: Buffer
    dtype: str
    offset: int = 0  # in bytes

    def data_ptr(self) -> int:
        return self.buffer.address + self.offset

    def __add__(self, items: int) -> "Pointer":
        return Pointer(self.buffer, self.dtype, self.offset + items * ITEM_BYTES[self.dtype])

    def cast(self, dtype: str) -> "Pointer":
        return Pointer(self.buffer, dtype, self.offset)


@dataclass(frozen=True)
class Launch:
    kernel: str  # "module.function", within `kernels`
    grid: tuple[int, ...]
    arguments: Sequence[Pointer | int | float]
    constants: Mapping[str, object]
    warps: int = 4
    stages: int = 3  # of a loop whose loads are pipelined
    reaches: Sequence[Buffer] = ()  # besides the arguments: what it finds through a table of addresses


@dataclass(frozen=True)
class Target:
    """A GPU architecture, as far as the choice of tiles depends on it."""

    name: str  # such as sm_90 or gfx1151
    shared_bytes: int  # for one program
    wide: bool = False  # the interpreter's time goes by the number of programs, so it is given few and large ones

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def run(self) -> int:
        """How many consecutive weights each thread hands to a tensor core; see `layout.Packing`."""
        if self.is_amd:
            return 16
        return 2 if self.name == "sm_90" else 4


# Shared memory is from the table of compute capabilities in NVIDIA's CUDA C++ Programming Guide, and RDNA's 64 KiB.
TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", 163 << 10),
        Target("sm_89", 99 << 10),
        Target("sm_90", 227 << 10),
        Target("sm_100", 227 << 10),
        Target("sm_120", 99 << 10),
        Target("gfx1151", 64 << 10),
    )
}


class Device(Protocol):
    """`download` may be called from any thread, and the rest from one at a time."""

    target: Target
    model: str  # its name, as its maker sells it
    arithmetic: str  # besides the kernels' source, all that decides their bits

    @property
    def waited_seconds(self) -> float: ...

    @property
    def total_bytes(self) -> int: ...

    def free_bytes(self) -> int: ...

    def allocate(self, size: int) -> Buffer: ...

    def upload(self, target: Pointer, data: NDArray[Any]) -> None:
        """The array is free to change once this returns."""

    def download(self, source: Pointer, size: int) -> Callable[[], Bytes]:
        """Begins a copy. The function waits for it, but not for work that was given later."""

    def copy(self, source: Pointer, target: Pointer, size: int) -> None: ...

    def launch(self, launch: Launch) -> None: ...

    def prepare(self, launch: Launch) -> None:
        """Compiles and loads what that launch would need."""

    def graph(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """A function that makes these launches again, at less cost."""

    def wait(self) -> None: ...


class RealDevice(Device, Protocol):
    """One that computes."""

    def driver(self) -> str: ...

    def timed(self, launches: Sequence[Launch]) -> list[float]:
        """Makes them, and gives the seconds that each took."""

    def ceilings(self) -> dict[str, float]:
        """Measured: bytes a second as "read", and multiply-adds a second as "bfloat16" and "float32"."""
