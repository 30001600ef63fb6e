"""The memory that a model is given where several share a machine.

It depends on the model and the machine alone, and not on what else is loaded, so a model's context is always the same.
"""

from dataclasses import dataclass, replace

from leyden.checkpoint.config import Config
from leyden.checkpoint.sizes import Sizes
from leyden.errors import LeydenError
from leyden.models import architecture
from leyden.runtimes.devices import Device
from leyden.runtimes.fit import LEAST_CONTEXT, Demand, Fit, fit, shortage

_STREAMS = 16
_CONTEXTS = 2  # of keys and values: one that is running, and one that is cached
_MOST_KV_SHARE = 1 / 4  # of the memory, or one small model's long context would crowd out all others
_LEAST_USEFUL_CONTEXT = 8192  # for which streams are given up
_GPU_MARGIN = 1.1  # the GPU's sums have never been held against a real one
_GPU_ENGINE_HOST_BYTES = 2 << 30  # torch and Triton


@dataclass(frozen=True)
class Allotment:
    context: int
    streams: int
    vocab_size: int
    cache_bytes: int
    host_bytes: int  # all that it may take there, its weights included
    state_bytes: int | None = None  # on a CPU: for running sequences and the cache together
    gpu_share: float = 0


def _state_bytes(found: Fit) -> int:
    return (found.kv_bytes or 0) + (found.recurrent_bytes or 0) + (found.drafter_bytes or 0)


def _with_most_tokens(config: Config, sizes: Sizes, device: Device, demand: Demand, longest: int) -> Fit:
    """The streams pool their keys and values. Its `context` is each one's part of that pool."""
    streams = demand.concurrency

    def at(part: int) -> Fit:
        return fit(config, sizes, device, replace(demand, context=part))

    most = min(longest, -(-_CONTEXTS * longest // streams))
    largest = min(most, at(1).largest_context or 0)
    if demand.context is None:
        a_part_of = at(LEAST_CONTEXT if longest >= LEAST_CONTEXT else longest)
        bytes_a_token = (a_part_of.kv_bytes or 1) / (a_part_of.context or 1)
        largest = min(largest, int(_MOST_KV_SHARE * device.memory_bytes / bytes_a_token))
    return at(max(1, largest))


def allot(
    name: str, config: Config, sizes: Sizes, device: Device, demand: Demand, streams: int | None, cache: int | None
) -> Allotment:
    """The user's `demand.context`, `streams` and `cache` hold where they are given, as far as the model allows."""
    model = architecture(config)
    longest = min(demand.context or model.max_context, model.max_context)
    wanted = longest if demand.context else min(longest, _LEAST_USEFUL_CONTEXT)
    on_cpu = device.vendor == "cpu"
    room = replace(device, memory_bytes=device.memory_bytes - ((cache or 0) if on_cpu else 0))
    for count in [streams] if streams else [_STREAMS, 4, 1]:
        found = _with_most_tokens(config, sizes, room, replace(demand, concurrency=count), longest)
        context = min(longest, count * (found.context or 0))
        if found.fits and context >= wanted:
            break
    least = longest if demand.context else min(longest, LEAST_CONTEXT)
    if not found.fits or context < least:
        needed = fit(config, sizes, room, replace(demand, context=-(-least // count), concurrency=count))
        raise LeydenError(shortage(name, needed, room, demand))

    state = _state_bytes(found)
    cache_bytes = state // 2 if cache is None else cache
    if on_cpu:
        extra = cache or 0
        return Allotment(context, count, model.vocab_size, cache_bytes, found.total_bytes + extra, state + extra)
    share = min(1, _GPU_MARGIN * found.total_bytes / device.memory_bytes)
    return Allotment(context, count, model.vocab_size, cache_bytes, _GPU_ENGINE_HOST_BYTES + cache_bytes, None, share)
