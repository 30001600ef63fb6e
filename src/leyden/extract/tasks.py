"""What passes through Temporal, and so into its histories. No address and no key is among it.

The fields are stored data: histories and databases hold them by name, and a task's key hashes them in their order.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, field, replace

from leyden.client.reply import GOOD_ENDS, bad_end


@dataclass(frozen=True)
class Decoding:
    """How a model is asked. `Session.decoding` fills in the first two fields."""

    model: str = ""  # its name in the API
    identity: str = ""  # whatever else decides its answers: the runtime, and the weights if they are known
    max_tokens: int = 4096
    temperature: float = 0
    thinking: bool = False
    thinking_budget: int | None = None
    compact: bool = True
    salt: str | None = None  # against a server's cache, in a measurement


@dataclass(frozen=True)
class Task:
    """One call of a model."""

    decoding: Decoding
    instructions: str
    text: str
    schema: str  # as JSON, since Temporal would sort its fields, and a model writes them in their order
    kinds: list[str] | None = None  # with these, a grammar for facts takes the schema's place
    quotable_from: int | None = None  # a grammar holds the evidence of facts or records to `text` from here on
    key: str = ""

    def with_key(self) -> "Task":
        key = hashlib.sha256(json.dumps(asdict(self)).encode()).hexdigest()[:32]
        return replace(self, key=key)


@dataclass
class Answer:
    key: str
    text: str = ""
    finish: str | None = None
    error: str | None = None  # one that trying again did not cure
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    reasoning_tokens: int | None = None
    began: float = 0  # seconds since 1970, at the worker
    first_token_ms: float | None = None
    model_ms: float = 0
    worker: str = ""
    # Time outside the model call, by Temporal's clock. None after a retry, which would be most of it.
    dispatch_ms: float | None = None
    outside_ms: float | None = None

    @property
    def failure(self) -> str | None:
        """Version 1 kept a reply that the server had aborted as if it were whole."""
        return self.error or (None if self.finish in GOOD_ENDS else bad_end(self.finish))


@dataclass(frozen=True)
class WorkflowInput:
    home_queue: str  # of the command that holds the documents and the database
    model_queue: str  # of the workers that call the model
    concurrency: int
    heartbeat_seconds: float
    cursor: int = 0  # the number of the last task that earlier histories took


@dataclass(frozen=True)
class TaskPage:
    """The next tasks that have no answer, few enough for one of Temporal's payloads."""

    tasks: list[Task] = field(default_factory=list)
    cursor: int = 0  # the number of the last of them
    characters: int = 0
