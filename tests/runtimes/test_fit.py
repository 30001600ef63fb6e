import json
import weakref

import pytest

from leyden.backends.base import SMALL_STEP_TOKENS, Segment
from leyden.backends.cpu.backend import CpuBackend
from leyden.checkpoint.config import Config
from leyden.engine.loading import LoadedModel
from leyden.engine.types import EngineOptions
from leyden.errors import LeydenError
from leyden.hub.locate import Reference
from leyden.models import memory, shape_of
from leyden.runtimes.devices import cpu, named
from leyden.runtimes.fit import Demand, fit, require_fit
from tests.conftest import ARCHITECTURES
from tests.running import invoke


def fitted(*arguments, status=0):
    return json.loads(invoke("fit", *arguments, "--json", status=status).stdout)


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize(("model", "speculate"), [("llama", "auto"), ("hybrid", "off"), ("tiny_nvfp4", "auto")])
def test_the_sums_are_those_of_the_loaded_model(request, model, speculate, narrow):
    folder = request.getfixturevalue(model)
    runner = LoadedModel(folder, EngineOptions(speculate=speculate, kv_cache_dtype="int8" if narrow else "float16"))
    found = fit(
        *Reference.of(folder).described, cpu(1 << 34), Demand("leyden", 130, 3, narrow, mtp=speculate == "auto")
    )
    assert found.kv_bytes + found.recurrent_bytes + found.drafter_bytes == 3 * memory.sequence_bytes(
        runner.model.layout, 130
    )
    assert found.weights_bytes == runner.weights.mapped_bytes


class Counting(CpuBackend):
    """Notes the most values of outputs that were alive at once."""

    def __init__(self):
        super().__init__(1)
        allocate, self.alive, self.most = self._output, [], 0

        def output(rows, columns):
            self.alive.append(rows * columns)
            self.most = max(self.most, sum(self.alive))
            weakref.finalize(array := allocate(rows, columns), self.alive.remove, rows * columns)
            return array

        self._output = output


@pytest.mark.parametrize(("tokens", "field"), [(SMALL_STEP_TOKENS, "output_values"), (64, "step_values")])
@pytest.mark.parametrize("model", [*ARCHITECTURES, "tiny_nvfp4"])
def test_a_shape_counts_the_outputs_that_a_step_holds(request, model, tokens, field):
    folder = request.getfixturevalue(model)
    runner = LoadedModel(folder, EngineOptions(speculate="off"), ops := Counting())
    ops.most = loaded = sum(ops.alive)
    runner.forward(range(tokens), ops.batch([Segment(tokens, 0, 0, [0])]))
    shape = shape_of(Config.read(folder / "config.json"))
    assert getattr(shape, field) == pytest.approx((ops.most - loaded) / tokens, rel=0.05)


@pytest.mark.parametrize(("name", "form"), [("lightning", "NVFP4"), ("lightning-bf16", "BF16")])
def test_a_pins_shape_is_that_of_the_published_config(shared, name, form):
    published = Config.read(shared / f"models/Nemotron-3.5-Lightning-30B-A3B-{form}/config.json")
    assert shape_of(Reference.of(name).config) == shape_of(published)


def test_lightning_on_a_named_gpu_by_the_published_figures():
    found = fitted("lightning", "--gpu", "H100", "--context", 8192, "--concurrency", 4, "--speculate", "mtp")
    assert (found["weights_bytes"], found["kv_bytes"]) == (21_559_589_596, 4 * 8192 * 6144)
    assert (found["recurrent_bytes"], found["drafter_bytes"]) == (4 * ((46 << 20) + 23 * 6144 * 3 * 2), 4 * 8192 * 1024)
    assert found["decode_ceiling_tps"] == pytest.approx(3350 / 2.44, rel=0.005)
    assert (found["workspace_bytes"], found["fits"]) == (None, True)
    assert "peak while it starts" in found["unknown"][0]
    assert fitted("lightning-bf16", "--gpu", "rtx 5090", status=1)["advice"] == ["--tp 2"]


def test_the_largest_context_is_the_last_that_fits():
    described, device = Reference.of("lightning").described, named("rtx-5090")
    largest = fit(*described, device, Demand("vllm", concurrency=16)).largest_context
    assert [fit(*described, device, Demand("vllm", largest + n, 16)).fits for n in (0, 1)] == [True, False]


def test_advice_names_what_would_fit():
    with pytest.raises(
        LeydenError, match=r"has 22\.0 GiB. It would fit with --max-model-len \d+, or with --speculate off\."
    ):
        require_fit("lightning", *Reference.of("lightning").described, cpu(22 << 30), Demand(context=400_000))


def test_what_is_not_known_is_said_to_be(llama, tmp_path):
    (tmp_path / "model.safetensors").symlink_to(llama / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "novel"}')
    found = fitted(tmp_path, "--gpu", "a100")
    assert (found["kv_bytes"], found["largest_context"], len(found["unknown"])) == (None, None, 2)
