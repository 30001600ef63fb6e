"""The items that ask the same thing twice: whether a cache hits, and whether it or a batch changes the reply."""

import asyncio
import math
from dataclasses import dataclass
from itertools import zip_longest

from leyden.client.reply import CHAT, Json, Reply
from leyden.lab.guard.depths import Ladder
from leyden.lab.guard.subject import Failed, Passed, Subject, Unsupported, quoted, require
from leyden.lab.load.prose import ask, new_id

_LONGEST = 4608  # over two of the largest blocks that vLLM has been seen to give a hybrid model
_REPLY_TOKENS, _NEIGHBOURS = 32, 4
_SAME_HINT = "Most runtimes order their sums by batch and chunk. It matters where runs must repeat."


def _wait(reply: Reply) -> float:
    return (reply.chunks or [reply.ended])[0] - reply.sent


def _require_same(first: Reply, second: Reply, when: str) -> str:
    """Says what was compared."""
    before, after = first.reasoning + first.text, second.reasoning + second.text
    if before != after:
        place = next(n for n, (a, b) in enumerate(zip_longest(before, after)) if a != b)
        raise Failed(f"{when}, the reply went on {quoted(after[place:])}, not {quoted(before[place:])}.", _SAME_HINT)
    if first.logprobs != second.logprobs:
        most = max((abs(a - b) for a, b in zip(first.logprobs, second.logprobs, strict=False)), default=0)
        raise Failed(f"{when}, the text was the same, but logprobs moved by up to {most:.2g}.", _SAME_HINT)
    return "text and logprobs" if first.logprobs else "text (it gives no logprobs)"


@dataclass
class Repeats:
    subject: Subject
    ladder: Ladder
    _logprobs: bool = True
    _pair: tuple[list[str], Reply, Reply] | None = None

    async def _greedy(self, prompt: Json, tokens: int = _REPLY_TOKENS) -> Reply:
        body = prompt | {"max_tokens": min(tokens, self.subject.room)}
        reply = await self.subject.chat(body | {"logprobs": True} if self._logprobs else body)
        if reply.refused and self._logprobs:
            self._logprobs = False
            return await self._greedy(prompt, tokens)
        return require(reply)

    async def _cold_and_warm(self) -> tuple[list[str], Reply, Reply]:
        if not self._pair:
            reach = max((rung.tokens for rung in await self.ladder.climb() if rung.taken), default=0)
            tokens = min(_LONGEST, reach // 2 if self.ladder.impatient else reach * 3 // 4)
            prose = await self.ladder.prose()
            pieces = [new_id(), *prose.pieces(max(64, tokens - prose.overhead), "cache")]
            self._pair = pieces, await self._greedy(ask(CHAT, *pieces)), await self._greedy(ask(CHAT, *pieces))
        return self._pair

    async def _branches(self, pieces: list[str]) -> list[tuple[int, int]]:
        """For prompts that stop sharing at several places: about how much they share, and how much was cached."""
        found, whole = [], [piece for piece in pieces if piece.count(" ") != 1]  # without the padding
        for share in (0.97, 0.8, 0.63):
            reply = await self._greedy(ask(CHAT, *whole[: int(share * len(whole))]), 1)
            found.append((reply.prompt_tokens or 0, reply.cached_tokens or 0))
        return found

    async def cache(self) -> Passed:
        pieces, cold, warm = await self._cold_and_warm()
        said = [{"role": "assistant", "content": warm.text or "Yes."}, {"role": "user", "content": "Go on."}]
        later = await self._greedy({"messages": [*ask(CHAT, *pieces)["messages"], *said]}, 1)
        size = cold.prompt_tokens or 0
        if warm.cached_tokens is None and later.cached_tokens is None:
            times = f"took {1000 * _wait(later):.0f} ms to its first token, and the first {1000 * _wait(cold):.0f}"
            if max(_wait(later), _wait(warm)) > _wait(cold) / 2:
                raise Unsupported(f"It gives no cached count, and a second turn {times}.")
            return Passed(f"It gives no cached count, but a second turn {times}.")
        if not later.cached_tokens or later.cached_tokens < size / 4:
            cause = f"A second turn found {later.cached_tokens or 0:,} of {size:,} tokens cached"
            if (warm.cached_tokens or 0) >= size / 4:
                raise Failed(f"{cause}, though an exact repeat found {warm.cached_tokens:,}.")
            raise Unsupported(f"{cause}.")
        branches, own = await self._branches(pieces), (await self.ladder.prose()).overhead
        block = math.gcd(later.cached_tokens, warm.cached_tokens or 0, *(cached for _, cached in branches))
        lost = max(shared - cached for shared, cached in branches)
        if lost > block + own or (block == 1 and lost > own):
            grain, block = f"only at saved states: a prompt that branches lost up to {lost:,} tokens", 0
        else:
            grain = f"in blocks of {block:,} tokens" if block > 1 else "at any token"
        cause = (
            f"A second turn found {later.cached_tokens:,} of {later.prompt_tokens:,} tokens cached. It resumes {grain}."
        )
        return Passed(cause, {"cached": later.cached_tokens, "of": later.prompt_tokens, "granularity": block or None})

    async def cached(self) -> Passed:
        _, cold, warm = await self._cold_and_warm()
        compared = _require_same(cold, warm, "Asked again")
        if warm.cached_tokens == 0 or (warm.cached_tokens is None and _wait(warm) > _wait(cold) / 2):
            raise Unsupported(f"Asked again, it gave the same {compared}, but no cache took part.")
        return Passed(f"Cold and cached, it gave the same {compared}.")

    async def loaded(self) -> Passed:
        prose = await self.ladder.prose()
        prompt = prose.cold(CHAT, 64, "load")
        await self._greedy(prompt)  # so that both of the replies that count find it cached
        alone = await self._greedy(prompt)
        crowd = [prose.cold(CHAT, 48 + 13 * n, n) | {"ignore_eos": True} for n in range(_NEIGHBOURS)]
        crowd.insert(_NEIGHBOURS // 2, prompt)
        replies = await asyncio.gather(*map(self._greedy, crowd))
        among = replies.pop(_NEIGHBOURS // 2)
        compared = _require_same(alone, among, f"Beside {_NEIGHBOURS} other requests")
        spans = [(reply.chunks[0], reply.chunks[-1]) for reply in (among, *replies) if reply.chunks]
        together = any(start < spans[0][1] and spans[0][0] < end for start, end in spans[1:])
        remark = "" if together else " No other was answered at the same time."
        return Passed(
            f"Alone and beside {_NEIGHBOURS} others, it gave the same {compared}.{remark}", {"batched": together}
        )
