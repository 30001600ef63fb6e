"""The contract of every op. Models call these, on tensors that they do not look inside.

A tensor is float32 [rows, columns], one row a token. An output row depends only on its own input
row and on its sequence's state; on a CPU or a GPU that holds to the bit, however a step is cut up.
Only attention that is not causal also depends on the later rows of its segment.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, runtime_checkable

from leyden.backends.sampling import Ints, SamplingBatch, TopLogprobs
from leyden.checkpoint.formats import Floats, Weight

PAGE_TOKENS = 64
SMALL_STEP_TOKENS = 16  # few enough for the outputs of all a step's ops to be kept until it ends
LOGIT_ROWS = 32  # a host back end's `logit_rows`
# Saved state is keyed by this. Raise it with any change to the bits that a model computes or to their layout.
ARITHMETIC_VERSION = 3

# Each back end has its own types for these.
Tensor: TypeAlias = Any
Matrix: TypeAlias = Any
Experts: TypeAlias = Any
Routing: TypeAlias = Any
Batch: TypeAlias = Any
StatePart: TypeAlias = Any
# A pass through a model, from tokens to the tensors that are wanted. It may call only `embed`, `split` and arithmetic.
Layers: TypeAlias = Callable[[Sequence[int], Batch], Sequence[Tensor]]


@dataclass(frozen=True, slots=True)
class Segment:
    """Consecutive rows of a step that continue one sequence. A sequence has at most one in a step."""

    count: int
    position: int  # of its first row; at 0, whatever the slot holds is taken as zero
    slot: int  # its recurrent state
    pages: Sequence[int]  # its KV pages, from position 0 on
    tentative: int = 0  # this many of its last rows are computed, but reach the recurrent state only by `commit`


class StateStore(Protocol):
    """Numbered blocks of state, each with one part for each layer. Only blocks in use take memory."""

    def part(self, index: int) -> StatePart: ...

    def copy(self, source: int, target: int) -> None: ...

    def discard(self, block: int) -> None:
        """Give a block's memory back. Its content becomes undefined."""

    def clear(self) -> None:
        """Discards every block."""

    def read(self, block: int) -> memoryview: ...

    def write(self, block: int, data: memoryview) -> None: ...


@dataclass(frozen=True)
class Rotary:
    """Of n frequencies, number i turns a head's columns i and n + i together by position * frequency.

    Columns from 2 * n on stay as they are.
    """

    frequencies: tuple[float, ...]
    interleaved: bool = False  # the two are taken from columns 2 * i and 2 * i + 1
    magnitude: float = 1  # multiplies the columns that turn


@dataclass(frozen=True)
class AttentionMask:
    """The positions that a query sees.

    With a window, keys and values lie in the sequence's slot and not in its pages, so that they stay bounded. They form
    a ring of whole pages, in which position p has page p // PAGE_TOKENS modulo their number.
    """

    skip: int = 0  # it sees none of the first so many
    window: int = 0  # if set, it sees only so many that end with its own
    causal: bool = True  # otherwise it also sees the later rows of its segment


CAUSAL = AttentionMask()


class Backend(Protocol):
    @property
    def name(self) -> str:
        """Names the arithmetic: back ends of one name and ARITHMETIC_VERSION give the same bits."""

    @property
    def logit_rows(self) -> int:
        """The most rows of logits that may exist at once, however many rows a step samples or scores."""

    def kernel_seconds(self) -> float:
        """Spent so far in compiled arithmetic, or in waiting for a device."""

    def finish(self) -> None:
        """Returns once a device has done all that it was given, so that the work can be timed."""

    # Preparing weights, state and a step's indices

    def constant(self, values: Floats | Sequence[float]) -> Tensor: ...

    def matrix(self, weight: Weight, exact: bool = False) -> Matrix:
        """With `exact`, BF16 weights are multiplied in float32, as F32 ones always are."""

    def experts(self, ups: Sequence[Weight], downs: Sequence[Weight], gates: Sequence[Weight] = ()) -> Experts: ...

    def page_bytes(self, kv_heads: int, head_dim: int) -> int:
        """The size of one layer's keys and values for PAGE_TOKENS tokens."""

    def store(self, blocks: int, part_bytes: Sequence[int], frames: int | None = None) -> StateStore:
        """A device holds only `frames` of the blocks at a time, which must be enough for any one step."""

    def batch(self, segments: Sequence[Segment]) -> Batch: ...

    def queued(self, layers: Layers, tokens: Sequence[int], batch: Batch) -> Sequence[Tensor]:
        """The result of `layers`, whose ops may be put off until it returns.

        They may also be recorded, over stand-ins for the tokens and the batch, and replayed whenever equal `layers`
        come again. What is tentative in the batch must be committed before the next call.
        """

    def commit(self, batch: Batch, counts: Sequence[int]) -> None:
        """Advances the recurrent state by that many of each segment's tentative rows, from the inputs that they had."""

    # Moving values

    def embed(self, table: Weight, ids: Sequence[int]) -> Tensor: ...

    def split(self, x: Tensor, *widths: int) -> list[Tensor]:
        """Adjacent ranges of columns."""

    def join(self, *parts: Tensor) -> Tensor:
        """Side by side."""

    def stack(self, parts: Sequence[Tensor]) -> Tensor:
        """One under another."""

    def take(self, x: Tensor, rows: Sequence[int]) -> Tensor: ...

    def fetch(self, x: Tensor) -> Floats: ...

    def previous(self, x: Tensor, state: StatePart, batch: Batch) -> Tensor:
        """Each token gets the row of the token before it, or zeros at position 0. The state holds one row."""

    def last(self, state: StatePart, batch: Batch) -> Tensor:
        """What `previous` would give the first token of each segment."""

    def shortlist(self, x: Tensor, w: Weight, leading: int, others: Sequence[int]) -> Tensor:
        """`linear` for the `leading` outputs and for some `others`. The rest are minus infinity."""

    # Arithmetic

    def unzip(self, x: Tensor, run: int) -> tuple[Tensor, Tensor]:
        """Runs of that many columns, dealt out in turn."""

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """`y` may be a constant, for every row."""

    def linear(self, x: Tensor, w: Matrix) -> Tensor:
        """x @ w.T. A back end may round both to 16-bit integers.

        It may round x to 8 bits: in blocks of 16 against NVFP4, and of 32 against GGUF's quantised formats.
        """

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, groups: int = 1) -> Tensor:
        """weight * x / sqrt(mean(x^2) + eps), the mean taken within each of `groups` ranges of columns."""

    def relu2(self, x: Tensor) -> Tensor:
        """max(x, 0)^2"""

    def silu_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """x * gate * sigmoid(gate)"""

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """x * sigmoid(gate), where a gate of one column serves them all."""

    def route(
        self, logits: Tensor, bias: Tensor, top_k: int, normalise: bool, scale: float, softmax: bool = False
    ) -> Routing:
        """With s = sigmoid(logits), or their softmax: the top_k experts by s + bias, best first, with weights.

        A weight is scale * s, divided by the sum of the chosen s (plus 1e-20) if `normalise`.
        """

    def moe(self, x: Tensor, experts: Experts, routing: Routing) -> Tensor:
        """The sum, in the order chosen, of weight * down(relu2(up(x))), or down(silu_gate(up(x), gate(x)))."""

    def conv(self, x: Tensor, taps: Tensor, bias: Tensor, state: StatePart, batch: Batch) -> Tensor:
        """silu(bias + causal depthwise convolution). `taps` is [taps, channels]; the last meets the current token.

        The state holds (taps - 1) * channels floats.
        """

    def scan(
        self, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, a: Tensor, d: Tensor, dt_bias: Tensor, groups: int,
        state: StatePart, batch: Batch,
    ) -> Tensor:  # fmt: skip
        """Mamba-2. For each head, with step = softplus(dt + dt_bias), token by token:

            S = exp(step * a) * S + step * outer(x, b);  y = S @ c + d * x

        Neighbouring heads share a group's b and c. The state holds x's width * state size floats.
        """

    def delta(
        self, q: Tensor, k: Tensor, v: Tensor, dt: Tensor, beta: Tensor, a: Tensor, dt_bias: Tensor, key_heads: int,
        tiled: bool, state: StatePart, batch: Batch,
    ) -> Tensor:  # fmt: skip
        """The gated delta rule. For each value head, with q and k divided by sqrt(sum of squares + 1e-6):

            S *= exp(softplus(dt + dt_bias) * a);  S += outer(k, sigmoid(beta) * (v - k @ S));  y = q @ S / sqrt(len(q))

        Neighbouring heads share a key head; if `tiled`, head j has key head j % key_heads.
        The state holds v's width * a key's size floats.
        """

    def rope(self, x: Tensor, rotary: Rotary, head_dim: int, batch: Batch) -> Tensor:
        """Turns each head by its row's position."""

    def remember(self, k: Tensor, v: Tensor, head_dim: int, cache: StatePart, batch: Batch, ring: bool = False) -> None:
        """Stores keys and values. A back end may keep them in half precision, or if so set in 8 bits.

        `cache` is a part of the pages, or with `ring` of the slots; see `AttentionMask`. A ring keeps the latest.
        """

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, head_dim: int, cache: StatePart, batch: Batch,
        mask: AttentionMask = CAUSAL, sinks: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Remembers k and v, then gives softmax(q k / sqrt(head_dim)) v. Neighbouring query heads share a KV head.

        A ring must hold all that a segment's queries see. `sinks` is a constant with one more score for each query
        head, which joins the softmax unscaled and has no value.
        """

    # From logits to tokens. Only ids and logprobs come back, so that logits need never leave a device.

    def sample(self, logits: Tensor, settings: SamplingBatch) -> Ints:
        """A token for each row, or -1 where no allowed logit is finite. `logits` is left as it is.

        In vLLM's order: bias, repetition penalty, other penalties, mask, min-p, top-k and top-p.
        Temperature 0 takes the first of the best. Under top-p a token stays if the tokens likelier than it hold less
        than top_p. Tokens that tie stay or go together.
        The winner has the highest probability / -log(1 - u), where a token's u in (0, 1) is output
        `token + 1` of SplitMix64 started at the row's key. So the noise depends on nothing but key and token.
        """

    def logprobs(self, logits: Tensor, tokens: Sequence[int], count: int) -> TopLogprobs:
        """Of each row's token, and of its `count` likeliest. Ties go to the lower id. None is below LEAST_LOGPROB."""


class StepAhead(Protocol):
    """A step of replies that is under way although it has not been planned. It changes no state until it is adopted."""

    def adopt(self, rows: Sequence[int]) -> Sequence[Tensor]:
        """Advances the sequences of those rows, and gives those rows of the result."""

    def drop(self) -> None: ...


@runtime_checkable
class RunsAhead(Protocol):
    """A back end whose device can compute the next step of replies while the host prepares it."""

    def sample_and_go_on(
        self, logits: Tensor, settings: SamplingBatch, layers: Layers, batch: Batch
    ) -> tuple[Ints, StepAhead | None]:
        """`sample`, and if there is room, a start on `layers` for the tokens drawn: one in each segment of `batch`."""
