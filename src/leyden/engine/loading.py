"""A loaded model with its back end and the memory for its state."""

import os
import platform
from collections.abc import Sequence
from pathlib import Path

from leyden.backends import machine
from leyden.backends.base import ARITHMETIC_VERSION, Backend, Batch, Tensor
from leyden.backends.cpu.backend import CpuBackend
from leyden.backends.reference import ReferenceBackend
from leyden.checkpoint.sizes import Sizes
from leyden.checkpoint.weights import Weights, read_config
from leyden.engine.types import EngineInfo, EngineOptions
from leyden.errors import LeydenError
from leyden.hub.locate import Reference
from leyden.models import architecture, memory, shape_of
from leyden.models.base import ModelState

MAX_THREADS = 1024


def find_model(model: str | Path) -> Path:
    """The folder or GGUF of a model that the engine can run. A hub name is downloaded once its config is accepted."""
    reference = Reference.of(model)
    architecture(read_config(reference.path) if reference.path else reference.config)
    return reference.fetch()


def thread_count(asked: int | None) -> int:
    threads = machine.default_threads() if asked is None else asked
    if not 1 <= threads <= MAX_THREADS:
        raise LeydenError(f"threads must be from 1 to {MAX_THREADS}, not {threads}.")
    return threads


class LoadedModel:
    def __init__(self, folder: Path, options: EngineOptions, ops: Backend | None = None) -> None:
        threads = thread_count(options.threads)
        kernels = options.kernels or os.environ.get("LEYDEN_KERNELS")
        narrow = options.kv_cache_dtype == "int8"
        self.ops: Backend = ops or (
            ReferenceBackend() if kernels == "reference" else CpuBackend(threads, kernels, narrow)
        )
        config = read_config(folder)
        build = architecture(config)
        self.weights = Weights(folder)
        self.model = build(config, self.weights, self.ops)
        self.predictor = self.model.load_predictor() if options.drafts != 0 else None

        sizes = Sizes(self.weights.mapped_bytes, tensors=len(self.weights))
        shape = shape_of(config)
        limit = (
            machine.memory_limit()
            - memory.workspace_bytes(shape, sizes, options.step_tokens)
            - memory.grammar_bytes(shape)
        )
        self.warming = self.weights.touch() if self.weights.used_bytes <= limit else iter(())
        left = memory.state_bytes(limit, self.weights.used_bytes)
        budget, self.cache_bytes = memory.with_cache(left, options.cache_bytes, limit)
        length, self.state_bytes = self._fit(options.max_model_len, options.state_bytes or budget, limit)
        self.info = EngineInfo(self.ops.name, threads, self.model.vocab_size, length, self.cache_bytes)
        # Either store can take the whole budget.
        layout = self.model.layout
        pages = self.state_bytes // layout.page_bytes if layout.page_bytes else 0
        slots = self.state_bytes // layout.slot_bytes if layout.slot_bytes else 0
        self.state = ModelState(self.ops.store(pages, layout.page_parts), self.ops.store(slots, layout.slot_parts))

    def _fit(self, length: int | None, budget: int, limit: int) -> tuple[int, int]:
        """The context length, and a budget for state that holds one sequence of that length."""
        layout, longest = self.model.layout, self.model.max_context
        if length is None:
            return min(longest, memory.longest_sequence(layout, budget)), budget
        if not 2 <= length <= longest:
            raise LeydenError(f"max_model_len must be from 2 to this model's {longest:,} tokens, not {length:,}.")
        needed = memory.sequence_bytes(layout, length)
        if needed > max(budget, limit):
            raise LeydenError(f"A context of {length:,} tokens needs {needed >> 20:,} MiB, more than this machine has.")
        return length, max(budget, needed)

    def fingerprint(self) -> str:
        """Equal only where the same tokens leave the same state."""
        arithmetic = f"{self.ops.name} {platform.machine()} {ARITHMETIC_VERSION}"
        return (
            f"{self.weights.fingerprint()} {arithmetic} {self.model.layout.page_bytes} {self.model.layout.slot_bytes}"
        )

    def forward(self, tokens: Sequence[int], batch: Batch) -> Tensor:
        """Advances the batch's sequences, and gives the hidden rows that the head reads."""
        return self.ops.queued(batch, lambda: self.model.forward(tokens, self.state, batch))

    def logits(self, hidden: Tensor, rows: Sequence[int]) -> Tensor:
        return self.model.logits(self.ops.take(hidden, rows))
