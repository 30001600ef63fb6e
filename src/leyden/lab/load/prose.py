"""Prompts of a given length in tokens, made without the model's tokenizer.

The text is real, since random tokens distort drafts and the choice of experts: it is the language reference that comes
with Python. The server counts each passage once, and a prompt is whole passages and a few words of one token each.
"""

import asyncio
import random
import secrets
from dataclasses import dataclass
from functools import cache
from pydoc_data.topics import topics

from leyden.client.http import Client
from leyden.client.reply import CHAT, Json
from leyden.client.runtime import count_text

_PASSAGE_WORDS = 40
_ID_DIGITS = 10
_USUAL_TOKENS_A_CHARACTER = 0.25
_COUNTED_AT_ONCE = 8
_SHORT_WORDS = (
    "the of and to in is that for it with as was on be by at this from or an are not but have they one all were "
    "when there can each which their if will other about out many then them these so some would make like into time"
)
_PADDING = [f" {word}" for word in _SHORT_WORDS.split()]
QUESTION = "\n\nExplain this text at length."


class Text:
    """A string kept as shared pieces until it is sent, so that a trace of 200 million tokens fits in memory."""

    def __init__(self, *pieces: "str | FreshId") -> None:
        self.pieces = pieces

    def __str__(self) -> str:
        return "".join(map(str, self.pieces))


def new_id() -> str:
    """Digits, since every tokenizer gives any run of them the same number of tokens."""
    return f"{secrets.randbelow(10**_ID_DIGITS):0{_ID_DIGITS}}"


class FreshId:
    """Another each time that it is sent, for a prompt that is used again and must still be cold."""

    def __str__(self) -> str:
        return new_id()


@cache
def passages() -> list[str]:
    reference = " ".join(dict.fromkeys(topics.values()))  # some topics share one text
    words = [word for word in reference.split() if any(map(str.isalnum, word))]
    starts = range(0, len(words) - _PASSAGE_WORDS, _PASSAGE_WORDS)
    return [" " + " ".join(words[start : start + _PASSAGE_WORDS]) for start in starts]


def ask(route: str, *pieces: str | FreshId) -> Json:
    """The body that puts one text to the model."""
    if route == CHAT:
        return {"messages": [{"role": "user", "content": Text(*pieces, QUESTION)}]}
    return {"prompt": Text(*pieces)}


@dataclass(frozen=True)
class Prose:
    sizes: list[int]  # of the first passages
    overhead: int  # what `ask` and the template add, and an id
    exact: bool

    @classmethod
    async def measure(cls, client: Client, route: str, longest: int) -> "Prose":
        """Has the server count enough passages for a prompt of `longest` tokens."""

        async def prompt_tokens(*pieces: str) -> int | None:
            reply = await client.generate(ask(route, new_id(), *pieces) | {"max_tokens": 1}, route)
            return reply.prompt_tokens

        wanted = passages()[: 16 + longest // 16]
        overhead = await prompt_tokens()
        if first_size := await count_text(client, wanted[0]):
            sizes: list[int] = []
            for start in range(0, len(wanted), _COUNTED_AT_ONCE):
                batch = wanted[start : start + _COUNTED_AT_ONCE]
                counted = await asyncio.gather(*(count_text(client, text) for text in batch))
                sizes += [size or first_size for size in counted]
            return cls(sizes, overhead or 0, exact=overhead is not None)
        # No route counts, so the usage of one prompt gives tokens a character.
        sample = wanted[:: len(wanted) // 6][:6]
        sample_tokens = (await prompt_tokens(*sample) or 0) - (overhead or 0)
        rate = _USUAL_TOKENS_A_CHARACTER
        if overhead and sample_tokens > 0:
            rate = sample_tokens / sum(map(len, sample))
        return cls([max(1, round(rate * len(text))) for text in wanted], overhead or 0, exact=False)

    def pieces(self, tokens: int, seed: object) -> list[str]:
        """Passages in order from a random one, and padding up to `tokens`."""
        rng = random.Random(str(seed))
        chosen = []
        place = rng.randrange(len(self.sizes))
        while self.sizes[place] <= tokens:
            chosen.append(passages()[place])
            tokens -= self.sizes[place]
            place = (place + 1) % len(self.sizes)
        return chosen + rng.choices(_PADDING, k=max(0, tokens))

    def distinct(self, tokens: int, seed: object) -> list[str]:
        """It starts with a few random words, since two seeds may well start at one passage."""
        opening = random.Random(f"opening {seed}").choices(_PADDING, k=min(tokens, 6))
        return opening + self.pieces(tokens - len(opening), seed)

    def cold(self, route: str, tokens: int, seed: object, each_time: bool = False) -> Json:
        """A prompt of this many tokens, template included, that starts as no other has."""
        return ask(route, FreshId() if each_time else new_id(), *self.pieces(tokens - self.overhead, seed))

    @property
    def notes(self) -> list[str]:
        return [] if self.exact else ["Prompt lengths are approximate, since the server has no route that counts."]
