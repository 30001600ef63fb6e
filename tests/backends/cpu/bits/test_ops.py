"""A change to the bits of any op, in any tier, comes with a new ARITHMETIC_VERSION, by which saved state is keyed.

Here that is checked for the tiers of this CPU. test_checked_build.py runs this file on every x86 tier, emulated,
and test_arm.py checks the same cases under qemu.

The pins hold on any machine. The tiers use no approximate instruction. The system's maths library is called only in
double precision, and the result rounded to a float: in these cases, its last bits never decide that rounding.
"""

import re

import pytest

from leyden.backends.base import Backend
from leyden.backends.cpu import _kernels
from tests.backends.cpu.bits import cases, pins
from tests.backends.cpu.emulated import CSRC

# These measure, allocate or move values, and compute none.
NOT_ARITHMETIC = {
    "batch", "constant", "fetch", "finish", "join", "kernel_seconds", "logit_rows", "name", "page_bytes", "probe",
    "queued", "split", "stack", "store", "take",
}  # fmt: skip
PINNED_WITH = {"matrix": "linear", "experts": "moe", "commit": "scan", "logprobs": "log_softmax"}


@pytest.mark.parametrize("tier", _kernels.tiers())
def test_the_bits_are_those_of_this_arithmetic_version(tier):
    pins.check(tier, cases.digests(tier))


@pytest.mark.parametrize(("tier", "plainer"), [("avxvnni", "avx2"), ("i8mm", "neon")])
def test_wider_integer_products_change_no_bit(tier, plainer):
    assert pins.read()[tier] == pins.read()[plainer]


def test_so_are_the_sizes_that_define_them():
    """A case shows a change to one of these only at some widths and lengths."""
    source = (CSRC / "tiers/arithmetic.h").read_text()
    sizes = dict(re.findall(r"^constexpr \w+ (\w+) = (.+?);", source, re.MULTILINE))
    assert len(sizes) == source.count("constexpr")
    pins.check("sizes", sizes)


def test_every_op_has_a_case():
    """Or add one to cases.py. A new weight format gets its cases by itself, and then lacks their pins."""
    kernels = re.findall(r"\(\*(\w+)\)\(Pool&", (CSRC / "kernels.h").read_text())
    methods = [name for name in dir(Backend) if not name.startswith("_")]
    ops = {*kernels, *methods} - NOT_ARITHMETIC
    assert {PINNED_WITH.get(op, op) for op in ops} == {name.split()[0] for name in cases.CASES}


def test_every_tier_has_every_pin():
    """Also those that this machine cannot run."""
    tiers = re.findall(r"(\w+) \{ extern const Kernels", (CSRC / "tiers/select.cpp").read_text())
    assert set(_kernels.tiers()) <= set(tiers)
    for tier in tiers:
        assert pins.read().get(tier, {}).keys() == cases.CASES.keys(), tier
