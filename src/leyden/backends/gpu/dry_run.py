"""The GPU back end's memory, found by running the back end itself on a device that only takes notes."""

from functools import cache

from leyden.backends.base import PAGE_TOKENS, Backend, Segment
from leyden.backends.gpu.backend import GpuBackend
from leyden.backends.gpu.devices.base import TARGETS, Pointer
from leyden.backends.gpu.devices.null import BOUNDLESS, NullDevice
from leyden.backends.gpu.layout import Packing, blocks_of
from leyden.backends.gpu.matrices import Matrices
from leyden.backends.gpu.tiles import MOST_ROWS_IN_LANES
from leyden.backends.workspace import TracedModel
from leyden.checkpoint.formats import Weight

_LOGIT_COPIES = 3  # as computed, and two in the course of being edited
_PAUSED_STEPS = 3  # each holds its residual stream, its taps, and perhaps a block's terms that are yet to be added
_SLACK = 1.125  # for gaps


class UnfilledMatrices(Matrices):
    """They take their room, and no weight is read."""

    def _pack(self, piece: Weight, words: Pointer, inputs: int, packing: Packing) -> None:
        return None


def null_backend(target_name: str = "sm_90", narrow_kv: bool = False) -> GpuBackend:
    """What it allocates is the same for every target."""
    device = NullDevice(TARGETS[target_name])
    return GpuBackend(device, narrow_kv, UnfilledMatrices(device))


class GpuWorkspace:
    def __init__(self, ops: GpuBackend, model: TracedModel, graph_rows: int) -> None:
        self._ops = ops
        self._model = model
        self.graph_rows = graph_rows
        self.heap_bytes = cache(self._heap_bytes)
        self.graph_bytes = self._graph_bytes()

    def bytes_for(self, step_tokens: int) -> int:
        return self.heap_bytes(step_tokens) + self.graph_bytes

    def _heap_bytes(self, step_tokens: int) -> int:
        ops, model = self._ops, self._model
        ops.reserve(BOUNDLESS, BOUNDLESS, self.graph_rows)
        tokens = [0] * step_tokens
        batch = ops.batch([Segment(step_tokens, position=0, slot=0, pages=[0] * blocks_of(step_tokens, PAGE_TOKENS))])
        outputs = model.forward(tokens, batch)
        paused: int = _PAUSED_STEPS * 4 * step_tokens * sum(output.width for output in outputs)
        if model.remember:
            model.remember(tokens, outputs, batch)
        logits = _LOGIT_COPIES * 4 * self.graph_rows * model.head(outputs[0]).width
        return int(_SLACK * max(ops.stream.heap.high_water, logits)) + paused

    def _graph_bytes(self) -> int:
        """Few rows need more for each, since attention then keeps its spans apart."""
        ops = self._ops
        ops.reserve(BOUNDLESS, BOUNDLESS, self.graph_rows)
        for rows in {min(self.graph_rows, MOST_ROWS_IN_LANES), self.graph_rows}:
            ops.graphs.graph(self._model.forward, rows, tentative=True)
        return ops.graphs.high_water


class GpuDryRun:
    """For one model."""

    def __init__(self, graph_rows: int, narrow_kv: bool = False) -> None:
        self._graph_rows = graph_rows
        self._ops = null_backend(narrow_kv=narrow_kv)

    @property
    def ops(self) -> Backend:
        return self._ops

    def trace(self, model: TracedModel) -> GpuWorkspace:
        return GpuWorkspace(self._ops, model, self._graph_rows)
