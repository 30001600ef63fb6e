"""What goes into the engine and what comes out. All of it can cross a process boundary."""

import math
import time
from array import array
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from leyden.backends.gpu import presence
from leyden.cache.matching import Miss
from leyden.errors import EngineError, LeydenError, RequestError, too_long

MAX_TOP_LOGPROBS = 20
MAX_DRAFTS = 64
CPU = "CPU"
Finish: TypeAlias = Literal["stop", "length"]
DraftModelKind: TypeAlias = Literal["mtp", "block"]
_LIMITS = {  # (whole, least, most)
    "temperature": (False, 0, 100),
    "top_p": (False, 0, 1),
    "top_k": (True, -1, 2**31 - 1),
    "seed": (True, -(2**63), 2**64 - 1),
    "max_tokens": (True, 1, math.inf),
    "logprobs": (True, 0, MAX_TOP_LOGPROBS),
    "min_p": (False, 0, 1),
    "repetition_penalty": (False, 0.01, 100),
    "presence_penalty": (False, -2, 2),
    "frequency_penalty": (False, -2, 2),
    "min_tokens": (True, 0, math.inf),
    "thinking_token_budget": (True, 0, math.inf),
}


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
    min_p: float | None = None
    repetition_penalty: float | None = None  # on the tokens of the prompt and the reply
    presence_penalty: float | None = None  # on those of the reply
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    stop_token_ids: Sequence[int] = ()
    thinking_token_budget: int | None = None

    def __post_init__(self) -> None:
        for name, limits in _LIMITS.items():
            if (value := getattr(self, name)) is not None:
                _check_range(name, value, *limits)
        for bias in self.logit_bias.values():
            _check_range("logit_bias", bias, False, -100, 100)
        if self.min_tokens > (self.max_tokens or math.inf):
            raise RequestError(f"min_tokens is more than the {self.max_tokens} of max_tokens.", "min_tokens")


def _check_range(name: str, value: float, whole: bool, least: float, most: float) -> None:
    if not (isinstance(value, int if whole else int | float) and least <= value <= most):
        span = f"from {least} " + ("up" if most == math.inf else f"to {most}")
        kind = "whole number" if whole else "number"
        raise RequestError(f"{name} must be a {kind} {span}, not {value!r}.", name)


@dataclass(frozen=True)
class Request:
    id: int
    prompt: Sequence[int]
    sampling: Sampling
    stop_ids: frozenset[int] = frozenset()  # besides the checkpoint's
    salt: str = ""  # requests share state only within one salt
    hints: Sequence[int] = ()  # positions at which later prompts are likely to part from this one
    arrived: float = field(default_factory=time.monotonic)  # one clock for all of a machine's processes
    choice: int = 0  # among replies with one seed
    scored: bool = False  # report the prompt's logprobs too, for which all of it is computed
    thinking_end: int | None = None  # the reply starts inside thinking, which this token closes
    grammar: str | None = None  # llguidance's, for what follows the thinking
    boundaries: Sequence[int] = ()  # of the chat template, in order: places that a reply may tell of
    group: int | None = None  # requests of one group came in one call, and share its place in the queue
    grammar_start: str = ""  # the text at the prompt's end that the grammar covers too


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
    scores: "Sequence[Logprobs]" = ()  # of a scored prompt's tokens, from the second on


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
    named_stop: bool = False  # it is one of the request's stop_token_ids
    drafted: bool = False  # it is an accepted draft
    rejected: int = 0  # the drafts that were given up for it


@dataclass(frozen=True)
class Failure:
    request: int
    message: str
    requests_fault: bool = False

    def error(self) -> LeydenError:
        return RequestError(self.message) if self.requests_fault else EngineError(self.message)


Output: TypeAlias = Token | Failure


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    device: str = "cpu"  # or auto, cuda, cuda:N or interpreter
    threads: int | None = None
    max_model_len: int | None = None
    rope_scaling: dict[str, Any] | None = None  # as in a config
    kernels: str | None = None  # a tier, or "reference"; by default LEYDEN_KERNELS, or else the fastest
    kv_cache_dtype: str = "float16"  # or int8
    max_num_seqs: int | None = None  # by default, as suits the device
    step_tokens: int | None = None  # the most rows of prompts in a step; likewise
    most_step_tokens: int | None = None  # a bound on that default
    gpu_share: float | None = None  # the most of a GPU's memory that it may take; by default, all that is free
    slice_seconds: float = 0.1  # a step of prompts pauses at its first chance after about this long
    state_bytes: int | None = None  # for running sequences and the cache; by default, what the machine has left
    cache_bytes: int | None = None  # by default half of that; 0 turns the cache off
    cache_dir: Path | None = None
    cache_dir_bytes: int = 16 << 30
    speculate: int | str = "auto"  # "off", or the drafts in every step
    drafter: Path | None = None  # the folder of a block drafter

    def __post_init__(self) -> None:
        if self.speculate not in ("auto", "off", *range(MAX_DRAFTS + 1)):
            raise LeydenError(f"speculate must be auto, off or a number up to {MAX_DRAFTS}, not {self.speculate!r}.")
        presence.require(self.device)

    @property
    def narrow_kv(self) -> bool:
        return self.kv_cache_dtype == "int8"

    @property
    def drafts(self) -> int | None:
        """None where the engine is to choose."""
        if self.speculate == "auto":
            return None
        return 0 if self.speculate == "off" else int(self.speculate)

    @property
    def block_drafter(self) -> Path | None:
        """If it is to be loaded."""
        return None if self.drafts == 0 else self.drafter

    @property
    def wants_mtp(self) -> bool:
        """A fixed number of drafts all come from the block drafter, if there is one."""
        return self.drafts is None or (self.drafts > 0 and not self.drafter)


@dataclass
class Totals:
    """What the engine has done since it started."""

    preemptions: int = 0
    computed_tokens: int = 0
    look_ahead_tokens: int = 0
    drafts: int = 0  # runs of draft tokens
    draft_tokens: int = 0
    accepted_tokens: int = 0


@dataclass
class Load(Totals):
    """And what it is doing now."""

    running: int = 0
    looking_ahead: int = 0
    running_share: float = 0.0  # of the budget for state
    cache_bytes: int = 0
    kernel_seconds: float = 0.0
    failure: str | None = None  # why it answers nothing until it is restarted
    tokens_read: dict[int, int] = field(default_factory=dict)  # of each prompt that is being read, by the request


@dataclass(frozen=True)
class EngineInfo:
    kernels: str
    threads: int
    vocab_size: int
    max_model_len: int
    cache_bytes: int
    max_num_seqs: int = 1
    device: str = CPU  # or a GPU's name
    why_cpu: str | None = None  # if the choice was left to Leyden
    weights: str = ""  # a digest that changes when their files do

    @property
    def place(self) -> str:
        """Where and how it computes."""
        if self.device != CPU:
            return f"on the {self.device}: {self.kernels}"
        reason = f"on the CPU ({self.why_cpu}): " if self.why_cpu else ""
        return f"{reason}{self.kernels} kernels, {self.threads} threads"

    def check(self, prompt: Sequence[int], sampling: Sampling) -> None:
        if not prompt:
            raise RequestError("The prompt is empty.", "prompt")
        if len(prompt) >= (length := self.max_model_len):
            raise too_long(len(prompt), length - 1, f"the context holds {length} tokens, and the reply needs one")
        self.check_ids(prompt, "prompt")
        self.check_ids(sampling.logit_bias, "logit_bias")
        self.check_ids(sampling.stop_token_ids, "stop_token_ids")

    def check_ids(self, ids: Collection[int], param: str) -> None:
        if not ids:
            return
        # A client's ids may be of any size, and so are compared as Python's integers.
        values: Any = np.asarray(ids) if isinstance(ids, array) else np.array(list(ids), object)
        for token in (values.min(), values.max()):
            if not 0 <= token < self.vocab_size:
                raise RequestError(f"{param}: token id {token} is outside the vocabulary of {self.vocab_size}.", param)
