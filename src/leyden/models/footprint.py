"""The memory that a model needs besides its weights, known before any of them is read."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Self

from leyden.backends.base import Batch, Tensor
from leyden.backends.workspace import DryRun, StandInWeights, TracedModel, Workspace
from leyden.checkpoint.sizes import Sizes
from leyden.models.base import ModelState, StateLayout, tapped_pass
from leyden.models.config import ModelConfig
from leyden.models.drafters.block import BlockDrafter
from leyden.models.drafters.block_config import BlockDrafterConfig
from leyden.models.layers.attention import AttentionConfig
from leyden.models.layers.base import RecurrentConfig

# Measured on idle processes.
_PROCESS_BYTES = 84 << 20  # the server's and the engine's Python, with its modules
_BYTES_PER_TENSOR = 1300  # its objects
_TOKENIZER_BYTES_PER_ID = 1050  # the server's tokenizer, and the engine's with its index for grammars
_TOKENIZER_PEAK_BYTES_PER_ID = 1000  # more, while one is parsed
_BYTES_PER_PAGE_TABLE_BYTE = 512  # 8 bytes map a page of 4 KiB


@dataclass(frozen=True)
class StateShape:
    """The values that one sequence keeps, whichever runtime holds them and in whatever type."""

    kv_layers: int
    kv_heads: int
    head_dim: int
    conv_values: int  # in all layers
    state_values: int  # of the recurrences, in all layers

    @classmethod
    def of(cls, config: ModelConfig) -> Self:
        attentions = [mixer for mixer in config.mixers if isinstance(mixer, AttentionConfig)]
        recurrences = [mixer for mixer in config.mixers if isinstance(mixer, RecurrentConfig)]
        return cls(
            kv_layers=len(attentions),
            kv_heads=attentions[0].kv_heads if attentions else 0,
            head_dim=attentions[0].head_dim if attentions else 0,
            conv_values=sum(mixer.conv_values for mixer in recurrences),
            state_values=sum(mixer.state_values for mixer in recurrences),
        )

    @property
    def kv_values(self) -> int:
        """For one token in one layer."""
        return 2 * self.kv_heads * self.head_dim


@dataclass(frozen=True)
class Footprint:
    """What a model takes in Leyden's own engine. The engine's budget and `leyden fit` both come from here."""

    layout: StateLayout  # of all state, the drafters' too
    layout_without_drafters: StateLayout
    workspace: Workspace
    idle_bytes: int
    # Room for the peak while the tokenizers are parsed, which is over before the first step; and then for grammars.
    grammar_bytes: int

    @classmethod
    def of(
        cls, config: ModelConfig, sizes: Sizes, dry_run: DryRun, *, with_predictor: bool,
        drafter: BlockDrafterConfig | None = None,
    ) -> Self:  # fmt: skip
        """Builds the model over stand-in weights, and lets the back end watch it compute."""
        ops = dry_run.ops
        model = config.build(StandInWeights(), ops)
        layout_without_drafters = deepcopy(model.layout)
        predictor = model.load_predictor() if with_predictor else None
        block_drafter = BlockDrafter(drafter, StandInWeights(), model, ops) if drafter else None

        state = ModelState(ops.store(1, model.layout.page_parts), ops.store(1, model.layout.slot_parts))

        def forward(tokens: Sequence[int], batch: Batch) -> list[Tensor]:
            return tapped_pass(model, drafter.taps if drafter else (), tokens, state, batch)

        def remember(tokens: Sequence[int], outputs: list[Tensor], batch: Batch) -> None:
            if block_drafter:
                joined = ops.join(*outputs[1:])
                del outputs[1:]
                block_drafter.remember(tokens, joined, state, batch)
            if predictor:
                predictor.remember(tokens, outputs[0], state, batch)

        workspace = dry_run.trace(TracedModel(forward, remember if predictor or drafter else None, model.logits))
        idle_bytes = (
            _PROCESS_BYTES
            + _TOKENIZER_BYTES_PER_ID * config.vocab_size
            + _BYTES_PER_TENSOR * sizes.tensors
            + sizes.weights // _BYTES_PER_PAGE_TABLE_BYTE
        )
        grammar_bytes = _TOKENIZER_PEAK_BYTES_PER_ID * config.vocab_size
        return cls(model.layout, layout_without_drafters, workspace, idle_bytes, grammar_bytes)

    def workspace_bytes(self, step_tokens: int) -> int:
        """All that Leyden's processes take besides weights, state and grammars, with steps of up to that size."""
        return self.idle_bytes + self.workspace.bytes_for(step_tokens)
