"""The dry run against what the real CPU back end allocates."""

import weakref

import pytest

from leyden.backends.base import LOGIT_ROWS, SMALL_STEP_TOKENS, Segment
from leyden.backends.cpu.backend import CpuBackend
from leyden.backends.cpu.dry_run import CpuDryRun
from leyden.checkpoint.config import Config
from leyden.checkpoint.sizes import Sizes
from leyden.engine.loading import LoadedModel
from leyden.engine.types import EngineOptions
from leyden.models import architecture
from leyden.models.footprint import Footprint
from tests.conftest import ARCHITECTURES

LARGE_STEP_TOKENS = 64


class CountingBackend(CpuBackend):
    """Notes the most bytes of outputs that were alive at once."""

    def __init__(self):
        super().__init__(threads=1)
        self.alive = 0
        self.peak = 0
        self._allocate = self._output
        self._output = self._counted_output

    def _counted_output(self, rows, columns):
        array = self._allocate(rows, columns)
        self.alive += array.nbytes
        self.peak = max(self.peak, self.alive)
        weakref.finalize(array, self._forget, array.nbytes)
        return array

    def _forget(self, size):
        self.alive -= size

    def peak_of(self, work):
        self.peak = before = self.alive
        work()
        return self.peak - before


@pytest.fixture(params=[*ARCHITECTURES, "tiny_nvfp4"])
def loaded(request):
    return LoadedModel(request.getfixturevalue(request.param), EngineOptions(), CountingBackend())


@pytest.fixture
def footprint(loaded):
    config = architecture(loaded.weights.config())
    return Footprint.of(config, Sizes(0), CpuDryRun(), with_predictor=loaded.predictor is not None)


def run_step(loaded, count, slot=0):
    tokens = range(count)
    batch = loaded.ops.batch([Segment(count, 0, slot, [slot])])
    hidden = loaded.forward(tokens, batch)
    if loaded.predictor:
        loaded.predictor.remember(tokens, hidden, loaded.state, batch)
    return hidden


def test_the_layout_is_that_of_the_loaded_model(loaded, footprint):
    assert footprint.layout == loaded.model.layout


def test_a_large_step_holds_the_outputs_that_were_traced(loaded, footprint):
    held = loaded.ops.peak_of(lambda: run_step(loaded, LARGE_STEP_TOKENS))
    assert held == LARGE_STEP_TOKENS * footprint.workspace.peak_outputs


def test_a_small_step_holds_all_its_outputs(loaded, footprint):
    """Its embeddings are decoded by NumPy, outside the arena, but a copy of its hidden rows is as large."""
    ops, workspace = loaded.ops, footprint.workspace
    batch = ops.batch([Segment(SMALL_STEP_TOKENS, 0, 0, [0])])
    assert (
        ops.peak_of(lambda: loaded.forward(range(SMALL_STEP_TOKENS), batch))
        == SMALL_STEP_TOKENS * workspace.all_outputs
    )
    assert ops.peak_of(lambda: run_step(loaded, SMALL_STEP_TOKENS)) <= SMALL_STEP_TOKENS * (
        workspace.hidden + workspace.drafter_outputs
    )


def test_the_arena_holds_a_small_step_and_logits_beside_a_paused_one(loaded, footprint):
    model, ops = loaded.model, loaded.ops

    def small_step():
        hidden = run_step(loaded, SMALL_STEP_TOKENS, slot=1)
        ops.log_softmax(model.logits(hidden))

    def work():
        batch = ops.batch([Segment(LARGE_STEP_TOKENS, 0, 0, [0])])
        stream = model.embed(range(LARGE_STEP_TOKENS))
        for index in range(len(model.block_kinds)):
            stream = model.run_block(index, stream, loaded.state, batch)
            if index == 0:
                small_step()
        stream = model.final_norm(stream)
        ops.log_softmax(loaded.logits(stream, range(LOGIT_ROWS)))

    spare = footprint.workspace.arena_bytes(LARGE_STEP_TOKENS) - ops.peak_of(work)
    assert 0 <= spare <= SMALL_STEP_TOKENS * footprint.workspace.hidden  # the small step's embeddings


def test_scratch_is_the_routers_input_the_widest_rounded_input_and_the_chosen_experts_rows(hybrid):
    config = architecture(Config.read(hybrid / "config.json"))
    hidden, mamba_inner, picks, expert_inner = 44, 72, 2, 28
    widest_input = max(mamba_inner, 6 * 20)  # attention's heads
    expected = 4 * hidden + 2 * widest_input + picks * ((4 + 2) * expert_inner + 4 * hidden)
    without, with_predictor = (
        Footprint.of(config, Sizes(0), CpuDryRun(), with_predictor=drafts).workspace.scratch for drafts in (False, True)
    )
    assert without == expected
    assert with_predictor == expected + 2 * (2 * hidden)  # its projection's input
