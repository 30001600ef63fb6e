"""How a model writes, as its chat template shows when it renders a few small conversations."""

from dataclasses import dataclass
from typing import Any, Self

from leyden.chat.call_forms import FORMS, XML, CallForm
from leyden.chat.parsing.calls import CALL
from leyden.chat.parsing.events import CallEnd
from leyden.chat.parsing.parser import THINK_END, THINK_START
from leyden.chat.prompting.template import ChatTemplate
from leyden.errors import RequestError

_USER = {"role": "user", "content": "a"}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "a"}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "a", "parameters": _SCHEMA}}
_CALL = {"id": "a", "type": "function", "function": {"name": "probe", "arguments": {"key": "a"}}}


@dataclass(frozen=True)
class TemplateTraits:
    call_form: CallForm  # the one that reads a rendered call back, or XML if none does
    opens_thinking: bool  # the prompt has tags only to turn thinking off: otherwise the model writes <think>
    drops_think_tag: bool  # a turn that loses its thinking loses <think> too

    @classmethod
    def of(cls, template: ChatTemplate) -> Self:
        def render(*turns: dict[str, Any], **settings: Any) -> str:
            try:
                return template.render({"messages": [_USER, *turns], "add_generation_prompt": False} | settings)
            except RequestError:
                return ""

        assistant = {"role": "assistant", "content": ""}
        with_call = render(assistant | {"tool_calls": [_CALL]}, tools=[_TOOL])
        call = CALL + with_call.rpartition(CALL)[2]  # the last: the instructions may show one too
        thinking_on = render(add_generation_prompt=True, enable_thinking=True).rstrip()
        thinking_off = render(add_generation_prompt=True, enable_thinking=False).rstrip()
        with_past_thinking = render(assistant | {"content": "a", "reasoning_content": "a"}, _USER)
        return cls(
            call_form=next((form for form in FORMS if _reads(form, call)), XML),
            opens_thinking=thinking_off.endswith(THINK_END) and not thinking_on.endswith((THINK_START, THINK_END)),
            drops_think_tag=THINK_START not in with_past_thinking,
        )


def _reads(form: CallForm, call: str) -> bool:
    events = form.reader({"probe": _SCHEMA}).feed(call)
    return any(isinstance(event, CallEnd) and event.name == "probe" for event in events)
