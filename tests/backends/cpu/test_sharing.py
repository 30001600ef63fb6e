"""On 32 threads, the ops that make up most of Lightning's step give each thread as much as the next."""

import numpy as np
import pytest

from leyden.backends.base import Segment
from leyden.backends.cpu import _kernels
from leyden.backends.cpu.backend import CpuBackend
from leyden.checkpoint.formats import Weight

THREADS = 32


@pytest.fixture(params=_kernels.tiers()[:-1] or ["portable"])
def ops(request):
    ops = CpuBackend(THREADS, request.param)
    ops._cpu.rehearse()
    return ops


def zeros(form, rows, columns):
    row_bytes = {"NVFP4": columns // 2, "FP8": columns, "Q8_0": columns // 32 * 34}[form]
    scales = np.zeros((rows, columns // 16), np.uint8) if form == "NVFP4" else None
    return Weight(form, np.zeros((rows, row_bytes), np.uint8), scales)


def shared_rounds(ops):
    return [tasks for tasks, _, _ in ops._cpu.rehearse() if tasks > 2]


@pytest.mark.parametrize(
    ("form", "rows", "columns"),
    [("FP8", 10304, 2688), ("FP8", 2688, 4096), ("NVFP4", 3712, 2688), ("NVFP4", 2688, 3712), ("Q8_0", 2688, 4096)],
)
def test_a_dense_product(ops, form, rows, columns):
    ops.linear(np.ones((1, columns), "f"), ops.matrix(zeros(form, rows, columns)))
    (tasks,) = shared_rounds(ops)
    assert tasks >= 4 * THREADS
    assert tasks % THREADS == 0


def test_six_experts(ops):
    experts = ops.experts([zeros("NVFP4", 1856, 2688)] * 6, [zeros("NVFP4", 2688, 1856)] * 6)
    ops.moe(np.ones((1, 2688), "f"), experts, (np.int32([range(6)]), np.ones((1, 6), "f")))
    assert shared_rounds(ops) == [6 * THREADS, 6 * THREADS]


def test_attention_at_depth_fills_every_thread_and_keeps_few_results_at_once(ops):
    spans, rows, result_bytes = 256, 3, 48 * (128 + 16) * 4  # a result has three rows' 16 queries of one KV head
    q, kv = np.ones((rows, 4096), "f"), np.ones((rows, 256), "f")
    cache = np.zeros((1, ops.page_bytes(2, 128)), "B")
    ops.attention(q, kv, kv, 128, cache, ops.batch([Segment(rows, 256 * spans - rows, 0, [0] * 4 * spans)]))
    waves = shared_rounds(ops)
    assert sum(waves) == 2 * spans
    assert min(waves[:-1]) >= 4 * THREADS
    assert max(waves) * result_bytes <= 4 << 20


def test_the_convolution_and_the_scan(ops):
    batch, row = ops.batch([Segment(1, 0, 0, [0])]), np.ones((1, 6144), "f")
    ops.conv(row, np.ones((4, 6144), "f"), row[0], np.zeros((1, 4 * 3 * 6144), "B"), batch)
    heads, state = row[0, :64], np.zeros((1, 4 * 4096 * 128), "B")
    ops.scan(row[:, :4096], row[:, :1024], row[:, :1024], row[:, :64], heads, heads, heads, 8, state, batch)
    assert shared_rounds(ops) == [THREADS, 2 * THREADS]
