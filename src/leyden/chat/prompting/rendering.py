"""Renders any conversation with one template, by first making it one that the template takes."""

from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from leyden.chat.call_forms import XML, CallForm
from leyden.chat.prompting.reshaping import Shapes, reshaped
from leyden.chat.prompting.template import ChatTemplate
from leyden.chat.prompting.template_traits import TemplateTraits
from leyden.errors import RequestError

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_EFFORT = "reasoning_effort"
_UNREADABLE_CALLS = "The model's chat template teaches a form of call that Leyden cannot read, so calls come as text."


class Rendered(NamedTuple):
    text: str
    warnings: list[str]


class Renderer:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template

    @cached_property
    def traits(self) -> TemplateTraits:
        return TemplateTraits.of(self.template)

    @property
    def call_form(self) -> CallForm:
        return self.traits.call_form or XML

    def render(self, variables: dict[str, Any]) -> Rendered:
        variables, warnings = self._with_a_known_effort(variables)
        if variables.get("tools") and self.traits.call_form is None:
            warnings.append(_UNREADABLE_CALLS)
        shapes = self.traits.shapes
        try:
            return self._render_as(shapes, variables, warnings)
        except RequestError:
            # It objects to something that no probe showed, such as the form of a call's id or of a tool's schema.
            for plainer in (Shapes(tools=shapes.tools, system=shapes.system), Shapes(system=shapes.system), Shapes()):
                with suppress(RequestError):
                    return self._render_as(plainer, variables, warnings)
            raise

    def _render_as(self, shapes: Shapes, variables: dict[str, Any], warnings: list[str]) -> Rendered:
        variables, changes = reshaped(variables, shapes, self.call_form)
        return Rendered(self.template.render(variables), warnings + changes)

    def _with_a_known_effort(self, variables: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """A level that the template refuses gives way to the nearest that it takes; in a tie, to the higher."""
        asked = variables.get(_EFFORT)
        if asked is None or self._takes_settings(variables):
            return variables, []
        without = {name: value for name, value in variables.items() if name != _EFFORT}
        refused = f"The model's chat template refuses the effort {str(asked)[:40]!r}"
        if asked in EFFORTS:
            rank = EFFORTS.index(asked)
            for level in sorted(EFFORTS, key=lambda level: (abs(EFFORTS.index(level) - rank), -EFFORTS.index(level))):
                if self._takes_settings(changed := without | {_EFFORT: level}):
                    return changed, [f"{refused}, so it is given {level!r}."]
        turned_off = asked == "none"  # enable_thinking says that
        return without, [] if turned_off else [f"{refused}, so it is given none."]

    def _takes_settings(self, variables: dict[str, Any]) -> bool:
        try:
            self.template.render(variables | {"messages": [{"role": "user", "content": "a"}], "tools": None})
        except RequestError:
            return False
        return True
