"""What the Hugging Face hub says a revision holds, and which of those files a runtime needs."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import PurePosixPath
from typing import Any, TypeVar

from leyden.checkpoint.chat_templates import NAMED_TEMPLATES_FOLDER
from leyden.checkpoint.files import parse_object
from leyden.checkpoint.gguf.discovery import is_predictor, nearest_first, predictor_folders
from leyden.checkpoint.safetensors import INDEX, SINGLE
from leyden.errors import CheckpointError
from leyden.hub.sources import Source, quant_of

# No code and no pickles: nothing that could run is ever fetched.
_NEEDED = (
    "config.json", "generation_config.json", "hf_quant_config.json", "tokenizer.json", "tokenizer_config.json",
    "special_tokens_map.json", "chat_template.jinja", "*preprocessor_config.json", "LICENSE",
    INDEX, SINGLE, "model-*.safetensors", "model.safetensors-*.safetensors",
)  # fmt: skip
_OLDER_TOKENIZERS = ("tokenizer.model", "vocab.json", "merges.txt")
_HASH = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")
_SAFE_PATH = re.compile(r"\w[\w.+ -]*(/\w[\w.+ -]*)*")
_TOO_MANY_REQUESTS = 429
_T = TypeVar("_T")


class HubError(CheckpointError):
    """A model cannot be downloaded."""


class OutOfReachError(HubError):
    """The hub gave no answer, as opposed to saying no."""


@dataclass(frozen=True)
class Entry:
    path: str
    bytes: int
    blob: str  # its name in the cache: the SHA-256 of a large file, or git's SHA-1 of a small one
    sha256: str | None = None

    @property
    def is_large(self) -> bool:
        """It is kept outside git."""
        return len(self.blob) == 64


@dataclass(frozen=True)
class Manifest:
    source: Source
    commit: str
    entries: list[Entry]
    licence: str | None = None

    @property
    def gguf_parts(self) -> list[Entry]:
        """In order, and without an MTP's file."""
        return sorted((entry for entry in self.entries if quant_of(entry.path)), key=lambda entry: entry.path)


@contextmanager
def speaking_to_the_hub(source: Source) -> Iterator[None]:
    from huggingface_hub import errors

    kind = HubError
    try:
        yield
        return
    except CheckpointError:
        raise
    except errors.GatedRepoError:
        reason = "it is gated: accept its terms on the hub, then run `hf auth login`"
    except errors.RevisionNotFoundError:
        reason = f"the hub has no revision {source.revision} of it"
    except errors.RepositoryNotFoundError:
        reason = "the hub has no such model, or it is private"
    except errors.OfflineModeIsEnabled:
        kind, reason = OutOfReachError, "it is not in the local cache, and HF_HUB_OFFLINE is set"
    except errors.HfHubHTTPError as error:
        kind, reason = OutOfReachError, f"the hub answered {error.response.status_code}"
    except Exception as error:  # the hub's client raises many kinds, and they change with its HTTP library
        kind, reason = OutOfReachError, " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__
    raise kind(f"{source} is not a folder and cannot be downloaded: {reason}.")


def shards_of(index: dict[str, Any]) -> list[str]:
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict):
        return []
    return sorted({str(name) for name in weight_map.values() if str(name).endswith(".safetensors")})


def needed(source: Source, paths: list[str], shards: Sequence[str] = ()) -> list[str]:
    """Those of a repository's `paths` that make up the model. `shards` are the files that its index names."""
    return _needed_for_a_gguf(source, paths) if source.quant else _needed_for_safetensors(source, paths, shards)


def _quants_among(paths: list[str]) -> list[str]:
    return sorted({quant for quant in map(quant_of, paths) if quant})


def _needed_for_a_gguf(source: Source, paths: list[str]) -> list[str]:
    quants = _quants_among(paths)
    quant = source.quant if source.quant in quants else f"UD-{source.quant}"
    if quant not in quants:
        available = ", ".join(quants) or "none"
        raise CheckpointError(f"{source.repository} has no GGUF in {source.quant}; it has {available}.")
    parts = [path for path in paths if quant_of(path) == quant]
    first = PurePosixPath(min(parts))
    predictors = [PurePosixPath(path) for path in paths if is_predictor(path)]
    beside = [path for path in predictors if path.parent in predictor_folders(first)]
    return [*parts, str(nearest_first(beside, first)[0])] if beside else parts


def _needed_for_safetensors(source: Source, paths: list[str], shards: Sequence[str]) -> list[str]:
    patterns = _NEEDED if "tokenizer.json" in paths else _NEEDED + _OLDER_TOKENIZERS

    def is_needed(path: str) -> bool:
        if fnmatch(path, f"{NAMED_TEMPLATES_FOLDER}/*.jinja"):
            return True
        return path in shards or ("/" not in path and any(fnmatch(path, pattern) for pattern in patterns))

    chosen = list(filter(is_needed, paths))
    if not any(path.endswith(".safetensors") for path in chosen):
        advice = ""
        if quants := _quants_among(paths):
            advice = f"; name one of its GGUFs ({', '.join(quants)}), as in {source.repository}:{quants[0]}"
        raise CheckpointError(f"{source.repository} has no weights in safetensors{advice}.")
    if "config.json" not in chosen:
        raise CheckpointError(f"{source.repository} has no config.json.")
    return chosen


def _once_allowed(ask: Callable[[], _T]) -> _T:
    """The hub's client waits out a rate limit for files and their lists, but not for a model's description."""
    from huggingface_hub import errors
    from huggingface_hub.utils import http_backoff  # type: ignore[attr-defined]

    try:
        return ask()
    except errors.HfHubHTTPError as error:
        if error.response.status_code != _TOO_MANY_REQUESTS:
            raise
        request = error.response.request
        http_backoff("GET", str(request.url), headers=request.headers, retry_on_status_codes=_TOO_MANY_REQUESTS)
        return ask()


def manifest(source: Source) -> Manifest:
    from huggingface_hub import HfApi, RepoFile

    api, repository, revision = HfApi(), source.repository, source.revision
    with speaking_to_the_hub(source):
        info = _once_allowed(lambda: api.model_info(repository, revision=revision, timeout=30))
        commit = str(info.sha)
        # A mirror may list only branches. Files are fetched by commit, and must have the hashes of this listing.
        tree = api.list_repo_tree(repository, revision=revision, recursive=True)
        listed = {file.path: file for file in tree if isinstance(file, RepoFile)}
        indexed = INDEX in listed and not source.quant
        index = b"".join(read_from(source, commit, INDEX, 0)) if indexed else b"{}"
    shards = shards_of(parse_object(index, f"{INDEX} of {source}"))
    entries = []
    for path in needed(source, list(listed), shards):
        file = listed[path]
        sha256 = file.lfs.sha256 if file.lfs else None
        entries.append(Entry(path, file.size, sha256 or file.blob_id, sha256))

    # Each of these becomes a part of a path in the cache.
    safe = _HASH.fullmatch(commit) and all(_HASH.fullmatch(e.blob) and _SAFE_PATH.fullmatch(e.path) for e in entries)
    if not safe:
        raise CheckpointError(f"The hub's listing of {source} is malformed.")
    if re.fullmatch("[0-9a-f]{40}", source.revision) and commit != source.revision:
        raise CheckpointError(f"The hub gave revision {commit} of {source.repository}, not {source.revision}.")

    card = info.card_data
    stated = card and (card.get("license_name") or card.get("license"))
    licence = source.pin.get("licence") or (str(stated) if stated else None)
    return Manifest(source, commit, _held_to_the_pin(source, entries), licence)


def _held_to_the_pin(source: Source, entries: list[Entry]) -> list[Entry]:
    """Where a pin lists files, it has the last word on which they are, and on their sizes and hashes."""
    pinned: dict[str, Any] = source.pin.get("files", {})
    if not pinned:
        return entries
    by_path = {entry.path: entry for entry in entries}
    for path, (size, sha256) in pinned.items():
        entry = by_path.get(path)
        if entry is None or entry.bytes != size or entry.sha256 not in (None, sha256):
            raise CheckpointError(f"The hub's {path} of {source} is not the one that is pinned.")
        by_path[path] = replace(entry, sha256=sha256)
    return [entry for path, entry in by_path.items() if path in pinned or path == "LICENSE"]


def read_from(source: Source, commit: str, path: str, start: int, stop: int | None = None) -> Iterator[bytes]:
    """A file's bytes from `start`. The hub's own downloader cannot resume once its process has ended."""
    from huggingface_hub import constants, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff  # type: ignore[attr-defined]

    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    if start or stop:
        headers["Range"] = f"bytes={start}-" if stop is None else f"bytes={start}-{stop - 1}"
    url = hf_hub_url(source.repository, path, revision=commit)
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with http_stream_backoff(
        "GET", url, headers=headers, timeout=timeout, retry_on_exceptions=(), retry_on_status_codes=_TOO_MANY_REQUESTS
    ) as response:
        hf_raise_for_status(response)
        position = start if response.status_code == 206 else 0  # some mirrors ignore a range
        for data in response.iter_bytes():
            yield data[max(0, start - position) : None if stop is None else stop - position]
            position += len(data)
            if stop is not None and position >= stop:
                return
