"""Reading a request's body, and the fields that routes share."""

import json
import time
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, TypeVar

from fastapi import HTTPException, Request
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError, field_validator, model_validator

from leyden.chat.conversation import request_error
from leyden.engine.types import Sampling
from leyden.errors import RequestError

MAX_BODY_BYTES = 32 << 20
MAX_REPLIES = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_SALT_LENGTH = 1024
MAX_LISTED_TOKENS = 4096

# Few templates know levels of effort, so they are budgets of thinking tokens.
Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_BUDGETS = {"minimal": 256, "low": 1024, "medium": 4096}

T = TypeVar("T")
Body = TypeVar("Body", bound="Fields")
Many: TypeAlias = Annotated[list[T], Field(fail_fast=True)]
Stops: TypeAlias = Annotated[list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], Field(max_length=MAX_STOPS)]
Unsupported: TypeAlias = dict[str, tuple[object, ...]]  # fields, each with the values that ask for nothing


async def read_body(request: Request) -> bytearray:
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_BODY_BYTES:
            raise HTTPException(413, f"The request's body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB.")
    return data


def parse_body(data: bytearray, shape: type[Body]) -> Body:
    try:
        return shape.model_validate_json(data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        raise RequestError(f"The body is not text: byte {error.start} is not valid {error.encoding}.") from None
    except ValidationError as error:
        raise request_error(error) from None


class Part(BaseModel):
    """A JSON object in a request's body.

    Null means absent. Unknown fields pass, but a known one that would be ignored is refused.
    """

    model_config = ConfigDict(strict=True)
    unsupported: ClassVar[Unsupported] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            raise ValueError("a JSON object is needed")
        given = {name: value for name, value in body.items() if value is not None}
        for name, harmless in cls.unsupported.items():
            if name in given and given[name] not in harmless:
                raise RequestError(f"{name} is not supported with the value {json.dumps(given[name])[:60]}.", name)
        return given


class Fields(Part):
    """A whole body."""

    model: str | None = None
    cache_salt: str = Field("", max_length=MAX_SALT_LENGTH)
    _arrived: float = PrivateAttr(default_factory=time.monotonic)

    @property
    def arrived(self) -> float:
        return self._arrived


class ThinkingFields(Part):
    chat_template_kwargs: dict[str, Any] = {}
    thinking_token_budget: int = Field(-1, ge=-1)

    def template_settings(self, effort: Effort | None, enabled: bool | None = None) -> dict[str, Any]:
        if enabled is None and effort is not None:
            enabled = effort != "none"
        implied = {"reasoning_effort": effort, "enable_thinking": enabled}
        return {name: value for name, value in implied.items() if value is not None} | self.chat_template_kwargs

    def budget(self, effort: Effort | None) -> int | None:
        return self.thinking_token_budget if self.thinking_token_budget >= 0 else _BUDGETS.get(effort or "")


class GenerationFields(Fields):
    unsupported: ClassVar[Unsupported] = {
        **dict.fromkeys(("best_of", "length_penalty"), (1,)),
        **dict.fromkeys(("use_beam_search", "return_tokens_as_token_ids", "no_stop_trim"), (False,)),
        **dict.fromkeys(("bad_words", "logits_processors"), ([],)),
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
        **dict.fromkeys(("allowed_token_ids", "prompt_logprobs", "truncate_prompt_tokens", "prompt_embeds"), ()),
        **dict.fromkeys(("skip_special_tokens", "separate_reasoning"), (True,)),
        "priority": (0,),
    }

    stream: bool = False
    n: int = Field(1, ge=1, le=MAX_REPLIES)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: dict[Annotated[str, Field(pattern=r"^-?[0-9]{1,10}$")], float] = Field({}, max_length=MAX_LISTED_TOKENS)
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: Stops = []
    stop_token_ids: list[int] = Field([], max_length=MAX_LISTED_TOKENS)
    include_stop_str_in_output: bool = False

    @field_validator("stop", mode="before", json_schema_input_type=str | Stops)
    @classmethod
    def _one_stop_or_many(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    def sampling(self, max_tokens: int | None, logprobs: int | None = None, budget: int | None = None) -> Sampling:
        # The fields that have the same name in `Sampling` mean the same there.
        settings = {name: value for name, value in vars(self).items() if name in Sampling.__dataclass_fields__}
        settings["max_tokens"] = max_tokens
        settings["logprobs"] = logprobs
        settings["thinking_token_budget"] = budget
        settings["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        return Sampling(**settings)
