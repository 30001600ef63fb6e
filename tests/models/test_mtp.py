"""The multi-token predictor against the published maths, written out in PyTorch over transformers' hidden rows."""

import pytest
import safetensors.torch
import torch
import transformers
from numpy.testing import assert_allclose

from leyden.engine.runner import Runner
from leyden.engine.types import EngineOptions
from leyden.ops.backend import Segment


def published(weights, config, following, hidden):
    """Row t takes token[t + 1] and h[t], and gives the row from which the head predicts token[t + 2]."""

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
        routed = sum(scores[e] * expert(x, f"experts.{e}") for e in chosen) / scores[chosen].sum()
        u[t] += config.routed_scaling_factor * routed + expert(x, "shared_experts")
    return norm(u, "1.final_layernorm")


@pytest.mark.parametrize(("kernels", "tolerance"), [("reference", 3e-4), (None, 2e-2)])
@pytest.mark.parametrize("model", ["hybrid", "tiny_bf16"])
@pytest.mark.usefixtures("float_arithmetic")
@torch.no_grad()
def test_logits_at_three_depths_after_chunks_and_rejected_drafts(request, model, kernels, tolerance):
    folder = request.getfixturevalue(model)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    weights = {k: v.float() for f in folder.glob("*.safetensors") for k, v in safetensors.torch.load_file(f).items()}
    tokens = torch.randint(250, (70,), generator=torch.manual_seed(0)).tolist()
    runner, position = Runner(folder, EngineOptions(kernels=kernels)), 0
    ops, mtp, state = runner.ops, runner.predictor, runner.state
    for count, drafts, accepted in (1, [], 0), (1, [7, 7], 0), (58, [], 0), (1, [*tokens[61:63], 7], 2):
        batch = ops.batch([Segment(count + len(drafts), position, 0, [0, 1], len(drafts))])
        step = tokens[position : position + count] + drafts
        mtp.remember(step, runner.forward(step, batch), state, batch)
        ops.commit(batch, [accepted])
        position += count + accepted

    hidden, ours = theirs.model(torch.tensor([tokens[:position]])).last_hidden_state[0], None
    for at in range(position, position + 3):
        guess = published(weights, theirs.config, tokens[1 : at + 1], hidden)[-1:]
        hidden = torch.cat([hidden, guess])
        ours = mtp.forward([tokens[at]], ours, state, ops.batch([Segment(1, at, 0, [0, 1])]))
        assert_allclose(mtp.logits(ours, ()), guess @ weights["lm_head.weight"].T, atol=tolerance, rtol=0)
