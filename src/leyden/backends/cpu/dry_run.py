"""The CPU back end's memory for a step, found by running a model on the widths of its tensors alone.

Everything here is counted for one token, since outputs and scratch both grow in step with the rows.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from leyden.backends.base import LOGIT_ROWS, SMALL_STEP_TOKENS, Backend, Tensor
from leyden.backends.cpu import _kernels
from leyden.backends.workspace import TracedModel, stand_in_shape
from leyden.checkpoint.formats import Weight

_FLOAT_BYTES = 4
_ROUNDED_BYTES = 2  # an input of a product as a 16-bit integer, or in 8 bits with its share of a block's scale


@dataclass(frozen=True)
class CpuWorkspace:
    """Sizes are bytes for one token."""

    peak_outputs: int  # the most outputs of ops that are alive at once
    all_outputs: int  # of every op in the forward pass
    drafter_outputs: int  # the most that are alive at once, as they take in what the pass has given
    hidden: int  # a row of the residual stream, and one for each block that is tapped
    logits: int
    scratch: int  # what the kernels keep for themselves from one call to the next

    def arena_bytes(self, step_tokens: int) -> int:
        """Outputs share one arena, which comes to the size of the fullest moment."""
        logits = min(step_tokens, LOGIT_ROWS) * 2 * self.logits  # and their log-probabilities
        # A large step frees each output after its last use. A small one is recorded, and so keeps them all.
        large_step = max(step_tokens * self.peak_outputs, step_tokens * self.hidden + logits)
        small_rows = min(step_tokens, SMALL_STEP_TOKENS)
        after_it = max(2 * self.logits, self.drafter_outputs)
        small_step = small_rows * (self.all_outputs + self.hidden + after_it)
        # Small steps also run while a large one is paused between blocks, and holds its residual stream.
        paused_step = step_tokens * self.hidden if step_tokens > SMALL_STEP_TOKENS else 0
        return max(large_step, paused_step + small_step)

    def bytes_for(self, step_tokens: int) -> int:
        heap = self.all_outputs  # a single token's outputs are too small for the arena, and come from malloc
        return self.arena_bytes(step_tokens) + heap + step_tokens * self.scratch


@dataclass
class _Tally:
    """Bytes of outputs."""

    alive: int = 0
    peak: int = 0
    total: int = 0


class _Output:
    """Counts as alive for as long as the model refers to it, just as the real back end's arrays do."""

    def __init__(self, width: int, tally: _Tally) -> None:
        self.width = width
        self.bytes = _FLOAT_BYTES * width
        self._tally = tally
        tally.alive += self.bytes
        tally.total += self.bytes
        tally.peak = max(tally.peak, tally.alive)

    def __del__(self) -> None:
        self._tally.alive -= self.bytes


@dataclass(frozen=True)
class _View:
    """Some columns of an output, which they keep alive."""

    width: int
    whole: Tensor


@dataclass(frozen=True)
class _Matrix:
    outputs: int
    exact: bool


@dataclass(frozen=True)
class _Experts:
    inner: int
    gated: bool


class _NoState:
    def part(self, index: int) -> None:
        return None


class _ShapeOps:
    """The ops of `CpuBackend`, with the same outputs and scratch. Arguments that decide no shape are ignored."""

    def __init__(self, narrow_kv: bool) -> None:
        self._narrow_kv = narrow_kv
        self.outputs = _Tally()
        self.scratch = Counter[str]()  # each of the kernels' buffers grows to its largest use

    def _output(self, width: int) -> _Output:
        return _Output(width, self.outputs)

    def _use_scratch(self, buffer: str, size: int) -> None:
        self.scratch[buffer] = max(self.scratch[buffer], size)

    def constant(self, values: object) -> object:
        return object()  # not None, which a layer takes to mean that it has no bias

    def matrix(self, weight: Weight, exact: bool = False) -> _Matrix:
        outputs, _ = stand_in_shape(weight)
        return _Matrix(outputs, exact)

    def experts(self, ups: Sequence[Weight], downs: Sequence[Weight], gates: Sequence[Weight] = ()) -> _Experts:
        inner, _ = stand_in_shape(ups[0])
        return _Experts(inner, gated=bool(gates))

    def page_bytes(self, kv_heads: int, head_dim: int) -> int:
        return kv_heads * _kernels.head_page_bytes(head_dim, self._narrow_kv)

    def store(self, blocks: int, part_bytes: Sequence[int]) -> _NoState:
        return _NoState()

    def embed(self, table: Weight, ids: Sequence[int]) -> _Output:
        _, width = stand_in_shape(table)
        return self._output(width)

    def split(self, x: Tensor, *widths: int) -> list[_View]:
        return [_View(width, x) for width in widths]

    def join(self, *parts: Tensor) -> _Output:
        return self._output(sum(part.width for part in parts))

    def unzip(self, x: Tensor, run: int) -> tuple[_Output, _Output]:
        return self._output(x.width // 2), self._output(x.width // 2)

    def linear(self, x: Tensor, w: _Matrix) -> _Output:
        if w.exact:
            self._use_scratch("float inputs", _FLOAT_BYTES * x.width)
        else:
            self._use_scratch("rounded inputs", _ROUNDED_BYTES * x.width)
        return self._output(w.outputs)

    def route(
        self, logits: Tensor, bias: Tensor, top_k: int, normalise: bool, scale: float, softmax: bool = False
    ) -> _Output:
        return self._output(top_k)

    def moe(self, x: Tensor, experts: _Experts, routing: _Output) -> _Output:
        picks = routing.width
        self._use_scratch("experts' inner rows", _FLOAT_BYTES * picks * experts.inner)
        if experts.gated:
            self._use_scratch("experts' gates", _FLOAT_BYTES * picks * experts.inner)
        self._use_scratch("experts' rounded inputs", _ROUNDED_BYTES * picks * experts.inner)
        self._use_scratch("experts' results", _FLOAT_BYTES * picks * x.width)
        return self._output(x.width)

    def delta(self, q: Tensor, k: Tensor, v: Tensor, *others: object) -> _Output:
        return self._output(v.width)

    def remember(self, *arguments: object) -> None:
        return None

    def _like_first_input(self, x: Tensor, *others: object) -> _Output:
        return self._output(x.width)

    add = rms_norm = relu2 = silu_gate = sigmoid_gate = conv = scan = rope = attention = previous = _like_first_input


class CpuDryRun:
    """For one model."""

    def __init__(self, narrow_kv: bool = False) -> None:
        self._ops = _ShapeOps(narrow_kv)

    @property
    def ops(self) -> Backend:
        return cast(Backend, self._ops)

    def trace(self, model: TracedModel) -> CpuWorkspace:
        ops = self._ops
        one_token = [0]
        outputs = model.forward(one_token, None)
        hidden = ops.outputs.alive
        all_outputs = ops.outputs.total
        scratch = ops.scratch.total()
        peak_outputs = ops.outputs.peak  # the head is left out, since it never takes a whole step's rows
        ops.outputs.peak = hidden
        if model.remember:
            # Each kind of arithmetic has its own buffer, and a quantised model's predictor is usually still BF16.
            ops.scratch.clear()
            model.remember(one_token, outputs, None)
            scratch += ops.scratch.total()
        peak_outputs = max(peak_outputs, ops.outputs.peak)
        drafter_outputs = ops.outputs.peak - hidden
        logits = model.head(outputs[0]).bytes
        return CpuWorkspace(peak_outputs, all_outputs, drafter_outputs, hidden, logits, scratch)
