"""The items that need long prompts. One series of them shows both the real context and how deep the model recalls."""

import asyncio
import random
from dataclasses import dataclass, field

from leyden.client.reply import CHAT, Reply
from leyden.lab.guard.outcomes import WEAK_MODEL, Failed, Passed, Unsupported, quoted, require
from leyden.lab.guard.server import ServerUnderTest, user
from leyden.lab.load.prose import Prose, Text, new_id

_FIRST_TOKENS = 512
_GROWTH = 4
_DEEPEST = 1 << 20
_NEEDLE_TOKENS = 32  # what the code and its question add to a prompt
_SLACK = 32  # for their differing among tokenizers


@dataclass(frozen=True)
class Probe:
    """A prompt of about `tokens` tokens that hides `code`, and its reply."""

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
class DepthTests:
    server: ServerUnderTest
    out_of_patience: bool = False
    _probes: list[Probe] = field(default_factory=list)
    _prose: Prose | None = None

    async def prose(self) -> Prose:
        if not self._prose:
            self._prose = await Prose.measure(self.server.client, CHAT, 2048)
        return self._prose

    async def _probe(self, tokens: int, reply_tokens: int) -> Probe:
        prose = await self.prose()
        code = str(random.Random(tokens).randrange(10_000, 100_000))
        filler = prose.pieces(tokens - prose.overhead - _NEEDLE_TOKENS, "recall")
        filler.insert(len(filler) // 10, f"\n\nThe secret code is {code}. Remember it.\n\n")
        text = Text(new_id(), *filler, "\n\nWhat is the secret code in the text above? Answer with the code alone.")
        return Probe(tokens, await self.server.chat(user(text) | {"max_tokens": reply_tokens}), code)

    def _reply_tokens(self) -> int:
        server = self.server
        thinks_though_told_not_to = any(reply.reasoning for body, reply in server.counted if "tools" not in body)
        if thinks_though_told_not_to:
            return server.longest_reply
        return min(server.longest_reply, 256, (server.runtime.context or _DEEPEST) // 16 + 1)

    async def _deepest(self, reply_tokens: int) -> int:
        margin = 1 if (await self.prose()).exact else 0.9
        stated = self.server.runtime.context
        fitting = int((stated - reply_tokens - _SLACK) * margin) if stated else _DEEPEST
        return min(fitting, self.server.settings.depth or fitting)

    async def probes(self) -> list[Probe]:
        """Ever deeper, until a prompt is not taken, the context is full, or the next would take too long."""
        if self._probes:
            return self._probes
        settings, least_depth = self.server.settings, self.server.least_depth
        reply_tokens = self._reply_tokens()
        deepest = await self._deepest(reply_tokens)
        tokens = min(_FIRST_TOKENS, deepest)
        while True:
            probe = await self._probe(tokens, reply_tokens)
            self._probes.append(probe)
            if not probe.taken or tokens >= deepest:
                return self._probes
            seconds = max(1e-3, probe.reply.first_token_seconds)
            affordable = tokens * (settings.patience / seconds) ** (1 / 1.5)  # attention grows faster than the prompt
            reach = deepest if settings.depth else max(int(affordable), min(deepest, least_depth))
            if reach < min(deepest, 1.5 * tokens) and tokens >= least_depth:
                self.out_of_patience = True
                return self._probes
            tokens = min(_GROWTH * tokens, deepest, reach)

    def _patience_remark(self) -> str:
        if not self.out_of_patience:
            return ""
        return f" Deeper prompts would take too long; --depth {self.server.runtime.context or 'N'} tries them."

    async def _find_limit(self, best: Probe | None, refused: int) -> int:
        """By bisection between the deepest prompt that was taken and a length that was not, to within 2%."""
        taken = best.tokens if best else 0
        while refused - taken > max(16, taken // 50):
            probe = await self._probe((taken + refused) // 2, 1)
            if probe.taken:
                best = probe
                taken = probe.tokens
            else:
                refused = probe.tokens
        return best.depth if best else 0

    async def _probe_beyond(self, stated: int) -> Probe:
        try:
            async with asyncio.timeout(self.server.settings.patience):
                exact = (await self.prose()).exact
                return await self._probe(stated + 2 * _SLACK if exact else stated * 3 // 2, 1)
        except TimeoutError:
            cause = f"A prompt over the stated {stated:,} tokens was neither refused nor read in time."
            raise Unsupported(cause) from None

    async def context(self) -> Passed:
        *shallower, last = await self.probes()
        stated = self.server.runtime.context
        longest, shortened = last, last.cut
        if stated and last.taken:
            longest = await self._probe_beyond(stated)
            shortened = longest.cut or (longest.taken and longest.depth <= stated)
        if shortened:
            raise Failed(f"A prompt of {longest.tokens:,} tokens was silently cut to {longest.depth:,}.")
        if not longest.refused:
            require(longest.reply)
        if not last.taken:
            limit = await self._find_limit(shallower[-1] if shallower else None, last.tokens)
            if not limit:
                require(last.reply)
            if stated and limit < 0.9 * stated:
                raise Failed(f"It states {stated:,} tokens, but refuses prompts over about {limit:,}.")
            return Passed(f"It refuses prompts over about {limit:,} tokens.", {"limit": limit})
        if not stated:
            raise Unsupported(f"It states no limit, and took {last.depth:,} tokens whole.{self._patience_remark()}")
        if longest.taken:
            return Passed(f"It states {stated:,} tokens, yet took {longest.depth:,} whole.", {"taken": longest.depth})
        cause = f"It states {stated:,} tokens, refuses more, and took {last.depth:,} whole.{self._patience_remark()}"
        return Passed(cause, {"limit": stated, "taken": last.depth})

    async def recall(self) -> Passed:
        probes = await self.probes()
        *shallower, last = [probe for probe in probes if not probe.refused] or probes
        if last.code in require(last.reply).text:
            cause = f"It recalls a code from {last.depth:,} tokens.{self._patience_remark()}"
            return Passed(cause, {"depth": last.depth})
        if last.cut:
            raise Failed(f"The code was lost, since a prompt of {last.tokens:,} tokens was cut to {last.depth:,}.")
        cause = f"In {last.depth:,} tokens, the code {last.code} was given as {quoted(last.reply.text)}."
        if recalled := [probe.depth for probe in shallower if probe.code in probe.reply.text]:
            cause += f" It was recalled from {max(recalled):,}."
        raise Failed(cause, WEAK_MODEL, "model")
