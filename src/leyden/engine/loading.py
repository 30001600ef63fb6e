"""A loaded model with its back end and the memory for its state."""

import json
import platform
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from leyden.backends import machine
from leyden.backends.base import ARITHMETIC_VERSION, Backend, Batch, StateStore, Tensor
from leyden.backends.gpu.backend import GpuBackend
from leyden.checkpoint.weights import Weights, read_config
from leyden.engine import capacity
from leyden.engine.device_choice import choose_backend
from leyden.engine.types import CPU, EngineInfo, EngineOptions
from leyden.errors import LeydenError
from leyden.hub.locate import Reference
from leyden.models import architecture, with_rope_scaling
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


@dataclass(frozen=True)
class WholePass:
    """Through every block. It gives the hidden rows for the head, and then the outputs of the blocks in `taps`."""

    loaded: "weakref.ref[LoadedModel]"  # whose back end keeps the passes that it has recorded
    taps: tuple[int, ...] = ()

    def __call__(self, tokens: Sequence[int], batch: Batch) -> list[Tensor]:
        loaded = self.loaded()
        assert loaded
        model = loaded.model
        tapped = {}
        x = model.embed(tokens)
        for index in range(len(model.block_kinds)):
            x = model.run_block(index, x, loaded.state, batch)
            if index in self.taps:
                tapped[index] = x
        return [model.final_norm(x), *(tapped[index] for index in self.taps)]


class LoadedModel:
    def __init__(self, folder: Path, options: EngineOptions, ops: Backend | None = None) -> None:
        threads = thread_count(options.threads)
        self.weights = Weights(folder)
        self._rope_scaling = options.rope_scaling
        config = architecture(with_rope_scaling(self.weights.config(), options.rope_scaling))
        capacity.check_context(config, options.max_model_len)
        self.ops, why_cpu = (ops, None) if ops else choose_backend(config, self.weights, options, threads)
        bounded_gpu = self.ops.device if isinstance(self.ops, GpuBackend) and options.gpu_share else None
        free_before_loading = bounded_gpu.free_bytes() if bounded_gpu else None
        if not isinstance(self.ops, GpuBackend) and self.weights.mapped_bytes < machine.memory_limit():
            self.weights.prefer_huge_pages()
        self.model = config.build(self.weights, self.ops)
        self.predictor = self.model.load_predictor() if options.drafts != 0 else None

        layout = self.model.layout
        with_predictor = self.predictor is not None
        self.warming: Iterator[bool]
        if isinstance(self.ops, GpuBackend):
            self.model.embed([0])  # which loads the embeddings, the last of the weights
            self.capacity = capacity.on_a_gpu(config, self.ops, options, with_predictor, free_before_loading)
            self.warming = self.ops.rehearse(self.whole_pass(), tentative=options.drafts != 0)
            device = self.ops.device.model
        else:
            self.capacity = capacity.on_the_host(config, self.weights, layout, options, with_predictor)
            self.warming = machine.on_each_node_in_turn(self.weights.touch() if self.capacity.weights_fit else iter(()))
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
        return f"{self.weights.fingerprint()} {arithmetic} {layout.page_bytes} {layout.slot_bytes}{scaling}"

    def whole_pass(self, taps: Sequence[int] = ()) -> WholePass:
        return WholePass(weakref.ref(self), tuple(taps))

    def forward(self, tokens: Sequence[int], batch: Batch) -> Tensor:
        """Advances the batch's sequences, and gives the hidden rows that the head reads."""
        (hidden,) = self.ops.queued(self.whole_pass(), tokens, batch)
        return hidden

    def logits(self, hidden: Tensor, rows: Sequence[int]) -> Tensor:
        return self.model.logits(self.ops.take(hidden, rows))
