"""From a row of logits to a request's next token."""

import hashlib
import math
import secrets
import struct
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from leyden.backends.base import Backend, Tensor
from leyden.checkpoint.defaults import GenerationDefaults
from leyden.checkpoint.formats import Floats
from leyden.engine.types import Logprobs, Sampling

Mask: TypeAlias = NDArray[np.bool_]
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


def logprobs_of(ops: Backend, logits: Tensor, row: int, token: int, alternatives: int) -> Logprobs:
    values = np.fmax(ops.fetch(ops.log_softmax(ops.take(logits, [row])))[0], np.float32(_LEAST_LOGPROB))
    return Logprobs(float(values[token]), tuple((t, float(values[t])) for t in likeliest(values, alternatives)))


class Sampler:
    """In vLLM's order: bias, penalties, what is allowed, temperature, min-p, top-k and top-p."""

    def __init__(
        self, sampling: Sampling, defaults: GenerationDefaults, prompt: Sequence[int] = (), choice: int = 0
    ) -> None:
        def setting(name: str) -> Any:
            return getattr(defaults if getattr(sampling, name) is None else sampling, name)

        self._temperature = 0.0 if setting("temperature") < _GREEDY_BELOW else setting("temperature")
        self._top_k, self._top_p, self._repetition = setting("top_k"), setting("top_p"), setting("repetition_penalty")
        self._min_p = setting("min_p") if self._temperature else 0
        self._sampling, self._choice = sampling, choice
        self._seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self._bias = np.fromiter(sampling.logit_bias, np.intp), np.fromiter(sampling.logit_bias.values(), np.float32)
        self._seen = set(prompt) if self._repetition != 1 else set()
        self._counts: Counter[int] = Counter()

    def draw(self, ops: Backend, logits: Tensor, row: int, position: int, allowed: Mask | None = None) -> int:
        """The token at `position`, or -1 if no allowed logit is a number."""
        if allowed is not None or self._sampling.logit_bias or self._seen or self._counts or self._min_p:
            logits, row = ops.constant(self._edited(ops.fetch(ops.take(logits, [row]))[0], allowed)[None]), 0
        return self.guess(ops, logits, row, position)

    def guess(self, ops: Backend, logits: Tensor, row: int, position: int) -> int:
        """With the noise that `draw` has at that position, so that like logits give the same token."""
        key = noise_key(self._seed, self._choice, position)
        return ops.sample(logits, row, self._temperature, self._top_k, self._top_p, key)

    def accept(self, token: int) -> None:
        if self._repetition != 1:
            self._seen.add(token)
        if self._sampling.presence_penalty or self._sampling.frequency_penalty:
            self._counts[token] += 1

    def _edited(self, values: Floats, allowed: Mask | None) -> Floats:
        values[self._bias[0]] += self._bias[1]
        if self._seen:
            seen = np.fromiter(self._seen, np.intp)
            values[seen] = np.where(values[seen] > 0, values[seen] / self._repetition, values[seen] * self._repetition)
        if self._counts:
            counts = np.fromiter(self._counts.values(), np.float32)
            penalties = counts * self._sampling.frequency_penalty + self._sampling.presence_penalty
            values[np.fromiter(self._counts, np.intp)] -= penalties
        if allowed is not None:
            values[~allowed] = -np.inf
        if self._min_p:
            values[values < values.max() + self._temperature * math.log(self._min_p)] = -np.inf
        return values
