"""POST /v1/completions"""

from collections.abc import Sequence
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
    def longest(self) -> int:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class _Writer(ChoiceWriter):
    def __init__(self, generation: Generation, fields: CompletionFields) -> None:
        super().__init__(generation, fields, "text_completion")
        self._fields, self._served = fields, generation.served
        self._offsets: dict[int, int] = {}  # of each choice that has begun

    def chunk(self, choice: Choice, update: Update | None) -> Json:
        if update:
            return self._choice_fields(choice, [update.delta])
        logprobs = None if self._fields.logprobs is None else self._logprobs(choice.index, [])
        return self.common_fields(choice, []) | {"text": "", "logprobs": logprobs}

    def answer(self, choice: Choice) -> Json:
        return self._choice_fields(choice, choice.reply.deltas)

    def usage(self, completion: int | None = None) -> Json:
        return super().usage(completion if self._fields.longest else 0)

    def _choice_fields(self, choice: Choice, deltas: Sequence[Delta]) -> Json:
        fields, first = self._fields, choice.index not in self._offsets
        self._offsets.setdefault(choice.index, 0)
        # With no room for a reply, a token is still drawn, and left out.
        deltas = deltas if fields.longest else []
        written = self.common_fields(choice, deltas) | ({} if fields.longest else {"finish_reason": "length"})
        written["text"] = "".join(delta.text for delta in deltas)
        if fields.return_token_ids:
            written["prompt_token_ids"] = choice.prompt.ids if first else None
        if fields.echo and first:
            given = fields.prompt[choice.index // fields.n]
            echoed = given if isinstance(given, str) else self._served.prompter.tokenizer.decode(given)
            written["text"] = echoed + written["text"]
            scored = zip(choice.prompt.ids[1:], choice.start.scores, strict=False)
            rest = [Delta(token_id=id, logprob=score.chosen, top_logprobs=score.top) for id, score in scored]
            deltas = [Delta(token_id=choice.prompt.ids[0]), *rest, *deltas]
        return written if fields.logprobs is None else written | {"logprobs": self._logprobs(choice.index, deltas)}

    def _logprobs(self, index: int, deltas: Sequence[Delta]) -> Json:
        text = self._served.token_text
        tokens, offsets, tops = [text(delta.token_id) for delta in deltas], [], []
        for token, delta in zip(tokens, deltas, strict=True):
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token)
            top: Json = {}  # tokens that are parts of a character all read U+FFFD: the likeliest keeps the key
            for other, logprob in (*delta.top_logprobs, (delta.token_id, delta.logprob)):
                top.setdefault(text(other), logprob)
            tops.append(None if delta.logprob is None else top)
        chosen = [delta.logprob for delta in deltas]
        return {"tokens": tokens, "token_logprobs": chosen, "top_logprobs": tops, "text_offset": offsets}


def complete(served: ServedModel, fields: CompletionFields) -> Response:
    if len(fields.prompt) * fields.n > MAX_REPLIES:
        raise RequestError(f"The prompts times n are more than the limit of {MAX_REPLIES} replies.", "n")
    sampling = fields.sampling(fields.longest or int(fields.echo), fields.logprobs)
    answer, salt = fields.structure(fields.response_format, "response_format"), served.salt(fields.cache_salt)
    most = served.engine.info.max_model_len - 1
    prompts = [served.prompter.raw(raw, fields.add_special_tokens, salt, answer, most) for raw in fields.prompt]
    scored = fields.echo and fields.logprobs is not None
    generation = Generation(served, fields, prompts, sampling, new_id("cmpl-"), scored)
    return generation.response(_Writer(generation, fields))
