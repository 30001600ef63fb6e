"""Launching the sampling kernels. Only token ids and logprobs come back to the host."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from leyden.backends.gpu import layout, rowwise, tiles
from leyden.backends.gpu.devices.base import Pointer
from leyden.backends.gpu.stream import Rows, Stream
from leyden.backends.sampling import Ragged, SamplingBatch, TopLogprobs

_BLOCK = 4096  # logits at a time
_EDITS_BLOCK = 1024


def draw(stream: Stream, logits: Rows, settings: SamplingBatch) -> Pointer:
    """An int32 for each row."""
    for edit, lists in (("bias", settings.bias), ("repeated", settings.repeated), ("penalties", settings.penalties)):
        if lists:
            logits = _edited(stream, logits, edit, lists, settings)
    if settings.masks:
        logits = _masked(stream, logits, settings.masks)
    drawn = stream.allocate(logits.count, "int32")
    block = tiles.columns_block(stream.target, logits.width, _BLOCK)
    stream.launch(
        "sampling.draw", (logits.count,), *logits.arguments, stream.put(_setting_words(settings)), drawn, logits.width,
        BLOCK=block, warps=tiles.warps_for(block),
    )  # fmt: skip
    return drawn


def logprobs(stream: Stream, logits: Rows, tokens: Sequence[int], count: int) -> TopLogprobs:
    count = min(count, logits.width)
    shape = (logits.count, 1 + count, 2)
    found = stream.allocate(int(np.prod(shape)), "int32")
    block = tiles.columns_block(stream.target, logits.width, _BLOCK)
    stream.launch(
        "sampling.logprobs", (logits.count,), *logits.arguments, stream.put(np.array(tokens, np.int32)), found, count,
        logits.width, BLOCK=block, warps=tiles.warps_for(block),
    )  # fmt: skip
    pairs = stream.device.download(found, found.buffer.size)().view(np.int32).reshape(shape)
    ids, values = pairs[..., 0], pairs[..., 1].view(np.float32)
    return TopLogprobs(values[:, 0], ids[:, 1:], values[:, 1:])


def _edited(stream: Stream, logits: Rows, edit: str, lists: Ragged, settings: SamplingBatch) -> Rows:
    edited = rowwise.elementwise(stream, "copy", logits)
    factors = stream.put(settings.repetition_penalty.astype(np.float32))
    stream.launch(
        "sampling.edit", (logits.count,), *logits.arguments, stream.put(lists.extents),
        stream.put(lists.items.view(np.int32)), factors, *edited.arguments, EDIT=edit, BLOCK=_EDITS_BLOCK,
    )  # fmt: skip
    return edited


def _masked(stream: Stream, logits: Rows, masks: Ragged) -> Rows:
    masked = stream.rows(logits.count, logits.width)
    block = tiles.columns_block(stream.target, logits.width, _EDITS_BLOCK)
    stream.launch(
        "sampling.mask", (logits.count, layout.blocks_of(logits.width, block)), *logits.arguments,
        stream.put(masks.extents), stream.put(masks.items), *masked.arguments, logits.width, BLOCK=block,
    )  # fmt: skip
    return masked


def _setting_words(settings: SamplingBatch) -> NDArray[np.uint32]:
    temperature = settings.temperature
    words = np.empty((len(temperature), layout.SETTING_FIELDS), np.uint32)
    floats = words.view(np.float32)
    with np.errstate(divide="ignore", invalid="ignore"):
        floats[:, layout.INVERSE_TEMPERATURE] = np.where(temperature > 0, 1 / temperature, 0)
        floats[:, layout.MIN_P_GAP] = np.where(temperature > 0, temperature * np.log(settings.min_p), -np.inf)
    floats[:, layout.TOP_P] = settings.top_p
    words.view(np.int32)[:, layout.TOP_K] = settings.top_k
    words[:, layout.KEY_LOW] = settings.keys & 0xFFFFFFFF
    words[:, layout.KEY_HIGH] = settings.keys >> 32
    return words
