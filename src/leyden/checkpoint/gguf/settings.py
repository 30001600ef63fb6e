"""A GGUF's metadata, under the keys of transformers' configs."""

from collections.abc import Callable, Mapping
from typing import Any

from leyden.checkpoint.config import Config
from leyden.checkpoint.gguf.header import Extent
from leyden.checkpoint.gguf.ollama_dialect import usual_architecture
from leyden.errors import CheckpointError


class Settings:
    """The keys that start with the architecture's name, and the tensors, which settle what those leave open."""

    def __init__(self, metadata: Config, tensors: Mapping[str, Extent]) -> None:
        self.metadata = metadata
        self.tensors = tensors
        self._prefix = str(metadata.get("general.architecture"))
        self.architecture = usual_architecture(self._prefix)
        if self.architecture == "dflash":  # which covers DSpark too
            raise CheckpointError(f"{metadata.path} is a drafter and not a model; give its safetensors with --drafter.")
        if self.architecture not in _ARCHITECTURES:
            known = ", ".join(_ARCHITECTURES)
            raise metadata.refuse("general.architecture", f"an architecture that Leyden does not run ({known})")
        self.layers = self.size("block_count") - (self.optional("nextn_predict_layers") or 0)

    def key(self, name: str) -> str:
        return f"{self._prefix}.{name}"

    def get(self, name: str, default: Any = None) -> Any:
        return self.metadata.get(self.key(name), default)

    def number(self, name: str, default: float | None = None) -> float:
        return self.metadata.number(self.key(name), default)

    def optional(self, name: str) -> int | None:
        """A size may be given for each block, with 0 for the blocks that it does not apply to."""
        key = self.key(name)
        given = self.metadata.get(key, 0)
        sizes = set(given if isinstance(given, list) else [given]) - {0}
        if len(sizes) > 1:
            raise self.metadata.refuse(key, "but Leyden needs it to be the same in every block")
        if not sizes:
            return None
        return Config({key: sizes.pop()}, self.metadata.path).size(key)  # which checks that it is a size

    def size(self, name: str) -> int:
        return self.optional(name) or self.metadata.size(self.key(name))

    def rows(self, tensor: str) -> int:
        if tensor not in self.tensors:
            raise CheckpointError(f"Tensor {tensor} is missing from {self.metadata.path}.")
        return self.tensors[tensor].shape[0]

    def has(self, block: int, *modules: str) -> bool:
        return any(f"blk.{block}.{module}.weight" in self.tensors for module in modules)

    @property
    def head_dim(self) -> int:
        given = self.optional("attention.key_length")
        return given or self.size("embedding_length") // self.size("attention.head_count")

    def config(self) -> dict[str, Any]:
        if self.layers < 1:
            raise self.metadata.refuse(self.key("nextn_predict_layers"), "which leaves no other blocks")
        if self.has(self.layers, "nextn.eh_proj") and not self.has(0, "attn_norm"):
            raise CheckpointError(f"{self.metadata.path} holds only an MTP; name the model that it belongs to.")
        for block in range(self.layers):
            self.rows(f"blk.{block}.attn_norm.weight")  # refuses a file that lacks the block
        heads = self.size("attention.head_count")
        return {
            "vocab_size": self.rows("token_embd.weight"),
            "hidden_size": self.size("embedding_length"),
            "num_hidden_layers": self.layers,
            "max_position_embeddings": self.size("context_length"),
            "num_attention_heads": heads,
            "num_key_value_heads": self.optional("attention.head_count_kv") or heads,
            "head_dim": self.head_dim,
            "tie_word_embeddings": "output.weight" not in self.tensors,
        } | _ARCHITECTURES[self.architecture](self)


def _rope(settings: Settings) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": settings.number("rope.freq_base", 10_000)}
    kind = settings.get("rope.scaling.type", "linear")
    factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 0)) or 1.0
    if kind != "none" and (kind, factor) != ("linear", 1):
        context = settings.optional("rope.scaling.original_context_length")
        rope |= {"rope_type": str(kind), "factor": factor, "original_max_position_embeddings": context}
    if kind == "yarn":
        rope |= {name: settings.get(f"rope.scaling.yarn_{name}") for name in ("beta_fast", "beta_slow", "truncate")}
        rope["attention_factor"] = settings.get("rope.scaling.yarn_attn_factor")
        settings.metadata.expect(settings.key("rope.scaling.attn_factor"), 1)
        settings.metadata.expect(settings.key("rope.scaling.yarn_log_multiplier"), 0)
    rotary_dim = settings.optional("rope.dimension_count")
    # Llama turns whole heads, whatever Ollama's converter writes here.
    if rotary_dim and rotary_dim != settings.head_dim and settings.architecture != "llama":
        rope["partial_rotary_factor"] = rotary_dim / max(1, settings.head_dim)
    return rope


def _transformer(settings: Settings, model_type: str) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "intermediate_size": settings.optional("feed_forward_length"),
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(settings),
    }


def _experts(settings: Settings) -> dict[str, Any]:
    return {
        "num_experts": settings.size("expert_count"),
        "num_experts_per_tok": settings.size("expert_used_count"),
        "moe_intermediate_size": settings.size("expert_feed_forward_length"),
        "shared_expert_intermediate_size": settings.optional("expert_shared_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _qwen3_5(settings: Settings, model_type: str) -> dict[str, Any]:
    linear = [settings.has(block, "ssm_out") for block in range(settings.layers)]
    return _transformer(settings, model_type) | {
        "layer_types": ["linear_attention" if is_linear else "full_attention" for is_linear in linear],
        "linear_num_key_heads": settings.size("ssm.group_count"),
        "linear_num_value_heads": settings.size("ssm.time_step_rank"),
        "linear_key_head_dim": settings.size("ssm.state_size"),
        "linear_value_head_dim": settings.size("ssm.inner_size") // settings.size("ssm.time_step_rank"),
        "linear_conv_kernel_dim": settings.size("ssm.conv_kernel"),
        "linear_value_heads_tiled": settings.metadata.flag(settings.key("ssm.v_head_reordered"), True),
    }


def _nemotron_h_block_kind(settings: Settings, block: int) -> str:
    for module, kind in (("ssm_in", "mamba"), ("ffn_gate_inp", "moe"), ("ffn_up", "mlp")):
        if settings.has(block, module):
            return kind
    return "attention"


def _nemotron_h(settings: Settings) -> dict[str, Any]:
    """The converter reorders the rows of q and k alike, which changes nothing where there are no rotary positions."""
    kinds = [_nemotron_h_block_kind(settings, block) for block in range(settings.layers)]
    epsilon = "attention.layer_norm_rms_epsilon"
    config = {
        "model_type": "nemotron_h",
        "layers_block_type": kinds,
        "layer_norm_epsilon": settings.number(epsilon if settings.get(epsilon) else "attention.layer_norm_epsilon"),
        "mamba_num_heads": settings.size("ssm.time_step_rank"),
        "mamba_head_dim": settings.size("ssm.inner_size") // settings.size("ssm.time_step_rank"),
        "n_groups": settings.size("ssm.group_count"),
        "ssm_state_size": settings.size("ssm.state_size"),
        "conv_kernel": settings.size("ssm.conv_kernel"),
    }
    if "mlp" in kinds:
        config["intermediate_size"] = settings.rows(f"blk.{kinds.index('mlp')}.ffn_up.weight")
    if "moe" in kinds:
        latent = f"blk.{kinds.index('moe')}.ffn_latent_down.weight"
        config |= {
            "n_routed_experts": settings.size("expert_count"),
            "num_experts_per_tok": settings.size("expert_used_count"),
            "moe_intermediate_size": settings.size("expert_feed_forward_length"),
            "moe_shared_expert_intermediate_size": settings.size("expert_shared_feed_forward_length"),
            "moe_latent_size": settings.rows(latent) if latent in settings.tensors else None,
            "n_group": settings.optional("expert_group_count"),
            "norm_topk_prob": settings.metadata.flag(settings.key("expert_weights_norm"), False),
            "routed_scaling_factor": settings.number("expert_weights_scale", 0) or 1.0,
        }
    return config


_ARCHITECTURES: dict[str, Callable[[Settings], dict[str, Any]]] = {
    "llama": lambda settings: _transformer(settings, "llama") | {"rope_interleaved": True},
    "qwen2": lambda settings: _transformer(settings, "qwen2"),
    "qwen3": lambda settings: _transformer(settings, "qwen3"),
    "qwen3moe": lambda settings: _transformer(settings, "qwen3_moe") | _experts(settings),
    "qwen35": lambda settings: _qwen3_5(settings, "qwen3_5_text"),
    "qwen35moe": lambda settings: _qwen3_5(settings, "qwen3_5_moe_text") | _experts(settings),
    "nemotron_h": _nemotron_h,
    "nemotron_h_moe": _nemotron_h,
}
