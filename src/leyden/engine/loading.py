"""A loaded model with its back end and the memory for its state."""

import os
import platform
from collections.abc import Sequence
from pathlib import Path

from leyden.backends import machine
from leyden.backends.base import ARITHMETIC_VERSION, Backend, Batch, StateStore, Tensor
from leyden.backends.cpu.backend import CpuBackend
from leyden.backends.cpu.dry_run import CpuDryRun
from leyden.backends.reference import ReferenceBackend
from leyden.checkpoint.sizes import Sizes
from leyden.checkpoint.weights import Weights, read_config
from leyden.engine.types import EngineInfo, EngineOptions
from leyden.errors import LeydenError
from leyden.hub.locate import Reference
from leyden.models import architecture, memory
from leyden.models.base import ModelState
from leyden.models.config import ModelConfig
from leyden.models.footprint import Footprint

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


def _backend(options: EngineOptions, threads: int) -> Backend:
    kernels = options.kernels or os.environ.get("LEYDEN_KERNELS")
    if kernels == "reference":
        return ReferenceBackend()
    return CpuBackend(threads, kernels, narrow_kv=options.kv_cache_dtype == "int8")


class LoadedModel:
    def __init__(self, folder: Path, options: EngineOptions, ops: Backend | None = None) -> None:
        threads = thread_count(options.threads)
        self.ops = ops or _backend(options, threads)
        self.weights = Weights(folder)
        config = architecture(self.weights.config())
        self.model = config.build(self.weights, self.ops)
        self.predictor = self.model.load_predictor() if options.drafts != 0 else None

        available = machine.memory_limit() - self._overhead_bytes(config, options)  # for weights and state
        weights_fit = self.weights.used_bytes <= available
        self.warming = self.weights.touch() if weights_fit else iter(())
        left = memory.state_bytes(available, self.weights.used_bytes)
        budget, self.cache_bytes = memory.with_cache(left, options.cache_bytes, available)
        length, self.state_bytes = self._fit_context(options.max_model_len, options.state_bytes or budget, available)
        self.info = EngineInfo(self.ops.name, threads, self.model.vocab_size, length, self.cache_bytes)
        layout = self.model.layout
        self.state = ModelState(pages=self._store(layout.page_parts), slots=self._store(layout.slot_parts))

    def _overhead_bytes(self, config: ModelConfig, options: EngineOptions) -> int:
        """All but weights and state. The reference back end, which is there for checks, borrows the CPU's figures."""
        sizes = Sizes(self.weights.mapped_bytes, tensors=len(self.weights))
        dry_run = CpuDryRun(narrow_kv=options.kv_cache_dtype == "int8")
        footprint = Footprint.of(config, sizes, dry_run, with_predictor=self.predictor is not None)
        return footprint.workspace_bytes(options.step_tokens) + footprint.grammar_bytes

    def _store(self, part_bytes: Sequence[int]) -> StateStore:
        """Either store can take the whole budget."""
        block_bytes = sum(part_bytes)
        blocks = self.state_bytes // block_bytes if block_bytes else 0
        return self.ops.store(blocks, part_bytes)

    def _fit_context(self, length: int | None, budget: int, available: int) -> tuple[int, int]:
        """The context length, and a budget for state that holds one sequence of that length."""
        layout = self.model.layout
        longest = self.model.max_context
        if length is None:
            return min(longest, memory.longest_sequence(layout, budget)), budget
        if not 2 <= length <= longest:
            raise LeydenError(f"max_model_len must be from 2 to this model's {longest:,} tokens, not {length:,}.")
        needed = memory.sequence_bytes(layout, length)
        if needed > max(budget, available):
            raise LeydenError(f"A context of {length:,} tokens needs {needed >> 20:,} MiB, more than this machine has.")
        return length, max(budget, needed)

    def fingerprint(self) -> str:
        """Equal only where the same tokens leave the same state."""
        arithmetic = f"{self.ops.name} {platform.machine()} {ARITHMETIC_VERSION}"
        layout = self.model.layout
        return f"{self.weights.fingerprint()} {arithmetic} {layout.page_bytes} {layout.slot_bytes}"

    def forward(self, tokens: Sequence[int], batch: Batch) -> Tensor:
        """Advances the batch's sequences, and gives the hidden rows that the head reads."""
        return self.ops.queued(batch, lambda: self.model.forward(tokens, self.state, batch))

    def logits(self, hidden: Tensor, rows: Sequence[int]) -> Tensor:
        return self.model.logits(self.ops.take(hidden, rows))
