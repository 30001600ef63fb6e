"""What every architecture here comes to: a stack of blocks, each x + mixer(norm(x)), and perhaps a predictor."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from leyden.backends.base import Batch, Tensor
from leyden.checkpoint.config import Config
from leyden.models.base import BlockKind, ModelState, Predictor
from leyden.models.layers import Attention, Linear, Mixer, Parts, RmsNorm

Block: TypeAlias = tuple[RmsNorm, Mixer]
COMMON_TOKENS = 32768  # ids are in order of merging, so these make up nearly all of a text
MAX_LAYERS = 4096


def layer_count(config: Config) -> int:
    if (count := config.size("num_hidden_layers")) > MAX_LAYERS:
        raise config.refuse("num_hidden_layers", f"which is above the limit of {MAX_LAYERS:,}")
    return count


def layer_blocks(at: str, parts: Parts, mixer: Mixer, mlp: Mixer) -> list[Block]:
    """A layer in Llama's manner."""
    return [
        (RmsNorm(f"{at}.input_layernorm", parts.hidden, parts), mixer),
        (RmsNorm(f"{at}.post_attention_layernorm", parts.hidden, parts), mlp),
    ]


class Decoder:
    def __init__(self, parts: Parts, embeddings: str, blocks: Sequence[Block], norm: str, tied: bool) -> None:
        self.parts, self.ops, self.layout, self.blocks = parts, parts.ops, parts.layout, blocks
        self.block_kinds: Sequence[BlockKind] = [mixer.kind for _, mixer in blocks]
        self.vocab_size, self.max_context = (
            parts.config.size("vocab_size"),
            parts.config.size("max_position_embeddings"),
        )
        self.embeddings = parts.weights.matrix(embeddings, self.vocab_size, parts.hidden)
        self.norm = RmsNorm(norm, parts.hidden, parts)
        head = embeddings if tied else "lm_head"
        self.head = parts.weights.matrix(head, self.vocab_size, parts.hidden)
        self.lm_head = Linear(head, self.vocab_size, parts.hidden, parts)

    def forward(self, tokens: Sequence[int], state: ModelState, batch: Batch) -> Tensor:
        x = self.embed(tokens)
        for index in range(len(self.blocks)):
            x = self.run_block(index, x, state, batch)
        return self.final_norm(x)

    def embed(self, tokens: Sequence[int]) -> Tensor:
        return self.ops.embed(self.embeddings, tokens)

    def run_block(self, index: int, x: Tensor, state: ModelState, batch: Batch) -> Tensor:
        norm, mixer = self.blocks[index]
        return self.ops.add(x, mixer(norm(x), state, batch))

    def final_norm(self, x: Tensor) -> Tensor:
        return self.norm(x)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)

    def load_predictor(self) -> Predictor | None:
        return None


@dataclass(frozen=True)
class MtpNames:
    token_norm: str
    hidden_norm: str
    projection: str
    attention_norm: str
    mlp_norm: str
    final_norm: str


class Mtp:
    """The row for token[p] and h[p - 1] is kept at position p, one later than in the published maths.

    So its keys, like all state, depend on no later token and can be cached. Position 0 is a stand-in that nothing sees:
    the attention skips it. Rotary positions see only distances, which the shift leaves alone.
    """

    def __init__(self, model: Decoder, names: MtpNames, attention: Attention, mlp: Mixer) -> None:
        parts, hidden = model.parts, model.parts.hidden
        self.ops, self.embeddings, self.head = model.ops, model.embeddings, model.head
        self.token_norm, self.hidden_norm, self.attention_norm, self.mlp_norm, self.final_norm = (
            RmsNorm(name, hidden, parts)
            for name in (names.token_norm, names.hidden_norm, names.attention_norm, names.mlp_norm, names.final_norm)
        )
        self.projection = Linear(names.projection, hidden, 2 * hidden, parts)
        self.attention, self.mlp = attention, mlp
        self.last_hidden = model.layout.declare_recurrent(hidden)

    def _input(self, tokens: Sequence[int], before: Tensor) -> Tensor:
        ops = self.ops
        return self.projection(ops.join(self.token_norm(ops.embed(self.embeddings, tokens)), self.hidden_norm(before)))

    def remember(self, tokens: Sequence[int], hidden: Tensor, state: ModelState, batch: Batch) -> None:
        u = self._input(tokens, self.ops.previous(hidden, state.slots.part(self.last_hidden), batch))
        self.attention.remember(self.attention_norm(u), state, batch)

    def forward(self, tokens: Sequence[int], before: Tensor | None, state: ModelState, batch: Batch) -> Tensor:
        ops = self.ops
        u = self._input(tokens, ops.last(state.slots.part(self.last_hidden), batch) if before is None else before)
        u = ops.add(u, self.attention(self.attention_norm(u), state, batch))
        return self.final_norm(ops.add(u, self.mlp(self.mlp_norm(u), state, batch)))

    def logits(self, hidden: Tensor, seen: Iterable[int]) -> Tensor:
        small = self.head.data.nbytes < 64 << 20  # a shortlist would save next to nothing
        leading = len(self.head.data) if small else COMMON_TOKENS
        return self.ops.shortlist(hidden, self.head, leading, [token for token in seen if token >= leading])
