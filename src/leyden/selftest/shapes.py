"""Models with published shapes and formats, and random weights that are made on the device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from leyden.backends.gpu.backend import GpuBackend
from leyden.backends.gpu.devices.base import Device, Pointer
from leyden.backends.gpu.matrices import Matrices
from leyden.checkpoint.config import Config
from leyden.checkpoint.formats import Floats, Format, Weight
from leyden.models import architecture
from leyden.models.base import Model
from leyden.models.drafters.block import BlockDrafter
from leyden.models.drafters.block_config import BlockDrafterConfig
from leyden.selftest import samples

_POOL_COLUMNS = 1 << 12
_SHIFTS = 256  # rows of a pool at which a matrix may start, so that few are alike


@dataclass(frozen=True)
class Shape:
    settings: dict[str, Any]
    formats: dict[str, Format]  # by a part of a module's name; the first that matches counts

    @property
    def config(self) -> Config:
        return Config(self.settings, Path("a built-in shape"))

    def changed(self, **settings: Any) -> Self:
        return replace(self, settings=self.settings | settings)

    def format_of(self, module: str) -> Format:
        return next(format for part, format in self.formats.items() if part in module)


LIGHTNING = Shape(
    {
        "model_type": "nemotron_h", "vocab_size": 131072, "hidden_size": 2688, "max_position_embeddings": 1 << 20,
        "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        "mamba_num_heads": 64, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128, "conv_kernel": 4,
        "num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128,
        "n_routed_experts": 128, "num_experts_per_tok": 6, "routed_scaling_factor": 2.5,
        "moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712,
    },
    {"mtp.": "BF16", "experts": "NVFP4", "lm_head": "NVFP4", "in_proj": "FP8", "out_proj": "FP8", "gate": "F32",
     "": "BF16"},
)  # fmt: skip
SMALL_LIGHTNING = LIGHTNING.changed(
    vocab_size=256, hidden_size=64, hybrid_override_pattern="ME*", mamba_num_heads=2, mamba_head_dim=32, n_groups=1,
    ssm_state_size=16, num_attention_heads=4, num_key_value_heads=1, head_dim=16, n_routed_experts=3,
    num_experts_per_tok=2, moe_intermediate_size=64, moe_shared_expert_intermediate_size=128,
)  # fmt: skip
# Qwen3.6-35B-A3B's widths, with one layer of each kind.
QWEN = Shape(
    {
        "model_type": "qwen3_5_moe_text", "vocab_size": 248320, "hidden_size": 2048, "max_position_embeddings": 1 << 18,
        "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
        "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "rope_theta": 1e7,
        "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    {"mtp.": "BF16", "shared_expert_gate": "BF16", "expert": "NVFP4", "in_proj_a": "BF16", "in_proj_b": "BF16",
     "_proj": "FP8", "": "BF16"},
)  # fmt: skip
# SmolLM2-135M's widths, with one layer.
LLAMA = Shape(
    {
        "model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "max_position_embeddings": 8192,
        "num_hidden_layers": 1, "num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536,
        "rope_theta": 1e5,
    },
    {"": "BF16"},
)  # fmt: skip
_DRAFTER = {
    "vocab_size": 131072, "hidden_size": 2688, "max_position_embeddings": 1 << 20, "intermediate_size": 6144,
    "num_hidden_layers": 1, "num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128, "mask_token_id": 990,
    "target_layer_ids": [0, 0, 1, 1, 2, 2], "sample_from_anchor": False,
}  # fmt: skip
# Lightning's block drafters, with one layer, for a Lightning of three blocks or more.
DFLASH = Shape(
    _DRAFTER | {"architectures": ["DFlashDraftModel"]}, {"fc": "NVFP4", "mlp": "NVFP4", "w2": "NVFP4", "": "BF16"}
)
DSPARK = DFLASH.changed(
    architectures=["Qwen3DSparkModel"], use_swa=True, sliding_window=1024, causal=True, attention_sink_bias=True,
    markov_rank=512,
)  # fmt: skip


class RandomWeights:
    """A matrix has only its format and its shape, from which `RandomMatrices` makes it."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._rng = np.random.default_rng(0)
        self._matrices: dict[str, Weight] = {}
        self._samples: dict[tuple[Format, int], Weight] = {}

    def __contains__(self, name: str) -> bool:
        return True

    def floats(self, name: str, *shape: int) -> Floats:
        if "norm" in name:
            return np.ones(shape, np.float32)
        # A large bias would send every token to the same few experts.
        return samples.normal(self._rng, *shape) * np.float32(0.01 if "correction_bias" in name else 0.5)

    def matrix(self, module: str, rows: int, columns: int) -> Weight:
        if module not in self._matrices:
            key = self._shape.format_of(module), columns
            if key not in self._samples:
                self._samples[key] = samples.weight(self._rng, key[0], 64, columns)
            sample = self._samples[key]

            def hollow(like: Any) -> Any:
                return None if like is None else np.broadcast_to(np.zeros(1, np.uint8), (rows, like.shape[1]))

            self._matrices[module] = replace(sample, data=hollow(sample.data), block_scales=hollow(sample.block_scales))
        return self._matrices[module]

    def experts(self, module: str, projection: str, count: int, rows: int, columns: int) -> Sequence[Weight]:
        return [self.matrix(f"{module}.0.{projection}", rows, columns)] * count


class RandomMatrices(Matrices):
    """Each is packed from some place in one pool of random codes, which is all that crosses to the device."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._rng = np.random.default_rng(0)
        self._pools: dict[Format, tuple[int, tuple[Pointer, Pointer]]] = {}  # with their rows

    def _staged(self, piece: Weight) -> tuple[Pointer, Pointer]:
        one_row = samples.unscaled_weight(self._rng, piece.format, 1, _POOL_COLUMNS)
        rows = max(piece.data.size // one_row.data.size + 1, len(piece.data) * (piece.format == "FP8_ROWS")) + _SHIFTS
        if piece.format not in self._pools or self._pools[piece.format][0] < rows:
            pool = samples.unscaled_weight(self._rng, piece.format, rows, _POOL_COLUMNS)
            self._pools[piece.format] = rows, super()._staged(pool)
        _, (codes, scales) = self._pools[piece.format]
        shift = int(self._rng.integers(_SHIFTS))
        scale_row = one_row.data if one_row.block_scales is None else one_row.block_scales
        return codes + shift * one_row.data.size, scales + shift * scale_row.size


def build(
    shape: Shape, device: Device, matrices: Matrices | None = None, narrow_kv: bool = False
) -> tuple[Model, GpuBackend]:
    ops = GpuBackend(device, narrow_kv, matrices or RandomMatrices(device))
    return architecture(shape.config).build(RandomWeights(shape), ops), ops


def build_drafter(shape: Shape, target: Shape, model: Model, ops: GpuBackend) -> BlockDrafter:
    config = BlockDrafterConfig.parse(shape.config, architecture(target.config))
    return BlockDrafter(config, RandomWeights(shape), model, ops)
