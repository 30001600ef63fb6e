"""Block drafters for tests: small random ones, the publisher's implementation, and a spy on the engine's drafts."""

import importlib
import importlib.util
import json
import sys
import types
from pathlib import Path

import safetensors.torch
import torch
import transformers

from benchmarks.random_drafter import write_drafter
from leyden.engine.execution import executor, guessing
from leyden.engine.loading import BlockPass

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
WINDOW = 21  # so its ring has two pages


def small_settings(target, kind):
    config = transformers.AutoConfig.from_pretrained(target).get_text_config()
    settings = {
        "hidden_size": config.hidden_size, "vocab_size": config.vocab_size, "intermediate_size": 48,
        "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 24, "mask_token_id": 200,
        "target_layer_ids": [0, config.num_hidden_layers - 1],
    }  # fmt: skip
    return settings | ({"sliding_window": WINDOW, "markov_rank": 16} if kind == "dspark" else {})


def drafter_for(target, folder, kind, **changes):
    return write_drafter(folder, kind, **small_settings(target, kind) | changes)


def publishers_module(config):
    """Model Optimizer's. Its package takes many seconds to import, so only its files of layers are."""
    if "modelopt_plugins" not in sys.modules:
        package = sys.modules["modelopt_plugins"] = types.ModuleType("modelopt_plugins")
        package.__path__ = [str(Path(importlib.util.find_spec("modelopt").origin).parent / "torch/speculative/plugins")]
    plugin = importlib.import_module("modelopt_plugins.modeling_dspark")
    layers = importlib.import_module("modelopt_plugins.modeling_dflash")
    layers._compiled_sink_attention = layers._sink_attention_impl  # or it would be compiled, slowly
    # It takes its window from the mask alone.
    own = {key: value for key, value in config.items() if key not in ("layer_types", "sliding_window", "model_type")}
    own = {"block_size": 8} | {key: value for key, value in own.items() if value is not None}
    theirs = transformers.Qwen3Config(**own, attn_implementation="sdpa")
    return (plugin.DSparkModule if config.get("markov_rank") else plugin.DFlashModule)(theirs).eval()


def _widened(tensors):
    floats = {name: tensor.float() for name, tensor in tensors.items() if "weight_scale" not in name}
    for name, codes in tensors.items():
        if codes.dtype == torch.uint8:
            values = E2M1[torch.stack([codes & 15, codes >> 4], -1).long()].reshape(len(codes), -1, 16)
            floats[name] = (values * tensors[f"{name}_scale"].float()[..., None]).flatten(1) * tensors[
                f"{name}_scale_2"
            ]
    return floats


def mask_of(config, anchors, block, context, sliding=True):
    """For a block at each of the anchors, which are positions in the context: [1, 1, rows, context + rows]."""
    rows = torch.arange(len(anchors) * block)[:, None]
    anchor, earlier = torch.tensor(anchors)[rows // block], torch.arange(context)
    window = (sliding and config["sliding_window"]) or 1 << 30
    of_context = (earlier < anchor) & (earlier > anchor + rows % block - window)
    of_blocks = (rows // block == rows.T // block) & ((rows >= rows.T) | (not config["dflash_query_causal"]))
    return torch.where(torch.cat([of_context, of_blocks], 1), 0, -torch.inf)[None, None]


@torch.no_grad()
def taps_of(target, tokens, layers):
    """transformers' `hidden_states` would give the last layer's after the final norm, and so these are hooks."""
    outputs, blocks = {}, target.model.layers
    hooks = [blocks[n].register_forward_hook(lambda _, __, output, n=n: outputs.update({n: output})) for n in layers]
    target.model(torch.tensor([tokens]))
    for hook in hooks:
        hook.remove()
    return torch.cat([outputs[n] for n in layers], -1)


class PublishersDrafter:
    def __init__(self, folder, target_folder):
        self.target = transformers.AutoModelForCausalLM.from_pretrained(target_folder, dtype=torch.float32)
        self.config = json.loads((folder / "config.json").read_text())
        weights = _widened(safetensors.torch.load_file(folder / "model.safetensors"))
        self.embeddings = weights.pop("embed_tokens.weight", self.target.get_input_embeddings().weight)
        self.module = publishers_module(self.config)
        self.module.load_state_dict(weights)

    def taps(self, text):
        return taps_of(self.target, text, self.config["target_layer_ids"])

    @torch.no_grad()
    def draft(self, taps, anchor, count):
        """The block's hidden rows and its greedy drafts, after the positions that `taps` has."""
        config, module, context = self.config, self.module, taps.shape[1]
        block = [anchor] + [config["mask_token_id"]] * (count - config["sample_from_anchor"])
        masks = [
            mask_of(config, [context], len(block), context, kind != "full_attention") for kind in config["layer_types"]
        ]
        hooks = [
            layer.register_forward_pre_hook(lambda _, inputs, mask=mask: (*inputs[:3], mask))
            for layer, mask in zip(module.layers, masks, strict=True)
        ]
        hidden = module(self.embeddings[block][None], taps, torch.arange(context + len(block))[None])[0]
        for hook in hooks:
            hook.remove()
        drafts = [anchor]
        for row in hidden[-count:]:
            bias = module.markov_step(torch.tensor(drafts[-1]), row)[0] if config.get("markov_rank") else 0
            drafts.append(int((self.target.lm_head(row) + bias).argmax()))
        return hidden.numpy(), drafts[1:]


class Spy:
    """Notes each block that an engine drafts. It then swaps in the true text, spoilt at a place that `spoil` picks."""

    def __init__(self, monkeypatch):
        self.blocks = []  # (request, position, hidden rows, drafts)
        self.outcomes = set()  # how many drafts were right, of how many
        monkeypatch.setattr(executor, "guess", self._guess)

    def watch(self, engine, texts=(), spoil=lambda count: 0):
        self._engine, self._texts, self._spoil, self.blocks = engine, dict(texts), spoil, []
        return engine

    def _guess(self, loaded, work):
        if work.model != "block":
            return guessing.guess(loaded, work)
        ops, passes = loaded.ops, []

        def queued(layers, *others):
            assert isinstance(layers, BlockPass)
            passes.extend(type(ops).queued(ops, layers, *others))
            return passes

        ops.queued = queued
        try:
            guesses = guessing.guess(loaded, work)
        finally:
            del ops.queued
        (hidden,) = map(ops.fetch, passes)  # in one pass, however many
        replies = {reply.number: reply for reply in self._engine.scheduler.admission.running}
        given = []
        for sequence, drafts in zip(work.segments.sequences.tolist(), guesses, strict=True):
            reply, rows = replies[sequence], len(loaded.block_drafter.block(0, len(drafts)))
            self.blocks.append((reply.request.id, reply.computed, hidden[:rows].copy(), drafts))
            hidden = hidden[rows:]
            given.append(self._nearly_right(reply, len(drafts)) or drafts)
        return given

    def _nearly_right(self, reply, count):
        tokens = self._texts.get(reply.request.id, [])[len(reply.tokens) :][:count]
        if (at := self._spoil(len(tokens))) < len(tokens):
            tokens[at] = 2 + (tokens[at] + 1) % 200
        self.outcomes.add((at, len(tokens)))
        return tokens
