"""The energy that this machine's GPUs and CPUs use, by their own counters: NVML's, and RAPL's. Nothing is estimated."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pynvml

from leyden.runtimes.hardware import gpu_handles

_POWERCAP = Path("/sys/class/powercap")
_SAMPLE_SECONDS = 10  # a RAPL counter starts again after some minutes


@dataclass
class _Counter:
    read: Callable[[], float]  # joules
    wraps_at: float | None = None
    last: float | None = None
    used: float = 0

    def sample(self) -> None:
        now = self.read()
        step = 0 if self.last is None else now - self.last
        if step < 0 and not self.wraps_at:
            raise ValueError("the driver has been loaded again")
        self.used += step % self.wraps_at if self.wraps_at else step
        self.last = now


def _microjoules(path: Path) -> float:
    return int(path.read_text()) / 1e6


def _millijoules(handle: object) -> float:
    return float(pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)) / 1e3


def _cpu_counters() -> list[_Counter]:
    """Each package and its memory. The other zones are parts of a package, or hold it. AMD's have Intel's names."""
    with suppress(OSError, ValueError):
        zones = [z for z in _POWERCAP.glob("intel-rapl:*") if (z / "name").read_text().startswith(("package", "dram"))]
        return [
            _Counter(partial(_microjoules, z / "energy_uj"), _microjoules(z / "max_energy_range_uj")) for z in zones
        ]
    return []


@asynccontextmanager
async def metering(wanted: bool = True) -> AsyncIterator[dict[str, float]]:
    """Once the block has ended, it holds the joules of `gpu` and of `cpu`: each only if all its counters worked."""
    if not wanted:
        yield {}
        return
    counters = {"gpu": [_Counter(partial(_millijoules, handle)) for handle in gpu_handles()], "cpu": _cpu_counters()}

    def sample() -> None:
        for device, its_own in counters.items():
            try:
                for counter in its_own:
                    counter.sample()
            except (OSError, ValueError, pynvml.NVMLError):  # by default only root may read RAPL
                counters[device] = []

    async def keep_sampling() -> None:
        while any(counters.values()):
            await asyncio.sleep(_SAMPLE_SECONDS)
            sample()

    joules: dict[str, float] = {}
    sample()
    sampling = asyncio.create_task(keep_sampling())
    try:
        yield joules
    finally:
        sampling.cancel()
    sample()
    for device, its_own in counters.items():
        if its_own and all(counter.used for counter in its_own):  # a virtual machine's stand still
            joules[device] = round(sum(counter.used for counter in its_own), 3)
