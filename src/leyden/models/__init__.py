"""One file for each architecture: its weights, its state and its maths."""

from collections.abc import Callable
from typing import TypeAlias

from leyden.backends.base import Backend
from leyden.checkpoint.config import Config
from leyden.checkpoint.weights import Weights
from leyden.models import llama, nemotron_h, qwen3_5
from leyden.models.base import Model
from leyden.models.memory import Shape

Architecture: TypeAlias = Callable[[Config, Weights, Backend], Model]
_LLAMAS = ("llama", "qwen2", "qwen3", "qwen3_moe")
_QWEN3_5S = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
_ARCHITECTURES: dict[str, Architecture] = {
    "nemotron_h": nemotron_h.NemotronH,
    **dict.fromkeys(_QWEN3_5S, qwen3_5.Qwen35),
    **dict.fromkeys(_LLAMAS, llama.build),
}
_SHAPES = {
    "nemotron_h": nemotron_h.shape,
    **dict.fromkeys(_QWEN3_5S, qwen3_5.shape),
    **dict.fromkeys((*_LLAMAS, "mistral"), llama.shape),  # only other runtimes serve Mistral
}


def shape_of(config: Config) -> Shape:
    if not (found := _SHAPES.get(str(config.get("model_type")))):
        raise config.refuse("model_type", "an architecture whose state Leyden cannot work out")
    return found(config)


def architecture(config: Config) -> Architecture:
    found = _ARCHITECTURES.get(str(config.get("model_type")))
    if found is None:
        raise config.refuse("model_type", f"an architecture that Leyden does not run ({', '.join(_ARCHITECTURES)})")
    quantisation = config.section("quantization_config")
    quantisation.expect("quant_method", "modelopt", "compressed-tensors")
    quantisation.expect("transform_config", {})  # rotations of the inputs, which need not show among the tensors
    return found
