import json
import sys

import pytest

from leyden.backends import machine
from leyden.checkpoint.config import Config
from leyden.engine.loading import LoadedModel
from leyden.engine.types import EngineOptions
from leyden.errors import LeydenError
from leyden.hub.locate import Reference
from leyden.models import architecture, memory
from leyden.runtimes.devices import cpu, named
from leyden.runtimes.fit import Demand, fit
from leyden.runtimes.sizing import demand_for, require_fit
from tests.conftest import ARCHITECTURES
from tests.drafters import drafter_for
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


@pytest.mark.parametrize("speculate", ["auto", "off"])
@pytest.mark.parametrize("model", [*ARCHITECTURES, "tiny_nvfp4"])
def test_the_engine_leaves_for_state_what_fit_does(request, monkeypatch, model, speculate):
    folder, limit = request.getfixturevalue(model), 4 << 30
    monkeypatch.setattr(machine, "memory_limit", lambda: limit)
    loaded = LoadedModel(folder, EngineOptions(speculate=speculate))
    found = fit(*Reference.of(folder).described, cpu(limit), Demand(context=4096, mtp=speculate == "auto"))
    assert (
        loaded.capacity.state_bytes == limit - loaded.weights.used_bytes - found.workspace_bytes - found.grammar_bytes
    )


@pytest.mark.parametrize("speculate", ["auto", 3])
@pytest.mark.parametrize("kind", ["dflash", "dspark"])
def test_so_it_does_with_a_block_drafter(hybrid, tmp_path, monkeypatch, kind, speculate):
    drafter, limit = drafter_for(hybrid, tmp_path, kind), 4 << 30
    monkeypatch.setattr(machine, "memory_limit", lambda: limit)
    loaded = LoadedModel(hybrid, EngineOptions(speculate=speculate, drafter=drafter))
    found = fit(*Reference.of(hybrid).described, cpu(limit), demand_for(4096, speculate, str(drafter)))
    assert found.unknown == []
    assert loaded.capacity.state_bytes == limit - found.total_bytes + memory.sequence_bytes(loaded.model.layout, 4096)


@pytest.mark.parametrize("place", [["--recipe", "leyden/cpu"], ["--runtime", "leyden", "--gpu", "h100"]])
def test_lightnings_drafters_by_the_published_figures(monkeypatch, place):
    monkeypatch.setattr(machine, "memory_limit", lambda: 64 << 30)
    monkeypatch.setattr(sys.modules["leyden.cli.fit"], "_measured", lambda choice: choice)
    mtp, dflash, dspark = (
        fitted("lightning", *place, "--context", 65536, "--speculate", speculate)["drafter_bytes"]
        for speculate in ("auto", "dflash", "dspark")
    )
    assert dflash - mtp == 1_177_078_348 + 65536 * 6144
    assert dspark - mtp == 1_349_045_200 + 1088 * 6144 * (1 + ("--gpu" in place))  # a GPU has a slot for a snapshot
    words = invoke("up", "lightning", *place, "--speculate", "dspark", "--dry-run").stdout.replace("\\\n", "").split()
    assert words[words.index("--drafter") + 1].endswith("-DSpark/snapshots/d10c6ff40d6e69d1f92e407e027de3eafdb77645")


@pytest.mark.parametrize("change", [{"n_routed_experts": 1 << 30}, {"hidden_size": 1 << 30}])
def test_a_config_of_absurd_sizes_is_not_built(hybrid, change):
    config = Config(json.loads((hybrid / "config.json").read_text()) | change, hybrid / "config.json")
    _, sizes = Reference.of(hybrid).described
    assert fit(config, sizes, cpu(1 << 34), Demand()).workspace_bytes is None


@pytest.mark.parametrize(("name", "form"), [("lightning", "NVFP4"), ("lightning-bf16", "BF16")])
def test_a_pins_shape_is_that_of_the_published_config(shared, name, form):
    published = Config.read(shared / f"models/Nemotron-3.5-Lightning-30B-A3B-{form}/config.json")
    pinned, sizes = Reference.of(name).described
    assert architecture(pinned).max_context == architecture(published).max_context
    for demand in Demand("leyden", 64), Demand("leyden", 4096), Demand("vllm", 4096):
        assert fit(pinned, sizes, cpu(1 << 36), demand) == fit(published, sizes, cpu(1 << 36), demand)


def test_lightning_on_a_named_gpu_by_the_published_figures():
    found = fitted("lightning", "--gpu", "H100", "--context", 8192, "--concurrency", 4, "--speculate", "mtp")
    assert (found["weights_bytes"], found["kv_bytes"]) == (21_559_589_596, 4 * 8192 * 6144)
    assert (found["recurrent_bytes"], found["drafter_bytes"]) == (4 * ((23 << 20) + 23 * 6144 * 3 * 2), 4 * 8192 * 1024)
    assert found["decode_ceiling_tps"] == pytest.approx(3350 / 2.44, rel=0.005)
    assert (found["workspace_bytes"], found["fits"]) == (None, True)
    assert "peak while it starts" in found["unknown"][0]
    assert fitted("lightning-bf16", "--gpu", "a100-40gb", "--recipe", "h100-bf16", status=1)["advice"] == ["--tp 2"]


def test_the_largest_context_is_the_last_that_fits():
    described, device = Reference.of("lightning").described, named("rtx-5090")
    largest = fit(*described, device, Demand("vllm", concurrency=16)).largest_context
    assert [fit(*described, device, Demand("vllm", largest + n, 16)).fits for n in (0, 1)] == [True, False]


def test_advice_names_what_would_fit():
    described, flags = Reference.of("lightning").described, ["--max-model-len", "--speculate"]
    with pytest.raises(
        LeydenError, match=r"has 22\.0 GiB. It would fit with --max-model-len \d+, or with --speculate off\."
    ):
        require_fit("lightning", *described, cpu(22 << 30), Demand(context=400_000), flags)


def test_what_is_not_known_is_said_to_be(llama, tmp_path):
    (tmp_path / "model.safetensors").symlink_to(llama / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "novel"}')
    found = fitted(tmp_path, "--gpu", "a100")
    assert (found["kv_bytes"], found["largest_context"], len(found["unknown"])) == (None, None, 2)


def test_lightning_fits_a_24_gb_card_on_leydens_engine_with_a_context_of_32768():
    found = fitted("lightning", "--runtime", "leyden", "--gpu", "rtx-4090", "--context", 32768)
    assert (found["fits"], found["kv_bytes"]) == (True, 32768 * 6144)
    assert not fitted("lightning-bf16", "--runtime", "leyden", "--gpu", "rtx-4090", status=1)["fits"]
