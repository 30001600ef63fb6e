"""The best cache hit that a sequence of prompts allows, estimated from the text that they share."""

import json
from collections.abc import Iterator

from leyden.client.reply import Json

_BLOCK = 128  # characters
_PROMPT_FIELDS = ("tools", "instructions", "system", "messages", "input", "prompt")  # in the order that they render


def _blocks(body: Json) -> Iterator[str]:
    """A prompt's text, cut so that each message or tool begins a block."""
    for name in _PROMPT_FIELDS:
        value = body.get(name) or []
        parts = value if isinstance(value, list) and name != "prompt" else [value]
        for part in parts:
            text = json.dumps(part, default=str, ensure_ascii=False)
            for start in range(0, len(text), _BLOCK):
                yield text[start : start + _BLOCK]


class PrefixReuse:
    def __init__(self) -> None:
        self._tokens: dict[int, float] = {}  # by the hash of a prefix that ends a block or a message

    def add(self, body: Json, prompt_tokens: int | None) -> int | None:
        """How many of this prompt's tokens the earlier ones share."""
        if prompt_tokens is None:
            return None
        blocks = list(_blocks(body))
        characters_left = sum(map(len, blocks))
        prefix = 0
        tokens = shared = 0.0
        for block in blocks:
            prefix = hash((prefix, block))
            if prefix in self._tokens:
                tokens = shared = self._tokens[prefix]
            else:  # the tokens that no earlier prompt accounts for are spread over the new text
                tokens += (prompt_tokens - tokens) * len(block) / characters_left
                self._tokens[prefix] = tokens
            characters_left -= len(block)
        return max(0, min(round(shared), prompt_tokens - 1))
