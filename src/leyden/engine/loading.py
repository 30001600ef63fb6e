"""A loaded model with its back end and the memory for its state."""

import json
import platform
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from leyden.backends import machine
from leyden.backends.base import ARITHMETIC_VERSION, Backend, Batch, StateStore, Tensor
from leyden.backends.gpu.backend import GpuBackend
from leyden.checkpoint.outward import outward_digest
from leyden.checkpoint.weights import read_config
from leyden.engine import capacity
from leyden.engine.checkpoints import Checkpoints
from leyden.engine.device_choice import choose_backend
from leyden.engine.types import CPU, DraftModelKind, EngineInfo, EngineOptions
from leyden.errors import LeydenError
from leyden.hub.locate import Reference
from leyden.models import architecture
from leyden.models.base import DraftModel, ModelState, tapped_pass
from leyden.models.drafters.block_config import BlockDrafterConfig

MAX_THREADS = 1024


def find_model(model: str | Path) -> Path:
    """The folder or GGUF of a model that the engine can run. A hub name is downloaded once its config is accepted."""
    reference = Reference.of(model)
    architecture(read_config(reference.path) if reference.path else reference.config)
    return reference.fetch()


def find_drafter(drafter: str | Path, model: str | Path) -> Path:
    """The folder of a block drafter. Nothing is downloaded unless it suits the model."""
    reference = Reference.of(drafter)
    BlockDrafterConfig.parse(reference.drafter_config, architecture(Reference.of(model).config))
    return reference.fetch()


def thread_count(asked: int | None) -> int:
    threads = machine.default_threads() if asked is None else asked
    if not 1 <= threads <= MAX_THREADS:
        raise LeydenError(f"threads must be from 1 to {MAX_THREADS}, not {threads}.")
    return threads


@dataclass(frozen=True)
class WholePass:
    """Through every block. It gives the hidden rows for the head, and then the tapped blocks' outputs."""

    loaded: "weakref.ref[LoadedModel]"  # whose back end keeps the passes that it has recorded

    def __call__(self, tokens: Sequence[int], batch: Batch) -> list[Tensor]:
        loaded = self.loaded()
        assert loaded
        return tapped_pass(loaded.model, loaded.taps, tokens, loaded.state, batch)


@dataclass(frozen=True)
class BlockPass:
    """Through the block drafter's layers."""

    loaded: "weakref.ref[LoadedModel]"

    def __call__(self, tokens: Sequence[int], batch: Batch) -> list[Tensor]:
        loaded = self.loaded()
        assert loaded
        assert loaded.block_drafter
        return [loaded.block_drafter.forward(tokens, loaded.state, batch)]


class LoadedModel:
    def __init__(self, folder: Path, options: EngineOptions, ops: Backend | None = None) -> None:
        threads = thread_count(options.threads)
        self.checkpoints = checkpoints = Checkpoints(folder, options)
        self.weights = checkpoints.weights
        self._rope_scaling = options.rope_scaling
        config = checkpoints.config
        capacity.check_context(config, options.max_model_len)
        self.ops, why_cpu = (ops, None) if ops else choose_backend(checkpoints, options, threads)
        bounded_gpu = self.ops.device if isinstance(self.ops, GpuBackend) and options.gpu_share else None
        free_before_loading = bounded_gpu.free_bytes() if bounded_gpu else None
        if not isinstance(self.ops, GpuBackend) and checkpoints.sizes.weights < machine.memory_limit():
            for weights in checkpoints:
                weights.prefer_huge_pages()
        self.model, self.predictor, self.block_drafter = checkpoints.build(self.ops)
        self.taps = self.block_drafter.config.taps if self.block_drafter else ()

        layout = self.model.layout
        with_predictor = self.predictor is not None
        self.warming: Iterator[bool]
        if isinstance(self.ops, GpuBackend):
            self.model.embed([0])  # which loads the embeddings, the last of the weights
            self.capacity = capacity.on_a_gpu(checkpoints, self.ops, options, with_predictor, free_before_loading)
            self.warming = self.ops.rehearse(self.whole_pass(), tentative=options.drafts != 0)
            if self.block_drafter:
                self.warming = chain(self.warming, self.ops.rehearse(self.block_pass(), tentative=False, prompts=False))
            device = self.ops.device.model
        else:
            self.capacity = capacity.on_the_host(checkpoints, layout, options, with_predictor)
            touches = [weights.touch() for weights in checkpoints] if self.capacity.weights_fit else []
            self.warming = machine.on_each_node_in_turn(chain.from_iterable(touches))
            device = CPU
        self.state = ModelState(
            pages=self._store(layout.page_parts, self.capacity.page_frames),
            slots=self._store(layout.slot_parts, self.capacity.slot_frames),
        )
        self.info = EngineInfo(
            kernels=self.ops.name,
            threads=threads,
            vocab_size=self.model.vocab_size,
            max_model_len=self.capacity.context,
            cache_bytes=self.capacity.cache_bytes,
            max_num_seqs=self.capacity.streams,
            device=device,
            why_cpu=why_cpu,
            weights=outward_digest(folder),
        )

    def _store(self, part_bytes: Sequence[int], frames: int | None) -> StateStore:
        """Either store can take the whole budget."""
        block_bytes = sum(part_bytes)
        blocks = self.capacity.state_bytes // block_bytes if block_bytes else 0
        return self.ops.store(blocks, part_bytes, frames if block_bytes else 0)

    def fingerprint(self) -> str:
        """Equal only where the same tokens leave the same state."""
        arithmetic = f"{self.ops.name} {platform.machine()} {ARITHMETIC_VERSION}"
        layout = self.model.layout
        scaling = f" {json.dumps(self._rope_scaling, sort_keys=True)}" if self._rope_scaling else ""
        weights = " ".join(weights.fingerprint() for weights in self.checkpoints)
        return f"{weights} {arithmetic} {layout.page_bytes} {layout.slot_bytes}{scaling}"

    @property
    def draft_models(self) -> dict[DraftModelKind, DraftModel]:
        models: dict[DraftModelKind, DraftModel | None] = {"mtp": self.predictor, "block": self.block_drafter}
        return {kind: model for kind, model in models.items() if model}

    def whole_pass(self) -> WholePass:
        return WholePass(weakref.ref(self))

    def block_pass(self) -> BlockPass:
        return BlockPass(weakref.ref(self))

    def forward(self, tokens: Sequence[int], batch: Batch) -> Tensor:
        """Advances the batch's sequences, and gives the hidden rows that the head reads."""
        return self.ops.queued(self.whole_pass(), tokens, batch)[0]

    def logits(self, hidden: Tensor, rows: Sequence[int]) -> Tensor:
        return self.model.logits(self.ops.take(hidden, rows))
