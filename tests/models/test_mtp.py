"""The multi-token predictor against the published maths, in PyTorch over transformers' hidden rows."""

import copy

import pytest
import safetensors.torch
import torch
import transformers
from numpy.testing import assert_allclose

from leyden.backends.base import Segment
from leyden.engine.loading import LoadedModel
from leyden.engine.types import EngineOptions
from tests.conftest import DRAFTING


def nemotron(weights, model, following, hidden):
    """Row t takes token[t + 1] and h[t], and gives the row from which the head predicts token[t + 2]."""
    config = model.config

    def norm(x, name):
        return torch.rms_norm(x, x.shape[-1:], weights[f"mtp.layers.{name}.weight"], config.layer_norm_epsilon)

    def linear(x, name):
        return x @ weights[f"mtp.layers.{name}.weight"].T

    def expert(x, name):
        return linear(linear(x, f"1.mixer.{name}.up_proj").relu() ** 2, f"1.mixer.{name}.down_proj")

    embedded = weights["backbone.embeddings.weight"][following]
    u = linear(torch.cat([norm(embedded, "0.enorm"), norm(hidden, "0.hnorm")], 1), "0.eh_proj")
    x = norm(u, "0.norm")
    q, k, v = (linear(x, f"0.mixer.{n}_proj").view(len(x), -1, config.head_dim).transpose(0, 1) for n in "qkv")
    attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    u = u + linear(attended.transpose(0, 1).flatten(1), "0.mixer.o_proj")
    for t, x in enumerate(norm(u, "1.norm")):
        scores = linear(x, "1.mixer.gate").sigmoid()
        bias = weights["mtp.layers.1.mixer.gate.e_score_correction_bias"]
        chosen = (scores + bias).topk(config.num_experts_per_tok).indices
        inner = linear(x, "1.mixer.fc1_latent_proj") if config.moe_latent_size else x
        routed = sum(scores[e] * expert(inner, f"experts.{e}") for e in chosen) / scores[chosen].sum()
        routed = linear(routed, "1.mixer.fc2_latent_proj") if config.moe_latent_size else routed
        u[t] += config.routed_scaling_factor * routed + expert(x, "shared_experts")
    return norm(u, "1.final_layernorm")


def qwen(weights, model, following, hidden):
    """The same, through a copy of transformers' own attention layer that is given the predictor's weights."""

    def norm(x, name):
        return torch.rms_norm(x, x.shape[-1:], 1 + weights[f"mtp.{name}.weight"], model.config.rms_norm_eps)

    layer = copy.deepcopy(model.model.layers[model.config.layer_types.index("full_attention")])
    own = {name.removeprefix("mtp.layers.0."): tensor for name, tensor in weights.items()}
    if count := getattr(model.config, "num_experts", 0):
        gate, up, down = (
            torch.stack([own[f"mlp.experts.{e}.{kind}_proj.weight"] for e in range(count)])
            for kind in ("gate", "up", "down")
        )
        own |= {"mlp.experts.gate_up_proj": torch.cat([gate, up], 1), "mlp.experts.down_proj": down}
    layer.load_state_dict({name: own[name] for name in layer.state_dict()})
    embedded = norm(model.model.embed_tokens.weight[following], "pre_fc_norm_embedding")
    u = (torch.cat([embedded, norm(hidden, "pre_fc_norm_hidden")], 1) @ weights["mtp.fc.weight"].T)[None]
    turns = model.model.rotary_emb(u, torch.arange(len(hidden)).expand(3, 1, -1))
    causal = torch.full((1, 1, len(hidden), len(hidden)), -torch.inf).triu(1)
    return norm(layer(u, position_embeddings=turns, attention_mask=causal)[0], "norm")


@pytest.mark.parametrize(("kernels", "tolerance"), [("reference", 3e-4), (None, 2e-2)])
@pytest.mark.parametrize("model", [*DRAFTING, "tiny_bf16"])
@pytest.mark.usefixtures("float_arithmetic")
@torch.no_grad()
def test_logits_at_three_depths_after_chunks_and_rejected_drafts(request, model, kernels, tolerance):
    folder = request.getfixturevalue(model)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    weights = {k: v.float() for f in folder.glob("*.safetensors") for k, v in safetensors.torch.load_file(f).items()}
    tokens = torch.randint(250, (70,), generator=torch.manual_seed(0)).tolist()
    runner, position = LoadedModel(folder, EngineOptions(kernels=kernels)), 0
    ops, mtp, state = runner.ops, runner.predictor, runner.state
    for count, drafts, accepted in (1, [], 0), (1, [7, 7], 0), (58, [], 0), (1, [*tokens[61:63], 7], 2):
        batch = ops.batch([Segment(count + len(drafts), position, 0, [0, 1], len(drafts))])
        step = tokens[position : position + count] + drafts
        mtp.remember(step, runner.forward(step, batch), state, batch)
        ops.commit(batch, [accepted])
        position += count + accepted

    hidden, ours = theirs.model(torch.tensor([tokens[:position]])).last_hidden_state[0], None
    for at in range(position, position + 3):
        guess = (qwen if "qwen" in model else nemotron)(weights, theirs, tokens[1 : at + 1], hidden)[-1:]
        hidden = torch.cat([hidden, guess])
        ours = mtp.forward([tokens[at]], ours, state, ops.batch([Segment(1, at, 0, [0, 1])]))
        assert_allclose(mtp.logits(ours, ()), theirs.lm_head(guess), atol=tolerance, rtol=0)
