"""The server that is being guarded, and the settings of the guard."""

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


@dataclass
class ServerUnderTest:
    client: Client
    runtime: Runtime
    settings: GuardSettings
    least_depth: int = 0  # recall is tested this deep, however long it takes
    counted: list[tuple[Json, Reply]] = field(default_factory=list)  # whose usage is checked afterwards

    @property
    def longest_reply(self) -> int:
        context = self.runtime.context or 1 << 22
        return max(1, min(self.settings.max_tokens, context // 4))

    async def chat(self, body: Json, thinking: bool = False, counted: bool = False) -> Reply:
        """Greedy. A short reply is tried first, since only thinking needs a long one."""
        dialect = self.runtime.dialect
        settings = {"temperature": 0, "top_p": 1, "seed": 0} | dialect.neutral
        if not thinking:
            settings |= dialect.no_thinking
        body = settings | body
        token_ids = {"return_token_ids": True} if counted and self.runtime.name in ("leyden", "vllm") else {}
        reply = await self.client.generate({"max_tokens": min(self.longest_reply, _SHORT_REPLY)} | body | token_ids)
        cut_while_thinking = reply.finish == "length" and reply.reasoning
        if cut_while_thinking and "max_tokens" not in body and self.longest_reply > _SHORT_REPLY:
            reply = await self.client.generate({"max_tokens": self.longest_reply} | body | token_ids)
        if counted and not reply.error:
            self.counted.append((body, reply))
        return reply


def user(text: object) -> Json:
    return {"messages": [{"role": "user", "content": text}]}
