"""Which back end an engine gets. `auto` takes a GPU only if the model fits on it and it has passed the self-test."""

import os

from leyden.backends.base import Backend
from leyden.backends.cpu.backend import CpuBackend
from leyden.backends.gpu import presence
from leyden.backends.gpu.backend import GpuBackend
from leyden.backends.gpu.devices.base import RealDevice
from leyden.backends.gpu.devices.null import NullDevice
from leyden.backends.gpu.dry_run import null_backend
from leyden.backends.reference import ReferenceBackend
from leyden.engine.capacity import gpu_memory_for, more_share, usable_bytes
from leyden.engine.checkpoints import Checkpoints
from leyden.engine.types import EngineOptions
from leyden.errors import DeviceError, DeviceMemoryError
from leyden.models.gpu_memory import LEAST_AUTO_CONTEXT
from leyden.selftest import verdicts

_FIRST_GPU = "cuda:0"


def kernels_asked_for(options: EngineOptions) -> str | None:
    return options.kernels or os.environ.get("LEYDEN_KERNELS")


def choose_device(checkpoints: Checkpoints, options: EngineOptions) -> RealDevice | str | None:
    """For the CPU it is None, or if `auto` came to that, the reason."""
    if options.device == "cpu":
        return None
    if options.device == "auto":
        kernels = kernels_asked_for(options)
        return f"LEYDEN_KERNELS is {kernels}" if kernels else _gpu_for_auto(checkpoints, options)
    device = presence.open_device(options.device)
    _require_room(device, checkpoints, options, options.max_model_len or 1)
    return device


def choose_backend(checkpoints: Checkpoints, options: EngineOptions, threads: int) -> tuple[Backend, str | None]:
    """With the reason, if `auto` came to the CPU."""
    chosen = choose_device(checkpoints, options)
    if not (chosen is None or isinstance(chosen, str)):
        return GpuBackend(chosen, options.narrow_kv), None
    kernels = kernels_asked_for(options)
    if kernels == "reference":
        return ReferenceBackend(), chosen
    return CpuBackend(threads, kernels, options.narrow_kv), chosen


def _gpu_for_auto(checkpoints: Checkpoints, options: EngineOptions) -> RealDevice | str:
    """The GPU, or why not."""
    if reason := presence.why_no_gpu():
        return reason
    try:
        device = presence.open_device(_FIRST_GPU)
        context = options.max_model_len or min(checkpoints.config.max_context, LEAST_AUTO_CONTEXT)
        _require_room(device, checkpoints, options, context)
    except DeviceError as error:
        return error.cause
    return verdicts.objection(device, _FIRST_GPU) or device


def _require_room(device: RealDevice, checkpoints: Checkpoints, options: EngineOptions, context: int) -> None:
    """Before any weight is read. It also refuses the formats and shapes that the GPU's kernels lack."""
    ops = null_backend(narrow_kv=options.narrow_kv)
    model, predictor, block_drafter = checkpoints.build(ops)
    model.embed([0])
    assert isinstance(ops.device, NullDevice)
    needed = ops.device.allocated_bytes + gpu_memory_for(checkpoints, options, predictor is not None).least_bytes(
        context
    )
    free = usable_bytes(device, options)
    if needed > free:
        without_drafts = "pass --speculate off, " if predictor or block_drafter else ""
        raise DeviceMemoryError(
            f"the model needs {needed >> 20:,} MiB on the {device.model}, which has {free >> 20:,} free",
            f"lower --max-model-len, {without_drafts}{more_share(options)}or pass --device cpu",
        )
