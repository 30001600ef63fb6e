"""The CPU back end: it allocates each op's output and calls the C++ kernel."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from leyden.backends.base import CAUSAL, SMALL_STEP_TOKENS, AttentionMask, Layers, Rotary, Segment
from leyden.backends.cpu import _kernels
from leyden.backends.cpu.replay import CpuBatch, RecordedStep
from leyden.backends.host import HostBatch, HostOps
from leyden.checkpoint.formats import Floats, Weight
from leyden.errors import LeydenError

_Bytes: TypeAlias = NDArray[np.uint8]
_Routing: TypeAlias = tuple[NDArray[np.int32], Floats]
_NO_SINKS = np.empty(0, np.float32)
_MOST_RECORDED = 2  # the model's pass and a drafter's, which take turns


class CpuBackend(HostOps):
    def __init__(self, threads: int, tier: str | None = None, narrow_kv: bool = False) -> None:
        super().__init__()
        tiers = _kernels.tiers()
        self.name = tier or tiers[0]
        if self.name not in tiers:
            raise LeydenError(f"This CPU has no kernel tier {self.name!r}; it runs {', '.join(tiers)}.")
        self._cpu = _kernels.Cpu(self.name, threads, narrow_kv)
        self._narrow_kv = narrow_kv
        self._recorded: dict[Layers, RecordedStep] = {}  # the last small step of each, oldest first
        self._embedded: list[tuple[Weight, Floats]] | None = None  # while one is recorded

    def _output(self, rows: int, columns: int) -> Floats:
        if rows > SMALL_STEP_TOKENS:
            self._recorded.clear()  # each holds all of a step's outputs, and a large step needs the room
        return super()._output(rows, columns)

    def kernel_seconds(self) -> float:
        return self._cpu.seconds()

    def matrix(self, weight: Weight, exact: bool = False) -> _kernels.Matrix:
        matrix = _kernels.Matrix(_kernels.Format[weight.format], weight.data, weight.block_scales, weight.scale)
        if exact or weight.format != "BF16":
            return matrix
        self._cpu.scale_rows(matrix, multipliers := self._output(1, matrix.rows))
        scales = multipliers.view(np.uint8).reshape(-1, 4)
        return _kernels.Matrix(_kernels.Format.SCALED_BF16, weight.data, scales, weight.scale)

    def experts(self, ups: Sequence[Weight], downs: Sequence[Weight], gates: Sequence[Weight] = ()) -> _kernels.Experts:
        """Exact, because scaling their rows would read them all at the start."""
        return _kernels.Experts(*([self.matrix(w, True) for w in weights] for weights in (ups, downs, gates)))

    def page_bytes(self, kv_heads: int, head_dim: int) -> int:
        return kv_heads * _kernels.head_page_bytes(head_dim, self._narrow_kv)

    def batch(self, segments: Sequence[Segment]) -> CpuBatch:
        return CpuBatch(segments, self)

    def queued(self, layers: Layers, tokens: Sequence[int], batch: HostBatch) -> Sequence[Floats]:
        assert isinstance(batch, CpuBatch)
        if not batch.small:
            return layers(tokens, batch)
        step = self._recorded.pop(layers, None)
        if step and step.suits(batch):
            step.aim_at(tokens, batch)
        else:
            del step  # first, so that the two are never in memory together
            if len(self._recorded) == _MOST_RECORDED:
                del self._recorded[next(iter(self._recorded))]
            step = self._record(layers, tokens, CpuBatch(batch.segments, self))
        self._recorded[layers] = step
        self._play(step)
        batch.deferred = step.batch.deferred
        return [self.take(output, range(len(output))) for output in step.outputs]

    def _record(self, layers: Layers, tokens: Sequence[int], batch: CpuBatch) -> RecordedStep:
        self._embedded = []
        try:
            outputs, kernels = self._cpu.record(lambda: layers(tokens, batch))
            return RecordedStep(layers, batch, self._embedded, kernels, outputs)
        finally:
            self._embedded = None

    def _play(self, step: RecordedStep) -> None:
        self._cpu.play(step.kernels)

    def embed(self, table: Weight, ids: Sequence[int]) -> Floats:
        rows = super().embed(table, ids)
        if self._embedded is not None:
            self._embedded.append((table, rows))
        return rows

    def unzip(self, x: Floats, run: int) -> tuple[Floats, Floats]:
        even, odd = (self._output(len(x), x.shape[1] // 2) for _ in range(2))
        self._cpu.unzip(x, run, even, odd)
        return even, odd

    def add(self, x: Floats, y: Floats) -> Floats:
        self._cpu.add(x, y if y.ndim == 2 else np.broadcast_to(y, x.shape), total := self._output(*x.shape))
        return total

    def linear(self, x: Floats, w: _kernels.Matrix) -> Floats:
        self._cpu.linear(x, w, y := self._output(len(x), w.rows))
        return y

    def rms_norm(self, x: Floats, weight: Floats, eps: float, groups: int = 1) -> Floats:
        self._cpu.rms_norm(x, weight, groups, eps, y := self._output(*x.shape))
        return y

    def relu2(self, x: Floats) -> Floats:
        self._cpu.relu2(x, y := self._output(*x.shape))
        return y

    def silu_gate(self, x: Floats, gate: Floats) -> Floats:
        self._cpu.silu_gate(x, gate, y := self._output(*x.shape))
        return y

    def sigmoid_gate(self, x: Floats, gate: Floats) -> Floats:
        self._cpu.sigmoid_gate(x, gate, y := self._output(*x.shape))
        return y

    def route(
        self, logits: Floats, bias: Floats, top_k: int, normalise: bool, scale: float, softmax: bool = False
    ) -> _Routing:
        chosen, weights = np.empty((len(logits), top_k), np.int32), self._output(len(logits), top_k)
        self._cpu.route(logits, bias, softmax, normalise, scale, chosen, weights)
        return chosen, weights

    def moe(self, x: Floats, experts: _kernels.Experts, routing: _Routing) -> Floats:
        self._cpu.moe(x, experts, *routing, y := self._output(len(x), experts.rows))
        return y

    def conv(self, x: Floats, taps: Floats, bias: Floats, state: _Bytes, batch: CpuBatch) -> Floats:
        batch.defer(self.conv, [x], taps, bias, state)
        self._cpu.conv(x, taps, bias, state.view(np.float32), batch.layout, y := self._output(*x.shape))
        return y

    def scan(
        self, x: Floats, b: Floats, c: Floats, dt: Floats, a: Floats, d: Floats, dt_bias: Floats, groups: int,
        state: _Bytes, batch: CpuBatch,
    ) -> Floats:  # fmt: skip
        batch.defer(self.scan, [x, b, c, dt], a, d, dt_bias, groups, state)
        y = self._output(*x.shape)
        self._cpu.scan(x, b, c, dt, a, d, dt_bias, groups, state.view(np.float32), batch.layout, y)
        return y

    def delta(
        self, q: Floats, k: Floats, v: Floats, dt: Floats, beta: Floats, a: Floats, dt_bias: Floats, key_heads: int,
        tiled: bool, state: _Bytes, batch: CpuBatch,
    ) -> Floats:  # fmt: skip
        batch.defer(self.delta, [q, k, v, dt, beta], a, dt_bias, key_heads, tiled, state)
        y = self._output(*v.shape)
        self._cpu.delta(q, k, v, dt, beta, a, dt_bias, key_heads, tiled, state.view(np.float32), batch.layout, y)
        return y

    def rope(self, x: Floats, rotary: Rotary, head_dim: int, batch: CpuBatch) -> Floats:
        self._cpu.rope(x, *batch.rotation(rotary), head_dim, rotary.interleaved, y := self._output(*x.shape))
        return y

    def remember(self, k: Floats, v: Floats, head_dim: int, cache: _Bytes, batch: CpuBatch, ring: bool = False) -> None:
        self._cpu.remember(k, v, head_dim, cache, batch.layout, ring)

    def attention(
        self, q: Floats, k: Floats, v: Floats, head_dim: int, cache: _Bytes, batch: CpuBatch,
        mask: AttentionMask = CAUSAL, sinks: Floats | None = None,
    ) -> Floats:  # fmt: skip
        y = self._output(*q.shape)
        sinks = _NO_SINKS if sinks is None else sinks
        self._cpu.attention(q, k, v, head_dim, cache, batch.layout, mask.skip, mask.window, mask.causal, sinks, y)
        return y

    def log_softmax(self, logits: Floats) -> Floats:
        self._cpu.log_softmax(logits, y := self._output(*logits.shape))
        return y

    def draw(self, logits: Floats, temperature: float, top_k: int, top_p: float, key: int) -> int:
        return self._cpu.sample(logits, temperature, top_k, top_p, key)
