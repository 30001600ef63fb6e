"""POST /v1/completions"""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from fastapi import Response
from pydantic import Field, field_validator

from leyden.chat.parsing.reply import Delta
from leyden.errors import RequestError
from leyden.server.fields import MAX_REPLIES, Unsupported
from leyden.server.generation import Choice, Generation, Update
from leyden.server.protocols.completions.choices import ChoiceFields, ChoiceWriter
from leyden.server.served_model import ServedModel, new_id
from leyden.server.transport import Json


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(token) is int for token in value))


class CompletionFields(ChoiceFields):
    unsupported: ClassVar[Unsupported] = ChoiceFields.unsupported | {"suffix": ("",)}

    prompt: list[str | list[int]] = Field(max_length=MAX_REPLIES)
    max_tokens: int = 16
    max_completion_tokens: int | None = None
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True

    @field_validator("prompt", mode="before", json_schema_input_type=str | list[int] | list[str | list[int]])
    @classmethod
    def _one_prompt_or_many(cls, prompt: object) -> object:
        if _is_prompt(prompt):
            return [prompt]
        if isinstance(prompt, list) and all(map(_is_prompt, prompt)):
            return prompt
        raise ValueError("it must be a text, a list of token ids, or a list of either")

    @property
    def reply_limit(self) -> int:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class _Writer(ChoiceWriter):
    def __init__(self, generation: Generation, fields: CompletionFields) -> None:
        super().__init__(generation, fields, "text_completion")
        self._fields = fields
        self._served = generation.served
        self._offsets: dict[int, int] = {}  # for each choice that has begun, where its next token's text starts

    def chunk(self, choice: Choice, update: Update | None) -> Json:
        if update:
            return self._choice_fields(choice, [update.delta])
        logprobs = None if self._fields.logprobs is None else self._logprobs(choice.index, [])
        return self.common_fields(choice, []) | {"text": "", "logprobs": logprobs}

    def answer(self, choice: Choice) -> Json:
        return self._choice_fields(choice, choice.reply.deltas)

    def usage(self, completion: int | None = None) -> Json:
        return super().usage(completion if self._fields.reply_limit else 0)

    def _choice_fields(self, choice: Choice, deltas: Sequence[Delta]) -> Json:
        fields = self._fields
        is_first = choice.index not in self._offsets
        self._offsets.setdefault(choice.index, 0)
        if fields.reply_limit:
            written = self.common_fields(choice, deltas)
        else:  # a token is still drawn, and left out
            deltas = []
            written = self.common_fields(choice, deltas) | {"finish_reason": "length"}
        written["text"] = "".join(delta.text for delta in deltas)
        if fields.return_token_ids:
            written["prompt_token_ids"] = choice.prompt.ids if is_first else None
        echo = fields.echo and is_first
        if echo:
            written["text"] = self._prompt_text(choice) + written["text"]
        if fields.logprobs is not None:
            written["logprobs"] = self._logprobs(choice.index, [*_scored_prompt(choice), *deltas] if echo else deltas)
        return written

    def _prompt_text(self, choice: Choice) -> str:
        given = self._fields.prompt[choice.index // self._fields.n]
        return given if isinstance(given, str) else self._served.prompter.tokenizer.decode(given)

    def _logprobs(self, index: int, deltas: Sequence[Delta]) -> Json:
        tokens = [self._served.token_text(delta.token_id) for delta in deltas]
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token)
        return {
            "tokens": tokens,
            "token_logprobs": [delta.logprob for delta in deltas],
            "top_logprobs": [self._alternatives(delta) for delta in deltas],
            "text_offset": offsets,
        }

    def _alternatives(self, delta: Delta) -> Json | None:
        """The likeliest tokens and the chosen one, by their text."""
        if delta.logprob is None:
            return None
        alternatives: Json = {}
        for token, logprob in (*delta.top_logprobs, (delta.token_id, delta.logprob)):
            # Tokens that are parts of a character all read U+FFFD: the likeliest keeps the key.
            alternatives.setdefault(self._served.token_text(token), logprob)
        return alternatives


def _scored_prompt(choice: Choice) -> Iterator[Delta]:
    """Nothing predicts the first token, so it has no score."""
    yield Delta(token_id=choice.prompt.ids[0])
    for id, score in zip(choice.prompt.ids[1:], choice.start.scores, strict=False):
        yield Delta(token_id=id, logprob=score.chosen, top_logprobs=score.top)


def complete(served: ServedModel, fields: CompletionFields) -> Response:
    if len(fields.prompt) * fields.n > MAX_REPLIES:
        raise RequestError(f"The prompts times n are more than the limit of {MAX_REPLIES} replies.", "n")
    only_echo = fields.echo and fields.reply_limit == 0  # the engine draws at least one token
    sampling = fields.sampling(1 if only_echo else fields.reply_limit, fields.logprobs)
    answer = fields.structure()
    salt = fields.scope
    most_tokens = served.engine.info.max_model_len - 1
    prompts = [served.prompter.raw(raw, fields.add_special_tokens, salt, answer, most_tokens) for raw in fields.prompt]
    scored = fields.echo and fields.logprobs is not None
    generation = Generation(served, fields, prompts, sampling, new_id("cmpl-"), scored)
    return generation.response(_Writer(generation, fields))
