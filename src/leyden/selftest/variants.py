"""The launches that stand for all that the back end makes, gathered by running it on a device that only takes notes.

A kernel is compiled for each model's sizes. These are Lightning's in every format, its drafters', Qwen's and a Llama's.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from leyden.backends.gpu.backend import GpuBackend
from leyden.backends.gpu.devices.base import Launch, Pointer, Target
from leyden.backends.gpu.devices.jit import kernel_named
from leyden.backends.gpu.devices.null import NullDevice
from leyden.backends.gpu.dry_run import UnfilledMatrices
from leyden.checkpoint.formats import Format
from leyden.selftest import row_checks, samples, shapes
from leyden.selftest.step_checks import Sequences, greedy

_ROWS = (1, 64, 256, 8192)  # between them they have every tile
_FEW_LAYERS = shapes.LIGHTNING.changed(hybrid_override_pattern="ME*")
_OTHER_FORMATS: tuple[Format, ...] = ("F16", "F32", "Q8_0", "Q4_0")


def variant_of(launch: Launch) -> tuple[object, ...]:
    """Equal for launches that Triton gives one binary."""
    parameters = kernel_named(launch.kernel).params
    arguments: list[object] = []
    for parameter, value in zip(parameters, launch.arguments, strict=False):
        if isinstance(value, Pointer):
            arguments.append((value.dtype, value.data_ptr() % 16 == 0))
        elif isinstance(value, int) and not parameter.do_not_specialize:
            arguments.append(value % 16 == 0)
    return launch.kernel, *arguments, *launch.constants.items(), launch.warps, launch.stages


def _of_a_model(shape: shapes.Shape, target: Target, with_predictor: bool, narrow_kv: bool = False) -> list[Launch]:
    device = NullDevice(target)
    model, ops = shapes.build(shape, device, UnfilledMatrices(device), narrow_kv)
    predictor = model.load_predictor() if with_predictor else None
    run = Sequences(model, ops, 1, max(_ROWS))
    for rows in _ROWS:
        tokens = [0] * rows
        batch = ops.batch([run.segment(0, 0, rows)])
        (hidden,) = run.layers(tokens, batch)
        ops.sample(model.logits(ops.take(hidden, range(min(rows, ops.logit_rows)))), greedy(min(rows, ops.logit_rows)))
        if predictor:
            predictor.remember(tokens, hidden, run.state, batch)
        if predictor and rows <= ops.logit_rows:
            ops.sample(predictor.logits(predictor.forward(tokens, hidden, run.state, batch), []), greedy(rows))
    return device.launches


def _of_a_drafter(shape: shapes.Shape, target: Target, narrow_kv: bool) -> list[Launch]:
    device = NullDevice(target)
    model, ops = shapes.build(_FEW_LAYERS, device, UnfilledMatrices(device), narrow_kv)
    drafter = shapes.build_drafter(shape, _FEW_LAYERS, model, ops)
    run = Sequences(model, ops, 1, max(_ROWS))
    for rows in _ROWS:
        tokens = [0] * rows
        batch = ops.batch([run.segment(0, 0, rows)])
        drafter.remember(tokens, ops.join(*[model.embed(tokens)] * len(drafter.config.taps)), run.state, batch)
        if rows <= ops.logit_rows:
            shortlist = drafter.shortlist([])
            logits = drafter.logits(drafter.forward(tokens, run.state, batch), shortlist)
            ops.sample(drafter.markov(logits, tokens, shortlist) if drafter.markov else logits, greedy(rows))
    return device.launches


def _of_loading_and_sampling(target: Target) -> list[Launch]:
    device = NullDevice(target)
    ops = GpuBackend(device)
    rng = np.random.default_rng(0)
    for format in samples.FORMATS:
        ops.embed(samples.weight(rng, format, 64, 2688), [0])
    vocabulary = shapes.LIGHTNING.settings["vocab_size"]
    logits = samples.normal(rng, 2, vocabulary)
    ops.sample(ops.constant(logits), row_checks.with_every_edit(rng, greedy(2), logits))
    ops.logprobs(ops.constant(logits), [0, 0], 5)
    return device.launches


def _all_launches(target: Target) -> Iterator[Launch]:
    yield from _of_a_model(_FEW_LAYERS, target, with_predictor=True)
    yield from _of_a_model(_FEW_LAYERS, target, with_predictor=False, narrow_kv=True)
    yield from _of_a_model(shapes.QWEN, target, with_predictor=True)
    yield from _of_a_model(shapes.QWEN, target, with_predictor=False, narrow_kv=True)
    for narrow_kv in (False, True):
        yield from _of_a_model(shapes.LLAMA, target, with_predictor=False, narrow_kv=narrow_kv)
        for drafter in (shapes.DFLASH, shapes.DSPARK):
            yield from _of_a_drafter(drafter, target, narrow_kv)
    for format in _OTHER_FORMATS:
        shape = replace(_FEW_LAYERS, formats={"gate": "F32", "": format})
        yield from _of_a_model(shape, target, with_predictor=False)
    yield from _of_loading_and_sampling(target)


def variants(target: Target) -> list[Launch]:
    """Lightning's first."""
    found: dict[object, Launch] = {}
    for launch in _all_launches(target):
        found.setdefault(variant_of(launch), launch)
    return list(found.values())


def launches_a_token(target: Target) -> int:
    """Of all of Lightning, from one token to the next."""
    device = NullDevice(target)
    model, ops = shapes.build(shapes.LIGHTNING, device, UnfilledMatrices(device))
    run = Sequences(model, ops, 1, 2)
    (hidden,) = ops.queued(run.layers, [0], ops.batch([run.segment(0, 1, 1)]))
    ops.sample(model.logits(ops.take(hidden, [0])), greedy(1))
    return len(device.launches)
