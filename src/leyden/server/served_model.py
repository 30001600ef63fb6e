"""What the routes share: the served model, its engine and its queue."""

import asyncio
import itertools
import threading
import time
import uuid
from collections.abc import Callable

from leyden.chat.conversation import Conversation
from leyden.chat.messages import Message
from leyden.chat.prompting.prompts import Prompt, Prompter
from leyden.server.activity import Activity
from leyden.server.admission import Admission
from leyden.server.engine_handle import EngineHandle
from leyden.server.metrics import Metrics
from leyden.server.protocols.responses.store import ResponseStore
from leyden.server.transport import Json

ANY_MODEL = "leyden"  # a name that every server of one model answers to, so that a client's set-up outlasts it


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


class ServedModel:
    def __init__(
        self,
        name: str,
        read_prompter: Callable[[], Prompter],
        engine: EngineHandle,
        capacity: int,
        activity: Activity | None = None,
        responses: ResponseStore | None = None,
    ) -> None:
        self.name = name
        self.activity = activity or Activity()
        self.allotted_bytes: int | None = None  # where models share the memory
        self._read_prompter = read_prompter
        self._prompter: Prompter | None = None
        self._reading = threading.Lock()
        self.engine = engine
        self.admission = Admission(capacity)
        self.metrics = Metrics(name, engine, self.admission)
        self.started = int(time.time())
        self.request_ids = itertools.count()
        self.responses = responses or ResponseStore()
        self._look_aheads: set[asyncio.Task[None]] = set()  # the event loop holds its tasks only weakly

    @property
    def prompter(self) -> Prompter:
        """The first to ask is a request's own thread, which may take its time."""
        if prompter := self._prompter:
            return prompter
        with self._reading:
            prompter = self._prompter = self._prompter or self._read_prompter()
        return prompter

    def forget_prompter(self) -> None:
        self._prompter = None

    def prompt(self, conversation: Conversation, scope: str) -> Prompt:
        return self.prompter.chat(conversation, scope, self.engine.info.max_model_len - 1)

    def look_ahead(self, prompt: Prompt, reply: Message) -> None:
        """Tells the engine how the conversation's next prompt may start. Returns at once."""

        async def render_and_send() -> None:
            self.engine.look_ahead(await asyncio.to_thread(self.prompter.look_ahead, prompt, reply))

        if self.engine.info.cache_bytes:
            task = asyncio.create_task(render_and_send())
            self._look_aheads.add(task)
            task.add_done_callback(self._look_aheads.discard)

    def envelope(self, id: str, kind: str) -> Json:
        return {"id": id, "object": kind, "created": int(time.time()), "model": self.name}

    def token_bytes(self, token: int) -> bytes:
        return self.prompter.tokenizer.token_bytes(token)

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")
