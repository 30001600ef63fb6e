"""What the routes share: the served model, and running prompts through it."""

import asyncio
import itertools
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from leyden.chat.prompts import Prompt, Prompter
from leyden.chat.reply import Delta, Reply
from leyden.engine.process import EngineProcess
from leyden.engine.types import Sampling
from leyden.errors import RequestError
from leyden.server.responses import Json


class Service:
    def __init__(self, name: str, prompter: Prompter, engine: EngineProcess) -> None:
        self.name, self.prompter, self.engine = name, prompter, engine
        self.started = int(time.time())
        self.request_ids = itertools.count()

    def check_model(self, name: str | None) -> None:
        if name and name != self.name:
            message = f"The model {name[:200]!r} is not served here; this server has {self.name!r}."
            raise RequestError(message, "model", "model_not_found")

    def envelope(self, prefix: str, kind: str) -> Json:
        return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": self.name}

    def token_bytes(self, token: int) -> bytes:
        return self.prompter.tokenizer.token_bytes(token)

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")


class Generation:
    """The replies to one HTTP request's prompts, which run side by side."""

    def __init__(self, service: Service, prompts: Sequence[Prompt], sampling: Sampling, stops: Sequence[str]) -> None:
        for prompt in prompts:
            service.engine.info.check(prompt.ids)
        self._service, self.prompts, self._sampling, self._stops = service, prompts, sampling, stops
        self._generated = 0

    async def deltas(self) -> AsyncGenerator[tuple[int, Delta], None]:
        """Each with the index of its prompt. Closing the generator stops the work."""
        queue: asyncio.Queue[tuple[int, Delta] | Exception] = asyncio.Queue()
        tasks = [asyncio.create_task(self._run(index, queue)) for index in range(len(self.prompts))]
        try:
            unfinished = len(tasks)
            while unfinished:
                item = await queue.get()
                if isinstance(item, Exception):
                    raise item
                self._generated += 1
                unfinished -= item[1].finish_reason is not None
                yield item
        finally:
            for task in tasks:
                task.cancel()

    async def collect(self) -> list[list[Delta]]:
        replies: list[list[Delta]] = [[] for _ in self.prompts]
        async with aclosing(self.deltas()) as deltas:
            async for index, delta in deltas:
                replies[index].append(delta)
        return replies

    def summary(self) -> Json:
        read = sum(len(prompt.ids) for prompt in self.prompts)
        usage = {"prompt_tokens": read, "completion_tokens": self._generated, "total_tokens": read + self._generated}
        return {"usage": usage}

    async def _run(self, index: int, queue: asyncio.Queue[tuple[int, Delta] | Exception]) -> None:
        service, prompt = self._service, self.prompts[index]
        try:
            reply = Reply(service.prompter.tokenizer, prompt, self._stops)
            request = prompt.request(next(service.request_ids), self._sampling)
            async with aclosing(service.engine.generate(request)) as tokens:
                while not reply.finished:
                    queue.put_nowait((index, reply.add(await anext(tokens))))
        except Exception as error:
            queue.put_nowait(error)
