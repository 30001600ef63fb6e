"""What is checked before anything is downloaded or started."""

import os
import re
import socket

import psutil

from leyden.errors import LeydenError
from leyden.hub.download import nearest, require_disk
from leyden.hub.receipts import cache_folder
from leyden.runtimes import docker
from leyden.runtimes.fit import Fit, fit, gib
from leyden.runtimes.hardware import free_gpu_bytes, hardware
from leyden.runtimes.plans import Choice

_IMAGE_BYTES = {"vllm": 30 << 30, "sglang": 40 << 30}  # room to ask for, not their sizes
_SMALL_IMAGE_BYTES = 8 << 30
_LEAST_HOST_BYTES = 4 << 30


def require_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else "there is no such address"
        raise LeydenError(f"Cannot listen on {host} port {port}: {reason}. --port chooses another.") from None


def _version(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))


def _check_gpus(choice: Choice, gpus: list[str], needed: int) -> None:
    least = choice.recipe.least_driver or choice.recipe.runtime_spec.least_driver
    driver = next((gpu.driver for gpu in hardware().gpus), None)
    if choice.image and least and driver and _version(driver) < _version(least):
        raise LeydenError(f"{choice.recipe.name} needs NVIDIA's driver {least} or later, and this is {driver}.")
    if choice.image and not docker.has_nvidia():
        raise LeydenError("Docker cannot reach the GPU: install the NVIDIA Container Toolkit.")
    for number, free in enumerate(free_gpu_bytes()):
        if str(number) in gpus and free is not None and free < needed:
            shortage = f"GPU {number} has {gib(free)} free, and {gib(needed)} are needed"
            raise LeydenError(f"{shortage}. CUDA_VISIBLE_DEVICES chooses others.")


def _least_free_bytes(choice: Choice, least: Fit) -> int:
    """On each GPU. A runtime that is given a share of the memory refuses to start unless all of that is free."""
    spec = choice.recipe.runtime_spec
    if spec.needs_its_share_free:
        return int(spec.share_in(choice.flags) * choice.device.memory_bytes)
    return least.total_bytes // choice.demand.devices


def _check_disks(choice: Choice) -> None:
    missing = sum(model.missing_bytes() for model in (choice.model, choice.draft) if model)
    require_disk(cache_folder(), missing, choice.model.name)
    if not choice.image or docker.has_image(choice.image):
        return
    storage = docker.storage()
    image_bytes = _IMAGE_BYTES.get(choice.recipe.runtime, _SMALL_IMAGE_BYTES)
    if nearest(storage).stat().st_dev == nearest(cache_folder()).stat().st_dev:
        require_disk(storage, image_bytes + missing, "The model with its image")
    else:
        require_disk(storage, image_bytes, "The image")


def preflight(choice: Choice, gpus: list[str], force: bool) -> list[str]:
    """Gives warnings. `force` waives what concerns memory."""
    least = fit(choice.config, choice.sizes, choice.device, choice.least_demand)
    if choice.device.vendor == "nvidia":
        _check_gpus(choice, gpus, 0 if force else _least_free_bytes(choice, least))
    for device in choice.recipe.devices if choice.image else ():
        if not os.path.exists(device):  # noqa: PTH110
            raise LeydenError(f"{choice.recipe.name} needs {device}; is the GPU's driver loaded?")
    _check_disks(choice)
    available = psutil.virtual_memory().available
    if choice.device.unified:
        needed = (least.private_bytes or 0) * choice.demand.copies or least.total_bytes  # Leyden's weights can be paged
    else:
        needed = max(_LEAST_HOST_BYTES, least.host_weights_bytes)
    if available < needed and not force:
        raise LeydenError(f"{gib(needed)} of RAM are needed, and {gib(available)} are available. --force tries anyway.")
    wanted = least.total_bytes + least.host_weights_bytes
    if available < wanted:
        return [f"Only {gib(available)} of RAM are available for {gib(wanted)}, so it may be slow, or be killed."]
    return []
