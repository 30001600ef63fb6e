"""From a row of logits to a request's next token."""

import hashlib
import secrets
import struct

import numpy as np

from leyden.checkpoint.defaults import GenerationDefaults
from leyden.checkpoint.formats import Floats
from leyden.engine.types import Logprobs, Sampling
from leyden.ops.backend import Backend, Tensor

_GREEDY_BELOW = 1e-5
_LEAST_LOGPROB = -9999.0  # as vLLM has it: JSON cannot spell minus infinity


def noise_key(seed: int, choice: int, position: int) -> int:
    """With the token id, all that a token's sampling noise depends on."""
    digest = hashlib.blake2b(struct.pack("<QQQ", seed % 2**64, choice, position), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def likeliest(logprobs: Floats, count: int) -> list[int]:
    """Ties go to the lower id."""
    count = min(count, len(logprobs))
    if count == 0:
        return []
    candidates = np.flatnonzero(logprobs >= np.partition(logprobs, -count)[-count])
    return [int(token) for token in candidates[np.argsort(-logprobs[candidates], kind="stable")[:count]]]


class Sampler:
    def __init__(self, sampling: Sampling, defaults: GenerationDefaults) -> None:
        temperature = defaults.temperature if sampling.temperature is None else sampling.temperature
        self._temperature = 0.0 if temperature < _GREEDY_BELOW else temperature
        self._top_k = defaults.top_k if sampling.top_k is None else sampling.top_k
        self._top_p = defaults.top_p if sampling.top_p is None else sampling.top_p
        self._seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self._logprobs = sampling.logprobs

    def draw(self, ops: Backend, logits: Tensor, row: int, position: int) -> int:
        """The token at `position`, or -1 if the logits are not numbers."""
        key = noise_key(self._seed, 0, position)
        return ops.sample(logits, row, self._temperature, self._top_k, self._top_p, key)

    def logprobs(self, ops: Backend, logits: Tensor, row: int, token: int) -> Logprobs | None:
        if self._logprobs is None:
            return None
        values = np.fmax(ops.fetch(ops.log_softmax(ops.take(logits, [row])))[0], np.float32(_LEAST_LOGPROB))
        return Logprobs(float(values[token]), tuple((t, float(values[t])) for t in likeliest(values, self._logprobs)))
