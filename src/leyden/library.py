"""The engine in the caller's own process."""

import itertools
import logging
import operator
import threading
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from leyden.chat.conversation import Conversation
from leyden.chat.parsing.reply import Delta, Reply
from leyden.chat.prompting.prompts import Prompt, Prompter
from leyden.chat.warnings import summarised
from leyden.engine.engine import Engine, Transcript
from leyden.engine.loading import find_drafter, find_model
from leyden.engine.types import EngineOptions, Failure, Output, Sampling

__all__ = ["LLM", "Delta", "Sampling"]
log = logging.getLogger(__name__)


class LLM:
    """A model from a folder, a GGUF or a hub name. Replies that are open at the same time are batched.

    Both methods give one Delta a token. Closing the generator stops the work.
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
        self._engine = Engine(folder, options)
        self._prompter = Prompter(folder)
        self._ids = itertools.count()
        self._abandoned: deque[int] = deque()
        self._lock = threading.Lock()

    @property
    def kernels(self) -> str:
        return self._engine.info.kernels

    @property
    def threads(self) -> int:
        return self._engine.info.threads

    @property
    def device(self) -> str:
        """`CPU`, or the GPU's name."""
        return self._engine.info.device

    @property
    def place(self) -> str:
        """In words: the device and the kernels, and why if `auto` came to the CPU."""
        return self._engine.info.place

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        sampling: Sampling | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[Delta, None, None]:
        """The assistant's reply. Messages and tools are in OpenAI's form."""
        settings = chat_template_kwargs or {}
        conversation = Conversation.parse(messages=messages, tools=tools, chat_template_kwargs=settings)
        return self._start(self._prompter.chat(conversation), sampling)

    def complete(self, prompt: str | Sequence[int], sampling: Sampling | None = None) -> Generator[Delta, None, None]:
        """The continuation of a text or of token ids."""
        raw = prompt if isinstance(prompt, str) else [operator.index(token) for token in prompt]
        return self._start(self._prompter.raw(raw), sampling)

    def _start(self, prompt: Prompt, sampling: Sampling | None) -> Generator[Delta, None, None]:
        """Refuses a bad request at once, and not when its first token is asked for."""
        sampling = sampling or Sampling()
        self._engine.info.check(prompt.ids, sampling)
        for warning in summarised(prompt.warnings):
            log.warning("%s", warning)
        return self._generate(prompt, sampling)

    def _generate(self, prompt: Prompt, sampling: Sampling) -> Generator[Delta, None, None]:
        reply = Reply(self._prompter.tokenizer, prompt)
        request = prompt.request(next(self._ids), sampling)
        try:
            with self._lock:
                transcript = self._engine.submit(request)
            while not reply.finish:
                output = self._output(transcript, len(reply.deltas))
                if isinstance(output, Failure):
                    raise output.error()
                delta = reply.add(output)
                for value in reply.strict_values():
                    value.check()
                yield delta
        finally:
            self._abandoned.append(request.id)  # no lock here: the garbage collector may close a generator

    def _output(self, transcript: Transcript, index: int) -> Output:
        """Not from what a step returns, which is lost if the reader of another reply is interrupted."""
        while len(transcript.outputs) <= index:
            with self._lock:
                while self._abandoned:
                    self._engine.cancel(self._abandoned[0])
                    self._abandoned.popleft()
                if len(transcript.outputs) <= index:  # another thread's step may have given it meanwhile
                    self._engine.step()
        return transcript.outputs[index]
