"""The ops that take each row by itself, and those that choose tokens."""

import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from leyden.backends.base import Backend, Tensor
from leyden.backends.sampling import TOKEN_AMOUNT, Ragged, SamplingBatch
from leyden.checkpoint.formats import Floats
from leyden.selftest.product_checks import EXACT, REFERENCE
from leyden.selftest.results import expect_close, expect_same
from leyden.selftest.samples import normal


def rowwise(ops: Backend, width: int = 90) -> None:
    rng = np.random.default_rng(0)
    x, y, scales = 3 * normal(rng, 3, width), 3 * normal(rng, 3, width), normal(rng, width)
    cases: dict[str, Callable[[Backend, Tensor, Tensor], Tensor]] = {
        "add": lambda on, x, y: on.add(x, y),
        "relu2": lambda on, x, y: on.relu2(x),
        "silu_gate": lambda on, x, y: on.silu_gate(x, y),
        "sigmoid_gate": lambda on, x, y: on.sigmoid_gate(x, y),
        "one sigmoid gate": lambda on, x, y: on.sigmoid_gate(x, on.split(y, 5, 1, width - 6)[1]),
        "rms_norm": lambda on, x, y: on.rms_norm(x, on.constant(scales), 1e-5, groups=3),
        "rms_norm of a sum": lambda on, x, y: on.rms_norm(on.add(x, y), on.constant(scales), 1e-5),
        "rms_norm of a gate": lambda on, x, y: on.rms_norm(on.silu_gate(x, y), on.constant(scales), 1e-5, groups=2),
        "unzip and join": lambda on, x, y: on.join(*reversed(on.unzip(x, 5))),
        "take and stack": lambda on, x, y: on.stack([on.take(x, [2, 0]), on.take(y, range(1, 3))]),
    }
    for name, case in cases.items():
        expect_close(name, ops.fetch(case(ops, ops.constant(x), ops.constant(y))), case(REFERENCE, x, y), EXACT)

    # A paused step may compute a sum by itself, where a whole one leaves it to the norm.
    fused, apart = (ops.add(ops.constant(x), ops.constant(y)) for _ in range(2))
    ops.fetch(apart)
    norms = [ops.fetch(ops.rms_norm(total, ops.constant(scales), 1e-5)) for total in (fused, apart)]
    expect_same("a norm with its sum and after it", *norms)
    expect_same("that sum", ops.fetch(fused), ops.fetch(apart))


def _settings(rng: np.random.Generator) -> SamplingBatch:
    choices = list(itertools.product([0.3, 1.0], [0, 1, 7], [0.0, 0.53, 1.0], [0.0, 0.1]))
    temperature, top_k, top_p, min_p = map(np.array, zip((0.0, 0, 1.0, 0.0), *choices, strict=True))
    keys = rng.integers(0, 2**64, len(temperature), np.uint64)
    return SamplingBatch(temperature, top_k.astype(np.int32), top_p, min_p, np.full(len(keys), 1.7), keys)


def with_every_edit(rng: np.random.Generator, plain: SamplingBatch, logits: Floats) -> SamplingBatch:
    """Of the likeliest tokens, so that each matters."""
    rows, vocabulary = logits.shape
    best = np.argsort(-logits, axis=1, kind="stable")[:, :6].astype(np.int32)

    def amounts() -> Ragged | None:
        lists = [np.array([(token, rng.uniform(-3, 3)) for token in own[:4]], TOKEN_AMOUNT) for own in best]
        return Ragged.of([None if row % 3 == 1 else own for row, own in enumerate(lists)])

    allowed = rng.random((rows, vocabulary)) < 0.5
    allowed[1] = False  # so that nothing can be drawn
    masks = [mask if row % 4 else None for row, mask in enumerate(np.packbits(allowed, axis=1, bitorder="little"))]
    repeated = Ragged.of([own[[0, 2, 2, 5]] for own in best])
    return replace(plain, bias=amounts(), repeated=repeated, penalties=amounts(), masks=Ragged.of(masks))


def _with_many_ties(rng: np.random.Generator, rows: int, vocabulary: int) -> Floats:
    return (np.round(8 * normal(rng, rows, vocabulary)) / 4).astype(np.float32)


def sample(ops: Backend, vocabulary: int = 263) -> None:
    rng = np.random.default_rng(0)
    plain = _settings(rng)
    logits = _with_many_ties(rng, len(plain.keys), vocabulary)
    logits[::2, 1::3] = -np.inf
    edited = with_every_edit(rng, plain, logits)

    on_device = ops.constant(logits)
    for name, settings in (("edited", edited), ("plain", plain)):
        expect_same(f"{name} draws", ops.sample(on_device, settings), REFERENCE.sample(logits, settings))
    not_numbers = ops.constant(np.full_like(logits[:2], np.nan))
    expect_same("a draw from NaN", ops.sample(not_numbers, plain.select([0, 1])), np.full(2, -1))


def logprobs(ops: Backend, vocabulary: int = 263) -> None:
    logits = _with_many_ties(np.random.default_rng(0), 3, vocabulary)
    logits[1, 3:] = -np.inf
    tokens = [0, 1, vocabulary - 1]
    found = ops.logprobs(ops.constant(logits), tokens, 5)
    expected = REFERENCE.logprobs(logits, tokens, 5)
    expect_same("the likeliest tokens", found.top_ids, expected.top_ids)
    expect_close("their logprobs", found.top_values[::2], expected.top_values[::2], EXACT)
    expect_same("those of impossible tokens", found.top_values[1, 3:], expected.top_values[1, 3:])
    expect_close("the chosen tokens' logprobs", found.chosen, expected.chosen, EXACT)
