"""Whatever the conversation and however strict the template, the model gets every message, in the right order."""

import re

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from leyden.chat.conversation import Conversation
from leyden.chat.prompting.prompts import Prompter
from leyden.errors import CheckpointError
from tests.chat.tagged import BARE_JSON_TEMPLATE, JSON_TEMPLATE, write_tagged
from tests.running import common_length
from tests.toys import TEMPLATE

ALTERNATING = """{% for m in messages %}{% if m.role != ["user", "assistant"][loop.index0 % 2] %}
{{ raise_exception("Roles must alternate.") }}{% endif %}{% endfor %}"""
LONG_IDS = """{% for m in messages %}{% for call in m.tool_calls %}{% if call.id | length != 9 %}
{{ raise_exception("Ids have nine characters.") }}{% endif %}{% endfor %}{% endfor %}"""
SILENT = TEMPLATE.replace("in messages", "in messages if m.role in ('user', 'assistant')")
LAST_SYSTEM_ONLY = "{{ (messages | selectattr('role', '==', 'system') | map(attribute='content') | list)[-1:] | join }}"
TEMPLATES = {
    "plain": TEMPLATE,
    "alternating": ALTERNATING + TEMPLATE,
    "silent": SILENT,
    "one system": LAST_SYSTEM_ONLY + SILENT,
    "needs tools": "{% for tool in tools %}{% endfor %}" + JSON_TEMPLATE,
    "ids": LONG_IDS + JSON_TEMPLATE,
    "llama": BARE_JSON_TEMPLATE,
    "qwen": "Qwen3.5-27B",
}
TOOLS = [{"type": "function", "function": {"name": "the_tool", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module", params=TEMPLATES.values(), ids=TEMPLATES)
def prompter(request, tmp_path_factory):
    template = request.param
    if "{" not in template:
        template = (request.getfixturevalue("shared") / "models" / template / "chat_template.jinja").read_text()
    return Prompter(write_tagged(tmp_path_factory.mktemp("template"), template))


def calling(*ids):
    calls = [{"id": id, "function": {"name": "f", "arguments": {"a": f"call_{id}"}}} for id in ids]
    return {"role": "assistant", "tool_calls": calls}


def result(id):
    return {"role": "tool", "tool_call_id": id, "content": f"result_{id}"}


def text_of(prompter, messages, **fields):
    return prompter.tokenizer.decode(prompter.chat(Conversation.parse(messages=messages, **fields)).ids)


@given(
    turns=st.lists(st.sampled_from(["system", "user", "assistant"]) | st.permutations("abc"), min_size=1, max_size=6)
)
def test_nothing_is_refused_or_lost(prompter, turns):
    messages, said, results = [], [], []
    for number, turn in enumerate(turns):
        if isinstance(turn, str):
            messages.append({"role": turn, "content": f"said_{number}"})
            said.append(f"said_{number}")
        else:
            messages += [calling(*(f"{number}{id}" for id in "abc")), *(result(f"{number}{id}") for id in turn)]
            results += [f"{number}{id}" for id in "abc"]
    text = text_of(prompter, messages, tools=TOOLS)
    assert (re.findall(r"said_\d", text), "the_tool" in text) == (said, True)
    assert re.findall(r"call_(\d\w)", text) == re.findall(r"result_(\d\w)", text) == results


@pytest.mark.parametrize("prompter", [JSON_TEMPLATE], indirect=True, ids=["json"])
@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([calling("a", "b"), result("b")], ["no result", "result_b"]),
        ([calling("a", "b"), result("a")], ["result_a"]),
        ([calling("a"), calling("b"), result("b"), result("a")], ["result_a", "result_b"]),
        ([calling("a", "b"), result("b"), {"role": "user", "content": "and"}, result("a")], ["result_a", "result_b"]),
        ([calling("a", "b"), result("x"), result("y")], ["result_x", "result_y"]),
        ([calling("a", "b"), result("x"), result("b"), result("a")], ["result_a", "result_b", "result_x"]),
        ([calling("a", "a"), result("b"), result("a")], ["result_b", "result_a"]),
    ],
)
def test_each_result_stands_at_the_place_of_its_call(prompter, messages, expected):
    assert re.findall(r"result_\w|no result", text_of(prompter, messages)) == expected


@pytest.mark.parametrize("prompter", [JSON_TEMPLATE], indirect=True, ids=["json"])
def test_a_changed_token_is_traced_to_the_message_as_it_was_sent(prompter):
    messages = [{"role": "user", "content": "Go."}, calling("a", "b"), result("b"), result("a")]
    before = prompter.chat(Conversation.parse(messages=messages, tools=TOOLS))
    messages[2]["content"] = "Changed."
    after = prompter.chat(Conversation.parse(messages=messages, tools=TOOLS))
    assert prompter.message_at(after, common_length(before.ids, after.ids)) == 2


@pytest.mark.parametrize("prompter", [TEMPLATES["needs tools"]], indirect=True, ids=["needs tools"])
def test_a_template_that_takes_tools_for_granted_is_not_thought_to_refuse_all_else(prompter):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Go."}]
    assert prompter.chat(Conversation.parse(messages=messages, tools=TOOLS)).warnings == []


def test_named_templates_are_read_as_transformers_saves_them_and_one_can_be_chosen(tmp_path):
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(write_tagged(tmp_path))
    theirs.chat_template = {"default": TEMPLATE, "tool_use": JSON_TEMPLATE, "brief": "BRIEF" + TEMPLATE}
    theirs.save_pretrained(tmp_path)
    messages = [{"role": "user", "content": "Go."}]
    for tools in (None, TOOLS):
        expected = theirs.apply_chat_template(messages, tools, add_generation_prompt=True, tokenize=False)
        assert text_of(Prompter(tmp_path), messages, tools=tools or []) == expected
    (tmp_path / "own.jinja").write_text("BRIEF" + TEMPLATE, "utf-8-sig")
    for choice in ("brief", str(tmp_path / "own.jinja"), "BRIEF" + TEMPLATE):
        assert text_of(Prompter(tmp_path, choice), messages).startswith("BRIEF<|im_start|>user")
    with pytest.raises(CheckpointError, match=r"absent\.jinja"):
        Prompter(tmp_path, "absent.jinja")
