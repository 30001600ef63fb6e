"""The best cache hit that a sequence of prompts allows, estimated from the text that they share."""

import json

from leyden.client.reply import Json

_BLOCK = 128  # characters
_PROMPT_FIELDS = ("tools", "instructions", "system", "messages", "input", "prompt")  # in the order that they render


class Reuse:
    def __init__(self) -> None:
        self._tokens: dict[int, float] = {}  # by the hash of a prefix that ends a block or a message

    def add(self, body: Json, prompt_tokens: int | None) -> int | None:
        """How many of this prompt's tokens the earlier ones share."""
        if prompt_tokens is None:
            return None
        blocks = []
        for name in _PROMPT_FIELDS:
            value = body.get(name) or []
            for part in value if isinstance(value, list) and name != "prompt" else [value]:
                text = json.dumps(part, default=str, ensure_ascii=False)
                blocks += [text[start : start + _BLOCK] for start in range(0, len(text), _BLOCK)]
        prefix, shared, left, tokens = 0, 0.0, sum(map(len, blocks)), 0.0
        for block in blocks:
            prefix = hash((prefix, block))
            if prefix in self._tokens:
                shared = tokens = self._tokens[prefix]
            else:  # the tokens that no earlier prompt accounts for are spread over the new text
                tokens = self._tokens[prefix] = tokens + (prompt_tokens - tokens) * len(block) / left
            left -= len(block)
        return max(0, min(round(shared), prompt_tokens - 1))
