"""Compiling for GPUs that are not here. These are the likeliest to fail; `leyden selftest --compile` takes them all."""

import dataclasses
import json

import pytest

from leyden.backends.gpu.devices.base import TARGETS
from tests.running import invoke

MATRIX_INSTRUCTIONS = {
    "sm_80": "HMMA", "sm_89": "HMMA", "sm_90": "HGMMA", "sm_100": "UTCHMMA", "sm_120": "HMMA",
    "gfx1151": "v_wmma_f32_16x16x16_bf16",
}  # fmt: skip


@pytest.fixture
def selftest(triton):
    import leyden.selftest.compiling
    import leyden.selftest.variants

    return leyden.selftest


def format_of(launch):
    return getattr(launch.constants.get("PACKING"), "format", None)


def first_of_each_kernel(launches):
    return list({launch.kernel: launch for launch in reversed(launches)}.values())


def compiled(selftest, monkeypatch, target, launches, status=0):
    monkeypatch.setattr(selftest.variants, "variants", lambda target: launches)
    return json.loads(invoke("selftest", "--compile", target, "--json", status=status).stdout)


def test_every_kernel_compiles_for_an_h100_within_the_budgets(selftest, monkeypatch):
    launches = selftest.variants.variants(TARGETS["sm_90"])
    products = [own for own in launches if own.kernel == "products.linear" and format_of(own) in ("NVFP4", "FP8")]
    in_a_ring = first_of_each_kernel(
        [own for own in launches if own.constants.get("RING") or own.constants.get("SINKS")]
    )
    assert len(in_a_ring) == 3
    report = compiled(selftest, monkeypatch, "sm_90", products + first_of_each_kernel(launches) + in_a_ring)
    assert 250 < report["launches_a_token"] <= 300
    for launch, variant in zip(products, report["variants"], strict=False):
        assert 2 < variant["binary"]["instructions_a_weight"] <= {"NVFP4": 7, "FP8": 5}[format_of(launch)]
        assert variant["binary"]["matrix_instructions"] == ["HGMMA"]


@pytest.mark.parametrize("target", sorted(TARGETS.keys() - {"sm_90"}))
def test_attention_and_each_tile_of_a_product_compile_for_the_others(selftest, monkeypatch, target):
    launches = selftest.variants.variants(TARGETS[target])
    products = [own for own in launches if own.kernel == "products.linear" and format_of(own) == "NVFP4"]
    attention = next(own for own in launches if own.kernel == "attention.attend")
    *variants, _ = compiled(selftest, monkeypatch, target, [*products, attention])["variants"]
    assert len(variants) > 1
    assert {name for own in variants for name in own["binary"]["matrix_instructions"]} == {MATRIX_INSTRUCTIONS[target]}


def test_a_tile_that_spills_or_takes_another_instruction_fails(selftest, monkeypatch):
    launches = selftest.variants.variants(TARGETS["sm_90"])
    product = next(own for own in launches if own.kernel == "products.linear")
    narrow = dataclasses.replace(product, constants={**product.constants, "OUTPUTS": 16})
    huge = dataclasses.replace(product, constants={**product.constants, "OUTPUTS": 128, "TOKENS": 256}, stages=8)
    problems = "\n".join(compiled(selftest, monkeypatch, "sm_90", [product, narrow, huge], status=1)["problems"])
    for words in ("it spills", "bytes of shared memory", "FP8 by bfloat16 has ['HGMMA'] in runs of [2] and ['HMMA']"):
        assert words in problems
