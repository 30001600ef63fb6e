"""What a model would run on: this machine, or a GPU by its name or its memory."""

import re
import tomllib
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files

from leyden.errors import LeydenError
from leyden.runtimes.hardware import hardware, radeons

_GIB = 1 << 30
_SIZE = re.compile(r"(.*?)[\W_]*\b(\d{1,4}(?:\.\d{1,3})?) ?g(?:i?b)?")
_FILLER = re.compile(r"[\W_]|nvidia|geforce|rtx|dgx|amd|radeon|rx|apple|\bai\b")
_VENDORS = {"radeon": "amd", "amd": "amd", "apple": "apple", "mac": "apple", "nvidia": "nvidia", "": "nvidia"}


@dataclass(frozen=True)
class Device:
    id: str
    name: str
    memory_bytes: int  # that it may use
    bandwidth: float | None  # bytes a second: the maker's figure, or for a CPU a measured one
    vendor: str = "nvidia"
    unified: bool = False  # it shares the host's memory
    count: int | None = None  # None for one that was only named

    @property
    def tags(self) -> set[str]:
        """That a recipe's `hardware` may hold."""
        return {self.id.removesuffix("-40gb"), self.vendor}


# By a pattern of the name that the driver, or for Strix Halo the CPU, gives.
_WITH_RECIPES_OF_THEIR_OWN = {
    r"\bH100\b": Device("h100", "H100 SXM 80 GB", 80 * _GIB, 3.35e12),
    r"\bH200\b": Device("h200", "H200 141 GB", 140 * _GIB, 4.8e12),
    r"\bG?B200\b": Device("b200", "B200 180 GB", 179 * _GIB, 7.7e12),
    r"\bA100\b.*80": Device("a100", "A100 SXM 80 GB", 80 * _GIB, 2.039e12),
    r"\bA100\b": Device("a100-40gb", "A100 40 GB", 40 * _GIB, 1.555e12),
    r"\bGB10\b": Device("dgx-spark", "DGX Spark 128 GB", 120 * _GIB, 273e9, unified=True),
    r"RYZEN AI MAX": Device("strix-halo", "Strix Halo 128 GB", 120 * _GIB, 256e9, "amd", unified=True),
}


def _sized(device: Device, memory_bytes: int) -> Device:
    """Of a Mac's memory, Metal may by default use only a part."""
    if device.vendor == "apple":
        memory_bytes = memory_bytes * 3 // 4 if memory_bytes > 32 * _GIB else memory_bytes * 2 // 3
    return replace(device, memory_bytes=memory_bytes)


@cache
def known() -> dict[str, Device]:
    """By a pattern of the name, as above."""
    found = dict(_WITH_RECIPES_OF_THEIR_OWN)
    for vendor, cards in tomllib.loads((files(__package__) / "cards.toml").read_text()).items():
        for name, card in cards.items():
            id, unified = name.lower().replace(" ", "-"), vendor == "apple"
            device = Device(id, f"{name} {card['gb']} GB", 0, card["gb_per_s"] * 1e9, vendor, unified)
            found[rf"\b{name}\b(?! (Ti|Super|XTX?|GRE|Pro|Max|Ultra|Laptop)\b)"] = _sized(device, card["gb"] * _GIB)
    return found


def _by_name(name: str) -> Device | None:
    bare = _FILLER.sub("", name)
    return next((device for device in known().values() if _FILLER.sub("", device.id) == bare), None)


def _any_of(vendor: str, name: str) -> Device:
    return Device(vendor, name, 0, None, vendor, unified=vendor == "apple")


def named(name: str) -> Device:
    """Such as rtx-4060-ti, rtx-4060-ti-16gb, 16GB or radeon-16gb."""
    text = name.strip().lower().replace("_", "-")
    if device := _by_name(text):
        return device
    if (sized := _SIZE.fullmatch(text)) and float(sized[2]) > 0:
        model, gigabytes = sized.groups()
        memory_bytes = int(float(gigabytes) * _GIB)
        if device := _by_name(model):
            return _sized(replace(device, name=re.sub(r"\d+ GB$", f"{gigabytes} GB", device.name)), memory_bytes)
        if vendor := _VENDORS.get(model):
            kind = {"nvidia": "an NVIDIA GPU", "amd": "a Radeon", "apple": "a Mac"}[vendor]
            return _sized(_any_of(vendor, f"{kind} of {gigabytes} GB"), memory_bytes)
    raise LeydenError(
        f"The GPU {name} is not known; there are {', '.join(device.id for device in known().values())}. "
        "Any other goes by its memory: 16GB for NVIDIA's, radeon-16gb or mac-64gb."
    )


def cpu(memory_bytes: int, bandwidth: float | None = None) -> Device:
    return Device("cpu", hardware().cpu, memory_bytes, bandwidth, "cpu", unified=True, count=1)


def _recognised(name: str, vendor: str) -> Device | None:
    for pattern, device in known().items():
        if device.vendor == vendor and re.search(pattern, name, re.IGNORECASE):
            slower = re.search("PCIe|NVL|Server", name, re.IGNORECASE)  # than the model whose figure is known
            return replace(device, name=name, bandwidth=None if slower else device.bandwidth)
    return None


def local_gpu() -> Device | None:
    machine = hardware()
    vendor, gpus = ("nvidia", machine.gpus) if machine.gpus else ("amd", radeons())
    if not machine.gpus:
        if machine.cpu.startswith("Apple M"):
            chip = _recognised(machine.cpu, "apple") or _any_of("apple", machine.cpu)
            return _sized(replace(chip, count=1), machine.memory_bytes)
        if (apu := _recognised(machine.cpu, "amd")) and apu.unified:
            return replace(apu, memory_bytes=machine.memory_bytes, count=1)
    if not gpus:
        return None
    first = gpus[0]
    return replace(
        _recognised(first.name, vendor) or _any_of(vendor, first.name),
        memory_bytes=first.memory_bytes or machine.memory_bytes,
        count=sum(gpu.name == first.name for gpu in gpus),
    )
