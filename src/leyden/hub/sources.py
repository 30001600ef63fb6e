"""Names of models on the hub, and the revisions that the short ones are pinned to."""

import json
import re
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from leyden.errors import CheckpointError

_PART = r"\w[\w.-]{0,95}"
_NAME = re.compile(rf"({_PART}(?:/{_PART})?)(?::({_PART}))?(?:@({_PART}(?:/{_PART})*))?", re.ASCII)


@cache
def pins() -> dict[str, dict[str, Any]]:
    """By short name. Each has a repository and a revision, and may have its files' hashes and its sizes."""
    found = sorted((files(__package__) / "pins").iterdir(), key=lambda path: path.name.removesuffix(".json"))
    return {path.name.removesuffix(".json"): json.loads(path.read_text()) for path in found}


@dataclass(frozen=True)
class Source:
    repository: str
    revision: str = "main"
    quant: str | None = None  # which GGUF of the repository

    @classmethod
    def parse(cls, name: str) -> "Source":
        """owner/model[:QUANT][@revision], or a short name."""
        found = _NAME.fullmatch(name.strip().removeprefix("https://huggingface.co/").rstrip("/"))
        if found and ".." not in name and "--" not in name:
            model, quant, revision = found.groups()
            quant = quant and quant.upper()
            if pin := pins().get(model.lower()):
                return cls(pin["repository"], revision or pin["revision"], quant)
            if "/" in model:
                return cls(model, revision or "main", quant)
        raise CheckpointError(
            f"{name} is neither a folder nor a hub name of the form owner/model, nor one of {', '.join(pins())}."
        )

    @property
    def short_name(self) -> str | None:
        for name, pin in pins().items():
            if pin["repository"] == self.repository and pin["revision"] == self.revision:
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
