"""Products and experts: against the reference, and each row to the bit whatever the tile that it falls in."""

from collections.abc import Callable, Sequence

import numpy as np

from leyden.backends.base import Backend, Tensor
from leyden.backends.reference import ReferenceBackend
from leyden.checkpoint.formats import Floats, Format, Weight
from leyden.selftest.results import expect_close, expect_same
from leyden.selftest.samples import block_columns, exact_in_16_bits, normal, weight

REFERENCE: Backend = ReferenceBackend()
EXACT = 2e-5  # where only the order of a float32 sum differs
ROUNDED = 4e-2  # where inputs or weights are rounded to bfloat16
_MANY_ROWS = 300  # for the largest tile, and for slabs that one program folds


def _check_rows(
    ops: Backend, compute: Callable[[Backend, Tensor], Tensor], x: Floats, tolerance: float, fewer: Sequence[int]
) -> None:
    whole = ops.fetch(compute(ops, ops.constant(x)))
    expect_close("the result", whole, compute(REFERENCE, x), tolerance)
    for count in fewer:
        part = ops.fetch(compute(ops, ops.constant(x[-count:])))
        expect_same(f"{count} rows alone and among {len(x)}", part, whole[-count:])


def _tolerance(format: Format) -> float:
    """Only GGUF's formats have weights that a bfloat16 cannot hold."""
    return ROUNDED if format in ("Q8_0", "Q4_0") else EXACT


def _whole_blocks(columns: int, format: Format) -> int:
    return columns + -columns % block_columns(format)


def linear(ops: Backend, format: Format, outputs: int = 70, inputs: int = 333) -> None:
    """Also into a sum, for which the inputs are cut into slabs."""
    rng = np.random.default_rng(0)
    inputs = _whole_blocks(inputs, format)
    w = weight(rng, format, outputs, inputs)
    x = exact_in_16_bits(normal(rng, _MANY_ROWS, inputs))
    bias = normal(rng, outputs)

    def alone(on: Backend, rows: Tensor) -> Tensor:
        return on.add(on.linear(rows, on.matrix(w)), on.constant(bias))

    def into_a_sum(on: Backend, rows: Tensor) -> Tensor:
        residual, _ = on.split(rows, outputs, inputs - outputs)
        return on.add(residual, on.linear(rows, on.matrix(w)))

    _check_rows(ops, alone, x[:20], _tolerance(format), fewer=[1])
    _check_rows(ops, into_a_sum, x, _tolerance(format), fewer=[3, 40])


def exact_linear(ops: Backend) -> None:
    rng = np.random.default_rng(0)
    w = weight(rng, "BF16", 9, 100)
    _check_rows(ops, lambda on, x: on.linear(x, on.matrix(w, exact=True)), normal(rng, 20, 100), EXACT, fewer=[1])


def joint_products(ops: Backend) -> None:
    """Two that share a launch."""
    rng = np.random.default_rng(0)
    up, gate = weight(rng, "FP8", 70, 48), weight(rng, "FP8", 70, 48)

    def gated(on: Backend, x: Tensor) -> Tensor:
        return on.silu_gate(on.linear(x, on.matrix(up)), on.linear(x, on.matrix(gate)))

    _check_rows(ops, gated, exact_in_16_bits(normal(rng, 20, 48)), EXACT, fewer=[1])


def embed(ops: Backend, format: Format) -> None:
    rng = np.random.default_rng(0)
    table = weight(rng, format, 131, _whole_blocks(75, format))
    ids = [0, 130, *rng.integers(0, 131, 17).tolist()]
    expect_close("the rows", ops.fetch(ops.embed(table, ids)), table.decode()[ids], _tolerance(format))


def shortlist(ops: Backend) -> None:
    rng = np.random.default_rng(0)
    head = weight(rng, "NVFP4", 263, 80)
    x = ops.constant(exact_in_16_bits(normal(rng, 3, 80)))
    others = [262, 100, 133]
    listed = [*range(70), *others]
    expected = np.full((3, 263), -np.inf, np.float32)
    expected[:, listed] = ops.fetch(ops.linear(x, ops.matrix(head)))[:, listed]
    expect_same("the shortlist and the whole head", ops.fetch(ops.shortlist(x, head, 70, others)), expected)


def experts(ops: Backend, format: Format, *, gated: bool, shared: bool, width: int = 80, inner: int = 64) -> None:
    """Nemotron's, with relu2, a sigmoid and perhaps a shared expert that rides along; or Qwen's."""
    rng = np.random.default_rng(0)
    count, top_k = 3, 2
    width, inner = _whole_blocks(width, format), _whole_blocks(inner, format)

    def matrices(outputs: int, inputs: int) -> list[Weight]:
        return [weight(rng, format, outputs, inputs) for _ in range(count)]

    ups, downs = matrices(inner, width), matrices(width, inner)
    gates = matrices(inner, width) if gated else []
    shared_up, shared_down = weight(rng, format, 2 * inner, width), weight(rng, format, width, 2 * inner)
    router, bias = weight(rng, "F32", count, width), normal(rng, count) / np.float32(8)

    def layer(on: Backend, x: Tensor) -> Tensor:
        logits = on.linear(x, on.matrix(router, exact=True))
        routing = on.route(logits, on.constant(bias), top_k, normalise=not gated, scale=1.5, softmax=gated)
        y = on.moe(x, on.experts(ups, downs, gates), routing)
        if shared:
            y = on.add(y, on.linear(on.relu2(on.linear(x, on.matrix(shared_up))), on.matrix(shared_down)))
        return y

    x = exact_in_16_bits(normal(rng, _MANY_ROWS, width))
    _check_rows(ops, layer, x, EXACT if format == "F32" else 3 * ROUNDED, fewer=[2, 17, 40])
