"""What the Hugging Face hub says a revision holds, and which of those files a runtime needs."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import PurePosixPath
from typing import Any

from leyden.checkpoint.files import parse_object
from leyden.checkpoint.gguf.discovery import is_companion, is_predictor, nearest_first, predictor_folders
from leyden.checkpoint.safetensors import INDEX, SINGLE
from leyden.errors import CheckpointError
from leyden.hub.sources import Source

# No code and no pickles: nothing that could run is ever fetched.
_NEEDED = (
    "config.json", "generation_config.json", "hf_quant_config.json", "tokenizer.json", "tokenizer_config.json",
    "special_tokens_map.json", "chat_template.jinja", "*preprocessor_config.json", "LICENSE",
    INDEX, SINGLE, "model-*.safetensors", "model.safetensors-*.safetensors",
)  # fmt: skip
_OLDER_TOKENIZERS = ("tokenizer.model", "vocab.json", "merges.txt")
_QUANT = re.compile(r"[-.]((?:UD-)?(?:I?Q\d\w*|B?F16|F32|[MN][XV]FP4\w*))(?:-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
_SAFE_PATH = re.compile(r"\w[\w.+ -]*(/\w[\w.+ -]*)*")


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


def quant_of(path: str) -> str | None:
    """Of a model's own GGUF, and not of a drafter's or a vision tower's beside it."""
    found = _QUANT.search(path)
    return found[1].upper() if found and not is_companion(path) else None


def shards_of(index: dict[str, Any]) -> list[str]:
    where = index.get("weight_map")
    return (
        sorted({str(name) for name in where.values() if str(name).endswith(".safetensors")})
        if isinstance(where, dict)
        else []
    )


def needed(source: Source, paths: list[str], shards: Sequence[str] = ()) -> list[str]:
    quants = sorted(set(filter(None, map(quant_of, paths))))
    if source.quant:
        name = next((name for name in (source.quant, f"UD-{source.quant}") if name in quants), None)
        if not name:
            raise CheckpointError(
                f"{source.repository} has no GGUF in {source.quant}; it has {', '.join(quants) or 'none'}."
            )
        parts = [path for path in paths if quant_of(path) == name]
        first = PurePosixPath(min(parts))
        beside = [
            path for path in map(PurePosixPath, filter(is_predictor, paths)) if path.parent in predictor_folders(first)
        ]
        return parts + [str(path) for path in nearest_first(beside, first)[:1]]
    patterns = _NEEDED + (() if "tokenizer.json" in paths else _OLDER_TOKENIZERS)
    chosen = [path for path in paths if path in shards or ("/" not in path and any(fnmatch(path, p) for p in patterns))]
    if not any(path.endswith(".safetensors") for path in chosen):
        advice = (
            f"; name one of its GGUFs ({', '.join(quants)}), as in {source.repository}:{quants[0]}" if quants else ""
        )
        raise CheckpointError(f"{source.repository} has no weights in safetensors{advice}.")
    if "config.json" not in chosen:
        raise CheckpointError(f"{source.repository} has no config.json.")
    return chosen


def manifest(source: Source) -> Manifest:
    """Where a pin lists files, it has the last word on their sizes and hashes."""
    from huggingface_hub import HfApi, RepoFile

    with speaking_to_the_hub(source):
        info = HfApi().model_info(source.repository, revision=source.revision, timeout=30)
        commit, card = str(info.sha), info.card_data
        tree = HfApi().list_repo_tree(source.repository, revision=commit, recursive=True)
        listed = {file.path: file for file in tree if isinstance(file, RepoFile)}
        indexed = INDEX in listed and not source.quant
        index = b"".join(read_from(source, commit, INDEX, 0)) if indexed else b"{}"
    entries = {}
    for path in needed(source, list(listed), shards_of(parse_object(index, f"{INDEX} of {source}"))):
        sha256 = lfs.sha256 if (lfs := listed[path].lfs) else None
        entries[path] = Entry(path, listed[path].size, sha256 or listed[path].blob_id, sha256)
    names = [commit, *(entry.blob for entry in entries.values())]
    if not all(re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", name) for name in names) or not all(
        map(_SAFE_PATH.fullmatch, entries)
    ):
        raise CheckpointError(f"The hub's listing of {source} is malformed.")
    if re.fullmatch("[0-9a-f]{40}", source.revision) and commit != source.revision:
        raise CheckpointError(f"The hub gave revision {commit} of {source.repository}, not {source.revision}.")
    pinned: dict[str, Any] = source.pin.get("files", {})
    for path, (size, sha256) in pinned.items():
        if path not in entries or entries[path].bytes != size or entries[path].sha256 not in (None, sha256):
            raise CheckpointError(f"The hub's {path} of {source} is not the one that is pinned.")
        entries[path] = replace(entries[path], sha256=sha256)
    stated = card and (card.get("license_name") or card.get("license"))
    chosen = [entry for entry in entries.values() if not pinned or entry.path in pinned or entry.path == "LICENSE"]
    return Manifest(source, commit, chosen, source.pin.get("licence") or (str(stated) if stated else None))


def read_from(source: Source, commit: str, path: str, start: int, stop: int | None = None) -> Iterator[bytes]:
    """A file's bytes from `start`. The hub's own downloader cannot resume once its process has ended."""
    from huggingface_hub import constants, get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    headers |= {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"} if start or stop else {}
    url, timeout = hf_hub_url(source.repository, path, revision=commit), constants.HF_HUB_DOWNLOAD_TIMEOUT
    with get_session().stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as response:
        hf_raise_for_status(response)
        position = start if response.status_code == 206 else 0  # some mirrors ignore a range
        for data in response.iter_bytes():
            yield data[max(0, start - position) : None if stop is None else stop - position]
            position += len(data)
            if stop is not None and position >= stop:
                return
