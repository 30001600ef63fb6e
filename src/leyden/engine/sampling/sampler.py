"""A request's sampling settings and penalties, as the arrays that a back end samples from."""

import hashlib
import struct
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leyden.backends.sampling import TOKEN_AMOUNT, Ints, Mask, Ragged, SamplingBatch
from leyden.checkpoint.defaults import GenerationDefaults
from leyden.engine.types import Sampling

_GREEDY_BELOW = 1e-5


def noise_key(seed: int, choice: int, position: int) -> int:
    """With the token id, all that a token's sampling noise depends on."""
    digest = hashlib.blake2b(struct.pack("<QQQ", seed % 2**64, choice, position), digest_size=8).digest()
    return int.from_bytes(digest, "little")


@dataclass(frozen=True, slots=True)
class SamplingRow:
    """One row of a SamplingBatch."""

    temperature: float
    top_k: int
    top_p: float
    key: int
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    bias: NDArray[Any] | None = None
    repeated: Ints | None = None
    penalties: NDArray[Any] | None = None
    mask: Mask | None = None


def sampling_batch(rows: Sequence[SamplingRow]) -> SamplingBatch:
    return SamplingBatch(
        temperature=np.array([row.temperature for row in rows], np.float64),
        top_k=np.array([row.top_k for row in rows], np.int32),
        top_p=np.array([row.top_p for row in rows], np.float64),
        min_p=np.array([row.min_p for row in rows], np.float64),
        repetition_penalty=np.array([row.repetition_penalty for row in rows], np.float64),
        keys=np.array([row.key for row in rows], np.uint64),
        bias=Ragged.of([row.bias for row in rows]),
        repeated=Ragged.of([row.repeated for row in rows]),
        penalties=Ragged.of([row.penalties for row in rows]),
        masks=Ragged.of([row.mask for row in rows]),
    )


class Sampler:
    """For one reply, whose seed has been chosen."""

    def __init__(
        self, sampling: Sampling, defaults: GenerationDefaults, prompt: Sequence[int] = (), choice: int = 0
    ) -> None:
        def setting(name: str) -> Any:
            asked = getattr(sampling, name)
            return getattr(defaults, name) if asked is None else asked

        assert sampling.seed is not None
        self._seed = sampling.seed
        self._choice = choice
        self._temperature = 0.0 if setting("temperature") < _GREEDY_BELOW else setting("temperature")
        self._top_k = setting("top_k")
        self._top_p = setting("top_p")
        self._min_p = setting("min_p")
        self._repetition_penalty = setting("repetition_penalty")
        self._presence_penalty = setting("presence_penalty")
        self._frequency_penalty = setting("frequency_penalty")
        self._bias = np.array(list(sampling.logit_bias.items()), TOKEN_AMOUNT) if sampling.logit_bias else None
        self._prompt_ids = np.unique(np.asarray(prompt, np.int32)) if self._repetition_penalty != 1 else None
        self._written: Counter[int] = Counter()

    def accept(self, token: int) -> None:
        self._written[token] += 1

    def row(self, position: int, mask: Mask | None = None, drafts: Sequence[int] = ()) -> SamplingRow:
        """For the token at `position`, if those drafts stand between it and the last one that was accepted."""
        repeated = penalties = None
        penalised = self._presence_penalty or self._frequency_penalty
        if penalised or self._prompt_ids is not None:
            written = self._written + Counter(drafts) if drafts else self._written
            ids = np.fromiter(written, np.int32)
            if self._prompt_ids is not None:
                repeated = np.concatenate([self._prompt_ids, ids])
            if penalised:
                counts = np.fromiter(written.values(), np.float32)
                penalties = np.empty(len(ids), TOKEN_AMOUNT)
                penalties["id"] = ids
                penalties["amount"] = counts * self._frequency_penalty + self._presence_penalty
        return SamplingRow(
            self._temperature, self._top_k, self._top_p, self._key(position), self._min_p, self._repetition_penalty,
            self._bias, repeated, penalties, mask,
        )  # fmt: skip

    def guess_row(self, position: int) -> SamplingRow:
        """For a drafter: with the noise of the real draw at that position, so that like logits give the same token."""
        return SamplingRow(self._temperature, self._top_k, self._top_p, self._key(position))

    def _key(self, position: int) -> int:
        return noise_key(self._seed, self._choice, position)
