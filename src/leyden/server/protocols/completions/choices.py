"""What the two completion routes share: choices in an envelope, whole or in chunks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from leyden.chat.parsing.reply import Delta
from leyden.errors import LeydenError
from leyden.server.errors import Fault
from leyden.server.fields import GenerationFields, Part
from leyden.server.generation import Choice, Generation, Update
from leyden.server.protocols.formats import StructureFields
from leyden.server.transport import Json


class StreamOptions(Part):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoiceFields(GenerationFields, StructureFields):
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_progress: bool = False  # llama.cpp's


class ChoiceWriter(ABC):
    named_events = False

    def __init__(self, generation: Generation, fields: ChoiceFields, kind: str) -> None:
        self.generation = generation
        self.envelope = generation.served.envelope(generation.id, kind)
        self._with_ids = fields.return_token_ids
        self.shows_progress = fields.return_progress
        self._options = fields.stream_options
        self._sent_tokens = 0
        self._finished: set[int] = set()  # the indices of choices

    @abstractmethod
    def chunk(self, choice: Choice, update: Update | None) -> Json:
        """A choice in a stream, with one update or with nothing."""

    @abstractmethod
    def answer(self, choice: Choice) -> Json:
        """A choice in a response that is not streamed."""

    def common_fields(self, choice: Choice, deltas: Sequence[Delta]) -> Json:
        finish = deltas[-1].finish_reason if deltas else None
        ids = {"token_ids": [delta.token_id for delta in deltas]} if self._with_ids else {}
        stop_reason = choice.reply.stop_reason if finish else None
        return {"index": choice.index, "logprobs": None, "finish_reason": finish, "stop_reason": stop_reason} | ids

    def usage(self, completion: int | None = None) -> Json:
        usage = self.generation.usage()
        completion = usage.completion if completion is None else completion
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": completion,
            "total_tokens": usage.prompt + completion,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": min(completion, usage.reasoning)} | usage.predictions,
        }

    def opening(self) -> list[Json]:
        return []

    def update(self, update: Update) -> list[Json]:
        self._sent_tokens += 1
        event = self.envelope | {"choices": [self.chunk(update.choice, update)]}
        if self._options.include_usage and self._options.continuous_usage_stats:
            event["usage"] = self.usage(self._sent_tokens)
        if update.delta.finish_reason:
            self._finished.add(update.choice.index)
        if len(self._finished) == len(self.generation.choices):
            event |= self.generation.account()
        return [event]

    def keep_alive(self) -> list[Json]:
        choice = next(choice for choice in self.generation.choices if choice.index not in self._finished)
        event = self.envelope | {"choices": [self.chunk(choice, None)]}
        if self.shows_progress and not choice.reply.deltas:
            event["prompt_progress"] = self.generation.prompt_progress(choice)
        return [event]

    def closing(self) -> list[Json]:
        last = self.envelope | {"choices": [], "usage": self.usage()} | self.generation.account()
        return [last] if self._options.include_usage else []

    def failure(self, error: LeydenError) -> list[Json]:
        return [Fault.of(error).for_openai()]

    def whole(self) -> Json:
        choices = [self.answer(choice) for choice in self.generation.choices]
        return self.envelope | {"choices": choices, "usage": self.usage()} | self.generation.account()
