"""Tries a client's grammar before the engine gets it."""

import json
from functools import cache, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from leyden.chat.grammars.limited import LimitError, run_limited


def bundle(lark: str, **named: str) -> str:
    """A grammar as llguidance takes it, with those that it refers to as @NAME."""
    others = [{"name": name, "lark_grammar": text} for name, text in named.items()]
    return json.dumps({"grammars": [{"lark_grammar": lark}, *others]})


@lru_cache(32)  # an agent sends the same one every turn
def compile_error(grammar: str) -> str | None:
    """Why a grammar does not compile, or admits no text at all."""
    try:
        return run_limited(unlimited_compile_error, grammar)
    except LimitError as error:
        return str(error)


def admitted_bytes(grammar: str, text: str) -> int:
    """How much of a text can start a reply."""
    return run_limited(_admitted_bytes, grammar, text)


def unlimited_compile_error(grammar: str) -> str | None:
    """Only for work that `run_limited` runs."""
    matcher = _matcher(grammar)
    matcher.compute_bitmask()
    return matcher.get_error() or None


def _admitted_bytes(grammar: str, text: str) -> int:
    return _matcher(grammar).validate_tokens(list(text.encode()))


@cache
def _bytes_as_tokens() -> LLTokenizer:
    return LLTokenizer("byte")


def _matcher(grammar: str) -> LLMatcher:
    return LLMatcher(_bytes_as_tokens(), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
