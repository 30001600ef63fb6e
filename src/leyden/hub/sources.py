"""Names of models on the hub, and the revisions that the short ones are pinned to."""

import json
import re
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any
from urllib.parse import unquote

from leyden.checkpoint.gguf.discovery import is_companion
from leyden.errors import CheckpointError

_PART = r"\w[\w.-]{0,95}"
_NAME = re.compile(rf"({_PART}(?:/{_PART})?)(?::({_PART}))?(?:@({_PART}(?:/{_PART})*))?", re.ASCII)
_ADDRESS = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/([^?#]*).*", re.IGNORECASE)
_PAGE = re.compile(r"([^/]+/[^/]+)/(?:tree|blob|resolve)/([^/]+)(/.+)?")
_QUANT = re.compile(r"[-.]((?:UD-)?(?:I?Q\d\w*|B?F16|F32|[MN][XV]FP4\w*))(?:-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)


def quant_of(path: str) -> str | None:
    """Of a model's own GGUF, and not of a drafter's or a vision tower's beside it."""
    found = _QUANT.search(path)
    return found[1].upper() if found and not is_companion(path) else None


def is_address(name: str) -> bool:
    return bool(_ADDRESS.fullmatch(name.strip()))


def _without_address(name: str) -> str:
    """From hf.co/owner/model:QUANT, or the address of a model's page, its list of files or one of its GGUFs."""
    address = _ADDRESS.fullmatch(name)
    if not address:
        return name.rstrip("/")
    page = _PAGE.fullmatch(address[1].rstrip("/"))
    if not page:
        return address[1].rstrip("/")
    repository, revision, path = page[1], unquote(page[2]), unquote(page[3] or "")
    quant = quant_of(path)
    if path and not quant and not path.endswith((".safetensors", ".json", ".md")):
        raise CheckpointError(f"{name} does not say which model of {repository} is meant; give {repository}:QUANT.")
    return repository + (f":{quant}" if quant else "") + ("" if revision == "main" else f"@{revision}")


@cache
def pins() -> dict[str, dict[str, Any]]:
    """By short name. Each has a repository and a revision, and may have a quant, its files' hashes and sizes."""
    found = sorted((files(__package__) / "pins").iterdir(), key=lambda path: path.name.removesuffix(".json"))
    return {path.name.removesuffix(".json"): json.loads(path.read_text()) for path in found}


@dataclass(frozen=True)
class Source:
    repository: str
    revision: str = "main"
    quant: str | None = None  # which GGUF of the repository

    @classmethod
    def parse(cls, name: str) -> "Source":
        """owner/model[:QUANT][@revision], an address on the hub, or a short name."""
        found = _NAME.fullmatch(_without_address(name.strip()))
        if found and ".." not in name and "--" not in name:
            model, quant, revision = found.groups()
            quant = quant and quant.upper()
            if pin := pins().get(model.lower()):
                return cls(pin["repository"], revision or pin["revision"], quant or pin.get("quant"))
            if "/" in model:
                return cls(model, revision or "main", quant)
        raise CheckpointError(
            f"{name} is neither a folder nor a hub name of the form owner/model, nor one of {', '.join(pins())}."
        )

    @property
    def short_name(self) -> str | None:
        for name, pin in pins().items():
            if self == Source(pin["repository"], pin["revision"], pin.get("quant")):
                return name
        return None

    @property
    def pin(self) -> dict[str, Any]:
        return pins().get(self.short_name or "", {})

    def at(self, commit: str) -> "Source":
        return Source(self.repository, commit, self.quant)

    def __str__(self) -> str:
        revision = "" if self.revision == "main" else f"@{self.revision}"
        quant = f":{self.quant}" if self.quant else ""
        return self.short_name or self.repository + quant + revision
