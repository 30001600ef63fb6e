"""A device with a clock on every kernel. Timing slows a step, so a step's own speed is measured with the clock off."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from leyden.backends.gpu.devices.base import Buffer, Bytes, Launch, Pointer, RealDevice
from leyden.backends.gpu.devices.jit import kernel_named
from leyden.backends.gpu.layout import BAND, STEP, blocks_of
from leyden.backends.gpu.memory import unleased
from leyden.backends.work import Work


class MeteredDevice:
    def __init__(self, device: RealDevice) -> None:
        self._device = device
        self.target = device.target
        self.model = device.model
        self.arithmetic = device.arithmetic
        self._works: defaultdict[str, Work] | None = None
        self._pending: list[Launch] = []  # held back, so that the device can be given them all at once

    @property
    def waited_seconds(self) -> float:
        return self._device.waited_seconds

    def start_clock(self) -> None:
        self._works = defaultdict(Work)

    def stop_clock(self) -> dict[str, Work]:
        self._flush()
        works, self._works = self._works, None
        return dict(works or {})

    def launch(self, launch: Launch) -> None:
        if self._works is None:
            self._device.launch(launch)
        else:
            self._pending.append(unleased(launch))

    def graph(self, launches: Sequence[Launch]) -> Callable[[], None]:
        replay = self._device.graph(launches)
        return lambda: replay() if self._works is None else self._pending.extend(launches)

    def _flush(self) -> None:
        launches, self._pending = self._pending, []
        if launches and self._works is not None:
            for launch, seconds in zip(launches, self._device.timed(launches), strict=True):
                name, work = _described(launch)
                self._works[name] += Work(seconds) + work

    @property
    def total_bytes(self) -> int:
        return self._device.total_bytes

    def free_bytes(self) -> int:
        return self._device.free_bytes()

    def allocate(self, size: int) -> Buffer:
        return self._device.allocate(size)

    def prepare(self, launch: Launch) -> None:
        self._device.prepare(launch)

    def upload(self, target: Pointer, data: NDArray[Any]) -> None:
        self._flush()
        self._device.upload(target, data)

    def download(self, source: Pointer, size: int) -> Callable[[], Bytes]:
        self._flush()
        return self._device.download(source, size)

    def copy(self, source: Pointer, target: Pointer, size: int) -> None:
        self._flush()
        self._device.copy(source, target, size)

    def wait(self) -> None:
        self._flush()
        self._device.wait()


def _described(launch: Launch) -> tuple[str, Work]:
    """A graph's padding counts as rows. Attention has no figures, since a launch does not show its context."""
    name = launch.kernel.partition(".")[2]
    given: dict[str, Any] = dict(zip(kernel_named(launch.kernel).arg_names, launch.arguments, strict=False))
    given |= launch.constants
    if name in ("linear", "project"):
        packing, rows, inputs, outputs = given["PACKING"], given["rows"], given["inputs"], given["bands"] * BAND
        matrix_bytes = 4 * given["bands"] * packing.band_words(blocks_of(inputs, STEP))
        matrices_read, products_a_row = _experts_used(given) if name == "project" else (1.0, 1)
        arithmetic = "float32" if given["x"].dtype == "float32" else "bfloat16"
        work = Work(0, matrices_read * matrix_bytes, rows * products_a_row * outputs * inputs, arithmetic)
        return f"{'moe' if name == 'project' else name} {packing.format} {outputs}x{inputs}", work
    if name in ("scan", "delta"):
        heads, _, segments = launch.grid
        floats = heads * given["HEAD_DIM"] * given["STATE_SIZE" if name == "scan" else "KEY_DIM"]
        rows = given["y"].buffer.size // (4 * given["y_stride"])
        return name, Work(0, 8 * floats * segments, (3 if name == "scan" else 4) * floats * rows)
    return name, Work()


def _experts_used(given: dict[str, Any]) -> tuple[float, int]:
    """How many matrices are read if rows choose at random, and how many each row is multiplied by."""
    experts, shared, picks = given["EXPERTS"], given["SHARED"], given["PICKS"]
    passed_over = (1 - (picks - shared) / experts) ** given["rows"]
    projections = 1 if given["GATE_PACKING"] is None else 2
    return projections * (experts * (1 - passed_over) + shared), projections * picks
