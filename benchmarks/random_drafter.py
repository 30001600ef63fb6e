"""Writes a block drafter with random weights, in the layout of Lightning's. The tests take it in small sizes."""

import json
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy

_BOTH = {
    "model_type": "qwen3", "hidden_act": "silu", "hidden_size": 2688, "intermediate_size": 6144, "num_hidden_layers": 6,
    "num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128, "attention_bias": False, "rms_norm_eps": 1e-6,
    "vocab_size": 131072, "draft_vocab_size": None, "max_position_embeddings": 1048576, "rope_theta": 10000,
    "target_layer_ids": [1, 5, 19, 29, 41, 51], "mask_token_id": 990, "sample_from_anchor": False,
    "has_embed_tokens": True, "has_lm_head": False,
}  # fmt: skip
_YARN = {"rope_type": "yarn", "factor": 128, "original_max_position_embeddings": 8192, "rope_theta": 10000}
_OWN = {
    "dflash": {
        "architectures": ["DFlashDraftModel"], "dflash_query_causal": False, "sliding_window": None,
        "attention_sink_bias": False, "rope_parameters": _YARN,
    },
    "dspark": {
        "architectures": ["Qwen3DSparkModel"], "block_size": 8, "dflash_query_causal": True, "sliding_window": 1024,
        "attention_sink_bias": True, "rope_parameters": None, "markov_head_type": "vanilla", "markov_rank": 512,
    },
}  # fmt: skip
KINDS = tuple(_OWN)


def config_of(kind: str, **changes: object) -> dict:
    config = _BOTH | _OWN[kind] | changes
    window = config["sliding_window"]
    own_kinds = "layer_types" in config
    config.setdefault(
        "layer_types", ["sliding_attention" if window else "full_attention"] * config["num_hidden_layers"]
    )
    nested = {key: config[key] for key in ("target_layer_ids", "mask_token_id", "sample_from_anchor")}
    nested |= {"causal": config["dflash_query_causal"], "use_swa": bool(window) and not own_kinds}
    return config | {"dflash_config": nested | ({"swa_window_size": window} if window else {})}


def write_drafter(folder: Path, kind: str, *, nvfp4: bool = False, seed: int = 0, **changes: object) -> Path:
    config, rng, tensors = config_of(kind, **changes), np.random.default_rng(seed), {}
    hidden, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    heads, head_dim = config["num_attention_heads"], config["head_dim"]
    normal = rng.standard_normal(1 << 16)

    def vector(name: str, size: int, low: float = 0.5, high: float = 1.5) -> None:
        tensors[name] = rng.uniform(low, high, size).astype(ml_dtypes.bfloat16)

    def bf16(name: str, rows: int, columns: int, gain: float = 1) -> None:
        values = (normal * gain / columns**0.5).astype(ml_dtypes.bfloat16)
        tensors[f"{name}.weight"] = values[rng.integers(1 << 16, size=(rows, columns), dtype=np.uint16)]

    def four_bits(name: str, rows: int, columns: int) -> None:
        tensors[f"{name}.weight"] = rng.integers(256, size=(rows, columns // 2), dtype=np.uint8)
        tensors[f"{name}.weight_scale"] = rng.uniform(1, 4, (rows, columns // 16)).astype(ml_dtypes.float8_e4m3fn)
        tensors[f"{name}.weight_scale_2"] = np.array(0.13 / columns**0.5, np.float32)

    large = four_bits if nvfp4 else bf16
    if config["has_embed_tokens"]:
        bf16("embed_tokens", vocabulary, hidden, gain=hidden**0.5)
    large("fc", hidden, len(config["target_layer_ids"]) * hidden)
    vector("hidden_norm.weight", hidden)
    vector("norm.weight", hidden)
    for layer in (f"layers.{index}" for index in range(config["num_hidden_layers"])):
        vector(f"{layer}.input_layernorm.weight", hidden)
        vector(f"{layer}.post_attention_layernorm.weight", hidden)
        bf16(f"{layer}.self_attn.q_proj", heads * head_dim, hidden)
        bf16(f"{layer}.self_attn.o_proj", hidden, heads * head_dim, gain=2)
        for name in "kv":
            bf16(f"{layer}.self_attn.{name}_proj", config["num_key_value_heads"] * head_dim, hidden)
        for name in "qk":
            vector(f"{layer}.self_attn.{name}_norm.weight", head_dim)
        if config["attention_sink_bias"]:
            vector(f"{layer}.self_attn.attention_sink_bias", heads, -1, 4)
        large(f"{layer}.mlp.gate_proj", inner, hidden)
        large(f"{layer}.mlp.up_proj", inner, hidden)
        large(f"{layer}.mlp.down_proj", hidden, inner)
    if rank := config.get("markov_rank"):
        bf16("markov_head.markov_w1", vocabulary, rank, gain=rank**0.5)
        large("markov_head.markov_w2", vocabulary, rank)

    folder.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


if __name__ == "__main__":
    write_drafter(Path(sys.argv[2]), sys.argv[1], nvfp4=True)
