"""KL divergence of the tuned kernels from the float32 reference, on real text."""

from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

from leyden.backends.base import PAGE_TOKENS, Segment
from leyden.checkpoint.tokenizer import Tokenizer
from leyden.engine.loading import LoadedModel
from leyden.engine.types import EngineOptions

# As in llama-perplexity: each passage starts afresh, and its second half is scored.
PASSAGE_TOKENS = 512
_SCORED = range(PASSAGE_TOKENS // 2, PASSAGE_TOKENS - 1)


def passages(folder: Path, count: int) -> list[list[int]]:
    """Spread evenly over the Python language reference, which comes with Python."""
    ids = Tokenizer(folder).encode("\n".join(dict.fromkeys(topics.values())))
    return [ids[n * (len(ids) // count) :][:PASSAGE_TOKENS] for n in range(count)]


def logprobs(
    folder: Path, kernels: str | None, texts: list[list[int]], kv: str = "float16"
) -> Iterator[NDArray[np.float64]]:
    """For each passage, [scored positions, vocabulary]."""
    runner = LoadedModel(folder, EngineOptions(kernels=kernels, max_model_len=PASSAGE_TOKENS, kv_cache_dtype=kv))
    pages = PASSAGE_TOKENS // PAGE_TOKENS
    segments = [Segment(PASSAGE_TOKENS, 0, n, range(n * pages, (n + 1) * pages)) for n in range(len(texts))]
    rows = [n * PASSAGE_TOKENS + position for n in range(len(texts)) for position in _SCORED]
    hidden = runner.forward([token for text in texts for token in text], runner.ops.batch(segments))
    for part in np.split(runner.logits(hidden, rows), len(texts)):
        shifted = part.astype(np.float64) - part.max(axis=1, keepdims=True)
        yield shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def divergence(reference: NDArray[np.float64], other: NDArray[np.float64]) -> NDArray[np.float64]:
    """In nats, for each position."""
    return (np.exp(reference) * (reference - other)).sum(axis=1)
