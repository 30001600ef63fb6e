"""The engine on the interpreter: a request gets the bits that it gets alone, op by op, with no cache and no drafts."""

import dataclasses
import random
from collections import Counter
from unittest.mock import patch

import pytest

from leyden.backends.gpu.ahead import GpuStepAhead
from leyden.backends.gpu.store import DeviceStore
from leyden.engine import capacity
from leyden.engine.drafting.speculation import Speculation
from leyden.engine.engine import Engine
from leyden.engine.types import EngineOptions, Failure, Request, Sampling
from leyden.errors import DeviceFaultError, DeviceMemoryError
from tests.backends.gpu.test_models import relative_errors
from tests.drafters import Spy, drafter_for
from tests.engine.drafting.test_blocks import by_place
from tests.engine.test_one_answer import Oracle, alone, bits
from tests.toys import write_hybrid, write_llama, write_qwen3_5

pytestmark = pytest.mark.usefixtures("triton")
# The interpreter's time goes by layers and heads, so these have as few as will do.
MODELS = {
    "lightning": lambda folder: write_hybrid(
        folder, layers_block_type=["mamba", "moe", "attention"], mamba_num_heads=1, n_groups=1, num_key_value_heads=1,
        n_routed_experts=3,
    ),
    "qwen": lambda folder: write_qwen3_5(
        folder, layer_types=["linear_attention", "full_attention"], num_hidden_layers=2, linear_num_key_heads=1,
        linear_num_value_heads=1, num_key_value_heads=1,
    ),
    "llama": write_llama,
}  # fmt: skip
START = random.Random(0).choices(range(2, 250), k=62)  # so that replies cross into a second page
REQUESTS = [
    Request(0, START, Sampling(temperature=1, seed=1, max_tokens=6, logprobs=2, ignore_eos=True)),
    Request(
        1, [7, 8, 9], Sampling(temperature=0, seed=0, max_tokens=5, logprobs=1, frequency_penalty=0.5, ignore_eos=True)
    ),
    Request(2, [9, 8], Sampling(seed=2, max_tokens=4, logprobs=0), scored=True, grammar="start: /[a-c]{9}/"),
]


def engine_for(folder, **options):
    return Engine(folder, EngineOptions(**{"device": "interpreter", "max_num_seqs": 4, "speculate": "off"} | options))


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory, triton):
    folder = MODELS[request.param](tmp_path_factory.mktemp(request.param))
    cold = engine_for(folder, cache_bytes=0)
    cold.loaded.ops.graph_rows = 0
    cold.scheduler._runs_ahead = False
    return folder, [(case, alone(cold, case)) for case in REQUESTS]


only_lightning = pytest.mark.parametrize("model", ["lightning"], indirect=True)


def together(engine, cases):
    transcripts = [engine.submit(case) for case, _ in cases]
    while engine.busy:
        engine.step()
    assert [bits(transcript.outputs) for transcript in transcripts] == [bits(expected) for _, expected in cases]
    return transcripts


def spy(owner, name):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def test_batched_from_graphs_and_run_ahead_then_cached_and_drafted_then_from_disk(model, tmp_path):
    folder, cases = model
    engine = engine_for(folder, cache_dir=tmp_path, speculate=3)
    with spy(GpuStepAhead, "adopt") as adopt, patch.object(Speculation, "wishes", return_value={}):
        together(engine, cases)
    assert max(len(call.args[1]) for call in adopt.mock_calls) > 1

    oracle = Oracle(random.Random(3), cases, engine)
    first, _ = together(engine, cases[:2])
    assert first.outputs[0].start.cached_tokens == len(START) - 1
    assert any(0 < accepted < drafted for drafted, accepted in oracle.outcomes)
    engine.close()

    restarted = engine_for(folder, cache_dir=tmp_path, speculate=2)  # with the model's own predictor, if it has one
    (first,) = together(restarted, cases[:1])
    assert first.outputs[0].start.cached_tokens == len(START) - 1
    assert restarted.load().draft_tokens or not restarted.loaded.predictor


@only_lightning
def test_paused_preempted_and_spilled_to_the_host(model, monkeypatch):
    folder, cases = model
    roomy = capacity.on_a_gpu

    def tight(*arguments):
        return dataclasses.replace(roomy(*arguments), streams=2, slot_frames=3, page_frames=2, context=128)

    monkeypatch.setattr(capacity, "on_a_gpu", tight)
    engine = engine_for(folder, slice_seconds=1e-9, speculate=2)
    engine.loaded.ops.graph_rows = 0  # so that drafts are committed without a graph too
    with spy(DeviceStore, "_spill") as spill:
        together(engine, [cases[0], cases[2], cases[1]])
        (first,) = together(engine, cases[:1])
    assert len({call.args[0] for call in spill.mock_calls}) == 2  # pages and slots
    assert engine.load().preemptions
    assert first.outputs[0].start.cached_tokens == len(START) - 1


@only_lightning
@pytest.mark.parametrize("kind", ["dflash", "dspark"])
def test_a_block_drafter_gives_the_references_rows_and_the_same_bits_from_disk(model, monkeypatch, tmp_path, kind):
    folder, ((case, expected), *_) = model
    drafter = drafter_for(folder, tmp_path / "drafter", kind, num_hidden_layers=1, num_key_value_heads=1)
    watcher, texts = Spy(monkeypatch), {case.id: [*case.prompt, *(output.id for output in expected)]}

    def blocks(engine, plain_steps=0):
        """After plain steps, which run ahead and so move the slot, one draft of each block is accepted."""
        wishes = Speculation.wishes

        def later(self, replies, beside_prompts):
            return wishes(self, replies, beside_prompts) if len(replies[0].tokens) > len(START) + plain_steps else {}

        with patch.object(Speculation, "wishes", later):
            outputs = alone(watcher.watch(engine, texts, lambda count: 1), case)
        return outputs, watcher.blocks

    options = {"speculate": 3, "drafter": drafter, "cache_dir": tmp_path / "state"}
    outputs, cold = blocks(engine_for(folder, **options))
    assert bits(outputs) == bits(expected)
    with spy(GpuStepAhead, "adopt") as adopt:
        outputs, restored = blocks(engine_for(folder, **options), plain_steps=2)
    assert (bits(outputs), outputs[0].start.cached_tokens, adopt.called) == (bits(expected), len(START) - 1, True)
    assert by_place(restored) == by_place(cold[1:]) != {}

    _, (reference, *_) = blocks(Engine(folder, EngineOptions(kernels="reference", speculate=3, drafter=drafter)))
    assert relative_errors(cold[0][2], reference[2]).max() < 3e-2
    assert cold[0][3] == reference[3]


def failing_at(engine, launch_number, error):
    device, launches = engine.loaded.ops.device, Counter()
    launch = device.launch

    def failing(*arguments):
        launches["made"] += 1
        if launches["made"] == launch_number:
            raise error
        launch(*arguments)

    device.launch = failing


@only_lightning
@pytest.mark.parametrize("launch_number", [5, 33, 58])
def test_an_interrupt_costs_no_bit(model, launch_number):
    folder, (_, (case, expected), _) = model
    engine = engine_for(folder)
    failing_at(engine, launch_number, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        alone(engine, case)
    outputs = engine._transcripts[case.id].outputs
    while engine.busy:
        engine.step()
    assert bits(outputs) == bits(expected)


@only_lightning
def test_a_device_fault_fails_the_open_requests_and_all_later_ones(model):
    engine = engine_for(model[0])
    failing_at(engine, 3, DeviceFaultError("the GPU failed (an illegal address)", "start Leyden again"))
    transcripts = [engine.submit(case) for case in REQUESTS[:2]]
    while engine.busy:
        engine.step()
    message = "The GPU failed (an illegal address): start Leyden again."
    assert [transcript.outputs for transcript in transcripts] == [[Failure(0, message)], [Failure(1, message)]]
    assert alone(engine, REQUESTS[2]) == [Failure(2, message)]
    assert engine.load().failure == message  # which /health reports


@only_lightning
def test_running_out_of_memory_fails_only_that_request(model):
    folder, (_, (case, expected), _) = model
    engine = engine_for(folder)
    failing_at(engine, 3, DeviceMemoryError("the GPU is out of memory", "lower --max-model-len"))
    assert alone(engine, case) == [Failure(1, "The GPU is out of memory: lower --max-model-len.")]
    assert bits(alone(engine, case)) == bits(expected)
