"""llguidance's matchers, over the checkpoint's own tokens."""

from functools import cached_property
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from leyden.checkpoint.tokenizer import Tokenizer


class _Vocabulary:
    """What llguidance asks of a tokenizer. Tags such as <tool_call> are text to it, as they are to the parser."""

    bos_token_id = None

    def __init__(self, folder: Path, size: int, end: int) -> None:
        self._tokenizer, self.eos_token_id = Tokenizer(folder), end
        self.tokens = [self._tokenizer.token_bytes(id) for id in range(size)]
        self.special_token_ids = sorted(self._tokenizer.special_ids)

    def __call__(self, data: bytes) -> list[int]:
        """The tokens for a text that a grammar forces. They must spell exactly that."""
        ids = self._tokenizer.encode(data.decode())
        plain = all(id < len(self.tokens) and id not in self._tokenizer.special_ids for id in ids)
        return ids if plain and b"".join(self.tokens[id] for id in ids) == data else self._longest_first(data)

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {token: id for id, token in enumerate(self.tokens) if id not in self._tokenizer.special_ids}

    def _longest_first(self, data: bytes) -> list[int]:
        ids = []
        while data:
            size = next((size for size in range(min(len(data), 32), 1, -1) if data[:size] in self._ids), 1)
            ids += [self._ids[data[:size]]] if data[:size] in self._ids else []
            data = data[size:]
        return ids


class Grammars:
    """The first grammar takes about a second longer, as the vocabulary is indexed."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._folder, self._vocab_size = folder, vocab_size
        self._tokenizers: dict[frozenset[int], LLTokenizer] = {}

    def matcher(self, grammar: str, end_ids: frozenset[int]) -> LLMatcher:
        if end_ids not in self._tokenizers:
            vocabulary = TokenizerWrapper(_Vocabulary(self._folder, self._vocab_size, min(end_ids)))
            self._tokenizers[end_ids] = LLTokenizer(vocabulary, eos_token=sorted(end_ids))
        return LLMatcher(self._tokenizers[end_ids], grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
