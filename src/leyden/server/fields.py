"""Reading a request's body, and the fields that routes share."""

import json
import re
import time
from functools import cache
from typing import Annotated, Any, ClassVar, TypeAlias, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from leyden.chat.conversation import request_error
from leyden.engine.types import Sampling
from leyden.errors import RequestError
from leyden.server.door.access import Caller
from leyden.server.spellings import SPELLINGS, is_inert

MAX_REPLIES = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_SALT_LENGTH = 1024
MAX_LISTED_TOKENS = 4096
NO_LIMIT = NO_SEED = -1  # as llama.cpp and LM Studio have them

# JSON's escapes for a whole surrogate pair and for half of one. A backslash is matched too, as it may precede a `u`.
_SURROGATE_ESCAPES = re.compile(r"\\(?:\\|(?i:ud[89ab]\w\w\\ud[c-f]\w\w|(?P<half>ud[89a-f][0-9a-f]{2})))")
_ANY_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")

T = TypeVar("T")
Body = TypeVar("Body", bound="Fields")
Many: TypeAlias = Annotated[list[T], Field(fail_fast=True)]
Stops: TypeAlias = Annotated[list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], Field(max_length=MAX_STOPS)]
Unsupported: TypeAlias = dict[str, tuple[object, ...]]  # fields, each with the values that ask for nothing


def _positive_or_no_limit(tokens: int) -> int:
    if tokens < 1 and tokens != NO_LIMIT:
        raise ValueError(f"it must be at least 1, or {NO_LIMIT} for no limit")
    return tokens


ReplyLimit: TypeAlias = Annotated[int, AfterValidator(_positive_or_no_limit)]


def parse_body(data: bytes, shape: type[Body], caller: Caller) -> Body:
    try:
        text = data.decode(json.detect_encoding(data))
        mended = _with_whole_characters(text)
        fields = shape.model_validate_json(mended)
    except UnicodeDecodeError as error:
        raise RequestError(f"The body is not text: byte {error.start} is not valid {error.encoding}.") from None
    except ValidationError as error:
        raise request_error(error) from None
    fields._caller = caller
    fields._mended = mended != text
    return fields


def _with_whole_characters(text: str) -> str:
    """JavaScript leaves half a surrogate pair where it cuts a text inside an emoji."""
    if not _ANY_SURROGATE_ESCAPE.search(text):
        return text
    return _SURROGATE_ESCAPES.sub(lambda escape: r"\ufffd" if escape["half"] else escape[0], text)


class Part(BaseModel):
    """A JSON object in a request's body.

    Null means absent. Unknown fields pass, but one that is listed as `unsupported` is refused.
    """

    model_config = ConfigDict(strict=True)
    unsupported: ClassVar[Unsupported] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            raise ValueError("a JSON object is needed")
        given = cls._sorted_out({name: value for name, value in body.items() if value is not None})
        for name, harmless in cls.unsupported.items():
            if name in given and given[name] not in harmless:
                raise RequestError(f"{name} is not supported with the value {json.dumps(given[name])[:60]}.", name)
        return given

    @classmethod
    def _sorted_out(cls, given: dict[str, Any]) -> dict[str, Any]:
        return given


@cache
def _names_in(shape: type[Part]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in shape.model_fields.items()) | shape.unsupported.keys()


class Settings(Part):
    """An object in which every field asks for something, so that its client is told of any that has no effect."""

    ignored: SkipJsonSchema[list[str]] = Field(
        default=[], exclude=True
    )  # always found here, and never taken from a request

    @classmethod
    def _sorted_out(cls, given: dict[str, Any]) -> dict[str, Any]:
        known = _names_in(cls)
        for name in SPELLINGS.keys() & known:
            for other in SPELLINGS[name]:
                if other in given and other not in known and given.setdefault(name, given[other]) == given[other]:
                    del given[other]
        unknown = {name: value for name, value in given.items() if name not in known}
        return given | {"ignored": [name for name, value in unknown.items() if not is_inert(name, value)]}

    def ignored_names(self) -> list[str]:
        inner = {name: value for name, value in vars(self).items() if isinstance(value, Settings)}
        return [*self.ignored, *(f"{name}.{own}" for name, value in inner.items() for own in value.ignored_names())]


class Fields(Settings):
    """A whole body."""

    model: str | None = None
    cache_salt: str = Field("", max_length=MAX_SALT_LENGTH)
    _arrived: float = PrivateAttr(default_factory=time.monotonic)
    _caller: Caller = Caller()
    _mended: bool = False

    @property
    def arrived(self) -> float:
        return self._arrived

    @property
    def caller(self) -> Caller:
        return self._caller

    @property
    def scope(self) -> str:
        """State that was saved under one key or salt is not served under another."""
        return self._caller.digest + self.cache_salt

    def text_warnings(self) -> list[str]:
        return ["Half of a character, as of a cut emoji, is read as U+FFFD."] if self._mended else []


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
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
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

    @property
    def stops(self) -> list[str]:
        return self.stop

    def warnings(self) -> list[str]:
        return [*self.text_warnings(), *(f"The field {name[:60]!r} is ignored." for name in self.ignored_names())]

    def sampling(self, max_tokens: int | None, logprobs: int | None = None, budget: int | None = None) -> Sampling:
        # The fields that have the same name in `Sampling` mean the same there.
        settings = {name: value for name, value in vars(self).items() if name in Sampling.__dataclass_fields__}
        settings["max_tokens"] = None if max_tokens == NO_LIMIT else max_tokens
        settings["seed"] = None if self.seed == NO_SEED else self.seed
        settings["logprobs"] = logprobs
        settings["thinking_token_budget"] = budget
        settings["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        return Sampling(**settings)
