"""Whether a model fits, from its config and its files' sizes. What cannot be computed is named, never guessed."""

from bisect import bisect_left
from dataclasses import dataclass, field, replace
from typing import Protocol

from leyden.backends.cpu.dry_run import CpuDryRun
from leyden.checkpoint.config import Config
from leyden.checkpoint.sizes import Sizes
from leyden.errors import CheckpointError, LeydenError
from leyden.models import architecture_for_sizing, gpu_memory, memory
from leyden.models.config import ModelConfig
from leyden.models.drafters.block_config import BlockDrafterConfig
from leyden.models.footprint import Footprint, StateShape
from leyden.runtimes.devices import Device

LEAST_CONTEXT = 64
_WEIGHT_BYTES_PER_TILING_BYTE = 256  # on a GPU each output has a scale, and matrices are padded to whole tiles


def gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"


@dataclass(frozen=True)
class Demand:
    runtime: str = "leyden"
    context: int | None = None  # by default the largest that fits
    concurrency: int = 1
    narrow_kv: bool = False
    narrow_state: bool = False
    mtp: bool = True  # if the files have one
    draft_bytes: int | None = 0  # of a separate drafter's weights; None if unknown
    drafter: Config | None = None  # its config, if Leyden's engine is to run it
    devices: int = 1  # that share the model
    copies: int = 1  # of the server, on one device
    reserve_bytes: int = 0  # of each device, which the sums must leave free
    cpu_blocks: int = 0  # the experts of so many blocks, from the first on, stay in the host's memory


@dataclass(frozen=True)
class Fit:
    """Sizes are bytes, for one copy of the server. None is unknown."""

    runtime: str
    device: str
    memory_bytes: int
    context: int | None
    concurrency: int
    weights_bytes: int  # every tensor in the files
    unused_weights_bytes: int  # an MTP that does not draft
    kv_bytes: int | None
    recurrent_bytes: int | None
    drafter_bytes: int | None  # its state, and its weights if they are in files of their own
    workspace_bytes: int | None  # the processes themselves, and a step's working memory
    private_bytes: int | None  # for Leyden, all but the weights, which stay in their files
    grammar_bytes: int  # more, for parsing its tokenizers as it starts, and then for grammars
    total_bytes: int  # of the parts that are known, for all copies, and without what stays on the host
    reserve_bytes: int  # must be free besides
    host_weights_bytes: int  # experts that run on the CPU beside a GPU
    fits: bool
    largest_context: int | None = None
    decode_ceiling_tps: float | None = None  # for one stream with an empty context
    unknown: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Needs:
    """Bytes for one copy of the server, besides weights. None is unknown."""

    kv: int | None = None
    recurrent: int | None = None
    draft_state: int = 0
    workspace: int | None = None
    grammar: int = 0


class _Sizer(Protocol):
    max_context: int

    def needs(self, context: int) -> _Needs: ...


class _LeydenSizer:
    """By the footprint that the engine itself budgets with."""

    def __init__(self, config: ModelConfig, sizes: Sizes, demand: Demand) -> None:
        self.max_context = config.max_context
        self._streams = demand.concurrency
        dry_run = CpuDryRun(demand.narrow_kv)
        mapped = replace(sizes, weights=sizes.weights + (demand.draft_bytes or 0))
        self._footprint = Footprint.of(
            config, mapped, dry_run, with_predictor=_uses_mtp(sizes, demand), drafter=_block_drafter(config, demand)
        )

    def needs(self, context: int) -> _Needs:
        footprint, streams = self._footprint, self._streams
        main = footprint.layout_without_drafters
        draft_state = memory.sequence_bytes(footprint.layout, context) - memory.sequence_bytes(main, context)
        return _Needs(
            kv=streams * memory.kv_bytes(main, context),
            recurrent=streams * main.slot_bytes,
            draft_state=streams * draft_state,
            workspace=footprint.workspace_bytes(step_tokens=min(streams * context, memory.CPU_STEP_TOKENS)),
            grammar=footprint.grammar_bytes,
        )


class _LeydenGpuSizer:
    """By the engine's own sharing out of a GPU, with the largest step that leaves room for the state."""

    def __init__(self, config: ModelConfig, sizes: Sizes, device: Device, demand: Demand) -> None:
        self.max_context = config.max_context
        self._streams = demand.concurrency
        with_predictor = _uses_mtp(sizes, demand)
        self._memory = gpu_memory.GpuMemory(
            config, demand.concurrency, narrow_kv=demand.narrow_kv, with_predictor=with_predictor,
            drafter=_block_drafter(config, demand),
        )  # fmt: skip
        weights = sizes.weights - (0 if with_predictor else sizes.drafter) + (demand.draft_bytes or 0)
        self._overhead = gpu_memory.DRIVER_BYTES + weights // _WEIGHT_BYTES_PER_TILING_BYTE
        self._free = device.memory_bytes - weights - self._overhead

    def needs(self, context: int) -> _Needs:
        footprint, streams = self._memory.footprint, self._streams
        state = self._memory.state_bytes(streams * gpu_memory.pages_for(context), streams)
        main = footprint.layout_without_drafters
        kv = streams * memory.kv_bytes(main, context)
        recurrent = (streams + 1) * main.slot_bytes
        draft_state = streams * memory.kv_bytes(footprint.layout, context) - kv
        draft_state += (streams + 1) * (footprint.layout.slot_bytes - main.slot_bytes)
        padding = state - kv - recurrent - draft_state
        step_tokens = self._memory.step_tokens(self._free, state)
        return _Needs(kv, recurrent, draft_state, self._memory.workspace_bytes(step_tokens) + self._overhead + padding)


class _OtherRuntimeSizer:
    """By the values of state, in the types that other runtimes keep them in."""

    def __init__(self, config: ModelConfig, sizes: Sizes, demand: Demand) -> None:
        self.max_context = config.max_context
        self._shape = StateShape.of(config)
        self._demand = demand
        self._mtp_layers = 1 if _uses_mtp(sizes, demand) else 0

    def needs(self, context: int) -> _Needs:
        shape, demand = self._shape, self._demand
        kv_value_bytes = 1 if demand.narrow_kv else 2
        state_value_bytes = 2 if demand.narrow_state else 4
        kv_copies = max(1, demand.devices // max(1, shape.kv_heads))  # with more devices than heads, each keeps one
        layer_kv = demand.concurrency * context * shape.kv_values * kv_value_bytes * kv_copies
        return _Needs(
            kv=shape.kv_layers * layer_kv,
            recurrent=demand.concurrency * (2 * shape.conv_values + state_value_bytes * shape.state_values),
            draft_state=self._mtp_layers * layer_kv,
        )


def _uses_mtp(sizes: Sizes, demand: Demand) -> bool:
    return demand.mtp and sizes.drafter > 0


def _block_drafter(config: ModelConfig, demand: Demand) -> BlockDrafterConfig | None:
    return BlockDrafterConfig.parse(demand.drafter, config) if demand.drafter else None


def _sizer(config: Config | None, sizes: Sizes, device: Device, demand: Demand) -> _Sizer | None:
    if config is None:
        return None
    try:
        parsed = architecture_for_sizing(config)
        if demand.runtime != "leyden":
            return _OtherRuntimeSizer(parsed, sizes, demand)
        if device.vendor == "cpu":
            return _LeydenSizer(parsed, sizes, demand)
        return _LeydenGpuSizer(parsed, sizes, device, demand)
    except CheckpointError:  # another runtime may know it
        return None


def _unknowns(needs: _Needs, demand: Demand) -> list[str]:
    unknown = []
    if needs.kv is None:
        unknown.append("the state of sequences, since there is no config of a known architecture")
    if demand.draft_bytes is None:
        unknown.append("the drafter's state and weights")
    elif demand.draft_bytes and not demand.drafter:
        unknown.append("the drafter's state")
    if demand.runtime != "leyden":
        unknown.append(f"{demand.runtime}'s workspace, the states that its cache keeps, and its peak while it starts")
    return unknown


def _add_up(needs: _Needs, context: int | None, sizes: Sizes, device: Device, demand: Demand) -> Fit:
    drafter = demand.draft_bytes
    if needs.draft_state:
        drafter = (drafter or 0) + needs.draft_state
    private = sum(part or 0 for part in (needs.kv, needs.recurrent, needs.draft_state, needs.workspace))
    unused_weights = 0 if _uses_mtp(sizes, demand) else sizes.drafter
    copies_of_weights = 1 if demand.runtime == "leyden" else demand.copies  # Leyden's copies map the same files
    on_host = sum(sizes.experts[: demand.cpu_blocks])
    weights = sizes.weights - unused_weights - on_host + (demand.draft_bytes or 0)
    total = weights * copies_of_weights + (private + needs.grammar) * demand.copies
    reserve = demand.reserve_bytes * demand.devices * demand.copies
    room = device.memory_bytes * demand.devices
    return Fit(
        runtime=demand.runtime,
        device=device.name,
        memory_bytes=room,
        context=context,
        concurrency=demand.concurrency,
        weights_bytes=sizes.weights,
        unused_weights_bytes=unused_weights,
        kv_bytes=needs.kv,
        recurrent_bytes=needs.recurrent,
        drafter_bytes=drafter,
        workspace_bytes=needs.workspace,
        private_bytes=None if needs.workspace is None else private,
        grammar_bytes=needs.grammar,
        total_bytes=total,
        reserve_bytes=reserve,
        host_weights_bytes=on_host,
        fits=total + reserve <= room,
        decode_ceiling_tps=_decode_ceiling(sizes, device, demand),
        unknown=_unknowns(needs, demand),
    )


def _decode_ceiling(sizes: Sizes, device: Device, demand: Demand) -> float | None:
    if not device.bandwidth or not sizes.a_token or demand.cpu_blocks:
        return None
    return device.bandwidth * demand.devices / sizes.a_token


def model_context(config: Config | None) -> int | None:
    try:
        return architecture_for_sizing(config).max_context if config else None
    except CheckpointError:
        return None


def fit(config: Config | None, sizes: Sizes, device: Device, demand: Demand) -> Fit:
    sizer = _sizer(config, sizes, device, demand)
    if sizer is None:
        return _add_up(_Needs(), demand.context or None, sizes, device, demand)
    if demand.context and demand.context > sizer.max_context:
        raise LeydenError(
            f"The context can be at most this model's {sizer.max_context:,} tokens, not {demand.context:,}."
        )

    def at(context: int) -> Fit:
        return _add_up(sizer.needs(context), context, sizes, device, demand)

    # The contexts that fit come first, so their count is the largest of them.
    largest = bisect_left(range(1, sizer.max_context + 1), True, key=lambda context: not at(context).fits)
    least = min(LEAST_CONTEXT, sizer.max_context)
    return replace(at(demand.context or max(largest, least)), largest_context=largest)


def shortage(name: str, found: Fit, device: Device, demand: Demand) -> str:
    place = device.name if demand.devices == 1 else f"{demand.devices} x {device.name}"
    weights = found.weights_bytes - found.unused_weights_bytes - found.host_weights_bytes
    return (
        f"{name} needs {gib(found.total_bytes + found.reserve_bytes)}, {gib(weights)} of it for weights, "
        f"and {'this machine' if device.id == 'cpu' else place} has {gib(found.memory_bytes)}."
    )


def with_remedies(shortage: str, changes: list[str]) -> str:
    remedy = f"It would fit with {', or with '.join(changes)}" if changes else "Choose a smaller or a quantised model"
    separator = "\n" if "\n" in shortage else " "
    return f"{shortage}{separator}{remedy}. --force tries anyway."
