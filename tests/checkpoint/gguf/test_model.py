"""A GGUF is the checkpoint that it was made from; a damaged or unknown one gets one sentence."""

import functools
import json

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from leyden import LLM, LeydenError, Sampling
from leyden.backends.base import Segment
from leyden.backends.cpu.metered import MeteredBackend
from leyden.checkpoint.chat_templates import read_chat_templates
from leyden.checkpoint.defaults import GenerationDefaults
from leyden.checkpoint.tokenizer import Tokenizer, read_named_tokens
from leyden.checkpoint.weights import Weights, read_config
from leyden.engine.loading import LoadedModel, find_model
from leyden.engine.types import EngineOptions
from leyden.models import memory
from leyden.runtimes.choice import choose
from leyden.runtimes.options import HostingOptions
from tests.checkpoint import ggufs
from tests.checkpoint.test_loading import LFS, refusal
from tests.conftest import ARCHITECTURES, DRAFTING
from tests.running import invoke

converted = functools.cache(ggufs.convert)


def outputs(model):
    """The logits of a prompt and, if there is an MTP, of its first draft."""
    runner, tokens = LoadedModel(model, EngineOptions(kernels="reference")), list(range(5, 245, 12))
    batch = runner.ops.batch([Segment(len(tokens), 0, 0, [0])])
    hidden = runner.forward(tokens, batch)
    rows = [runner.logits(hidden, range(len(tokens)))]
    if mtp := runner.predictor:
        mtp.remember(tokens, hidden, runner.state, batch)
        following = runner.ops.batch([Segment(1, len(tokens), 0, [0])])
        rows.append(mtp.logits(mtp.forward([7], None, runner.state, following), ()))
    return np.concatenate(rows)


@pytest.mark.parametrize("model", ARCHITECTURES)
def test_the_logits_are_those_of_the_safetensors(request, tmp_path, model):
    metadata, tensors = converted(folder := request.getfixturevalue(model))
    expected = outputs(folder)
    assert len(expected) == 20 + (model in DRAFTING)
    for name, form in ("plain", tensors), ("fused", ggufs.fuse(tensors)):
        assert_allclose(outputs(ggufs.write(tmp_path / f"{name}.gguf", metadata, form)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model", ["qwen3_5", "latent_hybrid"])
def test_a_blob_of_ollamas_converter_is_the_same_model_without_its_mtp(request, tmp_path, model):
    metadata, tensors = converted(folder := request.getfixturevalue(model))
    architecture = metadata["general.architecture"]
    layers = metadata[f"{architecture}.block_count"] - 1
    spellings = {"latent_down": "latent_in", "latent_up": "latent_out", f"blk.{layers}.": "mtp.layers.0."}
    spellings |= {"ssm_dt.bias": "ssm_dt"} if model == "qwen3_5" else {}
    for usual, theirs in spellings.items():
        tensors = {name.replace(usual, theirs): tensor for name, tensor in tensors.items()}
    tensors |= {"v.blk.0.attn_q.weight": IQ2_XS["output.weight"], "mm.0.weight": np.ones((2, 2), np.float32)}
    own = {"block_count": layers, "nextn_predict_layers": None, "moe_latent_size": None}
    metadata = metadata | {f"{architecture}.{key}": value for key, value in own.items()}
    metadata |= {"tokenizer.ggml.pre": "default", "tokenizer.ggml.eos_token_ids": [1, 9]}
    blob = ggufs.write(tmp_path / "sha256-0f", metadata, tensors)
    assert_allclose(outputs(find_model(str(blob))), outputs(folder)[:-1], atol=1e-4, rtol=0)
    assert GenerationDefaults.read(blob).stop_ids == {1, 9}
    assert choose(HostingOptions(str(blob), gpu="rtx-4090", dry=True)).recipe.name == "leyden/gpu"


def test_a_vision_tower_beside_a_model_is_passed_over_whatever_its_name(file):
    for name in ("toy.mmproj-f16.gguf", "projector.gguf"):
        ggufs.write(file.with_name(name), {"general.architecture": "clip"}, {})
    assert find_model(file.parent) == file


def test_quantised_tensors_are_mapped_and_keep_their_scales(qwen3_moe, tmp_path):
    metadata, tensors = converted(qwen3_moe)
    rng, scales = np.random.default_rng(0), np.float32([2, 3, 5])
    stack = gguf.quantize(rng.standard_normal((3, 8, 64), np.float32), Type.Q5_1)
    head = rng.integers(0, 256, (4, 72), np.uint8)
    changed = {"blk.0.ffn_up_exps.weight": (stack, Type.Q5_1), "blk.0.ffn_up_exps.scale": scales}
    changed |= {"output.weight": (head, Type.NVFP4), "output.scale": scales[:1], "output.input_scale": scales[2:]}
    changed |= {"blk.0.attn_k.k_scale": scales[:1]}
    weights = Weights(ggufs.write(tmp_path / "m.gguf", metadata, tensors | changed))
    expert = weights.matrix("model.layers.0.mlp.experts.1.up_proj", 8, 64)
    assert (expert.format, expert.data.flags.writeable) == ("Q5_1", False)
    assert_array_equal(expert.decode(), gguf.dequantize(stack, Type.Q5_1)[1] * 3)
    assert_array_equal(weights.matrix("lm_head", 4, 128).decode(), gguf.dequantize(head, Type.NVFP4) * 2)


@pytest.fixture
def file(hybrid, tmp_path):
    return ggufs.write(tmp_path / "toy.gguf", *converted(hybrid))


def apart(hybrid):
    """The metadata and tensors of a model without its MTP, and of the MTP alone."""
    metadata, tensors = converted(hybrid)
    trunk = metadata | {"nemotron_h_moe.block_count": 5, "nemotron_h_moe.nextn_predict_layers": None}
    own = {name: tensor for name, tensor in tensors.items() if not name.startswith("blk.5.")}
    side = {name: tensor for name, tensor in tensors.items() if not name.startswith("blk.") or name not in own}
    return (trunk, own), (metadata, side)


def test_any_part_or_the_folder_gives_a_split_model_with_the_mtp_beside_it(hybrid, file, tmp_path):
    (folder := tmp_path / "split").mkdir()
    trunk, (metadata, side) = apart(hybrid)
    ggufs.write(folder / "toy.gguf", *trunk, split_max_tensors=25, small_first_shard=True)
    first, second, last = sorted(folder.iterdir())
    ggufs.write(folder / "mtp-toy-0-wider.gguf", metadata | {"nemotron_h_moe.embedding_length": 48}, side)
    expected, alone = outputs(file), Weights(first).fingerprint()
    assert_array_equal(outputs(first), expected[:-1])
    assert "holds only an MTP" in refusal(ggufs.write(folder / "mtp-toy.gguf", metadata, side))
    for model in (second, folder):
        assert_array_equal(outputs(model), expected)
    assert Weights(first).fingerprint() != alone

    second.replace(folder / "spare.gguf")
    assert refusal(last) == f"{second} is missing."
    assert "holds 2 GGUF models" in refusal(folder)
    assert "part of a split GGUF" in refusal(folder / "spare.gguf")


def test_a_chat_with_a_grammar_is_that_of_the_safetensors(hybrid, file):
    def reply(model):
        tools = [{"type": "function", "function": {"name": "f", "strict": True, "parameters": {"type": "object"}}}]
        deltas = LLM(model).chat([{"role": "user", "content": "é"}], Sampling(temperature=0, max_tokens=4), tools=tools)
        return [delta.token_id for delta in deltas]

    assert reply(str(file)) == reply(hybrid)


def test_defaults_and_named_tokens(hybrid, tmp_path):
    metadata, _ = converted(hybrid)
    sampling = {"temp": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0.05, "penalty_repeat": 1.1}
    metadata = metadata | {f"general.sampling.{key}": value for key, value in sampling.items()}
    path = ggufs.write(tmp_path / "m.gguf", metadata | {"tokenizer.ggml.eos_token_id": 0}, {})
    assert GenerationDefaults.read(path) == GenerationDefaults(0.6, 0.95, 20, frozenset({0, 1}), 0.05, 1.1)
    assert read_named_tokens(path) == {"eos_token": "<|im_start|>"}


def test_fit_and_up_take_a_gguf_for_leyden_if_it_can_read_it(hybrid, file, tmp_path, monkeypatch):
    monkeypatch.setattr(MeteredBackend, "ceilings", lambda _: {"read": 1e10})
    found = json.loads(invoke("fit", file, "--context", 130, "--json").stdout)
    runner = LoadedModel(file, EngineOptions())
    state = found["kv_bytes"] + found["recurrent_bytes"] + found["drafter_bytes"]
    assert (found["runtime"], state) == ("leyden", memory.sequence_bytes(runner.model.layout, 130))
    assert found["weights_bytes"] == runner.weights.mapped_bytes
    assert choose(HostingOptions(str(tmp_path), dry=True)).recipe.name == "leyden/cpu"

    metadata, tensors = converted(hybrid)
    other = ggufs.write(tmp_path / "iq.gguf", metadata, tensors | IQ2_XS)
    choice = choose(HostingOptions(str(other), dry=True))
    assert choice.recipe.name == "llama.cpp/cpu"
    assert any("IQ2_XS" in reason for reason in choice.reasons)
    theirs = json.loads(invoke("fit", other, "--context", 130, "--json").stdout)
    assert (theirs["runtime"], theirs["kv_bytes"]) == ("llama.cpp", 130 * 2 * 2 * 2 * 20 * 2)


IQ2_XS = {"output.weight": (np.zeros((2, 74), np.uint8), Type.IQ2_XS)}


@pytest.mark.parametrize(
    ("metadata", "tensors", "words"),
    [
        ({}, IQ2_XS, r"output.weight in \S+ has the type IQ2_XS"),
        ({}, {"blk.2.attn_output.bias": np.ones(44, np.float32)}, "blk.2.attn_output.bias in .* does not support"),
        ({}, {"blk.0.ssm_d": None}, "mixer.D is missing"),
        ({"general.architecture": "gemma3"}, {}, '"gemma3", an architecture that Leyden does not run'),
        ({"tokenizer.ggml.pre": "gpt-4o"}, {}, '"gpt-4o", a pre-tokenizer that Leyden does not know'),
        ({"tokenizer.ggml.model": "bert"}, {}, '"bert", a kind of tokenizer'),
        ({"prism.hadamard.version": 1}, {}, "hadamard"),
        ({"nemotron_h_moe.block_count": 2**31 - 1}, {}, "blk.6.attn_norm.weight is missing"),
        ({"nemotron_h_moe.expert_used_count": [0, 2, 3]}, {}, "the same in every block"),
        ({"nemotron_h_moe.embedding_length": 48}, {}, "but the metadata implies"),
    ],
)
def test_what_leyden_does_not_run_is_named(hybrid, tmp_path, metadata, tensors, words):
    tensors = {name: tensor for name, tensor in (converted(hybrid)[1] | tensors).items() if tensor is not None}
    with pytest.raises(LeydenError, match=words):
        LLM(ggufs.write(tmp_path / "m.gguf", converted(hybrid)[0] | metadata, tensors))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: LFS, "Git LFS pointer"),
        (lambda data: b"<!DOCTYPE html>", "not a GGUF file"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: data[:3000], "inside its header"),
        (lambda data: data[:-40], "is cut short at"),
    ],
)
def test_a_damaged_file_is_named_even_if_it_was_read_before(file, damage, words):
    read_config(file)
    file.write_bytes(damage(file.read_bytes()))
    assert refusal(file).startswith(str(file))
    assert words in refusal(file)


@pytest.fixture(scope="module")
def intact(qwen3_5_moe, tmp_path_factory):
    """A file's bytes, and the places in its header that are not the letters of a name or a token."""
    metadata, tensors = converted(qwen3_5_moe)
    reader = gguf.GGUFReader(ggufs.write(tmp_path_factory.mktemp("intact") / "m.gguf", metadata, ggufs.fuse(tensors)))
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]
    starts = [
        field.offset + sum(p.nbytes for p in field.parts[:n]) for field in fields for n in range(len(field.parts[:7]))
    ]
    return reader.data.tobytes(), starts


@given(data=st.data())
def test_a_header_with_any_bytes_changed_loads_or_is_refused_in_one_sentence(intact, tmp_path_factory, data):
    whole, starts = bytearray(intact[0]), intact[1]
    changes = st.tuples(
        st.sampled_from(starts), st.sampled_from([0, 0, 1, 3, 7]), st.integers(0, 13) | st.integers(0, 255)
    )
    for start, offset, byte in data.draw(st.lists(changes, min_size=1, max_size=2)):
        whole[start + offset] = byte
    (path := tmp_path_factory.mktemp("changed") / "m.gguf").write_bytes(whole)
    faults = []
    for read in (Tokenizer, GenerationDefaults.read, read_chat_templates, read_named_tokens, load):
        try:
            read(path)
        except LeydenError as error:
            faults.append(str(error))
    assert all("\n" not in fault and fault.endswith(".") for fault in faults)


def load(path):
    LoadedModel(path, EngineOptions(kernels="reference"))
