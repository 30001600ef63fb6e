"""What only the AMX tier does: how it rounds inputs, and that its kernel without tiles gives the tiles' bits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from leyden.backends.cpu import _kernels
from leyden.backends.cpu.backend import CpuBackend
from leyden.checkpoint.formats import Weight
from tests.backends.cpu.test_kernels import REFERENCE, normal, unaligned, weight

pytestmark = pytest.mark.skipif("amx" not in _kernels.tiers(), reason="the checked build runs these, emulated")


@pytest.fixture
def ops():
    return CpuBackend(2, "amx")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def of_any_size(rng, rows, columns):
    """Tokens from 1e-25 to 1e25, with blocks up to a million times apart."""
    tokens = 10.0 ** rng.uniform(-25, 25, (rows, 1))
    blocks = np.repeat(10.0 ** rng.uniform(-6, 0, (rows, columns // 16)), 16, axis=1)
    return (normal(rng, rows, columns) * tokens * blocks).astype(np.float32)


@pytest.mark.parametrize("seed", range(6))
def test_a_few_tokens_of_nvfp4_get_the_bits_that_they_get_among_many(ops, seed):
    rng = np.random.default_rng(seed)
    rows, blocks = rng.integers(1, 50), rng.integers(1, 60)
    codes, scales = (rng.integers(0, top, (rows, n * blocks), np.uint8) for top, n in ((256, 8), (127, 1)))
    matrix = ops.matrix(Weight("NVFP4", unaligned(codes), unaligned(scales), 0.01))
    x = of_any_size(rng, 20, 16 * blocks)
    x[0] = 0
    x[1, 16:] *= np.float32(1e-20)
    x[2, :16] = 255.5  # which would round to 256 in steps of 1
    among_many = ops.linear(x, matrix)
    few = [ops.linear(part, matrix) for part in np.split(x, [1, 3, 6, 10, 11, 12, 16])]
    assert_array_equal(np.concatenate(few).view("I"), among_many.view("I"))
    assert np.isfinite(among_many).all()


def test_inputs_of_nvfp4_are_rounded_to_the_nearest_multiple_of_their_blocks_step(ops, rng):
    twos = 2 * np.eye(64, dtype=np.uint8)
    identity = Weight("NVFP4", twos[:, ::2] | twos[:, 1::2] << 4, np.full((64, 4), 0x38, np.uint8))
    x = of_any_size(rng, 40, 64)
    peaks = np.repeat(np.abs(x).reshape(40, 4, 16).max(axis=2), 16, axis=1).astype(float)
    step = 2 ** (np.floor(np.log2(peaks / 255.5)) + 1)
    assert_array_equal(ops.linear(x, ops.matrix(identity)), np.rint(x / step) * step)


def test_inputs_of_fp8_keep_17_bits(ops, rng):
    x = of_any_size(rng, 40, 160)
    assert_allclose(ops.linear(x, ops.matrix(Weight("FP8", 0x38 * np.eye(160, dtype=np.uint8)))), x, rtol=2**-17)


@pytest.mark.parametrize(("exact", "tolerance"), [(False, 2**-17), (True, 0)])
def test_inputs_of_bf16_keep_17_bits_or_all(ops, rng, exact, tolerance):
    x, identity = of_any_size(rng, 40, 160), Weight("BF16", (0x3F80 * np.eye(160, dtype="H")).view("B"))
    assert_allclose(ops.linear(x, ops.matrix(identity, exact)), x, rtol=tolerance)


@pytest.mark.parametrize("form", ["NVFP4", "FP8", "BF16"])
def test_tokens_too_many_for_one_task_are_shared_out(ops, rng, form):
    w, x = weight(rng, form, 3, 3200), normal(rng, 70, 3200)
    whole, expected = ops.linear(x, ops.matrix(w)), REFERENCE.linear(x, w)
    assert np.linalg.norm(whole - expected) < 0.005 * np.linalg.norm(expected)
    assert_array_equal(ops.linear(x[-9:], ops.matrix(w)), whole[-9:])


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("tokens", [2, 9])
def test_an_input_that_is_not_finite_spoils_its_whole_token_and_no_other(ops, rng, bad, tokens):
    x = normal(rng, tokens, 48)
    x[1, 40] = bad
    for form in ("NVFP4", "FP8", "BF16"):
        spoilt = np.isnan(ops.linear(x, ops.matrix(weight(rng, form, 5, 48))))
        assert spoilt.tolist() == [[token == 1] * 5 for token in range(tokens)]
