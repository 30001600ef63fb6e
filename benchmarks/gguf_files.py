"""GGUFs from llama.cpp's own converter and quantiser, against the safetensors that they were made from."""

import json
import re
import shutil
import tempfile
import unicodedata
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

from benchmarks.accuracy import peer_divergence, write_base
from benchmarks.divergence import divergence, logprobs, passages
from benchmarks.materials import SHARED, SMOLLM, Materials
from leyden.backends.base import Segment
from leyden.chat.conversation import Conversation
from leyden.chat.prompting.prompts import Prompter
from leyden.checkpoint.gguf.discovery import read_header
from leyden.checkpoint.tokenizer import Tokenizer
from leyden.engine.loading import LoadedModel, find_model
from leyden.engine.types import EngineOptions

PASSAGES = 2
SAME_LOGITS = 1e-3
RESOLUTION = 2e-5  # of llama-perplexity's divergence, whose reference has 16 bits
MISREAD = 0.02  # a median at which llama.cpp would be computing another model than the reference is
_SMALL_TYPES = "Q4_1 Q3_K_S Q2_K_S IQ4_NL IQ4_XS IQ3_S IQ3_XXS"
_TO_CONVERT = "to-convert"
_VARIED = "They'LL pay 1234567.89€  for cafe\u0301s\r\n\n\t中文 नमस्ते 🙂‍↔️ HTTPServer(x)/\n <think> <|im_end|>  "


def _qwen_tokenizer(materials: Materials, folder: Path) -> None:
    """Qwen2's vocabulary, which comes with llama.cpp's source, under Qwen3.6's template."""
    import transformers

    metadata = read_header(materials.peer() / "source/models/ggml-vocab-qwen2.gguf").metadata
    tokens, types = metadata.get("tokenizer.ggml.tokens"), metadata.get("tokenizer.ggml.token_type")
    tokenizer = transformers.Qwen2Tokenizer(
        vocab={token: id for id, token in enumerate(tokens) if types[id] in (1, 3)},
        merges=[tuple(merge.split(" ")) for merge in metadata.get("tokenizer.ggml.merges")],
        eos_token="<|im_end|>",
        extra_special_tokens=["<|im_start|>"],
    )
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"])
    tokenizer.save_pretrained(folder)
    shutil.copy(SHARED / "models/Qwen3.6-27B-NVFP4-modelopt/chat_template.jinja", folder)


def _lightning_tokenizer(materials: Materials, folder: Path) -> None:
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(materials.checkpoint("tiny") / name, folder)


def _copy_without_experts(folder: Path) -> None:
    """The converter knows dense blocks only by a pattern, in a config that says nothing of experts.

    transformers would add its defaults for them, unless there is no model_type by which to know the config.
    """
    copy, config = shutil.copytree(folder, folder / _TO_CONVERT), json.loads((folder / "config.json").read_text())
    letters = {"mlp": "-", "mamba": "M", "linear_attention": "M"}
    pattern = "".join(letters.get(kind, "*") for kind in config["layers_block_type"])
    config = {key: value for key, value in config.items() if not re.search("expert|moe|_group$|_type$", key)}
    config |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
    (copy / "config.json").write_text(json.dumps(config))


def _toy(materials: Materials, name: str) -> Path:
    """The tests' random checkpoint, with a real tokenizer and with rows that are whole blocks of a K-quant."""
    if (folder := materials.folder / f"toy-{name}").exists():
        return folder
    from safetensors.torch import load_file, save_file

    from tests.toys import WRITERS

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64}
    sizes |= {"moe_intermediate_size": 256} if "moe" in name or name == "latent_hybrid" else {}
    tokenizer: Callable[[Materials, Path], None] = _qwen_tokenizer
    if "hybrid" in name:
        tokenizer = _lightning_tokenizer
        sizes |= {"vocab_size": 131072, "eos_token_id": 11, "mamba_num_heads": 8, "mamba_head_dim": 64}
        sizes |= {"ssm_state_size": 32, "moe_shared_expert_intermediate_size": 512}
        sizes |= {"moe_latent_size": 512, "num_nextn_predict_layers": 1} if name == "latent_hybrid" else {}
    else:
        sizes |= {"vocab_size": 151936, "eos_token_id": 151645}
    if "qwen3_5" in name:
        sizes |= {"linear_num_value_heads": 8, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
        sizes |= {"shared_expert_intermediate_size": 256} if "moe" in name else {}
        rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
        sizes["rope_parameters"] = rope | {"mrope_interleaved": True, "mrope_section": [3, 3, 2]}
    shutil.rmtree(unfinished := materials.folder / f"partial-toy-{name}", ignore_errors=True)
    tokenizer(materials, WRITERS[name](unfinished, **sizes))
    tensors = load_file(file := unfinished / "model.safetensors")  # some of an MTP's are float32
    save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, file, {"format": "pt"})
    if name == "dense_hybrid":
        _copy_without_experts(unfinished)
    return unfinished.rename(folder)


def _prompts(model: Path) -> list[list[int]]:
    tools = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]
    turns = [("system", _VARIED), ("user", topics["strings"]), ("assistant", _VARIED), ("user", _VARIED)]
    conversation = Conversation.parse(messages=[{"role": role, "content": text} for role, text in turns], tools=tools)
    prompter = Prompter(model)
    return [list(prompter.chat(conversation).ids), list(prompter.raw(_VARIED + topics["types"]).ids)]


def _with_a_draft(model: Path, tokens: list[int]) -> NDArray[np.float32]:
    """The reference's logits, and as one more row those of the MTP, if there is one."""
    runner = LoadedModel(model, EngineOptions(kernels="reference", max_model_len=64))
    batch = runner.ops.batch([Segment(len(tokens), 0, 0, [0])])
    hidden = runner.forward(tokens, batch)
    rows = [runner.logits(hidden, range(len(tokens)))]
    if mtp := runner.predictor:
        mtp.remember(tokens, hidden, runner.state, batch)
        following = runner.ops.batch([Segment(1, len(tokens), 0, [0])])
        rows.append(mtp.logits(mtp.forward(tokens[:1], None, runner.state, following), range(rows[0].shape[1])))
    return np.concatenate(rows)


def _divergences(materials: Materials, gguf: Path, texts: list[list[int]], threads: int) -> list[list[float]]:
    """Leyden's and llama.cpp's mean and median, from the float32 reference on the same file."""
    values: list[float] = []
    with tempfile.NamedTemporaryFile(dir=materials.folder) as base:
        for reference, tuned in zip(logprobs(gguf, "reference", texts), logprobs(gguf, None, texts), strict=True):
            write_base(base, texts, reference)
            values.extend(divergence(reference, tuned))
        base.flush()
        return [[np.mean(values), np.median(values)], peer_divergence(materials, gguf, base.name, threads)]


def _model(materials: Materials, threads: int, name: str, folder: Path, forms: str, *flags: str) -> bool:
    """The first form holds the safetensors' own numbers, and the others are quantised from it."""
    first, *others = forms.split()
    exact = materials.gguf(folder / _TO_CONVERT if (folder / _TO_CONVERT).exists() else folder, name, *flags)
    texts, prompts, passed = passages(folder, PASSAGES), _prompts(folder), True
    for form, gguf in [(first, exact), *((form, materials.quantised(exact, form)) for form in others)]:
        same_ids, logits = _prompts(gguf) == prompts, ""
        holds = same_ids
        if gguf == exact:
            ours, theirs = (_with_a_draft(model, texts[0][:48]) for model in (gguf, folder))
            error = np.abs(ours - theirs).max() if ours.shape == theirs.shape else np.inf
            holds, logits = holds and error < SAME_LOGITS, f"{error:.0e}" + " with the MTP" * (len(ours) > 48)
        mine, peer = _divergences(materials, gguf, texts, threads)
        holds = holds and peer[1] < MISREAD and all(a <= max(b, RESOLUTION) for a, b in zip(mine, peer, strict=True))
        types = sorted({tensor.type for tensor in read_header(gguf).tensors.values()} - {"F32"})
        print(
            f"| {name} | {form} | {' '.join(types)} | {'same' if same_ids else 'OTHER'} | {logits} "
            f"| {mine[0]:.1e} / {mine[1]:.1e} | {peer[0]:.1e} / {peer[1]:.1e} | {'holds' if holds else 'BROKEN'} |",
            flush=True,
        )
        passed &= bool(holds)
    return passed


def _vocabulary(materials: Materials, name: str) -> bool:
    """llama.cpp does not normalise text as Qwen's tokenizers do, so texts that this would change are left out."""
    path = materials.peer() / f"source/models/ggml-vocab-{name}.gguf"
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    cases = zip(texts, Path(f"{path}.out").read_text().split("\n"), strict=False)
    tokenizer = Tokenizer(path)
    same = [
        tokenizer.encode(t) == list(map(int, ids.split())) for t, ids in cases if unicodedata.is_normalized("NFC", t)
    ]
    print(f"{name}: {sum(same)} of llama.cpp's {len(same)} test texts give its ids.")
    return all(same)


def compare(materials: Materials, threads: int) -> bool:
    results = [_vocabulary(materials, name) for name in ("gpt-2", "llama-bpe", "llama-spm", "qwen2", "qwen35")]
    print(
        "\n| Model | File | Its types | Prompt ids | Logits off the safetensors' by "
        f"| Leyden's KL, mean / median | llama.cpp's | Gate: no larger |\n{'|---' * 8}|"
    )
    model, toy, bf16 = partial(_model, materials, threads), partial(_toy, materials), ("--outtype", "bf16")
    results += [
        model("SmolLM2-135M", find_model(SMOLLM), f"BF16 F16 Q8_0 Q4_0 Q4_K_M Q5_K_M {_SMALL_TYPES}", *bf16),
        model("tiny-lightning", materials.checkpoint("tiny"), "NVFP4 Q8_0"),
        model("tiny-super", toy("latent_hybrid"), "BF16 Q4_K_M MXFP4_MOE", *bf16),
        model("tiny-nano-4b", toy("dense_hybrid"), "BF16 Q5_K_M", *bf16),
        model("tiny-qwen3.5", toy("qwen3_5"), "BF16 Q4_K_M Q6_K", *bf16),
        model("tiny-qwen3.5-moe", toy("qwen3_5_moe"), "BF16 Q4_K_M Q5_K_M", *bf16),
        model("tiny-qwen3-moe-fused", toy("qwen3_moe"), "BF16 Q4_K_M", *bf16, "--fuse-qkv"),
        model("tiny-qwen2", toy("qwen2"), "BF16", *bf16),
    ]
    return all(results)
