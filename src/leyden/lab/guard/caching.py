"""The items that ask the same thing twice: whether a cache hits, and whether it or a batch changes the reply."""

import asyncio
import math
from dataclasses import dataclass
from itertools import zip_longest

from leyden.client.reply import CHAT, Json, Reply
from leyden.lab.guard.depths import DepthTests
from leyden.lab.guard.outcomes import Failed, Passed, Unsupported, quoted, require
from leyden.lab.guard.server import ServerUnderTest
from leyden.lab.load.prose import ask, new_id

_LONGEST = 4608  # over two of the largest blocks that vLLM has been seen to give a hybrid model
_REPLY_TOKENS = 32
_NEIGHBOURS = 4
_SAME_HINT = "Most runtimes order their sums by batch and chunk. It matters where runs must repeat."


def _much_sooner(reply: Reply, cold: Reply) -> bool:
    """The sign of a hit, where a server gives no cached count."""
    return reply.first_token_seconds <= cold.first_token_seconds / 2


def _overlap(first: Reply, second: Reply) -> bool:
    if not (first.chunks and second.chunks):
        return False
    return first.chunks[0] < second.chunks[-1] and second.chunks[0] < first.chunks[-1]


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
class RepeatTests:
    server: ServerUnderTest
    depths: DepthTests
    _gives_logprobs: bool = True
    _asked_twice: tuple[list[str], Reply, Reply] | None = None

    async def _greedy(self, prompt: Json, tokens: int = _REPLY_TOKENS) -> Reply:
        body = prompt | {"max_tokens": min(tokens, self.server.longest_reply)}
        reply = await self.server.chat(body | {"logprobs": True} if self._gives_logprobs else body)
        if reply.refused and self._gives_logprobs:
            self._gives_logprobs = False
            return await self._greedy(prompt, tokens)
        return require(reply)

    async def _cold_and_warm(self) -> tuple[list[str], Reply, Reply]:
        """The pieces of a long prompt, its first reply, and its second."""
        if not self._asked_twice:
            deepest = max((probe.tokens for probe in await self.depths.probes() if probe.taken), default=0)
            tokens = min(_LONGEST, deepest // 2 if self.depths.out_of_patience else deepest * 3 // 4)
            prose = await self.depths.prose()
            pieces = [new_id(), *prose.pieces(max(64, tokens - prose.overhead), "cache")]
            cold = await self._greedy(ask(CHAT, *pieces))
            warm = await self._greedy(ask(CHAT, *pieces))
            self._asked_twice = pieces, cold, warm
        return self._asked_twice

    async def _granularity(self, pieces: list[str], hits: list[int]) -> tuple[int | None, str]:
        """The size of the cache's blocks, if it has any, from prompts that stop sharing at several places."""
        passages = [piece for piece in pieces if piece.count(" ") != 1]  # without the padding
        branches = []
        for share in (0.97, 0.8, 0.63):
            branches.append(await self._greedy(ask(CHAT, *passages[: int(share * len(passages))]), 1))
        block = math.gcd(*hits, *(branch.cached_tokens or 0 for branch in branches))
        lost = max((branch.prompt_tokens or 0) - (branch.cached_tokens or 0) for branch in branches)
        unshared = (await self.depths.prose()).overhead  # at most: the question and the template
        if lost > unshared + (block if block > 1 else 0):
            return None, f"only at saved states: a prompt that branches lost up to {lost:,} tokens"
        return block, f"in blocks of {block:,} tokens" if block > 1 else "at any token"

    async def cache(self) -> Passed:
        pieces, cold, warm = await self._cold_and_warm()
        messages = [
            *ask(CHAT, *pieces)["messages"],
            {"role": "assistant", "content": warm.text or "Yes."},
            {"role": "user", "content": "Go on."},
        ]
        second_turn = await self._greedy({"messages": messages}, 1)
        hit = second_turn.cached_tokens
        if warm.cached_tokens is None and hit is None:
            times = (
                f"took {1000 * second_turn.first_token_seconds:.0f} ms to its first token, "
                f"and the first {1000 * cold.first_token_seconds:.0f}"
            )
            if _much_sooner(second_turn, cold) and _much_sooner(warm, cold):
                return Passed(f"It gives no cached count, but a second turn {times}.")
            raise Unsupported(f"It gives no cached count, and a second turn {times}.")
        size = cold.prompt_tokens or 0
        if not hit or hit < size / 4:
            cause = f"A second turn found {hit or 0:,} of {size:,} tokens cached"
            if (warm.cached_tokens or 0) >= size / 4:
                raise Failed(f"{cause}, though an exact repeat found {warm.cached_tokens:,}.")
            raise Unsupported(f"{cause}.")
        block, where = await self._granularity(pieces, [hit, warm.cached_tokens or 0])
        cause = f"A second turn found {hit:,} of {second_turn.prompt_tokens:,} tokens cached. It resumes {where}."
        return Passed(cause, {"cached": hit, "of": second_turn.prompt_tokens, "granularity": block})

    async def same_when_cached(self) -> Passed:
        _, cold, warm = await self._cold_and_warm()
        compared = _require_same(cold, warm, "Asked again")
        was_cached = _much_sooner(warm, cold) if warm.cached_tokens is None else warm.cached_tokens > 0
        if not was_cached:
            raise Unsupported(f"Asked again, it gave the same {compared}, but no cache took part.")
        return Passed(f"Cold and cached, it gave the same {compared}.")

    async def same_under_load(self) -> Passed:
        prose = await self.depths.prose()
        prompt = prose.cold(CHAT, 64, "load")
        await self._greedy(prompt)  # so that both of the replies that count find it cached
        alone = await self._greedy(prompt)
        crowd = [prose.cold(CHAT, 48 + 13 * n, n) | {"ignore_eos": True} for n in range(_NEIGHBOURS)]
        crowd.insert(_NEIGHBOURS // 2, prompt)
        neighbours = await asyncio.gather(*map(self._greedy, crowd))
        crowded = neighbours.pop(_NEIGHBOURS // 2)
        compared = _require_same(alone, crowded, f"Beside {_NEIGHBOURS} other requests")
        batched = any(_overlap(crowded, neighbour) for neighbour in neighbours)
        cause = f"Alone and beside {_NEIGHBOURS} others, it gave the same {compared}."
        if not batched:
            cause += " No other was answered at the same time."
        return Passed(cause, {"batched": batched})
