"""Other models' templates, over a tokenizer of single bytes."""

import itertools
import re

import pytest
import transformers

from leyden.chat.conversation import Conversation
from leyden.chat.messages import Message
from leyden.chat.parsing.reply import Reply
from leyden.chat.prompting.prompts import Prompter
from leyden.engine.types import Token
from tests.chat.tagged import write_tagged
from tests.running import common_length

THINKS_BY_DEFAULT = {
    "Qwen3.5-0.8B": False,
    "Qwen3.5-27B": True,
    "Qwen3.6-27B-NVFP4-modelopt": True,
    "Nemotron-3-Nano-30B-A3B-BF16": True,
    "Nemotron-3-Super-120B-A12B": True,
    "json": True,
}
SETTINGS = [
    {},
    {"enable_thinking": True},
    {"enable_thinking": False},
    {"enable_thinking": True, "preserve_thinking": True, "truncate_history_thinking": False},
]
ARGUMENTS = {"city": 'São "Paulo" <b>', "days": 2, "exact": True, "hours": [1, None]}
TYPES = {"city": "string", "days": "integer", "exact": "boolean", "hours": "array"}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "sky", "description": "Le météo.", "parameters": PARAMETERS}}]
CALL = {"id": "c", "type": "function", "function": {"name": "sky", "arguments": ARGUMENTS}}
HISTORY = [
    {"role": "system", "content": "Be brief, also inside <think>\n."},
    {"role": "user", "content": " Hello.\n"},
    {"role": "assistant", "reasoning_content": "A greeting.\n", "content": "Hello!"},
    {"role": "user", "content": "Will it rain?"},
    {"role": "assistant", "reasoning_content": "I must ask.\n", "content": "Asking.", "tool_calls": [CALL, CALL]},
    {"role": "tool", "content": "Dry."},
    {"role": "tool", "content": "Wet."},
    {"role": "assistant", "reasoning_content": "Again.\n", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "Dry."},
    {"role": "assistant", "reasoning_content": "Two to one.\n", "content": "No."},
    {"role": "user", "content": "Thanks."},
]
ASKED = [2, 4, 7, 9, 11]  # the lengths at which the history is sent


@pytest.fixture(scope="module", params=THINKS_BY_DEFAULT)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("template") / request.param
    folder.mkdir()
    if request.param == "json":
        return write_tagged(folder)
    source = request.getfixturevalue("shared") / "models" / request.param / "chat_template.jinja"
    return write_tagged(folder, source.read_text())


@pytest.fixture(scope="module")
def prompter(folder):
    return Prompter(folder)


def prompt_of(prompter, messages, settings=None, **fields):
    return prompter.chat(Conversation.parse(messages=messages, chat_template_kwargs=settings or {}, **fields))


def reply_to(prompter, prompt, text):
    reply = Reply(prompter.tokenizer, prompt)
    for id in prompter.tokenizer.encode(text):
        reply.add(Token(0, id))
    reply.add(Token(0, 1, finish="stop"))
    return reply


def test_prompt_ids_are_those_of_transformers(folder, prompter):
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    for settings, tools, first, last in itertools.product(SETTINGS, (None, TOOLS), (0, 1), ASKED):
        messages = HISTORY[first:last]
        expected = theirs.apply_chat_template(messages, tools, add_generation_prompt=True, **settings)
        prompt = prompt_of(prompter, messages, settings, tools=tools or [])
        assert (list(prompt.ids), prompt.warnings) == (expected["input_ids"], [])


@pytest.mark.parametrize("enabled", [None, True, False])
def test_a_turn_as_the_template_writes_it_is_read_back(folder, prompter, enabled):
    settings = {} if enabled is None else {"enable_thinking": enabled}
    thinks = THINKS_BY_DEFAULT[folder.name] if enabled is None else enabled
    said = HISTORY[4] | {"reasoning_content": "I must ask." if thinks else None}
    prompt = prompt_of(prompter, HISTORY[:4], settings, tools=TOOLS)
    whole = prompt_of(prompter, [*HISTORY[:4], said], settings, tools=TOOLS, ending="closed")
    text = prompter.tokenizer.decode(whole.ids[common_length(prompt.ids, whole.ids) :])
    message = reply_to(prompter, prompt, text.removesuffix("<|im_end|>\n")).message()
    assert ((message.reasoning_content or "").strip(), message.content) == ("I must ask." * thinks, "Asking.")
    assert [call.function.model_dump() for call in message.tool_calls] == [CALL["function"]] * 2


@pytest.mark.parametrize("settings", SETTINGS[1:])
@pytest.mark.parametrize("sent_back", [True, False])
def test_a_hint_lies_just_before_each_rewrite_and_a_look_ahead_covers_it(prompter, settings, sent_back):
    history = HISTORY if sent_back else [{k: v for k, v in m.items() if k != "reasoning_content"} for m in HISTORY]
    prompts = [prompt_of(prompter, history[:count], settings, tools=TOOLS) for count in ASKED]
    for count, (prompt, following) in zip(ASKED, itertools.pairwise(prompts), strict=False):
        guesses = prompter.look_ahead(prompt, Message.model_validate(HISTORY[count])).prompts
        assert any(following.ids[: len(guess)] == guess for guess in guesses)
        shared = common_length(prompt.ids, following.ids)
        usable = max(hint for hint in prompt.hints if hint <= shared)
        recomputed = prompter.tokenizer.decode(prompt.ids[usable:shared])
        assert re.fullmatch(r"(assistant|<think>|</think>|\n)*", recomputed)


@pytest.mark.parametrize("folder", ["Qwen3.5-27B"], indirect=True)
@pytest.mark.parametrize(
    ("sent", "shown"),
    [
        ([HISTORY[1], HISTORY[0]], [HISTORY[1], HISTORY[0] | {"role": "user"}]),
        (HISTORY[:1], [HISTORY[0], {"role": "user", "content": ""}]),
        ([HISTORY[0], *HISTORY[4:7]], [HISTORY[0], {"role": "user", "content": ""}, *HISTORY[4:7]]),
    ],
)
def test_a_shape_that_the_template_refuses_becomes_one_that_it_takes(folder, prompter, sent, shown):
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    prompt = prompt_of(prompter, sent, tools=TOOLS)
    assert list(prompt.ids) == theirs.apply_chat_template(shown, TOOLS, add_generation_prompt=True)["input_ids"]
    assert len(prompt.warnings) == 1


def test_a_reply_that_was_cut_while_thinking_goes_on_from_its_very_tokens(prompter):
    asked = prompt_of(prompter, HISTORY[:4], {"enable_thinking": True})
    cut = {"role": "assistant", "reasoning_content": "So far \n"}
    continued = prompt_of(prompter, [*HISTORY[:4], cut], ending="open")
    assert continued.ids[: len(asked.ids)] == asked.ids
    assert prompter.tokenizer.decode(continued.ids).endswith("<think>\nSo far \n")
    reply = reply_to(prompter, continued, "so good.</think>Yes.")
    assert (reply.reasoning(), reply.text()) == ("so good.", "Yes.")


@pytest.mark.parametrize("folder", ["json"], indirect=True)
@pytest.mark.parametrize(
    ("settings", "text", "expected"),
    [
        ({}, "<think>\nHm.\n</think>\n\nYes: </think>", ("Hm.\n", "Yes: </think>", 5)),
        ({}, "<think>\n\n</think>\n\nYes.", ("", "Yes.", 2)),
        ({}, "Yes, <think> is a tag.", ("", "Yes, <think> is a tag.", 0)),
        ({}, "Cut by a </think>budget.", ("", "Cut by a budget.", 0)),
        ({"enable_thinking": False}, "<think>Hm.</think>", ("", "<think>Hm.</think>", 0)),
    ],
)
def test_a_model_that_is_left_to_open_its_thinking_does_so_with_its_first_token(prompter, settings, text, expected):
    reply = reply_to(prompter, prompt_of(prompter, HISTORY[:2], settings), text)
    assert (reply.reasoning(), reply.text(), reply.reasoning_tokens) == expected


@pytest.mark.parametrize("folder", ["json"], indirect=True)
@pytest.mark.parametrize(("start", "expected"), [("<think>\nSo", (" yes.", "No.")), ("So", ("", " yes.</think>No."))])
def test_a_continued_message_is_thinking_only_if_it_left_the_tag_open(prompter, start, expected):
    prompt = prompt_of(prompter, [HISTORY[1], {"role": "assistant", "content": start}], ending="open")
    reply = reply_to(prompter, prompt, " yes.</think>No.")
    assert (reply.reasoning(), reply.text()) == expected
