"""The parts of sampling that NumPy does, for the back ends that work in host memory. All of it is in float32."""

import math

import numpy as np

from leyden.backends.sampling import Ints, SamplingBatch
from leyden.checkpoint.formats import Floats


def edited(logits: Floats, settings: SamplingBatch, row: int) -> Floats:
    """One row of logits after its bias, penalties, mask and min-p."""
    temperature = float(settings.temperature[row])
    min_p = float(settings.min_p[row]) if temperature else 0
    if not (min_p or settings.bias or settings.repeated or settings.penalties or settings.masks):
        return logits

    values = logits.copy()
    if settings.bias:
        bias = settings.bias[row]
        values[bias["id"]] += bias["amount"]
    if settings.repeated:
        ids = settings.repeated[row]
        penalty = float(settings.repetition_penalty[row])
        values[ids] = np.where(values[ids] > 0, values[ids] / penalty, values[ids] * penalty)
    if settings.penalties:
        penalties = settings.penalties[row]
        values[penalties["id"]] -= penalties["amount"]
    if settings.masks and len(mask := settings.masks[row]):
        allowed = np.unpackbits(mask, count=len(values), bitorder="little").view(np.bool_)
        values[~allowed] = -np.inf
    if min_p:
        values[values < values.max() + temperature * math.log(min_p)] = -np.inf
    return values


def likeliest(logprobs: Floats, count: int) -> Ints:
    """Ties go to the lower id."""
    if count == 0:
        return np.empty(0, np.int32)
    threshold = np.partition(logprobs, -count)[-count]
    candidates = np.flatnonzero(logprobs >= threshold)
    order = np.argsort(-logprobs[candidates], kind="stable")
    return candidates[order[:count]].astype(np.int32)
