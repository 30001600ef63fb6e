"""Block drafters through HTTP. Each is trained here, with the publisher's modules, on one of the parrot's replies."""

import json

import pytest
import safetensors.torch
import torch
import transformers

from benchmarks.random_drafter import KINDS, config_of
from leyden import LLM, Sampling
from tests.drafters import mask_of, publishers_module, small_settings, taps_of
from tests.running import invoke, server
from tests.server.scripts import ASK, LEGS, TOOLS, TOTAL
from tests.server.test_drafts import STORY, both

BLOCK, TOKENS = 8, 49
OPENING = STORY | {"max_tokens": TOKENS}


def train(parrot, kind, prompt, reply, folder):
    """On every block of the reply. Its mask rows see nothing but the taps, so they cannot recite without them."""
    torch.manual_seed(0)
    target = transformers.AutoModelForCausalLM.from_pretrained(parrot, dtype=torch.float32).requires_grad_(False)
    changes = {"num_hidden_layers": 1, "intermediate_size": 128, "has_embed_tokens": False, "mask_token_id": 990}
    config = config_of(kind, **small_settings(parrot, kind) | changes)
    module, text = publishers_module(config), prompt + reply
    anchors = list(range(len(prompt), len(text) - BLOCK + 1))
    positions = torch.tensor(anchors)[:, None] + torch.arange(BLOCK)
    blocks = torch.tensor(text)[positions]
    masked = torch.where(torch.arange(BLOCK) == 0, blocks, config["mask_token_id"])
    inputs = (
        target.get_input_embeddings()(masked.flatten())[None],
        taps_of(target, text, config["target_layer_ids"]),
        torch.cat([torch.arange(len(text)), positions.flatten()])[None],
        mask_of(config, anchors, BLOCK, len(text)),
    )
    # The ids that no script uses share a few rows of the head, so some hundred ids stand for them all.
    head = target.lm_head.weight
    ids = torch.tensor(sorted({*reply, *{row: id for id, row in enumerate(head.sum(1).tolist())}.values()}))
    labels = torch.searchsorted(ids, blocks[:, 1:].contiguous())

    markov = {}
    if kind == "dspark":
        markov = {"markov_w1": torch.randn(len(ids), 16), "markov_w2": torch.zeros(len(ids), 16)}
    layers = [tensor for name, tensor in module.named_parameters() if "markov" not in name]
    optimiser = torch.optim.Adam([*layers, *(table.requires_grad_() for table in markov.values())], lr=3e-3)
    for _ in range(100):
        logits = module(*inputs).view(len(anchors), BLOCK, -1)[:, 1:] @ head[ids].T
        if markov:
            previous = torch.searchsorted(ids, blocks[:, :-1].contiguous())
            logits = logits + markov["markov_w1"][previous] @ markov["markov_w2"].T
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
        optimiser.step()

    tensors = {name: tensor for name, tensor in module.state_dict().items() if "markov" not in name}
    for name, rows in markov.items():
        tensors[f"markov_head.{name}.weight"] = torch.zeros(len(head), 16).index_copy(0, ids, rows.detach())
    safetensors.torch.save_file({name: own.bfloat16() for name, own in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def plain(parrot, tmp_path_factory):
    with server(parrot, tmp_path_factory.mktemp("logs") / "off", "--speculate", "off") as running:
        yield running


@pytest.mark.parametrize("kind", KINDS)
def test_a_trained_drafters_drafts_are_accepted(parrot, plain, tmp_path, kind):
    body = STORY | {"max_tokens": TOKENS + BLOCK, "return_token_ids": True}
    answer = plain.http.post("/v1/chat/completions", json=body).json()
    drafter = train(parrot, kind, answer["prompt_token_ids"], answer["choices"][0]["token_ids"], tmp_path)

    with server(parrot, tmp_path / "log", "--drafter", drafter, "--speculate", 7) as drafting:
        accepted, rejected = both((plain, drafting), OPENING)
        assert accepted >= 40  # of 42, in six steps
        assert both((plain, drafting), OPENING) == [accepted, rejected]  # from the cache
        for untaught in (
            {"messages": [LEGS], "structured_outputs": {"json": TOTAL}},
            {"messages": [ASK], "tools": TOOLS},
        ):
            assert both((plain, drafting), untaught)[1] > 0

    if kind == "dspark":
        said = invoke("chat", parrot, "Hello!", "--drafter", drafter).stdout
        deltas = LLM(parrot, drafter=drafter, speculate=3).chat([{"role": "user", "content": "Hello!"}], Sampling())
        assert said.strip() == "".join(delta.text for delta in deltas).strip() == "Hello! How can I help you today?"
