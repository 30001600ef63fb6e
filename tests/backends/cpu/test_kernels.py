"""Every tier against the reference, op by op; and each row's independence of its company, to the bit."""

import dataclasses
import hashlib
import itertools
import os

import gguf
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from leyden.backends.base import ARITHMETIC_VERSION, PAGE_TOKENS, AttentionMask, Rotary, Segment
from leyden.backends.cpu import _kernels
from leyden.backends.cpu.backend import CpuBackend
from leyden.backends.reference import ReferenceBackend
from leyden.checkpoint.formats import Weight

REFERENCE = ReferenceBackend()
FORMATS = ["F32", "BF16", "FP8", "NVFP4"]
# GGUF's formats, and where in a block they keep half-precision factors.
BLOCK_FORMATS = {
    "Q4_0": [0], "Q5_0": [0], "Q5_1": [0, 2], "Q8_0": [0], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208], "MXFP4": [],
    "GGUF_NVFP4": [], "Q4_1": [0, 2], "Q2_K": [80, 82], "Q3_K": [108], "IQ3_XXS": [0], "IQ3_S": [0], "IQ4_NL": [0],
    "IQ4_XS": [0],
}  # fmt: skip


@pytest.fixture(params=_kernels.tiers())
def ops(request):
    return CpuBackend(3, request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def unaligned(array):
    """A copy at an odd address that ends where its allocation does, so that ASan sees any overrun."""
    data = np.empty(array.nbytes + 1, np.uint8)[1:].reshape(len(array), -1)
    data[...] = array.view(np.uint8)
    return data


def gguf_type(form):
    return gguf.GGMLQuantizationType[form.removeprefix("GGUF_")]


def random_blocks(rng, form, rows, columns):
    """Any bytes but for the scales, and whole blocks of at least that many columns."""
    block_columns, block_bytes = gguf.GGML_QUANT_SIZES[gguf_type(form)]
    blocks = rng.integers(0, 256, (rows, -(-columns // block_columns), block_bytes), np.uint8)
    for at in BLOCK_FORMATS[form]:
        blocks[..., at : at + 2] = (normal(rng, *blocks.shape[:2], 1) * 1e-4).astype("e").view("B")  # many subnormal
    if form == "MXFP4":
        blocks[..., 0] = rng.choice([0, 1, 2, 120, 121, 122], blocks.shape[:2])
    data = unaligned(blocks.reshape(rows, -1))
    return Weight(form, data, scale=float(columns**-0.5 / Weight(form, data).decode().std().clip(1e-9)))


def weight(rng, form, rows, columns):
    if form in BLOCK_FORMATS:
        return random_blocks(rng, form, rows, columns)
    if form == "FP8_ROWS":
        w = weight(rng, "FP8", rows, columns)
        return Weight(form, w.data, unaligned(rng.uniform(0.5, 1.5, (rows, 1)).astype("f") * w.scale))
    if form == "FP8_BLOCKS":
        w = weight(rng, "FP8", rows, columns)
        scales = rng.uniform(0.2, 1.5, (-(-rows // 128), -(-columns // 128))).astype("f")
        return Weight(form, w.data, unaligned(scales * w.scale))
    if form == "NVFP4":
        codes = rng.integers(0, 256, (rows, columns // 2), np.uint8)
        scales = rng.integers(0x60, 0x7F, (rows, columns // 16), np.uint8)
        return Weight(form, unaligned(codes), unaligned(scales), 0.0021 * columns**-0.5)
    values = normal(rng, rows, columns)
    if form == "FP8":
        return Weight(form, unaligned((values * 50).astype(ml_dtypes.float8_e4m3fn)), scale=0.019 * columns**-0.5)
    return Weight(
        form, unaligned((values * columns**-0.5).astype({"BF16": ml_dtypes.bfloat16, "F16": "e", "F32": "f"}[form]))
    )


def on_the_9_bit_grid(rng, rows, columns):
    """Inputs that the AMX tier leaves as they are for NVFP4."""
    blocks = rng.integers(-255, 256, (rows, columns // 16, 16))
    return np.ldexp(blocks, rng.integers(-11, -5, (*blocks.shape[:2], 1))).reshape(rows, columns).astype(np.float32)


def on_the_8_bit_grid(rng, rows, columns, block=16):
    """Inputs that rounding to 8 bits leaves as they are."""
    blocks = rng.integers(-127, 128, (rows, columns // block, block))
    blocks[:, :, 5] = rng.choice([-127, 127], blocks.shape[:2])
    return (blocks * rng.uniform(0.001, 0.03, (*blocks.shape[:2], 1))).reshape(rows, columns).astype(np.float32)


def test_the_checked_build_has_every_tier():
    tiers = _kernels.tiers()
    every = ["amx", "avx512", "avxvnni", "avx2", "portable"]
    assert tiers == every if "LEYDEN_TEST_KERNELS" in os.environ else tiers[-1] == "portable"


@pytest.mark.parametrize("form", [*FORMATS, "F16", "FP8_ROWS", "FP8_BLOCKS", "exact BF16", "positive NVFP4"])
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (37, 7), (5, 33), (67, 130), (26, 1856), (13, 4101), (7, 9300)])
def test_linear(ops, rng, form, rows, columns):
    *how, form = form.split()
    if form == "NVFP4":
        columns += -columns % 16
    w = weight(rng, form, rows, columns)
    x = on_the_8_bit_grid(rng, 19, columns) if form == "NVFP4" else normal(rng, 19, columns + 3)[:, 3:]
    if ops.name == "amx" and form == "NVFP4":
        x = on_the_9_bit_grid(rng, 19, columns)
    x = np.abs(x) if how == ["positive"] else x
    matrix, expected = ops.matrix(w, exact=how == ["exact"]), REFERENCE.linear(x, w)
    whole = ops.linear(x, matrix)
    if form in ("BF16", "FP8", "FP8_ROWS", "FP8_BLOCKS") and not how:  # in 16 bits
        assert np.linalg.norm(whole - expected) < 1e-3 * np.linalg.norm(expected)
        assert_allclose(whole, expected, atol=4e-3)
    else:
        assert_allclose(whole, expected, atol=2e-5)
    alone = CpuBackend(1, ops.name)
    for count in range(9):
        assert_array_equal(alone.linear(x[2 : 2 + count], matrix), whole[2 : 2 + count])


@pytest.mark.parametrize("form", [*FORMATS, "FP8_BLOCKS", "Q4_0", "Q6_K", "Q8_0", "IQ4_XS"])
def test_panels_of_several_tiles_with_their_tokens_shared_out_give_the_bits_of_streams(ops, rng, form):
    w = weight(rng, form, 133, 288)
    x = normal(rng, 197, w.decode().shape[1])
    many_threads = CpuBackend(5, ops.name)
    in_streams = [ops.linear(x[first : first + 7], ops.matrix(w)) for first in range(0, len(x), 7)]
    assert_array_equal(many_threads.linear(x, many_threads.matrix(w)), np.concatenate(in_streams))


@pytest.mark.parametrize(("columns", "largest"), [(200, 0x7E), (4096, 0x7E), (9300, 0x7E), (200, 0x7F)])
def test_outliers_that_meet_the_largest_fp8_weights_give_a_panel_the_bits_of_streams(ops, rng, columns, largest):
    """On AMD's AVX-512 a panel adds inputs to weights in 16 bits, and must mend the sums that overflow."""
    matrix = ops.matrix(Weight("FP8", unaligned(rng.choice(np.uint8([largest, largest | 0x80, 0x35]), (49, columns)))))
    x = normal(rng, 34, columns) * np.where(rng.random((34, columns)) < 0.01, np.float32(200), np.float32(1))
    x[:2] = 0  # the peak is the largest integer, so these two stay on either side of the limit
    x[:2, -1], x[0, :60], x[1, :60] = 32767, rng.choice([-4095, 4095], 60), rng.choice([-4096, 4096], 60)
    in_streams = [ops.linear(x[first : first + 4], matrix) for first in range(0, len(x), 4)]
    assert_array_equal(ops.linear(x, matrix), np.concatenate(in_streams))


@pytest.mark.parametrize("form", BLOCK_FORMATS)
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (13, 800), (6, 3400)])
def test_linear_in_blocks(ops, rng, form, rows, columns):
    w = weight(rng, form, rows, columns)
    values = gguf.dequantize(w.data, gguf_type(form)) * np.float32(w.scale)
    x, matrix = on_the_8_bit_grid(rng, 14, values.shape[1], block=32), ops.matrix(w)
    whole = ops.linear(x, matrix)
    assert_allclose(whole, x.astype(float) @ values.T, atol=2e-5, rtol=1e-5)
    for count in (0, 1, 3, 7):
        assert_array_equal(CpuBackend(1, ops.name).linear(x[2 : 2 + count], matrix), whole[2 : 2 + count])


def test_fp8_blocks_have_their_own_scales_in_any_choice_of_rows(ops, rng):
    w, x = weight(rng, "FP8_BLOCKS", 261, 300), normal(rng, 2, 300)
    w.block_scales[1] = 0
    scales = np.kron(w.block_scales.view("f"), np.ones((128, 128)))[:261, :300]
    whole = ops.linear(x, ops.matrix(w))
    assert_allclose(whole, x @ (w.data.view(ml_dtypes.float8_e4m3fn).astype("f") * scales).T, atol=4e-3)
    rows = np.array([260, 3, 128, 127])
    assert_array_equal(ops.linear(x, ops.matrix(w.rows(rows))), whole[:, rows])


def test_blocks_of_inputs_round_better_than_by_their_peak_alone(ops, rng):
    identity, x = gguf.quantize(127 * np.eye(32, dtype="f"), gguf_type("Q8_0")), normal(rng, 300, 32)
    step = np.abs(x).max(axis=1, keepdims=True) / 127
    ours = ((ops.linear(x, ops.matrix(Weight("Q8_0", identity, scale=1 / 127))) - x) ** 2).sum(axis=1)
    plain = ((np.rint(x / step) * step - x) ** 2).sum(axis=1)
    assert (ours <= 1.001 * plain).all()
    assert ours.sum() < 0.9 * plain.sum()


@pytest.mark.parametrize("form", BLOCK_FORMATS)
def test_the_largest_codes_and_inputs_do_not_overflow(ops, rng, form):
    w = weight(rng, form, 3, 256)
    blocks = w.data.reshape(3, -1, gguf.GGML_QUANT_SIZES[gguf_type(form)][1])
    blocks[...] = np.uint8([0xFF, 0x80, 0x77])[:, None, None]
    for at in BLOCK_FORMATS[form]:
        blocks[..., at : at + 2] = np.float16([1]).view("B")
    blocks[..., : {"MXFP4": 1, "GGUF_NVFP4": 4}.get(form, 0)] = 0x7E
    for pairs in (1, 7, 25):  # streams, panels, and on AVX2 those that flip their inputs
        x = np.float32([[127] * 256, [-127] * 256] * pairs)
        assert_allclose(ops.linear(x, ops.matrix(w)), REFERENCE.linear(x, w), rtol=1e-5)


@pytest.mark.parametrize("form", ["NVFP4", "FP8", "Q8_0"])
def test_a_rarely_chosen_expert_reads_long_inputs_that_were_laid_out_for_a_popular_one(ops, rng, form):
    ups = [weight(rng, form, 32, 9344) for _ in range(2)]
    experts = ops.experts(ups, [weight(rng, form, 8, 32) for _ in ups])
    x, chosen, shares = normal(rng, 52, 9344), np.zeros((52, 1), np.int32), np.ones((52, 1), np.float32)
    chosen[:2] = 1
    alone = [ops.moe(x[i : i + 1], experts, (chosen[i : i + 1], shares[i : i + 1])) for i in range(4)]
    assert_array_equal(ops.moe(x, experts, (chosen, shares))[:4], np.concatenate(alone))


@pytest.mark.parametrize("form", ["BF16", "FP8"])
def test_in_16_bits_each_weight_is_within_a_step_of_its_value(ops, rng, form):
    w = weight(rng, form, 7, 203)
    values = w.decode()
    step = w.scale / 64 if form == "FP8" else np.abs(values).max(axis=1) / 2**14
    assert (np.abs(ops.linear(np.eye(203, dtype="f"), ops.matrix(w)) - values.T) <= step).all()


def test_rounding_inputs_costs_half_a_step_at_most(ops, rng):
    ones = np.zeros((64, 64), np.uint8)
    np.fill_diagonal(ones, 2)
    identity = Weight("NVFP4", ones[:, ::2] | ones[:, 1::2] << 4, np.full((64, 4), 0x38, np.uint8))
    x = normal(rng, 9, 64) * np.repeat(np.float32([1e-6, 1, 0, 3e4]), 16)
    step = np.repeat(np.abs(x).reshape(9, 4, 16).max(axis=2), 16, axis=1) / 127
    for block in range(4):  # one at a time: a float sum would hide the small ones
        only = np.where(np.arange(64) // 16 == block, x, np.float32(0))
        columns = slice(16 * block, 16 * block + 16)
        error = np.abs(ops.linear(only, ops.matrix(identity)) - only)
        assert (error[:, columns] <= 0.501 * step[:, columns]).all()


def test_every_fp8_code_and_every_nvfp4_code_and_scale(ops):
    codes = np.setdiff1d(np.arange(256), [0x7F, 0xFF]).astype(np.uint8)
    values = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    fp8 = Weight("FP8", codes[None])
    assert_array_equal(fp8.decode()[0], values)
    found, whole = ops.linear(32767 * np.eye(254, dtype="f"), ops.matrix(fp8))[:, 0] / 32767, values * 64 % 1 == 0
    assert_allclose(found[whole], values[whole], rtol=2e-7)
    assert_allclose(found, values, atol=1 / 64)

    codes, values, whole = codes[:127], values[:127], whole[:127]  # a block's scale has no sign
    nibbles = np.arange(16, dtype=np.uint8)
    expected = np.outer(values, nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float32))
    nvfp4 = Weight("NVFP4", np.tile(nibbles[::2] | nibbles[1::2] << 4, (127, 1)), codes[:, None])
    assert_array_equal(nvfp4.decode(), expected)
    for sign in (1, -1):
        found = ops.linear(sign * 127 * np.eye(16, dtype="f"), ops.matrix(nvfp4)).T
        assert_array_equal(found[whole], sign * 127 * expected[whole])
        assert_allclose(found, sign * 127 * expected, atol=127 * 6 / 64)


@pytest.mark.parametrize("sign", [1, -1])
def test_integer_sums_do_not_overflow(ops, sign):
    sixes = Weight("NVFP4", np.full((2, 256), 0x77, np.uint8), np.full((2, 32), 0x38, np.uint8))
    assert_array_equal(ops.linear(np.full((1, 512), 127 * sign, "f"), ops.matrix(sixes)), sign * 127 * 6 * 512)
    x = np.full((8, 9000), sign, "f")
    x[1:, ::2] = np.arange(7)[:, None] * 0.37 * sign
    for largest in (
        Weight("FP8", np.full((2, 9000), 0x7E, np.uint8)),
        Weight("BF16", np.full((2, 9000), 0x3FFF, "H").view("B")),
    ):
        assert_allclose(ops.linear(x, ops.matrix(largest)), REFERENCE.linear(x, largest), rtol=3e-3)


@pytest.mark.parametrize("form", [*FORMATS, "Q5_1"])
def test_a_nan_stays_in_its_own_row(ops, rng, form):
    w, x = ops.matrix(weight(rng, form, 9, 96)), normal(rng, 12, 96)
    clean = ops.linear(x, w)
    x[4, 17] = np.nan
    result = ops.linear(x, w)
    assert np.isnan(result[4]).all()
    assert_array_equal(np.delete(result, 4, 0), np.delete(clean, 4, 0))


@pytest.mark.parametrize(("width", "groups"), [(1, 1), (21, 3), (100, 1), (4096, 8)])
def test_norms_and_activations(ops, rng, width, groups):
    x, gate, w = normal(rng, 5, width) * 3, normal(rng, 5, width) * 40, normal(rng, width)
    assert_allclose(ops.rms_norm(x, w, 1e-5, groups), REFERENCE.rms_norm(x, w, 1e-5, groups), rtol=2e-6)
    assert_array_equal(ops.add(x, gate), x + gate)
    assert_array_equal(ops.add(x, w), x + w)
    assert_array_equal(ops.unzip(both := np.hstack([x, gate]), groups), REFERENCE.unzip(both, groups))
    for gates in (gate, gate[:, :1]):
        assert_allclose(ops.sigmoid_gate(x, gates), REFERENCE.sigmoid_gate(x, gates), rtol=2e-6, atol=1e-30)
    assert_array_equal(ops.relu2(x), REFERENCE.relu2(x))
    assert_allclose(ops.silu_gate(x, gate), REFERENCE.silu_gate(x, gate), rtol=2e-6, atol=1e-30)
    assert_allclose(ops.log_softmax(gate), REFERENCE.log_softmax(gate), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("half", "head_dim"), [(1, 2), (10, 20), (13, 31), (32, 256)])
def test_rope(ops, rng, half, head_dim, interleaved):
    segments, frequencies = [Segment(3, 0, 0, [0]), Segment(4, 100, 1, [1, 2])], tuple(rng.uniform(0, 1, half))
    x = normal(rng, 7, 3 * head_dim)
    results = [one.rope(x, Rotary(frequencies, interleaved), head_dim, one.batch(segments)) for one in (ops, REFERENCE)]
    assert_allclose(*results, atol=1e-6)


@pytest.mark.parametrize(("normalise", "softmax"), [(True, False), (False, False), (False, True)])
@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (13, 13), (128, 6)])
def test_route(ops, rng, experts, top_k, normalise, softmax):
    logits, bias = normal(rng, 30, experts), normal(rng, experts) / 10
    logits[0] = 0
    for b in (bias, bias * 0):  # without a bias the first row is all ties
        ours, theirs = (backend.route(logits, b, top_k, normalise, 2.5, softmax) for backend in (ops, REFERENCE))
        assert_array_equal(ours[0], theirs[0])
        assert_allclose(ours[1], theirs[1], rtol=2e-6)
    assert sorted(ops.route(logits * np.nan, bias, top_k, normalise, 1, softmax)[0][0]) == list(range(top_k))


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("forms", [["BF16"], ["NVFP4"], [*FORMATS, "Q4_0", "Q8_0"]])
def test_moe(ops, rng, forms, gated):
    forms = list(itertools.islice(itertools.cycle(forms), 7))
    matrices = [[weight(rng, f, *shape) for f in forms] for shape in [(96, 32), (32, 96), (96, 32)][: 2 + gated]]
    x, experts = normal(rng, 23, 32), ops.experts(*matrices)
    chosen, weights = ops.route(normal(rng, 23, 7), np.float32([0, 0, -9, 0, 9, 0, 0]), 3, True, 2.5)
    whole = ops.moe(x, experts, (chosen, weights))
    expected = REFERENCE.moe(x, REFERENCE.experts(*matrices), (chosen, weights))
    assert np.linalg.norm(whole - expected) < (0.015 if "NVFP4" in forms else 1e-6) * np.linalg.norm(expected)
    for rows in (slice(0, 1), slice(4, 9), slice(22, 23)):
        assert_array_equal(ops.moe(x[rows], experts, (chosen[rows], weights[rows])), whole[rows])


def feed(backend, op, part_bytes, sequences, chunk_sizes, drafts=False):
    """Runs a stateful op over several sequences side by side, in chunks, on dirty and scattered state.

    With `drafts`, all but a chunk's first row are tentative, and only half of those are committed.
    """
    lengths = [len(inputs[0]) for inputs in sequences]
    pages = -(-max(lengths) // PAGE_TOKENS)
    state = np.full((len(sequences) * pages, part_bytes), 0xFF, np.uint8)
    tables = np.random.default_rng(1).permutation(len(state)).reshape(len(sequences), pages).tolist()
    done, results = [0] * len(sequences), [[] for _ in sequences]
    while done != lengths:
        counts = {n: min(next(chunk_sizes), left) for n, length in enumerate(lengths) if (left := length - done[n])}
        batch = backend.batch(
            [Segment(c, done[n], tables[n][0], tables[n], (c - 1) * drafts) for n, c in counts.items()]
        )
        pieces = [[tensor[done[n] : done[n] + count] for tensor in sequences[n]] for n, count in counts.items()]
        y = op(backend, *map(np.concatenate, zip(*pieces, strict=True)), state, batch)
        backend.commit(batch, [segment.tentative // 2 for segment in batch.segments])
        for n, count in counts.items():
            results[n].append(y[: 1 + (count - 1) // 2 if drafts else count])
            y, done[n] = y[count:], done[n] + len(results[n][-1])
    return np.concatenate([part for result in results for part in result])


def check_stateful(ops, op, part_bytes, sequences, tolerance, narrow=False):
    whole = feed(ops, op, part_bytes(ops), sequences, itertools.repeat(10_000))
    expected = feed(REFERENCE, op, part_bytes(REFERENCE), sequences, itertools.repeat(10_000))
    assert_allclose(whole, expected, atol=tolerance, rtol=tolerance, equal_nan=False)
    for backend, sizes in ((ops, [1, 1, 2, 150, 1, 63, 5]), (CpuBackend(1, ops.name, narrow), [3, 1, 97])):
        assert_array_equal(feed(backend, op, part_bytes(ops), sequences, itertools.cycle(sizes)), whole)
    assert_array_equal(feed(ops, op, part_bytes(ops), sequences, itertools.cycle([2, 5, 90]), drafts=True), whole)


@pytest.mark.parametrize(("channels", "taps"), [(1, 2), (35, 1), (37, 4), (1100, 4)])
def test_conv(ops, rng, channels, taps):
    w, bias = normal(rng, taps, channels), normal(rng, channels)
    sequences = [[normal(rng, length, channels)] for length in (1, 9, 20)]

    def conv(backend, x, state, batch):
        return backend.conv(x, w, bias, state, batch)

    check_stateful(ops, conv, lambda _: 4 * (taps - 1) * channels, sequences, 3e-6)


@pytest.mark.parametrize(
    ("heads", "groups", "head_dim", "size"), [(1, 1, 1, 1), (6, 2, 21, 5), (4, 2, 64, 128), (2, 1, 83, 7)]
)
def test_scan(ops, rng, heads, groups, head_dim, size):
    a, d, dt_bias = -np.exp(normal(rng, heads)), normal(rng, heads), normal(rng, heads) - 2
    widths = (heads * head_dim, groups * size, groups * size, heads)
    sequences = [[normal(rng, length, width) for width in widths] for length in (1, 6, 17)]
    sequences[1][3][2] = 95  # where a plain softplus overflows

    def scan(backend, x, b, c, dt, state, batch):
        return backend.scan(x, b, c, dt, a, d, dt_bias, groups, state, batch)

    check_stateful(ops, scan, lambda _: 4 * heads * head_dim * size, sequences, 5e-4)


@pytest.mark.parametrize(
    ("heads", "key_heads", "head_dim", "size", "tiled"),
    [(1, 1, 1, 1, False), (6, 2, 37, 5, True), (4, 2, 64, 128, False)],
)
def test_delta(ops, rng, heads, key_heads, head_dim, size, tiled):
    a, dt_bias = -np.exp(normal(rng, heads)), normal(rng, heads) - 2
    widths = (key_heads * size, key_heads * size, heads * head_dim, heads, heads)
    sequences = [[normal(rng, length, width) for width in widths] for length in (1, 6, 17)]
    sequences[1][1][2], sequences[1][3][4], sequences[1][4][1] = 0, 95, -1000  # a key of no length, and overflows

    def delta(backend, q, k, v, dt, beta, state, batch):
        return backend.delta(q, k, v, dt, beta, a, dt_bias, key_heads, tiled, state, batch)

    check_stateful(ops, delta, lambda _: 4 * heads * head_dim * size, sequences, 5e-6)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "lengths"),
    [(1, 1, 1, (1, 65)), (3, 1, 20, (530,)), (6, 2, 33, (64, 7, 258)), (16, 1, 128, (70,))],
)
@pytest.mark.parametrize("narrow", [False, True])
def test_attention(ops, rng, heads, kv_heads, head_dim, lengths, narrow):
    widths = (heads * head_dim, kv_heads * head_dim, kv_heads * head_dim)
    sequences = [[(normal(rng, n, width) * 2).astype("e").astype("f") for width in widths] for n in lengths]
    if narrow:  # keys and values that 8 bits hold as they are
        ops = CpuBackend(3, ops.name, narrow)
        for tensor in (tensor.reshape(-1, head_dim) for sequence in sequences for tensor in sequence[1:]):
            step = np.abs(tensor).max(axis=1, keepdims=True) / 127
            tensor[...] = np.rint(tensor / step) * step

    def attention(backend, q, k, v, pages, batch):
        return backend.attention(q, k, v, head_dim, pages, batch)

    check_stateful(ops, attention, lambda backend: backend.page_bytes(kv_heads, head_dim), sequences, 3e-5, narrow)


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize(
    ("mask", "ring_pages", "position"),
    [
        (AttentionMask(causal=False), 0, 250),
        (AttentionMask(window=1), 1, 250),
        (AttentionMask(window=56), 1, 307),  # all of its ring; and its last rows see nothing of the first span
        (AttentionMask(window=300), 5, 700),
        (AttentionMask(window=100, causal=False), 2, 3),
    ],
)
def test_a_blocks_attention(ops, rng, mask, ring_pages, position, narrow):
    """With sinks. The second of two sequences comes twice: beside the first, and a row at a time if that is causal."""
    ops, rows, sinks = CpuBackend(3, ops.name, narrow), 9, normal(rng, 4) * 2
    q, k, v = (normal(rng, position + rows, width).astype("e").astype("f") for width in (40, 20, 20))
    pages = list(range(1, 13))

    def prepared(backend):
        cache = np.full((13, max(1, ring_pages) * backend.page_bytes(2, 10)), 0xFF, np.uint8)  # NaN in any type
        batch = backend.batch([Segment(position, 0, 1, pages)])
        backend.remember(k[:position], v[:position], 10, cache, batch, ring_pages > 0)

        def attend(chosen, *segments):
            return backend.attention(q[chosen], k[chosen], v[chosen], 10, cache, backend.batch(segments), mask, sinks)

        return attend

    both = [0, 1, *range(position, position + rows)], Segment(2, 0, 0, [0]), Segment(rows, position, 1, pages)
    found = prepared(ops)(*both)
    assert_allclose(found, prepared(REFERENCE)(*both), atol=3e-2 if narrow else 3e-5, equal_nan=False)
    attend, count = prepared(CpuBackend(1, ops.name, narrow)), 1 if mask.causal else rows
    pieces = [
        attend(range(at, at + count), Segment(count, at, 1, pages)) for at in range(position, position + rows, count)
    ]
    assert_array_equal(np.concatenate(pieces), found[2:])


def test_attention_to_more_spans_than_wait_to_be_merged_at_once(ops, rng):
    """The shorter sequences end in earlier waves. One thread takes all of a block's spans itself, in no waves."""
    head_dim, rows = 20, 12
    depths = [15000, 7500, 300, *range(1, 14)]  # 16 blocks of 48 queries: 28 spans, or 7,168 positions, in a wave
    q = normal(rng, len(depths) * rows, 4 * head_dim)
    k, v = (normal(rng, max(depths), head_dim).astype("e").astype("f") for _ in range(2))
    numbers = itertools.count()
    pages = [[next(numbers) for _ in range(0, depth + rows, PAGE_TOKENS)] for depth in depths]
    page_count = next(numbers)

    def attend(backend):
        cache = np.full((page_count, backend.page_bytes(1, head_dim)), 0xFF, np.uint8)
        for depth, own in zip(depths, pages, strict=True):
            backend.remember(k[:depth], v[:depth], head_dim, cache, backend.batch([Segment(depth, 0, 0, own)]), False)
        batch = backend.batch([Segment(rows, depth, slot, pages[slot]) for slot, depth in enumerate(depths)])
        return backend.attention(q, k[: len(q)], v[: len(q)], head_dim, cache, batch)

    found = attend(CpuBackend(5, ops.name))
    assert_array_equal(found, attend(CpuBackend(1, ops.name)))
    assert_allclose(found, attend(REFERENCE), atol=3e-5, equal_nan=False)


def test_a_ring_must_hold_all_that_a_block_sees(ops):
    x, ring = np.zeros((9, 10), np.float32), np.zeros((1, ops.page_bytes(1, 10)), np.uint8)
    for slot, window in (0, 57), (1, 56):
        with pytest.raises(ValueError, match="needs"):
            ops.attention(x, x, x, 10, ring, ops.batch([Segment(9, 0, slot, [0])]), AttentionMask(window=window))


def test_a_shortlist_has_the_same_logits_and_no_others(ops, rng):
    w, x = weight(rng, "NVFP4", 50, 32), normal(rng, 2, 32)
    expected = np.where(np.isin(np.arange(50), [*range(8), 17, 49]), ops.linear(x, ops.matrix(w)), -np.inf)
    assert_array_equal(ops.shortlist(x, w, 8, [49, 17]), expected)


def test_the_kv_cache_rounds_as_float16_does_and_saturates(ops, rng):
    v = (normal(rng, 1, 2000) * 10.0 ** rng.uniform(-9, 6, 2000)).astype("f")
    v[0, :3] = 1 + 2**-11, 1 + 3 * 2**-11, 2**-14 - 2**-26
    pages = np.zeros((1, ops.page_bytes(1, 2000)), np.uint8)
    result = ops.attention(v * 0, v * 0, v, 2000, pages, ops.batch([Segment(1, 0, 0, [0])]))
    assert_array_equal(result, v.clip(-65504, 65504).astype(np.float16))


@pytest.mark.parametrize("count", [1, 5, 1003, 20011])
def test_sample(ops, rng, count):
    logits = np.round(normal(rng, 12, count) * 3, 1)  # with ties
    logits[::2, 1::3] = -np.inf
    settings = itertools.product(range(12), [0, 0.3, 1, 5], [0, 1, 40], [0, 0.53, 0.951, 1])
    for key, (row, temperature, top_k, top_p) in enumerate(settings):
        arguments = (logits[row], temperature, top_k, top_p, key * 0x1234_5678_9ABC_DEF1 % 2**64)
        assert ops.draw(*arguments) == REFERENCE.draw(*arguments)
    assert ops.draw(logits[0] * np.nan, 1, 0, 1, 0) == -1


def test_ops_that_are_put_off_give_the_same_and_a_failure_leaves_none_behind(ops, rng):
    w, x, batch = ops.matrix(weight(rng, "FP8", 32, 32)), normal(rng, 2, 32), ops.batch([Segment(2, 0, 0, [0])])

    def layers():
        return ops.add(ops.linear(ops.relu2(x + 1), w), ops.linear(x * 2, w))

    with pytest.raises(ValueError, match="needs"):
        ops.queued(lambda *_: [ops.add(layers(), x[:1])], [0, 0], batch)
    assert_array_equal(*ops.queued(lambda *_: [layers()], [0, 0], batch), layers())


def test_a_change_to_the_bits_comes_with_a_new_arithmetic_version(rng):
    """Or state that users have saved would be resumed by kernels that would not have made it."""
    ops, x = CpuBackend(2, "portable"), normal(rng, 9, 64)
    for form in FORMATS:
        x = ops.rms_norm(ops.linear(x, ops.matrix(weight(rng, form, 64, 64))), np.ones(64, "f"), 1e-5)
    for form in ("Q4_0", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "MXFP4", "GGUF_NVFP4"):
        x = ops.linear(np.tile(x, 76), ops.matrix(dataclasses.replace(weight(rng, form, 64, 4864), scale=1.0)))
        x = ops.rms_norm(x, np.ones(64, "f"), 1e-5)
    batch, ones = ops.batch([Segment(9, 0, 0, [0])]), np.ones(2, "f")
    past, state, page = (np.zeros((1, size), np.uint8) for size in (768, 1024, ops.page_bytes(1, 64)))
    x = ops.silu_gate(x, ops.conv(x, x[:4], x[5], past, batch))
    x = ops.scan(x, x[:, :4], x[:, 4:8], x[:, :2], -ones, ones, ones, 1, state, batch)
    x = ops.delta(x[:, :4], x[:, 4:8], x, x[:, :2], x[:, 2:4], -ones, ones, 1, False, state, batch)
    digest = hashlib.sha256(np.hstack([ops.attention(x, x, x, 64, page, batch).view("B").reshape(1, -1), state, page]))
    assert (ARITHMETIC_VERSION, digest.hexdigest()[:16]) == (3, "219dae5121ae6668")


def test_bad_shapes_and_indices_never_reach_a_kernel(ops, rng):
    w, x = weight(rng, "NVFP4", 32, 32), normal(rng, 2, 32)
    batch, page = ops.batch([Segment(2, 0, 1, [1])]), np.zeros((1, ops.page_bytes(1, 32)), np.uint8)
    for call in (
        lambda: ops.linear(normal(rng, 2, 48), ops.matrix(w)),
        lambda: ops.matrix(Weight("NVFP4", w.data, w.block_scales[:-1])),
        lambda: ops.matrix(Weight("NVFP4", w.data)),
        lambda: ops.moe(x, ops.experts([w], [w]), (np.int32([[0], [1]]), x[:, :1])),
        lambda: ops.route(x, x[0], 33, True, 1),
        lambda: ops.batch([Segment(2, 63, 0, [0])]),
        lambda: ops.attention(x, x, x, 32, page, batch),
        lambda: ops.conv(x, x, x[0], np.zeros((1, 128), np.uint8), batch),
        lambda: ops.rms_norm(x, x[0], 1e-5, 5),
        lambda: ops.matrix(Weight("Q4_K", np.zeros((1, 150), np.uint8))),
        lambda: ops.experts([w], [w], [w, w]),
        lambda: ops.delta(x, x, x, x, x, x[0], x[0], 1, False, np.zeros((2, 128), np.uint8), batch),
        lambda: ops.rope(x, Rotary((1.0,) * 9), 16, batch),
        lambda: ops.sigmoid_gate(x, x[:, :2]),
        lambda: ops.unzip(x, 3),
    ):
        with pytest.raises(ValueError, match="needs"):
            call()
    with pytest.raises(TypeError):
        ops.relu2(x[:, ::2])
