"""One file for each family of architectures: its typed config, its weights, its state and its maths."""

from typing import Any

from leyden.checkpoint.config import Config
from leyden.errors import LeydenError
from leyden.models.config import ModelConfig
from leyden.models.drafters.block_config import refuse_as_a_model
from leyden.models.layers.attention import AttentionConfig
from leyden.models.layers.rotary import with_scaling
from leyden.models.llama import LlamaConfig
from leyden.models.nemotron_h import NemotronHConfig
from leyden.models.qwen3_5 import Qwen35Config

# By a config's model_type.
_FAMILIES: dict[str, type[ModelConfig]] = {
    "nemotron_h": NemotronHConfig,
    "qwen3_5": Qwen35Config,
    "qwen3_5_text": Qwen35Config,
    "qwen3_5_moe": Qwen35Config,
    "qwen3_5_moe_text": Qwen35Config,
    "llama": LlamaConfig,
    "qwen2": LlamaConfig,
    "qwen3": LlamaConfig,
    "qwen3_moe": LlamaConfig,
}
_SERVED_BY_OTHER_RUNTIMES: dict[str, type[ModelConfig]] = {"mistral": LlamaConfig}


def architecture(config: Config) -> ModelConfig:
    """The typed config of a model that Leyden's engine runs. Any other is refused."""
    refuse_as_a_model(config)
    family = _FAMILIES.get(str(config.get("model_type")))
    if family is None:
        raise config.refuse("model_type", f"an architecture that Leyden does not run ({', '.join(_FAMILIES)})")
    quantisation = config.section("quantization_config")
    quantisation.expect("quant_method", "modelopt", "compressed-tensors", "fp8")
    quantisation.expect("transform_config", {})  # rotations of the inputs, which need not show among the tensors
    return family.parse(config)


def with_rope_scaling(config: Config, scaling: dict[str, Any] | None) -> Config:
    """With the user's settings for a longer context, if there are any."""
    if not scaling:
        return config
    if not any(isinstance(mixer, AttentionConfig) and mixer.rotary for mixer in architecture(config).mixers):
        raise LeydenError("This model has no rotary positions, so there are none to scale.")
    return with_scaling(config, scaling)


def architecture_for_sizing(config: Config) -> ModelConfig:
    """Also for a model that only other runtimes serve. Its sizes are right, but its maths may not be."""
    family = (_FAMILIES | _SERVED_BY_OTHER_RUNTIMES).get(str(config.get("model_type")))
    if family is None:
        raise config.refuse("model_type", "an architecture whose state Leyden cannot work out")
    return family.parse(config.lenient())
