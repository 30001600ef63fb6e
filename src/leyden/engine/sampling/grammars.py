"""llguidance's matchers over the checkpoint's own tokens, each compiled once and beside the step loop."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from leyden.checkpoint.tokenizer import Tokenizer, TokenizerSource
from leyden.errors import RequestError

_KEPT_GRAMMARS = 16  # an agent sends the same one every turn
_LEXER_FUEL = 2_000_000  # for one token. The default is too little for a rule for the spans of a long text
_LONGEST_TOKEN = 32  # bytes, of those that are tried where the tokenizer's own spelling will not do


class _Vocabulary:
    """What llguidance asks of a tokenizer. Tags such as <tool_call> are text to it, as they are to the parser."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = end
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]
        self.special_token_ids = sorted(tokenizer.special_ids)

    def __call__(self, data: bytes) -> list[int]:
        """The tokens for a text that a grammar forces. They must spell exactly that."""
        ids = self._tokenizer.encode(data.decode())
        plain = max(ids, default=0) < len(self.tokens) and self._tokenizer.special_ids.isdisjoint(ids)
        if plain and b"".join(map(self.tokens.__getitem__, ids)) == data:
            return ids
        return self._longest_first(data)

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        special = self._tokenizer.special_ids
        return {spelling: token for token, spelling in enumerate(self.tokens) if token not in special}

    def _longest_first(self, data: bytes) -> list[int]:
        ids = []
        while data:
            sizes = range(min(len(data), _LONGEST_TOKEN), 1, -1)
            size = next((size for size in sizes if data[:size] in self._ids), 1)
            if data[:size] in self._ids:
                ids.append(self._ids[data[:size]])
            data = data[size:]
        return ids


class _Compiler:
    def __init__(self, source: TokenizerSource, vocab_size: int) -> None:
        self._source = source
        self._vocab_size = vocab_size
        self._indexes: dict[frozenset[int], LLTokenizer] = {}  # by the ids that end a reply
        self._lock = threading.Lock()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._source)

    def index(self, end_ids: frozenset[int]) -> LLTokenizer:
        with self._lock:
            if end_ids not in self._indexes:
                vocabulary = _Vocabulary(self.tokenizer, self._vocab_size, min(end_ids))
                self._indexes[end_ids] = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=sorted(end_ids))
            return self._indexes[end_ids]

    def compile(self, grammar: str, end_ids: frozenset[int], start: str) -> LLMatcher:
        if not end_ids:
            raise RequestError("This model has no end token, with which a structured answer could finish.")
        index = self.index(end_ids)
        limits = LLParserLimits(verbose_errors=False, step_lexer_fuel=_LEXER_FUEL)
        matcher = LLMatcher(index, grammar, log_level=0, limits=limits)
        if start:
            matcher.consume_tokens(index.tokenize_str(start))
        return matcher


class Grammars:
    """llguidance lets other threads run while it compiles, but not while it indexes a vocabulary. Nor does the
    tokenizer's parser. Those two take about a second, so a server has them done before it takes any request.
    """

    def __init__(self, source: TokenizerSource, vocab_size: int) -> None:
        compiler = self._compiler = _Compiler(source, vocab_size)
        threads = ThreadPoolExecutor(2, "leyden-grammar")  # two, so that a slow grammar holds up no quick one

        @lru_cache(_KEPT_GRAMMARS)
        def submit(grammar: str, end_ids: frozenset[int], start: str) -> Future[LLMatcher]:
            return threads.submit(compiler.compile, grammar, end_ids, start)

        self._submit = submit

    @property
    def tokenizer(self) -> Tokenizer:
        return self._compiler.tokenizer

    def index_vocabulary(self, end_ids: frozenset[int]) -> None:
        if end_ids:
            self._compiler.index(end_ids)

    def compiled(self, grammar: str, end_ids: frozenset[int], start: str = "") -> Future[LLMatcher]:
        """A matcher that has been given the text `start`. Replies share it, and so must copy it."""
        future = self._submit(grammar, end_ids, start)
        if future.done() and future.exception():  # it may have been for want of memory
            self._submit.cache_clear()
            future = self._submit(grammar, end_ids, start)
        return future
