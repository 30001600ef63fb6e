"""The models that LM Studio has downloaded. Its folder is only ever read."""

from contextlib import suppress
from pathlib import Path

from leyden.checkpoint.files import read_json, read_text
from leyden.checkpoint.gguf.discovery import models_in
from leyden.errors import CheckpointError
from leyden.hub.sources import quant_of


def _home() -> Path:
    with suppress(CheckpointError):
        return Path(read_text(Path.home() / ".lmstudio-home-pointer").strip())
    older = Path.home() / ".cache/lm-studio"
    return older if older.is_dir() else Path.home() / ".lmstudio"


def _models_folder() -> Path:
    with suppress(CheckpointError):
        if chosen := read_json(_home() / "settings.json").get("downloadsFolder"):
            return Path(str(chosen))
    return _home() / "models"


def models(repository: str | None = None) -> dict[str, Path]:
    """By their names on the hub, after which it names its folders. A file of no usual name goes by its path."""
    root = _models_folder()
    found = {}
    for folder in sorted(root.glob("*/*/")):
        own = folder.relative_to(root).as_posix()
        if repository is None or own.lower() == repository.lower():
            for file in models_in(folder):
                quant = quant_of(file.name)
                found[f"{own}:{quant}" if quant else str(file)] = file
    return found


def find(repository: str, quant: str) -> Path | None:
    by_quant = {name.rpartition(":")[2]: file for name, file in models(repository).items()}
    return by_quant.get(quant) or by_quant.get(f"UD-{quant}")
