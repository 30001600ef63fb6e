"""Which device a user means, and whether it can be had. Only `open_device` imports Triton or torch."""

import re
from importlib.util import find_spec
from pathlib import Path

from leyden.backends.gpu.devices.base import RealDevice
from leyden.errors import DeviceError, LeydenError

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA's, WSL's and AMD's
_INSTALL = "install Leyden's extra `gpu`"


def check_name(device: str) -> None:
    if not re.fullmatch(r"auto|cpu|interpreter|cuda(:[0-9]{1,3})?", device):
        raise LeydenError(f"device must be auto, cpu, cuda, cuda:N or interpreter, not {device!r}.")


def gpu_driver_found() -> bool:
    return any(Path(file).exists() for file in _DRIVER_FILES)


def gpu_extra_installed() -> bool:
    return all(find_spec(module) for module in ("torch", "triton"))


def require_triton() -> None:
    if not find_spec("triton"):
        raise DeviceError("this needs Triton", _INSTALL)


def require(device: str) -> None:
    """What can be told at once, and so before any download."""
    check_name(device)
    if device == "interpreter":
        require_triton()
    elif device.startswith("cuda") and not gpu_driver_found():
        raise DeviceError("no GPU was found", "install its driver, or pass --device cpu")
    elif device.startswith("cuda") and not gpu_extra_installed():
        raise DeviceError("a GPU needs torch and Triton", f"{_INSTALL}, or pass --device cpu")


def why_no_gpu() -> str | None:
    """For `auto`. None if a GPU is worth trying."""
    if not gpu_driver_found():
        return "no GPU was found"
    return None if gpu_extra_installed() else f"to use the GPU, {_INSTALL}"


def open_device(device: str) -> RealDevice:
    """cuda, cuda:N or interpreter."""
    require(device)
    try:
        if device == "interpreter":
            from leyden.backends.gpu.devices.interpreter import InterpreterDevice

            return InterpreterDevice()
        from leyden.backends.gpu.devices.cuda import CudaDevice
    except (ImportError, OSError) as error:  # as from a torch whose own libraries are missing
        cause = f"the GPU's libraries cannot be loaded ({error})"
        raise DeviceError(cause, f"{_INSTALL}, or pass --device cpu") from None
    return CudaDevice(int(device.partition(":")[2] or 0))
