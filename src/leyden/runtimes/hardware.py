"""What this machine is, and how its clocks stand. NVIDIA's GPUs are seen through NVML, and AMD's through Linux."""

import platform
import subprocess
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import pynvml
from pydantic import BaseModel

_DRM = Path("/sys/class/drm")
_RADEON_NAMES = Path("/usr/share/libdrm/amdgpu.ids")
_LEAST_CARD_BYTES = 6 << 30  # one with less is part of the CPU, or too small to help


class Gpu(BaseModel, frozen=True):
    name: str
    memory_bytes: int | None = None  # None where it shares the host's
    driver: str | None = None
    power_limit_w: float | None = None
    most_sm_mhz: int | None = None


class Hardware(BaseModel, frozen=True):
    system: str
    cpu: str
    cpus: int
    memory_bytes: int
    gpus: list[Gpu] = []

    def __str__(self) -> str:
        parts = [f"{self.cpu} ({self.cpus} CPUs)", f"{self.memory_bytes / 2**30:.0f} GiB"]
        return ", ".join([*parts, *(gpu.name for gpu in self.gpus), self.system])


def _nvml(function: Callable[..., Any], *arguments: object) -> Any:
    """None for what a card or a driver does not support."""
    try:
        return function(*arguments)
    except pynvml.NVMLError:
        return None


@cache
def gpu_handles() -> list[object]:
    _nvml(pynvml.nvmlInit)
    found = (_nvml(pynvml.nvmlDeviceGetHandleByIndex, n) for n in range(_nvml(pynvml.nvmlDeviceGetCount) or 0))
    return [handle for handle in found if handle is not None]


def _cpu_name() -> str:
    with suppress(OSError):
        if platform.system() == "Darwin":
            return subprocess.run(["sysctl", "-n", "machdep.cpu.brand_string"], capture_output=True, text=True).stdout
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2]
    return platform.machine()


def _gpu(handle: object) -> Gpu:
    memory = _nvml(pynvml.nvmlDeviceGetMemoryInfo, handle)
    milliwatts = _nvml(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle)
    return Gpu(
        name=_nvml(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
        memory_bytes=memory.total if memory else None,
        driver=_nvml(pynvml.nvmlSystemGetDriverVersion),
        power_limit_w=milliwatts and milliwatts / 1000,
        most_sm_mhz=_nvml(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_SM),
    )


def hardware() -> Hardware:
    return Hardware(
        system=f"{platform.system()} {platform.release()} {platform.machine()}",
        cpu=_cpu_name().strip(),
        cpus=psutil.cpu_count() or 1,
        memory_bytes=psutil.virtual_memory().total,
        gpus=list(map(_gpu, gpu_handles())),
    )


def _radeon_name(device: Path) -> str:
    """libdrm lists them by their ids, as in `744C,<tab>C8,<tab>AMD Radeon RX 7900 XTX`."""
    with suppress(OSError):
        ids = [(device / name).read_text().strip().removeprefix("0x").upper() for name in ("device", "revision")]
        for line in _RADEON_NAMES.read_text().splitlines():
            *listed, name = (field.strip() for field in line.split(",", 2))
            if listed == ids:
                return name
    return "AMD Radeon"


def radeons() -> list[Gpu]:
    """The largest first."""
    sizes = {}
    for path in _DRM.glob("renderD*/device/mem_info_vram_total"):  # which only amdgpu has
        with suppress(OSError, ValueError):
            sizes[path.parent] = int(path.read_text())
    cards = sorted((device for device in sizes if sizes[device] >= _LEAST_CARD_BYTES), key=lambda card: -sizes[card])
    return [Gpu(name=_radeon_name(card), memory_bytes=sizes[card]) for card in cards]


def free_gpu_bytes() -> list[int | None]:
    return [
        memory.free if (memory := _nvml(pynvml.nvmlDeviceGetMemoryInfo, handle)) else None for handle in gpu_handles()
    ]


def readings() -> dict[str, float]:
    """Clocks, temperatures and power, as far as the machine shows them."""
    values: dict[str, float | None] = {}
    with suppress(OSError, AttributeError, NotImplementedError, RuntimeError):  # each system lacks something
        values["cpu_mhz"] = round(clock.current) if (clock := psutil.cpu_freq()) else None
        sensors = psutil.sensors_temperatures()
        cores = [s.current for name in ("coretemp", "k10temp", "cpu_thermal") for s in sensors.get(name, ())]
        values["cpu_celsius"] = max(cores, default=None)
    for n, handle in enumerate(gpu_handles()):
        milliwatts = _nvml(pynvml.nvmlDeviceGetPowerUsage, handle)
        values |= {
            f"gpu{n}_sm_mhz": _nvml(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM),
            f"gpu{n}_memory_mhz": _nvml(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_MEM),
            f"gpu{n}_celsius": _nvml(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
            f"gpu{n}_watts": milliwatts and milliwatts / 1000,
        }
    return {name: value for name, value in values.items() if value}
