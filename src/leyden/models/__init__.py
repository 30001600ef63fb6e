"""One file for each architecture: its weights, its state and its maths."""

from collections.abc import Callable
from typing import TypeAlias

from leyden.checkpoint.config import Config
from leyden.checkpoint.weights import Weights
from leyden.models import llama, nemotron_h
from leyden.models.base import Model
from leyden.models.llama import Llama
from leyden.models.memory import Shape
from leyden.models.nemotron_h import NemotronH
from leyden.ops.backend import Backend

Architecture: TypeAlias = Callable[[Config, Weights, Backend], Model]
_ARCHITECTURES: dict[str, Architecture] = {"llama": Llama, "nemotron_h": NemotronH}
# Those that only other runtimes serve are here too, where their state is Llama's.
_SHAPES = {"nemotron_h": nemotron_h.shape} | dict.fromkeys(
    ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe"), llama.shape
)


def shape_of(config: Config) -> Shape:
    if not (found := _SHAPES.get(str(config.get("model_type")))):
        raise config.refuse("model_type", "an architecture whose state Leyden cannot work out")
    return found(config)


def architecture(config: Config) -> Architecture:
    found = _ARCHITECTURES.get(str(config.get("model_type")))
    if found is None:
        raise config.refuse("model_type", f"an architecture that Leyden does not run ({', '.join(_ARCHITECTURES)})")
    config.section("quantization_config").expect("quant_method", "modelopt")
    return found
