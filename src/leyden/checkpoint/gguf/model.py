"""A GGUF model's config and tensors, with what the converter did to the small ones undone."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np

from leyden.checkpoint.config import Config
from leyden.checkpoint.formats import PLAIN, Floats, widen
from leyden.checkpoint.gguf.discovery import nearest_first, predictor_folders, read_header, read_parts
from leyden.checkpoint.gguf.header import READABLE, Extent, Header
from leyden.checkpoint.gguf.names import SCALES, translate
from leyden.checkpoint.gguf.ollama_dialect import is_bundled, usual_name
from leyden.checkpoint.gguf.settings import Settings
from leyden.checkpoint.gguf.vocabulary import Vocabulary
from leyden.checkpoint.safetensors import StoredTensor
from leyden.errors import CheckpointError

SCALE = ".scale"  # after a weight's name: its multiplier, or one for each expert of a stack
# The norms of Qwen3.5 to whose weights the converter adds 1.
_PLUS_ONE = re.compile(r"(?<!linear_attn\.)norm(_embedding|_hidden)?\.weight$")


def _floats(tensor: StoredTensor) -> Floats:
    if tensor.dtype not in PLAIN:
        raise CheckpointError(
            f"Tensor {tensor.name} in {tensor.file} is {tensor.dtype}, not one of {', '.join(PLAIN)}."
        )
    return widen(tensor.data, tensor.dtype)


def _holding(tensor: StoredTensor, values: Floats) -> StoredTensor:
    return replace(tensor, dtype="F32", shape=values.shape, data=values.view(np.uint8))


class Gguf:
    def __init__(self, parts: list[Header]) -> None:
        self.parts = parts  # the headers of its files
        self.path = parts[0].path
        self.has_side_file = False  # the last of its parts, with the MTP
        self._found: dict[str, tuple[Header, Extent]] = {}
        for part in parts:
            for stored, extent in part.tensors.items():
                if is_bundled(stored):
                    continue
                if (name := usual_name(stored)) in self._found:
                    other, _ = self._found[name]
                    raise CheckpointError(f"Tensor {name} is in both {other.path} and {part.path}.")
                self._found[name] = (part, extent)
        self._settings = Settings(parts[0].metadata, {name: extent for name, (_, extent) in self._found.items()})
        self._config = self._settings.config()

    @classmethod
    def read(cls, first: Path) -> Self:
        model = cls(read_parts(first))
        predictors = [path for folder in predictor_folders(first.absolute()) for path in folder.glob("mtp-*.gguf")]
        for path in nearest_first(predictors, first):
            if model.wants_predictor:
                model.offer_predictor(read_header(path))
        return model

    @property
    def in_ollamas_dialect(self) -> bool:
        return any(name not in self._found for name in self.parts[0].tensors)

    @property
    def wants_predictor(self) -> bool:
        name = f"blk.{self._settings.layers}.nextn.eh_proj.weight"
        return name not in self._found and bool(translate(name, self._settings, self._config))

    def offer_predictor(self, side: Header) -> None:
        """Takes the MTP from a file of its own, if that is of this model's shape and in types that Leyden reads."""
        settings = self._settings
        block = f"blk.{settings.layers}."
        tensors = {name: (side, extent) for name, extent in side.tensors.items() if name.startswith(block)}
        sizes = ("embedding_length", "attention.head_count", "expert_count", "expert_feed_forward_length")
        keys = ("general.architecture", *map(settings.key, sizes))
        same_shape = all(side.metadata.get(key) == settings.metadata.get(key) for key in keys)
        readable = all(extent.type in READABLE for _, extent in tensors.values())
        if same_shape and readable and f"{block}nextn.eh_proj.weight" in tensors:
            self.parts = [*self.parts, side]
            self.has_side_file = True
            self._found |= tensors

    def outline(self) -> Config:
        """The config as far as the headers give it, whether or not Leyden can run the files."""
        return Config(self._config, self.path)

    def extents(self) -> Iterator[tuple[str, Extent]]:
        """Every tensor, by transformers' name where it has one."""
        for name, (_, extent) in self._found.items():
            is_scale = name.endswith(SCALES)
            weight = f"{name.rpartition('.')[0]}.weight" if is_scale else name
            translated = translate(weight, self._settings, self._config)
            ours = next(iter(translated)) if translated else name  # a fused tensor goes by its first module's
            yield (ours + SCALE if is_scale else ours), extent

    def require_readable(self) -> None:
        """It needs only the headers."""
        metadata = self._settings.metadata
        metadata.expect("prism.hadamard.version")
        metadata.expect(self._settings.key("attention.causal"), True)
        for name, (part, extent) in self._found.items():
            if extent.type not in READABLE:
                raise CheckpointError(
                    f"Tensor {name} in {part.path} has the type {extent.type}, which Leyden does not read; "
                    "choose a file such as Q4_K_M, IQ4_XS or Q3_K_M."
                )
            if translate(name, self._settings, self._config) is None:
                raise CheckpointError(f"Tensor {name} in {part.path} is of a kind that Leyden does not support.")
        Vocabulary(self.parts[0]).require_readable()

    def config(self) -> Config:
        self.require_readable()
        rope = self._config.get("rope_parameters")
        if not (rope and "rope_freqs.weight" in self._found):
            return self.outline()
        divided = {"divisors": _floats(self._stored("rope_freqs.weight")).tolist()}
        return Config(self._config | {"rope_parameters": rope | divided}, self.path)

    def _stored(self, name: str) -> StoredTensor:
        part, extent = self._found[name]
        data = np.frombuffer(part.buffer, np.uint8, extent.bytes, extent.start)
        return StoredTensor(name, part.path, extent.type, extent.shape, data, part.buffer)

    def _restored(self, name: str, tensor: StoredTensor) -> StoredTensor:
        if name.endswith(".A_log"):
            with np.errstate(divide="ignore", invalid="ignore"):
                return _holding(tensor, np.log(-_floats(tensor)))
        if self._settings.architecture.startswith("qwen35") and _PLUS_ONE.search(name):
            return _holding(tensor, _floats(tensor) - np.float32(1))
        if name.endswith(("mixer.D", "mixer.norm.weight")):
            return _holding(tensor, _floats(tensor))
        if name.endswith((".conv1d.weight", ".shared_expert_gate.weight")) and tensor.shape[-2:-1] != (1,):
            return replace(tensor, shape=(*tensor.shape[:-1], 1, tensor.shape[-1]))
        return tensor

    def tensors(self) -> dict[str, StoredTensor]:
        """By transformers' names. Experts stay stacked."""
        self.require_readable()
        tensors = {}
        for name in self._found:
            scale = name.removesuffix(".weight") + SCALE
            rows_by_name = translate(name, self._settings, self._config) or {}
            for ours, tensor in _unfused(self._stored(name), rows_by_name):
                tensors[ours] = self._restored(ours, tensor)
                if scale in self._found:
                    tensors[ours + SCALE] = self._stored(scale)
                elif tensor.dtype == "F8_E4M3":  # the converter leaves out scales of 1
                    tensors[ours + SCALE] = _holding(tensor, np.ones(1, np.float32))
        return tensors


def _unfused(whole: StoredTensor, rows_by_name: dict[str, int | None]) -> Iterator[tuple[str, StoredTensor]]:
    """The tensors that lie one below the other in it. The one whose rows are None takes those that the others leave."""
    if len(rows_by_name) < 2:
        yield from ((name, whole) for name in rows_by_name)
        return
    all_rows = whole.shape[0]
    rows_left = all_rows - sum(rows or 0 for rows in rows_by_name.values())
    row_bytes, remainder = divmod(whole.data.size, all_rows)
    if rows_left < 1 or remainder:
        raise CheckpointError(f"Tensor {whole.name} in {whole.file} has too few rows for what the metadata implies.")
    start = 0
    for name, given in rows_by_name.items():
        rows = given or rows_left
        data = whole.data[start * row_bytes : (start + rows) * row_bytes]
        yield name, replace(whole, shape=(rows, *whole.shape[1:]), data=data)
        start += rows
