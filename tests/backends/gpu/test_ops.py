"""The self-test's checks in the interpreter: each op against the reference, and to the bit across tiles and cuts."""

import pytest

from leyden.backends.gpu.devices.base import TARGETS
from leyden.selftest.catalogue import SHORT


@pytest.mark.parametrize("name", SHORT)
def test_with_an_h100s_tiles(interpreter, name):
    SHORT[name](interpreter(TARGETS["sm_90"]))


@pytest.mark.parametrize("name", ["embed NVFP4", "embed FP8", "embed Q8_0", "embed Q4_0", "shortlist"])
@pytest.mark.parametrize("target", ["sm_89", "gfx1151"])
def test_with_other_gpus_packings(interpreter, target, name):
    SHORT[name](interpreter(TARGETS[target]))
