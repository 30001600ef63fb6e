"""The engine in the caller's own process."""

import gc
import itertools
import logging
import operator
import threading
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeAlias

from leyden.chat.answers import Answer, Schema, Usage, structure_of
from leyden.chat.conversation import Conversation
from leyden.chat.parsing.reply import Delta, Ending, Reply
from leyden.chat.prompting.prompts import Prompt, Prompter
from leyden.chat.warnings import summarised
from leyden.engine.engine import Engine, Transcript
from leyden.engine.loading import find_drafter, find_model
from leyden.engine.types import EngineOptions, Failure, Sampling, Token
from leyden.errors import LeydenError, RequestError

__all__ = ["LLM", "Answer", "Delta", "Sampling", "Usage"]
Messages: TypeAlias = str | Sequence[Mapping[str, Any]]  # a text is one message from the user
OnProgress: TypeAlias = Callable[[int, int], object]  # is told how many of a prompt's tokens are read, and of how many
log = logging.getLogger(__name__)


@dataclass
class _Job:
    prompt: Prompt
    sampling: Sampling
    reply: Reply
    on_progress: OnProgress | None
    cached_tokens: int = 0


class LLM:
    """A model from a folder, a GGUF or a hub name. Replies that are open at the same time are batched.

    `chat` and `complete` give one Delta a token, and closing their generator stops the work.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        device: str = "auto",
        threads: int | None = None,
        max_model_len: int | None = None,
        cache_bytes: int | None = None,
        speculate: int | str = "auto",
        drafter: str | Path | None = None,
    ) -> None:
        options = EngineOptions(
            device=device, threads=threads, max_model_len=max_model_len, cache_bytes=cache_bytes, speculate=speculate
        )
        if drafter is not None and options.drafts != 0:
            options = replace(options, drafter=find_drafter(drafter, model))
        folder = find_model(model)
        self._parts: tuple[Engine, Prompter] | None = Engine(folder, options), Prompter(folder)
        self._info = self._engine.info
        self._ids = itertools.count()
        self._abandoned: deque[int] = deque()
        self._lock = threading.Lock()

    @property
    def kernels(self) -> str:
        return self._info.kernels

    @property
    def threads(self) -> int:
        return self._info.threads

    @property
    def device(self) -> str:
        """`CPU`, or the GPU's name."""
        return self._info.device

    @property
    def place(self) -> str:
        """In words: the device and the kernels, and why if `auto` came to the CPU."""
        return self._info.place

    def ask(
        self,
        messages: Messages,
        sampling: Sampling | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        chat_template_kwargs: Mapping[str, Any] | None = None,
        stop: str | Sequence[str] = (),
        schema: Schema | None = None,
        on_progress: OnProgress | None = None,
    ) -> Answer:
        """The assistant's whole reply."""
        job = self._job(self._chat_prompt(messages, tools, chat_template_kwargs, schema), sampling, stop, on_progress)
        deltas = list(self._generate(job))
        usage = Usage(
            prompt_tokens=len(job.prompt.ids),
            cached_tokens=job.cached_tokens,
            completion_tokens=len(deltas),
            reasoning_tokens=job.reply.reasoning_tokens,
        )
        return Answer(
            text=job.reply.text(),
            reasoning=job.reply.reasoning(),
            tool_calls=tuple(job.reply.calls()),
            finish_reason=str(job.reply.finish),
            usage=usage,
            schema=schema,
        )

    def chat(
        self,
        messages: Messages,
        sampling: Sampling | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        chat_template_kwargs: Mapping[str, Any] | None = None,
        stop: str | Sequence[str] = (),
        schema: Schema | None = None,
        on_progress: OnProgress | None = None,
    ) -> Generator[Delta, None, None]:
        """The assistant's reply as it is written. Messages and tools are in OpenAI's form."""
        prompt = self._chat_prompt(messages, tools, chat_template_kwargs, schema)
        return self._generate(self._job(prompt, sampling, stop, on_progress))

    def complete(
        self,
        prompt: str | Sequence[int],
        sampling: Sampling | None = None,
        *,
        stop: str | Sequence[str] = (),
        schema: Schema | None = None,
        on_progress: OnProgress | None = None,
    ) -> Generator[Delta, None, None]:
        """The continuation of a text or of token ids."""
        raw = prompt if isinstance(prompt, str) else [operator.index(token) for token in prompt]
        tokenized = self._prompter.raw(raw, answer=structure_of(schema))
        return self._generate(self._job(tokenized, sampling, stop, on_progress))

    def close(self) -> None:
        """Gives the model's memory and threads back. Replies that are still open end with an error."""
        with self._lock:
            self._parts = None
        gc.collect()  # the engine's parts refer to each other

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _engine(self) -> Engine:
        return self._open_parts()[0]

    @property
    def _prompter(self) -> Prompter:
        return self._open_parts()[1]

    def _open_parts(self) -> tuple[Engine, Prompter]:
        if parts := self._parts:
            return parts
        raise LeydenError("This LLM has been closed.")

    def _chat_prompt(
        self,
        messages: Messages,
        tools: Sequence[Mapping[str, Any]],
        settings: Mapping[str, Any] | None,
        schema: Schema | None,
    ) -> Prompt:
        conversation = Conversation.parse(
            messages=[{"role": "user", "content": messages}] if isinstance(messages, str) else messages,
            tools=tools,
            chat_template_kwargs=settings or {},
            answer=structure_of(schema),
        )
        return self._prompter.chat(conversation)

    def _job(
        self, prompt: Prompt, sampling: Sampling | None, stop: str | Sequence[str], on_progress: OnProgress | None
    ) -> _Job:
        """Refuses a bad request at once, and not when its first token is asked for."""
        sampling = sampling or Sampling()
        self._info.check(prompt.ids, sampling)
        stops = [stop] if isinstance(stop, str) else stop
        if not isinstance(stops, Sequence) or not all(isinstance(text, str) for text in stops):
            raise RequestError("stop must be a text or a list of texts.", "stop")
        for warning in summarised(prompt.warnings):
            log.warning("%s", warning)
        reply = Reply(self._prompter.tokenizer, prompt, Ending(stops, min_tokens=sampling.min_tokens))
        return _Job(prompt, sampling, reply, on_progress)

    def _generate(self, job: _Job) -> Generator[Delta, None, None]:
        reply = job.reply
        request = job.prompt.request(next(self._ids), job.sampling)
        try:
            with self._lock:
                transcript = self._engine.submit(request)
            while not reply.finish:
                token = self._token(transcript, len(reply.deltas), job.on_progress)
                if token.start:
                    job.cached_tokens = token.start.cached_tokens
                delta = reply.add(token)
                for value in reply.strict_values():
                    value.check()
                yield delta
        finally:
            self._abandoned.append(request.id)  # no lock here: the garbage collector may close a generator

    def _token(self, transcript: Transcript, index: int, on_progress: OnProgress | None) -> Token:
        """Not from what a step returns, which is lost if the reader of another reply is interrupted."""
        request = transcript.request
        while len(transcript.outputs) <= index:
            with self._lock:
                while self._abandoned:
                    self._engine.cancel(self._abandoned[0])
                    self._abandoned.popleft()
                if len(transcript.outputs) <= index:  # another thread's step may have given it meanwhile
                    self._engine.step()
                read = self._engine.tokens_read().get(request.id) if on_progress else None
            if on_progress and read is not None:
                on_progress(read, len(request.prompt))
        output = transcript.outputs[index]
        if isinstance(output, Failure):
            raise output.error()
        return output
