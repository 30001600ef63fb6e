"""Prompt ids, a pure function of the request, and what the cache should know about them."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from leyden.chat.call_forms import XML, CallForm
from leyden.chat.conversation import Conversation
from leyden.chat.grammars.reply import Grammar, answer_grammar, reply_grammar
from leyden.chat.grammars.structure import Structure
from leyden.chat.messages import Message
from leyden.chat.parsing.parser import THINK_END, THINK_START
from leyden.chat.prompting.encoding import Encoder, Piece, checked
from leyden.chat.prompting.hints import hints
from leyden.chat.prompting.rendering import Rendered, Renderer
from leyden.chat.prompting.template import ChatTemplate, chosen_templates
from leyden.checkpoint.tokenizer import Tokenizer, read_named_tokens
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
    grammar: Grammar | None = None  # for what follows the thinking
    variables: dict[str, Any] = field(default_factory=dict)  # that the template was given
    starts: Sequence[int] = ()  # of the pieces between control tokens
    boundaries: Sequence[int] = ()  # the places within it that the cache may tell of
    thinking_start: int | None = None  # the token that opens the thinking, if the prompt leaves that to the model
    call_form: CallForm = XML
    warnings: Sequence[str] = ()

    def request(
        self, id: int, sampling: Sampling, choice: int = 0, scored: bool = False, group: int | None = None
    ) -> Request:
        budget = sampling.thinking_token_budget
        if self.thinking and self.thinking_end is None and (self.grammar or budget is not None):
            raise RequestError(f"A budget or a grammar needs {THINK_END} to be one token, and in this model it is not.")
        if self.thinking_start is not None and budget is not None:
            sampling = replace(sampling, thinking_token_budget=budget + 1)  # the opening tag is not thinking
        return Request(
            id, self.ids, sampling, self.stop_ids, self.salt, self.hints,
            choice=choice, scored=scored, thinking_end=self.thinking_end, boundaries=self.boundaries, group=group,
            grammar=self.grammar.source if self.grammar else None,
            grammar_start=self.grammar.start if self.grammar else "",
        )  # fmt: skip


class Prompter:
    """It reads the model's files when it is made, and never again."""

    def __init__(self, path: Path, chat_template: str | None = None) -> None:
        self.tokenizer = Tokenizer(path)
        self._named_tokens = read_named_tokens(path)
        plain, for_tools = chosen_templates(path, chat_template)
        self._plain = self._for_tools = Renderer(ChatTemplate(plain, self._named_tokens))
        if for_tools != plain:
            self._for_tools = Renderer(ChatTemplate(for_tools, self._named_tokens))
        self._encoder = Encoder(self.tokenizer)
        self._end_of_turn = self._named_tokens.get("eos_token")
        end_id = self.tokenizer.control_ids.get(self._end_of_turn or "")
        self._stop_ids = frozenset(() if end_id is None else (end_id,))

    def info(self) -> dict[str, Any]:
        """What a client needs in order to do without a tokenizer of its own."""
        return {"eos_token": None, **self._named_tokens, "chat_template": self._plain.template.source}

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
        grammar = answer_grammar(answer) if answer else None
        return Prompt(prompt, self._stop_ids, salt, grammar=grammar, warnings=grammar.warnings if grammar else ())

    def chat(self, conversation: Conversation, salt: str = "", most_tokens: int = MOST_TOKENS) -> Prompt:
        variables = self._variables(conversation)
        renderer = self._renderer(variables)
        cut_in_thought = conversation.ending == "open" and renderer.traits.has_thinking and _only_thinks(variables)
        if cut_in_thought:
            text, changes = _render_open_thinking(renderer, variables)
        elif conversation.ending == "open":
            text, changes = _render_open(renderer, variables)
        else:
            text, changes = renderer.render(variables)
        self._encoder.refuse_endless(text, most_tokens)
        pieces = self._encoder.split(text)
        ids, starts = self._encoder.encode(pieces, salt)

        # Either the prompt has opened the thinking, or it leaves that to the model, or there is none.
        traits = renderer.traits
        last_control = pieces[-1].control
        opened = last_control == THINK_START or text.rstrip().endswith(THINK_START) or cut_in_thought
        left_to_model = traits.opens_thinking and conversation.ending == "new_turn" and last_control != THINK_END
        thinking_start = self.tokenizer.control_ids.get(THINK_START) if left_to_model and not opened else None
        thinking = opened or thinking_start is not None

        if opened and conversation.ending == "new_turn" and variables.get("enable_thinking") is False:
            changes.append("The model's chat template cannot turn thinking off; thinking_token_budget can end it.")
        written = "" if conversation.ending != "open" or thinking else _answer_so_far(conversation.messages[-1])
        grammar = reply_grammar(conversation, thinking, renderer.call_form, written)
        positions = hints(pieces, starts, self._end_of_turn, opened, traits.drops_think_tag)
        return Prompt(
            ids,
            self._stop_ids,
            salt,
            conversation,
            hints=sorted({min(position, len(ids) - 1) for position in positions}),
            thinking=thinking,
            thinking_start=thinking_start,
            thinking_end=self.tokenizer.control_ids.get(THINK_END) if thinking else None,
            grammar=grammar,
            variables=variables,
            starts=starts,
            boundaries=self._boundaries(pieces, starts),
            call_form=renderer.call_form,
            warnings=[
                *conversation.warnings,
                *conversation.omissions(),
                *changes,
                *(grammar.warnings if grammar else ()),
            ],
        )

    def look_ahead(self, prompt: Prompt, reply: Message) -> LookAhead:
        """The history with this reply, as its client may send it back, up to where the next message starts."""
        assert prompt.conversation
        next_roles = ["tool", "user"] if reply.tool_calls else ["user"]
        guesses = [(reply, role) for role in next_roles]
        client_keeps_reasoning = any(message.reasoning_content for message in prompt.conversation.messages)
        if reply.reasoning_content and not client_keeps_reasoning:
            without_reasoning = reply.model_copy(update={"reasoning_content": None})
            guesses.append((without_reasoning, next_roles[0]))
        prompts: list[Sequence[int]] = []
        for sent_back, next_role in guesses:
            with suppress(RequestError):  # a template may refuse such a history
                ids = self._history_before(next_role, prompt, sent_back)
                if ids is not None and ids not in prompts:
                    prompts.append(ids)
        return LookAhead(prompts, prompt.salt)

    def message_at(self, prompt: Prompt, position: int) -> int | None:
        """The index of the message to whose turn a token belongs, if the template lets that be seen."""
        last_pieces = self._last_piece_of_each_message(prompt)
        if last_pieces is None:
            return None
        piece = bisect_right(prompt.starts, position) - 1
        index = bisect_left(last_pieces, piece)
        assert prompt.conversation
        return prompt.conversation.shown[index][0] if index < len(last_pieces) else None

    def _boundaries(self, pieces: Sequence[Piece], starts: Sequence[int]) -> list[int]:
        """Just after each control token, and where the template's own text after the end of a turn ends.

        Not just before one: a client could put it after each guess at a digit, and see which guess got that far.
        """
        boundaries = []
        for index, piece in enumerate(pieces):
            if piece.control:
                boundaries.append(starts[index] + 1)
            if piece.control == self._end_of_turn and piece.text.isspace() and index + 1 < len(pieces):
                boundaries.append(starts[index + 1])
        return boundaries

    def _variables(self, conversation: Conversation) -> dict[str, Any]:
        """What the template is given."""
        messages = [self._message(message) for _, message in conversation.shown]
        variables: dict[str, Any] = self._encoder.as_text(conversation.chat_template_kwargs, tags=False)
        variables["messages"] = messages
        variables["add_generation_prompt"] = conversation.ending == "new_turn"
        if conversation.tools:
            variables["tools"] = self._encoder.as_text(conversation.tools, tags=False)
        return variables

    def _message(self, message: Message) -> dict[str, Any]:
        # The model writes tags such as <think>, and a system prompt may teach them; other text only quotes them.
        fields: dict[str, Any] = self._encoder.as_text(message.for_template(), tags=message.role in ("user", "tool"))
        return fields

    def _renderer(self, variables: dict[str, Any]) -> Renderer:
        return self._for_tools if variables.get("tools") else self._plain

    def _render_again(self, prompt: Prompt, messages: list[dict[str, Any]]) -> str:
        return self._renderer(prompt.variables).render(prompt.variables | {"messages": messages}).text

    def _history_before(self, next_role: str, prompt: Prompt, reply: Message) -> Sequence[int] | None:
        """The ids up to the last control token before the next message's content. None if the template omits that."""
        messages = [*prompt.variables["messages"], self._message(reply), {"role": next_role, "content": _PROBE}]
        text, probe, _ = self._render_again(prompt, messages).partition(_PROBE)
        if not probe:
            return None
        *pieces, last = self._encoder.split(text)
        # The text after that control token could merge with the content into other tokens.
        ids, _starts = self._encoder.encode([*pieces, Piece(last.control, "")], prompt.salt)
        return ids

    def _last_piece_of_each_message(self, prompt: Prompt) -> list[int] | None:
        """A message reaches to the end of its turn, or only of its piece if another shares the turn.

        None unless the template writes each message's content exactly once.
        """
        if not prompt.conversation:
            return None
        messages = [_with_probe(message) for message in prompt.variables["messages"]]
        try:
            rendered = self._render_again(prompt, messages)
        except RequestError:
            return None
        last_pieces: list[int] = []
        turn_is_open = False
        for index, piece in enumerate(self._encoder.split(rendered)):
            if turn_is_open and piece.control == self._end_of_turn:
                last_pieces[-1] = index
                turn_is_open = False
            for _ in range(piece.text.count(_PROBE)):
                last_pieces.append(index)
                turn_is_open = True
        return last_pieces if len(last_pieces) == len(messages) else None


def _only_thinks(variables: dict[str, Any]) -> bool:
    """Whether the last message is a reply that got no further than its thinking."""
    last = variables["messages"][-1]
    return last["role"] == "assistant" and "reasoning_content" in last and not (last["content"] or "tool_calls" in last)


def _render_open_thinking(renderer: Renderer, variables: dict[str, Any]) -> Rendered:
    """The prompt that the last message answered, and its thinking. As a past turn, the template would close that."""
    *earlier, last = variables["messages"]
    asked = {"messages": earlier or [{"role": "user", "content": ""}], "add_generation_prompt": True}
    text, warnings = renderer.render(variables | asked | {"enable_thinking": True})
    if not text.rstrip().endswith(THINK_START):
        text += THINK_START + "\n"
    return Rendered(text + last["reasoning_content"], warnings)


def _render_open(renderer: Renderer, variables: dict[str, Any]) -> Rendered:
    """The conversation up to the end of its last message's content, which the model is to continue."""
    *earlier, last = variables["messages"]
    rendered, warnings = renderer.render(variables | {"messages": [*earlier, _with_probe(last)]})
    text, probe, _ = rendered.rpartition(_PROBE)
    if not probe:
        raise RequestError("The model's chat template leaves out the message to be continued.", "messages")
    return Rendered(text, warnings)


def _answer_so_far(message: Message) -> str:
    if message.role != "assistant":
        return ""
    _, closed, answer = message.content.partition(THINK_END)
    return answer.lstrip("\n") if closed and message.content.lstrip().startswith(THINK_START) else message.content


def _with_probe(message: dict[str, Any]) -> dict[str, Any]:
    """The message with a mark at the end of its content."""
    return message | {"content": message["content"] + _PROBE}
