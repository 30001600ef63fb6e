"""The types of csrc/runtime/bindings.cpp. Kernels write into their last arguments."""

import enum
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_F: TypeAlias = NDArray[np.float32]
_I: TypeAlias = NDArray[np.int32]

def head_page_bytes(head_dim: int, narrow: bool, /) -> int: ...
def tiers() -> list[str]: ...

class Format(enum.Enum):
    F32 = 0
    BF16 = 1
    SCALED_BF16 = 2
    FP8 = 3
    NVFP4 = 4
    F16 = 5
    FP8_ROWS = 6
    Q4_0 = 7
    Q5_0 = 8
    Q5_1 = 9
    Q8_0 = 10
    Q4_K = 11
    Q5_K = 12
    Q6_K = 13
    MXFP4 = 14
    GGUF_NVFP4 = 15
    Q4_1 = 16
    Q2_K = 17
    Q3_K = 18
    IQ3_XXS = 19
    IQ3_S = 20
    IQ4_NL = 21
    IQ4_XS = 22
    FP8_BLOCKS = 23

class Ceiling(enum.Enum):
    read = 0
    float32 = 1
    int16 = 2
    int8 = 3
    bfloat16 = 4

class Matrix:
    def __init__(
        self, format: Format, data: NDArray[np.uint8], scales: NDArray[np.uint8] | None, scale: float
    ) -> None: ...
    @property
    def rows(self) -> int: ...

class Experts:
    def __init__(self, ups: Sequence[Matrix], downs: Sequence[Matrix], gates: Sequence[Matrix], /) -> None: ...
    @property
    def rows(self) -> int: ...

class MappingGuard:
    """While it lives, reading a part of `buffer` that its file has lost gives zeros, and not SIGBUS."""

    def __init__(self, buffer: NDArray[np.uint8]) -> None: ...  # 1-D, over a read-only file mapping
    @property
    def faulted(self) -> bool: ...

class Layout:
    def assign(self, other: Layout, /) -> None: ...
    def __init__(self, segments: Sequence[tuple[int, int, int, Sequence[int], int]], /) -> None: ...

class Recording: ...

class Cpu:
    def __init__(self, tier: str, threads: int, narrow_kv: bool, /) -> None: ...
    def record(self, calls: Callable[[], Sequence[_F]], /) -> tuple[Sequence[_F], Recording]: ...
    def play(self, recording: Recording, /) -> None: ...
    def itemise(self) -> list[float]: ...  # the time of each kernel since the last call
    def seconds(self) -> float: ...
    def scale_rows(self, w: Matrix, multipliers: _F, /) -> None: ...
    def rehearse(self) -> list[tuple[int, float, float]]: ...
    def probe(self, kind: Ceiling, memory: _F, /) -> float: ...
    def add(self, a: _F, b: _F, y: _F, /) -> None: ...
    def linear(self, x: _F, w: Matrix, y: _F, /) -> None: ...
    def route(
        self, logits: _F, bias: _F, softmax: bool, normalise: bool, scale: float, chosen: _I, weights: _F, /
    ) -> None: ...
    def moe(self, x: _F, experts: Experts, chosen: _I, weights: _F, y: _F, /) -> None: ...
    def conv(self, x: _F, taps: _F, bias: _F, states: _F, layout: Layout, y: _F, /) -> None: ...
    def scan(
        self, x: _F, b: _F, c: _F, dt: _F, a: _F, d: _F, dt_bias: _F, groups: int, states: _F, layout: Layout, y: _F, /
    ) -> None: ...
    def delta(
        self, q: _F, k: _F, v: _F, dt: _F, beta: _F, a: _F, dt_bias: _F, key_heads: int, tiled: bool,
        states: _F, layout: Layout, y: _F, /
    ) -> None: ...  # fmt: skip
    def remember(
        self, k: _F, v: _F, head_dim: int, cache: NDArray[np.uint8], layout: Layout, ring: bool, /
    ) -> None: ...
    def attention(
        self, q: _F, k: _F, v: _F, head_dim: int, cache: NDArray[np.uint8], layout: Layout, skip: int, window: int,
        causal: bool, sinks: _F, y: _F, /
    ) -> None: ...  # fmt: skip
    def rope(self, x: _F, cos: _F, sin: _F, head_dim: int, interleaved: bool, y: _F, /) -> None: ...
    def rms_norm(self, x: _F, weight: _F, groups: int, eps: float, y: _F, /) -> None: ...
    def relu2(self, x: _F, y: _F, /) -> None: ...
    def silu_gate(self, x: _F, gate: _F, y: _F, /) -> None: ...
    def sigmoid_gate(self, x: _F, gate: _F, y: _F, /) -> None: ...
    def unzip(self, x: _F, run: int, even: _F, odd: _F, /) -> None: ...
    def log_softmax(self, logits: _F, y: _F, /) -> None: ...
    def sample(self, logits: _F, temperature: float, top_k: int, top_p: float, key: int, /) -> int: ...
