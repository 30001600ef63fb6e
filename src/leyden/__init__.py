"""Run hybrid language models on hardware you own. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from leyden.errors import LeydenError

__all__ = ["LLM", "Answer", "Delta", "LeydenError", "Sampling", "Usage"]

if TYPE_CHECKING:
    from leyden.library import LLM, Answer, Delta, Sampling, Usage


def __getattr__(name: str) -> Any:
    if name in __all__:  # on first use, so that the command line starts quickly
        return getattr(import_module("leyden.library"), name)
    raise AttributeError(f"module 'leyden' has no attribute {name!r}")
