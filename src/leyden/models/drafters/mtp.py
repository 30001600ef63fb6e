"""The multi-token predictor (MTP) that some checkpoints hold: one more layer, which shares the embeddings and head."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from leyden.backends.base import AttentionMask, Batch, Tensor
from leyden.errors import CheckpointError
from leyden.models.base import ModelState
from leyden.models.decoder import Decoder
from leyden.models.drafters.shortlist import Shortlist
from leyden.models.layers.attention import Attention, AttentionConfig
from leyden.models.layers.base import MixerConfig
from leyden.models.layers.linear import Linear
from leyden.models.layers.norm import RmsNorm


@dataclass(frozen=True)
class MtpConfig:
    attention: AttentionConfig
    mlp: MixerConfig


@dataclass(frozen=True)
class UnusableMtp:
    """Its settings were refused. That matters only once it is loaded: the model runs without it."""

    reason: str


@dataclass(frozen=True)
class MtpNames:
    """Where a family stores each module."""

    token_norm: str
    hidden_norm: str
    projection: str
    attention_norm: str
    attention: str
    mlp_norm: str
    mlp: str
    final_norm: str


class Mtp:
    """The row for token[p] and h[p - 1] is kept at position p, one later than in the published maths.

    So its keys, like all state, depend on no later token and can be cached. Position 0 is a stand-in that nothing sees:
    the attention skips it. Rotary positions see only distances, which the shift leaves alone.
    """

    def __init__(self, model: Decoder, config: MtpConfig | UnusableMtp, names: MtpNames) -> None:
        if isinstance(config, UnusableMtp):
            raise CheckpointError(config.reason)
        builder = model.builder
        hidden = builder.hidden_size
        self.ops = model.ops
        self.embeddings = model.embeddings
        self.head_weight = model.head_weight

        self.token_norm = RmsNorm(names.token_norm, hidden, builder)
        self.hidden_norm = RmsNorm(names.hidden_norm, hidden, builder)
        self.projection = Linear(names.projection, hidden, 2 * hidden, builder)
        self.attention_norm = RmsNorm(names.attention_norm, hidden, builder)
        self.attention = Attention(names.attention, replace(config.attention, mask=AttentionMask(skip=1)), builder)
        self.mlp_norm = RmsNorm(names.mlp_norm, hidden, builder)
        self.mlp = config.mlp.build(names.mlp, builder)
        self.final_norm = RmsNorm(names.final_norm, hidden, builder)
        self.last_hidden = builder.layout.declare_recurrent(hidden)

    def _input(self, tokens: Sequence[int], before: Tensor) -> Tensor:
        embedded = self.token_norm(self.ops.embed(self.embeddings, tokens))
        return self.projection(self.ops.join(embedded, self.hidden_norm(before)))

    def remember(self, tokens: Sequence[int], hidden: Tensor, state: ModelState, batch: Batch) -> None:
        before = self.ops.previous(hidden, state.slots.part(self.last_hidden), batch)
        x = self._input(tokens, before)
        self.attention.remember(self.attention_norm(x), state, batch)

    def forward(self, tokens: Sequence[int], before: Tensor | None, state: ModelState, batch: Batch) -> Tensor:
        ops = self.ops
        if before is None:
            before = ops.last(state.slots.part(self.last_hidden), batch)
        x = self._input(tokens, before)
        x = ops.add(x, self.attention(self.attention_norm(x), state, batch))
        x = ops.add(x, self.mlp(self.mlp_norm(x), state, batch))
        return self.final_norm(x)

    def logits(self, hidden: Tensor, seen: Iterable[int]) -> Tensor:
        return Shortlist.of(self.head_weight, seen).logits(self.ops, hidden, self.head_weight)
