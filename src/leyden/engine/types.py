"""What goes into the engine and what comes out. All of it can cross a process boundary."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

from leyden.cache.prefix import Miss
from leyden.errors import RequestError

MAX_TOP_LOGPROBS = 20
Finish: TypeAlias = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How a reply is drawn. A setting left at None takes the checkpoint's default."""

    temperature: float | None = None  # 0 is greedy
    top_p: float | None = None
    top_k: int | None = None  # 0 or -1 for all
    seed: int | None = None  # None draws a new one
    max_tokens: int | None = None  # None, or more than fits: until the context is full
    ignore_eos: bool = False
    logprobs: int | None = None  # report each token's logprob, and this many of the likeliest

    def __post_init__(self) -> None:
        for name, whole, least, most in (
            ("temperature", False, 0, 100),
            ("top_p", False, 0, 1),
            ("top_k", True, -1, 2**31 - 1),
            ("seed", True, -(2**63), 2**64 - 1),
            ("max_tokens", True, 1, math.inf),
            ("logprobs", True, 0, MAX_TOP_LOGPROBS),
        ):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int if whole else int | float) and least <= value <= most):
                span = f"from {least} " + ("up" if most == math.inf else f"to {most}")
                raise RequestError(f"{name} must be a {'whole ' * whole}number {span}, not {value!r}.", name)


@dataclass(frozen=True)
class Request:
    id: int
    prompt: Sequence[int]
    sampling: Sampling
    stop_ids: frozenset[int] = frozenset()  # besides the checkpoint's
    salt: str = ""  # requests share state only within one salt
    hints: Sequence[int] = ()  # positions at which later prompts are likely to part from this one
    arrived: float = field(default_factory=time.monotonic)  # one clock for all of a machine's processes


@dataclass(frozen=True)
class LookAhead:
    """The likely starts of one conversation's next prompt, likeliest first, to be computed while idle."""

    prompts: Sequence[Sequence[int]]
    salt: str = ""


@dataclass(frozen=True)
class Start:
    """How a request got to its first token."""

    cached_tokens: int
    miss: Miss | None
    queue_seconds: float
    prompt_seconds: float


@dataclass(frozen=True)
class Logprobs:
    """Of the model's own distribution, before temperature, top-k and top-p."""

    chosen: float
    top: tuple[tuple[int, float], ...]  # (token id, logprob), likeliest first


@dataclass(frozen=True)
class Token:
    request: int
    id: int
    logprobs: Logprobs | None = None
    finish: Finish | None = None
    start: Start | None = None  # on the first
    decode_seconds: float = 0.0  # since the first


@dataclass(frozen=True)
class Failure:
    request: int
    message: str


Output: TypeAlias = Token | Failure


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    threads: int | None = None
    max_model_len: int | None = None
    kernels: str | None = None  # a tier, or "reference"; by default LEYDEN_KERNELS, or else the fastest
    max_num_seqs: int = 16
    step_tokens: int = 512
    state_bytes: int | None = None  # for running sequences and the cache; by default, what the machine has left
    cache_bytes: int | None = None  # by default half of that; 0 turns the cache off
    cache_dir: Path | None = None
    cache_dir_bytes: int = 16 << 30


@dataclass(frozen=True)
class Load:
    """What the engine is doing now, and has done since it started."""

    running: int = 0
    looking_ahead: int = 0
    running_share: float = 0.0  # of the budget for state
    cache_bytes: int = 0
    preemptions: int = 0
    computed_tokens: int = 0
    look_ahead_tokens: int = 0


@dataclass(frozen=True)
class EngineInfo:
    kernels: str
    threads: int
    vocab_size: int
    max_model_len: int
    cache_bytes: int

    def check(self, prompt: Sequence[int]) -> None:
        if not prompt:
            raise RequestError("The prompt is empty.", "prompt")
        if len(prompt) >= self.max_model_len:
            raise RequestError(
                f"prompt is too long: {len(prompt)} tokens > {self.max_model_len - 1} maximum "
                f"(the context holds {self.max_model_len} tokens, and the reply needs one).",
                "prompt",
                "context_length_exceeded",
            )
        for token in (min(prompt), max(prompt)):
            if not 0 <= token < self.vocab_size:
                raise RequestError(f"Token id {token} is outside the vocabulary of {self.vocab_size}.", "prompt")
