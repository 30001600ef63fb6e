"""The checks by name."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeAlias

from leyden.backends.base import AttentionMask
from leyden.backends.gpu.backend import GpuBackend
from leyden.backends.gpu.devices.base import Device
from leyden.backends.gpu.layout import SPAN_TOKENS, SPANS_A_DOUBLING
from leyden.selftest import product_checks, row_checks, sequence_checks, shapes, step_checks
from leyden.selftest.results import Outcome, attempt
from leyden.selftest.samples import FORMATS

Check: TypeAlias = Callable[[Device], None]


def _of_ops(check: Callable[..., None], *arguments: object, **sizes: object) -> Check:
    return lambda device: check(GpuBackend(device), *arguments, **sizes)


def _attention(device: Device, narrow_kv: bool, **sizes: int) -> None:
    sequence_checks.attention(GpuBackend(device, narrow_kv), narrow_kv, **sizes)


def _steps(device: Device, shape: shapes.Shape, prompt_tokens: int, streams: int) -> None:
    step_checks.steps(*shapes.build(shape, device), prompt_tokens, streams)


# Small and odd sizes, which reach every mask. They are the self-test, and the interpreter can afford them.
SHORT: dict[str, Check] = {
    **{f"linear {format}": _of_ops(product_checks.linear, format) for format in FORMATS},
    **{f"embed {format}": _of_ops(product_checks.embed, format) for format in FORMATS},
    "exact linear": _of_ops(product_checks.exact_linear),
    "joint products": _of_ops(product_checks.joint_products),
    "shortlist": _of_ops(product_checks.shortlist),
    "experts NVFP4, with a shared one": _of_ops(product_checks.experts, "NVFP4", gated=False, shared=True),
    "experts F32, with a shared one apart": _of_ops(product_checks.experts, "F32", gated=False, shared=True, inner=28),
    "experts Q4_0, gated": _of_ops(product_checks.experts, "Q4_0", gated=True, shared=False, inner=96),
    "rows": _of_ops(row_checks.rowwise),
    "conv": _of_ops(sequence_checks.conv),
    "scan": _of_ops(sequence_checks.scan),
    "delta": _of_ops(sequence_checks.delta, tiled=False),
    "delta, tiled": _of_ops(sequence_checks.delta, tiled=True),
    "previous": _of_ops(sequence_checks.previous),
    "rope": _of_ops(sequence_checks.rope),
    "attention": partial(_attention, narrow_kv=False),
    "attention, int8": partial(_attention, narrow_kv=True),
    "attention within a block": _of_ops(sequence_checks.block_attention, AttentionMask(causal=False), kv_heads=1),
    "attention in a window": _of_ops(sequence_checks.block_attention, AttentionMask(window=50)),
    "sample": _of_ops(row_checks.sample),
    "logprobs": _of_ops(row_checks.logprobs),
    "steps": partial(_steps, shape=shapes.SMALL_LIGHTNING, prompt_tokens=18, streams=3),
}

_FIRST_DOUBLING = 2 * SPANS_A_DOUBLING * SPAN_TOKENS
_FEW_LAYERS = shapes.LIGHTNING.changed(hybrid_override_pattern="MEM*E")
# Published sizes, which are compiled into other binaries. Only a GPU can afford them.
FULL_SIZE: dict[str, Check] = {
    "Lightning's steps": partial(_steps, shape=_FEW_LAYERS, prompt_tokens=8192, streams=100),
    "Qwen's steps": partial(_steps, shape=shapes.QWEN, prompt_tokens=6144, streams=40),
    "Lightning's linear NVFP4": _of_ops(product_checks.linear, "NVFP4", 2688, 3712),
    "Lightning's linear FP8": _of_ops(product_checks.linear, "FP8", 2688, 4096),
    "Lightning's linear BF16": _of_ops(product_checks.linear, "BF16", 2688, 4096),
    "Lightning's experts": _of_ops(product_checks.experts, "NVFP4", gated=False, shared=True, width=2688, inner=1856),
    "Qwen's experts": _of_ops(product_checks.experts, "NVFP4", gated=True, shared=False, width=2048, inner=512),
    "Lightning's rows": _of_ops(row_checks.rowwise, 2700),
    "Lightning's conv": _of_ops(sequence_checks.conv, 6144),
    "Lightning's scan": _of_ops(sequence_checks.scan, heads=64, head_dim=64, groups=8, state_size=128),
    "Qwen's delta": _of_ops(sequence_checks.delta, False, heads=32, head_dim=128, key_heads=16, key_dim=128),
    "Lightning's attention": partial(_attention, narrow_kv=False, heads=32, head_dim=128, context=_FIRST_DOUBLING),
    "Lightning's attention, int8": partial(_attention, narrow_kv=True, heads=32, head_dim=128),
    "Qwen's attention": partial(_attention, narrow_kv=False, heads=16, head_dim=256, context=_FIRST_DOUBLING + 1024),
    "DFlash's attention": _of_ops(sequence_checks.block_attention, AttentionMask(causal=False), 32, 2, 128, 4096),
    "DSpark's attention": _of_ops(sequence_checks.block_attention, AttentionMask(window=1024), 32, 2, 128, 4096),
    "Lightning's sample": _of_ops(row_checks.sample, 131072),
    "Lightning's logprobs": _of_ops(row_checks.logprobs, 131072),
}


def run(device: Device, names: Iterable[str]) -> Iterator[Outcome]:
    checks = SHORT | FULL_SIZE
    for name in names:
        yield attempt(name, partial(checks[name], device))
