"""YaRN and block-scaled FP8, against transformers."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal

from leyden.engine.loading import LoadedModel
from leyden.engine.types import EngineOptions
from leyden.errors import LeydenError
from tests.checkpoint import ggufs
from tests.running import logits
from tests.toys import write_qwen

TOKENS = np.random.default_rng(0).integers(0, 250, 150).tolist()
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def expected_logits(folder, **options):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    with torch.no_grad():
        return theirs(torch.tensor([TOKENS])).logits[0].numpy()


def edited(folder, copy, edit):
    shutil.copytree(folder, copy)
    config = json.loads((copy / "config.json").read_text())
    edit(config.get("text_config", config))
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def as_qwens_cards_say(scaling):
    def edit(config):
        config |= {"rope_theta": config.pop("rope_parameters")["rope_theta"], "rope_scaling": scaling}

    return edit


@pytest.mark.parametrize(
    ("model", "edit"),
    [
        ("qwen3", as_qwens_cards_say(YARN)),
        ("qwen2", as_qwens_cards_say({"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 4096})),
        ("qwen3", as_qwens_cards_say(YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False})),
        ("qwen3", as_qwens_cards_say(YARN | {"attention_factor": 1.5})),
        ("qwen3", as_qwens_cards_say(YARN | {"mscale": 2.0, "mscale_all_dim": 0.5})),
        ("qwen3_5", lambda config: config["rope_parameters"].update(YARN)),
    ],
)
def test_yarn(request, tmp_path, model, edit):
    plain = request.getfixturevalue(model)
    expected = expected_logits(folder := edited(plain, tmp_path / "yarn", edit))
    assert_allclose(logits(folder, TOKENS, kernels="reference"), expected, atol=3e-4, rtol=0)
    assert np.abs(logits(plain, TOKENS, kernels="reference") - expected).max() > 0.1
    whole = logits(folder, TOKENS)
    assert_allclose(whole, expected, atol=0.05, rtol=0)
    assert_array_equal(logits(folder, TOKENS, [1] * len(TOKENS)), whole)


def test_yarn_from_an_option_or_a_gguf_is_that_of_the_config(qwen3, tmp_path):
    scaling = YARN | {"original_max_position_embeddings": 8192}
    expected = logits(edited(qwen3, tmp_path / "yarn", as_qwens_cards_say(scaling)), TOKENS, kernels="reference")
    assert_array_equal(logits(qwen3, TOKENS, kernels="reference", rope_scaling=scaling), expected)

    metadata, tensors = ggufs.convert(qwen3)
    own = {"type": "yarn", "factor": 4.0, "original_context_length": 8192}
    metadata |= {f"qwen3.rope.scaling.{key}": value for key, value in own.items()}
    file = ggufs.write(tmp_path / "m.gguf", metadata, tensors)
    assert_allclose(logits(file, TOKENS, kernels="reference"), expected, atol=1e-4, rtol=0)

    plain, scaled = (LoadedModel(qwen3, EngineOptions(rope_scaling=given)) for given in (None, scaling))
    assert (plain.info.max_model_len, scaled.info.max_model_len) == (8192, 32768)
    assert plain.fingerprint() != scaled.fingerprint()


@pytest.mark.parametrize(("factor", "words"), [(0.5, "too small"), (1e20, "longer than"), ("4", "not a number")])
def test_a_wrong_factor_is_named(qwen3, factor, words):
    with pytest.raises(LeydenError, match=f"factor to .*{words}"):
        LoadedModel(qwen3, EngineOptions(rope_scaling=YARN | {"factor": factor}))


def test_a_model_without_rotary_positions_refuses_yarn(hybrid):
    with pytest.raises(LeydenError, match="no rotary positions"):
        LoadedModel(hybrid, EngineOptions(rope_scaling=YARN))


def test_fp8_in_blocks_as_qwen_publishes_it(tmp_path):
    write_qwen(tmp_path, "qwen3", hidden_size=256, intermediate_size=384, head_dim=64)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        rows, columns = tensors[name].shape
        blocks = tensors[name].float().reshape(rows // 128, 128, columns // 128, 128)
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        tensors[name] = (blocks / scales).to(torch.float8_e4m3fn).reshape(rows, columns)
        tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0] * (0.1 + torch.rand(rows // 128, columns // 128))
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    config = json.loads((tmp_path / "config.json").read_text())
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))

    expected = expected_logits(tmp_path, quantization_config=transformers.FineGrainedFP8Config(dequantize=True))
    assert_allclose(logits(tmp_path, TOKENS, kernels="reference"), expected, atol=3e-4, rtol=0)
    whole = logits(tmp_path, TOKENS)
    assert_allclose(whole, expected, atol=0.02, rtol=0)
    assert_array_equal(logits(tmp_path, TOKENS, [1] * len(TOKENS)), whole)
