"""The server that is being guarded, and the ways in which an item can end."""

from dataclasses import dataclass, field
from typing import Literal

from pydantic import Field

from leyden.client.http import Client
from leyden.client.reply import Json, Reply
from leyden.client.runtime import Runtime
from leyden.lab.settings import OneOrMore, Seconds, Settings, Tokens

_SHORT_REPLY = 128
ItemName = Literal["answer", "json", "tools", "usage", "context", "recall", "cache", "repeat-cached", "repeat-loaded"]


class GuardSettings(Settings):
    only: OneOrMore[ItemName] | None = None
    depth: int | None = Field(default=None, ge=128, le=1 << 22)  # by default the whole context, as far as patience goes
    patience: Seconds = 60  # for one long prompt
    max_tokens: Tokens = 2048


@dataclass(frozen=True)
class Passed:
    cause: str
    facts: dict[str, int | bool | None] = field(default_factory=dict)


class Unsupported(Exception):
    pass


class Failed(Exception):
    def __init__(self, cause: str, hint: str | None = None, blames: Literal["model", "server"] = "server") -> None:
        super().__init__(cause)
        self.hint, self.blames = hint, blames


WEAK_MODEL = "A small model may fail this. With a capable one, suspect the weights, the template or the back end."


def quoted(text: str) -> str:
    return repr(text.strip()[:80] + "…" * (len(text.strip()) > 80))


def require(reply: Reply, feature: str | None = None) -> Reply:
    """A refusal means that the feature is not supported. Any other error is a failure."""
    if reply.refused and feature:
        raise Unsupported(f"The server refuses {feature}: {reply.error}")
    if reply.error:
        raise Failed(f"The request failed: {reply.error}", "See the server's log.")
    return reply


def require_end(reply: Reply) -> Reply:
    """The model has ended its turn, and its thinking is apart from its answer."""
    if "<think>" in reply.text or "</think>" in reply.text:
        raise Failed(f"Thinking is in the answer: {quoted(reply.text)}.", "Turn on the server's reasoning parser.")
    if reply.finish == "length":
        what = "while still thinking" if reply.reasoning and not reply.text else f"with {quoted(reply.text)}"
        hint = f"Try more --max-tokens. {WEAK_MODEL}" if reply.reasoning else WEAK_MODEL
        raise Failed(f"The reply ran into its limit of tokens {what}.", hint, "model")
    return reply


@dataclass
class Subject:
    client: Client
    runtime: Runtime
    settings: GuardSettings
    least_depth: int = 0
    ledger: list[tuple[Json, Reply]] = field(default_factory=list)  # for the item that checks usage

    @property
    def room(self) -> int:
        """The longest reply."""
        return max(1, min(self.settings.max_tokens, (self.runtime.context or 1 << 22) // 4))

    async def chat(self, body: Json, thinking: bool = False, accounted: bool = False) -> Reply:
        dialect = self.runtime.dialect
        settings = {"temperature": 0, "top_p": 1, "seed": 0} | dialect.neutral
        body = settings | ({} if thinking else dialect.no_thinking) | body
        exposed = {"return_token_ids": True} if accounted and self.runtime.name in ("leyden", "vllm") else {}
        reply = await self.client.generate({"max_tokens": min(self.room, _SHORT_REPLY)} | body | exposed)
        if reply.finish == "length" and reply.reasoning and "max_tokens" not in body and self.room > _SHORT_REPLY:
            reply = await self.client.generate({"max_tokens": self.room} | body | exposed)  # only thinking needs more
        if accounted and not reply.error:
            self.ledger.append((body, reply))
        return reply


def user(text: object) -> Json:
    return {"messages": [{"role": "user", "content": text}]}
