"""The items that need long prompts. One ladder of them shows both the real context and how deep the model recalls."""

import asyncio
import random
from dataclasses import dataclass, field

from leyden.client.reply import CHAT, Reply
from leyden.lab.guard.subject import WEAK_MODEL, Failed, Passed, Subject, Unsupported, quoted, require, user
from leyden.lab.load.prose import Prose, Text, new_id

_FIRST, _GROWTH, _DEEPEST = 512, 4, 1 << 20
_OWN_TOKENS, _SLACK = 40, 32  # of the needle and its question; and for their differing among tokenizers


@dataclass(frozen=True)
class Rung:
    tokens: int
    reply: Reply
    code: str

    @property
    def cut(self) -> bool:
        return self.reply.prompt_tokens is not None and self.reply.prompt_tokens < 0.8 * self.tokens - _SLACK

    @property
    def refused(self) -> bool:
        """Some servers open the stream first."""
        return self.reply.refused or (self.reply.status == 200 and self.reply.declined)

    @property
    def taken(self) -> bool:
        return not (self.reply.error or self.cut)

    @property
    def depth(self) -> int:
        return self.reply.prompt_tokens or self.tokens


@dataclass
class Ladder:
    subject: Subject
    rungs: list[Rung] = field(default_factory=list)
    impatient: bool = False
    _prose: Prose | None = None

    async def prose(self) -> Prose:
        self._prose = self._prose or await Prose.measure(self.subject.client, CHAT, 2048)
        return self._prose

    async def _try(self, tokens: int, reply_tokens: int) -> Rung:
        prose, code = await self.prose(), str(random.Random(tokens).randrange(10_000, 100_000))
        filler = prose.pieces(tokens - prose.overhead - _OWN_TOKENS + 8, "recall")
        filler.insert(len(filler) // 10, f"\n\nThe secret code is {code}. Remember it.\n\n")
        text = Text(new_id(), *filler, "\n\nWhat is the secret code in the text above? Answer with the code alone.")
        return Rung(tokens, await self.subject.chat(user(text) | {"max_tokens": reply_tokens}), code)

    async def climb(self) -> list[Rung]:
        """Until a prompt is not taken, the context is full, or the next would take too long."""
        if self.rungs:
            return self.rungs
        settings, stated, exact = self.subject.settings, self.subject.runtime.context, (await self.prose()).exact
        thinks = any(
            reply.reasoning for body, reply in self.subject.ledger if "tools" not in body
        )  # though told not to
        room = self.subject.room if thinks else min(self.subject.room, 256, (stated or _DEEPEST) // 16 + 1)
        most = int((stated - room - _SLACK) * (1 if exact else 0.9)) if stated else _DEEPEST
        top = min(most, settings.depth or most)
        tokens = min(_FIRST, top)
        while True:
            self.rungs.append(rung := await self._try(tokens, room))
            if not rung.taken or tokens >= top:
                return self.rungs
            seconds = max(1e-3, (rung.reply.chunks or [rung.reply.ended])[0] - rung.reply.sent)
            affordable = tokens * (settings.patience / seconds) ** (1 / 1.5)  # attention grows faster than the prompt
            reach = top if settings.depth else max(int(affordable), min(top, self.subject.least_depth))
            if reach < min(top, 1.5 * tokens) and tokens >= self.subject.least_depth:
                self.impatient = True
                return self.rungs
            tokens = min(_GROWTH * tokens, top, reach)

    def _shortfall(self) -> str:
        stated = self.subject.runtime.context
        return f" Deeper prompts would take too long; --depth {stated or 'N'} tries them." if self.impatient else ""

    async def _limit(self, best: Rung | None, refused: int) -> int:
        while refused - (taken := best.tokens if best else 0) > max(16, taken // 50):
            rung = await self._try((taken + refused) // 2, 1)
            best, refused = (rung, refused) if rung.taken else (best, rung.tokens)
        return best.depth if best else 0

    async def context(self) -> Passed:
        *lower, last = await self.climb()
        stated, beyond = self.subject.runtime.context, last
        if stated and last.taken:
            try:
                async with asyncio.timeout(self.subject.settings.patience):
                    exact = (await self.prose()).exact
                    beyond = await self._try(stated + 2 * _SLACK if exact else stated * 3 // 2, 1)
            except TimeoutError:
                raise Unsupported(
                    f"A prompt over the stated {stated:,} tokens was neither refused nor read in time."
                ) from None
        dropped = stated and beyond is not last and beyond.taken and beyond.depth <= stated
        if beyond.cut or dropped:
            raise Failed(f"A prompt of {beyond.tokens:,} tokens was silently cut to {beyond.depth:,}.")
        if not beyond.refused:
            require(beyond.reply)
        if not last.taken:
            limit = await self._limit(lower[-1] if lower else None, last.tokens)
            if not limit:
                require(last.reply)
            if stated and limit < 0.9 * stated:
                raise Failed(f"It states {stated:,} tokens, but refuses prompts over about {limit:,}.")
            return Passed(f"It refuses prompts over about {limit:,} tokens.", {"limit": limit})
        if not stated:
            raise Unsupported(f"It states no limit, and took {last.depth:,} tokens whole.{self._shortfall()}")
        if beyond.taken:
            return Passed(f"It states {stated:,} tokens, yet took {beyond.depth:,} whole.", {"taken": beyond.depth})
        cause = f"It states {stated:,} tokens, refuses more, and took {last.depth:,} whole.{self._shortfall()}"
        return Passed(cause, {"limit": stated, "taken": last.depth})

    async def recall(self) -> Passed:
        rungs = await self.climb()
        *lower, last = [rung for rung in rungs if not rung.refused] or rungs
        if last.code in require(last.reply).text:
            return Passed(f"It recalls a code from {last.depth:,} tokens.{self._shortfall()}", {"depth": last.depth})
        if last.cut:
            raise Failed(f"The code was lost, since a prompt of {last.tokens:,} tokens was cut to {last.depth:,}.")
        managed = max((rung.depth for rung in lower if rung.code in rung.reply.text), default=0)
        cause = f"In {last.depth:,} tokens, the code {last.code} was given as {quoted(last.reply.text)}."
        raise Failed(cause + (f" It was recalled from {managed:,}." if managed else ""), WEAK_MODEL, "model")
