"""What every architecture here comes to: embeddings, a stack of blocks that are each x + mixer(norm(x)), and a head."""

from collections.abc import Sequence
from dataclasses import dataclass

from leyden.backends.base import Batch, Tensor
from leyden.models.base import BlockKind, ModelState, Predictor
from leyden.models.config import ModelConfig
from leyden.models.layers.base import Builder, Mixer
from leyden.models.layers.linear import Linear
from leyden.models.layers.norm import RmsNorm


@dataclass(frozen=True)
class Block:
    norm: RmsNorm
    mixer: Mixer


def transformer_layer(name: str, mixer: Mixer, mlp: Mixer, builder: Builder) -> list[Block]:
    """A layer in Llama's manner is two blocks."""
    return [
        Block(RmsNorm(f"{name}.input_layernorm", builder.hidden_size, builder), mixer),
        Block(RmsNorm(f"{name}.post_attention_layernorm", builder.hidden_size, builder), mlp),
    ]


class Decoder:
    def __init__(
        self, config: ModelConfig, builder: Builder, blocks: Sequence[Block], *, embeddings_name: str, norm_name: str
    ) -> None:
        self.builder = builder
        self.ops = builder.ops
        self.layout = builder.layout
        self.vocab_size = config.vocab_size
        self.max_context = config.max_context
        self.blocks = blocks
        self.block_kinds: Sequence[BlockKind] = [block.mixer.kind for block in blocks]

        head_name = embeddings_name if config.tied_head else "lm_head"
        self.embeddings = builder.weights.matrix(embeddings_name, config.vocab_size, config.hidden_size)
        self.norm = RmsNorm(norm_name, config.hidden_size, builder)
        self.head_weight = builder.weights.matrix(head_name, config.vocab_size, config.hidden_size)
        self.head = Linear(head_name, config.vocab_size, config.hidden_size, builder)

    def forward(self, tokens: Sequence[int], state: ModelState, batch: Batch) -> Tensor:
        x = self.embed(tokens)
        for index in range(len(self.blocks)):
            x = self.run_block(index, x, state, batch)
        return self.final_norm(x)

    def embed(self, tokens: Sequence[int]) -> Tensor:
        return self.ops.embed(self.embeddings, tokens)

    def run_block(self, index: int, x: Tensor, state: ModelState, batch: Batch) -> Tensor:
        block = self.blocks[index]
        return self.ops.add(x, block.mixer(block.norm(x), state, batch))

    def final_norm(self, x: Tensor) -> Tensor:
        return self.norm(x)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)

    def load_predictor(self) -> Predictor | None:
        return None
