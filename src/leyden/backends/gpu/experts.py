"""Launching a mixture of experts. The host never learns which were chosen, so every grid allows for the worst."""

from dataclasses import dataclass

from leyden.backends.gpu import tiles
from leyden.backends.gpu.devices.base import Pointer
from leyden.backends.gpu.layout import BAND, blocks_of, power_of_two
from leyden.backends.gpu.matrices import Experts, Matrix
from leyden.backends.gpu.stream import Rows, Stream
from leyden.backends.gpu.tensors import Routing, Sum

_GROUP_BLOCK = 2048  # picks that are looked through at a time


@dataclass(frozen=True)
class SharedExpert:
    up: Matrix
    down: Matrix
    parts: int  # each as wide as a routed expert


@dataclass(frozen=True)
class Picks:
    rows: int
    a_row: int
    chosen: Pointer
    weights: Pointer
    routed_experts: int
    shared_parts: int

    @property
    def count(self) -> int:
        return self.rows * self.a_row

    @property
    def groups(self) -> int:
        return self.routed_experts + self.shared_parts


def route(stream: Stream, logits: Sum, routing: Routing, live_rows: Pointer, shared: SharedExpert | None) -> Picks:
    rows, experts = routing.logits.count, routing.logits.width
    shared_parts = shared.parts if shared else 0
    a_row = routing.top_k + shared_parts
    chosen = stream.allocate(rows * a_row, "int32")
    weights = stream.allocate(rows * a_row, "float32")
    stream.launch(
        "experts.route", (rows,),
        *logits.terms.arguments, logits.parts, routing.bias.pointer, float(routing.scale), live_rows, chosen, weights,
        EXPERTS=experts, TOP_K=routing.top_k, PICKS=a_row, SOFTMAX=routing.softmax, NORMALISE=routing.normalise,
        EXPERTS_BLOCK=power_of_two(experts), PICKS_BLOCK=power_of_two(a_row), warps=1,
    )  # fmt: skip
    return Picks(rows, a_row, chosen, weights, experts, shared_parts)


def project(stream: Stream, x: Rows, experts: Experts, picks: Picks, shared: SharedExpert | None) -> Rows:
    """Each pick's weighted result."""
    groups = _group(stream, picks) if picks.rows > tiles.FEW_ROWS else None
    inner = stream.rows(picks.count, experts.ups.outputs, experts.downs.input_type)
    _project(stream, x, experts.ups, experts.gates, shared.up if shared else None, picks, groups, inner, down=False)
    y = stream.rows(picks.count, experts.downs.outputs)
    _project(stream, inner, experts.downs, None, shared.down if shared else None, picks, groups, y, down=True)
    return y


def _group(stream: Stream, picks: Picks) -> tuple[Pointer, Pointer]:
    """Each expert's picks, and how many it has."""
    members = stream.allocate(picks.groups * picks.rows, "int32")
    counts = stream.allocate(picks.groups, "int32")
    stream.launch(
        "experts.group", (picks.groups,), picks.chosen, members, counts, picks.rows,
        PICKS=picks.a_row, BLOCK=_GROUP_BLOCK, warps=8,
    )  # fmt: skip
    return members, counts


def _project(
    stream: Stream, x: Rows, matrices: Matrix, gates: Matrix | None, shared: Matrix | None,
    picks: Picks, groups: tuple[Pointer, Pointer] | None, y: Rows, down: bool,
) -> None:  # fmt: skip
    typical_rows = blocks_of(picks.count, picks.groups) if groups else picks.rows
    tile = tiles.product_tile(stream.target, typical_rows, matrices.bands, x.pointer.dtype, sums=2 if gates else 1)
    # Each expert may end in a tile that is not full.
    most_tiles = min(picks.count, picks.count // tile.tokens + picks.groups) if groups else picks.count
    members, counts = groups or (picks.chosen, picks.chosen)
    stream.launch(
        "experts.project", (blocks_of(matrices.bands * BAND, tile.outputs), most_tiles),
        *x.arguments, matrices.words, (gates or matrices).words, (shared or matrices).words,
        picks.chosen, picks.weights, members, counts, *y.arguments, picks.rows, matrices.inputs, matrices.bands,
        DOWN=down, PACKING=matrices.packing, GATE_PACKING=gates.packing if gates else None, RAGGED=matrices.ragged,
        EXPERTS=picks.routed_experts, SHARED=picks.shared_parts, PICKS=picks.a_row, GROUPED=groups is not None,
        BLOCK=power_of_two(picks.groups if groups else picks.a_row), OUTPUTS=tile.outputs, TOKENS=tile.tokens,
        warps=tile.warps, stages=tile.stages,
    )  # fmt: skip
