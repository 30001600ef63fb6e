"""Reading a request's body, and the fields that routes share."""

import json
import time
from typing import Annotated, Any, ClassVar, TypeVar

from fastapi import HTTPException, Request
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError, field_validator, model_validator

from leyden.chat.conversation import Conversation, request_error
from leyden.engine.types import Sampling
from leyden.errors import RequestError

MAX_BODY_BYTES = 32 << 20
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
MAX_SALT_LENGTH = 1024

Body = TypeVar("Body", bound=BaseModel)


async def read_body(request: Request, shape: type[Body]) -> Body:
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_BODY_BYTES:
            raise HTTPException(413, f"The request's body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB.")
    try:
        return shape.model_validate_json(data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        raise RequestError(f"The body is not text: byte {error.start} is not valid {error.encoding}.") from None
    except ValidationError as error:
        raise request_error(error) from None


class Fields(BaseModel):
    """Null means absent. Unknown fields pass, but a known one that would be ignored is refused."""

    model_config = ConfigDict(strict=True)
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}  # each with the values that ask for nothing

    model: str | None = None
    cache_salt: str = Field("", max_length=MAX_SALT_LENGTH)
    _arrived: float = PrivateAttr(default_factory=time.monotonic)

    @property
    def arrived(self) -> float:
        return self._arrived

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            raise RequestError("The body must be a JSON object.")
        given = {name: value for name, value in body.items() if value is not None}
        for name, harmless in cls.unsupported.items():
            if name in given and given[name] not in harmless:
                raise RequestError(f"{name} is not supported with the value {json.dumps(given[name])[:60]}.", name)
        return given


class ConversationFields(Fields):
    """`Conversation` checks these, away from the event loop."""

    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        **dict.fromkeys(("functions", "documents"), ([],)),
        **dict.fromkeys(("chat_template", "reasoning_effort", "thinking_token_budget"), ()),
        "continue_final_message": (False,),
        "include_reasoning": (True,),
        "parallel_tool_calls": (True,),
        "tool_choice": ("auto", "none"),
    }

    messages: Any = None
    tools: Any = []
    tool_choice: Any = "auto"
    chat_template_kwargs: Any = {}

    def conversation(self) -> Conversation:
        return Conversation.parse(**{name: getattr(self, name) for name in Conversation.model_fields})


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationFields(Fields):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        **dict.fromkeys(("n", "best_of", "repetition_penalty"), (1,)),
        **dict.fromkeys(("presence_penalty", "frequency_penalty", "min_p", "min_tokens"), (0,)),
        **dict.fromkeys(("echo", "use_beam_search", "include_stop_str_in_output"), (False,)),
        **dict.fromkeys(("logit_bias", "structured_outputs", "stop_token_ids", "bad_words"), ({}, [])),
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
        **dict.fromkeys(("allowed_token_ids", "prompt_logprobs", "truncate_prompt_tokens"), ()),
        "return_tokens_as_token_ids": (False,),
        "skip_special_tokens": (True,),
        "response_format": ({"type": "text"},),
    }

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    ignore_eos: bool = False
    stop: list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]] = Field([], max_length=MAX_STOPS)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop_or_many(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    def sampling(self, max_tokens: int | None, logprobs: int | None) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            seed=self.seed,
            max_tokens=max_tokens,
            ignore_eos=self.ignore_eos,
            logprobs=logprobs,
        )
