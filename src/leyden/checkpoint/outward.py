"""What tells one model's files from another's without reading them."""

import hashlib
from contextlib import suppress
from pathlib import Path


def outward_digest(model: Path) -> str:
    """Of the places, sizes and times of a folder's weights, or of a GGUF. It gives none of them away."""
    digest = hashlib.sha256()
    for path in sorted([*model.glob("*.safetensors"), model / "config.json"]) if model.is_dir() else [model]:
        with suppress(OSError):
            status = path.stat()
            digest.update(repr((str(path.resolve()), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()[:16]
