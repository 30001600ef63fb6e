"""Typed configs: what is refused, when, and how often the file is read."""

import json
import shutil
from pathlib import Path

import pytest

from leyden.checkpoint.config import Config
from leyden.engine.loading import LoadedModel
from leyden.engine.types import EngineOptions
from leyden.errors import CheckpointError
from leyden.models import architecture, architecture_for_sizing
from leyden.models.footprint import StateShape


def changed(folder, change):
    path = folder / "config.json"
    return Config(json.loads(path.read_text()) | change, path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "mistral"}, '"mistral", an architecture that Leyden does not run'),
        ({"rope_parameters": {"rope_type": "dynamic"}}, 'rope_type to "dynamic", which Leyden does not support'),
        ({"sliding_window": 128}, "sliding_window to 128, which Leyden does not support"),
        ({"attention_bias": True}, "attention_bias to true, which Leyden does not support"),
        ({"quantization_config": {"quant_method": "awq"}}, '"awq", which Leyden does not support'),
    ],
)
def test_what_the_engine_refuses_can_still_be_sized(llama, change, words):
    with pytest.raises(CheckpointError, match=words):
        architecture(changed(llama, change))
    shape = StateShape.of(architecture_for_sizing(changed(llama, change)))
    assert (shape.kv_layers, shape.kv_heads, shape.head_dim) == (2, 1, 20)


@pytest.mark.parametrize(
    ("model", "change", "words"),
    [
        ("llama", {"num_hidden_layers": 5000}, "above the limit of 4,096"),
        ("hybrid", {"hybrid_override_pattern": "M" * 5000}, "above the limit of 4,096 blocks"),
        ("llama", {"head_dim": 1 << 30}, "at most 65,536 columns"),
    ],
)
def test_absurd_sizes_are_refused_before_anything_is_built(request, model, change, words):
    with pytest.raises(CheckpointError, match=words):
        architecture_for_sizing(changed(request.getfixturevalue(model), change))


def test_a_predictors_settings_are_refused_only_if_it_is_loaded(qwen3_5_moe, tmp_path):
    folder = shutil.copytree(qwen3_5_moe, tmp_path / "model")
    settings = json.loads((folder / "config.json").read_text()) | {"mtp_use_dedicated_embeddings": True}
    (folder / "config.json").write_text(json.dumps(settings))
    assert LoadedModel(folder, EngineOptions(speculate="off")).predictor is None
    with pytest.raises(CheckpointError, match="mtp_use_dedicated_embeddings to true"):
        LoadedModel(folder, EngineOptions())


def test_a_load_reads_the_config_once(hybrid, monkeypatch):
    opened = []
    open_file = Path.open

    def noting(path, *arguments, **options):
        opened.append(path.name)
        return open_file(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", noting)
    LoadedModel(hybrid, EngineOptions()).fingerprint()
    assert opened.count("config.json") == 1
