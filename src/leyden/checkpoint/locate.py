"""From what the user typed to a local folder, downloading from the Hugging Face hub if need be."""

import re
from collections.abc import Callable
from pathlib import Path

from leyden.checkpoint.config import Config
from leyden.checkpoint.safetensors import INDEX, SINGLE
from leyden.errors import CheckpointError

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILES = [
    "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
    "chat_template.jinja", INDEX, SINGLE, "model-*.safetensors",
]  # fmt: skip


def locate(model: str | Path, accept: Callable[[Config], object]) -> Path:
    """`accept` sees config.json first and may refuse it, before any weights are downloaded."""
    path = Path(model)
    try:
        path = path.expanduser()
        is_folder, exists = path.is_dir(), path.exists()
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"{model} cannot be read: {error}.") from None
    if is_folder:
        accept(Config.read(path / "config.json"))
        return path
    if exists and path.suffix == ".gguf":
        raise CheckpointError(f"{path} is a GGUF file; Leyden reads a folder of safetensors.")
    if exists:
        raise CheckpointError(f"{path} is a file; name the folder that holds config.json and the weights.")
    if isinstance(model, Path) or not _HUB_NAME.fullmatch(model):
        raise CheckpointError(f"{model} is neither a folder nor a hub name of the form owner/model.")
    return _download(model, accept)


def _download(name: str, accept: Callable[[Config], object]) -> Path:
    from huggingface_hub import errors, hf_hub_download, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Progress(tqdm):
        def __init__(self, *arguments: object, **options: object) -> None:
            super().__init__(*arguments, **options | {"delay": 1})  # type: ignore[no-untyped-call]  # none if cached

    try:
        accept(Config.read(Path(hf_hub_download(name, "config.json"))))
        return Path(snapshot_download(name, allow_patterns=_FILES, tqdm_class=Progress))
    except CheckpointError:
        raise
    except errors.GatedRepoError:
        reason = "it is gated: accept its terms on the hub, then run `hf auth login`"
    except errors.RepositoryNotFoundError:
        reason = "the hub has no such model, or it is private"
    except errors.RemoteEntryNotFoundError:
        reason = "it has no config.json"
    except errors.LocalEntryNotFoundError:
        reason = "it is not in the local cache, and the hub refused it or is out of reach"
    except Exception as error:  # the hub's client raises many kinds: its HTTP library's, Xet's, the disk's
        reason = " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__
    raise CheckpointError(f"{name} is not a folder and cannot be downloaded: {reason}.")
