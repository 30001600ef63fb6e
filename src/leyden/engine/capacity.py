"""How much an engine can take on: its context, its sequences, its steps and its memory for state."""

from dataclasses import dataclass

from leyden.backends import machine
from leyden.backends.cpu.dry_run import CpuDryRun
from leyden.backends.gpu.backend import GpuBackend
from leyden.backends.gpu.devices.base import Device
from leyden.engine.checkpoints import Checkpoints
from leyden.engine.types import EngineOptions
from leyden.errors import DeviceMemoryError, LeydenError
from leyden.models import gpu_memory, memory
from leyden.models.base import StateLayout
from leyden.models.config import ModelConfig
from leyden.models.footprint import Footprint

CPU_STREAMS = 16
_GPU_HOST_BYTES = 2 << 30  # an allowance for the processes, with torch and Triton in one of them


@dataclass(frozen=True)
class Capacity:
    context: int
    streams: int
    step_tokens: int
    state_bytes: int  # for running sequences and the cache together
    cache_bytes: int
    weights_fit: bool = False  # in host memory, and are read from there
    # The blocks that a device holds at a time. None where all lie in host memory.
    page_frames: int | None = None
    slot_frames: int | None = None


def check_context(config: ModelConfig, length: int | None) -> None:
    longest = config.max_context
    if length is not None and not 2 <= length <= longest:
        raise LeydenError(f"max_model_len must be from 2 to this model's {longest:,} tokens, not {length:,}.")


def on_the_host(
    checkpoints: Checkpoints, layout: StateLayout, options: EngineOptions, with_predictor: bool
) -> Capacity:
    """The reference back end, which is there for checks, borrows the CPU's workspace."""
    step_tokens = options.step_tokens or min(memory.CPU_STEP_TOKENS, options.most_step_tokens or memory.CPU_STEP_TOKENS)
    config, drafter = checkpoints.config, checkpoints.drafter_config
    dry_run = CpuDryRun(options.narrow_kv)
    footprint = Footprint.of(config, checkpoints.sizes, dry_run, with_predictor=with_predictor, drafter=drafter)
    available = machine.memory_limit() - footprint.workspace_bytes(step_tokens) - footprint.grammar_bytes
    left = memory.state_bytes(available, checkpoints.used_bytes)
    budget, cache_bytes = memory.with_cache(left, options.cache_bytes, available)
    budget = options.state_bytes or budget

    context = options.max_model_len or min(config.max_context, memory.longest_sequence(layout, budget))
    needed = memory.sequence_bytes(layout, context)
    if needed > max(budget, available):
        raise LeydenError(f"A context of {context:,} tokens needs {needed >> 20:,} MiB, more than this machine has.")
    return Capacity(
        context=context,
        streams=options.max_num_seqs or CPU_STREAMS,
        step_tokens=step_tokens,
        state_bytes=max(budget, needed),
        cache_bytes=cache_bytes,
        weights_fit=checkpoints.used_bytes <= available,
    )


def gpu_memory_for(checkpoints: Checkpoints, options: EngineOptions, with_predictor: bool) -> gpu_memory.GpuMemory:
    streams = options.max_num_seqs or gpu_memory.DEFAULT_STREAMS
    return gpu_memory.GpuMemory(
        checkpoints.config, streams, narrow_kv=options.narrow_kv, with_predictor=with_predictor,
        drafter=checkpoints.drafter_config,
    )  # fmt: skip


def more_share(options: EngineOptions) -> str:
    """For a list of remedies."""
    return "" if options.gpu_share is None else "raise --gpu-memory-utilization, "


def usable_bytes(device: Device, options: EngineOptions, free_before_loading: int | None = None) -> int:
    """What is free, within the share of the device that this engine may take, less what it has taken."""
    free = device.free_bytes()
    if options.gpu_share is None:
        return free
    taken = 0 if free_before_loading is None else max(0, free_before_loading - free)
    return max(0, min(free, int(options.gpu_share * device.total_bytes) - taken))


def on_a_gpu(
    checkpoints: Checkpoints, ops: GpuBackend, options: EngineOptions, with_predictor: bool,
    free_before_loading: int | None,
) -> Capacity:  # fmt: skip
    """With the weights already there. Takes the workspace. The cache is bounded by the host, to which it spills."""
    sizing = gpu_memory_for(checkpoints, options, with_predictor)
    free = usable_bytes(ops.device, options, free_before_loading)
    pools = sizing.pools(free, options.max_model_len, options.step_tokens)
    if pools and options.most_step_tokens and pools.step_tokens > options.most_step_tokens:
        pools = sizing.pools(free, options.max_model_len, options.most_step_tokens)
    if pools is None:
        needed = sizing.least_bytes(options.max_model_len or 1)
        raise DeviceMemoryError(
            f"the weights leave {free >> 20:,} MiB on the {ops.device.model}, and one sequence needs {needed >> 20:,}",
            f"lower --max-model-len, {more_share(options)}or pass --device cpu",
        )
    ops.reserve(pools.heap_bytes, pools.graph_bytes, pools.graph_rows)

    layout = sizing.footprint.layout
    host_bytes = max(0, machine.memory_limit() - _GPU_HOST_BYTES)
    _, cache_bytes = memory.with_cache(host_bytes, options.cache_bytes, host_bytes)
    running_bytes = pools.page_frames * layout.page_bytes + pools.streams * layout.slot_bytes
    budget = options.state_bytes or running_bytes + cache_bytes
    context = options.max_model_len or min(pools.context, memory.longest_sequence(layout, budget))
    return Capacity(
        context=context,
        streams=pools.streams,
        step_tokens=pools.step_tokens,
        state_bytes=max(budget, memory.sequence_bytes(layout, context)),
        cache_bytes=cache_bytes,
        page_frames=pools.page_frames,
        slot_frames=pools.slot_frames,
    )
