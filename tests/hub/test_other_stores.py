"""Models of Ollama and LM Studio, in the layouts that their sources give."""

import hashlib
import json

import pytest

from leyden.engine.loading import find_model
from leyden.errors import LeydenError
from tests.checkpoint import ggufs
from tests.running import invoke

LAYER = "application/vnd.ollama.image."


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setattr("leyden.hub.ollama._SERVICE_STORE", tmp_path / "none")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path


@pytest.fixture(scope="module")
def weights(qwen2, tmp_path_factory):
    return ggufs.write(tmp_path_factory.mktemp("gguf") / "m", *ggufs.convert(qwen2)).read_bytes()


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return path


def blob(store, data):
    digest = hashlib.sha256(data).hexdigest()
    put(store / f"blobs/sha256-{digest}", data)
    return {"digest": f"sha256:{digest}", "size": len(data)}


def manifest(store, **layers):
    return {"layers": [{"mediaType": LAYER + kind} | blob(store, data) for kind, data in layers.items()]}


@pytest.mark.parametrize(
    ("place", "names"),
    [
        ("manifests/registry.ollama.ai/library/toy/latest", ["toy:latest", "toy", "TOY"]),
        ("manifests/registry.ollama.ai/someone/toy/7b-q4_K_M", ["someone/toy:7b-q4_K_M"]),
        ("manifests-v2/ollama.com/library/toy3.5/27b", ["toy3.5:27b", "registry.ollama.ai/library/toy3.5:27b"]),
        ("manifests/hf.co/owner/Toy-GGUF/Q8_0", ["hf.co/owner/Toy-GGUF:Q8_0", "owner/Toy-GGUF:q8_0"]),
    ],
)
def test_ollamas_models_run_where_they_lie(home, weights, place, names):
    store = home / ".ollama/models"
    put(store / place, manifest(store, projector=b"GGUF", model=weights, template=b"{{ .Prompt }}"))
    (file,) = {find_model(name) for name in names}
    assert (file.parent, file.read_bytes()) == (store / "blobs", weights)
    (listed,) = (model for model in json.loads(invoke("models", "--json").stdout) if model["path"])
    assert (listed["name"], listed["path"], listed["state"]) == (names[0], str(file), "in Ollama")


def test_a_moved_store_with_a_list_of_manifests(home, weights, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(store := home / "elsewhere"))
    forms = {"mlx": manifest(store, tensor=b"x"), "llamacpp": manifest(store, model=weights)}
    listed = [{"runner": runner} | blob(store, json.dumps(form).encode()) for runner, form in forms.items()]
    put(store / "manifests-v2/ollama.com/library/toy/1b", {"manifests": listed})
    assert "first token" in invoke("chat", "toy:1b", "Hello", "--max-tokens", 2).stderr


@pytest.mark.parametrize(
    ("layers", "words"), [({"model": b"GGUF", "adapter": b"x"}, "LoRA adapter"), ({"tensor": b"x"}, "has no GGUF")]
)
def test_what_is_not_just_a_gguf_is_refused(home, layers, words):
    store = home / ".ollama/models"
    put(store / "manifests/registry.ollama.ai/library/toy/latest", manifest(store, **layers))
    with pytest.raises(LeydenError, match=words):
        find_model("toy")


@pytest.mark.parametrize("moved", [False, True])
def test_lm_studios_models_run_where_they_lie_and_are_never_removed(home, weights, moved):
    folder = home / ("disk" if moved else ".lmstudio/models")
    if moved:
        put(home / ".lmstudio/settings.json", {"downloadsFolder": str(folder)})
    file = put(folder / "owner/Toy-GGUF/Toy-Q8_0.gguf", weights)
    put(file.with_name("mmproj-Toy-BF16.gguf"), b"GGUF")
    assert find_model("owner/Toy-GGUF:Q8_0") == find_model(file.parent) == file
    assert "in LM Studio" in invoke("models").stdout
    with pytest.raises(LeydenError, match="has not been downloaded"):
        invoke("remove", "owner/Toy-GGUF:Q8_0")
    assert file.exists()
