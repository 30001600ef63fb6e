"""The models that Ollama has downloaded. Its store is only ever read."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from leyden.checkpoint.files import read_json
from leyden.errors import CheckpointError

_OWN_REGISTRY = ("registry.ollama.ai", "ollama.com")
_LAYER = "application/vnd.ollama.image."
_DIGEST = re.compile("sha256:([0-9a-f]{64})")
_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")


def _stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(chosen).expanduser()]
    return [Path.home() / ".ollama/models", _SERVICE_STORE]


def _short(name: str) -> str:
    """As `ollama list` prints it."""
    for host in _OWN_REGISTRY:
        name = name.removeprefix(f"{host}/")
    return name.removeprefix("library/")


def _manifests() -> Iterator[tuple[str, Path, Path]]:
    """Each with its name and its store. They lie at HOST/NAMESPACE/MODEL/TAG."""
    for store in _stores():
        for folder in (store / "manifests-v2", store / "manifests"):
            with suppress(OSError):
                for path in sorted(folder.glob("*/*/*/*")):
                    yield _short(f"{path.parent.relative_to(folder).as_posix()}:{path.name}"), path, store


def _blob(store: Path, descriptor: dict[str, Any], manifest: Path) -> Path:
    digest = _DIGEST.fullmatch(str(descriptor.get("digest")))
    if not digest:
        raise CheckpointError(f"{manifest} is not a manifest of Ollama's.")
    return store / "blobs" / f"sha256-{digest[1]}"


def _objects(manifest: dict[str, Any], key: str) -> list[dict[str, Any]]:
    listed = manifest.get(key)
    return [item for item in listed if isinstance(item, dict)] if isinstance(listed, list) else []


def _gguf(name: str, path: Path, store: Path) -> Path:
    manifest = read_json(path)
    # A list has a manifest for each of Ollama's runners, of which only some may have been downloaded.
    forms = sorted(_objects(manifest, "manifests"), key=lambda form: form.get("runner") != "llamacpp")
    for form in (form for form in forms if form.get("runner") != "mlx"):
        if "layers" in form or _blob(store, form, path).exists():
            manifest = form if "layers" in form else read_json(_blob(store, form, path))
            break
    layers = {str(layer.get("mediaType")).removeprefix(_LAYER): layer for layer in _objects(manifest, "layers")[::-1]}
    if "adapter" in layers:
        raise CheckpointError(f"Ollama's {name} has a LoRA adapter, which Leyden does not apply.")
    if "model" not in layers:
        raise CheckpointError(f"Ollama's {name} has no GGUF on this machine: it runs in the cloud, or on MLX.")
    return _blob(store, layers["model"], path)


def find(name: str) -> Path | None:
    wanted = _short(name.lower() if ":" in name else f"{name.lower()}:latest")
    found = (_gguf(known, path, store) for known, path, store in _manifests() if known.lower() == wanted)
    return next(found, None)


def models() -> dict[str, Path]:
    found: dict[str, Path] = {}
    for name, path, store in _manifests():
        with suppress(CheckpointError):
            if not name.startswith("llamacpp:"):  # Ollama's own copies, which it does not list either
                found.setdefault(name, _gguf(name, path, store))
    return found
