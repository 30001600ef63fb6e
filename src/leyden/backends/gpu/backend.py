"""The ops of `Backend` on a device."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import cast

import numpy as np

from leyden.backends.base import CAUSAL, AttentionMask, Layers, Rotary, Segment
from leyden.backends.gpu import attention, recurrent, rowwise, sampling, tiles
from leyden.backends.gpu.ahead import GpuStepAhead
from leyden.backends.gpu.batch import Batch, RecurrentOp, SegmentArrays, Tables
from leyden.backends.gpu.devices.base import Buffer, Device, Pointer
from leyden.backends.gpu.devices.null import BOUNDLESS
from leyden.backends.gpu.evaluation import Evaluator
from leyden.backends.gpu.graphs import (
    MOST_GRAPH_ROWS,
    TABLE_ENTRIES,
    DeviceTokens,
    Graphs,
    GraphTables,
    buckets_up_to,
)
from leyden.backends.gpu.identity import kernel_digest
from leyden.backends.gpu.layout import BAND, STEP, blocks_of
from leyden.backends.gpu.matrices import Experts, Matrices, Matrix
from leyden.backends.gpu.memory import ALIGNMENT, Heap
from leyden.backends.gpu.store import DeviceStore, StatePart
from leyden.backends.gpu.stream import Rows, Stream
from leyden.backends.gpu.tensors import Elementwise, Product, Routed, Routing, Tensor
from leyden.backends.sampling import Ints, SamplingBatch, TopLogprobs
from leyden.checkpoint.formats import Floats, Weight

_PROMPT_ROWS = (512, 2048, 8192)  # between them, steps of these sizes use every tile that a prompt can
_EMBEDDED_TOKENS = 16  # in a program


class GpuBackend:
    def __init__(self, device: Device, narrow_kv: bool = False, matrices: Matrices | None = None) -> None:
        self.device = device
        self.name = f"{device.arithmetic}, kernels {kernel_digest()}"
        self.logit_rows = self.graph_rows = MOST_GRAPH_ROWS
        self.stream = Stream(device)
        self.graphs = Graphs(self.stream, self._record)
        self._matrices = matrices or Matrices(device)
        self._attention = attention.PagedAttention(self.stream, narrow_kv)
        self._frequencies: dict[tuple[float, ...], Rows] = {}
        no_padding = self.stream.put(np.array([np.iinfo(np.int32).max], np.int32))
        self._evaluator = self._eager_evaluator = Evaluator(self.stream, live_rows=no_padding)

    def reserve(self, heap_bytes: int, graph_bytes: int, graph_rows: int) -> None:
        """Takes the memory for all later steps. Those of more than `graph_rows` are launched op by op."""
        self.stream.heap = Heap(self.device, self.device.allocate(heap_bytes))
        self.graphs.region = self.device.allocate(graph_bytes)
        self.logit_rows = self.graph_rows = graph_rows

    def rehearse(self, layers: Layers, tentative: bool, prompts: bool = True) -> Iterator[bool]:
        """Compiles and records, a piece at a time, what steps would otherwise wait for. It computes nothing."""
        for rows in buckets_up_to(self.graph_rows):
            self.graphs.graph(layers, rows, tentative=False)
            if tentative and rows > 1:
                self.graphs.graph(layers, rows, tentative=True)
            yield True
        for rows in _PROMPT_ROWS if prompts else ():
            self.graphs.compile_kernels(layers, rows, scratch=Buffer(ALIGNMENT, BOUNDLESS, None))
            yield True

    def kernel_seconds(self) -> float:
        return self.device.waited_seconds

    def finish(self) -> None:
        self.device.wait()

    def _values(self, x: Tensor) -> Rows:
        return self._evaluator.values(x)

    # Preparing weights, state and a step's indices

    def constant(self, values: Floats | Sequence[float]) -> Tensor:
        table = np.atleast_2d(np.asarray(values, np.float32))
        count, width = table.shape
        padded = np.zeros((count, max(1, blocks_of(width, STEP)) * STEP), np.float32)
        padded[:, :width] = table
        pointer = Pointer(self.device.allocate(padded.nbytes), "float32")
        self.device.upload(pointer, padded)
        return Tensor.of(Rows(pointer, count, width, padded.shape[1]))

    def matrix(self, weight: Weight, exact: bool = False) -> Matrix:
        return self._matrices.one(weight, exact)

    def experts(self, ups: Sequence[Weight], downs: Sequence[Weight], gates: Sequence[Weight] = ()) -> Experts:
        load = self._matrices.several
        return Experts(load(ups), load(downs), load(gates) if gates else None)

    def page_bytes(self, kv_heads: int, head_dim: int) -> int:
        return self._attention.page_bytes(kv_heads, head_dim)

    def store(self, blocks: int, part_bytes: Sequence[int], frames: int | None = None) -> DeviceStore:
        return DeviceStore(self.device, blocks, part_bytes, blocks if frames is None else frames)

    def batch(self, segments: Sequence[Segment]) -> Batch:
        # Every step begins here, so this is where a recording ends that an interrupt kept from ending itself.
        self.stream.stop_recording()
        self._evaluator = self._eager_evaluator
        return Batch(self.stream, SegmentArrays(segments))

    def queued(self, layers: Layers, tokens: Sequence[int], batch: Batch) -> Sequence[Tensor]:
        arrays = batch.arrays
        if arrays.rows <= self.graph_rows:
            graph = self.graphs.graph(layers, arrays.rows, arrays.tentative)
            entries = graph.tables.entries(arrays, tokens)
            if len(entries) <= TABLE_ENTRIES:
                batch.commit = partial(self.graphs.commit, graph, arrays)
                return [Tensor.of(output.rows(0, arrays.rows)) for output in self.graphs.replay(graph, entries)]
        return layers(tokens, batch)

    def _record(self, layers: Layers, tables: GraphTables) -> list[Rows]:
        self._evaluator = Evaluator(self.stream, tables.live_rows)
        try:
            return [self._values(x) for x in layers(cast(Sequence[int], tables.tokens), tables)]
        finally:
            self._evaluator = self._eager_evaluator

    def commit(self, batch: Batch, counts: Sequence[int]) -> None:
        if any(counts):
            (batch.commit or batch.run_deferred)(counts)

    # Moving values

    def embed(self, table: Weight, ids: Sequence[int] | DeviceTokens) -> Tensor:
        matrix = self._matrices.one(table)
        if not isinstance(ids, DeviceTokens):
            ids = DeviceTokens(self.stream.put(np.array(ids, np.int32)), len(ids))
        y = self.stream.rows(ids.count, matrix.inputs)
        self.stream.launch(
            "weights.embed", (matrix.steps, blocks_of(ids.count, _EMBEDDED_TOKENS)), matrix.words, ids.pointer,
            *y.arguments, ids.count, PACKING=matrix.packing, TOKENS=_EMBEDDED_TOKENS,
        )  # fmt: skip
        return Tensor.of(y)

    def split(self, x: Tensor, *widths: int) -> list[Tensor]:
        whole = self._values(x)
        firsts = accumulate(widths[:-1], initial=0)
        return [Tensor.of(whole.columns(first, width)) for first, width in zip(firsts, widths, strict=True)]

    def join(self, *parts: Tensor) -> Tensor:
        widths = [part.width for part in parts]
        whole = self.stream.rows(parts[0].count, sum(widths))
        for part, first in zip(parts, accumulate(widths[:-1], initial=0), strict=True):
            rowwise.elementwise(self.stream, "copy", self._values(part), into=whole.columns(first, part.width))
        return Tensor.of(whole)

    def stack(self, parts: Sequence[Tensor]) -> Tensor:
        return Tensor.of(rowwise.stack(self.stream, [self._values(part) for part in parts]))

    def take(self, x: Tensor, rows: Sequence[int]) -> Tensor:
        whole = self._values(x)
        first = rows[0] if len(rows) else 0
        consecutive = list(rows) == list(range(first, first + len(rows)))
        # A view costs no launch, but keeps all of x in memory.
        if consecutive and x.count <= max(self.graph_rows, 2 * len(rows)):
            return Tensor.of(whole.rows(first, len(rows)))
        return Tensor.of(rowwise.take(self.stream, whole, rows))

    def fetch(self, x: Tensor) -> Floats:
        rows = self._values(x)
        span = self.device.download(rows.pointer, rows.span_bytes)()
        return np.ndarray((rows.count, rows.width), np.float32, span, strides=(4 * rows.stride, 4)).copy()

    def previous(self, x: Tensor, state: StatePart, batch: Batch) -> Tensor:
        return self._recur(recurrent.Previous(self.stream, state), [x], batch)

    def last(self, state: StatePart, batch: Batch) -> Tensor:
        return Tensor.of(recurrent.Previous(self.stream, state).last(batch))

    def shortlist(self, x: Tensor, w: Weight, leading: int, others: Sequence[int]) -> Tensor:
        stream = self.stream
        matrix = self._matrices.one(w)
        inputs = self._evaluator.values(x, matrix.input_type)
        y = stream.rows(x.count, matrix.outputs)
        rowwise.elementwise(stream, "minus infinity", y, into=y)
        count = leading + len(others)
        tile = tiles.product_tile(stream.target, tiles.FEW_ROWS, blocks_of(count, BAND), matrix.input_type)
        stream.launch(
            "products.shortlist", (blocks_of(count, tile.outputs), blocks_of(x.count, tile.tokens)),
            *inputs.arguments, matrix.words, stream.put(np.array(others, np.int32)), leading, count, *y.arguments,
            x.count, matrix.inputs, PACKING=matrix.packing, RAGGED=matrix.ragged, OUTPUTS=tile.outputs,
            TOKENS=tile.tokens, warps=tile.warps, stages=tile.stages,
        )  # fmt: skip
        return Tensor.of(y)

    # Arithmetic

    def unzip(self, x: Tensor, run: int) -> tuple[Tensor, Tensor]:
        whole = self._values(x)

        def every_second_run(first: int) -> Tensor:
            y = self.stream.rows(x.count, x.width // 2)
            rowwise.elementwise(self.stream, "copy", whole.columns(first, x.width - first), into=y, run=run)
            return Tensor.of(y)

        return every_second_run(0), every_second_run(run)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self._evaluator.add(x, y)

    def linear(self, x: Tensor, w: Matrix) -> Tensor:
        return Tensor(x.count, w.outputs, Product(x, w))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, groups: int = 1) -> Tensor:
        return self._evaluator.rms_norm(x, self._values(weight), eps, groups)

    def relu2(self, x: Tensor) -> Tensor:
        return Tensor(x.count, x.width, Elementwise("relu2", x))

    def silu_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        return Tensor(x.count, x.width, Elementwise("silu gate", x, gate))

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        op = "one sigmoid gate" if gate.width == 1 else "sigmoid gate"
        return Tensor(x.count, x.width, Elementwise(op, x, gate))

    def route(
        self, logits: Tensor, bias: Tensor, top_k: int, normalise: bool, scale: float, softmax: bool = False
    ) -> Routing:
        return Routing(logits, self._values(bias), top_k, normalise, scale, softmax)

    def moe(self, x: Tensor, experts: Experts, routing: Routing) -> Tensor:
        return Tensor(x.count, experts.downs.outputs, Routed(x, experts, routing))

    def _recur(self, op: RecurrentOp, inputs: Sequence[Tensor], tables: Tables) -> Tensor:
        rows = self._evaluator.together(*inputs)
        tables.defer(op, rows)
        return Tensor.of(op(rows, tables))

    def conv(self, x: Tensor, taps: Tensor, bias: Tensor, state: StatePart, batch: Tables) -> Tensor:
        return self._recur(recurrent.Conv(self.stream, state, self._values(taps), self._values(bias)), [x], batch)

    def scan(
        self, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, a: Tensor, d: Tensor, dt_bias: Tensor, groups: int,
        state: StatePart, batch: Tables,
    ) -> Tensor:  # fmt: skip
        op = recurrent.Scan(self.stream, state, self._values(a), self._values(d), self._values(dt_bias), groups)
        return self._recur(op, [x, b, c, dt], batch)

    def delta(
        self, q: Tensor, k: Tensor, v: Tensor, dt: Tensor, beta: Tensor, a: Tensor, dt_bias: Tensor, key_heads: int,
        tiled: bool, state: StatePart, batch: Tables,
    ) -> Tensor:  # fmt: skip
        op = recurrent.Delta(self.stream, state, self._values(a), self._values(dt_bias), key_heads, tiled)
        return self._recur(op, [q, k, v, dt, beta], batch)

    def rope(self, x: Tensor, rotary: Rotary, head_dim: int, batch: Tables) -> Tensor:
        if rotary.frequencies not in self._frequencies:
            self._frequencies[rotary.frequencies] = self._values(self.constant(rotary.frequencies))
        on_device = self._frequencies[rotary.frequencies]
        return Tensor.of(attention.rope(self.stream, self._values(x), rotary, on_device, head_dim, batch))

    def remember(
        self, k: Tensor, v: Tensor, head_dim: int, cache: StatePart, batch: Tables, ring: bool = False
    ) -> None:
        keys, values = self._evaluator.together(k, v)
        self._attention.remember(keys, values, attention.Cache(cache, k.width // head_dim, head_dim, ring), batch)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, head_dim: int, cache: StatePart, batch: Tables,
        mask: AttentionMask = CAUSAL, sinks: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        queries, keys, values = self._evaluator.together(q, k, v)
        stored = attention.Cache(cache, k.width // head_dim, head_dim, ring=mask.window > 0)
        self._attention.remember(keys, values, stored, batch)
        sink_scores = None if sinks is None else self._values(sinks)
        return Tensor.of(*self._attention.attend(queries, stored, batch, mask, sink_scores))

    # From logits to tokens

    def sample(self, logits: Tensor, settings: SamplingBatch) -> Ints:
        drawn = sampling.draw(self.stream, self._values(logits), settings)
        return self.device.download(drawn, drawn.buffer.size)().view(np.int32)

    def sample_and_go_on(
        self, logits: Tensor, settings: SamplingBatch, layers: Layers, batch: Batch
    ) -> tuple[Ints, GpuStepAhead | None]:
        drawn = sampling.draw(self.stream, self._values(logits), settings)
        arrival = self.device.download(drawn, drawn.buffer.size)
        arrays = batch.arrays
        ahead = GpuStepAhead(self.stream, self.graphs.graph(layers, arrays.rows, tentative=False), arrays)
        begun = ahead.begin(self.graphs, drawn)
        return arrival().view(np.int32), ahead if begun else None

    def logprobs(self, logits: Tensor, tokens: Sequence[int], count: int) -> TopLogprobs:
        return sampling.logprobs(self.stream, self._values(logits), tokens, count)
