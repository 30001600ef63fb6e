"""Whether a model fits, from its config and its files' sizes. What cannot be computed is named, never guessed."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

from leyden.checkpoint.config import Config
from leyden.checkpoint.sizes import Sizes
from leyden.errors import CheckpointError, LeydenError
from leyden.models import memory, shape_of
from leyden.models.memory import Shape
from leyden.runtimes.devices import Device

_LEAST_CONTEXT = 64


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
    devices: int = 1  # that share the model
    copies: int = 1  # of the server, on one device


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
    grammar_bytes: int  # what it adds to those, from the first request with tools or a schema
    total_bytes: int  # of the parts that are known, for all copies
    fits: bool
    largest_context: int | None = None
    decode_ceiling_tps: float | None = None  # for one stream with an empty context
    unknown: list[str] = field(default_factory=list)


def _at(shape: Shape | None, sizes: Sizes, device: Device, demand: Demand, context: int | None) -> Fit:
    own, drafts, streams = demand.runtime == "leyden", demand.mtp and bool(sizes.drafter), demand.concurrency
    kv = recurrent = workspace = None
    drafter, unknown = demand.draft_bytes, []
    if shape and context:
        layer = streams * (
            memory.layer_kv_bytes(shape, context, demand.narrow_kv)
            if own
            else context * shape.kv_values * (1 if demand.narrow_kv else 2)
        )
        layer *= max(1, demand.devices // max(1, shape.kv_heads))  # with more devices than heads, each keeps a copy
        kv = shape.kv_layers * layer
        recurrent = streams * (
            (4 if own else 2) * shape.conv_values + (2 if demand.narrow_state else 4) * shape.state_values
        )
        if drafts:
            drafter = (drafter or 0) + layer + streams * 4 * shape.hidden * own
        workspace = memory.workspace_bytes(shape, sizes, streams * context) if own else None
    else:
        unknown.append("the state of sequences, since there is no config of a known architecture")
    if demand.draft_bytes != 0:
        unknown.append("the drafter's state" + (" and weights" if demand.draft_bytes is None else ""))
    if not own:
        unknown.append(f"{demand.runtime}'s workspace, the states that its cache keeps, and its peak while it starts")
    unused, private = 0 if drafts else sizes.drafter, sum(filter(None, (kv, recurrent, drafter, workspace)))
    weights = (sizes.weights - unused) * (1 if own else demand.copies)  # Leyden's copies map the same files
    grammar = memory.grammar_bytes(shape) if shape and own else 0
    total, room = weights + (private + grammar) * demand.copies, device.memory_bytes * demand.devices
    return Fit(
        demand.runtime, device.name, room, context, streams, sizes.weights, unused, kv, recurrent, drafter, workspace,
        private if workspace else None, grammar, total, total <= room, unknown=unknown,
    )  # fmt: skip


def fit(config: Config | None, sizes: Sizes, device: Device, demand: Demand) -> Fit:
    shape = largest = None
    with suppress(CheckpointError):  # another runtime may know it
        shape = shape_of(config) if config else None
    if shape:
        if demand.context and demand.context > shape.max_context:
            raise LeydenError(
                f"The context can be at most this model's {shape.max_context:,} tokens, not {demand.context:,}."
            )
        largest, beyond = 0, shape.max_context + 1
        while beyond - largest > 1:
            middle = (largest + beyond) // 2
            largest, beyond = (middle, beyond) if _at(shape, sizes, device, demand, middle).fits else (largest, middle)
    context = demand.context or (max(largest or 0, min(_LEAST_CONTEXT, shape.max_context)) if shape else None)

    ceiling = device.bandwidth * demand.devices / sizes.a_token if device.bandwidth and sizes.a_token else None
    return replace(
        _at(shape, sizes, device, demand, context or None), largest_context=largest, decode_ceiling_tps=ceiling
    )


def advice(config: Config | None, sizes: Sizes, device: Device, demand: Demand) -> list[str]:
    """The changes that would each make it fit."""
    found, changes = fit(config, sizes, device, demand), []
    if found.largest_context and found.largest_context >= _LEAST_CONTEXT:
        changes.append(f"--max-model-len {found.largest_context}")
    narrow = "int8" if demand.runtime in ("leyden", "llama.cpp") else "fp8"
    for change, flag in (
        (replace(demand, mtp=False, draft_bytes=0), "--speculate off"),
        (replace(demand, narrow_kv=True), f"--kv-cache-dtype {narrow}"),
        (replace(demand, concurrency=1), "a concurrency of 1"),
        (replace(demand, copies=1), "one replica"),
        (replace(demand, devices=2 * demand.devices) if not device.unified else demand, f"--tp {2 * demand.devices}"),
    ):
        changes += [flag] if fit(config, sizes, device, change).fits else []
    return changes


def require_fit(name: str, config: Config | None, sizes: Sizes, device: Device, demand: Demand) -> Fit:
    if (found := fit(config, sizes, device, demand)).fits:
        return found
    where = "this machine" if device.id == "cpu" else f"{demand.devices} x {device.name}".removeprefix("1 x ")
    changes = advice(config, sizes, device, demand)
    remedy = f"It would fit with {', or with '.join(changes)}" if changes else "Choose a smaller or a quantised model"
    raise LeydenError(
        f"{name} needs {gib(found.total_bytes)}, {gib(found.weights_bytes - found.unused_weights_bytes)} of it for "
        f"weights, and {where} has {gib(found.memory_bytes)}. {remedy}. --force tries anyway."
    )
