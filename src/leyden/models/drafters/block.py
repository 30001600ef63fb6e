"""DFlash and DSpark: a few layers in Qwen3's manner, which guess a block of tokens in one pass.

The block is the *anchor*, a token that the target has picked but not computed, and then mask tokens. All that they see
of the text before it are keys and values that come from the target's inner layers.
"""

from collections.abc import Iterable, Sequence

from leyden.backends.base import Backend, Batch, Tensor
from leyden.checkpoint.weights import WeightSource
from leyden.models.base import Model, ModelState
from leyden.models.decoder import transformer_layer
from leyden.models.drafters.block_config import BlockDrafterConfig
from leyden.models.drafters.shortlist import Shortlist
from leyden.models.layers.base import Builder
from leyden.models.layers.linear import Linear
from leyden.models.layers.norm import RmsNorm


class MarkovHead:
    """DSpark's bias on a draft's logits, from the token before it. A block's rows cannot see each other's picks."""

    def __init__(self, config: BlockDrafterConfig, builder: Builder) -> None:
        self.ops = builder.ops
        self.down, self.up = (
            builder.weights.matrix(f"markov_head.{name}", config.vocab_size, config.markov_rank)
            for name in ("markov_w1", "markov_w2")
        )

    def __call__(self, logits: Tensor, previous: Sequence[int], shortlist: Shortlist) -> Tensor:
        ops = self.ops
        bias = shortlist.logits(ops, ops.embed(self.down, previous), self.up)
        return ops.add(logits, bias)


class BlockDrafter:
    def __init__(self, config: BlockDrafterConfig, weights: WeightSource, target: Model, ops: Backend) -> None:
        self.config = config
        self.ops = ops
        hidden = config.hidden_size
        builder = Builder(weights, ops, hidden, config.norm_eps, layout=target.layout)

        self.fc = Linear("fc", hidden, len(config.taps) * hidden, builder)
        self.hidden_norm = RmsNorm("hidden_norm", hidden, builder)
        self.attentions = []
        self.blocks = []
        for index, layer in enumerate(config.layers):
            name = f"layers.{index}"
            attention = layer.build(f"{name}.self_attn", builder)
            self.attentions.append(attention)
            self.blocks += transformer_layer(name, attention, config.mlp.build(f"{name}.mlp", builder), builder)
        self.norm = RmsNorm("norm", hidden, builder)
        self.markov = MarkovHead(config, builder) if config.markov_rank else None

        self.head_weight = target.head_weight
        self.embeddings = target.embeddings
        if "embed_tokens.weight" in weights:  # its row for the mask token may be its own
            self.embeddings = weights.matrix("embed_tokens", config.vocab_size, hidden)
        for table in (self.embeddings, *((self.markov.down, self.markov.up) if self.markov else ())):
            ops.matrix(table, exact=True)  # a device takes them now, before its free memory is shared out

    def remember(self, tokens: Sequence[int], hidden: Tensor, state: ModelState, batch: Batch) -> None:
        """`hidden` is the outputs of the tapped blocks, side by side. Every layer gets the same rows from them."""
        context = self.hidden_norm(self.fc(hidden))
        for attention in self.attentions:
            attention.remember(context, state, batch)

    def block(self, anchor: int, drafts: int) -> list[int]:
        """The tokens of a pass for that many drafts, which come from its last rows."""
        masks = drafts - 1 if self.config.drafts_from_anchor else drafts
        return [anchor] + [self.config.mask_token] * masks

    def forward(self, tokens: Sequence[int], state: ModelState, batch: Batch) -> Tensor:
        """For one block a sequence. Its keys and values lie beyond the text's, until `remember` overwrites them."""
        x = self.ops.embed(self.embeddings, tokens)
        for block in self.blocks:
            x = self.ops.add(x, block.mixer(block.norm(x), state, batch))
        return self.norm(x)

    def shortlist(self, seen: Iterable[int]) -> Shortlist:
        return Shortlist.of(self.head_weight, seen)

    def logits(self, hidden: Tensor, shortlist: Shortlist) -> Tensor:
        """Without the Markov head's bias."""
        return shortlist.logits(self.ops, hidden, self.head_weight)
