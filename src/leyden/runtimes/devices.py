"""What a model would run on: this machine, or a GPU by name."""

import re
from dataclasses import dataclass, replace

from leyden.errors import LeydenError
from leyden.runtimes.hardware import hardware

_GIB = 1 << 30


@dataclass(frozen=True)
class Device:
    id: str
    name: str
    memory_bytes: int
    bandwidth: float | None  # bytes a second: the maker's figure, or for a CPU a measured one
    vendor: str = "nvidia"
    unified: bool = False  # it shares the host's memory
    count: int | None = None  # None for one that was only named

    @property
    def tags(self) -> set[str]:
        """That a recipe's `hardware` may hold."""
        return {self.id.removesuffix("-40gb"), self.vendor}


# By a pattern of the name that the driver, or for Strix Halo the CPU, gives.
_KNOWN = {
    r"\bH100\b": Device("h100", "H100 SXM 80 GB", 80 * _GIB, 3.35e12),
    r"\bH200\b": Device("h200", "H200 141 GB", 140 * _GIB, 4.8e12),
    r"\bG?B200\b": Device("b200", "B200 180 GB", 179 * _GIB, 7.7e12),
    r"\bA100\b.*80": Device("a100", "A100 SXM 80 GB", 80 * _GIB, 2.039e12),
    r"\bA100\b": Device("a100-40gb", "A100 40 GB", 40 * _GIB, 1.555e12),
    r"RTX 5090(?! Laptop)": Device("rtx-5090", "RTX 5090", 32 * _GIB, 1.792e12),
    r"RTX 4090(?! Laptop)": Device("rtx-4090", "RTX 4090", 24 * _GIB, 1.008e12),
    r"\bGB10\b": Device("dgx-spark", "DGX Spark 128 GB", 120 * _GIB, 273e9, unified=True),
    r"RYZEN AI MAX": Device("strix-halo", "Strix Halo 128 GB", 120 * _GIB, 256e9, "amd", unified=True),
}
NAMES = [device.id for device in _KNOWN.values()]


def named(name: str) -> Device:
    def bare(text: str) -> str:
        return re.sub(r"[\W_]|nvidia|geforce|rtx|dgx", "", text.lower())

    if found := next((device for device in _KNOWN.values() if bare(device.id) == bare(name)), None):
        return found
    raise LeydenError(f"The GPU {name} is not known; there are {', '.join(NAMES)}.")


def cpu(memory_bytes: int, bandwidth: float | None = None) -> Device:
    return Device("cpu", hardware().cpu, memory_bytes, bandwidth, "cpu", unified=True, count=1)


def local_gpu() -> Device | None:
    machine = hardware()
    name = machine.gpus[0].name if machine.gpus else machine.cpu
    known = next((device for pattern, device in _KNOWN.items() if re.search(pattern, name, re.IGNORECASE)), None)
    if not (known or machine.gpus):
        return None
    device = known or Device("nvidia", name, 0, None)
    other_model = re.search("PCIe|NVL", name, re.IGNORECASE)  # slower than the figure above
    return replace(
        device,
        name=name,
        memory_bytes=(machine.gpus[0].memory_bytes if machine.gpus else None) or machine.memory_bytes,
        bandwidth=None if other_model else device.bandwidth,
        count=max(1, sum(gpu.name == name for gpu in machine.gpus)),
    )
