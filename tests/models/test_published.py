"""The publishers' own configs, with nothing changed but their sizes."""

import json

import pytest
import torch
import transformers
from numpy.testing import assert_allclose

from leyden.checkpoint.config import Config
from leyden.models import architecture
from leyden.models.footprint import StateShape
from tests.running import logits
from tests.toys import VOCABULARY, write_random

SMALL = {
    "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 40, "moe_intermediate_size": 12, "head_dim": 24,
    "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 4, "bos_token_id": 0, "eos_token_id": 1,
    "mamba_num_heads": 16, "mamba_head_dim": 5, "ssm_state_size": 6, "n_routed_experts": 24, "moe_latent_size": 16,
    "moe_shared_expert_intermediate_size": 20, "linear_key_head_dim": 16, "linear_value_head_dim": 12,
    "num_experts": 12, "shared_expert_intermediate_size": 20,
}  # fmt: skip
SMALL_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "num_position_embeddings": 4}


def shrunk(config):
    config.pop("quantization_config", None)
    text = config.get("text_config", config)
    text |= {key: size for key, size in SMALL.items() if key in text}
    if "vision_config" in config:
        config["vision_config"] |= SMALL_VISION | {"out_hidden_size": 32}
        text["layer_types"], text["rope_parameters"]["mrope_section"] = text["layer_types"][:4], [1, 1, 1]
    else:
        at = text["hybrid_override_pattern"].index("*")
        text["hybrid_override_pattern"] = text["hybrid_override_pattern"][at - 2 : at + 2]
    return config


@pytest.mark.parametrize(
    "name",
    [
        *(f"Nemotron-3-{size}" for size in ("Nano-30B-A3B-BF16", "Nano-4B-BF16", "Super-120B-A12B")),
        *(f"Qwen3.{size}" for size in ("5-0.8B", "6-27B-NVFP4-modelopt", "6-35B-A3B-NVFP4-modelopt")),
    ],
)
def test_the_reference_matches_transformers(shared, tmp_path, name):
    config = shrunk(json.loads((shared / "models" / name / "config.json").read_text()))
    (tmp_path / "config.json").write_text(json.dumps(config))
    kind = transformers.AutoModelForImageTextToText if "vision_config" in config else transformers.AutoModelForCausalLM
    write_random(tmp_path, transformers.AutoConfig.from_pretrained(tmp_path), torch.bfloat16, kind)
    (tmp_path / "config.json").write_text(json.dumps(config))
    tokens = torch.randint(250, (1, 70), generator=torch.manual_seed(0))
    with torch.no_grad():
        expected = kind.from_pretrained(tmp_path, dtype=torch.float32)(tokens, use_cache=False).logits[0]
    assert_allclose(logits(tmp_path, tokens[0].tolist(), [40, 1, 29], kernels="reference"), expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "kv_values", "state_values"),
    [
        ("Nemotron-3-Super-120B-A12B", 8 * 2 * 2 * 128, 40 * 128 * 64 * 128),
        ("Qwen3.6-27B-NVFP4-modelopt", 16 * 2 * 4 * 256, 48 * 48 * 128 * 128),
    ],
)
def test_the_state_of_the_whole_model(shared, name, kv_values, state_values):
    shape = StateShape.of(architecture(Config.read(shared / "models" / name / "config.json")))
    assert (shape.kv_layers * shape.kv_values, shape.state_values) == (kv_values, state_values)
