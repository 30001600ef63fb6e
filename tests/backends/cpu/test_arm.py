"""The Arm tiers, cross-compiled and run under qemu: against the reference, and whole against token by token.

On an Arm machine test_kernels.py runs them directly.
"""

import itertools
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from leyden.backends.cpu.backend import CpuBackend
from tests.backends.cpu import emulated
from tests.backends.cpu.bits import cases, pins
from tests.backends.cpu.test_kernels import BLOCK_FORMATS, REFERENCE, feed, normal, on_the_8_bit_grid, weight
from tests.conftest import program


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def check(ops, op, inputs, tolerance, part_bytes=lambda _: 0):
    def run(backend, chunk):
        return feed(backend, op, part_bytes(backend), [inputs], itertools.repeat(chunk))

    whole = run(ops, len(inputs[0]))
    assert_allclose(whole, run(REFERENCE, len(inputs[0])), atol=tolerance, rtol=tolerance, equal_nan=False)
    assert_array_equal(run(ops, 1), whole)
    assert_array_equal(run(ops, 4), whole)


def linear_by(w, exact=True):
    return lambda backend, x, state, batch: backend.linear(x, backend.matrix(w, exact))


def test_clang_compiles_the_tiers_for_a_macs_cpu(tmp_path):
    program(emulated.COMPILER)  # for its headers
    flags = ["--target=aarch64-linux-gnu", "-mcpu=apple-m1", "-std=c++20", "-Wall", "-Werror", f"-I{emulated.CSRC}"]
    subprocess.run([program("clang++"), *flags, "-c", emulated.CSRC / "tiers/neon.cpp"], cwd=tmp_path, check=True)


def test_the_bits_are_those_of_this_arithmetic_version(arm_tier):
    pins.check(arm_tier, cases.digests(arm_tier))


@pytest.mark.parametrize("form", ["F32", "F16", "BF16", "SCALED_BF16", "FP8", "FP8_BLOCKS", "NVFP4", "positive NVFP4"])
def test_linear(arm_tier, rng, form):
    name = form.split()[-1]
    w, x = weight(rng, name.removeprefix("SCALED_"), 21, 2128), on_the_8_bit_grid(rng, 11, 2128)
    x = np.abs(x) if "positive" in form else x
    tolerance = 5e-3 if name in ("SCALED_BF16", "FP8", "FP8_BLOCKS") else 2e-5
    check(CpuBackend(2, arm_tier), linear_by(w, exact=name != "SCALED_BF16"), [x], tolerance)


@pytest.mark.parametrize("form", BLOCK_FORMATS)
def test_linear_in_blocks(arm_tier, rng, form):
    w = weight(rng, form, 5, 544)
    x = on_the_8_bit_grid(rng, 14, w.decode().shape[1], block=32)
    check(CpuBackend(2, arm_tier), linear_by(w), [x], 2e-5)


@pytest.mark.parametrize(("narrow", "tolerance"), [(False, 3e-5), (True, 3e-2)])
def test_attention(arm_tier, rng, narrow, tolerance):
    inputs = [normal(rng, 270, width).astype("e").astype("f") for width in (63, 21, 21)]

    def attention(backend, q, k, v, pages, batch):
        return backend.attention(q, k, v, 21, pages, batch)

    check(CpuBackend(2, arm_tier, narrow), attention, inputs, tolerance, lambda backend: backend.page_bytes(1, 21))


def test_a_mamba_mixer(arm_tier, rng):
    x, taps, bias, b, c, dt = (normal(rng, *shape) for shape in ((9, 42), (4, 42), (42,), (9, 5), (9, 5), (9, 2)))
    a = np.float32([-0.3, -2])
    conv_bytes, scan_bytes = 4 * 3 * 42, 4 * 5 * 42

    def mixer(backend, x, b, c, dt, state, batch):
        y = backend.conv(x, taps, bias, state[:, :conv_bytes], batch)
        y = backend.scan(y, b, c, dt, a, a, a, 1, state[:, conv_bytes:], batch)
        return backend.rms_norm(backend.silu_gate(y, x), bias, 1e-5)

    check(CpuBackend(2, arm_tier), mixer, [x, b, c, dt], 2e-5, lambda _: conv_bytes + scan_bytes)


def test_the_delta_rule(arm_tier, rng):
    inputs = [normal(rng, 9, width) for width in (5, 5, 22, 2)]
    a = np.float32([-0.3, -2])

    def delta(backend, q, k, v, dt, state, batch):
        return backend.delta(q, k, v, dt, dt, a, a, 1, False, state, batch)

    check(CpuBackend(2, arm_tier), delta, inputs, 2e-5, lambda _: 4 * 5 * 22)
