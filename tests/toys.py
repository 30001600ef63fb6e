"""Very small random checkpoints, written by transformers, for tests that need nothing from outside."""

import json

import safetensors.torch
import tokenizers
import torch
import transformers

CONTROLS = ["<|im_start|>", "<|im_end|>"]
VOCABULARY = 263
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tokenizer(folder):
    """One token a byte, after the two control tokens."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({t: n for n, t in enumerate(CONTROLS + alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def _write(folder, config, dtype):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.ndim == 1:
                low, high = (-4, 0) if "A_log" in name or "dt_bias" in name else (0.5, 1.5)
                tensor.uniform_(low, high)
            else:
                tensor.normal_(0, 1.5 * tensor.shape[-1] ** -0.5)
    model.to(dtype).save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def write_hybrid(folder):
    config = transformers.NemotronHConfig(
        vocab_size=VOCABULARY, hidden_size=44, layers_block_type=["mamba", "moe", "attention", "mamba", "attention"],
        num_attention_heads=6, num_key_value_heads=2, head_dim=20, mamba_num_heads=4, mamba_head_dim=18, n_groups=2,
        ssm_state_size=12, n_routed_experts=6, num_experts_per_tok=2, moe_intermediate_size=28, eos_token_id=1,
        moe_shared_expert_intermediate_size=36, routed_scaling_factor=2.5, max_position_embeddings=8192,
    )  # fmt: skip
    _write(folder, config, torch.bfloat16)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    predictor = {
        name.replace(f"backbone.layers.{theirs}.", f"mtp.layers.{ours}."): tensor.flip(0)
        for ours, theirs in enumerate((2, 1))  # an attention block and a block of experts
        for name, tensor in tensors.items()
        if name.startswith(f"backbone.layers.{theirs}.")
    }
    predictor |= {
        f"mtp.layers.{name}.weight": torch.rand(44) + 0.5 for name in ("0.enorm", "0.hnorm", "1.final_layernorm")
    }
    predictor["mtp.layers.0.eh_proj.weight"] = torch.randn(44, 88) / 9
    safetensors.torch.save_file(tensors | predictor, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_llama(folder):
    rope = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=60, intermediate_size=50, num_hidden_layers=2, num_attention_heads=3,
        num_key_value_heads=1, max_position_embeddings=8192, eos_token_id=1,
        rope_parameters=rope | {"original_max_position_embeddings": 64},
    )  # fmt: skip
    return _write(folder, config, torch.float32)
