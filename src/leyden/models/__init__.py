"""One file for each architecture: its weights, its state and its maths."""

from collections.abc import Callable
from typing import TypeAlias

from leyden.checkpoint.config import Config
from leyden.checkpoint.weights import Weights
from leyden.models.base import Model
from leyden.models.llama import Llama
from leyden.models.nemotron_h import NemotronH
from leyden.ops.backend import Backend

Architecture: TypeAlias = Callable[[Config, Weights, Backend], Model]
_ARCHITECTURES: dict[str, Architecture] = {"llama": Llama, "nemotron_h": NemotronH}


def architecture(config: Config) -> Architecture:
    found = _ARCHITECTURES.get(str(config.get("model_type")))
    if found is None:
        raise config.refuse("model_type", f"an architecture that Leyden does not run ({', '.join(_ARCHITECTURES)})")
    config.section("quantization_config").expect("quant_method", "modelopt")
    return found
