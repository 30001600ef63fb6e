"""DFlash and DSpark in the engine, against the publisher's modules over transformers' layers."""

import json
import random
import shutil

import pytest
from numpy.testing import assert_allclose

from benchmarks.random_drafter import KINDS, config_of
from leyden import LLM, LeydenError
from leyden.checkpoint.config import Config
from leyden.engine.engine import Engine
from leyden.engine.types import EngineOptions, Request, Sampling
from leyden.hub.locate import Reference
from leyden.models import architecture, memory
from leyden.models.drafters.block_config import BlockDrafterConfig
from tests.checkpoint import ggufs
from tests.drafters import PublishersDrafter, Spy, drafter_for
from tests.engine.test_one_answer import alone
from tests.running import invoke

MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 30}


def drafts_beside_the_publishers(monkeypatch, target, oracle, folder, prompt_tokens=245, **options):
    """Each block of a reply in which some drafts are accepted. It crosses a span, and a ring goes round twice."""
    rng = random.Random(0)
    request = Request(
        0, rng.choices(range(2, 250), k=prompt_tokens), Sampling(temperature=0, max_tokens=20, ignore_eos=True)
    )
    plain = alone(Engine(target, EngineOptions(speculate="off", kernels=options.get("kernels"))), request)
    text, spy = [*request.prompt, *(output.id for output in plain)], Spy(monkeypatch)
    engine = Engine(target, EngineOptions(speculate=7, drafter=folder, **options))
    alone(spy.watch(engine, {0: text}, lambda count: rng.randint(0, min(count, 3))), request)
    assert engine.load().accepted_tokens > 3
    assert len(spy.blocks) > 3

    theirs = PublishersDrafter(folder, oracle)
    taps = theirs.taps(text)
    for _, position, hidden, drafts in spy.blocks:
        yield (hidden, drafts), theirs.draft(taps[:, :position], text[position], len(drafts))


@pytest.mark.parametrize(("kernels", "tolerance"), [("reference", 2e-4), (None, 2e-2)])
@pytest.mark.parametrize(
    ("model", "kind", "changes"),
    [
        ("hybrid", "dflash", {"target_layer_ids": [1, 2, 4]}),
        ("hybrid", "dspark", {"target_layer_ids": [1, 2, 4]}),
        ("qwen3", "dspark", {"sample_from_anchor": True, "has_embed_tokens": False}),
        ("qwen3_5_moe", "dflash", MIXED),
    ],
)
@pytest.mark.usefixtures("float_arithmetic")
def test_hidden_rows_and_drafts_are_the_publishers(
    request, monkeypatch, tmp_path, model, kind, changes, kernels, tolerance
):
    target = request.getfixturevalue(model)
    folder, same = drafter_for(target, tmp_path, kind, **changes), []
    for ours, theirs in drafts_beside_the_publishers(monkeypatch, target, target, folder, kernels=kernels):
        assert_allclose(ours[0], theirs[0], atol=tolerance, rtol=0)
        same.append(ours[1] == theirs[1])
    assert all(same) if kernels else sum(same) >= len(same) - 1  # rounding may flip a close call


@pytest.mark.parametrize("kind", KINDS)
def test_so_they_are_in_nvfp4(monkeypatch, tmp_path, tiny_nvfp4, tiny_bf16, kind):
    folder = drafter_for(tiny_nvfp4, tmp_path, kind, nvfp4=True, has_embed_tokens=False, target_layer_ids=[1, 5, 8])
    for ours, theirs in drafts_beside_the_publishers(
        monkeypatch, tiny_nvfp4, tiny_bf16, folder, 30, kernels="reference"
    ):
        assert_allclose(ours[0], theirs[0], atol=5e-4, rtol=0)
        assert ours[1] == theirs[1]


def test_dsparks_state_does_not_grow_with_the_text(hybrid, tmp_path):
    def added(kind, tokens):
        plain, drafting = (
            Engine(hybrid, EngineOptions(speculate=speculate, drafter=drafter_for(hybrid, tmp_path / kind, kind)))
            for speculate in ("off", 7)
        )
        return [memory.sequence_bytes(e.loaded.model.layout, tokens) for e in (drafting, plain)]

    for kind, growth in (("dspark", 1), ("dflash", 32)):
        (short, short_plain), (long, long_plain) = added(kind, 128), added(kind, 4096)
        assert long - long_plain == growth * (short - short_plain) > 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_pins_shape_is_that_of_the_whole_config(tmp_path, kind):
    lightning = architecture(Reference.of("lightning").config)
    pinned = BlockDrafterConfig.parse(Reference.of(f"lightning-{kind}").config, lightning)
    assert pinned == BlockDrafterConfig.parse(Config(config_of(kind), tmp_path), lightning)
    assert (pinned.taps, pinned.trained_drafts) == ((1, 5, 19, 29, 41, 51), 7)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 48}, "is for a model with a hidden size of 48, and this one has 44."),
        ({"vocab_size": 1000}, "is for a model with a vocabulary of 1,000, and this one has 263."),
        ({"target_layer_ids": [1, 5]}, "is for a model with at least 6 layers, and this one has 5."),
        ({"num_target_layers": 9}, "is for a model with 9 layers, and this one has 5."),
        ({"target_layer_ids": [-1]}, "sets target_layer_ids to [-1], which is not a list"),
        ({"target_layer_ids": "15"}, "sets target_layer_ids"),
        ({"mask_token_id": 263}, "sets mask_token_id to 263, which is not a token"),
        ({"markov_head_type": "rnn"}, "which Leyden does not support"),
        ({"draft_vocab_size": 100}, "which Leyden does not support"),
        ({"layer_types": [["x"], 1]}, "sets layer_types"),
        ({"architectures": ["DFlash2DraftModel"]}, "a drafter that Leyden does not run"),
        ({"intermediate_size": 64}, "has the shape [48, 44], but config.json implies [64, 44]."),
    ],
)
def test_a_drafter_that_does_not_suit_is_refused_in_one_sentence(hybrid, tmp_path, changes, message):
    file = drafter_for(hybrid, tmp_path, "dspark") / "config.json"
    config = json.loads(file.read_text()) | changes
    config["dflash_config"] = {key: config.get(key, value) for key, value in config["dflash_config"].items()}
    file.write_text(json.dumps(config))
    with pytest.raises(LeydenError) as refusal:
        LLM(hybrid, drafter=tmp_path)
    assert message in str(refusal.value)
    assert ". " not in str(refusal.value)


@pytest.mark.parametrize(
    "command", [["chat"], ["chat", "--force"], ["serve", "--port", 0], ["fit"], ["up", "--dry-run"]]
)
def test_a_drafter_is_no_model(hybrid, tmp_path, command):
    for drafter in (drafter_for(hybrid, tmp_path, "dflash"), "lightning-dspark"):
        with pytest.raises(LeydenError, match=f"^{drafter} is a drafter and not a model; give it with --drafter"):
            invoke(*command, drafter)


def test_a_model_is_no_drafter(hybrid, qwen3, tmp_path):
    gguf = ggufs.write(tmp_path / "m.gguf", *ggufs.convert(qwen3))
    for drafter, message in (
        (qwen3, "is not a DFlash or DSpark drafter"),
        (gguf, "is a GGUF; a drafter must be"),
        ("lightning-dflash", "The drafter lightning-dflash is for a model with a hidden size of 2,688"),
    ):
        for force in ([], ["--force"]):
            with pytest.raises(LeydenError, match=message):
                invoke("chat", hybrid, "Hi", "--drafter", drafter, *force)


def test_a_drafter_that_is_overwritten_while_in_use_does_not_end_the_process(hybrid, tmp_path):
    folder = drafter_for(hybrid, tmp_path / "drafter", "dspark")
    engine = Engine(hybrid, EngineOptions(speculate=3, drafter=folder))
    reply = engine.submit(Request(0, [5, 6], Sampling(max_tokens=50, ignore_eos=True)))
    engine.step()
    shutil.copyfile(folder / "config.json", folder / "model.safetensors")
    while engine.busy:
        engine.step()
    assert reply.outputs[-1].message == "model.safetensors was changed while the model was in use."
