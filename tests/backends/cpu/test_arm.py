"""The Arm tiers, cross-compiled and run under qemu: against the reference, and whole against token by token.

On an Arm machine test_kernels.py runs them directly.
"""

import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from leyden.backends.base import Segment
from leyden.backends.cpu import _kernels
from tests.backends.cpu.test_kernels import BLOCK_FORMATS, REFERENCE, normal, on_the_8_bit_grid, weight
from tests.conftest import unavailable

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="this is an Arm machine")
HERE = Path(__file__).parent
CSRC = HERE.parents[2] / "csrc"
COMPILER = "aarch64-linux-gnu-g++"


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    if not (shutil.which(COMPILER) and shutil.which("qemu-aarch64")):
        unavailable(f"{COMPILER} or qemu-aarch64 is missing")
    folder = tmp_path_factory.mktemp("arm")
    sources = [*(CSRC / f"tiers/{name}.cpp" for name in ("neon", "portable", "select")), CSRC / "runtime/pool.cpp"]
    command = [COMPILER, "-std=c++20", "-O2", "-ffp-contract=off", "-Wall", "-Werror", f"-I{CSRC}", "-c"]
    with ThreadPoolExecutor(2) as pool:
        list(
            pool.map(
                lambda s: subprocess.run([*command, s], cwd=folder, check=True), [*sources, HERE / "arm_driver.cpp"]
            )
        )
    subprocess.run([COMPILER, "-static", "-pthread", *folder.glob("*.o"), "-o", folder / "driver"], check=True)
    return folder / "driver"


@pytest.fixture(params=[("neoverse-n1", "neon"), ("cortex-a72", "portable")], ids=lambda pair: pair[1])
def check(request, driver):
    cpu, tier = request.param

    def run(op, *arguments):
        arrays = [np.ascontiguousarray(np.atleast_2d(argument)).view(np.uint8) for argument in arguments]
        data = b"".join(np.int64(array.shape).tobytes() + array.tobytes() for array in arrays)
        result = subprocess.run(["qemu-aarch64", "-cpu", cpu, driver, op], input=data, capture_output=True, check=True)
        assert result.stderr.decode() == tier
        return np.frombuffer(result.stdout, np.float32)

    def compare(op, expected, tolerance, x, *others):
        whole, *chunked = (run(op, x, np.zeros_like(expected), chunk, *others) for chunk in (len(x), 1, 4))
        assert_allclose(whole, expected.ravel(), atol=tolerance, rtol=tolerance)
        assert_array_equal(chunked, [whole, whole])

    return compare


@pytest.mark.parametrize("form", ["F32", "F16", "BF16", "SCALED_BF16", "FP8", "NVFP4", "positive NVFP4"])
def test_linear(check, form):
    rng, name = np.random.default_rng(0), form.split()[-1]
    w, x = weight(rng, name.removeprefix("SCALED_"), 21, 2128), on_the_8_bit_grid(rng, 11, 2128)
    x = np.abs(x) if "positive" in form else x
    scales = np.zeros((21 * (name == "SCALED_BF16"), 4), np.uint8) if w.block_scales is None else w.block_scales
    tolerance = 5e-3 if name in ("SCALED_BF16", "FP8") else 2e-5
    check(
        "linear", REFERENCE.linear(x, w), tolerance, x, _kernels.Format[name].value, w.data, scales, np.float32(w.scale)
    )


@pytest.mark.parametrize("form", BLOCK_FORMATS)
def test_linear_in_blocks(check, form):
    w = weight(rng := np.random.default_rng(0), form, 5, 544)
    x, no_scales = on_the_8_bit_grid(rng, 14, w.decode().shape[1], block=32), np.zeros((0, 4), np.uint8)
    check(
        "linear", REFERENCE.linear(x, w), 2e-5, x, _kernels.Format[form].value, w.data, no_scales, np.float32(w.scale)
    )


@pytest.mark.parametrize(("narrow", "tolerance"), [(0, 3e-5), (1, 3e-2)])
def test_attention(check, narrow, tolerance):
    rng = np.random.default_rng(0)
    q, k, v = (normal(rng, 270, width).astype("e").astype("f") for width in (63, 21, 21))
    pages, batch = np.zeros((5, REFERENCE.page_bytes(1, 21)), np.uint8), REFERENCE.batch([Segment(270, 0, 0, range(5))])
    check("attention", REFERENCE.attention(q, k, v, 21, pages, batch), tolerance, q, k, v, narrow)


def test_a_mamba_mixer(check):
    rng, batch = np.random.default_rng(0), REFERENCE.batch([Segment(9, 0, 0, [0])])
    x, taps, bias, b, c, dt = (normal(rng, *shape) for shape in ((9, 42), (4, 42), (42,), (9, 5), (9, 5), (9, 2)))
    a, past, state = np.float32([-0.3, -2]), np.zeros((1, 4 * 3 * 42), np.uint8), np.zeros((1, 4 * 5 * 42), np.uint8)
    y = REFERENCE.scan(REFERENCE.conv(x, taps, bias, past, batch), b, c, dt, a, a, a, 1, state, batch)
    expected = REFERENCE.rms_norm(REFERENCE.silu_gate(y, x), bias, 1e-5)
    check("mamba", expected, 2e-5, x, taps, bias, b, c, dt, a, past, state, x)


def test_the_delta_rule(check):
    rng, batch = np.random.default_rng(0), REFERENCE.batch([Segment(9, 0, 0, [0])])
    q, k, v, dt = (normal(rng, 9, width) for width in (5, 5, 22, 2))
    a, state = np.float32([-0.3, -2]), np.zeros((1, 4 * 5 * 22), np.uint8)
    check("delta", REFERENCE.delta(q, k, v, dt, dt, a, a, 1, False, state, batch), 2e-5, v, q, k, dt, a, state)
