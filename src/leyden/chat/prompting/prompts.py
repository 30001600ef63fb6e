"""Prompt ids, a pure function of the request, and what the cache should know about them."""

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from leyden.chat.call_forms import XML, CallForm
from leyden.chat.conversation import Conversation, Message
from leyden.chat.grammars.reply import answer_grammar, reply_grammar
from leyden.chat.grammars.structure import Structure
from leyden.chat.parsing.parser import THINK_END, THINK_START
from leyden.chat.prompting.encoding import Encoder, checked
from leyden.chat.prompting.hints import hints
from leyden.chat.prompting.template import ChatTemplate
from leyden.chat.prompting.template_traits import Habits
from leyden.checkpoint.tokenizer import Tokenizer
from leyden.engine.types import LookAhead, Request, Sampling
from leyden.errors import RequestError

MOST_TOKENS = 1 << 21  # that are counted, even where they need not fit the context
_PROBE = "\udffe"  # marks a place in the rendered text; no valid text holds it


@dataclass(frozen=True)
class Prompt:
    ids: Sequence[int]
    stop_ids: frozenset[int]
    salt: str = ""
    conversation: Conversation | None = None
    hints: Sequence[int] = ()
    thinking: bool = False  # the reply starts with thinking
    thinking_end: int | None = None  # the token that closes it, if the tag is one
    grammar: str | None = None  # for what follows the thinking
    variables: dict[str, Any] = field(default_factory=dict)  # that the template was given
    starts: Sequence[int] = ()  # of the pieces between control tokens
    thinking_start: int | None = None  # the token that opens the thinking, if the prompt leaves that to the model
    call_form: CallForm = XML

    def request(self, id: int, sampling: Sampling, choice: int = 0, scored: bool = False) -> Request:
        if self.thinking and self.thinking_end is None and (self.grammar or sampling.thinking_token_budget is not None):
            raise RequestError(f"A budget or a grammar needs {THINK_END} to be one token, and in this model it is not.")
        if self.thinking_start is not None and sampling.thinking_token_budget is not None:
            sampling = replace(sampling, thinking_token_budget=sampling.thinking_token_budget + 1)  # for the tag
        return Request(
            id, self.ids, sampling, self.stop_ids, self.salt, self.hints,
            choice=choice, scored=scored, thinking_end=self.thinking_end, grammar=self.grammar,
        )  # fmt: skip


class Prompter:
    def __init__(self, path: Path) -> None:
        self.tokenizer, self._template = Tokenizer(path), ChatTemplate(path)
        self._encoder = Encoder(self.tokenizer)
        self._end_of_turn = self._template.named_tokens.get("eos_token")
        end = self.tokenizer.control_ids.get(self._end_of_turn or "")
        self._stop_ids = frozenset(() if end is None else (end,))

    @cached_property
    def _habits(self) -> Habits:
        return Habits.of(self._template)

    def info(self) -> dict[str, Any]:
        """What a client needs in order to do without a tokenizer of its own."""
        return {"eos_token": None, **self._template.named_tokens, "chat_template": self._template.source}

    def raw(
        self,
        prompt: str | Sequence[int],
        add_special_tokens: bool = True,
        salt: str = "",
        answer: Structure | None = None,
        most_tokens: int = MOST_TOKENS,
    ) -> Prompt:
        if isinstance(prompt, str):
            self._encoder.refuse_endless(checked(prompt), most_tokens)
            prompt = self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
        return Prompt(prompt, self._stop_ids, salt, grammar=answer_grammar(answer) if answer else None)

    def chat(self, conversation: Conversation, salt: str = "", most_tokens: int = MOST_TOKENS) -> Prompt:
        messages = [self._message(message) for message in conversation.messages]
        variables = self._encoder.as_text(conversation.chat_template_kwargs, tags=False) | {
            "messages": messages,
            "add_generation_prompt": conversation.ending == "new_turn",
        }
        if conversation.tools:
            variables["tools"] = self._encoder.as_text(conversation.tools, tags=False)
        if conversation.ending == "open":
            last = messages[-1] | {"content": messages[-1]["content"] + _PROBE}
            text, found, _ = self._template.render(variables | {"messages": [*messages[:-1], last]}).rpartition(_PROBE)
            if not found:
                raise RequestError("The model's chat template leaves out the message to be continued.", "messages")
        else:
            text = self._template.render(variables)
        self._encoder.refuse_endless(text, most_tokens)
        pieces = self._encoder.split(text)
        ids, starts = self._encoder.encode(pieces, salt)
        habits, controls, tag = self._habits, self.tokenizer.control_ids, pieces[-1][0]
        opened = tag == THINK_START or text.rstrip().endswith(THINK_START)
        left_to_model = habits.opens_thinking and conversation.ending == "new_turn" and tag != THINK_END
        thinking_start = controls.get(THINK_START) if left_to_model and not opened else None
        thinking = opened or thinking_start is not None
        places = hints(pieces, starts, self._end_of_turn, opened, habits.drops_think_tag)
        return Prompt(
            ids,
            self._stop_ids,
            salt,
            conversation,
            hints=sorted({min(place, len(ids) - 1) for place in places}),
            thinking=thinking,
            thinking_start=thinking_start,
            thinking_end=controls.get(THINK_END) if thinking else None,
            grammar=reply_grammar(conversation, thinking, habits.call_form),
            variables=variables,
            starts=starts,
            call_form=habits.call_form,
        )

    def look_ahead(self, prompt: Prompt, reply: Message) -> LookAhead:
        """The history with this reply, as its client may send it back, up to where the next message starts."""
        assert prompt.conversation
        followers = ["tool", "user"] if reply.tool_calls else ["user"]
        forms = [(reply, role) for role in followers]
        if reply.reasoning_content and not any(message.reasoning_content for message in prompt.conversation.messages):
            forms.append((reply.model_copy(update={"reasoning_content": None}), followers[0]))  # a client that drops it
        prompts: list[Sequence[int]] = []
        for message, role in forms:
            with suppress(RequestError):  # a template may refuse such a history
                messages = [*prompt.variables["messages"], self._message(message), {"role": role, "content": _PROBE}]
                text, probe, _ = self._template.render(prompt.variables | {"messages": messages}).partition(_PROBE)
                *pieces, (control, _) = self._encoder.split(text)
                if probe and (ids := self._encoder.encode([*pieces, (control, "")], prompt.salt)[0]) not in prompts:
                    prompts.append(ids)
        return LookAhead(prompts, prompt.salt)

    def message_at(self, prompt: Prompt, position: int) -> int | None:
        """The index of the message to whose turn a token belongs, if the template lets that be seen."""
        if not prompt.conversation:
            return None
        messages = prompt.variables["messages"]
        probed = [message | {"content": message["content"] + _PROBE} for message in messages]
        try:
            pieces = self._encoder.split(self._template.render(prompt.variables | {"messages": probed}))
        except RequestError:
            return None
        piece = bisect_right(prompt.starts, position) - 1
        # A message reaches to the end of its turn, or only of its piece if another shares the turn.
        ends: list[int] = []
        open_turn = False
        for n, (control, text) in enumerate(pieces):
            if open_turn and control == self._end_of_turn:
                ends[-1], open_turn = n, False
            ends += [n] * text.count(_PROBE)
            open_turn |= _PROBE in text
        index = bisect_right(ends, piece - 1)
        return index if len(ends) == len(messages) and index < len(ends) else None

    def _message(self, message: Message) -> dict[str, Any]:
        # The model writes tags such as <think>, and a system prompt may teach them; other text only quotes them.
        fields: dict[str, Any] = self._encoder.as_text(message.for_template(), tags=message.role in ("user", "tool"))
        return fields
