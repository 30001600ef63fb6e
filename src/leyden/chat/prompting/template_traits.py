"""What a chat template takes, and how its model writes, as it shows when it renders a few small conversations."""

from dataclasses import dataclass
from typing import Any, Self

from leyden.chat.call_forms import BARE_JSON, JSON, XML, CallForm
from leyden.chat.parsing.calls import CALL
from leyden.chat.parsing.events import CallEnd
from leyden.chat.parsing.parser import THINK_END, THINK_START
from leyden.chat.prompting.reshaping import Shapes
from leyden.chat.prompting.template import ChatTemplate
from leyden.errors import RequestError

_MARK = "leyden_probe"  # shows whether a field got into the text
_ID = "probe0001"  # some templates insist on nine letters and digits
_SYSTEM = {"role": "system", "content": _MARK}
_USER = {"role": "user", "content": "a"}
_ASSISTANT = {"role": "assistant", "content": "a"}
_RESULT = {"role": "tool", "content": "a", "tool_call_id": _ID, "name": "probe"}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "a"}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": _MARK, "parameters": _SCHEMA}}]
_ARGUMENT = "leyden_argument"
_CALL = {"id": _ID, "type": "function", "function": {"name": "probe", "arguments": {"key": _ARGUMENT}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}


@dataclass(frozen=True)
class TemplateTraits:
    shapes: Shapes
    call_form: CallForm | None  # None if the template teaches one that no reader knows
    has_thinking: bool
    opens_thinking: bool  # the prompt has tags only to turn thinking off: otherwise the model writes <think>
    drops_think_tag: bool  # a turn that loses its thinking loses <think> too

    @classmethod
    def of(cls, template: ChatTemplate) -> Self:
        def render(*messages: dict[str, Any], **settings: Any) -> str:
            try:
                return template.render({"messages": list(messages), "add_generation_prompt": False} | settings)
            except RequestError:
                return ""

        with_tools = render(_USER, tools=_TOOLS)
        with_call = render(_USER, _CALLING, tools=_TOOLS)
        with_result = render(_USER, _CALLING, _RESULT | {"content": _ARGUMENT}, tools=_TOOLS)
        with_two_calls = render(_USER, _CALLING | {"tool_calls": [_CALL, _CALL]}, tools=_TOOLS)
        with_two_systems = render(_SYSTEM, _USER, _ASSISTANT, _SYSTEM | {"content": _ARGUMENT}, _USER)
        shapes = Shapes(
            tools=_MARK in with_tools,
            calls=_ARGUMENT in with_call,
            parallel_calls=with_two_calls.count(_ARGUMENT) == 2,
            results=with_result.count(_ARGUMENT) == 2,
            system=_MARK in render(_SYSTEM, _USER),
            late_system=_MARK in render(_USER, _SYSTEM) and _MARK in with_two_systems and _ARGUMENT in with_two_systems,
            any_order=all((render(_ASSISTANT, _USER), render(_USER, _USER), render(_USER, _ASSISTANT, _ASSISTANT))),
            no_user=bool(render(_SYSTEM) and render(_SYSTEM, _ASSISTANT) and render(_SYSTEM, tools=_TOOLS)),
        )

        thinking_on = render(_USER, add_generation_prompt=True, enable_thinking=True).rstrip()
        thinking_off = render(_USER, add_generation_prompt=True, enable_thinking=False).rstrip()
        with_past_thinking = render(_USER, _ASSISTANT | {"reasoning_content": "a"}, _USER)
        opens_thinking = thinking_off.endswith(THINK_END) and not thinking_on.endswith((THINK_START, THINK_END))
        return cls(
            shapes=shapes,
            call_form=_form_written(with_call) if shapes.calls else _form_taught(with_tools),
            has_thinking=opens_thinking or thinking_on.endswith(THINK_START),
            opens_thinking=opens_thinking,
            drops_think_tag=THINK_START not in with_past_thinking,
        )


def _form_written(with_call: str) -> CallForm | None:
    """The one that reads the last call back. The instructions may show another."""
    for form, start in ((XML, CALL), (JSON, CALL), (XML, "<function="), (BARE_JSON, '{"name"')):
        before, _, rest = with_call.rpartition(start)
        stands_alone = form is not BARE_JSON or not before.rstrip().endswith(("[", "]"))
        events = form.reader({"probe": _SCHEMA}).feed(start + rest, "stop")
        if stands_alone and any(isinstance(event, CallEnd) and _ARGUMENT in event.arguments for event in events):
            return form
    return None


def _form_taught(with_tools: str) -> CallForm | None:
    """For a template that renders no past call. If it shows no tools either, Leyden teaches the form itself."""
    if "<function=" in with_tools:
        return XML
    return None if _MARK in with_tools and CALL not in with_tools else JSON
